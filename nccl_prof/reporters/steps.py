"""Prints how a job is parallelised, and where the time of a training step goes.

A *family* is a set of communicators that do the same thing for different ranks, such as all the
tensor-parallel groups. A rank's *own time* (`own_ns`) is the part of a step in which none of its
NCCL kernels runs. It is printed as "compute and host".
"""

from nccl_base.units import counted, format_ns
from nccl_prof.analysis.job_shape import JobShape
from nccl_prof.analysis.steps.summary import FamilyTime, Steps
from nccl_prof.reporters.terminal import MISSING, Column, Terminal

_MAX_FAMILIES = 8


def describe_steps(shape: JobShape, steps: Steps | None) -> str:
    """Return text such as "TP 8 x DP 16 on 16 hosts, with 1,840 steps of 3.11 s"."""
    grid = " x ".join(f"{role.upper()} {degree}" for role, degree in shape.grid.items())
    layout = f"{grid or counted(shape.n_ranks, 'rank')} on {counted(shape.n_hosts, 'host')}"
    if steps is None:
        return f"{layout}. No steps were found, so the job is judged by its operations."
    how = "labelled" if steps.source == "labels" else "inferred"
    count = counted(steps.n_steps, f"{how} step")
    return f"{layout}, with {count} of {format_ns(steps.p50_ns)} (p99 {format_ns(steps.p99_ns)})."


def _total_ns(row: FamilyTime) -> int | None:
    return None if row.waiting_ns is None else row.waiting_ns + (row.transfer_ns or 0)


def _remark(row: FamilyTime) -> str:
    """Return text such as "120 GB/s, 85% of expected, overlaps compute"."""
    remarks = []
    if (measured := row.busbw_gb_per_s) is not None:
        digits = 0 if measured >= 9.95 else 2
        remarks.append("<0.01 GB/s" if measured < 0.01 else f"{measured:,.{digits}f} GB/s")
        if expected := row.expected_busbw_gb_per_s:
            remarks.append(f"{measured / expected:.0%} of expected")
    if row.overlaps_compute:
        remarks.append("overlaps compute")
    return ", ".join(remarks)


def show_steps(terminal: Terminal, shape: JobShape, steps: Steps | None) -> None:
    if steps is None or not steps.mean_ns:
        return
    rows, n_comms = steps.families[:_MAX_FAMILIES], {f.name: f.n_comms for f in shape.families}
    names = [f"  {row.family} ({counted(n_comms[row.family], 'group')})" for row in rows]
    times_ns = [steps.own_ns, *map(_total_ns, rows)]
    waiting = [
        f"{row.waiting_ns / total_ns:.0%}" if row.waiting_ns is not None and total_ns else MISSING
        for row, total_ns in zip(rows, times_ns[1:], strict=True)
    ]
    terminal.blank()
    terminal.line(f"Where a step goes, for the median rank (rank {steps.rank})", "bold")
    terminal.table(
        [
            Column("", ["  compute and host", *names], left=True),
            Column("time", [MISSING if ns is None else format_ns(ns) for ns in times_ns]),
            Column(
                "share", [MISSING if ns is None else f"{ns / steps.mean_ns:.0%}" for ns in times_ns]
            ),
            Column("waiting", ["", *waiting]),
            Column("", ["", *map(_remark, rows)], left=True),
        ]
    )
    if steps.own_ns is not None and any(row.overlaps_compute for row in rows):
        terminal.paragraph(
            "Compute goes on during the collectives that overlap it. So it takes longer than is "
            "shown, and not all of their time makes the step longer.",
            "dim",
        )
