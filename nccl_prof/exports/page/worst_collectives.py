"""Finds the worst collective of each communicator and function, and makes an excerpt of it.

The worst is the one that lost most time: the spread of its ranks' starts, plus what its transfer
took beyond the median for its size. An *excerpt* is a short piece of the timeline for the page to
draw. A *worker* is one rank of the job, identified by its index in the trace.
"""

from dataclasses import dataclass

from nccl_base.units import format_ns
from nccl_prof.analysis.filters import Condition
from nccl_prof.exports.page.charts import MAX_SERIES
from nccl_prof.exports.page.timeline_excerpts import (
    Excerpt,
    bars_around,
    bars_of_collectives,
    sample_workers,
)
from nccl_prof.sql.database import Database

# An excerpt with the neighbouring operations costs a pass over the trace, so only a few get them.
_MAX_WITH_NEIGHBOURS = 8
# An excerpt tries to include this many of the ranks that were last to start.
_N_LATEST_RANKS = 4

# A communicator's first operation waits for its connections, and a pipeline's sends for the bubble.
# Such waits are expected, so those collectives come last.
_WORST = """
FROM (
    SELECT collective, comm, func, other_func, seq, first_ns, end_ns, spread_ns, last_worker,
        n_workers,
        spread_ns + transfer_ns - median(transfer_ns) OVER (PARTITION BY comm, func, bytes)
            AS excess_ns, is_pair::INT + 2 * is_first::INT AS expectedness
    FROM (
        SELECT collective, any_value(comm) AS comm, min(func) AS func, max(func) AS other_func,
            min(seq) AS seq, max(bytes) AS bytes, min(start_ns) AS first_ns, max(end_ns) AS end_ns,
            max(start_ns) - min(start_ns) AS spread_ns, min(duration_ns) AS transfer_ns,
            arg_max(worker, start_ns::HUGEINT * 2147483648 + worker) AS last_worker,
            count(DISTINCT worker) AS n_workers,
            count(*) <= 2 AND bool_or(peer IS NOT NULL) AS is_pair,
            coalesce(min(number) = 1, false) OR min(start_ns) < {warm_up_end_ns} AS is_first
        FROM ops WHERE end_ns IS NOT NULL GROUP BY collective HAVING bool_or({only})
    ) WHERE {having}
) QUALIFY row_number() OVER (
    PARTITION BY comm, func ORDER BY expectedness, excess_ns DESC, first_ns) = 1"""


@dataclass(frozen=True)
class Collective:
    """Holds one row of `_WORST`."""

    collective: int
    comm: int
    func: str | None
    other_func: str | None  # This differs from `func` where sends are matched with receives.
    seq: int | None
    first_ns: int
    end_ns: int
    spread_ns: int  # From the first rank's start to the last rank's.
    last_worker: int
    n_workers: int
    excess_ns: float  # The time that it lost.
    expectedness: int  # 1 for a send and its receive, plus 2 for a first or a warm-up operation.

    @property
    def view_ns(self) -> tuple[int, int]:
        margin_ns = max((self.end_ns - self.first_ns) // 2, 1)
        return self.first_ns - margin_ns, self.end_ns + margin_ns


def worst_collectives(
    database: Database,
    only: Condition,
    having: str = "true",
    warm_up_end_ns: int | None = None,
) -> list[Collective]:
    """Return the worst collective of each communicator and function, with the very worst first.

    `having` is SQL that narrows the choice.
    """
    sql = _WORST.format(only=only.sql, having=having, warm_up_end_ns=warm_up_end_ns or 0)
    worst: list[Collective] = []
    for session in database.by_window("Drawing"):
        worst += [Collective(*row) for row in session.execute(sql, only.parameters).fetchall()]
        worst.sort(key=lambda each: (each.expectedness, -each.excess_ns, each.collective))
        best_of_series: dict[tuple[int, str | None], Collective] = {}
        for each in worst:
            best_of_series.setdefault((each.comm, each.func), each)
        worst = list(best_of_series.values())
    return worst


def name_of(database: Database, found: Collective) -> str:
    """Return text such as 'AllReduce #12 on "dp"'."""
    func = found.func if found.func == found.other_func else f"{found.other_func} and {found.func}"
    number = "" if found.seq is None else f" #{found.seq}"
    return f'{func or "Unknown"}{number} on "{database.index.comm_name[found.comm]}"'


def _title(database: Database, found: Collective) -> str:
    title = f"{name_of(database, found)}: {format_ns(found.end_ns - found.first_ns)}"
    if found.n_workers == 1:
        return title
    last = database.index.world_rank[found.last_worker]
    return f"{title}, rank {last} came {format_ns(found.spread_ns)} after the first"


def workers_by_start(database: Database, collective: int) -> list[int]:
    """Return a collective's workers, in the order in which they started it."""
    sql = """SELECT worker FROM ops WHERE collective = ? AND start_ns IS NOT NULL
        GROUP BY worker ORDER BY min(start_ns), worker"""
    return [worker for (worker,) in database.execute(sql, [collective]).fetchall()]


def excerpt_of(database: Database, found: Collective, blamed: list[int]) -> Excerpt:
    """Return a collective with the operations around it. The `blamed` workers are marked."""
    by_start = workers_by_start(database, found.collective)
    blamed = [worker for worker in blamed if worker in by_start]
    wanted = [found.last_worker, by_start[0], *blamed, *by_start[-_N_LATEST_RANKS:]]
    workers = sample_workers(sorted(by_start), wanted)
    return Excerpt(
        title=_title(database, found),
        view_ns=found.view_ns,
        ranks=database.index.ranks(workers),
        n_ranks=len(by_start),
        bars=bars_around(database, workers, found.first_ns),
        marked_ranks=database.index.ranks(blamed),
        collective=found.collective,
        comm=database.index.comm_name[found.comm],
        funcs=[found.func, found.other_func],
    )


def worst_excerpts(database: Database, worst: list[Collective], max_bars: int) -> list[Excerpt]:
    """Return an excerpt for each collective. Only the worst few have their neighbours."""
    # The very worst comes first, then the worst of each function, and then all the others.
    worst_of_func = {each.func: each for each in reversed(worst)}
    ordered = list(dict.fromkeys([*worst[:1], *worst_of_func.values(), *worst]))[:MAX_SERIES]
    excerpts = [excerpt_of(database, each, []) for each in ordered[:_MAX_WITH_NEIGHBOURS]]
    if not (rest := ordered[_MAX_WITH_NEIGHBOURS:]):
        return excerpts
    bars = bars_of_collectives(database, [each.collective for each in rest], max_bars)
    return excerpts + [
        Excerpt(
            title=_title(database, each),
            view_ns=each.view_ns,
            ranks=sorted({bar.rank for bar in bars[each.collective]}),
            n_ranks=each.n_workers,
            bars=bars[each.collective],
            marked_ranks=[],
            collective=each.collective,
            comm=database.index.comm_name[each.comm],
            funcs=[each.func, each.other_func],
            has_neighbours=False,
        )
        for each in rest
    ]
