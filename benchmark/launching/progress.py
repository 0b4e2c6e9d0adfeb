"""Shows how the runs are doing while the launcher waits."""

import sys
import time
from contextlib import suppress

from tqdm import tqdm

from .jobs import Job


class Progress:
    """Prints each change of status. A running job has a live line on a terminal, and elsewhere one twice a minute."""

    def __init__(self, jobs: list[Job]) -> None:
        self.width, self.on_terminal = max(len(job.name) for job in jobs), sys.stdout.isatty()
        self.printed: dict[str, tuple[str, str, float]] = {}  # status, line and time, by job
        self.live_lines: dict[str, tqdm] = {}

    def show(self, job: Job, status: str) -> None:
        detail = "".join(job.log_tail(1)) if status == "running" else ""
        line = f"{job.name:<{self.width}}  {status:<8}  {detail}".rstrip()
        with suppress(OSError):  # the terminal may be gone while the runs are still saving
            if self.on_terminal and status == "running":
                self._redraw(job.name, line)
            else:
                self._print_change(job.name, status, line)

    def _redraw(self, name: str, line: str) -> None:
        if name not in self.live_lines:
            self.live_lines[name] = tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True, file=sys.stdout)
        self.live_lines[name].set_description_str(line)

    def _print_change(self, name: str, status: str, line: str) -> None:
        if name in self.live_lines:
            self.live_lines.pop(name).close()
        old_status, old_line, printed_at = self.printed.get(name, ("", "", 0.0))
        just_started = "step" in line and "step" not in old_line
        if status != old_status or just_started or (line != old_line and time.monotonic() - printed_at > 30):
            tqdm.write(line)
            sys.stdout.flush()
            self.printed[name] = status, line, time.monotonic()
