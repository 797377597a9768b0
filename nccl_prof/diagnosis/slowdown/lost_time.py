"""Starts from the time that a job lost, and explains it with findings.

Each rank's time between NCCL kernels is compared with that of its *peers*, which make the same
calls. The difference is its *excess*. The excesses are grouped into *suspects*, or possible causes.
A *replay* then computes how much sooner the job would end without each. Those that cost enough
become findings, and the rest is *unexplained*.

A *victim* is a rank that looks slow only because it waited for another. A *gap* is the time between
two NCCL kernels of a rank. The *judged* steps are those in which ranks were compared.
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.analysis.steps.learning import Source
from nccl_prof.diagnosis.findings import Finding
from nccl_prof.diagnosis.slowdown.case import Case
from nccl_prof.diagnosis.slowdown.costs import weigh
from nccl_prof.diagnosis.slowdown.evidence import GpuEvidence
from nccl_prof.diagnosis.slowdown.peers import MIN_DELAY_NS, Comparison, compare_with_peers
from nccl_prof.diagnosis.slowdown.replay import Replay
from nccl_prof.diagnosis.slowdown.shared_faults import (
    imbalance_finding,
    slow_stage_finding,
    slowdown_finding,
)
from nccl_prof.diagnosis.slowdown.significance import MIN_EVENTS
from nccl_prof.diagnosis.slowdown.stages import find_slow_stages
from nccl_prof.diagnosis.slowdown.stragglers import straggler_finding
from nccl_prof.diagnosis.slowdown.suspects import Pattern, Suspect, find_late_hosts, find_stragglers
from nccl_prof.diagnosis.slowdown.whole_job import job_history
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array

# With a smaller share of timed operations than this, the ranks are not compared at all.
_MIN_TIMED_SHARE = 0.1
# A rank may be a victim if it waits longer than its peers by this share of its excess.
_VICTIM_WAITING_SHARE = 0.25
# Uneven work is reported only if it shows in this many of the judged steps.
_MIN_UNEVEN_STEPS = 5
# The median gaps of healthy ranks differ by less than this.
_MIN_STEADY_DELAY_NS = 20_000


@dataclass(frozen=True)
class LostTime:
    findings: list[Finding]
    unexplained_share: float
    n_steps: int  # So many steps, or intervals, were judged.
    judged_ns: int
    lone_ranks: list[int]  # These make other calls than the ranks that should be their peers.


def _may_be_victims(account: Account, compared: Comparison, facts: TraceFacts) -> Array:
    """Mark the workers whose gaps may be long only because they include waiting.

    That happens if operations are missing. Such a worker also waits longer than its peers in some
    family of communicators, which a real straggler does not.
    """
    index, usage = account.index, account.usage
    if facts.metadata.is_complete:
        return np.zeros(index.n_workers, bool)
    waiting_ns = usage.waiting_ns.sum(axis=1)
    peers = groups.factorize(account.family[index.comm], compared.role[index.worker])
    longer_ns = waiting_ns - groups.lower_median(waiting_ns, peers)[peers]
    longer_ns = groups.group_max(longer_ns, index.worker, index.n_workers)
    excess_ns = compared.weight @ compared.excess_ns.clip(0)
    may_be_victim: Array = longer_ns > _VICTIM_WAITING_SHARE * excess_ns
    return may_be_victim


def _confirmed(suspects: list[Suspect], replay: Replay) -> list[Suspect]:
    """Leave out the ranks whose kernels do not bear out that they are stragglers."""
    kept = (
        replay.confirmed(each) if each.pattern == Pattern.STRAGGLER else each for each in suspects
    )
    return [each for each in kept if each is not None]


def _lone_workers(account: Account, compared: Comparison) -> Array:
    """Return the workers that lack a peer in half their steps, though their stage has others."""
    has_company = np.bincount(account.stage + 1)[account.stage + 1] > 1
    n_steps = compared.cells.is_present.sum(axis=0)
    return np.flatnonzero(has_company & (2 * compared.has_peer.sum(axis=0) <= n_steps))


def _shows_imbalance(suspect: Suspect, account: Account) -> bool:
    """Tell whether the trace is good enough to report pauses or uneven work.

    Pauses need a trace without sampling. Uneven work needs a job with steps, and must show in
    enough of them.
    """
    if suspect.pattern == Pattern.PAUSES:
        return not account.index.is_sampled
    return account.source != Source.NONE and len(suspect.late_rows) >= _MIN_UNEVEN_STEPS


def _small_steady_delay_ns(compared: Comparison) -> int:
    """Return the time lost to a rank that is always late, but by too little to be named for it.

    In a job with very short steps, that can be much of the time.
    """
    usual_ns = np.median(compared.excess_ns, axis=0)
    is_small = (usual_ns >= _MIN_STEADY_DELAY_NS) & (usual_ns < MIN_DELAY_NS)
    return round(float(usual_ns[is_small].max(initial=0) * compared.weight.sum()))


def explain_lost_time(
    account: Account, facts: TraceFacts, gpu: GpuEvidence, has_slow_network: bool = False
) -> LostTime | None:
    """Return the findings, or None if the trace has no times that could be compared."""
    if account.timed_share < _MIN_TIMED_SHARE or (compared := compare_with_peers(account)) is None:
        return None
    has_steps = account.source != Source.NONE
    case = Case(facts, account, compared, Replay(account, compared, facts.metadata.is_complete))
    is_victim, host = _may_be_victims(account, compared, facts), facts.index.host_number
    suspects = find_stragglers(compared, is_victim, host)
    suspects += find_late_hosts(compared, is_victim, host, suspects) if has_steps else []
    suspects = _confirmed(suspects, case.replay)
    # A gap between recorded calls may hold other calls, so a few long ones may be only waiting.
    lacks_calls = np.full(account.index.n_workers, account.index.is_sampled and not has_steps)
    lacks_calls[list(facts.metadata.workers_with_drops)] = True
    suspects = [
        each
        for each in suspects
        if len(each.late_rows) >= MIN_EVENTS or not lacks_calls[each.workers].all()
    ]
    suspects += find_slow_stages(account, compared) if has_steps else []
    costs = weigh(suspects, compared, case.replay, has_slow_network)
    findings, unexplained_ns = [], costs.unexplained_ns
    for fault in costs.faults:
        if fault.suspect.pattern == Pattern.STRAGGLER:
            findings.append(straggler_finding(case, fault, gpu))
        elif fault.suspect.pattern == Pattern.SLOW_STAGE:
            findings.append(slow_stage_finding(case, fault))
        elif _shows_imbalance(fault.suspect, account):
            findings.append(imbalance_finding(case, fault))
        else:
            unexplained_ns += fault.cost_ns
    if has_steps:
        unexplained_ns = max(unexplained_ns, _small_steady_delay_ns(compared))
        history = job_history(compared, costs.faults)
        unexplained_ns += 0 if has_slow_network else history.unexplained_ns
        # A slow link or channel is the better explanation of longer transfers.
        if history.change and (history.change.is_compute or not has_slow_network):
            findings.append(slowdown_finding(case, history.change))
    return LostTime(
        findings,
        unexplained_ns / compared.total_ns,
        round(compared.weight.sum()),
        compared.total_ns,
        account.index.ranks(_lone_workers(account, compared).tolist()),
    )
