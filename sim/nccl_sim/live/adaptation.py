"""Adapts a workload to the ranks that a live job has, and to what a live job can do.

A *live* job moves real data in real time. Its ranks are the processes of an MPI launcher, or else
threads. A *shape* is a number of nodes with a number of GPUs on each.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from math import prod
from typing import NamedTuple

from nccl_base.errors import Error
from nccl_base.operations import Algo, Op, Proto
from nccl_base.units import format_bytes, named_ranks
from nccl_sim import limits
from nccl_sim.workload.definition import FaultKind
from nccl_sim.workload.faults import Cause, PlannedFault
from nccl_sim.workload.layers import WorkloadLike
from nccl_sim.workload.plan import FaultLike, Plan, make_plan, stated_shape
from nccl_sim.workload.steps import Call, Item, walk_items

# With no launcher, a job gets _DEFAULT_THREADS ranks, or _MAX_DEFAULT_THREADS if the workload does
# not accept fewer. A workload that states a size up to the latter keeps it.
_DEFAULT_THREADS = 4
_MAX_DEFAULT_THREADS = 8
# MPI guarantees tags only up to 32,767, and each communicator name takes 256 of them.
_MAX_COMM_NAMES = 128
_ONLY_RINGS_NOTE = (
    "Every collective ran as RING/SIMPLE, whatever algo and proto the workload gives."
)
_WHY_NOT_LIVE: dict[FaultKind | Cause | None, str] = {
    FaultKind.DATA_QUALITY: "data_quality only imitates NCCL's and the plugin's own troubles",
    FaultKind.SLOW_NIC: "a live run has no simulated links; slow_link slows what a rank sends",
    FaultKind.SLOW_SWITCH: "a live run has no simulated links",
    Cause.DEAD: "a launcher ends the whole job when a process dies",
    Cause.NETWORK: "real transfers can be slowed only by slow_channel or slow_link",
}


@dataclass(frozen=True)
class Overrides:
    """The options that replace a workload's own values. None leaves a value as it is."""

    nodes: int | None
    gpus_per_node: int | None
    steps: int | None
    seed: int | None

    @property
    def has_shape(self) -> bool:
        return self.nodes is not None or self.gpus_per_node is not None


@dataclass(frozen=True)
class AdaptedPlan:
    plan: Plan
    notes: tuple[str, ...]  # These tell the user what was changed.


class _Shape(NamedTuple):
    nodes: int
    gpus_per_node: int

    @property
    def n_ranks(self) -> int:
        return self.nodes * self.gpus_per_node


def _launched_shape(hosts: Sequence[str], stated: _Shape | None, overrides: Overrides) -> _Shape:
    """Choose a shape with as many ranks as the launcher started. `stated` is the workload's own."""
    n_ranks = len(hosts)
    nodes, gpus = overrides.nodes, overrides.gpus_per_node
    if not overrides.has_shape:
        if stated and stated.n_ranks == n_ranks:
            return stated
        n_on_first_host = hosts.count(hosts[0])
        gpus = n_on_first_host if n_ranks % n_on_first_host == 0 else 1
    if nodes is None:
        nodes = n_ranks // (gpus or 1)
    if gpus is None:
        gpus = n_ranks // (nodes or 1)
    if nodes * gpus != n_ranks:
        raise Error(
            f"the launcher started {n_ranks} ranks, and --nodes × --gpus-per-node must come to "
            "that. Leave them out."
        )
    return _Shape(nodes, gpus)


def _thread_shapes(stated: _Shape | None, overrides: Overrides) -> list[_Shape]:
    """List the shapes to try for a job whose ranks are threads, best first."""
    if overrides.has_shape:
        nodes = 1 if overrides.nodes is None else overrides.nodes
        gpus = _DEFAULT_THREADS if overrides.gpus_per_node is None else overrides.gpus_per_node
        return [_Shape(nodes, gpus)]
    if stated and stated.n_ranks <= _MAX_DEFAULT_THREADS:
        return [stated]
    return [_Shape(1, _DEFAULT_THREADS), _Shape(1, _MAX_DEFAULT_THREADS)]


def _adapt_call(call: Call, notes: list[str]) -> Call:
    """Make a collective use RING/SIMPLE, which is all that a live run has."""
    if call.bytes > limits.MAX_LIVE_BYTES:
        limit = format_bytes(limits.MAX_LIVE_BYTES)
        raise call.place.error(f"a live operation may have {limit}. Split it with repeat.", "bytes")
    if call.algo not in (None, Algo.RING) or call.proto not in (None, Proto.SIMPLE):
        notes.append(_ONLY_RINGS_NOTE)
    return call if call.op.is_p2p else replace(call, algo=Algo.RING, proto=Proto.SIMPLE)


