"""The cores and GPUs of this machine, and how a run is kept to its share."""

import functools
import os
import subprocess

import torch

from cleanmeta.template import usable_cores

from .jobs import Job


def can_pin() -> bool:
    """Under a CPU quota no core is ours in particular, and every container on the host would pick the same first ones."""
    return hasattr(os, "sched_setaffinity") and usable_cores() == len(os.sched_getaffinity(0))


def available_cores() -> list[int]:
    """Where runs are not pinned, these are only counters."""
    return sorted(os.sched_getaffinity(0)) if can_pin() else list(range(usable_cores()))


def available_gpus() -> list[str]:
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def gpu_choices(job: Job, gpus: list[str]) -> list[str]:
    """The GPUs that a job may run on; none if it needs none, or names one that is missing."""
    device = job.given.get("device", "auto")
    if device.startswith("cuda:") and device[5:].isdecimal():
        return gpus[int(device[5:]) :][:1]
    return [] if device == "cpu" else gpus


def start_on(job: Job, cores: list[int], gpu: str | None) -> subprocess.Popen:
    environment = os.environ | {"OMP_NUM_THREADS": str(len(cores)), "PYTHONUNBUFFERED": "1"}
    if gpu is not None and not job.given.get("device", "").startswith("cuda:"):
        environment["CUDA_VISIBLE_DEVICES"] = gpu
    pin = functools.partial(os.sched_setaffinity, 0, cores) if can_pin() else None
    flags: tuple[str, ...] = ()
    if not pin and "num-workers" not in job.given:
        threads = job.given.get("torch-threads", "")
        flags = "--num-workers", str(max(0, len(cores) - (int(threads) if threads.isdecimal() else 1)))
    # In a session of its own, a run gets Ctrl-C once, from the launcher.
    return job.start(flags, env=environment, preexec_fn=pin, start_new_session=True)
