"""The search on one goal of one task. A plan has an option for each step, and an episode is a generator of its plan."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from numpy.linalg import norm

from .goals import RewardMap
from .rules import Rule
from .skills import HAND, OBJECT, Option, Repertoire, Skill

TOP_REWARD = 10.0  # Meta-World's v2 rewards run from 0 to this, which most tasks give on success
ROUNDING = 1e-3
STEP_COST = 4e-5  # the share of a plan's reward that each step costs, so that a slow creep does not count

FIRST_STEPS = 42  # before a new skill is judged; its hand has yet to reach the object
LATER_STEPS = 24  # between later judgements
RISE_FACTOR = 1.1  # a reward has risen if it beats the earlier one by this factor and this margin,
RISE_MARGIN = 0.02
RECORD_FACTOR = 1.01  # or by this factor, if it is the best of the trial
GOOD_SHARE = 0.8  # a reward is good from this share of the best
PATIENCE = 2  # goals in a row that a skill may try in vain, while it holds the object
HAND_LEAD = 0.05  # by which the hand's rewards must fit a goal better than the object's, once that has moved

# Distances are in metres.
MOVED = 0.015  # from the object's first place
WITHIN_REACH = 0.12  # between the hand and an object that it may be holding


class Merit(NamedTuple):
    """Orders plans. Among those that reach the top reward, the shortest is the best."""

    is_top: bool
    discounted_reward: float


class Search:
    """Tries skills, and keeps the plan that led to the best reward. No weights change."""

    def __init__(self, examples: ndarray, first_obs: ndarray, rules: frozenset[Rule]) -> None:
        self.examples = examples
        self.first_obs = first_obs
        self.rules = rules
        self.seed = round(1e4 * abs(first_obs[OBJECT]).sum())  # so that a trial does not depend on those beside it
        self.rng = np.random.default_rng(self.seed)
        self.repertoire = Repertoire(examples, first_obs, rules, self.rng)
        self.object_rewards = RewardMap()
        self.hand_rewards = RewardMap()

        self.best_plan: list[Option] = []
        self.best_merit = Merit(is_top=False, discounted_reward=-np.inf)
        self.best_reward = 0.0
        self.best_obs = first_obs
        self.shortened: list[Option] = []  # the last plan whose final skill was tried alone

        # In this episode:
        self.is_learning = False  # whether it can still improve on the best plan
        self.options: Iterator[Option] = iter(())
        self.plan: list[Option] = []
        self.obs = first_obs
        self.reward = 0.0  # the latest
        self.peak = 0.0  # of the rewards under the present option

    # What the agent calls

    def begin_episode(self, is_scored: bool) -> None:
        self.plan = []
        self.reward = 0.0
        self.is_learning = not is_scored and not self.is_finished()
        self.options = self.explore() if self.is_learning else self.exploit()

    def choose(self, obs: ndarray) -> Option:
        """The option for the next step."""
        self.obs = obs
        if self.is_learning and self.plan:  # the latest reward was earned on arriving here
            self.object_rewards.add(obs[OBJECT], self.reward)
            self.hand_rewards.add(obs[HAND], self.reward)
        self.plan.append(next(self.options))
        return self.plan[-1]

    def record(self, reward: float) -> None:
        """The reward of the step that was last chosen."""
        if not self.is_learning:
            return
        self.reward = reward
        self.peak = max(self.peak, reward)
        is_top = reward > TOP_REWARD - ROUNDING
        merit = Merit(is_top, discounted_reward=reward * (1 - STEP_COST * len(self.plan)))
        if merit > self.best_merit:
            self.best_plan = list(self.plan)
            self.best_merit = merit
            self.best_reward = reward
            self.best_obs = self.obs
        if self.best_merit.is_top and len(self.plan) >= len(self.best_plan):  # no longer plan can be better
            self.stop_learning()

    def stop_learning(self) -> None:
        """For the rest of this episode, it keeps its option and records nothing."""
        self.is_learning = False
        self.options = itertools.repeat(self.plan[-1])

    def is_finished(self) -> bool:
        """Whether the task is solved, by one skill. A longer plan depends on how each failed skill left the scene."""
        has_one_skill = len({option.skill for option in self.best_plan}) == 1
        return self.best_merit.is_top and (has_one_skill or "shortening" not in self.rules)

    # An episode with rewards

    def explore(self) -> Iterator[Option]:
        if self.best_merit.is_top and self.shortened is not self.best_plan:
            self.shortened = self.best_plan
            yield from self.final_skill_alone()
            yield from self.pursue(self.plan[-1], LATER_STEPS)
        while True:
            skill = self.repertoire.draw(self.obs)
            option = self.usual_option(skill) if skill.is_familiar else self.aim(skill)
            yield from self.pursue(option, FIRST_STEPS)

    def final_skill_alone(self) -> Iterator[Option]:
        """The end of the best plan, for the object where it stands at the start."""
        final_skill = self.best_plan[-1].skill
        restarted = final_skill
        if not final_skill.is_familiar:
            restarted = dataclasses.replace(final_skill, origin=self.obs[OBJECT])
        for option, steps in itertools.groupby(self.best_plan):
            if option.skill is final_skill:
                yield from itertools.repeat(Option(restarted, option.goal), len(list(steps)))

    def pursue(self, option: Option, steps: int) -> Iterator[Option]:
        """Plays one skill, and judges it now and then, until it no longer helps."""
        level = self.reward  # that it has to beat
        failures = 0
        while True:
            self.peak = 0.0
            yield from itertools.repeat(option, steps)
            steps = LATER_STEPS

            is_record = self.peak >= self.best_reward and self.peak > RECORD_FACTOR * level
            has_risen = is_record or self.peak > RISE_FACTOR * level + RISE_MARGIN
            level = max(level, self.peak)
            failures = 0 if has_risen else failures + 1
            is_good = self.reward > GOOD_SHARE * self.best_reward
            patience = PATIENCE if is_good and self.is_holding() else 1
            if failures >= patience or "persistence" not in self.rules:
                return
            if is_good:
                option = self.aim(option.skill)

    def has_moved(self, obs: ndarray) -> bool:
        return bool(norm(obs[OBJECT] - self.first_obs[OBJECT]) > MOVED)

    def is_holding(self) -> bool:
        return self.has_moved(self.obs) and bool(norm(self.obs[HAND] - self.obs[OBJECT]) < WITHIN_REACH)

    def usual_option(self, skill: Skill) -> Option:
        return Option(skill, self.rng.choice(self.repertoire.usual_goals(skill)))

    def aim(self, skill: Skill) -> Option:
        """At the goal that best explains the rewards. While they are faint and nothing has moved, they say little."""
        if not self.hand_rewards.cells or "goal-fitting" not in self.rules:
            return self.usual_option(skill)
        if self.has_moved(self.best_obs):
            for_object = self.object_rewards.likeliest_goal(self.rng)
            for_hand = self.hand_rewards.likeliest_goal(self.rng)
            is_hands_task = for_hand.fit > for_object.fit + HAND_LEAD
            return Option(skill, for_hand.goal if is_hands_task else for_object.goal)
        if self.rng.random() < self.best_reward / TOP_REWARD:
            return Option(skill, self.hand_rewards.likeliest_goal(self.rng).goal)
        return self.usual_option(skill)

    # An episode without rewards

    def exploit(self) -> Iterator[Option]:
        """Follows the best plan, and then keeps its last option. With no plan, that is the search's first guess."""
        yield from self.best_plan
        yield from itertools.repeat(self.best_plan[-1] if self.best_plan else self.first_guess())

    def first_guess(self) -> Option:
        """With random numbers of its own, so that scoring leaves the search as it is."""
        rng = np.random.default_rng(self.seed)
        repertoire = Repertoire(self.examples, self.first_obs, self.rules, rng)
        skill = repertoire.draw(self.first_obs)
        return Option(skill, rng.choice(repertoire.usual_goals(skill)))
