"""Times operations from their channels, and says how far each has got.

A *member* is one rank of one communicator. A channel is *suspect* if its times cannot be trusted,
such as a *shifted* one, on which NCCL reports the start and end times of an earlier operation.
"""

import numpy as np

from nccl_prof import _format
from nccl_prof.reader.columns import UNKNOWN, Array
from nccl_prof.reader.shapes import ShapeTable
from nccl_prof.reader.tables import Ops, State, Suspicion, Timing
from nccl_prof.reader.timing.records import NEVER, Records
from nccl_prof.reader.timing.screening import NO_BOUND, Screened, is_send_to_self


def states_of(
    records: Records, screened: Screened, shapes: ShapeTable, has_ended: Array, ends_cleanly: Array
) -> Array:
    """Work out whether each operation is done, running, queued or aborted, or else unknown.

    An operation with channels is done if a later kernel of its communicator has started. The others
    are judged by their own channels. Where a record may be lost, an operation that does not look
    done is unknown.

    `has_ended` marks the members of which no more records will come. `ends_cleanly` marks those
    whose communicator is closed, or whose process exits, at some point in the trace.
    """
    ops, members, summary = records.ops, records.members, screened.summary
    began, is_reported = summary.first_start != NEVER, ops.n_channels > 0
    # A communicator's kernels run in order. Its proxy operations need not.
    latest_kernel = records.by_member(np.maximum, np.where(began, ops.kernel, -1), -1)
    latest_kernel[~(members.reports_channels | members.has_kernel_channels)] = -1
    state = np.full(len(ops), State.DONE, np.uint8)
    is_overtaken = ops.kernel < records.for_each_op(latest_kernel)
    rows = np.flatnonzero(~(is_reported & is_overtaken))

    # The rest is worked out only for the few operations that no later kernel shows to be done.
    owner, shape = records.owner[rows], ops.shape[rows]
    began, is_reported = began[rows], is_reported[rows]
    is_closed = has_ended & (members.closed_ns != UNKNOWN)
    is_shut_down = is_closed | (has_ended & members.has_exited)
    expects_no_channels = (
        shapes.flag("is_copy_engine")[shape]
        | is_send_to_self(records, shapes)[rows]
        | ~ops.is_enqueued[rows]
        # NCCL never reports the channels of a symmetric kernel that is replayed from a graph.
        | (shapes.flag("is_symmetric") & shapes.flag("is_replay"))[shape]
    )
    n_expected = (shapes.integer("max_channels") * ~shapes.flag("is_p2p"))[shape]
    may_be_skipped = ops.number[rows] <= members.skipped_op[owner]
    lacks_channels = began & (ops.n_channels[rows] < n_expected) & ~may_be_skipped
    found = np.full(len(rows), State.UNKNOWN, np.uint8)
    is_waiting = ~is_reported & ~is_overtaken[rows] & ~expects_no_channels & ~may_be_skipped
    found[is_waiting & members.has_kernel_channels[owner]] = State.QUEUED
    # A hung channel that is shifted looks finished, so suspect ones alone do not prove an end.
    found[is_reported & (began | (is_shut_down | ends_cleanly)[owner])] = State.DONE
    is_running = lacks_channels & (members.uses_gpu_clock & ~is_shut_down)[owner]
    found[summary.has_open[rows] | is_running] = State.RUNNING
    found[is_closed[owner] & (found >= State.RUNNING)] = State.ABORTED
    found[(found != State.DONE) & (ops.number[rows] <= members.doubtful_op[owner])] = State.UNKNOWN
    state[rows] = found
    return state


def time_operations(
    records: Records,
    screened: Screened,
    shapes: ShapeTable,
    state: Array,
    n_ranks: Array,
    to_timeline_ns: Array,
) -> Ops:
    """Make the rows of `ops`. The last two arguments have a value for each member."""
    ops, members, summary = records.ops, records.members, screened.summary
    sizes = (shapes.integer("element_bytes"), shapes.flag("is_per_rank"))
    times = _format.time_operations(
        members, ops, summary, state == State.DONE, *sizes, n_ranks, to_timeline_ns
    )
    is_timed = times["duration_ns"] != UNKNOWN
    member_timing = np.where(members.uses_gpu_clock, Timing.GPU, Timing.HOST).astype(np.uint8)
    channel_timing = records.for_each_op(member_timing)
    timing = channel_timing * is_timed
    timing[(ops.n_channels > 0) & (summary.first_start == NEVER)] = Timing.SUSPECT
    repaired = np.flatnonzero(screened.suspicion == Suspicion.REPAIRED_SHIFT)
    with_repairs = np.searchsorted(records.first_channel, repaired, "right") - 1
    timing[with_repairs[is_timed[with_repairs]]] = Timing.REPAIRED
    return Ops.of(
        member=records.for_each_op(members.member.astype(np.int32)),
        shape=ops.shape,
        number=ops.number,
        position=ops.number - ops.kernel,
        seq=ops.seq,
        peer=ops.peer,
        step=ops.step,
        user_tag=ops.user_tag,
        call_ns=ops.host_ns + records.for_each_op(to_timeline_ns),
        timing=timing,
        state=state,
        enqueued=ops.is_enqueued,
        n_channels=ops.n_channels,
        lowest_channel=summary.lowest_channel,
        first_channel=records.first_channel[:-1],
        channel_timing=channel_timing,
        **times,
    )


def shortest_waits_ns(records: Records, screened: Screened) -> Array:
    """Return each member's shortest time from a call to its start, or NEVER.

    The conversion from GPU time to host time can only make a start too late. No operation starts
    before its call, so this time is an upper bound on that error.
    """
    first_start, earliest = screened.summary.first_start, screened.earliest
    is_bounded = (first_start != NEVER) & (earliest > NO_BOUND // 2)
    waits_ns = np.where(is_bounded, first_start - earliest, NEVER)
    shortest_ns = records.by_member(np.minimum, waits_ns, NEVER).clip(0)
    return np.where(records.members.uses_gpu_clock, shortest_ns, NEVER)
