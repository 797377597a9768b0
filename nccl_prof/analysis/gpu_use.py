"""Relates the GPUs' counters and PC samples to stretches of time, such as those of operations.

A PC sample is a sample of a GPU's program counter, with the reason why the code was stalled there.
A *worker* is one rank of the job. An *accumulator* reads the trace in *windows*, which hold all
ranks' operations for a stretch of the job: `summarise` reduces one window, and `add` takes in the
result.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass

import numpy as np

from nccl_base.display import displayable
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array, Columns, Table, rows_of

# A report names only the commonest stall reasons and functions.
_MAX_REASONS = 5
_MAX_FUNCTIONS = 3
_PERCENT = ".avg.pct_of_peak_sustained_elapsed"
_TITLES = {
    "sm__cycles_active" + _PERCENT: "SM active",
    "dram__throughput" + _PERCENT: "DRAM busy",
    "dram__bytes_read.sum": "DRAM read",
    "dram__bytes_write.sum": "DRAM write",
    "nvlrx__bytes.sum": "NVLink in",
    "nvltx__bytes.sum": "NVLink out",
    "pcie__read_bytes.sum": "PCIe read",
    "pcie__write_bytes.sum": "PCIe write",
}


@displayable
@dataclass(frozen=True)
class Stalls:
    """Sums up the PC samples of NCCL's kernels, of the application's, or of unnamed code."""

    is_nccl: bool | None  # This is None for unnamed code.
    n_samples: int
    reasons: dict[str, float]  # The commonest, each with its share.
    functions: dict[str, float]


def title_of(metric: str) -> tuple[str, str, float]:
    """Return a metric's short name, its unit, and what to divide its value by for that unit."""
    metric = metric.removesuffix(".per_second") if metric.endswith(".sum.per_second") else metric
    title = _TITLES.get(metric, metric.removesuffix(_PERCENT))
    if metric.endswith(".sum"):
        return (title, "GB/s", 1e9) if "bytes" in metric else (title, "M/s", 1e6)
    return title, "%" if ".pct" in metric else "", 1


def describe_metrics(metrics: dict[str, float]) -> str:
    """Return text such as "SM active 98%, DRAM read 1,204 GB/s"."""
    parts = []
    for name, value in metrics.items():
        title, unit, scale = title_of(name)
        # Show one decimal place, unless the value would then read as 0.0, or as 10.0 or more.
        number = f"{value / scale:,.{0 if value / scale >= 9.95 or value / scale < 0.05 else 1}f}"
        parts.append(f"{title} {number}{unit}" if unit in ("%", "") else f"{title} {number} {unit}")
    return ", ".join(parts)


def _covered(samples: Columns, weights: Array, time_ns: Array) -> Array:
    """Return the sum of the weights up to each time, with each spread evenly over its sample."""
    start_ns, length_ns = samples["start_ns"], samples["duration_ns"]
    at = (np.searchsorted(start_ns, time_ns, "right") - 1).clip(0)
    share = ((time_ns - start_ns[at]) / np.maximum(length_ns[at], 1)).clip(0, 1)
    covered: Array = (weights.cumsum() - weights)[at] + share * weights[at]
    return covered


@dataclass(frozen=True)
class Spans(Table):
    """Has a row for each stretch of time over which a worker's GPU is to be looked at."""

    group: Array
    worker: Array
    start_ns: Array
    end_ns: Array


# For each group and metric: the sum of its values, weighted by time, and the time that was sampled.
MetricSums = dict[tuple[int, str], Array]


def sum_metrics(window: Window, spans: Spans) -> MetricSums:
    """Sum up the window's samples within the spans. A count becomes a rate, NAME.per_second."""
    sums: MetricSums = defaultdict(lambda: np.zeros(2))
    sampled, gpu_of_span = window.details["gpu_metrics"], window.index.gpu[spans.worker]
    sampled = rows_of(sampled, np.isfinite(sampled["value"]))
    gpu = window.index.gpu[sampled["worker"]]
    order = np.lexsort((sampled["start_ns"], sampled["text"], gpu))
    spans_by_gpu = np.argsort(gpu_of_span, kind="stable")
    edges = np.searchsorted(gpu_of_span[spans_by_gpu], np.arange(window.index.n_workers + 1))
    for rows in np.split(order, groups.run_starts(gpu[order], sampled["text"][order]))[1:]:
        samples, number = rows_of(sampled, rows), gpu[rows[0]]
        own_spans = spans.take(spans_by_gpu[edges[number] : edges[number + 1]])
        name, length_ns = (
            window.texts[samples["text"][0]] or "",
            samples["duration_ns"].astype(float),
        )
        weighted = samples["value"] * length_ns
        if name.endswith(".sum"):
            name, weighted = f"{name}.per_second", samples["value"].astype(float) * 1e9
        used, place = np.unique(own_spans.group, return_inverse=True)
        found = [
            np.bincount(
                place,
                _covered(samples, w, own_spans.end_ns) - _covered(samples, w, own_spans.start_ns),
            )
            for w in (weighted, length_ns)
        ]
        for group, pair in zip(used.tolist(), np.transpose(found), strict=True):
            sums[group, name] += pair
    return dict(sums)


