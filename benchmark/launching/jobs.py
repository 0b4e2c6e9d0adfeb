"""One seed of one point of a sweep: its command, its log and its status."""

import itertools
import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..common.errors import UserError
from ..common.runs import LAUNCH_LOG, LAUNCH_RECORD


@dataclass
class Job:
    name: str  # its folder, within --out
    folder: Path
    script: Path
    flags: list[str]

    @property
    def command(self) -> list[str]:
        return [sys.executable, str(self.script), *self.flags, "--run-dir", str(self.folder)]

    def _identity(self) -> list[str]:
        """What decides whether a finished run is this job's; otherwise the script is asked."""
        config = flag_value(self.flags, "config")
        settings = [Path(config).read_bytes().hex()] if config and Path(config).is_file() else []
        return [self.script.name, *self.flags, *settings]

    def record(self, status: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.folder / f"{LAUNCH_RECORD}.{os.getpid()}"
        partial.write_text(json.dumps({"status": status, "command": self._identity()}) + "\n")
        partial.replace(self.folder / LAUNCH_RECORD)

    def status(self) -> str:
        """waiting, running, stopped, failed or finished"""
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads((self.folder / LAUNCH_RECORD).read_bytes())
            if record["command"] == self._identity():
                lost = record["status"] == "finished" and not (self.folder / "result.json").exists()
                return "waiting" if lost else record["status"]
        return "waiting"

    def start(self, extra_flags: tuple[str, ...] = (), **options: Any) -> subprocess.Popen:
        self.record("running")
        with (self.folder / LAUNCH_LOG).open("ab") as log:
            return subprocess.Popen([*self.command, *extra_flags], stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)

    def record_exit(self, code: int, asked_to_stop: bool) -> None:
        if code == 0 and (self.folder / "result.json").exists():
            return self.record("finished")
        if not asked_to_stop:
            with (self.folder / LAUNCH_LOG).open("a") as log:
                print(f"exit code {code}" if code else "exit code 0, but no result.json", file=log)
        self.record("stopped" if asked_to_stop else "failed")

    def log_tail(self, lines: int) -> list[str]:
        with suppress(OSError), (self.folder / LAUNCH_LOG).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 8192))
            return [line for line in log.read().decode(errors="replace").splitlines() if line.strip()][-lines:]
        return []


def flag_name(word: str) -> str:
    return word.partition("=")[0].lstrip("-").replace("_", "-")


def flag_value(flags: list[str], name: str) -> str | None:
    """The value last given to --name, or None if it is absent."""
    value = None
    for word, following in itertools.pairwise([*flags, ""]):
        if word.startswith("--") and flag_name(word) == name:
            value = word.partition("=")[2] or following
    return value


def parse_sweeps(sweeps: list[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for sweep in sweeps:
        name, values = flag_name(sweep), [value.strip() for value in sweep.partition("=")[2].split(",")]
        if not name or "" in values:
            raise UserError(f"--sweep {sweep} must look like FLAG=A,B")
        if name in grid or len(set(values)) < len(values):
            raise UserError(f"--sweep {sweep} repeats a flag or a value; give each once")
        grid[name] = values
    return grid


def plan_jobs(script: Path, seeds: list[int], sweeps: list[str], flags: list[str], out: Path) -> list[Job]:
    grid = parse_sweeps(sweeps)
    for name, option in (("seed", "--seeds"), ("run-dir", "--out")):
        if name in grid or flag_value(flags, name) is not None:
            raise UserError(f"the launcher sets --{name} for each run; use {option}")
    for name in grid:
        if flag_value(flags, name) is not None:
            raise UserError(f"--{name} is both swept and given after --; remove one")
    if len(set(seeds)) < len(seeds):
        raise UserError("--seeds repeats a seed; give each once")
    jobs = []
    for values in itertools.product(*grid.values()):
        point, swept = dict(zip(grid, values, strict=True)), []
        for name, value in point.items():
            swept += {"true": [f"--{name}"], "false": [f"--no-{name}"]}.get(value.lower(), [f"--{name}", value])
        parent = Path(",".join(f"{quote(name, safe='')}={quote(value, safe='+')}" for name, value in point.items()))
        for seed in seeds:
            folder = parent / f"seed{seed}"
            jobs.append(Job(str(folder), out / folder, script, [*flags, *swept, "--seed", str(seed)]))
    return jobs
