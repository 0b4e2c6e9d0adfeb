"""Reads the runs in benchmark/results/."""

from dataclasses import replace
from pathlib import Path

from benchmark.reporting.groups import Group, group_runs
from benchmark.reporting.runs import Run, find_runs

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmark" / "results"
SAME_TRAINING = {"0c2ab37d", "a81da298"}  # versions of mtppo_mt.py that differ only in an option that `plain` has off


def load(folder: str, label: str) -> Group:
    """All the seeds in a folder, which must be one experiment."""
    runs = find_runs([RESULTS / folder])
    groups = group_runs(runs)
    problems = [f"{run.folder}: {run.problem}" for run in runs if run.problem]
    if problems:
        raise ValueError("every published run must count:\n" + "\n".join(problems))
    same_settings = all(group.settings | {"code": ""} == groups[0].settings | {"code": ""} for group in groups)
    same_training = {group.settings["code"] for group in groups} <= SAME_TRAINING
    if len(groups) > 1 and not (same_settings and same_training):
        raise ValueError(f"the seeds in {folder} differ: {'; '.join(group.name for group in groups)}")
    return replace(groups[0], runs=[run for group in groups for run in group.runs], label=label)


def seed_one(folder: str) -> Run:
    (run,) = load(f"{folder}/seed1", "").runs
    return run


def millions(group: Group) -> str:
    return f"{group.mean('env_steps') / 1e6:.3g}M"


def minutes(group: Group) -> int:
    return round(group.mean("wall_seconds") / 60)
