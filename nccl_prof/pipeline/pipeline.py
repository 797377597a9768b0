"""Reads a surveyed trace once, from start to end, as a series of windows.

Reading goes in rounds. Each takes a share of every process's bytes, and gives one window. The
shares depend only on the files, so the windows are the same for any memory limit or MPI size.

The *survey* is a quick first pass, which found the processes and their communicators. A *window*
holds all ranks' operations for a stretch of the job. A *member* is one rank of one communicator,
and a *source* is one recorded process. A *shape* holds what many operations have in common, such as
their function and data type.
"""

import math
from collections.abc import Iterator
from dataclasses import astuple, replace

import numpy as np

from nccl_prof.pipeline.cutter import Cutter
from nccl_prof.pipeline.timeline import Timeline
from nccl_prof.pipeline.waiting import Frontier
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array
from nccl_prof.reader.imported import ImportedReader
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.metadata import TraceMetadata
from nccl_prof.reader.rounds import RoundNews, RoundReader
from nccl_prof.reader.shapes import ShapeTable
from nccl_prof.reader.survey import Survey
from nccl_prof.reader.tables import Batch, Ops
from nccl_prof.reader.trace_reader import TraceReader
from nccl_prof.reader.workspace import Workspace

# A round reads this much of the files, which is 120,000 operations on 8 channels.
ROUND_BYTES = 6 << 20
# In a large job it reads more, because the detectors need many operations of each rank in a window.
# It reads about _OPS_PER_PROCESS operations of each process, but within _BYTES_PER_PROCESS, and up
# to _MAX_ROUND_BYTES in all. It never reads less than _MIN_BYTES_PER_PROCESS of each.
_OPS_PER_PROCESS, _BYTES_PER_PROCESS = 170, (8 << 10, 16 << 10)
_MIN_BYTES_PER_PROCESS = 1 << 10
_MAX_ROUND_BYTES = 16 << 20
# This many operations may wait for a missing rank, or this many rounds' worth if that is more.
MAX_WAITING_OPS = 500_000
_MAX_WAITING_ROUNDS = 3


def round_bytes(survey: Survey) -> int:
    """Return how much a round reads. Fewer rounds are quicker, but each operation takes memory."""
    sources = survey.sources
    contexts = (context for source in sources for context in source.process.contexts)
    n_ops = sum(context.counters.count("written_ops") for context in contexts)
    bytes_per_op = sum(source.n_bytes for source in sources) // n_ops if n_ops > 0 else 0
    per_process = int(np.clip(_OPS_PER_PROCESS * bytes_per_op, *_BYTES_PER_PROCESS))
    wanted = min(per_process * len(sources), _MAX_ROUND_BYTES)
    return max(ROUND_BYTES, wanted, _MIN_BYTES_PER_PROCESS * len(sources))


