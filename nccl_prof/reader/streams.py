"""Reads one process's files, a piece at a time, and describes what they have said so far.

A *stream* is one process's series of files, and a *segment* is a piece of a file that can be read
alone. A segment consists of checksummed *blocks*. A *heartbeat* is a block that the plugin writes
each second, and at exit. A *reserve* is a file in which the plugin keeps its counters while the
disk is full.

A *part* is one file, from the place where reading begins. A *shape* is a set of attributes that
many operations share, such as function, type and algorithm.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from nccl_prof import _format
from nccl_prof.reader import files
from nccl_prof.reader.columns import UNKNOWN, Columns
from nccl_prof.reader.fields import MAX_SANE_VALUE, Fields
from nccl_prof.reader.files import MAX_SEGMENT_BYTES, Part
from nccl_prof.reader.shapes import Shape

# These are bits of the mask of events that the plugin asked NCCL for.
KERNEL_CHANNELS = 1 << 6
NETWORK_STEPS = 1 << 4
# A read takes this much more than is wanted, so that the last block that it needs is whole.
_FIRST_MARGIN_BYTES = 4 << 10
_SURVEY_BYTES = 1 << 20
# A run of zeros in a growing file may be data that NFS does not show yet.
_ZEROS = bytes(16)


class ContextTotals(NamedTuple):
    """Holds what the decoder has counted for one context. A pair is operations, then channels."""

    has_events: bool = False  # This is set even if the decoder skipped the events.
    counters_segment: int = 0  # The segment with its latest counters.
    n_read: tuple[int, int] = (0, 0)
    n_held: tuple[int, int] = (0, 0)  # These are still in the decoder.
    missing: tuple[int, int] = (0, 0)  # The plugin wrote these, and they were not read.
    missing_before: tuple[int, int] = (0, 0)  # Those of `missing` that precede the first segment.
    stray_ends: int = 0  # Ends of channels whose start is missing.
    orphan_channels: int = 0  # Channels whose operation is missing.
    # Calls whose own record is missing, but whose operation was read or was filtered out. They are
    # subtracted from the losses.
    recovered_calls: int = 0
    largest_peer: int = 0
    latest_call_ns: int = UNKNOWN


@dataclass(frozen=True)
class ImportedRows:
    """Holds one member's rows from another tool's log, which need no decoding or timing."""

    ops: Columns
    channels: Columns
    shapes: list[Shape]
    n_not_logged: int  # The number of operations that the log shows it has left out.


@dataclass(eq=False, slots=True)
class Context:
    """Describes what one rank recorded on one communicator.

    Context number 0 has the records that belong to the process as a whole.
    """

    process: "Process"
    number: int
    identity: Fields  # Its latest `comm` block, which names the communicator, the rank and the GPU.
    counters: Fields  # Its latest `counters` block, which says what was written and what was lost.
    totals: ContextTotals = field(default_factory=ContextTotals)
    imported: ImportedRows | None = None
    world_ranks: list[int] | None = None  # Of the whole communicator, if a log lists them.
    # These are from `identity`. A large job looks them up millions of times.
    comm_id: int | None = field(init=False)
    rank: int | None = field(init=False)
    n_ranks: int | None = field(init=False)  # Before ABI v4, NCCL does not give it.

    def __post_init__(self) -> None:
        # `token` reads any 64-bit id. `small` gives None unless the value is from 0 to 2^31 - 1.
        self.comm_id, self.rank = self.identity.token("comm_id"), self.identity.small("rank")
        self.n_ranks = self.identity.small("n_ranks")

    @property
    def has_kernel_channels(self) -> bool:
        return bool(self.identity.count("mask") & KERNEL_CHANNELS)

    @property
    def has_network(self) -> bool:
        return bool(self.identity.count("mask") & NETWORK_STEPS)


@dataclass(eq=False)
class Process:
    """Describes one process, as far as its files have been read."""

    first: Fields  # The `process` block of the first segment that was read.
    last: Fields  # That of the last segment.
    heartbeat: Fields  # The latest one.
    last_write_ns: int
    damaged_bytes: int = 0
    gaps: int = 0  # The places where something between two segments is missing.
    cut_short: bool = False  # The last block is incomplete.
    skipped_start: bool = False  # The reader chose to start part-way through.
    skipped_middle: bool = False  # It chose to leave out a stretch before the end.
    contexts: list[Context] = field(default_factory=list)

    @cached_property
    def members(self) -> list[Context]:
        """Return the contexts whose communicator is known."""
        return [c for c in self.contexts if c.comm_id is not None and c.rank is not None]

    @property
    def unix_offset_ns(self) -> int:
        """Return what to add to the host's own clock to get the wall clock, at the start."""
        return self.first.count("unix_ns") - (self.first.number("begin_ns") or 0)

    @property
    def last_unix_offset_ns(self) -> int:
        """Return the same offset at the last heartbeat. NTP may have moved it since the start."""
        unix_ns, now_ns = self.heartbeat.count("unix_ns"), self.heartbeat.number("now_ns")
        return unix_ns - now_ns if unix_ns and now_ns is not None else self.unix_offset_ns

    @property
    def origin(self) -> str:
        """Return what made the records: "nccl", a simulation, a tape's replay or another tool."""
        # A live simulation calls the plugin just as NCCL does, so only its id differs.
        kind = (self.first.text("run_id") or "").partition(":")[0]
        return self.first.text("source") or (kind if kind in ("live-cpu", "live-gpu") else "nccl")

    @property
    def started_ns(self) -> int:
        return self.first.number("started_ns") or 0

    @property
    def exited(self) -> bool:
        return bool(self.heartbeat.count("exited"))


