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
POSES_PER_JOB = 64
JOBS_AHEAD = 2  # for each process
IDLE_SECONDS = 120  # after which a process ends, so that none outlives a command that was killed

Subject = TypeVar("Subject")


class Take(NamedTuple, Generic[Subject]):
    """The poses of one episode."""

    subject: Subject  # whatever the caller wants back with the frames
    task: str
    poses: list[Pose]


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
        self.pool.shutdown(kill_workers=True)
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
        pending: deque[tuple[Subject, list[Future]]] = deque()
        try:
            for take in takes:
                pending.append((take.subject, self._submit(take)))
                while self._jobs_behind_the_first(pending) >= JOBS_AHEAD * self.processes:
                    yield self._finish(*pending.popleft())
            while pending:
                yield self._finish(*pending.popleft())
        except BrokenExecutor:
            raise UserError("a rendering process died, perhaps for lack of memory; lower --size, or use fewer cores") from None

    def _submit(self, take: Take) -> list[Future]:
        jobs = []
        for first in range(0, len(take.poses), POSES_PER_JOB):
            poses = take.poses[first : first + POSES_PER_JOB]
            jobs.append(self.pool.submit(render, self.scenes[take.task], self.view, poses))
        return jobs

    @staticmethod
    def _jobs_behind_the_first(pending: deque[tuple[Subject, list[Future]]]) -> int:
        return sum(len(jobs) for _, jobs in list(pending)[1:])

    @staticmethod
    def _finish(subject: Subject, jobs: list[Future]) -> tuple[Subject, np.ndarray]:
        return subject, np.concatenate([job.result() for job in jobs])
