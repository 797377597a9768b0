"""The command `top`."""

import contextlib
import sys
from functools import partial
from typing import Annotated

from typer import Option

import nccl_prof
from nccl_prof.commands.options import Format, FormatOption, TraceArgument, show


def top(
    trace: TraceArgument,
    window: Annotated[
        str, Option(metavar="TIME", help="The period over which rates are measured.")
    ] = "10s",
    interval: Annotated[str, Option(metavar="TIME", help="The time between refreshes.")] = "1s",
    once: Annotated[
        bool, Option("--once", help="Print once and exit, as when the output is not a terminal.")
    ] = False,
    format: FormatOption = Format.TABLE,
) -> None:
    """Watch a running job: its rates, the ranks that arrive last, and any hang."""
    from nccl_prof.reporters.live_summary import show_snapshot

    is_live = sys.stdout.isatty() and not once
    with contextlib.suppress(KeyboardInterrupt):
        for snapshot in nccl_prof.top(trace, window=window, interval=interval):
            if is_live and format is Format.TABLE:
                print("\x1b[H\x1b[J", end="")  # This clears the screen.
            show(snapshot, format, partial(show_snapshot, now=snapshot))
            if not is_live:
                break
