"""Resizes a recorded job, by copying or dropping its data-parallel replicas.

A *replica* is a set of ranks that together hold one copy of the model. They are joined by tensor,
pipeline or expert parallelism. A communicator within a replica is copied with it. One that joins
the replicas *grows*, or shrinks, with their number.

With D recorded replicas, replica j of the new job repeats recorded replica j mod D. It is said to
belong to *copy* j div D of the recording.

In a program, an *action* is one kernel on one rank, a *task* is one NCCL call in it, and a *match*
joins the tasks of a collective, or a send and its receive. A *member* is one rank of one
communicator.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from nccl_base.errors import Error
from nccl_base.operations import Op
from nccl_base.units import counted, named_ranks
from nccl_sim import limits
from nccl_sim.engine.groups import factorize, start_offsets
from nccl_sim.engine.program import (
    NONE,
    SEND,
    SLICED_FUNCS,
    Columns,
    Program,
    dtype_bytes,
    func_index,
)
from nccl_sim.engine.recording import JobStructure, MatchedTasks, Recording, Role
from nccl_sim.engine.stages import sender_and_receiver
from nccl_sim.model.cost import Array
from nccl_sim.model.layout import Layout, lay_out

# A reduction of up to this size carries a loss or a norm, and no gradients.
_MAX_TINY_BYTES = 4096
_REDUCTIONS = [func_index(op) for op in (Op.ALL_REDUCE, Op.REDUCE_SCATTER, Op.REDUCE)]
_ROOTED_FUNCS = [func_index(op) for op in Op if op.is_rooted]
_REFERENCES_TO_ACTIONS = ("sync", "after_stream", "after_comm", "after_event")
_COPIED_COLUMNS = ("member", "match", "func", "peer", "bytes", "flags", "start_ns", "end_ns")


@dataclass(frozen=True, eq=False)
class Replicas:
    ranks: Array  # World ranks, with a row for each replica.
    grows: Array  # For each communicator: whether it grows with the number of replicas.


@dataclass(frozen=True, eq=False)
class ResizedJob:
    """The new job. Its matches still have the times of those that they were copied from."""

    layout: Layout
    structure: JobStructure
    program: Program
    matched: MatchedTasks
    recorded_match: Array  # For each match: the one that it was copied from.
    n_recorded_replicas: int


def _has_role(layout: Layout, structure: JobStructure, *roles: Role) -> Array:
    """Mark the communicators that serve one of these kinds of parallelism."""
    has_role = np.zeros(len(layout.n_ranks), bool)
    for family in structure.families:
        has_role[family.comms] = family.role in roles
    return has_role


def _joined_ranks(layout: Layout, is_joining: Array, sends: Array) -> Array:
    """Return a number for each world rank, which is the same for ranks that are connected.

    Two ranks are connected by a communicator that `is_joining` marks, or by a send. `sends` has a
    row of sending members and a row of receiving members.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    member = np.flatnonzero(is_joining[layout.comm])
    pairs = np.hstack([sends, [member, member - layout.rank[member]]])
    n_ranks = len(layout.node)
    graph = coo_array((np.ones(pairs.shape[1]), layout.world_rank[pairs]), (n_ranks, n_ranks))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def find_replicas(layout: Layout, structure: JobStructure, matched: MatchedTasks) -> Replicas:
    """Find the smallest replicas that hold every send, and every model-parallel communicator.

    Ranks are in one replica if sends or model-parallel communicators connect them. Replicas are
    then merged until every communicator lies within one replica, or spans all of them. Raises an
    Error if no communicator reduces gradients between the replicas, or if their sizes differ.
    """
    member, func, peer, size = map(matched.by_match, ("member", "func", "peer", "bytes"))
    sends = np.array(sender_and_receiver(layout, member, func, peer))[:, func >= SEND]
    is_whole_job = layout.n_ranks == len(layout.node)
    is_data_parallel = _has_role(layout, structure, Role.DP, Role.FSDP)
    reduces_gradients = np.zeros(len(layout.n_ranks), bool)
    is_large_reduction = np.isin(func, _REDUCTIONS) & (size > _MAX_TINY_BYTES)
    reduces_gradients[layout.comm[member[is_large_reduction]]] = True

    # `is_joining` marks the communicators whose ranks must be in one replica. A communicator of the
    # whole job may carry a pipeline's sends, or the experts', and still span several replicas.
    is_joining = _has_role(layout, structure, Role.PP) & ~is_whole_job
    is_joining |= _has_role(layout, structure, Role.EP) & ~(is_whole_job & reduces_gradients)
    is_joining |= _has_role(layout, structure, Role.TP)
    # In hybrid sharding, each set of shards is a replica.
    if (_has_role(layout, structure, Role.DP) & ~is_whole_job).any():
        is_joining |= _has_role(layout, structure, Role.FSDP)
    while True:
        replica = _joined_ranks(layout, is_joining, sends)
        _, distinct = factorize(replica[layout.world_rank], layout.comm)
        n_spanned = np.bincount(layout.comm[distinct])
        spans_all = n_spanned == replica.max() + 1
        # A communicator of only some replicas can neither grow nor be copied, so it merges them.
        if not (is_partial := (n_spanned > 1) & ~spans_all).any():
            break
        # Merging by the other communicators first may leave the data-parallel ones spanning all
        # replicas.
        merge_first = is_partial & ~is_data_parallel
        is_joining |= merge_first if merge_first.any() else is_partial

    grows = spans_all & ~is_joining & ((n_spanned > 1) | is_data_parallel | is_whole_job)
    if not (grows & reduces_gradients).any():
        raise Error(
            "the trace shows no data parallelism to scale: no communicator was found that reduces "
            "gradients between replicas. Record two replicas or more, and if `nccl-prof report` "
            'gives their communicators no role, name them "dp" in the job.'
        )
    sizes = np.bincount(replica)
    if sizes.min() != sizes.max():
        raise Error(
            f"the job's replicas have from {sizes.min()} to {sizes.max()} ranks, and only equal "
            "ones can be copied. Leave out --nodes."
        )
    return Replicas(np.argsort(replica, kind="stable").reshape(len(sizes), -1), grows)


