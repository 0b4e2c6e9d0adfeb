"""Scores under Meta-World's meta-RL protocol: a run's own, and those that evaluate.py saved in its folder."""

import re
from contextlib import suppress
from dataclasses import replace

from ..common.files import DamagedFile, read_object, validated
from ..common.runs import Scores
from .groups import Group
from .runs import Run

OFFICIAL = r"meta-rl/(\d+)-goals/500-steps/last-3-of-{}-episodes/scored-without-rewards"
AGENTS = {  # evaluate.py's name for each, and its protocol
    "adapted": ("policy", OFFICIAL.format(13)),
    "no adaptation": ("policy", OFFICIAL.format("1?3") + "/memory-wiped"),
    "best rehearsal": ("rehearsed", OFFICIAL.format(13)),
    "best rehearsal, with gradient steps": ("finetuned", OFFICIAL.format(13)),
}


def saved_scores(run: Run, key: str) -> list[Scores]:
    """Only those of the run's final policy, on its own goals and under its own settings."""
    expected = {"run_id": run.config.run.id, "env_steps": run.result.env_steps, "goal_seed": run.config.goal_seed}
    assumed = {} if any(run.folder.glob("finished-*")) else expected  # of a file that does not say, unless the run went on
    found = []
    for path in sorted([*run.folder.glob("*.json"), *run.folder.glob("scores/*.json")]):
        with suppress(DamagedFile):  # not every JSON file in the folder holds scores
            entry = read_object(path).get(key)
            if isinstance(entry, dict) and not entry.get("settings") and expected.items() <= (assumed | entry).items():
                found.append(validated(Scores, entry, path))
    return found


def official_groups(part: Group) -> dict[str, Group]:
    """For each agent that was scored on this split, the seeds that have its scores on one number of goals."""
    groups = {}
    for agent, (name, protocol) in AGENTS.items():
        by_goals: dict[int, dict[int, Run]] = {}
        for run in part.runs:
            own = [run.result] if name == "policy" else []
            for scores in [*saved_scores(run, f"{name} {part.split}"), *own]:
                match = re.fullmatch(protocol, scores.protocol)
                if match and set(part.tasks) <= scores.by_task.keys():
                    result = run.result.model_copy(update=dict(scores.restricted(part.tasks)))
                    by_goals.setdefault(int(match[1]), {})[run.config.seed] = replace(run, result=result)
        if by_goals:
            goals = max(by_goals, key=lambda count: (len(by_goals[count]), count))
            groups[agent] = replace(part, runs=list(by_goals[goals].values()), settings={"goals per task": goals})
    return groups
