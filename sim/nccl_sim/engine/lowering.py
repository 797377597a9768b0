"""Compiles the items of a workload's step into a program, with rows for every rank.

An *item* is one entry of the step, such as a call, some compute or a graph. In the program, an
*action* is one kernel on one rank, a *task* is one NCCL call in it, and a *match* joins the tasks
of a collective, or a send and its receive. A *member* is one rank of one communicator.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from nccl_base.errors import Error
from nccl_base.operations import Op
from nccl_sim import _host
from nccl_sim.engine import transfers
from nccl_sim.engine.groups import cumcount, start_offsets
from nccl_sim.engine.program import (
    ACTION_DEFAULTS,
    MATCH_DEFAULTS,
    NONE,
    RECV,
    SEND,
    SYNC_ALL,
    TASK_DEFAULTS,
    ActionFlag,
    Columns,
    Program,
    TableBuilder,
    TaskFlag,
    dtype_bytes,
    func_index,
)
from nccl_sim.engine.stages import sender_and_receiver, sort_into_stages
from nccl_sim.model.cost import Array
from nccl_sim.model.layout import Layout, lay_out
from nccl_sim.model.machine import Machine
from nccl_sim.workload.comms import CommFamily
from nccl_sim.workload.steps import Call, Item, ItemKind

_OUTSIDE_GRAPH = ActionFlag(0)


@dataclass(frozen=True, eq=False)
class JobSetup:
    """The machine and the communicators, which stay the same from step to step.

    A *family* is all the communicators that share a name. Its members are consecutive in the
    layout.
    """

    machine: Machine
    layout: Layout
    first_member: dict[CommFamily, int]
    # Where only some replicas are simulated: how many ranks each communicator then waits for.
    n_simulated_members: Array | None = None

    def members(self, family: CommFamily, ranks: Sequence[int] | None = None) -> Array:
        """Return the members of a family's communicators: all, or those with these world ranks."""
        chosen = np.arange(family.ranks.size)
        if ranks is not None:
            chosen = chosen[np.isin(family.ranks.ravel(), ranks)]
        # NCCL reports nothing for a communicator of one rank, so those are left out altogether.
        return chosen + self.first_member[family] if family.size > 1 else chosen[:0]


def make_setup(
    machine: Machine,
    node: Array,
    families: Sequence[CommFamily],
    simulated_ranks: Sequence[int] | None = None,
) -> JobSetup:
    """Lay out the communicators of `families`. `node` gives each world rank's node."""
    families = [family for family in families if family.size > 1]
    comms = [(family.name, ranks) for family in families for ranks in family.ranks]
    firsts = start_offsets(np.array([family.ranks.size for family in families])).tolist()
    layout, n_simulated = lay_out(node, comms), None
    if simulated_ranks is not None:
        is_simulated = np.isin(layout.world_rank, simulated_ranks)
        n_simulated = np.bincount(layout.comm[is_simulated], minlength=len(comms))
    return JobSetup(machine, layout, dict(zip(families, firsts, strict=True)), n_simulated)


@dataclass(frozen=True, eq=False)
class _Kernel:
    """One item's kernel, on every member that runs it. Its matches are numbered from 0."""

    members: Array
    n_tasks: Array  # For each member.
    tasks: Columns
    matches: Columns
    call_index: Array  # For each task: which of the item's calls it comes from.


@dataclass(frozen=True, eq=False)
class _Origin:
    """Links a run of tasks to its place in the workload, so that an error can name it."""

    first_task: int
    item: Item
    call_index: Array


def _make_tasks(
    call: Call, member: Array, func: int, peer: Array | int, match: Array | int, flags: int
) -> Columns:
    """Return the columns of one task for each member. A scalar is repeated for all of them."""
    values: dict[str, Array | int] = {
        "member": member,
        "func": func,
        "peer": peer,
        "match": match,
        "dtype": call.dtype,
        "count": call.count,
        "flags": flags,
    }
    return {name: np.broadcast_to(value, member.shape) for name, value in values.items()}


