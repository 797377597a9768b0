"""Defines the rows that the reader makes: operations, their channels, and the rarer records.

A *member* is one rank of one communicator. A *shape* holds what many operations have in common,
such as their function and data type. The *timeline* is the common clock of all hosts. The rarer
records, such as network transfers, are called *details*.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Code, Columns, Table, joined, sorted_by

_Rows = TypeVar("_Rows", bound=Table)
# A row with this key is dropped when tables are merged, which saves a copy of the other rows.
LEFT_OUT = -1


class Timing(Code):
    """Says where a time comes from. The values are those of `timing_name` in the SQL schema."""

    NONE = 0
    GPU = 1
    HOST = 2
    SUSPECT = 3
    REPAIRED = 4


class State(Code):
    UNKNOWN = 0
    DONE = 1
    RUNNING = 2
    QUEUED = 3
    ABORTED = 4  # It had not finished when its communicator was closed.


class Suspicion(Code):
    """Says why a channel's times are not those of its operation. See docs/reference/timing.md."""

    NONE = 0
    SHIFT = 1  # NCCL reported the times of an earlier operation.
    OVERRUN = 2  # NCCL reported the times of a later operation.
    INVALID = 3  # The times are impossible, such as an end before the start.
    REPAIRED_SHIFT = 4  # It was shifted, and its true times were found in a later report.


@dataclass(frozen=True)
class Ops(Table):
    """Has a row for each operation. docs/reference/tables.md describes the public columns."""

    member: Array
    shape: Array
    number: Array  # A call that NCCL has not enqueued has the number of the operation before it.
    position: Array  # How many operations come before it in its kernel.
    seq: Array
    peer: Array  # The peer of a send or a receive, or the root of a collective.
    bytes: Array
    step: Array
    user_tag: Array  # This is 0 if it has none.
    call_ns: Array
    start_ns: Array
    duration_ns: Array
    timing: Array
    state: Array
    enqueued: Array
    n_channels: Array
    n_channels_left_out: Array  # So many of its channels did not count toward its time.
    lowest_channel: Array
    end_spread_ns: Array  # From the end of its first channel to that of its last.
    first_channel: Array  # The row of `RawChannels` at which its channels begin.
    channel_offset_ns: Array  # Adding this puts those rows on the timeline. It may be UNKNOWN.
    channel_timing: Array  # The `Timing` of those of them that are trusted.

    @property
    def has_ended(self) -> Array:
        """Mark the operations that are not known to be queued or running."""
        has_ended: Array = (self.state != State.RUNNING) & (self.state != State.QUEUED)
        return has_ended

    @classmethod
    def of(cls, **columns: Array) -> "Ops":
        """Make a table, with each column converted to its stored type."""
        return cls(
            **{n: c.astype(_OP_TYPES.get(n, np.int64), copy=False) for n, c in columns.items()}
        )


_OP_TYPES = {
    **dict.fromkeys(("member", "shape", "position", "peer", "end_spread_ns"), np.int32),
    **dict.fromkeys(("n_channels", "n_channels_left_out", "first_channel"), np.int32),
    **dict.fromkeys(("timing", "state", "lowest_channel", "channel_timing"), np.uint8),
    "enqueued": np.bool_,
}


@dataclass(frozen=True)
class RawChannels(Table):
    """Has a row for each channel, on the channels' own clock.

    Most analyses never look at channels, so they stay in this form until one asks for `Channels`.
    """

    start: Array
    end: Array  # This is UNKNOWN while the channel is open.
    channel: Array
    suspicion: Array


@dataclass(frozen=True)
class Channels(Table):
    """Has a row for each channel of some operations, on the trace's timeline."""

    row: Array  # Its operation's row.
    channel: Array
    start_ns: Array
    duration_ns: Array
    timing: Array
    suspicion: Array

    @property
    def is_trusted(self) -> Array:
        is_trusted: Array = (self.timing != Timing.NONE) & (self.timing != Timing.SUSPECT)
        return is_trusted


@dataclass(frozen=True)
class Runs(Table):
    """Says how to join tables: each run is `length` rows from row `first` of table `source`."""

    source: Array
    first: Array
    length: Array

    @classmethod
    def sorting(cls, keys: Sequence[Array]) -> "Runs":
        """Return the runs that sort all rows by a key. Rows with equal keys keep their order.

        Rows whose key is LEFT_OUT are in no run.
        """
        runs = []
        for number, key in enumerate(keys):
            first = groups.run_starts(key)
            source, length = np.full(len(first), number), np.diff(first, append=len(key))
            runs.append({"key": key[first], "source": source, "first": first, "length": length})
        key, source, first, length = sorted_by(joined(runs), "key").values()
        return cls(source, first, length).take(key != LEFT_OUT)

    def keeping(self, is_kept: Array) -> "Runs":
        """Return the runs that give only some of the joined rows. `is_kept` marks those."""
        starts = self.length.cumsum() - self.length
        is_cut = groups.begins_run(is_kept)
        is_cut[starts] = True
        cuts = np.flatnonzero(is_cut)
        cuts, length = cuts[is_kept[cuts]], np.diff(cuts, append=len(is_kept))[is_kept[cuts]]
        run = np.searchsorted(starts, cuts, "right") - 1
        return Runs(self.source[run], self.first[run] + cuts - starts[run], length)

    def join(self, tables: Sequence[_Rows]) -> _Rows:
        return tables[0].from_runs(tables, self.source, self.first, self.length)


