"""Checks the values in a log, which cannot be trusted. A bad one becomes None, or empty."""

import math
import re
from typing import Any

from nccl_prof.reader.fields import MAX_SANE_VALUE

_MAX_TEXT_LENGTH = 255
_MAX_RANKS = 1 << 20
_MAX_DIGITS = 19  # A signed 64-bit integer has no more.


def integer(value: object, below: int = MAX_SANE_VALUE) -> int | None:
    """Return the value as an integer from 0 to `below` - 1, or else None.

    Digits in a string count too, since JSON dumps write some fields that way.
    """
    if (
        isinstance(value, str)
        and len(value) <= _MAX_DIGITS
        and value.isascii()
        and value.isdecimal()
    ):
        value = int(value)
    return value if type(value) is int and 0 <= value < below else None


def rank(value: object) -> int | None:
    """Return a rank, or a number of ranks."""
    return integer(value, _MAX_RANKS + 1)


def scaled(value: object, factor: int) -> int | None:
    """Multiply a non-negative number by `factor` and round it, as when converting µs to ns."""
    if type(value) is float and math.isfinite(value):
        # The whole part is scaled as an integer, since a float would lose a timestamp's digits.
        return integer(int(value) * factor + round(value % 1 * factor))
    return integer(value * factor) if type(value) is int else None


def text(value: object) -> str | None:
    """Return a string that is not empty, shortened and made safe to store as UTF-8."""
    if not isinstance(value, str) or not value:
        return None
    return value[:_MAX_TEXT_LENGTH].encode(errors="replace").decode().replace("\0", "\ufffd")


def mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def sequence(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def rank_list(value: object) -> list[int]:
    """Return the ranks in a list, or in text such as "[0, 1, 2]" unless it is abbreviated."""
    if isinstance(value, str) and "..." not in value:
        value = re.findall(r"\d+", value)
    return [each for each in map(rank, sequence(value)[:_MAX_RANKS]) if each is not None]


def version_code(value: object) -> int | None:
    """Convert a version such as "2.28.9" to the number that ncclGetVersion gives for it."""
    found = re.match(r"(\d)\.(\d{1,2})\.(\d{1,2})", text(value) or "")
    return found and int(found[1]) * 10_000 + int(found[2]) * 100 + int(found[3])
