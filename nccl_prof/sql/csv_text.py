"""Turns a query's rows into CSV, in which no text can run as a spreadsheet's formula."""

import re
from collections.abc import Iterable

from nccl_prof.sql.database import quoted

# A spreadsheet runs a cell that starts like this, unless a quote comes first.
_FORMULA_START = r"^(\s*[=+@-]|[\t\r])"
# These types never hold text, and a minus sign before one of them must stay as it is.
_NUMBER_TYPE = re.compile(
    r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|BIGNUM|FLOAT|DOUBLE|DECIMAL\(\d+,\d+\)|BOOLEAN|INTERVAL"
)


def _is_number(sql_type: str) -> bool:
    return _NUMBER_TYPE.fullmatch(sql_type) is not None


def without_formula(expression: str, sql_type: str) -> str:
    """Return SQL that puts a quote before text that a spreadsheet would run as a formula."""
    if _is_number(sql_type):
        return expression
    return rf"regexp_replace({expression}::VARCHAR, '{_FORMULA_START}', '''\1')"


def _field(expression: str, sql_type: str) -> str:
    """Return SQL for one field of a line. NULL is an empty field, and empty text is quoted."""
    if _is_number(sql_type):
        return expression
    text = f"{expression}::VARCHAR"
    safe = without_formula(expression, sql_type)
    # Nearly all text is a plain word, and one test for that is quicker than all the others.
    return rf"""CASE WHEN regexp_full_match({text}, '\w[\w.:/-]*') THEN {text}
        ELSE '"' || replace({safe}, '"', '""') || '"' END"""


def _line(fields: list[str]) -> str:
    return "concat(" + ", ',', ".join(fields) + ", chr(10))"


def select_heading(columns: Iterable[str]) -> str:
    """Return a query for the CSV's first line.

    The column names are made safe too, because with PIVOT they can be text from a trace.
    """
    return f"SELECT {_line([_field(quoted(name), 'VARCHAR') for name in columns])}"


def select_lines(table: str, types: Iterable[str]) -> str:
    """Return a query that gives one line of CSV for each row of a table.

    DuckDB's own COPY can write only to a path, and opening /dev/stdout as a path would empty a
    file that the shell is appending to. Python's `csv` would need an object for every value.
    """
    fields = [_field(f"#{place}", sql_type) for place, sql_type in enumerate(types, 1)]
    return f"SELECT {_line(fields)} FROM {table}"
