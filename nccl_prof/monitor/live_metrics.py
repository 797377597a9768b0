"""Counts a running job's operations as they settle, and diagnoses its recent past."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from nccl_base.errors import Error
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.filters import Condition, Contents, Filters, to_condition
from nccl_prof.analysis.metrics import Metrics
from nccl_prof.analysis.overview import overview
from nccl_prof.analysis.totals import Totals
from nccl_prof.diagnosis.detector import Question
from nccl_prof.diagnosis.findings import Diagnosis, make_diagnosis
from nccl_prof.diagnosis.registry import Diagnoser
from nccl_prof.monitor.live_job import LiveJob
from nccl_prof.pipeline.accumulator import update
from nccl_prof.pipeline.following import Follower
from nccl_prof.pipeline.window import Window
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


class LiveMetrics:
    def __init__(
        self,
        path: Path,
        selection: Selection,
        run: int | None,
        names: Mapping[str, str],
        filters: Filters,
    ) -> None:
        self.metrics, self._filters = Metrics(Condition()), filters
        self._job = LiveJob(
            Follower(path, selection, _HISTORY_NS, may_skip=False, run=run, names=names)
        )
        # An accumulator cannot forget. So two run at once, and the older is dropped in turn.
        self._periods: list[_Period] = []

    def update(self) -> tuple[TraceFacts, Diagnosis]:
        look = self._job.look(self._add)
        oldest = self._periods[0]
        totals = copy.deepcopy(oldest.totals)
        totals.add(look.facts.totals)
        facts = replace(look.facts, totals=totals)
        if totals.n_ops == 0:
            return facts, make_diagnosis([], [])
        return facts, oldest.diagnoser.result(oldest.diagnoser.record(facts, overview(facts)))

    def _add(self, window: Window) -> None:
        self._count(window)
        periods = [period for period in self._periods if period.index is window.index]
        if not periods or periods[-1].totals.span.length_ns() >= _HISTORY_NS:
            new = _Period(
                window.index, Totals(), Diagnoser(window.index, Question(Condition(), is_live=True))
            )
            periods = [*periods[-1:], new]
        self._periods, summary = periods, periods[-1].diagnoser.summarise(window)
        for period in periods:
            period.diagnoser.add(summary)
            update(period.totals, window)

    def _count(self, window: Window) -> None:
        def may_match(only: Condition) -> bool:
            """Assume that steps will come. Say no to an exact size, so that near ones match too."""
            return only.min_bytes is None

        try:
            contents = Contents(
                window.index,
                shapes=lambda: window.shapes,
                has_match=may_match,
                inferred_steps=lambda: None,
                run_unix_ns=lambda: self._job.follower.pipeline.metadata().run_unix_ns(),
            )
            self.metrics.only = to_condition(contents, self._filters)
        except Error:
            return  # What the filters name has not appeared yet.
        self.metrics.add(self.metrics.summarise(window, self._job.follower.is_new(window)))
