"""Parses sizes, times and lists of ranks, and checks them against the simulator's limits."""

import numbers
from typing import Any

from nccl_base.errors import Error
from nccl_base.units import format_bytes, parse_bytes, parse_ns, parse_ranks
from nccl_sim import limits
from nccl_sim.config.values import shown


def parse_size(value: Any) -> int:
    n_bytes = parse_bytes(value)
    if not 0 < n_bytes <= limits.MAX_BYTES:
        raise Error(f"{shown(value)} is not a size from 1 B to {format_bytes(limits.MAX_BYTES)}.")
    return n_bytes


def check_time(value: Any) -> str:
    """Check that a time has a unit and is within the limit. Return it as text for `parse_ns`."""
    time_ns = parse_ns(value)
    # A bare 5 could as well be seconds, milliseconds or microseconds.
    if time_ns and not str(value).strip()[-1].isalpha():
        raise Error(f'{shown(value)} has no unit. Write it as "{value}ms" or "{value}us".')
    if time_ns > limits.MAX_TIME_NS:
        raise Error(f"{shown(value)} is more than a day, which is the limit.")
    return str(value)


def parse_world_ranks(value: Any, n_ranks: int, owner: str = "The job") -> tuple[int, ...]:
    """Parse a number, a list or text such as "0,4-7" into sorted ranks with no repeats."""
    parts = value if isinstance(value, list | tuple | range) else [value]
    if len(parts) == 0 or not all(isinstance(part, str | numbers.Integral) for part in parts):
        raise Error(f'{shown(value)} is not a list of ranks. Write it as 3 or "0,4-7".')
    ranks: list[int] = []
    for first, last in sorted(pair for part in parts for pair in parse_ranks(str(part))):
        if last >= n_ranks:
            raise Error(f"there is no rank {last}. {owner}'s ranks are 0 to {n_ranks - 1}.")
        first_new = max(first, ranks[-1] + 1) if ranks else first  # Ranges may overlap.
        ranks.extend(range(first_new, last + 1))
    return tuple(ranks)
