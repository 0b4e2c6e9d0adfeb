"""Speed, core use and memory of a training command, watched from outside."""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ..common.errors import UserError

WRAPPED_MAKE_ENV = """
bare_make_env = make_env
make_env = lambda *arguments: gymnasium.Wrapper(bare_make_env(*arguments))
"""


class Training(NamedTuple):
    seconds_to_first_step: float
    steps_per_second: float
    busy_cores: float
    peak_bytes: int  # of all processes, replay included


def memory_bytes(process: psutil.Process) -> int:
    """The proportional set size. Only Linux has it; the unique set size leaves shared pages out."""
    memory = process.memory_full_info()
    return getattr(memory, "pss", memory.uss)


def watch_training(script: Path, flags: list[str]) -> Training:
    """Runs the command. Rates cover its second half, when it is learning and most resets are cached."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(script), *flags, "--eval-every", "0", "--run-dir", folder]
        command += ["--final-eval-goals", "1", "--eval-episode-length", "1"]
        started = time.time()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as process:
            assert process.stdout
            opening = "".join(itertools.takewhile(lambda line: not line.startswith("step "), process.stdout))
            first_step, samples, peak = time.time() - started, [], 0
            while process.poll() is None:
                with suppress(psutil.Error):
                    family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
                    samples.append((time.time(), sum(sum(member.cpu_times()[:2]) for member in family)))
                    if len(samples) % 20 == 1:  # slow to read
                        peak = max(peak, sum(map(memory_bytes, family)))
                time.sleep(0.25)
            if process.returncode:
                raise UserError(f"{' '.join(command)} failed:\n{(opening + process.stdout.read())[-1000:]}")
        rounds = EventAccumulator(folder).Reload().Scalars("charts/SPS")
    first, last = rounds[len(rounds) // 2 - 1], rounds[-1]
    times, cpu_seconds = np.array(samples).T
    busy = np.diff(np.interp([first.wall_time, last.wall_time], times, np.maximum.accumulate(cpu_seconds))).item()
    seconds = last.wall_time - first.wall_time
    return Training(first_step, (last.step - first.step) / seconds, busy / seconds, peak)


def command_seconds(script: Path, flags: Sequence[str] = ()) -> float:
    """From start to exit, with the script's own budget and evaluations."""
    with tempfile.TemporaryDirectory() as folder:
        command, started = [sys.executable, str(script), *flags, "--device", "cpu", "--run-dir", folder], time.perf_counter()
        process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
        if process.returncode:
            raise UserError(f"{' '.join(command)} failed:\n{process.stdout[-1000:]}")
        return time.perf_counter() - started


def speeds_in_turns(scripts: list[Path], flags: list[str], turns: int) -> list[float]:
    """Steps per second of each script. The order reverses each turn, so that a drift of the host falls on all alike."""
    speeds: list[list[float]] = [[] for _ in scripts]
    order = list(range(len(scripts)))
    for _ in range(turns):
        for index in order:
            speeds[index].append(watch_training(scripts[index], flags).steps_per_second)
            print(f"  {scripts[index]}: {speeds[index][-1]:,.0f} steps/s", flush=True)
        order.reverse()
    return [statistics.harmonic_mean(values) for values in speeds]


def wrapped_copy(script: Path, folder: Path) -> Path:
    """The script, with a wrapper that does nothing around what its make_env returns."""
    definitions, guard, call = script.read_text(encoding="utf-8").rpartition('if __name__ == "__main__":')
    copy = folder / f"wrapped_{script.name}"
    copy.write_text(definitions + WRAPPED_MAKE_ENV + guard + call, encoding="utf-8")
    return copy
