"""Pools the seeds of one experiment, and names each experiment by what sets it apart."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..common.errors import UserError, shortened
from ..common.runs import FREE_SETTINGS, RESULT_SETTINGS, SPLITS, Config, Evaluation, Scores
from ..common.tables import readable
from .runs import LeftOut, Run

INCIDENTAL = (FREE_SETTINGS - RESULT_SETTINGS - {"exp_name"}) | {"seed"}  # they do not tell one experiment from another
DERIVED = "protocol", "goals", "environment", "training_environment", "scored_tasks"  # named if no setting explains them


@dataclass
class Group:
    """Finished runs of one experiment, one for each seed. In meta-RL it may stand for one split of their scores."""

    settings: dict[str, Any]
    runs: list[Run]
    name: str = ""  # tells it from every other experiment
    label: str = ""  # what tables and figures show: the name, unless the user gave another
    split: str = ""

    @property
    def config(self) -> Config:
        return self.runs[0].config

    @property
    def tasks(self) -> list[str]:
        return list(self.runs[0].result.by_task)

    def scores(self, tasks: list[str] | None = None) -> np.ndarray:
        return np.array([[run.result.by_task[task] for task in tasks or self.tasks] for run in self.runs])  # (seeds, tasks)

    def mean(self, key: str) -> float:
        return float(np.mean([getattr(run.result, key) for run in self.runs]))

    def on_split(self, split: str, tasks: list[str], suffix: str) -> "Group":
        def view(row: Evaluation) -> Evaluation:
            scores: Scores = getattr(row, split)
            if set(scores.by_task) != set(tasks):
                scores = scores.restricted(tasks)
            return row.model_copy(update=dict(scores) | {"protocol": row.protocol})

        def is_scored(row: Evaluation) -> bool:
            return getattr(row, split) is not None and set(tasks) <= getattr(row, split).by_task.keys()

        runs = [replace(run, evals=[*map(view, filter(is_scored, run.evals))], result=view(run.result)) for run in self.runs]
        return replace(self, runs=runs, label=f"{self.label}, {split} split{suffix}", split=split)

    def parts(self) -> list["Group"]:
        """What gets a row of its own: in meta-RL each split, and the unseen test tasks if only some are."""
        result = self.runs[0].result
        if not (result.train and result.test):
            return [self]
        test_tasks = list(result.test.by_task)
        inherited = self.config.run.parent.trained_tasks() if self.config.run.parent else set()
        leaked = inherited.intersection(test_tasks)
        warning = f" (an ancestor trained on {len(leaked)} of its {len(test_tasks)} tasks)" if leaked else ""
        parts = [self.on_split("train", list(result.train.by_task), ""), self.on_split("test", test_tasks, warning)]
        unseen = [task for task in test_tasks if task not in self.config.run.trained_tasks()]
        if 0 < len(unseen) < len(test_tasks):
            parts.append(self.on_split("test", unseen, ", unseen tasks only"))
        return parts


def by_split(groups: list[Group]) -> list[Group]:
    return [part for group in groups for part in group.parts()]


def title(config: Config) -> str:
    subject = config.tasks[0] if len(config.tasks) == 1 else config.benchmark
    method = [name if value is True else str(value) for name, value in config.run.method.items() if value]
    words = shortened(" ".join([config.exp_name, subject, *method]), 300)
    return f"{words} ({', '.join(config.conditions())})" if config.conditions() else words


def identity(run: Run) -> dict[str, Any]:
    """All that must agree for two runs to be pooled."""
    record = run.config.run
    hashes = [stage.sha256 for stage in record.code] or [record.script_sha256]
    mujoco = [stage.versions.get("mujoco") for stage in [record, *record.code]]
    splits = filter(None, [run.result, *(getattr(run.result, split) for split in SPLITS)])
    settings = {name: value for name, value in run.config.settings.items() if name not in INCIDENTAL}
    return settings | {
        "init_from": record.parent and (record.parent.policy_sha256 or "")[:8],
        "protocol": run.result.protocol,
        "goals": str(record.goals_sha256)[:8],
        "code": "+".join(sha256[:8] if sha256 else "unrecorded" for sha256 in dict.fromkeys(hashes)),
        "mujoco": "+".join(dict.fromkeys(filter(None, mujoco))),
        "environment": "; ".join([*record.history("environment"), (record.environment_sha256 or "")[:8]]),
        "training_environment": "; ".join(record.history("training_environment")),
        "scored_tasks": [(sorted(scores.by_task), len(scores.by_episode)) for scores in splits],
    }


def group_runs(runs: list[Run | LeftOut]) -> list[Group]:
    by_identity: dict[str, Group] = {}
    for run in [run for run in runs if isinstance(run, Run)]:
        settings = identity(run)
        group = by_identity.setdefault(json.dumps(settings, sort_keys=True), Group(settings, []))
        twins = [other.folder for other in group.runs if other.config.seed == run.config.seed]
        if twins:
            run.problem = f"same settings and seed as {twins[0]}; give a changed script its own --exp-name"
        else:
            group.runs.append(run)
    groups = list(by_identity.values())
    for group in groups:
        details = [f"{name}={shortened(group.settings.get(name))}" for name in telling_settings(group, groups)]
        group.name = group.label = readable(" ".join([title(group.config), *details]))
    return groups


def telling_settings(group: Group, groups: list[Group]) -> list[str]:
    """Those that tell the group from the others with its title."""
    others = [other.settings for other in groups if other is not group and title(other.config) == title(group.config)]
    names = dict.fromkeys(name for settings in [group.settings, *others] for name in settings)
    differing = [name for name in names if any(other.get(name) != group.settings.get(name) for other in others)]

    def suffice(chosen: list[str]) -> bool:
        return all(any(other.get(name) != group.settings.get(name) for name in chosen) for other in others)

    if suffice(["preset"]):  # it stands for all the flags that it sets
        return [name for name in differing if name in ("preset", "code", "mujoco", *group.config.run.departures)]
    shared = [name for name in differing if name not in DERIVED and all(name in each for each in [group.settings, *others])]
    return shared if suffice(shared) else differing


def choose_group(groups: list[Group], name: str, flag: str) -> Group:
    """By its name or label in the report, or by a folder that holds it alone."""
    folder = Path(os.path.realpath(os.path.expanduser(name)))
    named = [group for group in groups if name in (group.name, group.label)]
    found = named or [group for group in groups if any(run.folder.resolve().is_relative_to(folder) for run in group.runs)]
    if len(found) != 1:
        problem = f"holds {len(found)} experiments" if found else "is no finished experiment"
        choices = "; ".join(group.name for group in found or groups)
        raise UserError(f"{flag} {shortened(name, 200)} {problem}; give one's folder, or its name: {choices}")
    return found[0]
