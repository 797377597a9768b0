"""Exports the tables as Parquet or CSV.

The trace is read one *window* at a time, which is a batch of its operations. Each window is written
to a temporary Parquet file, and those are then joined into the output.
"""

from collections.abc import Sequence
from pathlib import Path

import duckdb

from nccl_base.errors import Error
from nccl_prof.analysis.filters import Condition, Filters
from nccl_prof.exports.output import Exported, Written, replacing, scratch_file
from nccl_prof.exports.request import OpenTrace, Request
from nccl_prof.sql.csv_text import without_formula
from nccl_prof.sql.database import Database, Session, parquet_scan, quoted
from nccl_prof.sql.schema import ROWS

# The filters choose operations. These tables keep the rows of those operations or their
# collectives.
_TABLES_BY_OP = ("ops", "channels", "transfers", "phases")
_TABLES_BY_COLLECTIVE = ("collectives", "peer_bytes")
# These are also written window by window, but the filters do not apply to them.
_TABLES_BY_WORKER = ("net_requests", "launches", "proxy_states", "gpu_metrics", "pc_samples")
# An output with one of these endings was meant as a file, so no folder of that name is made.
_FILE_ENDINGS = (".csv", ".parquet", ".tsv", ".json", ".gz", ".xlsx")
# These are not divided into windows, and the filters do not apply to them.
_WHOLE_TABLES = ("steps", *(table for table in ROWS if not table.startswith("raw_")))
TABLES = (*_TABLES_BY_OP, *_TABLES_BY_COLLECTIVE, *_TABLES_BY_WORKER, *_WHOLE_TABLES)


def _select(table: str, only: Condition) -> tuple[str, dict[str, list[str]]]:
    """Return the query for a table's rows that pass the filters, and its parameters."""
    key = (
        "op" if table in _TABLES_BY_OP else "collective" if table in _TABLES_BY_COLLECTIVE else None
    )
    order = f"ORDER BY {key}" if key and table != "channels" else ""
    if key is None or only.is_all:
        return f"FROM {table} {order}", {}
    chosen = f"SELECT {key} FROM ops WHERE {only.sql}"
    return f"FROM {table} WHERE {key} IN ({chosen}) {order}", only.parameters


def _write_temporary_files(database: Database, table: str, only: Condition) -> list[Path]:
    sql, parameters = _select(table, only)

    def write(session: Session) -> Path:
        file = scratch_file(database.work)
        session.execute(f"COPY ({sql}) TO {quoted(file)} (FORMAT parquet)", parameters)
        return file

    sessions = [database] if table in _WHOLE_TABLES else database.by_window(f"Exporting {table}")
    return [write(session) for session in sessions]


def _select_for_spreadsheets(database: Database, source: str) -> str:
    """Return a query that puts a quote before text that a spreadsheet would run as a formula."""
    columns = [
        without_formula(f'"{name}"', kind) + f' AS "{name}"'
        for name, kind, *_ in database.execute(f"DESCRIBE FROM {source}").fetchall()
    ]
    return f"SELECT {', '.join(columns)} FROM {source}"


def _targets(output: Path, to: str, tables: Sequence[str] | None) -> dict[str, Path]:
    """Return the file to write for each requested table. `output` is one file, or a folder."""
    names = [name.strip().lower() for given in tables or () for name in given.split(",")]
    if unknown := [name for name in names if name not in TABLES]:
        raise Error(f"there is no table {unknown[0]!r}. There are: {', '.join(TABLES)}.")
    if output.suffix.lower() != f".{to}":
        if output.is_file() or (output.suffix.lower() in _FILE_ENDINGS and not output.is_dir()):
            raise Error(f"{output} is neither a folder nor a name that ends in .{to}.")
        return {table: output / f"{table}.{to}" for table in names or TABLES}
    if len(set(names)) > 1:
        raise Error(f"{output} can hold one table. For several, name a folder.")
    return {names[0] if names else "ops": output}


def _write_table(database: Database, table: str, only: Condition, to: str, target: Path) -> Written:
    files = _write_temporary_files(database, table, only)
    source = parquet_scan(files)
    sql = _select_for_spreadsheets(database, source) if to == "csv" else f"FROM {source}"
    with replacing(target) as draft:
        try:
            copy = f"COPY ({sql}) TO {quoted(draft.absolute())} (FORMAT {to})"
            ((n_rows,),) = database.execute(copy).fetchall()
        except duckdb.IOException as error:
            raise Error(f"cannot write {target}: {str(error).splitlines()[0]}") from None
    for file in files:
        file.unlink()
    return Written(target, n_rows)


def export_tables(trace: OpenTrace, request: Request, filters: Filters) -> Exported:
    only, to = trace._condition(filters), request.to
    targets = _targets(request.output, to, request.tables).items()

    def write(database: Database) -> list[Written]:
        return [_write_table(database, table, only, to, target) for table, target in targets]

    return Exported(to, trace._reading.with_database(write), notes=[])
