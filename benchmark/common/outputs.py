"""Writes a tool's --json, in place of nothing but an earlier output of that tool."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .errors import UserError
from .files import LAUNCH_LOG, LAUNCH_RECORD, RUN_FILES, DamagedFile, read_object


def check_json_output(path: Path, is_ours: Callable[[dict[str, Any]], bool]) -> None:
    """Call it before any work."""
    target = Path(os.path.realpath(path))
    if target.name.lower() in (*RUN_FILES, LAUNCH_RECORD, LAUNCH_LOG):
        raise UserError(f"{target.name} is a run's own file; give --json another name")
    if path.is_dir():
        raise UserError(f"{path} is a folder; give --json a file's name")
    if not path.parent.is_dir():
        raise UserError(f"--json: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(f"cannot write {path}; give --json another place")
    if not path.is_file() or path.stat().st_size == 0:
        return
    with suppress(DamagedFile):
        if is_ours(read_object(path)):
            return
    raise UserError(f"{path} is not an output of this tool, and would be replaced; move it, or give --json another name")


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
