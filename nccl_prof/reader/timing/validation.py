"""Finds the channel times that NCCL took from another operation.

A *work* is what one channel does for one operation. The GPU writes each work's times to a ring
buffer, and a thread of NCCL's, the *poller*, reads them from there.

A *shift* makes a channel report earlier work, permanently from some operation on. An *overrun*
makes it report later work, while the poller is more than a ring behind. docs/reference/timing.md
gives each rule with its reason.
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof.reader.columns import UNKNOWN, Array
from nccl_prof.reader.groups import run_starts
from nccl_prof.reader.tables import Suspicion

# NCCL keeps the times of this many works on each channel, and then overwrites the oldest.
RING_SLOTS = 64
# A start this long before its call proves a shift. The conversion to host time can only make a
# start too late, so this need cover only the timer's resolution, a microsecond on older GPUs.
CALL_MARGIN_NS = 5_000
# With no API event the first sign of an operation follows its launch, usually by microseconds.
ENQUEUE_MARGIN_NS = 100_000
# Works that the kernel runs as one batch are stamped within this of each other.
BATCH_NS = 2_000
# A weak sign of a shift counts only if this many reports show it, and this share of the later ones.
MIN_WEAK_SIGNS = 3
MIN_WEAK_SHARE = 0.9

_NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Reports:
    """Holds one rank's channel reports on one communicator, in the order of their operations.

    A *report* is one channel's start and end for one operation. Times are nanoseconds on the
    channels' own clock.
    """

    # These have a value for each report.
    op: Array
    channel: Array
    start: Array
    end: Array  # UNKNOWN while open.
    invalid: Array
    # These have a value for each operation.
    number: Array
    kernel: Array  # The number of the first operation in its kernel.
    not_before: Array  # It cannot have started earlier.
    enqueued: Array  # When NCCL enqueued it, if it had no API event, and else UNKNOWN.
    may_overlap: Array  # Symmetric kernels may start before the previous one ends.
    # The places of calls that are known to cause a shift, such as a send to self. A place is
    # 2 * kernel for a call in that kernel, and 2 * kernel + 1 for one between it and the next.
    triggers: Array
    polled: bool  # The times are the poller's, not the GPU's.
    # The last two say what came before these reports.
    previous_number: int = 0
    shifted_channels: frozenset[int] = frozenset()


@dataclass(frozen=True)
class _Signs:
    """Holds the evidence of a shift, with one value for each report."""

    kernel: Array
    comparable: Array  # The first work of its channel in a kernel that has other channels.
    early: Array  # It ended before another of those began.
    strong: Array  # This report alone proves a shift.
    after_unseen: Array  # The previous kernel reported nothing, or was not recorded.
    before_enqueue: Array  # It ended well before its operation was enqueued.
    is_first: Array  # It is the first work of its channel in its kernel.


def find_suspects(reports: Reports) -> Array:
    """Return a `Suspicion` for each report.

    Overruns are found first, so that their times are not taken as signs of a shift. Then each
    channel is marked as shifted from the report at which its shift began, if it has one.
    """
    verdict = np.where(reports.invalid, Suspicion.INVALID, Suspicion.NONE).astype(np.uint8)
    if len(verdict) == 0:
        return verdict
    order = np.argsort(reports.channel, kind="stable")
    order = order[~reports.invalid[order]]
    rows_by_channel = np.split(order, run_starts(reports.channel[order])[1:]) if len(order) else []
    before_call = reports.start < reports.not_before[reports.op] - CALL_MARGIN_NS
    if not reports.polled:
        for rows in rows_by_channel:
            rows = rows[~before_call[rows]]
            verdict[rows[_overrun(reports, rows)]] = Suspicion.OVERRUN
    signs = _find_signs(reports, rows_by_channel, verdict == Suspicion.NONE, before_call)
    for rows in rows_by_channel:
        verdict[rows[_shift_onset(reports, signs, rows) :]] = Suspicion.SHIFT
    return verdict


def _overrun(reports: Reports, rows: Array) -> Array:
    """Mark those of one channel's reports that are no earlier than reports of much later work."""
    ops = reports.op[rows]
    number, kernel = reports.number[ops], reports.kernel[ops]
    start = reports.start[rows]
    end = np.where(reports.end[rows] == UNKNOWN, _NEVER, reports.end[rows])
    # Works in one batch rightly share times. A send and its receive are two reports of one work.
    much_later = np.minimum(
        np.maximum(
            np.searchsorted(number, number + RING_SLOTS), np.searchsorted(kernel, kernel, "right")
        ),
        np.arange(len(rows)) + 2 * RING_SLOTS,
    )

    def earliest_much_later(times: Array) -> Array:
        earliest: Array = np.append(np.minimum.accumulate(times[::-1])[::-1], _NEVER)[much_later]
        return earliest

    wrong: Array = (start >= earliest_much_later(start)) | (
        (end != _NEVER) & (end >= earliest_much_later(end))
    )
    if wrong.any():
        _extend_to_jumps(wrong, start)
    return wrong


