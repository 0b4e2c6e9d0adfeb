"""Runs Python programs, alone or in turns, and watches their time and memory from outside."""

import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

import numpy as np
import psutil

from ..common.errors import UserError
from ..common.scripts import BUNDLED

ROOT = BUNDLED["template"].parents[1]
TURN_SECONDS = 0.25  # a shared host's speed changes within seconds, so programs that are compared alternate more often
SAMPLE_SECONDS = 1.0  # between looks at the memory
LAST_WORDS = 1000  # bytes of a failed program's output

Arguments = Sequence[object]  # those of `python`


class Reading(NamedTuple):
    """A program's clock, at a moment when it was resumed or looked at."""

    time_of_day: float
    seconds: float


class Program:
    """A Python process with its workers. Its clock stands still while it is paused."""

    def __init__(self, arguments: Arguments, cores: int | None) -> None:
        self.command = [sys.executable, *map(str, arguments)]
        self.output = tempfile.TemporaryFile()  # noqa: SIM115  # `close` closes it
        self.process = subprocess.Popen(self.command, stdout=self.output, stderr=subprocess.STDOUT, cwd=ROOT)
        self.members = [psutil.Process(self.process.pid)]
        if cores and hasattr(psutil.Process, "cpu_affinity"):  # macOS has none
            self.members[0].cpu_affinity(psutil.Process().cpu_affinity()[:cores])
        self.seconds = 0.0  # for which it has run
        self.readings = [Reading(time.time(), self.seconds)]
        self.peak_gigabytes = 0.0  # measured only if it runs alone

    def is_finished(self) -> bool:
        return self.process.returncode is not None

    def run_for(self, seconds: float) -> None:
        """Or until it ends. Raises if it has failed."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        now = time.time()
        self.seconds += now - self.readings[-1].time_of_day
        self.readings.append(Reading(now, self.seconds))
        if self.process.returncode:
            self.output.seek(0)
            last_words = self.output.read()[-LAST_WORDS:].decode(errors="replace")
            raise UserError(f"{' '.join(self.command)} ended with exit code {self.process.returncode}:\n{last_words}")

    def seconds_at(self, time_of_day: float) -> float:
        """How long it had run by then."""
        times, seconds = zip(*self.readings, strict=True)
        return float(np.interp(time_of_day, times, seconds))

    def find_workers(self) -> None:
        main = self.members[0]
        with suppress(psutil.Error):
            self.members = [main, *main.children(recursive=True)]

    def tell_all(self, action: str) -> None:
        """Calls a method of `psutil.Process` on each process that is still there."""
        for member in self.members:
            with suppress(psutil.Error):
                getattr(member, action)()

    def pause(self) -> None:
        self.tell_all("suspend")  # at once, since the search for new workers takes milliseconds
        self.find_workers()
        self.tell_all("suspend")

    def resume(self) -> None:
        self.readings.append(Reading(time.time(), self.seconds))
        self.tell_all("resume")

    def sample_memory(self) -> None:
        """The proportional set size counts a shared page once. Only Linux has it."""
        self.find_workers()
        with suppress(psutil.Error):
            sizes = [member.memory_full_info() for member in self.members]
            gigabytes = sum(getattr(size, "pss", size.uss) for size in sizes) / 1e9
            self.peak_gigabytes = max(self.peak_gigabytes, gigabytes)

    def close(self) -> None:
        self.find_workers()
        self.tell_all("kill")
        self.process.wait()
        self.output.close()


def run_alone(arguments: Arguments, cores: int | None = None, time_limit: float = math.inf) -> Program:
    """On all cores, unless `cores` says on how many."""
    with closing(Program(arguments, cores)) as program:
        while not program.is_finished():
            if program.seconds > time_limit:
                raise UserError(f"{' '.join(program.command)}\ntook more than {time_limit:g} s")
            program.sample_memory()
            program.run_for(SAMPLE_SECONDS)
    return program


def run_in_turns(commands: Sequence[Arguments], cores: int | None = None) -> list[Program]:
    """One runs while the others are paused. They share library pages, so their memory is not measured."""
    programs = []
    with ExitStack() as cleanup:
        for arguments in commands:
            program = cleanup.enter_context(closing(Program(arguments, cores)))
            program.pause()
            programs.append(program)
        while not all(program.is_finished() for program in programs):
            for program in programs:
                if not program.is_finished():
                    program.resume()
                    program.run_for(TURN_SECONDS)
                    program.pause()
    return programs
