"""Accounts for a job's time, step by step. This is the accumulator that ties the parts together.

Each *window* (all ranks' operations for a stretch of the job) is turned into NCCL kernels, and the
*gap* before each kernel is measured. The first windows are held until the `Learner` has decided how
to number the steps. From then on, the kernels feed three results. `Usage` has totals for each rank
and communicator. The `Ledger` has a *cell* of sums for each rank in each step, or in a sample of
the steps. The `Excerpt` has every kernel of a few consecutive steps.

A *worker* is one rank of the job. A *family* is a set of communicators that do the same thing for
different ranks. A step is *open* while kernels may still be added to it, and *closed* once it has
moved into the ledger.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nccl_prof.analysis.filters import Condition
from nccl_prof.analysis.job_shape import (
    JobShape,
    Neighbours,
    describe_job,
    find_families,
    only_if_pipelined,
)
from nccl_prof.analysis.steps.cells import Cells, EndedSteps, OpenSteps, StepTimes
from nccl_prof.analysis.steps.excerpt import Excerpt, ExcerptKeeper, Part
from nccl_prof.analysis.steps.kernels import Flag, Kernels, Messages, has_starts, kernels_of
from nccl_prof.analysis.steps.learning import Decision, Held, Learner, Source
from nccl_prof.analysis.steps.ledger import MAX_CELLS, MAX_LIVE_CELLS, Ledger
from nccl_prof.analysis.steps.numbering import shared_labels
from nccl_prof.analysis.steps.overlap import Overlap
from nccl_prof.analysis.steps.own_time import GapMeter, lateness_by_operation
from nccl_prof.analysis.steps.turns import turn_ns
from nccl_prof.analysis.steps.usage import Usage, uses_of_shapes
from nccl_prof.pipeline.window import Window
from nccl_prof.reader.columns import UNKNOWN, Array, Columns
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.metadata import TraceMetadata

# The oldest steps are closed once the open ones have this many cells.
_MAX_OPEN_CELLS = 50_000
# Closing always waits for a worker that is up to this many steps behind the median worker. One that
# is much further behind is left out of the closed steps.
_MIN_STEPS_BEHIND = 2
# A monitor follows many running jobs at once. So one with fewer workers than this gets only its
# share of each limit on memory.
_WORKERS_FOR_WHOLE_LIMITS = 256
# This many of the latest steps are never sampled out, so that a change shows as soon as it begins.
_N_LATEST_STEPS = 12
# The latest step time is the median of this many steps.
_N_STEPS_TIMED = 5
# A job has concurrent kernels if over this share start while an earlier one of their rank runs.
_MIN_CONCURRENT_SHARE = 0.01

OnSteps = Callable[[Cells, StepTimes], None]


@dataclass(frozen=True)
class Account:
    """Holds all that is known about a job's steps."""

    index: MemberIndex
    source: Source
    ledger: Ledger
    usage: Usage
    family: Array  # By communicator.
    stage: Array  # By worker. It is -1 outside a pipeline.
    guessed_stage: Array  # The same, for a trace that lacks some of the job's nodes.
    turn_ns: int  # If ranks take turns at one GPU, one round takes this long. Otherwise it is 0.
    has_starts: bool  # If this is false, the times of the kernels are invented.
    timed_share: float  # This share of the operations have a trusted duration.
    parts: list[Part]  # The windows that make up the excerpt.

    @cached_property
    def excerpt(self) -> Excerpt:
        return Excerpt(self.parts)

    @cached_property
    def overlap(self) -> Overlap:
        return Overlap(self.excerpt, takes_turns=self.turn_ns > 0)

    @cached_property
    def all_times(self) -> StepTimes:
        return StepTimes.concat(self.ledger.all_times)

    @property
    def has_concurrent_kernels(self) -> bool:
        return bool(self.excerpt.is_concurrent.mean() > _MIN_CONCURRENT_SHARE)

    def has_step_numbers(self, metadata: TraceMetadata) -> bool:
        """Tell whether the steps' numbers are the job's own, and not those of the part read."""
        is_counted = self.source == Source.INFERRED and not metadata.lacks_beginning
        return is_counted or self.source == Source.LABELS

    @property
    def latest_step_ns(self) -> int | None:
        """Return the median time of the last few steps, if the job has steps."""
        latest_ns = self.all_times.duration_ns[-_N_STEPS_TIMED:]
        return (
            round(np.median(latest_ns)) if self.source != Source.NONE and len(latest_ns) else None
        )

    def step_at(self, time_ns: int) -> int | None:
        """Return the number of the step that was running at a time, if the job has steps."""
        times = self.all_times
        if self.source == Source.NONE or len(times) == 0:
            return None
        return int(times.number[max(int(np.searchsorted(times.start_ns, time_ns, "right")) - 1, 0)])

    @cached_property
    def shape(self) -> JobShape:
        usage = self.usage
        return describe_job(self.index, self.family, self.stage, usage.n_calls, usage.bytes)


