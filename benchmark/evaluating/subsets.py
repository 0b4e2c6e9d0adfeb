"""A tool's --tasks: some of a multi-task run's tasks, or any for a meta-RL run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cleanmeta import template

from ..common.errors import UserError
from ..common.runs import is_meta_rl


def known_tasks(words: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(word.strip().lower() for word in words))
    if unknown := [name for name in names if name not in template.SUITES["mt50"]]:
        raise UserError(template.unknown_task(unknown[0]))
    return names


def chosen_tasks(config: dict[str, Any], words: Sequence[str]) -> list[str]:
    names, trained = known_tasks(words), config["run"]["train_tasks"]
    for name in names:
        if name not in trained and not is_meta_rl(config):
            raise UserError(f"this multi-task policy has no one-hot for {name}; choose --tasks from {', '.join(trained)}")
    return names


class SubsetAgent:
    """Takes one-hots over some tasks, and hands a multi-task agent its own."""

    def __init__(self, agent: Any, trained: list[str], names: list[str]) -> None:
        self.agent, self.reset = agent, agent.reset
        self.one_hots = np.eye(len(trained))[[trained.index(name) for name in names]]

    def eval_action(self, observations: np.ndarray) -> np.ndarray:
        obs, one_hots = np.hsplit(observations, [template.OBS_DIM])
        return self.agent.eval_action(np.hstack([obs, self.one_hots[one_hots.argmax(1)]]))


def on_tasks(agent: Any, config: dict[str, Any], names: list[str]) -> Any:
    trained = config["run"]["train_tasks"]
    return agent if is_meta_rl(config) or names == trained else SubsetAgent(agent, trained, names)
