"""Injects faults by changing the numbers in a program, so the C++ scheduler knows no faults.

A *program* is the tables that say what every rank does in a step. An *action* is one kernel on one
rank, and a *task* is one NCCL call in it. A *match* joins the tasks of a collective, or a send and
its receive. A *drag* is an extra delay on some channels of a match. A *member* is one rank of one
communicator. A time of NEVER makes a hang.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nccl_base.operations import Op
from nccl_base.units import format_ranks
from nccl_sim import _host
from nccl_sim.engine import scaling
from nccl_sim.engine.editing import (
    actions_of_fault,
    add_time,
    assign,
    capped_ns,
    editable_copy,
    first_of_each_step,
    tasks_of,
)
from nccl_sim.engine.groups import start_offsets
from nccl_sim.engine.lowering import JobSetup
from nccl_sim.engine.program import (
    DRAG_DEFAULTS,
    NEVER,
    NONE,
    RECV,
    SEND,
    SLICED_FUNCS,
    SYNC_ALL,
    ActionFlag,
    Program,
    TableBuilder,
    TaskFlag,
    dtype_bytes,
    func_index,
)
from nccl_sim.model.cost import Array
from nccl_sim.model.layout import channel_bits
from nccl_sim.workload.comms import WORLD, CommFamily
from nccl_sim.workload.definition import FaultKind
from nccl_sim.workload.faults import Cause, PlannedFault
from nccl_sim.workload.plan import Plan
from nccl_sim.workload.steps import Call, Item, ItemKind

# The calls that a fault adds are small, since only their order and their kind matter.
_EXTRA_CALL_COUNT = 1024
# The columns of an action that a straggler's cause lengthens.
_STRAGGLER_COLUMNS: dict[Cause | None, tuple[str, ...]] = {
    Cause.HOST: ("host_ns",),
    Cause.GPU: ("gpu_ns",),
    Cause.UNKNOWN: ("host_ns", "gpu_ns"),
}
_DATA_QUALITY_FLAGS: dict[Cause | None, ActionFlag] = {
    Cause.LOST_RECORDS: ActionFlag.LOSES_RECORDS,
    Cause.OVERRUN: ActionFlag.HOLDS_POLLER,
}


def _comm_of(plan: Plan, fault: PlannedFault) -> CommFamily:
    return fault.comm or plan.comms[WORLD]


def extra_comms(plan: Plan) -> dict[PlannedFault, CommFamily]:
    """Duplicate the communicator of each deadlock fault, which needs two with the same ranks."""
    return {
        fault: CommFamily(None, _comm_of(plan, fault).ranks)
        for fault in plan.faults
        if fault.cause is Cause.DEADLOCK
    }


def extra_items(
    plan: Plan, fault: PlannedFault, duplicates: dict[PlannedFault, CommFamily]
) -> list[Item]:
    """Return the calls that a fault adds at the start of a step. Most faults add none.

    `duplicates` is the result of `extra_comms`.
    """
    if fault.cause not in (Cause.SUSPECT_TIMES, Cause.DEADLOCK):
        return []
    comm = _comm_of(plan, fault)
    is_culprit = np.isin(comm.ranks, fault.ranks or ())
    if comm.size < 2 or not is_culprit.any():
        raise fault.place.error("it changes nothing: its rank is not in its comm.")
    if fault.cause is Cause.SUSPECT_TIMES:
        # The GPU's work counter includes a send to self, and the host's does not. From then on,
        # NCCL reports the times of an earlier operation on that channel.
        call = Call(fault.place, Op.SEND_RECV, comm, _EXTRA_CALL_COUNT, shift=0, channels=1)
        return [Item(ItemKind.OP, calls=(replace(call, ranks=fault.ranks, is_uncounted=True),))]

    def all_reduce(family: CommFamily, ranks: tuple[int, ...] | None) -> Item:
        call = Call(fault.place, Op.ALL_REDUCE, family, _EXTRA_CALL_COUNT, ranks=ranks)
        return Item(ItemKind.OP, calls=(call,))

    others = tuple(comm.ranks[~is_culprit & is_culprit.any(axis=1, keepdims=True)].tolist())
    if not others:
        raise fault.place.error("it changes nothing: some rank must keep the usual order.")
    # The culprits use the two communicators in the opposite order to their peers.
    return [
        all_reduce(comm, others),
        all_reduce(duplicates[fault], others),
        all_reduce(duplicates[fault], fault.ranks),
        all_reduce(comm, fault.ranks),
    ]


class _Injector:
    """Applies faults to a copy of a program. It refuses a fault that could have no effect."""

    def __init__(self, setup: JobSetup, healthy: Program) -> None:
        self._setup = setup
        self._healthy = healthy
        self._faulty = editable_copy(healthy)
        self._drags = TableBuilder(DRAG_DEFAULTS)
        self._drag_faults: list[Array] = []

    def _actions_of(self, fault: PlannedFault, nccl_only: bool = True) -> Array:
        return actions_of_fault(self._setup, self._healthy, fault, nccl_only)

    def _first_of_each_rank(self, fault: PlannedFault, actions: Array, noun: str) -> Array:
        """Pick each rank's first action, or raise an error that a rank has no `noun`."""
        ranks = np.unique(self._healthy.actions["rank"][actions])
        if missing := sorted(set(fault.ranks or ()) - set(ranks.tolist())):
            where = " on that comm" if fault.comm else ""
            raise fault.place.error(f"rank {format_ranks(missing)} has no {noun}{where}.")
        return first_of_each_step(self._healthy, actions)

    def add_straggler(self, fault: PlannedFault) -> None:
        """Add the fault's delay once a step, and stretch all of the rank's work by its factor.

        A host is delayed before its first action, and a GPU in its first compute. An unknown cause
        gives half of the slowdown to each.
        """
        healthy = self._healthy.actions
        actions = self._actions_of(fault, nccl_only=False)
        columns = _STRAGGLER_COLUMNS[fault.cause]
        for column in columns:
            busy = actions[healthy[column][actions] > 0]
            if column == "host_ns":
                candidates = actions
            elif fault.cause is Cause.GPU:
                # Each rank's first entry is chosen: its first compute, or else its first action.
                candidates = np.concatenate([busy, actions])
            else:
                # Both halves of an unknown cause must delay the same operation.
                candidates = np.concatenate([np.union1d(busy, self._actions_of(fault)), actions])
            first = self._first_of_each_rank(fault, candidates, "work")
            add_time(self._faulty.actions, column, first, fault.delay_ns // len(columns))
            add_time(
                self._faulty.actions,
                column,
                busy,
                healthy[column][busy] * (fault.factor - 1) / len(columns),
            )
        if not fault.delay_ns and not any(healthy[column][actions].any() for column in columns):
            needed = "host" if fault.cause is Cause.HOST else "compute"
            raise fault.place.error(
                f"there is no {needed} time for factor to stretch. Give a delay."
            )

    def _add_drags(
        self, fault: PlannedFault, match: Array, channels: Array, sender: Array | int
    ) -> None:
        """Slow some channels of these matches as the fault says. A hang delays them for ever.

        `channels` is a bit mask. `sender` is the world rank whose link is slow, or NONE if the
        fault is not a link's.
        """
        transfer_ns = self._healthy.matches["transfer_ns"][match]
        slowdown_ns = capped_ns(transfer_ns * (fault.factor - 1) + fault.delay_ns)
        extra_ns = NEVER if fault.kind is FaultKind.HANG else slowdown_ns
        self._drags.add(
            len(match), match=match, channels=channels, extra_ns=extra_ns, sender=sender
        )
        self._drag_faults.append(np.full(len(match), fault, object))

    def add_slow_channel(self, fault: PlannedFault) -> None:
        """Slow one channel, in every operation of the fault's ranks that uses it."""
        tasks = self._healthy.tasks
        task, _ = tasks_of(self._healthy, self._actions_of(fault))
        task = task[tasks["flags"][task] & TaskFlag.TO_SELF == 0]
        match = np.unique(tasks["match"][task])
        used = self._healthy.matches["channels"][match]
        bit = channel_bits(np.array([fault.channel]))
        if not (used & bit).any():
            highest = int(np.bitwise_or.reduce(used.view(np.uint64), initial=0)).bit_length() - 1
            hint = f"the highest is {highest}." if highest >= 0 else "its rank and comm have none."
            raise fault.place.error(
                f"none of those operations uses channel {fault.channel}; {hint}", "channel"
            )
        self._add_drags(fault, match[used & bit != 0], bit, NONE)

    def add_slow_link(self, fault: PlannedFault) -> None:
        """Slow the channels on which the fault's ranks send over the network."""
        layout, tasks, matches = self._setup.layout, self._healthy.tasks, self._healthy.matches
        task, member = tasks_of(self._healthy, self._actions_of(fault))
        match, func = tasks["match"][task], tasks["func"][task]
        # A send uses the rank's NIC on all its channels, and a collective only on some.
        is_send = func == SEND
        channels = matches["channels"][match] & np.where(is_send, ~0, layout.net_channels[member])
        peer = np.where(is_send, tasks["peer"][task], layout.send_peer[member])
        # A communicator's members are consecutive, so `member - rank` is the member of its rank 0.
        world_peer = layout.world_rank[member - layout.rank[member] + peer]
        uses_network = (channels != 0) & (matches["net_bytes"][match] > 0) & (func != RECV)
        if not uses_network.any():
            raise fault.place.error(
                "its rank sends nothing over the network. That takes two nodes or more, and "
                "an operation with enough channels to reach the rank's NIC."
            )
        chosen = uses_network & (fault.peer is None or world_peer == fault.peer)
        if not chosen.any():
            peers = format_ranks(world_peer[uses_network].tolist())
            raise fault.place.error(f"over the network, its rank sends only to {peers}.", "peer")
        self._add_drags(fault, match[chosen], channels[chosen], layout.world_rank[member[chosen]])

    def slow_down_links(self, fault: PlannedFault) -> None:
        """Lower the capacity of a NIC or a switch, for all the transfers that cross it."""
        if not self._healthy.matches["nic_bytes"].any():
            raise fault.place.error("it changes nothing: no operation goes from node to node.")
        factors = dict(self._faulty.slow_links)
        for link in fault.links:
            factors[link] = factors.get(link, 1) * fault.factor
        self._faulty = replace(self._faulty, slow_links=factors)

    def _add_mismatch(self, fault: PlannedFault) -> None:
        """Make each rank's first collective differ from its peers', so that it never ends."""
        tasks, first_task = self._healthy.tasks, self._healthy.actions["first_task"]
        actions = self._actions_of(fault)
        collectives = actions[tasks["func"][first_task[actions]] < SEND]
        task = first_task[self._first_of_each_rank(fault, collectives, "collective")]
        assign(self._faulty.matches, "transfer_ns", tasks["match"][task], NEVER)
        if fault.bytes is None:
            self._call_another_collective(task)
            return
        n_parties = self._healthy.matches["n_parties"][tasks["match"][task]]
        n_slices = np.where(np.isin(tasks["func"][task], SLICED_FUNCS), n_parties, 1)
        count = np.maximum(fault.bytes // n_slices // dtype_bytes(tasks["dtype"][task]), 1)
        if (count == tasks["count"][task]).any():
            raise fault.place.error("the other ranks give this size too. Choose another.", "bytes")
        assign(self._faulty.tasks, "count", task, count)

    def _call_another_collective(self, task: Array) -> None:
        """Turn an AllReduce into an AllGather, and any other collective into an AllReduce."""
        tasks, matches = self._healthy.tasks, self._faulty.matches
        all_reduce, all_gather = func_index(Op.ALL_REDUCE), func_index(Op.ALL_GATHER)
        other_func = np.where(tasks["func"][task] == all_reduce, all_gather, all_reduce)
        assign(self._faulty.tasks, "func", task, other_func)
        # Each task gets a copy of its match with RING, the only algorithm for every collective.
        first_copy = len(matches["algo"])
        copies = {name: column[tasks["match"][task]] for name, column in matches.items()}
        copies["algo"][:] = _host.ALGOS.index("RING")
        matches.update({name: np.append(matches[name], copies[name]) for name in copies})
        assign(self._faulty.tasks, "match", task, first_copy + np.arange(len(task)))

    def add_hang(self, fault: PlannedFault) -> None:
        """Hang each rank at its first operation of the step. `extra_items` makes a deadlock."""
        actions = self._first_of_each_rank(fault, self._actions_of(fault), "operation")
        # A rank that dies first waits for its earlier work to end.
        if fault.cause is Cause.DEAD:
            assign(self._faulty.actions, "sync", actions, SYNC_ALL)
        if fault.cause in (Cause.ABSENT, Cause.DEAD):
            assign(self._faulty.actions, "host_ns", actions, NEVER)
        elif fault.cause is Cause.QUEUED:
            assign(self._faulty.actions, "gpu_ns", actions, NEVER)
        elif fault.cause is Cause.MISMATCH:
            self._add_mismatch(fault)
        elif fault.cause is Cause.STALLED and fault.peer is not None:
            self.add_slow_link(fault)
        elif fault.cause is Cause.STALLED:
            task, _ = tasks_of(self._healthy, actions)
            flags = self._faulty.tasks["flags"][task] | TaskFlag.STALLS
            assign(self._faulty.tasks, "flags", task, flags)

    def add_data_quality_fault(self, fault: PlannedFault) -> None:
        """Flag the operations that lose records or overrun. The other causes need no flag."""
        if flag := _DATA_QUALITY_FLAGS.get(fault.cause):
            actions = self._actions_of(fault)
            self._first_of_each_rank(fault, actions, "operation")  # Refuses a rank that has none.
            flags = self._faulty.actions["flags"][actions] | flag
            assign(self._faulty.actions, "flags", actions, flags)

    def finish(self) -> Program:
        """Return the faulty program, in which each match points to its own run of drags."""
        if self._drags.size == 0:
            return self._faulty
        drags = self._drags.finish()
        match = drags.pop("match")
        order = np.argsort(match, kind="stable")
        counts = np.bincount(match, minlength=len(self._faulty.matches["n_parties"]))
        self._faulty.matches.update(first_drag=start_offsets(counts), n_drags=counts)
        return replace(
            self._faulty,
            drags={name: column[order] for name, column in drags.items()},
            drag_faults=np.concatenate(self._drag_faults)[order],
        )


def inject(setup: JobSetup, healthy: Program, faults: Sequence[PlannedFault]) -> Program:
    """Return a copy of a program with these faults in it. `Imbalance` adds its own afterwards."""
    # The faults that scale the job's work come first, so that the others act on the scaled work.
    program = healthy
    for fault in filter(scaling.scales_work, faults):
        program = scaling.scale_work(setup, program, fault)
    injector = _Injector(setup, program)
    add_by_kind = {
        FaultKind.STRAGGLER: injector.add_straggler,
        FaultKind.SLOW_CHANNEL: injector.add_slow_channel,
        FaultKind.SLOW_LINK: injector.add_slow_link,
        FaultKind.SLOW_NIC: injector.slow_down_links,
        FaultKind.SLOW_SWITCH: injector.slow_down_links,
        FaultKind.HANG: injector.add_hang,
        FaultKind.DATA_QUALITY: injector.add_data_quality_fault,
    }
    for fault in faults:
        if not scaling.scales_work(fault):
            add_by_kind[fault.kind](fault)
    return injector.finish()
