"""Finds the step of a job that has no labels, in one rank's sequence of kernels.

A training step ends by reducing its gradients. So the *anchor* is the rarest kind of large
reduction that goes on through the job. That makes a step hold all the micro-batches that are
accumulated, while calls for logging and evaluation do not count. A job with no such reduction is
anchored on its rarest kind of kernel. The anchors of one step are then told from the next step's by
their sizes, by the calls between them, or by the time between them.

The buckets of a large model's backward pass come in a *burst*, between long stretches of other
calls. They repeat from layer to layer, but a whole burst counts as one reduction.

Kernels have the same *kind* if they play the same part in the job. A *tiny* collective is too small
to carry gradients. A kernel's *gap* is the time before it in which its rank ran no NCCL kernel.
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof.analysis.steps.kernels import Flag, Kernels
from nccl_prof.reader.columns import Array

# A pattern must repeat at least this many times.
MIN_STEPS = 3
# Periods are looked for in this many anchors, and are at most a third as long.
_MAX_ANCHORS = 3000
# This many kinds are tried as the anchor in each class: large reductions, large kernels, tiny ones.
_MAX_KINDS_TRIED = 3
# A reduction with less than this share of all bytes carries statistics, and no gradients.
_MIN_BYTES_SHARE = 0.002
# A reduction that comes only once or twice carries gradients if it has this share of the bytes.
_MIN_GRADIENT_SHARE = 0.02
# A reduction is no anchor if its size is under this share of the upper quartile of its kind.
_MIN_SIZE_SHARE = 0.02
# A burst ends where its kind is absent for this many times as many kernels as it usually is.
_ABSENCE_FACTOR = 8
# Such absences must hold this share of the other kernels, as forward passes do.
_MIN_ABSENT_SHARE = 0.25
# The first fifth of the anchors may belong to the start-up.
_START_UP_SHARE = 0.2
# Something is regular if it holds this often.
_REGULAR_SHARE = 0.8
# A period explains a sequence if it leaves this share of the mismatches that chance would.
_MAX_MISMATCHES_LEFT = 0.25
# The gap between steps is at least this many times those within a step of equal calls.
_LONG_GAP_FACTOR = 1.5
_MIN_LONG_GAP_NS = 100_000
# Workers agree on the step if none counts this many times as many steps as another, and one more.
_MAX_STEP_COUNT_RATIO = 1.5
# One step's time differs from the next one's by less than this, as a logarithm. For requests that
# arrive at random, as at a server, the figure is about 1.1.
_MAX_STEP_CHANGE = 0.5


@dataclass(frozen=True)
class StepPattern:
    """Says where a rank's steps end: some kernels after every so many anchors."""

    kind: int
    # An anchor's size is within these two limits.
    min_bytes: int
    max_bytes: int
    anchors_per_step: int
    first_last_anchor: int  # The anchor that ends the first step, counted from 0.
    n_trailing: int  # This many kernels after that anchor still belong to its step.
    n_start_up: int  # This many kernels come before the first step.


def _mismatches(values: Array) -> Array:
    """Return, for each lag from 1, the share of values that differ from the one that far back.

    The list ends early at a lag with no mismatch.
    """
    values = values[-_MAX_ANCHORS:]
    shares = []
    for lag in range(1, len(values) // MIN_STEPS + 1):
        shares.append(np.count_nonzero(values[lag:] != values[:-lag]) / (len(values) - lag))
        if shares[-1] == 0:
            break
    return np.array(shares)


def _mode(values: Array) -> tuple[int, float]:
    """Return the commonest value and its share."""
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()]), float(counts.max() / len(values))


def _period_of_sizes(sizes: Array) -> int | None:
    """Return the lag at which the sizes repeat best, or None if they vary.

    It must be the best, because sizes also nearly repeat from one layer of a model to the next.
    """
    shares = _mismatches(sizes)
    if len(shares) == 0 or shares.min() > 1 - _REGULAR_SHARE:
        return None
    # Take the shortest lag that is nearly as good as the best one.
    return 1 + int(np.argmax(shares <= 1.5 * shares.min() + 2 / len(sizes)))


