"""Translates PyTorch's names for operations and data types into NCCL's."""

import math
import re
from functools import lru_cache

from nccl_prof.importers import values

# The first word that occurs in a name wins, so a word comes before any word that it contains.
_FUNC_BY_WORD = {
    "reducescatter": "ReduceScatter",
    "allgather": "AllGather",
    "allreduce": "AllReduce",
    "barrier": "AllReduce",
    "alltoall": "AlltoAll",
    "broadcast": "Broadcast",
    "sendrecv": "SendRecv",
    "send": "Send",
    "recv": "Recv",
    "gather": "Gather",
    "scatter": "Scatter",
    "reduce": "Reduce",
}
# NCCL's name for each type, if it has one, and the size of an element in bytes.
_DTYPES: dict[str, tuple[str | None, int]] = {
    "bool": ("ncclUint8", 1),
    "byte": ("ncclUint8", 1),
    "unsigned char": ("ncclUint8", 1),
    "char": ("ncclInt8", 1),
    "signed char": ("ncclInt8", 1),
    "short": (None, 2),
    "short int": (None, 2),
    "int": ("ncclInt32", 4),
    "long": ("ncclInt64", 8),
    "long int": ("ncclInt64", 8),
    "uint32": ("ncclUint32", 4),
    "uint64": ("ncclUint64", 8),
    "half": ("ncclFloat16", 2),
    "bfloat16": ("ncclBfloat16", 2),
    "float": ("ncclFloat32", 4),
    "double": ("ncclFloat64", 8),
    "float8_e4m3fn": ("ncclFloat8e4m3", 1),
    "float8_e4m3fnuz": ("ncclFloat8e4m3", 1),
    "float8_e5m2": ("ncclFloat8e5m2", 1),
    "float8_e5m2fnuz": ("ncclFloat8e5m2", 1),
    "complexfloat": (None, 8),
    "complexdouble": (None, 16),
}
_MAX_DIMENSIONS = 64  # A longer shape counts as damaged.


@lru_cache(maxsize=1024)
def func_of(name: str) -> str | None:
    """Return NCCL's function for a name such as "nccl:all_reduce". Only its letters count."""
    letters = re.sub(r"[^a-z]", "", name.lower())
    return next((func for word, func in _FUNC_BY_WORD.items() if word in letters), None)


def dtype_of(name: object) -> tuple[str | None, int | None]:
    """Return NCCL's name for a PyTorch type, and the size of one element in bytes."""
    return _DTYPES.get((values.text(name) or "").lower().removeprefix("c10::"), (None, None))


def n_elements(shape: object) -> int | None:
    """Return the number of elements in a tensor of this shape, or None if the shape is invalid."""
    if not isinstance(shape, list) or len(shape) > _MAX_DIMENSIONS:
        return None
    sizes = [size for size in map(values.integer, shape) if size is not None]
    return math.prod(sizes) if len(sizes) == len(shape) else None


def size_of(
    func: str | None, n_in: int | None, n_out: int | None, n_ranks: int | None
) -> int | None:
    """Return an operation's size as nccl-tests counts it, from one rank's input and output.

    The result has the unit of `n_in` and `n_out`, which may be elements or bytes.
    """
    if func in ("AllGather", "Gather"):
        return n_in and n_ranks and n_in * n_ranks
    if func in ("ReduceScatter", "Scatter") and n_out:
        return n_ranks and n_out * n_ranks
    return n_in or n_out or n_in  # The last term keeps a size of 0 apart from an unknown one.


def group_name(description: object) -> str | None:
    """Return a group's name, or None if it is one of PyTorch's placeholders."""
    name = values.text(description)
    return None if name in ("default_pg", "undefined", "unknown") else name


def rank_in(name: str, only_named: bool = False) -> int | None:
    """Find a rank in a file's name: the number after "rank" or "worker", or else the last number.

    With `only_named`, no other number counts. A copy's suffix, such as " (1)", never does.
    """
    named = re.findall(r"(?:rank|worker)[-_ ]?(\d+)", name, re.IGNORECASE)
    others = [] if only_named else re.findall(r"\d+", re.sub(r" \(\d+\)", "", name))
    return next(map(values.rank, reversed(named or others)), None)
