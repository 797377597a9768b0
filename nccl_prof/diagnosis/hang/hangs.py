"""Explains why a job has stopped, from a trace, a tape or flight recorder dumps.

It looks for *roots*, which are root causes. The order matters, because to blame the wrong rank is
worse than to blame none. Calls that disagree come first, then ranks that have died, and only then
the *sinks*, which are the places where the graph of who waits for whom ends.

The package's docstring defines the three sources, and the terms worker and meeting.
"""

import time
from dataclasses import dataclass, field

from nccl_base.units import format_ns
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.diagnosis.findings import Finding, RankGroup
from nccl_prof.diagnosis.hang import stalls, wrong_calls
from nccl_prof.diagnosis.hang.calls import Progress
from nccl_prof.diagnosis.hang.deadlocks import deadlock
from nccl_prof.diagnosis.hang.failures import Failures
from nccl_prof.diagnosis.hang.lives import DEAD_NS, Fate, Lives
from nccl_prof.diagnosis.hang.rank_table import rank_groups
from nccl_prof.diagnosis.hang.root import Root
from nccl_prof.diagnosis.hang.stacks import hang_in_set_up
from nccl_prof.diagnosis.hang.standings import Standings, unfinished_calls
from nccl_prof.diagnosis.hang.wait_graph import (
    MIN_STALL_NS,
    TIMES_LONGEST_WAIT,
    Meeting,
    Sink,
    WaitGraph,
)
from nccl_prof.diagnosis.hang.wording import findings_of
from nccl_prof.diagnosis.places import with_places

# The last records of a job that is cancelled may be written this long after they were made.
_MIN_DOUBTFUL_WAIT_NS = 200_000_000


@dataclass(frozen=True)
class Hung:
    """Holds the result of a search for a hang. It has no findings if there is no hang."""

    findings: list[Finding] = field(default_factory=list)
    last_calls: list[RankGroup] = field(default_factory=list)
    blind_spot: str | None = None  # This says why the job may be hung, though there is no finding.
    # This says why the job may not be healthy. It follows the words "the job cannot be cleared:".
    doubt: str | None = None
    problems: list[str] = field(default_factory=list)  # These are about files that were left out.


def _explain(graph: WaitGraph, sink: Sink, wanted_in: dict[int, Meeting]) -> Root:
    """Explain one sink. `wanted_in` gives, for each awaited worker, a meeting that waits for it."""
    if not sink.meetings:
        return stalls.not_coming(graph, sink.workers[0], wanted_in[sink.workers[0]])
    if earlier := wrong_calls.earlier_mismatch(graph, sink.meetings[0]):
        return earlier
    if not sink.workers:
        return stalls.not_finishing(graph, sink.meetings[0])
    return stalls.only_posted(graph, sink) or deadlock(graph, sink)


def _without_side_effects(graph: WaitGraph, found: list[Root], has_others: bool) -> list[Root]:
    """Drop the roots of cause "stalled" that may only be an effect of another root.

    `has_others` says whether a mismatch or a dead rank has already been found.
    """
    if graph.index.is_tape:
        # A tape has no heartbeats, so a kernel that has not moved yet may only be slow.
        return [root for root in found if root.cause in ("absent", "mismatch", "deadlock")]
    has_others |= any(root.workers and root.cause != "stalled" for root in found)
    if has_others and not graph.index.is_dump:
        return [root for root in found if root.cause != "stalled"]
    # Ranks that share a kernel with a hung send look stalled in their other sends.
    waiting = {w for w, own in graph.meetings_of.items() if any(m.behind or m.absent for m in own)}
    return [root for root in found if root.cause != "stalled" or waiting.isdisjoint(root.workers)]


def _roots(graph: WaitGraph) -> list[Root]:
    """Return the root causes of a hang, or [] if the job is not hung."""
    roots, failures = list(wrong_calls.mismatches(graph)), Failures(graph)
    mismatched = {root.call.comm for root in roots if root.call}
    settled: set[Meeting | int] = {each for each in graph.stuck if each.call.comm in mismatched}
    if dead := list(failures.roots()):
        roots += dead
        settled |= failures.workers
        settled |= {m for m in graph.stuck if failures.workers.intersection(graph.gone_from(m))}

    # A worker is described by the largest meeting that it has surely not come to.
    by_weight = sorted(graph.stuck, key=lambda meeting: (not meeting.doubtful, len(meeting.inside)))
    wanted_in = {worker: meeting for meeting in by_weight for worker in meeting.lacking}
    sinks = list(graph.sinks(settled))
    found = [_explain(graph, sink, wanted_in) for sink in sinks]
    found = _without_side_effects(graph, found, has_others=bool(roots))
    roots += [root for root in found if root.workers or root.cause in ("mismatch", "deadlock")]

    if graph.index.is_dump:
        explained = settled.union(*(sink.meetings for sink in sinks))
        victims = [meeting for meeting in graph.stuck if meeting not in explained]
        named = {worker for root in roots for worker in root.workers}
        roots += [*stalls.stopped_early(graph, victims, named), *stalls.missing_dumps(graph)]
    if roots:
        return roots
    # Nobody can be blamed, so one description of where the job stands is enough.
    return found[:1] or list(stalls.never_started(graph))


