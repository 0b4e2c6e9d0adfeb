"""What both launchers need: a job, which is one seed of one point of a sweep, and a way to learn that it must stop."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.files import LAUNCH_LOG, LAUNCH_RECORD, RESULT, read_launch_record
from .folders import write_atomically


@dataclass
class Job:
    name: str  # its folder, within --out
    folder: Path
    script: Path
    command: list[str]
    identity: list[str]  # decides whether a finished run is this job's; otherwise the script is asked
    given: dict[str, str]  # the settings that the flags and their --config file give, by flag name
    environment: dict[str, str]
    shown: str = ""  # the status that was last printed
    shown_at: float = 0.0

    def record(self, status: str, **details: Any) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        record = {"status": status, "command": self.identity, **details}
        write_atomically(self.folder / LAUNCH_RECORD, (json.dumps(record) + "\n").encode())

    def status(self) -> str:
        """waiting, running, stopped, failed or finished"""
        record = read_launch_record(self.folder)
        lost = record.get("status") == "finished" and not (self.folder / RESULT).exists()
        return "waiting" if lost or record.get("command") != self.identity else str(record.get("status"))

    def start(self, cores: int, **options: Any) -> subprocess.Popen:
        """The script gets a worker for each of its cores that torch does not use, up to its usual 15."""
        command = list(self.command)
        if "num-workers" not in self.given:
            threads = self.given.get("torch-threads", "")
            spare = cores - (int(threads) if threads.isdecimal() else 1)
            command += ["--num-workers", str(min(max(spare, 0), 15))]
        variables = os.environ | self.environment | {"OMP_NUM_THREADS": str(cores), "PYTHONUNBUFFERED": "1"}
        self.record("running")
        with (self.folder / LAUNCH_LOG).open("ab") as log:
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, **options)

    def record_exit(self, code: int, asked_to_stop: bool) -> None:
        if code == 0 and (self.folder / RESULT).exists():
            return self.record("finished")
        if not asked_to_stop:
            with (self.folder / LAUNCH_LOG).open("a") as log:
                print(f"exit code {code}" if code else f"exit code 0, but no {RESULT}", file=log)
        self.record("stopped" if asked_to_stop else "failed")

    def log_tail(self, lines: int) -> list[str]:
        with suppress(OSError), (self.folder / LAUNCH_LOG).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 8192))
            return [line for line in log.read().decode(errors="replace").splitlines() if line.strip()][-lines:]
        return []

    def show(self, status: str) -> None:
        """Prints each change of status, and twice a minute the last line of a running job's log."""
        is_due = status == self.shown == "running" and time.monotonic() - self.shown_at > 30
        if status != self.shown or is_due:
            self.shown = status
            self.shown_at = time.monotonic()
            with suppress(OSError):  # the terminal may be gone while the runs are still saving
                print(self.name, status, *(self.log_tail(1) if is_due else []), sep="  ", flush=True)


@contextmanager
def catch_signals(*names: str) -> Iterator[list[int]]:
    """Yields a list that collects the signals received. Windows lacks most, and SIGHUP stays ignored under nohup."""
    received: list[int] = []
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    caught = [number for number in numbers if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in caught}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
