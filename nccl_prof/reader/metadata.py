"""Makes the small tables, which say who took part in a run and what became of its records.

docs/reference/tables.md describes each column. Each row class has the columns of the SQL table of
its name.

A *worker* is one rank of the job, and a *member* is one worker in one communicator. A *source* is
one recorded process. The *survey* is the quick first pass over the files, which finds out who took
part. A *run* is one execution of a job. A trace's folder may hold several. The *timeline* is the
trace's common clock, which starts at the job's first init.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from nccl_base.units import format_nccl_version
from nccl_prof import _format
from nccl_prof.reader.fields import MAX_SANE_VALUE, Fields
from nccl_prof.reader.losses import DROPS, find_losses
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.shapes import ShapeTable, shape_of
from nccl_prof.reader.streams import Context, Process
from nccl_prof.reader.survey import Source, Survey
from nccl_prof.reader.topology import MemberId

# These losses leave no hole among the operations that were read: they are either stretches that are
# left out whole, or GPU samples.
_NOT_GAPS = ("evicted", "not_read", "gpu_overflow", "pc_dropped")


@dataclass
class RunRow:
    run: int
    is_open: bool
    started_unix_ns: int
    duration_ns: int
    n_processes: int
    run_id: str | None
    job_id: str | None
    attempt: int | None


@dataclass
class CommRow:
    comm: int
    name: str
    n_ranks: int
    n_nodes: int | None
    nccl_id: str


@dataclass
class ProcessRow:
    process: int
    host: str | None
    pid: int | None
    source: str
    nccl_version: str | None
    plugin_version: str | None
    sample: int
    min_bytes: int
    started_ns: int
    from_ns: int | None
    last_seen_ns: int
    exited: bool
    cut_short: bool
    damaged_bytes: int
    gaps: int
    warnings: str | None
    started_unix_ns: int
    last_seen_unix_ns: int


@dataclass
class WorkerRow:
    worker: int
    host: str | None
    pid: int | None
    device: int | None
    world_rank: int
    clock_error_ns: int | None
    process: int
    gpu_uuid: str | None
    gpu_name: str | None
    gpu_bus: str | None
    launcher_rank: int | None
    job_id: str | None
    attempt: int | None
    nccl_version: str | None
    clock_tick_ns: float | None
    clock_drift_ppm: float | None
    is_aligned: bool = False


@dataclass
class MemberRow:
    member: int
    comm: int
    rank: int
    worker: int
    abi: int | None
    has_channels: bool
    has_network: bool
    started_ns: int | None
    closed_ns: int | None


@dataclass
class ProgressRow:
    worker: int
    comm: int
    rank: int
    mark: str
    number: int | None
    func: str | None
    seq: int | None
    peer: int | None
    bytes: int | None
    call_ns: int | None
    channels_started: int | None
    channels_ended: int | None


@dataclass
class LossRow:
    worker: int
    reason: str
    count: int
    channels: int
    other_records: int


@dataclass
class UnreadFileRow:
    path: str
    reason: str


@dataclass
class SourceRows:
    """Holds the rows that describe some of a run's processes."""

    processes: list[ProcessRow] = field(default_factory=list)
    workers: list[WorkerRow] = field(default_factory=list)
    members: list[MemberRow] = field(default_factory=list)
    counters: dict[int, Fields] = field(default_factory=dict)  # These are by member.
    losses: list[LossRow] = field(default_factory=list)


@dataclass(frozen=True)
class WorkerClock:
    """Holds what reading found out about one worker's GPU clock."""

    fit: _format.ClockFit | None = None
    error_ns: int | None = None


