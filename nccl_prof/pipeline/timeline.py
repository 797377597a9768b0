"""Keeps all hosts on one timeline, from one window to the next.

The *timeline* is the trace's common clock. A *window* holds all ranks' operations for a stretch of
the job. A *worker* is one rank of the job, and a *member* is one worker in one communicator.

Each clock's correction is a straight line, fitted to the ends of collectives (see `alignment`).
Each window corrects the line that the windows before it found. So a host that shares no collective
with another for a while keeps its last correction.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nccl_prof.pipeline.alignment import Aligned, Alignment, Ends, align
from nccl_prof.pipeline.matching import Matches, OpKeys, Pattern
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.metadata import TraceMetadata
from nccl_prof.reader.shapes import ShapeTable
from nccl_prof.reader.survey import Survey

# Only sends of at least this size are used, since a smaller one may end before its receive starts.
_MIN_SEND_BYTES = 1 << 20
# A fit uses at most this many collectives of one communicator.
_MAX_PER_COMM = 400


@dataclass(frozen=True)
class _SampleSize:
    """Says how many collectives of each communicator a fit uses. A large job uses fewer."""

    n_ends: int  # About this many in all, counting each rank of a collective.
    min_per_comm: int
    min_ends_to_split: int  # So many of a worker's ends must show that it has a clock of its own.


_FIRST_FIT = _SampleSize(200_000, 50, 1)
# A later fit only corrects a line that is nearly right.
_LATER_FIT = _SampleSize(4_000, 6, 20)


def _sample_ends(
    ops: OpKeys, matches: Matches, index: MemberIndex, shapes: ShapeTable, size: _SampleSize
) -> Ends:
    """Pick evenly spread collectives to fit the clocks to."""
    is_strict = shapes.waits_for_all.take(ops.shape) | (matches.pattern == Pattern.ALL_TO_ALL)
    is_large = (matches.pattern != Pattern.COLLECTIVE) & (ops.bytes >= _MIN_SEND_BYTES)
    is_usable = (ops.start_ns != UNKNOWN) & (ops.duration_ns != UNKNOWN) & (is_strict | is_large)
    member = groups.group_max(np.where(is_usable, ops.member, -1), matches.collective)
    usable = np.flatnonzero(member >= 0)
    comm = index.comm[member[usable]]
    per_comm = np.clip(size.n_ends // max(index.n_members, 1), size.min_per_comm, _MAX_PER_COMM)
    strides = -(-np.bincount(comm)[comm] // per_comm)
    is_chosen = np.zeros(len(member), bool)
    is_chosen[usable] = groups.ordinals(comm) % strides == 0
    rows = np.flatnonzero(is_chosen.take(matches.collective) & is_usable)
    collective, start_ns = groups.factorize(matches.collective[rows]), ops.start_ns[rows]
    part = groups.factorize(collective, ops.member[rows])
    return Ends(
        collective=groups.group_max(collective, part),
        worker=index.worker[groups.group_max(ops.member[rows], part)],
        start_ns=groups.group_min(start_ns, part),
        end_ns=groups.group_max(start_ns + ops.duration_ns[rows], part),
        is_strict=groups.group_any(is_strict[rows], part),
    )


def _move(rows: Sequence[Any], column: str, workers: Sequence[int], alignment: Alignment) -> None:
    """Align one column of a small table in place. `workers` has a value for each row."""
    times_ns = [getattr(row, column) for row in rows]
    known_ns = np.array([time_ns or 0 for time_ns in times_ns], np.int64)
    moved_ns = known_ns + alignment.offsets_ns(np.array(workers, np.int64), known_ns)
    for row, old_ns, new_ns in zip(rows, times_ns, moved_ns.tolist(), strict=True):
        setattr(row, column, None if old_ns is None else new_ns)


@dataclass(frozen=True)
class Timeline:
    """Converts each worker's times to the common clock. A new fit returns a new timeline."""

    index: MemberIndex
    started_ns: Array  # When each member was made, before any alignment.
    clock: Array  # The number of each worker's clock.
    error_ns: Array  # This is NaN for a worker that nothing joins to the first one.
    has_seen_ends: bool = False  # Some window has had collectives that a fit can use.
    # These are the first fit and the latest one. Both are None until clocks have been aligned.
    first: Alignment | None = None
    latest: Alignment | None = None

    @classmethod
    def of(cls, survey: Survey, index: MemberIndex) -> "Timeline":
        """Return the timeline on which the hosts are lined up by their wall clocks alone."""
        shifts_ns = {source.process: source.to_timeline_ns for source in survey.sources}
        started_ns = [
            (member.identity.number("started_ns") or 0) + shifts_ns[member.process]
            for member in survey.member_ids
        ]
        error_ns = np.where(index.clock == 0, 0, np.nan)
        return cls(index, np.array(started_ns, np.int64), index.clock, error_ns)

    def offsets_ns(self, worker: Array, time_ns: Array) -> Array | int:
        return 0 if self.latest is None else self.latest.offsets_ns(worker, time_ns)

    def refitted(self, ops: OpKeys, matches: Matches, shapes: ShapeTable) -> "Timeline":
        """Return the timeline that fits these operations."""
        size = _LATER_FIT if self.has_seen_ends else _FIRST_FIT
        ends = _sample_ends(ops, matches, self.index, shapes, size)
        if self.latest is None:
            timeline = replace(self, has_seen_ends=self.has_seen_ends or len(ends) > 0)
            return timeline._starting_with(align(ends, self.clock, size.min_ends_to_split))
        line = self.latest.straightened()
        offsets_ns = line.offsets_ns(ends.worker, ends.end_ns)
        ends = replace(ends, start_ns=ends.start_ns + offsets_ns, end_ns=ends.end_ns + offsets_ns)
        if (found := align(ends, self.clock, size.min_ends_to_split)) is None:
            return self
        is_joined = ~np.isnan(self.error_ns[found.reference])
        error_ns = np.fmax(self.error_ns, np.where(is_joined, found.error_ns, np.nan))
        latest = found.alignment.on_top_of(line)
        return replace(self, clock=found.clock, error_ns=error_ns, latest=latest)

    def _starting_with(self, found: Aligned | None) -> "Timeline":
        """Return the timeline with its first alignment, or unchanged if none was found."""
        if found is None:
            return self
        # The timeline still begins when the first communicator was made.
        alignment, started_ns = found.alignment, self.started_ns
        origin_ns = (started_ns + alignment.offsets_ns(self.index.worker, started_ns)).min()
        offset_ns = alignment.offset_ns - (origin_ns - max(started_ns.min(), 0))
        alignment = replace(alignment, offset_ns=offset_ns)
        error_ns = np.where(found.reference == 0, found.error_ns, np.nan)
        return replace(
            self, clock=found.clock, error_ns=error_ns, first=alignment, latest=alignment
        )

    def move_metadata(self, metadata: TraceMetadata) -> None:
        """Put the metadata's times on the timeline, and add the fit's error to each worker's."""
        for row, error_ns in zip(metadata.workers, self.error_ns.tolist(), strict=True):
            row.is_aligned = not np.isnan(error_ns)
            if row.clock_error_ns is not None:
                row.clock_error_ns = (
                    row.clock_error_ns + round(error_ns) if row.is_aligned else None
                )
        if self.first is None or self.latest is None:
            return
        of_member = self.index.worker.tolist()
        of_process = groups.first_rows(self.index.process).tolist()
        _move(metadata.members, "started_ns", of_member, self.first)
        _move(metadata.members, "closed_ns", of_member, self.latest)
        _move(metadata.processes, "started_ns", of_process, self.first)
        _move(metadata.processes, "from_ns", of_process, self.first)
        _move(metadata.processes, "last_seen_ns", of_process, self.latest)
        latest = self.latest
        metadata.align_progress = lambda rows: _move(
            rows, "call_ns", [r.worker for r in rows], latest
        )
