"""Lines up hosts' clocks from the collectives that they share. See docs/reference/timing.md.

The ranks of a collective end within microseconds of each other, which gives the fit. None can end
before the last has started, which bounds its error.

A *worker* is one rank of the job. An *end* is one worker's end time in one collective. A collective
is *strict* if it cannot end on any rank before it has started on all.

Each clock's correction is a straight line (an offset and a drift). The *wander* is what the line
leaves, because the drift changes slowly. It has one value for each *stretch* of time.
"""

from dataclasses import dataclass, replace

import numpy as np

from nccl_prof import _format
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array, Table

# Workers that are said to share a clock are believed, unless most of their ends come this long
# before another's start.
_IMPOSSIBLE_NS = 20_000
# The rates of two hosts' clock crystals differ by less than this.
_USUAL_DRIFT = 100e-6
# Ranks never end more closely together than this, so smaller scatter is luck.
_MIN_SCATTER_NS = 1000
# A stretch lasts at least this long, and a typical clock has at least this many ends in it.
_STRETCH_NS = 30e9
_STRETCH_COLLECTIVES = 50


@dataclass(frozen=True)
class Alignment:
    """Says what to add to each worker's times: a straight line, and a slow wander around it."""

    zero_ns: Array  # The time at which the line's value is `offset_ns`.
    offset_ns: Array
    slope: Array
    stretch_ns: float
    wander_ns: Array  # By worker and stretch: the wander at the middle of that stretch.

    def offsets_ns(self, worker: Array, time_ns: Array) -> Array:
        line = (self.zero_ns, self.offset_ns, self.slope)
        return _format.offsets_ns(worker, time_ns, *line, self.wander_ns, self.stretch_ns)

    def straightened(self) -> "Alignment":
        """Return the straight line on which this alignment goes on after its last stretch."""
        offset_ns, no_wander = self.offset_ns, np.zeros((len(self.slope), 1))
        if self.wander_ns.shape[1] > 1:
            offset_ns = offset_ns + self.wander_ns[:, -1]
        return replace(self, offset_ns=offset_ns, wander_ns=no_wander)

    def on_top_of(self, line: "Alignment") -> "Alignment":
        """Combine this alignment with the straight one that had been applied before it."""
        worker = np.arange(len(self.slope))
        zero_ns = self.zero_ns - line.offsets_ns(worker, self.zero_ns)
        offset_ns = self.offset_ns + line.offsets_ns(worker, zero_ns)
        return replace(self, zero_ns=zero_ns, offset_ns=offset_ns, slope=self.slope + line.slope)


@dataclass(frozen=True)
class Aligned:
    """Holds the result of a fit. Each array has a value for each worker."""

    alignment: Alignment
    clock: Array  # The number of its clock. Workers that cannot be sharing one are given their own.
    reference: Array  # The first worker that collectives join it to, whose clock stays as it is.
    error_ns: Array  # How far its aligned times may be wrong.


@dataclass(frozen=True)
class Ends(Table):
    """Holds a row for each worker's part in each of the sampled collectives."""

    collective: Array
    worker: Array
    start_ns: Array
    end_ns: Array
    is_strict: Array  # The collective cannot end on any rank before it has started on all.


def _believable(ends: Ends, clock: Array, min_ends: int) -> Array:
    """Give workers clocks of their own if their times show that they cannot be sharing one.

    Return the new number of each worker's clock. If one worker's ends usually come before the
    starts of others on the same clock, all workers of that clock are separated.
    """
    together = groups.factorize(ends.collective, clock[ends.worker])
    slack_ns = ends.end_ns - groups.group_max(ends.start_ns, together)[together]
    typical_ns = groups.lower_median(
        slack_ns[ends.is_strict], ends.worker[ends.is_strict], len(clock)
    )
    is_sure = np.bincount(ends.worker[ends.is_strict], minlength=len(clock)) >= min_ends
    is_split = np.isin(clock, clock[is_sure & (typical_ns < -_IMPOSSIBLE_NS)])
    return groups.factorize(clock, np.arange(len(clock)) * is_split)


