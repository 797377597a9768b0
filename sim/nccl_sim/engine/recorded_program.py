"""Turns a recording into a program with the same calls and gaps.

A trace shows only NCCL, so the dependencies are inferred by two rules. A host waited for the last
kernel that ended before its call. A kernel waited for the last kernel that ended before its start.
The time from that end to the call, or to the start, is kept as the rank's own gap.

A *recording* is the operations of a real job. In the program, an *action* is one kernel on one
rank, and a *task* is one NCCL call in it. A *match* joins the tasks of a collective, or a send and
its receive. A *stage* is the tasks of a kernel that run at once. A *member* is one rank of one
communicator.
"""

from itertools import pairwise

import numpy as np

from nccl_base.operations import Op
from nccl_sim import _host
from nccl_sim.engine import transfers
from nccl_sim.engine.groups import group_cummax, group_max, group_min, start_offsets
from nccl_sim.engine.program import (
    MATCH_DEFAULTS,
    NONE,
    SEND,
    SLICED_FUNCS,
    ActionFlag,
    Columns,
    Program,
    TaskFlag,
    dtype_bytes,
    func_index,
)
from nccl_sim.engine.recorded_compute import RecordedKernels, separate_compute
from nccl_sim.engine.recording import (
    MatchedTasks,
    Recording,
)
from nccl_sim.engine.stages import sender_and_receiver
from nccl_sim.model.cost import Array
from nccl_sim.model.layout import Layout
from nccl_sim.model.machine import Machine

_ROOTED_FUNCS = [func_index(op) for op in Op if op.is_rooted]
# An action's stream is one byte.
_MAX_STREAMS = 256


def _last_ended_by(end_ns: Array, time_ns: Array, rank: Array) -> Array:
    """Find, for each kernel, the last kernel of the same rank that had ended by `time_ns`.

    The rows must be sorted by rank and then by call. The result is NONE where there is no such
    kernel, or where it was not called earlier.
    """
    result = np.empty(len(rank), np.int64)
    rank_starts = np.flatnonzero(np.diff(rank, prepend=-1))
    for first, end in pairwise([*rank_starts, len(rank)]):
        order = np.argsort(end_ns[first:end], kind="stable")
        position = np.searchsorted(end_ns[first:end][order], time_ns[first:end], "right") - 1
        is_earlier = (position >= 0) & (order[position] < np.arange(len(order)))
        result[first:end] = np.where(is_earlier, first + order[position], NONE)
    return result


def _previous_in_group(values: Array, group: Array, default: int) -> Array:
    """Return the value of the row before each row, or `default` for the first of a group."""
    return np.where(np.diff(group, prepend=-1) == 0, np.roll(values, 1), default)


def _shorten_gaps(
    host_ns: Array, gpu_ns: Array, remove_ns: Array, remove_on_host_ns: Array
) -> tuple[Array, Array]:
    """Take `remove_ns` out of the gaps, and return the host's and the GPU's new gaps.

    The host's gap gives `remove_on_host_ns` of it, and also whatever the GPU's gap cannot give.
    """
    from_host_ns = np.minimum(np.maximum(remove_on_host_ns, remove_ns - gpu_ns), host_ns)
    return host_ns - from_host_ns, np.maximum(gpu_ns - (remove_ns - from_host_ns), 0)


