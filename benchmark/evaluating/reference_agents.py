"""Agents to compare a policy with. They are told the task, and see Meta-World's own observation with its goal."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from metaworld.policies import ENV_POLICY_MAP


def with_stock_observations(make_env: Callable, task: str, args: Any) -> gymnasium.Env:
    env = make_env(task, args)
    if env is env.unwrapped:
        return env
    return gymnasium.wrappers.TransformObservation(env, lambda _: env.unwrapped._get_obs(), env.unwrapped.observation_space)


class Reference:
    """Meta-World's scripted policies ("expert"), or uniform actions ("random")."""

    def __init__(self, kind: str) -> None:
        self.kind, self.rng = kind, np.random.default_rng(0)

    def reset(self, env_mask: np.ndarray) -> None:
        pass

    def eval_action(self, observations: np.ndarray, tasks: Sequence[str]) -> np.ndarray:
        if self.kind == "random":
            return self.rng.uniform(-1, 1, (len(observations), 4))
        with warnings.catch_warnings(action="ignore"):  # they warn whenever they ask for more than an action can hold
            actions = [ENV_POLICY_MAP[task]().get_action(obs[:39]) for obs, task in zip(observations, tasks, strict=True)]
        return np.clip(actions, -1, 1)
