"""Speed, core use and memory of a training command, watched from outside; and of MT-SAC's update alone."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.flop_counter import FlopCounterMode

from cleanmeta import mtsac_mt as sac

from ..common.errors import UserError


class Training(NamedTuple):
    seconds_to_first_step: float
    steps_per_second: float
    busy_cores: float
    peak_bytes: int  # the proportional set size of all processes, replay included


def watch_training(script: Path, flags: list[str]) -> Training:
    """Runs the command. Rates cover its second half, when it is learning and most resets are cached."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(script), *flags, "--eval-every", "0", "--run-dir", folder]
        command += ["--final-eval-goals", "1", "--eval-episode-length", "1"]
        started = time.time()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            assert process.stdout
            any(line.startswith("step ") for line in process.stdout)
            first_step, samples, peak = time.time() - started, [], 0
            while process.poll() is None:
                with suppress(psutil.Error):
                    family = [parent := psutil.Process(process.pid), *parent.children()]
                    samples.append((time.time(), sum(sum(member.cpu_times()[:2]) for member in family)))
                    if len(samples) % 20 == 1:  # slow to read
                        peak = max(peak, sum(member.memory_full_info().pss for member in family))
                time.sleep(0.25)
            if process.returncode:
                raise UserError(f"{' '.join(command)} failed:\n{process.stdout.read()}")
        rounds = EventAccumulator(folder).Reload().Scalars("charts/SPS")
    first, last = rounds[len(rounds) // 2 - 1], rounds[-1]
    times, cpu_seconds = np.array(samples).T
    busy = np.diff(np.interp([first.wall_time, last.wall_time], times, np.maximum.accumulate(cpu_seconds))).item()
    seconds = last.wall_time - first.wall_time
    return Training(first_step, (last.step - first.step) / seconds, busy / seconds, peak)


def filled_learner(flags: list[str]) -> tuple[sac.Learner, int]:
    """A learner whose replay is full of random numbers, and its number of tasks."""
    args, names = sac.resolve_tasks(sac.resolve_critic(sac.parse_args(flags)), sac.SUITES)
    device = sac.choose_device(args.device)
    replay = sac.Replay(len(names), args, device)
    for array in replay.arrays.values():
        array.uniform_()
    replay.arrays["task"][:], replay.count = torch.arange(replay.capacity) % len(names), replay.capacity
    replay.plan(np.ones(len(names)), 0.5)
    return sac.Learner(len(names), args, replay, device), len(names)


def update_seconds(flags: list[str], updates: int) -> float:
    """The time of one update, with its share of the planning that comes once a round."""
    learner, num_tasks = filled_learner(flags)
    args = learner.args
    for _ in range(8 if args.compile else 2):
        learner.update()
    learner.metrics()  # waits for a GPU
    started = time.perf_counter()
    learner.replay.plan(np.ones(num_tasks), 0.5)
    planned = time.perf_counter()
    for _ in range(updates):
        learner.update()
    learner.metrics()
    updates_per_round = num_tasks * args.envs_per_task * args.episode_length / args.steps_per_update
    return (time.perf_counter() - planned) / updates + (planned - started) / updates_per_round


def update_flops(flags: list[str]) -> int:
    """Of the matrix products in one update."""
    learner = filled_learner(flags)[0]
    with FlopCounterMode(display=False) as counter:
        learner.update()
    return counter.get_total_flops()


def matmul_flops_per_second() -> float:
    matrix, seconds = torch.rand(2048, 2048), []
    for _ in range(5):
        started = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(seconds)
