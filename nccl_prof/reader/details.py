"""Makes rows for the events that NCCL_PROF_EVENTS adds: network, phases, launches, proxy and GPU.

A record that needs a later one, such as a start without its end, is held until that has come.
Rows that belong to an operation name it by `member` and `number`.

A *worker* is one rank of the job, and a *member* is one worker in one communicator. A *source* is
one recorded process. A *context* holds a process's records for one rank of one communicator.
Context 0 holds those of the process as a whole. A *relayed* transfer is one that a process carried
for another, as with PXN. "This rank" is the MPI rank of the reader, and not a rank of the job.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from nccl_prof import _format
from nccl_prof.reader import groups, transfers
from nccl_prof.reader.columns import (
    UNKNOWN,
    Array,
    Columns,
    first_known,
    joined,
    n_rows,
    rows_of,
    shifted,
)
from nccl_prof.reader.fields import decode, sane
from nccl_prof.reader.gpu_samples import SampleUnpacker
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.survey import Source, Survey

# Every record is given these columns, which say whose it is. A missing member is -1.
_OWNER_COLUMNS = ("source", "context", "member", "worker", "comm", "abi", "to_timeline_ns")
# Context 0 has no ABI version of its own. Only NCCL releases with this one or later use it.
_ABI_OF_CONTEXT_0 = 4
# A phase that seems to last longer is garbage.
_MAX_PHASE_TICKS = 2**56 // 100


def _columns(kind: str, values: Array) -> Columns:
    """Split a flat array of one kind's records into columns. `text` is a text's index, or -1."""
    names = [*_format.DETAIL_COLUMNS[kind].split(), "text"]
    return dict(zip(names, values.reshape(-1, len(names)).T, strict=True))


def _no_records(kind: str) -> Columns:
    no_values = np.empty(0, np.int64)
    return _columns(kind, no_values) | dict.fromkeys(_OWNER_COLUMNS, no_values)


def _ends_of(starts: Columns, ends: Columns, column: str) -> Array:
    """Return a column of the end record that belongs to each start record, or UNKNOWN."""
    names = ("source", "context", "id")
    rows = groups.lookup([ends[name] for name in names], [starts[name] for name in names])
    values: Array = np.append(ends[column], UNKNOWN)[rows]
    return values


class DetailReader:
    """Collects these records from the decoders of this rank's processes, and makes their rows."""

    def __init__(self, survey: Survey, index: MemberIndex) -> None:
        self.texts: dict[int, str | None] = {}
        self.unpackers: dict[Source, SampleUnpacker] = {}
        self._survey, self._index = survey, index
        self._owners: dict[Source, dict[int, tuple[int, ...]]] = {}
        self._held: dict[str, list[Columns]] = defaultdict(list)  # By the kind of record.
        self._samples: dict[str, list[Columns]] = defaultdict(list)  # By table.

    def _text_id(self, text: str | None) -> int:
        """Add a name to `texts`, and return its number. That is a hash, so all MPI ranks agree."""
        digest = hashlib.blake2b(ascii(text).encode(), digest_size=7).digest()
        self.texts[number := int.from_bytes(digest, "little")] = text
        return number

    def _owner(self, source: Source, context: int) -> tuple[int, ...]:
        """Return the values of `_OWNER_COLUMNS` for one context."""
        if source not in self._owners:
            self._owners[source] = {
                each.number: (at.member, at.worker, at.comm, each.identity.count("abi"))
                for each in source.process.members
                for at in [self._survey.member_ids[each]]
            }
        nobody = (-1, source.workers[0], UNKNOWN, _ABI_OF_CONTEXT_0)
        found = self._owners[source].get(context, nobody)
        return (source.number, context, *found, source.to_timeline_ns)

    def _unpacker(self, source: Source) -> SampleUnpacker:
        if source not in self.unpackers:
            on_device = {self._index.device[worker]: worker for worker in reversed(source.workers)}
            self.unpackers[source] = SampleUnpacker(
                lambda device: on_device.get(device, source.workers[0]),
                self._text_id,
                source.to_timeline_ns,
            )
        return self.unpackers[source]

    def take_from(self, source: Source, decoder: _format.StreamDecoder) -> None:
        """Move the records that a process's decoder has collected into this reader."""
        for context, by_kind, texts in decoder.take_details():
            owner = self._owner(source, context)
            for kind, values in by_kind.items():
                records = _columns(kind, sane(values) if kind == "transfer" else values)
                if kind == "gpu_samples":
                    self._samples["gpu_metrics"] += self._unpacker(source).metrics(records, texts)
                elif kind == "pc_samples":
                    self._samples["pc_samples"] += self._unpacker(source).pc_samples(records, texts)
                else:
                    self._hold(kind, records, owner, texts)

    def _hold(
        self, kind: str, records: Columns, owner: tuple[int, ...], texts: list[bytes]
    ) -> None:
        """Add the owner's columns to one context's records, and keep them for `finished_rows`."""
        owners = np.tile(np.array(owner)[:, None], n_rows(records))
        records |= dict(zip(_OWNER_COLUMNS, owners, strict=True))
        if kind in ("phase_start", "launch_start"):
            records["end"] = np.full(n_rows(records), UNKNOWN)
        if kind == "phase_start":
            used, of_row = np.unique(records["text"], return_inverse=True)
            names = [decode(texts[at]) if at >= 0 else None for at in used]
            records["text"] = np.array([self._text_id(name) for name in names])[of_row]
        if kind == "transfer":
            records["transfer"] = transfers.transfer_numbers(records["source"], records["id"])
            records["end_ns"] = np.where(records["end_ns"] == 0, UNKNOWN, records["end_ns"])
            kind = "relayed" if records["context"][0] == 0 else kind
        self._held[kind].append(records)

    def _all(self, kind: str) -> Columns:
        """Return all the held records of one kind as one table."""
        if self._held[kind]:
            self._held[kind] = [joined(self._held[kind])]
        return self._held[kind][0] if self._held[kind] else _no_records(kind)

    def take_relayed(self) -> list[Columns]:
        """Remove and return the transfers that this rank's processes carried for others."""
        return self._held.pop("relayed", [])

    def add_relayed(self, records: Columns, latest_op: Callable[[int], int]) -> None:
        """Keep those of all ranks' relayed transfers that belong to this rank's processes.

        `latest_op` gives the number of the last operation that was read for a member.
        """
        index, member = self._index, transfers.find_owners(self._survey, records)
        is_owned = member >= 0
        worker = np.where(is_owned, np.append(index.worker, 0)[member], records["worker"])
        comm = np.append(index.comm, UNKNOWN)[member]
        records = records | {"member": member, "worker": worker, "comm": comm}
        own = [source.number for source in self._survey.streams]
        records = rows_of(records, np.isin(index.process[worker], own))
        members, of_row = np.unique(records["member"], return_inverse=True)
        near = np.array([latest_op(m) if m >= 0 else 0 for m in members.tolist()], np.int64)[of_row]
        # A relayed record has only the low 32 bits of its operation's number. Take the number with
        # those bits that is nearest to the member's latest operation.
        records["op"] = near + (records["op"] - near).astype(np.int32)
        self._held["transfer"].append(records)

    def stand_in_channels(
        self, members: Array, released_op: Array
    ) -> Iterator[tuple[int, Columns]]:
        """Make channels from transfers, for those `members` that record no kernel channels.

        This yields each member with its channels, so that its operations can still be timed.
        Operations up to the member's `released_op` have been handed over, and are skipped.
        """
        lacking = members[~self._index.has_channels[members]]
        if len(lacking) and self._held["transfer"]:
            records = self._all("transfer")
            records = transfers.latest_records(
                rows_of(records, np.isin(records["member"], lacking))
            )
            is_held = records["op"] > released_op[records["member"]]
            yield from transfers.stand_in_channels(rows_of(records, is_held))

    def finished_rows(
        self,
        released_op: Array,
        has_ended: Array,
        clocks: Mapping[int, _format.WorkerRecords],
        keep: bool,
    ) -> dict[str, Columns]:
        """Return the rows that no later record can change, by the name of their table.

        Their records are then dropped, unless `keep` is set. `released_op` has the number of the
        last operation that was handed over for each member. `has_ended` has a value for each
        process, and `clocks` one for each of this rank's workers.
        """
        tables = {table: joined(parts) for table, parts in self._samples.items() if parts}
        still_held: dict[str, list[Columns]] = defaultdict(list)

        def is_released(records: Columns) -> Array:
            released: Array = (
                records["op"] <= np.append(released_op, groups.HIGHEST)[records["member"]]
            )
            return released

        def split(kind: str, records: Columns, is_ready: Array) -> Columns:
            """Return the records that are ready or whose process has ended, and hold the others."""
            is_ready = is_ready | has_ended[self._index.process[records["worker"]]]
            still_held[kind] = [] if is_ready.all() else [rows_of(records, ~is_ready)]
            return rows_of(records, is_ready)

        if self._held["transfer"]:
            records = transfers.latest_records(self._all("transfer"))
            is_ready = (records["end_ns"] != UNKNOWN) & is_released(records)
            tables["transfers"] = transfers.transfer_rows(split("transfer", records, is_ready))
        if self._held["net_requests"]:
            records = self._all("net_requests")
            number = transfers.transfer_numbers(records["source"], records["transfer"])
            names = _format.DETAIL_COLUMNS["net_requests"].split()
            tables["net_requests"] = {name: records[name] for name in names} | {"transfer": number}
        if self._held["phase_start"]:
            records = _with_ends(self._all("phase_start"), self._all("phase_end"), "gpu_time")
            is_ready = (records["end"] != UNKNOWN) & is_released(records)
            tables["phases"] = _phase_rows(split("phase_start", records, is_ready), clocks)
        if self._held["launch_start"]:
            records = _with_ends(self._all("launch_start"), self._all("launch_end"), "host_ns")
            tables["launches"] = _launch_rows(
                split("launch_start", records, records["end"] != UNKNOWN)
            )
        if self._held["proxy_state"]:
            tables["proxy_states"] = _proxy_rows(self._all("proxy_state"))
        if not keep:
            self._held, self._samples = still_held, defaultdict(list)
        return tables


