"""Turns a window's operations into each rank's sequence of NCCL kernels.

A *kernel* is one operation, or the operations that NCCL launched together, such as the sends and
receives of an all-to-all. A rank's *own time* is the time between its kernels. A *family* is a
set of communicators that do the same thing for different ranks, such as all tensor-parallel ones.

A *window* holds all ranks' operations for a stretch of the job. A *worker* is one rank of the job,
and a *member* is one worker in one communicator. A *shape* holds what many operations have in
common, such as their function and data type.
"""

from dataclasses import dataclass, replace
from enum import IntFlag

import numpy as np

from nccl_prof.pipeline.matching import Pattern
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Table, first_known
from nccl_prof.reader.tables import State

# A collective up to this size carries a loss, a norm or a barrier, and no gradients.
MAX_TINY_BYTES = 4096
# A family's number is multiplied by this before the rest of a kernel's kind is added to it.
_HASH_FACTOR = 1_000_003
# Where times are invented, a window begins this much later for each collective before it.
_INVENTED_NS_PER_COLLECTIVE = 10**9


class Flag(IntFlag):
    TINY = 1  # It is a collective of at most MAX_TINY_BYTES.
    REDUCTION = 2  # It is an AllReduce, a ReduceScatter or a Reduce.
    WAITS_FOR_ALL = 4  # No rank can finish it before every rank has started it.
    PAIR = 8  # It has sends or receives that are not part of an all-to-all, Gather or Scatter.
    SEND = 16  # Its first operation is a send.
    REPLAY = 32  # It belongs to a CUDA graph, so its call time says nothing about the host.
    UNTIMED = 64  # On some rank it has no trusted time, so the times here are estimates.
    LEFT_OUT = 128  # The user's filters leave it out, or records were lost just before it.


@dataclass(frozen=True)
class Kernels(Table):
    """Has a row for each finished kernel, sorted by worker and then by the time of the call."""

    worker: Array
    op: Array  # The number of its first operation in the trace. The next four describe that one.
    member: Array
    shape: Array
    pattern: Array
    collective: Array  # This too is numbered across the whole trace.
    kind: Array  # Kernels that play the same part in a job have the same number here.
    flags: Array
    bytes: Array
    label: Array  # The step that the job itself gave it, or UNKNOWN.
    call_ns: Array
    last_call_ns: Array  # This differs from `call_ns` in a kernel of several operations.
    start_ns: Array
    end_ns: Array
    waiting_ns: Array  # The time from its start until the last rank started.

    def has(self, flags: Flag) -> Array:
        """Mark the kernels that have any of these flags."""
        has_any: Array = (self.flags & np.uint8(flags)) != 0
        return has_any

    @property
    def transfer_ns(self) -> Array:
        transfer_ns: Array = self.end_ns - self.start_ns - self.waiting_ns
        return transfer_ns

    @property
    def content(self) -> Array:
        """Return numbers whose sum is equal for kernels that did the same work.

        It does not matter how operations were grouped, nor which tiny collectives went with them.
        """
        content: Array = (self.kind + self.has(Flag.UNTIMED)) * ~self.has(Flag.TINY)
        return content


@dataclass(frozen=True)
class Messages(Table):
    """Has a row for each collective or message of a kernel, other than the kernel's first."""

    op: Array  # The kernel's first operation.
    collective: Array
    is_send: Array


def mixed(keys: Array) -> Array:
    """Hash integers to 40 bits, so that a sum of the results identifies a set of the keys."""
    bits = keys.astype(np.uint64)
    bits *= np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(29)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits >>= np.uint64(24)
    return bits.view(np.int64)


def has_starts(window: Window) -> bool:
    """Tell whether a window has any start or call time. A plain Inspector log has none."""
    return bool(max(window.ops.start_ns.max(), window.ops.call_ns.max()) != UNKNOWN)


def _times_from_durations(window: Window) -> tuple[Array, Array]:
    """Invent starts and ends for a log that has only durations.

    The ranks of a collective end together, so the one that took least time came last. The
    collectives are laid end to end, and each window gets a stretch of time of its own.
    """
    took_ns, collective = window.ops.duration_ns.clip(0), window.collective
    order = np.argsort(groups.group_min(window.ops.seq, collective), kind="stable")
    ends_ns = np.empty(len(order), np.int64)
    ends_ns[order] = groups.group_max(took_ns, collective)[order].cumsum()
    end_ns = ends_ns[collective] + window.first_collective * _INVENTED_NS_PER_COLLECTIVE
    return end_ns - took_ns, end_ns


