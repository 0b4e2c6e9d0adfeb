"""Finds a hidden goal from rewards. It assumes only that the reward rises as the object, or the hand, nears the goal."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

# Distances are in metres.
CELL_SIZE = 0.01
BEST_CELLS = 30  # the fit uses these alone, since elsewhere the reward is mostly for reaching and grasping
CANDIDATES = 200
SPREADS = (0.02, 0.12)  # the range of the candidates' standard deviations around the best place
TIE_BREAK = 0.01  # the noise on a candidate's fit


class Guess(NamedTuple):
    """A goal, and how well the rewards can be explained by one, from 0 to 1."""

    goal: ndarray
    fit: float


class RewardMap:
    """The best reward that was seen with a point in each small cell of space. That removes most of what a grasp adds."""

    def __init__(self) -> None:
        self.cells: dict[tuple[float, ...], tuple[float, ...]] = {}  # each has a reward, and the x, y and z that earned it

    def add(self, point: ndarray, reward: float) -> None:
        cell = tuple((point / CELL_SIZE).round().tolist())
        if cell not in self.cells or reward > self.cells[cell][0]:
            self.cells[cell] = (reward, *point.tolist())

    def fit(self, candidates: ndarray) -> ndarray:
        """For each candidate, the share of pairs of places in which the one with the higher reward is the nearer."""
        best_first = np.array(sorted(self.cells.values(), reverse=True)[:BEST_CELLS])
        rewards = best_first[:, 0]
        places = best_first[:, 1:]
        distances = np.square(candidates[:, None] - places).sum(axis=2)  # (candidates, places)
        higher, lower = np.triu_indices(len(places), k=1)
        agrees = distances[:, higher] < distances[:, lower]  # (candidates, pairs)
        weights = rewards[higher]
        return agrees @ weights / (weights.sum() + 1e-9)

    def likeliest_goal(self, rng: np.random.Generator) -> Guess:
        """The best of some random candidates around the best place so far."""
        _, *best_place = max(self.cells.values())
        spreads = rng.uniform(*SPREADS, (CANDIDATES, 1))
        candidates = best_place + spreads * rng.normal(size=(CANDIDATES, 3))
        fits = self.fit(candidates)
        chosen = np.argmax(fits + rng.normal(0, TIE_BREAK, CANDIDATES))
        return Guess(candidates[chosen], fits.max())
