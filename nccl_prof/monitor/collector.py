"""Turns jobs' running totals and latest findings into Prometheus metrics.

docs/reference/exports.md lists the metrics, and docs/reference/monitor.md those that only the
monitor has.
"""

import copy
import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.registry import Collector

from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.metrics import BOUNDS_NS, Histogram, Metrics, Series
from nccl_prof.analysis.overview import LOSS_CAUSES
from nccl_prof.diagnosis.findings import Diagnosis, Finding
from nccl_prof.diagnosis.hang.standings import oldest_wait_ns
from nccl_prof.diagnosis.registry import KINDS
from nccl_prof.monitor.host_counters import HostCounts, HostSeries
from nccl_prof.reader.survey import Survey

# Findings of these kinds blame particular ranks. The others blame nobody, or whole pipeline stages
# and rings.
_KINDS_WITH_CULPRITS = ("hang", "mismatch", "straggler", "slow_link")
MAX_NAMED_HOSTS = 64  # A job exports at most this many series of `host_findings`.
_BUCKET_LABELS = [*(f"{bound_ns / 1e9:g}" for bound_ns in BOUNDS_NS), "+Inf"]
_PREFIX = "nccl_prof_"
_METRICS = {
    "operations": ("counter", "Operations that have ended, over all ranks."),
    "bytes": ("counter", "The operations' sizes, as nccl-tests counts them."),
    "waiting_seconds": ("counter", "Time spent waiting for the last rank."),
    "latency_seconds": ("histogram", "Time from an operation's start on the GPU to its end."),
    "lateness_seconds": (
        "histogram",
        "How long after a collective's first rank each rank started.",
    ),
    "lost_operations": ("counter", "Operations that could not be recorded."),
    "ranks": ("gauge", "Ranks in the trace."),
    "last_write_timestamp_seconds": ("gauge", "When any rank last wrote."),
    "oldest_unfinished_age_seconds": (
        "gauge",
        "Time since the call of the oldest operation that has not finished, or 0.",
    ),
    "job_exited": ("gauge", "1 once every process has exited cleanly."),
    "step_seconds": ("gauge", "The median time of the latest steps."),
    "bandwidth_bytes_per_second": (
        "gauge",
        "The latest operations' sizes over their transfer time.",
    ),
    "findings": ("gauge", "The number of findings that diagnose reports."),
    "culprit_rank": ("gauge", "The first rank that the worst finding of a kind names."),
    "host_findings": ("gauge", "The number of findings that blame ranks on a host."),
}


def short_hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


class JobLabels(NamedTuple):
    """Holds the labels that every sample of a job has."""

    trace: str  # The name of its folder.
    job_id: str  # The scheduler's id, or empty text.
    run: str  # This differs between any two jobs, and between the restarts of one.

    @classmethod
    def of(cls, survey: Survey) -> "JobLabels":
        folder = survey.path.absolute()
        first = min(survey.chosen.processes, key=lambda each: each.started_ns).first
        run = short_hash(f"{folder}/{first.token('stream')}")
        return cls(folder.name, first.text("job_id") or "", run)


@dataclass(frozen=True)
class JobMetrics:
    """Holds a job's values at one moment. Nothing changes them, so any thread may read them."""

    labels: JobLabels
    series: dict[tuple[str, str], Series]  # By communicator name and operation.
    n_lost: Mapping[str, int]  # Operations that could not be recorded, by reason.
    gauges: dict[str, float]
    findings: list[Finding]
    # Only the `monitor` command fills in these two. `by_host` then replaces the counters in
    # `series`. `bandwidths` is in bytes a second, by host and family of communicators (such as
    # "tp").
    by_host: dict[HostSeries, HostCounts] | None = None
    bandwidths: dict[tuple[str, str], float] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        labels: JobLabels,
        facts: TraceFacts,
        metrics: Metrics,
        n_lost: Mapping[str, int],
        diagnosis: Diagnosis,
        step_ns: int | None,
    ) -> "JobMetrics":
        metadata = facts.metadata
        written_ns = max(process.last_seen_unix_ns for process in metadata.processes)
        gauges = {"ranks": len(metadata.workers), "last_write_timestamp_seconds": written_ns / 1e9}
        if facts.log is None:  # Other tools' logs do not tell these.
            gauges["oldest_unfinished_age_seconds"] = oldest_wait_ns(facts) / 1e9
            gauges["job_exited"] = metadata.has_exited
        if step_ns is not None:
            gauges["step_seconds"] = step_ns / 1e9
        return cls(labels, copy.deepcopy(dict(metrics.series)), n_lost, gauges, diagnosis.findings)