class TraceMetadata:
    """Holds the small tables. A row's place in its list is its number, where it has one."""

    def __init__(
        self, survey: Survey, index: MemberIndex, shapes: ShapeTable, rows: list[SourceRows]
    ) -> None:
        self.path: Path = survey.path
        self.index, self.shapes = index, shapes
        self.runs = _run_rows(survey)
        self.comms = [
            CommRow(number, name, comm.n_ranks, comm.n_nodes, f"0x{comm.members[0].comm_id:x}")
            for number, (name, comm) in enumerate(
                zip(index.comm_name, survey.topology.comms, strict=True)
            )
        ]
        # These are the world ranks of each communicator for which a log lists them.
        self.rosters = {
            number: roster
            for number, comm in enumerate(survey.topology.comms)
            if (roster := comm.members[0].world_ranks) is not None
        }
        self.unread_files = [
            *(UnreadFileRow(str(file), "unreadable") for file in survey.listing.unreadable),
            *(UnreadFileRow(str(file), "not_read") for file in survey.listing.not_read),
        ]
        self.processes = sorted((r for s in rows for r in s.processes), key=lambda r: r.process)
        self.workers = sorted((r for s in rows for r in s.workers), key=lambda r: r.worker)
        self.members = sorted((r for s in rows for r in s.members), key=lambda r: r.member)
        self._counters = {member: c for each in rows for member, c in each.counters.items()}
        self._sources = survey.sources
        self.is_only_end = survey.ends is not None  # Only the latest operations are looked at.
        # This moves the times of `progress` onto the timeline, once the hosts are aligned.
        self.align_progress: Callable[[list[ProgressRow]], None] = lambda _: None
        self.losses = sorted((r for s in rows for r in s.losses), key=lambda r: r.worker)
        self.skips_middle = any(source.process.skipped_middle for source in survey.sources)
        # The reader holds an operation back until its later records and the other ranks' calls have
        # come. This counts those that it had to give to the analyses sooner, to bound its memory.
        # They may look unfinished, or lack their waiting time.
        self.n_hurried = 0

    @cached_property
    def progress(self) -> list[ProgressRow]:
        """Return every member's progress marks. Few analyses need them, so they are made late.

        A *mark* is an operation that the plugin names in its counters: the last one issued, the
        last one finished, or the oldest unfinished one. It is there even if the operation was not
        recorded.
        """
        return self.progress_of(self.members)

    def progress_of(self, members: Iterable[MemberRow]) -> list[ProgressRow]:
        rows = [
            row
            for member in members
            for source in [self._sources[self.workers[member.worker].process]]
            for row in _progress_rows(
                self._counters[member.member], member, self.comms[member.comm], source
            )
        ]
        self.align_progress(rows)
        return rows

    def process_of(self, worker: int) -> ProcessRow:
        return self.processes[self.workers[worker].process]

    @cached_property
    def last_seen_ns(self) -> int:
        """Return the time of the last write by any process."""
        return max(process.last_seen_ns for process in self.processes)

    def run_unix_ns(self) -> tuple[int, int]:
        """Return the Unix times of the timeline's start and the last write, by rank 0's clock."""
        first = self.process_of(0)
        start_ns = first.started_unix_ns - first.started_ns
        return start_ns, start_ns + self.last_seen_ns

    @property
    def lacks_beginning(self) -> bool:
        """Tell whether the job's first operations were evicted, or were not read."""
        reasons = {loss.reason for loss in self.losses}
        return self.is_only_end or not reasons.isdisjoint(("evicted", "not_read"))

    @property
    def has_exited(self) -> bool:
        return all(process.exited for process in self.processes)

    @property
    def is_complete(self) -> bool:
        """Tell whether no operation is missing among those that were read."""
        return not any(loss.count > 0 and loss.reason not in _NOT_GAPS for loss in self.losses)

    @property
    def workers_with_drops(self) -> set[int]:
        """Return the workers that lost records by accident, and not through a setting."""
        return {loss.worker for loss in self.losses if loss.reason in DROPS}


def _run_rows(survey: Survey) -> list[RunRow]:
    return [
        RunRow(
            run=number,
            is_open=run is survey.chosen,
            started_unix_ns=run.began_unix_ns,
            duration_ns=run.ended_unix_ns - run.began_unix_ns,
            n_processes=len(run.processes),
            run_id=run.processes[0].first.text("run_id"),
            job_id=run.processes[0].first.text("job_id"),
            attempt=run.processes[0].first.small("attempt"),
        )
        for number, run in enumerate(survey.runs, 1)
    ]


def _at(fields: Fields, key: str, source: Source) -> int | None:
    """Return a field's host time as a time on the trace's timeline."""
    host_ns = fields.number(key)
    return None if host_ns is None else host_ns + source.to_timeline_ns


