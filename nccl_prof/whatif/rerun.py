"""Runs a trace's operations again in the simulator, with some changes."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nccl_base.errors import Error
from nccl_prof.trace import open_trace
from nccl_sim.engine.rerun import first_call_ns, rerun
from nccl_sim.engine.scenario import Scenario
from nccl_sim.engine.simulate import Simulated
from nccl_sim.model.machine import Machine
from nccl_sim.workload.plan import FaultLike


@dataclass(frozen=True)
class Changes:
    """These are the ways in which the new run differs from the recorded one."""

    machine: Machine | None = None
    faults: Sequence[FaultLike] = ()
    without_straggler: int | str | None = None


def rerun_trace(
    path: str | os.PathLike[str],
    changes: Changes,
    play: Callable[[Scenario, str | None], Simulated],
    run: int | None = None,
    last: str | float | None = None,
) -> Simulated:
    """Run a trace again. `play` runs a scenario, and is also given the name of its machine."""
    if changes.faults:
        raise Error("only a workload takes faults. A trace runs as it was, or on another machine.")
    straggler = changes.without_straggler
    with open_trace(path, run=run, last=last) as trace:
        taken = trace._recording()
        delays_to_remove = None if straggler is None else trace._delays_of(straggler)
    scenario = rerun(taken.recording, changes.machine, delays_to_remove)
    result = play(scenario, changes.machine.name if changes.machine else None)
    if result.hung_ranks != result.hung_in_destroy:
        raise Error(f"{path} cannot be run again: its ranks' operations are in no one order.")
    recorded_ns = int(taken.recording.ops["end_ns"].max()) - first_call_ns(taken.recording)
    return replace(
        result,
        recorded_duration_ns=recorded_ns,
        change=result.duration_ns / recorded_ns - 1 if recorded_ns else None,
        notes=(*taken.notes, *result.notes),
        without_straggler=None if straggler is None else str(straggler),
    )
