"""Defines a window, which is what every analysis reads.

A *worker* is one rank of the job, and a *member* is one worker in one communicator. A *shape* holds
what many operations have in common, such as their function and data type.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nccl_prof.pipeline.matching import Pattern
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Columns
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.shapes import ShapeTable
from nccl_prof.reader.tables import Batch, Ops


@dataclass(frozen=True)
class Window:
    """Holds all ranks' operations for a stretch of the job, matched and on one timeline.

    The operations are sorted by member, and then in the order of enqueueing. A collective lies in
    one window, unless some rank's part in it came too late to be waited for. The rows of
    `transfers` and `phases` have a column `row`, which is their operation's row or -1.
    """

    index: MemberIndex
    shapes: ShapeTable
    batch: Batch
    collective: Array  # The collectives are numbered from 0 in each window.
    pattern: Array  # Each operation's `Pattern`.
    # Across the whole trace, the window's operations and collectives are numbered from these.
    first_op: int = 0
    first_collective: int = 0
    is_last: bool = True  # No operation is known to come after it.
    # The names that the rows of `details` refer to by number.
    texts: Mapping[int, str | None] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.batch.ops)

    @property
    def ops(self) -> Ops:
        return self.batch.ops

    @property
    def details(self) -> dict[str, Columns]:
        """Return the tables other than operations and channels, such as `transfers`, by name."""
        return self.batch.details

    def max_by_member(self, values: Array) -> Array:
        """Return each member's greatest known value, or LOWEST. `values` has one for each row."""
        counts, greatest = self._n_ops_by_member, np.full(self.index.n_members, groups.LOWEST)
        greatest[counts > 0] = np.maximum.reduceat(values, (counts.cumsum() - counts)[counts > 0])
        return greatest.clip(groups.LOWEST)

    def for_each_op(self, of_member: Array) -> Array:
        """Repeat each member's value for each of its operations."""
        return np.repeat(of_member, self._n_ops_by_member)

    # The public properties below have a value for each operation.

    @cached_property
    def _n_ops_by_member(self) -> Array:
        return np.diff(
            np.searchsorted(self.ops.member, np.arange(self.index.n_members + 1, dtype="i4"))
        )

    @cached_property
    def worker(self) -> Array:
        return self.for_each_op(self.index.worker)

    @cached_property
    def comm(self) -> Array:
        return self.for_each_op(self.index.comm)

    @cached_property
    def member(self) -> Array:
        """Return `ops.member` as 64-bit integers, which grouping needs."""
        return self.ops.member.astype(np.int64)

    @cached_property
    def shape(self) -> Array:
        """Return `ops.shape` as 64-bit integers, with which NumPy looks values up faster."""
        return self.ops.shape.astype(np.int64)

    @cached_property
    def is_timed(self) -> Array:
        """Mark the operations whose start and end are both known."""
        is_timed: Array = (self.ops.start_ns != UNKNOWN) & (self.ops.duration_ns != UNKNOWN)
        return is_timed

    @cached_property
    def end_ns(self) -> Array:
        end_ns: Array = self.ops.start_ns + self.ops.duration_ns
        end_ns[~self.is_timed] = UNKNOWN
        return end_ns

    @cached_property
    def waiting_ns(self) -> Array:
        """Return the time from each operation's start until the last rank started, if known."""
        ops, collective, start_ns = self.ops, self.collective, self.ops.start_ns
        member = np.where(start_ns == UNKNOWN, UNKNOWN, self.member)
        is_alone = groups.group_min(member, collective) >= groups.group_max(member, collective)
        # In an all-to-all, a Gather or a Scatter, a rank has arrived with its first operation.
        rows = np.flatnonzero((self.pattern > Pattern.PAIR) & (start_ns != UNKNOWN))
        if len(rows):
            part, start_ns = groups.factorize(collective[rows], member[rows]), start_ns.copy()
            start_ns[rows] = groups.group_min(start_ns[rows], part)[part]
        waiting_ns: Array = groups.group_max(start_ns, collective).take(collective) - ops.start_ns
        np.minimum(np.maximum(waiting_ns, 0, out=waiting_ns), ops.duration_ns, out=waiting_ns)
        waiting_ns[~self.is_timed | is_alone.take(collective)] = UNKNOWN
        return waiting_ns

    @cached_property
    def lateness_ns(self) -> Array:
        """Return how long after the first rank of its collective each operation started, if known.

        A send and its receive have none, because the receiver may rightly have come long before.
        """
        first_ns = groups.group_min(self.ops.start_ns, self.collective)[self.collective]
        is_known = (self.waiting_ns != UNKNOWN) & (self.pattern != Pattern.PAIR)
        return np.where(is_known, self.ops.start_ns - first_ns, UNKNOWN)
