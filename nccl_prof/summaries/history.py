"""Gathers the summaries below a folder into each job's history, whichever nodes they came from.

A summary is a Parquet file in which a monitor saved a job's sums for each minute. One job may have
had a monitor on each node, and each monitor's files for it form one *series*.
"""

import math
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nccl_base.errors import Error
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array
from nccl_prof.reader.files import SUMMARY_SUFFIX
from nccl_prof.sql.database import connect, parquet_scan
from nccl_prof.summaries.files import Header, SummaryFile, read_header, reading
from nccl_prof.summaries.intervals import INTERVAL_NS

# A cell is one rank in one interval. To limit memory, a history with more uses longer intervals.
_MAX_CELLS = 2_000_000
_SUMS = ("own_ns", "nccl_ns", "n_kernels", "n_steps", "bytes")
_BY_RANK = f"""
SELECT start_unix_ns, world_rank, any_value(host) AS host, any_value(gpu_uuid) AS gpu_uuid,
  max(stage) AS stage, {", ".join(f"sum({name})::DOUBLE AS {name}" for name in _SUMS)}
FROM {{}} GROUP BY ALL
"""


@dataclass
class SummarisedJob:
    """Holds the files of one job, from one monitor or from one on each node."""

    series: set[str] = field(default_factory=set)  # The names of its files begin with these.
    files: list[Path] = field(default_factory=list)
    headers: list[Header] = field(default_factory=list)

    @property
    def findings(self) -> list[dict[str, Any]]:
        """Return what the monitors found at the time, each as it was last seen."""
        seen = sorted((f for each in self.headers for f in each.findings), key=_seen_unix_ns)
        return list({finding["key"]: finding for finding in seen}.values())


def _seen_unix_ns(finding: dict[str, Any]) -> int:
    return int(finding["seen_unix_ns"])


@dataclass(frozen=True)
class History:
    """Holds a job's sums. Each table has a row for each interval, and a column for each rank."""

    start_unix_ns: Array
    interval_ns: int
    # These four have a value for each rank.
    world_rank: list[int]
    host: list[str]
    gpu_uuid: list[str | None]
    stage: Array  # The pipeline stage, or -1 outside a pipeline.
    # The rest are the tables.
    own_ns: Array  # The time in which none of the rank's NCCL kernels was running.
    nccl_ns: Array
    n_kernels: Array
    n_steps: Array  # This is 0 if the job has no steps.
    bytes: Array


def summary_files(folder: Path) -> list[SummaryFile]:
    """List the summaries in a folder and in all folders below it."""
    paths = (
        Path(parent, name)
        for parent, _, names in os.walk(folder)
        for name in names
        if name.endswith(SUMMARY_SUFFIX)
    )
    return sorted(filter(None, map(SummaryFile.at, filter(Path.is_file, paths))))


def find_jobs(files: list[SummaryFile], problems: list[str]) -> list[SummarisedJob]:
    """Group files by job. Copies of a file count once, and damaged ones add to `problems`."""
    by_series: dict[tuple[str, str], dict[int, tuple[Path, Header]]] = defaultdict(dict)
    # Of two copies of a file that was still growing, the later is the more complete.
    for file in sorted(files, key=lambda file: file.path.stat().st_mtime_ns):
        try:
            header = read_header(file.path)
        except Error as error:
            problems.append(str(error))
        else:
            by_series[header.folder, file.series][file.number] = file.path, header
    jobs: dict[str, SummarisedJob] = defaultdict(SummarisedJob)
    for (_, name), series in by_series.items():
        # Take `run` from the series' last file. A monitor computes it from the ranks that it has
        # seen, so a file that was written before all of them had appeared may have another value.
        job = jobs[series[max(series)][1].run]
        job.series.add(name)
        for _, (path, header) in sorted(series.items()):
            job.files.append(path)
            job.headers.append(header)
    return list(jobs.values())


def read_history(job: SummarisedJob, problems: list[str]) -> History | None:
    """Return a job's history, or None if it has no kernels. Damaged files add to `problems`."""
    with connect(temp_directory="") as connection:
        has_table = False
        for path in job.files:
            command = "INSERT INTO cells" if has_table else "CREATE TABLE cells AS"
            try:
                with reading(path):
                    connection.execute(f"{command} {_BY_RANK.format(parquet_scan([path]))}")
                has_table = True
            except Error as error:
                problems.append(str(error))
        if not has_table:
            return None
        ranks = connection.execute(
            "SELECT world_rank, coalesce(any_value(host), ''), any_value(gpu_uuid), "
            "coalesce(mode(stage), -1), count(DISTINCT start_unix_ns) "
            "FROM cells WHERE n_kernels > 0 GROUP BY 1 ORDER BY 1"
        ).fetchall()
        if not ranks:
            return None
        world_rank, host, gpu_uuid, stage, n_intervals = map(list, zip(*ranks, strict=True))
        interval_ns = INTERVAL_NS * math.ceil(max(n_intervals) * len(ranks) / _MAX_CELLS)
        cells = connection.execute(
            f"SELECT start_unix_ns // {interval_ns} AS interval, world_rank, "
            f"{', '.join(f'coalesce(sum({name}), 0) AS {name}' for name in _SUMS)} "
            "FROM cells WHERE n_kernels > 0 GROUP BY ALL"
        ).fetchnumpy()
    row = groups.factorize(cells["interval"])
    column = np.searchsorted(world_rank, cells["world_rank"])
    tables = np.zeros((len(_SUMS), groups.n_groups(row), len(ranks)))
    tables[:, row, column] = [cells[name] for name in _SUMS]
    start_unix_ns = cells["interval"][groups.first_rows(row)] * interval_ns
    return History(start_unix_ns, interval_ns, world_rank, host, gpu_uuid, np.array(stage), *tables)
