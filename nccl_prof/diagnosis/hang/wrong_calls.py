"""Finds the hangs that come from calls that disagree between ranks.

A *worker* is one rank of the job, and a *meeting* is a collective, or a send and its receive, in
which some worker is waiting. A `Root` is a root cause.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from nccl_base.units import counted
from nccl_prof.diagnosis.findings import Action
from nccl_prof.diagnosis.hang.calls import (
    Call,
    Disagreement,
    Progress,
    compare_calls,
    describe_disagreement,
    evidence_of,
    name_of,
)
from nccl_prof.diagnosis.hang.root import Root
from nccl_prof.diagnosis.hang.wait_graph import Meeting, WaitGraph


def _as_root(graph: WaitGraph, found: Disagreement, waited_in: Call) -> Root:
    text, evidence = describe_disagreement(found, graph.index), evidence_of(found, graph.index)
    return Root("mismatch", found.workers, waited_in, text, True, Action.FIX_CODE, evidence)


def _compare(graph: WaitGraph, calls: list[Call]) -> Disagreement | None:
    """Compare calls. The earlier calls that break a tie are looked up only if these disagree."""
    if compare_calls(calls, n_ranks := graph.standings.n_needed(calls[0])) is None:
        return None
    return compare_calls(calls, n_ranks, graph.standings.made_before(calls[0].comm))


def calls_in(graph: WaitGraph, meeting: Meeting) -> list[Call]:
    """Return every rank's call of a meeting, including those that finished it and went on."""
    finished = (
        graph.standings.finished_part(worker, meeting.call)
        for worker in meeting.finished + meeting.hidden
    )
    return [*meeting.inside, *meeting.behind, *filter(None, finished)]


def _oldest_collectives(graph: WaitGraph) -> dict[int, list[Call]]:
    """Return each worker's oldest pending call on each communicator, if it is a collective."""
    by_comm = defaultdict(list)
    for calls in graph.standings.pending.values():
        for comm, call in {call.comm: call for call in reversed(calls)}.items():
            if call.peer is None and call.func not in ("Send", "Recv"):
                by_comm[comm].append(call)
    return by_comm


def _other_function(graph: WaitGraph, oldest: list[Call]) -> Disagreement | None:
    """Find ranks that wait in different functions, such as AllReduce against AllGather.

    Each function has its own sequence numbers, so such calls are not in one meeting. `oldest` has
    each rank's oldest pending collective on one communicator. Nothing is reported if some rank may
    simply be further on.
    """
    meetings = (graph.meetings.get(key) for key in {graph.key_of(call) for call in oldest})
    if len({call.func for call in oldest}) < 2 or any(
        each and (each.finished or each.hidden) for each in meetings
    ):
        return None
    if len({(call.func, call.seq) for call in oldest}) > len({call.func for call in oldest}):
        return None
    return _compare(graph, oldest)


def mismatches(graph: WaitGraph) -> Iterator[Root]:
    """Yield the first disagreement on each communicator that has a stuck call."""
    oldest, explained, compared = _oldest_collectives(graph), set[int](), set[int]()
    # A tape ends too soon to show a wait, and calls that disagree are a fault in any case.
    meetings = list(graph.meetings.values()) if graph.index.is_tape else graph.stuck
    for meeting in sorted(meetings, key=lambda each: each.call.call_ns):
        comm = meeting.call.comm
        if comm in explained:
            continue
        found = _compare(graph, calls_in(graph, meeting))
        if found is None and comm not in compared:
            compared.add(comm)
            found = _other_function(graph, oldest[comm])
        if found is not None:
            explained.add(comm)
            yield _as_root(graph, found, meeting.call)


def earlier_mismatch(graph: WaitGraph, meeting: Meeting) -> Root | None:
    """Look for wrong calls that finished, and left data behind on which a later call is stuck.

    First compare the ranks' last finished calls. Then look for a rank that has made more or fewer
    collectives on the communicator than the majority.
    """
    standings, comm = graph.standings, meeting.call.comm
    if graph.index.is_dump:
        return None  # A dump's finished calls may share a `seq`.
    for calls in standings.last_passed_on[comm]:
        if len(calls) > 1 and (found := _compare(graph, calls)):
            return _as_root(graph, found, meeting.call)
    # A call's number is its place among all of a rank's calls, including its sends and receives.
    calls = [call for call in calls_in(graph, meeting) if call.progress != Progress.CALLED]
    votes = Counter(call.number for call in calls).most_common(1)
    if not calls or comm in standings.comms_with_messages or 2 * votes[0][1] <= len(calls):
        return None
    if not (odd := [call for call in calls if call.number != votes[0][0]]):
        return None
    n_more = odd[0].number - votes[0][0]
    how_many = counted(abs(n_more), "more collective" if n_more > 0 else "fewer collective")
    what = f"made {how_many} than the others before {name_of(meeting.call, graph.index)}"
    return Root("mismatch", [c.worker for c in odd], meeting.call, what, action=Action.FIX_CODE)
