"""Counts a running job's operations as they settle, and diagnoses its recent past.

The trace is read in *windows*, each of which holds the operations of all ranks for one period. An
operation has *settled* once it is in a window that later records cannot change. Until then it is in
the *preview*. An *accumulator* is an analysis that takes in one window after another.
"""

import copy
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nccl_base.errors import Error
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.filters import Condition, Contents, Filters, to_condition
from nccl_prof.analysis.metrics import Metrics
from nccl_prof.analysis.overview import LOSS_CAUSES, overview
from nccl_prof.analysis.steps.accounting import Account, KernelSummary
from nccl_prof.analysis.totals import Totals
from nccl_prof.diagnosis.detector import Question
from nccl_prof.diagnosis.findings import Diagnosis, make_diagnosis
from nccl_prof.diagnosis.hang.lives import DEAD_NS
from nccl_prof.diagnosis.registry import Diagnoser
from nccl_prof.monitor.live_job import LiveJob
from nccl_prof.pipeline.accumulator import update
from nccl_prof.pipeline.following import Follower, Position
from nccl_prof.pipeline.window import Window
from nccl_prof.reader.columns import Array
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.selection import Selection

# Findings cover between one and two times this much of the job.
_HISTORY_NS = 60 * 10**9


@dataclass(frozen=True)
class _Period:
    """Holds the accumulators of the windows since some time."""

    index: MemberIndex
    totals: Totals
    diagnoser: Diagnoser
    is_first: bool  # No earlier period has the same index.


# The callback gets a window, a mask of the operations to count, and the window's NCCL kernels.
OnWindow = Callable[[Window, Array, KernelSummary | None], None]


class LiveMetrics:
    """Keeps a running job's counters and histograms, and what is needed to diagnose it."""

    def __init__(
        self,
        path: Path,
        selection: Selection,
        run: int | None,
        names: Mapping[str, str],
        filters: Filters,
        *,
        position: Position | None = None,
        hang_timeout_ns: int | None = None,
        on_window: OnWindow | None = None,
    ) -> None:
        """Prepare to follow the trace at `path`, from `position` if one is given.

        `run` chooses among the runs in the folder, and `names` renames communicators. `filters`
        applies only to `metrics`.
        """
        self.metrics, self._filters, self._on_window = Metrics(Condition()), filters, on_window
        # These count the operations that could not be recorded, by worker (one GPU in one process)
        # and reason. The trace's own counts may fall, when the plugin deletes old files to save
        # space.
        self.n_lost: dict[str, dict[str, int]] = defaultdict(dict)
        self.follower = Follower(
            path, selection, _HISTORY_NS, may_skip=False, run=run, names=names, position=position
        )
        self._job = LiveJob(self.follower)
        self._question = Question(Condition(), hang_timeout_ns, is_live=True)
        # An accumulator cannot forget old windows. So two overlapping periods are kept, and the
        # older one is diagnosed. When the newer is `_HISTORY_NS` long, the older is dropped and
        # another begins.
        self._periods: list[_Period] = []
        self._last_writes: list[int] = []
        self._grew_at = time.monotonic()
        self.has_stopped = False  # Nothing has been written for so long that the job must be gone.

    def look(self, has_stopped: bool = False) -> TraceFacts:
        """Count what is new. Once the job has stopped writing, its last operations count too."""
        look = self._job.look(self._add)
        last_writes = [process.last_seen_ns for process in look.facts.metadata.processes]
        if last_writes != self._last_writes:
            self._last_writes, self._grew_at = last_writes, time.monotonic()
        self.has_stopped = has_stopped or (time.monotonic() - self._grew_at) * 1e9 >= DEAD_NS
        if self.has_stopped or look.facts.metadata.has_exited:
            summary = self._periods[-1].diagnoser.summarise(look.preview)
            self._count(look.preview, self.follower.flush(look.preview), summary)
        totals = copy.deepcopy(self._periods[0].totals)
        totals.add(look.facts.totals)
        return replace(look.facts, totals=totals)

    def new_losses(self, facts: TraceFacts) -> Counter[int]:
        """Bring `n_lost` up to date, and return how many more each worker has lost."""
        sources, new = self.follower.pipeline.survey.sources, Counter[int]()
        for loss in (each for each in facts.metadata.losses if each.reason in LOSS_CAUSES):
            source = sources[facts.metadata.workers[loss.worker].process]
            place = source.workers.index(loss.worker)
            known = self.n_lost[f"{source.process.first.token('stream')}/{place}"]
            new[loss.worker] += max(loss.count - known.get(loss.reason, 0), 0)
            known[loss.reason] = max(loss.count, known.get(loss.reason, 0))
        return +new  # This drops the zero counts.

    def lost_by_reason(self) -> Counter[str]:
        return sum(map(Counter, self.n_lost.values()), Counter[str]())

    def account(self) -> Account:
        """Return what is known of the job's steps in the recent past."""
        return self._periods[0].diagnoser.account()

    def diagnose(self, facts: TraceFacts) -> tuple[Diagnosis, Account | None]:
        """Diagnose the recent past, and return the account of its steps too.

        The account is None if the job made no call in that time.
        """
        if facts.totals.n_ops == 0:
            return make_diagnosis([], []), None
        diagnoser, metadata = self._periods[0].diagnoser, copy.copy(facts.metadata)
        # The steps of a later period are not counted from the job's first.
        metadata.is_only_end = not self._periods[0].is_first
        record = diagnoser.record(replace(facts, metadata=metadata), overview(facts))
        return diagnoser.result(record), record.account

    def _add(self, window: Window) -> None:
        """Add a settled window to both periods and to the metrics. Begin a period if one is due."""
        periods = [period for period in self._periods if period.index is window.index]
        if not periods or periods[-1].totals.span.length_ns() >= _HISTORY_NS:
            diagnoser = Diagnoser(window.index, self._question)
            new = _Period(window.index, Totals(), diagnoser, is_first=not periods)
            periods = [*periods[-1:], new]
        self._periods, summary = periods, periods[-1].diagnoser.summarise(window)
        for period in periods:
            period.diagnoser.add(summary)
            update(period.totals, window)
        self._count(window, self.follower.is_new(window.ops) & window.ops.has_ended, summary)

    def _count(self, window: Window, is_new: Array, summary: list[Any]) -> None:
        """Pass a window to the callback, and count its new operations that the filters allow."""

        def may_match(only: Condition) -> bool:
            """Guess whether any operation will match, since the rest of the trace is unknown.

            The filters ask two things. Are there labelled steps? Assume so. Does any operation have
            exactly the wanted size? Assume not, so that sizes close to it match too.
            """
            return only.min_bytes is None

        if self._on_window is not None:
            self._on_window(window, is_new, Diagnoser.kernels_in(summary))
        try:
            contents = Contents(
                window.index,
                shapes=lambda: window.shapes,
                has_match=may_match,
                inferred_steps=lambda: None,
                run_unix_ns=lambda: self.follower.pipeline.metadata().run_unix_ns(),
            )
            self.metrics.only = to_condition(contents, self._filters)
        except Error:
            return  # What the filters name has not appeared yet.
        self.metrics.add(self.metrics.summarise(window, is_new))
