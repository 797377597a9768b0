"""Finds out who took part in a run, in a quick first pass that decodes no event.

A *run* is one execution of a job. A trace's folder may hold several. A *worker* is one rank of the
job, and a *member* is one worker in one communicator. A *stream* is one process's series of files.
The *timeline* is the trace's common clock, which starts at the job's first init.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from nccl_base.errors import Error
from nccl_prof.reader.ends import DecodedEnds
from nccl_prof.reader.fields import MAX_SANE_VALUE
from nccl_prof.reader.files import Listing, list_streams
from nccl_prof.reader.runs import Run, split_runs
from nccl_prof.reader.selection import Selection, select
from nccl_prof.reader.sharing import share_out
from nccl_prof.reader.streams import Context, Process, Stream, describe
from nccl_prof.reader.topology import MemberId, Topology, find_topology
from nccl_prof.reader.workspace import Workspace


@dataclass(frozen=True, eq=False)
class Source:
    """Describes one process of the run that is open."""

    number: int
    process: Process
    workers: list[int]
    to_timeline_ns: int  # What to add to its host's clock, before the hosts are aligned.
    n_bytes: int


@dataclass(frozen=True)
class Imported:
    """Holds what another tool's logs said."""

    processes: list[Process]
    unreadable: list[Path]


@dataclass(frozen=True)
class Survey:
    """Describes the run that is open. All but `streams` is the same on every MPI rank."""

    path: Path
    runs: list[Run]
    chosen: Run
    topology: Topology
    member_ids: dict[Context, MemberId]
    sources: list[Source]
    streams: dict[Source, Stream]  # Those that this rank reads. An imported log has no parts.
    listing: Listing
    is_imported: bool
    is_live: bool  # The files are being followed as they grow.
    # If only each member's latest operations are wanted, the survey has already decoded them.
    ends: DecodedEnds | None = None


def _describe(stream: Stream, is_live: bool) -> Process:
    """Describe a process, and decode its events only if a communicator's size is missing."""
    process = describe(stream, is_live=is_live)
    if all(member.n_ranks for member in process.members):
        return process
    # Before ABI v4, only the peers in the events tell how large a communicator is.
    return describe(stream, with_events=True, is_live=is_live)


def _choose_run(path: Path, runs: list[Run], number: int | None) -> Run:
    """Return the run with this number, from 1. The default is the latest with a communicator."""
    if number is None:
        return next((run for run in reversed(runs) if run.comm_ids), runs[-1])
    if not 1 <= number <= len(runs):
        raise Error(f"{path} has no run {number}: its runs are numbered 1 to {len(runs)}.")
    return runs[number - 1]


def _timeline_shifts(processes: list[Process]) -> dict[Process, int]:
    """Return what to add to each process's host times. The timeline starts at the first init.

    Processes that read one clock get one shift. Hosts are lined up by their wall clocks.
    """
    by_clock: dict[str, int] = {}
    offsets = {}
    for process in sorted(processes, key=lambda p: p.first.count("unix_ns")):
        offsets[process] = process.unix_offset_ns
        if clock_id := process.first.text("clock_id"):
            offsets[process] = by_clock.setdefault(clock_id, process.unix_offset_ns)
    origin = min(process.started_ns + offset for process, offset in offsets.items())
    return {
        process: max(min(offset - origin, MAX_SANE_VALUE), -MAX_SANE_VALUE)
        for process, offset in offsets.items()
    }


def _survey(
    path: Path,
    run: int | None,
    sizes: dict[Process, int],
    own: dict[Process, Stream],
    listing: Listing,
    is_live: bool,
) -> Survey:
    """Choose a run, and number its processes, workers and members.

    `sizes` has every process, with its number of bytes to read. `own` has those that this MPI rank
    reads.
    """
    runs = split_runs(list(sizes))
    chosen = _choose_run(path, runs, run)
    topology = find_topology(chosen.processes)
    workers: dict[Process, list[int]] = {}
    for number, worker in enumerate(topology.workers):
        workers.setdefault(worker.process, []).append(number)
    shifts = _timeline_shifts(list(workers))
    sources = [
        Source(number, process, workers[process], shifts[process], sizes[process])
        for number, process in enumerate(workers)
    ]
    streams = {source: own[source.process] for source in sources if source.process in own}
    is_imported = not any(sizes.values())
    member_ids = topology.member_ids()
    return Survey(
        path, runs, chosen, topology, member_ids, sources, streams, listing, is_imported, is_live
    )


def survey_files(
    path: Path, selection: Selection, run: int | None, work: Workspace, is_live: bool = False
) -> Survey:
    """Survey a trace. `run` is counted from 1, and the default is the latest."""
    if selection.is_only_end:
        return _survey_ends(path, run)
    if work.team.size > 1:
        listing, places = share_out(path, work)
    else:
        files = selection.list_files() if selection.list_files else None
        listing = list_streams(path, selection.run_id, selection.max_streams, files=files)
        places = list(range(len(listing.streams)))
    streams = dict(zip(places, select(listing.streams, selection, work.team), strict=True))
    described = {
        place: (_describe(streams[place], is_live), streams[place].n_bytes)
        for place in work.with_progress("Listing", places)
    }
    sized_processes = dict(
        sorted(pair for each in work.team.allgather(described) for pair in each.items())
    )
    own = {sized_processes[place][0]: stream for place, stream in streams.items()}
    return _survey(path, run, dict(sized_processes.values()), own, listing, is_live)


def _survey_ends(path: Path, run: int | None) -> Survey:
    """Survey a trace from only the end of each stream, and keep the events decoded there."""
    listing, ends = list_streams(path), DecodedEnds()
    streams = dict(map(ends.add, listing.streams))
    sizes = {process: stream.n_bytes for process, stream in streams.items()}
    return replace(_survey(path, run, sizes, streams, listing, is_live=False), ends=ends)


def survey_logs(path: Path, imported: Imported, run: int | None, work: Workspace) -> Survey:
    """Survey another tool's logs, which every MPI rank holds whole."""
    processes, team = imported.processes, work.team
    own = dict.fromkeys(processes[team.rank :: team.size], Stream([]))
    listing = Listing([], imported.unreadable, [])
    return _survey(path, run, dict.fromkeys(processes, 0), own, listing, is_live=False)
