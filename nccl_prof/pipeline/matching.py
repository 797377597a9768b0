"""Matches operations across ranks, by their communicators and sequence numbers.

A *message* is the calls of all ranks to one collective, or a send with its receive. A *member* is
one rank of one communicator. A *shape* holds what many operations have in common, such as their
function and data type.
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Code, Table
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.shapes import ShapeTable


class Pattern(Code):
    """Says what kind of collective an operation is part of."""

    COLLECTIVE = 0
    PAIR = 1  # A send or a receive that is in none of the patterns below.
    ALL_TO_ALL = 2
    GATHER = 3
    SCATTER = 4


@dataclass(frozen=True)
class OpKeys(Table):
    """Holds the columns of `Ops` that are needed to match operations and to cut windows.

    The rows are sorted by member, which is one rank of one communicator.
    """

    member: Array
    shape: Array
    number: Array
    position: Array
    seq: Array
    peer: Array
    bytes: Array
    call_ns: Array
    start_ns: Array
    duration_ns: Array


@dataclass(frozen=True)
class Matches(Table):
    """Has a row for each operation. Each column but `pattern` numbers groups of them from 0."""

    # The calls of one collective, or a send and its receive. These are numbered in the order of
    # their series, and then of their `seq`.
    message: Array
    # The same, except that all the messages of an all-to-all, a Gather or a Scatter are one.
    collective: Array
    pattern: Array
    # The operations that must stay in one window: a message, or all the messages that connect some
    # kernels, if each rank has only one of those kernels.
    unit: Array


def collective_name(pattern: int, func: str | None) -> str | None:
    return (func, "SendRecv", "AlltoAll", "Gather", "Scatter")[pattern]


def series_keys(ops: OpKeys, index: MemberIndex, shapes: ShapeTable) -> list[Array]:
    """Return the keys that tell series apart. A *series* is what one `seq` counts along.

    Each function of a communicator has its own count, with a separate one for the copy engine. The
    messages from one rank to another also have their own count.

    The keys are the communicator and the kind of call. If there are any sends or receives, the
    sender's rank and the receiver's rank follow.
    """
    # Number the functions in the order of their names.
    func = np.argsort(np.argsort([func or "" for func in shapes.funcs]))[shapes.func]
    kinds = np.where(shapes.flag("is_p2p"), 0, 1 + 2 * func + shapes.flag("is_copy_engine"))
    kind = kinds.astype(np.int32).take(ops.shape)
    keys: list[Array] = [index.comm.take(ops.member), kind]
    if (is_p2p := kind == 0).any():
        rank, is_send = index.rank.take(ops.member), shapes.is_send.take(ops.shape)
        keys += [
            np.where(is_send, rank, ops.peer) * is_p2p,
            np.where(is_send, ops.peer, rank) * is_p2p,
        ]
    return keys


def _exchanges(
    ops: OpKeys, message: Array, sender: Array, receiver: Array, n_ranks: Array
) -> tuple[Array, Array, Array]:
    """Number the exchanges of sends and receives, and return each operation's.

    NCCL reports all-to-all, Gather and Scatter as one kernel of sends and receives on each rank. An
    *exchange* is a set of kernels that messages connect. Its pattern follows from how many ranks
    send and how many receive. The other two results have a value for each exchange: its pattern,
    and whether each of its ranks has only one kernel in it.
    """
    begins_kernel = groups.begins_run(ops.member, ops.number - ops.position)
    kernel = begins_kernel.cumsum() - 1
    exchange = groups.factorize(groups.components(groups.n_groups(kernel), kernel, message))[kernel]

    def n_distinct(values: Array) -> Array:
        return np.bincount(exchange[groups.first_rows(groups.factorize(exchange, values))])

    of_kernel = exchange[begins_kernel]
    has_one_kernel_per_rank = ~groups.group_any(
        groups.ordinals(of_kernel, ops.member[begins_kernel]) > 0, of_kernel
    )
    n_ranks = groups.group_max(n_ranks, exchange)
    # A kernel's length counts the operations that sampling left out.
    longest = groups.group_max(ops.position, exchange) + 1
    may_span_comm = has_one_kernel_per_rank & (longest >= n_ranks - 1)
    if not may_span_comm.any():
        return exchange, np.full(len(may_span_comm), Pattern.PAIR), has_one_kernel_per_rank
    n_senders, n_receivers = n_distinct(sender), n_distinct(receiver)
    may_span_comm &= np.maximum(n_senders, n_receivers) > 1
    to_self = groups.group_any(sender == receiver, exchange)
    n_messages = np.bincount(groups.group_max(exchange, message))
    # Every rank sends to every other. Either all those messages were seen, or a kernel has more
    # operations than a send and a receive for each other rank.
    is_dense = (n_messages >= n_ranks * (n_ranks - 1)) | (longest > 2 * n_ranks - 2)
    pattern = np.select(
        [~may_span_comm, n_receivers == 1, n_senders == 1, is_dense & ((n_ranks > 2) | to_self)],
        [Pattern.PAIR, Pattern.GATHER, Pattern.SCATTER, Pattern.ALL_TO_ALL],
        Pattern.PAIR,
    )
    return exchange, pattern, has_one_kernel_per_rank


def match_operations(ops: OpKeys, index: MemberIndex, shapes: ShapeTable) -> Matches:
    """Group the operations into messages, collectives and units, as `Matches` describes."""
    keys, seq = series_keys(ops, index, shapes), ops.seq
    if (has_no_seq := seq == UNKNOWN).any():
        seq = np.where(has_no_seq, -1 - np.arange(len(ops)), seq)  # It matches nothing.
    message = groups.factorize(*keys, seq)
    # Without kernel channels, all replays of a CUDA graph have the same `seq`. So they are matched
    # in their order on each rank.
    # A send to self and its receive are on one member, and must not count as repeats.
    side = 2 * message + shapes.is_send.take(ops.shape) if shapes.is_send.any() else message
    repeat = groups.ordinals(side, within=ops.member)
    if repeat.any():
        message = groups.factorize(message, repeat)
    pattern = np.full(len(ops), Pattern.COLLECTIVE, np.uint8)
    rows = np.flatnonzero(shapes.flag("is_p2p").take(ops.shape))
    if len(rows) == 0:
        return Matches(message, message, pattern, message)

    p2p_ops, p2p_message = ops.take(rows), message[rows]
    exchange, patterns, has_one_kernel_per_rank = _exchanges(
        p2p_ops,
        groups.factorize(p2p_message),
        keys[-2][rows],
        keys[-1][rows],
        index.n_ranks[p2p_ops.member],
    )
    pattern[rows] = patterns[exchange]
    first_message = groups.group_min(p2p_message, exchange)[exchange]
    collective, unit = message.copy(), message.copy()
    collective[rows] = np.where(pattern[rows] == Pattern.PAIR, p2p_message, first_message)
    unit[rows] = np.where(has_one_kernel_per_rank[exchange], first_message, p2p_message)
    return Matches(message, groups.factorize(collective), pattern, groups.factorize(unit))
