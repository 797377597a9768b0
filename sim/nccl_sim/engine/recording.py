"""Matches a real job's operations across ranks, to simulate the job again or calibrate on it.

A *task* is one rank's collective, send or receive. A *match* joins the tasks of a collective, or a
send and its receive. A *stage* is the tasks of a kernel that run at once. A *member* is one rank of
one communicator.
"""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from nccl_base.operations import Op
from nccl_sim import _host
from nccl_sim.engine.groups import cumcount, factorize, group_max, group_median, group_min
from nccl_sim.engine.program import NEVER, SEND, Columns, TaskFlag
from nccl_sim.engine.stages import p2p_stage, sender_and_receiver, sort_into_stages
from nccl_sim.engine.transfers import crosses_nodes
from nccl_sim.model.cost import Array
from nccl_sim.model.layout import Layout
from nccl_sim.model.nccl_tests import Measurement

# With a single peer, an all-to-all cannot be told from a plain send.
_MIN_ALLTOALL_PEERS = 2


@dataclass(frozen=True, eq=False)
class Recording:
    """The operations of a real job, as taken from its trace.

    `ops` has a row for each operation whose times can be trusted. Its columns are:

    - member: an index into `layout`.
    - func, dtype, algo, proto: indexes into the lists of names in `_host`.
    - peer: the peer of a send or a receive, or the root of a collective.
    - channels: a bit mask.
    - has_call: whether `call_ns` is when the host made the call. In a graph's replay it is not.
    - op: the operation's number in the trace.
    - number: its number among the operations of its member.
    - kernel: the `number` of the first operation in its kernel.
    - bytes, seq, call_ns, start_ns, end_ns: as in the trace's `ops` table.
    - stream: a number that stands for its CUDA stream.
    """

    layout: Layout
    unprofiled: frozenset[int]  # World ranks that the trace lacks.
    ops: Columns
    gpu_names: frozenset[str]


class Role(str, Enum):
    """Says which kind of parallelism a family of communicators serves."""

    TP = "tp"
    PP = "pp"
    EP = "ep"
    DP = "dp"
    FSDP = "fsdp"


@dataclass(frozen=True, eq=False)
class RecordedFamily:
    """A family is a set of communicators that do the same thing for different ranks."""

    name: str
    role: Role | None
    comms: Array  # Indexes into the layout.


@dataclass(frozen=True, eq=False)
class JobStructure:
    """Holds what the profiler has worked out about a recorded job."""

    steps: range  # From the first step's number to the last one's.
    # These two have a value for each of the recording's operations.
    step: Array  # NONE for one that belongs to no step.
    follows_overlap: Array  # The compute before it overlapped the previous NCCL kernel.
    families: tuple[RecordedFamily, ...]
    given_names: list[str | None]  # By communicator: the name that the job gave NCCL, if any.
    stage: Array  # By world rank. It is NONE outside a pipeline.
    hosts: list[str]  # By node. It is empty if the nodes have no names of their own.


@dataclass(frozen=True, eq=False)
class MatchedTasks:
    # The recording's operations, sorted into kernels and stages, with `match` and `flags` added.
    tasks: Columns
    # For each match: its first task, and whether it is a send within an all-to-all.
    first_task: Array
    is_alltoall: Array

    def by_match(self, name: str) -> Array:
        """Return a column of the tasks, with the value of each match's first task."""
        values: Array = self.tasks[name][self.first_task]
        return values


def without_overlaps(ops: Columns) -> Columns:
    """Cut each operation off where its member's next kernel starts, since kernels run in order."""
    kernel, first_op = factorize(ops["kernel"], ops["member"])
    next_start_ns = np.roll(group_min(ops["start_ns"], kernel), -1)
    is_last_of_member = np.diff(ops["member"][first_op], append=-1) != 0
    next_start_ns[is_last_of_member] = NEVER
    latest_end_ns = np.maximum(next_start_ns[kernel], ops["start_ns"])
    return ops | {"end_ns": np.minimum(ops["end_ns"], latest_end_ns)}


