"""Prints the results of `bench` and `doctor` to a terminal."""

from nccl_base.units import format_bytes, format_ns
from nccl_prof.launch.bench import BenchResult
from nccl_prof.launch.doctor import Checkup, Status
from nccl_prof.reporters.latency import show_summary
from nccl_prof.reporters.terminal import Column, Terminal

_STYLES = {Status.OK: "", Status.NOTE: "yellow", Status.PROBLEM: "red"}


def show_bench(terminal: Terminal, benched: BenchResult) -> None:
    if benched.sharing:
        terminal.paragraph(benched.sharing, "yellow")
        terminal.blank()
    checks = benched.checks
    terminal.table(
        [
            Column("operation", [check.func for check in checks], left=True),
            Column("size", [format_bytes(check.bytes) for check in checks]),
            Column("by CUDA events", [format_ns(check.event_ns) for check in checks]),
            Column(
                "result", ["right" if check.correct else "WRONG" for check in checks], left=True
            ),
        ]
    )
    show_summary(terminal, benched.summary, benched.trace, by_size=True)


def show_checkup(terminal: Terminal, checkup: Checkup) -> None:
    for check in checkup.checks:
        label = f"{check.status.value:<9}{check.name:<14}"
        terminal.paragraph(check.message, _STYLES[check.status], label)
