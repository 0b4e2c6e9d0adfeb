"""95% intervals over seeds. One run gives all of its tasks' scores, so the seed is the unit. Scores are (seeds, tasks)."""

import numpy as np
from scipy.stats import t as student
from scipy.stats import trim_mean

from ..common.runs import GOALS_PER_TASK
from ..common.tables import Estimate

FEWEST_SEEDS = 3
UPPER_QUANTILE = 0.975  # of a two-sided 95% interval
TINY_VARIANCE = 1e-30  # keeps the degrees of freedom defined when all seeds tie
TRIMMED = 0.25  # of the scores at each end, in an interquartile mean


def half_width(*samples: np.ndarray) -> float:
    """Of Student's interval for a sample's mean, or of Welch's for two samples. Each has one number for a seed."""
    seeds = np.array([len(sample) for sample in samples])
    variances = np.array([sample.var(ddof=1) for sample in samples]) / seeds + TINY_VARIANCE
    freedom = variances.sum() ** 2 / (variances**2 / (seeds - 1)).sum()
    width = student.ppf(UPPER_QUANTILE, freedom) * np.sqrt(variances.sum())
    narrowest = 1 / (GOALS_PER_TASK * seeds.min())  # seeds that happen to tie do not prove that none differ
    return float(max(width, narrowest))


def rate_estimate(value: float, *samples: np.ndarray) -> Estimate:
    """Near 0 and 1 the seeds are skewed, so Student's interval is widened to hold Wilson's for the same spread."""
    seeds = min(map(len, samples))
    if seeds < FEWEST_SEEDS:
        return Estimate(value)
    width = half_width(*samples)
    variance = value * (1 - value)  # of a single success or failure
    weight = width**2 / max(variance, 1 / (GOALS_PER_TASK * seeds))  # z² / n, in Wilson's formula
    wilson_centre = (value + weight / 2) / (1 + weight)
    wilson_width = np.sqrt(weight * variance + weight**2 / 4) / (1 + weight)
    low = min(value - width, wilson_centre - wilson_width)
    high = max(value + width, wilson_centre + wilson_width)
    return Estimate(value, max(low, 0.0), min(high, 1.0))


def mean(scores: np.ndarray) -> Estimate:
    return rate_estimate(float(scores.mean()), scores.mean(1))


def interquartile_mean(scores: np.ndarray) -> Estimate:
    """Of all the scores (Agarwal et al., 2021). Its spread is the jackknife's, which leaves out one seed at a time."""
    value = float(trim_mean(scores.ravel(), TRIMMED))
    if len(scores) < FEWEST_SEEDS:
        return Estimate(value)
    without_each = [trim_mean(np.delete(scores, seed, 0).ravel(), TRIMMED) for seed in range(len(scores))]
    return rate_estimate(value, (len(scores) - 1) * np.array(without_each))


def with_interval(value: float, *samples: np.ndarray, lowest: float = -1.0) -> Estimate:
    """For a value that can be negative."""
    if min(map(len, samples)) < FEWEST_SEEDS:
        return Estimate(float(value))
    width = half_width(*samples)
    return Estimate(float(value), max(value - width, lowest), min(value + width, 1.0))


def difference(ours: np.ndarray, theirs: np.ndarray) -> Estimate:
    return with_interval(float(ours.mean() - theirs.mean()), ours.mean(1), theirs.mean(1))


def probability_of_improvement(ours: np.ndarray, theirs: np.ndarray) -> Estimate:
    """That a random seed of ours beats a random seed of theirs, on a random task. A tie counts half."""
    wins = np.array([(1 + np.sign(seed - theirs)).mean(1) / 2 for seed in ours])  # (our seeds, their seeds)
    value, low, high = rate_estimate(float(wins.mean()), wins.mean(1), wins.mean(0))
    if low is None or high is None:
        return Estimate(value)
    doubt = 1 / (min(wins.shape) + 1)  # seeds that win every time show no spread, but the next one may lose
    return Estimate(value, min(low, 1 - doubt), max(high, doubt))
