"""Watches a running job: its rates for `top`, and its hangs for `run --hang-timeout`."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from nccl_base.errors import Error
from nccl_base.units import parse_ns
from nccl_prof.analysis.live_summary import RecentRates, Snapshot
from nccl_prof.diagnosis.findings import Diagnosis, make_diagnosis
from nccl_prof.diagnosis.hang.detector import HANGS_CHECKED
from nccl_prof.diagnosis.hang.hangs import find_hangs
from nccl_prof.diagnosis.hang.pending_ops import oldest_wait_ns
from nccl_prof.importers.logs import log_files
from nccl_prof.monitor.live_job import LiveJob
from nccl_prof.monitor.live_steps import LiveSteps
from nccl_prof.pipeline.accumulator import update
from nccl_prof.pipeline.following import Follower
from nccl_prof.pipeline.window import Window
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.selection import HANG_HISTORY_NS, Selection
from nccl_prof.reader.workspace import Workspace
from nccl_prof.reading import Reading

_MIN_INTERVAL_NS = 100_000_000
# The plugin writes a heartbeat this often, and only that shows that time has passed.
_BEAT_SECONDS = 1.0


def _end_of(path: Path, history_ns: int, run_id: str | None = None) -> LiveJob:
    return LiveJob(Follower(path, Selection(history_ns, run_id=run_id), history_ns, may_skip=True))


class _Recent:
    """Holds the accumulators of the windows that have one index."""

    def __init__(self, index: MemberIndex, window_ns: int) -> None:
        self.rates, self.steps = RecentRates(index, window_ns), LiveSteps(index)


class _Top:
    def __init__(self, path: Path, window_ns: int) -> None:
        self._job, self._window_ns = _end_of(path, window_ns), window_ns
        self._recent: _Recent | None = None

    def _recent_for(self, window: Window) -> _Recent:
        if self._recent is None or self._recent.rates.index is not window.index:
            self._recent = _Recent(window.index, self._window_ns)
        return self._recent

    def _add(self, window: Window) -> None:
        recent = self._recent_for(window)
        update(recent.rates, window)
        update(recent.steps, window)

    def snapshot(self) -> Snapshot:
        look = self._job.look(self._add)
        recent = self._recent_for(look.preview)
        snapshot = recent.rates.snapshot(look.facts, find_hangs(look.facts, None), look.preview)
        slow, step_ns = recent.steps.verdict(look.facts)
        return replace(snapshot, slow=slow, step_ns=step_ns)


def _snapshot_of_logs(path: Path, window_ns: int) -> Snapshot:
    reading = Reading(path, Selection(), None, {}, Workspace())
    rates = RecentRates(reading.index, window_ns)
    facts = reading.read(rates)
    return rates.snapshot(facts, find_hangs(facts, None))


def top(
    path: str | os.PathLike[str], *, window: str | float = 10, interval: str | float = 1
) -> Iterator[Snapshot]:
    """Yield a snapshot of the last `window` every `interval`, until the job has exited."""
    window_ns, interval_ns = parse_ns(window), max(parse_ns(interval), _MIN_INTERVAL_NS)
    if log_files(Path(path)):
        yield _snapshot_of_logs(Path(path), window_ns)
        return
    watcher = _Top(Path(path), window_ns)
    while True:
        began = time.monotonic()
        latest = watcher.snapshot()
        yield latest
        if latest.has_ended:
            return
        time.sleep(max(began + interval_ns / 1e9 - time.monotonic(), 0))


class HangWatch(threading.Thread):
    """Calls `tell` once for each time that a job's progress stops."""

    def __init__(
        self, trace: Path, run_id: str | None, timeout_ns: int, tell: Callable[[Diagnosis], None]
    ) -> None:
        super().__init__(daemon=True)
        self._timeout_ns, self._tell = timeout_ns, tell
        # Every rank of a job may have a watch. So it reads only the very end until there is a wait.
        self._very_end = _end_of(trace, 0, run_id)
        self._recent_past = _end_of(trace, timeout_ns + HANG_HISTORY_NS, run_id)
        self._ended = threading.Event()
        self._told: list[object] = []

    def finish(self) -> None:
        self._ended.set()
        self.join()

    def run(self) -> None:
        seconds = self._timeout_ns / 1e9
        while not self._ended.wait(max(seconds, _BEAT_SECONDS / 2)):
            try:
                seconds = self._look()
            except Error:
                seconds = self._timeout_ns / 1e9  # Nothing has been written yet.

    def _look(self) -> float:
        """Report any new hang, and return the seconds to wait before looking again."""
        facts = self._very_end.look().facts
        waited_ns = max(oldest_wait_ns(facts), facts.idle_ns)
        if waited_ns < self._timeout_ns:
            self._told = []
            return (self._timeout_ns - waited_ns) / 1e9
        hangs = find_hangs(self._recent_past.look().facts, self._timeout_ns)
        news: list[object] = [(hang.cause, hang.ranks, hang.evidence["seq"]) for hang in hangs]
        if hangs and news != self._told:
            self._told = news
            self._tell(make_diagnosis(hangs, [HANGS_CHECKED]))
        return (
            _BEAT_SECONDS
            if not hangs and waited_ns < 2 * self._timeout_ns
            else self._timeout_ns / 1e9
        )
