"""Follows a trace that is still being written, and reads only the bytes that are new.

A *look* is one call of `Follower.windows`. An operation has been *given* once the caller has
received it. A *stream* is one process's series of files. A *worker* is one rank of the job, and a
*member* is one worker in one communicator.

Workers, members and communicators are numbered by a *survey*, which is a quick first pass over the
files. So when a process or a communicator appears, the follower surveys the trace again, and starts
anew from its recent past. Windows from after that have another `index`, and may repeat operations.
`Follower.is_new` tells which were not given before.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from nccl_prof import _format
from nccl_prof.pipeline.pipeline import Pipeline
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import files, groups
from nccl_prof.reader.columns import Array
from nccl_prof.reader.files import Part
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.selection import Selection
from nccl_prof.reader.streams import Context, StreamReader
from nccl_prof.reader.survey import Source, survey_files
from nccl_prof.reader.tables import Ops
from nccl_prof.reader.trace_reader import TraceReader
from nccl_prof.reader.workspace import Workspace


@dataclass(frozen=True)
class Position:
    """Says how far a follower has got, so that another can go on from there.

    Its fields are plain values, so that it can be saved as JSON.
    """

    # Reading resumes at these times. Each is for one stream, by its id, and on that host's clock.
    resume_ns: dict[str, int] = field(default_factory=dict)
    # By `member_key`: all operations up to this number have been given, except those that
    # `not_given` lists.
    last_given: dict[str, int] = field(default_factory=dict)
    not_given: dict[str, list[int]] = field(default_factory=dict)


def member_key(member: Context) -> str:
    """Return what identifies a member in every survey."""
    return f"{member.process.first.token('stream')}/{member.number}"


def _members_of(reader: StreamReader) -> list[int]:
    return [member.number for member in reader.describe().members]


class _Reading:
    """Keeps one survey's pipeline supplied with the bytes that its files gain."""

    def __init__(self, pipeline: Pipeline, selection: Selection) -> None:
        assert isinstance(pipeline.reader, TraceReader), "only our own files are followed"
        self.pipeline, self.reader, survey = pipeline, pipeline.reader, pipeline.survey
        self._sources = {each.process.first.token("stream"): each for each in survey.sources}
        self._known = {part.path: part for parts in survey.listing.streams for part in parts}
        self._n_identity_changes = dict.fromkeys(survey.sources, 0)
        self.member_keys = list(map(member_key, survey.member_ids))
        self._list_files = selection.list_files or partial(files.trace_files, survey.path)
        run_id = selection.run_id
        is_found = any(each.process.first.text("run_id") == run_id for each in survey.sources)
        self._run_id = run_id if is_found else None
        # A process that has a communicator stays in the run that the survey gave it to.
        self._placed_streams = {
            process.first.token("stream")
            for run in survey.runs
            for process in run.processes
            if process.members
        }
        # This has the time up to which each process had been read before the current look.
        self._read_until_ns: dict[Source, int] = {}

    def _changed_part(self, file: Path) -> Part | None:
        """Return a file as it is now, if it has changed."""
        known = self._known.get(file)
        if known is not None and not known.is_reserve:
            with contextlib.suppress(FileNotFoundError):
                size = file.stat().st_size
                return None if size == known.size else replace(known, size=size)
            return None
        # A new file may still be empty. A *reserve* file, with which the plugin sets disk space
        # aside, is all zeros until the disk is full.
        has_begun = files.read_bytes(file, 0, len(_format.MAGIC)) == _format.MAGIC
        return files.first_part(file, []) if has_begun else None

    def _may_change_the_run(self, part: Part) -> bool:
        """Tell whether a process outside the run could join it, or could begin a newer one."""
        is_wanted = self._run_id in (None, part.process.text("run_id"))
        is_placed = part.process.token("stream") in self._placed_streams
        return is_wanted and not is_placed and not part.is_reserve

    def _can_go_on(self, source: Source, before: Part, now: Part) -> bool:
        """Tell whether a file has grown, and its reader has not yet left it behind."""
        return now.size > before.size and self.reader.streams[source].is_reading(now.path)

    def take_new_bytes(self) -> bool:
        """Tell the readers of their files' growth. Return False if a new survey is needed."""
        grown: dict[Source, list[Part]] = defaultdict(list)
        self._read_until_ns = {}
        for file in self._list_files():
            if (part := self._changed_part(file)) is None:
                continue
            before, self._known[file] = self._known.get(file), part
            source = self._sources.get(part.process.token("stream"))
            if source is None:
                if self._may_change_the_run(part):
                    return False
            elif before is None or part.is_reserve or self._can_go_on(source, before, part):
                grown[source].append(part)
            else:
                return False  # The file was replaced, or it has grown after its end was read.
        for source, parts in grown.items():
            stream = self.reader.streams[source]
            self._read_until_ns[source] = stream.decoder.last_write_ns
            stream.extend(sorted(parts, key=lambda part: part.process.count("segment")))
            self.pipeline.n_unread_bytes[source.number] = stream.n_unread_bytes
        return True

    def has_new_members(self) -> bool:
        """Tell whether any process now has other communicators than the survey found."""
        for source, stream in self.reader.streams.items():
            n_changes = stream.decoder.n_identity_changes
            if n_changes != self._n_identity_changes[source]:
                self._n_identity_changes[source] = n_changes
                if _members_of(stream) != [member.number for member in source.process.members]:
                    return True
        return False

    def resume_points(self, history_ns: int) -> dict[str, int]:
        """Return a time for each stream, before which all of its operations have been given."""
        points = {}
        for source, stream in self.reader.streams.items():
            written_ns = stream.decoder.last_write_ns
            times_ns = [written_ns, self.reader.oldest_held_ns(source)]
            # The operations of a new communicator may lie anywhere in what this look has read.
            times_ns.append(self._read_until_ns.get(source, written_ns))
            points[str(source.process.first.token("stream"))] = min(times_ns) - history_ns
        return points


