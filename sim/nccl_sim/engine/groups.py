"""Group-by operations on NumPy columns, named as in pandas."""

import numpy as np

from nccl_sim.model.cost import Array


def cumcount(*keys: Array) -> Array:
    """Count, for each row, the earlier rows that have the same keys."""
    order = np.lexsort(keys)
    starts_group = np.ones(len(order), bool)
    starts_group[1:] = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
    position = np.arange(len(order))
    counts = np.empty(len(order), np.int64)
    counts[order] = position - np.maximum.accumulate(position * starts_group)
    return counts


def factorize(*keys: Array) -> tuple[Array, Array]:
    """Number the distinct combinations of keys from 0, sorting by the last key first.

    Returns each row's group, and each group's first row.
    """
    order = np.lexsort(keys)
    starts_group = cumcount(*keys)[order] == 0
    group = np.empty(len(order), np.int64)
    group[order] = starts_group.cumsum() - 1
    return group, order[starts_group]


def _reduce(function: np.ufunc, values: Array, group: Array) -> Array:
    result = np.empty(int(group.max()) + 1, values.dtype)
    result[group] = values  # Any of a group's values will do to start from.
    function.at(result, group, values)
    return result


def group_min(values: Array, group: Array) -> Array:
    """Return each group's minimum. Groups must be numbered from 0, with no gaps."""
    return _reduce(np.minimum, values, group)


def group_max(values: Array, group: Array) -> Array:
    """Return each group's maximum. Groups must be numbered from 0, with no gaps."""
    return _reduce(np.maximum, values, group)


def group_median(values: Array, group: Array, n_groups: int) -> Array:
    """Return each group's lower median, or 0 for a group with no rows."""
    counts = np.bincount(group, minlength=n_groups)
    middle = (start_offsets(counts) + (counts - 1) // 2)[counts > 0]
    medians = np.zeros(n_groups, values.dtype)
    medians[counts > 0] = values[np.lexsort((values, group))[middle]]
    return medians


def group_cummax(values: Array, group: Array) -> Array:
    """Return the running maximum within each group. The rows must be sorted by group."""
    distinct, position = np.unique(values, return_inverse=True)
    # The offset puts each group above all earlier ones, so one pass serves them all.
    offset = group * len(distinct)
    result: Array = distinct[np.maximum.accumulate(position + offset) - offset]
    return result


def start_offsets(sizes: Array) -> Array:
    """Return where each group starts, when groups of these sizes lie end to end."""
    offsets: Array = sizes.cumsum() - sizes
    return offsets
