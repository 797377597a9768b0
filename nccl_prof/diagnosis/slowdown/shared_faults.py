"""Writes the findings that blame no machine: a slow stage, an imbalance and a slowdown.

A *slow stage* is a pipeline stage with more work than the others. In an *imbalance*, the late rank
keeps changing. In a *slowdown*, all ranks' steps became longer at some point.
"""

import numpy as np

from nccl_base.units import counted, format_ns, named_ranks
from nccl_prof.diagnosis.findings import Action, Finding
from nccl_prof.diagnosis.slowdown.case import Case
from nccl_prof.diagnosis.slowdown.costs import Costed
from nccl_prof.diagnosis.slowdown.slow_links import NETWORK_HINT
from nccl_prof.diagnosis.slowdown.suspects import Pattern, cause_of
from nccl_prof.diagnosis.slowdown.whole_job import Change


def slow_stage_finding(case: Case, costed: Costed) -> Finding:
    suspect, rows = costed.suspect, costed.suspect.late_rows
    ranks, onset = case.facts.index.ranks(suspect.workers.tolist()), case.onset(rows)
    delay_ns = round(np.median(suspect.worst_ns[rows]))
    advice = "Move layers from it to the other stages."
    if len(set(case.facts.index.host_number[suspect.workers])) == 1:
        advice += " All of its ranks are on one host, so a slow host would look the same."
    finding = Finding(
        "slow_stage",
        ranks,
        suspect.cause,
        f"Stage {suspect.cause} of the pipeline ({named_ranks(ranks)}) works {format_ns(delay_ns)} "
        f"longer in each step than the median other stage, {case.when(onset, rows, True)}.",
        advice,
        {"delay_per_step_ns": delay_ns, "n_stages": int(case.account.stage.max()) + 1},
        action=Action.REBALANCE,
    )
    return case.with_cost(finding, costed.cost_ns, onset)


def imbalance_finding(case: Case, costed: Costed) -> Finding:
    suspect, rows = costed.suspect, costed.suspect.late_rows
    onset, delay_ns = case.onset(rows), round(np.median(suspect.worst_ns[rows]))
    n_ranks = len(np.unique(suspect.delay_ns[rows].argmax(axis=1)))
    share = case.compared.weight[rows].sum() / case.compared.weight.sum()
    how_often = f"{format_ns(delay_ns)} late in {share:.0%} of the steps"
    if suspect.pattern == Pattern.PAUSES:
        summary, action = f"Ranks pause at different times, so one is {how_often}", Action.FIX_CODE
        advice = (
            "Garbage collection is the usual cause. Turn off its automatic runs, and run it on all "
            "ranks in the same step."
        )
    else:
        summary, action = f"The ranks' work is uneven, so one is {how_often}", Action.REBALANCE
        advice = "Give the ranks equal work, such as batches with the same number of tokens."
        if cause_of(case.replay.host_share(suspect) or 0) == "host":
            advice += (
                " The calls come late, so look at the hosts' work first, such as data loading."
            )
    finding = Finding(
        "imbalance",
        [],
        suspect.pattern.value,
        f"{summary}, {case.when(onset, rows, False)}.",
        f"The late rank keeps changing ({counted(n_ranks, 'rank')} so far), so no machine is at "
        f"fault. {advice}",
        {"delay_per_step_ns": delay_ns, "share_of_steps": float(share), "n_ranks_late": n_ranks},
        action=action,
    )
    return case.with_cost(finding, costed.cost_ns, onset)


def _cause_and_advice(case: Case, change: Change) -> tuple[str, str]:
    has_all_ranks = case.facts.index.has_all_ranks
    if change.is_compute:
        who = "All ranks" if has_all_ranks else "The recorded ranks, and perhaps only these,"
        return "compute", (
            f"{who} spend longer outside NCCL. Look at what changed then: the data, the storage, "
            "the code path or a power limit."
        )
    if not has_all_ranks:
        return "unknown", (
            "The recorded ranks spend longer in NCCL. They may be waiting for a rank that is "
            "missing here, or the network may be slower. Gather all ranks' files to tell which."
        )
    advice = "The transfers take longer. Look at congestion and at other jobs on the network."
    hint = f" {NETWORK_HINT}" if case.facts.comms_without_network_events else ""
    return "network", advice + hint


def slowdown_finding(case: Case, change: Change) -> Finding:
    onset, delay_ns = case.onset(change.rows), change.after_ns - change.before_ns
    cause, advice = _cause_and_advice(case, change)
    finding = Finding(
        "slowdown",
        [],
        cause,
        f"The whole job is {format_ns(delay_ns)} ({delay_ns / change.before_ns:.0%}) slower in "
        f"each step, {case.when(onset, change.rows, True)}.",
        advice,
        {
            "delay_per_step_ns": delay_ns,
            "step_before_ns": change.before_ns,
            "step_after_ns": change.after_ns,
            "compute_change_ns": change.compute_change_ns,
            "transfer_change_ns": change.transfer_change_ns,
        },
    )
    return case.with_cost(finding, change.cost_ns, onset)
