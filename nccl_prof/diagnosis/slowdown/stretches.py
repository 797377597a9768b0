"""Finds the run of steps in which a series is higher than it should be.

A *series* is a column of values, one for each step. A *stretch* is a run of consecutive steps.
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof.reader.columns import Array, Table

# Values further out than this many standard deviations are single events, and are clipped.
OUTLIER_SIGMAS = 4
# A stretch must be this much more significant than the best one that noise alone would give.
_MARGIN_SIGMAS = 1.5
MIN_STRETCH_STEPS = 4


@dataclass(frozen=True)
class Stretches(Table):
    """Has a row for each series."""

    first: Array
    end: Array  # This is the row after the stretch's last.
    level: Array  # The median in the stretch.
    is_real: Array  # It is long and high enough, and noise cannot explain it.

    def mask(self, n_steps: int) -> Array:
        """Mark the real stretches, with a row for each step and a column for each series."""
        step = np.arange(n_steps)[:, None]
        is_inside: Array = (step >= self.first) & (step < self.end) & self.is_real
        return is_inside


def noise_of(deviations: Array) -> Array:
    """Estimate each column's standard deviation. A quarter of its values may be outliers."""
    n_steps = len(deviations)
    # Three quarters of a normal distribution lie within 1.15 standard deviations of its mean.
    sigma: Array = np.sort(np.abs(deviations), axis=0)[(3 * n_steps - 1) // 4] / 1.15
    return sigma


def _largest_sums(values: Array) -> tuple[Array, Array]:
    """Return the first row and the end of the stretch with the largest sum, in each column."""
    totals = np.vstack([np.zeros(values.shape[1]), values.cumsum(axis=0)])
    end = (totals - np.minimum.accumulate(totals)).argmax(axis=0)
    first = np.where(np.arange(len(totals))[:, None] <= end, totals, np.inf).argmin(axis=0)
    return first, end


def _medians(values: Array, first: Array, end: Array) -> Array:
    """Return each column's median from row `first` up to row `end`, or 0 if that is empty."""
    step = np.arange(len(values))[:, None]
    ordered = np.sort(np.where((step >= first) & (step < end), values, np.inf), axis=0)
    middle = ordered[((end - first - 1) // 2).clip(0), np.arange(len(first))]
    return np.where(end > first, middle, 0)


def significance_needed(n_values: int) -> float:
    """Return the number of standard errors that a stretch among so many values must reach."""
    # The largest of n values of normal noise is about sqrt(2 ln n) standard deviations.
    return float(np.sqrt(2 * np.log(max(n_values, 2))) + _MARGIN_SIGMAS)


def find_stretches(values: Array, sigma: Array, least: Array) -> Stretches:
    """Find one stretch in each column whose *level*, or median, is above `least`.

    The stretch with the largest sum of (value - level / 2) is the likeliest place for a shift by
    that level. A first search assumes the smallest level, and a second uses the one that it found.

    `sigma` is the standard deviation of each column's noise.
    """
    level = np.maximum(least, sigma / 2)
    for _ in range(2):
        limit = np.maximum(OUTLIER_SIGMAS * sigma, 2 * level)
        clipped = values.clip(-limit, limit)
        first, end = _largest_sums(clipped - level / 2)
        level = np.maximum(_medians(values, first, end), least)
    level, columns, length = _medians(values, first, end), np.arange(len(first)), end - first
    totals = np.vstack([np.zeros(len(first)), clipped.cumsum(axis=0)])
    sigmas = (
        (totals[end, columns] - totals[first, columns]) / np.sqrt(length.clip(1)) / sigma.clip(1)
    )
    is_long = length >= min(MIN_STRETCH_STEPS, max(len(values), 2))
    is_real = is_long & (level > least) & (sigmas > significance_needed(values.size))
    return Stretches(first, end, level, is_real)
