"""Adds up each rank's kernels by step. One rank's part in one step is called a *cell*."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nccl_prof.analysis.steps.kernels import Flag, Kernels
from nccl_prof.analysis.steps.own_time import Gaps
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Table, rows_of
from nccl_prof.reader.tables import Runs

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

    def __init__(self, rows: _CellList, is_complete: Array, n_workers: int) -> None:
        self._rows, self._n_workers = rows, n_workers
        # Each row's step is counted from 1 here. The incomplete cells are in group 0.
        self._before_first = int(rows.step.min()) - 1 if len(rows) else 0
        self._group = (rows.step - self._before_first) * is_complete

    @cached_property
    def times(self) -> StepTimes:
        """Return the medians over the workers."""
        rows, group = self._rows, self._group
        used = 1 + np.flatnonzero(groups.group_count(group)[1:])

        def medians(values: Array) -> Array:
            found: Array = groups.lower_median(values, group)[used]
            return found

        step = number = used + self._before_first
        if rows.label.max(initial=UNKNOWN) != UNKNOWN:
            label = medians(rows.label)
            number = np.where(label == UNKNOWN, step, label)
        start_ns = rows.first_start_ns
        return StepTimes(step, number, medians(start_ns), medians(rows.end_ns - start_ns))

    def cells(self, which: Array | slice = slice(None)) -> Cells:
        """Return the cells of these rows of `times`."""
        wanted, rows = self.times.step[which] - self._before_first, self._rows
        place_of_group = np.full(groups.n_groups(self._group), -1, np.int32)
        place_of_group[wanted] = np.arange(len(wanted))
        place = place_of_group.take(self._group)
        chosen = np.flatnonzero(place >= 0)
        row = np.full((len(wanted), self._n_workers), -1)
        row[place[chosen], rows.worker[chosen]] = chosen
        columns = [getattr(rows, name).take(row) for name in Cells.names()]
        if (is_missing := row < 0).any():
            for column in columns:
                column[is_missing] = 0
        return Cells(*columns)


class OpenSteps:
    """Sums up kernels into the cells of steps that may not be complete yet."""

    def __init__(self, n_workers: int) -> None:
        self.first_step, self._end_step, self._n_workers = 0, 0, n_workers
        self._rows = _CellList(*np.empty((len(_CellList.names()), 0), np.int64))

    def __len__(self) -> int:
        return self._end_step - self.first_step

    def add(self, kernels: Kernels, gaps: Gaps, step: Array) -> None:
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
        parts = [self._rows, new]
        if len(self) == 0:
            self.first_step = int(new.step.min())
        self._end_step = max(self._end_step, int(new.step.max()) + 1)
        self._rows = Runs.sorting([each.worker for each in parts]).join(parts).merged()

    def peek(self, n_complete: Array) -> EndedSteps:
        """Return the steps that have ended. Each worker has completed `n_complete` of them."""
        rows = self._rows
        return EndedSteps(rows, rows.step < n_complete[rows.worker], self._n_workers)

    def close(self, n_steps: int, n_complete: Array) -> EndedSteps:
        """Return the oldest steps as `peek` does, and forget them."""
        self.first_step += n_steps
        closed = self.peek(np.minimum(n_complete, self.first_step))
        self._rows = self._rows.take(self._rows.step >= self.first_step)
        return closed
