"""The points of learning curves, from the evaluations that runs logged."""

from typing import NamedTuple

import numpy as np

from .groups import Group
from .runs import Run


class Curve(NamedTuple):
    """The success rates of some seeds, at the same points."""

    x: np.ndarray  # (points,)
    success: np.ndarray  # (seeds, points)


class Stage(NamedTuple):
    """The steps between which a continual run trained on one task, and its success on that task meanwhile."""

    task: str
    start: int
    end: int
    success: list[float]


def stages(run: Run) -> list[Stage]:
    """Empty unless the run is continual."""
    length = run.config.settings.get("steps_per_task", 0)
    return [
        Stage(task, index * length, (index + 1) * length, run.result.learning_curves[index])
        for index, task in enumerate(run.result.sequence)
    ]


def run_points(run: Run, x_key: str, task: str | None) -> np.ndarray:
    """The run's x and success (2, points), over all its tasks or on one."""
    points = []
    place = "labels" if x_key == "labels" else "env_steps"  # of the evaluations at one place, the last counts
    for row in {getattr(row, place): row for row in [*run.evals, run.result] if getattr(row, place) is not None}.values():
        if task is None:
            points.append((getattr(row, x_key), row.success))
        elif task in row.by_task:
            points.append((getattr(row, x_key), row.by_task[task]))
    for stage in stages(run):
        if stage.task == task:
            steps = np.linspace(stage.start, stage.end, len(stage.success) + 1)
            points += zip(steps[1:-1], stage.success[:-1], strict=True)  # the last is among the evaluations of all tasks
    return np.array(sorted(points)).T


def curves(group: Group, x_key: str, task: str | None = None) -> Curve:
    """Against env_steps, labels, or wall_seconds in minutes. Seeds that evaluated at different points are interpolated."""
    seeds = [run_points(run, x_key, task) for run in group.runs]
    x = np.unique(np.concatenate([seed_x for seed_x, _ in seeds]))
    x = x[x >= max(seed_x[0] for seed_x, _ in seeds)]
    success = np.array([np.interp(x, seed_x, seed_success) for seed_x, seed_success in seeds])
    if x_key == "wall_seconds":
        x = x / 60
    return Curve(x, success)


def has_curve(group: Group) -> bool:
    """Whether anything was scored before the end."""
    return any(row.env_steps < run.result.env_steps for run in group.runs for row in run.evals)


def curve_goals(group: Group) -> int | None:
    """The fewest goals per task behind any point but the last. None if there is no such point, or none says."""
    counts = [row.goals_per_task() for run in group.runs for row in run.evals if row.env_steps < run.result.env_steps]
    return min((count for count in counts if count is not None), default=None)
