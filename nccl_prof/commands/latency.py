"""The commands `report` and `channels`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nccl_prof.commands.options import ByOption, Format, FormatOption, LimitOption, show
from nccl_prof.commands.past import show_from_summaries
from nccl_prof.commands.selection import Selection, with_selection


@with_selection
def report(
    selection: Selection,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write an HTML page that works offline.")
    ] = None,
    machine: Annotated[
        str | None,
        Option(
            "--machine",
            metavar="MACHINE",
            help="Compare the bandwidth with what h100, a100 or a machine file predicts.",
        ),
    ] = None,
    by: Annotated[
        list[str] | None,
        Option(
            "--by",
            metavar="WHAT",
            help="comm gives a row for each communicator and size. step or region splits those.",
        ),
    ] = None,
    limit: Annotated[
        int | None,
        Option(
            "--limit",
            metavar="N",
            min=0,
            help="Show N rows, or all with 0. The default is 16, or 40 with --by.",
        ),
    ] = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Show the findings, where a step goes, and latency by family and operation."""
    from nccl_prof.reader.files import has_only_summaries
    from nccl_prof.reporters.latency import show_report

    if has_only_summaries(Path(selection.trace)):
        has_filters = any([*selection.filters().values(), selection.last, by, html, machine])
        show_from_summaries(selection.trace, selection.run, has_filters, 0, format, is_report=True)
        return
    result = selection.open().report(by=by, html=html, machine=machine, **selection.filters())
    show(result, format, lambda terminal: show_report(terminal, result, limit, html, bool(by)))


@with_selection
def channels(
    selection: Selection,
    by: ByOption = None,
    limit: LimitOption = 8,
    format: FormatOption = Format.TABLE,
) -> None:
    """Show latency by rank and channel, slowest first."""
    from nccl_prof.reporters.latency import show_channels

    result = selection.open(only_the_stretch=True).channels(by=by, **selection.filters())
    show(result, format, lambda terminal: show_channels(terminal, result, limit))
