"""Compares steps with earlier steps, to find when the whole job became slower.

A *stretch* is a run of consecutive steps. A step's *size* is the number of bytes that its median
rank moved. A rank's *excess* is how much longer it took between NCCL kernels than its fast peers.
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof.diagnosis.slowdown.costs import Costed
from nccl_prof.diagnosis.slowdown.peers import Comparison
from nccl_prof.diagnosis.slowdown.stretches import (
    OUTLIER_SIGMAS,
    find_stretches,
    noise_of,
    significance_needed,
)
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array

# A healthy job's step time drifts by 1 to 2% as its GPUs warm up, so a change must be larger.
_MIN_CHANGE = 0.04
# A change needs at least this many usual steps before it.
_MIN_STEPS_BEFORE = 3
# The first tenth of the steps gives a first idea of the usual time.
_BASELINE_DIVISOR = 10
# Either compute or transfer must explain this share of the change. Pipeline bubbles and waiting
# that grow with them explain the rest.
_MIN_EXPLAINED_SHARE = 0.2
# Compute also explains it by growing this share of what it would if it grew as the step did.
_MIN_SHARE_OF_EXPECTED = 0.8
# A job that moves on to larger batches is not at fault. It is taken to have done so if the relative
# growth of its steps' size is more than this share of the relative growth of their time.
_DATA_GROWTH_SHARE = 0.25
# The median's standard error is a quarter more than the mean's.
_MEDIAN_ERROR_FACTOR = 1.25


@dataclass(frozen=True)
class Change:
    """Describes a stretch of steps that took longer on all ranks."""

    rows: Array  # Its steps, as rows of the comparison's tables.
    before_ns: int  # The median time of the steps outside the stretch.
    after_ns: int  # The median time of the steps inside it.
    compute_change_ns: int
    transfer_change_ns: int
    cost_ns: int

    @property
    def is_compute(self) -> bool:
        return self.compute_change_ns >= self.transfer_change_ns


@dataclass(frozen=True)
class JobHistory:
    """Holds the lasting change in the steps' time, if there is one."""

    change: Change | None
    unexplained_ns: int  # This is lost in single steps that were long on all ranks.


def _median_change(values: Array, is_inside: Array) -> float:
    """Return how much higher the median is inside a stretch than outside it."""
    return float(np.median(values[is_inside]) - np.median(values[~is_inside]))


def _at_usual_size(times_ns: Array, n_bytes: Array) -> Array:
    """Return the times that the steps would take at the median size, if most steps differ in size.

    The time per byte comes from the differences between neighbouring steps, because a lasting
    change affects hardly any of those.
    """
    more_bytes = np.diff(n_bytes)
    if 2 * np.count_nonzero(more_bytes) <= len(more_bytes):
        return times_ns
    ns_per_byte = np.median(np.diff(times_ns)[more_bytes != 0] / more_bytes[more_bytes != 0])
    corrected_ns: Array = times_ns - max(ns_per_byte, 0) * (n_bytes - np.median(n_bytes))
    return corrected_ns


