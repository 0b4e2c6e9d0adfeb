"""One seed of one point of a sweep: its command, its log and its status.

A Slurm task imports this module, so it stays clear of torch.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.files import LAUNCH_LOG, LAUNCH_RECORD, read_launch_record, script_hash


@dataclass
class Job:
    name: str  # its folder, within --out
    folder: Path
    script: Path
    flags: list[str]
    identity: list[str]  # decides whether a finished run is this job's; otherwise the script is asked
    given: dict[str, str]  # the settings that the flags and their --config file give, by flag name
    result: Path
    checkpoint: Path

    @property
    def command(self) -> list[str]:
        return [sys.executable, str(self.script), *self.flags, "--run-dir", str(self.folder)]

    def record(self, status: str, hashes: list[str] | None = None) -> None:
        if hashes is None:
            hashes = read_launch_record(self.folder).get("code", [])
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.folder / f"{LAUNCH_RECORD}.{os.getpid()}"
        partial.write_text(json.dumps({"status": status, "command": self.identity, "code": hashes}) + "\n")
        partial.replace(self.folder / LAUNCH_RECORD)

    def status(self) -> str:
        """waiting, running, stopped, failed or finished"""
        record = read_launch_record(self.folder)
        if record.get("command") != self.identity:
            return "waiting"
        lost = record.get("status") == "finished" and not self.result.exists()
        return "waiting" if lost else str(record.get("status"))

    def _hashes_once_started(self) -> list[str]:
        """A script that writes format 1 does not record its code, so the launcher does."""
        earlier = read_launch_record(self.folder).get("code", [])
        if self.result.exists():  # the script may only confirm that it has finished
            return earlier
        return list(dict.fromkeys([*(earlier if self.checkpoint.exists() else []), script_hash(self.script)]))

    def start(self, extra_flags: tuple[str, ...] = (), **options: Any) -> subprocess.Popen:
        self.record("running", self._hashes_once_started())
        with (self.folder / LAUNCH_LOG).open("ab") as log:
            return subprocess.Popen([*self.command, *extra_flags], stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)

    def record_exit(self, code: int, asked_to_stop: bool) -> None:
        if code == 0 and self.result.exists():
            return self.record("finished")
        if not asked_to_stop:
            with (self.folder / LAUNCH_LOG).open("a") as log:
                print(f"exit code {code}" if code else f"exit code 0, but no {self.result.name}", file=log)
        self.record("stopped" if asked_to_stop else "failed")

    def log_tail(self, lines: int) -> list[str]:
        with suppress(OSError), (self.folder / LAUNCH_LOG).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - 8192))
            return [line for line in log.read().decode(errors="replace").splitlines() if line.strip()][-lines:]
        return []
