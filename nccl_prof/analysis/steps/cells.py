"""Adds up each rank's kernels by step. One rank's part in one step is called a *cell*.

A *worker* is one rank of the job. A kernel's *gap* is the time before it in which its rank ran no
NCCL kernel. A job may *label* its steps with numbers of its own.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nccl_prof import _format
from nccl_prof.analysis.steps.kernels import Flag, Kernels
from nccl_prof.analysis.steps.own_time import Gaps
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Table, rows_of
from nccl_prof.reader.tables import Runs

# When the parts of a cell are joined, these columns are added up.
_SUMMED = ("n_kernels", "content", "bytes", "own_ns", "uncalled_ns", "waiting_ns", "transfer_ns")


@dataclass(frozen=True)
class Cells(Table):
    """Has a row for each step, and a column for each worker. A cell with no kernels is all 0."""

    n_kernels: Array
    content: Array  # This is equal in cells that have the same kinds of kernel.
    bytes: Array
    own_ns: Array  # The time in which none of the rank's NCCL kernels ran.
    uncalled_ns: Array  # The part of `own_ns` before the host had made the next call.
    waiting_ns: Array  # The time in kernels before the last rank had started.
    transfer_ns: Array  # The rest of the time in kernels.
    end_ns: Array
    first_call_ns: Array
    last_call_ns: Array
    first_start_ns: Array  # This is where the cell begins: the end of the step before it.
    label: Array  # The step number that the job itself gave, or UNKNOWN.

    @classmethod
    def zeros(cls, n_steps: int, n_workers: int) -> "Cells":
        return cls(*np.zeros((len(cls.names()), n_steps, n_workers), np.int64))

    def rows(self, which: Array | slice) -> "Cells":
        return Cells(**rows_of(vars(self), which))

    @property
    def is_present(self) -> Array:
        is_present: Array = self.n_kernels > 0
        return is_present

    def median(self, values: Array) -> Array:
        """Return each step's median of some values, over the workers that took part in it."""
        step = np.nonzero(self.n_kernels)[0]
        return groups.lower_median(values[self.is_present], step, len(self))


@dataclass(frozen=True)
class StepTimes(Table):
    """Has a row for each step of the whole job."""

    step: Array  # Steps are counted from 0 in their order.
    number: Array  # This is what users call it: its label, if it has one.
    start_ns: Array
    duration_ns: Array


@dataclass(frozen=True)
class _CellList(Cells):
    """Has one row for each cell, or for each part of one. It is sorted by worker and by step."""

    worker: Array
    step: Array

    def merged(self) -> "_CellList":
        """Join the parts of each cell."""
        if (begins := groups.begins_run(self.worker, self.step)).all():
            return self
        first = np.flatnonzero(begins)
        columns = {
            name: np.add.reduceat(column, first) if name in _SUMMED else column[first]
            for name, column in vars(self).items()
        }
        columns["end_ns"] = np.maximum.reduceat(self.end_ns, first)
        columns["last_call_ns"] = self.last_call_ns[np.append(first[1:], len(self)) - 1]
        return _CellList(**columns)


