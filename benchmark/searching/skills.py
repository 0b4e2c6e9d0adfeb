"""A skill is the policy's behaviour under one training task's one-hot. An option is a skill aimed at a guessed goal."""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray
from numpy.linalg import norm

from .rules import Rule

# Meta-World's observation is a frame of 18 numbers, the frame before it, and the goal.
OBSERVATION_SIZE = 39
HAND = slice(0, 3)
OBJECT = slice(4, 7)
REST_OF_SCENE = slice(7, 18)  # the object's orientation, and the second object
GOAL = slice(36, 39)
POSITIONS = np.array([[0, 1, 2], [4, 5, 6], [18, 19, 20], [22, 23, 24], [36, 37, 38]])  # hand and object, twice; the goal

# Distances are in metres.
SAME_PLACE = 0.06  # between two objects, or two hands
SAME_REST = 0.15  # between two orientations and second objects
NEAR = 0.1  # a skill's odds fall by a factor of e over this distance
LEAST_ODDS = 0.05
MIRROR_CHANCE = 0.5  # for each horizontal axis


@dataclass(frozen=True, eq=False)
class Skill:
    """A training task's behaviour, and how the scene is shown to it: a point p appears at signs (p - origin) + anchor."""

    task: int
    origin: ndarray  # (3,)
    anchor: ndarray  # (3,)
    signs: ndarray  # (3,) -1 for a mirrored axis
    is_familiar: bool = False  # it was trained on this scene, and sees it as it is


@dataclass(frozen=True, eq=False)
class Option:
    """A skill, and where it is to take the object."""

    skill: Skill
    goal: ndarray  # (3,) in the real scene

    def show(self, obs: ndarray) -> ndarray:
        """The observation as the skill sees it."""
        skill = self.skill
        seen = obs.copy()
        seen[GOAL] = self.goal
        seen[POSITIONS] = skill.signs * (seen[POSITIONS] - skill.origin) + skill.anchor
        return seen


class Repertoire:
    """Draws skills for one scene. `examples` (tasks, goals, 39) are first observations of the training tasks."""

    def __init__(self, examples: ndarray, first_obs: ndarray, rules: frozenset[Rule], rng: np.random.Generator) -> None:
        self.examples = examples
        self.first_obs = first_obs
        self.rules = rules
        self.rng = rng

        gaps = examples - first_obs
        object_gaps = norm(gaps[..., OBJECT], axis=2)  # (tasks, goals)
        self.odds = np.ones(len(examples))
        if "near-skills" in rules:
            self.odds = np.exp(-object_gaps.min(axis=1) / NEAR) + LEAST_ODDS

        is_same_scene = object_gaps < SAME_PLACE
        is_same_scene &= norm(gaps[..., HAND], axis=2) < SAME_PLACE
        is_same_scene &= norm(gaps[..., REST_OF_SCENE], axis=2) < SAME_REST
        familiar = np.flatnonzero(is_same_scene.any(axis=1) & ("familiar-skills" in rules))
        self.untried = sorted(familiar.tolist(), key=lambda task: object_gaps[task].min())  # the nearest first

    def draw(self, obs: ndarray) -> Skill:
        """Each familiar skill once, and then any skill, for the object where it is now."""
        if self.untried:
            return Skill(self.untried.pop(0), origin=np.zeros(3), anchor=np.zeros(3), signs=np.ones(3), is_familiar=True)
        rng = self.rng
        task = rng.choice(len(self.odds), p=self.odds / self.odds.sum())
        origin = obs[OBJECT]
        anchor = rng.choice(self.examples[task])[OBJECT] if "moved-scenes" in self.rules else origin
        signs = np.ones(3)
        if "mirrored-scenes" in self.rules:
            signs[:2] = np.where(rng.random(2) < MIRROR_CHANCE, -1, 1)
        return Skill(task, origin, anchor, signs)

    def usual_goals(self, skill: Skill) -> ndarray:
        """Where the goals of the skill's own task would be in this scene, (goals, 3)."""
        objects = self.examples[skill.task, :, OBJECT]
        goals = self.examples[skill.task, :, GOAL]
        offsets = goals - objects
        if not skill.is_familiar:
            return skill.origin + skill.signs * offsets
        follows_object = offsets.std(axis=0) < goals.std(axis=0)  # along each axis, as a door's goal does
        return np.where(follows_object, self.first_obs[OBJECT] + offsets, goals)