def _gpus_per_node(recording: Recording) -> int:
    """Return the ranks on each node, or raise an error if the trace leaves that unclear."""
    if recording.unprofiled:
        raise Error(
            f"the trace lacks {named_ranks(recording.unprofiled)}, so its replicas cannot be "
            "copied. Add the missing files, or leave out --nodes."
        )
    counts = np.bincount(recording.layout.node)
    if counts.min() != counts.max():
        raise Error(
            f"the trace's hosts have from {counts.min()} to {counts.max()} ranks, so the size of "
            "a new one is not known. Leave out --nodes."
        )
    return int(counts[0])


def _n_new_replicas(recording: Recording, replicas: Replicas, nodes: int) -> int:
    """Return how many replicas fill the nodes, or raise an error that names a number that fits."""
    layout, (n_recorded, replica_size) = recording.layout, replicas.ranks.shape
    gpus_per_node = _gpus_per_node(recording)
    node_multiple = replica_size // math.gcd(replica_size, gpus_per_node)
    if nodes % node_multiple:
        nearest = [
            count
            for count in (
                nodes - nodes % node_multiple,
                nodes - nodes % node_multiple + node_multiple,
            )
            if count
        ]
        raise Error(
            f"a replica has {replica_size} ranks, so whole ones do not fill "
            f"{counted(nodes, 'node')} of {counted(gpus_per_node, 'GPU')}. Use a multiple of "
            f"{node_multiple}, such as --nodes {' or '.join(map(str, nearest))}."
        )
    n_replicas: int = nodes * gpus_per_node // replica_size
    recorded = {
        "ranks": (len(layout.node), limits.MAX_RANKS),
        "ranks over all communicators": (len(layout.comm), limits.MAX_MEMBERS),
        "operations": (len(recording.ops["op"]), limits.MAX_CALLS_IN_STEP),
    }
    # Check the limit that a growing job reaches first.
    what = min(recorded, key=lambda name: recorded[name][1] / recorded[name][0])
    amount, limit = recorded[what]
    if amount * n_replicas > limit * n_recorded:
        max_nodes = (
            limit
            * n_recorded
            // amount
            * replica_size
            // gpus_per_node
            // node_multiple
            * node_multiple
        )
        or_less = ", or take only the trace's end with --last" if what == "operations" else ""
        raise Error(
            f"on {nodes:,} nodes the job would have {amount * n_replicas // n_recorded:,} {what}, "
            f"and the limit is {limit:,}. Use at most --nodes {max_nodes}{or_less}."
        )
    return n_replicas


def _new_grid(recorded: Array, n_replicas: int) -> Array:
    """Return the new job's world ranks, with a row for each replica, as in `recorded`.

    Ranks are usually numbered as a grid. Some kinds of parallelism, such as tp, vary faster than
    the replica, and others, such as pp, more slowly. That order is kept. If the recorded ranks are
    not such a grid, the replicas are laid end to end.
    """
    n_recorded, size = recorded.shape

    def grid(n_rows: int, n_inner: int) -> Array:
        ranks = np.arange(n_rows * size).reshape(-1, n_rows, n_inner)
        return ranks.transpose(1, 0, 2).reshape(n_rows, size)

    # In a grid, replica 1 starts right after the first run of consecutive ranks of replica 0.
    n_inner = int(recorded[1, 0]) if n_recorded > 1 else size
    is_grid = size % n_inner == 0 and np.array_equal(recorded, grid(n_recorded, n_inner))
    return grid(n_replicas, n_inner if is_grid else size)


