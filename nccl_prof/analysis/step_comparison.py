"""Compares the steps of two runs: their time, its parts, and their calls and bytes."""

from dataclasses import dataclass

import numpy as np

from nccl_base.display import displayable
from nccl_prof.analysis.medians import Median, verdict_on
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.analysis.steps.learning import Source
from nccl_prof.reader.columns import Array

# A rank's step is split into its own time, in which none of its NCCL kernels ran, the time that it
# waited for other ranks, and the time of the transfers.
_PARTS = ("own_ns", "waiting_ns", "transfer_ns")


@displayable
@dataclass(frozen=True)
class StepChange:
    """Compares one measure of the steps in two runs."""

    # One of step_ns, own_ns, waiting_ns, transfer_ns, calls and bytes, of which all but the first
    # are means over the ranks. For mean_step_ns, the two p50 fields hold the mean over the steps.
    measure: str
    n_before: int
    n_after: int
    before_p50: float
    after_p50: float
    change: float
    verdict: str  # slower, faster, same, or too_few. For calls and bytes, more is "slower".


def step_medians(account: Account) -> dict[str, Median]:
    """Return the median of each measure over the steps but the first, if the job has steps."""
    times, cells = account.all_times, account.ledger.cells
    rows = np.flatnonzero(account.ledger.times.step > 0)
    if account.source == Source.NONE or len(rows) == 0:
        return {}

    def of_mean_rank(values: Array) -> Median:
        return Median.of(values[rows].sum(axis=1) / cells.is_present[rows].sum(axis=1))

    # The parts of a step are compared only if most calls have a time.
    is_timed = 2 * account.usage.n_untimed.sum() < account.usage.n_calls.sum()
    return {
        "step_ns": Median.of(times.duration_ns[times.step > 0]),
        "mean_step_ns": Median.mean_of(times.duration_ns[times.step > 0]),
        **{name: of_mean_rank(getattr(cells, name)) for name in _PARTS if is_timed},
        "calls": of_mean_rank(cells.n_kernels),
        "bytes": of_mean_rank(cells.bytes),
    }


def compare_steps(before: dict[str, Median], after: dict[str, Median]) -> list[StepChange]:
    changes = []
    for measure in (each for each in before if each in after):
        old, new = before[measure], after[measure]
        # A part's change must matter to the whole step, however small the part is.
        whole = before["step_ns"].median if measure in _PARTS else old.median
        verdict = verdict_on(old, new, whole, is_time=measure.endswith("_ns"))
        change = new.median / max(old.median, 1) - 1
        sizes = old.n_samples, new.n_samples, round(old.median, 2), round(new.median, 2)
        changes.append(StepChange(measure, *sizes, change, verdict))
    return changes
