"""Turns the root causes of a hang into findings, each with a summary, advice and evidence.

A *worker* is one rank of the job, identified by its index in the trace. A *victim* is a rank that
has a pending call and is not blamed.
"""

from collections import Counter, defaultdict

from nccl_base.units import format_ns, named_ranks
from nccl_prof.diagnosis.findings import Action, Finding
from nccl_prof.diagnosis.hang.calls import name_of, who
from nccl_prof.diagnosis.hang.rank_table import latest_call, place_in_code
from nccl_prof.diagnosis.hang.root import Root
from nccl_prof.diagnosis.hang.wait_graph import WaitGraph
from nccl_prof.diagnosis.labels import Labels, with_labels

# The advice says how long the victims have waited only if that is at least this long.
_MIN_WAIT_TOLD_NS = 10**9
# These are the values of `Root.cause`, in the order in which their findings are listed.
_ORDER = ("mismatch", "dead", "absent", "queued", "deadlock", "stalled", "unknown")
_ADVICE = {
    "absent": "Its process was alive and not in NCCL.",
    "dead": "Look at its log, and at its host's for an out-of-memory kill or a GPU fault.",
    "queued": "Earlier work on its GPU or its stream has not finished: look there, not at NCCL.",
    "stalled": "Look at its GPU and its network links, as with nvidia-smi and the kernel's log.",
    "mismatch": "Every rank must make the same calls with the same arguments. Look for a branch or "
    "a shape that differs between ranks.",
    "deadlock": "Ranks must make their calls in the same order. Put sends and receives that depend "
    "on each other in one group.",
}
_ADVICE_WITHOUT_CULPRIT = {
    "queued": "Earlier work on the GPUs has not finished, or NCCL has stopped reporting progress.",
    "stalled": "The calls agree, as far as they are known. With NCCL_PROF_EVENTS=net, a dead link "
    "would be named.",
    "unknown": "Look at the ranks that it is waiting for. If files are missing or late, look again "
    "when all have arrived.",
}
# These are for several ranks that did the same thing in different calls.
_IN_GENERAL = {
    "absent": "never made calls that others wait in",
    "stalled": "never finished calls that the others did",
}


def _oldest_unfinished(graph: WaitGraph) -> list[dict[str, object]]:
    """Group the ranks that have pending calls by the call that each is held up in."""
    alike, index = defaultdict(list), graph.index
    for call in filter(None, (latest_call(graph, worker) for worker in graph.standings.pending)):
        key = index.comm_name[call.comm], call.func, call.seq, call.bytes, call.progress.value
        alike[key].append(index.world_rank[call.worker])
    return [
        dict(zip(("comm", "func", "seq", "bytes", "state"), key, strict=True), ranks=sorted(ranks))
        for key, ranks in sorted(alike.items(), key=lambda pair: (-len(pair[1]), min(pair[1])))
    ]


def _summary(graph: WaitGraph, roots: list[Root], workers: list[int]) -> str:
    root, what = roots[0], roots[0].what
    if root.call and root.cause in _IN_GENERAL and any(each.what != what for each in roots):
        what = f"{_IN_GENERAL[root.cause]}, such as {name_of(root.call, graph.index)}"
    if root.is_whole:
        return f"The job is hung: {root.what}."
    if root.cause != "dead":
        return f"The job is hung: {who(graph.index, workers)} {what}."
    if len(workers) == 1:
        return f"{graph.index.describe(workers)} failed first: it {what}."
    first = graph.index.world_rank[workers[0]]
    return f"{graph.index.describe(workers)} failed at about the same time: rank {first} {what}."


def _advice(graph: WaitGraph, root: Root, workers: list[int]) -> str:
    if not workers:
        return _ADVICE_WITHOUT_CULPRIT.get(root.cause) or _ADVICE[root.cause]
    advice = _ADVICE[root.cause]
    stack, place = graph.lives[workers[0]].stack, place_in_code(graph, workers[0])
    if root.cause == "absent" and graph.index.is_dump:
        advice = "It was not in NCCL, so look at its log and its stack."
    elif root.cause == "absent" and stack is None:
        advice += " Get its stack with py-spy dump or gdb, or use run --hang-timeout."
    elif stack is not None and stack.is_stopped:
        advice = "Find what stopped it, such as a debugger."
    elif root.action == Action.DRAIN:
        advice = f"The calls agree on all ranks. {advice} Drain the host."
    if len(workers) > 1 and root.cause not in ("mismatch", "deadlock"):
        advice = f"For each: {advice[0].lower()}{advice[1:]}"
    rank = f"Rank {graph.index.world_rank[workers[0]]}"
    if place is not None:
        verb = "made its last call" if stack is None else "is"
        advice += f" {rank} {verb} at {place}."
    elif stack is not None and stack.problem:
        advice += f" {rank} has no stack: {stack.problem}"
    return advice


def _finding(graph: WaitGraph, roots: list[Root], victims: list[int]) -> Finding:
    """Make one finding from roots that have the same cause. The first supplies the details."""
    root, index, facts = roots[0], graph.index, graph.standings.facts
    workers, call = sorted({worker for each in roots for worker in each.workers}), root.call
    meeting = call and graph.meetings.get(graph.key_of(call))
    calls = meeting.inside if meeting else list(filter(None, [call]))
    waited_ns = (
        graph.waited_ns(meeting) if meeting else max(map(graph.silence_ns, calls), default=None)
    )
    waited_ns = None if index.is_dump else waited_ns
    advice = _advice(graph, root, workers)
    if victims:
        is_long = not index.is_tape and (waited_ns or 0) >= _MIN_WAIT_TOLD_NS
        have, were = ("has", "was") if len(victims) == 1 else ("have", "were")
        how = (
            f"{have} been waiting for {format_ns(waited_ns or 0)}" if is_long else f"{were} waiting"
        )
        advice += f" {named_ranks(victims).capitalize()} {how}."
    evidence = {
        "comm": call and index.comm_name[call.comm],
        "func": call and call.func,
        "seq": call and call.seq,
        "waited_ns": waited_ns,
        "since_ns": min((each.since_ns for each in calls), default=root.evidence.get("ended_ns")),
        "oldest_unfinished": _oldest_unfinished(graph),
        "place": place_in_code(graph, workers[0]) if workers else None,
    }
    actions = {each.action for each in roots}
    finding = Finding(
        "hang",
        index.ranks(workers),
        root.cause,
        _summary(graph, roots, workers),
        advice,
        evidence | root.evidence,
        victims,
        waited_ns,
        None if waited_ns is None else min(waited_ns / max(facts.metadata.last_seen_ns, 1), 1),
        action=root.action if len(actions) == 1 else Action.INVESTIGATE,
    )
    steps = [each.step for each in calls if each.step is not None]
    return with_labels(finding, Labels(Counter(each.region for each in calls), steps), facts)


def findings_of(graph: WaitGraph, roots: list[Root]) -> list[Finding]:
    """Make one finding for each cause."""
    culprits = {worker for root in roots for worker in root.workers}
    victims = graph.index.ranks(graph.standings.pending.keys() - culprits)
    return [
        _finding(graph, alike, victims)
        for cause in _ORDER
        if (alike := [root for root in roots if root.cause == cause])
    ]
