"""Decides which operations are settled, so that no later record can change their rows.

A member's operations are handed over in order, and in whole kernels. The rest stay in the decoder,
and are looked at again with the next records. All waits are in the trace's own time.

A *member* is one rank of one communicator. It is *doubted* if NCCL may have given it the times of
other operations: earlier ones (a *shift*), or later ones (an *overrun* of NCCL's ring buffer).
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, first_known
from nccl_prof.reader.tables import Ops, State
from nccl_prof.reader.timing.records import Records

# The plugin writes what it has every 50 ms, so an operation's last records follow within this.
_SETTLE_NS = 100_000_000
# Channels come in order, so without transfers it is enough that later work has run for this long.
# That is also long enough for the first sign of an overrun to show.
_SETTLE_CHANNELS_NS = 5_000_000
# A shift or an overrun may show only in later operations, and then earlier ones become suspect too.
_SETTLE_DOUBTED_NS = 2 * 10**9
# With no kernel channels, only its first network transfer shows that an operation has started.
_WAIT_FOR_NETWORK_NS = 10 * 10**9
# NCCL may enqueue a call only after it has made connections. Some calls it never reports again.
_WAIT_FOR_ENQUEUE_NS = 60 * 10**9


@dataclass(frozen=True)
class Settled:
    """Says which operations are settled. Each field but the first has a value for each member."""

    held_rows: Array  # The rows of the operations that are not settled.
    n_settled: Array
    n_hurried: Array  # Those that count as settled only because too many rows were held.
    latest_ns: Array  # The time of its latest start, or else of its latest call, or LOWEST.
    held_ns: Array  # The earliest end of a finished operation that is still held, or HIGHEST.


def find_settled(
    records: Records,
    ops: Ops,
    is_doubted: Array,
    has_network: Array,
    has_ended: Array,
    written_ns: Array,
    max_held: int,
) -> Settled:
    """Find each member's settled operations. The four arrays have a value for each member.

    All of a member's records up to `written_ns` have been read, as far as is known. An operation
    settles once it is neither queued nor running, and is older than the wait that applies to it. If
    more than `max_held` of a member's would stay held, the oldest are settled early.
    """
    members = records.members
    latest_start_ns = records.by_member(np.maximum, ops.start_ns, UNKNOWN)
    latest_ns = first_known(latest_start_ns, records.by_member(np.maximum, ops.call_ns, UNKNOWN))
    latest_ns = np.maximum(latest_ns, groups.LOWEST)
    now_ns = np.maximum(latest_ns, written_ns)

    is_timed = (ops.start_ns != UNKNOWN) & (ops.duration_ns != UNKNOWN)
    time_ns = np.where(is_timed, ops.start_ns + ops.duration_ns, ops.call_ns)
    limit_ns = now_ns - np.where(is_doubted, _SETTLE_DOUBTED_NS, _SETTLE_NS)
    needs_only_channels = ~is_doubted & ~has_network & (latest_start_ns != UNKNOWN)
    limit_ns[needs_only_channels] = np.maximum(limit_ns, latest_ns - _SETTLE_CHANNELS_NS)[
        needs_only_channels
    ]
    is_open = (ops.state == State.RUNNING) | (ops.state == State.QUEUED)
    must_wait = is_open | (time_ns > records.for_each_op(limit_ns))
    # An operation with no channel may still get one, or may not have been enqueued yet.
    unreported = np.flatnonzero(ops.n_channels == 0)
    owner = records.owner[unreported]
    age_ns = now_ns[owner] - time_ns[unreported]
    may_cross_network = (has_network & ~members.has_kernel_channels)[owner]
    last_number = records.by_member(np.maximum, ops.number, 0)[owner]
    may_be_enqueued = ~ops.enqueued[unreported] & (ops.number[unreported] == last_number)
    must_wait[unreported] |= age_ns < _SETTLE_NS
    must_wait[unreported] |= may_cross_network & (age_ns < _WAIT_FOR_NETWORK_NS)
    must_wait[unreported] |= may_be_enqueued & (age_ns < _WAIT_FOR_ENQUEUE_NS)

    # Each member stops at its first operation that must wait. If too many remain, it keeps only
    # half of `max_held`. The cut then moves back to the start of a kernel.
    first, end = records.first_op[:-1], records.first_op[1:]
    waiting = np.append(np.flatnonzero(must_wait), len(ops))
    ready_end = np.minimum(waiting[np.searchsorted(waiting, first)], end)
    forced_end = np.where(end - ready_end > max_held, end - max_held // 2, ready_end)
    begins_kernel = groups.begins_run(records.owner, records.ops.kernel) | ~ops.enqueued
    kernels = np.append(np.flatnonzero(begins_kernel), len(ops))
    cut = np.where(has_ended, end, kernels[np.searchsorted(kernels, forced_end, "right") - 1])

    held_rows = groups.expand_ranges(cut, end - cut)
    held = held_rows[is_timed[held_rows]]
    held_ns = groups.group_min(time_ns[held], records.owner[held], len(members))
    n_hurried = (cut - ready_end).clip(0) * ~has_ended
    return Settled(held_rows, cut - first, n_hurried, latest_ns, held_ns)
