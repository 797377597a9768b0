"""Gives the keyed values of a trace's blocks, and cleans up values that cannot be right.

A *block* is one checksummed unit of a trace file. Those that describe a process, a communicator or
its counters hold *fields*, which are pairs of a key and a value.
"""

import numpy as np

from nccl_prof import _format
from nccl_prof.reader.columns import UNKNOWN, Array

# Beyond this a time or a count is nonsense, and sums of a few could overflow.
MAX_SANE_VALUE = 2**61


Fields = _format.Fields


def fields_of(**values: int | str | Fields | None) -> Fields:
    """Make fields from Python values, as an importer does. Values that do not fit are left out."""
    stored: dict[str, int | bytes] = {}
    for key, value in values.items():
        if isinstance(value, Fields):
            stored[key] = value.encoded
        elif isinstance(value, str):
            stored[key] = value.encode(errors="replace")
        elif isinstance(value, int) and -(2**63) <= value < 2**64:
            stored[key] = (value + 2**63) % 2**64 - 2**63  # An id may use all 64 bits.
    return _format.encode_fields(stored)


def decode(text: bytes) -> str:
    """Decode UTF-8, with the replacement character in place of invalid bytes and of NUL."""
    return text.decode(errors="replace").replace("\0", "\ufffd")


def sane(values: Array) -> Array:
    """Replace the values that no clock or counter could have reached with UNKNOWN."""
    return np.where((values > -MAX_SANE_VALUE) & (values < MAX_SANE_VALUE), values, UNKNOWN)
