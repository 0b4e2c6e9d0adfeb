"""The tables and figures of the published meta-RL runs."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmark.common.runs import SPLITS, restricted, unseen_tasks
from benchmark.common.tables import Cell, Estimate, Table
from benchmark.reporting.figures import STYLE, save_figures
from benchmark.reporting.groups import Group
from benchmark.reporting.intervals import estimate
from benchmark.reporting.published import PUBLISHED, PUBLISHED_ON_TRAINING_TASKS
from benchmark.reporting.runs import Run

from .published_runs import RESULTS, load, mean

RL2, META_BENCHMARKS = "rl2_transformer_ml", ("ml1-reach-v3", "ml1-push-v3", "ml10", "ml25", "ml45")
META_RECIPES = {".": "default", "ff": "feed-forward", "reference": "reference, small", "summary": "summary"}  # by folder
META_RECIPES |= {"summary-hide-rl2s": "summary, no action or reward"}
HEADLINE_RECIPES = "default", "summary"
UNSEEN = "test, unseen tasks only"  # ML25 has basketball in both splits
OFFICIAL = "last-3-of-13-episodes/scored-without-rewards"
META_COLUMNS = {  # each one's agent and protocol
    "Third episode, with rewards (%)": ("policy", "last-1-of-3-episodes"),
    "Official, in context (%)": ("policy", OFFICIAL),
    "Official, with gradient steps (%)": ("finetuned", OFFICIAL),
    "Official, memory wiped (%)": ("policy", f"{OFFICIAL}/memory-wiped"),
}


def meta_groups() -> list[Group]:
    """Every published meta-RL experiment, labelled by its recipe."""
    groups = []
    for benchmark in META_BENCHMARKS:
        for folder, recipe in META_RECIPES.items():
            if (RESULTS / RL2 / folder / benchmark).is_dir():
                (group,) = load(RL2, f"{folder}/{benchmark}")
                groups.append(Group(group.settings, group.runs, recipe))
    return groups


def benchmark_name(group: Group) -> str:
    return " ".join([group.settings["benchmark"].upper(), *group.settings["tasks"]])


def meta_scores(run: Run, split: str, column: str) -> dict[str, Any] | None:
    """One column's scores on the most goals, from result.json or from evaluate.py's files in scores/."""
    if split == UNSEEN:
        entry = meta_scores(run, "test", column)
        return entry and restricted(entry, unseen_tasks(run.config))
    agent, protocol = META_COLUMNS[column]
    result = run.result or {}
    files = [json.loads(path.read_bytes()) for path in sorted(run.folder.glob("scores/*.json"))]
    files.append({f"policy {split}": result[split] | {"protocol": result["protocol"]}})
    found = []
    for entry in (file[f"{agent} {split}"] for file in files if f"{agent} {split}" in file):
        if match := re.fullmatch(rf"meta-rl/(\d+)-goals/500-steps/{protocol}", entry["protocol"]):
            found.append(entry | {"goals": int(match[1])})
    return max(found, key=lambda entry: entry["goals"], default=None)


def splits_of(group: Group) -> list[str]:
    return [*SPLITS, UNSEEN] if unseen_tasks(group.config) else [*SPLITS]


def meta_cells(runs: list[Run], split: str, columns: Iterable[str]) -> list[Cell]:
    """Each column's mean over the seeds, if all have it. The last cell lists their goals per task."""
    cells: list[Cell] = []
    goals = []
    for column in columns:
        entries = [meta_scores(run, split, column) or {} for run in runs]
        if all(entries):
            cells.append(estimate(np.array([list(entry["by_task"].values()) for entry in entries])))
            goals.append(str(min(entry["goals"] for entry in entries)))
        else:
            cells.append(None)
    return [*cells, ", ".join(goals)]


