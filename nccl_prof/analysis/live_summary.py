"""Summarises what a running job is doing now, for `top`.

A *worker* is one rank of the job, and a *member* is one worker in one communicator. Here a *family*
is the communicators that share a name. An operation's *lateness* is how long after the first rank
of its collective it started. An *accumulator* reads the trace in *windows*, which hold all ranks'
operations for a stretch of the job: `summarise` reduces one window, and `add` takes in the result.
`window_ns` is something else: the length of recent time that is summed up.
"""

from dataclasses import dataclass, field

import numpy as np

from nccl_base.display import displayable
from nccl_prof.analysis.distribution import Distribution, Values
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.group_table import GroupTable
from nccl_prof.analysis.latency import MEDIAN
from nccl_prof.diagnosis.findings import Finding, RankGroup
from nccl_prof.pipeline.matching import Pattern
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Columns, Table, rows_of
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.shapes import bus_factor

# A snapshot lists at most this many late ranks.
_MAX_RANKS = 5
# With more operations than this, medians come from a histogram, so that a refresh stays cheap.
_MAX_EXACT_OPS = 50_000
# A series is a family of communicators and a function. Its key packs the two into one integer.
_FUNC_BITS = 24


@displayable
@dataclass(frozen=True)
class Rate:
    """Sums up the recent calls of one function on one family of communicators."""

    comm: str
    func: str | None
    calls_per_s: float  # Of one rank.
    bytes_per_s: float
    p50_ns: int | None
    waiting_share: float | None
    busbw_gb_per_s: float | None  # Over the transfer alone.


@displayable
@dataclass(frozen=True)
class LateRank:
    rank: int
    last_share: float  # The share of its collectives that it was the last to start.
    lateness_p50_ns: int  # Its median lateness in those collectives.


@displayable
@dataclass(frozen=True)
class Snapshot:
    now_ns: int
    window_ns: int
    n_ranks: int
    has_ended: bool
    idle_ns: int  # The time since any operation was last called, started or ended.
    rates: list[Rate]
    latest_ranks: list[LateRank]
    stuck: list[Finding]
    notes: list[str]  # What an imported log cannot show.
    # These two cover all that has been seen since `top` began, and not only its window.
    slow: list[Finding] = field(default_factory=list)
    step_ns: int | None = None  # The median of the latest steps.
    last_calls: list[RankGroup] = field(default_factory=list)  # This is empty unless it is stuck.


@dataclass(frozen=True)
class _Ended(Table):
    """Has a row for each operation that has ended."""

    end_ns: Array
    member: Array
    func: Array
    bytes: Array
    duration_ns: Array
    waiting_ns: Array
    lateness_ns: Array  # This is known only in a collective.
    is_last: Array  # No rank started its collective later.


@dataclass(frozen=True)
class _Sums:
    by_member: Columns
    series: Array
    durations: Values
    lateness: Values  # By worker, in the collectives that it came to last.


def _ended(window: Window) -> _Ended:
    ops, is_collective = window.ops, window.pattern == Pattern.COLLECTIVE
    lateness_ns = np.where(is_collective, window.lateness_ns, UNKNOWN)
    latest_ns = groups.group_max(lateness_ns, window.collective)[window.collective]
    func = window.shapes.func.astype(np.int32)[window.shape]
    times = ops.duration_ns, window.waiting_ns, lateness_ns
    ended = _Ended(window.end_ns, ops.member, func, ops.bytes, *times, lateness_ns == latest_ns)
    return ended.take(window.is_timed)


def _new_table() -> GroupTable:
    """Make a table of sums by member and function.

    `n_met` counts the collectives with a known lateness. `n_last` counts those that the member
    started last, and `late_ns` sums its lateness in them.
    """
    names = ["calls", "bytes", "waiting_ns", "transfer_ns", "bytes_transferred"]
    names += ["n_met", "n_last", "late_ns"]
    return GroupTable(["member", "func"], **dict.fromkeys(names, groups.group_sum))


