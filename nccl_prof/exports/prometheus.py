"""Writes metrics for the node exporter's textfile collector, once or for as long as a job runs."""

import time
from collections import Counter
from pathlib import Path

from prometheus_client import CollectorRegistry, generate_latest

from nccl_base.errors import Error
from nccl_base.units import parse_ns
from nccl_prof.analysis.filters import Filters
from nccl_prof.analysis.metrics import Metrics
from nccl_prof.exports.output import Exported, Written, replacing
from nccl_prof.exports.request import OpenTrace, Request
from nccl_prof.monitor.collector import JobCollector, JobLabels, JobMetrics
from nccl_prof.monitor.live_metrics import LiveMetrics

_DEFAULT_INTERVAL = "10s"
_MIN_INTERVAL_NS = 100_000_000


def _write(job: JobMetrics, output: Path | None) -> int:
    """Replace the metrics file, if one is given, and return the number of samples."""
    collector = JobCollector([job])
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
    labels = JobLabels.of(reading.survey)
    while True:
        facts = live.look()
        live.new_losses(facts)
        diagnosis, account = live.diagnose(facts)
        step_ns = account.latest_step_ns if account else None
        job = JobMetrics.of(labels, facts, live.metrics, live.lost_by_reason(), diagnosis, step_ns)
        n_samples = _write(job, request.output)
        if facts.metadata.has_exited:
            return n_samples
        time.sleep(interval_ns / 1e9)


def _export_once(trace: OpenTrace, request: Request, filters: Filters) -> int:
    metrics, reading = Metrics(trace._condition(filters)), trace._reading
    diagnosis, account = trace._diagnose(metrics)
    n_lost = Counter[str]()
    for loss in reading.facts.metadata.losses:
        n_lost[loss.reason] += loss.count
    labels, step_ns = JobLabels.of(reading.survey), account.latest_step_ns
    job = JobMetrics.of(labels, reading.facts, metrics, n_lost, diagnosis, step_ns)
    return _write(job, request.output if reading.work.team.rank == 0 else None)


def export_metrics(trace: OpenTrace, request: Request, filters: Filters) -> Exported:
    # A log that was imported from another tool is read once, even with --follow.
    may_grow = request.follow and not trace._reading.survey.is_imported
    n_samples = (_follow if may_grow else _export_once)(trace, request, filters)
    return Exported(request.to, [Written(request.output, n_samples)], notes=[])
