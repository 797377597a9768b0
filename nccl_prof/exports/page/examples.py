"""Finds, for each finding, a short excerpt of the timeline that shows it.

A *finding* is one fault that the diagnosis found. If no excerpt fits, it gets no example, since a
wrong one would mislead.

A *worker* is one rank of the job, identified by its index in the trace. Its *own time* is the time
in which none of its NCCL kernels runs, and a *gap* is one unbroken piece of that. Its *peers* are
the ranks that make the same calls, and its *excess* is how much more own time it has than they do.
The tables in `compared` have a `row` for each step and a column for each worker.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nccl_base.units import format_ns, named_ranks
from nccl_prof.analysis.filters import Condition
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.diagnosis.findings import Finding
from nccl_prof.diagnosis.slowdown.peers import Comparison
from nccl_prof.exports.page.step_charts import is_from_summaries, over_other_stages, step_numbers
from nccl_prof.exports.page.timeline_excerpts import (
    Bar,
    Excerpt,
    bars_around,
    listed,
    sample_workers,
)
from nccl_prof.exports.page.worst_collectives import (
    excerpt_of,
    name_of,
    workers_by_start,
    worst_collectives,
)
from nccl_prof.reader.columns import Array
from nccl_prof.sql.database import Database

# Each example costs a few passes over the trace.
_MAX_EXAMPLES = 8
# A step is an example of a delay only if it has over this share of that delay.
_MIN_SHARE_OF_DELAY = 0.5
# A delay that is spread over a step is shown as the whole step. If one gap holds this share of it,
# the example is of that gap alone.
_MIN_SHARE_IN_ONE_GAP = 0.5

# This gives the fields of `_Gap` for each of one worker's operations between two times.
_GAPS = """
FROM (
    SELECT collective, start_ns, end_ns, greatest(start_ns - coalesce(max(end_ns) OVER (
        ORDER BY start_ns, op ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), $from_ns), 0)
    FROM ops WHERE worker = $worker AND start_ns >= $from_ns AND end_ns <= $to_ns
) ORDER BY start_ns, end_ns"""

# This finds the operations in which one channel ended last, and by how much.
_CHANNEL_LAGS = """
SELECT any_value(collective) AS collective, any_value(worker) AS worker,
    max(c.end_ns) FILTER (channel = {channel}) - max(c.end_ns) FILTER (channel <> {channel})
        AS lag_ns
FROM ops JOIN channels c USING (op)
WHERE {where} AND c.timing <> 'suspect' AND ops.end_ns IS NOT NULL GROUP BY op HAVING lag_ns > 0"""


class _Gap(NamedTuple):
    """Describes an operation, and the time before it in which its rank ran no NCCL kernel."""

    collective: int
    start_ns: int
    end_ns: int
    gap_ns: int


def _mark_gaps(bars: list[Bar], ranks: list[int], from_ns: int, to_ns: int) -> list[Bar]:
    """Mark the own time of some ranks between two times. Each rank's bars are in order of time."""
    busy_until_ns: dict[int, int] = {}
    for bar in bars:
        previous_ns = busy_until_ns.get(bar.rank, bar.from_ns)
        if bar.rank in ranks and from_ns < bar.from_ns <= to_ns:
            bar.gap_ns = max(bar.from_ns - previous_ns, 0)
        busy_until_ns[bar.rank] = max(previous_ns, bar.to_ns)
    return bars


