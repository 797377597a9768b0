"""Reads the keyed values of a trace's blocks. A value of the wrong type counts as missing."""

from collections.abc import Container
from typing import Any

import numpy as np

from nccl_prof import _format
from nccl_prof.reader.columns import UNKNOWN, Array

# Beyond this a time or a count is nonsense, and sums of a few could overflow.
MAX_SANE_VALUE = 2**61


class Fields:
    __slots__ = ("_values",)

    def __init__(self, encoded: bytes = b"") -> None:
        try:
            self._values: dict[str, Any] = _format.parse_fields(encoded)
        except _format.MalformedError:
            self._values = {}

    @classmethod
    def of(cls, **values: "int | str | Fields | None") -> "Fields":
        """Make fields from Python values, as an importer does."""
        fields = cls()
        for key, value in values.items():
            if value is not None and value != "":
                fields._values[key] = (
                    value.encode(errors="replace") if isinstance(value, str) else value
                )
        return fields

    def __bool__(self) -> bool:
        return bool(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def nonzero(self, keys: Container[str]) -> list[str]:
        """Return those of the keys that are present, and whose values are not 0."""
        return [key for key, value in self._values.items() if value and key in keys]

    def token(self, key: str) -> int | None:
        """Return an id, which may use all 64 bits."""
        value = self._values.get(key)
        return value % 2**64 if isinstance(value, int) else None

    def number(self, key: str) -> int | None:
        """Return an integer, unless it is too large to be a time or a count."""
        value = self._values.get(key)
        return value if isinstance(value, int) and abs(value) < MAX_SANE_VALUE else None

    def small(self, key: str) -> int | None:
        """Return a rank, a size or a version, which must fit in a C int and not be negative."""
        value = self._values.get(key)
        return value if isinstance(value, int) and 0 <= value < 2**31 else None

    def count(self, key: str) -> int:
        """Return a counter, which is 0 if it is missing."""
        value = self._values.get(key)
        return value if isinstance(value, int) and 0 < value < MAX_SANE_VALUE else 0

    def text(self, key: str) -> str | None:
        value = self._values.get(key)
        return decode(value) if isinstance(value, bytes) else None

    def nested(self, key: str) -> "Fields":
        value = self._values.get(key)
        return (
            value
            if isinstance(value, Fields)
            else Fields(value if isinstance(value, bytes) else b"")
        )


def decode(text: bytes) -> str:
    return text.decode(errors="replace").replace("\0", "\ufffd")


def sane(values: Array) -> Array:
    """Replace the values that no clock or counter could have reached with UNKNOWN."""
    return np.where((values > -MAX_SANE_VALUE) & (values < MAX_SANE_VALUE), values, UNKNOWN)
