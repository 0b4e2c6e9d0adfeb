"""Renders recorded poses on every core, in order, and only a little ahead of whoever takes the frames."""

import sys
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from joblib.externals.loky import ProcessPoolExecutor

from ..common import simulator
from ..common.errors import UserError
from ..common.machine import usable_cores
from ..evaluating.problem import Problem
from .poses import Pose
from .rendering import View, ignore_interrupts, render
from .scenes import HiddenChange, Scene, changed_scene, check_cameras, stock_scene

MOST_PROCESSES = 32
POSES_PER_JOB = 32
JOBS_AHEAD = 2  # for each process
IDLE_SECONDS = 120  # after which a process ends, so that none outlives a command that was killed

Subject = TypeVar("Subject")


class Take(NamedTuple, Generic[Subject]):
    """The poses of one episode."""

    subject: Subject  # whatever the caller wants back with the frames
    task: str
    poses: list[Pose]


class Job(NamedTuple):
    """A part of a take, which one process renders."""

    take: Take
    frames: Future
    ends_take: bool


class Studio:
    """Its processes are started anew, since OpenGL does not survive a fork, and MuJoCo chooses its backend on import."""

    def __init__(self, backend: str, view: View) -> None:
        self.view = view
        self.scenes: dict[str, Scene] = {}  # by task
        self.folder = tempfile.TemporaryDirectory()  # for models that have no file of their own
        self.processes = min(usable_cores(), MOST_PROCESSES)
        variables = {"MUJOCO_GL": backend, "LP_NUM_THREADS": "0"}  # the second keeps Mesa to one thread
        self.pool = ProcessPoolExecutor(self.processes, timeout=IDLE_SECONDS, initializer=ignore_interrupts, env=variables)

    def close(self) -> None:
        self.pool.shutdown()  # after the few jobs that have been started
        self.folder.cleanup()

    def set_up(self, problem: Problem, goals: simulator.Goals, must_be_faithful: bool) -> None:
        """Finds each task's scene, or refuses. Call it before any playing."""
        for number, task in enumerate(goals):
            with problem.build(task) as env:
                sawyer: Any = env.unwrapped
                check_cameras(sawyer.model, self.view.cameras)
                self.scenes[task] = stock_scene(sawyer)
                if not problem.environment:
                    continue
                simulator.start_episode(env, problem.args(), simulator.Start(task, goals[task][0], seed=0))
                try:
                    self.scenes[task] = changed_scene(sawyer, Path(self.folder.name, f"{number}.mjb"))
                except HiddenChange as refusal:
                    if must_be_faithful:
                        raise
                    print(f"warning: {refusal}", file=sys.stderr)

    def film(self, takes: Iterable[Take[Subject]]) -> Iterator[tuple[Subject, np.ndarray]]:
        """Each take's subject, and its frames (poses, cameras, size, size, 3)."""
        parts = []
        try:
            for job in self._jobs_in_order(takes):
                parts.append(job.frames.result())
                if job.ends_take:
                    yield job.take.subject, np.concatenate(parts)
                    parts = []
        except BrokenExecutor:
            raise UserError("a rendering process died, perhaps for lack of memory; lower --size, or use fewer cores") from None

    def _jobs_in_order(self, takes: Iterable[Take]) -> Iterator[Job]:
        """Each comes once enough later ones have been started to keep every process busy."""
        started: deque[Job] = deque()
        for take in takes:
            for first in range(0, len(take.poses), POSES_PER_JOB):
                end = first + POSES_PER_JOB
                frames = self.pool.submit(render, self.scenes[take.task], self.view, take.poses[first:end])
                started.append(Job(take, frames, ends_take=end >= len(take.poses)))
                if len(started) > JOBS_AHEAD * self.processes:
                    yield started.popleft()
        yield from started