class _Copies:
    """Maps the rows of a recorded table to those of the new job's table.

    The new table has all the recorded rows once for each whole copy of the recording. If some
    replicas are left over, it ends with a partial copy, which has only the rows of those replicas.
    """

    def __init__(self, replica_of_row: Array, n_recorded: int, n_replicas: int) -> None:
        self._n_rows = len(replica_of_row)
        self._n_whole, n_left = divmod(n_replicas, n_recorded)
        is_in_partial_copy = replica_of_row < n_left
        self._row_in_partial_copy = np.where(
            is_in_partial_copy, is_in_partial_copy.cumsum() - 1, NONE
        )
        whole = np.tile(np.arange(self._n_rows), self._n_whole)
        # These give each new row's recorded row, and its copy.
        self.source = np.append(whole, np.flatnonzero(is_in_partial_copy))
        self.copy = np.arange(len(self.source)) // self._n_rows

    def new_row(self, row: Array, copy: Array) -> Array:
        """Return where recorded rows are in these copies, or NONE for those that are not there."""
        row_in_copy = np.where(copy < self._n_whole, row, self._row_in_partial_copy[row])
        return np.where(
            (row == NONE) | (row_in_copy == NONE), NONE, copy * self._n_rows + row_in_copy
        )


class _NewRanks:
    """Says which rank of the new job repeats which recorded rank."""

    def __init__(self, replicas: Replicas, n_replicas: int) -> None:
        self._n_recorded, size = replicas.ranks.shape
        self._grid = _new_grid(replicas.ranks, n_replicas)
        self._replica, self._rank_in_replica = np.divmod(np.argsort(replicas.ranks.ravel()), size)
        repeated = replicas.ranks[np.arange(n_replicas) % self._n_recorded]
        self.recorded_rank = repeated.ravel()[np.argsort(self._grid.ravel())]  # By new rank.

    def copies_of(self, recorded_rank: Array) -> _Copies:
        """Copy the rows of a table, each of which belongs to one recorded rank."""
        return _Copies(self._replica[recorded_rank], self._n_recorded, len(self._grid))

    def new_replica(self, recorded_rank: Array, copy: Array) -> Array:
        replica: Array = copy * self._n_recorded + self._replica[recorded_rank]
        return replica

    def new_rank(self, recorded_rank: Array, copy: Array) -> Array:
        rank: Array = self._grid[
            self.new_replica(recorded_rank, copy), self._rank_in_replica[recorded_rank]
        ]
        return rank


class _NewComms:
    """Makes the new job's communicators.

    An all-to-all stays within its replica. So if one runs on a communicator that grows, it moves to
    a *twin* of that communicator, which is copied.
    """

    def __init__(self, layout: Layout, grows: Array, has_twin: Array, ranks: _NewRanks) -> None:
        n_members, twinned = len(layout.comm), np.flatnonzero(has_twin[layout.comm])
        self._twin = np.arange(n_members)
        self._twin[twinned] = n_members + np.arange(len(twinned))
        originals = np.append(np.arange(n_members), twinned)
        self._copies = copies = ranks.copies_of(layout.world_rank[originals])

        member, is_twin = originals[copies.source], copies.source >= n_members
        is_growing = grows[layout.comm[member]] & ~is_twin
        world_rank = ranks.new_rank(layout.world_rank[member], copies.copy)
        replica = ranks.new_replica(layout.world_rank[member], copies.copy)
        comm, example = factorize(np.where(is_growing, NONE, replica), layout.comm[member])
        order = np.lexsort((np.where(is_growing, world_rank, layout.rank[member]), comm))
        # NCCL reports nothing for a communicator of one rank, so those are left out.
        sizes = np.bincount(comm)
        order = order[sizes[comm[order]] > 1]
        self._new_member = np.full(len(member), NONE)
        self._new_member[order] = np.arange(len(order))
        # These have a value for each new communicator.
        self.world_ranks = np.split(world_rank[order], sizes[sizes > 1].cumsum())[:-1]
        self.recorded_comm = layout.comm[member[example[sizes > 1]]]

    def new_member(self, member: Array, copy: Array, is_alltoall: Array) -> Array:
        """Return the new member for each recorded member in its `copy`, or NONE if it is gone."""
        row = self._copies.new_row(np.where(is_alltoall, self._twin[member], member), copy)
        return np.where(row == NONE, NONE, self._new_member[row])