def _lower_collective(setup: JobSetup, call: Call, members: Array) -> tuple[Columns, Columns]:
    """Return a collective's tasks, one for each member, and its match on each communicator."""
    comms, match = np.unique(setup.layout.comm[members], return_inverse=True)
    forced = call.algo, call.proto
    matches = transfers.collective_matches(
        setup.machine, setup.layout, call.op, comms, call.bytes, call.channels, forced
    )
    if matches is None:
        raise call.place.error(
            f"{'/'.join(part.value for part in forced if part)} cannot run this. Only AllReduce "
            "has TREE, NVLS (within a node) and NVLS_TREE (across nodes). The last two need "
            "SIMPLE, a machine with nvls, and three GPUs in a node.",
            "algo",
        )
    if setup.n_simulated_members is not None:
        matches["n_parties"] = setup.n_simulated_members[comms]
    flags = TaskFlag.SYMMETRIC if call.is_symmetric else 0
    return _make_tasks(call, members, func_index(call.op), call.peer or 0, match, flags), matches


def _members_and_peers(
    layout: Layout, call: Call, members: Array, is_send: bool
) -> tuple[Array, Array]:
    """Return the members that send (or receive), once for each peer, and those peers' ranks."""
    size, rank = call.comm.size, layout.rank[members]
    if call.op is Op.ALL_TO_ALL:
        return np.repeat(members, size), np.tile(np.arange(size), len(members))
    if call.op is Op.SEND_RECV:
        return members, (rank + (call.shift if is_send else -call.shift)) % size
    if is_send != (call.op is Op.SEND):  # A Send has no receives, and a Recv has no sends.
        return members[:0], rank[:0]
    peer = rank + call.shift if call.peer is None else np.full(len(rank), call.peer)
    exists = (peer >= 0) & (peer < size)
    return members[exists], peer[exists]


def _lower_p2p(
    setup: JobSetup, call: Call, members: Array, is_send: bool
) -> tuple[Columns, Columns]:
    """Return the tasks and the matches of a call's sends, or the tasks of its receives.

    Only a send makes a match. A receive is given its send's match later, once all sends are known.
    """
    layout = setup.layout
    members, peer = _members_and_peers(layout, call, members, is_send)
    flags = TaskFlag.UNCOUNTED if call.is_uncounted else 0
    if not is_send:
        return _make_tasks(call, members, RECV, peer, NONE, flags), {}
    size = call.count * _host.DTYPE_BYTES[call.dtype]
    if size <= transfers.EAGER_BYTES:
        flags |= TaskFlag.EAGER
    tasks = _make_tasks(call, members, SEND, peer, np.arange(len(members)), flags)
    if len(members) == 0:
        return tasks, {}
    # A communicator's members are consecutive, in the order of their ranks.
    receivers = members - layout.rank[members] + peer
    is_alltoall = call.op is Op.ALL_TO_ALL
    matches = transfers.send_matches(
        setup.machine, layout, members, receivers, size, is_alltoall, call.channels
    )
    if is_alltoall:
        matches["alltoall_channels"] = np.full(len(members), call.channels)
    return tasks, matches


def _lower_kernel(setup: JobSetup, calls: tuple[Call, ...]) -> _Kernel | None:
    """Fuse calls into one kernel. Returns None if no rank makes any of them."""
    matches = TableBuilder(MATCH_DEFAULTS)
    blocks = []
    for index, call in enumerate(calls):
        members = setup.members(call.comm, call.ranks)
        if len(members) == 0:
            continue
        if call.op.is_p2p:
            lowered = [_lower_p2p(setup, call, members, is_send) for is_send in (True, False)]
        else:
            lowered = [_lower_collective(setup, call, members)]
        for tasks, new_matches in lowered:
            tasks["match"] = tasks["match"] + matches.size
            tasks["call"] = np.full(len(tasks["member"]), index)
            blocks.append(tasks)
            if new_matches:
                matches.add(len(new_matches["n_parties"]), **new_matches)
    if not any(len(block["member"]) for block in blocks):
        return None
    tasks = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    tasks = sort_into_stages(setup.layout, tasks, kernel=tasks["member"], call_order=tasks["call"])
    members, n_tasks = np.unique(tasks.pop("member"), return_counts=True)
    call_index = tasks.pop("call")
    return _Kernel(members, n_tasks, tasks, matches.finish(), call_index)


