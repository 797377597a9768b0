"""The command `simulate`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import nccl_prof
from nccl_prof.commands.options import Format, FormatOption, LastOption, RunOption, show


def simulate(
    workload: Annotated[
        str,
        Argument(
            metavar="WORKLOAD",
            help="A TOML file; ddp, fsdp, 3d, 1f1b or moe; or a trace to run again.",
        ),
    ],
    output: Annotated[
        Path | None,
        Option(
            "-o",
            "--output",
            metavar="TRACE",
            help="The new trace; else nccl-prof-ID, for a workload.",
        ),
    ] = None,
    live: Annotated[
        bool, Option("--live", help="Really move the data, over MPI's ranks or else threads.")
    ] = False,
    device: Annotated[
        str | None,
        Option(
            "--device", metavar="DEVICE", help="With --live: cpu (the default), cuda or opencl."
        ),
    ] = None,
    machine: Annotated[
        str | None,
        Option("--machine", metavar="MACHINE", help="a100, h100, or a file from calibrate."),
    ] = None,
    nodes: Annotated[
        int | None,
        Option(metavar="N", help="Override the workload's or the trace's number of nodes."),
    ] = None,
    gpus_per_node: Annotated[
        int | None, Option(metavar="N", help="Override the workload's GPUs in each node.")
    ] = None,
    steps: Annotated[
        int | None, Option(metavar="N", help="Override the workload's number of steps.")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Override the workload's random seed.")
    ] = None,
    fault: Annotated[
        list[str] | None,
        Option(
            "--fault",
            metavar="FAULT",
            help="Add a fault, such as straggler,rank=3,cause=gpu,delay=2ms.",
        ),
    ] = None,
    events: Annotated[
        str | None,
        Option(metavar="WORDS", help="More events, as in NCCL_PROF_EVENTS: net, or all."),
    ] = None,
    plugin: Annotated[
        Path | None, Option(metavar="LIBRARY", help="Another plugin to load.")
    ] = None,
    abi: Annotated[
        int | None, Option(metavar="N", help="The profiler ABI; else the plugin's newest.")
    ] = None,
    nccl: Annotated[
        str | None,
        Option(
            metavar="RELEASE",
            help="Behave as this release of NCCL does, such as 2.30.7, with its ABI and defects.",
        ),
    ] = None,
    without_straggler: Annotated[
        str | None, Option(metavar="RANK", help="Run a trace again with this rank on time.")
    ] = None,
    run: RunOption = None,
    last: LastOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Run a workload or a trace in virtual time, with no GPU; or a workload live."""
    from nccl_base.mpi import is_non_root_rank
    from nccl_base.plugin_settings import configured_folder
    from nccl_prof.reporters.simulation import show_simulated
    from nccl_prof.whatif.simulate import names_a_trace

    if output is None and plugin is None and not names_a_trace(workload):
        output = configured_folder() or Path(f"nccl-prof-{os.getpid()}")
    try:
        result = nccl_prof.simulate(
            workload,
            output,
            machine=machine,
            nodes=nodes,
            gpus_per_node=gpus_per_node,
            steps=steps,
            seed=seed,
            faults=fault or (),
            plugin=plugin,
            abi=abi,
            events=events,
            nccl=nccl,
            live=live,
            device=device,
            run=run,
            last=last,
            without_straggler=without_straggler,
        )
    except nccl_prof.Error:
        if is_non_root_rank():
            raise Exit(2) from None  # Rank 0 has the same error, and prints it.
        raise
    if not is_non_root_rank():
        show(result, format, lambda terminal: show_simulated(terminal, result))
