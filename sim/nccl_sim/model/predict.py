"""Predicts the time of one operation on a machine, with the model that simulations use."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from nccl_base.display import displayable
from nccl_base.errors import Error
from nccl_base.operations import Op
from nccl_sim.config.field_types import ChannelCount, GpusPerNode, NodeCount, OpName
from nccl_sim.config.place import Place
from nccl_sim.config.quantities import parse_size
from nccl_sim.config.schema import validate
from nccl_sim.model.cost import ring_traffic
from nccl_sim.model.machine import load_machine

_DEFAULT_SIZES = [1024 * 4**power for power in range(12)]


@displayable
@dataclass(frozen=True)
class PredictedRow:
    """This is the prediction for one size."""

    bytes: int
    duration_ns: int
    busbw_gb_per_s: float
    algo: str | None  # None for sends and receives, as is `proto`.
    proto: str | None
    channels: int
    extrapolated: bool  # The machine was not calibrated on such a case.
    outside: list[str]  # Which of op, nodes, gpus_per_node and bytes were never measured.


@displayable
@dataclass(frozen=True)
class Predicted:
    machine: str
    op: str
    nodes: int
    gpus_per_node: int
    rows: list[PredictedRow]


@dataclass(frozen=True)
class _Arguments:
    op: OpName = field(metadata={"example": '"AllReduce"'})
    nodes: NodeCount = field(metadata={"example": "1"})
    gpus_per_node: GpusPerNode = field(metadata={"example": "8"})
    channels: ChannelCount | None = None


def predict(
    machine: str | os.PathLike[str],
    *,
    op: str = "AllReduce",
    nodes: int = 1,
    gpus_per_node: int = 8,
    bytes: Sequence[str | int] | str | int | None = None,
    channels: int | None = None,
) -> Predicted:
    """Predict an operation's time at each size in `bytes`, by default from 1 KiB to 4 GiB."""
    checked = validate(_Arguments, _Arguments(op, nodes, gpus_per_node, channels), Place("predict"))
    op, nodes, gpus_per_node = Op(checked.op), checked.nodes, checked.gpus_per_node
    n_ranks = nodes * gpus_per_node
    if n_ranks < 2:
        raise Error("one GPU has nothing to talk to. Give more nodes, or more GPUs in each.")
    given_sizes = [bytes] if isinstance(bytes, str | int | float) else bytes or _DEFAULT_SIZES
    sizes = [parse_size(size) for size in given_sizes]
    loaded = load_machine(os.fspath(machine))
    costs = loaded.cost(op, nodes, gpus_per_node, sizes, checked.channels or 0)
    assert costs is not None
    bus_factor = 1 if op.is_p2p and not op.is_sliced else ring_traffic(op, n_ranks)
    rows = []
    for index, size in enumerate(sizes):
        duration_ns = float(costs.duration_ns[index])
        algo, proto = costs.ways[costs.way[index]]
        outside = loaded.outside(op, nodes, gpus_per_node, size)
        rows.append(
            PredictedRow(
                bytes=size,
                duration_ns=round(duration_ns),
                busbw_gb_per_s=size * bus_factor / duration_ns,
                algo=None if op.is_p2p else algo.value,
                proto=None if op.is_p2p else proto.value,
                channels=int(costs.channels[index]),
                extrapolated=bool(outside),
                outside=outside,
            )
        )
    return Predicted(loaded.name, op.value, nodes, gpus_per_node, rows)
