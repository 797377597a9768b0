"""Injects a hot expert: a rank that gets more than its share of each all-to-all.

Each communicator's all-to-alls are taken in pairs, from the start of the step. The first of a pair
is the dispatch, which sends tokens to the experts. The second is the combine, which sends the
results back. A hot rank receives more in the dispatch, computes for longer until the combine, and
sends more in the combine.

In a program, an *action* is one kernel on one rank, a *task* is one NCCL call in it, and a *match*
joins a send to its receive. A *member* is one rank of one communicator.
"""

from dataclasses import dataclass, replace

import numpy as np

from nccl_base.units import format_bytes, format_ranks
from nccl_sim import limits
from nccl_sim.engine import transfers
from nccl_sim.engine.editing import actions_of_fault, assign, multiply_time, tasks_of
from nccl_sim.engine.groups import cumcount
from nccl_sim.engine.lowering import JobSetup
from nccl_sim.engine.program import NONE, RECV, SEND, ActionFlag, Program, TaskFlag, dtype_bytes
from nccl_sim.engine.stages import sender_and_receiver
from nccl_sim.model.cost import Array
from nccl_sim.workload.faults import PlannedFault


@dataclass(frozen=True, eq=False)
class _AllToAlls:
    """The hot ranks' all-to-all kernels. They are sorted by member, and then by time."""

    action: Array
    is_combine: Array


def add_hot_expert(setup: JobSetup, program: Program, fault: PlannedFault) -> None:
    """Change the sizes and the compute in an editable copy of a program."""
    kernels = _find_alltoalls(setup, program, fault)
    received = _alltoall_matches(program, kernels.action[~kernels.is_combine], RECV)
    sent_back = _alltoall_matches(program, kernels.action[kernels.is_combine], SEND)
    _grow_sends(setup, program, fault, np.union1d(received, sent_back))
    multiply_time(program.actions, "gpu_ns", _actions_within_pairs(program, kernels), fault.factor)


def _is_alltoall(program: Program, task: Array) -> Array:
    is_alltoall: Array = program.matches["alltoall_channels"][program.tasks["match"][task]] != NONE
    return is_alltoall


def _find_alltoalls(setup: JobSetup, program: Program, fault: PlannedFault) -> _AllToAlls:
    """Find the hot ranks' all-to-all kernels, or raise an error if they cannot be resized."""
    actions = program.actions
    own = actions_of_fault(setup, program, fault)
    task, _ = tasks_of(program, own)
    action = np.unique(np.repeat(own, actions["n_tasks"][own])[_is_alltoall(program, task)])
    if missing := sorted(set(fault.ranks or ()) - set(actions["rank"][action].tolist())):
        where = " on that comm" if fault.comm else ""
        raise fault.place.error(
            f"cause data needs an AllToAll, and rank {format_ranks(missing)} has none{where}."
        )
    if (actions["flags"][action] & ActionFlag.REPLAY).any():
        raise fault.place.error("a graph's sizes cannot change. Move the AllToAll out of it.")
    action = action[np.argsort(actions["member"][action], kind="stable")]
    return _AllToAlls(action, is_combine=cumcount(actions["member"][action]) % 2 == 1)


def _alltoall_matches(program: Program, actions: Array, func: int) -> Array:
    """Return the matches of the all-to-all's sends, or of its receives, in these kernels."""
    task, _ = tasks_of(program, actions)
    task = task[(program.tasks["func"][task] == func) & _is_alltoall(program, task)]
    match: Array = program.tasks["match"][task]
    return match


def _grow_sends(setup: JobSetup, program: Program, fault: PlannedFault, match: Array) -> None:
    """Multiply the size at both ends of these matches, and ask the model for their new times."""
    tasks, matches = program.tasks, program.matches
    on_all_ranks = replace(fault, ranks=None)
    task, member = tasks_of(program, actions_of_fault(setup, program, on_all_ranks))
    is_resized = np.isin(tasks["match"][task], match)
    task, member = task[is_resized], member[is_resized]
    assign(tasks, "count", task, np.rint(tasks["count"][task] * fault.factor))

    is_send = tasks["func"][task] == SEND
    send, member = task[is_send], member[is_send]
    size = tasks["count"][send] * dtype_bytes(tasks["dtype"][send])
    if size.max() > limits.MAX_BYTES:
        problem = f"a send would exceed {format_bytes(limits.MAX_BYTES)}. Lower it."
        raise fault.place.error(problem, "factor")
    # A send that no longer fits NCCL's buffers must now wait for its receive.
    too_big = send[size > transfers.EAGER_BYTES]
    assign(tasks, "flags", too_big, tasks["flags"][too_big] & ~int(TaskFlag.EAGER))

    layout = setup.layout
    sender, receiver = sender_and_receiver(layout, member, tasks["func"][send], tasks["peer"][send])
    match = tasks["match"][send]
    asked_channels = matches["alltoall_channels"][match]
    for channels in np.unique(asked_channels).tolist():
        rows = asked_channels == channels
        modelled = transfers.send_matches(
            setup.machine,
            layout,
            sender[rows],
            receiver[rows],
            size[rows],
            is_alltoall=True,
            channels=channels,
        )
        for name, values in modelled.items():
            assign(matches, name, match[rows], values)


def _actions_within_pairs(program: Program, kernels: _AllToAlls) -> Array:
    """Return the actions that a hot rank issues from a dispatch until its combine."""
    combines = np.flatnonzero(kernels.is_combine)
    change = np.zeros(len(program.actions["rank"]), np.int64)
    change[kernels.action[combines - 1]] = 1
    change[kernels.action[combines]] = -1
    # Every pair closes on the rank that opened it, so one running sum serves all ranks.
    by_rank = np.argsort(program.actions["rank"], kind="stable")
    within: Array = by_rank[change[by_rank].cumsum() > 0]
    return within
