"""Works out how each rank's process ended, or when it last gave a sign of life.

There are two kinds of evidence. The plugin writes a *heartbeat* to the trace every second. And if
`nccl-prof run` (here `run`) started the job, its *records* hold each process's exit status, the
stacks that it took during a hang, and the time at which the job was cancelled.

A *worker* is one rank of the job, identified by its index in the trace.
"""

import signal
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import TYPE_CHECKING

from nccl_base.signals import CANCELLING_SIGNALS
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.reader import groups

if TYPE_CHECKING:
    from nccl_prof.reader.process_records import Exit, Stack

# A process that has missed its heartbeats for this long is dead. The files of another host may
# arrive late, so it gets longer.
DEAD_NS, _DEAD_ON_SAME_HOST_NS = 30 * 10**9, 2 * 10**9
# The plugin writes a heartbeat each second, so a silent process lived at most this much longer.
_HEARTBEAT_NS = 1_100_000_000
# A record that `run` made this long after the job's last write belongs to a later job.
_MAX_RECORD_DELAY_NS = 10 * 10**9


class Fate(Enum):
    ALIVE = "alive"  # It was alive for as long as the others, as far as the files show.
    SILENT = "silent"  # Its heartbeats stopped before the others' did, or it ended somehow.
    EXITED = "exited"
    CRASHED = "crashed"  # `run` saw it fail, or be killed by a signal that cancels no job.
    CANCELLED = "cancelled"  # It was ended by a signal such as SIGTERM, or killed with all others.


@dataclass(frozen=True)
class Life:
    """Holds what is known of one worker's process. Times are on the trace's timeline."""

    fate: Fate
    last_seen_ns: int
    last_progress_ns: int  # When anything last started or ended on it.
    ended_ns: tuple[int, int]  # If it has ended, that was between these two times.
    exit: "Exit | None" = None
    stack: "Stack | None" = None

    @property
    def was_killed(self) -> bool:
        """Tell whether it was ended from outside, and not by its own watchdog or an exception."""
        return self.exit is not None and self.exit.signal not in (None, signal.SIGABRT)


def _from_heartbeats(facts: TraceFacts) -> Iterator[Life]:
    """Yield each worker's life, as far as the trace shows it without the records of `run`."""
    metadata, moved_ns = facts.metadata, facts.activity.by_worker("moved_ns").tolist()
    for mark in facts.newer_marks:
        if mark.mark == "last_finished" and mark.call_ns is not None:
            moved_ns[mark.worker] = max(moved_ns[mark.worker], mark.call_ns)
    by_time = sorted(metadata.processes, key=lambda process: process.last_seen_ns)
    last_seen_on_host_ns = {process.host: process.last_seen_ns for process in by_time}
    for worker, time_ns in enumerate(moved_ns):
        process, fate = metadata.process_of(worker), Fate.ALIVE
        # A replayed tape or another tool's log has no heartbeats, so all live until it ends.
        lacks_heartbeats = facts.index.is_tape or facts.log is not None
        seen_ns = metadata.last_seen_ns if lacks_heartbeats else process.last_seen_ns
        if process.exited and facts.log is None:
            fate = Fate.EXITED
        elif not process.cut_short and (
            metadata.last_seen_ns - seen_ns >= DEAD_NS
            or last_seen_on_host_ns[process.host] - seen_ns >= _DEAD_ON_SAME_HOST_NS
        ):
            fate = Fate.SILENT
        progress_ns = time_ns if time_ns > groups.LOWEST else process.started_ns
        latest_end_ns = seen_ns if process.exited else seen_ns + _HEARTBEAT_NS
        yield Life(fate, seen_ns, progress_ns, (seen_ns, latest_end_ns))


def _fate_of(exit: "Exit") -> Fate:
    # If a shell ran the process, a signal shows as an exit status of 128 plus its number.
    if {exit.signal, (exit.status or 0) - 128}.intersection(CANCELLING_SIGNALS):
        return Fate.CANCELLED
    return Fate.CRASHED if exit.signal or exit.status else Fate.EXITED


