"""Prepares the GPUs' metrics for drawing, on the page and in Perfetto."""

import numpy as np

from nccl_prof.analysis.gpu_use import title_of
from nccl_prof.sql.database import Database

# A curve on the page needs no more points than a chart has pixels to show them.
_MAX_POINTS = 400
# This is SQL for a sample's value. A count, whose name ends in ".sum", becomes a rate per second.
RATE = (
    "CASE WHEN metric LIKE '%.sum' THEN value * 1e9 / nullif(end_ns - start_ns, 0) ELSE value END"
)


def make_titles(database: Database) -> bool:
    """Create the table `raw_titles`, with each metric's `title`, `unit` and `scale`.

    Return whether the trace has any metrics.
    """
    rows = []
    for (metric,) in database.execute("SELECT DISTINCT metric FROM gpu_metrics").fetchall():
        title, unit, scale = title_of(metric)
        title = f"{title} ({unit})" if unit else title
        rows.append({"metric": metric, "title": title, "unit": unit, "scale": scale})
    database.create("raw_titles", rows, "metric TEXT, title TEXT, unit TEXT, scale DOUBLE")
    return bool(rows)


def curves(database: Database, worker: int, from_ns: int, to_ns: int) -> list[dict[str, object]]:
    """Return a curve for each metric of one rank's GPU, as a few hundred means over time.

    `worker` is the rank's index in the trace. Samples from other ranks on the same GPU count too.
    Call `make_titles` first.
    """
    gpu, bin_ns = database.index.gpu, (to_ns - from_ns) // _MAX_POINTS + 1
    rows = database.execute(
        f"""SELECT title, unit, list(start_ns ORDER BY start_ns), list(end_ns ORDER BY start_ns),
            list(round(value / scale, 2) ORDER BY start_ns)
        FROM (
            SELECT metric, min(start_ns) AS start_ns, max(end_ns) AS end_ns, avg({RATE}) AS value
            FROM gpu_metrics
            WHERE worker IN ? AND end_ns >= ? AND start_ns <= ? AND isfinite({RATE})
            GROUP BY metric, start_ns // {bin_ns}
        ) JOIN raw_titles USING (metric) GROUP BY title, unit ORDER BY unit, title""",
        [np.flatnonzero(gpu == gpu[worker]).tolist(), from_ns, to_ns],
    ).fetchall()
    names = ("title", "unit", "start_ns", "end_ns", "value")
    return [dict(zip(names, row, strict=True)) for row in rows]