def _period_of(values: Array) -> int:
    """Return the shortest period that explains most of the unusual values, or else 1.

    Values also nearly repeat within each half of a step, such as its forward passes. So a period is
    preferred if the whole sequence fits one template of that length.
    """
    values, unusual = values[-_MAX_ANCHORS:], 1 - _mode(values)[1]
    if unusual * len(values) < MIN_STEPS - 1:
        return 1
    lags = 1 + np.flatnonzero(_mismatches(values) <= _MAX_MISMATCHES_LEFT * min(2 * unusual, 1))
    for lag in lags.tolist():
        whole = values[: len(values) // lag * lag].reshape(-1, lag)
        if (
            np.mean(whole != np.sort(whole, axis=0)[len(whole) // 2])
            <= _MAX_MISMATCHES_LEFT * unusual
        ):
            return int(lag)
    return int(lags[0]) if len(lags) else 1


def _between(values: Array, anchors: Array) -> Array:
    """Sum the values from just after each anchor up to and including the next one."""
    return np.diff(values.cumsum()[anchors])


def _burst_lengths(kernels: Kernels, rows: Array) -> Array:
    """Count these kernels in each whole burst. If they come in no bursts, each is its own."""
    alone = np.ones(len(rows), np.int64)
    if len(rows) < _ABSENCE_FACTOR:
        return alone
    # There is an absence before each of them, and one after the last.
    absences = np.diff(rows, prepend=-1, append=len(kernels))
    is_long = absences >= _ABSENCE_FACTOR * np.quantile(absences, 0.75)
    # A pause within a burst, as between the chunks of an interleaved pipeline, is shorter than the
    # absence in which a typical other kernel lies.
    is_long &= 2 * absences >= np.median(np.repeat(absences, absences))
    is_between = np.repeat(is_long, absences)[: len(kernels)]
    is_between[rows] = False
    # Between bursts a job goes on with its layers or its pipeline. Other calls are another phase,
    # such as an evaluation, and there are then whole steps within each burst.
    is_same_work = np.isin(kernels.kind, kernels.kind[~is_between]) | kernels.has(Flag.PAIR)
    if (is_between & is_same_work).sum() < _MIN_ABSENT_SHARE * (len(kernels) - len(rows)) + 1:
        return alone
    lengths = np.diff(np.flatnonzero(is_long[1:-1]) + 1, prepend=0, append=len(rows))
    is_cut_short = len(lengths) > 1 and lengths[-1] < lengths[-2]
    return lengths[:-1] if is_cut_short else lengths


def _anchors_per_step(kernels: Kernels, least_gap_ns: Array, anchors: Array) -> int:
    """Count the anchors in a step, where their sizes do not tell."""
    is_tiny = kernels.has(Flag.TINY)
    # A loss or a norm is reduced at most once in a step.
    if np.mean(_between(is_tiny, anchors) > 0) >= _REGULAR_SHARE:
        return 1
    if (period := _period_of(_between(kernels.kind * ~is_tiny, anchors))) > 1:
        return period
    gap_ns = _between(least_gap_ns, anchors)
    short_ns, long_ns = np.quantile(gap_ns, [0.25, 0.99])
    # The calls between the anchors do not tell either, so look for a long gap that repeats.
    limit_ns = max(_LONG_GAP_FACTOR * short_ns, (short_ns + long_ns) / 4, _MIN_LONG_GAP_NS)
    return _period_of(gap_ns > limit_ns)


def _best_phase(values: Array, period: int) -> int:
    """Return the place in the period whose values have the largest median."""
    whole = values[: len(values) // period * period].reshape(-1, period)
    return int(np.median(whole, axis=0).argmax())


def _n_trailing(kernels: Kernels, ends: Array, is_reduction: bool) -> int:
    """Count the kernels that follow a step's last anchor, and still belong to that step.

    `ends` has the row of each step's last anchor.
    """
    length = int(np.diff(ends).min())
    after = ends[:-1, None] + np.arange(1, length + 1)
    if is_reduction:
        is_tiny = kernels.has(Flag.TINY)[after].mean(axis=0) >= _REGULAR_SHARE
        # A sharded optimizer then gathers the new weights, on the same communicator. Those calls
        # belong to this step if the host makes them before it waits for its GPU.
        is_alike = (kernels.member[after] == kernels.member[ends[:-1, None]]).all(axis=0)
        has_waited = (kernels.call_ns[after] >= kernels.end_ns[after - 1]).mean(axis=0)
        n_tiny, n_possible = int(np.argmin(is_tiny)), int(np.argmin(is_tiny | is_alike))
        waits = np.flatnonzero(has_waited[n_tiny : n_possible + 1] >= _REGULAR_SHARE)
        return n_tiny + int(waits[0]) if len(waits) else n_tiny
    # The host pauses longest between two steps.
    return int(np.median(kernels.call_ns[after] - kernels.call_ns[after - 1], axis=0).argmax())


def _are_steps(kernels: Kernels, least_gap_ns: Array, ends: Array) -> bool:
    """Tell whether the stretches between these kernels are alike, and make up most of the job."""
    if len(ends) < MIN_STEPS or 2 * (ends[-1] - ends[0]) < len(kernels) - ends[0] - 1:
        return False
    n_calls, share = _mode(_between(~kernels.has(Flag.TINY), ends))
    if share < 0.5:
        return False
    # Several calls that repeat with the same sizes are a step, whatever time they take.
    if n_calls > 1 and _mode(_between(kernels.bytes, ends))[1] >= _REGULAR_SHARE:
        return True
    # Otherwise, neighbouring stretches must take about the same time, not counting waits.
    busy_ns = least_gap_ns + kernels.transfer_ns
    changes = np.abs(np.diff(np.log(np.maximum(_between(busy_ns, ends), 1))))
    return bool(np.median(changes) < _MAX_STEP_CHANGE)


def _pattern_of_kind(kernels: Kernels, least_gap_ns: Array, kind: int) -> StepPattern | None:
    """Return the pattern whose anchors are of this kind, or None if they do not make steps.

    It finds the *period*, which is the number of anchors in a step. Then it finds the *phase*,
    which says which of those is the last. Last it finds the kernels that follow that anchor in its
    step, and those that come before the first step.
    """
    rows = np.flatnonzero(kernels.kind == kind)
    is_reduction = bool(kernels.has(Flag.REDUCTION)[rows[0]])
    min_bytes = int(is_reduction * _MIN_SIZE_SHARE * np.quantile(kernels.bytes[rows], 0.75))
    max_bytes, anchors = np.iinfo(np.int64).max, rows[kernels.bytes[rows] >= min_bytes]
    n_early = int(_START_UP_SHARE * len(anchors))
    if len(settled := anchors[n_early:]) < MIN_STEPS:
        return None
    sizes = kernels.bytes[settled]
    by_size = _period_of_sizes(sizes)
    period = (
        by_size if by_size and by_size > 1 else _anchors_per_step(kernels, least_gap_ns, settled)
    )
    burst_length, share = _mode(_burst_lengths(kernels, anchors))
    if share > 0.5 and burst_length < len(settled):
        period = max(period, burst_length)
    # A host that waits for its GPU does so between steps. If it never does, the longest gap tells.
    phase = _best_phase(np.diff(kernels.call_ns[settled]) + _between(least_gap_ns, settled), period)
    last_sizes = sizes[phase::period]
    size, share = _mode(last_sizes)
    if period > 1 and share >= _REGULAR_SHARE and (sizes == size).sum() <= len(last_sizes) + 1:
        # Its size identifies the last anchor, so extra or lost calls cannot shift the steps.
        min_bytes = max_bytes = size
        anchors, period, first = rows[kernels.bytes[rows] == size], 1, 0
    else:
        # If a step's sizes are fixed, the first anchors with other sizes belong to the start-up.
        n_start_up = int(np.isin(kernels.bytes[anchors], sizes).argmax()) if by_size else 0
        n_start_up *= len(np.unique(sizes)) <= period
        # The first step must have all of its anchors.
        first = n_start_up + period - 1 + (n_early + phase - n_start_up + 1) % period
    ends = anchors[first::period]
    if not _are_steps(kernels, least_gap_ns, ends):
        return None
    n_trailing = _n_trailing(kernels, ends, is_reduction and not kernels.has(Flag.TINY)[rows[0]])
    n_start_up = max(int(ends[0]) + n_trailing + 1 - _mode(np.diff(ends))[0], 0)
    return StepPattern(kind, min_bytes, max_bytes, period, first, n_trailing, n_start_up)


def _count_bursts(kernels: Kernels, rows: Array, kind: Array) -> Array:
    """Count the bursts of each kind. `kind` numbers the kinds of these rows from 0."""
    n_kinds = int(kind.max(initial=-1)) + 1
    return np.array([len(_burst_lengths(kernels, rows[kind == each])) for each in range(n_kinds)])


def _rarest_kinds(kernels: Kernels, is_eligible: Array) -> list[int]:
    """Return the kinds that go on through the job and carry enough data, the rarest first."""
    rows = np.flatnonzero(is_eligible)
    kinds, first, number = np.unique(kernels.kind[rows], return_index=True, return_inverse=True)
    counts = _count_bursts(kernels, rows, number)
    last = np.zeros(len(kinds), np.int64)
    last[number] = rows
    span = last - rows[first]
    n_bytes = np.bincount(number, kernels.bytes[rows], len(kinds))
    is_usable = (counts >= MIN_STEPS) & (2 * span >= span.max(initial=0))
    is_usable &= n_bytes >= _MIN_BYTES_SHARE * kernels.bytes[rows].sum()
    # Of two equally rare kinds, the one that comes later in a step is better.
    order = np.lexsort((-last, counts))
    rarest: list[int] = kinds[order[is_usable[order]]][:_MAX_KINDS_TRIED].tolist()
    return rarest


def _is_too_short(kernels: Kernels, is_reduction: Array) -> bool:
    """Tell whether gradients were reduced only once or twice. What repeats is then a layer."""
    rows = np.flatnonzero(is_reduction)
    _, kind = np.unique(kernels.kind[rows], return_inverse=True)
    counts = _count_bursts(kernels, rows, kind)
    is_after_start_up = rows > _START_UP_SHARE * len(kernels)
    n_bytes = np.bincount(kind, kernels.bytes[rows] * is_after_start_up, len(counts))
    return bool(((counts < MIN_STEPS) & (n_bytes > _MIN_GRADIENT_SHARE * n_bytes.sum())).any())


def _find_pattern(kernels: Kernels, least_gap_ns: Array) -> StepPattern | None:
    """Return the pattern of one worker's kernels, or None if they do not repeat.

    `least_gap_ns` is the shortest gap of any rank before each collective. A rank that stalls at
    regular times does not change it, and so cannot be mistaken for the end of a step.
    """
    is_large = ~kernels.has(Flag.TINY)
    if _is_too_short(kernels, is_large & kernels.has(Flag.REDUCTION)):
        return None
    tried = set()
    for is_eligible in (is_large & kernels.has(Flag.REDUCTION), is_large, ~is_large):
        for kind in _rarest_kinds(kernels, is_eligible):
            if kind not in tried and (pattern := _pattern_of_kind(kernels, least_gap_ns, kind)):
                return pattern
            tried.add(kind)
    return None


def _agree(patterns: list[StepPattern | None], workers: list[Kernels]) -> bool:
    """Tell whether the workers that have a pattern count about the same number of steps."""
    n_steps = [
        np.count_nonzero(
            (own.kind == each.kind) & (own.bytes >= each.min_bytes) & (own.bytes <= each.max_bytes)
        )
        / each.anchors_per_step
        for each, own in zip(patterns, workers, strict=True)
        if each is not None
    ]
    return bool(n_steps and max(n_steps) < _MAX_STEP_COUNT_RATIO * min(n_steps) + 1)


def find_patterns(workers: list[Kernels], least_gaps_ns: list[Array]) -> list[StepPattern | None]:
    """Return the pattern of each of some workers, from their kernels in one stretch of the job.

    The gap before a send or a receive is one rank's alone. If that rank stalls at regular times, it
    seems to have longer steps than the others. The patterns are then found without those gaps.
    """
    found = list(map(_find_pattern, workers, least_gaps_ns))
    if _agree(found, workers) or not any(own.has(Flag.PAIR).any() for own in workers):
        return found
    without = [
        _find_pattern(own, gap_ns * ~own.has(Flag.PAIR))
        for own, gap_ns in zip(workers, least_gaps_ns, strict=True)
    ]
    loses_none = all(new or not old for new, old in zip(without, found, strict=True))
    return without if loses_none and _agree(without, workers) else found
