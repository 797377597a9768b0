"""The commands `calibrate` and `predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import nccl_prof
from nccl_prof.commands.options import Format, FormatOption, LastOption, show


def calibrate(
    logs: Annotated[
        list[Path], Argument(metavar="LOG...", help="nccl-tests' output, folders of it, or traces.")
    ],
    output: Annotated[
        Path, Option("-o", "--output", metavar="MACHINE", help="The machine file to write.")
    ],
    last: LastOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Fit the cost model of simulate and predict to nccl-tests logs or a trace."""
    from nccl_prof.reporters.simulation import show_calibrated

    result = nccl_prof.calibrate(logs, output, last=last)
    show(result, format, lambda terminal: show_calibrated(terminal, result))


def predict(
    machine: Annotated[
        str, Argument(metavar="MACHINE", help="a100, h100, or a file from calibrate.")
    ],
    op: Annotated[
        str, Option(metavar="FUNC", help="A collective, AllToAll or SendRecv.")
    ] = "AllReduce",
    nodes: Annotated[int, Option(metavar="N", help="The number of nodes.")] = 1,
    gpus_per_node: Annotated[int, Option(metavar="N", help="The GPUs in each node.")] = 8,
    bytes: Annotated[
        list[str] | None,
        Option(
            metavar="SIZE",
            help="A size, as in nccl-tests. It may be repeated. The default is a range.",
        ),
    ] = None,
    channels: Annotated[
        int | None, Option(metavar="N", help="The number of channels. By default the size decides.")
    ] = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Predict the time of one operation on a machine, with the simulator's cost model."""
    from nccl_prof.reporters.simulation import show_predicted

    result = nccl_prof.predict(
        machine, op=op, nodes=nodes, gpus_per_node=gpus_per_node, bytes=bytes, channels=channels
    )
    show(result, format, lambda terminal: show_predicted(terminal, result))
