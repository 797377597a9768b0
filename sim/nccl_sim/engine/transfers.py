"""Asks the cost model how NCCL would run each collective and each send on a machine.

The answers are rows for a program's `matches` table. A *match* is one collective, or a send with
its receive. A *member* is one rank of one communicator. A kernel makes its sends in *rounds*, one
for each distance to the peer, and a *stage* is the rounds that run at once.
"""

from typing import Any

import numpy as np

from nccl_base.operations import Algo, Op, Proto
from nccl_sim import _host
from nccl_sim.engine.program import MAX_DURATION_NS, Columns
from nccl_sim.engine.stages import ROUNDS_PER_STAGE, p2p_round, p2p_stage
from nccl_sim.model.cost import P2P_CHANNELS, Array, Cost, ring_traffic
from nccl_sim.model.layout import Layout, first_channels
from nccl_sim.model.machine import Machine

# A send of up to this size fits in NCCL's buffers, so it ends without waiting for its receive.
EAGER_BYTES = 512 << 10


def _cost(
    machine: Machine, layout: Layout, op: Op, comm: Array, *rest: Any, **options: Any
) -> Cost | None:
    nodes, gpus_per_node = layout.n_nodes[comm], layout.gpus_per_node[comm]
    return machine.cost(op, nodes, gpus_per_node, *rest, **options)


def _whole_ns(duration_ns: Array) -> Array:
    whole: Array = np.rint(np.minimum(duration_ns, MAX_DURATION_NS)).astype(np.int64)
    return whole


def _link_columns(data_ns: Array, nvlink_bytes: Array, nic_bytes: Array, limit: Array) -> Columns:
    """Return the columns that say how much a match loads its links.

    The time is rounded up and the bytes down, so that a match that is alone never overloads a link.
    """
    return {
        "data_ns": _whole_ns(np.ceil(data_ns)),
        "nvlink_bytes": np.minimum(nvlink_bytes, MAX_DURATION_NS).astype(np.int64),
        "nic_bytes": np.minimum(nic_bytes, MAX_DURATION_NS).astype(np.int64),
        "limit": limit,
    }


def collective_net_bytes(
    layout: Layout, op: Op, comm: Array, size: Any, n_channels: Array
) -> Array:
    """Return the bytes that each channel of a collective sends over each link between nodes."""
    sent = size * ring_traffic(op, layout.n_ranks[comm]) / n_channels
    return np.where(layout.n_nodes[comm] > 1, np.ceil(sent), 0).astype(np.int64)


def collective_matches(
    machine: Machine,
    layout: Layout,
    op: Op,
    comm: Array,
    size: Any,
    channels: int = 0,
    only: tuple[Algo | None, Proto | None] = (None, None),
) -> Columns | None:
    """Return the match of one collective on each communicator in `comm`.

    `channels` is 0 to let the model choose. `only` fixes the algorithm or the protocol. The result
    is None if that leaves no way to run the collective.
    """
    result = _cost(machine, layout, op, comm, size, channels, only=only)
    if result is None:
        return None
    algos = np.array([_host.ALGOS.index(algo.value) for algo, _ in result.ways])
    protos = np.array([_host.PROTOS.index(proto.value) for _, proto in result.ways])
    return {
        "n_parties": layout.n_ranks[comm],
        "transfer_ns": _whole_ns(result.duration_ns),
        "net_bytes": collective_net_bytes(layout, op, comm, size, result.channels),
        "channels": first_channels(result.channels),
        "algo": algos[result.way],
        "proto": protos[result.way],
        **_link_columns(result.data_ns, result.nvlink_bytes, result.nic_bytes, result.limit),
    }


def crosses_nodes(layout: Layout, sender: Array, receiver: Array) -> Array:
    """Tell, for each pair of members, whether they are on different nodes."""
    crosses: Array = (
        layout.node[layout.world_rank[sender]] != layout.node[layout.world_rank[receiver]]
    )
    return crosses


def send_matches(
    machine: Machine,
    layout: Layout,
    sender: Array,
    receiver: Array,
    size: Any,
    is_alltoall: Any,
    channels: int = 0,
) -> Columns:
    """Return the match of each send from one member to another.

    Where `is_alltoall`, the send shares its links with the other sends of an all-to-all.
    """
    comm = layout.comm[sender]
    crosses = crosses_nodes(layout, sender, receiver)
    n_ranks = layout.n_ranks[comm]
    size, is_alltoall, _ = np.broadcast_arrays(size, is_alltoall, comm)

    # Millions of sends fall into a handful of cases, so the model sees one example of each.
    shape = layout.n_nodes[comm] * (int(n_ranks.max()) + 1) + layout.gpus_per_node[comm]
    sizes, size_index = np.unique(size, return_inverse=True)
    key = ((shape * len(sizes) + size_index) * 2 + crosses) * 2 + is_alltoall
    _, example, case = np.unique(key, return_index=True, return_inverse=True)
    comm, n_ranks, is_alltoall = comm[example], n_ranks[example], is_alltoall[example]
    single = _cost(
        machine, layout, Op.SEND, comm, size[example], channels, crosses_nodes=crosses[example]
    )
    alltoall = _cost(machine, layout, Op.ALL_TO_ALL, comm, size[example] * n_ranks, channels)
    assert single is not None
    assert alltoall is not None
    n_channels = np.where(is_alltoall, alltoall.channels, single.channels)[case]
    n_stages = p2p_stage(n_ranks - 1) + 1
    duration_ns = np.where(is_alltoall, alltoall.duration_ns / n_stages, single.duration_ns)[case]

    # The sends of an all-to-all's stage that take the same link each ask for an equal part of it.
    is_remote, n_local = crosses[example], layout.gpus_per_node[comm]
    n_sharing = np.clip(np.where(is_remote, n_ranks - n_local, n_local - 1), 1, ROUNDS_PER_STAGE)

    def of_one_send(alone: Array, of_alltoall: Array) -> Array:
        return np.where(is_alltoall, of_alltoall / n_stages / n_sharing, alone)

    links = _link_columns(
        data_ns=np.where(is_alltoall, alltoall.data_ns / n_stages, single.data_ns),
        nvlink_bytes=of_one_send(single.nvlink_bytes, alltoall.nvlink_bytes) * ~is_remote,
        nic_bytes=of_one_send(single.nic_bytes, alltoall.nic_bytes) * is_remote,
        limit=np.where(is_alltoall, alltoall.limit, single.limit),
    )
    links = {name: column[case] for name, column in links.items()}
    links["data_ns"][sender == receiver] = 0  # A send to self crosses no link.

    # Each round takes the next free channels, and starts again from channel 0 when they run out.
    rounds = p2p_round(layout, sender, receiver)
    first_channel = (rounds % np.maximum(P2P_CHANNELS // n_channels, 1)) * n_channels
    return {
        "n_parties": np.full(len(sender), 2),
        "transfer_ns": _whole_ns(duration_ns),
        "net_bytes": send_net_bytes(crosses, size, n_channels),
        "channels": first_channels(n_channels) << first_channel,
        **links,
    }


def send_net_bytes(crosses: Array, size: Array, n_channels: Array) -> Array:
    """Return the bytes that each channel of a send puts on the network, rounded up."""
    return np.where(crosses, (size + n_channels - 1) // n_channels, 0)
