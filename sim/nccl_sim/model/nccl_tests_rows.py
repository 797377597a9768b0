"""Finds and parses the rows of results in the output of nccl-tests and rccl-tests.

A row has a size, a count and a data type. Then, depending on the release, it may have a reduction
and a root. It ends with two timings, out of place and then in place. Each timing is a time, an
algorithm bandwidth (algbw), a bus bandwidth (busbw) and the number of wrong results:

    1048576  262144  float  sum  -1   45.20  23.20  40.60  0   44.90  23.35  40.87  0

Since the columns vary, a timing is recognized by its values: the size over the time must be algbw.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

# No line that matters comes near this length, so the patterns are not run on more.
_MAX_LINE_CHARS = 2000

# These match Open MPI's tags, which may land inside a word, and a terminal's escape codes.
_TAGS = re.compile(r"\[\d+,\d+\](?:\[[^\]]*\])*<std(?:out|err)>: ?|\x1b\[[0-9;?]*[A-Za-z]")
# This matches the start of a message such as "node1:77:90 [0] NCCL INFO".
_NCCL_MESSAGE = re.compile(r"(?:^|(?<=\s))(?:\[[\d :.-]+\] )?\S+:\d+:\d+ \[\d+\] .*?NCCL [A-Z]+\b")
# A row may stop after one of these words, with no space before the host's name in a message.
_WORD_BEFORE_MESSAGE = re.compile(r"sum|none|-1")

_REDOPS = ("sum", "prod", "max", "min", "avg", "mulsum")
# Releases and ports add data types, such as rccl-tests' fp8_e4m3, so any word counts as one if a
# reduction and a root follow it. Older layouts lack those columns, and have only the named types.
_TYPES = (
    r"u?int(?:8|32|64)|int|char|half|float|double|bfloat16|fp?8_?e\dm\d"
    rf"|[a-z]\w*(?=\s+(?:{'|'.join(_REDOPS)}|none)\s+-?\d)"
)
ROW = re.compile(
    rf"(?:^|[\s:\]])(?P<bytes>\d{{1,15}})\s+(?P<count>\d{{1,15}})\s+(?:{_TYPES})\b(?P<rest>.*)"
)
_NUMBER = re.compile(r"-?\d+\.?\d*(?:e[+-]?\d+)?|N/A|-?nan|-?inf")
# To keep a column's width, nccl-tests drops decimals from a large number, then uses an exponent.
_TIME = re.compile(r"\d{1,12}(?:\.\d*)?|\d(?:\.\d+)?e\+?\d\d?")
_BANDWIDTH = re.compile(r"\d+\.\d\d|\d{4}\.\d|\d{5,6}|\de\+\d\d")
# How far a row's bandwidth may be from its size over its time, beyond their rounding.
_BANDWIDTH_TOLERANCE = 0.02
# A root and one timing are five numbers. A row with fewer, and no valid timing, was cut off.
_MIN_NUMBERS_IN_ROW = 5
# The first timing at a size may include setting up connections. If it is this many times the
# second, the second is used.
_WARM_UP_RATIO = 1.5


class DamagedRowError(Exception):
    """The row's size, time and bandwidth do not agree."""


@dataclass(frozen=True)
class Row:
    bytes: int
    count: int
    has_redop: bool  # It names a reduction, such as sum.
    has_root: bool
    time_us: float
    bus_factor: float | None  # busbw / algbw. None if they have too few digits to tell.
    n_checks: int  # How many of its two timings had their results checked.


@dataclass(frozen=True)
class _Timing:
    position: int  # The index of its time among the row's words.
    time_us: float
    algbw: float
    busbw: float
    is_checked: bool


