"""Aggregate scores with stratified bootstrap intervals, after Agarwal et al. (2021), arXiv 2108.13264."""

from collections.abc import Callable

import numpy as np
from scipy.stats import bootstrap, trim_mean

from ..common.tables import Estimate


def interquartile_mean(scores: np.ndarray, axis: int) -> np.ndarray:
    return trim_mean(scores, 0.25, axis=axis)


def estimate(scores: np.ndarray, statistic: Callable[..., np.ndarray] = np.mean) -> Estimate:
    """`statistic` over all of `scores` (seeds, tasks). The interval resamples the seeds of each task separately."""
    value = float(statistic(scores.ravel(), axis=0))
    if len(scores) == 1:
        return Estimate(value)
    interval = bootstrap(
        tuple(scores.T),
        lambda *tasks, axis: statistic(np.concatenate(tasks, axis=axis), axis=axis),
        method="percentile",  # the default, BCa, is undefined when every score is 100%
        n_resamples=5000,
        rng=0,
    ).confidence_interval
    return Estimate(value, float(interval.low), float(interval.high))
