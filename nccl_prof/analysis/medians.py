"""Tells a change in a median from noise.

Each median gets a confidence interval from the order of its samples, which assumes nothing about
their distribution. A change is real only if the two intervals do not overlap.
"""

from typing import NamedTuple

import numpy as np

from nccl_prof.reader.columns import Array

# With fewer samples than this on either side, no verdict is given.
MIN_SAMPLES = 5
# How many standard errors a median's interval reaches on each side: 99%.
_Z = 2.576
# Two runs of one job can differ by 2% or 1 µs with no visible cause, so less is not a change.
_MIN_CHANGE, _MIN_CHANGE_NS = 0.02, 1000


def interval_quantiles(n: Array) -> Array:
    """Return, for each sample size, the quantiles of the median and of its interval's ends."""
    # These are the places, counted from 1, of the samples that bound the interval.
    low = np.floor((n - _Z * np.sqrt(n)) / 2).clip(1)
    high = np.minimum(np.ceil((n + _Z * np.sqrt(n)) / 2) + 1, n)
    last = np.maximum(n - 1, 1)
    return np.stack([np.full(len(n), 0.5), (low - 1) / last, (high - 1) / last], axis=1)


class Median(NamedTuple):
    n_samples: int
    median: float
    low: float  # This and `high` bound its confidence interval.
    high: float

    @classmethod
    def of(cls, values: Array) -> "Median":
        (quantiles,) = interval_quantiles(np.array([len(values)]))
        return cls(len(values), *np.quantile(values, quantiles).tolist())

    @classmethod
    def mean_of(cls, values: Array) -> "Median":
        """Return the mean and its interval in place of the median's, so that outliers count."""
        mean, error = float(values.mean()), _Z * float(values.std()) / len(values) ** 0.5
        return cls(len(values), mean, mean - error, mean + error)


def verdict_on(old: Median, new: Median, whole: float, is_time: bool = True) -> str:
    """Return slower, faster, same or too_few. A change must be a noticeable share of `whole`."""
    if min(old.n_samples, new.n_samples) < MIN_SAMPLES:
        return "too_few"
    is_large = abs(new.median - old.median) >= max(_MIN_CHANGE * whole, _MIN_CHANGE_NS * is_time)
    if is_large and (new.low > old.high or new.high < old.low):
        return "slower" if new.median > old.median else "faster"
    return "same"
