"""Reads an open trace for each question that is put to it.

A small trace is read once, and its windows are kept. A large one is read again for each question,
so that memory does not grow with its length.

A *window* holds all ranks' operations for a stretch of the job. An *accumulator* is an analysis
that is fed one window after another. A *pass* reads all windows once. The first pass also gathers
the *facts*, which are what every report needs to know of a trace.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from nccl_base.wall_clock import is_wall_clock, parse_instant
from nccl_prof import _format
from nccl_prof.analysis.activity import Activity
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.filters import AnyMatch, Condition
from nccl_prof.analysis.steps.accounting import StepAccounting
from nccl_prof.analysis.steps.rank_steps import StepCallFinder, rows_of_cells
from nccl_prof.analysis.steps.step_calls import StepCalls
from nccl_prof.analysis.totals import Totals
from nccl_prof.importers.logs import log_files, read_logs
from nccl_prof.pipeline.accumulator import Accumulator, accumulate, update
from nccl_prof.pipeline.pipeline import Pipeline
from nccl_prof.pipeline.window import Window
from nccl_prof.reader.files import has_summaries
from nccl_prof.reader.member_index import MemberIndex, check_renaming
from nccl_prof.reader.selection import Selection
from nccl_prof.reader.survey import survey_files, survey_logs
from nccl_prof.reader.workspace import Workspace

if TYPE_CHECKING:
    from nccl_prof.sql.database import Database

_Result = TypeVar("_Result")
# Windows take up to this many bytes of memory for each byte of file. Their SQL tables take as many.
BYTES_PER_FILE_BYTE = 16
# The readers of so many processes leave much memory free, in pieces too small for later arrays.
_MANY_PROCESSES = 4096


def stretch_to_read(
    path: Path,
    since: str | float | None,
    until: str | float | None,
    run: int | None,
    work: Workspace,
) -> tuple[int | None, int | None]:
    """Convert `since` and `until` to nanoseconds from the run's start. None means no limit.

    The files are opened only if one of them is a wall-clock time.
    """

    @cache
    def run_unix_ns() -> tuple[int, int]:
        chosen = survey_files(path, Selection(last_ns=0), run, work).chosen
        return chosen.began_unix_ns, chosen.ended_unix_ns

    if (is_wall_clock(since) or is_wall_clock(until)) and log_files(path):
        return None, None  # Another tool's logs are read whole in any case.
    since_ns, until_ns = (
        None if x is None else parse_instant(x, run_unix_ns) for x in (since, until)
    )
    return since_ns, until_ns


class Reading:
    """Reads a trace as a series of windows. Under MPI, every rank must make the same calls."""

    def __init__(
        self,
        path: Path,
        selection: Selection,
        run: int | None,
        names: Mapping[str, str],
        work: Workspace,
    ) -> None:
        self.path, self.selection, self.run = path, selection, run
        self.names, self.work = names, work
        logs = log_files(path)
        if any(work.team.allgather(bool(logs))):
            self.survey = survey_logs(path, read_logs(path, logs, work), run, work)
        else:
            self.survey = survey_files(path, selection, run, work)
        check_renaming(self.survey, names)
        self.index = MemberIndex(self.survey, names)
        self._facts: TraceFacts | None = None
        self._database: Database | None = None
        self.summary_problems: list[str] = []  # These say why the SQL tables lack some summaries.
        self._matches: dict[Condition, bool] = {}
        self._kept: list[Window] | None = None
        n_bytes = sum(source.n_bytes for source in self.survey.sources)
        self._is_small = n_bytes * BYTES_PER_FILE_BYTE <= work.spare_bytes
        if self._is_small and work.team.size == 1:
            self._kept = [replace(window) for window in self._first_rank_windows()]
        elif self._is_small:
            self.read()

    @property
    def has_been_read(self) -> bool:
        return self._facts is not None

    @property
    def facts(self) -> TraceFacts:
        return self.read()

    def read(self, *accumulators: Accumulator[Any]) -> TraceFacts:
        """Feed every window to the accumulators, and return the facts."""
        if self._facts is None or accumulators:
            with self._pass() as (windows, of_facts):
                accumulate(windows, [*of_facts, *accumulators], self.work.team)
            if len(self.survey.sources) >= _MANY_PROCESSES:
                _format.release_freed_memory()
        assert self._facts is not None, "the first pass gathers the facts"
        return self._facts

    @contextmanager
    def _pass(
        self, owner: int | None = None
    ) -> Iterator[tuple[Iterator[Window | None], list[Accumulator[Any]]]]:
        """Give the windows for one pass, and the accumulators that must see them too.

        Under MPI, all windows go to the rank `owner`. If that is None, the ranks take them in turn.
        """
        if self._kept is not None:
            # A window caches the columns that an analysis derives. Yielding a copy lets those be
            # freed afterwards.
            yield (replace(window) for window in self._kept), []
            return
        pipeline = Pipeline(self.survey, self.index, self.work)
        totals, activity = Totals(), Activity(self.index)
        yield pipeline.windows(owner), [totals, activity] if self._facts is None else []
        self._facts = self._facts or TraceFacts(pipeline.metadata(), totals, activity)

    def _first_rank_windows(self, *accumulators: Accumulator[Any]) -> Iterator[Window]:
        """Make a pass that yields every window on MPI rank 0, and none on the other ranks.

        The accumulators too are fed only there.
        """
        with self._pass(owner=0) as (windows, of_facts):
            for window in windows:
                accumulate([window], of_facts, self.work.team)
                if window is not None:
                    for accumulator in accumulators:
                        update(accumulator, window)
                    yield window
                del window  # It must not stay alive while the next one is read.

    @cached_property
    def inferred_steps(self) -> StepCalls | None:
        """Return when each rank made each step's calls, or None if the job has no steps."""
        self.read(finder := StepCallFinder(self.index))
        return finder.step_calls()

    def has_match(self, only: Condition) -> bool:
        """Tell whether any operation meets a condition."""
        if only.is_all:
            return self.facts.totals.n_ops > 0
        if only not in self._matches:
            self.read(search := AnyMatch(only))
            self._matches[only] = search.is_found
        return self._matches[only]

    def with_database(self, use: Callable[[Database], _Result]) -> _Result:
        """Call a function with the SQL tables. It runs on MPI rank 0, and all get its result."""
        from nccl_prof.sql.database import with_clear_errors

        with with_clear_errors():
            self._database = self._database or self._new_database()
            own = [use(self._database)] if self.work.team.rank == 0 else []
        return self.work.team.allgather(own)[0][0]

    def _new_database(self) -> Database:
        from nccl_prof.sql.database import Database, Store

        with Store(self.work, in_memory=self._is_small) as store:
            steps = StepAccounting(
                self.index, on_steps=lambda *closed: store.add_steps(rows_of_cells(*closed))
            )
            store.add_windows(self._first_rank_windows(steps))
            shape = steps.result().shape
        families = {comm: family.name for family in shape.families for comm in family.comms}
        database = Database(store, self.facts.metadata, families, self.work)
        if has_summaries(self.path):
            from nccl_prof.summaries.tables import add_tables

            self.summary_problems = add_tables(database, self.path)
        return database

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
        self.work.close()
