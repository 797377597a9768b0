"""Builds the graph of who waits for whom, and finds where the waiting ends.

Its nodes are *workers*, which are the job's ranks, and *meetings*. A meeting is a collective, or a
send and its receive, that some worker is waiting in. A worker points to its meetings, and a meeting
that is stuck points to the workers that have not come. A node or a cycle that points to nothing
else is a *sink*, and the cause of the hang lies there.

The package's docstring defines the sources: a trace, a tape and dumps.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from nccl_prof.diagnosis.hang.calls import Call, Key, Progress
from nccl_prof.diagnosis.hang.lives import Fate, Lives
from nccl_prof.diagnosis.hang.standings import Part, Standings
from nccl_prof.reader.columns import Array

# Unless the user gives a timeout, a shorter wait in a trace is not by itself a hang.
MIN_STALL_NS = 2 * 10**9
# To be a hang, a wait must also be this many times the longest wait that did end.
TIMES_LONGEST_WAIT = 3
# A tape ends with its last call, so all that shows is that a rank's call is overdue.
_MIN_TAPE_STALL_NS = 1_000_000
# A wait for a rank that has gone can never end. It only has to be long enough to tell it from a job
# that is being cancelled, whose ranks do not all end at the same instant.
_MIN_WAIT_FOR_GONE_NS = 10**9
# A collective may rightly wait for a while on one stream, as long as its ranks have other work.
MIN_WAIT_BESIDE_WORK_NS = 30 * 10**9
# A wait that begins later than this after a cancelling signal shows that the job went on.
_MAX_CANCELLATION_NS = 2 * 10**9
# A rank may act on the signal that cancels the job this long before `run` notes it.
_CANCELLATION_ERROR_NS = 200_000_000


@dataclass(eq=False)
class Meeting:
    """Sorts the ranks of one collective, or of a send and its receive, by how far each has got."""

    inside: list[Call] = field(default_factory=list)  # Their workers are waiting in these calls.
    behind: list[Call] = field(default_factory=list)  # These were made, and wait for earlier work.
    finished: list[int] = field(default_factory=list)  # This and the next three hold workers.
    hidden: list[int] = field(default_factory=list)  # These may be inside, or may have finished.
    absent: list[int] = field(default_factory=list)  # These have not made the call.
    doubtful: set[int] = field(default_factory=set)  # These of `absent` may only lack a record.
    n_unrecorded: int = 0  # It also needs this many ranks that are not in the trace at all.

    def add(self, worker: int, part: Part) -> None:
        """Add a worker that has no pending call in this meeting."""
        lists = {Part.FINISHED: self.finished, Part.HIDDEN: self.hidden}
        lists.get(part, self.absent).append(worker)
        if part == Part.NOT_RECORDED:
            self.doubtful.add(worker)

    @property
    def call(self) -> Call:
        """Return one of its calls, to stand for the meeting."""
        return (self.inside or self.behind)[0]

    @property
    def lacking(self) -> list[int]:
        """Return the workers that it waits for: those behind earlier work, and the absent."""
        return [call.worker for call in self.behind] + self.absent


@dataclass(frozen=True)
class Sink:
    """Holds nodes that wait for nothing outside the set: one worker, one meeting, or a cycle."""

    workers: list[int]
    meetings: list[Meeting]


def _strong_components(n_nodes: int, tails: Array, heads: Array) -> Array:
    """Label the strongly connected components. Edge i goes from `tails[i]` to `heads[i]`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(tails)), (tails, heads)), shape=(n_nodes, n_nodes))
    label: Array = connected_components(graph, connection="strong")[1]
    return label