def _infer_actions(layout: Layout, tasks: Columns) -> Columns:
    """Make an action of each recorded kernel, with its gaps and the actions that it waited for.

    If the tasks have a `step`, the compute in the gaps gets actions of its own.
    """
    kernel = tasks["kernel"]
    n_tasks = np.bincount(kernel)
    first_task = start_offsets(n_tasks)
    member = tasks["member"][first_task]
    start_ns = group_min(tasks["start_ns"], kernel)
    # Before NCCL 2.28 the first sign of a call may come after its kernel has started.
    call_ns = group_cummax(np.minimum(group_min(tasks["call_ns"], kernel), start_ns), member)

    # Kernels are sorted by member, and actions by rank and then by call.
    order = np.lexsort((call_ns, layout.world_rank[member]))
    action_of_kernel = np.argsort(order)
    after_comm = _previous_in_group(action_of_kernel, member, NONE)[order]
    rank, call_ns, start_ns = layout.world_rank[member][order], call_ns[order], start_ns[order]
    end_ns = group_max(tasks["end_ns"], kernel)[order]
    after_event = _last_ended_by(end_ns, start_ns, rank)

    def end_of(action: Array) -> Array:
        return np.where(action == NONE, 0, end_ns[action])

    if "step" in tasks:
        # Where the host's part of a gap is not known, the whole gap is taken to be the GPU's.
        is_known = group_max(tasks["has_call"], kernel)[order] | (after_event == NONE)
        call_ns = np.where(is_known, call_ns, np.minimum(call_ns, end_of(after_event)))
        call_ns = group_cummax(call_ns, rank)
    sync = _last_ended_by(end_ns, call_ns, rank)

    def sum_by_action(name: str) -> Array:
        return np.bincount(kernel, tasks[name]).astype(np.int64)[order]

    host_ns = call_ns - np.maximum(_previous_in_group(call_ns, rank, 0), end_of(sync))
    ready_ns = np.maximum.reduce([call_ns, end_of(after_event), end_of(after_comm)])
    gpu_ns = np.maximum(start_ns - ready_ns, 0)
    if "delay_to_remove_ns" in tasks:
        host_ns, gpu_ns = _shorten_gaps(
            host_ns,
            gpu_ns,
            sum_by_action("delay_to_remove_ns"),
            sum_by_action("host_delay_to_remove_ns"),
        )
    _, stream = np.unique(tasks["stream"][first_task], return_inverse=True)
    actions = {
        "rank": rank,
        "member": member[order],
        "host_ns": host_ns,
        "gpu_ns": gpu_ns,
        "sync": sync,
        "after_event": after_event,
        "after_comm": after_comm,
        "first_task": first_task[order],
        "n_tasks": n_tasks[order],
        "stream": stream[order] % _MAX_STREAMS,
        "flags": np.where(n_tasks[order] > 1, ActionFlag.GROUPED, 0),
    }
    if "step" not in tasks:
        return actions
    step, follows = (group_max(tasks[name], kernel)[order] for name in ("step", "follows_overlap"))
    return separate_compute(actions, RecordedKernels(call_ns, start_ns, step, follows))


def _arrivals_ns(tasks: Columns) -> Array:
    """Return when each task's stage began: with its kernel, or when the earlier stages ended."""
    kernel = tasks["kernel"]
    opens_kernel = np.diff(kernel, prepend=-1) != 0
    earlier_end_ns = np.roll(group_cummax(tasks["end_ns"], kernel), 1)
    begin_ns = np.where(opens_kernel, group_min(tasks["start_ns"], kernel)[kernel], earlier_end_ns)
    opens_stage = tasks["flags"] & TaskFlag.SAME_STAGE == 0
    arrivals_ns: Array = begin_ns[opens_stage][opens_stage.cumsum() - 1]
    return arrivals_ns


def _recorded_transfers_ns(matched: MatchedTasks, ready_ns: Array, is_eager: Array) -> Array:
    """Return how long each task's transfer took, counted from `ready_ns`, when its wait ended.

    `is_eager` marks the tasks that did not wait for the other ranks of their match.
    """
    tasks = matched.tasks
    transfer_ns = np.maximum(tasks["end_ns"] - ready_ns, 0)
    # The sends of an all-to-all share their times, so each seems to wait for the last peer.
    stage = (tasks["flags"] & TaskFlag.SAME_STAGE == 0).cumsum() - 1
    stage_ns = group_max(tasks["end_ns"], stage) - group_max(np.where(is_eager, 0, ready_ns), stage)
    shares_times = matched.is_alltoall[tasks["match"]] & ~is_eager
    result_ns: Array = np.where(shares_times, stage_ns[stage], transfer_ns)
    return result_ns


