"""A TE-PPO run's frozen policy, played with each task at a latent of our choosing."""

from typing import Any

import numpy as np

from ..common import simulator
from ..common.errors import UserError
from ..evaluating.loading import open_run
from ..evaluating.problem import Goals


class Skills:
    def __init__(self, options: Any) -> None:
        self.options = options
        self.problem, self.agent = open_run(options.run, options.script)
        self.config, self.script = self.problem.config, self.problem.script
        if "mean_latents" not in self.script.__all__:
            raise UserError(f"the policy of {options.run} takes no latents; give a run of te_ppo_mt50.py, and today's script")
        self.embeddings = self.script.mean_latents(self.agent)  # (tasks, latent)
        self.about = {"run": options.run, "run_id": self.config.run.id, "seed": options.seed, "goals": options.goals}

    def play(self, envs: Any, goals: Goals, goal: int, latents: np.ndarray) -> np.ndarray:
        """An episode of each task, as long as in training. Returns the observations (tasks, steps + 1, numbers)."""
        agent = self.script.at_latents(self.agent, latents, list(goals))
        starts = [(task, goals[task][goal], goal) for task in goals]
        steps = self.problem.play(agent, envs, starts, self.problem.args().episode_length)
        return np.stack([obs for obs, *_ in steps] + [envs.obs], 1)

    def score(self, envs: Any, goals: Goals, latents: np.ndarray) -> dict[str, Any]:
        agent = self.script.at_latents(self.agent, latents, list(goals))
        return simulator.evaluate(agent, envs, goals, self.options.goals, self.options.episode_length)