def _adapt_items(items: tuple[Item, ...], notes: list[str]) -> tuple[Item, ...]:
    return tuple(
        replace(
            item,
            calls=tuple(_adapt_call(call, notes) for call in item.calls),
            body=_adapt_items(item.body, notes),
        )
        for item in items
    )


def _adapt_fault(fault: PlannedFault, n_ranks: int, notes: list[str]) -> PlannedFault:
    """Take a fault's ranks modulo the job's size. Refuse a fault that cannot happen live."""
    if why := _WHY_NOT_LIVE.get(fault.kind) or _WHY_NOT_LIVE.get(fault.cause):
        raise fault.place.error(f"this cannot be done live, since {why}. Leave out --live.")
    if too_high := [rank for rank in (*(fault.ranks or ()), fault.peer or 0) if rank >= n_ranks]:
        here = named_ranks(rank % n_ranks for rank in too_high)
        notes.append(f"The {fault.kind.value} fault names {named_ranks(too_high)}: here, {here}.")
    if fault.ranks is not None:
        fault = replace(fault, ranks=tuple(sorted({rank % n_ranks for rank in fault.ranks})))
    if fault.peer is not None:
        fault = replace(fault, peer=fault.peer % n_ranks)
    return fault


def _first_valid_plan(
    workload: WorkloadLike,
    shapes: list[_Shape],
    overrides: Overrides,
    faults: Sequence[FaultLike],
    written_for: int,
) -> Plan:
    """Plan the workload in the first shape that it accepts, or raise the last shape's Error."""
    errors = []
    for shape in shapes:
        try:
            return make_plan(workload, asdict(overrides) | shape._asdict(), faults, written_for)
        except Error as error:
            errors.append(error)
    raise errors[-1]


def _check_limits(plan: Plan, is_launched: bool) -> None:
    max_ranks = limits.MAX_LIVE_RANKS if is_launched else limits.MAX_LIVE_THREADS
    if plan.n_ranks > max_ranks:
        how = "under a launcher" if is_launched else "as threads"
        raise Error(f"a live job may have {max_ranks:,} ranks {how}, and not {plan.n_ranks:,}.")
    n_extra_comms = sum(fault.cause is Cause.DEADLOCK for fault in plan.faults)
    if len(plan.comms) + n_extra_comms > _MAX_COMM_NAMES:
        raise plan.place.error(f"a live job may have {_MAX_COMM_NAMES} [[comm]]. Use fewer.")
    if hot_experts := [fault for fault in plan.faults if fault.cause is Cause.DATA]:
        calls = [call for item in walk_items(plan.items) for call in item.calls]
        sends = [call.bytes // call.comm.size for call in calls if call.op is Op.ALL_TO_ALL]
        growth = prod(fault.factor for fault in hot_experts)
        if max(sends, default=0) * growth > limits.MAX_LIVE_BYTES:
            problem = f"a live send may have {format_bytes(limits.MAX_LIVE_BYTES)}. Lower it."
            raise hot_experts[-1].place.error(problem, "factor")


def adapt(
    workload: WorkloadLike,
    overrides: Overrides,
    faults: Sequence[FaultLike],
    hosts: Sequence[str] | None,
) -> AdaptedPlan:
    """Plan a live run. `hosts` has each rank's host under a launcher, and is None for threads."""
    sides = stated_shape(workload)
    stated = _Shape(*sides) if sides else None
    written_for = stated.n_ranks if stated else 0
    if hosts:
        shapes = [_launched_shape(hosts, stated, overrides)]
    else:
        shapes = _thread_shapes(stated, overrides)
    plan = _first_valid_plan(workload, shapes, overrides, faults, written_for)
    _check_limits(plan, is_launched=bool(hosts))
    notes: list[str] = []
    if written_for not in (0, plan.n_ranks) and not overrides.has_shape:
        notes.append(
            f"The workload is written for {written_for:,} ranks, and ran on {plan.n_ranks}."
        )
    # Every hop is a message, as on a network, so the rest of the simulator sees a rank as a node.
    plan = replace(
        plan,
        nodes=plan.n_ranks,
        gpus_per_node=1,
        items=_adapt_items(plan.items, notes),
        faults=tuple(_adapt_fault(fault, plan.n_ranks, notes) for fault in plan.faults),
    )
    return AdaptedPlan(plan, tuple(dict.fromkeys(notes)))
