"""Plays episodes a step at a time, for the tools that look at each step."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from metaworld.evaluation import Timestep


def play(agent: Any, envs: Any, starts: list, horizon: int, trial: int = 0, noise: Callable = np.zeros) -> Iterator[tuple]:
    """Yields each step's observations, actions, rewards and successes. A row that has ended stands still.

    A start is a task, a goal and a seed. A meta-RL agent plays `trial` episodes, of which only the last is yielded.
    """
    if trial:
        agent.init()
    for episode in range(trial or 1):
        obs = envs.start([(task, goal, seed + 1000 * episode) for task, goal, seed in starts], horizon)
        agent.reset(np.ones(len(starts), bool))
        while envs.steps_left.any():
            actions, extras = agent.adapt_action(obs) if trial else (agent.eval_action(obs, [row[0] for row in starts]), {})
            actions = (actions + noise(actions.shape)).clip(-1, 1).astype(np.float32)
            envs.step_async(actions)
            next_obs, rewards = envs.step_wait()
            if trial:
                agent.step(Timestep(obs, actions, rewards, envs.terminated, envs.steps_left == 0, extras))
            if episode >= trial - 1:
                yield obs, actions, rewards, envs.succeeding.copy()
            obs = next_obs
