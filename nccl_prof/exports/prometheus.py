"""Writes metrics for the node exporter's textfile collector, once or for as long as a job runs."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from nccl_base.errors import Error
from nccl_base.units import parse_ns
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.filters import Filters
from nccl_prof.analysis.metrics import BOUNDS_NS, Histogram, Metrics
from nccl_prof.analysis.overview import LOSS_CAUSES
from nccl_prof.diagnosis.findings import Diagnosis
from nccl_prof.diagnosis.hang.standings import oldest_wait_ns
from nccl_prof.diagnosis.registry import KINDS
from nccl_prof.exports.output import Exported, Written, replacing
from nccl_prof.exports.request import OpenTrace, Request
from nccl_prof.monitor.live_metrics import LiveMetrics

_DEFAULT_INTERVAL = "10s"
_MIN_INTERVAL_NS = 100_000_000
_KINDS_WITH_CULPRITS = ("hang", "mismatch", "straggler", "slow_link")
_BUCKET_LABELS = [*(f"{bound_ns / 1e9:g}" for bound_ns in BOUNDS_NS), "+Inf"]


def _label_value(name: str) -> str:
    """Replace what the text format cannot hold: invalid Unicode, and carriage returns."""
    return name.encode(errors="replace").decode().replace("\r", " ")


def _add_histogram(family: HistogramMetricFamily, labels: list[str], histogram: Histogram) -> None:
    buckets = list(zip(_BUCKET_LABELS, histogram.counts.cumsum().tolist(), strict=True))
    family.add_metric(labels, buckets, sum_value=histogram.total_ns / 1e9)


@dataclass(eq=False)
class _JobCollector(Collector):
    """Turns the running totals and the latest findings into Prometheus metrics."""

    # Every sample has this label, since several jobs' files may lie in one collector's folder.
    trace_name: str
    facts: TraceFacts
    metrics: Metrics
    diagnosis: Diagnosis

    def collect(self) -> list[Metric]:
        families = [*self._operations(), self._losses(), *self._status(), *self._findings()]
        return [family for family in families if family.samples]

    def _operations(self) -> list[Metric]:
        names = ["trace", "comm", "op"]
        operations = CounterMetricFamily(
            "nccl_prof_operations", "Operations that have ended, over all ranks.", labels=names
        )
        n_bytes = CounterMetricFamily(
            "nccl_prof_bytes", "The operations' sizes, as nccl-tests counts them.", labels=names
        )
        waiting = CounterMetricFamily(
            "nccl_prof_waiting_seconds", "Time spent waiting for the last rank.", labels=names
        )
        latency = HistogramMetricFamily(
            "nccl_prof_latency_seconds",
            "Time from an operation's start on the GPU to its end.",
            labels=names,
        )
        lateness = HistogramMetricFamily(
            "nccl_prof_lateness_seconds",
            "How long after a collective's first rank each rank started.",
            labels=names,
        )
        for (comm, op), series in sorted(self.metrics.series.items()):
            labels = [self.trace_name, _label_value(comm), _label_value(op)]
            operations.add_metric(labels, series.n_ops)
            n_bytes.add_metric(labels, series.n_bytes)
            waiting.add_metric(labels, series.waiting_ns * 1e-9)
            _add_histogram(latency, labels, series.latency)
            _add_histogram(lateness, labels, series.lateness)
        return [operations, n_bytes, waiting, latency, lateness]

    def _losses(self) -> Metric:
        lost = CounterMetricFamily(
            "nccl_prof_lost_operations",
            "Operations that could not be recorded.",
            labels=["trace", "reason"],
        )
        counts = Counter[str]()
        for loss in self.facts.metadata.losses:
            counts[loss.reason] += loss.count
        for reason in LOSS_CAUSES:
            lost.add_metric([self.trace_name, reason], counts[reason])
        return lost

    def _gauge(self, name: str, description: str, value: float) -> Metric:
        gauge = GaugeMetricFamily(name, description, labels=["trace"])
        gauge.add_metric([self.trace_name], value)
        return gauge

    def _status(self) -> Iterator[Metric]:
        metadata = self.facts.metadata
        written_ns = max(process.last_seen_unix_ns for process in metadata.processes)
        yield self._gauge("nccl_prof_ranks", "Ranks in the trace.", len(metadata.workers))
        yield self._gauge(
            "nccl_prof_last_write_timestamp_seconds", "When any rank last wrote.", written_ns / 1e9
        )
        # Other tools' logs do not tell these.
        if self.facts.log is None:
            yield self._gauge(
                "nccl_prof_oldest_unfinished_age_seconds",
                "Time since the call of the oldest operation that has not finished, or 0.",
                oldest_wait_ns(self.facts) / 1e9,
            )
            yield self._gauge(
                "nccl_prof_job_exited",
                "1 once every process has exited cleanly.",
                metadata.has_exited,
            )

    def _findings(self) -> list[Metric]:
        names = ["trace", "kind"]
        counts = GaugeMetricFamily(
            "nccl_prof_findings", "The number of findings that diagnose reports.", labels=names
        )
        culprits = GaugeMetricFamily(
            "nccl_prof_culprit_rank",
            "The first rank that the worst finding of a kind names.",
            labels=names,
        )
        for kind in KINDS:
            worst_first = [finding for finding in self.diagnosis.findings if finding.kind == kind]
            counts.add_metric([self.trace_name, kind], len(worst_first))
            if kind in _KINDS_WITH_CULPRITS and worst_first and worst_first[0].ranks:
                culprits.add_metric([self.trace_name, kind], worst_first[0].ranks[0])
        return [counts, culprits]


def _write(facts: TraceFacts, metrics: Metrics, diagnosis: Diagnosis, output: Path | None) -> int:
    """Replace the metrics file, if one is given, and return the number of samples."""
    name = _label_value(facts.metadata.path.absolute().name)
    collector = _JobCollector(name, facts, metrics, diagnosis)
    if output is not None:
        registry = CollectorRegistry()
        registry.register(collector)
        with replacing(output) as draft:
            draft.write_bytes(generate_latest(registry))
    return sum(len(family.samples) for family in collector.collect())


def _follow(trace: OpenTrace, request: Request, filters: Filters) -> int:
    """Keep rewriting the file until the job has exited."""
    interval = _DEFAULT_INTERVAL if request.interval is None else request.interval
    interval_ns, reading = max(parse_ns(interval), _MIN_INTERVAL_NS), trace._reading
    if reading.work.team.size > 1:
        raise Error("--follow reads only what is new, and runs as one process. Leave out --mpi.")
    if filters and reading.facts.totals.n_ops:
        trace._condition(filters)  # This reports any mistake in the filters.
    live = LiveMetrics(reading.path, reading.selection, reading.run, reading.names, filters)
    while True:
        facts, diagnosis = live.update()
        n_samples = _write(facts, live.metrics, diagnosis, request.output)
        if facts.metadata.has_exited:
            return n_samples
        time.sleep(interval_ns / 1e9)


def export_metrics(trace: OpenTrace, request: Request, filters: Filters) -> Exported:
    # Another tool's log does not grow, as far as we can tell.
    if request.follow and not trace._reading.survey.is_imported:
        n_samples = _follow(trace, request, filters)
    else:
        metrics, reading = Metrics(trace._condition(filters)), trace._reading
        diagnosis = trace._diagnose(metrics)
        output = request.output if reading.work.team.rank == 0 else None
        n_samples = _write(reading.facts, metrics, diagnosis, output)
    return Exported(request.to, [Written(request.output, n_samples)], notes=[])
