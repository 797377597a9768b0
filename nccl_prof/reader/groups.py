"""Computes statistics of integer rows by group, like SQL's GROUP BY.

Groups are numbered from 0, and `group` gives each row's. A result has one value for each group, and
at least `size` values. The loops are in csrc/reader/groups.cc.
"""

from collections.abc import Sequence

import numpy as np

from nccl_prof import _format
from nccl_prof.reader.columns import Array, Columns

# These stand for minus and plus infinity, and lie beyond any real time or count.
LOWEST, HIGHEST = -(2**62), 2**62
# `factorize` reads these types as they are.
_KEY_TYPES = (np.dtype(np.int32), np.dtype(np.uint8), np.dtype(bool))


def _int64(column: Array) -> Array:
    return np.ascontiguousarray(column, np.int64)


def factorize(*keys: Array) -> Array:
    """Number the distinct combinations of the keys from 0, in their sorted order."""
    return _format.factorize(
        [np.ascontiguousarray(key) if key.dtype in _KEY_TYPES else _int64(key) for key in keys]
    )


def n_groups(group: Array) -> int:
    return int(group.max(initial=-1)) + 1


def group_max(values: Array, group: Array, size: int = 0) -> Array:
    """Return each group's largest known value, or LOWEST if it has none."""
    return _format.group_max(_int64(values), _int64(group), size)


def group_min(values: Array, group: Array, size: int = 0) -> Array:
    """Return each group's smallest known value, or HIGHEST if it has none."""
    return _format.group_min(_int64(values), _int64(group), size)


def group_last(values: Array, group: Array) -> Array:
    """Return the value of each group's last row. No group may be empty."""
    last: Array = values[group_max(np.arange(len(group)), group)]
    return last


def group_sum(values: Array, group: Array, size: int = 0) -> Array:
    return _format.group_sum(_int64(values), _int64(group), size)


def group_count(group: Array, size: int = 0) -> Array:
    return _format.group_count(_int64(group), size)


def group_any(flags: Array, group: Array, size: int = 0) -> Array:
    """Mark the groups that have any flag. A `size` that is given must cover all the groups."""
    result = np.zeros(size or n_groups(group), bool)
    result[group[flags]] = True
    return result


def first_rows(group: Array) -> Array:
    """Return the index of each group's first row. No group may be empty."""
    return _format.first_rows(_int64(group), 0)


def lower_median(values: Array, group: Array, size: int = 0) -> Array:
    """Return each group's median, or 0 for an empty group.

    Of two middle values it takes the lower, so the result holds even if half of a group's values
    are too high.
    """
    return _format.lower_median(_int64(values), _int64(group), size)


def median(values: Array, group: Array, size: int = 0) -> Array:
    """Return each group's median. Of two middle values it takes the mean."""
    middle: Array = (lower_median(values, group, size) - lower_median(-values, group, size)) // 2
    return middle


def histogram(values: Array, group: Array) -> Columns:
    """Return a row for each bucket of each group. csrc/reader/histogram.h lists the columns."""
    return _format.make_histogram(_int64(values), _int64(group))


def running_max(values: Array, within: Array) -> Array:
    """Return, for each row, the largest value so far in its run of equal values of `within`."""
    return _format.running_max(_int64(values), _int64(within))


def components(n_nodes: int, node: Array, link: Array) -> Array:
    """Find a graph's connected components, and label each node with the lowest node in its own.

    Each row of `node` and `link` says that a node is on a link. A link may join any number of
    nodes.
    """
    label = np.arange(n_nodes)
    while True:
        lowest = group_min(group_min(label[node], link)[link], node, n_nodes)
        np.minimum(lowest, label, out=lowest)
        np.minimum.at(lowest, label, lowest.copy())
        lowest = lowest[lowest]
        if (lowest == label).all():
            return label
        label = lowest


def high_quantile(values: Array, group: Array, halvings: int, size: int = 0) -> Array:
    """Return a high quantile of each group, by taking the median of its upper half repeatedly.

    One halving gives the median, two give about the upper quartile, three about 87.5%, and so on.
    """
    limit = lower_median(values, group, size)
    for _ in range(halvings - 1):
        upper = np.flatnonzero(values >= limit[group])
        values, group = values[upper], group[upper]
        limit = lower_median(values, group, len(limit))
    return limit


def ordinals(group: Array, within: Array | None = None) -> Array:
    """Return, for each row, how many earlier rows are in its group.

    With `within`, only rows with the same value of it count. They must be next to each other.
    """
    return _format.ordinals(_int64(group), None if within is None else _int64(within))


def begins_run(*columns: Array) -> Array:
    """Mark the first row, and each row that differs from the one before it."""
    begins = np.zeros(len(columns[0]), bool)
    begins[:1] = True
    for column in columns:
        begins[1:] |= column[1:] != column[:-1]
    return begins


def run_starts(*columns: Array) -> Array:
    """Return the index at which each run of equal rows begins."""
    return np.flatnonzero(begins_run(*columns))


def run_ends(*columns: Array) -> Array:
    """Return the index of the last row of each run of equal rows."""
    ends: Array = np.append(run_starts(*columns), len(columns[0]))[1:] - 1
    return ends


def expand_ranges(first: Array, count: Array) -> Array:
    """Return `count` consecutive numbers from each `first`, one range after another."""
    numbers: Array = np.repeat(first - (count.cumsum() - count), count)
    numbers += np.arange(len(numbers))
    return numbers


def lookup(keys: Sequence[Array], wanted: Sequence[Array]) -> Array:
    """Return the first row of `keys` that equals each row of `wanted`, or -1 if none does."""
    n_keys = len(keys[0])
    group = factorize(*(np.concatenate(pair) for pair in zip(keys, wanted, strict=True)))
    rows = first_rows(group)[group[n_keys:]]
    return np.where(rows < n_keys, rows, -1)
