"""Cuts short excerpts out of the timeline, for the page to draw.

An excerpt has a row for each of a few ranks, and a *bar* for each of their operations. A *worker*
is one rank of the job, identified by its index in the trace.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nccl_prof.exports.gpu_curves import curves
from nccl_prof.exports.lanes import lanes_of
from nccl_prof.sql.database import Database

# These limits keep the page small, and each excerpt readable.
MAX_RANKS = 16
_MAX_OPS_PER_RANK = 100
_MAX_OPS = 800
_OPEN = ("running", "queued")

_COLUMNS = """collective, worker, comm, func, seq, bytes, call_ns, start_ns, waiting_ns, end_ns,
    state, step, region"""

# This selects each worker's operations that are nearest to a time. It leaves out those that were
# aborted on a communicator without which the job went on.
_AROUND = f"""
SELECT {_COLUMNS}
FROM ops WHERE worker IN ({{workers}}) AND coalesce(start_ns, call_ns) IS NOT NULL
    AND (state != 'aborted' OR (worker, comm) NOT IN (FROM raw_abandoned_members))
QUALIFY row_number() OVER (PARTITION BY worker
    ORDER BY abs(coalesce(start_ns, call_ns) - {{at_ns}}), op) <= {{most}}"""

# This selects the first `$half` and the last `$half` operations to start in each collective.
_FIRST_AND_LAST = f"""
SELECT {_COLUMNS}
FROM ops WHERE collective IN (SELECT unnest($collectives)) AND end_ns IS NOT NULL
QUALIFY row_number() OVER (PARTITION BY collective ORDER BY start_ns, op) <= $half
    OR row_number() OVER (PARTITION BY collective ORDER BY start_ns DESC, op) <= $half"""


@dataclass
class Bar:
    """Describes one rank's operation, as the timeline draws it."""

    collective: int
    rank: int
    comm: str
    func: str | None
    seq: int | None
    bytes: int | None
    call_ns: int | None
    start_ns: int | None
    waiting_ns: int | None
    end_ns: int | None
    state: str
    step: int | None
    region: str | None
    from_ns: int
    to_ns: int  # An unfinished operation is drawn up to its process's last write.
    lane: int = 0  # Bars of one rank that overlap are drawn in different lanes of its row.
    # If one of these is set, the excerpt is there to show it.
    gap_ns: int = 0  # The time before the operation in which the rank ran no NCCL kernel.
    channel_lag_ns: int = 0  # The time at its end in which only a slow channel still ran.


@dataclass(frozen=True)
class Excerpt:
    title: str
    view_ns: tuple[int, int]
    ranks: list[int]
    n_ranks: int  # `ranks` is a sample of this many.
    bars: list[Bar]
    marked_ranks: list[int]  # These are highlighted as the ones to blame.
    collective: int | None = None  # If this is set, the other operations are drawn paler.
    comm: str | None = None  # The filters on the page go by this and the next.
    funcs: list[str | None] = field(default_factory=list)
    finding: int | None = None  # The index of the finding that it is an example of.
    has_neighbours: bool = True  # If not, it holds only the collective itself.
    curves: list[dict[str, object]] = field(default_factory=list)  # Of the first marked rank's GPU.


def listed(numbers: Iterable[int]) -> str:
    """Format numbers for an SQL list. That may not be empty, so -1 is always added."""
    return ", ".join(map(str, [-1, *numbers]))


def sample_workers(workers: Iterable[int], wanted: Iterable[int]) -> list[int]:
    """Pick the workers to draw: the wanted ones, and an even spread of the others."""
    chosen = list(dict.fromkeys(wanted))[: MAX_RANKS // 2]
    rest = [worker for worker in workers if worker not in chosen]
    places = np.linspace(0, len(rest) - 1, min(MAX_RANKS - len(chosen), len(rest)))
    return sorted(chosen + [rest[round(place)] for place in places])


def _bars(database: Database, sql: str, parameters: object = None) -> list[Bar]:
    """Make a bar of each row of a query that selects `_COLUMNS`, in order of rank and time."""
    index, bars = database.index, []
    seen = "SELECT worker, last_seen_ns FROM workers JOIN processes USING (process)"
    last_seen_ns = dict(database.execute(seen).fetchall())
    result = database.execute(sql, parameters)
    names = [column[0] for column in result.description]
    for values in sorted(result.fetchall(), key=repr):
        row = dict(zip(names, values, strict=True))
        worker, comm = row.pop("worker"), row.pop("comm")
        if row["state"] == "aborted":  # It is drawn like any operation that never finished.
            row["state"] = "queued" if row["start_ns"] is None else "running"
        from_ns = row["call_ns"] if row["start_ns"] is None else row["start_ns"]
        to_ns = last_seen_ns[worker] if row["state"] in _OPEN else row["end_ns"] or 0
        rank, name = index.world_rank[worker], index.comm_name[comm]
        bars.append(Bar(**row, rank=rank, comm=name, from_ns=from_ns, to_ns=max(to_ns, from_ns)))
    return sorted(bars, key=lambda bar: (bar.rank, bar.from_ns))


def _on_lanes(bars: list[Bar]) -> list[Bar]:
    spans = np.array([(bar.rank, bar.from_ns, bar.to_ns) for bar in bars], np.int64).reshape(-1, 3)
    for bar, lane in zip(bars, lanes_of(*spans.T).tolist(), strict=True):
        bar.lane = lane
    return bars


def bars_around(database: Database, workers: list[int], at_ns: int) -> list[Bar]:
    """Return these workers' operations that are nearest to a time, in order of rank and time."""
    most = min(_MAX_OPS_PER_RANK, _MAX_OPS // len(workers))
    bars = _bars(database, _AROUND.format(workers=listed(workers), at_ns=at_ns, most=most))
    # What is queued behind an unfinished operation would only hide it.
    unfinished = [bar for bar in bars if bar.state in _OPEN]
    unfinished.sort(key=lambda bar: (bar.state != "running", bar.call_ns or 0), reverse=True)
    oldest = {bar.rank: bar for bar in unfinished}
    return _on_lanes([bar for bar in bars if bar.state not in _OPEN or oldest[bar.rank] is bar])


def bars_of_collectives(
    database: Database, collectives: Sequence[int], max_bars: int
) -> dict[int, list[Bar]]:
    """Return the operations that were first and last to start in each of many collectives."""
    half = int(np.clip(max_bars // (2 * len(collectives)), 1, MAX_RANKS // 2))
    by_collective = defaultdict(list)
    for bar in _bars(database, _FIRST_AND_LAST, {"collectives": collectives, "half": half}):
        by_collective[bar.collective].append(bar)
    return {collective: _on_lanes(bars) for collective, bars in by_collective.items()}


def with_gpu_curves(database: Database, excerpt: Excerpt) -> Excerpt:
    """Add the metrics of the GPU that the excerpt is about. Call `make_titles` first."""
    if not excerpt.has_neighbours:
        return excerpt
    worker = database.index.world_rank.index([*excerpt.marked_ranks, *excerpt.ranks][0])
    first_ns, last_ns = excerpt.view_ns
    # Add the view's own width on each side of it.
    around_ns = 2 * first_ns - last_ns, 2 * last_ns - first_ns
    return replace(excerpt, curves=curves(database, worker, *around_ns))
