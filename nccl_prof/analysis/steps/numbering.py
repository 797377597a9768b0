"""Gives each kernel the number of its step, one window after another.

Steps are numbered from 0 in their order, whatever their labels are. Start-up calls get -1.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from nccl_prof.analysis.steps.kernels import Kernels
from nccl_prof.analysis.steps.pattern import StepPattern
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array


class Numbering(Protocol):
    # For each worker, the steps with lower numbers are known to be complete.
    n_complete: Array

    def number(self, kernels: Kernels) -> Array:
        """Return each kernel's step. Within a worker, the numbers never fall."""


def _count_events(worker: Array, together: Array, n_seen: Array) -> Array:
    """Count each worker's events from 0, and add them to `n_seen`.

    Events with the same value of `together` are one collective, and so must get the same count. A
    worker that has lost some records therefore catches up with the others.
    """
    count: Array = n_seen[worker] + groups.ordinals(worker)
    behind = groups.group_max(count, together)[together] - count
    if behind.any():
        count += groups.running_max(behind, worker)
    last = groups.run_ends(worker)
    n_seen[worker[last]] = count[last] + 1
    return count


def _filled(kernels: Kernels, rows: Array, steps: Array, current: Array) -> Array:
    """Begin these steps at these rows, and carry each worker's step forward from `current`."""
    step = current[kernels.worker]
    step[rows] = steps
    step = groups.running_max(step, kernels.worker)
    last = groups.run_ends(kernels.worker)
    current[kernels.worker[last]] = step[last]
    return step


def shared_labels(kernels: Kernels) -> Array:
    """Return the kernels' labels. A rank that sets none gets those of the ranks that it meets."""
    if (kernels.label != UNKNOWN).all():
        return kernels.label
    collective = groups.factorize(kernels.collective)
    label = groups.group_max(kernels.label, collective)[collective]
    return np.where((kernels.label != UNKNOWN) | (label == groups.LOWEST), kernels.label, label)


class ByLabels:
    """Begins a step wherever a worker's label changes."""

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
        steps = _count_events(kernels.worker[rows], together, self.n_complete)
        return _filled(kernels, rows, steps, self._step)


class ByPattern:
    """Ends each worker's steps where its pattern says."""

    def __init__(self, patterns: Sequence[StepPattern], pattern_of_worker: Array) -> None:
        n_workers, self._pattern = len(pattern_of_worker), pattern_of_worker
        self._of_worker = {
            name: np.array([getattr(each, name) for each in patterns])[pattern_of_worker]
            for name in vars(patterns[0])
        }
        self.n_complete = np.zeros(n_workers, np.int64)
        self._n_kernels, self._n_anchors, self._step = np.zeros((3, n_workers), np.int64)
        # The step `n_complete` of each worker begins at this kernel, which may not have come yet.
        self._next_step, self._next_kernel = np.zeros((2, n_workers), np.int64)

    def skip(self, n_kernels: Array, n_anchors: Array) -> None:
        """Go on as if each worker had already made so many calls."""
        self._n_kernels += n_kernels
        self._n_anchors += n_anchors
        self._step += self._steps_ended(np.arange(len(n_anchors)), n_anchors - 1)

    def anchors(self, kernels: Kernels) -> Array:
        rows = np.flatnonzero(kernels.kind == self._of_worker["kind"][kernels.worker])
        worker, size = kernels.worker[rows], kernels.bytes[rows]
        low, high = self._of_worker["min_bytes"][worker], self._of_worker["max_bytes"][worker]
        anchors: Array = rows[(size >= low) & (size <= high)]
        return anchors

    def _steps_ended(self, worker: Array, anchor: Array) -> Array:
        since_first = anchor - self._of_worker["first_last_anchor"][worker]
        n_steps: Array = since_first // self._of_worker["anchors_per_step"][worker] + 1
        return n_steps.clip(0)

    def number(self, kernels: Kernels) -> Array:
        n_new = groups.group_count(kernels.worker, len(self._step))
        # This turns the count of a worker's kernels into a row of this window.
        to_row = n_new.cumsum() - n_new - self._n_kernels
        anchors = self.anchors(kernels)
        worker = kernels.worker[anchors]
        together = groups.factorize(kernels.collective[anchors], self._pattern[worker])
        steps = self._steps_ended(worker, _count_events(worker, together, self._n_anchors))
        rows = anchors + 1 + self._of_worker["n_trailing"][worker]

        waiting = np.flatnonzero(self._next_kernel >= self._n_kernels)
        rows = np.append(self._next_kernel[waiting] + to_row[waiting], rows)
        worker, steps = np.append(waiting, worker), np.append(self._next_step[waiting], steps)
        self._next_step[worker], self._next_kernel[worker] = steps, rows - to_row[worker]
        end = n_new.cumsum()[worker]
        is_ended = rows <= end
        self.n_complete[worker[is_ended]] = steps[is_ended]
        step = _filled(kernels, rows[rows < end], steps[rows < end], self._step)
        if (self._n_kernels < self._of_worker["n_start_up"]).any():
            first_row = self._of_worker["n_start_up"] + to_row
            step[np.arange(len(step)) < first_row[kernels.worker]] = -1
        self._n_kernels += n_new
        return step


class ByIntervals:
    """Cuts a job that has no steps into intervals, in which each worker has about one kernel."""

    def __init__(self, n_workers: int) -> None:
        self.n_complete = np.zeros(n_workers, np.int64)

    def number(self, kernels: Kernels) -> Array:
        collective = groups.factorize(kernels.collective)
        order = np.argsort(groups.group_max(kernels.end_ns, collective), kind="stable")
        sizes = groups.group_count(collective)[order]
        interval = np.empty(len(order), np.int64)
        interval[order] = groups.factorize((sizes.cumsum() - sizes) // len(self.n_complete))
        step: Array = groups.running_max(interval[collective], kernels.worker) + self.n_complete[0]
        self.n_complete[:] = step.max() + 1
        return step
