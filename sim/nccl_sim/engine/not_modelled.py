"""Says which of the simulator's simplifications a run depends on."""

from collections.abc import Iterable, Iterator

from nccl_base.operations import Op
from nccl_sim.engine.bottleneck import Bottleneck
from nccl_sim.model.machine import Machine
from nccl_sim.workload.plan import Plan
from nccl_sim.workload.steps import ItemKind, walk_items

# An operation, its nodes, its GPUs per node, and its bytes.
Case = tuple[Op, int, int, int]

# A switch with 64 ports has 32 for nodes, so a larger job must cross more than one.
_MAX_NODES_ON_ONE_SWITCH = 32
# PAT (parallel aggregated trees) is NCCL's algorithm for AllGather and ReduceScatter with one GPU
# on each node. With fewer nodes than this, a ring has hardly more hops.
_MIN_NODES_FOR_PAT = 8


def of_machine(machine: Machine, n_nodes: int, cases: Iterable[Case]) -> Iterator[str]:
    """List what the model of the network leaves out, for a job with these operations."""
    across = [(op, nodes, gpus) for op, nodes, gpus, _ in cases if nodes > 1]
    network = machine.network
    if across and network.nodes_per_leaf is None and n_nodes > _MAX_NODES_ON_ONE_SWITCH:
        yield (
            f"The switches are never the limit, because {machine.name} does not describe them. "
            "To describe them, set nodes_per_leaf and oversubscription."
        )
    if across and network.nodes_per_leaf and n_nodes > network.nodes_per_leaf:
        yield (
            "Traffic spreads evenly over a leaf switch's uplinks, and every collective is routed "
            "as a ring in rank order. Hash collisions and trees can load the uplinks more."
        )
    if (network.rails or 1) > 1 and any(op is Op.ALL_TO_ALL and gpus > 1 for op, _, gpus in across):
        yield "Sends between rails cross the spine. NCCL's PXN would move them over NVLink first."
    if any(
        op in (Op.ALL_GATHER, Op.REDUCE_SCATTER) and gpus == 1 and nodes >= _MIN_NODES_FOR_PAT
        for op, nodes, gpus in across
    ):
        yield "AllGather and ReduceScatter use a ring. NCCL's PAT would have less latency here."


def of_workload(plan: Plan) -> Iterator[str]:
    """List what the simulation of a workload's steps leaves out."""
    items = list(walk_items(plan.items))
    calls = [call for item in items for call in item.calls]
    call_streams = {item.stream for item in items if item.calls}
    compute_streams = {
        item.stream for item in items if item.kind is ItemKind.COMPUTE and item.time_ns
    }
    if call_streams and compute_streams and len(call_streams | compute_streams) > 1:
        yield "On a GPU, compute and collectives that overlap slow each other. Here they do not."
    if len(compute_streams) > 1:
        yield "Compute kernels on different streams do not slow each other."
    if any(call.is_symmetric for call in calls):
        yield "Symmetric kernels take as long as ordinary ones. Real ones are often faster."
    yield from plan.not_modelled


def of_sharing(bottleneck: Bottleneck | None) -> Iterator[str]:
    """List what the sharing of links leaves out, if that slowed the run."""
    if bottleneck and bottleneck.worst_link:
        yield (
            "A full link is shared fairly and stays fully used. Queueing delay, lost packets and "
            "pause frames would make it slower still."
        )
