"""Works out latency and bandwidth by communicator, operation and size.

An operation is *queued* from its call until it starts on the GPU. Its duration is split into
*waiting*, until the last rank has started, and *transfer*, which is the rest. A *size group* is the
operations of one communicator, function and size. An *accumulator* reads the trace in *windows*,
which hold all ranks' operations for a stretch of the job: `summarise` reduces one window, and `add`
takes in the result.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from nccl_base.display import displayable
from nccl_prof.analysis.distribution import Distribution, Quantiles, Values
from nccl_prof.analysis.family_latency import FamilyLatency
from nccl_prof.analysis.filters import Condition
from nccl_prof.analysis.gpu_use import MetricMeans, MetricSums, Spans, Stalls, sum_metrics
from nccl_prof.analysis.job_shape import JobShape
from nccl_prof.analysis.overview import Overview
from nccl_prof.analysis.size_groups import SizeGroup, SizeGroups, SizeTally
from nccl_prof.analysis.steps.summary import Steps
from nccl_prof.diagnosis.findings import Diagnosis
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array
from nccl_prof.reader.metadata import TraceMetadata
from nccl_prof.reader.shapes import bus_factor
from nccl_prof.reader.tables import Timing

# These are the quantiles of a duration that are reported: p50, p90, p99 and the maximum.
SHARES = (0.5, 0.9, 0.99, 1.0)
MEDIAN = (0.5,)
_TIMINGS = ("none", "gpu", "host", "mixed")


@dataclass(frozen=True)
class Latency:
    """Holds the fields that a report's rows for operations and for channels share."""

    comm: str
    func: str | None
    bytes: int | None  # The largest in the group, and `min_bytes` the smallest.
    min_bytes: int | None
    calls: int  # The total over all the ranks that the row covers.
    timed: int  # The calls that have a trusted duration.
    total_ns: int | None
    p50_ns: int | None
    p90_ns: int | None
    p99_ns: int | None
    max_ns: int | None
    queued_p50_ns: int | None
    algbw_gb_per_s: float | None
    busbw_gb_per_s: float | None
    algo: str | None
    proto: str | None
    timing: str  # The clock that gave the times: gpu, host, mixed or none.
    step: int | None  # If rows are grouped by it.
    region: str | None


@displayable
@dataclass(frozen=True)
class OperationLatency(Latency):
    waiting_share: float | None  # The share of its time that was spent waiting for the last rank.
    waiting_p50_ns: int | None
    transfer_p50_ns: int | None
    transfer_busbw_gb_per_s: float | None
    gpu_metrics: dict[str, float]  # Each one's mean over its GPU while it ran.


@displayable
@dataclass(frozen=True)
class ChannelLatency(Latency):
    rank: int | None  # The world rank, or None in a row for all ranks.
    channel: int
    suspect: int  # The calls for which NCCL reported times that cannot be trusted.
    start_skew_p50_ns: int | None  # How long after the operation's first channel it started.
    finished_last: float | None  # How often it finished last, in operations with other channels.
    # How far its p50 is above the median of the rows that carried the same operations: 0.1 is 10%.
    vs_median: float | None


@displayable
@dataclass(frozen=True)
class Report:
    overview: Overview
    operations: list[OperationLatency]
    diagnosis: Diagnosis  # Of the filters, only the step and the region apply to this.
    stalls: list[Stalls]  # Of the whole trace.
    shape: JobShape
    steps: Steps | None  # This is None if the job has no steps.
    families: list[FamilyLatency]


@displayable
@dataclass(frozen=True)
class ChannelReport:
    overview: Overview
    channels: list[ChannelLatency]
    across_ranks: list[ChannelLatency]


@displayable
@dataclass(frozen=True)
class Summary:
    """Holds a report together with the channels of its costliest operation."""

    overview: Overview
    operations: list[OperationLatency]
    channels: list[ChannelLatency]  # Of the operation that took most time.
    diagnosis: Diagnosis
    stalls: list[Stalls]
    shape: JobShape
    steps: Steps | None
    families: list[FamilyLatency]


def or_none(values: Array) -> list[Any]:
    """Convert to a list, with None in place of NaN."""
    return [None if value != value else value for value in values.tolist()]


def rounded(values: Array) -> list[int | None]:
    """Convert to a list of the nearest integers, with None in place of NaN."""
    return [None if value != value else round(value) for value in values.tolist()]


def ratio(above: Array, below: Array) -> Array:
    """Divide, giving NaN where there is nothing to divide by."""
    quotient: Array = above / np.where(below > 0, below, np.nan)
    return quotient


def _bandwidths(sizes: list[SizeGroup], group: Array, time_ns: Array) -> tuple[Array, Array]:
    """Return each row's algorithm bandwidth and bus bandwidth, in GB/s."""
    algbw = ratio(np.array([size.mean_bytes for size in sizes], float)[group], time_ns)
    return algbw, algbw * np.array([bus_factor(size.func, size.n_ranks) for size in sizes])[group]


