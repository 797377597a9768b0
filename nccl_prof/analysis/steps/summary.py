"""Sums up a job's steps for a report: how long they take, and where that time goes.

A *family* is a set of communicators that do the same thing for different ranks, such as all
tensor-parallel ones. A rank's *own time* is the time between its NCCL kernels. Inside a kernel, it
is *waiting* until the last rank has started, and the rest is *transfer*.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nccl_base.display import displayable
from nccl_prof.analysis.job_shape import Use
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.analysis.steps.learning import Source
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array
from nccl_prof.reader.shapes import bus_factor

# A family overlaps compute if this share of its kernels do.
_MIN_OVERLAP_SHARE = 0.25
_FUNC_OF_USE = {
    Use.ALL_REDUCE: "AllReduce",
    Use.ALL_GATHER: "AllGather",
    Use.REDUCE_SCATTER: "ReduceScatter",
    Use.SEND_RECV: "SendRecv",
    Use.ALL_TO_ALL: "AlltoAll",
}


@dataclass(frozen=True)
class Transfer:
    """Describes a family's mean operation of one function, for a model to predict its time."""

    func: str
    bytes: int
    n_hosts: int
    n_ranks: int


ExpectedTime = Callable[[Transfer], float]


@displayable
@dataclass(frozen=True)
class FamilyTime:
    """Holds one rank's means for a step. Times are None if nothing could be timed."""

    family: str
    calls: float
    bytes: int
    waiting_ns: int | None
    transfer_ns: int | None
    overlaps_compute: bool  # If so, not all of its time makes the step longer.
    busbw_gb_per_s: float | None  # This and the next are over the transfers of all ranks.
    expected_busbw_gb_per_s: float | None


@displayable
@dataclass(frozen=True)
class Steps:
    n_steps: int
    p50_ns: int
    p99_ns: int
    source: str  # labels or inferred.
    # The rest says where a step goes for the rank with the median own time. These are means, and
    # they leave out the first step.
    rank: int | None
    mean_ns: int | None
    own_ns: int | None
    families: list[FamilyTime]


def _overlapping_families(account: Account) -> Array:
    """Mark the families whose kernels often run beside compute."""
    family = account.family[account.index.comm[account.excerpt.kernels.member]]
    is_overlapped = account.overlap.runs_beside_compute
    n_families = groups.n_groups(account.family)
    share = np.bincount(family, is_overlapped, n_families) / np.bincount(
        family, None, n_families
    ).clip(1)
    overlaps: Array = share >= _MIN_OVERLAP_SHARE
    return overlaps


def _bandwidths(
    account: Account, members: Array, expected: ExpectedTime | None
) -> tuple[float | None, float | None]:
    """Return the bus bandwidth of a family's large transfers, as measured and as expected."""
    usage, index = account.usage, account.index
    n_ranks = int(index.n_ranks[members[0]])
    comm_workers = index.worker[index.comm == index.comm[members[0]]]
    bus_bytes = took_ns = expected_ns = 0.0
    for use, func in _FUNC_OF_USE.items():
        timed = members[usage.n_untimed[members, use] == 0]
        if n_calls := usage.n_calls[timed, use].sum():
            # The kernel of an all-to-all counts what it sends and what it receives.
            n_bytes = usage.bytes[timed, use].sum() / (2 if use == Use.ALL_TO_ALL else 1)
            bus_bytes += n_bytes * bus_factor(func, n_ranks)
            took_ns += usage.transfer_ns[timed, use].sum()
            if expected is not None:
                n_hosts = len(np.unique(index.host_number[comm_workers]))
                mean = Transfer(func, round(n_bytes / n_calls), n_hosts, n_ranks)
                expected_ns += n_calls * expected(mean)
    measured, predicted = (
        float(bus_bytes / ns) if ns > 0 and bus_bytes else None for ns in (took_ns, expected_ns)
    )
    return measured, predicted


def _families(
    account: Account, worker: int, n_steps: float, expected: ExpectedTime | None
) -> list[FamilyTime]:
    """Return one rank's means per step for each family that it uses, the slowest first."""
    usage, index, rows = account.usage, account.index, []
    of_member, overlaps = account.family[index.comm], _overlapping_families(account)
    for number, family in enumerate(account.shape.families):
        members = np.flatnonzero(of_member == number)
        own = members[index.worker[members] == worker]
        if n_calls := usage.n_calls[own].sum():
            is_timed = 2 * usage.n_untimed[own].sum() < n_calls
            waiting_ns, transfer_ns = (
                round(times_ns[own].sum() / n_steps) if is_timed else None
                for times_ns in (usage.waiting_ns, usage.transfer_ns)
            )
            rows.append(
                FamilyTime(
                    family.name,
                    round(float(n_calls / n_steps), 2),
                    round(usage.bytes[own].sum() / n_steps),
                    waiting_ns,
                    transfer_ns,
                    bool(overlaps[number]),
                    *_bandwidths(account, members, expected),
                )
            )
    return sorted(rows, key=lambda row: -(row.waiting_ns or 0) - (row.transfer_ns or 0))


def summarise_steps(account: Account, expected: ExpectedTime | None = None) -> Steps | None:
    """Return the summary, or None if the job has no steps."""
    times, usage = account.all_times, account.usage
    if account.source == Source.NONE or len(times) == 0:
        return None
    # The first step includes making connections, and its beginning is not known.
    took_ns = times.duration_ns[times.step > 0]
    p50_ns, p99_ns = np.quantile(took_ns if len(took_ns) else times.duration_ns, [0.5, 0.99])
    whole = account.ledger.n_steps, round(p50_ns), round(p99_ns), account.source.value
    workers = np.flatnonzero(usage.last_ns > usage.first_ns)
    if len(workers) == 0 or not took_ns.any():
        return Steps(*whole, None, None, None, [])
    n_steps = (usage.last_ns - usage.first_ns)[workers] / took_ns.mean()
    own_ns = usage.own_ns[workers] / n_steps
    median = np.argsort(own_ns, kind="stable")[(len(workers) - 1) // 2]
    worker = int(workers[median])
    families = _families(account, worker, n_steps[median], expected)
    is_known = all(each.waiting_ns is not None for each in families)
    own = round(own_ns[median]) if is_known else None
    return Steps(*whole, account.index.world_rank[worker], round(took_ns.mean()), own, families)
