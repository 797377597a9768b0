"""Checks how times are parsed and printed."""

import pytest

from nccl_base.errors import Error
from nccl_base.units import format_ns, parse_ns


@pytest.mark.parametrize(("ns", "text"), [(150_000, "150 µs"), (15_000, "15.0 µs")])
def test_a_negative_time_has_three_digits_too(ns, text):
    assert (format_ns(ns), format_ns(-ns)) == (text, f"-{text}")


def test_a_text_that_is_too_long_is_refused_and_not_cut():
    with pytest.raises(Error, match="is not"):
        parse_ns("1" + " " * 63 + "ms")
