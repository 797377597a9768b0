"""Reads a trace's processes in rounds, and hands over the operations that have settled.

Each process has a decoder, which holds its records. A round feeds the decoders some more bytes,
times all that they hold, and releases what is settled. Processes are timed in groups, because NumPy
is quick only on long arrays, and only while those fit in the processor's cache.

An operation has *settled* when no later record can change it. A *worker* is one rank of the job,
and a *member* is one worker in one communicator. A *source* is one recorded process. A *shape*
holds what many operations have in common, such as their function and data type. A *relayed*
transfer is one that a process carried for another, as with PXN.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nccl_base.errors import Error
from nccl_base.team import Team
from nccl_prof import _format
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, joined
from nccl_prof.reader.details import DetailReader
from nccl_prof.reader.fields import MAX_SANE_VALUE, Fields
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.metadata import SourceRows, WorkerClock, describe_source
from nccl_prof.reader.rounds import RoundNews, SourceStatus
from nccl_prof.reader.shapes import ShapeTable, shape_of
from nccl_prof.reader.streams import StreamReader
from nccl_prof.reader.survey import Source, Survey
from nccl_prof.reader.tables import LEFT_OUT, Batch, RawChannels, Suspicion
from nccl_prof.reader.timing.channel_times import shortest_waits_ns, states_of, time_operations
from nccl_prof.reader.timing.records import (
    NEVER,
    ChannelRecords,
    ChannelSummary,
    MemberRecords,
    OpRecords,
    Records,
)
from nccl_prof.reader.timing.screening import Screened, ShiftHistory, is_send_to_self, screen
from nccl_prof.reader.timing.settling import find_settled

# A group of processes is timed as soon as this many bytes have been decoded for it.
_GROUP_BYTES = 1 << 20
# If only the end of a process is kept, that is about this many bytes of records.
_END_BYTES = 2 << 10
# All processes together may keep this many bytes that have been read and not yet decoded.
_MAX_AHEAD_BYTES = 128 << 20
# All members together may hold back MAX_HELD_OPS operations that have not settled. However many
# members there are, each may hold back MIN_HELD_OPS_PER_MEMBER.
MAX_HELD_OPS = 4_000_000
MIN_HELD_OPS_PER_MEMBER = 16_384
# The last records of a closed communicator are written within this time.
_CLOSING_NS = 10**9


@dataclass(frozen=True)
class _Timed:
    """Holds the result for one group of processes."""

    batch: Batch
    status: SourceStatus
    ended_members: list[int]
    n_hurried: int


class TraceReader:
    """Implements `RoundReader` for the plugin's own files, for the processes of one MPI rank."""

    def __init__(self, survey: Survey, index: MemberIndex, team: Team) -> None:
        self._survey, self._index, self._team = survey, index, team
        ends = survey.ends
        self._interner, self._shapes = ends.shapes if ends else _format.Interner(), ShapeTable()
        # The decoders number shapes in `_interner`. This maps those numbers to the ones in
        # `_shapes`.
        self._shape_of_interned = np.empty(0, np.int32)
        self._n_shapes_told = 0  # Earlier rounds have announced this many in their `RoundNews`.
        max_ahead_bytes = _MAX_AHEAD_BYTES // max(len(survey.streams), 1)
        self.streams = {
            source: ends.readers[source.process]
            if ends
            else StreamReader(stream, self._interner, survey.is_live, max_ahead_bytes)
            for source, stream in survey.streams.items()
        }
        self._workers: dict[int, _format.WorkerRecords] = {}
        self._members: dict[Source, list[int]] = {}  # In the order in which `collect` gives them.
        for source, reader in self.streams.items():
            self._members[source] = []
            for worker in source.workers:
                contexts = survey.topology.workers[worker].members
                self._workers[worker] = _format.WorkerRecords(reader.decoder)
                self._workers[worker].set_members([context.number for context in contexts])
                self._members[source] += [survey.member_ids[each].member for each in contexts]
        self._details = DetailReader(survey, index)
        self._may_have_relays = survey.is_live or any(
            context.number == 0 and context.totals.has_events
            for source in survey.sources
            for context in source.process.contexts
        )
        self._has_ended = np.zeros(len(survey.sources), bool)
        self._to_timeline_ns = np.array([source.to_timeline_ns for source in survey.sources])

        # These have a value for each member.
        self._contexts = list(survey.member_ids)
        self._ends_cleanly = np.array(
            [each.process.exited or "closed_ns" in each.identity for each in self._contexts], bool
        )
        self._history = ShiftHistory(index.n_members)
        self.released_op = np.zeros(index.n_members, np.int64)
        self._n_held = np.zeros(index.n_members, np.int64)  # Operations and channels together.
        self._oldest_held_ns = np.full(index.n_members, NEVER)
        self._shortest_wait_ns = np.full(index.n_members, NEVER)

    def read(self, n_bytes: Array) -> tuple[list[Batch], RoundNews]:
        due = [source for source in self.streams if n_bytes[source.number] > 0]
        decoded: Iterable[list[Source]] = self._decode(due, n_bytes)
        if self._may_have_relays:
            decoded = list(decoded)  # A relayed transfer must reach its owner before that is timed.
            self._return_relayed_transfers()
        return self._finish(
            [self._time(sources, is_preview=False) for sources in decoded], is_preview=False
        )

    def peek(self) -> tuple[list[Batch], RoundNews]:
        return self._finish([self._time(list(self.streams), is_preview=True)], is_preview=True)

    def describe(self) -> list[SourceRows]:
        index = self._index
        errors_ns = groups.group_min(self._shortest_wait_ns, index.worker, index.n_workers).tolist()
        rows = []
        for source, reader in self.streams.items():
            clocks = {
                worker: WorkerClock(
                    self._workers[worker].clock,
                    errors_ns[worker] if errors_ns[worker] < groups.HIGHEST else None,
                )
                for worker in source.workers
            }
            unpacker = self._details.unpackers.get(source)
            losses = unpacker.losses if unpacker else {}
            process = source.process if self._survey.ends else reader.describe()
            rows.append(describe_source(self._survey, source, process, clocks, losses))
        return rows

    def oldest_held_ns(self, source: Source) -> int:
        """Return the host time of a process's oldest call that has not been handed over."""
        return int(self._oldest_held_ns[self._members[source]].min(initial=NEVER))

    def _decode(self, sources: list[Source], n_bytes: Array) -> Iterator[list[Source]]:
        """Feed the decoders, and yield a group of processes whenever it has enough records."""
        group, n_in_group = [], 0
        for source in sources:
            reader = self.streams[source]
            n_unread = reader.n_unread_bytes
            reader.read(int(n_bytes[source.number]))
            if reader.has_ended and not reader.decoder.first_process:
                file = self._survey.streams[source].parts[0].path
                raise Error(f"{file} was deleted or changed after the trace was opened.")
            self._details.take_from(source, reader.decoder)
            group.append(source)
            n_in_group += _END_BYTES if self._survey.ends else n_unread - reader.n_unread_bytes
            if n_in_group >= _GROUP_BYTES or source is sources[-1]:
                yield group
                group, n_in_group = [], 0

    def _decoder_of(self, member: int) -> tuple[_format.StreamDecoder, int]:
        """Return a member's decoder, and the number of its context there."""
        source = self._survey.sources[self._index.process[self._index.worker[member]]]
        return self.streams[source].decoder, self._contexts[member].number

    def _return_relayed_transfers(self) -> None:
        """Exchange relayed transfers among the MPI ranks, so that each reaches its own member."""

        def latest_op(member: int) -> int:
            decoder, context = self._decoder_of(member)
            return decoder.latest_op(context)

        if relayed := [
            r for each in self._team.allgather(self._details.take_relayed()) for r in each
        ]:
            self._details.add_relayed(joined(relayed), latest_op)

    def _collect(self, sources: Sequence[Source], workers: list[_format.WorkerRecords]) -> Records:
        """Return all that these processes' decoders hold, with shapes numbered as in `_shapes`."""
        member = np.array([m for source in sources for m in self._members[source]], np.int64)
        for owner, channels in self._details.stand_in_channels(member, self.released_op):
            decoder, context = self._decoder_of(owner)
            columns = (channels[name] for name in ("op", "start", "end", "channel"))
            decoder.set_channels(context, *columns)
        ops, channels, summary, members = _format.collect(workers)

        shapes = self._shapes
        new = self._interner.since(len(self._shape_of_interned))
        numbers = np.array([shapes.number_of(shape_of(Fields(each))) for each in new], np.int32)
        self._shape_of_interned = np.append(self._shape_of_interned, numbers)
        shape, call_shape = self._shape_of_interned.take(ops["shape"]), ops.pop("call_shape")
        # A call that was written apart from its operation has a shape of its own.
        apart = np.flatnonzero(call_shape >= 0)
        of_call = self._shape_of_interned[call_shape[apart]]
        pair = groups.factorize(shape[apart], of_call)
        combined = [
            shapes.number_of(shapes.all[shape[apart[row]]].as_called(shapes.all[of_call[row]]))
            for row in groups.first_rows(pair)
        ]
        shape[apart] = np.array(combined, np.int32)[pair]
        return Records(
            OpRecords(**ops | {"shape": shape}),
            ChannelRecords(**channels),
            ChannelSummary(**summary),
            MemberRecords(member, self._index.rank[member], **members),
        )

    def _time(self, sources: Sequence[Source], is_preview: bool) -> _Timed:
        """Time the operations that these processes hold, and release those that have settled.

        A preview returns all of them, as if the trace ended here, and releases none.
        """
        index, readers = self._index, [self.streams[source] for source in sources]
        workers = [self._workers[worker] for source in sources for worker in source.workers]
        records = self._collect(sources, workers)
        members, member = records.members, records.members.member
        numbers = np.array([source.number for source in sources], np.int64)
        its_source = np.repeat(
            np.arange(len(sources)), [len(self._members[each]) for each in sources]
        )
        n_unread = np.array([reader.n_unread_bytes for reader in readers], np.int64)
        source_ended = np.array([is_preview or reader.has_ended for reader in readers], bool)
        to_timeline_ns = self._to_timeline_ns[numbers]

        # One write of the plugin may fill many blocks. Its time says how far a member has been read
        # only if the member had no more records in this round, or if the write has been read whole.
        n_rows = members.n_ops + np.diff(records.first_channel[records.first_op])
        is_idle = (n_rows == self._n_held[member]) & ~members.is_partly_read
        is_caught_up = is_idle | (n_unread == 0)[its_source]
        written_ns = np.where(
            is_caught_up, members.last_write_ns + to_timeline_ns[its_source], UNKNOWN
        )
        is_closed = (members.closed_ns != UNKNOWN) & is_caught_up
        is_closed &= members.last_write_ns - _CLOSING_NS > members.closed_ns
        has_ended = source_ended[its_source] | is_closed

        screened = screen(records, self._shapes, self._history)
        state = states_of(records, screened, self._shapes, has_ended, self._ends_cleanly[member])
        ops = time_operations(
            records,
            screened,
            self._shapes,
            state,
            index.n_ranks[member],
            to_timeline_ns[its_source],
        )
        channels = records.channels
        raw = [RawChannels(channels.start, channels.end, channels.channel, screened.suspicion)]
        if is_preview:
            return _Timed(Batch(ops, raw), SourceStatus.ended(numbers.tolist()), [], 0)

        max_held = max(MAX_HELD_OPS // max(index.n_members, 1), MIN_HELD_OPS_PER_MEMBER)
        has_network = index.has_network[member]
        settled = find_settled(
            records, ops, screened.is_doubted, has_network, has_ended, written_ns, max_held
        )
        _format.release(workers, settled.n_settled, has_ended)
        ops.member[settled.held_rows] = LEFT_OUT
        batch = Batch(ops, raw)
        self._remember(records, screened, settled.n_settled, batch)
        self._has_ended[numbers] = source_ended

        latest_ns = groups.group_max(
            settled.latest_ns[~is_idle], its_source[~is_idle], len(sources)
        )
        written_ns = np.array([reader.decoder.last_write_ns for reader in readers], np.int64)
        written_ns = written_ns.clip(-MAX_SANE_VALUE, MAX_SANE_VALUE) + to_timeline_ns
        is_busy = (latest_ns > groups.LOWEST) & (n_unread > 0)
        now_ns = np.where(is_busy, latest_ns, np.maximum(latest_ns, written_ns))
        held_ns = groups.group_min(settled.held_ns, its_source, len(sources))
        n_ops = groups.group_sum(settled.n_settled, its_source, len(sources))
        status = SourceStatus(numbers, n_unread, n_ops, source_ended, now_ns, held_ns)
        return _Timed(batch, status, member[has_ended].tolist(), int(settled.n_hurried.sum()))

    def _remember(
        self, records: Records, screened: Screened, n_settled: Array, batch: Batch
    ) -> None:
        """Keep what later rounds need to know of the records that were released in `batch`."""
        member, first, end = records.members.member, records.first_op[:-1], records.first_op[1:]
        cut = first + n_settled
        self._n_held[member] = end - cut + records.first_channel[end] - records.first_channel[cut]
        self.released_op[member[n_settled > 0]] = records.ops.number[cut[n_settled > 0] - 1]
        self._oldest_held_ns[member] = NEVER
        self._oldest_held_ns[member[cut < end]] = records.ops.host_ns[cut[cut < end]]
        waits_ns = shortest_waits_ns(records, screened)
        self._shortest_wait_ns[member] = np.minimum(self._shortest_wait_ns[member], waits_ns)
        triggers = np.flatnonzero(is_send_to_self(records, self._shapes) | ~records.ops.is_enqueued)
        owner = records.owner[triggers]
        self._history.has_trigger[member[owner[triggers < cut[owner]]]] = True
        if screened.suspicion.any():
            channels = batch.channels_of(np.flatnonzero(batch.ops.member != LEFT_OUT))
            is_shifted = np.isin(channels.suspicion, (Suspicion.SHIFT, Suspicion.REPAIRED_SHIFT))
            owners = batch.ops.member[channels.row[is_shifted]]
            self._history.add(owners, channels.channel[is_shifted])

    def _finish(self, results: list[_Timed], is_preview: bool) -> tuple[list[Batch], RoundNews]:
        """Combine the groups' results into the round's batches and news.

        The last batch has no operations, and carries the rows of the other tables, such as
        transfers.
        """
        has_ended = self._has_ended | is_preview
        details = self._details.finished_rows(
            self.released_op, has_ended, self._workers, is_preview
        )
        new_shapes = self._shapes.all[self._n_shapes_told :]
        self._n_shapes_told = len(self._shapes.all)
        news = RoundNews(
            SourceStatus.concat([SourceStatus.ended([]), *(each.status for each in results)]),
            new_shapes,
            self._details.texts,
            [member for each in results for member in each.ended_members],
            sum(each.n_hurried for each in results),
        )
        return [*(each.batch for each in results), replace(Batch.empty(), details=details)], news
