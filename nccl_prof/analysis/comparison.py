"""Compares two runs by step, operation, size and channel, allowing for noise.

An *accumulator* reads the trace in *windows*, which hold all ranks' operations for a stretch of the
job: `summarise` reduces one window, and `add` takes in the result.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nccl_base.display import displayable
from nccl_prof.analysis.distribution import Distribution, Values
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.filters import Condition
from nccl_prof.analysis.medians import MIN_SAMPLES, Median, interval_quantiles, verdict_on
from nccl_prof.analysis.step_comparison import StepChange, compare_steps
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN

_WHOLE_OP = -1  # This stands in place of a channel.


@displayable
@dataclass(frozen=True)
class Change:
    """Compares the median time of one kind of operation, or of one of its channels, in two runs."""

    comm: str
    func: str | None
    bytes: int | None
    channel: int | None  # This is None for the whole operation.
    n_before: int
    n_after: int
    before_p50_ns: int
    after_p50_ns: int
    change: float  # As a fraction of the time before: 0.1 is 10% slower.
    verdict: str  # slower, faster, same, or too_few.


@displayable
@dataclass(frozen=True)
class Unmatched:
    """Names a kind of operation that was timed in only one of the two runs."""

    comm: str
    func: str | None
    bytes: int | None


@displayable
@dataclass(frozen=True)
class Comparison:
    operations: list[Change]  # Largest slowdown first.
    channels: list[Change]
    only_before: list[Unmatched]
    only_after: list[Unmatched]
    fail_over: float | None  # The largest slowdown that passes, as a fraction.
    passed: bool | None  # This is None if `fail_over` is.
    problem: str | None  # Why they cannot be compared.
    notes: list[str]  # The limits of the comparison, such as what an imported log lacks.
    steps: list[StepChange]  # This is empty unless both have steps.


class _Kind(NamedTuple):
    """Says which operations, or which of their channels, are compared with each other."""

    comm: str
    func: str | None
    bytes: int | None
    channel: int | None


class Medians:
    """Finds the median time of each kind of operation and channel in one of the two traces.

    The ranks of one collective are not independent, so they give one sample: their mean. That
    includes their waiting, so a straggler shows.
    """

    def __init__(self, only: Condition) -> None:
        self._only, self._times = only, Distribution()
        self._keys: dict[_Kind, int] = {}

    def summarise(self, window: Window) -> tuple[list[_Kind], Values]:
        ops, chosen = window.ops, np.flatnonzero(self._only.mask(window))
        channels, timed = (
            window.batch.channels_of(chosen),
            chosen[ops.duration_ns[chosen] != UNKNOWN],
        )
        channels = channels.take(channels.is_trusted)
        row, took_ns = (
            np.append(timed, channels.row),
            np.append(ops.duration_ns[timed], channels.duration_ns),
        )
        channel = np.append(np.full(len(timed), _WHOLE_OP), channels.channel)
        func = window.shapes.func[ops.shape]
        call = groups.factorize(window.collective, func, ops.bytes)
        sample = groups.factorize(call[row], channel)
        mean_ns = np.rint(groups.group_sum(took_ns, sample) / groups.group_count(sample)).astype(
            np.int64
        )
        first = groups.first_rows(sample)
        row = row[first]
        keys = [window.comm[row], func[row], ops.bytes[row], channel[first]]
        kind = groups.factorize(*keys)
        kinds = [
            _Kind(
                window.index.comm_name[comm],
                window.shapes.funcs[func],
                None if size == UNKNOWN else size,
                None if channel == _WHOLE_OP else channel,
            )
            for comm, func, size, channel in np.stack(keys, axis=1)[
                groups.first_rows(kind)
            ].tolist()
        ]
        return kinds, self._times.summarise(kind, mean_ns)

    def add(self, summary: tuple[list[_Kind], Values]) -> None:
        kinds, times = summary
        keys = [self._keys.setdefault(kind, len(self._keys)) for kind in kinds]
        self._times.add(times, np.array(keys, np.int64))

    def result(self) -> dict[_Kind, Median]:
        keys = np.arange(len(self._keys))
        n = self._times.counts(keys, keys, len(keys))
        shares = interval_quantiles(n)
        found = self._times.quantiles(keys, keys, len(keys), shares).quantiles.tolist()
        return {kind: Median(int(n[key]), *found[key]) for kind, key in self._keys.items()}


@dataclass(frozen=True)
class Side:
    """Holds what was found in one of the two traces."""

    facts: TraceFacts
    medians: dict[_Kind, Median]
    steps: dict[str, Median]


def _change(key: _Kind, before: Median, after: Median) -> Change:
    return Change(
        *key,
        before.n_samples,
        after.n_samples,
        round(before.median),
        round(after.median),
        after.median / max(before.median, 1) - 1,
        verdict_on(before, after, before.median),
    )


def _unmatched(kinds: set[_Kind]) -> list[Unmatched]:
    whole = sorted((kind for kind in kinds if kind.channel is None), key=str)
    return [Unmatched(kind.comm, kind.func, kind.bytes) for kind in whole]


def compare(before: Side, after: Side, fail_over: float | None, ends_hung: bool) -> Comparison:
    """Compare two sides. `ends_hung` says that the second job is hung or has crashed.

    With `fail_over`, the comparison passes unless it has a problem, or some operation, channel or
    measure of the steps is slower by more than that fraction.
    """
    old, new = before.medians, after.medians
    changes = [_change(key, old[key], new[key]) for key in old.keys() & new.keys()]
    changes.sort(key=lambda row: (-row.change, str(row)))
    operations = [row for row in changes if row.channel is None]
    problem = None
    if ends_hung:
        problem = (
            "The second job is hung or has crashed, and `nccl-prof diagnose` says where. "
            "Only what finished is compared."
        )
    elif not operations:
        problem = (
            "The two have no timed operation in common. If only a communicator's name differs, "
            "give --name OLD=NEW."
        )
    elif all(row.verdict == "too_few" for row in operations):
        problem = (
            f"No operation has {MIN_SAMPLES} timed calls in both, "
            "so noise cannot be told from change."
        )
    steps, notes = compare_steps(before.steps, after.steps), []
    if not steps:
        notes.append("Step times are not compared, because steps were not found in both.")
    rows: list[Change | StepChange] = [*changes, *steps]
    worst = max((row.change for row in rows if row.verdict == "slower"), default=-math.inf)
    return Comparison(
        operations=operations,
        channels=[row for row in changes if row.channel is not None],
        only_before=_unmatched(old.keys() - new.keys()),
        only_after=_unmatched(new.keys() - old.keys()),
        fail_over=fail_over,
        passed=None if fail_over is None else problem is None and worst <= fail_over,
        problem=problem,
        notes=list(dict.fromkeys(before.facts.source_notes + after.facts.source_notes)) + notes,
        steps=steps,
    )
