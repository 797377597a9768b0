"""Writes the finding for a straggler.

A *straggler* is a rank, or a group of ranks, that makes the others wait. Its *peers* make the same
calls, and its *victims* are late only because they wait for it. A delay is *lasting* if it shows in
every step of a run of steps. The *judged* steps are those in which the ranks were compared. To
*drain* a host is to take it out of service.
"""

from dataclasses import replace

import numpy as np

from nccl_base.units import format_ns, named_ranks
from nccl_prof.analysis.gpu_use import describe_metrics, short_name, title_of
from nccl_prof.analysis.steps.learning import Source
from nccl_prof.diagnosis.findings import Action, Finding
from nccl_prof.diagnosis.labels import Labels, with_labels
from nccl_prof.diagnosis.slowdown.case import Case
from nccl_prof.diagnosis.slowdown.costs import Costed
from nccl_prof.diagnosis.slowdown.evidence import Details, GpuEvidence, details_of
from nccl_prof.diagnosis.slowdown.suspects import Suspect, cause_of

# A rank has been given more work if its all-to-all data exceeds its peers' by _MUCH_MORE_DATA.
# _MIN_MORE_DATA is enough if the data grew by at least half as large a share as its time did.
_MUCH_MORE_DATA, _MIN_MORE_DATA = 0.2, 0.05
# The judged steps reach the trace's end if they stop this many steps, or this share, before it.
_STEPS_AT_END, _SHARE_AT_END = 3, 0.05
# A fault that shows in this share of the steps since it began is said to be in each step.
_EACH_STEP_SHARE = 0.9
# A cost gets a lower bound if less than this share of it was measured.
_MIN_CERTAIN_SHARE = 0.9

_ADVICE = {
    "host": "The calls came late, so look at the host (data loading, logging, a busy CPU), and not "
    "at the network.",
    "gpu": "The calls came on time and the GPU was busy, so look at its compute (clocks, "
    "temperature, other processes), and not at the network.",
    "unknown": "The trace does not show whether the host or the GPU is slow, so look at both, and "
    "not at the network.",
}


def _who(case: Case, workers: list[int]) -> str:
    """Name the ranks, or their host if they are all of its ranks and the job has other hosts."""
    index = case.facts.index
    host = index.host[workers[0]]
    on_host = [worker for worker, name in enumerate(index.host) if name == host]
    if host and on_host == workers and 1 < len(workers) < index.n_workers:
        return f"Host {host} ({named_ranks(index.ranks(workers))}) is"
    return f"{index.describe(workers)} {'is' if len(workers) == 1 else 'are'}"


def _how_often(case: Case, details: Details, n_late: int, n_chances: int) -> str:
    if case.account.source == Source.NONE:
        func = details.func or "an unknown operation"
        times = "once" if n_late == 1 else f"{n_late:,} times"
        return f'{times}, most of all to {func} on "{details.comm}"'
    if n_late == 1:
        return "once"
    if n_late >= _EACH_STEP_SHARE * n_chances:
        return "in each step"
    return f"in {n_late:,} of {n_chances:,} steps"


def _is_still_slow(case: Case, suspect: Suspect) -> bool:
    """Tell whether a lasting delay goes on to the end of the trace.

    A filter may end the judged steps earlier, and then that is not known.
    """
    times, delay_ns = case.compared.times, suspect.worst_ns
    if not suspect.is_lasting or 2 * delay_ns[-2:].max() < np.median(delay_ns[suspect.late_rows]):
        return False
    last_ns = int(case.facts.activity.latest["moved_ns"].max())
    all_times = case.account.all_times
    judged_until_ns = all_times.start_ns[-1] + all_times.duration_ns[-1]
    slack_ns = max(_STEPS_AT_END * times.duration_ns.max(), _SHARE_AT_END * case.compared.total_ns)
    return bool(last_ns - judged_until_ns <= slack_ns)


def _action(case: Case, suspect: Suspect, cause: str, details: Details) -> Action:
    """Choose what to advise: to rebalance the work, to drain the host, or to investigate.

    Draining is advised only if the GPUs are the cause, they are at most half of their peers, they
    are still slow, and the trace is complete and undamaged.
    """
    more_data, more_time = details.data_ratio - 1, details.slowdown - 1
    if more_data >= min(_MUCH_MORE_DATA, max(more_time / 2, _MIN_MORE_DATA)):
        return Action.REBALANCE
    compared, metadata = case.compared, case.facts.metadata
    n_peers = np.isin(compared.role, compared.role[suspect.workers]).sum()
    is_minority = 2 * len(suspect.workers) <= n_peers
    has_peers = compared.has_peer[suspect.late_rows][:, suspect.workers].all()
    is_damaged = any(each.cut_short or each.damaged_bytes for each in metadata.processes)
    is_sound = metadata.is_complete and not is_damaged and not case.account.turn_ns
    is_hardware = cause == "gpu" and is_minority and has_peers and is_sound
    return Action.DRAIN if is_hardware and _is_still_slow(case, suspect) else Action.INVESTIGATE


