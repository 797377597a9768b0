"""Finds a trace's files, and the places in them from which reading may start.

Each process writes one *stream*, which is a series of files. A file is a series of *segments*, and
reading can start at any segment. docs/internals/trace-format.md describes both.

A *reserve* is a file of zeros with which the plugin reserves disk space. If the disk fills up, the
plugin writes one segment there, with its counters and no events.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from nccl_base.errors import Error
from nccl_prof import _format
from nccl_prof.reader.fields import Fields

SUMMARY_SUFFIX = ".summary.parquet"
MAX_FOLDER_DEPTH = 3
# So that pointing at a home directory by mistake fails quickly.
MAX_OTHER_ENTRIES = 100_000
# No segment is longer, so a file with no marker this far in is not a trace.
MAX_SEGMENT_BYTES = 32 << 20
# A search for a segment reads this much at first, and more only if it finds none.
_FIRST_WINDOW_BYTES = 8 << 10
_NEAR_END_BYTES = 72 << 10  # The last segment usually begins within this much of a file's end.
_UNDERSTOOD = (
    "Also understood: NCCL Inspector logs, PyTorch profiler (Kineto) traces, and PyTorch flight "
    "recorder dumps as JSON or pickle; as a file, a folder, a gzip, or a tar archive by its name."
)


def read_bytes(path: Path, offset: int, size: int) -> bytes:
    """Read at most `size` bytes from an offset."""
    try:
        # A file object would cost more than the read, which is done thousands of times in a round.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        return b""  # A running job has just deleted it, to stay under its disk cap.
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}.") from None


@dataclass(frozen=True)
class Part:
    """Describes the part of a file from one of its segments up to `size`."""

    path: Path
    size: int
    offset: int
    process: Fields  # The first block of the segment at `offset`, which describes the process.
    is_whole_file: bool = False

    @property
    def start(self) -> int:
        """Return where reading begins. For a whole file that is 0, so damage there is counted."""
        return 0 if self.is_whole_file else self.offset

    @property
    def is_reserve(self) -> bool:
        return bool(self.process.count("reserve"))


@dataclass(frozen=True)
class Listing:
    """Holds each process's files in order, and the files that will not be read."""

    streams: list[list[Part]]
    unreadable: list[Path]
    not_read: list[Path]  # One file of each process that was left out.


def _segment_in(data: bytes, path: Path, size: int, start: int) -> Part | None:
    """Find the first whole segment in bytes that were read from an offset of a file."""
    try:
        found = _format.first_segment(data)
    except _format.NewerFormatError as version:
        raise newer_format(path, version) from None
    return Part(path, size, start + found[0], Fields(found[1])) if found else None


