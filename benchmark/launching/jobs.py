"""What both launchers need: a job, which is one seed of one point of a sweep, and a way to learn that it must stop."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..common.files import CONFIG, LAUNCH_LOG, LAUNCH_RECORD, RESULT, read_launch_record, script_hash
from .folders import write_atomically

MOST_WORKERS = 15  # as in the scripts
PROGRESS_SECONDS = 30  # between two lines about a running job
LOG_TAIL_BYTES = 8192


@dataclass
class Job:
    """One run to train. Its status is in its folder, so that another launcher can take over."""

    name: str  # its folder, within --out
    folder: Path
    script: Path
    command: list[str]
    identity: list[str]  # decides whether a finished run is this job's; otherwise the script is asked
    given: dict[str, str]  # the settings that the flags and their --config file give, by flag name
    environment: dict[str, str]
    shown: str = ""  # the status that was last printed
    shown_at: float = 0.0

    def record(self, status: str, **details: object) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        record = {"status": status, "command": self.identity, "begun_by": self.begun_by(), **details}
        write_atomically(self.folder / LAUNCH_RECORD, (json.dumps(record) + "\n").encode())

    def begun_by(self) -> str | None:
        """The hash of the file that was launched to begin the run. None if no launcher began it."""
        if (self.folder / CONFIG).exists():
            return read_launch_record(self.folder).get("begun_by")
        return script_hash(self.script)

    def status(self) -> str:
        """One of waiting, running, stopped, failed and finished."""
        record = read_launch_record(self.folder)
        has_lost_result = record.get("status") == "finished" and not (self.folder / RESULT).exists()
        if has_lost_result or record.get("command") != self.identity:
            return "waiting"
        return str(record.get("status"))

    def worker_flags(self, cores: int) -> list[str]:
        """The script gets a worker for each of its cores that torch does not use, unless the user chose."""
        if "num-workers" in self.given:
            return []
        given_threads = self.given.get("torch-threads", "")
        threads = int(given_threads) if given_threads.isdecimal() else 1
        spare_cores = max(cores - threads, 0)
        return ["--num-workers", str(min(spare_cores, MOST_WORKERS))]

    def start(self, cores: int, in_own_session: bool = False) -> subprocess.Popen:
        variables = os.environ | self.environment | {"OMP_NUM_THREADS": str(cores), "PYTHONUNBUFFERED": "1"}
        self.record("running")
        with (self.folder / LAUNCH_LOG).open("ab") as log:
            return subprocess.Popen(
                [*self.command, *self.worker_flags(cores)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=variables,
                start_new_session=in_own_session,
            )

    def record_exit(self, code: int, asked_to_stop: bool) -> None:
        if code == 0 and (self.folder / RESULT).exists():
            self.record("finished")
        elif asked_to_stop:
            self.record("stopped")
        else:
            with (self.folder / LAUNCH_LOG).open("a") as log:
                print(f"exit code {code}" if code else f"exit code 0, but no {RESULT}", file=log)
            self.record("failed")

    def log_tail(self, count: int) -> list[str]:
        """The last lines of the script's output that are not blank."""
        try:
            with (self.folder / LAUNCH_LOG).open("rb") as log:
                size = log.seek(0, os.SEEK_END)
                log.seek(max(0, size - LOG_TAIL_BYTES))
                lines = log.read().decode(errors="replace").splitlines()
        except OSError:
            return []
        return [line for line in lines if line.strip()][-count:]

    def show(self, status: str) -> None:
        """Prints each change of status, and now and then the last line of a running job's log."""
        words = [self.name, status]
        if status == self.shown:
            is_due = status == "running" and time.monotonic() - self.shown_at > PROGRESS_SECONDS
            if not is_due:
                return
            words += self.log_tail(1)
        self.shown = status
        self.shown_at = time.monotonic()
        with suppress(OSError):  # the terminal may be gone while the runs are still saving
            print(*words, sep="  ", flush=True)


@contextmanager
def catch_signals(*names: str) -> Iterator[list[int]]:
    """Yields a list that collects the signals received."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        received.append(number)

    with ExitStack() as cleanup:
        for name in names:
            number = getattr(signal, name, None)  # Windows lacks most
            if number is None:
                continue
            is_under_nohup = name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                previous_handler = signal.signal(number, note)
                cleanup.callback(signal.signal, number, previous_handler)
        yield received
