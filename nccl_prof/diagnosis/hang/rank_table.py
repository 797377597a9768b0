"""Groups the ranks of a job that ended badly, by their last call and by what became of them."""

from collections import defaultdict

from nccl_prof.diagnosis.findings import RankGroup
from nccl_prof.diagnosis.hang.calls import Call
from nccl_prof.diagnosis.hang.lives import describe_fate
from nccl_prof.diagnosis.hang.stacks import place_of
from nccl_prof.diagnosis.hang.wait_graph import WaitGraph

# A call's communicator, function, sequence number and progress, as `RankGroup` holds them.
_Described = tuple[str | None, str | None, int | None, str | None]


def latest_call(graph: WaitGraph, worker: int) -> Call | None:
    """Return the call that a worker waits in, or else its oldest pending one, or else its last."""
    standings = graph.standings
    calls = standings.waits_in(worker) or standings.pending.get(worker)
    return calls[0] if calls else standings.last_calls.get(worker)


def place_in_code(graph: WaitGraph, worker: int) -> str | None:
    """Return a worker's line of code, from its stack or else from its latest call."""
    call = latest_call(graph, worker)
    return place_of(graph.lives[worker].stack) or (call.site if call else None)


def rank_groups(graph: WaitGraph, culprits: set[int]) -> list[RankGroup]:
    """Group the ranks that are in the same position.

    The groups of the `culprits`, which are world ranks, come first. The others follow, the largest
    first.
    """
    index, has_heartbeats = graph.index, not (graph.index.is_dump or graph.index.is_tape)
    alike = defaultdict(list)
    for worker, rank in enumerate(index.world_rank):
        call = latest_call(graph, worker)
        described: _Described = None, None, None, None
        if call is not None:
            described = index.comm_name[call.comm], call.func, call.seq, call.progress.value
        process = describe_fate(graph.lives[worker])[0] if has_heartbeats else None
        alike[rank in culprits, described, process, place_in_code(graph, worker)].append(worker)
    rows = []
    for (_, described, process, place), workers in alike.items():
        seen_ns = (
            min(graph.lives[each].last_seen_ns for each in workers) if has_heartbeats else None
        )
        rows.append(RankGroup(index.ranks(workers), *described, process, place, seen_ns))
    return sorted(rows, key=lambda row: (row.ranks[0] not in culprits, -len(row.ranks), row.ranks))
