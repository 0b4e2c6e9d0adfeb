"""The flags that say where and how runs are launched."""

import math
import re
from typing import Annotated, Literal

from pydantic import BaseModel

from ..common.errors import UserError, shortened
from ..common.flags import whole

MOST_RUNS = 10_000
MINUTES_IN_A_YEAR = 365 * 24 * 60
SLURM_TIME = re.compile(r"(?:(\d{1,9})-)?(\d{1,9}):(\d{1,9}):(\d{1,9})")  # [DAYS-]HOURS:MINUTES:SECONDS


class LaunchOptions(BaseModel):
    """Those that launch.py and baselines.py share."""

    dry_run: bool = False  # print the commands, and run nothing
    capture_video: bool = False  # render a video of each finished run
    launcher: Literal["local", "slurm"] = "local"  # run on this machine, or submit a Slurm job array
    max_parallel: Annotated[int | None, whole(1, MOST_RUNS)] = None  # the most runs at once; by default as many as fit
    runs_per_gpu: Annotated[int, whole(1, MOST_RUNS)] = 4  # the most runs that share a GPU of this machine
    partition: str | None = None  # Slurm's partition
    account: str | None = None  # Slurm's account
    time: str = "120"  # Slurm's time limit, in minutes or HH:MM:SS; a job that reaches it is requeued
    cpus: Annotated[int, whole(1, 1024)] = 2  # cores for each Slurm job
    gpus: Annotated[int, whole(0, 64)] = 0  # GPUs for each Slurm job
    mem: str | None = None  # memory for each Slurm job, such as 4G; by default the cluster's


def minutes(text: str) -> int:
    """The value of --time."""
    total = 0
    clock = SLURM_TIME.fullmatch(text)
    if clock:
        days, hours, whole_minutes, seconds = map(int, clock.groups("0"))
        total = (days * 24 + hours) * 60 + whole_minutes + math.ceil(seconds / 60)
    elif text.isdecimal():
        total = int(text)
    if not 1 <= total <= MINUTES_IN_A_YEAR:
        raise UserError(f"--time must be minutes or [DAYS-]HH:MM:SS, from a minute to a year, not {shortened(text)!r}")
    return total
