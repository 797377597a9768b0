"""The ring algorithms: what one rank does on one channel of an operation.

An operation's data is split among its channels. On each channel a rank makes a list of moves on its
device. Between one move and the next comes a hop, in which data may travel to the next rank.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from nccl_base.operations import Op

# Data is split at multiples of this many bytes, so that a GPU can copy whole vectors.
ALIGNMENT = 16


class _Span(NamedTuple):
    offset: int
    n_bytes: int


@dataclass(frozen=True)
class Move:
    """A copy or a sum on the device. Offsets are in bytes.

    It reads what was received, or the input, or adds the two. It writes the result to the output,
    or to the message that is sent next, or to both.
    """

    n_bytes: int = 0
    receives: bool = False
    input_offset: int | None = None
    output_offset: int | None = None
    sends: bool = False


@dataclass(frozen=True)
class RankOp:
    """One operation, as one of its ranks sees it."""

    op: Op
    rank: int
    n_ranks: int
    n_bytes: int  # As in NCCL's `count`. For AllGather and ReduceScatter it is one rank's slice.
    peer: int  # The peer of a send or a receive, or the root of a Broadcast or a Reduce.

    @property
    def input_bytes(self) -> int:
        return self.n_bytes * (self.n_ranks if self.op is Op.REDUCE_SCATTER else 1)

    @property
    def output_bytes(self) -> int:
        if self.op is Op.REDUCE and self.rank != self.peer:
            return 0
        return self.n_bytes * (self.n_ranks if self.op is Op.ALL_GATHER else 1)

    def neighbour(self, is_send: bool) -> int:
        """Return the rank that this one sends to, or receives from."""
        return self.peer if self.op.is_p2p else (self.rank + (1 if is_send else -1)) % self.n_ranks


def aligned(n_bytes: int) -> int:
    """Round up to a multiple of ALIGNMENT."""
    return (n_bytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def _split(span: _Span, n_parts: int) -> list[_Span]:
    """Split a span into aligned parts of nearly equal size. If it is small, some are empty."""
    n_units = aligned(span.n_bytes) // ALIGNMENT
    edges = [
        min(n_units * part // n_parts * ALIGNMENT, span.n_bytes) for part in range(n_parts + 1)
    ]
    return [_Span(span.offset + begin, end - begin) for begin, end in pairwise(edges)]


def _reduce_scatter_moves(
    chunks: list[_Span], rank: int, output_offset: int, sends_result: bool
) -> list[Move]:
    """Sum each chunk once round the ring, so that chunk n ends up at rank n.

    The last move writes this rank's sum at `output_offset`. With `sends_result`, it also sends it
    on.
    """
    n_ranks = len(chunks)
    moves = []
    for hop in range(n_ranks):
        chunk = chunks[(rank - 1 - hop) % n_ranks]
        is_last = hop == n_ranks - 1
        moves.append(
            Move(
                chunk.n_bytes,
                receives=hop > 0,
                input_offset=chunk.offset,
                output_offset=output_offset if is_last else None,
                sends=sends_result or not is_last,
            )
        )
    return moves


def _allgather_moves(chunks: list[_Span], rank: int) -> list[Move]:
    """Store and forward the other ranks' chunks. An earlier move has sent this rank's own."""
    n_ranks = len(chunks)
    arriving = [chunks[(rank - hop) % n_ranks] for hop in range(1, n_ranks)]
    return [
        Move(chunk.n_bytes, receives=True, output_offset=chunk.offset, sends=hop < n_ranks - 1)
        for hop, chunk in enumerate(arriving, 1)
    ]


def _channel_moves(rank_op: RankOp, span: _Span) -> list[Move]:
    """Return the rank's moves on the channel that carries this span of the data."""
    op, rank, n_ranks = rank_op.op, rank_op.rank, rank_op.n_ranks
    offset, n_bytes = span
    # In an AllGather or a ReduceScatter, the channel has the same span of each rank's slice.
    slices = [_Span(other * rank_op.n_bytes + offset, n_bytes) for other in range(n_ranks)]
    if op is Op.ALL_REDUCE:
        chunks = _split(span, n_ranks)
        summing = _reduce_scatter_moves(chunks, rank, chunks[rank].offset, sends_result=True)
        return summing + _allgather_moves(chunks, rank)
    if op is Op.REDUCE_SCATTER:
        return _reduce_scatter_moves(slices, rank, offset, sends_result=False)
    if op is Op.ALL_GATHER:
        own = Move(n_bytes, input_offset=offset, output_offset=slices[rank].offset, sends=True)
        return [own, *_allgather_moves(slices, rank)]
    hops_from_root = (rank - rank_op.peer) % n_ranks
    is_root = hops_from_root == 0
    if op is Op.REDUCE:
        # The sum starts at the rank after the root, and goes round the ring to the root.
        return [
            Move(
                n_bytes,
                receives=hops_from_root != 1,
                input_offset=offset,
                output_offset=offset if is_root else None,
                sends=not is_root,
            )
        ]
    if op is Op.SEND or (op is Op.BROADCAST and is_root):
        # A sender keeps a copy, so it has as much to check as its receiver and is done no sooner.
        return [Move(n_bytes, input_offset=offset, output_offset=offset, sends=True)]
    forwards = op is Op.BROADCAST and hops_from_root < n_ranks - 1
    return [Move(n_bytes, receives=True, output_offset=offset, sends=forwards)]


def moves_by_channel(rank_op: RankOp, n_channels: int) -> list[list[Move]]:
    """Return each channel's moves.

    Empty moves are added so that the first never receives and the last never sends. An operation
    then begins and ends with a kernel, which writes its times to the ring buffers from which they
    are reported to the plugin.
    """
    by_channel = []
    for span in _split(_Span(0, rank_op.n_bytes), n_channels):
        moves = _channel_moves(rank_op, span)
        if moves[0].receives:
            moves.insert(0, Move())
        if moves[-1].sends:
            moves.append(Move())
        by_channel.append(moves)
    return by_channel
