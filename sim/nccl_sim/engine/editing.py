"""Finds the rows of a program that a fault touches, and changes them in a copy.

A *program* is the tables that say what every rank does in a step. An *action* is one kernel on one
rank, and a *task* is one NCCL call in it. A *member* is one rank of one communicator. An action of
the application's own work has the member NONE.
"""

from dataclasses import replace

import numpy as np

from nccl_sim.engine.groups import factorize, start_offsets
from nccl_sim.engine.lowering import JobSetup
from nccl_sim.engine.program import MAX_DURATION_NS, NEVER, NONE, ActionFlag, Columns, Program
from nccl_sim.model.cost import Array
from nccl_sim.workload.faults import PlannedFault


def editable_copy(program: Program) -> Program:
    """Return a program that shares the original's columns until `assign` replaces them."""
    return replace(
        program,
        actions=dict(program.actions),
        tasks=dict(program.tasks),
        matches=dict(program.matches),
    )


def assign(table: Columns, name: str, rows: Array, values: Array | int) -> None:
    """Set some rows in a copy of a column, because the healthy program shares the original."""
    table[name] = table[name].copy()
    table[name][rows] = values


def capped_ns(duration_ns: Array | int) -> Array:
    """Return durations as int64, cut to MAX_DURATION_NS so that sums of them cannot overflow."""
    capped: Array = np.minimum(duration_ns, MAX_DURATION_NS).astype(np.int64)
    return capped


def add_time(table: Columns, name: str, rows: Array, extra_ns: Array | int) -> None:
    """Lengthen some times in a column. A time of NEVER stays as it is."""
    before_ns = table[name][rows]
    assign(table, name, rows, np.maximum(before_ns, capped_ns(before_ns) + capped_ns(extra_ns)))


def multiply_time(table: Columns, name: str, rows: Array, factor: Array | float) -> None:
    """Multiply some times in a column. A time of NEVER stays as it is."""
    before_ns = table[name][rows]
    after_ns = capped_ns(np.rint(before_ns * factor))
    assign(table, name, rows, np.where(before_ns == NEVER, NEVER, after_ns))


def actions_of_fault(
    setup: JobSetup, program: Program, fault: PlannedFault, nccl_only: bool = True
) -> Array:
    """Return the actions that the fault's ranks run on its communicator, in its steps.

    The capture of a CUDA graph runs nothing, and is left out. Without `nccl_only`, and if the fault
    names no communicator, the application's own work is included.
    """
    actions = program.actions
    chosen = (actions["flags"] & ActionFlag.CAPTURE) == 0
    if fault.ranks is not None:
        chosen &= np.isin(actions["rank"], fault.ranks)
    if fault.active_steps is not None:
        chosen &= np.isin(actions["step"], fault.active_steps)
    if fault.comm is not None:
        chosen &= np.isin(actions["member"], setup.members(fault.comm))
    if nccl_only:
        chosen &= actions["member"] != NONE
    return np.flatnonzero(chosen)


def compute_of_fault(program: Program, fault: PlannedFault) -> Array:
    """Return the compute kernels of the fault's ranks, or raise an error if they have none."""
    actions = program.actions
    chosen = (actions["member"] == NONE) & (actions["gpu_ns"] > 0)
    if fault.ranks is not None:
        chosen &= np.isin(actions["rank"], fault.ranks)
    advice = 'Add a step with compute = "5ms".'
    if fault.active_steps is not None:
        chosen &= np.isin(actions["step"], fault.active_steps)
        advice = "In the trace, the kernels start as soon as they can. Use straggler with a delay."
    if not chosen.any():
        raise fault.place.error(f"there is no compute to stretch. {advice}")
    return np.flatnonzero(chosen)


def first_of_each_step(program: Program, actions: Array) -> Array:
    """Return the first of these actions for each rank, and in a recorded job for each step.

    "First" refers to the order of `actions`, so a caller can list the ones that it prefers first.
    """
    keys = [program.actions[name][actions] for name in ("step", "rank") if name in program.actions]
    firsts: Array = actions[factorize(*keys)[1]]
    return firsts


def tasks_of(program: Program, actions: Array) -> tuple[Array, Array]:
    """Return the tasks of these actions, and each task's member."""
    counts = program.actions["n_tasks"][actions]
    offsets = program.actions["first_task"][actions] - start_offsets(counts)
    member = np.repeat(program.actions["member"][actions], counts)
    return np.repeat(offsets, counts) + np.arange(counts.sum()), member
