"""Works out how far each rank has got with its calls, in one form for traces, tapes and dumps.

The package's docstring defines those three sources, and the terms worker, member and message. This
file also uses these terms:

- A call is *pending* if it is known not to have finished.
- A call is *passed* if it has finished, or if NCCL does not report its progress.
- A *series* is a run of calls that share one counter of sequence numbers (`seq`). A call's `number`
  is instead its place among all of its rank's calls on the communicator.
- A *mark* is a row of the table `progress`. It names a member's last issued, last finished or
  oldest unfinished call, even if that call itself was not recorded.
- A worker has *losses* if some of its records are missing, for any reason. *Drops* are the losses
  that leave holes at unknown places, as a full buffer does.
"""

from collections import defaultdict
from collections.abc import Iterator
from enum import Enum
from functools import cached_property

import numpy as np

from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.diagnosis.hang.calls import Call, Key, Progress, Series, series_of
from nccl_prof.reader.columns import UNKNOWN, Array, Columns, rows_of
from nccl_prof.reader.metadata import ProgressRow, TraceMetadata
from nccl_prof.reader.shapes import WAIT_FOR_ALL
from nccl_prof.reader.tables import State


def calls_of(rows: Columns, metadata: TraceMetadata) -> Iterator[Call]:
    """Make a call of each row. The rows have the columns of `Ops` that describe one."""
    state, is_dump = rows["state"], metadata.index.is_dump
    has_started = (state == State.RUNNING) | ((state == State.ABORTED) & (rows["n_channels"] > 0))
    progress_by_code = [Progress.FINISHED, Progress.CALLED, Progress.RUNNING]
    progress_by_code.append(Progress.UNFINISHED if is_dump else Progress.QUEUED)
    codes = np.select([state == State.DONE, state == State.UNKNOWN, has_started], [0, 1, 2], 3)
    index, peer, shape = metadata.index, rows["peer"], rows["shape"]

    def known(values: Array, where: Array | None = None) -> list[int | None]:
        is_known = values != UNKNOWN if where is None else where
        return list(np.where(is_known, values.astype(object), np.array(None)))

    def of_shape(name: str) -> list[str | None]:
        return list(np.array([getattr(each, name) for each in metadata.shapes.all], object)[shape])

    # The calls are made a column at a time, which is several times quicker.
    columns = {
        "worker": index.worker[rows["member"]].tolist(),
        "comm": index.comm[rows["member"]].tolist(),
        "rank": index.rank[rows["member"]].tolist(),
        "number": rows["number"].tolist(),
        "peer": known(peer, metadata.shapes.flag("is_p2p")[shape] & (peer >= 0)),
        "root": known(peer, metadata.shapes.flag("has_root")[shape] & (peer >= 0)),
        "call_ns": np.where(rows["call_ns"] == UNKNOWN, 0, rows["call_ns"]).tolist(),
        "progress": [progress_by_code[each] for each in codes.tolist()],
        "is_counted_apart": (rows["enqueued"] == 0).tolist(),
        **{name: known(rows[name]) for name in ("seq", "bytes", "step", "start_ns")},
        **{name: of_shape(name) for name in ("func", "dtype", "region", "site")},
    }
    return map(Call._make, zip(*(columns[name] for name in Call._fields), strict=True))


def _unrecorded(facts: TraceFacts, recorded: list[Call]) -> Iterator[Call]:
    """Yield the oldest unfinished calls that only the plugin's marks of progress know of.

    Sampling or a full buffer left them out, or they lie before the part that was read.
    """
    metadata, latest = facts.metadata, facts.activity.latest
    if not (with_losses := {loss.worker for loss in metadata.losses}):
        return
    known = {(call.worker, call.comm, call.number) for call in recorded}
    members = {(row.worker, row.comm): row.member for row in metadata.members}
    for mark in facts.newer_marks:
        if mark.mark != "oldest_unfinished" or mark.worker not in with_losses:
            continue
        member, number = members[mark.worker, mark.comm], mark.number or 0
        is_past = (
            latest["started_number"][member] > number or latest["done_number"][member] == number
        )
        if not is_past and (mark.worker, mark.comm, number) not in known:
            where = mark.worker, mark.comm, mark.rank, number
            progress = Progress.RUNNING if mark.channels_started else Progress.QUEUED
            yield Call(
                *where, mark.func, mark.seq, mark.peer, mark.bytes, mark.call_ns or 0, progress
            )


