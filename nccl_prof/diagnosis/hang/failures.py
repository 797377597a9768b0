"""Finds the rank that failed first, among those that exited, were killed or froze.

When one rank dies, the others hang, and a watchdog or the launcher ends them too. When a job hangs
for another reason, its ranks are also ended after a while. So a rank's end counts as a cause only
if the job had not already been stuck for long.

A *worker* is one rank of the job, and a *meeting* is a call that some workers wait in.
"""

from collections import Counter
from collections.abc import Iterator

from nccl_base.units import format_ns
from nccl_base.wall_clock import format_wall_clock
from nccl_prof.diagnosis.findings import Action
from nccl_prof.diagnosis.hang.calls import name_of
from nccl_prof.diagnosis.hang.lives import Fate, describe_fate
from nccl_prof.diagnosis.hang.root import Root
from nccl_prof.diagnosis.hang.wait_graph import MIN_STALL_NS, Meeting, WaitGraph

# A rank that kept others waiting for this long before it ended was already hung. Its end is then an
# effect of the hang, and not the cause.
_MAX_SHUTDOWN_NS = 10 * 10**9


def _end_ns(graph: WaitGraph) -> dict[int, tuple[int, int]]:
    """Return the earliest and latest possible time of the end of each worker that ended early.

    Closing a communicator that a meeting still needs counts as an end too.
    """
    ends_ns = {
        worker: life.ended_ns
        for worker, life in enumerate(graph.lives.of_worker)
        if life.fate in (Fate.SILENT, Fate.CRASHED)
    }
    for meeting in graph.meetings.values():
        for worker in graph.gone_from(meeting):
            closed_ns = graph.closed_ns.get((worker, meeting.call.comm))
            own_ns = graph.lives[worker].ended_ns if closed_ns is None else (closed_ns, closed_ns)
            ends_ns[worker] = min(own_ns, ends_ns.get(worker, own_ns))
    return ends_ns


class Failures:
    """Separates the workers whose end stopped the job from those that ended because of that."""

    def __init__(self, graph: WaitGraph) -> None:
        self._graph, self._end_ns = graph, _end_ns(graph)
        self._stuck_since_ns = min(
            (call.since_ns for meeting in graph.stuck for call in meeting.inside), default=None
        )
        self._last_waiter_ns = max(
            (graph.lives[call.worker].last_seen_ns for each in graph.stuck for call in each.inside),
            default=0,
        )
        self._last_start_ns = {
            each: max(call.since_ns for call in each.inside) for each in graph.meetings.values()
        }
        # These ended before the job had been stuck for long, so one of them is why it stuck.
        self.workers = {each for each in self._end_ns if not self._outlived_the_hang(each)}

    def _outlived_the_hang(self, worker: int) -> bool:
        """Tell whether the job had already been stuck for long when this worker ended."""
        graph, life = self._graph, self._graph.lives[worker]
        patience_ns = min(graph.stall_ns, graph.usual_stall_ns) if life.was_killed else MIN_STALL_NS
        if meetings := graph.meetings_of.get(worker):
            # If the last of the others came only at about its end, they are waiting for it.
            calls = graph.standings.waits_in(worker)
            end_ns = self._end_ns[worker][0]
            was_stuck = any(
                m.lacking or end_ns - self._last_start_ns[m] >= patience_ns for m in meetings
            )
            return was_stuck and max(map(graph.silence_ns, calls)) >= patience_ns
        if self._stuck_since_ns is None:
            return False
        idle_ns = self._end_ns[worker][0] - max(self._stuck_since_ns, life.last_progress_ns)
        was_last = self._end_ns[worker][0] >= self._last_waiter_ns or life.fate == Fate.CANCELLED
        return idle_ns >= (MIN_STALL_NS if was_last else _MAX_SHUTDOWN_NS)

    def _first(self) -> list[int]:
        """Return the workers that failed first: several, if the trace cannot order them."""
        graph, lives = self._graph, self._graph.lives
        # A rank that was cancelled, or that aborted a call, was reacting to another's failure.
        reacted = {
            w for w in self.workers if lives[w].fate == Fate.CANCELLED or graph.has_closed(w)
        }
        workers = (self.workers - reacted) or self.workers
        first_end_by_ns = min(self._end_ns[worker][1] for worker in workers)
        first = {worker for worker in workers if self._end_ns[worker][0] <= first_end_by_ns}
        n_workers_on_host = Counter(graph.index.host)
        n_first_on_host = Counter(graph.index.host[worker] for worker in first)
        if all(n_workers_on_host[host] == n for host, n in n_first_on_host.items()):
            return sorted(first)  # Either the host died, or its launcher ended all of its ranks.
        # A worker that was waiting for another of these is that one's victim.
        waiting = {
            worker
            for worker in first
            if any(first.intersection(each.absent) for each in graph.meetings_of.get(worker, ()))
        }
        return sorted((first - waiting) or first)

    def roots(self) -> Iterator[Root]:
        """Yield one root cause for the workers that failed first, if they stopped the job."""
        graph, lives = self._graph, self._graph.lives
        needing = [each for each in graph.stuck if self.workers.intersection(graph.gone_from(each))]
        if not self.workers:
            return
        first = self._first()
        if not needing and (graph.stuck or not self._is_plain_crash(first)):
            return
        worker, life = first[0], lives[first[0]]
        meeting = max(needing, key=lambda each: worker in each.lacking, default=None)
        end_ns = self._end_ns[worker][0] if life.fate == Fate.ALIVE else life.ended_ns[0]
        when = f"{format_wall_clock(graph.standings.facts.unix_ns(end_ns))} ({format_ns(end_ns)})"
        how = describe_fate(life)[1]
        evidence: dict[str, object] = {"ended_ns": end_ns, "exit_status": None, "signal": None}
        if life.exit is not None:
            evidence |= {"exit_status": life.exit.status, "signal": life.exit.signal}
        what = f"{how} at {when}{self._where(worker, meeting)}"
        call = None if meeting is None else meeting.call
        yield Root("dead", first, call, what, action=Action.RESTART, evidence=evidence)

    def _is_plain_crash(self, first: list[int]) -> bool:
        """Tell whether some ranks crashed and the rest were ended, with no call left to show it."""
        lives, cancelled_ns = self._graph.lives, self._graph.lives.cancelled_ns
        if cancelled_ns is not None and cancelled_ns <= self._end_ns[first[0]][1]:
            return False
        n_cut_short = sum(life.fate not in (Fate.CRASHED, Fate.EXITED) for life in lives.of_worker)
        return n_cut_short >= len(first) and all(lives[w].fate == Fate.CRASHED for w in first)

    def _where(self, worker: int, meeting: Meeting | None) -> str:
        """Return the end of a sentence, which names the call that others wait in, or ""."""
        if meeting is None:
            return ""
        index = self._graph.index
        if worker in meeting.lacking:
            return f", and never came to {name_of(meeting.call.counterpart, index)}"
        return f", and others wait in {name_of(meeting.call, index)}"
