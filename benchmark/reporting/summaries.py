"""The report's tables."""

import numpy as np

from ..common.errors import shortened
from ..common.runs import ancestry, changed_environments, preset_summary
from ..common.scripts import code_of
from ..common.tables import Cell, Estimate, Table
from .groups import Group, namesakes
from .intervals import estimate, interquartile_mean
from .runs import Run


def scores(group: Group) -> np.ndarray:
    return np.array([[result["by_task"][task] for task in group.tasks] for result in group.results])  # (seeds, tasks)


def summary_table(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = [
        [
            group.label,
            len(group.runs),
            estimate(scores(group)),
            estimate(scores(group), interquartile_mean),
            round(np.mean([result["env_steps"] for result in group.results])),
            round(float(np.mean([result["wall_seconds"] for result in group.results])) / 60, 2),
            shortened(group.settings["protocol"] or "not recorded", 200),
            preset_summary(group.config),
        ]
        for group in groups
    ]
    return Table(["Experiment", "Seeds", "Mean success (%)", "IQM (%)", "Steps", "Minutes", "Protocol", "Preset"], rows)


def task_table(groups: list[Group]) -> Table:
    means = [dict(zip(group.tasks, map(Estimate, scores(group).mean(0).tolist()), strict=True)) for group in groups]
    tasks = dict.fromkeys(task for group in groups for task in group.tasks)
    return Table(["Task", *(group.label for group in groups)], [[task, *(mean.get(task) for mean in means)] for task in tasks])


def episode_table(groups: list[Group]) -> Table:
    """Success in each episode of a meta-RL trial."""
    rows: list[list[Cell]] = []
    for group in groups:
        if group.has_splits and all(result["by_episode"] for result in group.results):
            rows.append([group.label, *map(Estimate, np.mean([result["by_episode"] for result in group.results], 0).tolist())])
    width = max(map(len, rows), default=1)
    padded = [row + [None] * (width - len(row)) for row in rows]
    return Table(["Experiment", *(f"Episode {episode} (%)" for episode in range(1, width))], padded)


def seed_table(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = [
        [group.label, run.config.get("seed"), Estimate(result["success"]), round(result["wall_seconds"] / 60, 2)]
        for group in groups
        for run, result in zip(group.runs, group.results, strict=True)
    ]
    return Table(["Experiment", "Seed", "Success (%)", "Minutes"], rows)


def left_out_table(runs: list[Run]) -> Table:
    return Table(["Not counted", "Why"], [[str(run.folder), run.problem] for run in runs if run.problem])


def notes_table(groups: list[Group]) -> Table:
    """What a reader must know about the code and the training behind the scores."""
    rows: list[list[Cell]] = []
    for title, family in namesakes(groups).items():
        versions = list(dict.fromkeys(group.settings["code"] for group in family))
        if len(versions) > 1:
            rows.append([title, f"trained by different code, so kept apart: {', '.join(versions)}"])
    for group in groups:
        codes = [code_of(run.folder, run.config) for run in group.runs]
        if len(codes[0].hashes) > 1:
            rows.append([group.label, f"the code changed during training: {codes[0]}"])
        if len(codes) > 1 and not all(code.recorded for code in codes):
            rows.append([group.label, "pooled by the script's name and present text; not every run recorded its code"])
        for parents in dict.fromkeys(filter(None, (ancestry(run.config) for run in group.runs))):
            rows.append([group.label, f"started {parents}; Steps and Minutes leave that training out"])
        for description in changed_environments(group.config):
            rows.append([group.label, f"make_env returned {shortened(description, 200)}"])
    return Table(["Experiment", "Note"], rows)
