"""The meta-RL scores that evaluate.py saved in a run's folder: the official ones, and those by adaptation episodes."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ..common.files import DamagedFile, read_object, validated
from ..common.runs import Scores
from .groups import Group
from .runs import Run

OFFICIAL = r"meta-rl/\d{1,9}-goals/500-steps/last-3-of-13-episodes/scored-without-rewards"
WIPED = r"meta-rl/\d{1,9}-goals/500-steps/last-3-of-1?3-episodes/scored-without-rewards/memory-wiped"


class Contender(NamedTuple):
    """A row of the official table."""

    agent: str  # as evaluate.py names it
    protocol: str  # a regular expression


CONTENDERS = {
    "adapted": Contender("policy", OFFICIAL),
    "no adaptation": Contender("policy", WIPED),
    "best rehearsal": Contender("rehearsed", OFFICIAL),
    "best rehearsal, with gradient steps": Contender("finetuned", OFFICIAL),
}


class SavedScores(Scores):
    """An entry in the output of `evaluate.py --json`."""

    adaptation_episodes: int | None = None  # under --adaptation-episodes
    by_actions: dict[str, Scores] = {}  # a control's scores with mean actions, and with sampled ones

    def best_on(self, tasks: list[str]) -> Scores:
        """Which way of acting makes the stronger control depends on the tasks."""
        ways = [scores for scores in [self, *self.by_actions.values()] if set(tasks) <= scores.by_task.keys()]
        best = max((scores.restricted(tasks) for scores in ways), key=lambda scores: scores.success)
        return best.model_copy(update={"protocol": self.protocol})


def saved_scores(run: Run, agent: str, part: Group) -> list[SavedScores]:
    """Only those of the run's final policy, on its own goals, under its own settings, and on all of the part's tasks."""
    steps = run.result.env_steps if run.has_steps else None
    expected = {"run_id": run.config.run.id, "env_steps": steps, "goal_seed": run.config.goal_seed}
    assumed = {} if any(run.folder.glob("finished-*")) else expected  # of a file that does not say, unless the run went on
    wanted_label = re.compile(rf"{agent} {part.split}(, after \d+ episodes?)?")
    found = []
    for path in sorted([*run.folder.glob("*.json"), *run.folder.glob("scores/*.json")]):
        with suppress(DamagedFile):  # not every JSON file in the folder holds scores
            for label, entry in read_object(path).items():
                if not (wanted_label.fullmatch(label) and isinstance(entry, dict)):
                    continue
                if expected.items() <= (assumed | entry).items() and not entry.get("settings"):
                    found.append(validated(SavedScores, entry, path))
    return [scores for scores in found if set(part.tasks) <= scores.by_task.keys()]


def with_scores(run: Run, scores: Scores) -> Run:
    return replace(run, result=run.result.model_copy(update=dict(scores)))


def official_groups(part: Group) -> dict[str, Group]:
    """For each agent that was scored on this split, the seeds that have its scores on one number of goals."""
    groups = {}
    for name, contender in CONTENDERS.items():
        by_goals: dict[int, dict[int, Run]] = {}  # by the number of goals, then by seed
        for run in part.runs:
            candidates = [saved.best_on(part.tasks) for saved in saved_scores(run, contender.agent, part)]
            if name == "no adaptation":  # the strongest control counts, so it comes last
                candidates.sort(key=lambda scores: scores.success)
            if contender.agent == "policy":
                candidates.append(run.result.restricted(part.tasks))
            for scores in candidates:
                if re.fullmatch(contender.protocol, scores.protocol):
                    seeds = by_goals.setdefault(scores.goals_per_task() or 0, {})
                    seeds[run.config.seed] = with_scores(run, scores)
        if by_goals:
            goals = max(by_goals, key=lambda count: (len(by_goals[count]), count))
            groups[name] = replace(part, runs=list(by_goals[goals].values()), settings={"goals per task": goals})
    return groups


def protocol_but_for_adaptation(scores: Scores) -> str:
    """What the points of one curve have in common."""
    return re.sub(r"-of-\d+-episodes", "-episodes", scores.protocol).replace("/memory-wiped", "")


def adaptation_curve(part: Group) -> dict[int, Group]:
    """For each number of adaptation episodes, the seeds that were scored after it, under the protocol that has most."""
    curves: dict[str, dict[int, dict[int, Run]]] = {}  # by protocol, then by episodes, then by seed
    for run in part.runs:
        for saved in saved_scores(run, "policy", part):
            if saved.adaptation_episodes is not None and "/chosen-tasks" not in saved.protocol:
                curve = curves.setdefault(protocol_but_for_adaptation(saved), {})
                seeds = curve.setdefault(saved.adaptation_episodes, {})
                seeds[run.config.seed] = with_scores(run, saved.best_on(part.tasks))
    fullest = max(curves.values(), key=lambda curve: sum(map(len, curve.values())), default={})
    return {episodes: replace(part, runs=list(fullest[episodes].values())) for episodes in sorted(fullest)}