class MetricMeans:
    """Adds up the results of `sum_metrics`, by key."""

    def __init__(self) -> None:
        self._sums: dict[int, dict[str, Array]] = defaultdict(dict)

    def add(self, sums: MetricSums, keys: Array) -> None:
        """Add a window's sums. `keys` has the key of each of its groups."""
        for (group, name), pair in sums.items():
            own = self._sums[int(keys[group])]
            own[name] = own.get(name, 0) + pair

    def means(self, keys: Iterable[int]) -> dict[str, float]:
        """Return each metric's mean over these keys' spans. The best-known metrics come first."""
        totals: dict[str, Array] = defaultdict(lambda: np.zeros(2))
        for key in keys:
            for name, pair in self._sums.get(key, {}).items():
                totals[name] += pair
        places = {name: place for place, name in enumerate(_TITLES)}
        names = sorted(
            totals, key=lambda n: (places.get(n.removesuffix(".per_second"), len(places)), n)
        )
        return {n: float(f"{totals[n][0] / totals[n][1]:.6g}") for n in names if totals[n][1] >= 1}


# A sample's worker, whether it is in NCCL's code, its function, and its stall reason.
StallKey = tuple[int, bool, str, str]


class StallCounts:
    """Counts PC samples."""

    def __init__(self) -> None:
        self._counts = Counter[StallKey]()

    def summarise(self, window: Window) -> Counter[StallKey]:
        counts = Counter[StallKey]()
        if (samples := window.details.get("pc_samples")) is not None:
            keys = [samples[name] for name in ("worker", "is_nccl", "text", "reason")]
            cell = groups.factorize(*keys)
            columns = [key[groups.first_rows(cell)] for key in keys]
            columns.append(groups.group_sum(samples["count"], cell))
            for worker, is_nccl, text, reason, n in zip(
                *(c.tolist() for c in columns), strict=True
            ):
                counts[worker, is_nccl, window.texts[text] or "", window.texts[reason] or ""] = n
        return counts

    def add(self, summary: Counter[StallKey]) -> None:
        self._counts.update(summary)

    def stalls(self, workers: Container[int] | None = None) -> list[Stalls]:
        """Sum up the samples of some workers, or of all. NCCL's kernels come first."""
        counts = Counter[tuple[bool, str, str]]()
        for (worker, is_nccl, function, reason), count in self._counts.items():
            if workers is None or worker in workers:
                counts[is_nccl, function, reason] += count
        found = []
        for is_nccl in (True, False):
            reasons, functions = Counter[str](), Counter[str]()
            for (is_in_nccl, function, reason), count in sorted(counts.items()):
                if reason and is_in_nccl == is_nccl:
                    reasons[reason] += count
                    functions[function] += count
            if total := reasons.total():
                by_reason = {name: n / total for name, n in reasons.most_common(_MAX_REASONS)}
                by_function = {name: n / total for name, n in functions.most_common(_MAX_FUNCTIONS)}
                found.append(Stalls(is_nccl, total, by_reason, by_function))
        if n_unnamed := sum(count for (_, _, reason), count in counts.items() if not reason):
            found.append(Stalls(None, n_unnamed, {}, {}))
        return found


def short_name(function: str) -> str:
    """Return a function's name without its parameters and template arguments."""
    name = re.split(r"[<(]", function.replace("(anonymous namespace)::", ""), maxsplit=1)[0]
    return name.removeprefix("void ")[:80] or "an unnamed function"


def describe_stalls(found: Stalls) -> str:
    if found.is_nccl is None:
        return (
            f"{found.n_samples:,} PC samples have no function or stall reason. CUPTI gives none "
            "for the driver's kernels, nor for NCCL's collectives under protocols other than LL: "
            "NCCL_PROTO=LL shows those, at a lower bandwidth."
        )
    reasons = ", ".join(f"{reason} {share:.0%}" for reason, share in found.reasons.items())
    function, share = next(iter(found.functions.items()))
    whose = "NCCL's" if found.is_nccl else "The application's"
    return (
        f"{whose} kernels, by stall reason in {found.n_samples:,} PC samples: {reasons}. "
        f"{share:.0%} are in {short_name(function)}."
    )
