"""Reads the runs in benchmark/results/."""

from collections.abc import Set
from pathlib import Path

import numpy as np

from benchmark.reporting.groups import Group, group_runs
from benchmark.reporting.runs import find_runs

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmark" / "results"


def load(script: str, *folders: str, same_training: Set[str] = frozenset()) -> list[Group]:
    """One group for each folder of seeds. Their code may differ only among the digests in `same_training`."""
    runs = find_runs([RESULTS / script / folder for folder in folders])
    groups = group_runs(runs)
    if problems := [f"{run.folder}: {run.problem}" for run in runs if run.problem]:
        raise ValueError("every published run must count:\n" + "\n".join(problems))
    by_folder: dict[Path, list[Group]] = {}
    for group in groups:
        by_folder.setdefault(group.runs[0].folder.parent, []).append(group)
    return [pooled(parts, same_training) if len(parts) > 1 else parts[0] for parts in by_folder.values()]


def pooled(parts: list[Group], same_training: Set[str]) -> Group:
    first, runs = parts[0], [run for part in parts for run in part.runs]
    same_settings = all(part.settings | {"code": None} == first.settings | {"code": None} for part in parts)
    digests = {run.config["run"].get("script_sha256", "")[:8] for run in runs}
    if not (same_settings and digests <= same_training):
        folder = runs[0].folder.parent.relative_to(RESULTS).as_posix()
        raise ValueError(f"the seeds in {folder} differ: {'; '.join(part.label for part in parts)}")
    return Group(first.settings, runs, first.label)


def mean(group: Group, key: str) -> float:
    return float(np.mean([result[key] for result in group.results]))


def percents(values: list[float]) -> str:
    return ", ".join(f"{100 * value:.1f}" for value in values)