def _copied_tasks(
    layouts: tuple[Layout, Layout],
    grows: Array,
    matched: MatchedTasks,
    copies: _Copies,
    comms: _NewComms,
) -> Columns:
    """Copy the tasks from the recorded layout to the new one. `match` is still the recorded one."""
    (old, new), source, copy = layouts, copies.source, copies.copy
    tasks = {name: matched.tasks[name][source] for name in _COPIED_COLUMNS}
    member, is_alltoall = tasks["member"], matched.is_alltoall[tasks["match"]]
    # The copies of a collective on a communicator that grows are all one collective.
    copy_of_match = np.where(grows[old.comm[member]] & (tasks["func"] < SEND), 0, copy)
    peer = comms.new_member(member - old.rank[member] + tasks["peer"], copy_of_match, is_alltoall)
    has_peer = (tasks["func"] >= SEND) | np.isin(tasks["func"], _ROOTED_FUNCS)
    return tasks | {
        "member": comms.new_member(member, copy, is_alltoall),
        "peer": np.where(has_peer & (peer != NONE), new.rank[peer], 0),  # Rank 0 takes over a root.
        "copy_of_match": copy_of_match,
    }


def _copied_actions(actions: Columns, ranks: _NewRanks, tasks: _Copies, member: Array) -> Columns:
    """Copy the actions. `member` has one for each copied task, or NONE if the task is dropped."""
    copies = ranks.copies_of(actions["rank"])
    actions = {name: column[copies.source] for name, column in actions.items()}
    for name in _REFERENCES_TO_ACTIONS:
        actions[name] = copies.new_row(actions[name], copies.copy)
    first_task = tasks.new_row(actions["first_task"], copies.copy)
    new_member = np.where(actions["n_tasks"] > 0, member[first_task], NONE)
    is_nccl = new_member != NONE
    return actions | {
        "rank": ranks.new_rank(actions["rank"], copies.copy),
        "member": new_member,
        "first_task": start_offsets(member != NONE)[first_task] * is_nccl,
        "n_tasks": actions["n_tasks"] * is_nccl,
    }


def _new_structure(structure: JobStructure, ranks: _NewRanks, comms: _NewComms) -> JobStructure:
    families = tuple(
        replace(family, comms=np.flatnonzero(np.isin(comms.recorded_comm, family.comms)))
        for family in structure.families
    )
    return replace(
        structure,
        families=tuple(family for family in families if len(family.comms)),
        given_names=[structure.given_names[comm] for comm in comms.recorded_comm],
        stage=structure.stage[ranks.recorded_rank],
        hosts=[],
    )


def resize(
    recording: Recording,
    structure: JobStructure,
    matched: MatchedTasks,
    program: Program,
    nodes: int,
) -> ResizedJob:
    """Give a recorded job so many nodes. The new ranks fill the nodes in order."""
    old, gpus_per_node = recording.layout, _gpus_per_node(recording)
    replicas = find_replicas(old, structure, matched)
    ranks = _NewRanks(replicas, _n_new_replicas(recording, replicas, nodes))
    has_twin = np.zeros(len(old.n_ranks), bool)
    has_twin[old.comm[matched.by_match("member")[matched.is_alltoall]]] = True
    comms = _NewComms(old, replicas.grows, has_twin & replicas.grows, ranks)
    if not comms.world_ranks:
        raise Error("a job of one rank calls no NCCL. Use --nodes 2 or more.")
    structure = _new_structure(structure, ranks, comms)
    layout = lay_out(
        np.arange(nodes * gpus_per_node) // gpus_per_node,
        list(zip(structure.given_names, comms.world_ranks, strict=True)),
    )

    copies = ranks.copies_of(old.world_rank[matched.tasks["member"]])
    tasks = _copied_tasks((old, layout), replicas.grows, matched, copies, comms)
    actions = _copied_actions(program.actions, ranks, copies, tasks["member"])
    is_kept = tasks["member"] != NONE
    if not is_kept.any():
        raise Error(f"a single replica would call no NCCL. Use --nodes {2 * nodes} or more.")
    tasks = {name: column[is_kept] for name, column in tasks.items()}
    match, first_task = factorize(tasks["match"], tasks.pop("copy_of_match"))
    recorded_match = tasks["match"][first_task]
    matched = MatchedTasks(
        tasks | {"match": match}, first_task, matched.is_alltoall[recorded_match]
    )

    new_tasks = {name: column[copies.source[is_kept]] for name, column in program.tasks.items()}
    # A sliced collective keeps its whole size, as the shards of a model do.
    n_elements = tasks["bytes"] // dtype_bytes(new_tasks["dtype"])
    slice_count = np.maximum(n_elements // layout.n_ranks[layout.comm[tasks["member"]]], 1)
    count = np.where(np.isin(tasks["func"], SLICED_FUNCS), slice_count, new_tasks["count"])
    new_tasks |= {"match": match, "peer": tasks["peer"], "count": count}
    matches = {name: column[recorded_match] for name, column in program.matches.items()}
    matches["n_parties"] = np.bincount(match)
    program = Program(actions, new_tasks, matches)
    return ResizedJob(layout, structure, program, matched, recorded_match, len(replicas.ranks))
