"""Represents NCCL's data types in NumPy, which has no bfloat16 and no 8-bit floats.

A live run sums only small non-negative integers, so no sum is rounded, whatever its order.

A `dtype` here is an index into `_host.DTYPES`.
"""

from functools import cache

import numpy as np

from nccl_sim import _host
from nccl_sim.model.cost import Array

_NAMES = [name.removeprefix("nccl").lower() for name in _host.DTYPES]
# The number of bits in each float's exponent and mantissa.
_FLOAT_BITS = {
    "float16": (5, 10),
    "float32": (8, 23),
    "float64": (11, 52),
    "bfloat16": (8, 7),
    "float8e4m3": (4, 3),
    "float8e5m2": (5, 2),
}
_EIGHT_BIT_FLOATS = ("float8e4m3", "float8e5m2")
_NOT_IN_NUMPY = ("bfloat16", *_EIGHT_BIT_FLOATS)
# The types that NumPy lacks are added in blocks, so that the temporaries stay in the cache.
_BLOCK_ELEMENTS = 1 << 15


def storage_of(dtype: int) -> np.dtype[np.generic]:
    """Return the NumPy type that stores a data type. One that NumPy lacks is stored as its bits."""
    name = _NAMES[dtype]
    return np.dtype(f"u{_host.DTYPE_BYTES[dtype]}" if name in _NOT_IN_NUMPY else name)


def max_exact_integer(dtype: int) -> int | None:
    """Return the limit up to which a float holds every integer, or None for an integer type."""
    if _NAMES[dtype] not in _FLOAT_BITS:
        return None
    _, mantissa_bits = _FLOAT_BITS[_NAMES[dtype]]
    return 1 << (mantissa_bits + 1)


@cache
def _value_of_each_code(name: str) -> Array:
    """Return the value of each non-negative bit pattern of a float, as if it had no infinities."""
    exponent_bits, mantissa_bits = _FLOAT_BITS[name]
    exponent, mantissa = np.divmod(
        np.arange(1 << (exponent_bits + mantissa_bits)), 1 << mantissa_bits
    )
    bias = 2 ** (exponent_bits - 1) - 1
    values: Array = np.ldexp(mantissa / 2**mantissa_bits + (exponent > 0), exponent.clip(1) - bias)
    return values


def encode(values: Array, dtype: int) -> Array:
    """Convert non-negative integers to a data type, in its storage type."""
    if (name := _NAMES[dtype]) in _NOT_IN_NUMPY:
        values = np.searchsorted(_value_of_each_code(name)[:-1], values)
    return values.astype(storage_of(dtype))


@cache
def eight_bit_sums() -> Array:
    """Return the addition tables of the 8-bit floats, indexed by type and by both operands."""
    tables = []
    for name in _EIGHT_BIT_FLOATS:
        values = np.tile(_value_of_each_code(name), 2)  # The sign bit is ignored.
        tables.append(encode(np.add.outer(values, values), _NAMES.index(name)))
    return np.stack(tables)


def add(dtype: int, one: Array, other: Array, out: Array) -> None:
    """Add two arrays of `dtype` into `out`. All three are passed as arrays of bytes."""
    name = _NAMES[dtype]
    one, other, out = (array.view(storage_of(dtype)) for array in (one, other, out))
    if name not in _NOT_IN_NUMPY:
        np.add(one, other, out=out)
        return
    for first in range(0, len(out), _BLOCK_ELEMENTS):
        block = slice(first, first + _BLOCK_ELEMENTS)
        if name == "bfloat16":
            # A bfloat16 is the upper half of a float32.
            a, b = (np.left_shift(x[block], 16, dtype="u4").view("f4") for x in (one, other))
            np.right_shift((a + b).view("u4"), 16, out=out[block], casting="unsafe")
        else:
            sums = eight_bit_sums()[_EIGHT_BIT_FLOATS.index(name)]
            out[block] = sums[one[block], other[block]]
