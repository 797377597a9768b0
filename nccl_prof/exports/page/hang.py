"""Gathers what the HTML page shows of a hung job: the end of its timeline, and its stacks."""

from collections import defaultdict
from dataclasses import dataclass

from nccl_base.units import named_ranks
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.diagnosis.findings import Finding
from nccl_prof.diagnosis.hang.lives import Lives
from nccl_prof.exports.page.step_charts import is_from_summaries
from nccl_prof.exports.page.timeline_excerpts import Excerpt, bars_around, sample_workers
from nccl_prof.reader.call_sites import Frame
from nccl_prof.sql.database import Database

# About this many of each rank's operations are in view before the job stops.
_OPS_BEFORE_HANG = 5
_MIN_VIEW_NS = 1000
# These limits keep the page small, even if every rank has a deep stack of its own.
_MAX_STACKS = 16
_MAX_FRAMES = 60

# This finds when the hang began: the latest start of an unfinished operation. If none has started,
# it takes the earliest call of one, and failing that the last end or call of any operation.
_ONSET = """
SELECT coalesce(max(start_ns), min(call_ns), (SELECT max(coalesce(end_ns, call_ns)) FROM ops), 0)
FROM ops ANTI JOIN raw_abandoned_members USING (worker, comm)
WHERE state IN ('running', 'queued', 'aborted')"""


@dataclass(frozen=True)
class SharedStack:
    """Holds the stack that some ranks' main threads had in common."""

    ranks: str
    is_blamed: bool
    lines: list[str]  # The innermost frame comes first.


def ending_of(database: Database, findings: list[Finding]) -> Excerpt | None:
    """Return the last operations of a hung job, or None if it is not hung."""
    if not (
        hangs := [each for each in findings if each.kind == "hang" and not is_from_summaries(each)]
    ):
        return None
    index = database.index
    worker_of = {rank: at for at, rank in enumerate(index.world_rank)}
    blamed = [rank for each in hangs for rank in each.ranks if rank in worker_of]
    waiting = [each["ranks"][0] for each in hangs[0].evidence.get("oldest_unfinished", [])]
    wanted = [worker_of[rank] for rank in [*blamed[:1], *waiting, *blamed] if rank in worker_of]
    workers = sample_workers(range(index.n_workers), wanted)
    ((onset_ns,),) = database.execute(_ONSET).fetchall()
    bars = bars_around(database, workers, onset_ns)
    starts_ns = sorted((bar.from_ns for bar in bars if bar.from_ns <= onset_ns), reverse=True)
    first_ns = min([onset_ns, *starts_ns[: (_OPS_BEFORE_HANG + 1) * len(workers)]])
    last_ns = max([onset_ns + _MIN_VIEW_NS, *(bar.from_ns for bar in bars if index.is_dump)])
    return Excerpt(
        title="Where the job stopped",
        view_ns=(first_ns, last_ns + (last_ns - first_ns) // 4),
        ranks=index.ranks(workers),
        n_ranks=index.n_workers,
        bars=bars,
        marked_ranks=sorted(set(blamed) & set(index.ranks(workers))),
    )


def _line(frame: Frame) -> str:
    if frame.line:
        return str(frame)
    # A native function with no name is known by its address, which differs in every process.
    return frame.file if frame.function.startswith("0x") else f"{frame.file} in {frame.function}"


def _shortened(lines: tuple[str, ...]) -> list[str]:
    more = [f"... and {len(lines) - _MAX_FRAMES:,} more"] if len(lines) > _MAX_FRAMES else []
    return [*lines[:_MAX_FRAMES], *more]


def shared_stacks(facts: TraceFacts, blamed: set[int]) -> list[SharedStack]:
    """Group the ranks by their main thread's stack. The `blamed` ranks come first."""
    ranks_of_stack = defaultdict(list)
    for rank, life in zip(facts.index.world_rank, Lives(facts).of_worker, strict=True):
        if life.stack is not None and life.stack.threads:
            ranks_of_stack[rank in blamed, tuple(map(_line, life.stack.threads[0]))].append(rank)
    ordered = sorted(ranks_of_stack.items(), key=lambda item: (not item[0][0], -len(item[1])))
    return [
        SharedStack(named_ranks(ranks).capitalize(), is_blamed, _shortened(lines))
        for (is_blamed, lines), ranks in ordered[:_MAX_STACKS]
    ]
