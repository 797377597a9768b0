"""Parses sizes, times, speeds and lists of ranks, and checks them against the limits."""

import numbers
import re
from typing import Any

from nccl_base.errors import Error
from nccl_base.units import format_bytes, parse_bytes, parse_ns, parse_ranks
from nccl_sim import limits
from nccl_sim.config.values import shown

_NUMBER = r"\s*(?P<amount>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*"
# The case of the B matters: GB/s counts bytes, and Gb/s counts bits.
_BANDWIDTH = re.compile(_NUMBER + r"(?P<prefix>[kKmMgGtT])(?P<unit>B|b|bit)(?:/s|ps)\s*")
_FLOP_RATE = re.compile(_NUMBER + r"(?P<prefix>[GTP])FLOP(?:/?S)?\s*", re.IGNORECASE)
_PREFIXES = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_FLOP_RATE_RANGE = (1e9, 1e18)


def _has_unit(value: Any) -> bool:
    return isinstance(value, str) and value.strip()[-1:].isalpha()


def parse_gb_per_s(value: Any) -> Any:
    """Turn a speed such as "800Gb/s" into GB/s. A value with no unit is returned as it is."""
    if not _has_unit(value):
        return value
    match = _BANDWIDTH.fullmatch(value)
    if match is None:
        raise Error(f"{shown(value)} is not a speed. Write 100GB/s for bytes, or 800Gb/s for bits.")
    per_second = float(match["amount"]) * _PREFIXES[match["prefix"].lower()]
    return per_second / (1e9 if match["unit"] == "B" else 8e9)


def parse_us(value: Any) -> Any:
    """Turn a time such as "2ms" into microseconds. A value with no unit is returned as it is."""
    return parse_ns(value) / 1000 if _has_unit(value) else value


def parse_flop_rate(value: Any) -> float:
    """Parse a GPU's speed, such as "400TFLOP/s" or 4e14, into FLOP/s."""
    match = _FLOP_RATE.fullmatch(str(value)) or re.fullmatch(_NUMBER, str(value))
    prefix = (match.groupdict().get("prefix") or "").lower() if match else ""
    rate = float(match["amount"]) * _PREFIXES.get(prefix, 1) if match else 0
    if not _FLOP_RATE_RANGE[0] <= rate <= _FLOP_RATE_RANGE[1]:
        raise Error(f'{shown(value)} is not the speed of a GPU. Write it as "400TFLOP/s".')
    return rate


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
    """Parse a number, a list or text such as "0,4-7" into sorted ranks with no repeats.

    The ranks must be below `n_ranks`. `owner` names the job or the communicator in an error.
    """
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
