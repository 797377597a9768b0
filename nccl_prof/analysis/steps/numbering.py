"""Gives each kernel the number of its step, one window after another.

Steps are numbered from 0 in their order, whatever their labels are. Start-up calls get -1.

A *label* is a step number that the job itself set. A *worker* is one rank of the job. In a job with
no labels, steps are found by counting certain kernels, the *anchors* (see `pattern`).
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from nccl_prof.analysis.steps.kernels import Kernels
from nccl_prof.analysis.steps.pattern import StepPattern
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array


class Numbering(Protocol):
    """Numbers the steps. It must be given the windows in their order."""

    # For each worker, the steps with lower numbers are known to be complete.
    n_complete: Array

    def number(self, kernels: Kernels) -> Array:
        """Return each kernel's step. Within a worker, the numbers never fall."""


def _count_events(n_new: Array, together: Array, n_seen: Array) -> Array:
    """Count each worker's events from 0, and add them to `n_seen`.

    Each worker has `n_new` events, and `together` has a value for each, worker by worker. Events
    with the same value are one collective, and so must get the same count. A worker that has lost
    some records therefore catches up with the others.
    """
    count = groups.expand_ranges(n_seen, n_new)
    highest = groups.group_max(count, together).take(together)
    if (highest != count).any():
        count += groups.running_max(highest - count, np.arange(len(n_new)).repeat(n_new))
    n_seen[n_new > 0] = count[_last_rows(n_new)] + 1
    return count


def _last_rows(n_rows: Array) -> Array:
    """Return the last row of each worker that has any. The rows are sorted by worker."""
    last: Array = n_rows.cumsum()[n_rows > 0] - 1
    return last


def _rows_per_worker(worker: Array, n_workers: int) -> Array:
    return np.diff(worker.searchsorted(np.arange(n_workers + 1)))


def _carried_forward(step: Array, worker: Array, current: Array) -> Array:
    """Let each step last until the next begins, and store each worker's last one in `current`."""
    step, n_rows = groups.running_max(step, worker), _rows_per_worker(worker, len(current))
    current[n_rows > 0] = step[_last_rows(n_rows)]
    return step


def shared_labels(kernels: Kernels) -> Array:
    """Return the kernels' labels. A rank that sets none gets those of the ranks that it meets."""
    if (kernels.label != UNKNOWN).all():
        return kernels.label
    collective = groups.factorize(kernels.collective)
    label = groups.group_max(kernels.label, collective)[collective]
    return np.where((kernels.label != UNKNOWN) | (label == groups.LOWEST), kernels.label, label)


class ByLabels:
    """Begins a step wherever a worker's label changes.

    A step counts in `n_complete` as soon as it has begun.
    """

    def __init__(self, n_workers: int) -> None:
        self.n_complete = np.zeros(n_workers, np.int64)
        self._label, self._step = np.full(n_workers, UNKNOWN), np.full(n_workers, -1)

    def number(self, kernels: Kernels) -> Array:
        rows = np.flatnonzero(kernels.label != UNKNOWN)
        worker, label = kernels.worker[rows], kernels.label[rows]
        before = np.where(groups.begins_run(worker), self._label[worker], np.roll(label, 1))
        self._label[worker] = label
        rows = rows[label != before]
        together = groups.factorize(kernels.collective[rows])
        step = self._step[kernels.worker]
        n_changes = _rows_per_worker(kernels.worker[rows], len(self._step))
        step[rows] = _count_events(n_changes, together, self.n_complete)
        return _carried_forward(step, kernels.worker, self._step)