class _Sample(NamedTuple):
    metric: str
    suffix: str
    labels: dict[str, str]
    value: float


def _histogram(metric: str, labels: dict[str, str], histogram: Histogram) -> Iterator[_Sample]:
    counts = histogram.counts.cumsum().tolist()
    for bound, count in zip(_BUCKET_LABELS, counts, strict=True):
        yield _Sample(metric, "_bucket", labels | {"le": bound}, count)
    yield _Sample(metric, "_count", labels, counts[-1])
    yield _Sample(metric, "_sum", labels, histogram.total_ns / 1e9)


def _counters(labels: dict[str, str], counts: Series | HostCounts) -> Iterator[_Sample]:
    yield _Sample("operations", "_total", labels, counts.n_ops)
    yield _Sample("bytes", "_total", labels, counts.n_bytes)
    yield _Sample("waiting_seconds", "_total", labels, counts.waiting_ns * 1e-9)


def _findings(findings: list[Finding]) -> Iterator[_Sample]:
    for kind in KINDS:
        worst_first = [finding for finding in findings if finding.kind == kind]
        yield _Sample("findings", "", {"kind": kind}, len(worst_first))
        if kind in _KINDS_WITH_CULPRITS and worst_first and worst_first[0].ranks:
            yield _Sample("culprit_rank", "", {"kind": kind}, worst_first[0].ranks[0])
    by_host = Counter(
        (host, finding.kind, finding.action.value)
        for finding in findings
        if finding.kind in _KINDS_WITH_CULPRITS
        for host in finding.hosts
    )
    for (host, kind, action), count in list(by_host.items())[:MAX_NAMED_HOSTS]:
        yield _Sample("host_findings", "", {"host": host, "kind": kind, "action": action}, count)


def _samples(job: JobMetrics) -> Iterator[_Sample]:
    for (comm, op), series in sorted(job.series.items()):
        labels = {"comm": comm, "op": op}
        if job.by_host is None:
            yield from _counters(labels, series)
        yield from _histogram("latency_seconds", labels, series.latency)
        yield from _histogram("lateness_seconds", labels, series.lateness)
    for of_host, counts in (job.by_host or {}).items():
        yield from _counters(of_host._asdict(), counts)
    for (host, family), value in job.bandwidths.items():
        yield _Sample("bandwidth_bytes_per_second", "", {"host": host, "family": family}, value)
    for reason in LOSS_CAUSES:
        yield _Sample("lost_operations", "_total", {"reason": reason}, job.n_lost.get(reason, 0))
    for name, value in job.gauges.items():
        yield _Sample(name, "", {}, value)
    yield from _findings(job.findings)


def _label_value(name: str) -> str:
    """Replace what the text format cannot hold: invalid Unicode, and carriage returns."""
    return name.encode(errors="replace").decode().replace("\r", " ")


@dataclass(eq=False)
class JobCollector(Collector):
    """Gives Prometheus the latest metrics of every job, each time that it scrapes."""

    jobs: list[JobMetrics]  # The monitor replaces this list, and never changes it in place.

    def collect(self) -> list[Metric]:
        families = {
            name: Metric(_PREFIX + name, description, kind)
            for name, (kind, description) in _METRICS.items()
        }
        for job in self.jobs:
            for sample in _samples(job):
                labels = job.labels._asdict() | sample.labels
                families[sample.metric].add_sample(
                    _PREFIX + sample.metric + sample.suffix,
                    {name: _label_value(value) for name, value in labels.items()},
                    sample.value,
                )
        return [family for family in families.values() if family.samples]