def first_segment(path: Path, size: int, start: int) -> Part | None:
    """Find the first whole segment at or after an offset, reading as little as possible."""
    window, data = _FIRST_WINDOW_BYTES, b""
    while True:
        data += read_bytes(path, start + len(data), max(min(window, size - start) - len(data), 0))
        if found := _segment_in(data, path, size, start):
            return found
        if start + window >= size or window >= MAX_SEGMENT_BYTES:
            return None
        window += max(window // 4, _FIRST_WINDOW_BYTES)


def newer_format(path: Path, version: Exception) -> Error:
    return Error(
        f"{path} is in trace format {version}, which is newer than this nccl-prof reads "
        f"(up to {_format.VERSION}). Upgrade nccl-prof."
    )


def _walk(folder: Path, with_others: bool = False) -> Iterator[Path]:
    """Yield the trace files in and below a folder, and on request the other files too."""
    others = 0
    pending = [(folder, 0)]
    while pending:
        here, depth = pending.pop()
        try:
            entries = [entry for entry in os.scandir(here) if not entry.name.startswith(".")]
        except OSError as error:
            if here == folder:
                raise Error(f"cannot read {here}: {error.strerror}.") from None
            continue
        for entry in entries:
            if entry.name.endswith(_format.SUFFIX) and entry.is_file():
                yield Path(entry.path)
                continue
            others += 1
            if others > MAX_OTHER_ENTRIES:
                raise Error(
                    f"{folder} holds over {MAX_OTHER_ENTRIES:,} other files. "
                    "Name the trace's own folder."
                )
            if depth < MAX_FOLDER_DEPTH and entry.is_dir():
                pending.append((Path(entry.path), depth + 1))
            elif with_others and entry.is_file():
                yield Path(entry.path)


def stream_name(file: Path) -> str:
    """Return what the names of all of one process's files begin with."""
    return file.name.rsplit(".", 2)[0]


def trace_files(path: Path) -> list[Path]:
    return sorted(_walk(path), key=str) if path.is_dir() else [path] if path.is_file() else []


def has_summaries(path: Path) -> bool:
    return path.is_dir() and any(f.name.endswith(SUMMARY_SUFFIX) for f in _walk(path, True))


def has_only_summaries(path: Path) -> bool:
    return os.path.isdir(path) and not any(_walk(path)) and has_summaries(path)  # noqa: PTH112


def other_files(path: Path) -> list[Path]:
    """Return the files that may be another tool's logs, or none if the path holds a trace."""
    if path.is_file():
        is_ours = read_bytes(path, 0, len(_format.MAGIC)) == _format.MAGIC
        return [] if is_ours or path.suffix == _format.SUFFIX else [path]
    if not path.is_dir() or any(_walk(path)):
        return []
    return sorted(f for f in _walk(path, with_others=True) if not f.name.endswith(SUMMARY_SUFFIX))


def first_part(file: Path, unreadable: list[Path]) -> Part | None:
    """Return a file from its first segment on. If it has none, add it to `unreadable`.

    A file of zeros is not unreadable. It is a reserve that the plugin never needed.
    """
    try:
        size = file.stat().st_size
    except FileNotFoundError:
        return None
    if part := first_segment(file, size, 0):
        return replace(part, is_whole_file=True)
    if read_bytes(file, 0, _FIRST_WINDOW_BYTES).strip(b"\0"):
        unreadable.append(file)
    return None


def list_streams(
    path: Path,
    run_id: str | None = None,
    max_streams: int | None = None,
    first: Callable[[Path, list[Path]], Part | None] = first_part,
    files: list[Path] | None = None,
) -> Listing:
    """Group a trace's files by the process that wrote them, and put each group in order.

    If any process has `run_id`, the others are left out. No more than `max_streams` are opened.
    `first` finds a file's first segment, as `first_part` does. `files` replaces the search of
    `path`.
    """
    by_name = defaultdict(list)
    for file in trace_files(path) if files is None else files:
        by_name[stream_name(file)].append(file)
    wanted: dict[int | None, list[Part]] = defaultdict(list)
    unreadable: list[Path] = []
    not_read = []
    for named in by_name.values():
        if max_streams is not None and len(wanted) >= max_streams:
            not_read.append(named[0])  # Without opening them: there may be a million.
            continue
        for part in filter(None, (first(file, unreadable) for file in named)):
            if run_id is None or part.process.text("run_id") == run_id:
                wanted[part.process.token("stream")].append(part)
    if not wanted and run_id is not None:
        return list_streams(path, None, max_streams, first, files)
    if not wanted:
        raise Error(_why_empty(path, unreadable))
    for parts in wanted.values():
        # Of two copies of a live file, the longer comes first.
        parts.sort(key=lambda p: (p.process.count("segment"), p.is_reserve, -p.size))
    return Listing(list(wanted.values()), unreadable, not_read)


def _why_empty(path: Path, unreadable: list[Path]) -> str:
    """Return the error message for a path in which no stream was found."""
    if not path.exists():
        return f"{path} does not exist."
    if path.is_dir() and any(path.glob("process-*.jsonl*")):
        return f"{path} is a tape, not a trace. Make one with: nccl-prof replay {path} -o TRACE"
    if has_only_summaries(path):
        return f"{path} has only summaries. The commands report, diagnose and query read those."
    if unreadable and read_bytes(unreadable[0], 0, len(_format.MAGIC)) == _format.MAGIC:
        return f"{unreadable[0]} is cut off or damaged in its first block, so none of it opens."
    if unreadable:
        return f"{unreadable[0]} is not an nccl-prof trace. {_UNDERSTOOD}"
    if trace_files(path):
        return f"{path} is empty: nothing was written. Was the disk full?"
    return (
        f"{path} is not a trace: it holds no *{_format.SUFFIX} files. "
        f"Record one with: nccl-prof run -o {path} -- COMMAND\n{_UNDERSTOOD}"
    )


def _last_segment(part: Part) -> Part | None:
    """Find a file's last whole segment with one read, if that is near its end."""
    start = max(part.size - _NEAR_END_BYTES, part.offset + 1)
    data = read_bytes(part.path, start, max(part.size - start, 0))
    at = len(data)
    while (at := data.rfind(_format.MAGIC, 0, at)) >= 0:
        if found := _segment_in(data[at:], part.path, part.size, start + at):
            return found
    return part if start == part.offset + 1 else None


def from_last(
    parts: list[Part], is_early: Callable[[Part, int], bool], is_near_end: bool
) -> list[Part]:
    """Return a stream from the last of its segments that is early enough, or else all of it.

    `is_early` gets a segment, and the number of bytes from there to the stream's end. This is a
    binary search, so `is_early` must hold for all segments up to some point, and for none after.
    With `is_near_end`, the last segment is tried first.
    """
    bytes_after = 0
    for index in reversed(range(len(parts))):
        best = parts[index]
        if best.is_reserve or not is_early(best, bytes_after + best.size):
            bytes_after += best.size
            continue
        limit = best.size
        if is_near_end and (last := _last_segment(best)):
            is_found = is_early(last, bytes_after + last.size - last.start)
            best, limit = (last, last.offset) if is_found else (best, last.offset)
        while limit - best.offset > 1:
            middle = (best.offset + limit) // 2
            # A segment that begins after `limit` is known to be too late.
            found = first_segment(best.path, min(limit + _FIRST_WINDOW_BYTES, best.size), middle)
            found = found and replace(found, size=best.size)
            if found and is_early(found, bytes_after + found.size - found.offset):
                best = found
            else:
                limit = middle
            # Stopping here can only make the result begin up to 1 KiB too early.
            if limit - best.offset < _FIRST_WINDOW_BYTES // 8:
                break
        return [best, *parts[index + 1 :]]
    return parts
