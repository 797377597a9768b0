"""Lays out a job's communicators on its nodes, and finds where their rings cross the network."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nccl_sim.limits import MAX_CHANNELS
from nccl_sim.model.cost import Array


@dataclass(frozen=True, eq=False)
class Layout:
    """A layout lists a job's ranks, communicators and members, as columns.

    A member is one rank of one communicator. Each communicator's members are next to each other,
    in the order of their ranks.
    """

    # Indexed by world rank.
    node: Array

    # Indexed by communicator.
    comm_name: list[str | None]
    first_member: Array
    n_ranks: Array
    n_nodes: Array
    gpus_per_node: Array  # The largest number of its ranks on one node.

    # Indexed by member.
    comm: Array
    rank: Array
    world_rank: Array
    # A bit mask of the channels that leave and enter the node through this member.
    net_channels: Array
    send_peer: Array  # The rank that it sends to on those channels.
    recv_peer: Array  # The rank that it receives from on those channels.


@dataclass(frozen=True)
class _CommLayout:
    """This holds one communicator's part of the Layout columns that have the same names."""

    n_nodes: int
    gpus_per_node: int
    net_channels: Array
    send_peer: Array
    recv_peer: Array


def channel_bits(channels: Array) -> Array:
    """Return a 64-bit mask for each channel number, with only that channel's bit set."""
    masks: Array = np.left_shift(np.uint64(1), channels.astype(np.uint64)).view(np.int64)
    return masks


def first_channels(count: Array) -> Array:
    """Return a 64-bit mask for each count, with the bits of channels 0 to count - 1 set."""
    masks: Array = np.right_shift(~np.uint64(0), (64 - count).astype(np.uint64)).view(np.int64)
    return masks


def _lay_out_comm(node_of_rank: Array) -> _CommLayout:
    """Choose the ranks through which one communicator's channels cross the network.

    The first ranks of all nodes form rail 0, the second ranks form rail 1, and so on. The channels
    are dealt out to the rails in turn, and each goes from node to node along its rail.
    """
    _, node_index, n_on_node = np.unique(node_of_rank, return_inverse=True, return_counts=True)
    net_channels, send_peer, recv_peer = np.zeros((3, len(node_of_rank)), np.int64)
    if len(n_on_node) > 1:
        n_rails = min(int(n_on_node.min()), MAX_CHANNELS)
        ranks_by_node = np.argsort(node_index, kind="stable")
        node_starts = n_on_node.cumsum() - n_on_node
        # This has a row of ranks for each node, and a column for each rail.
        rails = ranks_by_node[node_starts[:, np.newaxis] + np.arange(n_rails)]
        bits = channel_bits(np.arange(MAX_CHANNELS))
        net_channels[rails] = [np.bitwise_or.reduce(bits[rail::n_rails]) for rail in range(n_rails)]
        send_peer[rails] = np.roll(rails, -1, axis=0)
        recv_peer[rails] = np.roll(rails, 1, axis=0)
    return _CommLayout(len(n_on_node), int(n_on_node.max()), net_channels, send_peer, recv_peer)


def lay_out(node: Array, comms: Sequence[tuple[str | None, Array]]) -> Layout:
    """Build a Layout from each world rank's node, and each communicator's name and world ranks."""
    n_ranks = np.array([len(world_ranks) for _, world_ranks in comms])
    first_member = n_ranks.cumsum() - n_ranks
    comm_of_member = np.repeat(np.arange(len(comms)), n_ranks)
    parts = [_lay_out_comm(node[world_ranks]) for _, world_ranks in comms]
    return Layout(
        node=node,
        comm_name=[name for name, _ in comms],
        first_member=first_member,
        n_ranks=n_ranks,
        n_nodes=np.array([part.n_nodes for part in parts]),
        gpus_per_node=np.array([part.gpus_per_node for part in parts]),
        comm=comm_of_member,
        rank=np.arange(len(comm_of_member)) - first_member[comm_of_member],
        world_rank=np.concatenate([world_ranks for _, world_ranks in comms]),
        net_channels=np.concatenate([part.net_channels for part in parts]),
        send_peer=np.concatenate([part.send_peer for part in parts]),
        recv_peer=np.concatenate([part.recv_peer for part in parts]),
    )
