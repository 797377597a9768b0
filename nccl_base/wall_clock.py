"""Parses and formats times of day and dates. The default time zone is the local one."""

import re
from collections.abc import Callable
from datetime import datetime, time, timedelta

from nccl_base.errors import Error
from nccl_base.units import parse_ns

_WALL_CLOCK = re.compile(r"\s*(\d{1,2}:\d|\d{4}-\d\d-\d\d)")


def format_wall_clock(unix_ns: int) -> str:
    """Format a time as in "03:12:40 UTC"."""
    try:
        return datetime.fromtimestamp(unix_ns // 10**9).astimezone().strftime("%H:%M:%S %Z")
    except (OverflowError, ValueError):
        return "an unknown time"


def is_wall_clock(value: object) -> bool:
    """Tell whether a value begins like a time of day or a date, and so is not a duration."""
    return isinstance(value, str) and _WALL_CLOCK.match(value) is not None


def _unix_ns(moment: datetime) -> int:
    return round(moment.timestamp() * 1e6) * 1000


def _on_the_right_day(of_day: time, first_unix_ns: int, last_unix_ns: int) -> int:
    """Give a time of day the date that fits a run, and return it in Unix nanoseconds.

    If the run passed that time more than once, the latest is chosen. If it never did, the nearest
    is.
    """
    last_day = datetime.fromtimestamp(last_unix_ns / 1e9, of_day.tzinfo).date()
    days = (last_day + timedelta(days=shift) for shift in (1, 0, -1))
    times_ns = [_unix_ns(datetime.combine(day, of_day)) for day in days]
    return min(times_ns, key=lambda ns: max(first_unix_ns - ns, ns - last_unix_ns, 0))


def parse_instant(value: str | float, run_unix_ns: Callable[[], tuple[int, int]]) -> int:
    """Return the nanoseconds from a run's start to "90s", "03:00" or "2026-03-01T03:00Z".

    `run_unix_ns` gives the run's start and end. It is called only for a time of day or a date.
    """
    if not is_wall_clock(value):
        return parse_ns(value)
    text = re.sub(r"\s*(Z|UTC)$", "+00:00", str(value).strip(), flags=re.IGNORECASE)
    first_ns, last_ns = run_unix_ns()
    try:
        if text[4:5] == "-":
            return _unix_ns(datetime.fromisoformat(text)) - first_ns
        of_day = time.fromisoformat("0" + text if text[1] == ":" else text)
        return _on_the_right_day(of_day, first_ns, last_ns) - first_ns
    except (OverflowError, ValueError):
        raise Error(
            f"{value!r} is not a time of day or a date. Write it as 03:00, 03:00:30 or "
            "2026-03-01T03:00+01:00."
        ) from None
