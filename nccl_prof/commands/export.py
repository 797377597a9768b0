"""The command `export`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Option

from nccl_prof.commands.options import Format, FormatOption, show
from nccl_prof.commands.selection import Selection, with_selection
from nccl_prof.exports.registry import FORMATS, ExportOption, formats_with

# Typer takes an option's choices from an enum.
To = Enum("To", {name: name for name in FORMATS})  # type: ignore[misc]


def _help(option: ExportOption, text: str) -> str:
    """Return an option's help, with the names of the formats that take it in front."""
    return f"{', '.join(formats_with(option))}: {text}"


@with_selection
def export(
    selection: Selection,
    to: Annotated[To, Option(case_sensitive=False, help="The kind of file.")],
    output: Annotated[
        Path,
        Option("-o", "--output", metavar="PATH", help="The file, or a folder for all tables."),
    ],
    table: Annotated[
        list[str] | None,
        Option("--table", metavar="NAME", help=_help(ExportOption.TABLE, "only this table.")),
    ] = None,
    merge: Annotated[
        list[Path] | None,
        Option(
            metavar="PROFILE",
            help=_help(ExportOption.MERGE, "add a PyTorch profiler trace of the same run."),
        ),
    ] = None,
    follow: Annotated[
        bool,
        Option(
            "--follow",
            help=_help(ExportOption.FOLLOW, "keep updating the file until the job exits."),
        ),
    ] = False,
    interval: Annotated[
        str | None,
        Option(metavar="TIME", help="The time between updates with --follow; 10s by default."),
    ] = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Write a trace for other tools. A Perfetto file that ends in .gz is gzipped."""
    from nccl_prof.reporters.exported import show_exported

    result = selection.open(FORMATS[to.value].reads_only_the_stretch).export(
        output,
        to=to.value,
        tables=table,
        merge=merge,
        follow=follow,
        interval=interval,
        **selection.filters(),
    )
    show(result, format, lambda terminal: show_exported(terminal, result))
