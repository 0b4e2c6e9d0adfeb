"""Writes to a run folder without disturbing a script that uses it."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import filelock


def locked(folder: Path) -> AbstractContextManager:
    """Takes the lock that a script holds while it trains there, or raises filelock.Timeout."""
    try:
        return filelock.FileLock(folder / ".lock", blocking=False, fallback_to_soft=False).acquire()
    except filelock.Timeout:
        raise
    except OSError:  # the folder is read-only, or its file system has no locks
        return nullcontext()


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
