"""Defines the columns in which the decoders show the records that they hold.

csrc/reader/columns.h fills them, and has more on each column. A *member* is one rank of one
communicator.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nccl_prof import _format
from nccl_prof.reader.columns import Array, Table


@dataclass(frozen=True)
class OpRecords(Table):
    """Has a row for each call, by member and then in the order of enqueueing."""

    number: Array  # Each member's operations are numbered from 1, in the order of enqueueing.
    kernel: Array  # The number of the first operation in its kernel.
    seq: Array
    count: Array
    step: Array
    user_tag: Array
    host_ns: Array  # The time of the API call if `is_call_time`, and else soon after the launch.
    offset_ns: Array  # What to add to its channels' times to get host time.
    slack_ns: Array  # How much too small that offset may be.
    shape: Array  # The number of its `Shape`, which has its function, data type and so on.
    peer: Array
    n_channels: Array
    is_call_time: Array
    is_enqueued: Array  # This is false for an API call that NCCL has not enqueued.


@dataclass(frozen=True)
class ChannelRecords(Table):
    """Has a row for each channel, in the order of the operations, on the channels' own clock."""

    start: Array
    end: Array  # This is UNKNOWN while the channel is open.
    channel: Array
    is_invalid: Array  # No clock could have given its times.


@dataclass(frozen=True)
class MemberRecords(Table):
    """Has a row for each member."""

    member: Array
    rank: Array
    n_ops: Array
    last_write_ns: Array
    closed_ns: Array  # When its communicator was closed, or UNKNOWN.
    doubtful_op: Array  # Operations up to this number may have lost a record.
    skipped_op: Array  # Those up to this one may have run on a channel that NCCL did not report.
    released_op: Array  # The number of the last operation that the decoder no longer holds.
    has_exited: Array
    is_partly_read: Array  # The decoder stopped in a block that has more of its records.
    has_kernel_channels: Array  # The plugin asked NCCL for them.
    reports_channels: Array  # NCCL has reported some.
    uses_gpu_clock: Array
    is_placed: Array  # Its channels' times can be converted to host time.
    is_steady: Array  # That conversion is good enough to compare them with its calls.


@dataclass(frozen=True)
class ChannelSummary(Table):
    """Has a row for each operation, which sums up its trusted channels.

    With no such channel, the "first" columns are NEVER and the "last" ones UNKNOWN.
    """

    first_start: Array
    last_start: Array
    first_end: Array
    last_end: Array
    n_timed: Array  # Those that have ended.
    has_open: Array
    lowest_channel: Array


# This is later than any time. It is the result of a minimum over no times.
NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Records:
    """Holds the records of several members, so that NumPy can work on all of them at once."""

    ops: OpRecords
    channels: ChannelRecords
    summary: ChannelSummary  # This takes every channel to be trusted.
    members: MemberRecords

    def for_each_op(self, of_member: Array) -> Array:
        """Repeat each member's value for each of its operations."""
        return np.repeat(of_member, self.members.n_ops)

    @cached_property
    def owner(self) -> Array:
        """Return each operation's row of `members`."""
        return self.for_each_op(np.arange(len(self.members)))

    @cached_property
    def first_op(self) -> Array:
        """Return the row at which each member's operations begin, and the number of rows."""
        return np.append(0, self.members.n_ops.cumsum())

    @cached_property
    def first_channel(self) -> Array:
        """Return the row at which each operation's channels begin, and the number of rows."""
        return np.append(0, self.ops.n_channels.cumsum())

    def by_member(self, reduce: np.ufunc, values: Array, empty: int) -> Array:
        """Reduce a value of each operation to one for each member, or `empty` if it has none."""
        result = np.full(len(self.members), empty, values.dtype)
        has_ops = self.members.n_ops > 0
        result[has_ops] = reduce.reduceat(values, self.first_op[:-1][has_ops])
        return result

    def summarise_channels(self, is_trusted: Array) -> ChannelSummary:
        start, end, channel = self.channels.start, self.channels.end, self.channels.channel
        return ChannelSummary(
            **_format.summarise_channels(self.ops.n_channels, start, end, channel, is_trusted)
        )
