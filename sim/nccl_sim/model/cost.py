"""Predicts how NCCL runs an operation, and how long it takes once all of its ranks have arrived.

A "way" to run an operation is an algorithm with a protocol. Each way costs a latency for its hops,
and a transfer time for its bytes on the slowest link that they cross. The model takes the fastest
way. docs/reference/calibration.md has the formulas.

A "case" is one number of nodes, number of GPUs per node and size. Everything works element by
element on arrays, so that one call covers many cases. Bytes divided by GB/s give nanoseconds.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nccl_base.operations import Algo, Op, Proto

Array = NDArray[Any]

# This share of a link carries data, and the rest carries the protocol's flags.
_PAYLOAD_SHARE = {Proto.LL: 0.5, Proto.LL128: 120 / 128, Proto.SIMPLE: 1.0}
# NCCL drops channels until each has this many bytes: its threads times their threshold.
_MIN_CHANNEL_BYTES = {Proto.LL: 512 * 8, Proto.LL128: 640 * 8, Proto.SIMPLE: 512 * 64}
# The most channels that a collective gets. Across nodes, it also gets at most _CHANNELS_PER_NIC for
# each of a node's GPUs.
_MAX_CHANNELS_IN_NODE = 24
_MAX_CHANNELS_ACROSS_NODES = 16
_CHANNELS_PER_NIC = 4
_NVLS_CHANNELS = 16
_MIN_NVLS_GPUS = 3
# One kernel has this many channels for its sends and receives, and runs this many at once on each.
P2P_CHANNELS = 32
P2P_BATCH = 8
# A send gets one channel for each block of this many bytes, up to its peer's limit.
_MIN_P2P_CHANNEL_BYTES = 128 << 10
_CHANNELS_PER_NET_PEER = 2
_NS_PER_US = 1000


@dataclass(frozen=True)
class Parameters:
    """These numbers describe a cluster to the model. docs/reference/calibration.md explains each.

    The defaults are NCCL's own estimates where it has any. A fit starts from them.
    """

    launch_us: float = 7.0  # The fixed cost of an operation.
    channel_us: float = 0.3  # The cost of each channel that it uses.
    # The latency of one hop from rank to rank: within a node or between nodes, and by protocol.
    nvlink_hop_ll_us: float = 0.6
    nvlink_hop_ll128_us: float = 1.9
    nvlink_hop_simple_us: float = 3.4
    net_hop_ll_us: float = 4.0
    net_hop_ll128_us: float = 6.0
    net_hop_simple_us: float = 14.0
    nvls_us: float = 25.0
    nvlink_gb_per_s: float = 300.0
    nvls_gb_per_s: float = 300.0
    nic_gb_per_s: float = 25.0
    copy_gb_per_s: float = 1000.0  # A rank copies its own part within its GPU at this rate.
    channel_ll_gb_per_s: float = 8.0  # One channel, with LL.
    channel_gb_per_s: float = 20.0  # One channel, with the other protocols.
    net_channel_gb_per_s: float = 15.0  # One channel of a send to another node.
    net_pair_gb_per_s: float = 25.0  # All the channels of such a send.
    # The share of a link's bandwidth that an all-to-all reaches, and that a tree does.
    all_to_all_share: float = 0.92
    tree_share: float = 0.85
    # The cost of filling the pipeline of hops: 0 if free, 2 if nothing overlaps.
    pipeline_fill: float = 0.5


class Limit(IntEnum):
    """Says what limits a transfer's bandwidth when no other transfer shares its links."""

    NVLINK = 0
    NIC = 1
    CHANNELS = 2


@dataclass(frozen=True)
class Cost:
    """This is the model's answer. Each array has one value for each case."""

    duration_ns: Array
    channels: Array
    way: Array  # The fastest way, as an index into `ways`.
    ways: list[tuple[Algo, Proto]]
    data_ns: Array  # The part of the duration in which data flows. The rest is latency.
    limit: Array  # The Limit that sets `data_ns`.
    # The bytes that it puts on a rank's NVLink and on its NIC. They include the protocol's flags,
    # and the bandwidth that the algorithm leaves unused.
    nvlink_bytes: Array
    nic_bytes: Array


