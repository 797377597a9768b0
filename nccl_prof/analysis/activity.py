"""Keeps track of how far each rank has got, and of what it has not finished.

A *worker* is one rank of the job, and a *member* is one worker in one communicator. A *series* is
one member's calls of one function, or its sends or receives with one peer. A call has been *passed*
unless it is known to be unfinished. An *accumulator* reads the trace in *windows*, which hold all
ranks' operations for a stretch of the job: `summarise` reduces one window, and `add` takes in the
result.
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof.analysis.distribution import Distribution, Values
from nccl_prof.analysis.group_table import GroupTable
from nccl_prof.analysis.parts import parts_of
from nccl_prof.analysis.recent_calls import RecentCalls
from nccl_prof.pipeline.matching import Pattern
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Columns, first_known, n_rows, rows_of
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.tables import Batch, Ops, State

# Only this many of a member's oldest unfinished operations are kept. The others wait behind them.
_MAX_UNFINISHED_PER_MEMBER = 4096
# A job whose sizes keep changing would otherwise add to the distinct calls for ever.
_MAX_FINISHED_CALLS = 100_000
# These are NCCL's states of a transfer that is waiting for the network.
_WAITING_FOR_NETWORK = (9, 10)
# These columns of `Ops` are kept for the last call of each series.
_OF_LAST_CALL = (
    *("shape", "number", "seq", "peer", "bytes", "step"),
    *("call_ns", "start_ns", "state", "n_channels"),
)


@dataclass(frozen=True)
class _Summary:
    latest: Columns
    last_passed: Columns
    finished_calls: Columns
    recent_calls: Columns
    unfinished: Ops
    longest_ns: int
    longest_queued_ns: int
    stuck_senders: set[int]
    pauses: Values | None


def _oldest(unfinished: Ops) -> Ops:
    """Sort unfinished operations by member, and keep each member's oldest."""
    unfinished = unfinished.sorted_by("member")
    return unfinished.take(groups.ordinals(unfinished.member) < _MAX_UNFINISHED_PER_MEMBER)


def _repeated_calls(ops: Ops) -> tuple[Array, Array]:
    """Return the last row and the length of each run of equal calls that are in the same state."""
    last = groups.run_ends(ops.member, ops.shape, ops.peer, ops.bytes, ops.enqueued, ops.state)
    return last, np.diff(last, prepend=-1)


def _last_passed(window: Window, rows: Array, n_repeats: Array) -> Columns:
    """Return rows for `Activity.last_passed`. Each of `rows` stands for `n_repeats` calls."""
    ops, shape = window.ops, window.shape.take(rows)
    keys = {
        "member": ops.member.take(rows),
        "func": window.shapes.func.take(shape),
        "enqueued": ops.enqueued.take(rows),
        "partner": ops.peer.take(rows) * window.shapes.flag("is_p2p").take(shape),
    }
    series = groups.factorize(*keys.values())
    last = groups.group_max(np.arange(len(rows)), series)
    columns = rows_of(keys, last) | {n: getattr(ops, n).take(rows[last]) for n in _OF_LAST_CALL}
    last_calls = {name: column.astype(np.int64) for name, column in columns.items()}
    return last_calls | {"n_calls": groups.group_sum(n_repeats, series)}


def _longest_queued_ns(window: Window) -> int:
    """Return the longest time from a call to its start, leaving out each series' first call."""
    ops = window.ops
    is_known = window.is_timed & (ops.call_ns != UNKNOWN) & (ops.seq > 0)
    return int((ops.start_ns - ops.call_ns).max(initial=0, where=is_known))


def _pauses(window: Window) -> tuple[Array, Array]:
    """Return the worker and the length of each pause from one collective's end to the next call."""
    parts = parts_of(window)
    parts = parts.take(np.lexsort((parts.call_ns, window.worker[parts.row])))
    worker = window.worker[parts.row]
    is_known = (worker[1:] == worker[:-1]) & (parts.end_ns[:-1] != UNKNOWN)
    return worker[1:][is_known], (parts.call_ns[1:] - parts.end_ns[:-1])[is_known].clip(0)


