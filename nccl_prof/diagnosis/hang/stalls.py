"""Explains a hang whose calls agree and whose ranks are alive.

Either a rank has not come to a call that others wait in, or all have come and the call does not
finish. Each explanation is a `Root`, which is a root cause. A *worker* is one rank of the job, a
*meeting* is a call that some workers wait in, and a *dump* comes from PyTorch's flight recorder.
"""

from collections import Counter
from collections.abc import Iterator

from nccl_base.units import named_ranks
from nccl_prof.diagnosis.findings import Action
from nccl_prof.diagnosis.hang.calls import Progress, name_of
from nccl_prof.diagnosis.hang.root import Root
from nccl_prof.diagnosis.hang.stacks import is_making_communicator
from nccl_prof.diagnosis.hang.wait_graph import (
    MIN_WAIT_BESIDE_WORK_NS,
    TIMES_LONGEST_WAIT,
    Meeting,
    Sink,
    WaitGraph,
)
from nccl_prof.diagnosis.hang.wrong_calls import calls_in
from nccl_prof.reader.shapes import WAIT_FOR_ALL

# It takes this many ranks for a majority to show that one of them is behind.
_MIN_TO_COMPARE = 3


def not_coming(graph: WaitGraph, worker: int, meeting: Meeting) -> Root:
    """Explain why a worker that waits in no call has not come to a meeting."""
    index, life, call = graph.index, graph.lives[worker], meeting.call
    since_ns = call.call_ns if index.is_tape else max(call.call_ns, life.last_progress_ns)
    if graph.waited_ns(meeting) >= MIN_WAIT_BESIDE_WORK_NS:
        since_ns = call.call_ns
    patience_ns = min(graph.stall_ns, graph.waited_ns(meeting)) / 2
    waiting = f"{name_of(call, index)} is waiting for rank {index.world_rank[worker]}"
    # To be blamed, the worker must have been seen alive for a good part of the wait.
    is_unseen = life.last_seen_ns - since_ns < patience_ns or worker in graph.meetings_of
    if is_unseen and not index.is_dump:
        what = f"{waiting}, whose files end too early to judge it"
        return Root("unknown", [], call, what, True, evidence={"files_are_late": True})
    if worker in meeting.doubtful:
        return Root("unknown", [], call, f"{waiting}, which did not record all of its calls", True)
    if life.stack is not None and is_making_communicator(life.stack):
        return Root("unknown", [], call, f"{waiting}, which is making a communicator", True)
    if own := graph.standings.pending.get(worker):
        return Root(
            "queued",
            [worker],
            call,
            f"called {name_of(own[0], index)}, and its kernel never started",
        )
    what = f"never called {name_of(call.counterpart, index)}"
    if graph.is_progress_hidden(worker) and call.progress != Progress.CALLED:
        what += f", or is itself waiting in its last {graph.standings.last_calls[worker].func}, "
        what += "which NCCL did not time"
    return Root("absent", [worker], call, what)


def _action(graph: WaitGraph, meeting: Meeting, workers: list[int]) -> Action:
    """Advise draining a host only if all `workers` are on it, and all calls are known to agree."""
    calls = calls_in(graph, meeting)
    is_known = len(calls) == graph.standings.n_needed(meeting.call) and all(
        call.bytes and call.dtype and (call.root is not None or call.func in WAIT_FOR_ALL)
        for call in calls
    )
    # NCCL may report an earlier call's times for one that hangs, so a finish needs later work too.
    if meeting.finished and not graph.index.is_dump:
        is_known &= any(graph.standings.has_gone_on(call.worker, call) for call in calls)
    hosts = {graph.index.host[worker] for worker in workers}
    is_one_machine = len(workers) == 1 or (len(hosts) == 1 and hosts != set(graph.index.host))
    return Action.DRAIN if is_known and is_one_machine else Action.INVESTIGATE


def not_finishing(graph: WaitGraph, meeting: Meeting) -> Root:
    """Explain a meeting that is stuck although it waits for no rank that was recorded."""
    index, call, facts = graph.index, meeting.call, graph.standings.facts
    name, inside = name_of(call, index), [each.worker for each in meeting.inside]
    members = [facts.metadata.members[each] for each in facts.activity.stuck_senders if each >= 0]
    senders = sorted({each.worker for each in members if each.comm == call.comm} & set(inside))
    if 0 < len(senders) < len(inside):
        what = f"never finished {name}, because the network never finished a send"
        return Root("stalled", senders, call, what, action=_action(graph, meeting, senders))
    if meeting.hidden:
        what = f"{name} was called on every rank and has not ended, and NCCL does not report how "
        return Root("stalled", [], call, f"{what}far each has got", True)
    if meeting.finished:
        # In a Broadcast or a Reduce, the ranks further down the chain wait for the stuck one.
        if len(inside) <= (len(meeting.finished) if call.func in WAIT_FOR_ALL else 1):
            what = f"never finished {name}, which the others did"
            return Root("stalled", inside, call, what, action=_action(graph, meeting, inside))
        what = (
            f"{name} finished on {named_ranks(index.ranks(meeting.finished))}, and not on the rest"
        )
        return Root("stalled", [], call, what, True)
    if meeting.n_unrecorded:
        return unrecorded(graph, meeting)
    if behind := _laggards(graph, meeting):
        return Root("stalled", behind, call, f"called {name} and then, unlike the rest, stopped")
    is_seen = all(each.progress == Progress.RUNNING for each in meeting.inside)
    how = "has started" if is_seen and index.has_channels.any() else "was called"
    return Root("stalled", [], call, f"{name} {how} on every rank, and ends on none", True)


