"""Finds quantiles by key, in bounded memory.

Up to a limit, every value is kept and the quantiles are exact. Past it, values are rounded to 8
significant bits and counted. The middle of such a bucket is within 0.4% of each value in it.
Counts, totals, and the least and greatest values are always exact.

An *accumulator* reads the trace in *windows*, which hold all ranks' operations for a stretch of the
job: `summarise` reduces one window, and `add` takes in the result. Within a window, values come in
numbered groups. `add` gives each group a *key*, which is an integer that means the same in every
window.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nccl_prof.analysis.group_table import GroupTable
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array, Columns, Table, joined

MAX_EXACT_VALUES = 1_000_000


@dataclass(frozen=True)
class Quantiles(Table):
    """Has a row for each group."""

    count: Array
    total: Array
    quantiles: Array  # A column for each, interpolated as NumPy's are. NaN for an empty group.


@dataclass(frozen=True)
class Values:
    """Sums up one window's values. Its keys are still the window's own group numbers."""

    totals: Columns  # A key may have several rows here.
    values: Columns
    is_rounded: bool


def _exact(group: Array, values: Array) -> Values:
    count = groups.group_count(group)
    totals = {
        "key": np.arange(len(count)),
        "count": count,
        "total": groups.group_sum(values, group),
        "least": groups.group_min(values, group),
        "most": groups.group_max(values, group),
    }
    return Values(totals, {"key": group, "value": values}, is_rounded=False)


def _rounded(group: Array, values: Array) -> Values:
    """Sum up values as the buckets of a histogram, each of which is represented by its middle."""
    buckets = groups.histogram(values, group)
    key, middle = buckets.pop("group"), buckets.pop("middle")
    counted = {"key": key, "value": middle, "count": buckets["count"]}
    return Values({"key": key, **buckets}, counted, is_rounded=True)


def _in_order(group: Array, values: Array, counts: Array | None) -> Callable[[Array], Array]:
    """Sort values by group and then by size, and return a function that indexes that order.

    `counts`, if it is given, says how many times each value occurs.
    """
    n_bits = int(values.max()).bit_length()
    if counts is None and n_bits + int(group.max()).bit_length() < 63:
        # A plain sort of one packed integer is many times quicker than any other way.
        packed = np.sort(group << n_bits | values)
        return lambda place: packed.take(place, mode="clip") & (2**n_bits - 1)
    cell = groups.factorize(group, values)
    counts = groups.group_count(cell) if counts is None else groups.group_sum(counts, cell)
    distinct, reached = groups.group_max(values, cell), counts.cumsum()
    return lambda place: distinct.take(np.searchsorted(reached, place, "right"), mode="clip")


class Distribution:
    """Accumulates values by key. It keeps up to `max_exact` of them, and then a histogram."""

    def __init__(self, max_exact: int | None = None) -> None:
        self._max_exact = MAX_EXACT_VALUES if max_exact is None else max_exact
        self._totals = GroupTable(
            ["key"],
            count=groups.group_sum,
            total=groups.group_sum,
            least=groups.group_min,
            most=groups.group_max,
        )
        self._exact: list[Columns] = []
        self._rounded = GroupTable(["key", "value"], count=groups.group_sum)
        self._n_values = 0

    @property
    def is_exact(self) -> bool:
        return self._n_values <= self._max_exact

    def summarise(self, group: Array, values: Array) -> Values:
        """Sum up values by group. Negative ones are unknown, and left out."""
        # Rounding here or in `add` gives the same result. It is only quicker here.
        if not self.is_exact:
            return _rounded(group, values)
        is_known = values >= 0
        if self._n_values + np.count_nonzero(is_known) > self._max_exact:
            return _rounded(group, values)
        rows = slice(None) if is_known.all() else is_known
        return _exact(group[rows], values[rows])

    def add(self, summary: Values, keys: Array) -> None:
        """Add a window's values. `keys` has the key of each of its groups."""
        self._totals.add(summary.totals | {"key": keys[summary.totals["key"]]})
        self._n_values += int(summary.totals["count"].sum())
        values = summary.values | {"key": keys[summary.values["key"]]}
        if summary.is_rounded:
            self._rounded.add(values)
        else:
            self._exact.append(values)
        while self._exact and not self.is_exact:
            exact = self._exact.pop()
            group = groups.factorize(exact["key"])
            counted = _rounded(group, exact["value"]).values
            self._rounded.add(
                counted | {"key": exact["key"][groups.first_rows(group)[counted["key"]]]}
            )

    def counts(self, keys: Array, group_of_key: Array, n_groups: int) -> Array:
        """Return how many values each group of keys has. The arguments are as for `quantiles`."""
        totals = self._totals.rows()
        group = group_of_key[np.searchsorted(keys, totals["key"])]
        return groups.group_sum(totals["count"], group, n_groups)

    def quantiles(
        self, keys: Array, group_of_key: Array, n_groups: int, shares: Sequence[float] | Array
    ) -> Quantiles:
        """Return the quantiles of groups of keys.

        `keys` is sorted, and includes every key that was added. `group_of_key` has the group of
        each. `shares` lists the quantiles that are wanted, such as 0.5 for the median. It may also
        have a row for each group.
        """
        totals = self._totals.rows()
        group = group_of_key[np.searchsorted(keys, totals["key"])]
        count = groups.group_sum(totals["count"], group, n_groups)
        least = groups.group_min(totals["least"], group, n_groups)[:, None]
        most = groups.group_max(totals["most"], group, n_groups)[:, None]
        total = groups.group_sum(totals["total"], group, n_groups)
        place = (count[:, None] - 1).clip(0) * np.asarray(shares)
        if not count.any():
            return Quantiles(count, total, np.full(place.shape, np.nan))

        rows = joined(self._exact) if self.is_exact else self._rounded.rows()
        # The keys are nearly always numbered from 0, and then they need no search.
        is_dense = keys[0] == 0 and keys[-1] == len(keys) - 1
        of_row = group_of_key[rows["key"] if is_dense else np.searchsorted(keys, rows["key"])]
        sorted_values = _in_order(of_row, rows["value"], rows.get("count"))

        def value_at(place: Array) -> Array:
            found = sorted_values(place.astype(np.int64) + (count.cumsum() - count)[:, None])
            found = np.where(place == count[:, None] - 1, most, found)
            return np.minimum(np.maximum(found, least), most).astype(float)

        below, above = value_at(np.floor(place)), value_at(np.ceil(place))
        quantiles = below + (above - below) * (place - np.floor(place))
        return Quantiles(count, total, np.where(count[:, None] > 0, quantiles, np.nan))
