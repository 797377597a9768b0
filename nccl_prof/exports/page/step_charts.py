"""Computes the data of the two charts that lead the page: step time, and each rank's own time.

A rank's *own time* is the part of a step in which none of its NCCL kernels runs. Its *excess* is
how much longer that is than a `Reference`. These are the same references that the diagnosis uses,
so that the chart and the findings agree.

`account` holds what is known about the job's steps. `compared` holds tables of own time and excess,
with a row for each step and a column for each *worker*, which is one rank of the job.
"""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from nccl_base.units import format_ranks
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.analysis.steps.cells import StepTimes
from nccl_prof.diagnosis.findings import Finding
from nccl_prof.diagnosis.slowdown.peers import Comparison
from nccl_prof.diagnosis.slowdown.stages import stage_work_ns
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array

# A chart has no more pixels than this across.
_MAX_POINTS = 1000
# Own times are stored as multiples of this share of a step, since small integers compress well.
_RESOLUTION = 1 / 5000
# Unless a slowdown says when the job changed, its first quarter counts as its early steps.
_EARLY_SHARE = 0.25
# With no finding, a delay must be this share of a step to get the darkest colour. The jitter of
# healthy jobs is 1 to 2%, and so stays pale.
_DARKEST_SHARE = 0.3
# To get the darkest colour, a delay must also be this many times the smallest that can be a fault.
# That matters where ranks take turns at one GPU, and so differ widely with no fault.
_MIN_DARKEST_FACTOR_WITH_FINDING, _MIN_DARKEST_FACTOR = 2, 5
_MISSING = -1


class Reference(str, Enum):
    """Says what a rank's own time is compared with."""

    PEERS = "peers"  # The ranks that made the same calls in the same step.
    EARLIER = "earlier"  # The same rank in the job's early steps.
    STAGES = "stages"  # The other stages of the pipeline.


REFERENCE_OF_KIND = {
    "straggler": Reference.PEERS,
    "imbalance": Reference.PEERS,
    "slowdown": Reference.EARLIER,
    "slow_stage": Reference.STAGES,
}


@dataclass(frozen=True)
class StepCurve:
    """Has a point for each step, or for each run of steps if there are too many to draw."""

    first_step: list[int]
    last_step: list[int]
    median_ns: list[int]
    longest_ns: list[int]
    n_warm_up: int  # This many steps are left out at the start.
    marks: list[int | None]  # For each finding, the step in which it began.


@dataclass(frozen=True)
class OwnTimeRow:
    label: str  # Its rank, or its ranks if several share the row.
    first_rank: int
    host: str
    group: str  # The name of its stage or its host, if the job has several.
    blamed: dict[int, int]  # By a finding's index, the first rank that it blames in this row.


@dataclass(frozen=True)
class OwnTimes:
    """Holds tables with a list for each row, and a value in it for each step."""

    steps: list[int]
    is_sample: bool  # Whether only some of the job's steps were kept.
    rows: list[OwnTimeRow]
    block: int  # Up to this many ranks share a row, which has their largest values.
    unit_ns: float  # The tables hold multiples of this, or -1 where a rank has no such step.
    own: list[list[int]]
    excess: dict[Reference, list[list[int]]]
    darkest_ns: dict[Reference, int]
    noise_ns: int  # A smaller excess is never a fault.
    first_reference: Reference  # The page shows this one until the user chooses another.


def is_from_summaries(finding: Finding) -> bool:
    """Tell whether a finding rests only on the summaries that `monitor` kept.

    Its operations are no longer in the trace, so no chart can show it.
    """
    return finding.evidence.get("source") == "summaries"


def _shown_by(reference: Reference, findings: list[Finding]) -> list[Finding]:
    """Return the findings that show when own time is compared with this reference."""
    return [
        finding
        for finding in findings
        if REFERENCE_OF_KIND.get(finding.kind) == reference and not is_from_summaries(finding)
    ]


def step_numbers(account: Account, times: StepTimes) -> Array:
    """Return the steps' labels. If the labels ever go back, number the steps in their order."""
    return times.number if (np.diff(account.all_times.number) > 0).all() else times.step


def _onset_step(account: Account, finding: Finding) -> int | None:
    """Return the number of the step in which a finding began, or None if it has no start."""
    if (since_ns := finding.evidence.get("since_ns")) is None:
        return None
    times = account.all_times
    numbers = step_numbers(account, times)
    if numbers is times.number and finding.since_step is not None:
        return finding.since_step
    return int(numbers[max(int(np.searchsorted(times.start_ns, since_ns, "right")) - 1, 0)])


def after_warm_up(account: Account, compared: Comparison) -> StepTimes:
    """Return the times of the steps after the warm-up, which always includes step 0."""
    return account.all_times.take(account.all_times.step >= max(compared.n_warm_up, 1))


def step_curve(account: Account, compared: Comparison, findings: list[Finding]) -> StepCurve:
    """Return the time of every step after the warm-up."""
    times = after_warm_up(account, compared)
    number = step_numbers(account, times)
    point = np.arange(len(times)) // -(-len(times) // _MAX_POINTS)
    return StepCurve(
        first_step=groups.group_min(number, point).tolist(),
        last_step=groups.group_max(number, point).tolist(),
        median_ns=groups.lower_median(times.duration_ns, point).tolist(),
        longest_ns=groups.group_max(times.duration_ns, point).tolist(),
        n_warm_up=len(account.all_times) - len(times),
        marks=[_onset_step(account, finding) for finding in findings],
    )