class Pipeline:
    """Drives the reader round by round, and cuts what it hands over into windows."""

    def __init__(self, survey: Survey, index: MemberIndex, work: Workspace) -> None:
        self.survey, self.index, self.shapes = survey, index, ShapeTable()
        self._work, self._team = work, work.team
        self.reader: RoundReader = (
            ImportedReader(survey) if survey.is_imported else TraceReader(survey, index, work.team)
        )
        self._round_bytes = round_bytes(survey)
        self._texts: dict[int, str | None] = {}
        self._cutter = Cutter.first(
            index, self.shapes, self._texts, work.team, Timeline.of(survey, index)
        )
        self._shape_of_own = np.empty(0, np.int32)  # The reader numbers shapes in its own way.
        self._n_hurried = 0  # Operations that the readers released early, to bound memory.
        self._is_open = np.ones(index.n_members, bool)
        self._source_of_member = index.process[index.worker]

        # These have a value for each process.
        self._first_worker = groups.first_rows(index.process)
        self.n_unread_bytes = np.array([source.n_bytes for source in survey.sources], np.int64)
        self._has_ended = np.zeros(len(survey.sources), bool)
        self._now_ns = np.zeros(len(survey.sources), np.int64)
        self._held_ns = np.full(len(survey.sources), groups.HIGHEST)
        self._ops_per_round = np.ones(len(survey.sources))

    def windows(self, owner: int | None = None) -> Iterator[Window | None]:
        """Read all the bytes that there are, and yield a window for each round.

        Under MPI, the ranks take the windows in turn, unless `owner` takes them all. The other
        ranks get None in place of a window.
        """
        total = int(self.n_unread_bytes.sum())
        n_rounds = max(math.ceil(total / self._round_bytes), 1)
        # If only each member's latest operations are wanted, they make one window.
        n_rounds = 1 if self.survey.ends else n_rounds
        shares = np.ceil(self.n_unread_bytes / n_rounds).astype(np.int64)
        number = 0
        while number == 0 or self.n_unread_bytes.any():
            self._work.show_progress("Decoding", total - int(self.n_unread_bytes.sum()), total)
            batches, news = self.reader.read(shares * self._is_due())
            self._learn(batches, news, is_read=True)
            frontier = None if self._has_ended.all() else self._frontier
            taker = number % self._team.size if owner is None else owner
            self._cutter, window = self._cutter.cut(batches, frontier, taker)
            yield window
            del window
            number += 1
        self._work.show_progress("Decoding", total, total)

    def preview(self) -> Window:
        """Return all that is not in a window yet, as if the trace ended here. It stays pending."""
        batches, news = self.reader.peek()
        self._learn(batches, news, is_read=False)
        after, window = self._cutter.cut(batches, None, 0, refit=False)
        # If these operations gave the first alignment, `metadata` must use it too.
        if self._cutter.timeline.latest is None and after.timeline.latest is not None:
            self._cutter = replace(self._cutter, timeline=after.timeline)
        assert window is not None, "a live trace is followed by one process"
        return window

    def drain(self) -> Window:
        """Return the operations that are waiting for other ranks, and wait for those no longer."""
        self._cutter, window = self._cutter.cut([], None, 0, refit=False)
        assert window is not None, "a live trace is followed by one process"
        return window

    @property
    def waiting_ops(self) -> Ops:
        """Return the operations that the readers have handed over, and no window has held yet."""
        return self._cutter.backlog.ops

    def metadata(self) -> TraceMetadata:
        """Return the tables of processes, workers and members, as far as they have been read."""
        rows = [each for own in self._team.allgather(self.reader.describe()) for each in own]
        metadata = TraceMetadata(self.survey, self.index, self.shapes, rows)
        metadata.n_hurried = self._n_hurried + self._cutter.n_hurried
        self._cutter.timeline.move_metadata(metadata)
        return metadata

    def _is_due(self) -> Array:
        """Mark the processes to read next. One that is a round ahead of the slowest must pause.

        When a process is ahead, its operations wait for those of the others. So the number that
        wait measures its lead, and no clocks need to be compared.
        """
        n_waiting = groups.group_sum(
            self._cutter.n_waiting, self._source_of_member, len(self._now_ns)
        )
        rounds_ahead, has_unread = n_waiting / self._ops_per_round, self.n_unread_bytes > 0
        is_due: Array = has_unread & (
            rounds_ahead <= rounds_ahead[has_unread].min(initial=np.inf) + 1
        )
        return is_due

    def _learn(self, batches: list[Batch], own: RoundNews, is_read: bool) -> None:
        """Share a round's news among the MPI ranks, and renumber the batches' shapes in place.

        The *news* is the new shapes and texts, and how far each process has been read. `is_read` is
        false for a preview, which must not advance that progress.
        """
        everyone = self._team.allgather(own)
        # All MPI ranks add new shapes in the same order, so that their numbers agree.
        for shape in sorted(
            {s for news in everyone for s in news.shapes}, key=lambda s: repr(astuple(s))
        ):
            self.shapes.number_of(shape)
        numbers = np.array([self.shapes.number_of(shape) for shape in own.shapes], np.int32)
        self._shape_of_own = np.append(self._shape_of_own, numbers)
        for place, batch in enumerate(batches):
            ops = replace(batch.ops, shape=self._shape_of_own.take(batch.ops.shape))
            batches[place] = replace(batch, ops=ops)
        for news in everyone:
            self._texts |= news.texts
        for news in everyone if is_read else ():
            status, source = news.status, news.status.source
            self.n_unread_bytes[source] = status.n_unread_bytes
            self._has_ended[source] = status.has_ended
            self._now_ns[source], self._held_ns[source] = status.now_ns, status.held_ns
            self._ops_per_round[source] = np.maximum(
                status.n_ops, self._ops_per_round[source] / 2
            ).clip(1)
            self._is_open[news.ended_members] = False
            self._n_hurried += news.n_hurried

    def _frontier(self, timeline: Timeline, n_new_ops: int) -> Frontier:
        """Return how far the processes have been read, which decides what must wait."""
        offsets_ns = timeline.offsets_ns(self._first_worker, self._now_ns)
        now_ns, has_unread = self._now_ns + offsets_ns, self.n_unread_bytes > 0
        return Frontier(
            is_open=self._is_open,
            now_ns=int(now_ns[has_unread].min() if has_unread.any() else now_ns.max()),
            held_ns=(self._held_ns + offsets_ns)[self._held_ns < groups.HIGHEST],
            is_caught_up=not has_unread.any(),
            max_waiting=max(MAX_WAITING_OPS, _MAX_WAITING_ROUNDS * n_new_ops),
        )