def unfinished_calls(facts: TraceFacts) -> list[Call]:
    """Return the calls that are known to be unfinished, by worker, communicator and age.

    Calls that were aborted count too, unless their rank then went on with other work.
    """
    metadata, last_done_ns = facts.metadata, facts.activity.by_worker("done_call_ns")
    calls = list(calls_of(vars(facts.activity.unfinished), metadata))
    calls += _unrecorded(facts, calls)
    recovered = {
        (member.worker, member.comm)
        for member in metadata.members
        if member.closed_ns is not None and last_done_ns[member.worker] > member.closed_ns
    }
    calls = [call for call in calls if (call.worker, call.comm) not in recovered]
    return sorted(calls, key=lambda call: (call.worker, call.comm, call.number, call.call_ns))


def oldest_wait_ns(facts: TraceFacts) -> int:
    """Return how long the oldest call that can still finish has waited, or 0."""
    metadata = facts.metadata
    still_open = {(each.worker, each.comm) for each in metadata.members if each.closed_ns is None}
    calls = [call for call in unfinished_calls(facts) if (call.worker, call.comm) in still_open]
    return max([0, *(metadata.process_of(c.worker).last_seen_ns - c.call_ns for c in calls)])


def _is_behind(call: Call, first: Call) -> bool:
    """Tell whether a dump's call must wait for `first`, an earlier one on its communicator."""
    return call.comm == first.comm and call.seq is not None and call.seq != first.seq


class Part(Enum):
    """Says what is known of a rank's own part in a collective or message that another waits in."""

    FINISHED = "finished"
    NOT_CALLED = "not called"
    HIDDEN = "hidden"  # It made the call, and NCCL does not say whether that has finished.
    NOT_RECORDED = "not recorded"  # It has probably not made the call, but its records have gaps.


