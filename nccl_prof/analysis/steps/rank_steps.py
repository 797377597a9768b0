"""Lists every rank's steps, for the `steps` table and for filters on steps that have no labels.

A *label* is a step number that the job itself set. A *cell* is one rank's part in one step.
"""

import numpy as np

from nccl_prof.analysis.steps.accounting import StepAccounting
from nccl_prof.analysis.steps.cells import Cells, StepTimes
from nccl_prof.analysis.steps.step_calls import StepCalls
from nccl_prof.reader.columns import Columns, joined
from nccl_prof.reader.member_index import MemberIndex


def rows_of_cells(cells: Cells, times: StepTimes) -> Columns:
    """Return a row for each rank's step."""
    step, worker = np.nonzero(cells.n_kernels)
    names = ("first_call_ns", "last_call_ns", "end_ns", "own_ns", "waiting_ns", "transfer_ns")
    return {
        "step": times.number[step],
        "worker": worker,
        "start_ns": cells.first_start_ns[step, worker],
        "calls": cells.n_kernels[step, worker],
        "bytes": cells.bytes[step, worker],
        **{name: getattr(cells, name)[step, worker] for name in names},
    }


class StepCallFinder(StepAccounting):
    """Finds the times of each rank's first and last call in every step of a trace."""

    def __init__(self, index: MemberIndex) -> None:
        super().__init__(index, on_steps=self._keep)
        self._parts: list[Columns] = []

    def _keep(self, cells: Cells, times: StepTimes) -> None:
        rows = rows_of_cells(cells, times)
        self._parts.append({name: rows[name] for name in StepCalls.__annotations__})

    def step_calls(self) -> StepCalls | None:
        """Return the calls of all steps, or None if the job has none. Call this only once."""
        self.result()
        if not self._parts or len((rows := joined(self._parts))["step"]) == 0:
            return None
        order = np.argsort(rows["worker"], kind="stable")
        return StepCalls(**{name: column[order] for name, column in rows.items()})
