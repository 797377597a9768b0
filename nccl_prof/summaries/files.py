"""Writes and reads the Parquet files that hold summaries. See docs/reference/monitor.md.

A file has some of one job's rows, as one monitor saw them. A row holds the sums for one interval of
time and one *member*, which is one rank of one communicator. The file's metadata holds a `Header`
and a *checkpoint*, which is all that a restarted monitor needs to go on. So one atomic write keeps
the rows and the checkpoint consistent.
"""

import errno
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import duckdb

from nccl_base.drafts import atomic_write
from nccl_base.errors import Error
from nccl_prof.reader.files import SUMMARY_SUFFIX
from nccl_prof.sql.database import Connection, connect, path_list, quoted
from nccl_prof.summaries.intervals import BUCKETS, INTERVAL_NS, Intervals

VERSION = 1
_NAME = re.compile(r"(?P<series>.+)\.(?P<number>\d{6,9})" + re.escape(SUMMARY_SUFFIX), re.DOTALL)
_HEADER_KEY, _CHECKPOINT_KEY = "nccl_prof", "nccl_prof_checkpoint"
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The SQL types of the fields of `intervals.Member`, which explains them. `member` is the member's
# place in `Intervals.members`.
_MEMBER_TYPES = {
    **dict.fromkeys(("host", "gpu_uuid", "comm", "family"), "TEXT"),
    **dict.fromkeys(("member", "world_rank", "comm_size", "stage"), "INT"),
    "has_all_ranks": "BOOL",
    "kernels_per_step": "DOUBLE",
}
# Selects a file's rows. `sums` is the table from `Intervals.columns`. `$members` is a JSON list of
# the members, which `unnest` turns into a row for each member and a column for each field.
_ROWS = f"""
SELECT $run AS run, $job_id AS job_id, start_unix_ns, {INTERVAL_NS}::BIGINT AS interval_ns,
  host, gpu_uuid, world_rank, stage, family, comm, comm_size,
  n_ops, bytes, n_kernels, (n_kernels / kernels_per_step)::FLOAT AS n_steps, own_ns, nccl_ns,
  if(has_all_ranks, waiting_ns, NULL) AS waiting_ns,
  if(has_all_ranks, nccl_ns - waiting_ns, NULL) AS transfer_ns,
  [{", ".join(BUCKETS)}] AS latency_counts, n_lost
FROM sums JOIN (SELECT unnest(from_json($members, $types), max_depth := 2)) USING (member)
ORDER BY member, start_unix_ns
"""


@dataclass(frozen=True)
class Header:
    """Describes the job that a summary file belongs to."""

    run: str  # An id that the monitor computes. It is the same on all the nodes of one job.
    job_id: str  # The scheduler's id for the job.
    folder: str  # The trace's folder, as the monitor saw it.
    began_unix_ns: int
    state: str  # One of running, exited and killed.
    # Each has the fields of a `Finding` except `evidence` and `victims`. It also has `key`, which
    # identifies it from file to file, and `seen_unix_ns`, when the monitor last saw it.
    findings: list[dict[str, Any]]
    takes_turns: bool = False  # Its ranks take turns on a GPU, so their times cannot be compared.
    version: int = VERSION


@dataclass(frozen=True, order=True)
class SummaryFile:
    """A summary file's path, and the two parts of its name, SERIES.NUMBER."""

    series: str  # One monitor's files for one job all have this name.
    number: int
    path: Path

    @classmethod
    def at(cls, path: Path) -> "SummaryFile | None":
        """Parse a path's name. Return None if it is not the name of a summary."""
        found = _NAME.fullmatch(path.name)
        return found and cls(found["series"], int(found["number"]), path)


def name_of(series: str, number: int) -> str:
    return f"{series}.{number:06}{SUMMARY_SUFFIX}"


@cache
def _connection() -> Connection:
    # A file is replaced again and again under one name, so nothing of it may be cached.
    return connect(threads=1, temp_directory="", enable_external_file_cache=False)


def write(path: Path, header: Header, checkpoint: object, intervals: Intervals) -> None:
    """Write a summary file atomically. On failure, raise OSError and leave any old file intact."""
    members = [vars(each) | {"member": number} for number, each in enumerate(intervals.members)]
    parameters = {"members": json.dumps(members), "types": json.dumps([_MEMBER_TYPES])}
    metadata = {_HEADER_KEY: asdict(header), _CHECKPOINT_KEY: checkpoint}
    pairs = ", ".join(f"{key}: {quoted(json.dumps(value))}" for key, value in metadata.items())
    connection = _connection()
    connection.register("sums", intervals.columns())
    try:
        with atomic_write(path) as draft:
            connection.execute(
                f"COPY ({_ROWS}) TO {quoted(draft)} "
                f"(FORMAT parquet, COMPRESSION zstd, KV_METADATA {{{pairs}}})",
                parameters | {"run": header.run, "job_id": header.job_id},
            )
    except duckdb.IOException as error:
        # DuckDB gives only a message, so the error number is recovered from its text.
        code = next((code for code in _DISK_ERRORS if os.strerror(code) in str(error)), errno.EIO)
        raise OSError(code, os.strerror(code)) from None
    finally:
        connection.unregister("sums")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a damaged file may raise into an error that names it."""
    try:
        yield
    except (duckdb.Error, ValueError, TypeError, KeyError):
        why = "is damaged" if os.access(path, os.R_OK) else "cannot be read"
        raise Error(f"the summary {path} {why}, and is left out.") from None


def _metadata(path: Path, key: str) -> Any:
    sql = f"SELECT value FROM parquet_kv_metadata({path_list([path])}) WHERE key = {quoted(key)}"
    [(text,)] = _connection().execute(sql).fetchall()
    return json.loads(text)


def read_header(path: Path) -> Header:
    with reading(path):
        fields = _metadata(path, _HEADER_KEY)
        if fields["version"] > VERSION:
            raise Error(
                f"the summary {path} has format {fields['version']}, which is newer than this "
                f"nccl-prof reads (up to {VERSION}). Upgrade nccl-prof."
            )
        return Header(**fields)


def read_checkpoint(path: Path) -> Any:
    with reading(path):
        return _metadata(path, _CHECKPOINT_KEY)
