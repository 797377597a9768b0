"""The options that several commands take, and the helpers that open a trace and print a result."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TextIO, TypedDict

from typer import Argument, Exit, Option

import nccl_prof

if TYPE_CHECKING:
    from nccl_prof.reader.workspace import OnProgress
    from nccl_prof.reporters.terminal import Terminal


class Format(str, Enum):
    TABLE = "table"
    JSON = "json"


def _option(flag: str, metavar: str, help: str) -> Any:
    return Option(flag, metavar=metavar, help=help, show_default=False)


TraceArgument = Annotated[
    str, Argument(metavar="TRACE", help="A trace's folder.", show_default=False)
]
FormatOption = Annotated[
    Format, Option("--format", case_sensitive=False, help="The format of the output.")
]
OutputOption = Annotated[
    Path | None,
    Option(
        "-o", "--output", metavar="TRACE", help="The trace's folder. The default is nccl-prof-ID."
    ),
]
RunOption = Annotated[
    int | None,
    _option("--run", "N", "Which of the folder's runs to read. The default is the latest."),
]
LastOption = Annotated[
    str | None, _option("--last", "TIME", "Read only this much of the trace's end, such as 60s.")
]
NameOption = Annotated[
    list[str] | None,
    _option("--name", "OLD=NEW", "Rename communicators; * in OLD matches any text."),
]
MemoryLimitOption = Annotated[
    str | None, _option("--memory-limit", "SIZE", "Keep within this much memory, such as 600MB.")
]
NoCacheOption = Annotated[bool, Option("--no-cache", help="This has no effect: nothing is cached.")]
MpiOption = Annotated[bool, Option("--mpi", help="Share the work among the ranks of mpiexec.")]

CommOption = Annotated[
    list[str] | None, _option("--comm", "NAME", "Only this communicator; * matches any text.")
]
RankOption = Annotated[
    list[str] | None, _option("--rank", "RANKS", "Only these world ranks, such as 0,4-7.")
]
OpOption = Annotated[
    list[str] | None, _option("--op", "FUNC", "Only this operation, such as AllReduce.")
]
SizeOption = Annotated[str | None, _option("--size", "SIZE", "Only this size, such as 25MiB.")]
MinSizeOption = Annotated[str | None, _option("--min-size", "SIZE", "Only this size and above.")]
MaxSizeOption = Annotated[str | None, _option("--max-size", "SIZE", "Only this size and below.")]
SinceOption = Annotated[
    str | None,
    _option("--since", "TIME", "Only calls from then on: 90s into the run, 03:00 or an ISO date."),
]
UntilOption = Annotated[str | None, _option("--until", "TIME", "Only calls before this time.")]
StepOption = Annotated[
    list[str] | None, _option("--step", "STEPS", "Only these steps, such as 10-20.")
]
RegionOption = Annotated[
    list[str] | None, _option("--region", "NAME", "Only this region, and those within it.")
]
ByOption = Annotated[
    list[str] | None, _option("--by", "LABEL", "Split the rows by step or by region.")
]
LimitOption = Annotated[
    int,
    Option("--limit", metavar="N", min=0, help="The most rows to show in a table, or 0 for all."),
]


class ReadingOptions(TypedDict):
    """The keyword arguments that `nccl_prof.open` and `nccl_prof.diff` share."""

    names: dict[str, str]
    memory_limit: str | None
    on_progress: OnProgress | None


def prepare_to_read(name: list[str] | None, memory_limit: str | None) -> ReadingOptions:
    """Let Ctrl-C and a closed pipe end the process at once, and convert the options for reading."""
    from nccl_prof import _format
    from nccl_prof.reporters.progress import ProgressBar

    # These commands only read, and DuckDB is slow to notice Python's own handler.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _format.keep_freed_memory()
    return ReadingOptions(
        names=_parse_renamings(name or []),
        memory_limit=memory_limit,
        on_progress=ProgressBar(sys.stderr) if sys.stderr.isatty() else None,
    )


def read_trace(
    path: str,
    *,
    last: str | None,
    run: int | None,
    name: list[str] | None,
    memory_limit: str | None,
    mpi: bool = False,
    since: str | None = None,
    until: str | None = None,
) -> nccl_prof.Trace:
    """Open a trace for a command. With `since` or `until`, little outside those times is read.

    Under MPI, only rank 0 prints to stdout from here on.
    """
    from nccl_prof.trace import open_stretch

    reading = prepare_to_read(name, memory_limit)
    trace = open_stretch(path, since, until, run=run, last=last, mpi=mpi, **reading)
    if not trace._is_first_rank:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return trace


def _parse_renamings(pairs: list[str]) -> dict[str, str]:
    renamings = {}
    for pair in pairs:
        old, _, new = pair.rpartition("=")
        if not old or not new:
            raise nccl_prof.Error(f"--name takes OLD=NEW, such as world=dp, and not {pair!r}.")
        renamings[old] = new
    return renamings


def fail_gate(why: str) -> NoReturn:
    """Say why a check such as --fail-on has failed, and exit with status 1."""
    from nccl_prof.reporters.terminal import Terminal

    Terminal(sys.stderr).paragraph(f"The gate failed: {why}")
    raise Exit(1)


def show(
    result: object, format: Format, draw: Callable[[Terminal], None], file: TextIO | None = None
) -> None:
    """Print a result as JSON, or else let `draw` print it for a terminal."""
    if format is Format.JSON:
        from nccl_prof.reporters.as_json import write_object

        write_object(result, file or sys.stdout)
    else:
        from nccl_prof.reporters.terminal import Terminal

        draw(Terminal(file or sys.stdout))
