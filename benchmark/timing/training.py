"""The speed and memory of a command, watched from outside."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ..common.errors import UserError
from ..common.scripts import BUNDLED

ROOT = BUNDLED["template"].parents[1]
NO_EVALUATION = ["--eval-every", 0, "--final-eval-goals", 1, "--eval-episode-length", 1]


def watch(arguments: list, cores: int = 0, time_limit: float = float("inf")) -> tuple[float, float]:
    """Runs Python, pinned to `cores` if given. Returns the seconds to its exit, and the peak GB of all its processes."""
    command = [sys.executable, *map(str, arguments)]
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log, psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, cwd=ROOT) as process:
        if cores and hasattr(process, "cpu_affinity"):  # macOS has none
            process.cpu_affinity(process.cpu_affinity()[:cores])
        while not psutil.wait_procs([process], timeout=1)[0]:
            with suppress(psutil.Error):  # only Linux has the proportional set size
                sizes = [member.memory_full_info() for member in [process, *process.children(recursive=True)]]
                peak = max(peak, sum(getattr(size, "pss", size.uss) for size in sizes))
            if time.perf_counter() - started > time_limit:
                process.kill()
                raise UserError(f"{' '.join(command)}\ntook more than {time_limit:g} s")
        if process.returncode:
            log.seek(0)
            last_words = log.read()[-1000:].decode(errors="replace")
            raise UserError(f"{' '.join(command)} ended with exit code {process.returncode}:\n{last_words}")
    return time.perf_counter() - started, peak / 1e9


def train(arguments: list, cores: int = 0, time_limit: float = float("inf")) -> tuple[float, float]:
    """Steps per second in the second half of a run, when it is learning, and the peak GB."""
    with tempfile.TemporaryDirectory() as folder:
        _, memory = watch([*arguments, *NO_EVALUATION, "--run-dir", folder], cores, time_limit)
        rounds = EventAccumulator(folder).Reload().Scalars("charts/SPS")
    first, last = rounds[len(rounds) // 2 - 1], rounds[-1]
    return (last.step - first.step) / (last.wall_time - first.wall_time), memory


def train_in_turns(programs: list[list], flags: list, cores: int, turns: int) -> list[tuple[float, float]]:
    """Each one's mean speed and peak GB. The order reverses each turn, so that a drift of the host falls on all alike."""
    speeds: list[list[float]] = [[] for _ in programs]
    peaks, order = [0.0] * len(programs), list(range(len(programs)))
    for _ in range(turns):
        for index in order:
            speed, memory = train([*programs[index], *flags, "--device", "cpu", "--num-workers", cores - 1], cores)
            print(f"  {programs[index][-1]}: {speed:,.0f} steps/s", flush=True)
            speeds[index].append(speed)
            peaks[index] = max(peaks[index], memory)
        order.reverse()
    return list(zip(map(statistics.harmonic_mean, speeds), peaks, strict=True))