def _recorded_matches(layout: Layout, matched: MatchedTasks, transfer_ns: Array) -> Columns:
    """Make the matches from the recorded times. `transfer_ns` has a value for each task."""
    member, func, size, peer, channels = map(
        matched.by_match, ("member", "func", "bytes", "peer", "channels")
    )
    channel_bits = np.unpackbits(channels.view(np.uint8)).reshape(len(channels), -1)
    n_channels = np.maximum(channel_bits.sum(axis=1), 1).astype(np.int64)
    crosses = transfers.crosses_nodes(layout, *sender_and_receiver(layout, member, func, peer))
    net_bytes = transfers.send_net_bytes(crosses, size, n_channels)
    for index in np.unique(func[func < SEND]):
        rows = func == index
        net_bytes[rows] = transfers.collective_net_bytes(
            layout, Op(_host.FUNCS[index]), layout.comm[member[rows]], size[rows], n_channels[rows]
        )
    return {
        "transfer_ns": group_max(transfer_ns, matched.tasks["match"]),
        "net_bytes": net_bytes,
        "channels": channels,
        "algo": matched.by_match("algo"),
        "proto": matched.by_match("proto"),
    }


def modelled_matches(machine: Machine, layout: Layout, matched: MatchedTasks) -> Columns:
    """Make the matches from the times that the cost model predicts for a machine."""
    member, func, size, peer = map(matched.by_match, ("member", "func", "bytes", "peer"))
    matches = {name: np.zeros(len(func), np.int64) for name in MATCH_DEFAULTS}
    kind = np.minimum(func, SEND)  # A receive counts as its send.
    for index in np.unique(kind):
        rows = kind == index
        modelled: Columns | None
        if index == SEND:
            sender, receiver = sender_and_receiver(layout, member[rows], func[rows], peer[rows])
            modelled = transfers.send_matches(
                machine, layout, sender, receiver, size[rows], matched.is_alltoall[rows]
            )
        else:
            op, comm = Op(_host.FUNCS[index]), layout.comm[member[rows]]
            modelled = transfers.collective_matches(machine, layout, op, comm, size[rows])
        for name, column in (modelled or {}).items():
            matches[name][rows] = column
    return matches


def make_program(recording: Recording, matched: MatchedTasks, machine: Machine | None) -> Program:
    """Turn the whole recording into one long step.

    With a `machine`, the transfers take the cost model's times, and otherwise their recorded ones.
    This shifts the times in `matched.tasks`, in place, so that they start from 0.
    """
    layout, tasks = recording.layout, matched.tasks
    origin_ns = first_call_ns(recording)
    for name in ("call_ns", "start_ns", "end_ns"):
        tasks[name] = tasks[name] - origin_ns
    match, func = tasks["match"], tasks["func"]
    arrival_ns = _arrivals_ns(tasks)
    last_arrival_ns = group_max(arrival_ns, match)[match]
    # A task that ended before the last rank came did not need that rank, or their clocks differ.
    is_eager = tasks["end_ns"] <= last_arrival_ns
    if machine is None:
        ready_ns = np.where(is_eager, arrival_ns, last_arrival_ns)
        transfer_ns = _recorded_transfers_ns(matched, ready_ns, is_eager)
        matches = _recorded_matches(layout, matched, transfer_ns)
        # A match takes as long as its slowest task, and the others end this much earlier.
        early_ns = matches["transfer_ns"][match] - transfer_ns
    else:
        # On another machine, only a send or a rooted collective may end without the other ranks.
        is_eager &= np.isin(func, [SEND, *_ROOTED_FUNCS])
        is_eager |= (func == SEND) & (tasks["bytes"] <= transfers.EAGER_BYTES)
        matches = modelled_matches(machine, layout, matched)
        early_ns = np.zeros(len(match), np.int64)
    matches["n_parties"] = np.bincount(match)
    n_ranks = layout.n_ranks[layout.comm[tasks["member"]]]
    n_slices = np.where(np.isin(func, SLICED_FUNCS), n_ranks, 1)
    program_tasks = {
        "match": match,
        "func": func,
        "dtype": tasks["dtype"],
        "peer": tasks["peer"],
        "count": tasks["bytes"] // n_slices // dtype_bytes(tasks["dtype"]),
        "flags": tasks["flags"] | np.where(is_eager, TaskFlag.EAGER, 0),
        "early_ns": early_ns,
    }
    return Program(_infer_actions(layout, tasks), program_tasks, matches)


def first_call_ns(recording: Recording) -> int:
    """Return the recording's first time. A kernel's start may come before its recorded call."""
    return int(min(recording.ops["call_ns"].min(), recording.ops["start_ns"].min()))
