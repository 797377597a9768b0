"""Opens a trace, and answers the questions that can be put to it.

An *accumulator* reads the trace in *windows*, which hold all ranks' operations for a stretch of the
job: `summarise` reduces one window, and `add` takes in the result. A `Reading` feeds the windows to
the accumulators of each question. Under MPI, `_together` makes every rank raise an error if one of
them does.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

from nccl_base.errors import Error
from nccl_base.team import MpiTeam, Team
from nccl_base.units import parse_bytes, parse_ns
from nccl_prof.analysis.channel_latency import ChannelLatencies
from nccl_prof.analysis.family_latency import FamilyLatencies
from nccl_prof.analysis.filters import (
    Condition,
    Contents,
    Filters,
    grouping,
    to_condition,
    workers_of,
)
from nccl_prof.analysis.gpu_use import StallCounts
from nccl_prof.analysis.latency import (
    ChannelReport,
    OperationLatencies,
    Report,
    Summary,
)
from nccl_prof.analysis.overview import Overview, overview, with_rounding_note
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.analysis.steps.summary import summarise_steps
from nccl_prof.diagnosis.detector import Question
from nccl_prof.diagnosis.findings import Diagnosis
from nccl_prof.diagnosis.registry import Diagnoser
from nccl_prof.exports.output import Exported
from nccl_prof.exports.request import Request, export
from nccl_prof.reader.files import has_summaries, stream_name
from nccl_prof.reader.selection import Selection
from nccl_prof.reader.workspace import OnProgress, Workspace
from nccl_prof.reading import Reading, stretch_to_read

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from nccl_prof.pipeline.accumulator import Accumulator
    from nccl_prof.reader.columns import Columns
    from nccl_prof.sql.database import Session
    from nccl_prof.sql.frames import Library
    from nccl_prof.sql.query import Rows
    from nccl_prof.whatif.recording import RecordingWithNotes

_Path = str | os.PathLike[str]
_Labels = str | Iterable[str] | None
_Parameters = Sequence[Any] | Mapping[str, Any] | None
_Result = TypeVar("_Result")


class _Diagnosed(NamedTuple):
    """Holds the latest diagnosis, so that the same question need not be answered twice."""

    question: Question
    diagnosis: Diagnosis
    account: Account  # What is known about the job's steps.


class Trace:
    """Answers questions about a trace, as it was when `nccl_prof.open` listed its files."""

    def __init__(
        self,
        path: Path,
        selection: Selection,
        run: int | None = None,
        names: Mapping[str, str] | None = None,
        work: Workspace | None = None,
    ) -> None:
        self.path, work = path, work or Workspace()
        self._together, self._is_first_rank = work.team.together, work.team.rank == 0
        self._latest: _Diagnosed | None = None
        with self._together():
            self._reading = reading = Reading(path, selection, run, dict(names or {}), work)
        self._contents = Contents(
            reading.index,
            shapes=lambda: reading.facts.metadata.shapes,
            has_match=reading.has_match,
            inferred_steps=lambda: reading.inferred_steps,
            run_unix_ns=lambda: reading.facts.metadata.run_unix_ns(),
            families=lambda: self._diagnose()[1].shape.families,
        )

    @cached_property
    def overview(self) -> Overview:
        """Return the trace's totals, and notes on anything that is missing or cannot be trusted."""
        with self._together():
            return overview(self._reading.facts)

    def report(
        self,
        *,
        by: _Labels = None,
        html: _Path | None = None,
        machine: _Path | None = None,
        **filters: Unpack[Filters],
    ) -> Report:
        """Report where a step's time goes, and latency by communicator, operation and size.

        Latency is also given by family, which is a set of communicators that do the same thing for
        different ranks, such as all the tensor-parallel groups.

        `by` also splits the rows by step or region. `html` is a file to write the report to, as a
        page with charts. `machine` is a model to compare the bandwidths with, such as "h100".
        """
        with self._together():
            expected = None
            if machine is not None:
                from nccl_prof.whatif.expected import expected_times

                expected = expected_times(machine)
            only, labels = grouping(self._contents, self._condition(filters), by)
            latencies, stalls = OperationLatencies(only, labels), StallCounts()
            families = FamilyLatencies(self._reading.index, only)
            # Of the filters, only the step and the region apply to the findings.
            question = Question(
                Condition(steps=only.steps, regions=only.regions, inferred=only.inferred)
            )
            _, diagnosis, account = self._diagnosed(question, latencies, families, stalls)
            whole = self.overview if latencies.is_exact else with_rounding_note(self.overview)
            rows = latencies.result(self._reading.facts.metadata)
            report = Report(
                whole,
                rows,
                diagnosis,
                stalls.stalls(),
                account.shape,
                summarise_steps(account, expected),
                families.result(self._reading.facts.metadata.shapes, account.shape),
            )
            if html is not None:
                from nccl_prof.exports.page import write_page

                facts = self._reading.facts
                self._reading.with_database(
                    lambda each: write_page(each, only, report, account, facts, Path(html))
                )
            return report

    def diagnose(
        self,
        *,
        hang_timeout: str | float | None = None,
        step: str | int | Iterable[int] | None = None,
        region: _Labels = None,
        since: str | float | None = None,
        until: str | float | None = None,
    ) -> Diagnosis:
        """Name the rank, channel or link that is slow or hung.

        The filters choose the calls that are judged to be slow. A hang is reported wherever it is.
        A wait of `hang_timeout` is a hang. By default that is judged from the trace.
        """
        with self._together():
            self._require_operations()
            timeout_ns = None if hang_timeout is None else parse_ns(hang_timeout)
            filters: Filters = {"step": step, "region": region, "since": since, "until": until}
            question = Question(to_condition(self._contents, filters), timeout_ns)
            return self._diagnosed(question).diagnosis

    def channels(self, *, by: _Labels = None, **filters: Unpack[Filters]) -> ChannelReport:
        """Report latency and bandwidth as `report` does, for each rank and channel."""
        with self._together():
            latencies = ChannelLatencies(*grouping(self._contents, self._condition(filters), by))
            facts = self._reading.read(latencies)
            self._require_operations()
            whole = self.overview if latencies.is_exact else with_rounding_note(self.overview)
            return ChannelReport(whole, *latencies.result(facts.metadata))

    def export(
        self,
        output: _Path,
        *,
        to: str,
        tables: str | Sequence[str] | None = None,
        merge: _Path | Sequence[_Path] | None = None,
        follow: bool = False,
        interval: str | float | None = None,
        **filters: Unpack[Filters],
    ) -> Exported:
        """Write the trace as "perfetto", "parquet", "csv" or "prometheus".

        With `follow`, this returns once the job has exited.
        """
        names = [tables] if isinstance(tables, str) else tables
        profiles = [merge] if isinstance(merge, str | os.PathLike) else merge
        request = Request(to, Path(output), names, [*map(Path, profiles or ())], follow, interval)
        with self._together():
            return export(self, request, filters)

    @overload
    def query(self, sql: str, parameters: _Parameters = None, *, to: None = None) -> Rows: ...

    @overload
    def query(self, sql: str, parameters: _Parameters = None, *, to: Library) -> Any: ...

    def query(self, sql: str, parameters: _Parameters = None, *, to: Library | None = None) -> Any:
        """Run DuckDB SQL on the tables, and return a list with a dict for each row.

        With `to`, return an "arrow" table, or a "pandas" or "polars" data frame, instead.
        The SQL can read and write any file that this process can, so run only SQL that you trust.
        """
        from nccl_prof.sql.frames import check_library, fetch_frame
        from nccl_prof.sql.query import fetch_rows

        if to is None:
            return self._with_tables(lambda tables: fetch_rows(tables, sql, parameters))
        check_library(to)
        return self._with_tables(lambda tables: fetch_frame(tables, sql, parameters, to))

    def close(self) -> None:
        self._reading.close()

    def __repr__(self) -> str:
        return f"Trace({str(self.path)!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _diagnosed(self, question: Question, *also: Accumulator[Any]) -> _Diagnosed:
        """Diagnose the trace. The other accumulators are fed in the same pass."""
        if self._latest is not None and self._latest.question == question:
            self._reading.read(*also)
            return self._latest
        diagnoser = Diagnoser(self._reading.index, question)
        facts = self._reading.read(diagnoser, *also)
        self._require_operations()
        record = diagnoser.record(facts, self.overview)
        diagnosis = diagnoser.result(record)
        if question.only.is_all:
            diagnosis = self._with_evicted_past(diagnosis)
        self._latest = _Diagnosed(question, diagnosis, record.account)
        return self._latest

    def _with_evicted_past(self, diagnosis: Diagnosis) -> Diagnosis:
        """Add what is known of the time whose files the disk cap has deleted.

        It comes from the summary files that `nccl-prof monitor` wrote in the trace's folder.
        """
        facts, streams = self._reading.facts, self._reading.survey.listing.streams
        lacks_files = any(loss.reason in ("evicted", "damaged") for loss in facts.metadata.losses)
        if not lacks_files or not has_summaries(self.path):
            return diagnosis
        from nccl_prof.summaries.diagnosis import with_evicted_past

        own = {process.first.token("stream") for process in self._reading.survey.chosen.processes}
        series = {stream_name(p[0].path) for p in streams if p[0].process.token("stream") in own}
        first_unix_ns = facts.unix_ns(facts.totals.first_call_ns)
        return with_evicted_past(diagnosis, self.path, series, first_unix_ns)

    def _diagnose(self, *also: Accumulator[Any]) -> tuple[Diagnosis, Account]:
        """Diagnose the whole trace, with no filter. The other accumulators are fed in that pass."""
        return self._diagnosed(Question(Condition()), *also)[1:]

    def _summary(self) -> Summary:
        """Return a report, with the channels of the operation that took most time."""
        report, channels = self.report(), []
        top = max(report.operations, key=lambda row: row.total_ns or 0)
        if top.timed and top.func is not None:
            sizes: Filters = {"min_size": top.min_bytes, "max_size": top.bytes}
            channels = self.channels(**sizes | {"comm": top.comm, "op": top.func}).channels
        return Summary(
            self.overview,
            report.operations,
            channels,
            report.diagnosis,
            report.stalls,
            report.shape,
            report.steps,
            report.families,
        )

    def _recording(self, with_stand_ins: bool = True) -> RecordingWithNotes:
        """Return the operations in the form that the simulator needs to run them again.

        With `with_stand_ins`, an all-to-all that a log gives without its sends becomes an
        AllGather.
        """
        from nccl_prof.whatif.recording import Recorder

        recorder = Recorder(with_stand_ins)
        facts = self._reading.read(recorder)
        self._require_operations()
        return recorder.result(facts)

    def _delays_of(self, ranks: int | str) -> Columns:
        """Return the delays that these ranks caused, so that a simulation can remove them."""
        from nccl_prof.whatif.delays import delays_of

        return delays_of(self._reading, workers_of(self._reading.index, str(ranks)))

    def _with_tables(self, use: Callable[[Session], _Result]) -> _Result:
        if self._reading.work.team.size > 1:
            raise Error("SQL needs the whole trace in one process. Open it without MPI.")
        return self._reading.with_database(use)

    def _require_operations(self) -> None:
        """Raise an error if the trace is known to hold no operations. This never reads it."""
        if self._reading.has_been_read and self.overview.n_ops == 0:
            raise Error(self._why_no_operations())

    def _condition(self, filters: Filters) -> Condition:
        self._require_operations()
        return self._filter(filters)

    def _filter(self, filters: Filters) -> Condition:
        """Turn filters into a condition. If the trace was opened with `last`, that applies too."""
        only, last_ns = to_condition(self._contents, filters), self._reading.selection.last_ns
        if last_ns is None:
            return only
        since_ns = self.overview.duration_ns - last_ns
        return replace(
            only, since_ns=since_ns if only.since_ns is None else max(only.since_ns, since_ns)
        )

    def _why_no_operations(self) -> str:
        causes = [n.message for n in self.overview.notes if n.kind != "missing_ranks"]
        if max(self._reading.index.comm_size, default=0) == 1:
            causes.insert(0, "Every communicator had one rank, and NCCL reports nothing for those.")
        elif not causes:
            causes.append(
                "NCCL loaded the plugin, but the job made no collective, send or receive."
            )
        return " ".join([f"{self.path} holds no operations.", *causes])


