"""The speed and memory of a command, watched from outside."""

import math
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import joblib
import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ..common.errors import UserError
from ..common.scripts import BUNDLED

ROOT = BUNDLED["template"].parents[1]
NO_EVALUATION = ["--eval-every", 0, "--final-eval-goals", 1, "--eval-episode-length", 1]


def watch(arguments: list, cores: int = 0, time_limit: float = math.inf, side: int | None = None) -> tuple[float, list]:
    """Runs Python, pinned to `cores` if given. Returns the seconds to its exit, and each second's GB of all its processes."""
    command = [sys.executable, *map(str, arguments)]
    started, memory = time.perf_counter(), [0.0]
    tick = 1 if side is None else 0.25  # with a `side`, 0 or 1, it runs in every other tick, and memory is not measured
    with tempfile.TemporaryFile() as log, psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, cwd=ROOT) as process:
        if cores and hasattr(process, "cpu_affinity"):  # macOS has none
            process.cpu_affinity(process.cpu_affinity()[:cores])
        while process.poll() is None:
            with suppress(psutil.Error):
                members = [process, *process.children(recursive=True)]
                if side is None:  # only Linux has the proportional set size
                    sizes = [member.memory_full_info() for member in members]
                    memory.append(sum(getattr(size, "pss", size.uss) for size in sizes) / 1e9)
                else:
                    for member in members:
                        member.resume() if time.time() // tick % 2 == side else member.suspend()
            time.sleep(tick - time.time() % tick)
            if time.perf_counter() - started > time_limit:
                process.kill()
                raise UserError(f"{' '.join(command)}\ntook more than {time_limit:g} s")
        if process.returncode:
            log.seek(0)
            last_words = log.read()[-1000:].decode(errors="replace")
            raise UserError(f"{' '.join(command)} ended with exit code {process.returncode}:\n{last_words}")
    return time.perf_counter() - started, memory


def train(arguments: list, cores: int = 0, time_limit: float = math.inf, side: int | None = None) -> tuple[float, float]:
    """Steps per second in the second half of a run, when it is learning, and the peak GB."""
    with tempfile.TemporaryDirectory() as folder:
        _, memory = watch([*arguments, *NO_EVALUATION, "--run-dir", folder], cores, time_limit, side)
        rounds = EventAccumulator(folder).Reload().Scalars("charts/SPS")
    first, last = rounds[len(rounds) // 2 - 1], rounds[-1]
    return (last.step - first.step) / (last.wall_time - first.wall_time), max(memory)


def train_in_turns(first: list, second: list, flags: list, cores: int, turns: int) -> list[float]:
    """Their speeds. The two alternate four times a second, because a shared host's speed changes within seconds."""
    flags = [*flags, "--device", "cpu", "--num-workers", cores - 1]
    both = [joblib.delayed(train)([*program, *flags], cores, side=side) for side, program in enumerate([first, second])]
    outcomes = [joblib.Parallel(2, prefer="threads")(both) for _ in range(turns)]
    return [2 * sum(turn[side][0] for turn in outcomes) / turns for side in (0, 1)]  # each had half the time
