"""Computes the data of the charts of operations, within a size that does not grow with the trace.

A *series* is a communicator and a function. A *cell* holds the totals of one series at one position
(`y`, `x`) of a chart, so that the page can add up whichever series the user chooses. An operation's
*lateness* is how long after its collective's first rank it started. A *worker* is one rank of the
job, and `only` is the user's filters.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nccl_prof.analysis.filters import Condition
from nccl_prof.analysis.latency import OperationLatency
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Columns, joined, n_rows, rows_of
from nccl_prof.sql.database import Database

# These limits keep the page at a few megabytes, so that a browser draws it in seconds.
MAX_SERIES = 3000
BINS_PER_DOUBLING = 8  # The latency histogram has this many bins for each factor of two.
# The lateness chart aims at `_TIME_CELLS` cells, with a number of columns within `_TIME_BINS`.
_TIME_BINS, _TIME_CELLS = (20, 120), 50_000
_MAX_POINTS = 10_000

KEYS = ("series", "y", "x")
# When cells are merged, this column keeps its largest value. The others are added up.
_PEAK = "peak_ns"

_CHOSEN = """(FROM {table} WHERE {only}) o
    JOIN (SELECT series, comm AS its_comm, func AS its_func, usual_n_channels FROM raw_series)
        ON comm = its_comm AND func IS NOT DISTINCT FROM its_func
    JOIN (SELECT worker, world_rank FROM workers) USING (worker)"""

# `others_ns` is the mean time of the other channels of the same operation.
_WITH_CHANNELS = """JOIN (
    SELECT op, channel, duration_ns AS took_ns,
        (all_ns - duration_ns) / nullif(n_timed - 1, 0) AS others_ns
    FROM channels JOIN (
        SELECT op, sum(duration_ns)::DOUBLE AS all_ns, count(duration_ns) AS n_timed
        FROM channels WHERE timing <> 'suspect' GROUP BY op
    ) USING (op) WHERE timing <> 'suspect' AND duration_ns IS NOT NULL
) USING (op)"""

_WITH_RECEIVER = """JOIN (SELECT comm AS its_comm, rank AS peer, world_rank AS receiver
    FROM members JOIN workers USING (worker)) USING (its_comm, peer) WHERE func = 'Send'"""

# The stages of a healthy pipeline reach a collective of the whole job at different times.
_LATE_WITHIN_STAGE = """(
    SELECT * REPLACE (
        lateness_ns - min(lateness_ns) OVER (PARTITION BY collective, stage) AS lateness_ns)
    FROM raw_late_ops JOIN raw_stages USING (worker))"""


@dataclass(frozen=True)
class Cells:
    """Holds a heat map. It has the columns in `KEYS`, and others with each cell's values."""

    columns: Columns
    block: int = 1  # How many ranks share a row, which has the first one's number.


@dataclass(frozen=True)
class Charts:
    series: list[dict[str, object]]
    n_series_left_out: int
    channels: Cells  # Latency by rank and channel.
    lateness: Cells  # By rank and stretch of time.
    first_ns: int
    stretch_ns: int  # The lateness chart's columns are this wide, and begin at `first_ns`.
    latency: Cells  # By the log2 of size and of latency.
    peers: Cells  # Bytes by sender and receiver.
    bandwidth: list[tuple[int, int, str, float]]  # Series, bytes, algorithm, GB/s.


def _merged(columns: Columns) -> Columns:
    """Merge the rows that are in the same cell."""
    cell = groups.factorize(*(columns[name] for name in KEYS))
    return {
        name: groups.group_max(column, cell)
        if name in (*KEYS, _PEAK)
        else np.bincount(cell, column)
        for name, column in columns.items()
    }