@dataclass(frozen=True)
class Stream:
    """Lists the parts of one process's files that are to be read."""

    parts: list[Part]
    skipped_start: bool = False
    skipped_middle: bool = False

    @property
    def n_bytes(self) -> int:
        return sum(part.size - part.start for part in self.parts)


class StreamReader:
    """Feeds a stream's bytes to a decoder. It can stop after any record, and resume later.

    With no `shapes`, the decoder skips the events. The last file of a live stream may still grow,
    so an unfinished block at its end is waited for, and not counted as damage.
    """

    def __init__(
        self,
        stream: Stream,
        shapes: _format.Interner | None,
        is_live: bool = False,
        max_ahead_bytes: int = 0,
    ) -> None:
        self.decoder = _format.StreamDecoder(shapes)
        self._stream, self._is_live = stream, is_live
        self._parts: list[Part] = []  # Those that are still to be read, from `_offset` on.
        self._offset = 0
        self._margin = _FIRST_MARGIN_BYTES
        self._seen_until = 0  # Up to here, the first part holds no whole block that is unread.
        self._reserve: Part | None = None
        # Bytes that were read and not used up are kept if there is room, and else read again.
        self._ahead, self._max_ahead_bytes = b"", max_ahead_bytes
        self.n_unread_bytes = 0
        self.extend(stream.parts)

    def extend(self, parts: Sequence[Part]) -> None:
        """Add files that are new or have grown."""
        for part in parts:
            known = [index for index, old in enumerate(self._parts) if old.path == part.path]
            if self._is_live and part.is_reserve:
                # If the disk gets room again, the plugin appends a real segment with the same
                # number as the reserve's. The decoder skips a number that it has seen, so it must
                # not see the reserve. `describe` reads that separately.
                self._reserve = part
            elif self._is_live and known:
                self._parts[known[0]] = replace(self._parts[known[0]], size=part.size)
            else:
                self._offset = self._offset if self._parts else part.start
                self._parts.append(part)
        self._count_unread()

    def is_reading(self, path: Path) -> bool:
        """Tell whether a file's end has yet to be reached, so that it may still be extended."""
        return any(part.path == path for part in self._parts)

    def _count_unread(self) -> None:
        self.n_unread_bytes = 0
        if self._parts:
            first, *others = self._parts
            position = self._offset + self.decoder.block_progress
            may_grow = self._is_live and not others
            position = max(position, self._seen_until) if may_grow else position
            # A file that cannot grow counts for a byte at least, because it must still be ended.
            self.n_unread_bytes = max(first.size - position, 0 if may_grow else 1)
            self.n_unread_bytes += sum(part.size - part.start for part in others)

    @property
    def has_ended(self) -> bool:
        """Tell whether all records have been read, and no more will be written."""
        if self.n_unread_bytes:
            return False
        return not self._is_live or bool(Fields(self.decoder.heartbeat).count("exited"))

    def read(self, n_bytes: int) -> None:
        """Decode about `n_bytes` more bytes. Where it stops depends only on the files."""
        while n_bytes > 0 and self.n_unread_bytes:
            n_bytes -= self._read_from_first_part(n_bytes)
            self._count_unread()

    def _read_from_first_part(self, n_bytes: int) -> int:
        """Decode some bytes of the first file that is left, and return how many.

        The decoder may stop inside a long block. That block does not count as `used`, so `_offset`
        stays at its start, and it is passed in again. `block_progress` is the number of its bytes
        that are already decoded.
        """
        part, progress = self._parts[0], self.decoder.block_progress
        size = min(n_bytes + self._margin, part.size - self._offset)
        data = self._ahead
        if len(data) < size:
            data += files.read_bytes(part.path, self._offset + len(data), size - len(data))
        # A file is shorter than it was if the disk cap has evicted it since.
        is_at_end = self._offset + len(data) >= part.size or len(data) < size
        may_grow = self._is_live and len(self._parts) == 1
        try:
            # The second argument says that the file ends here, so that the decoder gives up on
            # what it cannot decode, and does not wait for more.
            used = self.decoder.read(data, is_at_end and not may_grow, n_bytes)
            is_stuck = used == 0 and self.decoder.block_progress == progress
            if is_stuck and not is_at_end and self._margin >= MAX_SEGMENT_BYTES:
                used = self.decoder.read(data, True, len(data))  # All of this is damage.
        except _format.NewerFormatError as version:
            raise files.newer_format(part.path, version) from None
        self._offset += used
        self._ahead = data[used:]
        # On NFS a live file may show zeros for a while, so those must be read again.
        if len(self._ahead) > self._max_ahead_bytes or (self._is_live and _ZEROS in self._ahead):
            self._ahead = b""
        n_decoded = used + self.decoder.block_progress - progress
        if is_at_end and may_grow and n_decoded < n_bytes:
            self._seen_until = part.size  # Wait for the file to grow.
        elif is_at_end and not may_grow and used == len(data):
            del self._parts[0]  # This file is finished.
            self._offset, self._seen_until = self._parts[0].start if self._parts else 0, 0
        elif n_decoded < n_bytes:
            # The next block did not fit in what was read.
            self._margin = min(4 * self._margin, MAX_SEGMENT_BYTES)
        return n_decoded

    def describe(self) -> Process:
        """Return what the blocks so far say of the process and its contexts."""
        decoder, stream = self.decoder, self._stream
        first_block, last_block = decoder.first_process, decoder.last_process
        first = Fields(first_block) or stream.parts[0].process
        process = Process(
            first=first,
            last=first if last_block == first_block else Fields(last_block) or first,
            heartbeat=Fields(decoder.heartbeat),
            last_write_ns=decoder.last_write_ns * (abs(decoder.last_write_ns) < MAX_SANE_VALUE),
            damaged_bytes=decoder.damaged_bytes,
            gaps=max(decoder.gaps - stream.skipped_middle, 0),
            cut_short=decoder.cut_short,
            skipped_start=stream.skipped_start,
            skipped_middle=stream.skipped_middle,
        )
        process.contexts = [
            Context(
                process, number, Fields(identity), Fields(counters), ContextTotals._make(totals)
            )
            for number, identity, counters, totals in decoder.describe_contexts()
        ]
        reserve = self._reserve
        if reserve and reserve.process.count("segment") > process.last.count("segment"):
            _update_from_reserve(process, describe(Stream([reserve])))
        return process


def _update_from_reserve(process: Process, reserve: Process) -> None:
    """Take the heartbeat and the counters from the segment that is written while a disk is full."""
    process.heartbeat = reserve.heartbeat or process.heartbeat
    process.last_write_ns = max(process.last_write_ns, reserve.last_write_ns)
    counters = {context.number: context.counters for context in reserve.contexts}
    for context in process.contexts:
        context.counters = counters.get(context.number) or context.counters


def describe(stream: Stream, with_events: bool = False, is_live: bool = False) -> Process:
    """Read a whole stream, and return what it says of the process, without keeping any event.

    The events are decoded only if `with_events` is set. The totals then include them.
    """
    reader = StreamReader(stream, _format.Interner() if with_events else None, is_live)
    while reader.n_unread_bytes:
        reader.read(_SURVEY_BYTES)
        reader.decoder.discard_records()
    return reader.describe()