def _lines(x: Array, y: Array, clock: Array, n_clocks: int) -> tuple[Array, Array]:
    """Fit an intercept and a slope for each clock, with weights that discount outliers.

    This is iteratively reweighted least squares: each round gives less weight to the points that
    lay far from the last round's line.
    """
    weights = np.ones(len(x))

    def total(values: Array) -> Array:
        return np.bincount(clock, weights * values, n_clocks)

    scatter = np.zeros(n_clocks)
    for _ in range(5):
        count = np.maximum(total(np.ones(len(x))), 1e-9)
        mean_x, mean_y = total(x) / count, total(y) / count
        dx, dy = x - mean_x[clock], y - mean_y[clock]
        # Over a short span, scatter would otherwise pass for a drift that no crystal has.
        slope = total(dx * dy) / (total(dx * dx) + (scatter / _USUAL_DRIFT) ** 2 + 1)
        residual = dy - slope[clock] * dx
        scatter = np.maximum(total(np.abs(residual)) / count, _MIN_SCATTER_NS)
        weights = 1 / (1 + (residual / (3 * scatter[clock])) ** 2)
    return mean_y - slope * mean_x, slope


class _Fit:
    """Estimates each clock's offset and drift, so that the ends of each collective coincide."""

    def __init__(self, ends: Ends, clock_of_worker: Array) -> None:
        self._ends = ends
        self.clock = clock_of_worker[ends.worker]
        self.n_clocks = groups.n_groups(clock_of_worker)
        # Times are taken from each clock's own first, so that floats keep their nanoseconds.
        self.zero_ns = np.where(
            np.bincount(self.clock, minlength=self.n_clocks) > 0,
            groups.group_min(ends.end_ns, self.clock, self.n_clocks),
            0,
        )
        self.x = (ends.end_ns - self.zero_ns[self.clock]).astype(float)
        self.offset, self.slope = np.zeros((2, self.n_clocks))
        # For each clock, the first clock of its connected group, or -1 until it is placed.
        self.root = np.full(self.n_clocks, -1)

    def correction_ns(self) -> Array:
        correction: Array = self.offset[self.clock] + self.slope[self.clock] * self.x
        return correction

    def behind_ns(self, known: Array) -> tuple[Array, Array]:
        """Return how far each end is before the mean of its collective's `known` ends.

        The second array says whether the collective has any known end.
        """
        collective, size = self._ends.collective, groups.n_groups(self._ends.collective)
        since_ns = (
            self._ends.end_ns
            - groups.group_max(self._ends.end_ns, collective)[collective]
            + self.correction_ns()
        )
        counts = np.bincount(collective, known, size)[collective]
        sums = np.bincount(collective, since_ns * known, size)[collective]
        return sums / np.maximum(counts, 1) - since_ns, counts > 0

    def _move(self, rows: Array, behind_ns: Array) -> None:
        """Fit a line to `behind_ns` in these rows, and add it to each clock's correction."""
        offset, slope = _lines(self.x[rows], behind_ns[rows], self.clock[rows], self.n_clocks)
        self.offset += offset
        self.slope += slope

    def place_all(self) -> None:
        """Give each clock a first estimate, going outward from the first clock.

        A clock is *placed* once it has an estimate. It is fitted to the ends that it shares with
        placed clocks. Strict collectives are preferred to sends. A clock that shares nothing with
        the placed ones begins a new group.
        """
        while len(unplaced := np.flatnonzero(self.root < 0)):
            root = self.root[unplaced[0]] = unplaced[0]
            is_growing = bool((self.clock == root).any())
            while is_growing:
                is_placed = self.root[self.clock] >= 0
                behind_ns, is_reached = self.behind_ns(is_placed)
                rows = is_reached & ~is_placed
                rows = rows & self._ends.is_strict if (rows & self._ends.is_strict).any() else rows
                self._move(rows, behind_ns)
                self.root[self.clock[rows]] = root
                is_growing = bool(rows.any())

    def refine(self) -> Array:
        """Adjust all clocks against each other, and return the rows that were used."""
        collective = self._ends.collective
        # Only a collective with ends on several clocks says anything about their offsets.
        joins = (
            groups.group_min(self.clock, collective) < groups.group_max(self.clock, collective)
        )[collective]
        has_strict = np.bincount(self.clock, joins & self._ends.is_strict, self.n_clocks) > 0
        rows: Array = joins & (self._ends.is_strict | ~has_strict[self.clock])
        for _ in range(2):
            self._move(rows, self.behind_ns(joins)[0])
        return rows

    def room_ns(self, rows: Array) -> tuple[Array, Array]:
        """Return how much earlier and later each clock could be, with no end before a start."""
        correction = np.rint(self.correction_ns()).astype(np.int64)
        start_ns, end_ns = self._ends.start_ns + correction, self._ends.end_ns + correction
        collective = self._ends.collective
        earlier = end_ns - groups.group_max(start_ns, collective)[collective]
        later = groups.group_min(end_ns, collective)[collective] - start_ns
        # Take a low quantile (about 6%) and not the minimum, which one bad time would decide.
        earlier, later = (
            -groups.high_quantile(-room[rows], self.clock[rows], 4, self.n_clocks)
            for room in (earlier, later)
        )
        return earlier, later


