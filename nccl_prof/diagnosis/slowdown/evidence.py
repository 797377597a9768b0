"""Gathers the details of a straggler: where it is late, who waits for it, and what its GPU did.

A *suspect* is a possible cause of lost time, with its delays in each step. Its *peers* are the
ranks that make the same calls. A *victim* is a rank that is late only because it waited for the
suspect. *Own time* is the time between a rank's NCCL kernels. `cuts_ns` says how much shorter the
compute before each kernel would be without the suspect.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from nccl_prof.analysis.gpu_use import (
    MetricMeans,
    MetricSums,
    Spans,
    StallCounts,
    StallKey,
    Stalls,
    sum_metrics,
)
from nccl_prof.analysis.job_shape import Use
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.analysis.steps.kernels import Flag
from nccl_prof.diagnosis.slowdown.case import Case
from nccl_prof.diagnosis.slowdown.peers import MIN_DELAY_NS, Comparison
from nccl_prof.diagnosis.slowdown.replay import Replay
from nccl_prof.diagnosis.slowdown.suspects import Suspect
from nccl_prof.pipeline.matching import collective_name
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array
from nccl_prof.reader.member_index import MemberIndex

# A victim must have been late this often, since once may be chance.
_MIN_TIMES_LATE = 2


@dataclass(frozen=True)
class Details:
    delay_ns: int  # The median delay of a late rank in a late step.
    slowdown: float  # Its own time, divided by its peers'.
    data_ratio: float  # The bytes of its all-to-all, divided by its peers'.
    all_to_all_ns: int  # Its all-to-alls' transfer time, added up over the steps.
    # These five describe the kind of operation before which it loses most time.
    comm: str
    func: str | None
    lateness_ns: int
    call_lateness_ns: int  # How much later than its peers its host made the call.
    is_replay: bool  # The operation is part of a CUDA graph.
    n_by_region: Counter[str | None]  # Its late kernels, by the region that the job marked.
    victims: list[int]  # World ranks.


def _victims(replay: Replay, cuts_ns: Array, suspect: Suspect) -> Array:
    """Return the workers that come late to collectives, and would not if the suspect were fixed."""
    kernels = replay.excerpt.kernels
    rows = np.flatnonzero(~kernels.has(Flag.PAIR))
    collective, worker = groups.factorize(kernels.collective[rows]), kernels.worker[rows]
    late_ns, still_ns = (
        start_ns - groups.group_min(start_ns, collective)[collective]
        for start_ns in (
            kernels.start_ns[rows],
            (kernels.start_ns - replay.graph.saved_ns(cuts_ns)[:, 0])[rows],
        )
    )
    is_inherited = (late_ns - still_ns > MIN_DELAY_NS) & (2 * still_ns < late_ns)
    often = np.flatnonzero(np.bincount(worker[is_inherited]) >= _MIN_TIMES_LATE)
    return np.setdiff1d(often, suspect.workers)


def _all_to_all(suspect: Suspect, compared: Comparison, account: Account) -> tuple[float, int]:
    """Return how many times its peers' data a suspect exchanges, and how long that takes it."""
    n_bytes, transfer_ns = (
        groups.group_sum(table[:, Use.ALL_TO_ALL], account.index.worker, account.index.n_workers)
        for table in (account.usage.bytes, account.usage.transfer_ns)
    )
    is_peer = compared.role == compared.role[suspect.workers[0]]
    is_peer[suspect.workers] = False
    if not n_bytes[is_peer].any():
        return 1, 0
    ratio = np.median(n_bytes[suspect.workers]) / max(np.median(n_bytes[is_peer]), 1)
    return float(ratio), round(np.median(transfer_ns[suspect.workers]))


def details_of(suspect: Suspect, case: Case) -> Details:
    compared, replay, facts = case.compared, case.replay, case.facts
    kernels, index, shapes = replay.excerpt.kernels, facts.index, facts.metadata.shapes
    cuts_ns, is_late = replay.cuts_ns(suspect), suspect.delay_ns != 0
    rows = np.flatnonzero(np.isin(kernels.worker, suspect.workers))
    if len(rows) == 0:
        rows = np.arange(len(kernels))
    kind = groups.factorize(kernels.kind[rows], replay.excerpt.slot[rows])
    # Describe the place in the step at which it loses most, from the kernels that were late there.
    worst = rows[kind == groups.group_sum(cuts_ns[rows], kind).argmax()]
    worst = worst[cuts_ns[worst] >= min(cuts_ns[worst].max(), MIN_DELAY_NS)]
    first, delay_ns = worst[0], np.median(suspect.delay_ns[is_late])
    reference_ns = np.median(compared.reference_ns[:, suspect.workers][is_late])
    # Where compute overlaps collectives, some of the excess is only the peers' hidden compute.
    hidden_ns = delay_ns * (1 - replay.real_share(suspect))
    regions = shapes.region[kernels.shape[rows[cuts_ns[rows] > MIN_DELAY_NS]]]
    data_ratio, all_to_all_ns = _all_to_all(suspect, compared, case.account)
    return Details(
        delay_ns=round(delay_ns - hidden_ns),
        slowdown=float((reference_ns + delay_ns) / max(reference_ns + hidden_ns, 1)),
        data_ratio=data_ratio,
        all_to_all_ns=all_to_all_ns,
        comm=index.comm_name[index.comm[kernels.member[first]]],
        func=collective_name(kernels.pattern[first], shapes.all[kernels.shape[first]].func),
        lateness_ns=round(np.median(cuts_ns[worst])) or round(delay_ns),
        call_lateness_ns=round(np.median(replay.compute.host_excess_ns[worst])),
        is_replay=bool(kernels.has(Flag.REPLAY)[first]),
        n_by_region=Counter(shapes.regions[region] for region in regions.tolist()),
        victims=index.ranks(_victims(replay, cuts_ns, suspect).tolist()),
    )


class GpuEvidence:
    """Collects each rank's GPU metrics while others waited for it, and its GPU's stall samples."""

    def __init__(self, index: MemberIndex) -> None:
        self._index, self._metrics, self._stalls = index, MetricMeans(), StallCounts()

    def summarise(self, window: Window) -> tuple[MetricSums, Counter[StallKey]]:
        sums: MetricSums = {}
        if "gpu_metrics" in window.details:
            late = np.flatnonzero(window.lateness_ns > MIN_DELAY_NS)
            worker, start_ns = window.worker[late], window.ops.start_ns[late]
            spans = Spans(worker, worker, start_ns - window.lateness_ns[late], start_ns)
            sums = sum_metrics(window, spans)
        return sums, self._stalls.summarise(window)

    def add(self, summary: tuple[MetricSums, Counter[StallKey]]) -> None:
        self._metrics.add(summary[0], np.arange(self._index.n_workers))
        self._stalls.add(summary[1])

    def metrics(self, workers: list[int]) -> dict[str, float]:
        return self._metrics.means(workers)

    def stalls_outside_nccl(self, workers: list[int]) -> Stalls | None:
        """Return the stalls sampled in kernels other than NCCL's, on these workers' GPUs."""
        gpu = self._index.gpu
        on_same_gpu = set(np.flatnonzero(np.isin(gpu, gpu[workers])).tolist())
        return next(
            (each for each in self._stalls.stalls(on_same_gpu) if each.is_nccl is False), None
        )
