"""Watches a job for `run --hang-timeout`, and tells once of each time that its progress stops."""

import socket
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nccl_base.errors import Error
from nccl_prof.diagnosis.findings import Coverage, Diagnosis, make_diagnosis
from nccl_prof.diagnosis.hang.detector import HANGS_CHECKED
from nccl_prof.diagnosis.hang.hangs import Hung, examine
from nccl_prof.diagnosis.hang.lives import DEAD_NS
from nccl_prof.diagnosis.hang.stacks import hang_in_set_up, is_making_communicator
from nccl_prof.diagnosis.hang.standings import oldest_wait_ns
from nccl_prof.launch.processes import Watch
from nccl_prof.launch.stacks import StackTaker
from nccl_prof.monitor.live_job import end_of_job
from nccl_prof.reader.process_records import Stack
from nccl_prof.reader.selection import HANG_HISTORY_NS

# The plugin writes a heartbeat this often, and only that shows that time has passed.
_BEAT_SECONDS = 1.0
# Other hosts get this long to store their stacks.
_OTHER_HOSTS_SECONDS = 4.0


class HangWatch(Watch):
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
        # A look at the very end is cheap. The recent past is read only once something has waited.
        self._very_end = end_of_job(trace, 0, run_id)
        self._recent_past = end_of_job(trace, timeout_ns + HANG_HISTORY_NS, run_id)
        self._has_told = False
        # The last stacks of this stop showed no rank that was making a communicator. One that is
        # seen next may have only just begun. The job's start counts as such a time.
        self._was_idle = True

    def run(self) -> None:
        seconds = self._timeout_ns / 1e9
        while not self.ended.wait(max(seconds, _BEAT_SECONDS / 2)):
            try:
                seconds = self._look()
            except Error:
                seconds = self._look_before_any_call()

    def _report(self, hung: Hung, stacks: list[Stack]) -> None:
        problems = dict.fromkeys(stack.problem for stack in stacks if stack.problem)
        coverage = [Coverage([], False, f"A rank has no stack: {each}") for each in problems]
        self._has_told = True
        self._tell(
            make_diagnosis(hung.findings, [HANGS_CHECKED, *coverage], last_calls=hung.last_calls)
        )

    def _has_been_setting_up(self, stacks: list[Stack]) -> bool:
        """Tell whether some rank may have been making a communicator for a whole timeout."""
        was_idle, self._was_idle = self._was_idle, not any(map(is_making_communicator, stacks))
        return not was_idle and not self._was_idle

    def _look_before_any_call(self) -> float:
        """Look for a hang while the first communicator is made, when there is no trace to read."""
        if not self._has_told and self._has_been_setting_up(stacks := self._taker.take()):
            by_rank = {stack.rank: stack for stack in stacks if stack.rank is not None}
            if finding := hang_in_set_up(by_rank, set(by_rank)):
                hosts = [socket.gethostname()] if finding.ranks else []
                self._report(Hung([replace(finding, hosts=hosts)]), stacks)
        return self._timeout_ns / 1e9

    def _take_stacks(self, has_other_hosts: bool) -> list[Stack]:
        deadline = time.monotonic() + _OTHER_HOSTS_SECONDS
        if has_other_hosts:
            self._taker.ask_other_hosts()
        stacks = self._taker.take()
        if has_other_hosts:
            self.ended.wait(deadline - time.monotonic())
        return stacks

    def _look(self) -> float:
        """Report any new hang, and return the seconds to wait before looking again."""
        facts, timeout_ns = self._very_end.look().facts, self._timeout_ns
        pending_ns = oldest_wait_ns(facts)
        if (waited_ns := max(pending_ns, facts.idle_ns)) < timeout_ns:
            self._has_told = self._was_idle = False
            return (timeout_ns - waited_ns) / 1e9
        if self._has_told:
            return timeout_ns / 1e9
        hangs = examine(self._recent_past.look().facts, timeout_ns, is_final=False).findings
        # Another host's files may be late, and the one report should name the culprit if it can.
        is_early = waited_ns < timeout_ns + DEAD_NS
        if is_early and hangs and all(each.evidence.get("files_are_late") for each in hangs):
            return _BEAT_SECONDS
        if pending_ns and not hangs:
            return _BEAT_SECONDS if waited_ns < 2 * timeout_ns else timeout_ns / 1e9
        was_idle = self._was_idle
        stacks = self._take_stacks(len(set(facts.index.host)) > 1)
        hung = examine(self._recent_past.look().facts, timeout_ns, is_final=False)
        self._was_idle = not hung.findings
        is_setting_up = bool(hung.findings) and hung.findings[0].evidence["comm"] is None
        if hung.findings and not (is_setting_up and was_idle) and not self.ended.is_set():
            self._report(hung, stacks)
        return timeout_ns / 1e9