def unrecorded(graph: WaitGraph, meeting: Meeting) -> Root:
    """Explain a meeting that needs ranks of which there is no record."""
    call, name = meeting.call, name_of(meeting.call, graph.index)
    # A roster lists a communicator's world ranks. Not every source has one.
    if (roster := graph.standings.facts.metadata.rosters.get(call.comm)) is None:
        return Root(
            "unknown", [], call, f"{name} may be waiting for a rank that was not recorded", True
        )
    needed = roster if call.peer is None else [roster[call.peer]]
    missing = sorted(set(needed) - set(graph.index.world_rank))
    what = f"{name} may be waiting for {named_ranks(missing)}, of which there is no dump"
    return Root("unknown", [], call, what, True, evidence={"missing_dumps": missing})


def never_started(graph: WaitGraph) -> Iterator[Root]:
    """Report a job whose calls are all queued, and have been for far longer than is usual."""
    calls = [own[0] for own in graph.standings.pending.values()]
    if graph.meetings or graph.index.is_tape or not calls:
        return
    longest_ns = graph.standings.facts.activity.longest_queued_ns
    patience_ns = max(graph.stall_ns, TIMES_LONGEST_WAIT * longest_ns * (not graph.has_timeout))
    if min(map(graph.silence_ns, calls)) >= patience_ns:
        ranks = named_ranks(graph.index.ranks(call.worker for call in calls))
        what = f"no kernel has started since {ranks} called {name_of(calls[0], graph.index)}"
        yield Root("queued", [], calls[0], what, True)


def _laggards(graph: WaitGraph, meeting: Meeting) -> list[int]:
    """Return those in a dump's meeting that have made fewer calls since than most of the others.

    Ranks that wait in one place have run the same code, so their hosts should have got as far.
    """
    standings, waiters, behind = graph.standings, {call.worker for call in meeting.inside}, set()
    if not graph.index.is_dump:
        return []
    for comm in {call.comm for worker in waiters for call in standings.pending[worker]}:
        comm_waiters = [
            worker for worker in standings.worker_of_rank[comm].values() if worker in waiters
        ]
        reached = [standings.reached(worker, comm) for worker in comm_waiters]
        usual, n_usual = Counter(reached).most_common(1)[0]
        if len(comm_waiters) >= _MIN_TO_COMPARE and 2 * n_usual > len(comm_waiters):
            behind |= {
                worker for worker, seq in zip(comm_waiters, reached, strict=True) if seq < usual
            }
    return sorted(behind) if 2 * len(behind) < len(waiters) else []


def stopped_early(graph: WaitGraph, meetings: list[Meeting], named: set[int]) -> Iterator[Root]:
    """Find the ranks of a dump that look like victims, but stopped calling before the others.

    `named` has the workers that have been blamed already.
    """
    # The first and the last rank often wait for their GPUs, in order to log.
    ends = {0, max(graph.index.world_rank)}
    for meeting in meetings:
        workers = [w for w in _laggards(graph, meeting) if graph.index.world_rank[w] not in ends]
        if workers := [worker for worker in workers if worker not in named]:
            name = name_of(meeting.call, graph.index)
            what = f"stopped calling sooner than the others that wait in {name}"
            yield Root("absent", workers, meeting.call, what)


def only_posted(graph: WaitGraph, circle: Sink) -> Root | None:
    """Explain a cycle of waits in a dump, if it rests on a send or receive that need not block.

    A receive may be posted long before it is needed. So a rank that has only that unfinished, and
    that never called the collective that the others wait in, is absent and not deadlocked.
    """
    meeting = max(circle.meetings, key=lambda each: len(each.inside))
    if not graph.index.is_dump or meeting.call.peer is not None:
        return None
    pending = graph.standings.pending
    workers = [w for w in meeting.absent if all(call.peer is not None for call in pending[w])]
    what = f"never called {name_of(meeting.call, graph.index)}"
    return Root("absent", workers, meeting.call, what) if workers else None


def missing_dumps(graph: WaitGraph) -> Iterator[Root]:
    """Report the ranks that are waited for, and that left no dump."""
    if meeting := next((each for each in graph.stuck if each.n_unrecorded), None):
        yield unrecorded(graph, meeting)