def _over_earlier_steps(compared: Comparison, findings: list[Finding]) -> Array:
    """Return each own time, less the same rank's median before the job slowed down."""
    times, cells = compared.times, compared.cells
    n_early = round(_EARLY_SHARE * len(times))
    if onsets_ns := [each.evidence["since_ns"] for each in _shown_by(Reference.EARLIER, findings)]:
        n_early = int(np.searchsorted(times.start_ns, min(onsets_ns)))
    step, worker = np.nonzero(cells.is_present[: max(n_early, 1)])
    n_workers = cells.own_ns.shape[1]
    early_ns = groups.lower_median(cells.own_ns[step, worker], worker, n_workers)
    return np.where(groups.group_count(worker, n_workers) > 0, cells.own_ns - early_ns, 0)


def over_other_stages(account: Account, compared: Comparison) -> Array:
    """Return how much longer each rank works in each step than the median other stage."""
    stages = range(groups.n_groups(account.stage))
    work_ns = np.stack([stage_work_ns(account, compared, stage) for stage in stages], axis=1)
    others_ns = np.stack([np.median(np.delete(work_ns, s, axis=1), axis=1) for s in stages], axis=1)
    of_stage_ns = (work_ns - others_ns) * (work_ns.min(axis=1, keepdims=True) > 0)
    excess_ns: Array = of_stage_ns[:, account.stage] * (account.stage >= 0) + compared.excess_ns
    return excess_ns


def darkest_ns(compared: Comparison, findings: list[Finding], reference: Reference) -> int:
    """Return the delay that gets the darkest colour. Only a finding makes a small delay dark."""
    delays_ns = [each.evidence["delay_per_step_ns"] for each in _shown_by(reference, findings)]
    least_ns, step_ns = (
        float(np.median(x)) for x in (compared.least_ns, compared.times.duration_ns)
    )
    if not delays_ns:
        return round(max(_DARKEST_SHARE * step_ns, _MIN_DARKEST_FACTOR * least_ns))
    # The smallest fault sets the scale, so that it stays visible beside a large one.
    return round(max(float(min(delays_ns)), _MIN_DARKEST_FACTOR_WITH_FINDING * least_ns))


def _rows(
    account: Account, workers_of_row: list[Array], findings: list[Finding]
) -> list[OwnTimeRow]:
    index, rows = account.index, []
    blamed = [set(each.ranks) if each.kind in REFERENCE_OF_KIND else set() for each in findings]
    has_stages, has_hosts = groups.n_groups(account.stage) > 1, account.shape.n_hosts > 1
    for workers in workers_of_row:
        ranks, first = index.ranks(workers.tolist()), workers[0]
        stage = f"stage {account.stage[first]}" if account.stage[first] >= 0 else "no stage"
        host = index.host[first] if len(set(index.host_number[workers])) == 1 else ""
        rows.append(
            OwnTimeRow(
                label=format_ranks(ranks),
                first_rank=ranks[0],
                host=host,
                group=stage if has_stages else index.host[first] if has_hosts else "",
                blamed={at: min(own) for at, each in enumerate(blamed) if (own := each & {*ranks})},
            )
        )
    return rows


def own_times(
    account: Account, compared: Comparison, findings: list[Finding], max_cells: int
) -> OwnTimes:
    """Return each rank's own time in each step, with the ranks in order of stage and host."""
    index, cells = account.index, compared.cells
    order = np.lexsort((np.array(index.world_rank), index.host_number, account.stage))
    block = min(-(-cells.own_ns.size // max_cells), index.n_workers)
    row_starts = np.arange(0, index.n_workers, block)
    unit_ns = max(_RESOLUTION * float(np.median(compared.times.duration_ns)), 1)

    def as_table(times_ns: Array) -> list[list[int]]:
        units = np.where(cells.is_present, np.rint(times_ns.clip(0) / unit_ns), _MISSING)
        table: list[list[int]] = (
            np.maximum.reduceat(units.T[order], row_starts).astype(np.int64).tolist()
        )
        return table

    excess_ns = {
        Reference.PEERS: compared.excess_ns,
        Reference.EARLIER: _over_earlier_steps(compared, findings),
    }
    if groups.n_groups(account.stage) > 1:
        excess_ns[Reference.STAGES] = over_other_stages(account, compared)
    wanted = [key for each in findings for key in excess_ns if _shown_by(key, [each])]
    return OwnTimes(
        steps=step_numbers(account, compared.times).tolist(),
        is_sample=len(account.ledger.times) < account.ledger.n_steps,
        rows=_rows(account, np.split(order, row_starts[1:]), findings),
        block=block,
        unit_ns=unit_ns,
        own=as_table(cells.own_ns),
        excess={reference: as_table(each) for reference, each in excess_ns.items()},
        darkest_ns={each: darkest_ns(compared, findings, each) for each in excess_ns},
        noise_ns=round(np.median(compared.least_ns)),
        first_reference=next(iter(wanted), Reference.PEERS),
    )
