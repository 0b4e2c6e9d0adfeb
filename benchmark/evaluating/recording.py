"""Plays an agent as an evaluation does, and keeps its episodes: for datasets, and for videos."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..common.simulator import Start, VectorEnv, Workers
from ..filming.poses import Pose
from .trials import TrialRules, Trials


@dataclass
class Episode:
    """It has one more observation than it has steps."""

    start: Start
    observations: list[np.ndarray]
    actions: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    successes: list[bool] = field(default_factory=list)
    terminated: bool = False
    solved_at: int | None = None  # the number of steps to its first success
    poses: dict[int, Pose] = field(default_factory=dict)  # by the number of steps played

    @property
    def steps(self) -> int:
        return len(self.actions)


class Recording(NamedTuple):
    """What to keep of a trial. A multi-task agent's trial is one episode."""

    episodes: int = 1  # how many of its last ones
    steps_after_success: int | None = None  # then its last episode ends; None to play it to the end
    pose_every: int = 0  # steps between poses; 0 for none
    last_pose: int = 0  # the step after which no pose is needed


class Recorder(VectorEnv):
    """Environments that keep their episodes. Each trial's last episode ends as `recording` says, and not at a success."""

    def __init__(self, workers: Workers, rules: TrialRules | None, recording: Recording) -> None:
        super().__init__(workers)
        self.rules = rules
        self.recording = recording
        self.trial_length = rules["episodes"] if rules else 1
        self.trials: dict[tuple[str, int], list[Episode]] = {}  # by the task and the seed of their starts
        self.playing: list[list[Episode]] = []  # each environment's trial
        self.actions = np.zeros((0, 0), np.float32)  # in flight

    def play(self, agent: Any, starts: list[Start], horizon: int) -> list[list[Episode]]:
        """A trial for each start, and returns the episodes that are kept of each."""
        self.trials = {}
        if self.rules:
            Trials(agent, self, starts, horizon, self.rules).play()
        else:
            self._play_episodes(agent, starts, horizon)
        return [self.trials[start.task, start.seed][-self.recording.episodes :] for start in starts]

    def _play_episodes(self, agent: Any, starts: list[Start], horizon: int) -> None:
        tasks = [start.task for start in starts]
        obs = self.start(starts, horizon)
        agent.reset(np.ones(len(starts), bool))
        while self.steps_left.any():
            self.step_async(agent.eval_action(obs, tasks))
            obs, _ = self.step_wait()

    def start(self, starts: Sequence[Start], horizon: int, repeat: int = 1, training: bool = False) -> np.ndarray:
        obs = super().start(starts, horizon, repeat, training)
        self.playing = [[] for _ in starts]
        for start, trial in zip(starts, self.playing, strict=True):
            self.trials[start.task, start.seed] = trial
        self._begin_episodes(dict(enumerate(starts)))
        return obs

    def restart(self, starts: dict[int, Start]) -> None:
        super().restart(starts)
        self._begin_episodes(starts)

    def _begin_episodes(self, starts: dict[int, Start]) -> None:
        for index, start in starts.items():
            self.playing[index].append(Episode(start, [self.obs[index].copy()]))
        self._take_poses([index for index in starts if self._is_kept(index)])

    def _is_kept(self, index: int) -> bool:
        """Whether the episode that this environment is playing is among the last ones."""
        return len(self.playing[index]) > self.trial_length - self.recording.episodes

    def step_async(self, actions: Any) -> None:
        self.actions = actions.astype(np.float32)
        super().step_async(actions)

    def step_wait(self) -> tuple[np.ndarray, np.ndarray]:
        stepping = np.flatnonzero(self.steps_left).tolist()
        obs, rewards = super().step_wait()
        kept = [index for index in stepping if self._is_kept(index)]
        for index in kept:
            self._add_step(index, float(rewards[index]))
        self._take_poses(kept)
        return obs, rewards

    def _add_step(self, index: int, reward: float) -> None:
        trial = self.playing[index]
        episode = trial[-1]
        episode.observations.append(self.obs[index].copy())
        episode.actions.append(self.actions[index])
        episode.rewards.append(reward)
        episode.successes.append(bool(self.succeeding[index]))
        episode.terminated = bool(self.terminated[index])
        if episode.solved_at is None and self.succeeding[index]:
            episode.solved_at = episode.steps

        if len(trial) == self.trial_length:
            self.solved[index] = False  # or `Trials` would end the episode here
            extra_steps = self.recording.steps_after_success
            if episode.solved_at is not None and extra_steps is not None and episode.steps >= episode.solved_at + extra_steps:
                self.steps_left[index] = 0

    def _needs_pose(self, index: int) -> bool:
        """At regular steps, and at any step that may be the last to be shown."""
        episode = self.playing[index][-1]
        if not self.recording.pose_every or episode.steps > self.recording.last_pose:
            return False
        may_be_last = self.steps_left[index] == 0 or episode.steps in (episode.solved_at, self.recording.last_pose)
        return episode.steps % self.recording.pose_every == 0 or may_be_last

    def _take_poses(self, indices: list[int]) -> None:
        needed = [index for index in indices if self._needs_pose(index)]
        if not needed:
            return
        self.workers.send("poses", needed)
        for index, pose in self.workers.receive().items():
            episode = self.playing[index][-1]
            first = episode.poses.get(0, pose)
            if pose.looks == first.looks:  # most of its size, and so stored once
                pose = pose._replace(looks=first.looks)
            episode.poses[episode.steps] = pose