class EndedSteps:
    """Holds the steps that some worker has completed. Incomplete cells are left out."""

    def __init__(self, parts: list[_CellList], n_complete: Array) -> None:
        """Each worker has completed its steps below `n_complete`. No cell is in two parts."""
        self._parts, self._n_workers = parts, len(n_complete)
        step = np.concatenate([part.step for part in parts])
        is_complete = np.concatenate(
            [(part.step < n_complete.take(part.worker)) & part.is_present for part in parts]
        )
        # Each row's step is counted from 1 here. The incomplete cells are in group 0.
        self._before_first = int(step.min()) - 1 if len(step) else 0
        self._group = (step - self._before_first) * is_complete

    @cached_property
    def times(self) -> StepTimes:
        """Return each step's start and duration, as medians over the workers."""
        parts, group = self._parts, self._group
        used = 1 + np.flatnonzero(groups.group_count(group)[1:])

        def medians(of_parts: list[Array]) -> Array:
            found: Array = groups.lower_median(np.concatenate(of_parts), group)[used]
            return found

        step = number = used + self._before_first
        if any(part.label.max(initial=UNKNOWN) != UNKNOWN for part in parts):
            label = medians([part.label for part in parts])
            number = np.where(label == UNKNOWN, step, label)
        start_ns = medians([part.first_start_ns for part in parts])
        duration_ns = medians([part.end_ns - part.first_start_ns for part in parts])
        return StepTimes(step, number, start_ns, duration_ns)

    def cells(self, which: Array | slice = slice(None)) -> Cells:
        """Return the cells of these rows of `times`."""
        wanted = self.times.step[which] - self._before_first
        place_of_group = np.full(groups.n_groups(self._group), -1, np.int32)
        place_of_group[wanted] = np.arange(len(wanted))
        cells, first = Cells.zeros(len(wanted), self._n_workers), 0
        for part in self._parts:
            place = place_of_group.take(self._group[first : first + len(part)])
            rows = np.flatnonzero(place >= 0)
            cell = place[rows] * np.int64(self._n_workers) + part.worker[rows]
            for name, column in vars(cells).items():
                _format.copy_rows(getattr(part, name), rows, column.reshape(-1), cell)
            first += len(part)
        return cells


def _joined(parts: list[_CellList]) -> _CellList:
    return Runs.sorting([each.worker for each in parts]).join(parts).merged()


class OpenSteps:
    """Sums up kernels into the cells of steps that may not be complete yet."""

    def __init__(self) -> None:
        self.first_step, self._end_step = 0, 0
        # The latest window's cells are kept apart, since most of them may be closed before the next
        # window comes, and then they are never copied.
        self._parts = [_CellList(*np.empty((len(_CellList.names()), 0), np.int64))]

    def __len__(self) -> int:
        return self._end_step - self.first_step

    def add(self, kernels: Kernels, gaps: Gaps, step: Array) -> None:
        """Add one window's kernels to their cells. Those of closed steps are ignored."""
        new = _CellList(
            n_kernels=np.ones(len(step), np.int64),
            content=kernels.content,
            bytes=kernels.bytes,
            own_ns=gaps.own_ns,
            uncalled_ns=gaps.uncalled_ns,
            waiting_ns=kernels.waiting_ns,
            transfer_ns=kernels.transfer_ns,
            end_ns=kernels.end_ns,
            first_call_ns=kernels.call_ns,
            last_call_ns=kernels.last_call_ns,
            first_start_ns=kernels.start_ns - gaps.idle_ns,
            label=kernels.label,
            worker=kernels.worker,
            step=step,
        )
        new = new.take((step >= self.first_step) & ~kernels.has(Flag.LEFT_OUT))
        if len(new) == 0:
            return
        new = new.merged()
        if len(self) == 0:
            self.first_step = int(new.step.min())
        self._end_step = max(self._end_step, int(new.step.max()) + 1)
        # Each worker's first new cell may continue an older one, so it moves to the older cells.
        first = groups.run_starts(new.worker)
        self._parts = [_joined([*self._open_parts(), new.take(first)]), new]
        new.n_kernels[first] = 0  # This marks the moved cells as absent from `new`.

    def _open_parts(self) -> list[_CellList]:
        return [part.take(part.is_present & (part.step >= self.first_step)) for part in self._parts]

    def peek(self, n_complete: Array) -> EndedSteps:
        """Return the steps that have ended. Each worker has completed `n_complete` of them."""
        return EndedSteps(self._parts, n_complete)

    def close(self, n_steps: int, n_complete: Array) -> EndedSteps:
        """Return the oldest steps as `peek` does, and forget them."""
        self.first_step += n_steps
        closed = self.peek(np.minimum(n_complete, self.first_step))
        self._parts = self._open_parts()
        return closed
