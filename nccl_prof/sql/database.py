"""Serves a trace as SQL tables. A large trace's rows are kept in temporary Parquet files.

A trace is read one *window* at a time, which is a batch of its operations. The *large tables*, such
as `ops` and `channels`, grow with the trace, and are stored window by window. The *small tables*,
such as `workers` and `comms`, come from its metadata. `schema` defines both.
"""

import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from nccl_base.errors import Error
from nccl_prof.pipeline.window import Window
from nccl_prof.reader.columns import UNKNOWN, Columns, n_rows
from nccl_prof.reader.metadata import TraceMetadata
from nccl_prof.reader.workspace import IDLE_BYTES, Workspace
from nccl_prof.sql.schema import ARRAYS, ROWS, VIEWS

Connection = duckdb.DuckDBPyConnection
_MAX_OPS = 2**31 - 1  # The column `op` has 32 bits.
# Each of DuckDB's threads needs memory of its own.
_MAX_THREADS = 8


def quoted(text: object) -> str:
    """Return text as an SQL string literal."""
    return "'" + str(text).replace("'", "''") + "'"


def path_list(files: list[Path]) -> str:
    """Return an SQL list of exactly these files."""
    # DuckDB would take these characters for a glob pattern.
    literal = {ord(character): f"[{character}]" for character in "[*?"}
    return f"[{', '.join(quoted(str(file).translate(literal)) for file in files)}]"


def parquet_scan(files: list[Path]) -> str:
    # DuckDB would take name=value in a path for a column.
    return f"read_parquet({path_list(files)}, hive_partitioning = false)"


def connect(**settings: str | int) -> Connection:
    """Open a database in memory that installs no extension and prints no progress bar."""
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, **settings})
    # Otherwise, a query could read one of our Python variables as if it were a table.
    connection.execute("SET python_enable_replacements = false")
    # In Jupyter without ipywidgets, DuckDB has no progress bar, and refuses even to turn it off.
    with suppress(duckdb.InvalidInputException):
        connection.execute("SET enable_progress_bar = false")
    return connection


@contextmanager
def with_clear_errors() -> Iterator[None]:
    """Turn DuckDB's errors for a lack of memory or of disk into ours."""
    try:
        yield
    except duckdb.OutOfMemoryException:
        raise MemoryError from None
    except duckdb.IOException as error:
        why = str(error).splitlines()[0]
        raise Error(f"a working file failed. If a disk is full, set TMPDIR. ({why})") from None


@dataclass(frozen=True)
class StoredWindow:
    """Holds one window's large tables, each as arrays or as a file. Empty ones are left out."""

    texts: Mapping[int, str | None]  # The names that its rows refer to by number.
    arrays: dict[str, Columns]
    files: dict[str, Path] = field(default_factory=dict)


def _tables_of(window: Window) -> dict[str, Columns]:
    """Return a window's rows of each large table, with the columns and types of `ARRAYS`."""
    ops, first_op = window.ops, window.first_op
    if first_op + len(ops) > _MAX_OPS:
        raise Error(f"SQL takes at most {_MAX_OPS:,} operations. Open the trace's end with --last.")
    rows, tagged = np.arange(len(ops)), np.flatnonzero(ops.user_tag)
    channels = window.batch.channels_of(rows)
    matched = {"collective": window.first_collective + window.collective, "pattern": window.pattern}
    tables = {
        "ops": vars(ops) | matched | {"op": first_op + rows, "waiting_ns": window.waiting_ns},
        "user_tags": {"op": first_op + tagged, "user_tag": ops.user_tag[tagged]},
        "channels": vars(channels),
        **window.details,
    }
    stored: dict[str, Columns] = {}
    for table, columns in tables.items():
        if n_rows(columns):
            # `row` is an operation's place in this window, and `op` its place in the trace.
            row = columns.get("row")
            op = {} if row is None else {"op": np.where(row >= 0, first_op + row, UNKNOWN)}
            types = ARRAYS[table].items()
            stored[table] = {
                n: np.ascontiguousarray((columns | op)[n], dtype) for n, dtype in types
            }
    return stored


class Store:
    """Collects the large tables, in memory or in temporary Parquet files."""

    def __init__(self, work: Workspace, in_memory: bool) -> None:
        self.windows: list[StoredWindow] = []
        self.steps: list[StoredWindow] = []  # Steps span windows, so they are kept apart.
        self._work, self._writer = work, None if in_memory else connect(threads=1)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer is not None:
            self._writer.close()

    def _stored(self, texts: Mapping[int, str | None], tables: dict[str, Columns]) -> StoredWindow:
        if self._writer is None:
            return StoredWindow(texts, tables)
        files = {}
        for table, columns in tables.items():
            files[table] = self._work.scratch / f"{table}-{uuid.uuid4().hex}.parquet"
            self._writer.register("rows", columns)
            # Parquet version 2 has delta encoding, which stores timestamps in few bytes.
            self._writer.execute(
                f"COPY rows TO {quoted(files[table])} (FORMAT parquet, PARQUET_VERSION v2, "
                "COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0)"
            )
            self._writer.unregister("rows")
        return StoredWindow(texts, {}, files)

    def add_windows(self, windows: Iterable[Window]) -> None:
        # With `map`, no window stays alive while the next one is read.
        self.windows += map(lambda each: self._stored(each.texts, _tables_of(each)), windows)  # noqa: C417

    def add_steps(self, rows: Columns) -> None:
        if n_rows(rows):
            columns: Columns = {
                name: rows[name].astype(dtype) for name, dtype in ARRAYS["steps"].items()
            }
            self.steps.append(self._stored({}, {"steps": columns}))


