"""Speeds of simulation alone, on one core: stock Meta-World, what make_env returns, bare physics and EnvPool."""

import time
import warnings
from typing import Any

import mujoco
import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from cleanmeta import template

from ..common.stock import stock_env


def expert_step_seconds(steps: int) -> dict[str, float]:
    """Mean time of a step over the 50 tasks. All three simulators play the same noisy expert's episode, task by task."""
    names, rng = template.SUITES["mt50"], np.random.default_rng(0)
    seconds = dict.fromkeys(("stock", "lean", "physics"), 0.0)
    for name, task, goals in zip(names, *template.make_tasks(names, 42, show_goal=True, one_stream=True), strict=True):
        env, expert, actions, controls = stock_env(name, goals[0]), ENV_POLICY_MAP[name](), [], []
        obs = env.reset()[0]
        with warnings.catch_warnings(action="ignore"):
            for _ in range(steps):
                actions.append((expert.get_action(obs.copy()) + 0.2 * rng.normal(size=4)).clip(-1, 1).astype(np.float32))
                obs = env.step(actions[-1])[0]
                controls.append((env.data.mocap_pos.copy(), env.data.ctrl.copy()))

        env.reset()
        started = time.perf_counter()
        for action in actions:
            env.step(action)
        seconds["stock"] += time.perf_counter() - started

        episode = task.reset(goals[0])
        started = time.perf_counter()
        for action in actions:
            task.step(episode, action)
        seconds["lean"] += time.perf_counter() - started

        env.reset()
        model, data = env.model, env.data
        started = time.perf_counter()
        for data.mocap_pos, data.ctrl in controls:
            mujoco.mj_step(model, data, 5)
            mujoco.mj_forward(model, data)
        seconds["physics"] += time.perf_counter() - started
    return {name: total / (steps * len(names)) for name, total in seconds.items()}


def random_steps_per_second(names: list[str], simulator: str) -> float:
    """One 500-step episode of random actions on each task, its reset included. `simulator` is stock, lean or envpool."""
    actions, seconds = np.random.default_rng(0).uniform(-1, 1, (500, 4)).astype(np.float32), 0.0
    for name, task, goals in zip(names, *template.make_tasks(names, 42, show_goal=True, one_stream=True), strict=True):
        if simulator == "lean":
            started, episode = time.perf_counter(), task.reset(goals[0])
            for action in actions:
                task.step(episode, action)
        else:
            env = stock_env(name, goals[0]) if simulator == "stock" else envpool_env(name)
            started = time.perf_counter()
            env.reset()
            for action in actions if simulator == "stock" else actions[:, None]:
                env.step(action)
        seconds += time.perf_counter() - started
    return len(names) * len(actions) / seconds


def envpool_env(name: str) -> Any:
    import envpool

    task_id = "MetaWorld/" + name.removesuffix("-v3").title().replace("-", "") + "-v3"
    return envpool.make_gymnasium(task_id, num_envs=1, num_threads=1)
