"""Simulates a workload, or runs a trace's operations again."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nccl_base.errors import Error
from nccl_base.trace_folders import is_trace
from nccl_sim.engine.simulate import PluginLike, Simulated, run_scenario, simulate_workload
from nccl_sim.model.machine import Machine, load_machine, with_settings
from nccl_sim.workload.definition import Workload
from nccl_sim.workload.layers import SHIPPED, WorkloadLike
from nccl_sim.workload.plan import FaultLike
from nccl_sim.workload.settings import merge_options, sort_settings

_Path = str | os.PathLike[str]
# These are the only keys of a workload that can be changed when a trace is run again.
_KEYS_OF_A_TRACE = ("machine", "nodes", "seed")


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


def _refuse_for_live_run(
    machine: _Path | None, nccl: str | None, settings: Mapping[str, Any] | None
) -> None:
    if settings:
        raise Error("a live run takes no settings. Write them in the workload.")
    if machine is not None:
        raise Error("a live run takes its times from this machine. Leave out --machine.")
    if nccl is not None:
        raise Error("only a run in virtual time can imitate a release. Leave out --nccl.")


def _machine_of_rerun(name: _Path | None, settings: Mapping[str, Any]) -> Machine | None:
    """Load the machine for a trace's new run. With None, transfers keep their recorded times."""
    if name is not None:
        return with_settings(load_machine(os.fspath(name)), settings)
    if settings:
        raise Error(
            f"{min(settings)} is a key of a machine, and a trace has none. Add --machine h100, or "
            "a file from `nccl-prof calibrate`."
        )
    return None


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
    settings: Mapping[str, Any] | None = None,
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
                "only a trace takes --run, --last or --without-straggler, and this is a workload."
            )
        shared_options: dict[str, Any] = {
            "faults": faults,
            "plugin": plugin,
            "abi": abi,
            "events": events,
        }
        shared_options |= overrides
        if not live:
            return simulate_workload(
                workload, output, machine=machine, nccl=nccl, settings=settings, **shared_options
            )
        _refuse_for_live_run(machine, nccl, settings)
        from nccl_sim.live.job import simulate_live

        return simulate_live(workload, output, device=device or "cpu", **shared_options)
    if live:
        raise Error(f"{workload} is a trace, and only a workload can be run live.")
    changed = sort_settings(settings)
    given = merge_options(overrides | {"machine": machine}, changed)
    if others := [key for key in (*given, *changed.model) if key not in _KEYS_OF_A_TRACE]:
        raise Error(f"only a workload takes {others[0]}. A trace keeps its own, so leave it out.")
    if output is not None and Path(output).resolve() == Path(workload).resolve():
        raise Error(f"the output is {workload} itself. Name another folder.")

    from nccl_prof.whatif.rerun import WhatIf, rerun_trace

    changes = WhatIf(
        machine=_machine_of_rerun(given.get("machine"), changed.machine),
        nodes=given.get("nodes"),
        faults=faults,
        seed=given.get("seed"),
        without_straggler=without_straggler,
    )
    play = partial(run_scenario, output=output, plugin=plugin, abi=abi, events=events, nccl=nccl)
    return rerun_trace(workload, changes, play, run=run, last=last)