def thinned(cells: Cells, rank_axes: str, max_cells: int) -> Cells:
    """Merge neighbouring ranks until there are at most `max_cells` cells.

    `rank_axes` names the axes that hold ranks: "y", "yx" or "". If there are still too many cells
    when nothing is left to merge, the rest are dropped.
    """
    block, columns = cells.block, cells.columns
    while n_rows(columns) > max_cells and any(columns[axis].max() >= block for axis in rank_axes):
        block *= 2
        columns = _merged(columns | {axis: columns[axis] // block * block for axis in rank_axes})
    return Cells(rows_of(columns, slice(max_cells)), block)


class _CellQuery:
    """Aggregates the chosen operations in cells. `y`, `x` and the values are SQL expressions."""

    def __init__(self, database: Database, only: Condition) -> None:
        self._database, self._only = database, only

    def __call__(
        self, y: str, x: str, values: dict[str, str], rest: str = "", table: str = "ops"
    ) -> Cells:
        """Return the cells. `rest` is SQL for further joins, and for a WHERE clause."""
        chosen = _CHOSEN.format(table=table, only=self._only.sql)
        listed = ", ".join(f"coalesce({sql}, 0)::DOUBLE AS {name}" for name, sql in values.items())
        sql = f"""FROM (SELECT series, {y} AS y, {x} AS x, {listed} FROM {chosen} {rest}
            GROUP BY 1, 2, 3) WHERE y IS NOT NULL AND x IS NOT NULL"""
        parts: list[Columns] = []
        for session in self._database.by_window("Drawing"):
            found = session.execute(sql, self._only.parameters).fetchnumpy()
            parts.append(
                {
                    name: np.asarray(column, int if name in (*KEYS, _PEAK) else float)
                    for name, column in found.items()
                }
            )
            parts = [_merged(joined(parts))]
        return Cells(parts[0])


class _Series(NamedTuple):
    comm: int
    func: str | None
    name: str
    n_workers: int
    n_calls: int
    usual_n_channels: int  # The operations with this many channels took most time.


def _series(database: Database, only: Condition) -> list[_Series]:
    """Return the series, with those that took most time first."""
    rows = database.execute(
        f"""SELECT comm, func, name, max(n_workers), sum(n_calls),
            first(n_channels ORDER BY total_ns DESC NULLS LAST, n_channels)
        FROM (
            SELECT comm, func, n_channels, count(DISTINCT worker) AS n_workers, count(*) AS n_calls,
                sum(duration_ns) AS total_ns
            FROM ops WHERE {only.sql} GROUP BY comm, func, n_channels
        ) JOIN comms USING (comm) GROUP BY comm, func, name
        ORDER BY sum(total_ns) DESC NULLS LAST, comm, func""",
        only.parameters,
    ).fetchall()
    return [_Series(*row) for row in rows]


def _bandwidth(
    rows: list[OperationLatency], number: dict[tuple[str, str | None], int]
) -> list[tuple[int, int, str, float]]:
    """Return the points of the bandwidth chart. `number` gives the index of each series."""
    points = [
        (
            number[row.comm, row.func],
            row.bytes,
            "/".join(filter(None, (row.algo, row.proto))),
            float(f"{rate:.4g}"),
        )
        for row in sorted(rows, key=lambda row: -(row.total_ns or 0))
        if (row.comm, row.func) in number and row.bytes
        if (rate := row.transfer_busbw_gb_per_s or row.busbw_gb_per_s)
    ]
    return points[:_MAX_POINTS]


def _channels(query: _CellQuery) -> Cells:
    """Sum up each channel's times, in such a way that channels are compared on the same calls.

    `n` and `total_ns` count only the calls with the usual number of channels. `extra_ns` is how
    much longer the channel took than the other channels of the same operations, which took
    `others_ns`.
    """
    is_usual = "FILTER (n_channels = usual_n_channels)"
    values = {
        "n": f"count(*) {is_usual}",
        "total_ns": f"sum(took_ns) {is_usual}",
        "others_ns": "sum(others_ns)",
        "extra_ns": "sum(took_ns - others_ns)",
    }
    return query("world_rank", "channel", values, _WITH_CHANNELS)


def _late_ops(database: Database, account: Account) -> str:
    """Return SQL for the table of operations with their lateness."""
    if account.stage.max(initial=-1) < 1:
        return "raw_late_ops"
    stages = [{"worker": at, "stage": stage} for at, stage in enumerate(account.stage.tolist())]
    database.create("raw_stages", stages, "worker INT, stage INT")
    return _LATE_WITHIN_STAGE


def charts(
    database: Database,
    only: Condition,
    rows: list[OperationLatency],
    account: Account,
    warm_up_end_ns: int | None,
) -> Charts:
    """Compute the charts' data. The caller must limit the heat maps' size with `thinned`."""
    found = _series(database, only)
    kept = found[:MAX_SERIES]
    database.create(
        "raw_series",
        [{"series": at, **each._asdict()} for at, each in enumerate(kept)],
        "series INT, comm INT, func TEXT, usual_n_channels INT",
    )
    # Ranks come far apart while they make their connections, and that is no fault.
    is_warm = "true" if warm_up_end_ns is None else f"start_ns >= {warm_up_end_ns}"
    ((first_ns, last_ns),) = database.execute(
        f"""SELECT coalesce(min(start_ns), 0), coalesce(max(start_ns), 0)
        FROM ops WHERE {only.sql} AND {is_warm}""",
        only.parameters,
    ).fetchall()
    n_bins = int(np.clip(_TIME_CELLS // max(sum(each.n_workers for each in kept), 1), *_TIME_BINS))
    # A bin with no collective in it is a gap, so there are fewer bins than a rank has calls.
    n_bins = min(n_bins, max([1, *(each.n_calls // each.n_workers // 2 for each in kept)]))
    if warm_up_end_ns is not None:
        n_bins = min(n_bins, max(account.ledger.n_steps // 2, 1))
    stretch_ns, query = (last_ns - first_ns) // n_bins + 1, _CellQuery(database, only)
    family = {comm: each.name for each in account.shape.families for comm in each.comms}
    return Charts(
        series=[
            {"comm": each.name, "family": family[each.name], "func": each.func or "Unknown"}
            for each in kept
        ],
        n_series_left_out=len(found) - len(kept),
        channels=_channels(query),
        lateness=query(
            "world_rank",
            f"(start_ns - {first_ns}) // {stretch_ns}",
            {"n": "count(*)", _PEAK: "max(lateness_ns)"},
            f"WHERE lateness_ns IS NOT NULL AND {is_warm}",
            _late_ops(database, account),
        ),
        first_ns=first_ns,
        stretch_ns=stretch_ns,
        latency=query(
            "CASE WHEN bytes > 0 THEN ceil(log2(bytes)) ELSE -1 END",
            f"floor({BINS_PER_DOUBLING} * log2(greatest(duration_ns, 1)))",
            {"n": "count(*)", "total_ns": "sum(duration_ns)"},
            "WHERE duration_ns IS NOT NULL",
        ),
        peers=query(
            "world_rank", "receiver", {"n": "count(*)", "sent": "sum(bytes)"}, _WITH_RECEIVER
        ),
        bandwidth=_bandwidth(rows, {(each.name, each.func): at for at, each in enumerate(kept)}),
    )
