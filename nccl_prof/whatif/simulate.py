"""Simulates a workload, or runs a trace's operations again."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nccl_base.errors import Error
from nccl_base.trace_folders import is_trace
from nccl_sim.engine.simulate import PluginLike, Simulated, run_scenario, simulate_workload
from nccl_sim.model.machine import load_machine
from nccl_sim.workload.definition import Workload
from nccl_sim.workload.plan import SHIPPED, FaultLike, WorkloadLike

_Path = str | os.PathLike[str]


def holds_logs(path: Path) -> bool:
    """Tell whether the path holds another profiler's logs."""
    if path.suffix == ".toml" or not os.path.exists(path):  # noqa: PTH110 (it never raises)
        return False
    from nccl_prof.importers.logs import log_files

    return bool(log_files(path))


def names_a_trace(workload: WorkloadLike) -> bool:
    """Tell a trace or a log from a workload.

    The name of a shipped workload wins over a folder of that name, so that `simulate ddp -o ddp`
    can be repeated. To mean the folder, write ./ddp.
    """
    if isinstance(workload, Workload) or not isinstance(workload, str | os.PathLike):
        return False
    is_shipped = any(workload == path.stem for path in SHIPPED.glob("*.toml"))
    return not is_shipped and (is_trace(workload) or holds_logs(Path(workload)))


def _refuse_for_live_run(machine: _Path | None, nccl: str | None) -> None:
    if machine is not None:
        raise Error("a live run takes its times from this machine. Leave out --machine.")
    if nccl is not None:
        raise Error("only a run in virtual time can imitate a release. Leave out --nccl.")


def simulate(
    workload: WorkloadLike,
    output: _Path | None = None,
    *,
    machine: _Path | None = None,
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    faults: Sequence[FaultLike] = (),
    plugin: PluginLike | None = None,
    abi: int | None = None,
    events: str | Sequence[str] | None = None,
    nccl: str | None = None,
    run: int | None = None,
    last: str | float | None = None,
    without_straggler: int | str | None = None,
    live: bool = False,
    device: str | None = None,
) -> Simulated:
    """Simulate a workload, or run a trace's operations again.

    `workload` is a name, a file, a Workload or a trace. A new trace is written only if there is an
    `output`. Under an MPI launcher, every rank calls this with `live`, and gets the same result.
    """
    if device is not None and not live:
        raise Error("only a live run has a device. Add --live.")
    overrides = {"nodes": nodes, "gpus_per_node": gpus_per_node, "steps": steps, "seed": seed}
    if isinstance(workload, Workload) or not names_a_trace(workload):
        if (run, last, without_straggler) != (None, None, None):
            raise Error(
                "only a trace has runs, an end to read or a straggler to cure; this is a workload."
            )
        shared_options: dict[str, Any] = {
            "faults": faults,
            "plugin": plugin,
            "abi": abi,
            "events": events,
        }
        shared_options |= overrides
        if not live:
            return simulate_workload(workload, output, machine=machine, nccl=nccl, **shared_options)
        _refuse_for_live_run(machine, nccl)
        from nccl_sim.live.job import simulate_live

        return simulate_live(workload, output, device=device or "cpu", **shared_options)
    if live:
        raise Error(f"{workload} is a trace, and only a workload can be run live.")
    if given := [name for name in ("gpus_per_node", "steps") if overrides[name] is not None]:
        raise Error(f"only a workload takes {given[0]}. A trace keeps its own, so leave it out.")
    if output is not None and Path(output).resolve() == Path(workload).resolve():
        raise Error(f"the output is {workload} itself. Name another folder.")

    from nccl_prof.whatif.rerun import WhatIf, rerun_trace

    changes = WhatIf(
        machine=load_machine(os.fspath(machine)) if machine is not None else None,
        nodes=nodes,
        faults=faults,
        seed=seed,
        without_straggler=without_straggler,
    )
    play = partial(run_scenario, output=output, plugin=plugin, abi=abi, events=events, nccl=nccl)
    return rerun_trace(workload, changes, play, run=run, last=last)
