"""Watches a running job for `top`: its rates, its steps and any hang.

"Window" has two meanings here. `window` and `window_ns` are the length of the recent past that a
snapshot covers. A `Window` is one of the successive parts in which the trace is read.
"""

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nccl_base.units import parse_ns
from nccl_prof.analysis.live_summary import RecentRates, Snapshot
from nccl_prof.diagnosis.hang.hangs import examine
from nccl_prof.importers.logs import log_files
from nccl_prof.monitor.live_job import end_of_job
from nccl_prof.monitor.live_steps import LiveSteps
from nccl_prof.pipeline.accumulator import update
from nccl_prof.pipeline.window import Window
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.selection import Selection
from nccl_prof.reader.workspace import Workspace
from nccl_prof.reading import Reading

_MIN_INTERVAL_NS = 100_000_000  # A shorter interval between snapshots is raised to this.


class _Recent:
    """Holds the recent rates and steps. They restart when a process or communicator appears."""

    def __init__(self, index: MemberIndex, window_ns: int) -> None:
        self.rates, self.steps = RecentRates(index, window_ns), LiveSteps(index)


class _Top:
    def __init__(self, path: Path, window_ns: int) -> None:
        self._job, self._window_ns = end_of_job(path, window_ns), window_ns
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
        hung = examine(look.facts, None, is_final=False)
        snapshot = recent.rates.snapshot(look.facts, hung.findings, look.preview)
        slow, step_ns = recent.steps.verdict(look.facts)
        return replace(snapshot, slow=slow, step_ns=step_ns, last_calls=hung.last_calls)


def _snapshot_of_logs(path: Path, window_ns: int) -> Snapshot:
    """Read another tool's logs, which cannot be followed as they grow, into one snapshot."""
    reading = Reading(path, Selection(), None, {}, Workspace())
    rates = RecentRates(reading.index, window_ns)
    facts = reading.read(rates)
    hung = examine(facts, None, is_final=False)
    return replace(rates.snapshot(facts, hung.findings), last_calls=hung.last_calls)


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
