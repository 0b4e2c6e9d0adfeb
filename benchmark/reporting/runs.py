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
from ..common.files import CONFIG, EVALS, RESULT, DamagedFile, parse_object, read_bytes, read_object, validated
from ..common.runs import Config, Evaluation, read_config

LARGEST_LOG = 100_000_000  # bytes
STEP_TOLERANCE = 0.05  # budgets are rounded up to whole iterations, whose size differs between methods
SAVED_POLICY = re.compile(r"step-\d+")  # the folders that --save-every writes within a run
EARLIER_RESULT = re.compile(r"finished-\d+.*")  # the folders in which a run that went on keeps its earlier results


@dataclass
class Run:
    """A finished run, a policy that --save-every kept, or an outside agent's scores."""

    folder: Path
    config: Config
    evals: list[Evaluation]
    result: Evaluation
    problem: str = ""  # why it is not counted after all
    saved_at: int | None = None  # the step of a policy that is not its run's final one
    has_steps: bool = True  # an outside agent need not declare any


@dataclass
class LeftOut:
    """A run that has no result to count."""

    folder: Path
    problem: str
    damaged: bool = False
    result: None = None


def parse_evaluation(text: bytes | str, where: str) -> Evaluation:
    return validated(Evaluation, parse_object(text, where), where)


def read_evaluations(path: Path) -> list[Evaluation]:
    if not path.exists():
        return []
    content = read_bytes(path, LARGEST_LOG)
    text = content.decode(json.detect_encoding(content), errors="replace")
    *whole_lines, last_line = text.split("\n")
    rows = [parse_evaluation(line, f"{path} line {number}") for number, line in enumerate(whole_lines, 1) if line.strip()]
    with suppress(DamagedFile):  # empty, or still being written
        rows.append(parse_evaluation(last_line, str(path)))
    return rows


def read_finished_run(folder: Path, evals: list[Evaluation]) -> Run:
    config = read_config(folder)
    content = read_object(folder / RESULT)
    has_steps = content.get("env_steps") is not None
    if config.run.outside is not None:  # its training was not ours to measure
        content |= {"env_steps": content.get("env_steps") or 0, "wall_seconds": 0}
    result = validated(Evaluation, content, folder / RESULT)

    budget = config.settings.get("total_timesteps")
    is_early = isinstance(budget, int) and result.env_steps < budget  # which still tells a copy that has another name
    is_saved_policy = is_early or SAVED_POLICY.fullmatch(folder.resolve().name)
    saved_at = result.env_steps if is_saved_policy and config.run.outside is None else None
    return Run(folder, config, evals, result, saved_at=saved_at, has_steps=has_steps)


def read_run(folder: Path) -> Run | LeftOut:
    try:
        evals = read_evaluations(folder / EVALS)
        if (folder / RESULT).exists():
            return read_finished_run(folder, evals)
        if (folder / CONFIG).exists():
            read_config(folder)
    except (DamagedFile, OSError) as error:
        return LeftOut(folder, f"damaged: {error}", damaged=True)
    problem = "unfinished"
    if files.read_launch_record(folder).get("status") == "failed":
        problem = f"failed (see {files.LAUNCH_LOG})"
    if evals:
        problem += f", last evaluated at step {evals[-1].env_steps:,} with {evals[-1].success:.1%}"
    return LeftOut(folder, problem)


def cut_at(run: Run, steps: int) -> Run | LeftOut:
    """The run as if it had ended with its evaluation at this step."""
    if not run.has_steps:
        return LeftOut(run.folder, "it declares no steps; give evaluate.py --env-steps")
    nearest = min([run.result, *run.evals], key=lambda row: abs(row.env_steps - steps))
    if not math.isclose(nearest.env_steps, steps, rel_tol=STEP_TOLERANCE):
        return LeftOut(run.folder, f"not evaluated at step {steps:,}; the nearest evaluation is at {nearest.env_steps:,}")
    earlier = [row for row in run.evals if row.env_steps <= nearest.env_steps]
    return replace(run, evals=earlier, result=nearest)


def natural_order(path: Path) -> list[str]:
    """Puts seed2 before seed10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def run_folders(root: Path) -> list[Path]:
    """Those within a run are that same run at other steps, so they are found only if `root` names them."""
    found = []
    visited = set()
    for path, subfolders, names in os.walk(root, followlinks=True):
        folder = Path(path)
        is_new = folder.resolve() not in visited  # links may form a loop
        visited.add(folder.resolve())
        if is_new and {CONFIG, RESULT, files.LAUNCH_RECORD} & set(names):
            found.append(folder)
        holds_own_steps = any(SAVED_POLICY.fullmatch(name) or EARLIER_RESULT.fullmatch(name) for name in subfolders)
        is_a_run = {EVALS, RESULT, files.POLICY} & set(names) or (CONFIG in names and holds_own_steps)
        if is_a_run or not is_new:
            subfolders.clear()
    if not found:
        raise UserError(f"no runs in {root}; give a run folder, or a folder that holds some")
    # A config.json above other runs is the settings file that they were launched with.
    above_runs = {parent for folder in found for parent in folder.parents}
    return sorted(set(found) - above_runs, key=natural_order)


def find_runs(roots: Iterable[Path]) -> list[Run | LeftOut]:
    """Every run in or under `roots`, once."""
    folders = {folder.resolve(): folder for root in roots for folder in run_folders(root)}
    return [read_run(folder) for folder in folders.values()]
