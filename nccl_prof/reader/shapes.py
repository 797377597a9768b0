"""Describes what many operations have in common, such as their function, type and algorithm.

Such a set of attributes is called a *shape*. It has nothing to do with a tensor's shape.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from nccl_prof.reader.columns import Array
from nccl_prof.reader.fields import Fields

# The bits of a shape's `flags`.
_P2P, _REPLAY, _COPY_ENGINE, _SYMMETRIC = 1, 2, 4, 8

DTYPE_BYTES = {
    **dict.fromkeys(["ncclInt8", "ncclUint8", "ncclFloat8e4m3", "ncclFloat8e5m2"], 1),
    **dict.fromkeys(["ncclFloat16", "ncclBfloat16"], 2),
    **dict.fromkeys(["ncclInt32", "ncclUint32", "ncclFloat32"], 4),
    **dict.fromkeys(["ncclInt64", "ncclUint64", "ncclFloat64"], 8),
}
# For these functions NCCL's count is one rank's share, while nccl-tests gives the whole size.
_PER_RANK = {"AllGather", "ReduceScatter", "AlltoAll", "Gather", "Scatter"}
# No rank can finish one of these before every rank has started it.
WAIT_FOR_ALL = ("AllReduce", "AllGather", "ReduceScatter")
REDUCTIONS = ("AllReduce", "ReduceScatter", "Reduce")
# Every rank must give these the same size.
SAME_SIZE = (*WAIT_FOR_ALL, "Broadcast", "Reduce")
_ROOTED = {"Broadcast", "Reduce", "Gather", "Scatter"}


def bus_factor(func: str | None, n_ranks: int) -> float:
    """Return the share of an operation's bytes that each rank's link carries, as in nccl-tests."""
    if func == "AllReduce":
        return 2 * (n_ranks - 1) / n_ranks
    return (n_ranks - 1) / n_ranks if func in ("AllGather", "ReduceScatter", "AlltoAll") else 1


@dataclass(frozen=True)
class Shape:
    """Holds the attributes that a trace stores once, and that many operations refer to."""

    func: str | None
    dtype: str | None
    algo: str | None
    proto: str | None
    stream: int | None  # The CUDA stream.
    region: str | None  # The label that the job set with `nccl_prof.region`.
    is_p2p: bool
    variant: str | None = None
    element_bytes: int = 0  # Of the count that NCCL gave; 0 if unknown.
    max_channels: int = 0
    is_replay: bool = False  # It ran from a CUDA graph.
    is_copy_engine: bool = False
    is_symmetric: bool = False
    site: str | None = None  # The line of code that made the call, if a log has it.

    @property
    def has_root(self) -> bool:
        return self.func in _ROOTED

    @property
    def is_per_rank(self) -> bool:
        return self.func in _PER_RANK

    def bytes_per_count(self, n_ranks: int) -> int:
        """Return what to multiply NCCL's count by, to get the size as nccl-tests gives it."""
        return self.element_bytes * (n_ranks if self.is_per_rank else 1)

    def as_called(self, call: "Shape") -> "Shape":
        """Add the attributes that only the operation's API call knows."""
        return replace(self, stream=call.stream, region=call.region)


def _dtype(name: str | None) -> str | None:
    """Correct a type's name: NCCL calls uint8 "Unknown" in its events."""
    return "ncclUint8" if name == "Unknown" else name


def shape_of(fields: Fields) -> Shape:
    flags = fields.count("flags")
    return Shape(
        func=fields.text("func"),
        # AllGather and Broadcast are enqueued as bytes. Their API event has the caller's type.
        dtype=_dtype(fields.text("api_dtype") or fields.text("dtype")),
        algo=fields.text("algo"),
        proto=fields.text("proto"),
        variant=fields.text("variant"),
        stream=fields.number("cuda_stream"),
        element_bytes=DTYPE_BYTES.get(_dtype(fields.text("dtype")) or "", 0),
        max_channels=fields.small("n_channels") or 0,
        is_p2p=bool(flags & _P2P),
        is_replay=bool(flags & _REPLAY),
        is_copy_engine=bool(flags & _COPY_ENGINE),
        is_symmetric=bool(flags & _SYMMETRIC),
        region=fields.text("region"),
    )


class ShapeTable:
    """Numbers the distinct shapes, and gives each attribute as an array indexed by that number."""

    def __init__(self) -> None:
        self.all: list[Shape] = []
        # Functions and regions are numbered too, as they first come. None is number 0.
        self.funcs: list[str | None] = [None]
        self.regions: list[str | None] = [None]
        self._numbers: dict[Shape, int] = {}
        self._columns: dict[str, Array] = {}

    def number_of(self, shape: Shape) -> int:
        """Return a shape's number, and add the shape if it is new."""
        if shape not in self._numbers:
            self._numbers[shape] = len(self.all)
            self.all.append(shape)
            self._columns.clear()
            if shape.func not in self.funcs:
                self.funcs.append(shape.func)
            if shape.region not in self.regions:
                self.regions.append(shape.region)
        return self._numbers[shape]

    def where(self, test: Callable[[Shape], bool]) -> Array:
        return np.array([test(shape) for shape in self.all], bool)

    def _column(self, name: str, value: Callable[[Shape], int], dtype: type) -> Array:
        if name not in self._columns:
            self._columns[name] = np.array([value(shape) for shape in self.all], dtype)
        return self._columns[name]

    def flag(self, attribute: str) -> Array:
        """Return one of the boolean attributes of `Shape`, for each shape."""
        return self._column(attribute, lambda shape: getattr(shape, attribute), bool)

    def integer(self, attribute: str) -> Array:
        return self._column(attribute, lambda shape: getattr(shape, attribute), np.int64)

    @property
    def func(self) -> Array:
        """Return each shape's index in `funcs`."""
        return self._column("func", lambda shape: self.funcs.index(shape.func), np.int64)

    @property
    def region(self) -> Array:
        """Return each shape's index in `regions`."""
        return self._column("region", lambda shape: self.regions.index(shape.region), np.int64)

    @property
    def func_hash(self) -> Array:
        """Return a number for each shape's function that is the same in every trace."""
        return self._column("hash", lambda shape: zlib.crc32(ascii(shape.func).encode()), np.int64)

    @property
    def is_send(self) -> Array:
        return self._column("is_send", lambda shape: shape.func == "Send", bool)

    @property
    def waits_for_all(self) -> Array:
        return self._column("waits_for_all", lambda shape: shape.func in WAIT_FOR_ALL, bool)