def meta_headline(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = []
    columns = list(META_COLUMNS)[:3]
    for name in ("ml10", "ml25", "ml45"):
        ours = [group for group in groups if group.settings["benchmark"] == name and group.label in HEADLINE_RECIPES]
        for split in splits_of(ours[0]) if ours else ():
            for group in ours:
                title, steps = (
                    f"{name.upper()} {split}" if group is ours[0] else None,
                    f"{mean(group, 'env_steps') / 1e6:.1f}M",
                )
                cells = meta_cells(group.runs, split, columns)
                rows.append([title, f"cleanmeta RL², {group.label}", *cells, len(group.runs), steps])
            published = PUBLISHED_ON_TRAINING_TASKS if split == "train" else PUBLISHED
            for method, success, steps, seeds, _ in published.get(name, []):
                cells = [None] * 4
                cells[2 if method == "MAML" else 1] = Estimate(success)  # it adapts by gradient steps
                rows.append([None, f"{method}, published", *cells, seeds, steps])
    return Table(["Benchmark", "Method", *columns, "Goals", "Seeds", "Steps"], rows)


def meta_table(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = []
    for group in groups:
        for run, result in zip(group.runs, group.results, strict=True):
            about: list[Cell] = [benchmark_name(group), group.label, run.config["seed"]]
            cost: list[Cell] = [f"{result['env_steps'] / 1e6:.2f}M", f"{result['wall_seconds'] / 60:.0f}"]
            for split in splits_of(group):
                rows.append([*about, split, *meta_cells([run], split, META_COLUMNS), *cost])
                about, cost = [None] * 3, [None] * 2
    return Table(["Benchmark", "Recipe", "Seed", "Split", *META_COLUMNS, "Goals", "Steps", "Minutes"], rows)


def meta_task_table(group: Group, split: str) -> Table:
    """Each task's mean over the seeds, in every column that they all have."""
    entries = {column: [meta_scores(run, split, column) or {} for run in group.runs] for column in META_COLUMNS}
    entries = {column: seeds for column, seeds in entries.items() if all(seeds)}
    rows: list[list[Cell]] = [
        [task, *(Estimate(np.mean([seed["by_task"][task] for seed in seeds])) for seeds in entries.values())]
        for task in group.split(split).tasks
    ]
    return Table(["Task", *entries], rows)


def draw_episodes(axes: Axes, group: Group, split: str) -> None:
    """Success in each episode of the official protocol: the mean, and a band from the lowest seed to the highest."""
    axes.axvspan(10.5, 13.5, color="0.92", label="Scored, without rewards")
    for column in list(META_COLUMNS)[1:3]:
        if entries := [entry for run in group.runs if (entry := meta_scores(run, split, column))]:
            success, episodes = 100 * np.array([entry["by_episode"] for entry in entries]), np.arange(1, 14)
            axes.plot(episodes, success.mean(0), marker="o", markersize=3, label=column.removesuffix(" (%)"))
            axes.fill_between(episodes, success.min(0), success.max(0), alpha=0.15)
    axes.set(title=f"{benchmark_name(group)} {split}", xticks=range(1, 14, 2), ylim=(-2, 102))


def save_episode_figure(groups: list[Group], path: Path) -> None:
    with rc_context(STYLE):
        figure = Figure(figsize=(1 + 2.7 * len(groups), 4.8), layout="constrained")
        panels = figure.subplots(len(SPLITS), len(groups), sharex=True, sharey=True, squeeze=False)
        for row, split in zip(panels, SPLITS, strict=True):
            row[0].set_ylabel("Success (%)")
            for axes, group in zip(row, groups, strict=True):
                draw_episodes(axes, group, split)
                axes.set_xlabel("Episode" if split == "test" else "")
        figure.legend(*panels[1, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, dpi=110)


def meta_tables() -> dict[str, Table]:
    groups = meta_groups()
    tables = {"meta-headline": meta_headline(groups), "rl2-scores": meta_table(groups)}
    for group in default_suites(groups):
        tables |= {f"rl2-{split}-tasks-{group.settings['benchmark']}": meta_task_table(group, split) for split in SPLITS}
    return tables


def default_suites(groups: list[Group]) -> list[Group]:
    return [group for group in groups if group.label == "default" and group.settings["benchmark"] != "ml1"]


def save_meta_figures(folder: Path) -> None:
    groups = meta_groups()
    suites = [group for group in groups if group.settings["benchmark"] != "ml1"]
    save_figures(suites, folder, formats=("png",), prefix="rl2-", x_keys=["env_steps"])
    save_episode_figure(default_suites(groups), folder / "rl2-official.png")
