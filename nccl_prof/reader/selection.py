"""Chooses which part of each process's files to read: all of them, their end, or a stretch.

A *stream* is one process's series of files, and a *segment* is a piece of a file that can be read
alone. The *timeline* is the trace's common clock, which starts at the job's first init.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from nccl_base.team import Team
from nccl_prof.reader.fields import Fields
from nccl_prof.reader.files import Part, first_segment, from_last
from nccl_prof.reader.streams import Stream, describe

# A stream cannot be read from less than its last segment, which is up to about this long.
_SEGMENT_BYTES = 64 << 10
# A stretch is read with this much time to spare on each side. The hosts' clocks are not yet
# aligned when it is chosen, and an operation is written some time after its call.
_STRETCH_MARGIN_NS = 10 * 10**9
# A hang is judged from the calls that led up to it, and not from all of a long job.
HANG_HISTORY_NS = 5 * 10**9


@dataclass(frozen=True)
class Selection:
    """Says how much of a trace to read. The default is all of it."""

    last_ns: int | None = None  # Read this much time before each process's last call.
    # Read this stretch of the trace's timeline. The very end is read too, to show any hang.
    since_ns: int | None = None
    until_ns: int | None = None
    # Read each of these streams, by its id, from this time on its own host's clock.
    resume_ns: Mapping[str, int] | None = None
    budget_bytes: int | None = None  # Read about this much in all, from the ends of the files.
    # Read only the very end, and keep just the calls that may be unfinished and a few before them.
    is_only_end: bool = False
    run_id: str | None = None  # If any process has this id, the others are left out.
    # This lists the files to read, if they are only some of those in the folder.
    list_files: Callable[[], list[Path]] | None = None

    @property
    def max_streams(self) -> int | None:
        """Return how many streams fit in the budget at one segment each, if there is a budget."""
        return self.budget_bytes and self.budget_bytes // _SEGMENT_BYTES


def _stream_from(
    parts: list[Part], is_early_enough: Callable[[Part, int], bool], is_near_end: bool = True
) -> Stream:
    kept = from_last(parts, is_early_enough, is_near_end)
    return Stream(kept, skipped_start=not kept[0].is_whole_file or kept[0] is not parts[0])


def stream_since(parts: list[Part], host_ns: int, is_near_end: bool = True) -> Stream:
    """Select a stream from the last segment that began by `host_ns`, or else all of it."""

    def is_early_enough(part: Part, bytes_left: int) -> bool:
        return (part.process.number("begin_ns") or 0) <= host_ns

    return _stream_from(parts, is_early_enough, is_near_end)


def last_segment(parts: list[Part]) -> Stream:
    return _stream_from(parts, lambda part, bytes_left: True)


def _last_call_ns(parts: list[Part]) -> int:
    """Return the time of a process's last call, by its own host's clock.

    The process's last segment is enough, because its counters name the latest call before it.
    """
    process = describe(last_segment(parts), with_events=True)
    times_ns = [
        time_ns
        for context in process.contexts
        for time_ns in (
            context.counters.nested("last_issued").number("host_ns"),
            context.totals.latest_call_ns if any(context.totals.n_read) else None,
        )
        if time_ns is not None
    ]
    return min(max(times_ns, default=process.last_write_ns), process.last_write_ns)


def idle_ns(parts: list[Part]) -> int:
    """Return the time from a process's last call to its last write."""
    return describe(last_segment(parts)).last_write_ns - _last_call_ns(parts)


def _end_of_stream(parts: list[Part], last_ns: int) -> Stream:
    """Select the last stretch of time in which a process made calls.

    It is counted back from the last call, and not from the last write, because a hung process goes
    on writing heartbeats. It uses the process's own clock, because hosts' wall clocks may disagree.
    """
    return stream_since(parts, _last_call_ns(parts) - last_ns)


def _started_unix_ns(process: Fields) -> int:
    """Return the Unix time of a process's first init, from the block that describes the process."""
    to_unix_ns = process.count("unix_ns") - (process.number("begin_ns") or 0)
    return (process.number("started_ns") or 0) + to_unix_ns


def _launch_of(process: Fields) -> tuple[object, ...]:
    return process.text("run_id"), process.text("job_id"), process.number("attempt")


def _stretch_of_stream(parts: list[Part], selection: Selection, origin_unix_ns: int) -> Stream:
    """Select a stretch of the timeline, and also the stream's end, which shows any hang.

    The timeline begins at about `origin_unix_ns`. Whatever lies between the stretch and the end is
    skipped.
    """
    process = parts[0].process
    started_ns = process.number("started_ns") or 0
    origin_ns = started_ns - (_started_unix_ns(process) - origin_unix_ns)
    end = _end_of_stream(parts, HANG_HISTORY_NS).parts
    end_ns = end[0].process.number("begin_ns") or 0
    stream = Stream(parts)
    if selection.since_ns is not None:
        since_ns = origin_ns + selection.since_ns - _STRETCH_MARGIN_NS
        stream = stream_since(parts, min(since_ns, end_ns), is_near_end=False)
    if selection.until_ns is None:
        return stream
    # The timeline cannot have begun after this process did, whatever the wall clocks say.
    until_ns = started_ns + selection.until_ns + _STRETCH_MARGIN_NS
    after = stream_since(stream.parts, until_ns, is_near_end=False).parts
    if after[0].process.count("segment") + 1 >= end[0].process.count("segment"):
        return stream
    *before, last = stream.parts[: len(stream.parts) - len(after) + 1]
    following = first_segment(last.path, last.size, after[0].offset + 1)
    kept = [*before, replace(last, size=following.offset) if following else last, *end]
    return Stream(kept, stream.skipped_start, skipped_middle=True)


def _select_stream(parts: list[Part], selection: Selection, n_streams: int) -> Stream:
    """Select the part of a stream to read, for any selection other than a stretch of time."""
    stream = str(parts[0].process.token("stream"))
    if (resume_ns := (selection.resume_ns or {}).get(stream)) is not None:
        return stream_since(parts, resume_ns)
    if selection.last_ns is not None:
        return _end_of_stream(parts, selection.last_ns)
    if selection.budget_bytes is not None:
        share_bytes = selection.budget_bytes // n_streams
        return _stream_from(parts, lambda _, bytes_left: bytes_left >= share_bytes)
    return Stream(parts)


def select(streams: list[list[Part]], selection: Selection, team: Team) -> list[Stream]:
    """Cut the files of each process that this MPI rank reads down to the selected part."""
    if selection.last_ns is not None or (selection.since_ns, selection.until_ns) == (None, None):
        return [_select_stream(parts, selection, len(streams)) for parts in streams]
    starts_ns = defaultdict(list)
    for processes in team.allgather([parts[0].process for parts in streams]):
        for process in processes:
            starts_ns[_launch_of(process)].append(_started_unix_ns(process))
    origins_ns = {launch: min(times_ns) for launch, times_ns in starts_ns.items()}
    return [
        _stretch_of_stream(parts, selection, origins_ns[_launch_of(parts[0].process)])
        for parts in streams
    ]
