"""The report's tables."""

from collections.abc import Iterable

import numpy as np

from ..common.errors import shortened
from ..common.tables import Cell, Estimate, Table
from .groups import Group, title
from .intervals import interquartile_mean, mean
from .official import official_groups

AGGREGATES = "Mean success (%)", "IQM (%)"


def percents(rates: Iterable[float]) -> str:
    return ", ".join(f"{100 * rate:.1f}" for rate in rates)


def by_seed(group: Group) -> str:
    return percents(group.scores().mean(1))


def summary_table(groups: list[Group]) -> Table:
    table = Table(["Experiment", "Seeds", *AGGREGATES, "Steps", "Minutes", "Protocol", "Preset"], [], AGGREGATES)
    for group in groups:
        aggregates = [mean(group.scores()), interquartile_mean(group.scores())]
        cost = [round(group.mean("env_steps")), round(group.mean("wall_seconds") / 60, 2)]
        protocol = shortened(group.settings["protocol"] or "not recorded", 200)
        table.rows.append([group.label, len(group.runs), *aggregates, *cost, protocol, group.config.preset_summary()])
    return table


def seed_table(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = [
        [group.label, run.config.seed, Estimate(run.result.success), round(run.result.wall_seconds / 60, 2)]
        for group in groups
        for run in group.runs
    ]
    return Table(["Experiment", "Seed", "Success (%)", "Minutes"], rows)


def task_table(groups: list[Group]) -> Table:
    means = [dict(zip(group.tasks, map(Estimate, group.scores().mean(0).tolist()), strict=True)) for group in groups]
    tasks = dict.fromkeys(task for group in groups for task in group.tasks)
    return Table(["Task", *(group.label for group in groups)], [[task, *(each.get(task) for each in means)] for task in tasks])


def episode_table(parts: list[Group]) -> Table:
    """Success in each episode of a meta-RL trial."""
    trials = [np.mean([run.result.by_episode for run in part.runs], 0).tolist() for part in parts]
    episodes = max(map(len, trials))
    table = Table(["Experiment", *(f"Episode {episode + 1} (%)" for episode in range(episodes))], [])
    for part, trial in zip(parts, trials, strict=True):
        if trial:
            table.rows.append([part.label, *map(Estimate, trial), *[None] * (episodes - len(trial))])
    return table


def official_table(parts: list[Group]) -> Table:
    rows: list[list[Cell]] = [
        [part.label, agent, mean(group.scores()), by_seed(group), group.settings["goals per task"]]
        for part in parts
        for agent, group in official_groups(part).items()
    ]
    return Table(["Experiment", "Agent", "Official, scored without rewards (%)", "By seed (%)", "Goals per task"], rows)


def notes_on(group: Group, groups: list[Group]) -> list[str]:
    """What a reader must know about the code and the training behind the scores."""
    record = group.config.run
    notes = [f"stands for {group.name}"] if group.label != group.name else []
    for key, subject in {"code": "code", "mujoco": "MuJoCo version"}.items():
        versions = {other.settings[key] for other in groups if title(other.config) == title(group.config)}
        if len(versions) > 1:
            notes.append(f"kept apart from namesakes, since the {subject} differs: {', '.join(sorted(versions))}")
        if "+" in group.settings[key]:
            notes.append(f"the {subject} changed during training: {group.settings[key]}")
    for parent in record.ancestors():
        trained = "unfinished" if parent.env_steps is None else f"{parent.env_steps:,} steps"
        notes.append(f"descends from {shortened(parent.path, 200)} ({trained}); Steps and Minutes leave that training out")
    notes += [f"make_env returned {shortened(text, 200)}" for text in record.history("environment")]
    notes += [f"training_env returned {shortened(text, 200)}" for text in record.history("training_environment")]
    if not all(run.config.run.repeatable for run in group.runs):
        notes.append("not exactly repeatable: its rewards depend on earlier episodes or on global random numbers")
    return notes
