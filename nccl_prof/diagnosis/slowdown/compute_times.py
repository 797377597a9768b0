"""Estimates how long a rank computed before each kernel, and how much longer than its peers.

The trace usually shows that time exactly. Where collectives overlap compute, a rank may finish its
compute while a collective still runs, and then only bounds are known. Such *hidden* compute is
taken to last as long as it does where it is visible, scaled by the rank's speed in that step.

A *cell* is one rank's part in one step, and a *slot* is a place in a step. A rank's *peers* made
the same calls in that step. The *reference* for a time is what the consistently fast peers took,
and the *excess* is the time less its reference. A *side stream* is a CUDA stream whose kernels the
later calls do not wait for.

Arrays have a value for each kernel of the *excerpt*, which has all the NCCL kernels of some
consecutive steps. A kernel's *gap* is the time before it in which its rank ran no NCCL kernel.
"""

from functools import cached_property

import numpy as np

from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.analysis.steps.excerpt import MIN_GAP_NS
from nccl_prof.analysis.steps.learning import Source
from nccl_prof.analysis.steps.overlap import ComputeBounds
from nccl_prof.diagnosis.slowdown.peers import MIN_DELAY_NS, Comparison, reference_of
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array

# A slot's usual compute is taken from the fast ranks if it is visible on them this many times.
_MIN_VISIBLE_SAMPLES = 3
# A rank is taken to have waited only if its estimated compute is under this share of the upper
# bound.
_MAX_SHARE_IF_WAITED = 0.95
# A slot whose compute is visible in this share of its kernels is not biased towards slow cells.
_MIN_UNBIASED_SHARE = 0.8
# A compute time says nothing of the GPU's speed if the host's late call explains this share of it.
_MAX_HOST_SHARE = 0.125
_PER_MILLE = 1000


