"""The command `check-plugin`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import nccl_prof
from nccl_prof.commands.options import Format, FormatOption, show


def check_plugin(
    library: Annotated[
        Path, Argument(metavar="LIBRARY", help="The library of any NCCL profiler plugin.")
    ],
    output: Annotated[
        Path,
        Option("-o", "--output", metavar="DIR", help="The folder for the tapes of failed checks."),
    ] = Path("nccl-prof-check"),
    only: Annotated[
        list[str] | None, Option(metavar="CHECK", help="Run only these checks.")
    ] = None,
    skip: Annotated[
        list[str] | None, Option(metavar="CHECK", help="Leave out these checks.")
    ] = None,
    seed: Annotated[
        int, Option(metavar="N", help="The random seed for the calls' sizes and order.")
    ] = 0,
    timeout: Annotated[
        str, Option(metavar="TIME", help="Treat a call that takes this long as a hang.")
    ] = "10s",
    format: FormatOption = Format.TABLE,
) -> None:
    """Test anyone's profiler plugin against what NCCL really does."""
    from nccl_prof.reporters.plugin_checks import show_plugin_checks

    result = nccl_prof.check_plugin(
        library, output, only=only or (), skip=skip or (), seed=seed, timeout=timeout
    )
    show(result, format, lambda terminal: show_plugin_checks(terminal, result))
    raise Exit(0 if result.passed else 1)