class Activity:
    """Accumulates the state in which each member was last seen, from which hangs are found."""

    def __init__(self, index: MemberIndex) -> None:
        self.index = index
        # Each has a value for each member, which is LOWEST if the member has no such operation.
        self.latest: Columns = dict.fromkeys(
            (
                "moved_ns",  # The last time that an operation started or ended.
                "call_ns",
                "done_call_ns",  # The time of the last call whose operation finished.
                "started_number",  # The number of the last operation that started.
                "done_number",
            ),
            np.full(index.n_members, groups.LOWEST),
        )
        # For each function or peer of each member, this has the last call that is not known to be
        # unfinished, and how many of those there are.
        self.last_passed = GroupTable(
            ["member", "func", "partner", "enqueued"],
            n_calls=groups.group_sum,
            **dict.fromkeys(_OF_LAST_CALL, groups.group_last),
        )
        self.finished_calls = GroupTable(["comm", "func", "bytes"])  # These are collectives only.
        self.recent_calls = RecentCalls(index)
        self.unfinished = Batch.empty().ops
        # These leave out the first operation of each series, which makes connections.
        self.longest_ns = self.longest_queued_ns = 0
        self.stuck_senders: set[int] = set()  # Members with a send that the network never finished.
        self._pauses = Distribution()

    def summarise(self, window: Window) -> _Summary:
        ops = window.ops
        is_done, is_unfinished = ops.state == State.DONE, ops.state >= State.RUNNING

        def latest(values: Array, where: Array | None = None) -> Array:
            chosen = values if where is None or where.all() else np.where(where, values, UNKNOWN)
            return window.max_by_member(chosen)

        times = {
            "moved_ns": latest(first_known(window.end_ns, ops.start_ns)),
            "call_ns": latest(ops.call_ns),
            "done_call_ns": latest(ops.call_ns, is_done),
            "started_number": latest(ops.number, ops.start_ns != UNKNOWN),
            "done_number": latest(ops.number, is_done),
        }
        rows, n_repeats = _repeated_calls(ops)
        is_passed = ~is_unfinished.take(rows)
        done = rows[(is_done & (window.pattern == Pattern.COLLECTIVE)).take(rows)]
        calls = {
            "comm": window.comm.take(done),
            "func": window.shapes.func.take(ops.shape.take(done)),
            "bytes": ops.bytes.take(done),
        }
        stuck: set[int] = set()
        if (sends := window.details.get("transfers")) is not None:
            is_stuck = (sends["is_send"] == 1) & (sends["end_ns"] == UNKNOWN)
            stuck = set(
                sends["member"][is_stuck & np.isin(sends["state"], _WAITING_FOR_NETWORK)].tolist()
            )
        return _Summary(
            latest=times,
            last_passed=_last_passed(window, rows[is_passed], n_repeats[is_passed]),
            finished_calls=self.finished_calls.reduce(calls),
            recent_calls=self.recent_calls.summarise(window),
            unfinished=_oldest(ops.take(np.flatnonzero(is_unfinished))),
            longest_ns=int(ops.duration_ns.max(initial=0, where=ops.seq > 0)),
            longest_queued_ns=_longest_queued_ns(window),
            stuck_senders=stuck,
            pauses=self._pauses.summarise(*_pauses(window)) if self.index.is_tape else None,
        )

    def add(self, summary: _Summary) -> None:
        self.latest = {
            name: np.maximum(self.latest[name], new) for name, new in summary.latest.items()
        }
        self.last_passed.add(summary.last_passed)
        self.recent_calls.add(summary.recent_calls)
        if n_rows(self.finished_calls.rows()) < _MAX_FINISHED_CALLS:
            self.finished_calls.add(summary.finished_calls)
        # An operation is given to a window unfinished if too many are queued. It has finished
        # since, if a later one of its communicator has started.
        old = self.unfinished
        is_overtaken = old.number < summary.latest["started_number"][old.member]
        old = old.take(~is_overtaken | (old.state == State.ABORTED))
        self.unfinished = _oldest(Ops.concat([old, summary.unfinished]))
        self.longest_ns = max(self.longest_ns, summary.longest_ns)
        self.longest_queued_ns = max(self.longest_queued_ns, summary.longest_queued_ns)
        self.stuck_senders |= summary.stuck_senders
        if summary.pauses is not None:
            self._pauses.add(summary.pauses, np.arange(self.index.n_workers))

    @property
    def has_hidden_progress(self) -> bool:
        """Tell whether NCCL said nothing trustworthy about the last call of some series."""
        return bool((self.last_passed.rows()["state"] == State.UNKNOWN).any())

    def by_worker(self, name: str) -> Array:
        """Return the greatest of a column of `latest` for each worker, or LOWEST."""
        return groups.group_max(self.latest[name], self.index.worker, self.index.n_workers)

    def usual_pause_ns(self) -> int:
        """Return the upper quartile of the pauses between calls, on the worker where it is longest.

        Pauses are kept only for a trace that was replayed from a tape, which is a recording of
        NCCL's calls to a plugin. For any other trace this is 0.
        """
        workers = np.arange(self.index.n_workers)
        count = self._pauses.counts(workers, workers, len(workers))
        share = (np.ceil(0.75 * count) - 1).clip(0) / (count - 1).clip(1)
        found = self._pauses.quantiles(workers, workers, len(workers), share[:, None])
        return round(float(np.nan_to_num(found.quantiles).max(initial=0)))