class RecentRates:
    """Keeps the operations of the last `window_ns`, and the sums of each window among them."""

    def __init__(self, index: MemberIndex, window_ns: int) -> None:
        self.index, self._window_ns = index, window_ns
        self._recent: list[tuple[_Ended, _Sums]] = []
        # Communicators that share a name are shown as one.
        names = [name.rpartition(":")[0] or name for name in index.comm_name]
        self._families = sorted(set(names))
        self._family = np.searchsorted(self._families, names)[index.comm]  # By member.

    def _series_of(self, member: Array, func: Array) -> Array:
        keys: Array = self._family[member] << _FUNC_BITS | func
        return keys

    def _sums(self, ended: _Ended) -> _Sums:
        has_waiting, size = ended.waiting_ns != UNKNOWN, ended.bytes.clip(0)
        columns = {
            "member": ended.member,
            "func": ended.func,
            "calls": np.ones(len(ended), np.int64),
            "bytes": size,
            "waiting_ns": ended.waiting_ns * has_waiting,
            "transfer_ns": (ended.duration_ns - ended.waiting_ns) * has_waiting,
            "bytes_transferred": size * has_waiting,
            "n_met": ended.lateness_ns != UNKNOWN,
            "n_last": ended.is_last,
            "late_ns": ended.lateness_ns * ended.is_last,
        }
        keys = self._series_of(ended.member, ended.func)
        series, last = groups.factorize(keys), ended.take(ended.is_last)
        empty = Distribution(_MAX_EXACT_OPS)
        return _Sums(
            _new_table().reduce(columns),
            groups.group_max(keys, series),
            empty.summarise(series, ended.duration_ns),
            empty.summarise(self.index.worker[last.member], last.lateness_ns),
        )

    def summarise(self, window: Window) -> tuple[_Ended, _Sums]:
        ended = _ended(window)
        return ended, self._sums(ended)

    def add(self, summary: tuple[_Ended, _Sums]) -> None:
        if len(summary[0]):
            self._recent.append(summary)
            since_ns = summary[0].end_ns.min() - self._window_ns
            self._recent = [each for each in self._recent if each[0].end_ns.max() >= since_ns]

    def snapshot(
        self, facts: TraceFacts, stuck: list[Finding], preview: Window | None = None
    ) -> Snapshot:
        """Sum up the last `window_ns`. `preview` has the operations that have not been added."""
        metadata, workers = facts.metadata, np.arange(self.index.n_workers)
        started_ns = min(process.started_ns for process in metadata.processes)
        window_ns = max(min(self._window_ns, metadata.last_seen_ns - started_ns), 1)
        since_ns = metadata.last_seen_ns - window_ns
        table, durations, lateness = (
            _new_table(),
            Distribution(_MAX_EXACT_OPS),
            Distribution(_MAX_EXACT_OPS),
        )
        for ended, of_all in self._recent + ([] if preview is None else [self.summarise(preview)]):
            is_recent = ended.end_ns >= since_ns
            sums = of_all if is_recent.all() else self._sums(ended.take(is_recent))
            table.add(sums.by_member)
            durations.add(sums.durations, sums.series)
            lateness.add(sums.lateness, workers)
        return Snapshot(
            now_ns=metadata.last_seen_ns,
            window_ns=window_ns,
            n_ranks=len(workers),
            has_ended=metadata.has_exited,
            idle_ns=facts.idle_ns,
            rates=self._rates(table.rows(), durations, metadata.shapes.funcs, window_ns / 1e9),
            latest_ranks=self._latest_ranks(table.rows(), lateness),
            stuck=stuck,
            notes=facts.source_notes,
        )

    def _rates(
        self, rows: Columns, durations: Distribution, funcs: list[str | None], seconds: float
    ) -> list[Rate]:
        """Return a rate for each series, with the one that took most time first."""
        keys, series = np.unique(self._series_of(rows["member"], rows["func"]), return_inverse=True)
        times = durations.quantiles(keys, np.arange(len(keys)), len(keys), MEDIAN)
        rates = []
        for number in np.argsort(-times.total, kind="stable").tolist():
            own, key = rows_of(rows, series == number), int(keys[number])
            total = {name: int(column.sum()) for name, column in own.items()}
            func, n_workers = funcs[key % 2**_FUNC_BITS], len(set(self.index.worker[own["member"]]))
            factor = bus_factor(func, int(self.index.n_ranks[own["member"]].max()))
            waiting_ns, transfer_ns = total["waiting_ns"], total["transfer_ns"]
            n_bytes = total["bytes_transferred"]
            rates.append(
                Rate(
                    comm=self._families[key >> _FUNC_BITS],
                    func=func,
                    calls_per_s=total["calls"] / n_workers / seconds,
                    bytes_per_s=total["bytes"] / n_workers / seconds,
                    p50_ns=round(times.quantiles[number, 0]),
                    waiting_share=waiting_ns / (waiting_ns + transfer_ns)
                    if waiting_ns + transfer_ns
                    else None,
                    busbw_gb_per_s=n_bytes / transfer_ns * factor
                    if n_bytes and transfer_ns
                    else None,
                )
            )
        return rates

    def _latest_ranks(self, rows: Columns, lateness: Distribution) -> list[LateRank]:
        """Return the ranks with the most lateness in the collectives that they started last."""
        workers, worker = np.arange(self.index.n_workers), self.index.worker[rows["member"]]
        n_met, n_last, late_ns = (
            groups.group_sum(rows[name], worker, len(workers))
            for name in ("n_met", "n_last", "late_ns")
        )
        median_ns = lateness.quantiles(workers, workers, len(workers), MEDIAN).quantiles[:, 0]
        order = np.argsort(-late_ns, kind="stable")
        return [
            LateRank(self.index.world_rank[w], float(n_last[w] / n_met[w]), round(median_ns[w]))
            for w in order[n_last[order] > 0][:_MAX_RANKS].tolist()
        ]
