"""Finds runs that are training although this launcher did not start them, as after an earlier one was killed."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from .plan import flag_values


def trainers_by_folder() -> dict[Path, psutil.Process]:
    """The user's Python processes that were given a --run-dir, by its resolved path."""
    user = psutil.Process().username()
    found: dict[int, tuple[Path, psutil.Process, int]] = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            folder = flag_values(words).get("run-dir")
            if folder and "python" in Path(words[0]).name.lower() and process.username() == user:
                found[process.pid] = Path(os.path.realpath(Path(process.cwd(), folder))), process, process.ppid()
    # Forked workers have their parent's command line.
    return {folder: process for folder, process, parent in found.values() if parent not in found}


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
