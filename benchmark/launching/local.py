"""Runs jobs on this machine, each with its share of the cores, and spread over the GPUs."""

import functools
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import filelock
import joblib
import psutil

from ..common.files import read_launch_record
from .folders import locked
from .jobs import Job, catch_signals


@functools.cache
def available_gpus() -> list[str]:
    """Those that torch can use. Another process asks, so that the launcher does not hold torch's memory for hours."""
    answer = subprocess.run([sys.executable, "-Pc", "import torch; print(torch.cuda.device_count())"], capture_output=True)
    count = int(answer.stdout or 0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def is_in_use(job: Job) -> bool:
    with suppress(filelock.Timeout), locked(job.folder):
        return False
    return True


class Running(NamedTuple):
    job: Job
    process: subprocess.Popen | None  # None if this launcher did not start it
    cores: int
    gpu: str | None

    def stop(self) -> bool:
        """Returns False for a run that no launcher started on this machine, which is left alone."""
        record = read_launch_record(self.job.folder)
        with suppress(psutil.Error, KeyError):
            process = self.process or psutil.Process(record["pid"])
            if isinstance(process, subprocess.Popen) or abs(process.create_time() - record["started"]) < 2:  # ids are reused
                process.terminate()
                return True
        return False


@dataclass
class Queue:
    waiting: list[Job]
    max_parallel: int
    runs_per_gpu: int
    running: list[Running] = field(default_factory=list)

    def gpu_room(self, gpu: str) -> int:
        return max(0, self.runs_per_gpu - sum(run.gpu == gpu for run in self.running))

    def start_next(self) -> bool:
        """Returns whether there was room."""
        job = self.waiting[0]
        device, _, index = job.given.get("device", "auto").partition(":")
        gpus = [] if device == "cpu" else available_gpus()
        if index.isdecimal():
            gpus = gpus[int(index) :][:1]
        free = joblib.cpu_count() - sum(run.cores for run in self.running)
        slots = min(len(self.waiting), free, self.max_parallel - len(self.running))
        if gpus:
            slots = min(slots, sum(map(self.gpu_room, gpus)))
        if slots <= 0:
            return False
        cores = free // slots
        gpu = max(gpus, key=self.gpu_room, default=None)
        if gpu and not index:
            job.environment = job.environment | {"CUDA_VISIBLE_DEVICES": gpu}
        process = job.start(cores, start_new_session=True)  # so that it gets Ctrl-C once, from the launcher
        job.record("running", pid=process.pid, started=psutil.Process(process.pid).create_time(), cores=cores, gpu=gpu)
        self.running.append(Running(self.waiting.pop(0), process, cores, gpu))
        return True

    def collect(self, stopping: bool) -> None:
        time.sleep(0.2)
        for run in list(self.running):
            is_alive = run.process.poll() is None if run.process else is_in_use(run.job)
            if is_alive:
                run.job.show("running")
                continue
            self.running.remove(run)
            if run.process:
                run.job.record_exit(run.process.returncode, asked_to_stop=stopping)
            else:  # its flags and exit code are unknown, so the script decides what is left to do
                run.job.record("stopped" if stopping else "waiting")
                self.waiting.insert(0, run.job)
            run.job.show(run.job.status())


def run_locally(jobs: list[Job], max_parallel: int | None, runs_per_gpu: int) -> int:
    """Returns the signal that stopped the launch, or 0."""
    queue = Queue([], max_parallel or len(jobs), runs_per_gpu)
    for job in jobs:
        if is_in_use(job):  # a run outlives a launcher that is killed
            record = read_launch_record(job.folder)
            queue.running.append(Running(job, None, record.get("cores", 1), record.get("gpu")))
            job.show("already training; following it")
        else:
            job.record("waiting")
            queue.waiting.append(job)
    with catch_signals("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR2") as signals:
        while (queue.running or queue.waiting) and not signals:
            if not (queue.waiting and queue.start_next()):
                queue.collect(stopping=False)
        queue.running = [run for run in queue.running if run.stop()]
        while queue.running:
            queue.collect(stopping=True)
    return signals[0] if signals else 0