@dataclass(frozen=True)
class _Cases:
    """These are the shapes of job and the sizes at which to predict one operation."""

    op: Op
    nodes: Array
    gpus_per_node: Array
    bytes: Array
    forced_channels: Array  # 0 where NCCL chooses.
    nics_per_node: int | None  # None if each GPU has a NIC of its own.

    @property
    def n_ranks(self) -> Array:
        n_ranks: Array = self.nodes * self.gpus_per_node
        return n_ranks

    @property
    def max_channels(self) -> Array:
        across = np.minimum(_MAX_CHANNELS_ACROSS_NODES, _CHANNELS_PER_NIC * self.gpus_per_node)
        return np.where(self.nodes > 1, across, _MAX_CHANNELS_IN_NODE)

    def count_nics(self, n_senders: ArrayLike) -> Array:
        """Count the NICs of a node that this many channels, or this many ranks, can reach."""
        n_nics: Array = np.minimum(self.gpus_per_node, n_senders)
        return n_nics if self.nics_per_node is None else np.minimum(n_nics, self.nics_per_node)

    def choose_channels(self, min_bytes_each: ArrayLike, max_channels: ArrayLike) -> Array:
        """Return the forced channels, or else one for every `min_bytes_each`, up to a limit."""
        chosen = np.maximum(np.minimum(self.bytes // min_bytes_each, max_channels), 1)
        return np.where(self.forced_channels > 0, self.forced_channels, chosen)


@dataclass(frozen=True)
class _Way:
    """This is what one algorithm and protocol would cost in each case."""

    algo: Algo
    proto: Proto
    channels: Array
    latency_us: Array
    # The time that the bytes take on a rank's NVLink, on each NIC that they use, and on the
    # channels. The last is infinite where this way cannot be used.
    nvlink_ns: Array
    nic_ns: Array
    channels_ns: Array
    ranks_per_nic: Array | float = 1  # How many of the operation's ranks send through one NIC.


def cost(
    parameters: Parameters,
    nvls: bool,
    op: Op,
    nodes: ArrayLike,
    gpus_per_node: ArrayLike,
    size: ArrayLike,
    channels: ArrayLike = 0,
    *,
    crosses_nodes: ArrayLike | None = None,
    only: tuple[Algo | None, Proto | None] = (None, None),
    nics_per_node: int | None = None,
) -> Cost | None:
    """Find the fastest way to run an operation in each case, and its time.

    `size` counts bytes as nccl-tests does. With 0 `channels`, the model chooses them as NCCL would.
    `crosses_nodes` says whether a send leaves its node. By default it does if there are several
    nodes, like the slowest send of a ring. `only` forces an algorithm, a protocol or both, and the
    result is None if that leaves no way to run some case.
    """
    columns = np.broadcast_arrays(*np.atleast_1d(nodes, gpus_per_node, size, channels))
    nodes, gpus_per_node, size, channels = (column.astype(float) for column in columns)
    cases = _Cases(op, nodes, gpus_per_node, size, channels, nics_per_node)
    crosses = cases.nodes > 1 if crosses_nodes is None else np.asarray(crosses_nodes, bool)
    only_algo, only_proto = only
    ways = [
        way
        for way in _possible_ways(parameters, nvls, cases, crosses)
        if only_algo in (None, way.algo) and only_proto in (None, way.proto)
    ]
    if not ways:
        return None

    def by_way(values: list[Any]) -> Array:
        """Make an array with a row for each way, and a column for each case."""
        table = np.empty((len(ways), len(cases.bytes)))
        for row, value in zip(table, values, strict=True):
            row[:] = value
        return table

    latency_ns = _NS_PER_US * by_way([way.latency_us for way in ways])
    nvlink_ns = by_way([way.nvlink_ns for way in ways])
    nic_ns = by_way([way.nic_ns for way in ways])
    channels_ns = by_way([way.channels_ns for way in ways])
    ns_by_limit = np.array([nvlink_ns, nic_ns, channels_ns])  # In the order of Limit.
    transfer_ns = ns_by_limit.max(axis=0)
    n_channels = np.array([way.channels for way in ways])
    # A pipeline cut into its best number of chunks takes (√latency + √transfer)², if nothing
    # overlaps. That is latency + transfer + 2√(latency × transfer), and `pipeline_fill` takes the
    # place of the 2.
    with np.errstate(invalid="ignore"):
        fill_ns = parameters.pipeline_fill * np.sqrt(latency_ns * transfer_ns)
    total_ns = np.nan_to_num(latency_ns + transfer_ns + fill_ns, nan=np.inf, posinf=np.inf)
    total_ns += _NS_PER_US * parameters.channel_us * n_channels

    fastest = total_ns.argmin(axis=0)
    chosen = fastest, np.arange(len(cases.bytes))
    duration_ns = total_ns[chosen] + _NS_PER_US * parameters.launch_us
    if not np.isfinite(duration_ns).all():
        return None
    return Cost(
        duration_ns=duration_ns,
        channels=n_channels[chosen].astype(np.int64),
        way=fastest,
        ways=[(way.algo, way.proto) for way in ways],
        data_ns=transfer_ns[chosen],
        limit=ns_by_limit.argmax(axis=0)[chosen],
        nvlink_bytes=nvlink_ns[chosen] * parameters.nvlink_gb_per_s,
        nic_bytes=(nic_ns / by_way([way.ranks_per_nic for way in ways]))[chosen]
        * parameters.nic_gb_per_s,
    )


def ring_traffic(op: Op, n_ranks: Any) -> Any:
    """Return how many times an operation's size crosses each link of a ring.

    This is the factor that nccl-tests uses for bus bandwidth. `n_ranks` is a number or an array.
    """
    if op.is_rooted:
        return n_ranks * 0 + 1.0  # A 1 with the type and shape of `n_ranks`.
    return _laps_of_ring(op) * (n_ranks - 1) / n_ranks


def _laps_of_ring(op: Op) -> int:
    """Count the data's trips round a ring. AllReduce is a ReduceScatter and then an AllGather."""
    return 2 if op is Op.ALL_REDUCE else 1


def _possible_ways(params: Parameters, nvls: bool, cases: _Cases, crosses: Array) -> Iterator[_Way]:
    """Yield each way to run the operation. `crosses` says whether a send leaves its node."""
    if cases.op is Op.ALL_TO_ALL:
        yield _all_to_all(params, cases, crosses)
    elif cases.op.is_p2p:
        yield _send(params, cases, crosses)
    else:
        yield from (_ring(params, cases, proto) for proto in Proto)
    if cases.op is Op.ALL_REDUCE:
        yield from (_tree(params, cases, proto) for proto in Proto)
        if nvls:
            yield from (_nvls(params, cases, algo) for algo in (Algo.NVLS, Algo.NVLS_TREE))


def _hop_latencies_us(params: Parameters, proto: Proto) -> tuple[float, float]:
    """Return the latency of one hop over NVLink, and of one over the network."""
    return {
        Proto.LL: (params.nvlink_hop_ll_us, params.net_hop_ll_us),
        Proto.LL128: (params.nvlink_hop_ll128_us, params.net_hop_ll128_us),
        Proto.SIMPLE: (params.nvlink_hop_simple_us, params.net_hop_simple_us),
    }[proto]


def _ring_or_tree(
    params: Parameters,
    cases: _Cases,
    algo: Algo,
    proto: Proto,
    channels: Array,
    latency_us: Array,
    sent_bytes: Array,
) -> _Way:
    """Work out the cost of a ring or a tree, in which each rank passes on `sent_bytes`."""
    link_share = params.tree_share if algo is Algo.TREE else 1
    link_bytes = sent_bytes / _PAYLOAD_SHARE[proto] / link_share
    channel_gb_per_s = params.channel_ll_gb_per_s if proto is Proto.LL else params.channel_gb_per_s
    own_part_ns = cases.bytes / cases.n_ranks / params.copy_gb_per_s / link_share
    nvlink_ns = link_bytes / params.nvlink_gb_per_s + own_part_ns
    # Each channel leaves its node through the NIC of one of its GPUs.
    n_nics = cases.count_nics(channels)
    return _Way(
        algo,
        proto,
        channels,
        latency_us,
        nvlink_ns=np.where(cases.gpus_per_node > 1, nvlink_ns, 0),
        nic_ns=np.where(cases.nodes > 1, link_bytes / (params.nic_gb_per_s * n_nics), 0),
        channels_ns=link_bytes / (channels * channel_gb_per_s),
        ranks_per_nic=np.minimum(cases.gpus_per_node, channels) / n_nics,
    )


def _ring(params: Parameters, cases: _Cases, proto: Proto) -> _Way:
    """Model a ring. Each lap crosses the network once for each node after the first."""
    nvlink_hop_us, net_hop_us = _hop_latencies_us(params, proto)
    laps = _laps_of_ring(cases.op)
    net_hops = laps * (cases.nodes - 1)
    nvlink_hops = laps * (cases.n_ranks - 1) - net_hops
    latency_us = nvlink_hops * nvlink_hop_us + net_hops * net_hop_us
    min_bytes_each = _MIN_CHANNEL_BYTES[proto] * (cases.n_ranks if proto is Proto.LL else 1)
    channels = cases.choose_channels(min_bytes_each, cases.max_channels)
    sent_bytes = cases.bytes * ring_traffic(cases.op, cases.n_ranks)
    return _ring_or_tree(params, cases, Algo.RING, proto, channels, latency_us, sent_bytes)


def _tree(params: Parameters, cases: _Cases, proto: Proto) -> _Way:
    """Model a chain within each node and a tree between nodes. Data goes up and comes back down."""
    nvlink_hop_us, net_hop_us = _hop_latencies_us(params, proto)
    one_way_us = (cases.gpus_per_node - 1) * nvlink_hop_us + np.log2(cases.nodes) * net_hop_us
    channels = cases.choose_channels(_MIN_CHANNEL_BYTES[proto], cases.max_channels)
    return _ring_or_tree(params, cases, Algo.TREE, proto, channels, 2 * one_way_us, 2 * cases.bytes)


def _nvls(params: Parameters, cases: _Cases, algo: Algo) -> _Way:
    """Model sums in the NVSwitch. NVLS is for one node, and NVLS_TREE joins several by a tree."""
    channels = cases.choose_channels(_MIN_CHANNEL_BYTES[Proto.SIMPLE], _NVLS_CHANNELS)
    latency_us = params.nvls_us + 2 * np.log2(cases.nodes) * params.net_hop_simple_us
    switch_ns = cases.bytes * (1 + 1 / cases.gpus_per_node) / params.nvls_gb_per_s
    channels_ns = switch_ns / np.minimum(channels / _NVLS_CHANNELS, 1)
    n_nics = cases.count_nics(channels)
    net_ns = cases.bytes * np.minimum(cases.nodes - 1, 2) / (n_nics * params.nic_gb_per_s)
    net_ns = net_ns / np.where(cases.nodes > 2, params.tree_share, 1)
    suits_nodes = cases.nodes > 1 if algo is Algo.NVLS_TREE else cases.nodes <= 1
    is_usable = suits_nodes & (cases.gpus_per_node >= _MIN_NVLS_GPUS)
    return _Way(
        algo,
        Proto.SIMPLE,
        channels,
        latency_us,
        nvlink_ns=switch_ns,
        nic_ns=net_ns,
        channels_ns=np.where(is_usable, channels_ns, np.inf),
        ranks_per_nic=np.minimum(cases.gpus_per_node, channels) / n_nics,
    )


def _max_p2p_channels(cases: _Cases) -> Array:
    return np.where(cases.nodes > 1, cases.max_channels, P2P_CHANNELS)


def _channels_per_peer(n_ranks: Array, crosses: Array, max_channels: Array) -> Array:
    """Return the channels for the sends to one peer.

    As in NCCL, their number is halved until one kernel has room for all of the peers.
    """
    room = np.maximum(max_channels // np.ceil(n_ranks / P2P_BATCH), 1)
    wanted = np.where(crosses, _CHANNELS_PER_NET_PEER, P2P_CHANNELS)
    channels: Array = 2 ** np.floor(np.log2(np.minimum(wanted, room)))
    return channels


def _p2p_hop_us(params: Parameters, crosses: Array) -> Array:
    return np.where(crosses, params.net_hop_simple_us, params.nvlink_hop_simple_us)


def _one_peer_ns(params: Parameters, n_bytes: Array, channels: Array, crosses: Array) -> Array:
    """Return the time that one peer's channels need for its bytes, if the links are free."""
    net_gb_per_s = np.minimum(channels * params.net_channel_gb_per_s, params.net_pair_gb_per_s)
    time_ns: Array = n_bytes / np.where(crosses, net_gb_per_s, channels * params.channel_gb_per_s)
    return time_ns


def _send(params: Parameters, cases: _Cases, crosses: Array) -> _Way:
    per_peer = _channels_per_peer(cases.n_ranks, crosses, _max_p2p_channels(cases))
    channels = cases.choose_channels(_MIN_P2P_CHANNEL_BYTES, per_peer)
    return _Way(
        Algo.RING,
        Proto.SIMPLE,
        channels,
        _p2p_hop_us(params, crosses),
        nvlink_ns=np.where(crosses, 0, cases.bytes / params.nvlink_gb_per_s),
        nic_ns=np.where(crosses, cases.bytes / params.nic_gb_per_s, 0),
        channels_ns=_one_peer_ns(params, cases.bytes, channels, crosses),
    )


def _all_to_all(params: Parameters, cases: _Cases, crosses: Array) -> _Way:
    """Model a send to every rank. They share the rank's NVLink and NIC, and run in batches."""
    max_channels = _max_p2p_channels(cases)
    max_channels = np.where(crosses, max_channels, np.maximum(max_channels // cases.n_ranks, 1))
    per_peer = _channels_per_peer(cases.n_ranks, crosses, max_channels)
    channels = cases.choose_channels(_MIN_P2P_CHANNEL_BYTES * cases.n_ranks, per_peer)
    peer_bytes = cases.bytes / cases.n_ranks
    n_local_peers = cases.gpus_per_node - 1
    n_remote_peers = cases.n_ranks - cases.gpus_per_node
    one_peer_ns = _one_peer_ns(params, peer_bytes, channels, n_remote_peers > 0)
    own_part_ns = peer_bytes / params.copy_gb_per_s
    ranks_per_nic = cases.gpus_per_node / cases.count_nics(cases.gpus_per_node)
    nic_bytes = ranks_per_nic * n_remote_peers * peer_bytes / params.all_to_all_share
    return _Way(
        Algo.RING,
        Proto.SIMPLE,
        channels,
        latency_us=np.ceil(cases.n_ranks / P2P_BATCH) * _p2p_hop_us(params, crosses),
        nvlink_ns=n_local_peers * peer_bytes / params.nvlink_gb_per_s + own_part_ns,
        nic_ns=nic_bytes / params.nic_gb_per_s,
        channels_ns=np.where(cases.n_ranks > 1, one_peer_ns, 0),
        ranks_per_nic=ranks_per_nic,
    )
