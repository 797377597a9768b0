"""Prints the GPU's metrics and stall reasons to a terminal."""

from collections.abc import Sequence

from nccl_base.units import format_bytes
from nccl_prof.analysis.gpu_use import Stalls, describe_metrics, describe_stalls
from nccl_prof.analysis.latency import OperationLatency
from nccl_prof.reporters.terminal import Terminal

_MAX_ROWS = 6


def show_gpu_use(
    terminal: Terminal, rows: Sequence[OperationLatency], stalls: Sequence[Stalls], limit: int
) -> None:
    """Print the metrics of the operations that took most time. A `limit` of 0 shows them all."""
    measured = sorted(
        (row for row in rows if row.gpu_metrics), key=lambda row: -(row.total_ns or 0)
    )
    if measured:
        terminal.blank()
        terminal.paragraph("The whole GPU's mean metrics while each operation ran", "bold")
    for row in measured[: min(limit, _MAX_ROWS) or None]:
        labels = "".join(f", {label}" for label in (row.step, row.region) if label is not None)
        terminal.paragraph(
            f'{row.func} of {format_bytes(row.bytes or 0)} on "{row.comm}"{labels}', "cyan"
        )
        terminal.paragraph(describe_metrics(row.gpu_metrics), label="  ")
    if limit and len(measured) > min(limit, _MAX_ROWS):
        terminal.paragraph("... and more that took less time; report --limit 0 shows all.")
    if stalls:
        terminal.blank()
    for each in stalls:
        terminal.paragraph(describe_stalls(each))
