"""Gives shifted times back to the operations that they belong to, where the trace shows which.

On a shifted channel, NCCL reports the start and end of an earlier operation. All channels of an
operation start together. So a report whose start equals that of another operation's trusted
channels shows how many reports behind the channel is.

A *report* is one channel's start and end for one operation, and a *work* is what one channel does
for one operation.
"""

import numpy as np

from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array
from nccl_prof.reader.tables import Suspicion
from nccl_prof.reader.timing.validation import BATCH_NS


def _sources(start: Array, sibling_start: Array) -> Array:
    """Return, for each of one channel's shifted reports, the report that holds its times, or -1.

    `sibling_start` is the start of each operation's trusted channels, or HIGHEST. Where exactly one
    later report starts at that time, the distance to it is the *lag*, and that place is an
    *anchor*. A report is repaired if it is an anchor, or lies between two anchors with the same
    lag.
    """
    order = np.argsort(start, kind="stable")
    is_known = sibling_start != groups.HIGHEST
    wanted = np.where(is_known, sibling_start, 0)
    first = np.searchsorted(start[order], wanted - BATCH_NS)
    end = np.searchsorted(start[order], wanted + BATCH_NS, "right")
    at = np.arange(len(start))
    lag = order[np.minimum(first, len(start) - 1)] - at
    # Works that a kernel runs as one batch start together, so several matches prove nothing.
    anchors = np.flatnonzero(is_known & (end - first == 1) & (lag > 0))
    if len(anchors) == 0:
        return np.full(len(start), -1)
    # A shift only grows, so it is the same all the way between two places where it is the same.
    before = anchors[np.maximum(np.searchsorted(anchors, at, "right") - 1, 0)]
    after = anchors[np.minimum(np.searchsorted(anchors, at), len(anchors) - 1)]
    has_known_lag = (before <= at) & (at <= after) & (lag[before] == lag[after])
    return np.where(has_known_lag, at + lag[before], -1)


def repair(op: Array, channel: Array, start: Array, end: Array, suspicion: Array) -> Array:
    """Rewrite `start` and `end` in place, and return which reports now have the right times."""
    repaired = np.zeros(len(op), bool)
    shifted, trusted = suspicion == Suspicion.SHIFT, suspicion == Suspicion.NONE
    if not shifted.any():
        return repaired
    sibling_start = groups.group_min(start[trusted], op[trusted], groups.n_groups(op))
    for number in np.unique(channel[shifted]):
        rows = np.flatnonzero(shifted & (channel == number))
        source = _sources(start[rows], sibling_start[op[rows]])
        found = (source >= 0) & (end[rows[source]] != UNKNOWN)
        start[rows[found]], end[rows[found]] = start[rows[source[found]]], end[rows[source[found]]]
        repaired[rows[found]] = True
    return repaired