def _wander(fit: _Fit, rows: Array) -> tuple[float, Array]:
    """Return the length of a stretch of time, and each clock's correction in each stretch."""
    span_ns = max(float(fit.x.max()), 1)
    n_ends = np.bincount(fit.clock[rows]) if rows.any() else np.ones(1)
    n_stretches = int(
        max(min(span_ns / _STRETCH_NS, np.median(n_ends[n_ends > 0]) / _STRETCH_COLLECTIVES), 1)
    )
    wander_ns = np.zeros((fit.n_clocks, n_stretches))
    if n_stretches > 1:
        stretch = np.minimum(fit.x * n_stretches // span_ns, n_stretches - 1).astype(np.int64)
        behind_ns = fit.behind_ns(rows)[0].astype(np.int64)
        cells = (fit.clock * n_stretches + stretch)[rows]
        wander_ns = groups.lower_median(behind_ns[rows], cells, wander_ns.size).reshape(
            wander_ns.shape
        )
    return span_ns / n_stretches, wander_ns


def align(ends: Ends, clock_of_worker: Array, min_ends_to_split: int) -> Aligned | None:
    """Align the clocks. Return None if there is only one, or no collective to go by.

    Workers that are said to share a clock are separated only on the evidence of a worker that has
    at least `min_ends_to_split` strict ends.
    """
    clock = (
        _believable(ends, clock_of_worker, min_ends_to_split)
        if len(ends.worker)
        else clock_of_worker[:0]
    )
    if groups.n_groups(clock) < 2:
        return None
    fit = _Fit(ends, clock)
    fit.place_all()
    rows = fit.refine()
    earlier_ns, later_ns = fit.room_ns(rows)
    # Where ranks do not end together, as on a GPU that they take turns at, the fit may put an end
    # before a start. Such a clock moves halfway to the middle of its allowed range.
    fit.offset += np.where(np.minimum(earlier_ns, later_ns) < 0, (later_ns - earlier_ns) / 4, 0)
    error_ns = np.maximum(np.abs(earlier_ns), np.abs(later_ns)).astype(float)
    stretch_ns, wander_ns = _wander(fit, rows)
    offset, slope, wander_ns = (
        (values - values[fit.root])[clock] for values in (fit.offset, fit.slope, wander_ns)
    )
    alignment = Alignment(fit.zero_ns[clock], offset, slope, stretch_ns, wander_ns)
    return Aligned(alignment, clock, groups.first_rows(clock)[fit.root[clock]], error_ns[clock])