def _estimated_times(window: Window, call_ns: Array, is_untimed: Array) -> tuple[Array, Array]:
    """Return starts and ends. An untimed collective ends after its last call and its known ends."""
    collective = window.collective
    last_ns = groups.group_max(np.maximum(window.end_ns, call_ns), collective)[collective]
    start_ns = first_known(window.ops.start_ns, call_ns)
    return start_ns, np.where(is_untimed, last_ns, first_known(window.end_ns, start_ns))


def _flags(window: Window) -> Array:
    """Return the flags that follow from each operation's shape, size and pattern."""
    shapes, pattern = window.shapes, window.pattern
    is_reduction = shapes.where(lambda each: each.func in ("AllReduce", "ReduceScatter", "Reduce"))
    of_shape = (
        is_reduction * Flag.REDUCTION
        + shapes.waits_for_all * Flag.WAITS_FOR_ALL
        + shapes.is_send * Flag.SEND
        + shapes.flag("is_replay") * Flag.REPLAY
    )
    size = window.ops.bytes
    is_tiny = (size <= MAX_TINY_BYTES) & (size != UNKNOWN) & (pattern == Pattern.COLLECTIVE)
    # Flag.TINY is 1, so the booleans can serve as that flag without a copy.
    flags: Array = of_shape.astype(np.uint8).take(window.shape) | is_tiny.view(np.uint8)
    flags |= (pattern == Pattern.PAIR).view(np.uint8) * np.uint8(Flag.PAIR)
    return flags


def _kinds(window: Window, family: Array, flags: Array) -> Array:
    """Hash each operation's family and function, whether it is tiny, and where a message goes."""
    ops, index, pattern = window.ops, window.index, window.pattern
    what = window.shapes.func_hash.take(window.shape)
    if len(rows := np.flatnonzero(pattern != Pattern.COLLECTIVE)):
        member = ops.member[rows]
        distance = (ops.peer[rows] - index.rank[member]) % index.n_ranks[member].clip(1)
        what[rows] = np.where(pattern[rows] == Pattern.PAIR, what[rows] + distance, pattern[rows])
    tiny_bit = flags & np.uint8(Flag.TINY)
    return mixed(window.for_each_op(family[index.comm] * _HASH_FACTOR) + 2 * what + tiny_bit)


def _follows_lost_records(window: Window) -> Array:
    """Return the rows whose previous operation is missing, though other ranks have theirs."""
    member, number = window.ops.member, window.ops.number
    rows = 1 + np.flatnonzero((np.diff(number) > 1) & (member[1:] == member[:-1]))
    if len(rows) == 0:
        return rows
    collective = window.collective[rows]
    n_ranks = groups.group_count(window.collective)[collective]
    # If every rank skipped an operation here, no rank's record was lost.
    on_some_ranks_only: Array = rows[np.bincount(collective)[collective] < n_ranks]
    return on_some_ranks_only


def _rows_as_kernels(window: Window, family: Array, is_chosen: Array | None) -> Kernels:
    """Return a row for each operation, as if each were a kernel."""
    ops, index, flags = window.ops, window.index, _flags(window)
    start_ns, end_ns, waiting_ns = ops.start_ns, window.end_ns, window.waiting_ns
    call_ns = first_known(ops.call_ns, start_ns)
    if not has_starts(window):
        start_ns, end_ns = _times_from_durations(window)
        call_ns = start_ns
        waiting_ns = groups.group_max(start_ns, window.collective)[window.collective] - start_ns
        flags |= np.uint8(Flag.REPLAY)  # As in a replay, these calls say nothing about the host.
    elif not window.is_timed.all():
        # A send to self has no channel, and takes no time that matters.
        is_to_self = (window.pattern != Pattern.COLLECTIVE) & (ops.peer == index.rank[ops.member])
        is_untimed = ~window.is_timed & ~is_to_self
        is_doubtful = groups.group_any(is_untimed, window.collective)[window.collective]
        start_ns, end_ns = _estimated_times(window, call_ns, is_doubtful)
        start_ns[is_to_self & ~window.is_timed] = UNKNOWN
        flags[is_doubtful] |= np.uint8(Flag.UNTIMED)
    if is_chosen is not None:
        flags[~is_chosen] |= np.uint8(Flag.LEFT_OUT)
    flags[_follows_lost_records(window)] |= np.uint8(Flag.LEFT_OUT)
    return Kernels(
        worker=window.worker,
        op=np.arange(window.first_op, window.first_op + len(ops)),
        member=ops.member,
        shape=ops.shape,
        pattern=window.pattern,
        collective=window.first_collective + window.collective,
        kind=_kinds(window, family, flags),
        flags=flags,
        bytes=ops.bytes.clip(0),
        label=ops.step,
        call_ns=call_ns,
        last_call_ns=call_ns,
        start_ns=start_ns,
        end_ns=end_ns,
        waiting_ns=waiting_ns.clip(0),
    )


