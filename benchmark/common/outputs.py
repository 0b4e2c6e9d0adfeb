"""Prints a tool's rates, and writes its --json in place of nothing but an earlier output of that tool."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from .errors import UserError
from .files import LAUNCH_LOG, LAUNCH_RECORD, RUN_FILES, DamagedFile, Json, read_object
from .runs import read_config
from .tables import Cell, Estimate, Table


def is_about_run(content: Json, path: Path, run: Path | None) -> bool:
    """A file that names no run is taken to be about the one whose folder holds it."""
    run_id = read_config(run).run.id if run else None
    for entry in [content, *content.values()]:
        if isinstance(entry, dict) and "run_id" in entry:
            return entry["run_id"] == run_id
    return run is None or run_id is None or path.resolve().is_relative_to(run.resolve())


def check_json_output(path: Path | None, is_ours: Callable[[Json], bool], run: Path | None = None) -> None:
    """Refuses a --json that cannot be written, or that would replace another file. Call it before any work."""
    if not path:
        return
    name = path.resolve().name
    if name.lower() in (*RUN_FILES, LAUNCH_RECORD, LAUNCH_LOG):
        raise UserError(f"{name} is a run's own file; give --json another name")
    is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not is_writable:
        raise UserError(f"cannot write {path}; give --json a file's name, in a folder that exists and is writable")
    if not path.is_file() or path.stat().st_size == 0:
        return
    try:
        content = read_object(path)
        may_be_replaced = is_ours(content) and is_about_run(content, path, run)
    except DamagedFile:
        may_be_replaced = False
    if not may_be_replaced:
        raise UserError(
            f"{path} is not this tool's output for this run, and would be replaced; move it, or give another --json"
        )


def write_json(path: Path | None, content: Json) -> None:
    if path:
        path.write_text(json.dumps(content, indent=2, default=str) + "\n")


def print_rates(heading: str, columns: Mapping[str, Mapping[str, float] | Mapping[int, float]]) -> None:
    """A table in percent, with a row for each key of the columns."""
    rows: dict[str | int, list[Cell]] = {}
    for column, rates in enumerate(columns.values(), 1):
        for name, rate in rates.items():
            row = rows.setdefault(name, [name, *[None] * len(columns)])
            row[column] = Estimate(rate)
    if rows:
        print(Table([heading, *columns], list(rows.values())).terminal())