def open_stretch(
    path: _Path,
    since: str | float | None,
    until: str | float | None,
    *,
    run: int | None = None,
    last: str | float | None = None,
    names: Mapping[str, str] | None = None,
    memory_limit: str | int | None = None,
    mpi: bool = False,
    on_progress: OnProgress | None = None,
) -> Trace:
    """Open a trace as `open_trace` does, for questions about only this stretch of its timeline."""
    team = MpiTeam() if mpi else Team()
    with team.together():
        if not isinstance(path, str | os.PathLike):
            raise Error(f"{path!r} is not a trace's path.")
        if not os.fspath(path):
            raise Error("the trace's path is empty.")
        last_ns = None if last is None else parse_ns(last)
        limit_bytes = None if memory_limit is None else parse_bytes(memory_limit)
        work = Workspace(team, limit_bytes, on_progress)
        since_ns, until_ns = stretch_to_read(Path(path), since, until, run, work)
        return Trace(Path(path), Selection(last_ns, since_ns, until_ns), run, names, work)


def open_trace(
    path: str | os.PathLike[str],
    *,
    run: int | None = None,
    last: str | float | None = None,
    names: Mapping[str, str] | None = None,
    memory_limit: str | int | None = None,
    cache: bool = True,
    mpi: bool = False,
    on_progress: OnProgress | None = None,
) -> Trace:
    """Open a trace's folder, or one of its files.

    `run` picks one of several runs in the folder, counted from 1; the default is the latest.
    `last` reads only the end, such as "60s". `names` renames communicators, old to new.
    With `mpi`, every rank must make this call and each later one, and all get the same results.
    `cache` has no effect.
    """
    return open_stretch(
        path,
        since=None,
        until=None,
        run=run,
        last=last,
        names=names,
        memory_limit=memory_limit,
        mpi=mpi,
        on_progress=on_progress,
    )
