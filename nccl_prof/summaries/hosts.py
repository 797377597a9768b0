"""Ranks hosts and GPUs by the time that they cost, over all the jobs that have summaries."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from nccl_base.errors import Error
from nccl_prof.summaries.findings import Judge, can_be_judged
from nccl_prof.summaries.history import (
    History,
    SummarisedJob,
    find_jobs,
    read_history,
    summary_files,
)

# A hang with one of these causes counts against the host: a rank died, or its GPU or its link
# stopped making progress. Other causes, such as mismatched calls, point to the job's code.
_HANGS_OF_A_HOST = ("dead", "queued", "stalled")
# Findings of these kinds count against the job, and against no host.
_FAULTS_OF_A_JOB = ("slow_stage", "imbalance", "slowdown")


@dataclass
class HostCost:
    """The time that one host cost, over all the jobs that ran on it."""

    host: str
    n_jobs: int = 0
    n_slow_jobs: int = 0  # In these, it was slower than its peers.
    n_hangs: int = 0
    cost_ns: int = 0  # It made its jobs this much longer, at most.
    gpu_cost_ns: int = 0  # The same, times the number of ranks that each job held up.


@dataclass
class GpuCost:
    """The time that one GPU cost. The fields mean the same as in `HostCost`."""

    host: str
    gpu_uuid: str
    n_jobs: int = 0
    n_slow_jobs: int = 0
    cost_ns: int = 0
    gpu_cost_ns: int = 0


@dataclass(frozen=True)
class SlowJob:
    """Describes a job that lost time through a fault of its own, which counts against no host."""

    job_id: str
    folder: str
    kind: str
    summary: str
    cost_ns: int


@dataclass(frozen=True)
class HostRanking:
    n_jobs: int
    hosts: list[HostCost]  # The worst comes first in each of these three.
    gpus: list[GpuCost]  # Only those that cost something are listed.
    slow_jobs: list[SlowJob]
    notes: list[str]


class _Ranker:
    def __init__(self) -> None:
        self.hosts: dict[str, HostCost] = {}
        self.gpus: dict[tuple[str, str], GpuCost] = {}
        self.slow_jobs: list[SlowJob] = []

    def add(self, job: SummarisedJob, history: History) -> None:
        """Add one job's delays and hangs to the totals of its hosts and GPUs."""
        n_ranks, recorded = len(history.world_rank), job.findings
        judge = Judge(history) if can_be_judged(job, history) else None

        def cost_of(columns: list[int]) -> int:
            """Return the time by which the ranks in these columns of the history delayed the job.

            A history cannot be judged if it is too short, or if its ranks take turns on a GPU. The
            monitor's costliest finding about these ranks is then used.
            """
            if judge is not None:
                # `rank_delay` is the share of each interval by which each rank delayed the job.
                # Take the worst of these ranks in each interval, times its length, and add them up.
                return int(judge.rank_delay[:, columns].max(axis=1) @ judge.length_ns)
            ranks = {history.world_rank[each] for each in columns}
            own = (f for f in recorded if f["kind"] == "straggler" and ranks & {*f["ranks"]})
            return max((int(each["cost_ns"] or 0) for each in own), default=0)

        # The history's columns for each host and GPU. A GPU of None stands for the whole host.
        columns: dict[tuple[str, str | None], list[int]] = defaultdict(list)
        for column, (host, gpu) in enumerate(zip(history.host, history.gpu_uuid, strict=True)):
            columns[host, None].append(column)
            if gpu is not None:
                columns[host, gpu].append(column)
        for (host, gpu), own in columns.items():
            total: HostCost | GpuCost = self.hosts.setdefault(host, HostCost(host))
            if gpu is not None:
                total = self.gpus.setdefault((host, gpu), GpuCost(host, gpu))
            cost_ns = cost_of(own)
            total.n_jobs += 1
            total.n_slow_jobs += cost_ns > 0
            total.cost_ns += cost_ns
            total.gpu_cost_ns += cost_ns * n_ranks
        for found in recorded:
            if found["kind"] == "hang" and found["cause"] in _HANGS_OF_A_HOST:
                for blamed in (self.hosts[h] for h in found["hosts"] if h in self.hosts):
                    blamed.n_hangs += 1
                    blamed.cost_ns += found["cost_ns"] or 0
                    blamed.gpu_cost_ns += (found["cost_ns"] or 0) * n_ranks
        header = job.headers[-1]
        self.slow_jobs += [
            SlowJob(header.job_id, header.folder, f["kind"], f["summary"], f["cost_ns"] or 0)
            for f in (map(vars, judge.findings()) if judge is not None else recorded)
            if f["kind"] in _FAULTS_OF_A_JOB
        ]


def rank_hosts(folder: Path) -> HostRanking:
    if not (files := summary_files(folder)):
        why = "holds no summaries" if folder.is_dir() else "is not a folder"
        raise Error(f"{folder} {why}. To make summaries, run: nccl-prof monitor --once FOLDER")
    ranker, notes, n_jobs = _Ranker(), list[str](), 0
    for job in find_jobs(files, notes):
        if history := read_history(job, notes):
            ranker.add(job, history)
            n_jobs += 1
    return HostRanking(
        n_jobs,
        sorted(ranker.hosts.values(), key=lambda each: (-each.gpu_cost_ns, each.host)),
        sorted((g for g in ranker.gpus.values() if g.cost_ns), key=lambda g: -g.gpu_cost_ns),
        sorted(ranker.slow_jobs, key=lambda each: -each.cost_ns),
        notes,
    )
