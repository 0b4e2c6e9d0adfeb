"""Each experiment against a baseline, paired by task."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.stats import t as student

from ..common.errors import UserError, shortened
from ..common.tables import Cell, Estimate, Table
from .groups import Group
from .summaries import scores

FEWEST_SEEDS, AMPLE_SEEDS, RESAMPLES, TASKS_LISTED = 3, 10, 5000, 3
Statistic = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from two (..., seeds, tasks) to (...)


def choose_baseline(groups: list[Group], name: str) -> Group:
    """By its name in the report, or by a folder that holds it alone."""
    folder = Path(os.path.realpath(os.path.expanduser(name)))
    found = [group for group in groups if group.label == name]
    found = found or [group for group in groups if any(run.folder.resolve().is_relative_to(folder) for run in group.runs)]
    if len(found) != 1:
        problem = f"holds {len(found)} experiments" if found else "is no finished experiment"
        choices = "; ".join(group.label for group in found or groups)
        raise UserError(f"--baseline {shortened(name, 200)} {problem}; give one's folder, or its name: {choices}")
    return found[0]


def difference(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    return (ours.mean(-2) - theirs.mean(-2)).mean(-1)


def probability_of_improvement(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """That a random seed of ours beats a random seed of theirs, on a random task. A tie counts half."""
    return (1 + np.sign(ours[..., :, None, :] - theirs[..., None, :, :]).mean((-3, -2, -1))) / 2


def paired_estimate(statistic: Statistic, ours: np.ndarray, theirs: np.ndarray) -> Estimate:
    """The interval keeps the tasks fixed, and resamples each side's seeds within each task."""
    value, rng = float(statistic(ours, theirs)), np.random.default_rng(0)
    if min(len(ours), len(theirs)) == 1:
        return Estimate(value)

    def resampled(side: np.ndarray) -> np.ndarray:
        return np.take_along_axis(side, rng.integers(len(side), size=side.shape), 0)

    low, high = np.percentile([statistic(resampled(ours), resampled(theirs)) for _ in range(RESAMPLES)], [2.5, 97.5])
    return Estimate(value, float(low), float(high))


def seeds_differ(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Welch's test at 5% on the seeds' means. Unlike the bootstrap, it allows for how little a few seeds show."""
    variances = np.array([side.mean(1).var(ddof=1) / len(side) + 1e-18 for side in (ours, theirs)])
    freedom = variances.sum() ** 2 / (variances**2 / [len(ours) - 1, len(theirs) - 1]).sum()
    return bool(abs(difference(ours, theirs)) > student.ppf(0.975, freedom) * np.sqrt(variances.sum()))


def verdict(gap: Estimate, ours: np.ndarray, theirs: np.ndarray) -> str:
    seeds = min(len(ours), len(theirs))
    if seeds >= FEWEST_SEEDS and (gap.low or 0) * (gap.high or 0) > 0 and seeds_differ(ours, theirs):
        return "better" if gap.value > 0 else "worse"
    return "too few seeds to tell" if seeds < AMPLE_SEEDS else "no clear difference"


def largest_changes(label: str, tasks: list[str], ours: np.ndarray, theirs: np.ndarray) -> list[list[Cell]]:
    gaps = (ours.mean(0) - theirs.mean(0)).round(9)
    order = np.argsort(-gaps, kind="stable")
    listed = [*order[gaps[order] > 0][:TASKS_LISTED], *order[gaps[order] < 0][-TASKS_LISTED:]]
    return [
        [label, tasks[i], *(Estimate(float(x)) for x in (theirs[:, i].mean(), ours[:, i].mean(), gaps[i]))] for i in listed
    ]


def comparison_tables(groups: list[Group], baseline: Group) -> dict[str, Table]:
    """A meta-RL experiment is compared split by split."""
    rows: list[list[Cell]] = []
    changes: list[list[Cell]] = []
    for group in (group for group in groups if group is not baseline):
        for part, base in zip(group.parts(), baseline.parts(), strict=False):
            tasks, sizes = [task for task in part.tasks if task in base.tasks], [len(part.runs), len(base.runs)]
            if not tasks or group.settings["protocol"] != baseline.settings["protocol"]:
                reason = "another evaluation protocol" if tasks else "no task in common"
                rows.append([part.label, base.label, *sizes, len(tasks), None, None, f"not comparable: {reason}"])
                continue
            ours, theirs = (scores(side)[:, [side.tasks.index(task) for task in tasks]] for side in (part, base))
            gap, odds = (paired_estimate(statistic, ours, theirs) for statistic in (difference, probability_of_improvement))
            caveat = "" if group.settings["goals"] == baseline.settings["goals"] else ", on other goals"
            rows.append([part.label, base.label, *sizes, len(tasks), gap, odds, verdict(gap, ours, theirs) + caveat])
            changes += largest_changes(part.label, tasks, ours, theirs)
    figures = ["Difference (points)", "Probability of improvement (%)"]
    return {
        "comparison": Table(["Experiment", "Baseline", "Seeds", "Baseline's seeds", "Tasks", *figures, "Verdict"], rows),
        "changes": Table(["Experiment", "Task", "Baseline (%)", "Experiment (%)", figures[0]], changes),
    }
