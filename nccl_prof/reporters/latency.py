"""Prints the results of `report` and `channels` to a terminal.

A *family* is a set of communicators that do the same thing for different ranks, such as all the
tensor-parallel groups. A *finding* is a fault that the diagnosis found, and a *note* is a warning
about the trace's data. Everywhere, a `limit` of 0 means no limit.
"""

import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import TypeVar

from nccl_base.units import format_bytes, format_ns
from nccl_prof.analysis.family_latency import FamilyLatency
from nccl_prof.analysis.latency import (
    ChannelLatency,
    ChannelReport,
    Latency,
    OperationLatency,
    Report,
    Summary,
)
from nccl_prof.analysis.overview import Overview, headline
from nccl_prof.diagnosis.findings import Diagnosis
from nccl_prof.reporters.findings import show_diagnosis
from nccl_prof.reporters.gpu_use import show_gpu_use
from nccl_prof.reporters.steps import describe_steps, show_steps
from nccl_prof.reporters.terminal import MISSING, Column, Terminal

_Row = TypeVar("_Row", bound=Latency | FamilyLatency)

_CLOCKS = {
    "gpu": "Times are from the GPU's clock",
    "host": "Times are from the host's clock, as NCCL's proxy saw them",
    "mixed": "Times are from the GPU's clock, or where marked * the host's",
    "unmarked": "Times are from the GPU's clock or the host's",
    "none": "Nothing could be timed",
}
# `channels` prints a table for only this many operations, so that it fits on a screen or two.
_MAX_OPERATIONS = 6
# If less than this share of a row's calls were timed, the row shows "timed/all" for its calls.
_MIN_TIMED_SHARE = 0.9
# From these widths on, a terminal has room for more columns.
_WIDE_CHANNELS = 90
_WIDE_REPORT = 110
# A report shows only this many findings, and refers to `diagnose` for the rest.
_REPORT_FINDINGS = 3
# These are the rows that a report shows by default: by family, and by communicator.
_FAMILY_ROWS, _DETAILED_ROWS = 16, 40
# These limit the summary at the end of `run` or `bench`. The second also limits its GPU metrics.
_SUMMARY_ROWS = 20
_SUMMARY_CHANNELS = 4


def _time(time_ns: int | None) -> str:
    """Format a time with no space before its unit, so that ten columns fit in 80 characters."""
    return MISSING if time_ns is None else format_ns(time_ns).replace(" ", "")


def _rate(gb_per_s: float | None) -> str:
    if gb_per_s is None:
        return MISSING
    if gb_per_s < 0.01:
        return f"{gb_per_s:.0e}".replace("e-0", "e-")
    decimals = 0 if gb_per_s >= 99.95 else 1 if gb_per_s >= 9.995 else 2
    return f"{gb_per_s:.{decimals}f}"


def _share(fraction: float | None, sign: str = "") -> str:
    return MISSING if fraction is None else f"{round(fraction * 100):{sign}d}%"


def _size(row: Latency) -> str:
    """Format a row's size. If the row covers several sizes, give "<=" and the largest."""
    if row.bytes is None:
        return MISSING
    return ("<=" if row.min_bytes != row.bytes else "") + format_bytes(row.bytes)


def _is_partly_timed(row: Latency | FamilyLatency) -> bool:
    return 0 < row.timed < _MIN_TIMED_SHARE * row.calls


def _calls(row: Latency | FamilyLatency) -> str:
    return f"{row.timed:,}/{row.calls:,}" if _is_partly_timed(row) else f"{row.calls:,}"


def _partly_timed(rows: Sequence[Latency | FamilyLatency]) -> str:
    """Return the sentence that explains "a/b" in the column of calls, or "" if no row has that."""
    if any(map(_is_partly_timed, rows)):
        return " Where calls is a/b, only a of the b calls have a trusted time."
    return ""


def _algorithm(row: Latency) -> str:
    return "/".join(filter(None, (row.algo, row.proto))) or MISSING


def _clock(rows: Sequence[Latency]) -> str:
    """Return which clock timed these rows, as a key of `_CLOCKS`."""
    timings = {row.timing for row in rows} - {"none"}
    return "mixed" if len(timings) > 1 else timings.pop() if timings else "none"


