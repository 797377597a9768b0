"""Runs the user's own SQL on a trace's tables."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import duckdb

from nccl_base.display import MAX_ROWS, rows_html
from nccl_base.errors import Error
from nccl_prof.sql import csv_text
from nccl_prof.sql.database import Connection, Session

# Rows are fetched in batches of this many, so that memory does not grow with the result.
BATCH_ROWS = 10_000

Batch = list[tuple[Any, ...]]


class Rows(list[dict[str, Any]]):
    """Holds a dict for each row. It is a list whose `repr` and HTML show only the first rows."""

    def __init__(self, rows: Iterable[dict[str, Any]] = (), columns: Iterable[str] = ()) -> None:
        super().__init__(rows)
        self._columns = list(columns)  # A result with no rows still has a heading.

    def __repr__(self) -> str:
        if len(self) <= MAX_ROWS:
            return super().__repr__()
        return f"[{self[0]!r}, {self[1]!r}, ... ({len(self):,} rows in all)]"

    def __str__(self) -> str:
        return super().__repr__()  # A program that prints its rows must get them all.

    def _repr_html_(self) -> str:
        return rows_html(self, list(self[0]) if self else self._columns)


@dataclass(frozen=True)
class RowStream:
    """Gives a running query's rows in batches. Its session must run nothing else meanwhile."""

    columns: list[str]
    batches: Iterator[Batch]

    def as_dicts(self) -> Iterator[list[dict[str, Any]]]:
        for batch in self.batches:
            yield [dict(zip(self.columns, row, strict=True)) for row in batch]


def distinct_names(names: list[str]) -> list[str]:
    """Rename repeated column names, since a row would lose one of them as a JSON object."""
    result: list[str] = []
    for name in names:
        candidates = (f"{name}_{n}" if n else name for n in range(len(names) + 1))
        result.append(
            next(c for c in candidates if c not in result and (c == name or c not in names))
        )
    return result


@contextmanager
def explaining_errors(session: Session) -> Iterator[None]:
    """Turn DuckDB's errors into ours. One can come with any batch, and not only at the start."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            raise
        session.interrupt()  # Its threads would otherwise carry on.
        raise KeyboardInterrupt from None
    except (duckdb.Error, UnicodeError) as error:
        message = str(error).strip()
        if isinstance(error, duckdb.CatalogException) and "Table with name" in message:
            tables = session.execute("SHOW TABLES").fetchall()
            public = ", ".join(name for (name,) in tables if not name.startswith("raw_"))
            message = f"{message.splitlines()[0]} The tables are: {public}."
        raise Error(f"the query failed. {message}") from None


def check_sql(session: Session, sql: str) -> None:
    """Raise an error for SQL that holds no statement, or that is not valid Unicode."""
    sql.encode()  # DuckDB would answer bytes that are not UTF-8 with a TypeError.
    if not session.has_statements(sql):
        raise Error("the query is empty. Try: SELECT * FROM ops LIMIT 10")


def _batches(session: Session, result: Connection) -> Iterator[Batch]:
    with explaining_errors(session):
        while batch := result.fetchmany(BATCH_ROWS):
            yield batch


def stream_rows(session: Session, sql: str, parameters: Any = None) -> RowStream:
    """Start a query, and return its rows in batches that are fetched as they are needed."""
    with explaining_errors(session):
        check_sql(session, sql)
        result = session.execute(sql, parameters)
    columns = distinct_names([column[0] for column in result.description or []])
    return RowStream(columns, _batches(session, result) if columns else iter(()))


def fetch_rows(session: Session, sql: str, parameters: Any = None) -> Rows:
    """Run a query, and return all of its rows."""
    stream = stream_rows(session, sql, parameters)
    return Rows((row for batch in stream.as_dicts() for row in batch), stream.columns)


def stream_csv(session: Session, sql: str) -> Iterator[str]:
    """Yield a query's result as CSV, many lines at a time."""
    with explaining_errors(session):
        check_sql(session, sql)
        types = session.create_view("raw_result", sql)
        ((heading,),) = session.execute(csv_text.select_heading(types)).fetchall()
        lines = session.execute(csv_text.select_lines("raw_result", types.values()))
    texts = ("".join([line for (line,) in batch]) for batch in _batches(session, lines))
    yield heading + next(texts, "")  # A query that fails at once then prints nothing.
    yield from texts
