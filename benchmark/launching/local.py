"""Runs jobs on this machine, each on cores and a GPU of its own."""

import functools
import os
import signal
import subprocess
import time
from typing import NamedTuple

from .jobs import Job, flag_value
from .progress import Progress, catch_signals

CAN_PIN = hasattr(os, "sched_setaffinity")


class Running(NamedTuple):
    job: Job
    process: subprocess.Popen
    cores: list[int]
    gpu: str | None


def available_cores() -> list[int]:
    from cleanmeta.mtsac_mt import usable_cores

    return sorted(os.sched_getaffinity(0))[: usable_cores()] if CAN_PIN else list(range(usable_cores()))


def available_gpus() -> list[str]:
    import torch

    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def gpu_choices(job: Job, gpus: list[str]) -> list[str]:
    """The GPUs that a job may run on; none if it needs none, or names one that is missing."""
    device = flag_value(job.flags, "device") or "auto"
    if device.startswith("cuda:") and device[5:].isdigit():
        return gpus[int(device[5:]) :][:1]
    return [] if device == "cpu" else gpus


def start(job: Job, cores: list[int], gpu: str | None) -> Running:
    environment = os.environ | {"OMP_NUM_THREADS": str(len(cores)), "PYTHONUNBUFFERED": "1"}
    if gpu is not None and not (flag_value(job.flags, "device") or "").startswith("cuda:"):
        environment["CUDA_VISIBLE_DEVICES"] = gpu
    pin = functools.partial(os.sched_setaffinity, 0, cores) if CAN_PIN else None
    flags = () if CAN_PIN or flag_value(job.flags, "num-workers") else ("--num-workers", str(len(cores) - 1))
    # In a session of its own, a run gets Ctrl-C once, from the launcher.
    return Running(job, job.start(flags, env=environment, preexec_fn=pin, start_new_session=True), cores, gpu)


def run_locally(jobs: list[Job], progress: Progress, max_parallel: int | None, runs_per_gpu: int) -> int:
    """Returns the signal that stopped the launch, or 0."""
    free_cores, gpus = available_cores(), available_gpus()
    free_gpus, waiting, signalled = gpus * runs_per_gpu, list(jobs), False
    running: list[Running] = []
    for job in jobs:
        job.record("waiting")
    with catch_signals([signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2]) as stop:
        while running or (waiting and not stop):
            while waiting and not stop:
                choices = gpu_choices(waiting[0], gpus)
                usable_gpus = [gpu for gpu in free_gpus if gpu in choices]
                slots = min(len(waiting), len(free_cores), (max_parallel or len(jobs)) - len(running))
                if (slots := min(slots, len(usable_gpus)) if choices else slots) == 0:
                    break
                gpu = free_gpus.pop(free_gpus.index(usable_gpus[0])) if choices else None
                share = len(free_cores) // slots
                running.append(start(waiting.pop(0), free_cores[:share], gpu))
                del free_cores[:share]
            time.sleep(0.3)
            if stop and not signalled:
                signalled = True
                for run in running:
                    run.process.terminate()
            for run in [run for run in running if run.process.poll() is not None]:
                run.job.record_exit(run.process.returncode, asked_to_stop=bool(stop))
                running.remove(run)
                free_cores += run.cores
                free_gpus += [] if run.gpu is None else [run.gpu]
            progress.show()
    return stop[0] if stop else 0
