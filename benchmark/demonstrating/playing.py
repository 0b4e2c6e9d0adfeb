"""Plays a policy's episodes, a batch at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from metaworld.evaluation import Timestep

from cleanmeta.template import ACTION_DIM, GOALS_PER_TASK, OBS_DIM

from ..evaluating.environments import TaskSet


class Demonstration(NamedTuple):
    task: str
    goal: np.ndarray  # Meta-World's rand_vec
    observations: np.ndarray  # (steps + 1, 39)
    actions: np.ndarray  # (steps, 4)
    rewards: np.ndarray  # (steps,)
    successes: np.ndarray  # (steps,)


class Player(NamedTuple):
    agent: Any
    envs: Any
    tasks: TaskSet
    horizon: int
    noise: float
    trial_episodes: int  # 0 for a multi-task agent
    rng: np.random.Generator

    def play(self, task_ids: np.ndarray, goal_ids: np.ndarray) -> list[Demonstration]:
        """One episode in each row. A meta-RL agent plays a trial, of which the last episode is kept."""
        if self.trial_episodes:
            self.agent.init()
        for _ in range(self.trial_episodes - 1):
            self._episodes(task_ids, goal_ids)
        return self._episodes(task_ids, goal_ids)

    def _episodes(self, task_ids: np.ndarray, goal_ids: np.ndarray) -> list[Demonstration]:
        rows, one_hots = len(task_ids), np.eye(len(self.tasks.names))[task_ids]
        obs, actions = np.empty((rows, self.horizon + 1, OBS_DIM)), np.empty((rows, self.horizon, ACTION_DIM), np.float32)
        rewards, successes = np.empty((rows, self.horizon)), np.empty((rows, self.horizon), bool)
        obs[:, 0], lengths, never = self.envs.reset(task_ids, goal_ids), np.zeros(rows, int), np.zeros(rows, bool)
        self.agent.reset(~never)
        for step in range(self.horizon):
            if self.trial_episodes:
                chosen, extras = self.agent.adapt_action(obs[:, step])
            else:
                chosen = self.agent.eval_action(np.hstack([obs[:, step], one_hots]))
            actions[:, step] = (chosen + self.rng.normal(0, self.noise, chosen.shape)).clip(-1, 1)
            lengths += ~self.envs.rows["ended"][:rows] if "ended" in self.envs.rows.dtype.names else 1  # format 1 never ends
            self.envs.step_async(actions[:, step])
            obs[:, step + 1], rewards[:, step], successes[:, step] = self.envs.step_wait()
            if self.trial_episodes:
                last = never | (step == self.horizon - 1)
                self.agent.step(Timestep(obs[:, step], actions[:, step], rewards[:, step], never, last, extras))
        return [
            Demonstration(
                self.tasks.names[task],
                self.tasks.goals[task][goal],
                obs[row, : length + 1],
                *(values[row, :length] for values in (actions, rewards, successes)),
            )
            for row, (task, goal, length) in enumerate(zip(task_ids, goal_ids, lengths, strict=True))
        ]


class Quotas:
    """Shares the episodes equally among the tasks, each of which walks through its goals in order.

    With `successes_only`, a task that has failed on every goal in a row is given up, and the others take its share.
    """

    def __init__(self, num_tasks: int, episodes: int, successes_only: bool) -> None:
        self.episodes, self.successes_only = episodes, successes_only
        self.played, self.kept, self.failures = np.zeros((3, num_tasks), int)

    @property
    def given_up(self) -> np.ndarray:
        return self.failures >= GOALS_PER_TASK

    def missing(self) -> np.ndarray:
        """For each task."""
        going, missing = np.flatnonzero(~self.given_up), np.zeros_like(self.kept)
        share, remainder = divmod(self.episodes - self.kept[self.given_up].sum(), max(len(going), 1))
        missing[going] = (share + (np.arange(len(going)) < remainder) - self.kept[going]).clip(0)
        return missing

    def batches(self, player: Player) -> Iterator[list[Demonstration]]:
        while (missing := self.missing()).any():
            # A task that fails tries several goals at once. Rows of few tasks simulate faster than a mixture.
            wanted = np.where(missing > 0, np.maximum(missing, self.failures), 0).clip(max=player.envs.capacity)
            task_ids = np.repeat(np.arange(len(wanted)), wanted)[: player.envs.capacity]
            goal_ids = self.played[task_ids] + np.arange(len(task_ids)) - np.searchsorted(task_ids, task_ids)
            batch = []
            for task, episode in zip(task_ids, player.play(task_ids, goal_ids % GOALS_PER_TASK), strict=True):
                if missing[task] and not self.given_up[task]:
                    counts = episode.successes.any() or not self.successes_only
                    self.played[task] += 1
                    self.failures[task] = 0 if counts else self.failures[task] + 1
                    if counts:
                        self.kept[task] += 1
                        missing[task] -= 1
                        batch.append(episode)
            yield batch
