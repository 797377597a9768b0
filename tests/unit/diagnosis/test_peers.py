"""Checks the reference that a rank is held against, and the search for a slow stretch."""

import numpy as np
import pytest

from nccl_prof.diagnosis.slowdown.peers import reference_of
from nccl_prof.diagnosis.slowdown.stretches import find_stretches


def references(table, is_fast):
    """Return each step's reference. The table has steps as its rows, and ranks as its columns."""
    values = np.array(table)
    step = np.arange(len(values)).repeat(values.shape[1])
    found = reference_of(values.ravel(), step, 0 * step, np.tile(is_fast, len(values)))
    return found.reshape(values.shape)[:, 0].tolist()


def test_variation_that_all_ranks_share_is_in_the_reference():
    assert references([[10, 10, 10], [30, 30, 30]], [True] * 3) == [10, 30]


def test_a_slow_majority_is_not_the_reference():
    assert references([[10, 11, 12, 50, 50, 50, 50]], [True] * 3 + [False] * 4) == [11]


def test_of_two_ranks_the_usual_one_is_the_reference():
    assert references([[10, 10]] * 5 + [[10, 90], [90, 10]], [True] * 2) == [10] * 7


@pytest.mark.parametrize("seed", range(20))
def test_a_shift_of_four_deviations_is_found_where_it_is(seed):
    draw = np.random.default_rng(seed)
    first, end = draw.integers(10, 80), draw.integers(100, 190)
    values = draw.normal(size=(200, 1)) * 100
    values[first:end] += 400
    found = find_stretches(values, np.array([100.0]), np.array([50.0]))
    assert found.is_real[0]
    assert (found.first[0], found.end[0]) == pytest.approx((first, end), abs=3)


def test_noise_alone_has_no_stretch():
    values = np.random.default_rng(0).normal(size=(200, 1000)) * 100
    assert not find_stretches(values, np.full(1000, 100.0), np.full(1000, 50.0)).is_real.any()
