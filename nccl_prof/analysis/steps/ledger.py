"""Keeps a job's steps in bounded memory, by sampling them once there are too many.

A *cell* holds the sums for one rank in one step. A step's *importance* grows with its duration. Its
*priority* is its importance divided by a pseudo-random number between 0 and 1. The sample has the
steps with the highest priorities.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nccl_prof.analysis.steps.cells import Cells, EndedSteps, StepTimes
from nccl_prof.analysis.steps.kernels import mixed
from nccl_prof.reader.columns import Array

# The ledger keeps about this many cells, within these limits on the number of steps.
MAX_CELLS = 250_000
# A running job is judged again and again, so it keeps fewer.
MAX_LIVE_CELLS = 50_000
_MIN_STEPS_KEPT, _MAX_STEPS_KEPT = 48, 4000
# Steps that have left the sample are dropped once this many times its size are stored.
_MAX_STORED_SHARE = 1.3
# The durations of this many of the latest steps are kept, however few of their cells are.
_MAX_STEP_TIMES = 1_000_000
# A step that is longer than usual by this share is twice as likely to be kept.
_SHARE_THAT_DOUBLES_PRIORITY = 0.25


@dataclass(frozen=True)
class _Sample:
    """Has a row for each of some steps."""

    cells: Cells
    times: StepTimes
    importance: Array
    priority: Array


@dataclass(frozen=True)
class Ledger:
    """Holds every step's cells, or a sample of the steps if there are too many.

    It is a priority sample (Duffield, Lund and Thorup, 2007). Long steps are more likely to be
    kept, so that no long stall is missed, and each kept step has a weight that undoes that bias.
    """

    n_workers: int
    max_steps: int
    threshold: float  # Steps with a priority up to this are not in the sample.
    samples: list[_Sample]  # These may still hold such steps, since dropping them means a copy.
    all_times: list[StepTimes]  # These are not sampled.
    n_steps: int

    @classmethod
    def empty(cls, n_workers: int, max_cells: int) -> "Ledger":
        max_steps = min(max(max_cells // n_workers, _MIN_STEPS_KEPT), _MAX_STEPS_KEPT)
        times, none = StepTimes(*np.empty((4, 0), np.int64)), np.empty(0)
        no_steps = _Sample(Cells.zeros(0, n_workers), times, none, none)
        return cls(n_workers, max_steps, 0, [no_steps], [times], 0)

    @cached_property
    def _kept(self) -> _Sample:
        """Join the stored steps whose priority is above the threshold."""
        priority = np.concatenate([each.priority for each in self.samples])
        is_kept = priority > self.threshold
        cells, first = Cells.zeros(int(is_kept.sum()), self.n_workers), 0
        for sample in self.samples:
            rows = np.flatnonzero(sample.priority > self.threshold)
            for name, column in vars(cells).items():
                # With the default mode, NumPy would copy the rows twice.
                getattr(sample.cells, name).take(rows, 0, column[first : first + len(rows)], "clip")
            first += len(rows)
        return _Sample(
            cells,
            StepTimes.concat([each.times for each in self.samples]).take(is_kept),
            np.concatenate([each.importance for each in self.samples])[is_kept],
            priority[is_kept],
        )

    @property
    def cells(self) -> Cells:
        return self._kept.cells

    @property
    def times(self) -> StepTimes:
        return self._kept.times

    @property
    def weight(self) -> Array:
        """Return how many of the job's steps each kept step stands for."""
        return np.maximum(self.threshold / self._kept.importance, 1)

    def plus(self, ended: EndedSteps, n_sure: int = 0) -> "Ledger":
        """Add some steps, of which the last `n_sure` are certain to be in the sample."""
        if len(times := ended.times) == 0:
            return self
        usual_ns = max(float(np.median(times.duration_ns)), 1)
        importance = 1 + (times.duration_ns / usual_ns - 1).clip(0) / _SHARE_THAT_DOUBLES_PRIORITY
        importance[max(len(times) - n_sure, 0) :] = np.inf
        # The hash has 40 bits, so this lies in (0, 1]. A step always gets the same number.
        uniform = (mixed(times.step + 1) + 1) / 2**40
        priority, threshold = importance / uniform, self.threshold
        stored = np.concatenate([each.priority for each in self.samples])
        if len(stored) + len(times) > self.max_steps:
            threshold = max(threshold, np.sort(np.append(stored, priority))[-self.max_steps - 1])
        rows = np.flatnonzero(priority > threshold)
        new = _Sample(ended.cells(rows), times.take(rows), importance[rows], priority[rows])
        old = [self._kept] if len(stored) > _MAX_STORED_SHARE * self.max_steps else self.samples
        all_times = [*self.all_times, times]
        while sum(map(len, all_times[1:])) >= _MAX_STEP_TIMES:
            del all_times[0]
        samples = [*old, new] if len(rows) else old
        n_steps = self.n_steps + len(times)
        return Ledger(self.n_workers, self.max_steps, threshold, samples, all_times, n_steps)