def _find_change(
    compared: Comparison, rows: Array, time_ns: Array, n_bytes: Array, noise_ns: float
) -> Change | None:
    """Return the stretch of steps that took clearly longer than the others, or None.

    `time_ns` and `n_bytes` have a value for each of `rows`, and `noise_ns` is the times' standard
    deviation. The change must come from longer compute or transfers, and not from more data.
    """
    base_ns = np.median(time_ns[: max(_MIN_STEPS_BEFORE, len(rows) // _BASELINE_DIVISOR)])
    least_ns = max(_MIN_CHANGE * base_ns, compared.least_ns.min())
    stretch = find_stretches(
        (time_ns - base_ns)[:, None], np.array([noise_ns]), np.array([least_ns])
    )
    if not stretch.is_real[0] or stretch.first[0] < _MIN_STEPS_BEFORE:
        return None
    is_inside = stretch.mask(len(rows))[:, 0]
    before_ns, change_ns = np.median(time_ns[~is_inside]), _median_change(time_ns, is_inside)
    n_trials = np.array([is_inside.sum(), (~is_inside).sum()]) / compared.steps_per_trial
    error_ns = _MEDIAN_ERROR_FACTOR * noise_ns * np.sqrt(np.sum(1 / n_trials))
    if change_ns <= max(least_ns, significance_needed(len(rows)) * error_ns):
        return None
    cells = compared.cells
    compute_ns, transfer_ns, duration_ns = (
        _at_usual_size(values[rows], n_bytes)
        for values in (
            cells.median(compared.reference_ns),
            cells.median(cells.transfer_ns),
            compared.times.duration_ns,
        )
    )
    compute_change_ns = _median_change(compute_ns, is_inside)
    transfer_change_ns = _median_change(transfer_ns, is_inside)
    is_explained = max(compute_change_ns, transfer_change_ns) >= _MIN_EXPLAINED_SHARE * change_ns
    # Ranks that wait for a straggler may do most of their compute meanwhile. Only a part of it then
    # shows, and that part grows by the same factor as the rest.
    expected_ns = np.median(compute_ns[~is_inside]) * change_ns / before_ns
    is_explained |= compute_change_ns > max(least_ns, _MIN_SHARE_OF_EXPECTED * expected_ns)
    proportional_bytes = np.median(n_bytes) * change_ns / before_ns
    # The times are already corrected for sizes that vary in every step, so that is not growth.
    growth = _median_change(n_bytes, is_inside) - noise_of(np.diff(n_bytes))
    has_grown = growth > _DATA_GROWTH_SHARE * proportional_bytes
    is_longer = _median_change(duration_ns, is_inside) > least_ns
    if has_grown or not is_longer or not is_explained:
        return None
    cost_ns = compared.weight[rows][is_inside] @ (time_ns[is_inside] - before_ns)
    return Change(
        rows=rows[is_inside],
        before_ns=round(before_ns),
        after_ns=round(before_ns + change_ns),
        compute_change_ns=round(compute_change_ns),
        transfer_change_ns=round(transfer_change_ns),
        cost_ns=round(cost_ns),
    )


def job_history(compared: Comparison, faults: list[Costed]) -> JobHistory:
    """Find a slowdown of the whole job, after subtracting what `faults` added to each step."""
    time_ns = compared.times.duration_ns.astype(float)
    if faults:
        time_ns -= np.max([each.exposed_share * each.suspect.worst_ns for each in faults], axis=0)
    # Steps with other calls, such as those that end in an evaluation, rightly take longer.
    content = groups.factorize(compared.cells.median(compared.cells.content))
    rows = np.flatnonzero(content == np.bincount(content).argmax())
    if len(rows) <= _MIN_STEPS_BEFORE:
        return JobHistory(None, 0)
    n_bytes = compared.cells.median(compared.cells.bytes)[rows]
    time_ns = _at_usual_size(time_ns[rows], n_bytes)
    # Differences between neighbouring trials ignore a lasting change, and have twice the variance.
    lag = min(compared.steps_per_trial, len(rows) - 1)
    noise_ns = float(noise_of(time_ns[lag:] - time_ns[:-lag])) / np.sqrt(2)
    change = _find_change(compared, rows, time_ns, n_bytes, noise_ns)
    is_usual = ~np.isin(rows, [] if change is None else change.rows)
    extra_ns = (time_ns - np.median(time_ns[is_usual])) * is_usual
    # Single ranks' excess has been counted already.
    extra_ns -= compared.excess_ns.max(axis=1)[rows].clip(0)
    is_long = extra_ns > compared.least_ns.min() + OUTLIER_SIGMAS * noise_ns
    return JobHistory(change, round(compared.weight[rows] @ (extra_ns * is_long)))
