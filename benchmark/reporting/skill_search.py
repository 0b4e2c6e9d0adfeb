"""The scores that skill_search.py saved in the folders of multi-task runs."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from pydantic import BaseModel

from ..common.files import DamagedFile, Json, read_object, validated
from ..common.runs import SPLITS, Scores
from ..common.tables import Cell, Table
from .groups import Group
from .intervals import mean
from .official import with_scores
from .runs import Run
from .summaries import by_seed

SEARCH = "skill search"
CONTROLS = ["no adaptation", "random actions", "disturbed actions"]


class Subject(BaseModel):
    """What was scored."""

    benchmark: str
    split: str
    agent: str


class SavedSearch(Scores):
    """An entry in the output of skill_search.py."""

    skill_search: Subject
    adaptation_episodes: int


class Setting(NamedTuple):
    """Scores can be compared only within one of these."""

    benchmark: str
    split: str
    goals_per_task: int


def saved_searches(run: Run) -> list[SavedSearch]:
    """Only those of the run's final policy, on the benchmark's own tasks and goals, with every rule."""
    config = run.config
    expected: Json = {
        "run_id": config.run.id,
        "env_steps": run.result.env_steps,
        "goal_seed": config.goal_seed,
        "settings": {},
    }
    found = []
    for path in sorted([*run.folder.glob("*.json"), *run.folder.glob("scores/*.json")]):
        with suppress(DamagedFile):  # not every JSON file in the folder holds scores
            for entry in read_object(path).values():
                if isinstance(entry, dict) and "skill_search" in entry and expected.items() <= entry.items():
                    found.append(validated(SavedSearch, entry, path))
    standard = [saved for saved in found if "/500-steps/" in saved.protocol and "/chosen-tasks" not in saved.protocol]
    return [saved for saved in standard if saved.skill_search.split in SPLITS]


def search_groups(group: Group) -> dict[Setting, dict[str, Group]]:
    """For each setting and each agent, the seeds that have its scores. A group's settings hold its adaptation episodes."""
    found: dict[Setting, dict[str, Group]] = {}
    for run in group.runs:
        for saved in saved_searches(run):
            subject = saved.skill_search
            agents = found.setdefault(Setting(subject.benchmark, subject.split, saved.goals_per_task() or 0), {})
            empty = replace(group, runs=[], settings={"adaptation_episodes": saved.adaptation_episodes})
            seeds = agents.setdefault(subject.agent, empty).runs
            if not seeds or seeds[-1].folder != run.folder:  # a copy of a file counts once
                seeds.append(with_scores(run, saved))
    return dict(sorted(found.items(), key=lambda item: (item[0].benchmark, SPLITS.index(item[0].split))))


def search_curve(agents: dict[str, Group]) -> dict[int, Group]:
    """The search's own scores, by the number of episodes that it has adapted for."""
    own = [group for name, group in agents.items() if name not in ("random actions", "disturbed actions")]
    by_episodes = {group.settings["adaptation_episodes"]: group for group in own}
    return {episodes: by_episodes[episodes] for episodes in sorted(by_episodes)}


def skill_search_table(groups: list[Group]) -> Table:
    success = "Official, scored without rewards (%)"
    table = Table(["Experiment", "Benchmark", "Split", "Agent", success, "By seed (%)", "Goals per task"], [], (success,))
    for group in groups:
        for setting, agents in search_groups(group).items():
            for name in [SEARCH, *CONTROLS]:
                if name in agents:
                    scores: list[Cell] = [mean(agents[name].scores()), by_seed(agents[name]), setting.goals_per_task]
                    table.rows.append([group.label, setting.benchmark, setting.split, name, *scores])
    return table