def _source(clock: str, overview: Overview) -> str:
    """Return the sentence that says where the times came from, without its full stop."""
    device = {"simulation": "the simulated GPU's", "live-cpu": "the CPU's"}.get(overview.source)
    return _CLOCKS[clock].replace("the GPU's", device or "the GPU's")


def _statistics(rows: Sequence[Latency], clock: str) -> list[Column]:
    """Return the columns calls, p50, p90, p99, max and queued, in that order."""

    def column(title: str, cell: Callable[[Latency], str]) -> Column:
        return Column(title, [cell(row) for row in rows])

    def median(row: Latency) -> str:
        is_marked = clock == "mixed" and row.timing in ("host", "mixed")
        return _time(row.p50_ns) + ("*" if is_marked else "")

    return [
        column("calls", _calls),
        column("p50", median),
        column("p90", lambda row: _time(row.p90_ns)),
        column("p99", lambda row: _time(row.p99_ns)),
        column("max", lambda row: _time(row.max_ns)),
        column("queued", lambda row: _time(row.queued_p50_ns)),
    ]


def _label_columns(rows: Sequence[Latency], label: str) -> list[Column]:
    """Return a column for the label "step" or "region", or no column if no row has that label."""
    values = [getattr(row, label) for row in rows]
    cells = [MISSING if value is None else str(value) for value in values]
    return [Column(label, cells, left=label == "region")] if set(values) != {None} else []


def _show_notes(terminal: Terminal, overview: Overview, told: Sequence[str] = ()) -> None:
    """Print the notes, except for the messages in `told`, which the findings have covered."""
    for note in overview.notes:
        if note.message not in told:
            terminal.paragraph(note.message, "yellow", label="! ")


def show_overview(terminal: Terminal, overview: Overview) -> None:
    terminal.paragraph(headline(overview), "bold")
    _show_notes(terminal, overview)


def show_findings(
    terminal: Terminal,
    overview: Overview,
    diagnosis: Diagnosis,
    limit: int,
    with_quality: bool = True,
    layout: str = "",
) -> None:
    """Print the findings first, and then the notes that they do not already cover.

    `layout` is a sentence on the job's shape, which is added to the headline. Without
    `with_quality`, findings about the data's quality are left out, and their notes are printed.
    """
    terminal.paragraph(f"{headline(overview)} {layout}".strip(), "bold")
    show_diagnosis(terminal, diagnosis, limit, with_quality)
    # A finding about the data's quality repeats the first of its notes.
    told = [n for f in diagnosis.findings if with_quality for n in f.evidence.get("notes", [])[:1]]
    if any(finding.kind == "hang" for finding in diagnosis.findings):
        told += [note.message for note in overview.notes if note.kind == "unfinished"]
    _show_notes(terminal, overview, told)


def _show_opening(terminal: Terminal, report: Report | Summary) -> None:
    layout = describe_steps(report.shape, report.steps)
    show_findings(terminal, report.overview, report.diagnosis, _REPORT_FINDINGS, False, layout)
    show_steps(terminal, report.shape, report.steps)


def _show_no_match(terminal: Terminal, overview: Overview, message: str) -> None:
    first, last = (format_ns(ns or 0) for ns in (overview.first_call_ns, overview.last_call_ns))
    terminal.paragraph(f"{message} The trace's calls run from {first} to {last}.")


def _costliest(rows: list[_Row], limit: int) -> list[_Row]:
    """Return the rows that took most time, in their original order."""
    kept = sorted(range(len(rows)), key=lambda index: -(rows[index].total_ns or 0))[: limit or None]
    return [rows[index] for index in sorted(kept)]