class ByPattern:
    """Ends each worker's steps where its pattern says."""

    def __init__(self, patterns: Sequence[StepPattern], pattern_of_worker: Array) -> None:
        n_workers, self._pattern = len(pattern_of_worker), pattern_of_worker.astype(np.int32)
        self._of_worker = {
            name: np.array([getattr(each, name) for each in patterns])[pattern_of_worker]
            for name in vars(patterns[0])
        }
        self.n_complete = np.zeros(n_workers, np.int64)
        self._n_kernels, self._n_anchors, self._step = np.zeros((3, n_workers), np.int64)
        # Each worker's step `_next_step` begins at its kernel `_next_kernel`, which may not have
        # come yet. Kernels are counted from the worker's first.
        self._next_step, self._next_kernel = np.zeros((2, n_workers), np.int64)

    def skip(self, n_kernels: Array, n_anchors: Array) -> None:
        """Go on as if each worker had already had this many kernels and anchors."""
        self._n_kernels += n_kernels
        self._n_anchors += n_anchors
        self._step += self._steps_ended(np.ones_like(n_anchors), n_anchors - 1)

    def _for_each(self, name: str, n_rows: Array) -> Array:
        """Repeat a field of each worker's pattern, once for each of its rows."""
        return self._of_worker[name].repeat(n_rows)

    def anchors(self, kernels: Kernels) -> Array:
        """Return the rows of the kernels that are anchors of their worker's pattern."""
        n_rows = _rows_per_worker(kernels.worker, len(self._step))
        is_anchor = kernels.kind == self._for_each("kind", n_rows)
        is_anchor &= kernels.bytes >= self._for_each("min_bytes", n_rows)
        return np.flatnonzero(is_anchor & (kernels.bytes <= self._for_each("max_bytes", n_rows)))

    def _steps_ended(self, n_rows: Array, anchor: Array) -> Array:
        """Return, for each anchor, how many steps have had their last anchor by then.

        `anchor` counts each worker's anchors from 0, and each worker has `n_rows` of them.
        """
        per_step, first = self._of_worker["anchors_per_step"], self._of_worker["first_last_anchor"]
        n_steps: Array = anchor + (per_step - first).repeat(n_rows)
        if (per_step > 1).any():
            n_steps //= per_step.repeat(n_rows)
        return np.maximum(n_steps, 0, out=n_steps)

    def number(self, kernels: Kernels) -> Array:
        n_new = _rows_per_worker(kernels.worker, len(self._step))
        # This turns the count of a worker's kernels into a row of this window.
        to_row, end = n_new.cumsum() - n_new - self._n_kernels, n_new.cumsum()
        anchors = self.anchors(kernels)
        n_anchors = np.diff(anchors.searchsorted(end), prepend=0)
        together = groups.factorize(
            kernels.collective.take(anchors), self._pattern.repeat(n_anchors)
        )
        steps = self._steps_ended(n_anchors, _count_events(n_anchors, together, self._n_anchors))
        # If an anchor is the last of its step, the next step begins at this row.
        rows = anchors + (1 + self._of_worker["n_trailing"]).repeat(n_anchors)

        step = np.append(self._step, 0).repeat(np.append(n_new, 1))  # The last row is a spare.
        # An anchor in an earlier window may have set a step to begin in this one.
        is_due = self._next_kernel >= self._n_kernels
        due_rows = (self._next_kernel + to_row)[is_due]
        self._begin_steps(step, is_due.astype(int), due_rows, self._next_step[is_due], end)
        self._begin_steps(step, n_anchors, rows, steps, end)
        last, has_anchor = _last_rows(n_anchors), n_anchors > 0
        self._next_step[has_anchor] = steps[last]
        self._next_kernel[has_anchor] = rows[last] - to_row[has_anchor]
        step = _carried_forward(step[:-1], kernels.worker, self._step)
        if (self._n_kernels < self._of_worker["n_start_up"]).any():
            first_row = self._of_worker["n_start_up"] + to_row
            step[np.arange(len(step)) < first_row.repeat(n_new)] = -1
        self._n_kernels += n_new
        self.n_complete[:] = np.maximum(self.n_complete, self._step)
        return step

    def _begin_steps(self, step: Array, n_rows: Array, rows: Array, new: Array, end: Array) -> None:
        """Write the numbers `new` into these rows of `step`. Each worker has `n_rows` of them.

        Those from their worker's `end` on go to the spare row. A step that begins right at that end
        has no kernel yet, but the one before it is complete.
        """
        beyond = np.flatnonzero(rows >= end.repeat(n_rows))
        worker, inside = n_rows.cumsum().searchsorted(beyond, "right"), rows.copy()
        inside[beyond] = -1
        step[inside] = new
        is_at_end = rows[beyond] == end[worker]
        self.n_complete[worker[is_at_end]] = new[beyond[is_at_end]]


class ByIntervals:
    """Cuts a job that has no steps into intervals, in which each worker has about one kernel."""

    def __init__(self, n_workers: int) -> None:
        self.n_complete = np.zeros(n_workers, np.int64)

    def number(self, kernels: Kernels) -> Array:
        collective = groups.factorize(kernels.collective)
        # Take the collectives in the order of their ends, and begin a new interval whenever they
        # have had as many kernels as there are workers.
        order = np.argsort(groups.group_max(kernels.end_ns, collective), kind="stable")
        sizes = groups.group_count(collective)[order]
        interval = np.empty(len(order), np.int64)
        interval[order] = groups.factorize((sizes.cumsum() - sizes) // len(self.n_complete))
        step: Array = groups.running_max(interval[collective], kernels.worker) + self.n_complete[0]
        self.n_complete[:] = step.max() + 1
        return step
