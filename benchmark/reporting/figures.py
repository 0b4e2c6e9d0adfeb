"""Learning curves: the mean over seeds, with a band from the lowest seed to the highest."""

import math
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from ..common.runs import SPLITS
from ..common.tables import readable
from .groups import Group, by_split
from .published import PUBLISHED

STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
X_LABELS = {"env_steps": "Environment steps", "wall_seconds": "Minutes"}


def curves(group: Group, x_key: str, task: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Points (x,) and success in percent (seeds, x). Seeds that evaluated at different points are interpolated."""
    seeds = []
    for run in group.runs:
        rows = {row["env_steps"]: row for row in [*run.evals, run.result] if row and (task is None or task in row["by_task"])}
        seeds.append(np.array([(row[x_key], row["by_task"][task] if task else row["success"]) for row in rows.values()]).T)
    x = np.unique(np.concatenate([seed[0] for seed in seeds]))
    x = x[x >= max(seed[0, 0] for seed in seeds)]
    return x / (60 if x_key == "wall_seconds" else 1), 100 * np.array([np.interp(x, *seed) for seed in seeds])


def draw_band(axes: Axes, x: np.ndarray, success: np.ndarray, index: int, group: Group, marked: slice) -> None:
    colour, dashes = colormaps["tab10"](index % 10), ("-", "--", "-.")[index // 10 % 3]
    label = textwrap.fill(f"{group.label} ({len(success)} seed{'s' * (len(success) > 1)})", 80)
    axes.plot(x, success.mean(0), dashes, color=colour, label=" " + label, marker="o", markersize=3, markevery=marked)
    axes.fill_between(x, success.min(0), success.max(0), color=colour, alpha=0.15, linewidth=0)
    axes.set_ylim(-2, 102)
    axes.grid(alpha=0.25)


def draw(axes: Axes, groups: list[Group], x_key: str, task: str | None = None) -> None:
    for index, group in enumerate(groups):
        if task is None or task in group.tasks:
            draw_band(axes, *curves(group, x_key, task), index, group, marked=slice(-1, None))
    axes.set_xlim(0, None)
    if x_key == "env_steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def overall_figure(groups: list[Group], benchmark: str, x_keys: Sequence[str]) -> Figure:
    figure = Figure(figsize=(5 + 2 * len(x_keys), 3.6 + 0.1 * len(groups)), layout="constrained")
    panels = figure.subplots(1, len(x_keys), sharey=True, squeeze=False)[0]
    for axes, x_key in zip(panels, x_keys, strict=True):
        draw(axes, groups, x_key)
        axes.set_xlabel(X_LABELS[x_key])
        for method, success, steps, *_ in PUBLISHED.get(benchmark, []):
            axes.axhline(100 * success, color="0.4", linestyle=":", linewidth=1, zorder=1)
            text = f"{method}, published" + f", {steps} steps" * bool(steps) + ", test split" * benchmark.startswith("ml")
            axes.text(
                0.99, 100 * success - 1, text, transform=axes.get_yaxis_transform(), ha="right", va="top", color="0.3", size=7
            )
    panels[0].set_ylabel(f"Success on {benchmark.upper()} (%)")
    columns = 1 if max(len(group.label) for group in groups) > 50 else 2
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=columns, frameon=False)
    return figure


def per_task_figure(groups: list[Group]) -> Figure:
    tasks = list(dict.fromkeys(task for group in groups for task in group.tasks))
    columns = min(len(tasks), 5)
    rows = math.ceil(len(tasks) / columns)
    figure = Figure(figsize=(max(6, 2.3 * columns), 1.5 * rows + 0.8 + 0.2 * len(groups)), layout="constrained")
    legend: dict[str, Any] = {}
    for index, task in enumerate(tasks):
        axes = figure.add_subplot(rows, columns, index + 1)
        draw(axes, groups, "env_steps", task)
        axes.set_title(readable(task), size=8)
        axes.set(ylabel="Success (%)" if index % columns == 0 else "", xlabel="Steps" if index + columns >= len(tasks) else "")
        axes.locator_params(nbins=3)
        legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", frameon=False)
    return figure


def per_episode_figure(groups: list[Group]) -> Figure:
    figure = Figure(figsize=(7, 3.2 + 0.2 * len(groups)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, split in zip(panels, SPLITS, strict=True):
        for index, group in enumerate(groups):
            success = 100 * np.array([result[split]["by_episode"] for result in group.results])
            draw_band(axes, np.arange(success.shape[1]) + 1, success, index, group, marked=slice(None))
        axes.set(title=f"{split.title()} split", xlabel="Episode of the trial")
        axes.locator_params("x", integer=True, min_n_ticks=1)
    panels[0].set_ylabel("Success (%)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", frameon=False)
    return figure


def save_figures(
    groups: list[Group],
    folder: Path,
    formats: tuple[str, ...] = ("png", "pdf"),
    prefix: str = "",
    x_keys: Sequence[str] = tuple(X_LABELS),
) -> None:
    """For each benchmark BENCHMARK-success and BENCHMARK-tasks, and in meta-RL BENCHMARK-episodes."""
    with rc_context(STYLE):
        for benchmark in dict.fromkeys(str(group.settings["benchmark"]) for group in groups):
            members = [group for group in groups if group.settings["benchmark"] == benchmark]
            lines = by_split(members)
            figures = {"success": overall_figure(lines, benchmark, x_keys), "tasks": per_task_figure(lines)}
            if with_trials := [group for group in members if group.has_splits]:
                figures["episodes"] = per_episode_figure(with_trials)
            for name, figure in figures.items():
                for suffix in formats:
                    figure.savefig(folder / (prefix + re.sub(r"[^\w-]", "_", benchmark) + f"-{name}.{suffix}"), dpi=110)
