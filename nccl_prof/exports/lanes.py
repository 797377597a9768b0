"""Puts spans that overlap on separate lanes of a timeline, for drawing.

A *span* is an interval of time. A *track* is one row of the timeline, such as a rank's. It is
divided into as many *lanes* as it needs, so that no span is drawn over another.
"""

import heapq

import numpy as np

from nccl_prof.reader.columns import Array
from nccl_prof.reader.groups import run_starts


def _pack(starts: list[int], ends: list[int]) -> list[int]:
    """Give each span of one track the lowest free lane. The spans are sorted by their start."""
    busy: list[tuple[int, int]] = []  # A heap of (end, lane).
    free: list[int] = []
    lanes = []
    for start, end in zip(starts, ends, strict=True):
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lanes.append(heapq.heappop(free) if free else len(busy))
        heapq.heappush(busy, (end, lanes[-1]))
    return lanes


def lanes_of(track: Array, start: Array, end: Array) -> Array:
    """Return, for each span, the lowest lane of its track that is free when it starts."""
    order = np.lexsort((start, track))
    track, start, end = track[order], start[order], end[order]
    edges = np.append(run_starts(track), len(track))
    overlaps = np.flatnonzero((start[1:] < end[:-1]) & (track[1:] == track[:-1]))
    lanes = np.zeros(len(track), np.int64)
    # Only the tracks that have an overlap are packed. The others stay in lane 0.
    for index in np.unique(np.searchsorted(edges, overlaps, "right") - 1):
        own = slice(edges[index], edges[index + 1])
        lanes[order[own]] = _pack(start[own].tolist(), end[own].tolist())
    return lanes
