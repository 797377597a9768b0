"""The command `simulate`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import nccl_prof
from nccl_prof.commands.options import Format, FormatOption, LastOption, RunOption, show

if TYPE_CHECKING:
    from nccl_sim.engine.simulate import Simulated


def simulate(
    workload: Annotated[
        str,
        Argument(
            metavar="WORKLOAD",
            help="A TOML file; ddp, fsdp, 3d, 1f1b, moe, llama3-8b, llama3-70b, llama3-405b or "
            "mixtral-8x7b; or a trace to run again.",
        ),
    ],
    output: Annotated[
        Path | None,
        Option(
            "-o",
            "--output",
            metavar="TRACE",
            help="The new trace's folder. For a workload, the default is nccl-prof-ID.",
        ),
    ] = None,
    no_trace: Annotated[
        bool, Option("--no-trace", help="Only work out the times. The job may then be larger.")
    ] = False,
    setting: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="Override a key of the workload, its model or the machine, as in nic=800Gb/s.",
        ),
    ] = None,
    sweep: Annotated[
        list[str] | None,
        Option(
            "--sweep",
            metavar="KEY=VALUES",
            help="Run once for each value, as in nodes=2,4,8, and print a table. Writes no trace.",
        ),
    ] = None,
    write_workload: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the workload out as ordinary steps, and do not run it."),
    ] = None,
    live: Annotated[
        bool,
        Option("--live", help="Really move the data, between MPI ranks or else between threads."),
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
        Option(metavar="WORDS", help="Record more events, as in NCCL_PROF_EVENTS: net, or all."),
    ] = None,
    plugin: Annotated[
        Path | None, Option(metavar="LIBRARY", help="Another plugin to load.")
    ] = None,
    abi: Annotated[
        int | None,
        Option(metavar="N", help="The profiler ABI's version. The default is the plugin's newest."),
    ] = None,
    nccl: Annotated[
        str | None,
        Option(
            metavar="RELEASE",
            help="Behave as this release of NCCL does, such as 2.30.7, with its ABI and defects.",
        ),
    ] = None,
    without_straggler: Annotated[
        list[str] | None, Option(metavar="RANK", help="Run a trace again with this rank on time.")
    ] = None,
    run: RunOption = None,
    last: LastOption = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Simulate a workload, or run a trace again, in virtual time and with no GPU."""
    from nccl_base.mpi import is_non_root_rank
    from nccl_prof.reporters.simulation import show_simulated, show_swept

    if no_trace and output is not None:
        raise nccl_prof.Error("--no-trace and --output contradict each other. Keep one.")
    settings = _parse_assignments(setting, "--set", "nic=800Gb/s")
    overrides: dict[str, Any] = {
        "machine": machine,
        "nodes": nodes,
        "gpus_per_node": gpus_per_node,
        "steps": steps,
        "seed": seed,
    }
    if write_workload is not None:
        if sweep or output or live or plugin:
            raise nccl_prof.Error(
                "--write-workload runs nothing. Leave out --sweep, --output, --live and --plugin."
            )
        _write_workload(workload, write_workload, overrides, fault or [], settings)
        return
    options: dict[str, Any] = overrides | {
        "faults": fault or (),
        "settings": settings,
        "plugin": plugin,
        "abi": abi,
        "events": events,
        "nccl": nccl,
        "live": live,
        "device": device,
        "run": run,
        "last": last,
        "without_straggler": ",".join(without_straggler) if without_straggler else None,
    }
    if sweep:
        lists = _parse_assignments(sweep, "--sweep", "nodes=2,4,8")
        values = {key: [each.strip() for each in text.split(",")] for key, text in lists.items()}
        swept = nccl_prof.sweep(workload, values, output=output, **options)
        show(swept, format, lambda terminal: show_swept(terminal, swept))
        return
    try:
        if output is None and plugin is None and not no_trace:
            result = _simulate_to_default_folder(workload, options)
        else:
            result = nccl_prof.simulate(workload, output, **options)
    except nccl_prof.Error:
        if is_non_root_rank():
            raise Exit(2) from None  # Rank 0 has the same error, and prints it.
        raise
    if not is_non_root_rank():
        show(result, format, lambda terminal: show_simulated(terminal, result))


def _parse_assignments(texts: list[str] | None, option: str, example: str) -> dict[str, str]:
    """Parse an option's KEY=VALUE arguments. `option` and `example` are for the error message."""
    values = {}
    for text in texts or ():
        key, _, value = (part.strip() for part in text.partition("="))
        if not key or not value:
            raise nccl_prof.Error(f"{option} needs a key and a value, as in {option} {example}.")
        if key in values:
            raise nccl_prof.Error(f"{option} has {key} twice. Keep one.")
        values[key] = value
    return values


def _simulate_to_default_folder(workload: str, options: dict[str, Any]) -> "Simulated":
    """Write a workload's trace to the usual place, unless the job is too large to have one."""
    from nccl_base.plugin_settings import configured_folder
    from nccl_prof.whatif.simulate import names_a_trace
    from nccl_sim.workload.plan import TooLargeToTraceError

    if names_a_trace(workload):
        return nccl_prof.simulate(workload, **options)
    folder = configured_folder() or Path(f"nccl-prof-{os.getpid()}")
    try:
        return nccl_prof.simulate(workload, folder, **options)
    except TooLargeToTraceError:
        if options["live"]:
            raise
    result = nccl_prof.simulate(workload, **options)
    return replace(
        result, notes=(*result.notes, "The job is too large for a trace, so none was written.")
    )


def _write_workload(
    workload: str,
    target: Path,
    overrides: dict[str, Any],
    faults: list[str],
    settings: dict[str, str],
) -> None:
    from nccl_prof.whatif.simulate import names_a_trace
    from nccl_sim.workload.writing import write_workload

    if names_a_trace(workload):
        raise nccl_prof.Error(f"{workload} is a trace, and only a workload can be written out.")
    write_workload(workload, target, overrides, faults, settings)
    print(f"Workload: {target}")
