"""Shows a line for each run while the launcher waits, and notes a request to stop."""

import shutil
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from .jobs import Job


@contextmanager
def catch_signals(numbers: Iterable[int]) -> Iterator[list[int]]:
    """Yields a list that collects the signals received. One that is ignored, as under nohup, stays so."""
    received: list[int] = []
    caught = [number for number in numbers if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in caught}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Progress:
    """On a terminal the lines are redrawn in place. Elsewhere changes are printed, a run's progress twice a minute."""

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs, self.drawn_lines = jobs, 0
        self.printed: dict[str, tuple[str, str, float]] = {}  # status, line and time, by job

    def show(self, overrides: dict[str, str] | None = None) -> None:
        width, rows = max(len(job.name) for job in self.jobs), []
        for job in self.jobs:
            status = (overrides or {}).get(job.name) or job.status()
            detail = "".join(job.log_tail(1)) if status == "running" else ""
            rows.append((job.name, status, f"{job.name:<{width}}  {status:<8}  {detail}".rstrip()))
        with suppress(OSError):  # the terminal may be gone while the runs are still saving
            self._redraw(rows) if sys.stdout.isatty() else self._print_changes(rows)

    def _redraw(self, rows: list[tuple[str, str, str]]) -> None:
        columns, height = shutil.get_terminal_size()
        lines = [line for _, _, line in rows]
        if len(lines) >= height:
            running = [line for _, status, line in rows if status == "running"][: height - 2]
            lines = [*running, f"{sum(status == 'finished' for _, status, _ in rows)} of {len(rows)} finished"]
        erase = f"\x1b[{self.drawn_lines}F\x1b[J" if self.drawn_lines else ""
        print(erase + "\n".join(line[: columns - 1] for line in lines), flush=True)
        self.drawn_lines = len(lines)

    def _print_changes(self, rows: list[tuple[str, str, str]]) -> None:
        for name, status, line in rows:
            old_status, old_line, printed_at = self.printed.get(name, ("", "", 0.0))
            just_started = "step" in line and "step" not in old_line
            if status != old_status or just_started or (line != old_line and time.monotonic() - printed_at > 30):
                print(line, flush=True)
                self.printed[name] = status, line, time.monotonic()
