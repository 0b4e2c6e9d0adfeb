"""Scores agents on a set of goals, under the scripts' own protocols."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ..common import simulator
from ..common.files import Json
from . import trials
from .agents import CheckedAgent, SamplingAgent
from .trials import TrialRules

OFFICIAL_GOALS = 40  # of each task, in Meta-World's meta-RL protocol
WIPED = "/memory-wiped"  # ends the name of a control's protocol
BY_TASK_KEYS = ("by_task", "return_by_task", "by_goal", "by_task_and_episode")


@dataclass
class Scorer:
    """Plays the first `count` goals of each task, in episodes of at most `horizon` steps."""

    envs: simulator.VectorEnv
    goals: simulator.Goals
    count: int
    horizon: int

    def score_episodes(self, agent: Any) -> Json:
        """The multi-task protocol."""
        return simulator.evaluate(agent, self.envs, self.goals, self.count, self.horizon)

    def score_trials(self, agent: Any, rules: TrialRules) -> Json:
        return trials.evaluate(agent, self.envs, self.goals, self.count, self.horizon, **rules)

    def score_unadapted(self, agent: CheckedAgent, rules: TrialRules, mean_twin: CheckedAgent | None = None) -> Json:
        """Only the scored episodes, with mean actions and with sampled ones. The higher score counts.

        An agent takes its mean in `eval_action` and samples in `adapt_action`, unless it has a twin for the mean.
        """
        own_rules = TrialRules(episodes=rules["scored"], scored=rules["scored"], blind=rules["blind"])
        if mean_twin:
            sampled = self.score_trials(agent, own_rules)
            mean = self.score_trials(mean_twin, own_rules)
        else:
            sampled = self.score_trials(SamplingAgent(agent), own_rules)
            mean = self.score_trials(agent, TrialRules(episodes=rules["scored"], scored=rules["scored"], blind=True))
        return strongest({"mean": mean, "sampled": sampled}) | {"protocol": sampled["protocol"] + WIPED}


def strongest(by_actions: dict[str, Json]) -> Json:
    """The scores of the better way of acting, with those of both. In a tie, the first counts."""
    best = max(by_actions, key=lambda way: by_actions[way]["success"])
    return by_actions[best] | {"actions": best, "by_actions": by_actions}


def restricted(scores: Json, tasks: list[str]) -> Json:
    """As if only these tasks had been played."""
    if "by_actions" in scores:
        by_actions = {way: restricted(each, tasks) for way, each in scores["by_actions"].items()}
        return scores | strongest(by_actions) | {"protocol": scores["protocol"]}
    part = dict(scores)
    for key in BY_TASK_KEYS:
        if key in scores:
            part[key] = {task: scores[key][task] for task in tasks}
    part["success"] = fmean(part["by_task"].values())
    part["return"] = round(fmean(part["return_by_task"].values()), 2)
    if "by_episode" in scores:
        episodes = zip(*part["by_task_and_episode"].values(), strict=True)
        part["by_episode"] = [fmean(episode) for episode in episodes]
    return part
