"""Finds run folders, and reads their evaluations."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cleanmeta.template import CONFIG, EVALS, RESULT

from ..common.errors import UserError
from ..common.files import LAUNCH_LOG, LAUNCH_RECORD, DamagedFile, parse_object, read_bytes, read_launch_record
from ..common.runs import MOST_EPISODES, SPLITS, read_config

LARGEST_LOG, MOST_TASKS = 100_000_000, 200


def within(value: Any, high: float) -> bool:
    return type(value) in (int, float) and 0 <= value <= high


def are_rates(values: Any, most: int) -> bool:
    return isinstance(values, list) and 0 < len(values) <= most and all(within(value, 1) for value in values)


def has_task_rates(scores: dict[str, Any]) -> bool:
    return isinstance(scores.get("by_task"), dict) and are_rates(list(scores["by_task"].values()), MOST_TASKS)


def is_split(scores: Any) -> bool:
    if not (isinstance(scores, dict) and within(scores.get("success"), 1) and has_task_rates(scores)):
        return False
    detail = scores.get("by_task_and_episode", {})
    if not isinstance(detail, dict) or (detail and detail.keys() != scores["by_task"].keys()):
        return False
    trials: list[Any] = [scores.get("by_episode"), *detail.values()]
    return all(are_rates(trial, MOST_EPISODES) and len(trial) == len(scores["by_episode"]) for trial in trials)


def parse_evaluation(text: bytes | str, where: str) -> dict[str, Any]:
    row = parse_object(text, where)
    for key, high in (("env_steps", 1e18), ("wall_seconds", 1e18), ("success", 1)):
        if not within(row.get(key), high):
            raise DamagedFile(f"{where} has no valid {key}")
    if not has_task_rates(row):
        raise DamagedFile(f"{where} has no valid by_task")
    for split in SPLITS if row.keys() & set(SPLITS) else ():
        if not is_split(row.get(split)):
            raise DamagedFile(f"{where} has no valid {split} split")
    return row


def read_evaluations(path: Path) -> list[dict[str, Any]]:
    content = read_bytes(path, LARGEST_LOG) if path.exists() else b""
    *whole_lines, last = content.decode(json.detect_encoding(content), errors="replace").split("\n")
    rows = [parse_evaluation(line, f"{path} line {number}") for number, line in enumerate(whole_lines, 1) if line.strip()]
    try:
        return [*rows, parse_evaluation(last, str(path))]
    except DamagedFile:  # empty, or still being written
        return rows


@dataclass
class Run:
    folder: Path
    config: dict[str, Any] = field(default_factory=dict)
    evals: list[dict[str, Any]] = field(default_factory=list)
    result: dict[str, Any] | None = None
    problem: str | None = None  # why the run has no result
    damaged: bool = False


def read_run(folder: Path) -> Run:
    run = Run(folder)
    try:
        if (folder / CONFIG).exists() or (folder / RESULT).exists():
            run.config = read_config(folder)
        run.evals = read_evaluations(folder / EVALS)
        if (path := folder / RESULT).exists():
            run.result = parse_evaluation(read_bytes(path), str(path))
            return run
    except (UserError, OSError) as error:
        run.problem, run.damaged = f"damaged: {error}", True
        return run
    run.problem = f"failed (see {LAUNCH_LOG})" if read_launch_record(folder).get("status") == "failed" else "unfinished"
    if run.evals:
        run.problem += f", last evaluated at step {run.evals[-1]['env_steps']:,} with {run.evals[-1]['success']:.1%}"
    return run


def natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def run_folders(root: Path) -> list[Path]:
    found, visited = [], set()
    for name, subfolders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        if folder.resolve() in visited:  # links may form a loop
            subfolders.clear()
            continue
        visited.add(folder.resolve())
        if {CONFIG, RESULT, LAUNCH_RECORD} & set(files):
            found.append(folder)
        if {EVALS, RESULT} & set(files):
            subfolders.clear()
    # A config.json above other runs is the settings file that they were launched with.
    above_runs = {parent for folder in found for parent in folder.parents}
    return sorted((folder for folder in found if folder not in above_runs), key=natural_order)


def find_runs(roots: Iterable[Path]) -> list[Run]:
    """Every run in or under `roots`, once."""
    folders: dict[Path, Path] = {}
    for root in roots:
        found = run_folders(root)
        if not found:
            raise UserError(f"no runs in {root}; give a run folder, or a folder that holds some")
        for path in found:
            folders.setdefault(path.resolve(), path)
    return [read_run(folder) for folder in folders.values()]
