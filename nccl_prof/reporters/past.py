"""Prints what is known of a job whose trace is gone, from the summaries that `monitor` kept."""

import numpy as np

from nccl_base.units import counted, format_ns
from nccl_prof.diagnosis.findings import Diagnosis
from nccl_prof.reporters.findings import show_diagnosis
from nccl_prof.reporters.terminal import Terminal
from nccl_prof.summaries.findings import format_date
from nccl_prof.summaries.history import History


def show_past(terminal: Terminal, history: History, diagnosis: Diagnosis, limit: int) -> None:
    first_ns, last_ns = history.start_unix_ns[[0, -1]].tolist()
    elapsed_ns = (history.own_ns + history.nccl_ns).sum()
    text = (
        f"Only summaries are left of this job: {counted(len(history.world_rank), 'rank')} on "
        f"{counted(len(set(history.host)), 'host')}, from {format_date(first_ns)} to "
        f"{format_date(last_ns + history.interval_ns)}."
    )
    if n_steps := history.n_steps.sum():
        has_steps = history.n_steps > 0
        step_ns = (history.own_ns + history.nccl_ns)[has_steps].sum() / n_steps
        per_rank = round(np.median(history.n_steps.sum(axis=0)))
        text += f" It made about {counted(per_rank, 'step')}, of {format_ns(step_ns)} on average."
    text += (
        f" Its ranks spent {history.nccl_ns.sum() / max(elapsed_ns, 1):.0%} of their time in NCCL."
    )
    terminal.paragraph(text, "bold")
    show_diagnosis(terminal, diagnosis, limit)
