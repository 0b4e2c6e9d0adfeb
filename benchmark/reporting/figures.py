"""Learning curves, with a band from the lowest seed to the highest, and differences by task. All text is outside the axes."""

import math
import re
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ..common.errors import shortened
from ..common.runs import SPLITS
from ..common.tables import readable
from .comparison import task_differences
from .groups import Group, by_split
from .published import PUBLISHED
from .runs import Run

STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
STYLE |= {"figure.constrained_layout.use": True, "savefig.dpi": 110, "savefig.bbox": "tight", "pdf.fonttype": 42}
X_LABELS = {"env_steps": "Environment steps", "wall_seconds": "Minutes"}
DASHES = [(1, 2), (5, 2), (5, 2, 1, 2), (12, 3), (5, 2, 1, 2, 1, 2)]  # of the published lines


def stretches(run: Run, task: str | None) -> list[tuple[int, int, list[float]]]:
    """In a continual run, the steps between which the task was trained, and its success meanwhile."""
    steps = run.config.settings.get("steps_per_task", 0)
    stages = zip(run.result.sequence, run.result.learning_curves, strict=True)
    return [(stage * steps, (stage + 1) * steps, curve) for stage, (name, curve) in enumerate(stages) if name == task]


def curves(group: Group, x_key: str, task: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Points (x,) and success (seeds, x). Seeds that evaluated at different points are interpolated."""
    seeds = []
    for run in group.runs:
        rows = {row.env_steps: row for row in [*run.evals, run.result] if task is None or task in row.by_task}
        points = [(getattr(row, x_key), row.success if task is None else row.by_task[task]) for row in rows.values()]
        for start, end, curve in stretches(run, task):  # each curve's last point is among the evaluations of all tasks
            points += zip(np.linspace(start, end, len(curve), endpoint=False)[1:], curve, strict=False)
        seeds.append(np.array(sorted(points)).T)
    x = np.unique(np.concatenate([seed[0] for seed in seeds]))
    x = x[x >= max(seed[0, 0] for seed in seeds)]
    success = np.array([np.interp(x, *seed) for seed in seeds])
    return x / 60 if x_key == "wall_seconds" else x, success


def draw_band(axes: Axes, x: np.ndarray, success: np.ndarray, index: int, label: str, marked: slice) -> None:
    dashes = ("-", "--", "-.")[index // 10 % 3]
    axes.plot(x, 100 * success.mean(0), dashes, color=f"C{index}", label=label, marker="o", markersize=3, markevery=marked)
    axes.fill_between(x, 100 * success.min(0), 100 * success.max(0), color=f"C{index}", alpha=0.15, linewidth=0)
    axes.set_ylim(-2, 102)
    axes.grid(alpha=0.25)


def with_seeds(group: Group) -> str:
    return f"{group.label} (1 seed)" if len(group.runs) == 1 else f"{group.label} ({len(group.runs)} seeds)"


def draw_curves(axes: Axes, groups: list[Group], x_key: str, task: str | None = None) -> None:
    for index, group in enumerate(groups):
        if task is None or task in group.tasks:
            draw_band(axes, *curves(group, x_key, task), index, with_seeds(group), marked=slice(-1, None))
    axes.set_xlim(0, None)
    if x_key == "env_steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def captioned(figure: Figure, groups: list[Group]) -> Figure:
    """Adds the legend below the figure, which grows to hold it, and names the protocol above."""
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    lines = {" " + textwrap.fill(label, 110): line for label, line in lines.items() if not label.startswith("_child")}
    figure.legend(lines.values(), lines.keys(), loc="upper center", bbox_to_anchor=(0.5, 0), handlelength=4, frameon=False)
    protocols = dict.fromkeys(shortened(readable(group.runs[0].result.protocol), 100) for group in groups)
    names = [f"{name}, scored with rewards" if name.endswith("-episodes") else name for name in protocols]
    figure.suptitle("Final evaluation: " + "\n".join(names), size=8, color="0.3")
    return figure


def overall_figure(groups: list[Group], published: bool, minutes: bool) -> Figure:
    benchmark = groups[0].config.benchmark
    x_keys = list(X_LABELS) if minutes else ["env_steps"]
    figure = Figure(figsize=(3 + 3 * len(x_keys), 3.3))
    panels = figure.subplots(1, len(x_keys), sharey=True, squeeze=False)[0]
    for axes, x_key in zip(panels, x_keys, strict=True):
        draw_curves(axes, groups, x_key)
        axes.set_xlabel(X_LABELS[x_key])
        for line, dashes in zip(PUBLISHED.get(benchmark, []) if published else [], DASHES, strict=False):
            budget = f"{line.steps} steps" if line.steps else "budget unknown"
            label = f"Published {line.method}: {100 * line.success:.1f} ({line.statistic}, {budget})"
            axes.axhline(100 * line.success, color="0.4", dashes=dashes, linewidth=0.8, zorder=1, label=label)
    panels[0].set_ylabel(f"Success on {readable(benchmark.upper())} (%)")
    return captioned(figure, groups)


def per_task_figure(groups: list[Group]) -> Figure:
    tasks = list(dict.fromkeys(task for group in groups for task in group.tasks))
    columns = min(len(tasks), 5)
    rows = math.ceil(len(tasks) / columns)
    figure = Figure(figsize=(max(5, 2.3 * columns), 1.5 * rows + 0.8))
    for index, task in enumerate(tasks):
        axes = figure.add_subplot(rows, columns, index + 1)
        draw_curves(axes, groups, "env_steps", task)
        for start, end in {stretch[:2] for group in groups for stretch in stretches(group.runs[0], task)}:
            axes.axvspan(start, end, color="0.88", zorder=0)
        axes.set_title(shortened(readable(task), 36), size=8)
        axes.set_ylabel("Success (%)" if index % columns == 0 else "")
        axes.set_xlabel("Steps" if index + columns >= len(tasks) else "")
        axes.locator_params(nbins=3)
    return captioned(figure, groups)


def per_episode_figure(parts: list[Group]) -> Figure:
    figure = Figure(figsize=(7, 3.2))
    panels = dict(zip(SPLITS, figure.subplots(1, 2, sharey=True), strict=True))
    for index, part in enumerate(parts):
        if part.split:
            success = np.array([run.result.by_episode for run in part.runs])
            draw_band(panels[part.split], np.arange(success.shape[1]) + 1, success, index, with_seeds(part), slice(None))
            panels[part.split].locator_params("x", integer=True, min_n_ticks=1)
            panels[part.split].set(title=f"{part.split.title()} split", xlabel="Episode of the trial")
    panels["train"].set_ylabel("Success (%)")
    return captioned(figure, parts)


def difference_figure(pairs: list[tuple[Group, Group]]) -> Figure:
    gaps = [task_differences(*pair) for pair in pairs]
    tasks = list(dict.fromkeys(task for by_task in gaps for task in by_task))
    figure = Figure(figsize=(6.5, 1.2 + len(tasks) * (0.14 + 0.06 * min(len(pairs), 10))))
    axes = figure.subplots()
    axes.axvline(0, color="0.4", linewidth=0.8)
    for index, (group, baseline) in enumerate(pairs):
        heights = np.array([tasks.index(task) for task in gaps[index]]) + 0.7 * ((index + 0.5) / len(pairs) - 0.5)
        value, low, high = 100 * np.array(list(gaps[index].values()), float).reshape(-1, 3).T
        axes.hlines(heights, low, high, color=f"C{index}", linewidth=1, alpha=0.6)
        axes.plot(value, heights, "o", color=f"C{index}", markersize=4, label=f"{group.label} − {baseline.label}")
    axes.set_yticks(range(len(tasks)), [shortened(readable(task), 36) for task in tasks])
    axes.invert_yaxis()
    axes.set_xlabel("Difference in success (points), with a 95% interval from 3 seeds on")
    return captioned(figure, [side for pair in pairs for side in pair])


def benchmark_figures(groups: list[Group], published: bool, minutes: bool) -> dict[str, Figure]:
    figures = {}
    for benchmark in dict.fromkeys(group.config.benchmark for group in groups):
        parts = by_split([group for group in groups if group.config.benchmark == benchmark])
        figures[f"{benchmark}-success"] = overall_figure(parts, published, minutes)
        figures[f"{benchmark}-tasks"] = per_task_figure(parts)
        if any(part.split for part in parts):
            figures[f"{benchmark}-episodes"] = per_episode_figure(parts)
    return figures


@rc_context(STYLE)
def save_figures(groups: list[Group], pairs: list[tuple[Group, Group]], folder: Path, published: bool, minutes: bool) -> None:
    figures = benchmark_figures(groups, published, minutes)
    if pairs:
        figures[f"{pairs[0][1].config.benchmark}-differences"] = difference_figure(pairs)
    for name, figure in figures.items():
        for suffix in (".png", ".pdf"):
            figure.savefig(folder / (re.sub(r"[^\w-]", "_", name) + suffix))