class Standings:
    """Says how far each rank had got when its record ended."""

    def __init__(self, facts: TraceFacts, unfinished: list[Call]) -> None:
        self.facts, self.index, metadata = facts, facts.index, facts.metadata
        self.worker_of_rank: dict[int, dict[int, int]] = defaultdict(dict)  # By communicator.
        for member in metadata.members:
            self.worker_of_rank[member.comm][member.rank] = member.worker
        self._with_losses = {loss.worker for loss in metadata.losses}
        self._with_drops = metadata.workers_with_drops
        self._with_gaps = set() if metadata.is_complete else self._with_losses
        rows = facts.activity.last_passed.rows()
        # A call is *passed* if it has finished, or if NCCL does not report its progress. These hold
        # each worker's last such call in each series, and how many of them it has made.
        self._passed: dict[tuple[int, Series], Call] = {}
        self._n_passed: dict[tuple[int, Series], int] = {}
        for call, n_calls in zip(calls_of(rows, metadata), rows["n_calls"].tolist(), strict=True):
            place = call.worker, call.series
            self._passed[place], self._n_passed[place] = call, n_calls
        self.pending: dict[int, list[Call]] = defaultdict(list)  # By worker, the oldest first.
        for call in unfinished:
            self.pending[call.worker].append(call)
        if not self.index.is_dump:
            if not (rows["enqueued"].all() and facts.activity.unfinished.enqueued.all()):
                self._add_calls_that_were_not_enqueued()
            self._add_calls_that_cannot_have_finished()
        self.pending = dict(self.pending)
        for calls in self.pending.values():
            calls.sort(key=lambda call: call.call_ns)

    def _last_called(self) -> dict[Series, dict[int, Call]]:
        """Return each worker's last call in each series."""
        last: dict[Series, dict[int, Call]] = defaultdict(dict)
        for (worker, series), call in self._passed.items():
            last[series][worker] = call
        for call in (each for own in self.pending.values() for each in own):
            last[call.series][call.worker] = call
        return last

    def _add_calls_that_were_not_enqueued(self) -> None:
        """Treat as pending the calls that NCCL has not enqueued yet, as while it connects.

        The plugin counts such calls in a separate series (`is_counted_apart`). Symmetric kernels
        are never enqueued either, but then all ranks have such calls. So a call becomes pending
        only if it is its worker's only one in that series, if its `seq` directly follows the
        worker's last enqueued call, and if some other worker has only enqueued calls.
        """
        last = self._last_called()
        for series, apart in list(last.items()):
            enqueued = last.get(series._replace(is_counted_apart=False), {})
            if not series.is_counted_apart:
                continue
            is_next = all(
                self._n_passed[worker, series] == 1
                and call.seq == ((enqueued[worker].seq or 0) + 1 if worker in enqueued else 0)
                for worker, call in apart.items()
                if enqueued
            )
            if enqueued and is_next and enqueued.keys() - apart.keys():
                for worker in apart:
                    call = self._passed.pop((worker, series))
                    self.pending[worker].append(call._replace(is_counted_apart=False))

    def _add_calls_that_cannot_have_finished(self) -> None:
        """Treat a passed call as pending if a rank that it needs has never made it.

        An AllReduce, for example, cannot finish before every rank has called it, whatever NCCL
        reports. This can be concluded only if no call is missing from the trace.
        """
        metadata = self.facts.metadata
        if not metadata.is_complete:
            return
        running_workers = {
            call.worker
            for own in self.pending.values()
            for call in own
            if call.start_ns is not None
        }
        for series, last in self._last_called().items():
            first = next(iter(last.values()))
            # A small Send, Broadcast or Reduce may finish before the other ranks have called it.
            if first.func not in (*WAIT_FOR_ALL, "Send", "Recv"):
                continue
            if any(call.seq is None for call in last.values()):
                continue
            # If the beginning was not read, a worker may have made a rare call before it.
            seqs = [
                last[worker].seq or 0 if worker in last else -1
                for worker in self.needed(first)
                if worker in last or not metadata.lacks_beginning
            ]
            # All of the workers have called this `seq`, so any that went further is stuck in the
            # next.
            reached = min(seqs)
            for worker in last.keys() - running_workers:
                call = self._passed.get((worker, series))
                if call and (call.seq or 0) > reached and call.func != "Send":
                    call = call._replace(seq=reached + 1, progress=Progress.CALLED, start_ns=None)
                    if call.seq != self._passed[worker, series].seq:
                        call = call._replace(bytes=None, dtype=None, root=None)
                    self.pending[worker].append(call)

    def n_needed(self, call: Call) -> int:
        """Return how many ranks must take part in a call, whether or not they were recorded."""
        return self.index.comm_size[call.comm] if call.peer is None else 2

    def needed(self, call: Call) -> list[int]:
        """Return the recorded workers that must take part in a call."""
        workers = self.worker_of_rank[call.comm]
        if call.peer is None:
            return list(workers.values())
        return [workers[rank] for rank in {call.rank, call.peer} if rank in workers]

    def waits_in(self, worker: int) -> list[Call]:
        """Return the calls in which a worker is waiting. Its other pending calls are behind those.

        Later collectives of a kernel wait for its first, while its sends and receives all run.
        """
        calls, busy_comms = [], set()
        for call in self.pending.get(worker, ()):
            is_first = call.peer is not None or call.comm not in busy_comms
            busy_comms.add(call.comm)
            if call.progress != Progress.QUEUED and call.peer != call.rank and is_first:
                calls.append(call)
            # In a dump, all that is known is that the oldest collective must finish first.
            if self.index.is_dump and call.peer is None:
                break
        if self.index.is_dump:
            return calls[:1] + [c for c in calls[1:] if not _is_behind(c, calls[0])]
        return calls

    @cached_property
    def _marks(self) -> dict[tuple[int, int], int]:
        """Return how far each worker has got on each communicator, by the source's own counters.

        That is a dump's last `seq`, or the last `number` that a trace with losses has passed.
        """
        marks: dict[tuple[int, int], int] = {}
        for mark in self.facts.newer_marks:
            place = mark.worker, mark.comm
            if self.index.is_dump:
                marks[place] = mark.seq or 0
            elif mark.worker in self._with_losses and mark.mark != "last_finished":
                number = (mark.number or 0) - (mark.mark == "oldest_unfinished")
                marks[place] = min(number, marks.get(place, number))
        # A rank whose records are whole has passed what came before its last finished call.
        numbers = self.facts.activity.latest["done_number"].tolist()
        for at in self.facts.metadata.members if self.facts.metadata.lacks_beginning else ():
            if at.comm not in self.comms_with_messages:
                marks.setdefault((at.worker, at.comm), numbers[at.member])
        return marks

    def reached(self, worker: int, comm: int) -> int:
        """Return how far a worker has got on a communicator, as `_marks` defines it, or -1."""
        return self._marks.get((worker, comm), -1)

    def part_of(self, worker: int, call: Call) -> Part:
        """Say what has become of a worker's part in a call, given that the part is not pending.

        The best evidence is the worker's last passed call in the same series. If that does not
        reach as far as `call`, the marks decide.
        """
        if call.seq is None:
            return Part.NOT_CALLED
        if self.index.is_dump and call.peer is not None:
            # PyTorch counts a rank's sends and receives together, and they finish in that order.
            pending = self.pending.get(worker, ())
            later = (each for each in pending if (each.comm, each.peer) == (call.comm, call.rank))
            if (oldest := next(later, None)) and (oldest.seq or 0) > call.seq:
                return Part.FINISHED
        theirs = self._passed.get((worker, call.series))
        if theirs is not None and self._includes(theirs, call):
            is_trusted = theirs.progress == Progress.FINISHED or self.has_gone_on(worker, theirs)
            is_trusted |= theirs.seq != call.seq and theirs.start_ns is not None
            return Part.FINISHED if is_trusted or self.index.is_dump else Part.HIDDEN
        if call.peer is not None:
            has_gaps = worker in self._with_gaps
            return self._unrecorded_part(worker, call) if has_gaps else Part.NOT_CALLED
        position = call.seq if self.index.is_dump else call.number
        if call.progress != Progress.CALLED and self.reached(worker, call.comm) >= position:
            return Part.FINISHED
        # A full buffer loses calls without leaving a mark, so the call before must have been seen.
        is_up_to_date = theirs is not None and theirs.seq == call.seq - 1
        is_known = is_up_to_date or worker not in self._with_drops
        return Part.NOT_CALLED if is_known else Part.NOT_RECORDED

    def _includes(self, theirs: Call, call: Call) -> bool:
        """Tell whether another worker's last call of a series is this call, or a later one."""
        own = self._passed.get((call.worker, call.series))
        if theirs.seq is None or call.seq is None or theirs.seq < call.seq:
            return False
        if own is None or (own.seq or 0) < call.seq or call.progress == Progress.CALLED:
            return True
        # Without kernel channels all replays of a graph have one `seq`, so their counts decide.
        return self._n_passed[theirs.worker, call.series] > self._n_passed[call.worker, call.series]

    def has_gone_on(self, worker: int, call: Call) -> bool:
        """Tell whether a worker has started a kernel that it called after this call of its own."""
        last = self.last_calls.get(worker)
        later = [*self.pending.get(worker, ()), *filter(None, [last])]
        return any(each.start_ns is not None and each.call_ns > call.call_ns for each in later)

    @cached_property
    def _message_marks(self) -> dict[tuple[int, Series], list[ProgressRow]]:
        """Return the marks that name a send or a receive, by worker and series."""
        marks = defaultdict(list)
        for mark in self.facts.newer_marks:
            if mark.peer is not None:
                series = series_of(mark.comm, mark.rank, mark.func, mark.peer)
                marks[mark.worker, series].append(mark)
        return marks

    def _unrecorded_part(self, worker: int, call: Call) -> Part:
        """Judge from its marks whether a worker with gaps in its records has done a message."""
        for mark in self._message_marks.get((worker, call.series), ()):
            if mark.mark == "last_finished" and (mark.seq or 0) >= (call.seq or 0):
                return Part.FINISHED
            if mark.mark == "last_issued" and (mark.seq or 0) < (call.seq or 0):
                return Part.NOT_CALLED
        return Part.NOT_RECORDED

    def finished_part(self, worker: int, call: Call) -> Call | None:
        """Return the worker's call that matches `call`, if it is its last passed in that series."""
        theirs = self._passed.get((worker, call.series))
        return theirs if theirs is not None and theirs.seq == call.seq else None

    @cached_property
    def last_passed_on(self) -> dict[int, list[list[Call]]]:
        """Return each communicator's last passed calls, grouped by collective or by message."""
        alike: dict[Key, list[Call]] = defaultdict(list)
        for call in self._passed.values():
            if call.seq is not None:
                alike[call.key].append(call)
        by_comm = defaultdict(list)
        for calls in alike.values():
            by_comm[calls[0].comm].append(calls)
        return by_comm

    @cached_property
    def comms_with_messages(self) -> set[int]:
        calls = [*self._passed.values(), *(call for own in self.pending.values() for call in own)]
        return {call.comm for call in calls if call.func in ("Send", "Recv")}

    def made_before(self, comm: int) -> set[tuple[str | None, int | None]]:
        """Return the function and the size of each collective that finished on a communicator."""
        rows, funcs = self.facts.activity.finished_calls.rows(), self.facts.metadata.shapes.funcs
        rows = rows_of(rows, rows["comm"] == comm)
        pairs = zip(rows["func"].tolist(), rows["bytes"].tolist(), strict=True)
        return {(funcs[func], size) for func, size in pairs}

    @cached_property
    def last_calls(self) -> dict[int, Call]:
        """Return each worker's latest passed call, on any communicator."""
        return {
            call.worker: call for call in sorted(self._passed.values(), key=lambda c: c.call_ns)
        }