def _show_operations(terminal: Terminal, operations: list[OperationLatency], limit: int) -> None:
    """Print a row for each size, under a heading for each communicator and function."""
    rows = _costliest(operations, limit)
    terminal.blank()
    clock = _clock(rows)
    calls, p50, p90, p99, longest, queued = _statistics(rows, clock)
    is_wide = terminal.width >= _WIDE_REPORT
    heading, *lines = terminal.layout(
        [
            Column("size", ["  " + _size(row) for row in rows]),
            *_label_columns(rows, "step"),
            *([calls, p50, p90, p99, longest, queued] if is_wide else [calls, p50, p99, queued]),
            Column("waiting", [_share(row.waiting_share) for row in rows]),
            Column("transfer", [_time(row.transfer_p50_ns) for row in rows]),
            *([Column("algbw", [_rate(row.algbw_gb_per_s) for row in rows])] if is_wide else []),
            Column("busbw", [_rate(row.transfer_busbw_gb_per_s) for row in rows]),
            *(
                _label_columns(rows, "region")
                or [Column("algorithm", [_algorithm(row) for row in rows], left=True)]
            ),
        ]
    )
    terminal.line(heading, "bold")
    for (comm, func), group in groupby(
        zip(rows, lines, strict=True), lambda p: (p[0].comm, p[0].func)
    ):
        terminal.paragraph(f'{func or "Unknown"} on "{comm}"', "cyan")
        for _, line in group:
            terminal.line(line)
    _show_hidden(terminal, len(operations) - len(rows), rows)


def _show_hidden(terminal: Terminal, hidden: int, rows: Sequence[Latency | FamilyLatency]) -> None:
    """Say how many rows the limit has left out, if any."""
    if hidden:
        which = " that took less time" if any(row.timed for row in rows) else ""
        terminal.paragraph(f"... and {hidden:,} more{which}; report --limit 0 shows all.")


def _sizes(row: FamilyLatency) -> str:
    if row.min_bytes is None or row.bytes is None:
        return MISSING
    return "-".join(dict.fromkeys(map(format_bytes, (row.min_bytes, row.bytes))))


def _show_families(terminal: Terminal, families: list[FamilyLatency], limit: int) -> None:
    rows = _costliest(families, limit)
    terminal.blank()
    terminal.table(
        [
            Column("family", [row.family for row in rows], left=True),
            Column("operation", [row.func or "Unknown" for row in rows], left=True),
            Column("size", [_sizes(row) for row in rows]),
            Column("calls", [_calls(row) for row in rows]),
            Column("p50", [_time(row.p50_ns) for row in rows]),
            Column("p99", [_time(row.p99_ns) for row in rows]),
            Column("waiting", [_share(row.waiting_share) for row in rows]),
            Column("busbw", [_rate(row.transfer_busbw_gb_per_s) for row in rows]),
        ]
    )
    _show_hidden(terminal, len(families) - len(rows), rows)


def _explain_columns(terminal: Terminal, report: Report, is_detailed: bool) -> None:
    clock = _clock(report.operations)
    is_marked = is_detailed or clock != "mixed"  # Only the rows by communicator have marks.
    source = _source(clock if is_marked else "unmarked", report.overview)
    sentences = [
        f"{source}." if clock == "none" else f"{source}, and include waiting.",
        "calls is the total over all ranks. waiting is the share of the time before the last rank "
        "arrived, and busbw is the bus bandwidth after that, in GB/s.",
    ]
    if is_detailed:
        sentences.append(
            "queued is the median time from the call to the start, and transfer the median time "
            f"after the waiting.{_partly_timed(report.operations)}"
        )
    else:
        sentences[-1] += _partly_timed(report.families)
        sentences.append("--by comm gives a row for each communicator and size.")
    terminal.paragraph(" ".join(sentences), "dim")


def show_report(
    terminal: Terminal,
    report: Report,
    limit: int | None = None,
    page: Path | None = None,
    is_detailed: bool = False,
) -> None:
    """Print a row for each family and operation, or if detailed for each communicator and size."""
    _show_opening(terminal, report)
    if not report.operations:
        terminal.blank()
        _show_no_match(terminal, report.overview, "No operation matches the filters.")
        return
    if limit is None:
        limit = _DETAILED_ROWS if is_detailed else _FAMILY_ROWS
    if is_detailed:
        _show_operations(terminal, report.operations, limit)
    else:
        _show_families(terminal, report.families, limit)
    show_gpu_use(terminal, report.operations, report.stalls, limit)
    terminal.blank()
    _explain_columns(terminal, report, is_detailed)
    if page is not None:
        terminal.line(f"Page: {page}")