def clean_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, without launchers' tags and NCCL's messages.

    nccl-tests prints a row in pieces, so a message may cut it in two. The start of such a row is
    held back, and joined to the next line that can be its end.
    """
    held = ""
    for number, raw_line in enumerate(text.replace("\t", " ").split("\n"), 1):
        line = raw_line[:_MAX_LINE_CHARS]
        # The tests with `in` spare most lines the slower patterns.
        if "[" in line:
            line = _TAGS.sub("", line)
        if "NCCL " in line and (message := _NCCL_MESSAGE.search(line)):
            before = _text_before(message)
            if held or ROW.search(before):
                held += before + " "
        elif "NCCL version" in line and not line.lstrip().startswith("#"):
            held += line[: line.index("NCCL version")]
        elif held and not line.strip():
            continue
        elif held and ROW.search(held) and not ROW.search(line) and "#" not in line:
            yield number, held + line
            held = ""
        else:
            if held.strip():
                yield number - 1, held
            yield number, line
            held = ""
        held = held[:_MAX_LINE_CHARS]
    if held.strip():
        yield number, held


def _text_before(message: re.Match[str]) -> str:
    """Return what precedes an NCCL message on its line, with any word of a row that touches it."""
    before = message.string[: message.start()]
    last_word = _WORD_BEFORE_MESSAGE.match(message[0])
    return before + last_word[0] if last_word and ROW.search(before) else before


def parse_row(match: re.Match[str]) -> Row | None:
    """Parse a match of ROW. Return None if it is cut off, and raise if it is damaged."""
    size, words = int(match["bytes"]), match["rest"].split()
    has_redop = bool(words) and words[0] in _REDOPS
    if has_redop:
        del words[0]
    if words and words[0] == "none":
        del words[0]
    timings = list(_find_timings(size, words))
    if not timings:
        if sum(1 for word in words if _NUMBER.fullmatch(word)) < _MIN_NUMBERS_IN_ROW:
            return None
        raise DamagedRowError
    first, last = timings[0], timings[-1]
    if not all(_NUMBER.fullmatch(word) for word in words[: last.position]):
        raise DamagedRowError
    return Row(
        bytes=size,
        count=int(match["count"]),
        has_redop=has_redop,
        has_root=first.position == 1 and words[0].isdigit(),
        time_us=last.time_us if first.time_us > _WARM_UP_RATIO * last.time_us else first.time_us,
        bus_factor=first.busbw / first.algbw if first.algbw >= 1 else None,
        n_checks=sum(timing.is_checked for timing in timings) if len(timings) == 2 else 0,
    )


def _find_timings(size: int, words: list[str]) -> Iterator[_Timing]:
    """Find each time and two bandwidths that agree with the size, wherever the layout put them."""
    positions = [at for at in range(len(words) - 2) if _is_timing(size, *words[at : at + 3])]
    for at in positions:
        # The root, which comes just before the time, can pass for a time by chance.
        if at + 1 not in positions:
            time, algbw, busbw, *rest = words[at:]
            is_checked = bool(rest) and rest[0] != "N/A"
            yield _Timing(at, _time_us(size, time, algbw), float(algbw), float(busbw), is_checked)


def _rounding_error(word: str) -> float:
    """Return half a unit of the last digit that was printed."""
    return 0.5 * 10.0 ** int(Decimal(word).as_tuple().exponent)


def _is_timing(size: int, time: str, algbw: str, busbw: str) -> bool:
    """Tell whether nccl-tests could have printed these three words as a timing of this size."""
    if not (_TIME.fullmatch(time) and _BANDWIDTH.fullmatch(algbw) and _BANDWIDTH.fullmatch(busbw)):
        return False
    if float(time) == 0:
        return False
    lowest = size / (float(time) + _rounding_error(time)) / 1000 * (1 - _BANDWIDTH_TOLERANCE)
    highest = size / (float(time) - _rounding_error(time)) / 1000 * (1 + _BANDWIDTH_TOLERANCE)
    return lowest - _rounding_error(algbw) <= float(algbw) <= highest + _rounding_error(algbw)


def _time_us(size: int, time: str, algbw: str) -> float:
    """Return a timing's time in microseconds.

    A time such as 1.1e+07 has only two digits, so it is computed from the bandwidth if that is more
    exact.
    """
    if "e" in time and _rounding_error(algbw) * float(time) < _rounding_error(time) * float(algbw):
        return size / float(algbw) / 1000
    return float(time)
