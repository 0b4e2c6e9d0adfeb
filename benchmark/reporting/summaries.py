"""The report's tables of scores, and its notes."""

from collections.abc import Iterable

import numpy as np

from ..common.errors import shortened
from ..common.tables import Cell, Estimate, Table
from .groups import Group
from .intervals import interquartile_mean, mean
from .names import title
from .official import adaptation_curve, official_groups

AGGREGATES = ("Mean success (%)", "IQM (%)")
LONGEST_QUOTE = 200  # characters of a run's own text, in a cell
VERSIONED = {"code": "code", "mujoco": "MuJoCo version"}  # keys of a group's settings, and their names in a note


def percents(rates: Iterable[float]) -> str:
    return ", ".join(f"{100 * rate:.1f}" for rate in rates)


def by_seed(group: Group) -> str:
    return percents(group.scores().mean(1))


def training_minutes(group: Group, seconds: float) -> float | None:
    return None if group.is_outside else round(seconds / 60, 2)


def summary_table(groups: list[Group]) -> Table:
    header = ["Experiment", "Seeds", *AGGREGATES, "Steps", "Minutes", "Protocol", "Preset"]
    table = Table(header, [], intervals=AGGREGATES, footnotes=("Protocol", "Preset"))
    for group in groups:
        scores = group.scores()
        row: list[Cell] = [group.label, len(group.runs), mean(scores), interquartile_mean(scores)]
        row += [group.steps(), training_minutes(group, group.mean("wall_seconds"))]
        row.append(shortened(group.settings["protocol"] or "not recorded", LONGEST_QUOTE))
        row.append("outside agent" if group.is_outside else group.config.preset_summary())
        table.rows.append(row)
    return table


def seed_table(groups: list[Group]) -> Table:
    table = Table(["Experiment", "Seed", "Success (%)", "Minutes"], [])
    for group in groups:
        for run in group.runs:
            minutes = training_minutes(group, run.result.wall_seconds)
            table.rows.append([group.label, run.config.seed, Estimate(run.result.success), minutes])
    return table


def task_table(groups: list[Group]) -> Table:
    """A row for each task, and a column for each experiment."""
    rows: dict[str, list[Cell]] = {}
    for column, group in enumerate(groups, 1):
        for task, success in zip(group.tasks, group.scores().mean(0).tolist(), strict=True):
            if task not in rows:
                rows[task] = [task, *[None] * len(groups)]
            rows[task][column] = Estimate(success)
    return Table(["Task", *(group.label for group in groups)], list(rows.values()))


def episode_table(parts: list[Group]) -> Table:
    """Success in each episode of a meta-RL trial."""
    trials = [np.mean([run.result.by_episode for run in part.runs], axis=0).tolist() for part in parts]
    episodes = max(map(len, trials))
    table = Table(["Experiment", *(f"Episode {episode} (%)" for episode in range(1, episodes + 1))], [])
    for part, trial in zip(parts, trials, strict=True):
        if trial:
            unplayed = [None] * (episodes - len(trial))
            table.rows.append([part.label, *map(Estimate, trial), *unplayed])
    return table


def official_table(parts: list[Group]) -> Table:
    table = Table(["Experiment", "Agent", "Official, scored without rewards (%)", "By seed (%)", "Goals per task"], [])
    for part in parts:
        for agent, group in official_groups(part).items():
            table.rows.append([part.label, agent, mean(group.scores()), by_seed(group), group.settings["goals per task"]])
    return table


def adaptation_table(parts: list[Group]) -> Table:
    """What `evaluate.py --adaptation-episodes` saved."""
    header = ["Experiment", "Adaptation episodes", "Seeds", "Success (%)", "Protocol"]
    table = Table(header, [], intervals=("Success (%)",))
    for part in parts:
        for episodes, group in adaptation_curve(part).items():
            protocol = shortened(group.protocol, LONGEST_QUOTE)
            table.rows.append([part.label, episodes, len(group.runs), mean(group.scores()), protocol])
    return table


def notes_on(group: Group, versions: dict[str, str]) -> list[str]:
    """What a reader must know about the code and the training behind the scores. `versions` differ among its namesakes."""
    record = group.config.run
    notes = []
    if group.label != group.name:
        notes.append(f"stands for {group.name}")
    if group.is_outside:
        steps = "it declares no steps" if group.steps() is None else "its steps are as declared"
        notes.append(f"an outside agent: {steps}, and the tasks and goals that it trained on are not known")
    for key, subject in VERSIONED.items():
        if key in versions:
            notes.append(f"kept apart from namesakes, since the {subject} differs: {versions[key]}")
        if "+" in group.settings[key]:
            notes.append(f"the {subject} changed during training: {group.settings[key]}")
    for parent in record.ancestors():
        trained = "unfinished" if parent.env_steps is None else f"{parent.env_steps:,} steps"
        path = shortened(parent.path, LONGEST_QUOTE)
        notes.append(f"descends from {path} ({trained}); Steps and Minutes leave that training out")
    for text in record.history("environment"):
        notes.append(f"make_env returned {shortened(text, LONGEST_QUOTE)}")
    for text in record.history("training_environment"):
        notes.append(f"training_env returned {shortened(text, LONGEST_QUOTE)}")
    if not all(run.config.run.repeatable for run in group.runs):
        notes.append("not exactly repeatable: its rewards depend on earlier episodes or on global random numbers")
    return notes


def differing_versions(namesakes: list[Group]) -> dict[str, str]:
    """The versions of the code, and of MuJoCo, if these experiments have more than one."""
    versions = {key: sorted({group.settings[key] for group in namesakes}) for key in VERSIONED}
    return {key: shortened(", ".join(found), LONGEST_QUOTE) for key, found in versions.items() if len(found) > 1}


def notes_table(groups: list[Group]) -> Table:
    by_title: dict[str, list[Group]] = {}
    for group in groups:
        by_title.setdefault(title(group.runs[0]), []).append(group)
    versions = {text: differing_versions(namesakes) for text, namesakes in by_title.items()}
    table = Table(["Experiment", "Note"], [])
    for group in groups:
        for note in notes_on(group, versions[title(group.runs[0])]):
            table.rows.append([group.label, note])
    return table
