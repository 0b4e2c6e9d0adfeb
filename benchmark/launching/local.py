"""Runs jobs on this machine, each on cores of its own, and spread over the GPUs."""

import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from . import hardware
from .jobs import Job
from .progress import Progress
from .signals import catch_signals
from .survivors import is_alive, trainers_by_folder


class Running(NamedTuple):
    job: Job
    process: subprocess.Popen | psutil.Process  # the second if another launcher started it
    cores: list[int]
    gpu: str | None


class Queue:
    def __init__(self, jobs: list[Job], progress: Progress, max_parallel: int | None, runs_per_gpu: int) -> None:
        self.waiting, self.progress = list(jobs), progress
        self.max_parallel, self.runs_per_gpu = max_parallel or len(jobs), runs_per_gpu
        self.cores, self.gpus = hardware.available_cores(), hardware.available_gpus()
        self.running: list[Running] = []

    def free_cores(self) -> list[int]:
        return [core for core in self.cores if not any(core in run.cores for run in self.running)]

    def gpu_room(self, gpu: str) -> int:
        return max(0, self.runs_per_gpu - sum(run.gpu == gpu for run in self.running))

    def slots(self, job: Job) -> int:
        """How many jobs like this one could start now."""
        slots = min(len(self.waiting), len(self.free_cores()), self.max_parallel - len(self.running))
        choices = hardware.gpu_choices(job, self.gpus)
        return min(slots, sum(map(self.gpu_room, choices))) if choices else slots

    def follow_survivors(self) -> None:
        """Takes over the waiting jobs whose folders are in use, so that none is started twice."""
        trainers = trainers_by_folder()
        for job in [job for job in self.waiting if job.folder.resolve() in trainers]:
            process = trainers[job.folder.resolve()]
            with suppress(psutil.Error):  # it has just ended
                cores = process.cpu_affinity() if hardware.can_pin() else self.free_cores()[: 1 + len(process.children())]
                choices = hardware.gpu_choices(job, self.gpus)
                gpu = choices[0] if len(choices) == 1 else process.environ().get("CUDA_VISIBLE_DEVICES")
                self.running.append(Running(job, process, cores, gpu))
                self.waiting.remove(job)
                self.progress.show(job, f"still training as process {process.pid}; following it")

    def start_what_fits(self) -> None:
        if self.waiting and self.slots(self.waiting[0]) > 0:
            self.follow_survivors()
        while self.waiting and (slots := self.slots(self.waiting[0])) > 0:
            job, free = self.waiting.pop(0), self.free_cores()
            cores = free[: len(free) // slots]
            gpu = max(hardware.gpu_choices(job, self.gpus), key=self.gpu_room, default=None)
            self.running.append(Running(job, hardware.start_on(job, cores, gpu), cores, gpu))

    def collect(self, stopping: bool) -> None:
        for run in list(self.running):
            job, process = run.job, run.process
            if is_alive(process) if isinstance(process, psutil.Process) else process.poll() is None:
                self.progress.show(job, "running")
                continue
            self.running.remove(run)
            if isinstance(process, subprocess.Popen):
                job.record_exit(process.returncode, asked_to_stop=stopping)
            elif job.status() in ("running", "finished") and job.result.exists():  # it had this job's flags
                job.record("finished")
            elif stopping:
                job.record("stopped")
            else:  # its exit code is unknown, so the script decides what is left to do
                job.record("waiting")
                self.waiting.insert(0, job)
            self.progress.show(job, job.status())

    def stop(self) -> None:
        for run in self.running:
            with suppress(psutil.NoSuchProcess):
                run.process.terminate()


def run_locally(jobs: list[Job], progress: Progress, max_parallel: int | None, runs_per_gpu: int) -> int:
    """Returns the signal that stopped the launch, or 0."""
    queue = Queue(jobs, progress, max_parallel, runs_per_gpu)
    with catch_signals("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR2") as stop:
        queue.follow_survivors()
        for job in queue.waiting:
            job.record("waiting")
        while (queue.running or queue.waiting) and not stop:
            queue.start_what_fits()
            time.sleep(0.3)
            queue.collect(stopping=bool(stop))
        queue.stop()
        while queue.running:
            time.sleep(0.3)
            queue.collect(stopping=True)
    return stop[0] if stop else 0