def _attach(connection: Connection, windows: Sequence[StoredWindow]) -> None:
    """Make the large tables consist of these windows' rows, for this connection alone."""
    for table, types in ARRAYS.items():
        held = [window.arrays[table] for window in windows if table in window.arrays]
        files = [window.files[table] for window in windows if table in window.files]
        if len(held) < 2 and not files:
            no_rows: Columns = {name: np.empty(0, dtype) for name, dtype in types.items()}
            connection.register(f"raw_{table}", held[0] if held else no_rows)
            continue
        sources = [parquet_scan(files)] if files else []
        for number, columns in enumerate(held):
            sources.append(f"raw_{table}_{number}")
            connection.register(sources[-1], columns)
        union = " UNION ALL ".join(f"FROM {source}" for source in sources)
        connection.execute(f"CREATE TEMP VIEW raw_{table} AS {union}")


class Session:
    """Runs SQL on the small tables, and on the large tables' rows from some of the windows."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def execute(self, sql: str, parameters: Any = None) -> Connection:
        return self._connection.execute(sql, parameters)

    def has_statements(self, sql: str) -> bool:
        return bool(self._connection.extract_statements(sql))

    def relation(self, sql: str, parameters: Any = None) -> duckdb.DuckDBPyRelation:
        """Run statements, and return the last one's result. A query runs only once that is read."""
        rows = self._connection.sql(sql, params=parameters)
        # For a statement such as SET, DuckDB 1 gives None where DuckDB 2 gives this empty result.
        return self._connection.sql("SELECT true AS Success LIMIT 0") if rows is None else rows

    def create_view(self, view: str, sql: str) -> dict[str, str]:
        """Make a view of the last statement's result, and return the type of each column."""
        self._connection.register(view, self.relation(sql))
        return {name: kind for name, kind, *_ in self.execute(f"DESCRIBE {view}").fetchall()}

    def create(self, table: str, rows: list[dict[str, Any]], columns: str) -> None:
        """Create a small table. `columns` is such as "worker INT, host TEXT"."""
        types = dict(column.split() for column in columns.split(","))
        # One JSON value is far quicker than a parameter for each cell.
        self.execute(
            f"CREATE OR REPLACE TABLE {table} AS SELECT unnest(from_json(?, ?), max_depth := 2)",
            [json.dumps(rows), json.dumps([types])],
        )

    def interrupt(self) -> None:
        self._connection.interrupt()

    def integers(self, sql: str, parameters: Any = None) -> Columns:
        """Return the result as columns of integers, with 0 in place of NULL."""
        fetched = self.execute(sql, parameters).fetchnumpy()
        return {
            name: np.ma.filled(c, 0).astype(np.int64, copy=False) for name, c in fetched.items()
        }

    @contextmanager
    def registered(self, name: str, columns: Columns) -> Iterator[None]:
        """Let SQL read NumPy columns as the table `name`, until the block ends."""
        self._connection.register(name, columns)
        try:
            yield
        finally:
            self._connection.unregister(name)


class Database(Session):
    """Runs SQL on a whole trace."""

    def __init__(
        self, store: Store, metadata: TraceMetadata, families: Mapping[str, str], work: Workspace
    ) -> None:
        """Create the tables.

        `families` maps each communicator's name to its family. A family is a set of communicators
        that do the same thing for different ranks, such as all the tensor-parallel groups.
        """
        windows = store.windows
        n_threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        super().__init__(connect(threads=n_threads, temp_directory=""))
        self.metadata, self.index, self.work = metadata, metadata.index, work
        self._windows = windows
        if any(window.files for window in windows) or work.limit_bytes:
            self.execute("SET temp_directory = ?", [str(work.scratch / "spilled")])
        if work.limit_bytes is not None:
            # DuckDB gets two thirds of what is left once Python and its libraries are loaded.
            self.execute(f"SET memory_limit = '{(work.limit_bytes - IDLE_BYTES) * 2 // 3}B'")
        _attach(self._connection, windows + store.steps)
        texts = windows[-1].texts if windows else {}
        private: dict[str, list[dict[str, Any]]] = {
            "raw_shapes": [
                vars(shape) | {"shape": number, "has_root": shape.has_root}
                for number, shape in enumerate(metadata.shapes.all)
            ],
            "raw_texts": [{"text": number, "value": text} for number, text in texts.items()],
            "raw_families": [{"name": name, "family": each} for name, each in families.items()],
        }
        for table, columns in ROWS.items():
            rows = (
                private[table] if table in private else [vars(r) for r in getattr(metadata, table)]
            )
            self.create(table, rows, columns)
        self.execute(VIEWS)

    def by_window(self, what: str) -> Iterator[Session]:
        """Yield a session for each window in turn, so that SQL on it needs little memory.

        `what` is the label of the progress bar.
        """
        if len(self._windows) == 1:
            yield self
            return
        for window in self.work.with_progress(what, self._windows):
            with self._connection.cursor() as cursor:
                _attach(cursor, [window])
                yield Session(cursor)

    def close(self) -> None:
        self._connection.close()
