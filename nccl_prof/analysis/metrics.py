"""Keeps a job's running totals, for a monitoring system.

An *accumulator* reads the trace in *windows*, which hold all ranks' operations for a stretch of the
job: `summarise` reduces one window, and `add` takes in the result.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nccl_prof.analysis.filters import Condition
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array

# A series is the totals of one function on one family of communicators (see `family_of`). Any
# beyond this many are counted together, as OTHER.
MAX_SERIES = 64
OTHER = "other"
# The upper bounds of a histogram's buckets: 10 µs to 100 s.
BOUNDS_NS = [factor * 10**power for power in range(4, 11) for factor in (1, 2, 5)] + [10**11]
# A communicator with no name gets one from its ranks, such as "r0-7".
_GENERATED_NAME = re.compile(r"r\d[\d,./~a-f-]*")
# Communicators that share a name are told apart by a suffix, such as ":r0-7" or "#2".
_NAME_SUFFIX = re.compile(r"(:(world|r\d[\d,./~a-f-]*))?(#\d+)?$")


@dataclass
class Histogram:
    counts: Array = field(default_factory=lambda: np.zeros(len(BOUNDS_NS) + 1, np.int64))
    total_ns: int = 0

    def add(self, other: "Histogram") -> None:
        self.counts = self.counts + other.counts
        self.total_ns += other.total_ns


@dataclass
class Series:
    n_ops: int = 0
    n_bytes: int = 0
    waiting_ns: int = 0  # The time from each operation's start until the last rank started.
    latency: Histogram = field(default_factory=Histogram)
    # How long after the first rank of its collective each operation started.
    lateness: Histogram = field(default_factory=Histogram)


def family_of(name: str, n_ranks: int) -> str:
    """Return the name under which a communicator is counted.

    Communicators that share a name are counted together, and so are unnamed ones of one size.
    """
    family = _NAME_SUFFIX.sub("", name)
    return f"{n_ranks}-rank" if _GENERATED_NAME.fullmatch(family) else family


def _histograms(times_ns: Array, group: Array, n_groups: int) -> list[Histogram]:
    is_known, width = times_ns != UNKNOWN, len(BOUNDS_NS) + 1
    times_ns, group = times_ns[is_known], group[is_known]
    cell = group * width + np.searchsorted(BOUNDS_NS, times_ns)
    counts = np.bincount(cell, minlength=n_groups * width).reshape(-1, width)
    return list(map(Histogram, counts, groups.group_sum(times_ns, group, n_groups).tolist()))


_Key = tuple[str, str]  # A family of communicators, and a function.


class Metrics:
    """Accumulates a `Series` for each family of communicators and each function."""

    def __init__(self, only: Condition) -> None:
        self.only = only
        self.series: dict[_Key, Series] = defaultdict(Series)

    def summarise(self, window: Window, is_new: Array | bool = True) -> list[tuple[_Key, Series]]:
        """Count the operations that have ended, of those that are chosen and new."""
        ops, index, funcs = window.ops, window.index, window.shapes.funcs
        rows = np.flatnonzero(self.only.mask(window) & ops.has_ended & is_new)
        families = list(map(family_of, index.comm_name, index.comm_size))
        first_of_family = {family: comm for comm, family in reversed(list(enumerate(families)))}
        comm = np.array([first_of_family[each] for each in families], np.int64)[window.comm[rows]]
        func = window.shapes.func[window.shape[rows]]
        group = groups.factorize(comm, func)
        first = groups.first_rows(group)
        keys = [(families[comm[row]], funcs[func[row]] or "Unknown") for row in first]
        series = map(
            Series,
            groups.group_count(group).tolist(),
            groups.group_sum(ops.bytes[rows].clip(0), group).tolist(),
            groups.group_sum(window.waiting_ns[rows].clip(0), group).tolist(),
            _histograms(ops.duration_ns[rows], group, len(keys)),
            _histograms(window.lateness_ns[rows], group, len(keys)),
        )
        return list(zip(keys, series, strict=True))

    def add(self, summary: list[tuple[_Key, Series]]) -> None:
        for key, new in summary:
            has_room = key in self.series or len(self.series) < MAX_SERIES
            series = self.series[key if has_room else (OTHER, OTHER)]
            series.n_ops += new.n_ops
            series.n_bytes += new.n_bytes
            series.waiting_ns += new.waiting_ns
            series.latency.add(new.latency)
            series.lateness.add(new.lateness)

    def to_json(self) -> list[Any]:
        """Return the totals as plain lists, in the form that `add_json` takes."""
        return [
            [key, each.n_ops, each.n_bytes, each.waiting_ns, histograms]
            for key, each in self.series.items()
            for histograms in [
                [(h.counts.tolist(), h.total_ns) for h in (each.latency, each.lateness)]
            ]
        ]

    def add_json(self, rows: list[Any]) -> None:
        for (comm, op), n_ops, n_bytes, waiting_ns, histograms in rows:
            latency, lateness = (Histogram(np.array(n, np.int64), ns) for n, ns in histograms)
            self.add([((comm, op), Series(n_ops, n_bytes, waiting_ns, latency, lateness))])
