"""Plays a run's policy in its script's `make_env`, and films each task."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import mujoco
from PIL import Image

from ..common.errors import UserError
from .clips import captioned, check_replaceable, grid, save
from .loading import open_run
from .problem import clean_refusals

HORIZON, STEPS_PER_SECOND, STEPS_AFTER_SUCCESS = 500, 80, 15
MOST_PIXELS = 300_000_000  # in memory at once, at four bytes each


def posed(model: Any, env: Any) -> Any:
    """An environment's state on `model`, which has the textures that the lean one leaves out. It changes nothing in `env`."""
    data = mujoco.MjData(model)
    model.body_pos, model.body_quat, model.site_pos = env.model.body_pos, env.model.body_quat, env.model.site_pos
    data.qpos, data.mocap_pos, data.mocap_quat = env.data.qpos, env.data.mocap_pos, env.data.mocap_quat
    mujoco.mj_forward(model, data)
    # Meta-World leaves some markers at the origin, or where another task of the same scene has its goal.
    for site in map(data.site, range(model.nsite)):
        if "goal" in site.name or site.name in dict(env._target_site_config):
            site.xpos = env._target_pos
    return data


def film(envs: Any, episode: Iterator, options: Any) -> Iterator[tuple[Image.Image, bool]]:
    """The frames of an episode, each with whether the task had been solved by then."""
    next(episode)  # its first step builds the environment
    (env,) = (env.unwrapped for env in envs.simulator.pool.values())
    model = env.model if env.model.ntex else mujoco.MjModel.from_xml_path(env.fullpath)
    model.vis.global_.offwidth = model.vis.global_.offheight = options.size
    model.vis.quality.offsamples = 0  # software rendering is slow enough without this, shadows and reflections
    model.cam_fovy /= options.zoom
    last_step = options.steps - 1
    with mujoco.Renderer(model, options.size, options.size) as renderer:
        renderer.scene.flags[[mujoco.mjtRndFlag.mjRND_SHADOW.value, mujoco.mjtRndFlag.mjRND_REFLECTION.value]] = 0
        for step in range(options.steps):
            if envs.solved[0]:
                last_step = min(last_step, step + STEPS_AFTER_SUCCESS)
            is_last = step == last_step or not envs.steps_left[0]
            if step % options.frame_every == 0 or is_last:
                renderer.update_scene(posed(model, env), options.camera)
                is_upside_down = renderer.scene.camera[0].up[2] < -0.1
                yield Image.fromarray(renderer.render()).rotate(180 if is_upside_down else 0), bool(envs.solved[0])
            if is_last:
                return
            next(episode)


@clean_refusals()
def film_run(options: Any) -> None:
    problem, agent = open_run(options.run, options.script)
    goals = problem.goals(options.tasks, options.goal_seed, options.split or ("test" if problem.is_meta_rl else "train"))
    # One task's frames with and without captions, and every task's tiles alone and in the grid, at a quarter of the size.
    if (options.steps // options.frame_every + 1) * options.size**2 * (2 + len(goals) / 2) > MOST_PIXELS:
        raise UserError("these videos need too much memory; lower --size or --steps, raise --frame-every, or give --tasks")
    out, tiles = options.out or options.run / "videos", []
    paths = [out / f"{quote(name, safe=' ')}.{options.format}" for name in [*goals, "grid"]]  # a name may hold a slash
    for path in paths:
        check_replaceable(path, in_own_folder=out.resolve() == (options.run / "videos").resolve())
    out.mkdir(parents=True, exist_ok=True)
    rate = STEPS_PER_SECOND / options.frame_every
    for name, path in zip(goals, paths, strict=False):
        with problem.envs(parallel=False) as envs:
            episode = problem.play(agent, envs, [(name, goals[name][options.goal], options.goal)], HORIZON)
            frames = list(film(envs, episode, options))
        save([captioned(frame, name, solved, options.size) for frame, solved in frames], path, rate)
        tiles.append([captioned(frame, name, solved, options.size // 2) for frame, solved in frames])
        print(f"{name}: {'solved' if envs.solved[0] else f'not solved in {envs.steps[0]} steps'}", flush=True)
    save(grid(tiles), paths[-1], rate)
    print(f"Videos are in {out}")
