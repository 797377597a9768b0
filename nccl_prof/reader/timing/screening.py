"""Finds the members whose channel times need a closer look, and has those checked and repaired.

Most members pass a cheap test that is made on all of them at once. Any shift or overrun fails it.

A *member* is one rank of one communicator. On a channel with a *shift*, NCCL reports the times of
an earlier operation. In an *overrun* of NCCL's ring buffer, it reports those of a later one. A
*trigger* is a call that can cause a shift: a send to self, or a call that NCCL never enqueued.
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof import _format
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array
from nccl_prof.reader.shapes import ShapeTable
from nccl_prof.reader.tables import Suspicion
from nccl_prof.reader.timing.records import ChannelSummary, Records
from nccl_prof.reader.timing.repair import repair
from nccl_prof.reader.timing.validation import (
    CALL_MARGIN_NS,
    ENQUEUE_MARGIN_NS,
    Reports,
    find_suspects,
)

# This stands for a bound that is not known. Adding a time to it does not overflow.
NO_BOUND = UNKNOWN // 2


class ShiftHistory:
    """Remembers, by member, what earlier records said about shifts. A shift lasts for good."""

    def __init__(self, n_members: int) -> None:
        self.has_trigger = np.zeros(n_members, bool)  # It made a call that can cause a shift.
        self.has_shift = np.zeros(n_members, bool)
        self.shifted_channels: dict[int, frozenset[int]] = {}

    def add(self, members: Array, channels: Array) -> None:
        """Note that each of these members has this channel shifted."""
        self.has_shift[members] = True
        pairs = groups.first_rows(groups.factorize(members, channels))
        for member, channel in zip(members[pairs].tolist(), channels[pairs].tolist(), strict=True):
            self.shifted_channels[member] = self.shifted_channels.get(member, frozenset()) | {
                channel
            }


@dataclass(frozen=True)
class Screened:
    """Holds the result of checking some members' channel times."""

    is_doubted: Array  # By member: it failed the cheap test.
    suspicion: Array  # By channel: a `Suspicion`.
    summary: ChannelSummary  # By operation, after any repairs.
    earliest: Array  # By operation: it cannot have started earlier, on the channels' clock.


def _earliest_starts(records: Records) -> Array:
    """Return the time before which each operation cannot have begun, on the channels' clock."""
    ops, host_ns = records.ops, records.ops.host_ns
    if not ops.is_call_time.all():
        # With no API event, a kernel was at least launched after the previous one was enqueued.
        begins_kernel = groups.begins_run(records.owner, ops.kernel)
        previous_ns = np.where(groups.begins_run(records.owner), NO_BOUND, np.roll(host_ns, 1))
        previous_ns = previous_ns[begins_kernel][begins_kernel.cumsum() - 1]
        host_ns = np.where(ops.is_call_time, host_ns, previous_ns)
    earliest: Array = host_ns - ops.offset_ns
    if not records.members.is_steady.all():
        earliest[~records.for_each_op(records.members.is_steady)] = NO_BOUND
    return earliest


def _enqueue_times(records: Records) -> Array:
    """Return when NCCL enqueued each operation that had no API event, and else UNKNOWN."""
    ops, members = records.ops, records.members
    if ops.is_call_time.all():
        return np.full(len(ops), UNKNOWN)
    is_known = ~ops.is_call_time & records.for_each_op(members.is_steady & members.uses_gpu_clock)
    return np.where(is_known, ops.host_ns - ops.offset_ns, UNKNOWN)


def _fails_cheap_test(
    records: Records, summary: ChannelSummary, not_before: Array, enqueued: Array
) -> Array:
    """Mark the members with work that precedes its call, or with kernels that are out of order."""
    is_early = summary.first_start < not_before - CALL_MARGIN_NS
    if not records.ops.is_call_time.all():
        is_early |= (enqueued != UNKNOWN) & (summary.first_end < enqueued - ENQUEUE_MARGIN_NS)
    is_in_order = _format.ran_in_order(records.members, records.ops, summary)
    fails: Array = records.by_member(np.logical_or, is_early, False) | ~is_in_order
    return fails


def is_send_to_self(records: Records, shapes: ShapeTable) -> Array:
    ops = records.ops
    if not shapes.flag("is_p2p").any():
        return np.zeros(len(ops), bool)
    is_own_rank: Array = ops.peer == records.for_each_op(records.members.rank)
    return is_own_rank & shapes.flag("is_p2p").take(ops.shape)


def screen(records: Records, shapes: ShapeTable, history: ShiftHistory) -> Screened:
    """Check all the channels' times. Those that can be repaired are changed in place."""
    ops, channels, members = records.ops, records.channels, records.members
    summary, earliest = records.summary, _earliest_starts(records)
    not_before, enqueued = earliest - ops.slack_ns, _enqueue_times(records)
    is_doubted = _fails_cheap_test(records, summary, not_before, enqueued)
    is_doubted = members.reports_channels & (is_doubted | history.has_shift[members.member])
    suspicion = channels.is_invalid.view(np.uint8) * np.uint8(Suspicion.INVALID)
    to_self = is_send_to_self(records, shapes) if is_doubted.any() else is_doubted
    for index in np.flatnonzero(is_doubted).tolist():
        member, rows = int(members.member[index]), slice(*records.first_op[index : index + 2])
        own = slice(records.first_channel[rows.start], records.first_channel[rows.stop])
        kernel = ops.kernel[rows]
        # `Reports.triggers` explains these places. A trigger among earlier records is at -1.
        earlier = np.array([-1] if history.has_trigger[member] else [], np.int64)
        triggers = [earlier, 2 * kernel[to_self[rows]], 2 * kernel[~ops.is_enqueued[rows]] + 1]
        reports = Reports(
            op=np.repeat(np.arange(len(kernel)), ops.n_channels[rows]),
            channel=channels.channel[own],
            start=channels.start[own],
            end=channels.end[own],
            invalid=channels.is_invalid[own],
            number=ops.number[rows],
            kernel=kernel,
            not_before=not_before[rows],
            enqueued=enqueued[rows],
            may_overlap=shapes.flag("is_symmetric")[ops.shape[rows]],
            triggers=np.sort(np.concatenate(triggers)),
            polled=not members.uses_gpu_clock[index],
            previous_number=int(members.released_op[index]),
            shifted_channels=history.shifted_channels.get(member, frozenset()),
        )
        verdict = find_suspects(reports)
        if not reports.polled:
            repaired = repair(reports.op, reports.channel, reports.start, reports.end, verdict)
            verdict[repaired] = Suspicion.REPAIRED_SHIFT
        suspicion[own] = verdict
    if suspicion.any():
        is_trusted = (suspicion == Suspicion.NONE) | (suspicion == Suspicion.REPAIRED_SHIFT)
        summary = records.summarise_channels(is_trusted)
    return Screened(is_doubted, suspicion, summary, earliest)