def latency_columns(
    sizes: list[SizeGroup],
    group: Array,
    calls: Array,
    n_on_host: Array,
    took: Quantiles,
    queued: Quantiles,
) -> list[list[Any]]:
    """Return a list of values for each field of `Latency`, in the order of the fields."""
    of_row = [sizes[number] for number in group.tolist()]
    # This is an index into _TIMINGS: 2 for any time from the host, plus 1 for any from the GPU.
    timing = 2 * (n_on_host > 0) + (took.count > n_on_host)
    return [
        *([getattr(size, key) for size in of_row] for key in ("comm", "func", "most", "least")),
        calls.tolist(),
        took.count.tolist(),
        [total if n else None for n, total in zip(took.count, took.total.tolist(), strict=True)],
        *map(rounded, (*took.quantiles.T, queued.quantiles[:, 0])),
        *map(or_none, _bandwidths(sizes, group, took.quantiles[:, 0])),
        *([getattr(size, key) for size in of_row] for key in ("algo", "proto")),
        [_TIMINGS[index] for index in timing.tolist()],
        *([getattr(size, key) for size in of_row] for key in ("step", "region")),
    ]


@dataclass(frozen=True)
class _Summary:
    sizes: list[SizeTally]
    n_on_host: Array
    times: dict[str, Values]
    metrics: MetricSums


class OperationLatencies:
    """Makes a row for each communicator, function and size, and for each of the labels `by`."""

    def __init__(self, only: Condition, by: tuple[str, ...] = ()) -> None:
        self._only, self._sizes = only, SizeGroups(by, only.steps_of)
        self._times = {name: Distribution() for name in ("took", "queued", "waiting", "transfer")}
        self._n_on_host = Counter[int]()
        self._metrics = MetricMeans()

    @property
    def is_exact(self) -> bool:
        return all(times.is_exact for times in self._times.values())

    def summarise(self, window: Window) -> _Summary:
        ops, rows = window.ops, self._only.rows(window)
        group, sizes = self._sizes.summarise(window, rows)
        call_ns, start_ns, took_ns = ops.call_ns[rows], ops.start_ns[rows], ops.duration_ns[rows]
        waiting_ns = window.waiting_ns[rows]
        queued_ns, transfer_ns = start_ns - call_ns, took_ns - waiting_ns
        np.maximum(queued_ns, 0, out=queued_ns)
        queued_ns[(start_ns == UNKNOWN) | (call_ns == UNKNOWN)] = -1
        transfer_ns[waiting_ns == UNKNOWN] = -1
        times = {
            "took": took_ns,
            "queued": queued_ns,
            "waiting": waiting_ns,
            "transfer": transfer_ns,
        }
        is_on_host = (ops.timing[rows] == Timing.HOST) & (took_ns != UNKNOWN)
        metrics: MetricSums = {}
        if "gpu_metrics" in window.details:
            spans = Spans(group, window.worker[rows], start_ns, window.end_ns[rows])
            metrics = sum_metrics(window, spans.take(window.is_timed[rows]))
        return _Summary(
            sizes,
            np.bincount(group[is_on_host], minlength=len(sizes)),
            {name: self._times[name].summarise(group, values) for name, values in times.items()},
            metrics,
        )

    def add(self, summary: _Summary) -> None:
        keys = self._sizes.add(summary.sizes)
        for name, values in summary.times.items():
            self._times[name].add(values, keys)
        self._n_on_host.update(dict(zip(keys.tolist(), summary.n_on_host.tolist(), strict=True)))
        self._metrics.add(summary.metrics, keys)

    def result(self, metadata: TraceMetadata) -> list[OperationLatency]:
        sizes, group_of_key = self._sizes.result(metadata)
        keys, group = np.arange(len(group_of_key)), np.arange(len(sizes))
        took, queued, waiting, transfer = (
            times.quantiles(keys, group_of_key, len(sizes), SHARES if name == "took" else MEDIAN)
            for name, times in self._times.items()
        )
        n_on_host = np.array([self._n_on_host[key] for key in keys.tolist()], np.int64)
        calls = np.array([size.n_calls for size in sizes], np.int64)
        n_on_host = groups.group_sum(n_on_host, group_of_key)
        columns = [
            *latency_columns(sizes, group, calls, n_on_host, took, queued),
            or_none(ratio(waiting.total, waiting.total + transfer.total)),
            *(rounded(each.quantiles[:, 0]) for each in (waiting, transfer)),
            or_none(_bandwidths(sizes, group, transfer.quantiles[:, 0])[1]),
            [self._metrics.means(size.keys) for size in sizes],
        ]
        return list(map(OperationLatency, *columns))
