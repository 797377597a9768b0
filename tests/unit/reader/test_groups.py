"""Compares the statistics by group, and the joining of runs of rows, with plain Python."""

from dataclasses import dataclass

import numpy as np
import pytest

from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Table
from nccl_prof.reader.tables import LEFT_OUT, Runs, State


@dataclass(frozen=True)
class Rows(Table):
    key: Array
    value: Array


@pytest.mark.parametrize("seed", range(40))
def test_statistics_by_group_are_those_of_each_group_alone(seed):
    rng = np.random.default_rng(seed)
    n_runs, longest = rng.integers(1, 60), rng.choice([2, 20, 200])
    group = rng.integers(0, 8, n_runs).repeat(rng.integers(1, longest, n_runs))
    values = rng.integers(-(limit := rng.choice([3, 2**50])), limit, len(group))
    for number in np.unique(group):
        own = sorted(values[group == number].tolist())
        assert groups.group_min(values, group)[number] == own[0]
        assert groups.group_max(values, group)[number] == own[-1]
        assert groups.group_sum(values, group)[number] == sum(own)
        assert groups.group_count(group)[number] == len(own)
        assert groups.lower_median(values, group)[number] == own[(len(own) - 1) // 2]


@pytest.mark.parametrize("values", [[UNKNOWN, 2**63 - 1, UNKNOWN], [2**63 - 1, UNKNOWN, 2**63 - 1]])
def test_a_median_may_be_the_most_extreme_integer(values):
    assert groups.lower_median(np.array(values), np.zeros(3, int)).tolist() == [values[0]]


@pytest.mark.parametrize("name", ["group_min", "group_max", "group_sum", "lower_median"])
def test_a_negative_group_is_refused(name):
    with pytest.raises(ValueError, match="negative"):
        getattr(groups, name)(np.array([1, 2]), np.array([0, -1]))


@pytest.mark.parametrize("seed", range(20))
def test_runs_join_tables_as_a_stable_sort_would(seed):
    rng = np.random.default_rng(seed)
    keys = [rng.integers(LEFT_OUT, 4, n).repeat(3) for n in rng.integers(0, 9, 3)]
    tables = [Rows(key, rng.integers(0, 1000, len(key))) for key in keys]
    rows = [row for table in tables for row in zip(table.key, table.value, strict=True)]
    expected = [value for key, value in sorted(rows, key=lambda row: row[0]) if key != LEFT_OUT]
    runs, is_kept = Runs.sorting(keys), rng.random(len(expected)) < 0.6
    assert runs.join(tables).value.tolist() == expected
    assert runs.keeping(is_kept).join(tables).value.tolist() == np.array(expected)[is_kept].tolist()


def test_a_code_does_not_widen_a_column_of_bytes():
    assert np.maximum(np.zeros(2, np.uint8), State.DONE).dtype == np.uint8
