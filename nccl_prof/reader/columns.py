"""Holds a table as NumPy arrays of one length, one for each column."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nccl_prof import _format

if TYPE_CHECKING:
    from typing_extensions import Self

Array = NDArray[Any]
Columns = dict[str, Array]

# Stands for a missing value in a column of 64-bit integers.
UNKNOWN = np.iinfo(np.int64).min


class Code(IntEnum):
    """Serves as the base of the enums whose values are stored in columns of bytes.

    NumPy treats a subclass of `int` as a 64-bit number, and would widen a whole column to compare
    it with one. This class hands NumPy a plain `int`, which makes the comparison ten times quicker.
    """

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        plain = (each.value if isinstance(each, Code) else each for each in inputs)
        return getattr(ufunc, method)(*plain, **options)


def n_rows(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def rows_of(columns: Columns, which: Array | slice) -> Columns:
    """Select rows by a slice, a boolean mask or an array of indices."""
    if isinstance(which, slice) or which.dtype == bool:
        return {name: column[which] for name, column in columns.items()}
    # This is twice as quick as indexing.
    return {name: column.take(which, axis=0) for name, column in columns.items()}


def joined(parts: Sequence[Columns]) -> Columns:
    """Put tables with the same columns one after another."""
    with_rows = [part for part in parts if n_rows(part)] or parts[:1]
    if len(with_rows) == 1:
        return dict(with_rows[0])
    return {name: np.concatenate([part[name] for part in with_rows]) for name in with_rows[0]}


def sorted_by(columns: Columns, name: str) -> Columns:
    """Sort the rows by one column. Rows that tie keep their order."""
    key = columns[name]
    is_sorted = (key[1:] >= key[:-1]).all()
    return columns if is_sorted else rows_of(columns, np.argsort(key, kind="stable"))


def shifted(times: Array, by_ns: Array | int) -> Array:
    """Add an offset to the times that are known."""
    moved: Array = times + by_ns
    if times.min(initial=0) == UNKNOWN:
        moved[times == UNKNOWN] = UNKNOWN
    return moved


def first_known(*columns: Array) -> Array:
    """Return each row's first value that is not UNKNOWN, like SQL's coalesce."""
    result = columns[0]
    for column in columns[1:]:
        if (is_unknown := result == UNKNOWN).any():
            result = np.where(is_unknown, column, result)
    return result


@dataclass(frozen=True)
class Table:
    """Serves as the base of the dataclasses whose fields are the columns of a table."""

    def __len__(self) -> int:
        return n_rows(vars(self))

    def take(self, which: Array | slice) -> Self:
        """Return some rows. The result may share memory with this table, so change neither."""
        if not isinstance(which, np.ndarray) or which.dtype != bool:
            return type(self)(**rows_of(vars(self), which))
        if which.all():
            return self
        # Copy the rows of a mask as runs of consecutive rows.
        edges = np.flatnonzero(np.diff(which, prepend=False, append=False))
        first, length = edges[::2].copy(), edges[1::2] - edges[::2]
        return self.from_runs([self], np.zeros(len(first), np.int64), first, length)

    @classmethod
    def from_runs(cls, tables: Sequence[Self], source: Array, first: Array, length: Array) -> Self:
        """Join runs of rows. Each is `length` rows from row `first` of `tables[source]`."""
        columns, total = {}, int(length.sum())
        for name, like in vars(tables[0]).items():
            columns[name] = np.empty(total, like.dtype)
            parts = [getattr(table, name) for table in tables]
            _format.copy_runs(parts, source, first, length, columns[name])
        return cls(**columns)

    def sorted_by(self, name: str) -> Self:
        return type(self)(**sorted_by(vars(self), name))

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        return cls(**joined([vars(part) for part in parts]))

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in fields(cls)]
