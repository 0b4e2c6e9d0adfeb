"""Meta-RL trials, as the meta-RL scripts play them. `make sync` keeps this copy the same as theirs."""

from typing import Any, NamedTuple, TypedDict

import numpy as np
from metaworld.evaluation import Timestep
from numpy import ndarray

from ..common.files import Json
from ..common.simulator import GOALS_FOR_RETURNS, Goals, Start, VectorEnv, evaluation_batches, shows_goal, summarise

# --- shared: meta-RL trials ---
SEEDS_PER_EPISODE = 1000  # each episode of a trial has a seed of its own


class TrialRules(TypedDict):
    """A trial is several episodes on one task and goal, through which the agent keeps its memory."""

    episodes: int
    scored: int  # how many of the last episodes count
    blind: bool  # whether those follow `adapt()`, and give no rewards


OFFICIAL = TrialRules(episodes=13, scored=3, blind=True)  # Meta-World's protocol


class EpisodeScores(NamedTuple):
    """Each field is (episodes, trials)."""

    solved: ndarray
    returns: ndarray
    time_limits: ndarray  # an environment may have a shorter one than the protocol's


class Trials:
    """A trial for each start, played side by side. When one's episode ends, its next begins at once."""

    def __init__(self, agent: Any, envs: VectorEnv, starts: list[Start], horizon: int, rules: TrialRules) -> None:
        self.agent = agent
        self.envs = envs
        self.starts = starts
        self.horizon = horizon
        self.rules = rules
        self.episode = np.zeros(len(starts), int)  # the one that each trial is playing
        self.needs_return = np.array([start.seed < GOALS_FOR_RETURNS for start in starts])  # the seed is the goal's index
        self.scores = EpisodeScores(*np.zeros((3, rules["episodes"], len(starts))))

    def play(self) -> EpisodeScores:
        first_scored = self.rules["episodes"] - self.rules["scored"]
        gives_rewards = True
        is_new_episode = np.ones(len(self.starts), bool)
        self.agent.init()
        self.envs.start(self.starts, self.horizon)
        while self.envs.steps_left.any():
            has_adapted = is_new_episode & (self.episode == first_scored)
            if self.rules["blind"] and has_adapted.any():
                if not has_adapted.all():  # `adapt()` is for the whole batch, and a trial cannot wait for the others
                    return self._play_one_by_one()
                self.agent.adapt()
                gives_rewards = False
            if gives_rewards:
                is_new_episode = self._step_with_rewards()
            else:
                is_new_episode = self._step_without_rewards(is_new_episode)
            self._end_episodes(is_new_episode)
        return self.scores

    def _play_one_by_one(self) -> EpisodeScores:
        each = [Trials(self.agent, self.envs, [start], self.horizon, self.rules).play() for start in self.starts]
        return EpisodeScores(*np.dstack(each))

    def _step_with_rewards(self) -> ndarray:
        """Returns which episodes have ended."""
        envs = self.envs
        obs = envs.obs.copy()
        was_playing = envs.steps_left > 0
        actions, extras = self.agent.adapt_action(obs)
        envs.step_async(actions)
        _, rewards = envs.step_wait()
        has_ended = was_playing & (envs.steps_left == 0)
        self.agent.step(Timestep(obs, actions, rewards, has_ended & envs.terminated, has_ended & ~envs.terminated, extras))
        is_last_episode = self.episode == self.rules["episodes"] - 1
        is_decided = was_playing & envs.solved & is_last_episode & ~self.needs_return  # the rest would change no score
        return has_ended | is_decided

    def _step_without_rewards(self, is_new_episode: ndarray) -> ndarray:
        """Returns which episodes have ended. As in Meta-World's evaluator, a success ends one."""
        envs = self.envs
        if is_new_episode.any():
            self.agent.reset(is_new_episode)
        was_playing = envs.steps_left > 0
        envs.step_async(self.agent.eval_action(envs.obs.copy()))
        envs.step_wait()
        return was_playing & (envs.solved | (envs.steps_left == 0))

    def _end_episodes(self, has_ended: ndarray) -> None:
        """Records their scores, and begins the next episode of each trial that has one."""
        envs = self.envs
        restarts = {}
        for trial in np.flatnonzero(has_ended).tolist():
            episode = int(self.episode[trial])
            self.scores.solved[episode, trial] = envs.solved[trial]
            self.scores.returns[episode, trial] = envs.returns[trial]
            self.scores.time_limits[episode, trial] = envs.steps[trial] if envs.truncated[trial] else self.horizon
            envs.steps_left[trial] = 0
            self.episode[trial] += 1
            if episode + 1 < self.rules["episodes"]:
                start = self.starts[trial]
                restarts[trial] = start._replace(seed=start.seed + SEEDS_PER_EPISODE * (episode + 1))
        if restarts:
            envs.restart(restarts)


def evaluate(
    agent: Any,
    envs: VectorEnv,
    goals: Goals,
    count: int,
    horizon: int,
    episodes: int = 3,
    scored: int = 1,
    blind: bool = False,
) -> Json:
    """A trial on each task's first `count` goals. Its last `scored` episodes count, and if `blind` give no rewards."""
    rules = TrialRules(episodes=episodes, scored=scored, blind=blind)
    solved = np.zeros((episodes, len(goals), count))
    returns = np.zeros((episodes, len(goals), count))
    time_limit = horizon
    for task_ids, goal_ids, starts in evaluation_batches(goals, count):
        scores = Trials(agent, envs, starts, horizon, rules).play()
        solved[:, task_ids, goal_ids] = scores.solved
        returns[:, task_ids, goal_ids] = scores.returns
        time_limit = min(time_limit, int(scores.time_limits.min()))

    protocol = f"meta-rl/{count}-goals/{time_limit}-steps/last-{scored}-of-{episodes}-episodes"
    if blind:
        protocol += "/scored-without-rewards"
    if shows_goal(envs.workers.simulator.args):
        protocol += "/goal-shown"
    return {
        **summarise(list(goals), solved[-scored:].mean(axis=0), returns[-scored:].mean(axis=0), protocol),
        "by_task_and_episode": dict(zip(goals, solved.mean(axis=2).T.tolist(), strict=True)),
        "by_episode": solved.mean(axis=(1, 2)).tolist(),
    }


# --- end ---
