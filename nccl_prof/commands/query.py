"""The command `query`."""

import sys
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nccl_prof.commands.options import (
    LastOption,
    MemoryLimitOption,
    NameOption,
    NoCacheOption,
    RunOption,
    TraceArgument,
    prepare_to_read,
    read_trace,
)

if TYPE_CHECKING:
    from nccl_prof.sql.database import Session

# A *note* is a warning about the trace's data. A query prints all kinds but these, so that the user
# learns if a part of the trace is missing.
_QUIET_NOTES = ("untimed", "unfinished", "plugin_warning")


class RowFormat(str, Enum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


def query(
    trace: TraceArgument,
    sql: Annotated[str, Argument(metavar="SQL", help="DuckDB SQL, or - to read it from stdin.")],
    last: LastOption = None,
    run: RunOption = None,
    name: NameOption = None,
    memory_limit: MemoryLimitOption = None,
    no_cache: NoCacheOption = False,
    format: Annotated[
        RowFormat, Option("--format", case_sensitive=False, help="How to print the rows.")
    ] = RowFormat.TABLE,
) -> None:
    """Run SQL on a trace's tables: ops, channels, workers, comms and more.

    Rows are printed as they are found. "SHOW TABLES" lists the tables, and "DESCRIBE ops" lists a
    table's columns.

    A query can read and write any file that you can, so run only SQL that you trust.
    """
    from nccl_prof.reader.files import has_only_summaries

    sql = sys.stdin.read().removeprefix("\ufeff") if sql == "-" else sql
    if has_only_summaries(Path(trace)):
        from nccl_prof.sql.database import Session, connect
        from nccl_prof.summaries.tables import add_tables

        prepare_to_read(name, memory_limit)
        _warn(["The trace is gone, so the only tables are summaries and summary_findings."])
        session = Session(connect(temp_directory=""))
        _warn(add_tables(session, Path(trace)))
        _print_rows(session, sql, format)
        return
    opened = read_trace(trace, last=last, run=run, name=name, memory_limit=memory_limit)

    def answer(tables: "Session") -> None:
        # The pass that made the tables also gave the notes, so they cost nothing by now.
        _warn([note.message for note in opened.overview.notes if note.kind not in _QUIET_NOTES])
        _warn(opened._reading.summary_problems)
        _print_rows(tables, sql, format)

    opened._with_tables(answer)


def _warn(messages: list[str]) -> None:
    from nccl_prof.reporters.terminal import Terminal

    for message in messages:
        Terminal(sys.stderr).paragraph(message, "yellow", label="! ")


def _print_rows(session: "Session", sql: str, format: RowFormat) -> None:
    from nccl_prof.reporters.as_json import write_rows
    from nccl_prof.reporters.rows import show_rows, write_csv
    from nccl_prof.reporters.terminal import Terminal
    from nccl_prof.sql.query import stream_csv, stream_rows

    if format is RowFormat.CSV:
        write_csv(stream_csv(session, sql), sys.stdout)
    elif format is RowFormat.JSON:
        write_rows(stream_rows(session, sql).as_dicts(), sys.stdout)
    else:
        show_rows(Terminal(sys.stdout), stream_rows(session, sql))
    sys.stdout.flush()  # A full disk must be reported as an error, and not lost as Python exits.