def _with_gpu_evidence(finding: Finding, gpu: GpuEvidence, workers: list[int]) -> Finding:
    said, evidence = "", dict[str, object]()
    if metrics := gpu.metrics(workers):
        # A rate that would be printed as 0 is left out.
        busy = {n: v for n, v in metrics.items() if v >= title_of(n)[2] or not n.endswith("second")}
        said = f" While it was late, its GPU had {describe_metrics(busy or metrics)}."
        evidence["gpu_metrics"] = metrics
    if own := gpu.stalls_outside_nccl(workers):
        (function, share), reason = next(iter(own.functions.items())), next(iter(own.reasons))
        said += f" Outside NCCL, {share:.0%} of its GPU's samples are in "
        said += f"{short_name(function)}; the commonest stall is {reason}."
        evidence |= {"functions": own.functions, "stall_reasons": own.reasons}
    return replace(finding, advice=finding.advice + said, evidence=finding.evidence | evidence)


def _with_range(finding: Finding, certain_share: float) -> Finding:
    """Add a lower bound for the cost, if much of the cost is only an estimate."""
    if certain_share >= _MIN_CERTAIN_SHARE:
        return finding
    least_ns = round(certain_share * (finding.cost_ns or 0))
    advice = (
        f"{finding.advice} Its peers' compute is hidden behind their collectives, so the cost is "
        f"an estimate. It is at least {format_ns(least_ns)}."
    )
    return replace(finding, advice=advice, evidence=finding.evidence | {"cost_min_ns": least_ns})


def _advice(case: Case, details: Details, cause: str, action: Action) -> str:
    if action == Action.REBALANCE:
        return (
            f"It moves {details.data_ratio:.2f} times as much data as its peers, as a hot expert "
            "does, so it has more work and is not faulty. Rebalance the load, and do not drain it."
        )
    advice = _ADVICE[cause]
    if action == Action.DRAIN:
        advice += " If it was not given more work than its peers, drain the host."
    if victims := details.victims:
        are = (
            "is late only because it waits"
            if len(victims) == 1
            else "are late only because they wait"
        )
        advice += f" {named_ranks(victims).capitalize()} {are} for it."
    if not case.facts.metadata.is_complete:
        advice += " Some operations were not recorded, and the cost counts only the rest."
    return advice


def straggler_finding(case: Case, costed: Costed, gpu: GpuEvidence) -> Finding:
    suspect, compared, facts = costed.suspect, case.compared, case.facts
    details, workers = details_of(suspect, case), suspect.workers.tolist()
    rows, onset = suspect.late_rows, case.onset(suspect.late_rows)
    host_share = case.replay.host_share(suspect)
    cause = str(suspect.cause) if host_share is None else cause_of(host_share)
    # A graph replay's call time is when its turn came, which says nothing of the host.
    cause = "unknown" if details.is_replay else cause
    action = _action(case, suspect, cause, details)
    n_late = round(compared.weight[rows].sum())
    last_row = rows[-1] if suspect.is_lasting else len(compared.times) - 1
    n_chances = round(compared.weight[rows[0] : last_row + 1].sum())
    summary = f"{_who(case, workers)} {format_ns(details.delay_ns)} late "
    summary += _how_often(case, details, n_late, n_chances)
    if suspect.is_lasting and cause == "gpu" and case.account.source != Source.NONE:
        summary += f" ({details.slowdown:.2f} times the peers' compute)"
    evidence = {
        "delay_per_step_ns": details.delay_ns,
        "comm": details.comm,
        "func": details.func,
        "lateness_p50_ns": details.lateness_ns,
        "call_lateness_p50_ns": details.call_lateness_ns,
        "threshold_ns": round(compared.least_ns[workers[0]]),
        "n_late": n_late,
        "n_chances": n_chances,
        "data_ratio": round(details.data_ratio, 3),
    }
    finding = Finding(
        "straggler",
        facts.index.ranks(workers),
        cause,
        f"{summary}, {case.when(onset, rows, suspect.is_lasting)}.",
        _advice(case, details, cause, action),
        evidence,
        details.victims,
        action=action,
    )
    if cause != "host":
        finding = _with_gpu_evidence(finding, gpu, workers)
    steps = [onset.step, int(compared.times.number[rows[-1]])] if facts.totals.has_steps else []
    finding = with_labels(finding, Labels(details.n_by_region, steps), facts)
    cost_ns = costed.cost_ns
    if action == Action.REBALANCE:
        # An all-to-all lasts as long as its busiest link needs, so the extra data costs time too.
        # `data_ratio` is the mean of both directions. A hot expert has all its extra data in one of
        # them: it receives more tokens in one call, and sends more results in the next.
        busiest_ratio = 2 * details.data_ratio - 1
        cost_ns += round(details.all_to_all_ns * (1 - 1 / busiest_ratio))
    if costed.is_masked:
        finding = replace(finding, advice=f"{finding.advice} Another fault hides most of its cost.")
    return _with_range(case.with_cost(finding, cost_ns, onset), case.replay.certain_share(suspect))
