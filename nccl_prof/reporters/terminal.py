"""Prints paragraphs and tables to a terminal. Users' text is never taken for markup."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

MISSING = "-"  # A table shows this for a value that is not known.


def harmless(text: str, keep: str = "") -> str:
    """Escape control characters, so that none can move the cursor or set a colour.

    The characters in `keep` stay as they are.
    """
    if text.isprintable():
        return text
    return "".join(
        ascii(c)[1:-1]
        if c not in keep and unicodedata.category(c) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        else c
        for c in text
    )


@dataclass(frozen=True)
class Column:
    title: str
    cells: Sequence[str]
    left: bool = False  # Whether to align it to the left, and not to the right.


class Terminal:
    def __init__(self, file: TextIO) -> None:
        self._console = Console(file=file, markup=False, highlight=False, emoji=False)

    @property
    def width(self) -> int:
        return self._console.width

    def _printable(self, text: str) -> str:
        return text if self._console.encoding.startswith("utf") else text.replace("µ", "u")

    def blank(self) -> None:
        self._console.print()

    def line(self, text: str, style: str = "") -> None:
        """Print a line without wrapping it, so that a path or a row can be copied."""
        self._console.print(Text(self._printable(harmless(text)), style), soft_wrap=True)

    def paragraph(self, text: str, style: str = "", label: str = "") -> None:
        """Print wrapped text. `label` begins the first line, and the others are indented."""
        room = max(self.width - len(label), 20)
        line, indent = "", label
        for word in harmless(text).split(" "):
            if line and cell_len(line) + 1 + cell_len(word) > room:
                self.line(indent + line, style)
                line, indent = "", " " * len(label)
            line = f"{line} {word}" if line else word
        self.line(indent + line, style)

    def layout(self, columns: Sequence[Column]) -> list[str]:
        """Return the heading and then each row, as padded lines.

        Columns are two spaces apart, or one if the table would otherwise be too wide.
        """
        padded = []
        for column in columns:
            cells = [harmless(cell) for cell in (column.title, *column.cells)]
            width = max(map(cell_len, cells))
            fills = [" " * (width - cell_len(cell)) for cell in cells]
            padded.append(
                [c + f if column.left else f + c for c, f in zip(cells, fills, strict=True)]
            )
        used = sum(cell_len(cells[0]) for cells in padded)
        gap = "  " if used + 2 * (len(padded) - 1) <= self.width else " "
        return [gap.join(row).rstrip() for row in zip(*padded, strict=True)]

    def table(self, columns: Sequence[Column], with_heading: bool = True) -> None:
        heading, *rows = self.layout(columns)
        if with_heading:
            self.line(heading, "bold")
        self._console.file.writelines(self._printable(row) + "\n" for row in rows)
