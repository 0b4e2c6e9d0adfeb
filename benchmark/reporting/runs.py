"""Finds run folders, and reads their evaluations."""

import json
import math
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..common import files
from ..common.errors import UserError
from ..common.files import CONFIG, EVALS, RESULT, DamagedFile, parse_object, read_bytes, validated
from ..common.runs import Config, Evaluation, read_config

LARGEST_LOG = 100_000_000
STEP_TOLERANCE = 0.05  # budgets are rounded up to whole rounds, whose size differs between methods


@dataclass
class Run:
    folder: Path
    config: Config
    evals: list[Evaluation]
    result: Evaluation
    problem: str = ""  # why it is not counted after all


@dataclass
class LeftOut:
    folder: Path
    problem: str
    damaged: bool = False
    result: None = None


def parse_evaluation(text: bytes | str, where: str) -> Evaluation:
    return validated(Evaluation, parse_object(text, where), where)


def read_evaluations(path: Path) -> list[Evaluation]:
    content = read_bytes(path, LARGEST_LOG) if path.exists() else b""
    *whole_lines, last = content.decode(json.detect_encoding(content), errors="replace").split("\n")
    rows = [parse_evaluation(line, f"{path} line {number}") for number, line in enumerate(whole_lines, 1) if line.strip()]
    with suppress(DamagedFile):  # empty, or still being written
        rows.append(parse_evaluation(last, str(path)))
    return rows


def read_run(folder: Path) -> Run | LeftOut:
    try:
        evals = read_evaluations(folder / EVALS)
        if (folder / RESULT).exists():
            return Run(folder, read_config(folder), evals, parse_evaluation(read_bytes(folder / RESULT), str(folder / RESULT)))
        if (folder / CONFIG).exists():
            read_config(folder)
    except (DamagedFile, OSError) as error:
        return LeftOut(folder, f"damaged: {error}", damaged=True)
    failed = files.read_launch_record(folder).get("status") == "failed"
    problem = f"failed (see {files.LAUNCH_LOG})" if failed else "unfinished"
    if evals:
        problem += f", last evaluated at step {evals[-1].env_steps:,} with {evals[-1].success:.1%}"
    return LeftOut(folder, problem)


def cut_at(run: Run, steps: int) -> Run | LeftOut:
    """The run as if it had ended with its evaluation at this step."""
    nearest = min([run.result, *run.evals], key=lambda row: abs(row.env_steps - steps))
    if not math.isclose(nearest.env_steps, steps, rel_tol=STEP_TOLERANCE):
        return LeftOut(run.folder, f"not evaluated at step {steps:,}; the nearest evaluation is at {nearest.env_steps:,}")
    return replace(run, evals=[row for row in run.evals if row.env_steps <= nearest.env_steps], result=nearest)


def natural_order(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def run_folders(root: Path) -> list[Path]:
    found = []
    visited = set()
    for path, subfolders, names in os.walk(root, followlinks=True):
        folder = Path(path)
        is_new = folder.resolve() not in visited  # links may form a loop
        visited.add(folder.resolve())
        if is_new and {CONFIG, RESULT, files.LAUNCH_RECORD} & set(names):
            found.append(folder)
        if not is_new or {EVALS, RESULT, files.POLICY} & set(names):
            subfolders.clear()
    # A config.json above other runs is the settings file that they were launched with.
    above_runs = {parent for folder in found for parent in folder.parents}
    if not found:
        raise UserError(f"no runs in {root}; give a run folder, or a folder that holds some")
    return sorted(set(found) - above_runs, key=natural_order)


def find_runs(roots: Iterable[Path]) -> list[Run | LeftOut]:
    """Every run in or under `roots`, once."""
    folders = {folder.resolve(): folder for root in roots for folder in run_folders(root)}
    return [read_run(folder) for folder in folders.values()]