def match_tasks(recording: Recording) -> MatchedTasks:
    """Join the calls that different ranks made for the same collective, or the same send.

    `seq` counts along a series: one function on one communicator, or the sends from one member to
    another. Calls match if they have the same series and the same `seq`.
    """
    layout, ops = recording.layout, recording.ops
    kernel, _ = factorize(ops["kernel"], ops["member"])
    tasks = ops | {"kernel": kernel, "flags": np.zeros(len(kernel), np.int64)}
    tasks = sort_into_stages(layout, tasks, kernel, call_order=ops["number"])
    member, func, kernel = tasks["member"], tasks["func"], tasks["kernel"]
    is_p2p = func >= SEND
    sender, receiver = sender_and_receiver(layout, member, func, tasks["peer"])
    # A collective's second key is negative, so that it differs from that of any send.
    series = np.where(is_p2p, sender, layout.comm[member]), np.where(is_p2p, receiver, -1 - func)
    # Without kernel channels, all replays of a graph have the same `seq`, so count those too.
    replay = cumcount(tasks["seq"], *series, member, func)
    tasks["match"], first_task = factorize(replay, tasks["seq"], *series)

    # A kernel that sends to every other rank is an all-to-all.
    is_first_send_to_peer = (func == SEND) & (cumcount(kernel, func, tasks["peer"]) == 0)
    n_peers = np.bincount(kernel, is_first_send_to_peer & (sender != receiver))[kernel]
    n_other_ranks = layout.n_ranks[layout.comm[member]] - 1
    is_alltoall = is_p2p & (n_peers >= np.maximum(n_other_ranks, _MIN_ALLTOALL_PEERS))
    return MatchedTasks(tasks, first_task, group_max(is_alltoall, tasks["match"]))


def _measured_op(func: int, is_alltoall: bool) -> Op:
    if func < SEND:
        return Op(_host.FUNCS[func])
    return Op.ALL_TO_ALL if is_alltoall else Op.SEND_RECV


def measurements(recording: Recording) -> list[Measurement]:
    """Return the median duration of each kind of operation, as nccl-tests would give it.

    Operations are of one kind if they agree in function, nodes, GPUs per node and size. An
    operation's duration is its shortest on any rank, since that rank waited least.
    """
    return measurements_of(recording.layout, match_tasks(recording))


def measurements_of(layout: Layout, matched: MatchedTasks) -> list[Measurement]:
    """Return the `measurements` of operations that have been matched already."""
    tasks, is_alltoall = matched.tasks, matched.is_alltoall
    duration_ns = group_min(tasks["end_ns"] - tasks["start_ns"], tasks["match"])
    member = matched.by_match("member")
    func = np.minimum(matched.by_match("func"), SEND)  # A receive counts as its send.
    comm = layout.comm[member]
    peer = member - layout.rank[member] + np.where(func == SEND, matched.by_match("peer"), 0)
    is_send_within_node = (func == SEND) & ~is_alltoall & ~crosses_nodes(layout, member, peer)
    nodes = np.where(is_send_within_node, 1, layout.n_nodes[comm])
    # One send stands for its whole all-to-all, so scale it up to all peers and all stages.
    size = matched.by_match("bytes") * np.where(is_alltoall, layout.n_ranks[comm], 1)
    duration_ns = duration_ns * np.where(is_alltoall, p2p_stage(layout.n_ranks[comm] - 1) + 1, 1)

    usable = (matched.by_match("flags") & TaskFlag.TO_SELF == 0) & (size > 0) & (duration_ns > 0)
    if not usable.any():
        return []
    duration_ns = duration_ns[usable]
    keys = [key[usable] for key in (func, is_alltoall, nodes, layout.gpus_per_node[comm], size)]
    case, first_row = factorize(*keys)
    median_ns = group_median(duration_ns, case, len(first_row))
    rows = zip(*(key[first_row].tolist() for key in keys), median_ns.tolist(), strict=True)
    return [
        Measurement(_measured_op(func, is_alltoall), nodes, gpus_per_node, size, time_ns)
        for func, is_alltoall, nodes, gpus_per_node, size, time_ns in rows
    ]
