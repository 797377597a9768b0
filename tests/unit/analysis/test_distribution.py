"""Quantiles are NumPy's up to a limit, and within 0.4% of them past it."""

import numpy as np
import pytest

from nccl_prof.analysis import group_table
from nccl_prof.analysis.distribution import Distribution
from nccl_prof.analysis.group_table import GroupTable, Sample
from nccl_prof.reader import groups

SHARES = [0, 0.5, 0.9, 0.99, 1]


def random_values(seed):
    """Return groups of very different sizes, and values of which a few are unknown."""
    draw = np.random.default_rng(seed)
    n_groups, n_values = int(draw.integers(1, 40)), draw.integers(0, 5000)
    group = draw.integers(0, n_groups, n_values) ** 2 % n_groups
    return group, draw.integers(-1, 10 ** draw.integers(1, 13), n_values), n_groups


def quantiles_in_batches(group, values, n_groups, n_batches, max_exact):
    distribution, keys = Distribution(max_exact), np.arange(n_groups)
    for rows in np.array_split(np.arange(len(group)), n_batches):
        distribution.add(distribution.summarise(group[rows], values[rows]), keys)
    return distribution.quantiles(keys, keys, n_groups, SHARES)


@pytest.mark.parametrize(("max_exact", "tolerance"), [(10**6, 1e-12), (100, 0.004)])
@pytest.mark.parametrize("seed", range(12))
def test_quantiles_of_batches_are_numpys(seed, max_exact, tolerance):
    group, values, n_groups = random_values(seed)
    found = quantiles_in_batches(group, values, n_groups, 1 + seed % 8, max_exact)
    for number in range(n_groups):
        own = values[(group == number) & (values >= 0)]
        expected = np.quantile(own, SHARES) if len(own) else np.full(len(SHARES), np.nan)
        assert (found.count[number], found.total[number]) == (len(own), own.sum())
        np.testing.assert_allclose(found.quantiles[number], expected, rtol=tolerance)
        np.testing.assert_equal(found.quantiles[number, -1], expected[-1])


@pytest.mark.parametrize("seed", range(6))
def test_rounded_quantiles_do_not_depend_on_the_batches(seed):
    one, many = (quantiles_in_batches(*random_values(seed), n, 1000) for n in (1, 17))
    np.testing.assert_equal(one.quantiles, many.quantiles)


def test_a_group_table_merges_the_rows_of_each_key():
    table = GroupTable(["key"], total=groups.group_sum, most=groups.group_max)
    for key, value in ([7, -2, 7], [1, 10, 3]), ([-2], [5]):
        table.add({"key": np.array(key), "total": np.array(value), "most": np.array(value)})
    rows = {name: column.tolist() for name, column in table.rows().items()}
    assert rows == {"key": [-2, 7], "total": [15, 4], "most": [10, 3]}


def test_a_common_key_does_not_crowd_a_rare_one_out_of_a_sample(monkeypatch):
    monkeypatch.setattr(group_table, "_SAMPLE_ROWS", 100)
    sample = Sample(["key"], ["value"])
    sample.add({"key": np.array([0] * 1000 + [1] * 3), "value": np.arange(1003)})
    assert sample.rows()["value"].tolist() == [*range(50), 1000, 1001, 1002]


@pytest.mark.parametrize("seed", range(8))
def test_keys_of_any_range_are_numbered_in_their_sorted_order(seed):
    draw = np.random.default_rng(seed)
    limits = draw.choice([1, 3, 1000, 2**31, 2**63], 4)
    keys = [draw.choice(draw.integers(-int(limit), int(limit), 40), 3000) for limit in limits]
    keys = [key.astype(draw.choice(["int64", "int32", "uint8", "bool"])) for key in keys]
    keys.append(draw.choice(draw.integers(-(2**63), 2**63, 40), 3000))
    expected = np.unique(np.stack(keys, 1), axis=0, return_inverse=True)[1].ravel()
    assert groups.factorize(*keys).tolist() == expected.tolist()
