"""Works out latency by family and operation, which takes few rows however large the job is.

NCCL reports an all-to-all, a Gather or a Scatter as sends and receives. Here all of one rank's
sends and receives in such an exchange count as one call.

A *family* is a set of communicators that do the same thing for different ranks, such as all the
tensor-parallel groups. An operation's time is split into *waiting*, until the last rank has
started, and *transfer*, which is the rest. An *accumulator* reads the trace in *windows*, which
hold all ranks' operations for a stretch of the job: `summarise` reduces one window, and `add` takes
in the result.
"""

from dataclasses import dataclass

import numpy as np

from nccl_base.display import displayable
from nccl_prof.analysis.distribution import Distribution, Values
from nccl_prof.analysis.filters import Condition
from nccl_prof.analysis.group_table import GroupTable
from nccl_prof.analysis.job_shape import JobShape, find_families
from nccl_prof.analysis.parts import unknown_if_empty
from nccl_prof.pipeline.matching import Pattern, collective_name
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Columns, Table, joined, rows_of
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.shapes import ShapeTable, bus_factor

_SHARES = (0.5, 0.99)
# A key packs a family and an operation. An exchange's operation is its pattern, and any other's is
# the number of its function, after the patterns.
_OPERATION_BITS = 24
_FIRST_FUNC = len(Pattern)


@displayable
@dataclass(frozen=True)
class FamilyLatency:
    """Sums up one operation on all the communicators of a family, over all their ranks."""

    family: str
    func: str | None
    min_bytes: int | None
    bytes: int | None  # The largest.
    calls: int
    timed: int  # The calls whose duration is known.
    total_ns: int | None
    p50_ns: int | None
    p99_ns: int | None
    waiting_share: float | None
    transfer_busbw_gb_per_s: float | None  # All their bytes, over the time of all their transfers.


@dataclass(frozen=True)
class _Calls(Table):
    """Has a row for each call. Any value but the key may be UNKNOWN."""

    key: Array
    bytes: Array
    duration_ns: Array
    waiting_ns: Array


def _exchanges(window: Window, rows: Array, family: Array) -> _Calls:
    """Merge each rank's sends and receives in one exchange into a call."""
    ops = window.ops
    part = groups.factorize(window.worker[rows], window.collective[rows])
    first = rows[groups.first_rows(part)]
    size, is_send = ops.bytes[rows].clip(0), window.shapes.is_send[window.shape[rows]]
    sent, received = (groups.group_sum(size * side, part) for side in (is_send, ~is_send))
    # As in nccl-tests, the size is that of the whole buffer. Of a Gather or a Scatter, only the
    # root has all of it.
    whole = groups.group_max(size, part) * window.index.n_ranks[ops.member[first]]
    is_all_to_all = window.pattern[first] == Pattern.ALL_TO_ALL
    start_ns = unknown_if_empty(groups.group_min(ops.start_ns[rows], part))
    end_ns = unknown_if_empty(groups.group_max(window.end_ns[rows], part))
    # Any message may be the last, so all need a time. Most releases give none to a send to self.
    is_to_self = ops.peer[rows] == window.index.rank[ops.member[rows]]
    is_timed = (end_ns != UNKNOWN) & ~groups.group_any(~window.is_timed[rows] & ~is_to_self, part)
    # The waiting of each operation is counted from its own start.
    waiting_ns = window.waiting_ns[rows]
    waited_until_ns = np.where(waiting_ns > 0, ops.start_ns[rows] + waiting_ns, UNKNOWN)
    until_ns = unknown_if_empty(groups.group_max(waited_until_ns, part))
    has_waiting = is_timed & groups.group_any(waiting_ns != UNKNOWN, part)
    waited_ns = np.where(until_ns == UNKNOWN, 0, until_ns - start_ns)
    return _Calls(
        key=family[window.comm[first]] << _OPERATION_BITS | window.pattern[first],
        bytes=np.where(is_all_to_all, np.maximum(sent, received), whole),
        duration_ns=np.where(is_timed, end_ns - start_ns, UNKNOWN),
        waiting_ns=np.where(has_waiting, waited_ns, UNKNOWN),
    )