class Lives:
    """Holds a `Life` for each worker, and is indexed by worker."""

    def __init__(self, facts: TraceFacts) -> None:
        self.of_worker = list(_from_heartbeats(facts))
        self.cancelled_ns: int | None = None  # When `run` was told to end the job.
        self.problems: list[str] = []  # Why some records of `run` could not be used.
        # Importing the reader of these files takes time, and few traces have any.
        if any(facts.metadata.path.glob("*.processes.json")):
            self._add_records(facts)

    def _add_records(self, facts: TraceFacts) -> None:
        """Add the cancellation, the stacks and the exits that `run` recorded."""
        from nccl_prof.reader.process_records import read_records

        metadata, found = facts.metadata, read_records(facts.metadata.path)
        self.problems = found.problems
        workers = defaultdict(list)
        for row in metadata.workers:
            workers[row.host, row.pid].append(row.worker)

        by_time = sorted(metadata.processes, key=lambda process: process.last_seen_unix_ns)
        last_on_host = {process.host: process for process in by_time}

        def on_timeline(unix_ns: int, worker: int, not_before_ns: int) -> int | None:
            """Convert a record's time to the timeline, or return None if it is out of range."""
            # Each process has its own fit to the timeline. A host's records all come from one
            # clock, so they must all go through one fit, or their order could change.
            process = last_on_host[metadata.process_of(worker).host]
            time_ns = unix_ns - process.last_seen_unix_ns + process.last_seen_ns
            is_in_range = not_before_ns <= time_ns <= metadata.last_seen_ns + _MAX_RECORD_DELAY_NS
            return time_ns if is_in_range else None

        first_on_host = {host: own[0] for (host, _), own in workers.items()}
        cancelled_ns = [
            on_timeline(each.cancelled_unix_ns, first_on_host.get(each.host, 0), 0)
            for each in found.files
            if each.cancelled_unix_ns is not None
        ]
        known_ns = list(filter(None, cancelled_ns))
        # Each host's `run` gets the signal at its own time, so take the first of the last few. A
        # much earlier signal did not end the job.
        since_ns = max(known_ns, default=0) - _MAX_RECORD_DELAY_NS
        self.cancelled_ns = min((each for each in known_ns if each >= since_ns), default=None)
        for host, stack in ((each.host, stack) for each in found.files for stack in each.stacks):
            for worker in workers.get((host, stack.pid), ()):
                life = self.of_worker[worker]
                if on_timeline(stack.unix_ns, worker, life.last_progress_ns) is not None:
                    self.of_worker[worker] = replace(life, stack=stack)
        for host, exit in ((each.host, exit) for each in found.files for exit in each.exits):
            for worker in workers.get((host, exit.pid), ()):
                life = self.of_worker[worker]
                time_ns = on_timeline(exit.unix_ns, worker, life.last_seen_ns - _HEARTBEAT_NS)
                if time_ns is not None:
                    self.of_worker[worker] = _with_exit(life, exit, time_ns)
        if self._were_all_killed_together():
            self.of_worker = [replace(life, fate=Fate.CANCELLED) for life in self.of_worker]

    def _were_all_killed_together(self) -> bool:
        """Tell whether the job was cancelled with SIGKILL. An out-of-memory kill picks one rank."""
        exits = [life.exit for life in self.of_worker if life.exit is not None]
        if len(exits) < len(self.of_worker) or any(each.status is not None for each in exits):
            return False
        signals = [each.signal for each in exits if each.signal is not None]
        ends_ns = [life.ended_ns[0] for life in self.of_worker]
        is_together = max(ends_ns) - min(ends_ns) < _DEAD_ON_SAME_HOST_NS
        return is_together and len(signals) > 1 and set(signals) == {signal.SIGKILL}

    def __getitem__(self, worker: int) -> Life:
        return self.of_worker[worker]


def _with_exit(life: Life, exit: "Exit", time_ns: int) -> Life:
    """Return a life that is corrected by the exit that `run` saw at `time_ns`."""
    if time_ns > life.ended_ns[1] + _DEAD_ON_SAME_HOST_NS and life.fate == Fate.SILENT:
        return life  # It had frozen long before it was ended.
    if exit.status is None and exit.signal is None:
        fate = Fate.EXITED if life.fate == Fate.EXITED else Fate.SILENT
        return replace(life, fate=fate, ended_ns=(time_ns, time_ns), exit=exit)
    return replace(life, fate=_fate_of(exit), ended_ns=(time_ns, time_ns), exit=exit)


def _name_of_signal(number: int) -> str:
    return {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")


def describe_fate(life: Life) -> tuple[str, str]:
    """Return a state for a table, and a phrase for a sentence.

    An example is ("killed by SIGKILL", "was killed by SIGKILL"). A process that is still alive can
    be blamed for leaving only if it closed its communicator, so that is its phrase.
    """
    if life.exit is not None and life.exit.signal is not None:
        state = f"killed by {_name_of_signal(life.exit.signal)}"
        return state, f"was {state}"
    if life.exit is not None and life.exit.status:
        return (f"exited with status {life.exit.status}",) * 2
    if life.fate == Fate.EXITED:
        return "exited", "exited"
    if life.exit is not None:
        return "ended", "ended"
    if life.stack is not None and life.stack.is_stopped:
        return "stopped by a signal", "was stopped by a signal"
    if life.fate == Fate.SILENT:
        return "silent", "stopped giving heartbeats"
    return "alive", "closed its communicator"
