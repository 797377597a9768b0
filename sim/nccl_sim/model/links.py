"""Lists the links of a machine that a job uses: its NVLinks, its NICs and its switches' uplinks.

A node's GPUs are divided among its NICs, with neighbouring GPUs on the same NIC. NIC n of every
node is on *rail* n modulo the number of rails. Each rail has leaf switches of its own, and one leaf
serves that rail on some consecutive nodes. Traffic between two leaves goes through the uplinks of
both. The spine above them is never the limit.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Annotated

import numpy as np

from nccl_base.errors import Error
from nccl_sim import limits
from nccl_sim.config.field_types import GpusPerNode, NodeCount
from nccl_sim.config.place import Place
from nccl_sim.config.schema import ParsedBy
from nccl_sim.config.values import number
from nccl_sim.model.cost import Array, Parameters

NO_UPLINK = -1


class LinkKind(str, Enum):
    NVLINK = "nvlink"
    NIC = "nic"
    UPLINK = "uplink"


def _parse_oversubscription(value: object) -> float:
    """Parse a ratio, which may be written as 4 or as "4:1"."""
    ratio = value.strip().removesuffix(":1") if isinstance(value, str) else value
    return number(1, limits.MAX_OVERSUBSCRIPTION)(ratio)


@dataclass(frozen=True)
class Network:
    """These are the keys of a machine file's [network]. None means that a key was not given."""

    nics_per_node: GpusPerNode | None = None  # By default, each GPU has its own.
    rails: GpusPerNode | None = None  # By default, all NICs of a node go to one leaf.
    nodes_per_leaf: NodeCount | None = None  # By default, the switches are never the limit.
    # The bandwidth of a leaf's NICs, divided by that of its uplink. By default, it is 1.
    oversubscription: Annotated[float, ParsedBy(_parse_oversubscription)] | None = None

    def check(self, place: Place) -> None:
        """Refuse keys that could have no effect, or that contradict one another."""
        for key in ("rails", "oversubscription"):
            if getattr(self, key) is not None and self.nodes_per_leaf is None:
                raise place.error("it needs nodes_per_leaf, as in nodes_per_leaf = 16.", key)
        if self.nics_per_node and self.nics_per_node % (self.rails or 1):
            raise place.error(_uneven_rails(self.nics_per_node, self.rails or 1), "rails")


def _uneven_rails(n_nics: int, n_rails: int) -> str:
    return f"a node's {n_nics} NICs do not split into {n_rails} rails. rails = {n_nics} would fit."


@dataclass(frozen=True, eq=False)
class Links:
    """The links are numbered from 0: first each rank's NVLink, then the NICs, then the uplinks."""

    gb_per_s: Array  # Each link's capacity, in each direction.
    # These give the link that each world rank uses.
    nic: Array
    uplink: Array
    nics_per_node: int
    n_leaves: int

    @property
    def nvlink(self) -> Array:
        return np.arange(len(self.nic))

    @property
    def first_nic(self) -> int:
        return len(self.nic)

    @property
    def first_uplink(self) -> int:
        return len(self.gb_per_s) - self.n_leaves

    def of_kind(self, kind: LinkKind) -> slice:
        return {
            LinkKind.NVLINK: slice(0, self.first_nic),
            LinkKind.NIC: slice(self.first_nic, self.first_uplink),
            LinkKind.UPLINK: slice(self.first_uplink, len(self.gb_per_s)),
        }[kind]

    def describe(self, link: int) -> str:
        """Name a link for a user, as in "NIC 3 of node1"."""
        if link < self.first_nic:
            return f"the NVLink of rank {link}"
        if link < self.first_uplink:
            node, nic = divmod(link - self.first_nic, self.nics_per_node)
            return f"NIC {nic} of node{node}"
        return f"the uplink of leaf switch {link - self.first_uplink}"


def list_links(parameters: Parameters, network: Network, node: Array) -> Links:
    """List a job's links. `node` gives each rank's node, whose GPUs its ranks take in order."""
    by_node = np.argsort(node, kind="stable")
    gpu_in_node = np.empty_like(node)
    gpu_in_node[by_node] = np.arange(len(node)) - np.searchsorted(node[by_node], node[by_node])
    n_ranks, n_nodes, gpus_per_node = len(node), int(node.max()) + 1, int(gpu_in_node.max()) + 1
    n_rails = network.rails or 1
    # A job that uses only some of a node's GPUs still has all of its rails.
    nics_per_node = network.nics_per_node or max(gpus_per_node, n_rails)
    if nics_per_node % n_rails:
        raise Error(f"the machine's network, rails: {_uneven_rails(nics_per_node, n_rails)}")
    nic = gpu_in_node * min(nics_per_node, gpus_per_node) // gpus_per_node
    capacities = [
        np.full(n_ranks, parameters.nvlink_gb_per_s),
        np.full(n_nodes * nics_per_node, parameters.nic_gb_per_s),
    ]
    uplink, n_leaves = np.full(n_ranks, NO_UPLINK), 0
    if nodes_per_leaf := network.nodes_per_leaf:
        n_leaves = -(-n_nodes // nodes_per_leaf) * n_rails
        leaf = node // nodes_per_leaf * n_rails + nic % n_rails
        uplink = sum(map(len, capacities)) + leaf
        nics_per_leaf = nodes_per_leaf * nics_per_node // n_rails
        gb_per_s = nics_per_leaf * parameters.nic_gb_per_s / (network.oversubscription or 1)
        capacities.append(np.full(n_leaves, gb_per_s))
    return Links(
        gb_per_s=np.concatenate(capacities),
        nic=n_ranks + node * nics_per_node + nic,
        uplink=uplink,
        nics_per_node=nics_per_node,
        n_leaves=n_leaves,
    )
