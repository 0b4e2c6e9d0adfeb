"""Intervals over seeds: numbers worked by hand, and their coverage in a seeded simulation."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import trim_mean, ttest_ind

from benchmark.reporting.intervals import difference, interquartile_mean, mean, probability_of_improvement

DRAWS = 600
DIFFICULTY = np.linspace(-1, 1.5, 10)  # in logits
WORLDS = {  # the tasks' typical logits, the spread of a seed's luck on all its tasks, and the spread on each one
    "independent tasks": (DIFFICULTY, 0, 0.7),
    "tasks that rise and fall together": (DIFFICULTY, 0.6, 0.2),
    "scores near 100%": (np.full(10, 3.7), 0.7, 0.7),
}


def simulate(rng, world, shape, shift=0.0):
    """Success on 50 goals: (*shape, tasks)."""
    logits, shared, own = WORLDS[world]
    luck = rng.normal(0, shared, (*shape, 1)) + rng.normal(0, own, (*shape, len(logits)))
    return rng.binomial(50, expit(logits + shift + luck)) / 50


def coverage(estimates, truth):
    return np.mean([low <= truth <= high for _, low, high in estimates])


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("world", WORLDS)
def test_intervals_cover_the_truth_in_90_to_99_percent_of_draws(world, seeds):
    rng = np.random.default_rng(0)
    many, many_worse = simulate(rng, world, (20_000,)), simulate(rng, world, (20_000,), -0.4)
    ours, same, worse = (simulate(rng, world, (DRAWS, seeds), shift) for shift in (0, 0, -0.4))
    covered = {
        "mean": coverage(map(mean, ours), many.mean()),
        "IQM": coverage(map(interquartile_mean, ours), trim_mean(many.ravel(), 0.25)),
        "difference": coverage(map(difference, ours, worse), many.mean() - many_worse.mean()),
        "improvement": coverage(map(probability_of_improvement, ours, worse), (1 + np.sign(many - many_worse).mean()) / 2),
    }
    false_alarms = 1 - coverage(map(difference, ours, same), 0)
    assert {name: share for name, share in covered.items() if not 0.9 <= share <= 0.99} == {}
    assert false_alarms <= 0.07


def test_the_interval_of_a_mean_holds_students():
    value, low, high = mean(np.array([[0.904], [0.670], [0.664]]))
    assert (value, high) == (pytest.approx(0.746), 1) and 0.35 < low <= 0.406
    assert mean(np.array([[0.4], [0.5], [0.6]])) == pytest.approx((0.5, 0.2516, 0.7484), abs=1e-4)  # 4.303 × 0.1 / √3


def test_the_interval_of_a_difference_is_welchs():
    ours, theirs = np.random.default_rng(0).uniform(0.3, 0.7, (2, 5, 4))
    welch = ttest_ind(ours.mean(1), theirs[:3].mean(1), equal_var=False).confidence_interval()
    assert difference(ours, theirs[:3])[1:] == pytest.approx(tuple(welch))


def test_two_seeds_get_values_and_no_interval():
    ours, theirs = np.array([[0.2, 1.0], [0.6, 1.0]]), np.array([[0.0, 1.0], [0.4, 1.0], [0.2, 1.0]])
    assert mean(np.array([[0.59], [0.66]])) == (0.625, None, None)
    assert interquartile_mean(np.array([[0.0, 0.2, 0.6, 1.0], [0.0, 0.4, 1.0, 1.0]])) == (pytest.approx(0.55), None, None)
    assert difference(ours, theirs) == (pytest.approx(0.1), None, None)
    assert probability_of_improvement(ours, theirs) == (pytest.approx((4.5 / 6 + 1 / 2) / 2), None, None)


def test_seeds_that_tie_or_always_win_leave_some_doubt():
    solved, failed = np.ones((3, 10)), np.zeros((3, 10))
    assert mean(solved).low < 1 and interquartile_mean(solved).low < 1 and mean(failed).high > 0
    assert difference(solved, solved).low < 0 < difference(solved, solved).high
    assert probability_of_improvement(solved, failed) == (1, 0.75, 1)
