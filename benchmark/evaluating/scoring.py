"""Plays the template's protocols, and prints the scores."""

import itertools
import math
from typing import Any, NamedTuple

from tqdm import tqdm

from cleanmeta import template

from ..common.tables import Cell, Estimate, Table
from .environments import Simulator, TaskSet

Scores = dict[str, dict[str, Any]]  # by the agent's label


class Trial(NamedTuple):
    episodes: int
    scored: int  # the last ones
    official: bool  # those give no rewards
    wipe_memory: bool


def score(
    label: str, agent: Any, simulator: Simulator, tasks: TaskSet, goals: int, horizon: int, trial: Trial | None = None
) -> dict[str, Any]:
    """One episode on each goal, or for a meta-RL agent a trial."""
    steps = math.ceil(len(tasks.names) * goals / template.EVAL_ROWS) * horizon * (trial.episodes if trial else 1)
    with (
        simulator.envs(tasks, template.EVAL_ROWS, restartable=bool(trial and trial.official)) as envs,
        tqdm(desc=label, total=steps, leave=False, disable=None) as bar,
    ):
        if not trial:
            return template.evaluate(agent, envs, tasks.names, goals, horizon, bar.update)
        places, size = {name: place for place, name in enumerate(tasks.names)}, (goals, horizon, trial.episodes, trial.scored)
        scores = template.evaluate_trials(agent, envs, places, *size, bar.update, trial.official, trial.wipe_memory)
    protocol = template.protocol_name(*size, simulator.shows_goal, trial.official)
    return scores | {"protocol": protocol + ("/memory-wiped" if trial.wipe_memory else "")}


def are_scores(content: dict[str, Any]) -> bool:
    keys = {"success", "by_task", "protocol", "goal_seed"}
    return bool(content) and all(isinstance(entry, dict) and keys <= entry.keys() for entry in content.values())


def print_scores(scores: Scores) -> None:
    tasks = dict.fromkeys(task for entry in scores.values() for task in entry["by_task"])
    by_task: list[list[Cell]] = [
        [task, *(Estimate(entry["by_task"][task]) if task in entry["by_task"] else None for entry in scores.values())]
        for task in tasks
    ]
    print(Table(["Task", *(f"{label} (%)" for label in scores)], by_task).terminal())
    if trials := {label: entry["by_episode"] for label, entry in scores.items() if "by_episode" in entry}:
        episodes = zip(itertools.count(1), *trials.values())
        by_episode: list[list[Cell]] = [[number, *map(Estimate, rates)] for number, *rates in episodes]
        print(Table(["Episode", *(f"{label} (%)" for label in trials)], by_episode).terminal())
    overall: list[list[Cell]] = []
    for label, entry in scores.items():
        conditions = "; ".join(entry["conditions"])
        overall.append(
            [label, Estimate(entry["success"]), entry["return"], str(entry["goal_seed"]), entry["protocol"], conditions]
        )
    print(Table(["Agent", "Success (%)", "Return", "Goal seed", "Protocol", "Conditions"], overall).terminal(), end="")
