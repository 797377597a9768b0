"""Parses sizes, times and lists of ranks as people type them, and formats them for reading."""

import re
from collections.abc import Iterable

from nccl_base.errors import Error

_QUANTITY = re.compile(
    r"\s*(?P<number>(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*(?P<unit>[a-zµμ]*)\s*", re.IGNORECASE
)
# A size or a time must fit in a signed 64-bit integer.
_MAX_QUANTITY = 2**62
_MAX_QUANTITY_CHARS = 64
_MAX_RANK = 2**31 - 1  # NCCL holds a rank in an int.
_RANGE = re.compile(r"\s*(?P<first>\d{1,18})\s*(?:-\s*(?P<last>\d{1,18})\s*)?")

# As in nccl-tests, a bare K, M or G is a power of 1024. So are Ki and KiB, but KB is 1000 bytes.
_BYTES_PER_UNIT = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_NS_PER_UNIT = {
    "ns": 1,
    **dict.fromkeys(["us", "µs", "μs"], 10**3),
    "ms": 10**6,
    **dict.fromkeys(["", "s", "sec"], 10**9),
    **dict.fromkeys(["m", "min"], 60 * 10**9),
    "h": 3600 * 10**9,
    "d": 86_400 * 10**9,
}


def _parse_quantity(value: str | float, units: dict[str, int], what: str, examples: str) -> int:
    text = str(value).replace("_", "")
    match = _QUANTITY.fullmatch(text) if len(text) <= _MAX_QUANTITY_CHARS else None
    if match and (scale := units.get(match["unit"].lower())):
        amount = float(match["number"]) * scale
        if amount < _MAX_QUANTITY:
            return round(amount)
    raise Error(f"{value!r} is not {what}. Write it as {examples}.")


def parse_bytes(value: str | float) -> int:
    """Parse a size such as "64KiB" into bytes. A bare K, M or G is a power of 1024."""
    return _parse_quantity(value, _BYTES_PER_UNIT, "a size", "4096, 64KiB, 25M or 1GB")


def parse_ns(value: str | float) -> int:
    """Parse a time such as "250ms" into nanoseconds. A bare number counts as seconds."""
    return _parse_quantity(value, _NS_PER_UNIT, "a time", "250ms, 30s or 5min")


def parse_ranks(text: str) -> list[tuple[int, int]]:
    """Parse text such as "0,4-7" into inclusive ranges of ranks."""
    return parse_ranges(text, "ranks", _MAX_RANK)


def parse_ranges(text: str, what: str, largest: int) -> list[tuple[int, int]]:
    """Parse text such as "0,4-7" into inclusive ranges. `what` names the items, as in "ranks"."""
    problem = f"{text!r} is not a list of {what}. Write it as 3 or 0,4-7."
    ranges = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part)
        if match is None:
            raise Error(problem)
        first, last = int(match["first"]), int(match["last"] or match["first"])
        if not first <= last <= largest:
            raise Error(problem)
        ranges.append((first, last))
    return ranges


def _three_digits(value: float) -> str:
    """Format a number with three digits, also where rounding carries it up to 10 or 100."""
    if abs(value) >= 99.95:
        return f"{value:.0f}"
    return f"{value:.1f}" if abs(value) >= 9.995 else f"{value:.2f}"


def format_bytes(size: float) -> str:
    unit = "B"
    for larger in ("KiB", "MiB", "GiB", "TiB"):
        if size < 1024:
            break
        size, unit = size / 1024, larger
    return f"{size:.0f} {unit}" if size == int(size) else f"{_three_digits(size)} {unit}"


def format_ns(time_ns: float) -> str:
    for unit, scale in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)):
        if abs(time_ns) >= 0.9995 * scale:  # From here up, it rounds to 1.00 of this unit.
            return f"{_three_digits(time_ns / scale)} {unit}"
    return f"{time_ns:.0f} ns"


def format_ranks(ranks: Iterable[int], max_parts: int = 6) -> str:
    """Format ranks as ranges, such as "0-3,8". After `max_parts` ranges, it ends in "..."."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ",".join(parts[:max_parts]) + (",..." if len(parts) > max_parts else "")


def named_ranks(ranks: Iterable[int]) -> str:
    """Format ranks with their noun, as in "rank 3" or "ranks 0-3,8"."""
    distinct = set(ranks)
    return f"{'rank' if len(distinct) == 1 else 'ranks'} {format_ranks(distinct)}"


def format_nccl_version(code: int) -> str:
    """Format a number from ncclGetVersion, as in "2.28.9".

    Up to NCCL 2.8 the major version is multiplied by 1,000, and from 2.9 on by 10,000.
    """
    major, rest = divmod(code, 10_000 if code >= 10_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def counted(count: int, noun: str, plural: str = "") -> str:
    """Format a count with its noun, as in "1 row" or "1,024 rows"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
