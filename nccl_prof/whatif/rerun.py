"""Runs a trace's operations again in the simulator, with some changes."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nccl_base.errors import Error
from nccl_prof.trace import open_trace
from nccl_prof.whatif.assumptions import assumptions
from nccl_prof.whatif.structure import StructuredJob, structure_of
from nccl_sim import limits
from nccl_sim.config.schema import validate
from nccl_sim.engine.recorded_faults import OPTIONS
from nccl_sim.engine.recorded_program import first_call_ns
from nccl_sim.engine.recording import Recording
from nccl_sim.engine.rerun import Changes, rerun
from nccl_sim.engine.scenario import Scenario
from nccl_sim.engine.simulate import Simulated
from nccl_sim.model.machine import Machine
from nccl_sim.workload.definition import Fault, FaultKind, Workload
from nccl_sim.workload.faults import parse_fault_option
from nccl_sim.workload.plan import FaultLike


@dataclass(frozen=True)
class WhatIf:
    """Holds the changes as the user gave them. They have not been checked."""

    machine: Machine | None = None
    nodes: int | None = None
    faults: Sequence[FaultLike] = ()
    seed: int | None = None
    without_straggler: int | str | None = None


def _checked(asked: WhatIf) -> Changes:
    """Check what can be checked without the trace, by the rules for a workload's options."""
    faults = [asked.faults] if isinstance(asked.faults, Fault | str) else asked.faults or []
    if len(faults) > limits.MAX_FAULTS:
        raise OPTIONS.error(f"there are over {limits.MAX_FAULTS} faults. One can name many ranks.")
    if asked.seed is not None and not faults:
        raise Error("a trace keeps its own noise, so a seed decides only its faults. Add --fault.")
    tables = [parse_fault_option(fault) if isinstance(fault, str) else fault for fault in faults]
    valid = validate(Workload, {"nodes": asked.nodes, "seed": asked.seed, "fault": tables}, OPTIONS)
    return Changes(asked.machine, valid.nodes, valid.fault or (), valid.seed or 0)


def _step_ns(recording: Recording, job: StructuredJob | None, change_ns: int) -> int | None:
    """Estimate the time of one step in the new run, or return None if there are too few steps.

    It is the mean recorded step, plus an equal share of `change_ns`, the change in the whole run.
    """
    if job is None or not job.has_steps:
        return None
    step, end_ns = job.structure.step, recording.ops["end_ns"]
    steps = np.unique(step[step >= 0])
    if len(steps) < 2:
        return None
    # The first step may hold the end of the start-up, so the time is counted from its end.
    span_ns = end_ns[step == steps[-1]].max() - end_ns[step == steps[0]].max()
    return int(span_ns / (len(steps) - 1) + change_ns / len(steps))


def rerun_trace(
    path: str | os.PathLike[str],
    asked: WhatIf,
    play: Callable[[Scenario, str | None], Simulated],
    run: int | None = None,
    last: str | float | None = None,
) -> Simulated:
    """Run a trace again. `play` runs a scenario, and is also given the name of its machine."""
    changes, straggler, job = _checked(asked), asked.without_straggler, None
    with open_trace(path, run=run, last=last) as trace:
        taken = trace._recording()
        if straggler is not None:
            changes = replace(changes, delays_to_remove=trace._delays_of(straggler))
        if changes.machine or changes.nodes or changes.faults:
            job = structure_of(trace._reading, taken.recording)
    recording, structure = taken.recording, job.structure if job else None
    if structure is not None and straggler is not None:
        # A straggler's delays are measured on the gaps, so the compute must be read from those too.
        structure = replace(structure, follows_overlap=np.zeros_like(structure.follows_overlap))
    made = rerun(recording, changes, structure)
    result = play(made.scenario, changes.machine.name if changes.machine else None)
    # A hang in ncclCommDestroy comes after all operations, and so does not count here.
    has_hung = result.hung_ranks != result.hung_in_destroy
    if has_hung and not any(fault.kind is FaultKind.HANG for fault in made.faults):
        raise Error(
            f"{path} cannot be run again: its ranks' operations are in no consistent order."
        )
    recorded_ns = int(recording.ops["end_ns"].max()) - first_call_ns(recording)
    assumed = assumptions(recording, job, changes, made) if job else []
    return replace(
        result,
        recorded_duration_ns=recorded_ns,
        change=result.duration_ns / recorded_ns - 1 if recorded_ns and not has_hung else None,
        step_ns=None if has_hung else _step_ns(recording, job, result.duration_ns - recorded_ns),
        notes=(*taken.notes, *result.notes),
        not_modelled=(*assumed, *result.not_modelled),
        without_straggler=None if straggler is None else str(straggler),
        nodes=changes.nodes,
        faults=tuple(fault.kind.value for fault in made.faults),
    )
