"""Agents to compare a policy with. Both take multi-task observations: the goal is shown, and the one-hot follows."""

import warnings

import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from cleanmeta.template import ACTION_DIM, OBS_DIM


class Expert:
    """Meta-World's scripted policies."""

    def __init__(self, names: list[str]) -> None:
        self.policies = [ENV_POLICY_MAP[name]() for name in names]

    def reset(self, env_mask: np.ndarray) -> None:
        pass

    def eval_action(self, observations: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # they warn whenever they ask for more than an action can hold
            actions = [self.policies[row[OBS_DIM:].argmax()].get_action(row[:OBS_DIM].copy()) for row in observations]
        return np.clip(actions, -1, 1)


class Random:
    def __init__(self, names: list[str]) -> None:
        self.rng = np.random.default_rng(0)

    def reset(self, env_mask: np.ndarray) -> None:
        pass

    def eval_action(self, observations: np.ndarray) -> np.ndarray:
        return self.rng.uniform(-1, 1, (len(observations), ACTION_DIM))


REFERENCES = {"expert": Expert, "random": Random}