@dataclass(frozen=True)
class KernelSummary:
    """Holds what the accounting needs from one window."""

    kernels: Kernels
    messages: Messages
    has_starts: bool
    n_ops: int
    n_timed_ops: int
    sends: Columns  # Who sends to whom, from which the pipeline's stages are found.
    use_of_shape: Array
    turn_ns: int


class _Books:
    """Does the accounting, once it has been decided how steps are numbered."""

    def __init__(
        self, index: MemberIndex, decision: Decision, keeper: ExcerptKeeper, max_cells: int
    ) -> None:
        self.source, self._numbering, self.keeper = decision.source, decision.numbering, keeper
        self.usage, self.ledger = Usage.zeros(index), Ledger.empty(index.n_workers, max_cells)
        self._open, self._max_open_cells = OpenSteps(), min(max_cells, _MAX_OPEN_CELLS)

    def add(self, held: Held, use_of_shape: Array, stages: Callable[[], Array]) -> None:
        """Number one window's steps, and add it to the usage, the open steps and the excerpt."""
        kernels, gaps = held.kernels, held.gaps
        if self.source == Source.LABELS:
            kernels = replace(kernels, label=shared_labels(kernels))
        step = self._numbering.number(kernels)
        is_counted = (step > 0) & ~kernels.has(Flag.LEFT_OUT)
        self.usage.add(kernels.take(is_counted), gaps.take(is_counted), use_of_shape)
        if self.source == Source.NONE:
            gaps = lateness_by_operation(kernels, gaps, stages())
        self._open.add(kernels, gaps, step)
        if (is_kept := ~kernels.has(Flag.LEFT_OUT)).any():
            step = step if is_kept.all() else step[is_kept]
            self.keeper.add(Part(kernels.take(is_kept), gaps.take(is_kept), step, held.messages))

    def close_steps(self) -> EndedSteps | None:
        """Move the steps that have ended into the ledger, once there are enough of them."""
        n_complete = self._numbering.n_complete
        if len(self._open) * len(n_complete) < self._max_open_cells:
            return None
        behind = max(_MIN_STEPS_BEHIND, (len(self._open) - _N_LATEST_STEPS) // 2)
        oldest = n_complete[n_complete >= np.median(n_complete) - behind].min()
        if (
            n_steps := min(int(oldest) - _N_LATEST_STEPS - self._open.first_step, len(self._open))
        ) <= 0:
            return None
        closed = self._open.close(n_steps, n_complete)
        self.ledger = self.ledger.plus(closed)
        return closed

    def open_steps(self) -> EndedSteps:
        return self._open.peek(self._numbering.n_complete)


class StepAccounting:
    """Builds an `Account` from one window after another.

    Its result may be asked for at any time, and more windows may be added after that.
    """

    def __init__(
        self,
        index: MemberIndex,
        only: Condition | None = None,
        on_steps: OnSteps | None = None,
        keeper: ExcerptKeeper | None = None,
        is_live: bool = False,
    ) -> None:
        """Account for the operations that meet `only`.

        `on_steps` is given every step's cells, since the result may keep only a sample. It gets the
        last ones from `result`, which must then be called only once.
        """
        self._index, self._only, self._on_steps = index, only or Condition(), on_steps
        share = min(index.n_workers / _WORKERS_FOR_WHOLE_LIMITS, 1) if is_live else 1
        self._keeper, self._family = keeper or ExcerptKeeper(share=share), find_families(index)
        self._meter, self._neighbours = GapMeter(index.n_workers), Neighbours(index)
        self._learner = Learner(index, self._neighbours.stages)
        self._books: _Books | None = None
        self._max_cells = round(share * MAX_LIVE_CELLS) if is_live else MAX_CELLS
        self._use_of_shape = np.empty(0, np.int64)
        self._turns_ns: list[int] = []
        self._has_starts, self._n_ops, self._n_timed_ops = True, 0, 0

    def summarise(self, window: Window) -> KernelSummary | None:
        if len(window) == 0:
            return None
        is_chosen = None if self._only.is_all else self._only.mask(window)
        kernels, messages = kernels_of(window, self._family, is_chosen)
        return KernelSummary(
            kernels=kernels,
            messages=messages,
            has_starts=has_starts(window),
            n_ops=len(window),
            n_timed_ops=int(np.count_nonzero(window.ops.duration_ns != UNKNOWN)),
            sends=self._neighbours.summarise(window),
            use_of_shape=uses_of_shapes(window.shapes),
            turn_ns=turn_ns(kernels, self._index),
        )

    def add(self, summary: KernelSummary | None) -> None:
        if summary is None or len(summary.kernels) == 0:
            return
        self._neighbours.add(summary.sends)
        self._use_of_shape, self._has_starts = summary.use_of_shape, summary.has_starts
        self._n_ops += summary.n_ops
        self._n_timed_ops += summary.n_timed_ops
        self._turns_ns.append(summary.turn_ns)
        gaps = self._meter.measure(summary.kernels, summary.turn_ns)
        held = Held(summary.kernels, gaps, summary.messages, summary.has_starts)
        if self._books is not None:
            self._enter(self._books, held)
        elif decision := self._learner.add(held):
            self._books = _Books(self._index, decision, self._keeper, self._max_cells)
            while self._learner.held:
                self._enter(self._books, self._learner.held.pop(0))

    def _enter(self, books: _Books, held: Held) -> None:
        """Add a window to the books, and report any steps that this closes."""
        books.add(held, self._use_of_shape, self._neighbours.stages)
        self._pass_on(books, books.close_steps())

    def _pass_on(self, books: _Books, steps: EndedSteps | None) -> None:
        if self._on_steps is not None and steps is not None and books.source != Source.NONE:
            self._on_steps(steps.cells(), steps.times)

    def result(self) -> Account:
        # If the numbering is not decided yet, use temporary books, so that learning can go on.
        if (books := self._books) is None:
            books = _Books(
                self._index, self._learner.decide(), copy.deepcopy(self._keeper), self._max_cells
            )
            for held in self._learner.held:
                self._enter(books, held)
        self._pass_on(books, last := books.open_steps())
        return Account(
            index=self._index,
            source=books.source,
            ledger=books.ledger.plus(last, _N_LATEST_STEPS),
            usage=books.usage,
            family=self._family,
            stage=only_if_pipelined(self._neighbours.stages(), books.usage.n_calls),
            guessed_stage=only_if_pipelined(self._neighbours.guessed_stages(), books.usage.n_calls),
            turn_ns=int(np.median(self._turns_ns or [0])),
            has_starts=self._has_starts,
            timed_share=self._n_timed_ops / max(self._n_ops, 1),
            parts=books.keeper.parts(),
        )
