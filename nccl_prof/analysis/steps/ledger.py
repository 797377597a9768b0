"""Adds up each rank's kernels by step, and keeps those sums in bounded memory."""

from dataclasses import dataclass, replace

import numpy as np

from nccl_prof.analysis.steps.kernels import Flag, Kernels, mixed
from nccl_prof.analysis.steps.own_time import Gaps
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Table, joined, rows_of

# A *cell* is one rank's part in one step. The ledger keeps about this many, within these limits on
# the number of steps.
_MAX_CELLS = 250_000
_MIN_STEPS_KEPT, _MAX_STEPS_KEPT = 48, 4000
# The durations of this many of the latest steps are kept, however few of their cells are.
_MAX_STEP_TIMES = 1_000_000
# A step that is longer than usual by this share is twice as likely to be kept.
_SHARE_THAT_DOUBLES_PRIORITY = 0.25


@dataclass(frozen=True)
class Cells(Table):
    """Has a row for each step, and a column for each worker. A cell with no kernels is all 0."""

    n_kernels: Array
    content: Array  # This is equal in cells that have the same kinds of kernel.
    bytes: Array
    own_ns: Array
    uncalled_ns: Array
    waiting_ns: Array
    transfer_ns: Array
    end_ns: Array
    first_call_ns: Array
    last_call_ns: Array
    first_start_ns: Array  # This is where the cell begins: the end of the step before it.
    label: Array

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


class OpenSteps:
    """Sums up kernels into the cells of steps that may not be complete yet."""

    def __init__(self, n_workers: int) -> None:
        self.first_step, self._n_workers = 0, n_workers
        self._cells = Cells.zeros(0, n_workers)

    def __len__(self) -> int:
        return len(self._cells)

    def add(self, kernels: Kernels, gaps: Gaps, step: Array) -> None:
        is_open = (step >= self.first_step) & ~kernels.has(Flag.LEFT_OUT)
        if not is_open.all():
            kernels, gaps, step = kernels.take(is_open), gaps.take(is_open), step[is_open]
        if len(step) == 0:
            return
        if len(self) == 0:
            self.first_step = int(step.min())
        if (n_more := int(step.max()) + 1 - self.first_step - len(self)) > 0:
            self._cells = Cells.concat([self._cells, Cells.zeros(n_more, self._n_workers)])
        cells = Cells(*(column.reshape(-1) for column in vars(self._cells).values()))
        cell = (step - self.first_step) * self._n_workers + kernels.worker

        first = groups.run_starts(cell)
        cells.last_call_ns[cell[first]] = kernels.last_call_ns[np.append(first[1:], len(cell)) - 1]
        new = first[cells.n_kernels[cell[first]] == 0]
        cells.first_call_ns[cell[new]], cells.label[cell[new]] = (
            kernels.call_ns[new],
            kernels.label[new],
        )
        cells.first_start_ns[cell[new]] = kernels.start_ns[new] - gaps.own_ns[new]
        cells.end_ns[cell[new]] = kernels.end_ns[new]
        np.maximum(
            cells.end_ns, groups.group_max(kernels.end_ns, cell, len(cells)), out=cells.end_ns
        )
        sums = vars(gaps) | {
            "content": kernels.content,
            "bytes": kernels.bytes,
            "waiting_ns": kernels.waiting_ns,
            "transfer_ns": kernels.end_ns - kernels.start_ns - kernels.waiting_ns,
        }
        for name, values in sums.items():
            getattr(cells, name)[:] += groups.group_sum(values, cell, len(cells))
        cells.n_kernels[:] += groups.group_count(cell, len(cells))

    def peek(self, n_complete: Array) -> tuple[Cells, StepTimes]:
        """Return the steps that some worker has completed. Incomplete cells are left empty."""
        step = np.arange(self.first_step, self.first_step + len(self))
        is_complete = (step[:, None] < n_complete) & self._cells.is_present
        rows = np.flatnonzero(is_complete.any(axis=1))
        cells, step = self._cells.rows(rows), step[rows]
        if not (is_complete := is_complete[rows]).all():
            cells = Cells(*(column * is_complete for column in vars(cells).values()))
        label = cells.median(cells.label)
        start_ns = cells.median(cells.first_start_ns)
        duration_ns = cells.median(cells.end_ns - cells.first_start_ns)
        return cells, StepTimes(
            step, np.where(label == UNKNOWN, step, label), start_ns, duration_ns
        )

    def close(self, n_steps: int, n_complete: Array) -> tuple[Cells, StepTimes]:
        """Return the oldest steps as `peek` does, and forget them."""
        closed = self.peek(np.minimum(n_complete, self.first_step + n_steps))
        self._cells = self._cells.rows(np.arange(n_steps, len(self)))
        self.first_step += n_steps
        return closed


@dataclass(frozen=True)
class Ledger:
    """Holds every step's cells, or a sample of the steps if there are too many.

    It is a priority sample (Duffield, Lund and Thorup, 2007). Long steps are more likely to be
    kept, so that no long stall is missed, and each kept step has a weight that undoes that bias.
    """

    cells: Cells
    times: StepTimes  # These and the next two have a row for each row of `cells`.
    importance: Array
    priority: Array
    threshold: float  # Steps with a priority up to this have been dropped.
    all_times: list[StepTimes]  # These are not sampled.
    n_steps: int
    total_ns: int

    @classmethod
    def empty(cls, n_workers: int) -> "Ledger":
        times, none = StepTimes(*np.empty((4, 0), np.int64)), np.empty(0)
        return cls(Cells.zeros(0, n_workers), times, none, none, 0, [times], 0, 0)

    @property
    def weight(self) -> Array:
        """Return how many of the job's steps each kept step stands for."""
        return np.maximum(self.threshold / self.importance, 1)

    def plus(self, cells: Cells, times: StepTimes) -> "Ledger":
        if len(times) == 0:
            return self
        usual_ns = max(float(np.median(times.duration_ns)), 1)
        importance = 1 + (times.duration_ns / usual_ns - 1).clip(0) / _SHARE_THAT_DOUBLES_PRIORITY
        luck = (mixed(times.step + 1) + 1) / 2**40
        rows = np.flatnonzero(importance / luck > self.threshold)
        all_times = [*self.all_times, times]
        while sum(map(len, all_times[1:])) >= _MAX_STEP_TIMES:
            del all_times[0]
        return Ledger(
            Cells(**joined([vars(self.cells), vars(cells.rows(rows))])),
            StepTimes.concat([self.times, times.take(rows)]),
            np.append(self.importance, importance[rows]),
            np.append(self.priority, (importance / luck)[rows]),
            self.threshold,
            all_times,
            self.n_steps + len(times),
            self.total_ns + int(times.duration_ns.sum()),
        )._thinned()

    def _thinned(self) -> "Ledger":
        n_workers = self.cells.n_kernels.shape[1]
        n_kept = min(max(_MAX_CELLS // n_workers, _MIN_STEPS_KEPT), _MAX_STEPS_KEPT)
        if len(self.times) <= n_kept:
            return self
        threshold = float(np.sort(self.priority)[-n_kept - 1])
        rows = np.flatnonzero(self.priority > threshold)
        return replace(
            self,
            cells=self.cells.rows(rows),
            times=self.times.take(rows),
            importance=self.importance[rows],
            priority=self.priority[rows],
            threshold=threshold,
        )
