"""Reads NCCL Inspector's JSON lines, which have a record for each operation that finished.

Up to format v4.2, each record has a `header` that names its communicator, and `metadata` that names
its process. From v4.1, each dump of a communicator begins with a `dump_stats` record. From v4.3,
only that record has the header and the metadata, and it says how many records belong to it.

A *dump* is the set of records that Inspector writes for one communicator at one time. A `Member`
holds one rank's operations on one communicator.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nccl_prof.importers import values
from nccl_prof.importers.json_stream import records_by_line
from nccl_prof.importers.logged import LoggedProcess, Member, OpSignature
from nccl_prof.importers.problems import DamagedError
from nccl_prof.importers.registry import (
    NO_NETWORK_EVENTS,
    ONLY_FINISHED_OPERATIONS,
    Capabilities,
    Importer,
    Unchecked,
)
from nccl_prof.importers.unpacking import Log, Stream
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array
from nccl_prof.reader.tables import Timing

SOURCE = "inspector"
_NS_PER_US = 1000
_MAX_CHANNELS = 256  # This limits the work that one damaged record can cause.
_MAX_COUNT = 2**60  # A count must fit in 64 bits, whatever numbers a damaged log holds.
_RECORD_KEYS = frozenset({"coll_perf", "p2p_perf", "dump_stats", "proxy_trace"})
_Record = dict[str, Any]


def recognises(stream: Stream) -> bool:
    return bool(re.search(r'"(coll_perf|p2p_perf|inspector_output_format)', stream.head_text))


def _channels(events: list[Any]) -> list[tuple[int, int, int]]:
    """Return the channel, the start and the end of each kernel event that has valid times."""
    found = []
    for event in map(values.mapping, events[:_MAX_CHANNELS]):
        channel = values.integer(event.get("channel_id"), _MAX_CHANNELS)
        start_ns, end_ns = (
            values.scaled(event.get(f"kernel_{k}_ts"), _NS_PER_US) for k in ("start", "stop")
        )
        if channel is not None and start_ns and end_ns and start_ns <= end_ns:
            found.append((channel, start_ns, end_ns))
    return found


def _known_name(value: object) -> str | None:
    name = values.text(value)
    return None if name is None or name.lower() == "unknown" else name


def _add_operation(member: Member, prefix: str, perf: _Record, log: Log) -> None:
    """Add one record to a member. `prefix` is "coll" or "p2p", and begins most of its keys."""
    func, size = values.text(perf.get(prefix)), values.integer(perf.get(f"{prefix}_msg_size_bytes"))
    events = values.mapping(perf.get("event_trace_ts"))
    kernel_events = values.sequence(events.get("kernel_events"))
    channels, source = _channels(kernel_events), perf.get(f"{prefix}_timing_source")
    if len(channels) < len(kernel_events):
        log.dropped["of channels with no valid times"] += len(kernel_events) - len(channels)
    # For these two, Inspector logs one rank's share, and nccl-tests counts the whole buffer.
    if size and func in ("AllGather", "ReduceScatter"):
        size *= member.n_ranks
    # With no channel, Inspector times the enqueueing, which is not the operation.
    duration_us = None if source == "collective_cpu" else perf.get(f"{prefix}_exec_time_us")
    member.add(
        OpSignature(
            func, algo=_known_name(perf.get("coll_algo")), proto=_known_name(perf.get("coll_proto"))
        ),
        seq=values.integer(perf.get(f"{prefix}_sn")),
        size=size,
        peer=values.rank(perf.get("p2p_peer")),
        call_ns=values.scaled(events.get(f"{prefix}_start_ts"), _NS_PER_US) or None,
        start_ns=min((start_ns for _, start_ns, _ in channels), default=None),
        duration_ns=values.scaled(duration_us, _NS_PER_US),
        timing=Timing.GPU if source == "kernel_gpu" else Timing.HOST,
    )
    for channel in channels:
        member.add_channel(*channel)


def _count_not_logged(member: Member, is_p2p: Array, overwritten: dict[str, int]) -> int:
    """Count the operations that Inspector did not write.

    Inspector reports how many records were overwritten in its buffers. Gaps in the sequence numbers
    show most of those again, and other losses too, so the larger of the two counts is taken.
    Collectives are numbered from 0 for each function. Sends and receives share one count, from 1.
    """
    seq = member.ops["seq"]
    is_counted = ~is_p2p & (seq >= 0)
    of_func = groups.factorize(member.series()[is_counted])
    n_collectives = sum((groups.group_max(seq[is_counted], of_func) + 1).tolist())
    gaps = {
        "coll": n_collectives - int(is_counted.sum()),
        "p2p": int(seq[is_p2p].max(initial=0)) - int(is_p2p.sum()),
    }
    return min(
        sum(max(gap, overwritten.get(prefix, 0)) for prefix, gap in gaps.items()), _MAX_COUNT
    )


def _number_sends(member: Member, is_p2p: Array) -> None:
    """Renumber sends and receives by function and peer, so that they can be paired.

    Inspector numbers all of a communicator's sends and receives together, from 1. After a gap in
    those numbers, it is unknown which peer's operation is missing, so the rest get no number.
    """
    ops = member.ops
    rows = np.flatnonzero(is_p2p)[np.argsort(ops["seq"][is_p2p], kind="stable")]
    is_before_gap = np.logical_and.accumulate(ops["seq"][rows] == np.arange(1, len(rows) + 1))
    ops["seq"][rows] = np.where(is_before_gap, groups.ordinals(member.series()[rows]), UNKNOWN)


@dataclass
class _Process:
    # By communicator id and rank.
    members: dict[tuple[str, int], Member] = field(default_factory=dict)
    dump_times_ns: list[int] = field(default_factory=list)  # The first and the last.


class _Reader:
    """Sorts the records of one log, in order, into processes and their communicators."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._processes: dict[tuple[str | None, int | None], _Process] = defaultdict(_Process)
        self._overwritten: dict[Member, dict[str, int]] = defaultdict(dict)
        self._member_of_dump: Member | None = None
        self._n_left_in_dump: float = 0
        self._is_last_record_broken = False

    def _member_in_header(self, record: _Record) -> Member | None:
        """Find or create the member that a record's header names. Return None for a bad header."""
        header, metadata = (values.mapping(record.get(key)) for key in ("header", "metadata"))
        rank, n_ranks = values.rank(header.get("rank")), values.rank(header.get("n_ranks"))
        key = str(header.get("id"))
        is_id = re.fullmatch(r"0x[0-9a-fA-F]{1,16}", key)
        if not is_id or rank is None or n_ranks is None or rank >= n_ranks:
            return None
        host, pid = (
            values.text(metadata.get("hostname")),
            values.integer(metadata.get("pid"), 2**31),
        )
        process = self._processes[host, pid]
        if dumped_ns := values.scaled(metadata.get("dump_timestamp_us"), _NS_PER_US):
            process.dump_times_ns[1:] = [dumped_ns]
        if (key, rank) not in process.members:
            name, n_nodes = _known_name(header.get("comm_name")), values.rank(header.get("nnodes"))
            process.members[key, rank] = Member(key, name, rank, n_ranks, n_nodes)
        return process.members[key, rank]

    def _begin_dump(self, member: Member | None, stats: _Record) -> None:
        """Take in a `dump_stats` record: how many records follow, and how many were lost."""
        counts = [values.integer(stats.get(f"{kind}_records")) for kind in ("coll", "p2p", "proxy")]
        self._member_of_dump = member
        self._n_left_in_dump = math.inf if counts[0] is None else sum(filter(None, counts))
        if member is not None:
            for prefix in ("coll", "p2p"):
                total = values.integer(stats.get(f"{prefix}_dropped_total")) or 0
                so_far = self._overwritten[member].get(prefix, 0)
                self._overwritten[member][prefix] = max(total, so_far)

    def _next_in_dump(self) -> Member | None:
        """Return the member that a record with no header belongs to: that of the current dump.

        Once the dump has had all the records that it announced, the result is None. The next dump's
        header must then have been lost, and its records must not go to the wrong communicator.
        """
        self._n_left_in_dump -= 1
        return self._member_of_dump if self._n_left_in_dump >= 0 else None

    def read(self, record: _Record | None) -> None:
        """Take in the next record. None stands for one that is broken."""
        self._is_last_record_broken = record is None
        if record is None:
            self._next_in_dump()
            self._log.dropped["that could not be read"] += 1
            return
        has_header = "header" in record or "dump_stats" in record
        member = self._member_in_header(record) if has_header else self._next_in_dump()
        if "dump_stats" in record:
            self._begin_dump(member, values.mapping(record["dump_stats"]))
        prefix = "p2p" if "p2p_perf" in record else "coll"
        if member is None:
            self._log.dropped["with no valid header to name a communicator"] += 1
        elif perf := values.mapping(record.get(f"{prefix}_perf")):
            _add_operation(member, prefix, perf, self._log)
        elif "proxy_trace" in record:
            self._log.dropped["of proxy events, which nccl-prof does not use"] += 1
        elif "dump_stats" not in record:
            self._log.dropped["that could not be read"] += 1

    def finish(self) -> list[LoggedProcess]:
        if not self._processes:
            raise DamagedError(
                "it has no whole record of NCCL Inspector's with a header. Use the log as it was "
                "written, with each record on one line"
            )
        for process in self._processes.values():
            for member in process.members.values():
                is_p2p = np.array([kind.is_p2p for kind in member.kinds], bool)[member.ops["shape"]]
                member.n_not_logged = _count_not_logged(member, is_p2p, self._overwritten[member])
                _number_sends(member, is_p2p)
        return [
            LoggedProcess(
                SOURCE,
                {"host": host, "clock_id": host, "pid": pid},
                list(process.members.values()),
                is_cut_short=self._is_last_record_broken or self._log.stream.is_cut_short,
                times_ns=process.dump_times_ns,
            )
            for (host, pid), process in self._processes.items()
        ]


def read(log: Log) -> list[LoggedProcess]:
    reader = _Reader(log)
    for record in records_by_line(log.stream, _RECORD_KEYS):
        reader.read(record)
    return reader.finish()


_ORIGIN = "From NCCL Inspector's log."
IMPORTER = Importer(
    recognises=recognises,
    read=read,
    capabilities=Capabilities(
        origin=_ORIGIN,
        note="An NCCL Inspector log has no data types or network events, and lacks what "
        "never finished. Its channels are timed by the host, and its times cannot be checked for "
        "NCCL's misreports.",
        unchecked=(ONLY_FINISHED_OPERATIONS, NO_NETWORK_EVENTS),
    ),
    capabilities_without_channels=Capabilities(
        origin=_ORIGIN,
        note="A plain NCCL Inspector log has durations, but not when anything ran: no waiting, "
        "timeline, channels or stragglers, and no time to filter by. "
        "NCCL_INSPECTOR_DUMP_VERBOSE=1 adds those. It lacks what never finished.",
        unchecked=(
            ONLY_FINISHED_OPERATIONS,
            Unchecked(
                ("slow_channel",),
                "Slow channels: the log has no channels.",
            ),
            NO_NETWORK_EVENTS,
        ),
    ),
)
