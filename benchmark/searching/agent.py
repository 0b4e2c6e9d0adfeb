"""The search as a `metaworld.evaluation.MetaLearningAgent`, and its control with no skills."""

from typing import Protocol

import numpy as np
from metaworld.evaluation import Timestep
from numpy import ndarray

from .rules import ALL_RULES, Rule
from .search import ROUNDING, TOP_REWARD, Search
from .skills import GOAL, OBSERVATION_SIZE, Option

ACTION_DIM = 4
RECURRENT_INFO_SIZE = ACTION_DIM + 2  # Meta-World's recurrent_info_in_obs appends an action, a reward and a flag


class MultiTaskAgent(Protocol):
    """A run's public agent. Each row that it gets is an observation and a task's one-hot."""

    def reset(self, env_mask: ndarray) -> None: ...

    def eval_action(self, observations: ndarray) -> ndarray: ...


class SkillSearchAgent:
    """Each row of a batch is a trial of its own, whose episodes may end at any time.

    `examples` (tasks, goals, 39) are first observations of the policy's tasks, with their goals shown.
    """

    def __init__(self, policy: MultiTaskAgent, examples: ndarray, rules: frozenset[Rule] = ALL_RULES) -> None:
        self.policy = policy
        self.examples = examples
        self.rules = rules
        self.one_hots = np.eye(len(examples))
        self.trained_tasks: set[str] = set()  # by the policy or its ancestors; evaluate.py takes none for a test task
        self.searches: list[Search] = []
        self.is_new_episode = np.zeros(0, bool)

    def init(self) -> None:
        """Forgets everything. The next batch of observations begins a trial in each of its rows."""
        self.searches = []

    def reset(self, env_mask: ndarray) -> None:
        """These rows begin an episode."""
        if self.searches:
            self.is_new_episode |= np.asarray(env_mask, bool)

    def adapt_action(self, observations: ndarray) -> tuple[ndarray, dict[str, ndarray]]:
        return self.act(observations, is_scored=False), {}

    def step(self, timestep: Timestep) -> None:
        for search, reward in zip(self.searches, np.asarray(timestep.reward, float).tolist(), strict=True):
            if not -ROUNDING <= reward <= TOP_REWARD + ROUNDING:
                raise ValueError(f"skill search reads Meta-World's v2 rewards, from 0 to 10, and got {reward:g}")
            search.record(reward)
        self.reset(np.logical_or(timestep.terminated, timestep.truncated))

    def adapt(self) -> None:
        """Only ends the episodes that are under way, since the best plan is kept as they go."""
        self.is_new_episode[:] = True

    def eval_action(self, observations: ndarray) -> ndarray:
        return self.act(observations, is_scored=True)

    def act(self, observations: ndarray, is_scored: bool) -> ndarray:
        batch = self.read(observations)
        options = []
        has_changed = []
        for search, obs, is_new_episode in zip(self.searches, batch, self.is_new_episode, strict=True):
            if is_new_episode:
                search.begin_episode(is_scored)
            previous = search.plan[-1] if search.plan else None
            options.append(search.choose(obs))
            has_changed.append(options[-1] is not previous)
        self.is_new_episode[:] = False
        return self.actions(options, batch, np.array(has_changed))

    def read(self, observations: ndarray) -> ndarray:
        """A checked copy of the batch, without any goal. The first after `init` begins the trials."""
        batch = np.array(observations, float)
        if batch.ndim != 2 or batch.shape[1] not in (OBSERVATION_SIZE, OBSERVATION_SIZE + RECURRENT_INFO_SIZE):
            raise ValueError(
                f"skill search reads rows of Meta-World's {OBSERVATION_SIZE} numbers, and got shape {batch.shape}"
            )
        if not np.isfinite(batch).all():
            raise ValueError("skill search got a non-finite observation")
        batch = batch[:, :OBSERVATION_SIZE]
        batch[:, GOAL] = 0
        if not self.searches:
            self.searches = [Search(self.examples, obs, self.rules) for obs in batch]
            self.is_new_episode = np.ones(len(batch), bool)
        if len(batch) != len(self.searches):
            raise ValueError(f"the agent holds {len(self.searches)} trials, not {len(batch)}; call init() before a new batch")
        return batch

    def actions(self, options: list[Option], batch: ndarray, has_changed: ndarray) -> ndarray:
        """The policy computes every action from the present observation."""
        self.policy.reset(has_changed)  # or it would go on holding the last option's action
        seen = np.array([option.show(obs) for option, obs in zip(options, batch, strict=True)])
        one_hots = self.one_hots[[option.skill.task for option in options]]
        actions = np.array(self.policy.eval_action(np.hstack([seen, one_hots])))
        actions[:, :3] *= [option.skill.signs for option in options]  # back from a mirrored scene
        return actions


class RandomActionSearch(SkillSearchAgent):
    """The same search without the policy: each option holds one random action."""

    def __init__(self, policy: MultiTaskAgent, examples: ndarray, rules: frozenset[Rule] = ALL_RULES) -> None:
        super().__init__(policy, examples, rules)
        self.held: dict[int, ndarray] = {}  # by row

    def actions(self, options: list[Option], batch: ndarray, has_changed: ndarray) -> ndarray:
        for row in np.flatnonzero(has_changed).tolist():
            micrometres = (1e6 * abs(options[row].goal)).round().astype(int)
            rng = np.random.default_rng([options[row].skill.task, *micrometres])  # so that a plan can be played again
            self.held[row] = rng.uniform(-1, 1, ACTION_DIM).astype(np.float32)
        return np.array([self.held[row] for row in range(len(options))])
