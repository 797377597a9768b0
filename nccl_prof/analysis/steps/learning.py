"""Holds back a job's first kernels, until they show how to number its steps.

Steps come from the *labels* that the job set, if there are any. Otherwise they are inferred from a
*pattern* in the calls, which counts certain kernels, the *anchors* (see `pattern`). If no pattern
is found, the job is cut into short intervals.

A *worker* is one rank of the job. Workers that make the same calls form a set, and the pattern is
looked for in only one of them, its *example*. A kernel's *gap* is the time before it in which its
rank ran no NCCL kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import numpy as np

from nccl_prof.analysis.steps.kernels import Flag, Kernels, Messages
from nccl_prof.analysis.steps.numbering import ByIntervals, ByLabels, ByPattern, Numbering
from nccl_prof.analysis.steps.own_time import Gaps
from nccl_prof.analysis.steps.pattern import StepPattern, find_patterns
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array
from nccl_prof.reader.member_index import MemberIndex

# Past this many kernels, the oldest windows are dropped. Only the examples' rows of them are kept.
_MAX_HELD_KERNELS = 1_000_000
# A pattern is trusted once an example has this many kernels, and its rank has used each of its
# communicators. Until then, what repeats may be only a micro-batch or a start-up call.
_ENOUGH_KERNELS = 2_000
# With this many, the search ends in any case.
_MAX_KERNELS = 12_000
# Only this many of the largest sets get an example. The others use that of the largest set.
_MAX_EXAMPLES = 32


class Source(str, Enum):
    """Says where a job's steps come from."""

    LABELS = "labels"
    INFERRED = "inferred"
    NONE = "none"


@dataclass(frozen=True)
class Held:
    """Holds one window's kernels and gaps, before their steps are numbered."""

    kernels: Kernels
    gaps: Gaps
    messages: Messages
    has_starts: bool

    def of_workers(self, workers: Array) -> tuple[Kernels, Array]:
        """Return some workers' kernels, with the shortest gap of any rank before each."""
        kernels, collective = self.kernels, self.kernels.collective - self.kernels.collective.min()
        is_wanted = np.isin(kernels.worker, workers)
        least_ns = groups.group_min(self.gaps.own_ns, collective)[collective[is_wanted]]
        wanted = kernels.take(is_wanted)
        return wanted, np.where(wanted.has(Flag.PAIR), self.gaps.own_ns[is_wanted], least_ns)


@dataclass(frozen=True)
class Decision:
    source: Source
    numbering: Numbering


class Learner:
    """Holds back windows, until it can decide how the job's steps are numbered."""

    def __init__(self, index: MemberIndex, stages: Callable[[], Array]) -> None:
        self.held: list[Held] = []
        self._index, self._stages = index, stages
        self._dropped: list[tuple[Kernels, Array]] = []
        self._kept_workers = np.empty(0, np.int64)
        self._kinds_used = np.zeros(index.n_workers, np.int64)  # Each kind sets one bit.
        self._is_used = np.zeros(index.n_members, bool)
        self._n_kernels = np.zeros(index.n_workers, np.int64)
        self._has_labels, self._next_try = False, 0

    def add(self, held: Held) -> Decision | None:
        """Take in a window. Return the decision, if it can be made."""
        kernels = held.kernels
        self.held.append(held)
        first = groups.run_starts(kernels.worker)
        bits = np.bitwise_or.reduceat(1 << (kernels.kind % 63), first)
        self._kinds_used[kernels.worker[first]] |= bits
        self._is_used[kernels.member] = True
        self._n_kernels += groups.group_count(kernels.worker, len(self._n_kernels))
        self._has_labels |= bool(kernels.label.max() != UNKNOWN)

        n_kernels = int(self._n_kernels.max())
        is_full = sum(len(each.kernels) for each in self.held) > _MAX_HELD_KERNELS
        if self._has_labels or self._index.is_sampled or n_kernels >= _MAX_KERNELS:
            return self.decide()
        if (is_full or n_kernels >= _ENOUGH_KERNELS) and n_kernels >= self._next_try:
            # If this search fails, the next one waits for a quarter more kernels.
            self._next_try = n_kernels * 5 // 4
            # A communicator of all ranks need not have been used.
            is_used = self._is_used | (self._index.n_ranks >= self._index.n_workers)
            if is_used.all() and (decision := self.decide()).source != Source.NONE:
                return decision
        if is_full and len(self.held) > 1:
            if not self._dropped:
                self._kept_workers = self._examples()[0]
            self._dropped.append(self.held.pop(0).of_workers(self._kept_workers))
        return None

    def _examples(self) -> tuple[Array, Array]:
        """Return the example workers, and the place of each worker's example among them."""
        alike = groups.factorize(self._stages(), self._kinds_used)
        is_eligible = np.ones(len(alike), bool)
        if self._dropped:
            is_eligible = np.isin(np.arange(len(alike)), self._kept_workers)
        # The worker with most kernels has lost the fewest.
        order = np.lexsort((-self._n_kernels, ~is_eligible, alike))
        example = order[groups.run_starts(alike[order])]
        largest = np.argsort(-np.bincount(alike), kind="stable")
        chosen = largest[is_eligible[example[largest]]][:_MAX_EXAMPLES]
        place = np.zeros(len(example), np.int64)
        place[chosen] = np.arange(len(chosen))
        return example[chosen], place[alike]

    def decide(self) -> Decision:
        """Decide from what has come so far. This changes nothing."""
        n_workers = self._index.n_workers
        if self._has_labels:
            return Decision(Source.LABELS, ByLabels(n_workers))
        # With sampling, a rank's calls do not repeat, and its gaps hide other operations.
        if self.held and self.held[0].has_starts and not self._index.is_sampled:
            examples, place = self._examples()
            parts = self._dropped + [each.of_workers(examples) for each in self.held]
            kernels = Kernels.concat([part[0] for part in parts])
            least_gap_ns = np.concatenate([part[1] for part in parts])
            # A kernel on another stream may run much later than its call, and so in a later window.
            order = np.argsort(kernels.call_ns, kind="stable")
            rows = [order[kernels.worker[order] == worker] for worker in examples]
            found = find_patterns(
                list(map(kernels.take, rows)), [least_gap_ns[own] for own in rows]
            )
            has_pattern = np.array([each is not None for each in found])
            if 2 * has_pattern[place].sum() > n_workers:
                return Decision(Source.INFERRED, self._by_pattern(found, examples[place], place))
        return Decision(Source.NONE, ByIntervals(n_workers))

    def _by_pattern(
        self, found: list[StepPattern | None], example: Array, place: Array
    ) -> ByPattern:
        """Make the numbering, and advance it past the windows that were dropped.

        `found` has each example's pattern, the largest set's first. An example with none takes the
        first that there is. `example` and `place` give each worker's example, and its index in
        `found`.
        """
        commonest = next(filter(None, found))
        numbering = ByPattern([each or commonest for each in found], place)
        n_anchors, n_kernels = np.zeros(len(place), np.int64), self._n_kernels.copy()
        for kernels, _ in self._dropped:
            n_anchors += groups.group_count(kernels.worker[numbering.anchors(kernels)], len(place))
        for held in self.held:
            n_kernels -= groups.group_count(held.kernels.worker, len(place))
        numbering.skip(n_kernels, n_anchors[example])
        return numbering