def _show_operation_channels(
    terminal: Terminal, by_rank: list[ChannelLatency], across: list[ChannelLatency], limit: int
) -> None:
    """Print one operation's table of channels.

    `by_rank` has a row for each rank and channel, the slowest first. `across` has a row for each
    channel, over all ranks.
    """
    first, is_cut = by_rank[0], 0 < limit < len(by_rank)
    algorithm = f", {_algorithm(first)}" if first.algo else ""
    cut = f": the slowest {limit} of {len(by_rank):,}" if is_cut else ""
    labels = "" if first.step is None else f" in step {first.step}"
    labels += "" if first.region is None else f' in "{first.region}"'
    what = f'{first.func} of {_size(first)} on "{first.comm}"{labels}'
    terminal.paragraph(f"{what}{algorithm}{cut}", "cyan")
    # Where ranks are hidden, a row for each channel over all of them shows what they share.
    rows = by_rank[: limit or None] + (
        across[:limit] if is_cut and len(across) < len(by_rank) else []
    )
    clock = _clock(rows)
    columns = [
        Column("rank", ["all" if row.rank is None else str(row.rank) for row in rows]),
        Column("ch", [str(row.channel) for row in rows]),
        *_statistics(rows, clock),
        Column("busbw", [_rate(row.busbw_gb_per_s) for row in rows]),
        Column("skew", [_time(row.start_skew_p50_ns) for row in rows]),
        Column("last", [_share(row.finished_last) for row in rows]),
        Column("vs", [_share(row.vs_median, "+") for row in rows]),
    ]
    if terminal.width >= _WIDE_CHANNELS:
        columns.insert(-4, Column("algbw", [_rate(row.algbw_gb_per_s) for row in rows]))
    terminal.table(columns)


def _by_operation(rows: list[ChannelLatency]) -> dict[tuple[object, ...], list[ChannelLatency]]:
    groups: dict[tuple[object, ...], list[ChannelLatency]] = defaultdict(list)
    for row in rows:
        groups[row.comm, row.func, row.bytes, row.step, row.region].append(row)
    return groups


def show_channels(terminal: Terminal, report: ChannelReport, limit: int) -> None:
    show_overview(terminal, report.overview)
    if not report.channels:
        terminal.blank()
        if report.overview.source in ("kineto", "flight-recorder"):
            terminal.paragraph("This kind of log has no channels. See `nccl-prof report`.")
            return
        _show_no_match(terminal, report.overview, "No operation with channels matches the filters.")
        return
    across = _by_operation(report.across_ranks)
    groups = sorted(
        _by_operation(report.channels).items(), key=lambda g: -sum(r.total_ns or 0 for r in g[1])
    )
    shown = groups[: _MAX_OPERATIONS if limit else None]
    clock = _clock(report.channels)
    for key, rows in shown:
        terminal.blank()
        _show_operation_channels(terminal, rows, across[key], limit)
    terminal.blank()
    if hidden := len(groups) - len(shown):
        terminal.paragraph(
            f"... and {hidden:,} more that took less time. "
            "Choose with --comm, --op and --size, or show all with --limit 0."
        )
    terminal.paragraph(
        f"{_source(clock, report.overview)}. "
        "skew is the median time by which a channel starts after the first one, and last is how "
        "often it finishes last. vs compares its p50 with the median of the channels that carry "
        "the same operations. busbw is the operation's bus bandwidth in GB/s, if every channel "
        f"were like this one.{_partly_timed(report.channels)}",
        "dim",
    )


def show_summary(terminal: Terminal, summary: Summary, trace: Path, by_size: bool = False) -> None:
    """Print the summary that ends a `run`, or `by_size` the one that ends a `bench`."""
    terminal.blank()
    _show_opening(terminal, summary)
    if by_size:
        _show_operations(terminal, summary.operations, _SUMMARY_ROWS)
    else:
        _show_families(terminal, summary.families, _FAMILY_ROWS)
    show_gpu_use(terminal, summary.operations, summary.stalls, _SUMMARY_CHANNELS)
    if summary.channels:
        terminal.blank()
        _show_operation_channels(terminal, summary.channels, [], _SUMMARY_CHANNELS)
    terminal.blank()
    terminal.paragraph(
        f"{_source(_clock(summary.operations), summary.overview)}. "
        "busbw is the bus bandwidth in GB/s. In the first table, it leaves out the waiting.",
        "dim",
    )
    terminal.line(f"Trace: {trace}. More: nccl-prof channels {shlex.quote(str(trace))}")
