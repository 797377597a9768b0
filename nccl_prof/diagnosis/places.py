"""Adds to a finding where and when it happened: its hosts, its GPUs, its step and its time."""

from dataclasses import replace

from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.diagnosis.findings import Finding


def with_places(finding: Finding, facts: TraceFacts, account: Account | None = None) -> Finding:
    """Fill in a finding's hosts and GPUs from its ranks, and its start from its evidence.

    `account` describes the job's steps. With it, the step at which the fault began is found too.
    """
    index, ranks = facts.index, set(finding.ranks)
    workers = [worker for worker, rank in enumerate(index.world_rank) if rank in ranks]
    since_ns, step = finding.evidence.get("since_ns"), finding.since_step
    if (
        step is None
        and since_ns is not None
        and account
        and account.has_step_numbers(facts.metadata)
    ):
        step = account.step_at(since_ns)
    return replace(
        finding,
        hosts=list(dict.fromkeys(filter(None, (index.host[worker] for worker in workers)))),
        gpu_uuids=list(dict.fromkeys(filter(None, (index.gpu_uuid[worker] for worker in workers)))),
        since_step=step,
        since_unix_ns=None if since_ns is None else facts.unix_ns(since_ns),
    )
