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
        Path | None, Option(metavar="FILE", help="Also write a page that works offline.")
    ] = None,
    machine: Annotated[
        str | None,
        Option(
            "--machine",
            metavar="MACHINE",
            help="Compare bandwidth with h100, a100 or a machine file.",
        ),
    ] = None,
    by: ByOption = None,
    limit: LimitOption = 40,
    format: FormatOption = Format.TABLE,
) -> None:
    """Show where a step goes, and latency by communicator, operation and size."""
    from nccl_prof.reader.files import has_only_summaries
    from nccl_prof.reporters.latency import show_report

    if has_only_summaries(Path(selection.trace)):
        has_filters = any([*selection.filters().values(), selection.last, by, html, machine])
        show_from_summaries(selection.trace, selection.run, has_filters, 0, format, is_report=True)
        return
    result = selection.open().report(by=by, html=html, machine=machine, **selection.filters())
    show(result, format, lambda terminal: show_report(terminal, result, limit, html))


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
