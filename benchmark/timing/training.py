"""The speed of a script's training, read from its TensorBoard log."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ..common.errors import UserError
from ..common.runs import read_config
from .programs import Arguments, Program, run_alone, run_in_turns

NO_EVALUATION = ["--eval-every", 0, "--final-eval-goals", 1, "--eval-episode-length", 1]


class Training(NamedTuple):
    """What was measured of a short run."""

    steps_per_second: float
    peak_gigabytes: float
    tasks: list[str]


def steps_per_second(program: Program, folder: Path) -> float:
    """Over the second half of the iterations, when the script is learning."""
    iterations = EventAccumulator(str(folder)).Reload().Scalars("charts/SPS")
    if len(iterations) < 2:
        raise UserError(f"{' '.join(program.command)} played one iteration, and timing needs two; give it smaller ones")
    first = iterations[len(iterations) // 2 - 1]
    last = iterations[-1]
    return (last.step - first.step) / (program.seconds_at(last.wall_time) - program.seconds_at(first.wall_time))


def train_alone(arguments: Arguments, time_limit: float = math.inf) -> Training:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        program = run_alone([*arguments, *NO_EVALUATION, "--run-dir", folder], time_limit=time_limit)
        return Training(steps_per_second(program, folder), program.peak_gigabytes, read_config(folder).run.train_tasks)


def train_in_turns(scripts: Sequence[Arguments], flags: Arguments, cores: int | None = None) -> list[float]:
    """The steps per second of each script, with the same flags."""
    with tempfile.TemporaryDirectory() as name:
        folders = [Path(name, str(index)) for index in range(len(scripts))]
        commands = []
        for script, folder in zip(scripts, folders, strict=True):
            commands.append([*script, *flags, *NO_EVALUATION, "--run-dir", folder])
        programs = run_in_turns(commands, cores)
        return [steps_per_second(program, folder) for program, folder in zip(programs, folders, strict=True)]
