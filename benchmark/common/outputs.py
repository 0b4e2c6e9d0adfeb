"""Prints a tool's rates, and writes its --json in place of nothing but an earlier output of that tool."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .errors import UserError
from .files import LAUNCH_LOG, LAUNCH_RECORD, RUN_FILES, DamagedFile, read_object
from .runs import read_config
from .tables import Estimate, Table


def check_json_output(path: Path | None, is_ours: Callable[[dict[str, Any]], bool], run: Path | None = None) -> None:
    """Call it before any work. A file that names no run is taken to be about the one whose folder holds it."""
    if not path:
        return
    if path.resolve().name.lower() in (*RUN_FILES, LAUNCH_RECORD, LAUNCH_LOG):
        raise UserError(f"{path.resolve().name} is a run's own file; give --json another name")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(f"cannot write {path}; give --json a file's name, in a folder that exists and is writable")
    if not path.is_file() or path.stat().st_size == 0:
        return
    run_id = read_config(run).run.id if run else None
    assumed = run_id if run and path.resolve().is_relative_to(run.resolve()) else None
    with suppress(DamagedFile):
        content = read_object(path)
        named = [each["run_id"] for each in [content, *content.values()] if isinstance(each, dict) and "run_id" in each]
        if is_ours(content) and [*named, assumed][0] == run_id:
            return
    raise UserError(f"{path} is not this tool's output for this run, and would be replaced; move it, or give another --json")


def write_json(path: Path | None, content: dict[str, Any]) -> None:
    if path:
        path.write_text(json.dumps(content, indent=2, default=str) + "\n")


def print_rates(heading: str, columns: dict[str, dict[Any, float]]) -> None:
    """A table in percent, with a row for each key of the columns."""
    names = dict.fromkeys(name for rates in columns.values() for name in rates)
    if rows := [[name, *(Estimate(rates[name]) if name in rates else None for rates in columns.values())] for name in names]:
        print(Table([heading, *columns], rows).terminal())
