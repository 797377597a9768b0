"""Compares each rank's own time in each step with that of its peers.

*Peers* are the ranks of one stage that made the same calls in that step, whether or not they share
a communicator. The *reference* is what the fast ones among them took in the same step. So variation
that all ranks share is no fault, and a slow majority does not become the norm.

A rank's *own time* is the time between its NCCL kernels, and its *excess* is that time less the
reference. A *stage* is a stage of a pipeline, and a *worker* is one rank of the job. Workers that
usually make the same calls have one *role*. The *judged* steps leave out the warm-up, and in a long
job they are only a sample.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.analysis.steps.cells import Cells, StepTimes
from nccl_prof.analysis.steps.learning import Source
from nccl_prof.diagnosis.slowdown.stretches import noise_of
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array

# Healthy ranks arrive some 40 µs apart, from launch jitter alone.
MIN_DELAY_NS = 100_000
# Healthy GPUs differ by up to this much in speed.
MIN_DELAY_SHARE = 0.015
# One in this many peers may be unusually fast, without making the others look slow.
_PEERS_PER_FAST_OUTLIER = 8
# A fast rank's mean may exceed that of the fastest ones by this many standard errors, as noise.
_STANDARD_ERRORS = 3
# A rank's worst tenth of steps does not decide whether it is among the fast.
_USUAL_QUANTILE = 0.9
# The first step also makes connections. Up to this many more count as warm-up, if they are long.
_MAX_WARM_UP_STEPS = 2
_WARM_UP_FACTOR = 1.25
# Healthy processes that take turns at one GPU differ by up to 1.8 rounds of turns in each step.
_MIN_ROUNDS = 2
# Ranks are taken to be late by luck if the median rank is late in this many separate runs of steps.
_MIN_RUNS_OF_LUCK = 2
# Those runs are measured on at most this many workers.
_MAX_WORKERS_FOR_LUCK = 64


def _median_where(values: Array, group: Array, is_used: Array) -> tuple[Array, Array]:
    """Return each group's median over some of its rows, and the number of those rows."""
    size = groups.n_groups(group)
    values, group = values[is_used], group[is_used]
    return groups.median(values, group, size), groups.group_count(group, size)


