"""Pools the seeds of one experiment, and names each experiment by what sets it apart."""

import json
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from cleanmeta.template import FREE_SETTINGS, RESULT_SETTINGS

from ..common.errors import shortened
from ..common.runs import SPLITS, STANDARD_SETTINGS, changed_environments, conditions, method_words, restricted, unseen_tasks
from ..common.scripts import code_of, recorded_script
from ..common.tables import readable
from .runs import Run

# Settings that do not tell one experiment from another.
INCIDENTAL = (FREE_SETTINGS - RESULT_SETTINGS - {"exp_name", "preset"}) | {"run", "seed"}
DERIVED = "protocol", "goals", "script", "environment", "scored_tasks", "episodes"  # named only where no setting explains them


@dataclass
class Group:
    """Finished runs with the same code, settings, protocol and goals, one for each seed."""

    settings: dict[str, Any]
    runs: list[Run] = field(default_factory=list)
    label: str = ""

    @property
    def config(self) -> dict[str, Any]:
        return self.runs[0].config

    @property
    def title(self) -> str:
        tasks, named = self.settings.get("tasks") or [], conditions(self.config)
        name = f"{self.settings.get('exp_name', 'run')} {tasks[0] if len(tasks) == 1 else self.settings['benchmark']}"
        return shortened(" ".join([name, *method_words(self.config)]), 300) + (f" ({', '.join(named)})" if named else "")

    @property
    def results(self) -> list[dict[str, Any]]:
        return [run.result for run in self.runs if run.result]

    @property
    def tasks(self) -> list[str]:
        return list(self.results[0]["by_task"])

    @property
    def has_splits(self) -> bool:
        return all("train" in result for result in self.results)

    def split(self, name: str, only: list[str] | None = None) -> "Group":
        """The same meta-RL runs, as if that split, or `only` these of its tasks, were all that they had been scored on."""

        def view(row: dict[str, Any]) -> dict[str, Any]:
            scores = {key: value for key, value in row[name].items() if "return" not in key}
            return row | (restricted(scores, only) if only else row[name])

        def is_scored(row: dict[str, Any]) -> bool:
            return name in row and set(only or []) <= row[name]["by_task"].keys()

        runs = [
            replace(run, evals=[view(row) for row in run.evals if is_scored(row)], result=view(result))
            for run, result in zip(self.runs, self.results, strict=True)
        ]
        return Group(self.settings, runs, f"{self.label}, {name} split" + (", unseen tasks only" if only else ""))

    def parts(self) -> list["Group"]:
        """What gets a row of its own."""
        if not self.has_splits:
            return [self]
        unseen = [task for task in unseen_tasks(self.config) if task in self.results[0]["test"]["by_task"]]
        return [self.split(name) for name in SPLITS] + ([self.split("test", unseen)] if unseen else [])


def by_split(groups: list[Group]) -> list[Group]:
    return [part for group in groups for part in group.parts()]


def identity(run: Run, result: dict[str, Any]) -> dict[str, Any]:
    """All that must agree for two runs to be pooled."""
    splits = [result[name] for name in SPLITS if name in result]
    return {name: value for name, value in (STANDARD_SETTINGS | run.config).items() if name not in INCIDENTAL} | {
        "init_from": (run.config["run"].get("parent") or {}).get("path", run.config.get("init_from")),
        "protocol": result.get("protocol"),
        "goals": str(run.config["run"].get("goals_sha256"))[:8],
        "script": recorded_script(run.config).name,
        "code": str(code_of(run.folder, run.config)),
        "environment": "; ".join(changed_environments(run.config)),
        "scored_tasks": [sorted(scores["by_task"]) for scores in [result, *splits]],
        "episodes": [len(scores["by_episode"]) for scores in splits],
    }


def group_runs(runs: list[Run]) -> list[Group]:
    groups: dict[str, Group] = {}
    for run in runs:
        if run.result is None:
            continue
        settings = identity(run, run.result)
        group = groups.setdefault(json.dumps(settings, sort_keys=True), Group(settings))
        if twin := next((other for other in group.runs if other.config.get("seed") == run.config.get("seed")), None):
            run.problem = f"same settings and seed as {twin.folder}; give a changed script its own --exp-name"
        else:
            group.runs.append(run)
    for family in namesakes(list(groups.values())).values():
        label_family(family)
    return list(groups.values())


def namesakes(groups: list[Group]) -> dict[str, list[Group]]:
    families: dict[str, list[Group]] = {}
    for group in groups:
        families.setdefault(group.title, []).append(group)
    return families


def label_family(family: list[Group]) -> None:
    """Names each group by its title, and by the settings that tell it from the others with that title."""

    def values(group: Group, names: list[str]) -> tuple[str, ...]:
        return tuple(str(group.settings.get(name)) for name in names)

    names = dict.fromkeys(name for group in family for name in group.settings)
    differing = [name for name in names if len({values(group, [name]) for group in family}) > 1]
    chosen = [name for name in differing if name not in DERIVED and all(name in group.settings for group in family)]
    sharing_values = Counter(values(group, chosen) for group in family)
    sharing_preset = Counter(values(group, ["preset"]) for group in family)
    for group in family:
        named = chosen if sharing_values[values(group, chosen)] == 1 else differing
        if "preset" in named and sharing_preset[values(group, ["preset"])] == 1:  # it stands for all the flags that it sets
            departures = group.config["run"].get("departures", {})
            named = [name for name in named if name in ("preset", "code") or name in departures]
        group.label = readable(" ".join([group.title, *(f"{name}={shortened(group.settings.get(name))}" for name in named)]))
