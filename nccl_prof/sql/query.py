"""Runs the user's own SQL on a trace's tables."""

from dataclasses import dataclass
from typing import Any

import duckdb

from nccl_base.errors import Error
from nccl_prof.sql.database import Session


@dataclass(frozen=True)
class Answer:
    columns: list[str]
    rows: list[tuple[Any, ...]]

    def as_objects(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


def _distinct(names: list[str]) -> list[str]:
    """Rename repeated column names, since a row would lose one of them as a JSON object."""
    result: list[str] = []
    for name in names:
        candidates = (f"{name}_{n}" if n else name for n in range(len(names) + 1))
        result.append(
            next(c for c in candidates if c not in result and (c == name or c not in names))
        )
    return result


def run_query(database: Session, sql: str, parameters: Any = None) -> Answer:
    if not sql.strip(" \t\r\n;"):
        raise Error("the query is empty. Try: SELECT * FROM ops LIMIT 10")
    try:
        result = database.execute(sql, parameters)
        columns = [column[0] for column in result.description or []]
        return Answer(_distinct(columns), result.fetchall() if columns else [])
    except RuntimeError as error:
        if not isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            raise
        database.interrupt()  # Its threads would otherwise carry on.
        raise KeyboardInterrupt from None
    except (duckdb.Error, UnicodeError) as error:
        message = str(error).strip()
        if isinstance(error, duckdb.CatalogException) and "Table with name" in message:
            tables = database.execute("SHOW TABLES").fetchall()
            public = ", ".join(name for (name,) in tables if not name.startswith("raw_"))
            message = f"{message.splitlines()[0]} The tables are: {public}."
        raise Error(f"the query failed. {message}") from None
