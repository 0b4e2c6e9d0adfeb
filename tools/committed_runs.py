"""Reads the runs in benchmark/results/, and makes the cells that many tables share."""

from dataclasses import replace
from pathlib import Path

from benchmark.common.tables import Cell, Estimate
from benchmark.reporting.groups import Group, group_runs
from benchmark.reporting.intervals import mean
from benchmark.reporting.runs import Run, find_runs

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmark" / "results"
SAME_TRAINING = {"0c2ab37d", "a81da298"}  # versions of mtppo_mt.py that differ only in an option that `plain` has off

SUCCESS_COLUMNS = ["Success (%)", "Lowest seed", "Highest seed"]
COST_COLUMNS = ["Steps", "Minutes"]


def trained_alike(groups: list[Group]) -> bool:
    """Whether the groups differ only in versions of their script that are known to train the same policy."""
    versions = {group.settings["code"] for group in groups}
    other_settings = [group.settings | {"code": None} for group in groups]
    return versions <= SAME_TRAINING and all(settings == other_settings[0] for settings in other_settings)


def load(folder: str, label: str = "") -> Group:
    """All the seeds in a folder, which must be one experiment, so that no table can drop a seed in silence."""
    runs = find_runs([RESULTS / folder])
    groups = group_runs(runs)
    problems = [f"{run.folder}: {run.problem}" for run in runs if run.problem]
    if problems:
        raise ValueError("every committed run must count:\n" + "\n".join(problems))
    if len(groups) > 1 and not trained_alike(groups):
        raise ValueError(f"the seeds in {folder} differ: {'; '.join(group.name for group in groups)}")
    seeds = [run for group in groups for run in group.runs]
    return replace(groups[0], runs=seeds, label=label)


def seed_one(folder: str) -> Run:
    return load(f"{folder}/seed1").runs[0]


def each_seed(group: Group) -> list[Group]:
    return [replace(group, runs=[run]) for run in group.runs]


def success_cells(group: Group) -> list[Cell]:
    """The mean over seeds, and their range. One seed has no range."""
    scores = group.scores()  # (seeds, tasks)
    if len(scores) == 1:
        return [mean(scores), None, None]
    by_seed = scores.mean(1)
    return [mean(scores), Estimate(by_seed.min()), Estimate(by_seed.max())]


def steps_cell(group: Group) -> str:
    millions = round(group.mean("env_steps") / 1e6, 2)
    return f"{millions:g}M"


def minutes_cell(group: Group) -> int:
    return round(group.mean("wall_seconds") / 60)


def cost_cells(group: Group) -> list[Cell]:
    return [steps_cell(group), minutes_cell(group)]
