"""Sums up each rank's part in each collective.

A *part* is usually one operation. In an all-to-all, a Gather or a Scatter, it is all of the rank's
sends and receives. Operations of the copy engine have no times, and so no part.

A *window* holds all ranks' operations for a stretch of the job.
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof.pipeline.matching import Pattern
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Table, first_known
from nccl_prof.reader.tables import State


@dataclass(frozen=True)
class Parts(Table):
    """Has a row for each part, in the order of the window's rows."""

    row: Array  # The row of its first timed operation, or else of its first.
    call_ns: Array
    start_ns: Array
    end_ns: Array  # This is UNKNOWN unless all of its operations have finished.


def unknown_if_empty(values: Array) -> Array:
    """Replace the minimum or maximum of a group that has no known value with UNKNOWN."""
    return np.where(np.abs(values) == groups.HIGHEST, UNKNOWN, values)


def parts_of(window: Window) -> Parts:
    ops = window.ops
    call_ns = first_known(ops.call_ns, ops.start_ns)
    parts = Parts(np.arange(len(ops)), call_ns, ops.start_ns, window.end_ns)
    # In the patterns up to PAIR, each operation is a part. In the others, several are merged below.
    is_kept = window.pattern <= Pattern.PAIR
    rows = np.flatnonzero(~is_kept)
    if window.shapes.flag("is_copy_engine").any():
        is_kept &= ~window.shapes.flag("is_copy_engine")[window.shape]
    if len(rows):
        part = groups.factorize(window.worker[rows], window.collective[rows])
        first_timed = groups.group_min(np.where(ops.duration_ns[rows] >= 0, rows, UNKNOWN), part)
        first = np.where(first_timed == groups.HIGHEST, groups.group_min(rows, part), first_timed)
        is_unfinished = groups.group_any(ops.state[rows] >= State.RUNNING, part)
        end_ns = unknown_if_empty(groups.group_max(window.end_ns[rows], part))
        parts = Parts(parts.row, parts.call_ns.copy(), parts.start_ns.copy(), parts.end_ns.copy())
        parts.call_ns[first] = unknown_if_empty(groups.group_min(call_ns[rows], part))
        parts.start_ns[first] = unknown_if_empty(groups.group_min(ops.start_ns[rows], part))
        parts.end_ns[first] = np.where(is_unfinished, UNKNOWN, end_ns)
        is_kept[first] = True
    return parts.take(is_kept)
