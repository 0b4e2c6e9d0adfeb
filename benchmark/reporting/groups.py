"""Pools the seeds of one experiment."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..common.errors import UserError, shortened
from ..common.files import Json
from ..common.runs import FREE_SETTINGS, RESULT_SETTINGS, SPLITS, Config, Evaluation, Scores
from .names import experiment_names
from .runs import LeftOut, Run

INCIDENTAL = (FREE_SETTINGS - RESULT_SETTINGS - {"exp_name"}) | {"seed"}  # they do not tell one experiment from another
HASH_LENGTH = 8  # the digits that a name shows


@dataclass
class Group:
    """Finished runs of one experiment, one for each seed. In meta-RL it may stand for one part of their scores."""

    settings: Json
    runs: list[Run]
    name: str = ""  # tells it from every other experiment
    label: str = ""  # what tables and figures show: the name, unless the user gave another
    split: str = ""  # in meta-RL, train or test
    part: str = ""  # in meta-RL, the split in words, and whether only its unseen tasks count

    @property
    def config(self) -> Config:
        return self.runs[0].config

    @property
    def tasks(self) -> list[str]:
        return list(self.runs[0].result.by_task)

    @property
    def protocol(self) -> str:
        return self.runs[0].result.protocol

    @property
    def is_outside(self) -> bool:
        return self.config.run.outside is not None

    def scores(self, tasks: list[str] | None = None) -> np.ndarray:
        """Final success rates (seeds, tasks)."""
        chosen = tasks or self.tasks
        return np.array([[run.result.by_task[task] for task in chosen] for run in self.runs])

    def mean(self, key: str) -> float:
        return float(np.mean([getattr(run.result, key) for run in self.runs]))

    def steps(self) -> int | None:
        """None for an outside agent that declares none."""
        return round(self.mean("env_steps")) if self.runs[0].has_steps else None

    def on_split(self, split: str, tasks: list[str], part: str, caveat: str = "") -> "Group":
        """The same runs, as if they had been scored on these tasks of this split alone."""
        runs = []
        for run in self.runs:
            evals = [split_view(row, split, tasks) for row in run.evals if is_scored(row, split, tasks)]
            runs.append(replace(run, evals=evals, result=split_view(run.result, split, tasks)))
        return replace(self, runs=runs, label=f"{self.label}, {part}{caveat}", split=split, part=part)

    def parts(self) -> list["Group"]:
        """What gets a row of its own: in meta-RL each split, and the unseen test tasks if only some are."""
        result = self.runs[0].result
        record = self.config.run
        if result.test is None:
            return [self]
        parts = []
        if result.train is not None:  # an outside agent may have been scored on the test split alone
            parts.append(self.on_split("train", list(result.train.by_task), "train split"))

        test_tasks = list(result.test.by_task)
        leaked = record.parent.trained_tasks().intersection(test_tasks) if record.parent else set()
        caveat = f" (an ancestor trained on {len(leaked)} of its {len(test_tasks)} tasks)" if leaked else ""
        parts.append(self.on_split("test", test_tasks, "test split", caveat))

        trained = record.trained_tasks()
        unseen = [task for task in test_tasks if task not in trained]
        if 0 < len(unseen) < len(test_tasks):
            parts.append(self.on_split("test", unseen, "test split, unseen tasks only"))
        return parts


def is_scored(row: Evaluation, split: str, tasks: list[str]) -> bool:
    scores: Scores | None = getattr(row, split)
    return scores is not None and set(tasks) <= scores.by_task.keys()


def split_view(row: Evaluation, split: str, tasks: list[str]) -> Evaluation:
    """The evaluation, with the scores of these tasks of this split at its top level."""
    scores: Scores = getattr(row, split)
    if set(scores.by_task) != set(tasks):
        scores = scores.restricted(tasks)
    return row.model_copy(update=dict(scores) | {"protocol": row.protocol})


def by_split(groups: list[Group]) -> list[Group]:
    return [part for group in groups for part in group.parts()]


def short_hash(digest: str | None) -> str:
    return (digest or "")[:HASH_LENGTH]


def identity(run: Run) -> Json:
    """All that must agree for two runs to be pooled."""
    record = run.config.run
    hashes = [stage.sha256 for stage in record.code] or [record.script_sha256]
    mujoco_versions = [stage.versions.get("mujoco") for stage in [record, *record.code]]
    scored = [run.result, *(getattr(run.result, split) for split in SPLITS)]
    settings = {name: value for name, value in run.config.settings.items() if name not in INCIDENTAL}
    return settings | {
        "init_from": record.parent and short_hash(record.parent.policy_sha256),
        "protocol": run.result.protocol,
        "goals": short_hash(str(record.goals_sha256)),
        "code": "+".join(short_hash(digest) or "unrecorded" for digest in dict.fromkeys(hashes)),
        "mujoco": "+".join(dict.fromkeys(version for version in mujoco_versions if version)),
        "environment": "; ".join([*record.history("environment"), short_hash(record.environment_sha256)]),
        "training_environment": "; ".join(record.history("training_environment")),
        "scored_tasks": [(sorted(scores.by_task), len(scores.by_episode)) for scores in scored if scores],
        "saved_at": run.saved_at,
        "outside": record.outside is not None,
        "declared_steps": run.result.env_steps if record.outside is not None else None,
    }


def twin_problem(twin: Run) -> str:
    remedy = "give a changed script its own --exp-name"
    if twin.config.run.outside is not None:
        remedy = "give evaluate.py another --seed, or another agent its own --name"
    return f"same settings and seed as {twin.folder}; {remedy}"


def group_runs(runs: list[Run | LeftOut]) -> list[Group]:
    """A run that repeats another's settings and seed joins no group, and gets a `problem`."""
    seeds_by_identity: dict[str, dict[int, Run]] = {}
    for run in runs:
        if isinstance(run, LeftOut):
            continue
        seeds = seeds_by_identity.setdefault(json.dumps(identity(run), sort_keys=True), {})
        if run.config.seed in seeds:
            run.problem = twin_problem(seeds[run.config.seed])
        else:
            seeds[run.config.seed] = run

    experiments = [list(seeds.values()) for seeds in seeds_by_identity.values()]
    first_runs = [seeds[0] for seeds in experiments]
    identities = [identity(run) for run in first_runs]
    names = experiment_names(first_runs, identities)
    return [Group(settings, seeds, name, name) for settings, seeds, name in zip(identities, experiments, names, strict=True)]


def choose_group(groups: list[Group], name: str, flag: str) -> Group:
    """By its name or label in the report, or by a folder that holds it alone."""
    folder = Path(os.path.realpath(os.path.expanduser(name)))
    found = [group for group in groups if name in (group.name, group.label)]
    if not found:
        found = [group for group in groups if any(run.folder.resolve().is_relative_to(folder) for run in group.runs)]
        found = [group for group in found if group.runs[0].saved_at is None] or found  # a run's folder means its end
    if len(found) != 1:
        problem = f"holds {len(found)} experiments" if found else "is no finished experiment"
        choices = "; ".join(group.name for group in found or groups)
        raise UserError(f"{flag} {shortened(name, 200)} {problem}; give one's folder, or its name: {choices}")
    return found[0]
