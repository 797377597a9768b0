"""Tells which step an operation belongs to, in a job that has no labels.

A *label* is a step number that the job itself set. Without labels, an operation belongs to the
inferred step between whose first and last call it was made. A *worker* is one rank of the job.
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, first_known


@dataclass(frozen=True)
class StepCalls:
    """Has a row for each rank's step, sorted by worker and then by time."""

    worker: Array
    step: Array
    first_call_ns: Array
    last_call_ns: Array

    def steps_of(self, window: Window) -> Array:
        """Return each operation's step, or UNKNOWN."""
        call_ns = first_known(window.ops.call_ns, window.ops.start_ns)
        steps, workers = np.full(len(window), UNKNOWN), np.arange(window.index.n_workers + 1)
        # Both tables are sorted by worker. These give the row at which each worker's rows begin.
        op_edges = np.searchsorted(window.worker, workers)
        step_edges = np.searchsorted(self.worker, workers)
        for worker in np.flatnonzero((np.diff(op_edges) > 0) & (np.diff(step_edges) > 0)).tolist():
            ops, first = slice(op_edges[worker], op_edges[worker + 1]), step_edges[worker]
            begun_ns = self.first_call_ns[first : step_edges[worker + 1]]
            at = first + np.searchsorted(begun_ns, call_ns[ops], "right") - 1
            is_inside = (at >= first) & (call_ns[ops] <= self.last_call_ns[at])
            steps[ops] = np.where(is_inside, self.step[at], UNKNOWN)
        return steps

    def calls_between(self, first_step: int, last_step: int) -> tuple[list[int], list[int]]:
        """Return the times of each worker's first and last calls in a range of steps."""
        rows = np.flatnonzero((self.step >= first_step) & (self.step <= last_step))
        worker, size = self.worker[rows], groups.n_groups(self.worker)
        first_ns = groups.group_min(self.first_call_ns[rows], worker, size)
        return first_ns.tolist(), groups.group_max(self.last_call_ns[rows], worker, size).tolist()