def _blind_spot(graph: WaitGraph, has_stopped: bool) -> str | None:
    """Say why a job may be hung in a way that its trace does not show."""
    facts, workers = graph.standings.facts, range(graph.index.n_workers)
    if graph.index.is_tape:
        return "the tape ends with calls unfinished." if graph.standings.pending else None
    is_open = len(graph.closed_ns) < graph.index.n_members
    if not has_stopped or not is_open or graph.standings.pending:
        return None
    if any(map(graph.is_progress_hidden, workers)):
        return "the calls have stopped, and NCCL does not report whether the last ones finished."
    if all(life.stack and life.stack.threads for life in graph.lives.of_worker):
        return None
    return (
        f"the job has made no call for {format_ns(facts.idle_ns)}. It may be idle, or stuck while "
        "making a communicator, which only the stacks from run --hang-timeout show."
    )


def _doubt(graph: WaitGraph) -> str | None:
    """Return a reason not to call the job healthy, although no hang was found, or None."""
    usual_ns = TIMES_LONGEST_WAIT * graph.standings.facts.activity.longest_ns
    waited_ns = max(map(graph.waited_ns, graph.meetings.values()), default=0)
    if waited_ns > max(usual_ns, _MIN_DOUBTFUL_WAIT_NS):
        return f"a call had been waiting for {format_ns(waited_ns)} when the trace ended"
    if any(life.fate in (Fate.CRASHED, Fate.SILENT) for life in graph.lives.of_worker):
        return "some of its processes failed or fell silent"
    # A running job always has unfinished calls. In one that was cut off, they may have been stuck.
    written_unix_ns = graph.standings.facts.metadata.run_unix_ns()[1]
    if graph.standings.pending and abs(time.time_ns() - written_unix_ns) > DEAD_NS:
        return "it ended with calls unfinished"
    return None


def examine(facts: TraceFacts, timeout_ns: int | None, is_final: bool = True) -> Hung:
    """Look for a hang. With no `timeout_ns`, the trace itself shows how long a wait is too long.

    A caller that follows a running job passes `is_final=False`. It then gets the table of each
    rank's last call only if there is a finding, and a healthy job is dismissed much more quickly.
    """
    # Of other tools' logs, only the flight recorder's dumps are searched for hangs.
    if facts.log is not None and not facts.index.is_dump:
        return Hung()
    lives, unfinished = Lives(facts), unfinished_calls(facts)
    fates = {life.fate for life in lives.of_worker}
    lacks_heartbeats = facts.index.is_dump or facts.index.is_tape
    if fates == {Fate.EXITED} and not unfinished and not facts.activity.has_hidden_progress:
        return Hung(problems=lives.problems)
    # A running job always has unfinished calls. Nearly always, none of them has waited for long.
    shortest_hang_ns = MIN_STALL_NS if timeout_ns is None else timeout_ns
    oldest_ns = min((call.call_ns for call in unfinished), default=facts.metadata.last_seen_ns)
    is_moving = max(facts.metadata.last_seen_ns - oldest_ns, facts.idle_ns) < shortest_hang_ns
    if fates == {Fate.ALIVE} and is_moving and not lacks_heartbeats and not is_final:
        return Hung()

    graph = WaitGraph(Standings(facts, unfinished), lives, timeout_ns)
    findings = findings_of(graph, _roots(graph))
    has_stopped = (
        facts.idle_ns >= graph.stall_ns and fates != {Fate.EXITED} and not lacks_heartbeats
    )
    if not findings and facts.idle_ns >= shortest_hang_ns:
        ranks = facts.index.world_rank
        stacks = {ranks[w]: life.stack for w, life in enumerate(lives.of_worker) if life.stack}
        findings += filter(None, [hang_in_set_up(stacks, set(ranks))])
    is_unfinished = any(call.progress != Progress.CALLED for call in unfinished)
    is_unclean = is_unfinished if lacks_heartbeats else fates != {Fate.EXITED}
    culprits = {rank for finding in findings for rank in finding.ranks}
    return Hung(
        [with_places(finding, facts) for finding in findings],
        rank_groups(graph, culprits) if findings or (is_unclean and is_final) else [],
        None if findings else _blind_spot(graph, has_stopped),
        None if findings or lacks_heartbeats else _doubt(graph),
        lives.problems,
    )


def find_hangs(facts: TraceFacts, timeout_ns: int | None) -> list[Finding]:
    return examine(facts, timeout_ns, is_final=False).findings
