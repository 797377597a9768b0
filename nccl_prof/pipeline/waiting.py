"""Decides which matched operations must wait for the next window.

Processes are not all read up to the same time, so a collective may still lack some ranks. It waits
for them. Whatever ended after it waits too, because the detectors compare each operation with the
one before it, and a hole would look like a delay.

All times come from the trace, and none from the clock of the machine that reads it. A *message* is
all ranks' calls to one collective, or a send with its receive. A *series* is the messages that one
sequence number counts. A *unit* is the operations that must stay in one window. A *member* is one
rank of one communicator.
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof.pipeline.matching import Matches, OpKeys, series_keys
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.shapes import ShapeTable

# Another host's files may arrive this late. What has waited longer no longer holds the rest back.
_MAX_BLOCKING_NS = 3 * 10**9
# Once all existing bytes have been read, a collective waits at most this long for a missing rank.
_MAX_WAIT_NS = 60 * 10**9


@dataclass(frozen=True)
class Frontier:
    """Says how far the processes have been read, on the timeline."""

    is_open: Array  # By member: more of its operations may come.
    now_ns: int  # The time up to which all have been read.
    held_ns: Array  # The ends of finished operations that the readers have not handed over yet.
    is_caught_up: bool  # All bytes that exist have been read.
    max_waiting: int  # More operations than this may not wait.


def _lacks_a_rank(
    ops: OpKeys, message: Array, index: MemberIndex, shapes: ShapeTable, is_open: Array
) -> Array:
    """Mark the messages for which a rank's operation may yet come."""
    first = ops.take(groups.first_rows(message))
    comm, is_p2p = index.comm[first.member], shapes.flag("is_p2p")[first.shape]
    n_open = np.bincount(index.comm, is_open)[comm]
    lacks: Array = ~is_p2p & (groups.group_sum(is_open.take(ops.member), message) < n_open)
    alone = np.flatnonzero(is_p2p & (groups.group_count(message) < 2))
    lacks[alone] = np.append(is_open, False)[index.member_at(comm[alone], first.peer[alone])]
    lacks &= first.seq != UNKNOWN
    # Messages are sorted by series and by `seq`. If a later one of the series is complete, the
    # missing record was lost, and will not come.
    series = groups.begins_run(*series_keys(first, index, shapes)).cumsum() - 1
    number = np.arange(len(first))
    lacks &= number > groups.group_max(np.where(lacks, -1, number), series)[series]
    return lacks


def must_wait(
    ops: OpKeys,
    matches: Matches,
    time_ns: Array,
    index: MemberIndex,
    shapes: ShapeTable,
    frontier: Frontier,
) -> tuple[Array, int]:
    """Mark the operations that wait, and count those that should but cannot, for lack of room.

    `time_ns` is when each operation ended, or else its last known time.
    """
    lacks = _lacks_a_rank(ops, matches.message, index, shapes, frontier.is_open)
    unit_ns = groups.group_min(time_ns, matches.unit)
    is_incomplete = groups.group_any(lacks.take(matches.message), matches.unit, len(unit_ns))
    if frontier.is_caught_up:
        is_incomplete &= unit_ns > frontier.now_ns - _MAX_WAIT_NS
    # While there is more to read, a reader soon hands over what it holds. On a communicator that
    # is used once in a step, that may take until the next step.
    max_held_ns = _MAX_BLOCKING_NS if frontier.is_caught_up else _MAX_WAIT_NS
    incomplete_ns = unit_ns[is_incomplete]
    blocking_ns = np.append(
        incomplete_ns[incomplete_ns > frontier.now_ns - _MAX_BLOCKING_NS],
        frontier.held_ns[frontier.held_ns > frontier.now_ns - max_held_ns],
    )
    waits = (is_incomplete | (unit_ns >= blocking_ns.min(initial=groups.HIGHEST))).take(
        matches.unit
    )
    if np.count_nonzero(waits) <= frontier.max_waiting:
        return waits, 0
    # Too many are waiting, so the older half goes now.
    of_op = unit_ns[matches.unit]
    waits &= of_op > np.median(of_op[waits])
    return waits, int(np.count_nonzero(is_incomplete[matches.unit] & ~waits))