class FamilyLatencies:
    def __init__(self, index: MemberIndex, only: Condition) -> None:
        self._only, self._family = only, find_families(index)
        self._durations = Distribution()
        sums = ("calls", "waiting_ns", "transfer_ns", "transfer_bytes")
        self._totals = GroupTable(
            ["key"],
            least=groups.group_min,
            most=groups.group_max,
            **dict.fromkeys(sums, groups.group_sum),
        )

    def _calls(self, window: Window) -> _Calls:
        ops, rows = window.ops, self._only.rows(window)
        operation = (_FIRST_FUNC + window.shapes.func).take(window.shape[rows])
        calls = _Calls(
            key=window.for_each_op(self._family[window.index.comm] << _OPERATION_BITS)[rows]
            | operation,
            bytes=ops.bytes[rows],
            duration_ns=ops.duration_ns[rows],
            waiting_ns=window.waiting_ns[rows],
        )
        is_exchange = window.pattern[rows] > Pattern.PAIR
        if not is_exchange.any():
            return calls
        exchanges = _exchanges(window, np.arange(len(window))[rows][is_exchange], self._family)
        return _Calls(**joined([rows_of(vars(calls), ~is_exchange), vars(exchanges)]))

    def summarise(self, window: Window) -> tuple[Columns, Values]:
        calls = self._calls(window)
        group = groups.factorize(calls.key)
        # These sums leave out the calls whose waiting is not known, by putting them in group 0.
        split_group = np.where(calls.waiting_ns == UNKNOWN, 0, group + 1)
        waiting_ns, duration_ns, n_bytes = (
            groups.group_sum(values, split_group, groups.n_groups(group) + 1)[1:]
            for values in (calls.waiting_ns, calls.duration_ns, calls.bytes.clip(0))
        )
        totals = {
            "key": groups.group_max(calls.key, group),
            "least": groups.group_min(calls.bytes, group),
            "most": groups.group_max(calls.bytes, group),
            "calls": groups.group_count(group),
            "waiting_ns": waiting_ns,
            "transfer_ns": duration_ns - waiting_ns,
            "transfer_bytes": n_bytes,
        }
        return totals, self._durations.summarise(group, calls.duration_ns)

    def add(self, summary: tuple[Columns, Values]) -> None:
        totals, durations = summary
        self._totals.add(totals)
        self._durations.add(durations, totals["key"])

    def result(self, shapes: ShapeTable, job: JobShape) -> list[FamilyLatency]:
        """Return the rows. The costliest family is first, and so is its costliest operation."""
        totals = self._totals.rows()
        keys = totals["key"]
        took = self._durations.quantiles(keys, np.arange(len(keys)), len(keys), _SHARES)
        family = keys >> _OPERATION_BITS
        family_ns = groups.group_sum(took.total, family)[family]
        rows = []
        for at in np.lexsort((-took.total, family, -family_ns)).tolist():
            row = {name: int(column[at]) for name, column in totals.items()}
            operation, its_family = row["key"] % 2**_OPERATION_BITS, job.families[family[at]]
            is_exchange = operation < _FIRST_FUNC
            func = (
                collective_name(operation, None)
                if is_exchange
                else shapes.funcs[operation - _FIRST_FUNC]
            )
            is_timed, has_size = took.count[at] > 0, row["most"] != groups.LOWEST
            p50_ns, p99_ns = (round(ns) if is_timed else None for ns in took.quantiles[at].tolist())
            split_ns = row["waiting_ns"] + row["transfer_ns"]
            bus_bytes = row["transfer_bytes"] * bus_factor(func, its_family.n_ranks)
            rows.append(
                FamilyLatency(
                    family=its_family.name,
                    func=func,
                    min_bytes=row["least"] if has_size else None,
                    bytes=row["most"] if has_size else None,
                    calls=row["calls"],
                    timed=int(took.count[at]),
                    total_ns=int(took.total[at]) if is_timed else None,
                    p50_ns=p50_ns,
                    p99_ns=p99_ns,
                    waiting_share=row["waiting_ns"] / split_ns if split_ns else None,
                    transfer_busbw_gb_per_s=(
                        bus_bytes / row["transfer_ns"] if row["transfer_ns"] and has_size else None
                    ),
                )
            )
        return rows
