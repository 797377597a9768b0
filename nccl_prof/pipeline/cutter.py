"""Cuts the operations that the readers hand over into windows.

A *window* holds all ranks' operations for a stretch of the job. An operation *waits* for a later
window if other ranks' parts of its collective may still come. A *member* is one rank of one
communicator. *Details* are the tables other than operations and channels, such as transfers. The
*timeline* is the common clock of all hosts.

Under MPI, each MPI rank keeps the rows of the processes that it reads. All MPI ranks share the few
columns that matching needs, and so make the same cut. The window's rows then go to the one MPI rank
that will analyse it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from nccl_base.team import Team
from nccl_prof.pipeline.matching import OpKeys, match_operations
from nccl_prof.pipeline.timeline import Timeline
from nccl_prof.pipeline.waiting import Frontier, must_wait
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import (
    UNKNOWN,
    Array,
    Columns,
    first_known,
    rows_of,
    shifted,
    sorted_by,
)
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.shapes import ShapeTable
from nccl_prof.reader.tables import Batch, MergedBatches, Ops, Runs

# These columns of the details hold points in time, which must be moved onto the timeline.
_INSTANTS = {
    "transfers": ("start_ns", "end_ns"),
    "phases": ("start_ns",),
    "launches": ("start_ns", "end_ns"),
    "proxy_states": ("at_ns",),
    "gpu_metrics": ("start_ns",),
    "pc_samples": ("at_ns",),
}


def _rows_of_their_ops(columns: Columns, ops: Ops) -> Array:
    """Return the row of `ops` that each transfer or phase belongs to, or -1."""
    number = np.where(ops.enqueued, ops.number, -1)
    rows = groups.lookup((ops.member, number), (columns["member"], columns["number"]))
    return np.where(columns["number"] > 0, rows, -1)


def _shared_keys(own: OpKeys, team: Team) -> tuple[OpKeys, Array | slice]:
    """Return all MPI ranks' keys, sorted by member, and which of those rows are this rank's."""
    if team.size == 1:
        return own, slice(None)
    everyone = team.allgather(own)
    runs = Runs.sorting([each.member for each in everyone])
    return runs.join(everyone), np.repeat(runs.source == team.rank, runs.length)


def _split(batch: MergedBatches, waits: Array) -> tuple[Batch, Batch]:
    """Split the rows into those that go now and those that wait."""
    going, waiting = batch.ops(~waits), batch.ops(waits)
    going_details, waiting_details = dict(batch.details), {}
    for table, columns in batch.details.items():
        if "number" in columns:
            has_to_wait = _rows_of_their_ops(columns, waiting) >= 0
            going_details[table] = rows_of(columns, ~has_to_wait)
            waiting_details[table] = rows_of(columns, has_to_wait)
    raw = batch.raw_channels
    return Batch(going, raw, going_details), Batch(waiting, raw, waiting_details).compacted()


def _aligned(batch: Batch, offset_ns: Array | int, index: MemberIndex, timeline: Timeline) -> Batch:
    """Put a window's rows on the timeline, and link the details to their operations.

    `offset_ns` moves an operation and its channels by one amount, so durations do not change.
    """
    ops, details = batch.ops, {}
    for table, unsorted in batch.details.items():
        columns = details[table] = dict(
            sorted_by(unsorted, "worker" if "worker" in unsorted else "transfer")
        )
        if "number" in columns:
            columns["row"] = _rows_of_their_ops(columns, ops)
        if table in _INSTANTS and timeline.latest is not None:
            by_ns = timeline.offsets_ns(columns["worker"], columns[_INSTANTS[table][0]])
            if table == "phases":
                by_ns = np.where(
                    columns["row"] >= 0, np.append(offset_ns, 0)[columns["row"]], by_ns
                )
            columns |= {name: shifted(columns[name], by_ns) for name in _INSTANTS[table]}
    if timeline.latest is not None:
        ops = replace(
            ops,
            call_ns=shifted(
                ops.call_ns, timeline.offsets_ns(index.worker.take(ops.member), ops.call_ns)
            ),
            start_ns=shifted(ops.start_ns, offset_ns),
            channel_offset_ns=shifted(ops.channel_offset_ns, offset_ns),
        )
    return Batch(ops, batch.raw_channels, details)


@dataclass(frozen=True)
class Cutter:
    """Holds what one cut leaves for the next. A cut changes nothing, and returns a new cutter."""

    index: MemberIndex
    shapes: ShapeTable
    texts: Mapping[int, str | None]
    team: Team
    timeline: Timeline
    backlog: Batch  # This rank's rows that are waiting.
    n_waiting: Array  # How many operations of each member are waiting, on any rank.
    n_ops: int = 0  # These two count what the windows so far have held.
    n_collectives: int = 0
    n_hurried: int = 0  # Operations that should have waited, but went early to bound memory.

    @classmethod
    def first(
        cls,
        index: MemberIndex,
        shapes: ShapeTable,
        texts: Mapping[int, str | None],
        team: Team,
        timeline: Timeline,
    ) -> "Cutter":
        zeros = np.zeros(index.n_members, np.int64)
        return cls(index, shapes, texts, team, timeline, Batch.empty(), zeros)

    def cut(
        self,
        batches: list[Batch],
        frontier_on: Callable[[Timeline, int], Frontier] | None,
        owner: int,
        refit: bool = True,
    ) -> tuple["Cutter", Window | None]:
        """Add the batches to the backlog, and make a window on the MPI rank `owner`.

        Return the next cutter and the window. On the other MPI ranks the window is None.

        `frontier_on` says how far the processes have been read. It is given the new timeline and
        the number of new operations. If it is None, no operation waits. Without `refit`, the clocks
        are aligned only if they never have been.

        This empties `batches`, so that their memory is freed early.
        """
        index, team = self.index, self.team
        merged = MergedBatches([self.backlog, *batches])
        batches.clear()
        keys, is_own = _shared_keys(merged.columns(OpKeys), team)

        matches, timeline = match_operations(keys, index, self.shapes), self.timeline
        if refit or timeline.latest is None:
            timeline = timeline.refitted(keys, matches, self.shapes)
        time_ns = first_known(keys.start_ns, keys.call_ns)
        offset_ns = timeline.offsets_ns(index.worker.take(keys.member), time_ns)
        waits, n_hurried = np.zeros(len(keys), bool), 0
        if frontier_on is not None and len(keys):
            frontier = frontier_on(timeline, len(keys) - int(self.n_waiting.sum()))
            is_timed = (keys.start_ns != UNKNOWN) & (keys.duration_ns != UNKNOWN)
            time_ns = time_ns + offset_ns
            np.add(time_ns, keys.duration_ns, out=time_ns, where=is_timed)
            waits, n_hurried = must_wait(keys, matches, time_ns, index, self.shapes, frontier)

        goes, n_waiting = ~waits, np.bincount(keys.member[waits], minlength=index.n_members)
        collective, pattern = groups.factorize(matches.collective[goes]), matches.pattern[goes]
        del keys, matches, time_ns  # This is where memory peaks in a large job.
        batch, backlog = _split(merged, waits[is_own])
        del merged
        after = replace(
            self,
            timeline=timeline,
            backlog=backlog,
            n_waiting=n_waiting,
            n_ops=self.n_ops + len(collective),
            n_collectives=self.n_collectives + groups.n_groups(collective),
            n_hurried=self.n_hurried + n_hurried,
        )
        if team.size > 1:
            if not (parts := team.gather(batch.compacted(), owner)):
                return after, None
            batch = MergedBatches(parts).whole()
        offset_ns = offset_ns if isinstance(offset_ns, int) else offset_ns[goes]
        return after, Window(
            index,
            self.shapes,
            _aligned(batch, offset_ns, index, timeline),
            collective,
            pattern,
            self.n_ops,
            self.n_collectives,
            frontier_on is None,
            self.texts,
        )
