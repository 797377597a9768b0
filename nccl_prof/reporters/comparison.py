"""Prints the result of `diff` to a terminal."""

from nccl_base.units import counted, format_bytes, format_ns
from nccl_prof.analysis.comparison import Change, Comparison
from nccl_prof.analysis.step_comparison import StepChange
from nccl_prof.reporters.terminal import MISSING, Column, Terminal

_VERDICTS = {
    "slower": "slower",
    "faster": "faster",
    "same": "within noise",
    "too_few": "too few calls",
}
# These replace the verdicts for the rows that count calls or bytes, and are not times.
_OF_COUNTS = {"slower": "more", "faster": "fewer", "same": ""}
_MEASURES = {
    "step_ns": "time",
    "mean_step_ns": "  on average",
    "own_ns": "  compute and host",
    "waiting_ns": "  waiting",
    "transfer_ns": "  transfer",
    "calls": "calls",
    "bytes": "data",
}


def _show_changes(terminal: Terminal, rows: list[Change], limit: int) -> None:
    """Print a table of operations or of channels, with those that changed first."""
    shown = sorted(rows, key=lambda row: row.verdict not in ("slower", "faster"))[: limit or None]
    terminal.blank()
    terminal.table(
        [
            Column("comm", [row.comm for row in shown], left=True),
            Column("operation", [row.func or MISSING for row in shown], left=True),
            Column(
                "size", [MISSING if row.bytes is None else format_bytes(row.bytes) for row in shown]
            ),
            *(
                [Column("ch", [str(row.channel) for row in shown])]
                if shown[0].channel is not None
                else []
            ),
            Column("before", [format_ns(row.before_p50_ns) for row in shown]),
            Column("after", [format_ns(row.after_p50_ns) for row in shown]),
            Column("change", [f"{row.change:+.1%}" for row in shown]),
            Column("", [_VERDICTS[row.verdict] for row in shown], left=True),
        ]
    )
    if len(shown) < len(rows):
        terminal.line(f"... and {len(rows) - len(shown):,} more; --limit 0 shows all.")


def _show_steps(terminal: Terminal, rows: list[StepChange]) -> None:
    def amount(row: StepChange, value: float) -> str:
        if row.measure == "calls":
            return f"{value:,g}"
        return format_bytes(value) if row.measure == "bytes" else format_ns(value)

    def verdict(row: StepChange) -> str:
        words = _VERDICTS if row.measure.endswith("_ns") else _VERDICTS | _OF_COUNTS
        return words[row.verdict].replace("calls", "steps")

    terminal.blank()
    terminal.table(
        [
            Column("in each step", [_MEASURES[row.measure] for row in rows], left=True),
            Column("before", [amount(row, row.before_p50) for row in rows]),
            Column("after", [amount(row, row.after_p50) for row in rows]),
            Column("change", [f"{row.change:+.1%}" for row in rows]),
            Column("", list(map(verdict, rows)), left=True),
        ]
    )


def _step_verdict(rows: list[StepChange]) -> str:
    """Return a sentence on the step time, or "". Row 0 is its median, and row 1 its mean."""
    if not rows or rows[0].verdict == "too_few":
        return ""
    if rows[0].verdict == "same" and rows[1].verdict == "slower":
        return f"Most steps take as long as before, but the mean is {rows[1].change:.0%} longer. "
    if rows[0].verdict == "same":
        return "Steps take as long as before. "
    return f"Steps take {abs(rows[0].change):.0%} {'longer' if rows[0].change > 0 else 'less'}. "


def show_comparison(terminal: Terminal, result: Comparison, limit: int) -> None:
    changed = [row for row in result.channels if row.verdict in ("slower", "faster")]
    n_slower, n_faster = (
        sum(row.verdict == v for row in result.operations) for v in ("slower", "faster")
    )
    terminal.paragraph(
        result.problem
        or (
            f"{_step_verdict(result.steps)}"
            f"Of {counted(len(result.operations), 'kind')} of operation, "
            f"{n_slower} got slower and {n_faster} faster."
        ),
        "bold",
    )
    # The *gate* is the check that --fail-over asks for, which decides the exit status.
    if result.fail_over is not None:
        what = "nothing" if result.passed else "something"
        how = f"{what} is over {result.fail_over * 100:g}% slower"
        terminal.paragraph(
            f"The gate {'passed' if result.passed else 'failed'}"
            f"{', for that reason' if result.problem else f': {how}'}.",
            "green" if result.passed else "bold red",
        )
    for side, rows in (("first", result.only_before), ("second", result.only_after)):
        if rows:
            first = rows[0]
            more = f", and {len(rows) - 1:,} more" if len(rows) > 1 else ""
            terminal.paragraph(
                f"Only in the {side}: {first.func} of {format_bytes(first.bytes or 0)} "
                f'on "{first.comm}"{more}.',
                "yellow",
                "! ",
            )
    for note in result.notes:
        terminal.paragraph(note, "yellow", "! ")
    if result.steps:
        _show_steps(terminal, result.steps)
    for table in filter(None, (result.operations, changed)):
        _show_changes(terminal, table, limit)
    terminal.blank()
    terminal.paragraph(
        "Times are medians, and include waiting for other ranks. "
        "Channels are listed where they changed.",
        "dim",
    )
