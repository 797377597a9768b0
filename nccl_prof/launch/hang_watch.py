"""Watches a job for `run --hang-timeout`, and reports once each time that its progress stops.

A hang is normally found from the end of the trace. While the first communicator is being created
there is no trace yet, so the ranks' stacks are used instead.
"""

import contextlib
import math
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nccl_base.errors import Error
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.diagnosis.findings import Coverage, Diagnosis, make_diagnosis
from nccl_prof.diagnosis.hang.detector import HANGS_CHECKED
from nccl_prof.diagnosis.hang.hangs import Hung, examine
from nccl_prof.diagnosis.hang.lives import DEAD_NS
from nccl_prof.diagnosis.hang.stacks import hang_in_set_up, is_in_set_up
from nccl_prof.diagnosis.hang.standings import oldest_wait_ns
from nccl_prof.launch.processes import Watch, warn
from nccl_prof.launch.stacks import StackTaker
from nccl_prof.monitor.live_job import end_of_job
from nccl_prof.reader.process_records import Stack
from nccl_prof.reader.selection import HANG_HISTORY_NS

# The plugin writes a heartbeat this often. In a hung job, only these show that time has passed.
_BEAT_SECONDS = 1.0
_MAX_SILENT_SECONDS = 3 * _BEAT_SECONDS  # With no write for this long, the ranks count as gone.
# Other hosts get this long to store their stacks.
_OTHER_HOSTS_SECONDS = 4.0


def _latest_write(facts: TraceFacts) -> int:
    return max(process.last_seen_unix_ns for process in facts.metadata.processes)


def _problems(stacks: list[Stack]) -> list[str]:
    """Return the distinct reasons why stacks could not be taken."""
    return list(dict.fromkeys(stack.problem for stack in stacks if stack.problem))


class HangWatch(Watch):
    """A thread that checks the job for a hang, and passes the diagnosis of each one to `tell`."""

    def __init__(
        self,
        trace: Path,
        run_id: str | None,
        timeout_ns: int,
        taker: StackTaker,
        tell: Callable[[Diagnosis], None],
    ) -> None:
        super().__init__()
        self._timeout_ns, self._taker, self._tell = timeout_ns, taker, tell
        # Reading the very end of the trace is cheap. The recent past is read only after a timeout.
        self._very_end = end_of_job(trace, 0, run_id)
        self._recent_past = end_of_job(trace, timeout_ns + HANG_HISTORY_NS, run_id)
        self._has_reported = False  # The current hang has been reported.
        # True if the job has only begun, or the last stacks showed no rank creating a communicator.
        # A rank that is next seen creating one may have just started, so it gets another timeout.
        self._was_idle = True
        self._last_write = 0  # The Unix time of the latest write that has been seen.
        self._last_write_seen_at = -math.inf  # When we first saw it, by `time.monotonic`.

    def run(self) -> None:
        wait_seconds, has_warned = 0.0, False
        # What the folder holds already is an earlier job's, and must not count as a new write.
        with contextlib.suppress(Exception):
            self._last_write = _latest_write(self._very_end.look().facts)
        while not self.ended.wait(max(wait_seconds or self._timeout_ns / 1e9, _BEAT_SECONDS / 2)):
            try:
                facts = self._live_facts()
                wait_seconds = self._look_at_stacks() if facts is None else self._look_at(facts)
            except Exception as error:  # A brief file system error must not end the watch.
                if not has_warned:
                    warn(f"the check for a hang failed: {error!r}")
                wait_seconds, has_warned = 0, True

    def _live_facts(self) -> TraceFacts | None:
        """Return the end of the trace, or None if no process is writing to it."""
        try:
            facts = self._very_end.look().facts
        except Error:
            return None  # Nothing has been written yet.
        now, was_seen_at = time.monotonic(), self._last_write_seen_at
        if (latest := _latest_write(facts)) != self._last_write:
            self._last_write, self._last_write_seen_at = latest, now
        elif now - was_seen_at > _MAX_SILENT_SECONDS:
            if was_seen_at > -math.inf:
                # The ranks have gone. If the launcher starts new ones, their hang is a new one.
                self._has_reported, self._was_idle, self._last_write_seen_at = (
                    False,
                    True,
                    -math.inf,
                )
            return None
        return facts

    def _report(self, hung: Hung, stacks: list[Stack]) -> None:
        # A finding that blames ranks already says why their stacks are missing.
        problems = [] if hung.findings[0].ranks else _problems(stacks)
        coverage = [Coverage([], False, f"A rank has no stack: {each}") for each in problems]
        self._has_reported = True
        self._tell(
            make_diagnosis(hung.findings, [HANGS_CHECKED, *coverage], last_calls=hung.last_calls)
        )

    def _look_at_stacks(self) -> float:
        """Look for a hang in the creation of the first communicator, when there is no trace yet.

        Return the seconds to wait before looking again.
        """
        if not self._has_reported:
            stacks = self._taker.take()
            by_rank = {stack.rank: stack for stack in stacks if stack.rank is not None}
            finding = hang_in_set_up(by_rank, set(by_rank))
            if finding is not None and not self._was_idle:
                hosts = [socket.gethostname()] if finding.ranks else []
                self._report(Hung([replace(finding, hosts=hosts)]), stacks)
            self._was_idle = finding is None
        return self._timeout_ns / 1e9

    def _take_stacks(self, has_other_hosts: bool) -> list[Stack]:
        deadline = time.monotonic() + _OTHER_HOSTS_SECONDS
        if has_other_hosts:
            self._taker.ask_other_hosts()
        stacks = self._taker.take()
        if has_other_hosts:
            self.ended.wait(deadline - time.monotonic())
        return stacks

    def _look_at(self, facts: TraceFacts) -> float:
        """Report any new hang, and return the seconds to wait before looking again."""
        timeout_ns, pending_ns = self._timeout_ns, oldest_wait_ns(facts)
        if (waited_ns := max(pending_ns, facts.idle_ns)) < timeout_ns:
            self._has_reported = self._was_idle = False
            return (timeout_ns - waited_ns) / 1e9
        if self._has_reported:
            return timeout_ns / 1e9
        hangs = examine(self._recent_past.look().facts, timeout_ns, is_final=False).findings
        # Another host's files may be late, and the one report should name the culprit if it can.
        is_early = waited_ns < timeout_ns + DEAD_NS
        if is_early and hangs and all(each.evidence.get("files_are_late") for each in hangs):
            return _BEAT_SECONDS
        # A call is pending, but it does not count as hung yet. Check often, for one more timeout.
        if pending_ns and not hangs:
            return _BEAT_SECONDS if waited_ns < 2 * timeout_ns else timeout_ns / 1e9
        stacks = self._take_stacks(len(set(facts.index.host)) > 1)
        hung = examine(self._recent_past.look().facts, timeout_ns, is_final=False)
        may_have_just_begun = self._was_idle and any(map(is_in_set_up, hung.findings))
        if hung.findings and not may_have_just_begun and not self.ended.is_set():
            self._report(hung, stacks)
        if not hung.findings and not self._was_idle and (problems := _problems(stacks)):
            warn(f"the job makes no calls, and only stacks could show if it is hung: {problems[0]}")
        self._was_idle = not hung.findings
        return timeout_ns / 1e9
