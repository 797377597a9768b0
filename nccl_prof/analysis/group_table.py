"""Keeps running results by key, in memory that grows with the keys and not with the rows."""

from collections.abc import Callable, Sequence

import numpy as np

from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array, Columns, joined, n_rows, rows_of

# Added rows are merged with the others only once there are at least this many.
_MIN_ROWS_TO_MERGE = 50_000
# A small table is also merged once it has this many parts, since a live reader often copies it.
_MAX_SMALL_PARTS = 8
# A `Sample` keeps about _SAMPLE_ROWS rows in all, but at least the minimum for each key.
_SAMPLE_ROWS = 200_000
_MIN_SAMPLE_ROWS_PER_KEY = 16


class _Rows:
    """Collects rows of integers, and now and then shrinks them with `reduce`."""

    def __init__(self, keys: Sequence[str], values: Sequence[str]) -> None:
        self._keys = keys
        self._parts = [dict.fromkeys([*keys, *values], np.empty(0, np.int64))]
        self._n_added = 0

    def reduce(self, columns: Columns) -> Columns:
        raise NotImplementedError

    def add(self, columns: Columns) -> None:
        self._parts.append(columns)
        self._n_added += n_rows(columns)
        n_merged = n_rows(self._parts[0])
        is_fragmented = len(self._parts) > _MAX_SMALL_PARTS and n_merged < _MIN_ROWS_TO_MERGE
        if is_fragmented or self._n_added > max(n_merged, _MIN_ROWS_TO_MERGE):
            self.rows()

    def rows(self) -> Columns:
        if len(self._parts) > 1:
            self._parts, self._n_added = [self.reduce(joined(self._parts))], 0
        return self._parts[0]


class GroupTable(_Rows):
    """Has one row for each combination of the keys, sorted by them, like SQL's GROUP BY."""

    def __init__(self, keys: Sequence[str], **reducers: Callable[[Array, Array], Array]) -> None:
        """Name the key columns, and give each other column a reducer such as `groups.group_sum`."""
        super().__init__(keys, list(reducers))
        self._reducers = reducers

    def reduce(self, columns: Columns) -> Columns:
        """Group some rows as this table does, without adding them."""
        group = groups.factorize(*(columns[key] for key in self._keys))
        first = groups.first_rows(group)
        keys = {key: columns[key][first].astype(np.int64) for key in self._keys}
        return keys | {
            name: reduce(columns[name], group) for name, reduce in self._reducers.items()
        }


class Sample(_Rows):
    """Keeps the first rows of each combination of the keys. Of a small trace it keeps them all."""

    def reduce(self, columns: Columns) -> Columns:
        if n_rows(columns) <= _SAMPLE_ROWS:
            return columns
        group = groups.factorize(*(columns[key] for key in self._keys))
        per_key = max(_SAMPLE_ROWS // groups.n_groups(group), _MIN_SAMPLE_ROWS_PER_KEY)
        return rows_of(columns, groups.ordinals(group) < per_key)
