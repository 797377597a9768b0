"""Explains a circle of ranks that wait for each other, and finds the one that is out of step.

The circle is a strongly connected part of the wait graph, and may hold several cycles. Its nodes
are *workers*, which are the job's ranks, and *meetings*, which are the calls that they wait in.

If one rank's bug made the circle, then every cycle passes through that rank. The ranks with that
property are the *suspects*, and often there is only one. Otherwise, the one to blame is the one
whose calls broke their usual pattern.
"""

from graphlib import CycleError, TopologicalSorter

from nccl_base.units import counted, named_ranks
from nccl_prof.diagnosis.findings import Action
from nccl_prof.diagnosis.hang.calls import name_of, who
from nccl_prof.diagnosis.hang.root import Root
from nccl_prof.diagnosis.hang.wait_graph import Meeting, Sink, WaitGraph

# The finding spells out this many of the waits, and only counts the rest.
_MAX_LINKS_TOLD = 4
# Each suspect takes a pass over the graph, and a longer circle would not single one out.
_MAX_SUSPECTS = 16
# A rank must have made this many calls before they can count as a pattern.
_MIN_HISTORY = 8


def _a_cycle(graph: WaitGraph, circle: Sink, without: int | None = None) -> list[int]:
    """Return the workers on one cycle that avoids the worker `without`, or [] if there is none."""
    edges: dict[Meeting | int, list[Meeting] | list[int]] = {m: m.lacking for m in circle.meetings}
    edges |= {worker: graph.meetings_of[worker] for worker in circle.workers if worker != without}
    try:
        TopologicalSorter[Meeting | int](edges).prepare()
    except CycleError as error:
        return sorted({node for node in error.args[1] if isinstance(node, int)})
    return []


def _follows_its_pattern(graph: WaitGraph, worker: int) -> bool:
    """Tell whether the later half of a worker's recent calls repeats earlier ones exactly."""
    waiting = graph.standings.waits_in(worker)[0]
    calls = graph.standings.facts.activity.recent_calls.of_worker(worker, waiting.call_ns)
    n_later = len(calls) // 2
    return len(calls) >= _MIN_HISTORY and any(
        calls[-n_later:] == calls[-n_later - period : -period]
        for period in range(1, len(calls) - n_later + 1)
    )


def _out_of_step(graph: WaitGraph, circle: Sink, suspects: list[int]) -> list[int]:
    """Return the workers to blame, or [] if that is not clear."""
    if any(meeting.doubtful for meeting in circle.meetings):
        return []
    if len(suspects) == 1:
        return suspects
    calls = {(each.call.func, each.call.seq) for each in circle.meetings}
    is_of_pairs = all(graph.standings.n_needed(each.call) == 2 for each in circle.meetings)
    # Two ranks disagree with each other, or all make the same mistake, such as sending first.
    is_same_message = len(calls) == 1 and circle.meetings[0].call.peer is not None
    if is_of_pairs and (len(circle.workers) == 2 or is_same_message):
        return circle.workers
    odd = [worker for worker in suspects if not _follows_its_pattern(graph, worker)]
    if len(odd) != 1:
        return []
    # If those that wait with it have left their patterns too, then the whole job has moved on.
    beside = (call.worker for call in graph.meetings_of[odd[0]][0].inside)
    fellow = next((worker for worker in beside if worker != odd[0]), None)
    return odd if fellow is None or _follows_its_pattern(graph, fellow) else []


def _link(graph: WaitGraph, meeting: Meeting) -> str:
    """Return text such as "rank 2 waits to receive from rank 3"."""
    index, call = graph.index, meeting.call
    inside = named_ranks(index.ranks(each.worker for each in meeting.inside))
    lacking = named_ranks(index.ranks(meeting.lacking))
    if call.peer is None:
        wait = "waits" if len(meeting.inside) == 1 else "wait"
        return f"{inside} {wait} for {lacking} in {name_of(call, index)}"
    return f"{inside} waits to {'send to' if call.func == 'Send' else 'receive from'} {lacking}"


def deadlock(graph: WaitGraph, circle: Sink) -> Root:
    """Describe the waits of a circle, and name the rank to blame if there is a clear one."""
    index, on_cycle = graph.index, _a_cycle(graph, circle)
    suspects = on_cycle if len(on_cycle) <= _MAX_SUSPECTS else []
    suspects = [worker for worker in suspects if not _a_cycle(graph, circle, without=worker)]
    workers = _out_of_step(graph, circle, suspects)
    meetings = sorted(circle.meetings, key=lambda each: (len(each.inside), each.call.worker))
    links = [_link(graph, each) for each in meetings[:_MAX_LINKS_TOLD]]
    if len(meetings) > _MAX_LINKS_TOLD:
        links.append(f"so on through {counted(len(meetings) - _MAX_LINKS_TOLD, 'more call')}")
    text, funcs = f"{', '.join(links[:-1])}, and {links[-1]}", {m.call.func for m in meetings}
    if funcs in ({"Send"}, {"Recv"}):
        nobody = "neither" if len(meetings) == 2 else "none"
        text += f"; {nobody} {'receives' if funcs == {'Send'} else 'sends'}"
    if len(workers) == 1:
        text += f"; {who(index, workers)} is out of step"
    elif suspects and not workers:
        text += f"; one of {named_ranks(index.ranks(suspects))} is out of step"
    evidence: dict[str, object] = {"suspects": index.ranks(workers or suspects)}
    call = meetings[-1].call
    return Root("deadlock", sorted(workers), call, text, True, Action.FIX_CODE, evidence)