def reference_of(values: Array, step: Array, work: Array, is_fast: Array) -> Array:
    """Return what each value should have been: the median of the fast peers in its step.

    Rows with the same `work` are peers. With fewer than three fast peers there is no majority, and
    so the usual value over all steps breaks the tie. A row with no peer gets that usual value,
    scaled by how much longer than usual the rows of its step are.
    """
    peers = groups.factorize(step, work)
    median, n_fast = _median_where(values, peers, is_fast)
    if (n_fast >= 3).all():
        reference: Array = median[peers]
        return reference
    usual, n_usual = _median_where(values, work, is_fast)
    # A fault that lasts for most of the job must not become the usual value. So that value is at
    # most the median of the first third of the steps.
    early, n_early = _median_where(
        values, work, is_fast & (3 * step <= 2 * step.min() + step.max())
    )
    usual = np.where(n_early >= 3, np.minimum(usual, early), usual)
    usual = np.where(n_usual > 0, usual, groups.median(values, work))[work]
    least = groups.group_min(values, peers)
    most = np.maximum(groups.group_max(np.where(is_fast, values, groups.LOWEST), peers), least)
    reference = np.where(n_fast[peers] >= 3, median[peers], usual.clip(least[peers], most[peers]))
    if (is_alone := groups.group_count(peers)[peers] == 1).any():
        is_telling = 2 * usual >= usual.mean()
        per_mille = 1000 * values // usual.clip(1)
        scale = groups.lower_median(per_mille[is_telling], step[is_telling], groups.n_groups(step))
        reference[is_alone] = (usual * np.where(scale > 0, scale, 1000)[step] // 1000)[is_alone]
    return reference


@dataclass(frozen=True)
class Comparison:
    """Holds the steps that are judged. Tables have a row for each, and a column for each worker."""

    cells: Cells
    times: StepTimes
    weight: Array  # By step: how many of the job's steps it stands for.
    n_warm_up: int  # So many steps were left out at the start.
    reference_ns: Array
    excess_ns: Array  # Own time, less the reference.
    host_excess_ns: Array  # The same, for the time before the host had made its calls.
    has_peer: Array
    # These have a value for each worker.
    role: Array  # Workers that usually make the same calls have the same number.
    is_fast: Array
    noise_ns: Array  # The standard deviation of a healthy peer's excess.
    least_ns: Array  # A smaller excess is never a fault.

    @property
    def total_ns(self) -> int:
        return max(self.sum_ns(self.times.duration_ns), 1)

    @cached_property
    def steps_per_trial(self) -> int:
        """Return for how many steps in a row a rank is usually late by luck.

        A test of significance must count so many steps as one trial. That is more than one if a
        batch's micro-batches are taken for steps, since they share the batch's work.
        """
        stride = -(-len(self.least_ns) // _MAX_WORKERS_FOR_LUCK)
        is_late = self.excess_ns[:, ::stride] > (self.least_ns + self.noise_ns)[::stride]
        edges = np.flatnonzero(np.diff(is_late.T, prepend=False, append=False))
        lengths, worker = edges[1::2] - edges[::2], edges[::2] // (len(is_late) + 1)
        n_runs = np.bincount(worker, minlength=is_late.shape[1])
        return int(np.median(lengths)) if np.median(n_runs) >= _MIN_RUNS_OF_LUCK else 1

    def sum_ns(self, times_ns: Array) -> int:
        """Estimate a sum over all of the job's steps, from a value for each judged step."""
        return round(float(self.weight @ times_ns))


def _first_judged_row(account: Account) -> int:
    """Return the row of the first step after the warm-up, or the row count if there is none."""
    times, cells = account.ledger.times, account.ledger.cells
    # Waiting is left out, so that one rank's stall does not pass for warm-up.
    busy_ns = cells.median(cells.own_ns + cells.transfer_ns)
    is_warm_up = busy_ns > _WARM_UP_FACTOR * np.median(busy_ns)
    is_warm_up = (times.step == 0) | (is_warm_up & (times.step <= _MAX_WARM_UP_STEPS))
    return len(times) if is_warm_up.all() else int(is_warm_up.argmin())


def _by_role(values: Array, role: Array, is_used: Array) -> Array:
    """Return, for each worker, the median of some workers' values in its role."""
    medians: Array = _median_where(values.astype(np.int64), role, is_used)[0][role]
    return medians


def _fast_workers(deviation_ns: Array, role: Array, least_ns: Array) -> Array:
    """Mark the workers that are about as fast as the fastest ones in their role.

    `deviation_ns` has each worker's own time in each step, less that of a fast peer. The standard
    is not the very fastest worker if the role has many, since that one may be an outlier.
    """
    n_steps, everyone = len(deviation_ns), role >= 0
    cap_ns = np.sort(deviation_ns, axis=0)[int(_USUAL_QUANTILE * (n_steps - 1))]
    mean_ns = np.minimum(deviation_ns, cap_ns).mean(axis=0)
    error_ns = _by_role(noise_of(deviation_ns - mean_ns), role, everyone) / np.sqrt(n_steps)
    order, n_peers = np.lexsort((mean_ns, role)), np.bincount(role)
    nearly_fastest = order[n_peers.cumsum() - n_peers + (n_peers + 3) // _PEERS_PER_FAST_OUTLIER]
    tolerance_ns = least_ns / 2 + _STANDARD_ERRORS * np.sqrt(2) * error_ns
    is_fast: Array = mean_ns <= mean_ns[nearly_fastest][role] + tolerance_ns
    return is_fast


def compare_with_peers(account: Account) -> Comparison | None:
    """Compare the ranks in every step after the warm-up. Return None if there is no such step."""
    ledger = account.ledger
    if len(ledger.times) == 0 or (first := _first_judged_row(account)) == len(ledger.times):
        return None
    cells, times = ledger.cells.rows(slice(first, None)), ledger.times.take(slice(first, None))
    step, worker = np.nonzero(cells.n_kernels)
    n_workers, is_present = account.index.n_workers, cells.is_present
    # In a job with no steps, own times are lateness already, so all ranks can be compared.
    has_steps = account.source != Source.NONE
    work = groups.factorize(
        account.stage[worker] * has_steps, cells.content[is_present] * has_steps
    )
    role = groups.factorize(groups.lower_median(work, worker, n_workers))
    peers = groups.factorize(step, work)

    def as_table(values: Array) -> Array:
        table = np.zeros(is_present.shape, values.dtype)
        table[is_present] = values
        return table

    own_ns, uncalled_ns = cells.own_ns[is_present], cells.uncalled_ns[is_present]
    usual_ns = groups.lower_median(own_ns, worker, n_workers)
    if not has_steps:
        usual_ns = np.full(n_workers, np.median(times.duration_ns))
    least_ns = MIN_DELAY_SHARE * _by_role(usual_ns, role, role >= 0)
    least_ns = least_ns.clip(max(MIN_DELAY_NS, _MIN_ROUNDS * account.turn_ns))
    # The lower quartile is a fast peer even if most are slow.
    deviation_ns = as_table(own_ns + groups.high_quantile(-own_ns, peers, 2)[peers])
    is_fast = _fast_workers(deviation_ns, role, least_ns)
    reference_ns = reference_of(own_ns, step, work, is_fast[worker])
    excess_ns = as_table(own_ns - reference_ns)
    return Comparison(
        cells=cells,
        times=times,
        weight=ledger.weight[first:],
        n_warm_up=first,
        reference_ns=as_table(reference_ns),
        excess_ns=excess_ns,
        host_excess_ns=as_table(
            uncalled_ns - reference_of(uncalled_ns, step, work, is_fast[worker])
        ),
        has_peer=as_table(groups.group_count(peers)[peers] > 1),
        role=role,
        is_fast=is_fast,
        noise_ns=_by_role(noise_of(excess_ns), role, is_fast).astype(float),
        least_ns=least_ns,
    )