def _extend_to_jumps(wrong: Array, start: Array) -> None:
    """Also mark the reports that a poller took while it stayed a whole ring behind.

    Those look consistent with each other. But each repeated report stands for a work that was
    skipped, which shows as a forward jump in time at or before it. So the marks are extended back
    to enough jumps to account for the repeats.
    """
    steps = np.diff(start)
    usual = steps[wrong[1:] & (steps > 0)]
    if len(usual) == 0:
        return
    # Works are seldom evenly spaced, so half a ring's worth of time counts as a jump.
    period = float(np.median(usual))
    jumps = np.flatnonzero(steps >= period * RING_SLOTS / 2) + 1
    edges = np.flatnonzero(np.diff(wrong, prepend=False, append=False)).reshape(-1, 2)
    for first, after in edges:  # Each run of wrong reports.
        unexplained_ns = (after - first) * period / 2
        for jump in jumps[: np.searchsorted(jumps, after)][::-1]:
            unexplained_ns -= steps[jump - 1]
            wrong[jump:first] = True
            # The first wrong report may have its own start, and only a later work's end.
            if unexplained_ns <= 0 and jump <= first + 1:
                break


def _find_signs(
    reports: Reports, rows_by_channel: list[Array], usable: Array, before_call: Array
) -> _Signs:
    """Gather each report's evidence of a shift. Only the `usable` reports are compared.

    `before_call` marks the reports that start before their operation was called.
    """
    op, start, end = reports.op, reports.start, reports.end
    kernel = reports.kernel[op]
    by_kernel = run_starts(kernel)
    sizes = np.diff(by_kernel, append=len(op))

    # Every channel's first work starts with the kernel, if nothing before it went unrecorded.
    is_first = np.zeros(len(op), bool)
    for rows in rows_by_channel:
        is_first[rows[run_starts(kernel[rows])]] = True
    recorded_position = np.arange(len(reports.kernel)) - np.searchsorted(
        reports.kernel, reports.kernel
    )
    is_first &= usable & (reports.number - reports.kernel == recorded_position)[op]
    comparable = is_first & np.repeat(np.add.reduceat(is_first, by_kernel) > 1, sizes)
    last_start = np.maximum.reduceat(np.where(is_first, start, UNKNOWN), by_kernel)
    finished = usable & (end != UNKNOWN)
    early = comparable & finished & (end < np.repeat(last_start, sizes))

    # A communicator's kernels run one after another.
    last_end = np.maximum.reduceat(np.where(usable, end, UNKNOWN), by_kernel)
    previous_end = np.append(UNKNOWN, np.maximum.accumulate(last_end)[:-1])
    out_of_order = usable & (start < np.repeat(previous_end, sizes)) & ~reports.may_overlap[op]
    triggered = 2 * kernel > (reports.triggers[0] if len(reports.triggers) else _NEVER)
    last_number = np.append(reports.previous_number, reports.number[op[by_kernel[1:] - 1]])
    after_unseen = np.repeat(last_number + 1 < kernel[by_kernel], sizes)
    before_enqueue = finished & (end + ENQUEUE_MARGIN_NS < reports.enqueued[op])
    if reports.polled:
        after_unseen[:] = False
        strong = early & triggered
    else:
        strong = (usable & before_call) | (out_of_order & (early | triggered))
        # A send to self always shifts channel 0.
        strong |= triggered & (reports.channel == 0) & (before_enqueue | (early & after_unseen))
    return _Signs(kernel, comparable, early, strong, after_unseen, before_enqueue, is_first)


def _persists(shown: Array, checked: Array) -> Array:
    """Mark the reports that show a weak sign which nearly all later reports show too.

    `shown` marks the reports with the sign, and `checked` those in which it could be seen at all.
    """
    n_shown = np.cumsum((shown & checked)[::-1])[::-1]
    n_checked = np.cumsum(checked[::-1])[::-1]
    persists: Array = (
        shown & checked & (n_shown >= MIN_WEAK_SIGNS) & (n_shown >= MIN_WEAK_SHARE * n_checked)
    )
    return persists


def _shift_onset(reports: Reports, signs: _Signs, rows: Array) -> int:
    """Return the index of one channel's first shifted report, or their count if none is."""
    if int(reports.channel[rows[0]]) in reports.shifted_channels:
        return 0
    early, comparable, kernel = signs.early[rows], signs.comparable[rows], signs.kernel[rows]
    evidence = (
        signs.strong[rows]
        | _persists(early & signs.after_unseen[rows], comparable)
        | _persists(signs.before_enqueue[rows], signs.is_first[rows])
    )
    if not evidence.any():
        return len(rows)

    # The shift came after the channel last agreed with the others, and at a trigger if one is
    # known.
    found = int(evidence.argmax())
    agreed = np.flatnonzero(comparable[:found] & ~early[:found])
    since = int(agreed[-1]) if len(agreed) else 0
    onset = since + int(np.append(early[since:found], True).argmax())
    triggers = reports.triggers
    earliest_place = 2 * kernel[since] if len(agreed) else 0
    triggers = triggers[(triggers >= earliest_place) & (triggers < 2 * kernel[found])]
    if len(triggers) == 0:
        return onset
    # The reports of the trigger's own kernel are those from `own` up to `after`.
    places = 2 * kernel
    own = int(np.searchsorted(places, triggers[0], "left"))
    after = int(np.searchsorted(places, triggers[0], "right"))
    # The trigger's own kernel is shifted too, which does no harm if it ran as one batch.
    one_batch = np.ptp(reports.start[rows[own : after + 1]]) <= BATCH_NS
    return min(onset, after if one_batch else own)
