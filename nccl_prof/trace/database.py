"""Collects a reader's rows, and makes the DuckDB database that holds the tables."""

import json
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import duckdb
import numpy as np

from nccl_prof.trace.details import joined
from nccl_prof.trace.schema import ARRAYS, ROWS, VIEWS
from nccl_prof.trace.streams import Columns

Database = duckdb.DuckDBPyConnection


class Tables:
    def __init__(self) -> None:
        self._arrays: dict[str, list[Columns]] = defaultdict(list)
        self._rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._numbers: dict[str, dict[Hashable, int]] = defaultdict(dict)

    def add_columns(self, table: str, columns: Columns) -> None:
        """Takes the columns out of `columns`."""
        self._arrays[table].append(
            {name: np.ascontiguousarray(columns.pop(name), t) for name, t in ARRAYS[table].items()}
        )

    def add_row(self, table: str, **values: Any) -> None:
        self._rows[table].append(values)

    def number_of(self, table: str, key: Hashable, **values: Any) -> int:
        """Adds a row the first time that `key` is seen. Its first column numbers it."""
        numbers = self._numbers[table]
        if key not in numbers:
            numbers[key] = len(numbers)
            self.add_row(table, **{ROWS[table].split()[0]: numbers[key]}, **values)
        return numbers[key]

    def connect(self) -> Database:
        database = duckdb.connect(config={"autoinstall_known_extensions": False})
        database.execute("SET enable_progress_bar = false; SET python_enable_replacements = false")
        for table, types in ARRAYS.items():
            pieces = self._arrays.pop(table, [{name: np.empty(0, t) for name, t in types.items()}])
            database.register(f"raw_{table}", joined(pieces))
        for table, columns in ROWS.items():
            # As one JSON value, which is far quicker than a parameter for each cell.
            types_json = json.dumps([dict(column.split() for column in columns.split(","))])
            database.execute(
                f"CREATE TABLE {table} AS SELECT unnest(from_json(?, ?), max_depth := 2)",
                [json.dumps(self._rows[table]), types_json],
            )
        database.execute(VIEWS)
        return database
