"""Works out when the compute before each NCCL kernel began, where collectives overlap compute.

An *excerpt* has all the NCCL kernels of some consecutive steps. Kernel k starts at *event* 2k, and
ends at event 2k + 1. A kernel's *gap* is the time from its rank's latest event to its start. Its
*slot* is its place in a step, and its *peers* are the other ranks' kernels in that step and slot.
A *cell* is one rank's part in one step, and a *series* is one rank's kernels in one slot.

A trace does not name streams, so they are inferred. A kind of kernel is on a *side stream* if later
calls are seen to start while it runs. The compute before a kernel usually begins when the last
kernel that is not on a side stream ends. If the two *overlap*, it begins when that kernel starts.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nccl_prof.analysis.steps.excerpt import MIN_GAP_NS, Excerpt
from nccl_prof.analysis.steps.kernels import Flag
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array, Table

# Compute overlaps the previous kernel if the time from that kernel's start to the next start varies
# by less than this share of how much the gap varies.
_MAX_SPREAD_RATIO = 0.85
# That test holds only while the step's longest gap varies by at most this share of its length.
_MAX_GAP_SPREAD = 0.028
# A gap has vanished if it is shorter than this, or than this share of the gap of the slot's slowest
# rank. On a real GPU, a kernel that waits for another stream starts 10 to 35 µs after it.
_VANISHED_NS, _VANISHED_SHARE = 50_000, 0.05
# A slot holds compute only if some rank's gap is over this share of its time from start to start.
_MIN_GAP_SHARE = 0.02
# Compute also overlaps if the gap vanishes in this share of a slot's kernels.
_MIN_VANISHED_SHARE = 0.05
# Neither test is made for a slot with fewer kernels than this.
_MIN_OVERLAP_SAMPLES = 16
# A kind of kernel is on a side stream if a later call starts during at least this share of its
# kernels, and during at least this many of them.
_MIN_OVERTAKEN_SHARE, _MIN_OVERTAKEN = 0.01, 4


@dataclass(frozen=True)
class ComputeBounds(Table):
    """Holds a lower and an upper bound for how long a rank computed before each kernel."""

    least_ns: Array
    most_ns: Array
    first_event: Array  # The event from which `most_ns` is measured, or -1 if there is none.
    is_visible: Array  # The kernel does not seem to have waited, so `most_ns` is the true time.
    is_most_likelier: Array  # In this slot, the upper bound is usually the true time.

    @classmethod
    def exactly(cls, gap_ns: Array, event: Array) -> "ComputeBounds":
        """Return the bounds for the case with no overlap, where the compute is exactly the gap."""
        is_visible = np.ones(len(gap_ns), bool)
        return cls(gap_ns, gap_ns, event, is_visible, is_visible)


class Overlap:
    """Infers which kernels overlap compute. Its arrays have a value for each kernel of an excerpt.

    `takes_turns` says that several ranks share one GPU, which runs them one at a time.
    """

    def __init__(self, excerpt: Excerpt, takes_turns: bool) -> None:
        self._excerpt, self._kernels, self._takes_turns = excerpt, excerpt.kernels, takes_turns
        self._rows = np.arange(len(self._kernels))

    @cached_property
    def event_times_ns(self) -> Array:
        """Return the time of each event. This array alone has two values for each kernel."""
        return np.stack([self._kernels.start_ns, self._kernels.end_ns], axis=1).ravel()

    @cached_property
    def gap_event(self) -> Array:
        """Return the event at which each kernel's gap begins, or -1."""
        excerpt, kernels = self._excerpt, self._kernels
        # That is usually the latest end among its rank's earlier kernels.
        ends_last = kernels.end_ns == groups.running_max(kernels.end_ns, kernels.worker)
        event: Array = 2 * np.roll(np.maximum.accumulate(self._rows * ends_last), 1) + 1
        if excerpt.is_concurrent.any():
            times_ns = np.stack([kernels.start_ns, excerpt.earliest_end_ns], axis=1).ravel()
            worker = kernels.worker.repeat(2)
            order, before = np.lexsort((times_ns, worker)), np.empty_like(worker)
            before[order] = np.where(groups.begins_run(worker), -1, np.roll(order, 1))
            event = np.where(excerpt.is_concurrent, before[::2], event)
        event[groups.run_starts(kernels.worker)] = -1
        return event

    @cached_property
    def gap_ns(self) -> Array:
        """Return the gaps. Unlike `gaps.own_ns`, they include time while another kernel ran."""
        excerpt, event = self._excerpt, self.gap_event
        is_beside = excerpt.is_concurrent & (event >= 0)
        if not is_beside.any():
            return excerpt.gaps.own_ns
        # An end that was only estimated says nothing of when its kernel ran.
        is_beside &= ~self._kernels.has(Flag.UNTIMED)[event // 2]
        since_ns = (self._kernels.start_ns - self.event_times_ns[event]).clip(0)
        return np.where(is_beside, since_ns, excerpt.gaps.own_ns)

    def _ns_since(self, event: Array) -> Array:
        """Return the time from an event to each start, less any wait for a shared GPU."""
        since_ns: Array = self.event_times_ns[self.gap_event] - self.event_times_ns[event]
        return since_ns + self.gap_ns

    def _largest_mean_ns(self, times_ns: Array) -> Array:
        """Average `times_ns` in each series, and return the largest mean in each kernel's slot."""
        series, slot = self._excerpt.series, self._excerpt.slot
        mean_ns = groups.group_sum(times_ns, series) // groups.group_count(series)
        largest_ns: Array = groups.group_max(mean_ns[series], slot)[slot]
        return largest_ns

    @cached_property
    def _slot_gap_ns(self) -> Array:
        return self._largest_mean_ns(self._main_gap_ns)

    @cached_property
    def _has_gap(self) -> Array:
        """Mark the kernels in whose slot some rank computes, and does not only queue a kernel."""
        has_gap: Array = self._slot_gap_ns >= MIN_GAP_NS
        return has_gap

    @cached_property
    def is_on_side_stream(self) -> Array:
        """Mark the kernels of the kinds that later calls do not wait for."""
        excerpt, kernels = self._excerpt, self._kernels
        if not excerpt.is_concurrent.any():
            return excerpt.is_concurrent
        # A receive may be posted early, on a stream of its own, so it shows nothing of the others.
        is_ignored = kernels.has(Flag.UNTIMED | Flag.PAIR)
        # Nor does an earlier call, whose row comes late because it was read in a later window.
        is_ignored |= kernels.call_ns < groups.running_max(kernels.call_ns, kernels.worker)
        start_ns = np.where(is_ignored, groups.HIGHEST, kernels.start_ns)
        # Read backwards, a running maximum of the negated starts gives the first later start.
        later_ns = np.roll(-groups.running_max(-start_ns[::-1], kernels.worker[::-1])[::-1], -1)
        is_overtaken = (later_ns < excerpt.earliest_end_ns) & ~kernels.has(Flag.UNTIMED)
        is_overtaken[groups.run_ends(kernels.worker)] = False
        kind = groups.factorize(kernels.kind)
        enough = np.maximum(_MIN_OVERTAKEN_SHARE * np.bincount(kind), _MIN_OVERTAKEN)
        is_side: Array = np.bincount(kind, is_overtaken) >= enough
        return is_side[kind]

    @cached_property
    def previous(self) -> Array:
        """Return the row of the last kernel before each that is not on a side stream."""
        is_main = ~self.is_on_side_stream | groups.begins_run(self._kernels.worker)
        return np.roll(np.maximum.accumulate(self._rows * is_main), 1)

    @cached_property
    def _main_gap_ns(self) -> Array:
        """Return each kernel's gap, plus the gaps of the side streams' kernels just before it."""
        if not self.is_on_side_stream.any():
            return self.gap_ns
        so_far_ns = self.gap_ns.cumsum()
        gap_ns = np.minimum(so_far_ns - so_far_ns[self.previous], self._since_previous_ns)
        main_gap_ns: Array = np.maximum(gap_ns, self.gap_ns)
        return main_gap_ns

    @cached_property
    def _launched_beside(self) -> Array:
        """Return, for each kernel, the row of the kernel at whose start overlapping compute began.

        That is usually the previous kernel. The exception is a *prefetch*, such as FSDP's AllGather
        of the next parameters, that always follows a reduction with no gap. Compute does not wait
        for a reduction of gradients, so it began when that reduction started.
        """
        kernels, previous = self._kernels, self.previous
        earlier = previous[previous]
        is_prefetch = ~self._has_gap & kernels.has(Flag.REDUCTION)[previous]
        is_prefetch &= (kernels.member[previous] == kernels.member) & self._has_gap[previous]
        return np.where(is_prefetch[previous], earlier, previous)

    @cached_property
    def _period_ns(self) -> Array:
        """Return the time from start to start. Where compute overlaps, that is its upper bound."""
        return self._ns_since(2 * self._launched_beside)

    @cached_property
    def _since_previous_ns(self) -> Array:
        return self._ns_since(2 * self.previous + 1)

    @cached_property
    def _min_visible_gap_ns(self) -> Array:
        return np.maximum(_VANISHED_SHARE * self._slot_gap_ns, _VANISHED_NS)

    @cached_property
    def _peers(self) -> Array:
        return groups.factorize(self._excerpt.step, self._excerpt.slot)

    def _spread_ns(self, times_ns: Array) -> Array:
        """Return the median deviation of a time in each slot, less the effects of step and rank."""
        for among in (self._peers, self._excerpt.series):
            times_ns = times_ns - groups.median(times_ns, among)[among]
        slot = self._excerpt.slot
        spread_ns: Array = groups.lower_median(np.abs(times_ns), slot)[slot]
        return spread_ns

    @cached_property
    def follows_overlap(self) -> Array:
        """Mark the kernels whose compute ran beside the previous kernel, and not after it.

        Such compute goes on however long the collective takes. So the time from start to start
        varies less among peers than the gap does, and otherwise it varies more. Ranks with uneven
        work give the same sign, so this test is not used where the step's longest gap varies much.

        A gap that sometimes vanishes is always a sign of overlap, since only a collective that runs
        beside the compute can hide it. Neither test holds if the ranks take turns at one GPU.
        """
        if self._takes_turns:
            return np.zeros(len(self._rows), bool)
        excerpt, kernels, gap_ns = self._excerpt, self._kernels, self._since_previous_ns
        slot, cell, usual_ns = excerpt.slot, excerpt.cell, excerpt.usual_gap_ns
        spread_ns = self._spread_ns(gap_ns)
        is_longest = usual_ns == groups.group_max(usual_ns, cell)[cell]
        is_uneven = groups.group_any(is_longest & (spread_ns > _MAX_GAP_SPREAD * usual_ns), cell)
        is_steady = self._spread_ns(self._period_ns) < _MAX_SPREAD_RATIO * spread_ns
        # A pipeline's sends and receives wait too unevenly for that test.
        is_steady &= ~kernels.has(Flag.PAIR)[self.previous]
        n_samples = np.bincount(slot)
        n_vanished = np.bincount(slot, gap_ns < self._min_visible_gap_ns)
        vanishes = (n_vanished >= _MIN_VANISHED_SHARE * n_samples)[slot]
        # Compute cannot overlap a kernel of the step before, because it needs that step's results.
        can_tell = (n_samples >= _MIN_OVERLAP_SAMPLES)[slot] & (cell[self.previous] == cell)
        over_ns = self._main_gap_ns - _MIN_GAP_SHARE * self._period_ns
        can_tell &= self._has_gap & (self._largest_mean_ns(over_ns) >= 0)
        can_tell &= ~self.is_on_side_stream
        # Calls of one kind go to one stream, so what holds for most of them holds for all.
        kind_before = groups.factorize(kernels.kind[self.previous])
        # If a gap that is not the host's vanishes after a kind, uneven work cannot be the reason.
        has_gpu_gap = self._largest_mean_ns(self.gap_ns - excerpt.gaps.uncalled_ns) >= MIN_GAP_NS
        is_sure = groups.group_any(can_tell & vanishes & has_gpu_gap, kind_before)[kind_before]
        is_steady &= is_sure | ~is_uneven[cell]
        n_signs = np.bincount(kind_before, can_tell & (is_steady | vanishes))
        is_usual = 2 * n_signs > np.bincount(kind_before, can_tell)
        is_overlapped: Array = can_tell & (vanishes | is_usual[kind_before])
        return is_overlapped

    @cached_property
    def runs_beside_compute(self) -> Array:
        """Mark the kernels that are on a side stream, or that the next compute overlaps."""
        is_beside: Array = self.is_on_side_stream.copy()
        is_beside[self.previous[self.follows_overlap]] = True
        return is_beside

    @cached_property
    def compute_bounds(self) -> ComputeBounds:
        """Work out the least and the most that a rank computed before each kernel.

        If a kernel had to wait for the one that its compute overlaps, that compute may have ended
        at any time. And if a kernel on a side stream ended during the compute, the compute may have
        begun only then, because it needed that result.
        """
        gap_ns, event, overlaps = self.gap_ns, self.gap_event, self.follows_overlap
        if not overlaps.any() and not self.is_on_side_stream.any():
            return ComputeBounds.exactly(gap_ns, event)
        first = np.where(overlaps, 2 * self._launched_beside, 2 * self.previous + 1)
        most_ns, is_untimed = self._ns_since(first), self._kernels.has(Flag.UNTIMED)
        is_earlier = (event >= 0) & (most_ns > gap_ns) & ~is_untimed & ~is_untimed[first // 2]
        most_ns = np.where(is_earlier, most_ns, gap_ns)
        least_ns = np.minimum(self._main_gap_ns, most_ns)
        is_visible = overlaps & (self._since_previous_ns >= self._min_visible_gap_ns)
        is_visible |= least_ns == most_ns
        is_steadier = ~overlaps & self._has_gap & ~self.is_on_side_stream
        if self.is_on_side_stream.any():
            is_steadier &= self._spread_ns(most_ns) <= self._spread_ns(least_ns)
        return ComputeBounds(
            least_ns, most_ns, np.where(is_earlier, first, event), is_visible, is_steadier
        )