def _with_ends(starts: Columns, ends: Columns, column: str) -> Columns:
    """Fill the column `end` of the start records that did not have their end yet."""
    return starts | {"end": first_known(starts["end"], _ends_of(starts, ends, column))}


def _on_timeline(records: Columns, host_ns: Array) -> Array:
    return shifted(sane(host_ns), records["to_timeline_ns"])


def _phase_rows(records: Columns, clocks: Mapping[int, _format.WorkerRecords]) -> Columns:
    """Make rows of `phases`. Those of a worker whose GPU clock is not known are left out."""
    host_ns, tick_ns = np.full(n_rows(records), UNKNOWN), np.zeros(n_rows(records))
    order = np.argsort(records["worker"], kind="stable")
    for rows in np.split(order, groups.run_starts(records["worker"][order]))[1:]:
        if (clock := clocks[int(records["worker"][rows[0]])].clock) is not None:
            host_ns[rows], tick_ns[rows] = (
                clock.to_host_ns(records["gpu_time"][rows]),
                clock.tick_ns,
            )
    ticks = records["end"] - records["gpu_time"]
    is_finished = (records["end"] != UNKNOWN) & (ticks >= 0) & (ticks < _MAX_PHASE_TICKS)
    duration_ns = np.rint(ticks * is_finished * tick_ns).astype(np.int64)
    phases = {
        **{name: records[name] for name in ("member", "worker", "channel", "phase", "text")},
        "number": records["op"],
        "start_ns": _on_timeline(records, host_ns),
        "duration_ns": np.where(is_finished, duration_ns, UNKNOWN),
    }
    return rows_of(phases, (tick_ns > 0) & (records["member"] >= 0))


def _launch_rows(records: Columns) -> Columns:
    return {
        "worker": records["worker"],
        "comm": records["comm"],
        "stream": records["cuda_stream"],
        "start_ns": _on_timeline(records, records["host_ns"]),
        "end_ns": _on_timeline(records, records["end"]),
    }


def _proxy_rows(records: Columns) -> Columns:
    kept = {name: records[name] for name in ("worker", "comm", "state", "appended")}
    return kept | {"at_ns": _on_timeline(records, records["host_ns"])}