class _ProgramBuilder:
    """Appends items to a program, for all ranks at once, and works out what each one waits for."""

    def __init__(self, setup: JobSetup, captures_graphs: bool) -> None:
        self._setup = setup
        self._captures_graphs = captures_graphs
        self._n_ranks = len(setup.layout.node)
        self._actions = TableBuilder(ACTION_DEFAULTS)
        self._tasks = TableBuilder(TASK_DEFAULTS)
        self._matches = TableBuilder(MATCH_DEFAULTS)
        # The latest action of each rank on each stream, and of each member.
        self._last_on_stream: dict[int, Array] = {}
        self._last_of_member = np.full(len(setup.layout.comm), NONE)
        self._kernel_of = cache(lambda item: _lower_kernel(setup, item.calls))
        self._ranks = cache(self._ranks_that_run)
        # Each task that is captured in a graph gets a slot: its value in the `graph` column.
        # A replay goes through its graph's slots in the same order.
        self._first_slot_of_graph: dict[tuple[Item, ...], int] = {}
        self._n_slots = 0
        self._next_slot = 0
        self._origins: list[_Origin] = []

    def _last_actions(self, stream: int) -> Array:
        """Return each rank's latest action on a stream, or NONE. The caller may update it."""
        if stream not in self._last_on_stream:
            self._last_on_stream[stream] = np.full(self._n_ranks, NONE)
        return self._last_on_stream[stream]

    def _add_action(self, item: Item, ranks: Array, waits: bool, **values: object) -> Array:
        """Add an action on each rank. With `waits`, it obeys the item's `wait` and `sync`."""
        last = self._last_actions(item.stream)
        if waits and item.wait is not None:
            values["after_event"] = self._last_actions(item.wait)[ranks]
        if waits and item.sync:
            values["sync"] = SYNC_ALL
        added = self._actions.add(
            len(ranks), rank=ranks, stream=item.stream, after_stream=last[ranks], **values
        )
        last[ranks] = added
        return added

    def _ranks_that_run(self, item: Item) -> Array:
        return np.arange(self._n_ranks) if item.ranks is None else np.array(item.ranks, np.int64)

    def add(self, item: Item, graph_flag: ActionFlag = _OUTSIDE_GRAPH) -> None:
        """Add an item with its repeats and its body. Within a graph, `graph_flag` is REPLAY."""
        if item.kind is ItemKind.GRAPH:
            graph_flag = ActionFlag.REPLAY
            if item.body not in self._first_slot_of_graph:
                self._next_slot = self._first_slot_of_graph[item.body] = self._n_slots
                self._capture(item.body)
                self._n_slots = self._next_slot
        kernel = self._kernel_of(item) if item.calls else None
        ranks = self._ranks(item)
        is_on_all_ranks = kernel is not None and len(kernel.members) == len(ranks)
        for _ in range(item.repeat):
            # Each replay of a graph starts again at that graph's first slot.
            self._next_slot = self._first_slot_of_graph.get(item.body, self._next_slot)
            if item.kind is ItemKind.COMPUTE:
                self._add_action(item, ranks, waits=True, gpu_ns=item.time_ns)
            elif item.kind is ItemKind.HOST:
                self._add_action(item, ranks, waits=True, host_ns=item.time_ns)
            elif (item.sync or item.wait is not None) and not is_on_all_ranks:
                # A rank that has no part in the kernel must still wait, so all get an empty action.
                self._add_action(item, ranks, waits=True)
            if kernel is not None:
                self._add_kernel(item, kernel, graph_flag, waits=is_on_all_ranks)
            for inner in item.body:
                self.add(inner, graph_flag)

    def _capture(self, items: tuple[Item, ...]) -> None:
        """Give slots to a graph's tasks. In the step that captures it, also add its calls."""
        for item in items:
            kernel = self._kernel_of(item) if item.calls else None
            for _ in range(item.repeat):
                if kernel is not None and self._captures_graphs:
                    self._add_kernel(item, kernel, ActionFlag.CAPTURE, waits=False)
                elif kernel is not None:
                    self._next_slot += len(kernel.call_index)
                self._capture(item.body)

    def _add_kernel(self, item: Item, kernel: _Kernel, graph_flag: ActionFlag, waits: bool) -> None:
        """Add an NCCL kernel's actions, tasks and matches. `waits` is as in `_add_action`."""
        is_grouped = item.kind is ItemKind.GROUP or item.calls[0].tasks_per_rank > 1
        values = {
            "member": kernel.members,
            "first_task": self._tasks.size + start_offsets(kernel.n_tasks),
            "n_tasks": kernel.n_tasks,
            "flags": (graph_flag | ActionFlag.GROUPED) if is_grouped else graph_flag,
        }
        ranks = self._setup.layout.world_rank[kernel.members]
        if graph_flag is ActionFlag.CAPTURE:
            # A capture runs nothing, so it waits for nothing and nothing waits for it.
            self._actions.add(len(ranks), rank=ranks, stream=item.stream, **values)
        else:
            values["after_comm"] = self._last_of_member[kernel.members]
            self._last_of_member[kernel.members] = self._add_action(item, ranks, waits, **values)

        n_tasks = len(kernel.call_index)
        tasks = kernel.tasks | {"match": kernel.tasks["match"] + self._matches.size}
        if graph_flag:
            tasks["graph"] = self._next_slot + np.arange(n_tasks)
            self._next_slot += n_tasks
        self._origins.append(_Origin(self._tasks.size, item, kernel.call_index))
        self._tasks.add(n_tasks, **tasks)
        self._matches.add(len(kernel.matches["n_parties"]), **kernel.matches)

    def finish(self) -> Program:
        program = Program(self._actions.finish(), self._tasks.finish(), self._matches.finish())
        self._match_receives(program)
        return program

    def _match_receives(self, program: Program) -> None:
        """Give the nth receive between two members the match of the nth send between them."""
        layout, actions, tasks = self._setup.layout, program.actions, program.tasks
        member = np.repeat(actions["member"], actions["n_tasks"])
        runs = np.repeat((actions["flags"] & ActionFlag.CAPTURE) == 0, actions["n_tasks"])
        # A captured task does not run, so any valid match will do for it.
        tasks["match"][~runs] = tasks["match"][~runs].clip(0, self._matches.size - 1)

        def sorted_by_pair(func: int) -> tuple[Array, Array]:
            """Return the rows of these tasks, and a key for each one's sender and receiver."""
            rows = np.flatnonzero((tasks["func"] == func) & runs)
            sender, receiver = sender_and_receiver(
                layout, member[rows], tasks["func"][rows], tasks["peer"][rows]
            )
            pair = sender * len(layout.comm) + receiver
            order = np.argsort(pair, kind="stable")
            return rows[order], pair[order]

        def refuse_any(rows: Array, problem: str) -> None:
            if len(rows):
                raise self._p2p_error(program, member, rows.min(), problem)

        sends, send_pairs = sorted_by_pair(SEND)
        receives, receive_pairs = sorted_by_pair(RECV)
        if not np.array_equal(send_pairs, receive_pairs):
            problem = "which has no call to match it"
            refuse_any(sends[_is_unmatched(send_pairs, receive_pairs)], problem)
            refuse_any(receives[_is_unmatched(receive_pairs, send_pairs)], problem)
        size = tasks["count"] * dtype_bytes(tasks["dtype"])
        refuse_any(receives[size[sends] != size[receives]], "which gives another size")
        tasks["match"][receives] = tasks["match"][sends]

    def _p2p_error(self, program: Program, member: Array, task: int, problem: str) -> Error:
        """Make an error about one send or receive, which points to its place in the workload."""
        layout = self._setup.layout
        origin = next(origin for origin in reversed(self._origins) if origin.first_task <= task)
        call: Call = origin.item.calls[origin.call_index[task - origin.first_task]]
        own = member[task]
        peer = layout.world_rank[own - layout.rank[own] + program.tasks["peer"][task]]
        verb = "sends to" if program.tasks["func"][task] == SEND else "receives from"
        return call.place.error(
            f"rank {layout.world_rank[own]} {verb} rank {peer}, {problem}. "
            "Each Send needs a Recv of the same size, on the same communicator."
        )


def _is_unmatched(keys: Array, others: Array) -> Array:
    """Flag the keys that have no partner in `others`, which must be sorted.

    Each entry of `others` can be the partner of only one equal key, and the earlier keys go first.
    """
    n_available = np.searchsorted(others, keys, "right") - np.searchsorted(others, keys)
    is_unmatched: Array = cumcount(keys) >= n_available
    return is_unmatched


def lower(setup: JobSetup, items: Sequence[Item], captures_graphs: bool) -> Program:
    """Compile one step into a program.

    `captures_graphs` is for the first step, which captures each CUDA graph before it replays it.
    """
    builder = _ProgramBuilder(setup, captures_graphs)
    for item in items:
        builder.add(item)
    return builder.finish()