class ComputeTimes:
    """Estimates the compute before each kernel, with its reference and its excess."""

    def __init__(self, account: Account, compared: Comparison) -> None:
        self._account, self._excerpt = account, account.excerpt
        self._has_steps = account.source != Source.NONE
        self._is_fast = compared.is_fast[self._excerpt.kernels.worker]

    @cached_property
    def bounds(self) -> ComputeBounds:
        overlap, own_ns = self._account.overlap, self._excerpt.gaps.own_ns
        if self._has_steps:
            return overlap.compute_bounds
        return ComputeBounds.exactly(own_ns, overlap.gap_event)

    @cached_property
    def _work(self) -> Array:
        """Number the kernels so that those of one pipeline stage and one slot are equal."""
        excerpt = self._excerpt
        return groups.factorize(self._account.stage[excerpt.kernels.worker], excerpt.slot)

    def _reference(self, values: Array) -> Array:
        """Return what the fast peers had for a value, in the same slot of the same step."""
        if not self._has_steps:
            return np.zeros_like(values)
        step = self._excerpt.step
        return reference_of(values, step - step.min(), self._work, self._is_fast)

    def _median_in_slot(self, values: Array, is_sample: Array) -> Array:
        work = self._work
        medians: Array = groups.lower_median(
            values[is_sample], work[is_sample], groups.n_groups(work)
        )[work]
        return medians

    @cached_property
    def _is_visible(self) -> Array:
        """Mark the kernels whose compute is known or likely, and shows the speed of the GPU."""
        bounds = self.bounds
        is_visible: Array = bounds.is_visible | bounds.is_most_likelier
        is_visible &= self._excerpt.step > 0
        is_visible &= self.host_excess_ns < (_MAX_HOST_SHARE * bounds.most_ns).clip(MIN_DELAY_NS)
        return is_visible

    @cached_property
    def _is_seen_on_fast_ranks(self) -> Array:
        """Mark the kernels in whose slot the fast ranks' compute is visible in some steps."""
        work = self._work
        n_samples = groups.group_count(work[self._is_visible & self._is_fast], len(work))
        is_seen: Array = n_samples[work] >= _MIN_VISIBLE_SAMPLES
        return is_seen

    def _limit_ns(self, most_ns: Array) -> Array:
        """Return a limit for each slot's usual compute: the lowest median upper bound of any rank.

        A slow rank never waits, so its upper bound is its true time. That gives a useful limit even
        if all the fast ranks wait in every step.
        """
        series, work = self._excerpt.series, self._work
        limit_ns: Array = groups.group_min(groups.lower_median(most_ns, series)[series], work)[work]
        return limit_ns

    def _less_side_delays_ns(self) -> Array:
        """Return the compute's upper bounds, less any delay before a side stream's kernel.

        Such a delay is known exactly. The other ranks wait for the same time inside that kernel,
        so it is taken off their upper bounds too.
        """
        overlap, bounds = self._account.overlap, self.bounds
        if not overlap.is_on_side_stream.any():
            return bounds.most_ns
        delay_ns = (bounds.least_ns - self._reference(bounds.most_ns)) * overlap.is_on_side_stream
        delay_ns = groups.group_max(delay_ns, overlap.previous)[overlap.previous].clip(0)
        most_ns: Array = bounds.most_ns - delay_ns * ~overlap.is_on_side_stream
        return most_ns

    def _per_mille_of(self, usual_ns: Array, is_used: Array) -> Array:
        """Return each cell's median ratio of compute to `usual_ns`, in thousandths, by kernel.

        Only the kernels in `is_used` count. A cell with none of them gets 1000, the usual speed.
        """
        cell, compute_ns = self._excerpt.cell, self.bounds.most_ns
        rows = is_used & (usual_ns >= MIN_GAP_NS)
        per_mille = groups.median(
            _PER_MILLE * compute_ns[rows] // usual_ns[rows], cell[rows], groups.n_groups(cell)
        )
        return np.where(per_mille > 0, per_mille, _PER_MILLE)[cell]

    @cached_property
    def estimate_ns(self) -> Array:
        """Return the compute before each kernel. Where it is hidden, fit a product of two factors.

        One factor is the slot's usual time, and the other the cell's speed. A slot that is often
        hidden is visible only in the slower cells. So the speeds first come from the other slots.
        """
        least_ns, most_ns = self.bounds.least_ns, self.bounds.most_ns
        if (least_ns == most_ns).all():
            return most_ns
        # If a slot is visible only on a slow rank, that rank is assumed to be slower there by the
        # same factor as in the rest of its step.
        is_sample = self._is_visible & (self._is_fast | ~self._is_seen_on_fast_ranks)
        usual_ns = self._median_in_slot(most_ns, is_sample)
        is_telling, work = self._is_visible & self._is_seen_on_fast_ranks, self._work
        n_visible, n_steady = (
            np.bincount(work, is_telling),
            np.bincount(work, self._excerpt.step > 0),
        )
        is_unbiased = is_telling & (n_visible >= _MIN_UNBIASED_SHARE * n_steady)[work]
        undelayed_ns = self._less_side_delays_ns()
        for is_used in (is_unbiased, is_telling):
            per_mille = self._per_mille_of(usual_ns, is_used)
            scaled_ns = _PER_MILLE * most_ns // per_mille
            # A slow cell may be slow in only some slots, so for the limit no time is scaled down.
            limit_ns = self._limit_ns(undelayed_ns + (scaled_ns - most_ns).clip(0))
            usual_ns = np.minimum(self._median_in_slot(scaled_ns, is_sample), limit_ns)
        expected_ns = usual_ns * per_mille // _PER_MILLE
        estimate_ns = np.maximum(expected_ns, least_ns)
        has_waited = ~self.bounds.is_visible & (estimate_ns < _MAX_SHARE_IF_WAITED * most_ns)
        # However the overlap was inferred, a long wait must never be taken for compute.
        visible_ns: Array = np.minimum(most_ns, least_ns + expected_ns)
        return np.where(has_waited, estimate_ns, visible_ns)

    @property
    def is_partly_hidden(self) -> bool:
        return not self.bounds.is_visible.all()

    @cached_property
    def reference_ns(self) -> Array:
        return self._reference(self.estimate_ns)

    @cached_property
    def host_excess_ns(self) -> Array:
        """Return how much later than its fast peers the host made each call."""
        uncalled_ns = self._excerpt.gaps.uncalled_ns
        excess_ns: Array = uncalled_ns - self._reference(uncalled_ns)
        return excess_ns

    @cached_property
    def gap_excess_ns(self) -> Array:
        """Return the excess of the gaps. It is too large where the peers' compute is hidden."""
        gap_ns = self._excerpt.gaps.own_ns
        is_same = np.array_equal(gap_ns, self.estimate_ns)
        excess_ns: Array = gap_ns - (self.reference_ns if is_same else self._reference(gap_ns))
        return excess_ns

    def by_cell(self, times_ns: Array) -> Array:
        """Add up compute times for each cell.

        Side streams' kernels are left out, because the next kernel's time includes their compute.
        """
        if self._has_steps:
            times_ns = times_ns * ~self._account.overlap.is_on_side_stream
        return groups.group_sum(times_ns, self._excerpt.cell)

    def stage_excess_ns(self) -> Array | int:
        """Return how far each reference is above its usual value, in a job with pipeline stages.

        Growth that all the stages share in that step does not count. With one stage, return 0.
        """
        if self._account.stage.max() < 1 or not self._has_steps:
            return 0
        reference_ns, step = self.reference_ns, self._excerpt.step - self._excerpt.step.min()
        usual_ns = groups.median(reference_ns, self._work)[self._work]
        growth = np.bincount(step, reference_ns) / np.bincount(step, usual_ns).clip(1)
        excess_ns: Array = reference_ns - (usual_ns * growth[step]).astype(np.int64)
        return excess_ns

    def _with_late_calls(self, excess_ns: Array) -> Array:
        """Raise each excess to at least the delay that the host's late call added to the gap."""
        late_ns = np.minimum(self.host_excess_ns, self.gap_excess_ns)
        return np.where(late_ns > 0, np.maximum(excess_ns, late_ns), excess_ns)

    @cached_property
    def excess_ns(self) -> Array:
        return self._with_late_calls(self.estimate_ns - self.reference_ns)

    @cached_property
    def certain_excess_ns(self) -> Array:
        """Return the part of the excess that does not rest on an assumption about a slow rank."""
        most_ns = self.bounds.most_ns
        if not self.is_partly_hidden:
            return self.excess_ns
        least_ns = self._with_late_calls((most_ns - self._reference(most_ns)).clip(0))
        return np.where(
            self._is_seen_on_fast_ranks, self.excess_ns, np.minimum(least_ns, self.excess_ns)
        )
