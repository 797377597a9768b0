"""Defines a kernel, and the kinds of memory that it can take as arguments."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nccl_base.errors import Error

Array = NDArray[Any]

_PIXEL_TYPES = ("float32", "float16", "int8", "int16", "int32", "uint8", "uint16", "uint32")
_PIXEL_CHANNELS = (1, 2, 4)


@dataclass(frozen=True)
class Kernel:
    """One computation, written for each kind of device that it is to run on."""

    name: str
    _: KW_ONLY
    # A Python function, and the source text for CUDA and for OpenCL. `name` is the kernel's in
    # those.
    cpu: Callable[..., object] | None = None
    cuda: str | None = None
    opencl: str | None = None
    opencl_options: str = ""  # For OpenCL's compiler.


@dataclass(frozen=True, eq=False)
class Memory:
    """A host array, with its copy on each device that has used it."""

    array: Array
    copies: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.array, np.ndarray) or self.array.dtype.hasobject:
            raise Error(f"a {type(self).__name__} holds a NumPy array of numbers.")
        if not self.array.flags.c_contiguous:
            raise Error("a kernel's arrays must be contiguous. Use numpy.ascontiguousarray.")


class Buffer(Memory):
    """An array that goes to a device once, and stays there from task to task."""


class Image(Memory):
    """An array that an OpenCL kernel sees as an image. It stays on the device, like a Buffer.

    Its shape is (height, width), (height, width, channels) or (depth, height, width, channels).
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        shape = self.array.shape
        if len(shape) not in (2, 3, 4) or self.n_channels not in _PIXEL_CHANNELS or 0 in shape:
            raise Error(
                f"{shape} is not an image's shape. Give (height, width), (height, width, channels) "
                "or (depth, height, width, channels), with 1, 2 or 4 channels."
            )
        if self.array.dtype.name not in _PIXEL_TYPES:
            raise Error(f"an image cannot hold {self.array.dtype}. Use {', '.join(_PIXEL_TYPES)}.")

    @property
    def n_channels(self) -> int:
        return int(self.array.shape[-1]) if self.array.ndim > 2 else 1

    @property
    def extent(self) -> tuple[int, ...]:
        """Return the width, the height and, if the image has one, the depth."""
        sides = self.array.shape[:-1] if self.array.ndim > 2 else self.array.shape
        return tuple(reversed(sides))


@dataclass(frozen=True, eq=False)
class Shared(Memory):
    """Memory that the host and one device both address. `Device.shared` makes it."""

    device: object
    handle: Any = field(repr=False)  # The form in which that device's kernels take it.


@dataclass(frozen=True, eq=False)
class Pipe:
    """A queue of packets from one OpenCL kernel to a later one on the same device."""

    dtype: DTypeLike
    capacity: int
    copies: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.capacity, int | np.integer) or self.capacity < 1:
            raise Error(f"a pipe's capacity is a number of packets, and not {self.capacity!r}.")


Argument = np.generic | Memory | Pipe


def offset_within(view: Array, whole: Array) -> int | None:
    """Return the offset of `view` within `whole` in bytes, or None if it does not lie inside."""
    offset = int(view.ctypes.data - whole.ctypes.data)
    return offset if 0 <= offset <= whole.nbytes - view.nbytes else None
