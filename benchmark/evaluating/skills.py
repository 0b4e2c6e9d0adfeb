"""A TE-PPO run's frozen policy, played with each task at a latent of our choosing."""

from typing import Any

import numpy as np

from ..common import simulator
from ..common.errors import UserError
from ..common.files import Json
from .loading import open_run
from .options import LatentOptions
from .recording import Episode, Recorder, Recording


class Skills:
    """Latents are (tasks, latent), with a row for each task of `goals`."""

    def __init__(self, options: LatentOptions) -> None:
        self.run = options.run
        self.horizon = options.episode_length
        self.problem, self.agent = open_run(options.run, options.script)
        self.script: Any = self.problem.script
        if self.script is None or "mean_latents" not in self.script.__all__:
            raise UserError(f"the policy of {options.run} takes no latents; give a run of te_ppo_mt50.py, and today's script")
        self.embeddings: np.ndarray = self.script.mean_latents(self.agent)

    def about(self, seed: int, goals: int) -> Json:
        """How a file of results begins."""
        return {"run": self.run, "run_id": self.problem.config.run.id, "seed": seed, "goals": goals}

    def play(self, workers: simulator.Workers, goals: simulator.Goals, goal: int, latents: np.ndarray) -> list[Episode]:
        """An episode of each task on its goal of this index, as long as in training."""
        agent = self.script.at_latents(self.agent, latents, list(goals))
        starts = [simulator.Start(task, goals[task][goal], seed=goal) for task in goals]
        recorder = Recorder(workers, rules=None, recording=Recording())
        return [trial[0] for trial in recorder.play(agent, starts, self.problem.args().episode_length)]

    def score(self, workers: simulator.Workers, goals: simulator.Goals, count: int, latents: np.ndarray) -> Json:
        agent = self.script.at_latents(self.agent, latents, list(goals))
        return simulator.evaluate(agent, simulator.VectorEnv(workers), goals, count, self.horizon)