class WaitGraph:
    """Holds a job's meetings, and decides which of them are `stuck`.

    A wait of `stall_ns` counts as a hang. That is the user's timeout, or else `usual_stall_ns`,
    which is estimated from the job itself. `closed_ns` says when a worker destroyed or aborted a
    communicator, and its keys are (worker, communicator).
    """

    def __init__(self, standings: Standings, lives: Lives, timeout_ns: int | None) -> None:
        self.standings, self.lives, self.index = standings, lives, standings.index
        self.has_timeout, self.usual_stall_ns = timeout_ns is not None, self._usual_stall_ns()
        self.stall_ns = self.usual_stall_ns if timeout_ns is None else timeout_ns
        self.closed_ns = {
            (member.worker, member.comm): member.closed_ns
            for member in standings.facts.metadata.members
            if member.closed_ns is not None and not self.index.is_tape
        }
        self.meetings_of: dict[int, list[Meeting]] = defaultdict(list)
        self.meetings = self._meetings()
        self._waited_ns = {each: self._measure_wait(each) for each in self.meetings.values()}
        self.stuck = [meeting for meeting in self.meetings.values() if self._is_stuck(meeting)]

    def _usual_stall_ns(self) -> int:
        """Estimate how long a wait must be to count as a hang."""
        activity = self.standings.facts.activity
        if self.index.is_dump:
            return 0  # A dump does not say how long anything has waited.
        if self.index.is_tape:
            return max(_MIN_TAPE_STALL_NS, TIMES_LONGEST_WAIT * activity.usual_pause_ns())
        return max(MIN_STALL_NS, TIMES_LONGEST_WAIT * activity.longest_ns)

    def key_of(self, call: Call) -> Key:
        """Return the key of a call's meeting.

        In a dump the function is no part of it, because PyTorch numbers all of a process group's
        collectives with one counter.
        """
        return (call.comm, call.seq) if self.index.is_dump and call.peer is None else call.key

    def _meetings(self) -> dict[Key, Meeting]:
        """Make a meeting for each call that a worker waits in, and also fill `meetings_of`."""
        standings, meetings = self.standings, defaultdict[Key, Meeting](Meeting)
        for worker in standings.pending:
            for call in standings.waits_in(worker):
                meeting = meetings[self.key_of(call)]
                if not meeting.inside or meeting.inside[-1].worker != worker:
                    meeting.inside.append(call)
                    self.meetings_of[worker].append(meeting)
        for worker, calls in standings.pending.items():
            seen = set(self.meetings_of.get(worker, ()))
            for call in calls:
                if (theirs := meetings.get(self.key_of(call))) and theirs not in seen:
                    theirs.behind.append(call)
                    seen.add(theirs)
        for meeting in meetings.values():
            came = {call.worker for call in meeting.inside + meeting.behind}
            needed = standings.needed(meeting.call)
            meeting.n_unrecorded = standings.n_needed(meeting.call) - len(needed)
            for worker in (each for each in needed if each not in came):
                meeting.add(worker, standings.part_of(worker, meeting.call))
        return dict(meetings)

    def _end_ns(self, call: Call) -> int:
        """Return when a call was last seen: at its communicator's close, or its last heartbeat."""
        return self.closed_ns.get((call.worker, call.comm), self.lives[call.worker].last_seen_ns)

    def silence_ns(self, call: Call) -> int:
        """Return how long a call has surely waited, with nothing else moving on its rank."""
        if self.index.is_tape:
            return self._end_ns(call) - call.call_ns
        return self._end_ns(call) - max(call.since_ns, self.lives[call.worker].last_progress_ns)

    def _measure_wait(self, meeting: Meeting) -> int:
        """Return how long a meeting has waited. Work on other communicators may go on meanwhile."""
        waited_ns = max(map(self.silence_ns, meeting.inside))
        call = meeting.call
        if meeting.absent and call.peer is None and call.progress == Progress.RUNNING:
            age_ns = self._end_ns(call) - call.since_ns
            return max(waited_ns, age_ns if age_ns >= MIN_WAIT_BESIDE_WORK_NS else 0)
        return waited_ns

    def waited_ns(self, meeting: Meeting) -> int:
        return self._waited_ns[meeting]

    def has_late_files(self, worker: int) -> bool:
        """Tell whether a live worker's files end well before the others', with no sign of why.

        The rest of its records may simply not have arrived yet.
        """
        life, calls = self.lives[worker], self.standings.waits_in(worker)
        is_behind = self.standings.facts.metadata.last_seen_ns - life.last_seen_ns >= MIN_STALL_NS
        was_stuck = any(self.silence_ns(call) >= MIN_STALL_NS for call in calls)
        return (
            life.fate == Fate.ALIVE and is_behind and not was_stuck and not self.has_closed(worker)
        )

    def has_closed(self, worker: int) -> bool:
        """Tell whether a worker closed a communicator on which it had a pending call."""
        return any(
            (worker, c.comm) in self.closed_ns for c in self.standings.pending.get(worker, ())
        )

    def has_gone(self, worker: int, comm: int) -> bool:
        """Tell whether a worker has ended, has fallen silent, or has closed this communicator."""
        return self.lives[worker].fate != Fate.ALIVE or (worker, comm) in self.closed_ns

    def gone_from(self, meeting: Meeting) -> list[int]:
        """Return the workers that a meeting still needs, and that will never do their part."""
        needed = [call.worker for call in meeting.inside] + meeting.lacking
        return [worker for worker in needed if self.has_gone(worker, meeting.call.comm)]

    def _is_stuck(self, meeting: Meeting) -> bool:
        """Tell whether a meeting will never finish.

        In a dump, every meeting counts as stuck. Otherwise it must have waited for `stall_ns`. If
        the user gave no timeout, less is enough when one of its ranks has gone. A wait that only
        comes from the job's cancellation does not count.
        """
        lives, comm = self.lives, meeting.call.comm
        if self.index.is_dump or (waited_ns := self.waited_ns(meeting)) >= self.stall_ns:
            return self.index.is_dump or not self._began_with_cancellation(meeting)
        if self.has_timeout or self.index.is_tape or self._began_with_cancellation(meeting):
            return False
        fates = [lives[worker].fate for worker in self.gone_from(meeting)]
        if Fate.CRASHED in fates:
            return True
        if Fate.SILENT in fates or any(self.has_gone(each, comm) for each in meeting.lacking):
            # When a job is cancelled, its ranks all end in the same way.
            is_minority = 0 < fates.count(Fate.EXITED) == len(fates) < len(meeting.inside)
            return waited_ns >= _MIN_WAIT_FOR_GONE_NS or is_minority
        # A rank that aborts after a long wait has given up, as PyTorch's watchdog does.
        aborted = (call for call in meeting.inside if (call.worker, comm) in self.closed_ns)
        return any(self.silence_ns(call) >= MIN_STALL_NS for call in aborted)

    def _began_with_cancellation(self, meeting: Meeting) -> bool:
        """Tell whether the job was cancelled before this wait had become too long."""
        if (cancelled_ns := self.lives.cancelled_ns) is None:
            return False
        for life in (self.lives[each] for each in self.gone_from(meeting)):
            # A launcher cancels the other ranks as soon as one has crashed.
            margin_ns = 0 if life.fate == Fate.CRASHED else _CANCELLATION_ERROR_NS
            if life.ended_ns[1] < cancelled_ns - margin_ns:
                return False
        waited_ns = cancelled_ns - min(call.since_ns for call in meeting.inside)
        return -_MAX_CANCELLATION_NS < waited_ns < self.stall_ns

    def is_progress_hidden(self, worker: int) -> bool:
        """Tell whether NCCL did not report the progress of a worker's last call.

        The worker may then be waiting in that call, although it is not known to be pending.
        """
        call = self.standings.last_calls.get(worker)
        return call is not None and call.progress == Progress.CALLED and call.peer != call.rank

    def sinks(self, settled: set[Meeting | int]) -> Iterator[Sink]:
        """Yield the strongly connected components that have no edge to any other.

        Nodes that are `settled` have been explained already, and are left out.
        """
        stuck = [meeting for meeting in self.stuck if meeting not in settled]
        # The edge to itself makes a meeting a node even if it waits for nobody.
        edges: list[tuple[Meeting | int, Meeting | int]] = [(each, each) for each in stuck]
        edges += [(meeting, worker) for meeting in stuck for worker in meeting.lacking]
        awaited = {worker for meeting in stuck for worker in meeting.lacking} - settled
        # If a worker's files end early, what it was waiting for then says nothing about now.
        current = [worker for worker in awaited if not self.has_late_files(worker)]
        edges += [(worker, each) for worker in current for each in self.meetings_of.get(worker, ())]
        if not edges:
            return
        nodes = list(dict.fromkeys(node for edge in edges for node in edge))
        number = {node: place for place, node in enumerate(nodes)}
        # The graph routines of SciPy 1.11 need 32-bit indices, and give a wrong answer with others.
        tails, heads = np.array([[number[node] for node in edge] for edge in edges], np.int32).T
        # There can be a cycle only if a worker that is waited for is itself waiting.
        may_have_cycle = not awaited.isdisjoint(self.meetings_of)
        label = (
            _strong_components(len(nodes), tails, heads)
            if may_have_cycle
            else np.arange(len(nodes))
        )
        with_outgoing_edge = set(label[tails][label[tails] != label[heads]].tolist())
        found: dict[int, Sink] = defaultdict(lambda: Sink([], []))
        candidates = awaited | set(stuck)
        for node, component in zip(nodes, label.tolist(), strict=True):
            if component not in with_outgoing_edge and node in candidates and isinstance(node, int):
                found[component].workers.append(node)
            elif (
                component not in with_outgoing_edge
                and node in candidates
                and isinstance(node, Meeting)
            ):
                found[component].meetings.append(node)
        yield from found.values()