@dataclass(frozen=True)
class Batch:
    """Holds some operations, with their channels and the rarer records that came with them."""

    ops: Ops
    # `ops.first_channel` counts rows as if these were one table. They are not joined, since most of
    # their rows are never looked at.
    raw_channels: list[RawChannels]
    # These are by the name of their SQL table. A table with no rows may be missing.
    details: dict[str, Columns] = field(default_factory=dict)

    @classmethod
    def empty(cls) -> "Batch":
        times, codes = np.empty(0, np.int64), np.empty(0, np.uint8)
        ops = Ops.of(**dict.fromkeys(Ops.names(), times))
        return cls(ops, [RawChannels(times, times, codes, codes)])

    def _raw_channels_of(self, rows: Array | slice) -> RawChannels:
        """Copy the channels of the operations in these rows into one table."""
        first, length = self.ops.first_channel[rows], self.ops.n_channels[rows].astype(np.int64)
        starts = np.cumsum([0, *map(len, self.raw_channels[:-1])])
        source = np.searchsorted(starts, first, "right") - 1
        # Operations whose channels follow one another make one run.
        begins = groups.run_starts(source, first - (length.cumsum() - length))
        source, length = source[begins], np.add.reduceat(length, begins)
        first = first[begins] - starts[source]
        return RawChannels.from_runs(self.raw_channels, source, first, length)

    def compacted(self) -> "Batch":
        """Return the batch without the channels of operations that it no longer has."""
        counts, channels = self.ops.n_channels, [self._raw_channels_of(slice(None))]
        first_channel = (counts.cumsum() - counts).astype(np.int32)
        return Batch(replace(self.ops, first_channel=first_channel), channels, self.details)

    def channels_of(self, rows: Array) -> Channels:
        """Return the channels of the operations in these rows."""
        counts, raw = self.ops.n_channels[rows], self._raw_channels_of(rows)
        offset_ns = np.repeat(self.ops.channel_offset_ns[rows], counts)
        start_ns, duration_ns = raw.start + offset_ns, raw.end - raw.start
        timing = np.repeat(self.ops.channel_timing[rows], counts)
        is_open, is_invalid = raw.end == UNKNOWN, raw.suspicion == Suspicion.INVALID
        start_ns[is_invalid | (offset_ns == UNKNOWN)] = UNKNOWN
        duration_ns[is_invalid | is_open] = UNKNOWN
        timing[is_open] = Timing.NONE
        timing[raw.suspicion != Suspicion.NONE] = Timing.SUSPECT
        timing[raw.suspicion == Suspicion.REPAIRED_SHIFT] = Timing.REPAIRED
        row = np.repeat(rows, counts)
        return Channels(row, raw.channel, start_ns, duration_ns, timing, raw.suspicion)


class MergedBatches:
    """Joins batches, with the operations sorted by member. Each member's keep their order.

    It copies only the rows and the columns that are asked for.
    """

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._ops: list[Ops] = []
        n_channels = 0
        details: dict[str, list[Columns]] = {}
        for batch in batches:
            first_channel = batch.ops.first_channel + np.int32(n_channels)
            self._ops.append(replace(batch.ops, first_channel=first_channel))
            n_channels += sum(map(len, batch.raw_channels))
            for table, columns in batch.details.items():
                details.setdefault(table, []).append(columns)
        self._runs = Runs.sorting([each.member for each in self._ops])
        self.raw_channels = [part for batch in batches for part in batch.raw_channels]
        self.details = {table: joined(parts) for table, parts in details.items()}

    def columns(self, table: type[_Rows]) -> _Rows:
        """Return those columns of `Ops` that another kind of table has."""
        names = table.names()
        return self._runs.join([table(*(getattr(ops, n) for n in names)) for ops in self._ops])

    def ops(self, is_wanted: Array) -> Ops:
        """Return the operations that `is_wanted` marks. It has a value for each merged row."""
        return self._runs.keeping(is_wanted).join(self._ops)

    def whole(self) -> Batch:
        return Batch(self._runs.join(self._ops), self.raw_channels, self.details)
