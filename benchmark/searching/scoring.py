"""Plays the official protocol once for each goal, and scores the agent at several points along the way.

That is sound for this agent alone, because a scored episode leaves its search as it was.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from metaworld.evaluation import Timestep

from ..common.files import Json
from ..common.simulator import Goals, Start, VectorEnv, evaluation_batches, summarise
from ..evaluating.agents import NoisyAgent, Variant, blamed_on
from ..evaluating.trials import OFFICIAL, SEEDS_PER_EPISODE, EpisodeScores, TrialRules, Trials
from .agent import SkillSearchAgent

ADAPTATION_EPISODES = OFFICIAL["episodes"] - OFFICIAL["scored"]


class Point(NamedTuple):
    """One score of a trial."""

    adaptation_episodes: int
    scored_episodes: int
    disturbance: float = 0.0  # the standard deviation of the noise on the scored episodes' actions


class Continuing(Variant):
    """An agent that goes on with its trials where a new one would begin."""

    def init(self) -> None:
        pass


def in_episode(starts: list[Start], episode: int) -> list[Start]:
    return [start._replace(seed=start.seed + SEEDS_PER_EPISODE * episode) for start in starts]


def play_with_rewards(agent: SkillSearchAgent, envs: VectorEnv, starts: list[Start], horizon: int) -> None:
    """One episode of each trial. It stops once the search has nothing more to learn from it, which changes no score."""
    agent.adapt()
    obs = envs.start(starts, horizon)
    never = np.zeros(len(starts), bool)
    while envs.steps_left.any():
        actions, extras = agent.adapt_action(obs)
        envs.step_async(actions)
        next_obs, rewards = envs.step_wait()
        with blamed_on("the search"):
            agent.step(Timestep(obs, actions, rewards, never, never, extras))
        obs = next_obs
        for row, search in enumerate(agent.searches):
            if envs.steps_left[row] == 0:  # it waits for the others
                search.stop_learning()
            if not search.is_learning:
                envs.steps_left[row] = 0


def play_scored(agent: SkillSearchAgent, envs: VectorEnv, starts: list[Start], horizon: int, point: Point) -> EpisodeScores:
    player = NoisyAgent(agent, point.disturbance, seed=starts[0].seed) if point.disturbance else agent
    rules = TrialRules(episodes=point.scored_episodes, scored=point.scored_episodes, blind=True)
    return Trials(Continuing(player), envs, in_episode(starts, point.adaptation_episodes), horizon, rules).play()


def protocol(point: Point, count: int, time_limit: int) -> str:
    episodes = point.adaptation_episodes + point.scored_episodes
    name = (
        f"meta-rl/{count}-goals/{time_limit}-steps/last-{point.scored_episodes}-of-{episodes}-episodes/scored-without-rewards"
    )
    if point.disturbance:
        name += f"/actions-disturbed-by-{point.disturbance:g}"
    return name


def score(
    agent: SkillSearchAgent, envs: VectorEnv, goals: Goals, count: int, horizon: int, points: Sequence[Point]
) -> dict[Point, Json]:
    """A trial on each task's first `count` goals."""
    solved = {point: np.zeros((len(goals), count)) for point in points}
    returns = {point: np.zeros((len(goals), count)) for point in points}
    time_limit = horizon
    for task_ids, goal_ids, starts in evaluation_batches(goals, count):
        agent.init()
        played = 0
        for point in sorted(points):
            for episode in range(played, point.adaptation_episodes):
                play_with_rewards(agent, envs, in_episode(starts, episode), horizon)
            played = point.adaptation_episodes
            scores = play_scored(agent, envs, starts, horizon, point)
            solved[point][task_ids, goal_ids] = scores.solved.mean(axis=0)
            returns[point][task_ids, goal_ids] = scores.returns.mean(axis=0)
            time_limit = min(time_limit, int(scores.time_limits.min()))
    return {
        point: summarise(list(goals), solved[point], returns[point], protocol(point, count, time_limit)) for point in points
    }
