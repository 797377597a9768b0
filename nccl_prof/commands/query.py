"""The command `query`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from nccl_prof.commands.options import (
    Format,
    FormatOption,
    LastOption,
    MemoryLimitOption,
    NameOption,
    NoCacheOption,
    RunOption,
    TraceArgument,
    prepare_to_read,
    read_trace,
)

# A query prints every note but these, so that the user learns if the trace is not whole.
_QUIET_NOTES = ("untimed", "unfinished", "plugin_warning")


def query(
    trace: TraceArgument,
    sql: Annotated[str, Argument(metavar="SQL", help="DuckDB SQL, or - to read it from stdin.")],
    last: LastOption = None,
    run: RunOption = None,
    name: NameOption = None,
    memory_limit: MemoryLimitOption = None,
    no_cache: NoCacheOption = False,
    format: FormatOption = Format.TABLE,
) -> None:
    """Run SQL on a trace's tables: ops, channels, workers, comms and more."""
    from nccl_prof.reader.files import has_only_summaries
    from nccl_prof.reporters.as_json import write_rows
    from nccl_prof.reporters.rows import show_rows
    from nccl_prof.reporters.terminal import Terminal

    def warn(message: str) -> None:
        Terminal(sys.stderr).paragraph(message, "yellow", label="! ")

    sql = sys.stdin.read().removeprefix("\ufeff") if sql == "-" else sql
    if has_only_summaries(Path(trace)):
        from nccl_prof.sql.database import Session, connect
        from nccl_prof.sql.query import run_query
        from nccl_prof.summaries.tables import add_tables

        prepare_to_read(name, memory_limit)
        warn("The trace is gone, so the only tables are summaries and summary_findings.")
        session = Session(connect(temp_directory=""))
        problems, answer = add_tables(session, Path(trace)), run_query(session, sql)
    else:
        opened = read_trace(trace, last=last, run=run, name=name, memory_limit=memory_limit)
        opened._answer("SELECT 1")  # The pass that makes the tables also gives the notes.
        for note in (each for each in opened.overview.notes if each.kind not in _QUIET_NOTES):
            warn(note.message)
        problems, answer = opened._reading.summary_problems, opened._answer(sql)
    for problem in problems:
        warn(problem)
    if format is Format.JSON:
        write_rows(answer.as_objects(), sys.stdout)
    else:
        show_rows(Terminal(sys.stdout), answer)
