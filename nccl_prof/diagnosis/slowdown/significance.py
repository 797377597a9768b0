"""Tests whether one rank, channel or link goes wrong more often than the others."""

import numpy as np

from nccl_prof.reader.columns import Array

MIN_EVENTS = 4
# The chance that any of them would stand out so far by luck.
ALPHA = 0.005
# Even where no other ever goes wrong, this often is taken to be possible.
_MIN_RATE = 0.002


def is_unlikely(n_events: Array, n_trials: Array | int, rate: Array | float, n_tests: int) -> Array:
    """Mark the counts that are too high for this rate, even among so many tests.

    It uses Chernoff's bound on the tail of the binomial distribution.
    """
    share = (n_events / np.maximum(n_trials, 1)).clip(1e-9, 1 - 1e-9)
    divergence = share * np.log(share / rate) + (1 - share) * np.log((1 - share) / (1 - rate))
    is_high: Array = (share > rate) & (n_trials * divergence > np.log(n_tests / ALPHA))
    return is_high


def is_outlier(n_events: Array, n_chances: Array, is_severe: Array) -> Array:
    """Mark the outliers. A severe one need only go wrong four times as often as is usual."""
    tried = n_chances > 0
    if not tried.any():
        return tried
    rates = np.sort(n_events[tried] / n_chances[tried])
    usual = rates[(len(rates) - 1) // 2] * n_chances
    expected = np.maximum(usual + _MIN_RATE * n_chances, 1e-9)
    # Chernoff's bound on a Poisson tail.
    log_luck = n_events - expected - n_events * np.log(np.maximum(n_events, 1e-9) / expected)
    is_rare = (log_luck + np.log(tried.sum()) < np.log(ALPHA)) & (n_events > 2 * expected)
    result: Array = (n_events >= MIN_EVENTS) & (is_rare | (is_severe & (n_events >= 4 * usual)))
    return result