class _Examples:
    """Finds an excerpt for each kind of finding. `compared` is None if the job has no steps."""

    def __init__(self, database: Database, account: Account, compared: Comparison | None) -> None:
        self._database, self._account, self._compared = database, account, compared
        self._index = database.index
        self._worker_of = {rank: at for at, rank in enumerate(self._index.world_rank)}

    def _workers(self, finding: Finding) -> list[int]:
        return [self._worker_of[rank] for rank in finding.ranks if rank in self._worker_of]

    def _comms(self, names: list[str]) -> str:
        """Return the numbers of the named communicators, for an SQL list."""
        wanted = set(names)
        return listed(at for at, name in enumerate(self._index.comm_name) if name in wanted)

    def _gaps(self, compared: Comparison, row: int, worker: int) -> list[_Gap]:
        from_ns, to_ns = (
            int(each[row, worker])
            for each in (compared.cells.first_start_ns, compared.cells.end_ns)
        )
        found = self._database.execute(
            _GAPS, {"worker": worker, "from_ns": from_ns, "to_ns": to_ns}
        )
        return [_Gap(*values) for values in found.fetchall()]

    def _stretch(
        self, title: str, span_ns: tuple[int, int], wanted: list[int], blamed: list[int]
    ) -> Excerpt:
        """Return an excerpt of a span of time, with the own time of the `blamed` workers marked.

        The `wanted` workers are the first choice for drawing.
        """
        workers = sample_workers(range(self._index.n_workers), wanted)
        from_ns, to_ns = span_ns
        marked = self._index.ranks(set(blamed) & set(workers))
        bars = bars_around(self._database, workers, (from_ns + to_ns) // 2)
        margin_ns = (to_ns - from_ns) // 10 + 1
        return Excerpt(
            title=title,
            view_ns=(from_ns - margin_ns, to_ns + margin_ns),
            ranks=self._index.ranks(workers),
            n_ranks=self._index.n_workers,
            bars=_mark_gaps(bars, marked, from_ns, to_ns),
            marked_ranks=marked,
        )

    def _typical_cell(
        self, compared: Comparison, excess_ns: Array, finding: Finding
    ) -> tuple[int, int] | None:
        """Return the step's row and the worker whose delay is closest to the finding's."""
        delay_ns = finding.evidence["delay_per_step_ns"]
        is_possible = compared.cells.is_present & (excess_ns > _MIN_SHARE_OF_DELAY * delay_ns)
        ends_ns = compared.times.start_ns + compared.times.duration_ns
        is_possible[ends_ns <= finding.evidence["since_ns"]] = False
        if finding.ranks:
            is_possible &= np.isin(np.arange(self._index.n_workers), self._workers(finding))
        if not is_possible.any():
            return None
        error_ns = np.where(is_possible, abs(excess_ns - delay_ns), np.inf)
        row, worker = np.unravel_index(error_ns.argmin(), error_ns.shape)
        return int(row), int(worker)

    def _step_name(self, compared: Comparison, row: int) -> str:
        return f"step {step_numbers(self._account, compared.times)[row]:,}"

    def _late_in_collective(self, finding: Finding) -> Excerpt | None:
        """Return the worst collective that a blamed rank was last to start, if there is one."""
        if not (blamed := self._workers(finding)):
            return None
        having = f"last_worker IN ({listed(blamed)}) AND end_ns >= {finding.evidence['since_ns']}"
        found = worst_collectives(self._database, Condition(), having)
        return excerpt_of(self._database, found[0], blamed) if found else None

    def late_rank(self, finding: Finding) -> Excerpt | None:
        """Show a typical slow step of the blamed rank, beside a healthy peer.

        If no step fits, show a collective to which the rank came last.
        """
        compared = self._compared
        if compared is None or not (
            cell := self._typical_cell(compared, compared.excess_ns, finding)
        ):
            return self._late_in_collective(finding)
        row, worker = cell
        excess_ns, cells = compared.excess_ns[row], compared.cells
        is_peer = (compared.role == compared.role[worker]) & cells.is_present[row]
        peer = int(np.where(is_peer, abs(excess_ns), np.inf).argmin())
        own, usual = (self._gaps(compared, row, each) for each in (worker, peer))
        span_ns = int(cells.first_start_ns[row, worker]), int(cells.end_ns[row, worker])
        wanted = [worker, peer]
        if own and len(own) == len(usual):
            extra_ns, late = max((a.gap_ns - b.gap_ns, a) for a, b in zip(own, usual, strict=True))
            wanted += workers_by_start(self._database, late.collective)
            if extra_ns >= _MIN_SHARE_IN_ONE_GAP * excess_ns[worker]:
                span_ns = late.start_ns - late.gap_ns, late.end_ns
        title = (
            f"In {self._step_name(compared, row)}, rank {self._index.world_rank[worker]} spends "
            f"{format_ns(excess_ns[worker])} longer outside NCCL than its peers"
        )
        return self._stretch(title, span_ns, wanted, self._workers(finding) or [worker])

    def slow_stage(self, finding: Finding) -> Excerpt | None:
        """Show a typical step in which a pipeline stage works longer than the others."""
        if (compared := self._compared) is None:
            return None
        excess_ns = over_other_stages(self._account, compared)
        if (cell := self._typical_cell(compared, excess_ns, finding)) is None:
            return None
        row, worker = cell
        title = (
            f"In {self._step_name(compared, row)}, stage {finding.cause} works "
            f"{format_ns(excess_ns[cell])} longer than the median other stage"
        )
        span_ns = int(compared.cells.first_start_ns[cell]), int(compared.cells.end_ns[cell])
        return self._stretch(title, span_ns, [worker], self._workers(finding))

    def slowdown(self, finding: Finding) -> Excerpt | None:
        """Show the steps just before and after the whole job became slower."""
        times = self._account.all_times
        row = int(np.searchsorted(times.start_ns, finding.evidence["since_ns"]))
        if self._compared is None or not 0 < row < len(times) - 1:
            return None
        # The step in which the job changed may be only partly slow, so the next one is drawn too.
        before_ns, _, after_ns = times.duration_ns[row - 1 : row + 2].tolist()
        if after_ns <= before_ns:
            return None
        number = step_numbers(self._account, times)
        title = (
            f"Step {number[row - 1]:,} takes {format_ns(before_ns)}, "
            f"and step {number[row + 1]:,} takes {format_ns(after_ns)}"
        )
        span_ns = int(times.start_ns[row - 1]), int(times.start_ns[row + 1]) + after_ns
        return self._stretch(title, span_ns, [], [])

    def _of_collective(self, collective: int, blamed: list[int], what: str) -> Excerpt | None:
        """Return an excerpt of one collective. `what` is the clause that ends its title."""
        found = worst_collectives(self._database, Condition(), f"collective = {collective}")
        if not found:
            return None
        title = f"In {name_of(self._database, found[0])}, {what}"
        return replace(excerpt_of(self._database, found[0], blamed), title=title)

    def slow_channel(self, finding: Finding) -> Excerpt | None:
        """Show a collective in which the slow channel ends late by about its median lag."""
        evidence, channel = finding.evidence, int(finding.cause)
        where = f"comm IN ({self._comms(evidence['comms'][:1])})"
        sql = f"""FROM ({_CHANNEL_LAGS.format(channel=channel, where=where)})
            ORDER BY abs(lag_ns - {evidence["lag_p50_ns"]}), collective, worker LIMIT 1"""
        if not (typical := self._database.execute(sql).fetchall()):
            return None
        ((collective, _, lag_ns),) = typical
        what = f"channel {channel} finishes {format_ns(lag_ns)} after the others"
        if (excerpt := self._of_collective(collective, [], what)) is None:
            return None
        sql = _CHANNEL_LAGS.format(channel=channel, where=f"collective = {collective}")
        lags = self._database.execute(sql).fetchall()
        lag_of_rank = {self._index.world_rank[worker]: lag for _, worker, lag in lags}
        for bar in excerpt.bars:
            if bar.collective == collective:
                bar.channel_lag_ns = lag_of_rank.get(bar.rank, 0)
        return excerpt

    def slow_link(self, finding: Finding) -> Excerpt | None:
        """Show a collective in which a send waits for the network for about its median time."""
        evidence = finding.evidence
        sql = f"""SELECT collective, t.worker, net_wait_ns // steps AS wait_ns
            FROM transfers t JOIN ops USING (op)
            WHERE is_send AND t.worker IN ({listed(self._workers(finding))}) AND steps > 0
                AND channel IN ({listed(evidence["channels"])}) AND net_wait_ns IS NOT NULL
                AND t.comm IN ({self._comms(evidence["comms"])}) AND ops.end_ns IS NOT NULL
            ORDER BY abs(wait_ns - {evidence["net_wait_p50_ns"]}), op LIMIT 1"""
        if not (typical := self._database.execute(sql).fetchall()):
            return None
        ((collective, worker, wait_ns),) = typical
        what = (
            f"rank {self._index.world_rank[worker]} waits {format_ns(wait_ns)} "
            "for the network on each step of a send"
        )
        return self._of_collective(collective, [worker], what)

    def mismatch(self, finding: Finding) -> Excerpt | None:
        """Show the collective in which the blamed ranks' call differs from the others'."""
        evidence, blamed = finding.evidence, self._workers(finding)
        sql = f"""SELECT min(collective) FROM ops WHERE comm IN ({self._comms([evidence["comm"]])})
            AND worker IN ({listed(blamed)}) AND func = ? AND seq = ?"""
        ((collective,),) = self._database.execute(
            sql, [evidence["func"], evidence["seq"]]
        ).fetchall()
        if collective is None:
            return None
        what = f"the call of {named_ranks(finding.ranks)} differs from the others"
        return self._of_collective(collective, blamed, what)


def examples_of(
    database: Database, account: Account, compared: Comparison | None, findings: list[Finding]
) -> list[Excerpt]:
    """Return an excerpt for each of the first findings, where one can be found."""
    examples = _Examples(database, account, compared)
    finder_of_kind: dict[str, Callable[[Finding], Excerpt | None]] = {
        "straggler": examples.late_rank,
        "imbalance": examples.late_rank,
        "slow_stage": examples.slow_stage,
        "slowdown": examples.slowdown,
        "slow_channel": examples.slow_channel,
        "slow_link": examples.slow_link,
        "mismatch": examples.mismatch,
    }
    found = []
    for place, finding in enumerate(findings[:_MAX_EXAMPLES]):
        if finding.kind not in finder_of_kind or is_from_summaries(finding):
            continue
        if (excerpt := finder_of_kind[finding.kind](finding)) is not None:
            found.append(replace(excerpt, finding=place))
    return found
