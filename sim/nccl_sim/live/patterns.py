"""Generates each rank's input, and checks each output against what NumPy says it must be.

An input repeats one sequence of seeded random values, its *period*. So any rank can work out
another's input, and a check takes one pass. Each operation starts to read the input at its own
offset, its *shift*, so a stale result from an earlier operation cannot pass the check.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from nccl_base.operations import Op
from nccl_sim import _host
from nccl_sim.live import dtypes
from nccl_sim.live.actions import Call
from nccl_sim.live.ring import ALIGNMENT, RankOp
from nccl_sim.model.cost import Array

# Both are prime, so that no usual size or count of calls is a multiple.
_PERIOD_ELEMENTS = 8191
_N_SHIFTS = 509
# A call's shift moves on by this much from one step to the next.
_SHIFTS_PER_STEP = 97
# Data is compared in blocks that fit in the CPU's cache, yet make Python's overhead small.
_BLOCK_BYTES = 256 << 10
_MAX_CACHED_BLOCKS = 64


@dataclass(frozen=True)
class _OutputRange:
    """A range of an operation's output, which must equal the sum of some ranks' inputs."""

    output_offset: int
    world_ranks: tuple[int, ...]
    input_offset: int = 0


def max_shift_bytes(dtype: int) -> int:
    """Return the room that an input needs beyond its size, so that any shift fits."""
    return _N_SHIFTS * ALIGNMENT * _host.DTYPE_BYTES[dtype]


def shift_bytes(call: Call, step: int) -> int:
    """Return where in the input a call starts to read. It is the same on every rank."""
    shift = (step * _SHIFTS_PER_STEP + call.match) % _N_SHIFTS
    return shift * ALIGNMENT * _host.DTYPE_BYTES[call.data_dtype]


def _output_ranges(rank_op: RankOp, world_ranks: Sequence[int]) -> list[_OutputRange]:
    """Define an operation's result, independently of the ring algorithm that computes it."""
    op, n_bytes = rank_op.op, rank_op.n_bytes
    if rank_op.output_bytes == 0:
        return []
    if op is Op.ALL_GATHER:
        return [_OutputRange(rank * n_bytes, (source,)) for rank, source in enumerate(world_ranks)]
    if op is Op.SEND:
        return [_OutputRange(0, (world_ranks[rank_op.rank],))]
    if op in (Op.BROADCAST, Op.RECV):
        return [_OutputRange(0, (world_ranks[rank_op.peer],))]
    if op is Op.REDUCE_SCATTER:
        return [_OutputRange(0, tuple(world_ranks), input_offset=rank_op.rank * n_bytes)]
    return [_OutputRange(0, tuple(world_ranks))]


class Patterns:
    """Knows the input of every rank of a job."""

    def __init__(self, seed: int, n_ranks: int) -> None:
        self._seed = seed
        self._n_ranks = n_ranks
        self._cached_sum = lru_cache(_MAX_CACHED_BLOCKS)(self._repeated_sum)

    def _period(self, dtype: int, world_rank: int) -> Array:
        """Return one period of a rank's input, as uint64, which wraps as narrower integers do.

        For a float, the values are small enough that their sum over all ranks is exact.
        """
        random = np.random.default_rng([self._seed, dtype, world_rank])
        max_sum = dtypes.max_exact_integer(dtype)
        if max_sum is None:
            return random.integers(0, 2**64, _PERIOD_ELEMENTS, np.uint64)
        max_value = max(max_sum // self._n_ranks, 1)
        values = random.integers(0, max_value + 1, _PERIOD_ELEMENTS, np.uint64)
        # If even a 1 from every rank would make the sum inexact, only `max_sum` of the ranks
        # contribute to each element, and the others give 0.
        has_turn = (np.arange(_PERIOD_ELEMENTS) + world_rank) % self._n_ranks < max_sum
        period: Array = values * has_turn
        return period

    def _repeated_sum(self, dtype: int, world_ranks: tuple[int, ...]) -> Array:
        """Return the sum of these ranks' inputs, as bytes.

        Its length is a block of whole periods, plus one period so that a block can start anywhere.
        """
        total = np.stack([self._period(dtype, rank) for rank in world_ranks]).sum(axis=0)
        period = dtypes.encode(total, dtype).view(np.uint8)
        return np.tile(period, _BLOCK_BYTES // len(period) + 1)

    def _blocks(
        self, data: Array, dtype: int, world_ranks: tuple[int, ...], input_offset: int
    ) -> Iterator[tuple[int, Array, Array]]:
        """Yield the offset of each block of `data`, the block, and what the block should hold."""
        repeated = self._cached_sum(dtype, world_ranks)
        period_bytes = _PERIOD_ELEMENTS * _host.DTYPE_BYTES[dtype]
        block_bytes = len(repeated) - period_bytes
        phase = input_offset % period_bytes
        for offset in range(0, len(data), block_bytes):
            block = data[offset : offset + block_bytes]
            yield offset, block, repeated[phase : phase + len(block)]

    def fill(self, data: Array, dtype: int, world_rank: int) -> None:
        """Fill an array of bytes with a rank's input."""
        for _, block, expected in self._blocks(data, dtype, (world_rank,), 0):
            block[:] = expected

    def compare(
        self, output: Array, call: Call, step: int, world_ranks: Sequence[int]
    ) -> Iterator[str | None]:
        """Check a call's output, and yield for each block what is wrong with it, or None."""
        dtype = call.data_dtype
        storage = dtypes.storage_of(dtype)
        for part in _output_ranges(call.rank_op, world_ranks):
            data = output[part.output_offset : part.output_offset + call.rank_op.n_bytes]
            input_offset = part.input_offset + shift_bytes(call, step)
            blocks = self._blocks(data, dtype, part.world_ranks, input_offset)
            for offset, block, expected in blocks:
                if np.array_equal(block, expected):
                    yield None
                    continue
                index = int(np.argmax(block != expected)) // storage.itemsize
                byte = part.output_offset + offset + index * storage.itemsize
                yield (
                    f"byte {byte:,} holds {block.view(storage)[index]}, "
                    f"where NumPy gives {expected.view(storage)[index]}"
                )
