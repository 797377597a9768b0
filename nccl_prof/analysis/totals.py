"""Counts what a trace's operations and channels add up to, for its overview.

A *worker* is one rank of the job. A channel is *suspect* if NCCL's report of its times cannot be
trusted. An *accumulator* reads the trace in *windows*, which hold all ranks' operations for a
stretch of the job: `summarise` reduces one window, and `add` takes in the result.
"""

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, first_known
from nccl_prof.reader.tables import State, Suspicion, Timing

# A replay is an operation that runs from a CUDA graph. Profiling adds a host node to the graph,
# which takes about 4 µs. That matters for an operation that is this short or this small. The size
# counts too, because a replay's time includes waiting, and is unreliable after an eager call.
_SHORT_REPLAY_NS = 100_000
_SHORT_REPLAY_BYTES = 1 << 20


class Untimed(IntEnum):
    """Says why an operation has no time and no known state."""

    NO_PROGRESS = 0
    SEND_TO_SELF = 1
    COPY_ENGINE = 2
    NO_KERNEL_CHANNELS = 3


def _earliest_ns(times_ns: Array) -> int:
    """Return the earliest known time, or HIGHEST if none is known."""
    if (earliest_ns := int(times_ns.min(initial=groups.HIGHEST))) != UNKNOWN:
        return earliest_ns
    return int(times_ns.min(initial=groups.HIGHEST, where=times_ns != UNKNOWN))


def _value_counts(values: Array) -> Counter[int]:
    distinct, counts = np.unique(values, return_counts=True)
    return Counter(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))


@dataclass(frozen=True)
class Span:
    """Holds the time from the first call to the last end of some operations."""

    first_ns: int = groups.HIGHEST
    last_ns: int = groups.LOWEST

    @classmethod
    def of(cls, window: Window) -> "Span":
        first_ns = _earliest_ns(first_known(window.ops.call_ns, window.ops.start_ns))
        return cls(first_ns, int(window.end_ns.max(initial=groups.LOWEST)))

    def joined(self, other: "Span") -> "Span":
        return Span(min(self.first_ns, other.first_ns), max(self.last_ns, other.last_ns))

    def length_ns(self, since_ns: int | None = None, until_ns: int | None = None) -> int:
        """Return how much of the span lies within a stretch of time. It is at least 1."""
        first_ns = self.first_ns if since_ns is None else max(self.first_ns, since_ns)
        last_ns = self.last_ns if until_ns is None else min(self.last_ns, until_ns)
        return max(last_ns - first_ns, 1)


@dataclass
class Totals:
    """Holds the totals of one window, from `summarise`, or of all the windows given to `add`."""

    n_ops: int = 0
    n_channels: int = 0
    first_call_ns: int = groups.HIGHEST
    last_call_ns: int = groups.LOWEST
    span: Span = field(default_factory=Span)
    has_steps: bool = False
    n_short_replays: int = 0
    n_suspect_ops: int = 0  # These have no trusted time.
    n_by_suspicion: Counter[int] = field(default_factory=Counter)  # These count channels.
    workers_with_suspects: set[int] = field(default_factory=set)
    n_aborted_by_worker: Counter[int] = field(default_factory=Counter)
    n_untimed: Counter[int] = field(default_factory=Counter)  # By the reason, an `Untimed`.

    def summarise(self, window: Window) -> "Totals":
        ops, shapes, index = window.ops, window.shapes, window.index
        totals = Totals(
            n_ops=len(ops),
            n_channels=int(ops.n_channels.sum()),
            first_call_ns=_earliest_ns(ops.call_ns),
            last_call_ns=int(ops.call_ns.max(initial=groups.LOWEST)),
            span=Span.of(window),
            has_steps=bool(ops.step.max(initial=-1) >= 0),
            n_suspect_ops=int(np.count_nonzero(ops.timing == Timing.SUSPECT)),
            n_aborted_by_worker=_value_counts(window.worker[ops.state == State.ABORTED]),
        )
        if any(part.suspicion.any() for part in window.batch.raw_channels):
            channels = window.batch.channels_of(np.arange(len(ops)))
            totals.n_by_suspicion = _value_counts(
                channels.suspicion[channels.suspicion != Suspicion.NONE]
            )
            suspect_rows = channels.row[channels.timing == Timing.SUSPECT]
            totals.workers_with_suspects = set(np.unique(window.worker[suspect_rows]).tolist())
        if shapes.flag("is_replay").any():
            is_short = (ops.duration_ns != UNKNOWN) & (ops.duration_ns < _SHORT_REPLAY_NS)
            is_short |= (ops.bytes != UNKNOWN) & (ops.bytes <= _SHORT_REPLAY_BYTES)
            is_short &= shapes.flag("is_replay")[ops.shape] & (ops.n_channels > 0)
            totals.n_short_replays = int(
                np.count_nonzero(is_short & index.has_channels[ops.member])
            )
        untimed = ops.take(
            np.flatnonzero((ops.state == State.UNKNOWN) & (ops.timing == Timing.NONE))
        )
        is_to_self = shapes.flag("is_p2p")[untimed.shape] & (
            untimed.peer == index.rank[untimed.member]
        )
        reasons = np.select(
            [
                shapes.flag("is_copy_engine")[untimed.shape],
                is_to_self,
                ~index.has_channels[untimed.member],
            ],
            [Untimed.COPY_ENGINE, Untimed.SEND_TO_SELF, Untimed.NO_KERNEL_CHANNELS],
            Untimed.NO_PROGRESS,
        )
        totals.n_untimed = _value_counts(reasons)
        return totals

    def add(self, summary: "Totals") -> None:
        self.n_ops += summary.n_ops
        self.n_channels += summary.n_channels
        self.first_call_ns = min(self.first_call_ns, summary.first_call_ns)
        self.last_call_ns = max(self.last_call_ns, summary.last_call_ns)
        self.span = self.span.joined(summary.span)
        self.has_steps |= summary.has_steps
        self.n_short_replays += summary.n_short_replays
        self.n_suspect_ops += summary.n_suspect_ops
        self.n_by_suspicion += summary.n_by_suspicion
        self.workers_with_suspects |= summary.workers_with_suspects
        self.n_aborted_by_worker += summary.n_aborted_by_worker
        self.n_untimed += summary.n_untimed
