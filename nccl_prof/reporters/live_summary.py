"""Prints the snapshots of `top` to a terminal."""

from nccl_base.units import counted, format_bytes, format_ns
from nccl_prof.analysis.live_summary import Snapshot
from nccl_prof.reporters.findings import show_finding, show_last_calls
from nccl_prof.reporters.terminal import MISSING, Column, Terminal

_MAX_RATES = 10
_MAX_FINDINGS = 3


def show_snapshot(terminal: Terminal, now: Snapshot) -> None:
    state = (
        "has exited"
        if now.has_ended
        else f"last moved {format_ns(now.idle_ns)} before its last write"
    )
    state = "This is the log's end" if now.notes else f"The job {state}"
    steps = "" if now.step_ns is None else f", with steps of {format_ns(now.step_ns)}"
    terminal.paragraph(
        f"{counted(now.n_ranks, 'rank')} at {format_ns(now.now_ns)}{steps}. {state}.", "bold"
    )
    for note in now.notes:
        terminal.paragraph(note, "yellow", "! ")
    for finding in [*now.stuck, *now.slow[:_MAX_FINDINGS]]:
        terminal.blank()
        show_finding(terminal, finding)
    show_last_calls(terminal, now.last_calls)
    terminal.blank()
    rates = now.rates[:_MAX_RATES]
    if not rates:
        terminal.line(
            f"No operation is known to have finished in the last {format_ns(now.window_ns)}."
        )
        return
    terminal.table(
        [
            Column("comm", [rate.comm for rate in rates], left=True),
            Column("operation", [rate.func or MISSING for rate in rates], left=True),
            Column("calls/s", [f"{rate.calls_per_s:,.1f}" for rate in rates]),
            Column("data/s", [format_bytes(round(rate.bytes_per_s)) for rate in rates]),
            Column("p50", [MISSING if r.p50_ns is None else format_ns(r.p50_ns) for r in rates]),
            Column(
                "waiting",
                [MISSING if r.waiting_share is None else f"{r.waiting_share:.0%}" for r in rates],
            ),
            Column(
                "busbw",
                [MISSING if r.busbw_gb_per_s is None else f"{r.busbw_gb_per_s:.1f}" for r in rates],
            ),
        ]
    )
    if late := now.latest_ranks:
        terminal.blank()
        terminal.table(
            [
                Column("rank", [str(rank.rank) for rank in late]),
                Column("came last", [f"{rank.last_share:.0%}" for rank in late]),
                Column("by", [format_ns(rank.lateness_p50_ns) for rank in late]),
            ]
        )
    terminal.blank()
    terminal.paragraph(
        f"Over the last {format_ns(now.window_ns)}, for one rank. busbw: "
        "GB/s over the transfer alone.",
        "dim",
    )
