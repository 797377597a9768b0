"""Prints the rows of a query as they arrive, as a table or as CSV."""

from collections.abc import Iterable
from decimal import Decimal
from itertools import chain
from typing import TextIO

from rich.cells import cell_len

from nccl_base.units import counted
from nccl_prof.reporters.terminal import Column, Terminal, harmless
from nccl_prof.sql.query import Batch, RowStream


def _columns(names: list[str], batch: Batch) -> list[Column]:
    columns = []
    for index, name in enumerate(names):
        values = [row[index] for row in batch]
        is_number = any(isinstance(value, int | float | Decimal) for value in values)
        cells = ["NULL" if value is None else str(value) for value in values]
        columns.append(Column(name, cells, left=not is_number))
    return columns


def _lined_up(column: Column, previous: Column) -> Column:
    """Widen a batch's column to at least the width of the same column in the previous batch.

    It is aligned to the right if either batch held numbers. Its blank title carries the width.
    """
    width = max(cell_len(harmless(cell)) for cell in (previous.title, *previous.cells))
    return Column(" " * width, column.cells, left=previous.left and column.left)


def show_rows(terminal: Terminal, stream: RowStream) -> None:
    """Print a table. The first batch sets the columns' widths, and later ones can widen them."""
    # The result of EXPLAIN is a drawing of the query's plan, and is printed as it is.
    if stream.columns[-1:] == ["explain_value"]:
        for line in "".join(row[-1] for row in chain(*stream.batches)).splitlines():
            terminal.line(line)
        return
    first = next(stream.batches, [])
    columns, n_rows = _columns(stream.columns, first), len(first)
    if columns:
        terminal.table(columns)
    for batch in stream.batches:
        columns = list(map(_lined_up, _columns(stream.columns, batch), columns))
        terminal.table(columns, with_heading=False)
        n_rows += len(batch)
    terminal.line(f"({counted(n_rows, 'row')})", "dim")


def write_csv(texts: Iterable[str], file: TextIO) -> None:
    """Write CSV as it is, except that a terminal gets control characters spelled out."""
    is_terminal = file.isatty()
    for text in texts:
        file.write(harmless(text, keep="\n") if is_terminal else text)
