"""The command `replay`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import nccl_prof
from nccl_base.units import counted
from nccl_prof.commands.options import Format, FormatOption, show


def replay(
    tape: Annotated[
        Path, Argument(metavar="TAPE", help="A tape: a folder of process-PID.jsonl.gz files.")
    ],
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="TRACE", help="The trace's folder.")
    ] = None,
    plugin: Annotated[
        Path | None,
        Option(metavar="LIBRARY", help="Play the tape into this plugin, not into nccl-prof's."),
    ] = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Play a tape of real NCCL's calls into the plugin. It needs no GPU."""
    from nccl_prof.reporters.terminal import Terminal

    played = nccl_prof.replay(tape, output, plugin=plugin)
    warnings = [
        f"{file} is cut off; it was played as far as it is whole." for file in played.cut_short
    ]
    if played.joined_other_runs:
        warnings.append(f"{output} held a run already. Both are kept; commands open the latest.")
    for warning in warnings:
        Terminal(sys.stderr).paragraph(warning, "yellow", label="! ")
    processes = counted(played.n_processes, "process", "processes")
    what = f"{counted(played.n_calls, 'call')} of {processes}"
    show(played, format, lambda terminal: terminal.line(f"Played {what} into {plugin or output}."))
