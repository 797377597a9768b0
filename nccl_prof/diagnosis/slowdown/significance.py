"""Tests whether one rank, channel or link goes wrong more often than the others.

A *trial* is one chance to go wrong, such as a step or a collective. An *event* is a trial that did.
"""

import numpy as np

from nccl_prof.reader.columns import Array

# An outlier must have gone wrong at least this many times.
MIN_EVENTS = 4
# This is the accepted probability that any of those tested looks like an outlier by chance.
ALPHA = 0.005
# This is added to the usual rate of events, so that the expected rate is never 0.
_MIN_RATE = 0.002
# A count that chance cannot explain must also be over this many times the expected count.
_OUTLIER_FACTOR = 2
# A severe case needs only this many times the usual count, with no test of significance.
_SEVERE_FACTOR = 4


def is_unlikely(
    n_events: Array, n_trials: Array | float, rate: Array | float, n_tests: int
) -> Array:
    """Mark the counts that are too high for this rate, even among so many tests.

    It uses Chernoff's bound on the tail of the binomial distribution.
    """
    share = (n_events / np.maximum(n_trials, 1)).clip(1e-9, 1 - 1e-9)
    divergence = share * np.log(share / rate) + (1 - share) * np.log((1 - share) / (1 - rate))
    is_high: Array = (share > rate) & (n_trials * divergence > np.log(n_tests / ALPHA))
    return is_high


def is_outlier(n_events: Array, n_chances: Array, is_severe: Array) -> Array:
    """Mark those whose rate of events is far above the median rate. `n_chances` counts trials.

    `is_severe` marks those that the caller thinks bad enough to need no test of significance.
    """
    tried = n_chances > 0
    if not tried.any():
        return tried
    rates = np.sort(n_events[tried] / n_chances[tried])
    usual = rates[(len(rates) - 1) // 2] * n_chances
    expected = np.maximum(usual + _MIN_RATE * n_chances, 1e-9)
    # Chernoff's bound on a Poisson tail.
    log_probability = n_events - expected - n_events * np.log(np.maximum(n_events, 1e-9) / expected)
    is_rare = (log_probability + np.log(tried.sum()) < np.log(ALPHA)) & (
        n_events > _OUTLIER_FACTOR * expected
    )
    is_severe_outlier = is_severe & (n_events >= _SEVERE_FACTOR * usual)
    result: Array = (n_events >= MIN_EVENTS) & (is_rare | is_severe_outlier)
    return result
