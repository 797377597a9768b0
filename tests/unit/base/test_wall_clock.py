"""Reads times of day and dates. The tests run in UTC."""

import pytest

from nccl_base.errors import Error
from nccl_base.wall_clock import format_wall_clock, parse_instant

HOUR_NS = 3600 * 10**9
# `date -u -d 2026-03-01T22:00 +%s` prints this number of seconds. The run lasts for six hours.
START_NS = 1_772_402_400 * 10**9


def hours_to(text):
    return parse_instant(text, lambda: (START_NS, START_NS + 6 * HOUR_NS)) / HOUR_NS


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        ("90min", 1.5),
        ("23:30", 1.5),
        ("03:00", 5),
        ("3:00", 5),
        ("03:00:00 UTC", 5),
        ("03:00+01:00", 4),
        ("21:00", -1),
        ("2026-03-02", 2),
        ("2026-03-02 01:00", 3),
        ("2026-03-02T01:00Z", 3),
        ("2026-03-01T20:00-05:00", 3),
    ],
)
def test_a_time_is_counted_from_the_runs_start(text, hours):
    assert hours_to(text) == hours


@pytest.mark.parametrize("text", ["25:00", "03:61", "2026-02-30", "2026-03-01Tnoon"])
def test_an_impossible_time_is_refused(text):
    with pytest.raises(Error, match="is not a time of day or a date"):
        hours_to(text)


def test_a_time_is_printed_with_its_zone():
    assert format_wall_clock(START_NS + HOUR_NS) == "23:00:00 UTC"