def _joined(rows: Kernels, begins: Array) -> tuple[Kernels, Messages]:
    """Join the operations of each kernel. `begins` marks the first of each."""
    first, kernel = np.flatnonzero(begins), begins.cumsum() - 1
    kernels = rows.take(begins)
    # These rows bring a collective or message other than that of their kernel's first row.
    is_further = (rows.collective != kernels.collective[kernel]) & (rows.pattern <= Pattern.PAIR)
    further = rows.take(is_further)
    start_ns = groups.group_min(rows.start_ns, kernel)
    # The ranks of an all-to-all may leave out empty messages, so only pairs are all counted.
    is_counted = begins | (rows.pattern == Pattern.PAIR)
    untimed = np.bitwise_or.reduceat(rows.flags & np.uint8(Flag.UNTIMED), first)
    joined = replace(
        kernels,
        kind=groups.group_sum(rows.kind * is_counted, kernel),
        flags=kernels.flags | untimed,
        bytes=groups.group_sum(rows.bytes, kernel),
        call_ns=groups.group_min(rows.call_ns, kernel),
        last_call_ns=groups.group_max(rows.call_ns, kernel),
        start_ns=np.where(start_ns == groups.HIGHEST, UNKNOWN, start_ns),
        end_ns=groups.group_max(rows.end_ns, kernel),
        waiting_ns=groups.group_max(rows.waiting_ns, kernel),
    )
    messages = Messages(kernels.op[kernel[is_further]], further.collective, further.has(Flag.SEND))
    return joined, messages


def _call_order(kernels: Kernels) -> Array | slice:
    """Return the order that sorts rows by their calls within each worker. Ties keep their order."""
    worker, call_ns = kernels.worker, kernels.call_ns
    if ((call_ns[1:] >= call_ns[:-1]) | (worker[1:] != worker[:-1])).all():
        return slice(None)
    first_ns = int(call_ns.min())
    span_ns = int(call_ns.max()) - first_ns + 1
    if span_ns * (int(worker[-1]) + 1) >= groups.HIGHEST:
        return np.lexsort((call_ns, worker))
    # One key is several times quicker to sort than two.
    return np.argsort(worker * span_ns + (call_ns - first_ns), kind="stable")


def kernels_of(window: Window, family: Array, is_chosen: Array | None) -> tuple[Kernels, Messages]:
    """Return a window's kernels. `family` has a number for each communicator.

    `is_chosen` marks the operations that the user's filters select, or is None if there are no
    filters. The others stay in the result, with the flag LEFT_OUT.
    """
    ops, kernels = window.ops, _rows_as_kernels(window, family, is_chosen)
    messages = Messages(kernels.op[:0], kernels.op[:0], np.empty(0, bool))
    # A collective that some rank has not finished belongs to a hang, or to the end of the trace.
    is_unfinished = ops.state >= State.RUNNING
    if is_unfinished.any():
        is_unfinished = groups.group_any(is_unfinished, window.collective)[window.collective]
    is_kept = ~is_unfinished & (kernels.call_ns != UNKNOWN)
    kernels = kernels.take(is_kept)
    # `position` is an operation's place in its kernel, so all are 0 if there is nothing to join.
    if ops.position.any():
        begins = groups.begins_run(kernels.member, (ops.number - ops.position)[is_kept])
        kernels, messages = _joined(kernels, begins | (ops.position[is_kept] == 0))
    kernels = kernels.take(kernels.start_ns != UNKNOWN)
    return kernels.take(_call_order(kernels)), messages
