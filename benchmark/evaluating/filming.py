"""Plays a run's policy in its script's environment, and films each task."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from metaworld.evaluation import Timestep
from PIL import Image

from cleanmeta import template

from ..common.errors import UserError
from ..common.runs import is_meta_rl, read_config
from .camera import Camera, Stage
from .clips import captioned, check_replaceable, grid, save
from .environments import Simulator, check_environment, task_names
from .loading import load_agent, script_of
from .video_options import Options

HORIZON, STEPS_PER_SECOND, STEPS_AFTER_SUCCESS = 500, 80, 15
MOST_PIXELS = 300_000_000  # in memory at once, at four bytes each


def multi_task_episode(agent: Any, envs: Any, task: int, goal: int) -> Iterator[bool]:
    """Yields after each step whether it was a success."""
    obs, one_hot = envs.reset(np.array([task]), np.array([goal])), np.eye(len(envs.tasks))[[task]]
    agent.reset(np.ones(1, bool))
    for _ in range(HORIZON):
        envs.step_async(agent.eval_action(np.hstack([obs, one_hot])))
        obs, _, successes = envs.step_wait()
        yield bool(successes[0])


def last_episode_of_trial(agent: Any, envs: Any, task: int, goal: int, episodes: int) -> Iterator[bool]:
    agent.init()
    for episode in range(episodes):
        obs = envs.reset(np.array([task]), np.array([goal]))
        for step in range(HORIZON):
            actions, extras = agent.adapt_action(obs)
            envs.step_async(actions)
            next_obs, rewards, successes = envs.step_wait()
            agent.step(Timestep(obs, actions, rewards, np.array([False]), np.array([step == HORIZON - 1]), extras))
            obs = next_obs
            if episode == episodes - 1:
                yield bool(successes[0])


def film(task: Any, episode: Iterator[bool], options: Options) -> list[tuple[Image.Image, bool]]:
    """The frames of an episode, each with whether the task had been solved by then."""
    frames, solved_at, success = [], math.inf, next(episode)  # only a step makes sure that the task has its environment
    with Camera(Stage(task), options.camera, options.size) as camera:
        for step in range(options.steps):
            solved_at = min(solved_at, step if success else math.inf)
            last = step in (solved_at + STEPS_AFTER_SUCCESS, options.steps - 1)
            if step % options.frame_every == 0 or last:
                frames.append((camera.picture(), solved_at <= step))
            if last:
                break
            success = next(episode)
    return frames


def choose_names(options: Options, names: list[str], split: str) -> list[str]:
    chosen = list(dict.fromkeys(name.lower() for name in options.tasks)) or names
    for name in chosen:
        if name not in template.SUITES["mt50"]:
            raise UserError(template.unknown_task(name))
        if name not in names:
            raise UserError(f"the run's {split} split lacks {name}; choose from {', '.join(names)}")
    # One task's frames with and without captions, and every task's tiles alone and in the grid, at a quarter of the size.
    pixels = (options.steps // options.frame_every + 1) * options.size**2 * (2 + len(chosen) / 2)
    if pixels > MOST_PIXELS:
        raise UserError("these videos need too much memory; lower --size or --steps, raise --frame-every, or give --tasks")
    return chosen


def film_run(options: Options) -> None:
    config = read_config(options.run)
    split = options.split or ("test" if is_meta_rl(config) else "train")
    chosen = choose_names(options, task_names(config, split), split)
    own_folder = options.run / "videos"
    out = options.out or own_folder
    for name in [*chosen, "grid"]:
        check_replaceable(out / f"{name}.{options.format}", out.resolve() == own_folder.resolve())

    script = script_of(options.run, config, options.script)
    agent, simulator = load_agent(script, options.run, config), Simulator.of(script, options.run, config, options.goal_seed)
    tasks = simulator.task_set(split, simulator.shows_goal)
    check_environment(config, tasks, script_was_named=options.script is not None)
    out.mkdir(parents=True, exist_ok=True)
    tiles, speed = [], STEPS_PER_SECOND / options.frame_every
    with simulator.envs(tasks, rows=1) as envs:
        for name in chosen:
            index = tasks.names.index(name)
            if is_meta_rl(config):
                episode = last_episode_of_trial(agent, envs, index, options.goal, config.get("k", 3))
            else:
                episode = multi_task_episode(agent, envs, index, options.goal)
            frames, path = film(tasks.tasks[index], episode, options), out / f"{name}.{options.format}"
            save([captioned(frame, name, solved, options.size) for frame, solved in frames], path, speed)
            tiles.append([captioned(frame, name, solved, options.size // 2) for frame, solved in frames])
            print(f"{name}: {'solved' if frames[-1][1] else f'not solved in {options.steps} steps'}", flush=True)
    save(grid(tiles), out / f"grid.{options.format}", speed)
    print(f"Videos are in {out}")
