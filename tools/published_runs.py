"""Reads the runs in benchmark/results/."""

from pathlib import Path

import numpy as np

from benchmark.reporting.groups import Group, group_runs
from benchmark.reporting.runs import find_runs

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmark" / "results"


def load(script: str, *folders: str) -> list[Group]:
    runs = find_runs([RESULTS / script / folder for folder in folders])
    groups = group_runs(runs)
    if problems := [f"{run.folder}: {run.problem}" for run in runs if run.problem]:
        raise ValueError("every published run must count:\n" + "\n".join(problems))
    return groups


def mean(group: Group, key: str) -> float:
    return float(np.mean([result[key] for result in group.results]))


def percents(values: list[float]) -> str:
    return ", ".join(f"{100 * value:.1f}" for value in values)
