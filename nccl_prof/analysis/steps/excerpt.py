"""Keeps the kernels of a few consecutive steps, for the analyses that need every kernel.

The kernels are NCCL's. A kernel's *gap* is the time before it in which its rank ran none of them.
Its *slot* is its place in a step. Its *peers* are the other ranks' kernels in that step and slot.

A *worker* is one rank of the job, and a *window* holds all ranks' operations for a stretch of it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nccl_prof.analysis.steps.kernels import Flag, Kernels, Messages
from nccl_prof.analysis.steps.own_time import Gaps
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array, Table
from nccl_prof.reader.tables import Runs

# An excerpt has at least this many kernels and steps, but it ends once it has _MAX_KERNELS.
_MIN_KERNELS, _MIN_STEPS = 100_000, 4
_MAX_KERNELS = 800_000
# A kernel that starts this soon after the previous one's end was queued behind it.
QUEUED_NS = 20_000
# A shorter gap is too short to count as compute.
MIN_GAP_NS = 100_000
# A duration on the GPU's clock may be wrong by one part in this many.
_CLOCK_ERROR_DIVISOR = 1000


class _Ends(NamedTuple):
    n_kernels: int
    first_ns: int
    last_ns: int


@dataclass(frozen=True)
class Part:
    """Holds one window's kernels, with their gaps and their steps."""

    kernels: Kernels
    gaps: Gaps
    step: Array
    messages: Messages

    @cached_property
    def later_ends(self) -> _Ends | None:
        """Sum up the ends of the kernels after the first step, if there are any."""
        end_ns = self.kernels.end_ns if self.step.min() > 0 else self.kernels.end_ns[self.step > 0]
        return _Ends(len(end_ns), int(end_ns.min()), int(end_ns.max())) if len(end_ns) else None


@dataclass(frozen=True)
class _Steps(Table):
    """Wraps the column of steps, because `Runs.join` takes only tables."""

    step: Array


class Excerpt:
    """Has a row for each kernel, sorted by worker and then by the time of the call."""

    def __init__(self, parts: list[Part]) -> None:
        runs = Runs.sorting([part.kernels.worker for part in parts])
        self.kernels = runs.join([part.kernels for part in parts])
        self.gaps = runs.join([part.gaps for part in parts])
        self.step = runs.join([_Steps(part.step) for part in parts]).step
        self.messages = Messages.concat([part.messages for part in parts])

    @cached_property
    def cell(self) -> Array:
        """Number each worker's part in each step."""
        cell: Array = groups.begins_run(self.kernels.worker, self.step).cumsum() - 1
        return cell

    @cached_property
    def cell_starts(self) -> Array:
        """Return the row at which each cell begins."""
        return groups.run_starts(self.cell)

    @cached_property
    def slot(self) -> Array:
        """Return each kernel's slot. Steps with different kinds of kernel share no slots."""
        kernels, cell = self.kernels, self.cell
        # `content` is a hash of a kernel's work, so `done` identifies the step's work before it.
        done = kernels.content.cumsum() - kernels.content
        done -= done[self.cell_starts][cell]
        content = groups.factorize(groups.group_sum(kernels.content, cell))[cell]
        # Tiny collectives add nothing to what is done, so their order tells them apart.
        return groups.factorize(
            content, done, groups.ordinals(groups.begins_run(cell, done).cumsum())
        )

    @cached_property
    def series(self) -> Array:
        """Number the kernels so that those of one rank and one slot are equal."""
        return groups.factorize(self.kernels.worker, self.slot)

    @cached_property
    def usual_gap_ns(self) -> Array:
        """Return the median gap of each kernel's own rank, at its place in the step."""
        gap_ns: Array = groups.lower_median(self.gaps.own_ns, self.series)[self.series]
        return gap_ns

    @cached_property
    def earliest_end_ns(self) -> Array:
        """Return the time until which each kernel was certainly running."""
        start_ns, end_ns = self.kernels.start_ns, self.kernels.end_ns
        # An end is its start plus a duration on the GPU's clock, so it may be a little too late.
        error_ns = QUEUED_NS + (end_ns - start_ns) // _CLOCK_ERROR_DIVISOR
        earliest_ns: Array = np.maximum(end_ns - error_ns, start_ns)
        return earliest_ns

    @cached_property
    def is_concurrent(self) -> Array:
        """Mark the kernels that started before an earlier call of their rank had ended."""
        worker = self.kernels.worker
        ended_ns = np.roll(groups.running_max(self.earliest_end_ns, worker), 1)
        is_concurrent: Array = (self.kernels.start_ns < ended_ns) & ~groups.begins_run(worker)
        return is_concurrent & ~self.kernels.has(Flag.UNTIMED)


class ExcerptKeeper:
    """Keeps the stretch of the job whose steps were slowest. Of a short job it keeps all."""

    def __init__(self, keeps_all: bool = False, share: float = 1) -> None:
        """A `share` below 1 allows a shorter excerpt, with that share of the usual kernels."""
        self._keeps_all, self._min_kernels = keeps_all, share * _MIN_KERNELS
        # These are the stretch that is being collected, and the slowest finished stretch so far.
        self._open: list[Part] = []
        self._slowest: list[Part] = []

    @staticmethod
    def _n_steps(parts: list[Part]) -> float:
        """Return the workers' mean last step in these parts, less their mean first step."""
        first, last = parts[0], parts[-1]
        began = first.step[groups.run_starts(first.kernels.worker)].mean()
        return float(last.step[groups.run_ends(last.kernels.worker)].mean() - began)

    @classmethod
    def _ns_per_kernel(cls, parts: list[Part]) -> float:
        """Return the elapsed time per kernel, leaving out the start-up and the first step."""
        if not (counted := [part.later_ends for part in parts if part.later_ends]):
            return 0
        return (counted[-1].last_ns - counted[0].first_ns) / sum(each.n_kernels for each in counted)

    def add(self, part: Part) -> None:
        self._open.append(part)
        if self._keeps_all:
            return
        n_kernels = sum(len(each.step) for each in self._open)
        is_long_enough = n_kernels >= self._min_kernels and self._n_steps(self._open) >= _MIN_STEPS
        if is_long_enough or n_kernels >= _MAX_KERNELS:
            self._slowest = max(self._open, self._slowest, key=self._ns_per_kernel)
            self._open = []

    def parts(self) -> list[Part]:
        """Return the slowest stretch. An unfinished one competes only if it has enough steps."""
        if self._open and self._n_steps(self._open) >= _MIN_STEPS:
            return max(self._open, self._slowest, key=self._ns_per_kernel)
        return self._slowest or self._open
