"""Counts a job's operations by host, for the monitor's metrics.

A *family* is a set of communicators that do the same work for different ranks, such as all the
tensor-parallel groups. A *series* is one combination of Prometheus labels.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from nccl_prof.analysis.metrics import OTHER, family_of
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array

# A job has at most this many series of its own. Any further ones are counted together, as OTHER.
MAX_HOST_SERIES = 4096


class HostSeries(NamedTuple):
    host: str
    family: str
    comm: str
    op: str


class HostCounts(NamedTuple):
    n_ops: int = 0
    n_bytes: int = 0
    waiting_ns: int = 0


class HostCounters:
    def __init__(self) -> None:
        self.counts: dict[HostSeries, HostCounts] = {}
        # The bytes and the transfer time in ns since the last `take_bandwidths`, by host and
        # family. An operation's transfer time is its duration, less its wait for the last rank.
        self._recent: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0])

    def _count(self, series: HostSeries, *new: int) -> None:
        if series not in self.counts and len(self.counts) >= MAX_HOST_SERIES:
            series = HostSeries(OTHER, OTHER, OTHER, OTHER)
        old = self.counts.get(series, HostCounts())
        self.counts[series] = HostCounts(*(a + b for a, b in zip(old, new, strict=True)))

    def add(self, window: Window, is_new: Array, families: list[str]) -> None:
        """Count the operations that `is_new` marks. `families` names each communicator's family."""
        ops, index, rows = window.ops, window.index, np.flatnonzero(is_new)
        member, func = ops.member[rows], window.shapes.func[window.shape[rows]]
        group = groups.factorize(member, func)
        first_rows = groups.first_rows(group)
        size, waiting_ns = ops.bytes[rows].clip(0), window.waiting_ns[rows].clip(0)
        is_timed = (duration_ns := ops.duration_ns[rows]) != UNKNOWN
        columns = size, waiting_ns, size * is_timed, (duration_ns - waiting_ns) * is_timed
        sums = [groups.group_count(group), *(groups.group_sum(each, group) for each in columns)]
        comm_labels = list(map(family_of, index.comm_name, index.comm_size))
        for row, *counts, n_bytes, transfer_ns in np.stack([first_rows, *sums], axis=1).tolist():
            host, comm = index.host[index.worker[member[row]]], index.comm[member[row]]
            op = window.shapes.funcs[func[row]] or "Unknown"
            self._count(series := HostSeries(host, families[comm], comm_labels[comm], op), *counts)
            if series in self.counts:
                self._recent[series[:2]][0] += n_bytes
                self._recent[series[:2]][1] += transfer_ns

    def take_bandwidths(self) -> dict[tuple[str, str], float]:
        """Return the bytes a second of each host and family, since the last call."""
        recent = {key: 1e9 * size / ns for key, (size, ns) in self._recent.items() if ns > 0}
        self._recent.clear()
        return recent

    def to_json(self) -> list[Any]:
        return list(self.counts.items())

    def add_json(self, rows: list[Any]) -> None:
        for series, counts in rows:
            self._count(HostSeries(*series), *counts)
