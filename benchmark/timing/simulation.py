"""The speed of simulation alone, on one core."""

import pickle
import time
import warnings

import metaworld
import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from ..common import simulator


def simulate(tasks: list[str], steps: int, experts: bool) -> tuple[float, float]:
    """Steps per second of `make_env` and of stock Meta-World. Both play the same noisy experts' actions, or random ones."""
    rng, seconds = np.random.RandomState(0), np.zeros(2)
    for task in tasks:
        goal = simulator.draw_goals(simulator.make_env, task, simulator.Args(), rng, 1)[0]
        envs: tuple = simulator.lean_env(task), metaworld.ALL_V3_ENVIRONMENTS[task]()
        expert = ENV_POLICY_MAP[task]()
        description = {"env_cls": type(envs[1]), "rand_vec": goal, "partially_observable": False}
        for env in envs:
            env.set_task(metaworld.Task(task, pickle.dumps(description)))
        obs, actions = envs[0].reset()[0], []
        with warnings.catch_warnings(action="ignore"):  # the experts warn of their own large actions
            for _ in range(steps):
                action = expert.get_action(obs.copy()) + 0.2 * rng.normal(size=4) if experts else rng.uniform(-1, 1, 4)
                actions.append(action.clip(-1, 1).astype(np.float32))
                obs = envs[0].step(actions[-1])[0]
        for index, env in enumerate(envs):
            env.reset()
            started = time.perf_counter()
            for action in actions:
                env.step(action)
            seconds[index] += time.perf_counter() - started
    return tuple(len(tasks) * steps / seconds)
