"""Runs jobs on this machine, each with its share of the cores, and spread over the GPUs."""

import functools
import os
import subprocess
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import filelock
import psutil

from ..common.files import read_launch_record
from ..common.machine import usable_cores
from .folders import locked
from .jobs import Job, catch_signals

POLL_SECONDS = 0.2
START_TOLERANCE = 2  # seconds by which two readings of a process's start may differ


@functools.cache
def available_gpus() -> list[str]:
    """Those that torch can use. Another process asks, so that the launcher does not hold torch's memory for hours."""
    answer = subprocess.run([sys.executable, "-Pc", "import torch; print(torch.cuda.device_count())"], capture_output=True)
    count = int(answer.stdout or 0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible:
        return visible.split(",")[:count]
    return [str(index) for index in range(count)]


def gpus_for(device: str) -> list[str]:
    """Those on which a script with this --device may run."""
    if device == "cpu":
        return []
    index = device.partition(":")[2]
    if index.isdecimal():
        return available_gpus()[int(index) : int(index) + 1]
    return available_gpus()


def is_in_use(job: Job) -> bool:
    with suppress(filelock.Timeout), locked(job.folder):
        return False
    return True


class Running(NamedTuple):
    """A job that is training, and what it has of the machine."""

    job: Job
    process: subprocess.Popen | None  # None if this launcher did not start it
    cores: int
    gpu: str | None

    def is_alive(self) -> bool:
        if self.process is None:
            return is_in_use(self.job)
        return self.process.poll() is None

    def stop(self) -> bool:
        """Returns False for a run that no launcher started on this machine, which is left alone."""
        if self.process is not None:
            self.process.terminate()
            return True
        record = read_launch_record(self.job.folder)
        with suppress(psutil.Error, KeyError):
            process = psutil.Process(record["pid"])
            if abs(process.create_time() - record["started"]) < START_TOLERANCE:  # ids are reused
                process.terminate()
                return True
        return False


class Queue:
    """Starts jobs in order, as far as the cores and the GPUs have room."""

    def __init__(self, max_parallel: int, runs_per_gpu: int) -> None:
        self.max_parallel = max_parallel
        self.runs_per_gpu = runs_per_gpu
        self.waiting: list[Job] = []
        self.running: list[Running] = []

    def add(self, job: Job) -> None:
        if is_in_use(job):  # a run outlives a launcher that is killed
            record = read_launch_record(job.folder)
            self.running.append(Running(job, None, record.get("cores", 1), record.get("gpu")))
            job.show("already training; following it")
        else:
            job.record("waiting")
            self.waiting.append(job)

    def gpu_room(self, gpu: str) -> int:
        runs = sum(run.gpu == gpu for run in self.running)
        return max(0, self.runs_per_gpu - runs)

    def start_next(self) -> bool:
        """Returns whether there was a job to start, and room for it."""
        if not self.waiting:
            return False
        job = self.waiting[0]
        device = job.given.get("device", "auto")
        gpus = gpus_for(device)
        free_cores = usable_cores() - sum(run.cores for run in self.running)
        can_start = min(len(self.waiting), free_cores, self.max_parallel - len(self.running))
        if gpus:
            can_start = min(can_start, sum(map(self.gpu_room, gpus)))
        if can_start <= 0:
            return False

        cores = free_cores // can_start
        gpu = max(gpus, key=self.gpu_room, default=None)
        if gpu and ":" not in device:  # cuda:N counts among all the visible GPUs
            job.environment = job.environment | {"CUDA_VISIBLE_DEVICES": gpu}
        process = job.start(cores, in_own_session=True)  # so that it gets Ctrl-C once, from the launcher
        job.record("running", pid=process.pid, started=psutil.Process(process.pid).create_time(), cores=cores, gpu=gpu)
        self.waiting.pop(0)
        self.running.append(Running(job, process, cores, gpu))
        return True

    def collect(self, is_stopping: bool) -> None:
        """Waits a moment, and takes note of the runs that have ended."""
        time.sleep(POLL_SECONDS)
        for run in list(self.running):
            if run.is_alive():
                run.job.show("running")
                continue
            self.running.remove(run)
            if run.process:
                run.job.record_exit(run.process.returncode, asked_to_stop=is_stopping)
            else:  # its flags and exit code are unknown, so the script decides what is left to do
                run.job.record("stopped" if is_stopping else "waiting")
                self.waiting.insert(0, run.job)
            run.job.show(run.job.status())

    def stop(self) -> None:
        """Asks every run to save and stop, and waits for those that could be asked."""
        for run in list(self.running):
            if not run.stop():
                self.running.remove(run)
        while self.running:
            self.collect(is_stopping=True)


def run_locally(jobs: list[Job], max_parallel: int | None, runs_per_gpu: int) -> int:
    """Returns the signal that stopped the launch, or 0."""
    queue = Queue(max_parallel or len(jobs), runs_per_gpu)
    for job in jobs:
        queue.add(job)
    with catch_signals("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR2") as signals:
        while (queue.running or queue.waiting) and not signals:
            if not queue.start_next():
                queue.collect(is_stopping=False)
        queue.stop()
    return signals[0] if signals else 0