class Follower:
    """Yields the new windows of a growing trace, and remembers which operations it has given."""

    def __init__(
        self,
        path: Path,
        selection: Selection,
        history_ns: int,
        *,
        may_skip: bool,
        run: int | None = None,
        names: Mapping[str, str] | None = None,
        position: Position | None = None,
    ) -> None:
        """Begin at `position`, or with what `selection` chooses.

        A new start goes `history_ns` into the past.

        With `may_skip`, the caller needs only that recent past. A look that comes later than that
        then skips to the end, and does not read all that has been written since.
        """
        self._path, self._selection, self._run, self._names = path, selection, run, names
        self._history_ns, self._may_skip = history_ns, may_skip
        self._reading: _Reading | None = None
        self._looked_at = 0.0
        # This covers what was given before the latest start, and what `flush` has given since.
        self._earlier = position or Position()
        self._last_given = np.empty(0, np.int64)  # These two hold the same for the present index.
        self._not_given = np.empty((2, 0), np.int64)  # Its rows are members and numbers.

    @property
    def pipeline(self) -> Pipeline:
        assert self._reading is not None, "`windows` must be called first"
        return self._reading.pipeline

    def windows(self) -> Iterator[Window]:
        """Yield the windows that the files' growth since the last look has made ready."""
        is_stale = self._may_skip and (time.monotonic() - self._looked_at) * 1e9 > self._history_ns
        is_current = self._reading is not None and not is_stale and self._reading.take_new_bytes()
        if is_current and self.pipeline.n_unread_bytes.any():
            yield from (window for window in self.pipeline.windows() if window is not None)
        if not is_current or (self._reading is not None and self._reading.has_new_members()):
            yield from self._start_again()
        self._looked_at = time.monotonic()

    def is_new(self, ops: Ops) -> Array:
        """Mark those of the latest window's operations that have not been given before."""
        is_new: Array = ops.number > self._last_given[ops.member]
        if self._not_given.size and not is_new.all():
            is_new |= groups.lookup(list(self._not_given), (ops.member, ops.number)) >= 0
        return is_new

    def position(self) -> Position:
        """Return the position after the windows that have been yielded so far."""
        assert self._reading is not None, "`windows` must be called first"
        return self._position(self._reading.reader.released_op, self.pipeline.waiting_ops)

    def flush(self, preview: Window) -> Array:
        """Count a preview's ended operations as given, since no more records may ever come.

        A *preview* is a window of the operations that are still pending (see `Pipeline.preview`).
        The result marks those that are new. If they come in a later window, they are not new there.
        """
        ops = preview.ops
        is_new: Array = self.is_new(ops) & ops.has_ended
        assert self._reading is not None, "`windows` must be called first"
        last = np.maximum(preview.max_by_member(ops.number), self._reading.reader.released_op)
        # A call after the last operation may yet be enqueued, and would then come again.
        is_new &= ops.enqueued | (ops.number < last[ops.member])
        self._take_as_given(self._position(last, ops.take(~ops.has_ended)))
        return is_new

    def _position(self, last_number: Array, excepted: Ops) -> Position:
        """Return the position in which each member's operations up to `last_number` are given.

        Those in `excepted` are listed as not given, unless they had been given before.
        """
        assert self._reading is not None, "`windows` must be called first"
        keys, earlier = self._reading.member_keys, self._earlier
        # 0 means that none was released, so a call with that number is still new.
        last_given = np.maximum(np.where(last_number > 0, last_number, -1), self._last_given)
        excepted = excepted.take(self.is_new(excepted))
        still_to_come = self._not_given[:, self._not_given[1] > last_number[self._not_given[0]]]
        not_given = {key: earlier.not_given[key] for key in earlier.not_given.keys() - set(keys)}
        for member, number in np.hstack([still_to_come, [excepted.member, excepted.number]]).T:
            not_given.setdefault(keys[member], []).append(int(number))
        return Position(
            earlier.resume_ns | self._reading.resume_points(self._history_ns),
            earlier.last_given | dict(zip(keys, last_given.tolist(), strict=True)),
            not_given,
        )

    def _take_as_given(self, position: Position) -> None:
        """Adopt a position, and convert it to the member numbers of the present survey."""
        assert self._reading is not None, "`windows` must be called first"
        keys, self._earlier = self._reading.member_keys, position
        self._last_given = np.array([position.last_given.get(key, -1) for key in keys], np.int64)
        pairs = [
            (member, number)
            for member, key in enumerate(keys)
            for number in position.not_given.get(key, ())
        ]
        self._not_given = np.array(pairs, np.int64).reshape(-1, 2).T

    def _start_again(self) -> Iterator[Window]:
        """Survey the trace again, and yield the windows of a new pipeline.

        Unless skipping is allowed, first yield the operations that wait in the old pipeline.
        """
        selection, position = self._selection, self._earlier
        if self._reading is not None and not self._may_skip:
            yield self.pipeline.drain()
            position = self.position()
        if position.resume_ns:
            selection = Selection(resume_ns=position.resume_ns, list_files=selection.list_files)
        work = Workspace()
        survey = survey_files(self._path, selection, self._run, work, is_live=True)
        index = MemberIndex(survey, self._names)
        self._reading = _Reading(Pipeline(survey, index, work), selection)
        self._take_as_given(position)
        yield from (window for window in self.pipeline.windows() if window is not None)
