"""Injects the faults that multiply a job's work: a slow stage, a slowdown and a hot expert."""

import numpy as np

from nccl_sim.engine.editing import (
    actions_of_fault,
    compute_of_fault,
    editable_copy,
    multiply_time,
    tasks_of,
)
from nccl_sim.engine.hot_expert import add_hot_expert
from nccl_sim.engine.lowering import JobSetup
from nccl_sim.engine.program import Program
from nccl_sim.workload.definition import FaultKind
from nccl_sim.workload.faults import Cause, PlannedFault


def scales_work(fault: PlannedFault) -> bool:
    return fault.kind in (FaultKind.SLOW_STAGE, FaultKind.SLOWDOWN) or fault.cause is Cause.DATA


def scale_work(setup: JobSetup, program: Program, fault: PlannedFault) -> Program:
    """Return a copy of a program, with one fault for which `scales_work` is true."""
    program = editable_copy(program)
    if fault.cause is Cause.DATA:
        add_hot_expert(setup, program, fault)
    elif fault.cause is Cause.NETWORK:
        task, _ = tasks_of(program, actions_of_fault(setup, program, fault))
        if len(task) == 0:
            raise fault.place.error("it changes nothing: no operation runs on its comm.")
        match = np.unique(program.tasks["match"][task])
        # It is as if every link were slower. The bytes grow with the time, so that a transfer takes
        # the same share of each link for longer. Recorded transfers use no links, and have only
        # `transfer_ns`.
        for column in program.matches.keys() & {
            "transfer_ns",
            "data_ns",
            "nvlink_bytes",
            "nic_bytes",
        }:
            multiply_time(program.matches, column, match, fault.factor)
    else:
        multiply_time(program.actions, "gpu_ns", compute_of_fault(program, fault), fault.factor)
    return program
