"""Gives results a short `repr`, and shows them as HTML in a notebook.

Both are made from a dataclass's fields, so they use the names that a program would use. All text
is escaped, because the names in a trace come from other people's jobs.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from numbers import Number
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)

MAX_ROWS = 20
_MAX_REPR_CHARACTERS = 300
_MAX_FIELD_CHARACTERS = 60
_MAX_CELL_CHARACTERS = 400
_MAX_CELL_ITEMS = 8
# Nanoseconds and bytes are hard to read unless their digits are grouped. Ranks are not.
_MIN_GROUPED_NUMBER = 100_000
# The answer comes before the evidence, so a notebook shows these fields first.
_LEADING_FIELDS = ("diagnosis", "findings", "summary", "steps")


def displayable(cls: _Class) -> _Class:
    """Give a dataclass a short `repr`, and the method by which Jupyter asks for HTML."""
    for name, method in (("__repr__", _short_repr), ("_repr_html_", _result_html)):
        setattr(cls, name, method)
    return cls


def rows_html(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> str:
    """Return the first rows of a query as an HTML table."""
    cells = [
        ["NULL" if row.get(name) is None else row[name] for name in columns]
        for row in rows[:MAX_ROWS]
    ]
    return _without_mathjax(_table(columns, cells, len(rows)))


def _fields(result: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(result) if field.repr]
    return {name: getattr(result, name) for name in names if not name.startswith("_")}


def _cut(text: str, max_characters: int) -> str:
    return text if len(text) <= max_characters else text[: max_characters - 3] + "..."


def _is_table(value: Any) -> bool:
    """Tell whether a value is a list of dataclasses, which is shown with a row for each."""
    return isinstance(value, list | tuple) and bool(value) and dataclasses.is_dataclass(value[0])


def _field_repr(value: Any) -> str:
    if dataclasses.is_dataclass(value):
        return f"{type(value).__name__}(...)"
    if _is_table(value):
        return f"[{len(value):,} {type(value[0]).__name__}]"
    return _cut(repr(value), _MAX_FIELD_CHARACTERS)


def _short_repr(result: Any) -> str:
    parts = [f"{name}={_field_repr(value)}" for name, value in _fields(result).items()]
    while len(", ".join(parts)) > _MAX_REPR_CHARACTERS:
        parts[-2:] = ["..."]
    return f"{type(result).__name__}({', '.join(parts)})"


def _plain_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list | tuple):
        return f"[{_first_items(map(_plain_text, value), len(value))}]"
    if isinstance(value, dict):
        items = (f"{key}: {_plain_text(item)}" for key, item in value.items())
        return f"{{{_first_items(items, len(value))}}}"
    return str(value)


def _first_items(items: Iterable[str], n_items: int) -> str:
    shown = [item for _, item in zip(range(_MAX_CELL_ITEMS), items, strict=False)]
    if n_items > len(shown):
        shown.append(f"... ({n_items:,} in all)")
    return ", ".join(shown)


def _cell_text(value: Any) -> str:
    if isinstance(value, int | float) and abs(value) >= _MIN_GROUPED_NUMBER:
        return f"{value:,}" if isinstance(value, int) else f"{value:,.0f}"
    return _cut(_plain_text(value), _MAX_CELL_CHARACTERS)


def _cell(value: Any, tag: str = "td", side: str = "left") -> str:
    text = _cell_text(value)
    # Control characters are spelled out, since some of them would reorder the text around them.
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    style = f"text-align: {side}; vertical-align: top"
    # In a wide table, the browser would squeeze a sentence into a column one word wide.
    style += "; min-width: 30em" if len(text) > _MAX_FIELD_CHARACTERS else "; white-space: nowrap"
    return f'<{tag} style="{style}">{escape(text)}</{tag}>'


def _table(columns: Sequence[str], first_rows: Sequence[Sequence[Any]], n_rows: int) -> str:
    """Return an HTML table of `first_rows`, with a footer that says there are `n_rows` in all."""
    sides = [
        "right" if any(isinstance(row[index], Number) for row in first_rows) else "left"
        for index in range(len(columns))
    ]

    def line(values: Sequence[Any], tag: str) -> str:
        cells = (_cell(value, tag, side) for value, side in zip(values, sides, strict=True))
        return f"<tr>{''.join(cells)}</tr>"

    heading, body = line(columns, "th"), "".join(line(row, "td") for row in first_rows)
    count = f"{n_rows:,} row{'' if n_rows == 1 else 's'}"
    if n_rows > len(first_rows):
        count = f"The first {len(first_rows)} of {count}"
    return (
        f'<div style="overflow-x: auto"><table><thead>{heading}</thead>'
        f"<tbody>{body}</tbody></table></div><p><small>{count}</small></p>"
    )


def _in_reading_order(fields: Mapping[str, Any]) -> list[str]:
    leading = [name for name in _LEADING_FIELDS if name in fields]
    return leading + [name for name in fields if name not in leading]


def _list_html(results: Sequence[Any]) -> str:
    """Return a table with a row for each result, without the columns that are empty in all."""
    rows = [_fields(result) for result in results[:MAX_ROWS]]
    columns = [
        name
        for name in _in_reading_order(rows[0])
        if any(row[name] not in (None, [], {}) for row in rows)
    ]
    return _table(columns, [[row[name] for name in columns] for row in rows], len(results))


def _fields_html(result: Any) -> str:
    """Return a table of the plain fields, and a section for each field that holds more results."""
    fields, plain_rows = _fields(result), []
    leading_sections: list[str] = []
    other_sections: list[str] = []
    for name in _in_reading_order(fields):
        value = fields[name]
        if not _is_table(value) and not dataclasses.is_dataclass(value):
            plain_rows.append(f"<tr>{_cell(name, 'th')}{_cell(value)}</tr>")
            continue
        content = _list_html(value) if _is_table(value) else _fields_html(value)
        (leading_sections if name in _LEADING_FIELDS else other_sections).append(
            f"<details open><summary><b>{name}</b></summary>"
            f'<div style="margin-left: 1.5em">{content}</div></details>'
        )
    plain = f'<table style="margin-left: 0">{"".join(plain_rows)}</table>' if plain_rows else ""
    return "".join([*leading_sections, plain, *other_sections])


def _result_html(result: Any) -> str:
    return _without_mathjax(f"<p><b>{type(result).__name__}</b></p>{_fields_html(result)}")


def _without_mathjax(html: str) -> str:
    """Keep Jupyter from typesetting the text between two dollar signs as a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'
