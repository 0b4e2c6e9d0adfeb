"""A TE-PPO run's frozen policy, played at any latent."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from cleanmeta.template import EVAL_ROWS, evaluate

from ..common.errors import UserError
from ..common.runs import read_config
from ..evaluating.environments import Simulator, TaskSet, check_environment
from ..evaluating.loading import load_agent, script_of


class Played(NamedTuple):
    returns: np.ndarray  # (rows,)
    obs: np.ndarray  # (rows, steps + 1, 39)


@dataclass
class Skills:
    script: ModuleType
    folder: Path
    config: dict[str, Any]
    agent: Any
    script_was_named: bool

    @classmethod
    def load(cls, folder: Path, script_name: str | None) -> Self:
        config = read_config(folder)
        script = script_of(folder, config, script_name)
        if not hasattr(script, "at_latents"):
            raise UserError(f"the policy of {folder} takes no latents; give a run of te_ppo_mt50.py")
        return cls(script, folder, config, load_agent(script, folder, config), script_name is not None)

    @property
    def names(self) -> list[str]:
        return self.config["run"]["train_tasks"]

    @property
    def embeddings(self) -> np.ndarray:
        """(tasks, latent)."""
        return self.agent.policy.embeddings().mean.double().numpy()

    def on_goals(self, names: Sequence[str], goal_seed: int | None = None) -> tuple[Simulator, TaskSet]:
        simulator = Simulator.of(self.script, self.folder, self.config, goal_seed)
        tasks = simulator.task_set("train", True, names)
        check_environment(self.config, tasks, self.script_was_named)
        return simulator, tasks

    def play(self, envs: Any, task_ids: np.ndarray, goal_ids: np.ndarray, latents: np.ndarray, steps: int) -> Played:
        """One episode for each row, at that row's latent. It reads no success flag."""
        agent, one_hots = self.script.at_latents(self.agent, latents), np.eye(len(latents))
        obs, returns = [envs.reset(task_ids, goal_ids)], np.zeros(len(latents))
        for _ in range(steps):
            envs.step_async(agent.eval_action(np.hstack([obs[-1], one_hots])))
            next_obs, rewards, _ = envs.step_wait()
            obs.append(next_obs)
            returns += rewards
        return Played(returns, np.stack(obs, 1))

    def score(self, names: Sequence[str], latents: np.ndarray, goals: int, horizon: int) -> dict[str, Any]:
        """The standard evaluation, with each of these tasks at its row of `latents`."""
        simulator, tasks = self.on_goals(names)
        with simulator.envs(tasks, EVAL_ROWS) as envs:
            return evaluate(self.script.at_latents(self.agent, latents), envs, tasks.names, goals, horizon)