def _process_row(source: Source, process: Process) -> ProcessRow:
    first, version = process.first, process.first.small("nccl_version")
    return ProcessRow(
        process=source.number,
        host=first.text("host"),
        pid=first.small("pid"),
        source=process.origin,
        nccl_version=format_nccl_version(version) if version else None,
        plugin_version=first.text("plugin_version"),
        sample=first.count("sample") or 1,
        min_bytes=first.count("min_bytes"),
        started_ns=process.started_ns + source.to_timeline_ns,
        from_ns=_at(first, "begin_ns", source),
        last_seen_ns=process.last_write_ns + source.to_timeline_ns,
        started_unix_ns=process.started_ns + process.unix_offset_ns,
        last_seen_unix_ns=process.last_write_ns + process.last_unix_offset_ns,
        exited=process.exited,
        cut_short=process.cut_short,
        damaged_bytes=process.damaged_bytes,
        gaps=process.gaps,
        warnings=process.heartbeat.text("warnings") or process.last.text("warnings"),
    )


def _worker_row(survey: Survey, number: int, process: ProcessRow, clock: WorkerClock) -> WorkerRow:
    worker, fit = survey.topology.workers[number], clock.fit
    first, gpu = worker.process.first, worker.gpu
    return WorkerRow(
        worker=number,
        host=process.host,
        pid=process.pid,
        device=gpu.small("device"),
        world_rank=worker.world_rank,
        clock_error_ns=clock.error_ns,
        process=process.process,
        gpu_uuid=gpu.text("gpu_uuid"),
        gpu_name=gpu.text("gpu_name"),
        gpu_bus=gpu.text("gpu_bus"),
        launcher_rank=first.small("launcher_rank"),
        job_id=first.text("job_id"),
        attempt=first.small("attempt"),
        nccl_version=process.nccl_version,
        clock_tick_ns=None if fit is None else fit.tick_ns,
        clock_drift_ppm=None if fit is None or fit.drift is None else fit.drift * 1e6,
    )


def _member_row(context: Context, at: MemberId, source: Source) -> MemberRow:
    return MemberRow(
        member=at.member,
        comm=at.comm,
        rank=context.rank or 0,
        worker=at.worker,
        abi=context.identity.small("abi"),
        has_channels=context.has_kernel_channels,
        has_network=context.has_network,
        started_ns=_at(context.identity, "started_ns", source),
        closed_ns=_at(context.identity, "closed_ns", source),
    )


def _progress_rows(
    counters: Fields, at: MemberRow, comm: CommRow, source: Source
) -> Iterator[ProgressRow]:
    for mark in ("last_issued", "last_finished", "oldest_unfinished"):
        if fields := counters.nested(mark):
            shape = shape_of(fields)
            size = fields.count("count") * shape.bytes_per_count(comm.n_ranks)
            yield ProgressRow(
                worker=at.worker,
                comm=at.comm,
                rank=at.rank,
                mark=mark,
                number=fields.number("op"),
                func=shape.func,
                seq=fields.number("seq"),
                peer=fields.small("peer") if shape.is_p2p else None,
                bytes=size if shape.element_bytes and size < MAX_SANE_VALUE else None,
                call_ns=_at(fields, "host_ns", source),
                channels_started=fields.small("channels_started"),
                channels_ended=fields.small("channels_ended"),
            )


def describe_source(
    survey: Survey,
    source: Source,
    process: Process,
    clocks: Mapping[int, WorkerClock],
    gpu_losses: Mapping[str, int],
) -> SourceRows:
    """Make one process's rows. `process` is what its files said, once its events were read."""
    rows = SourceRows(processes=[_process_row(source, process)])
    for number in source.workers:
        clock = clocks.get(number, WorkerClock())
        rows.workers.append(_worker_row(survey, number, rows.processes[0], clock))
    # The files of a running job may have changed since the survey, which decides who is a member.
    latest = {context.number: context for context in process.contexts if context.identity}
    member_ids = {}
    for surveyed in source.process.members:
        context = latest.get(surveyed.number, surveyed)
        at = member_ids[surveyed.number] = survey.member_ids[surveyed]
        rows.members.append(_member_row(context, at, source))
        rows.counters[at.member] = context.counters
    totals: dict[tuple[int, str], list[list[int]]] = defaultdict(list)
    for context, reason, counts in find_losses(process, member_ids, gpu_losses):
        owner = member_ids.get(context.number)
        totals[owner.worker if owner else source.workers[0], reason].append(counts)
    for (worker, reason), each in totals.items():
        rows.losses.append(LossRow(worker, reason, *map(sum, zip(*each, strict=True))))
    return rows
