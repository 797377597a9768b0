"""Defines what a reader gives in each round: a batch of operations, and how far it has got.

A trace is read in *rounds*, each of which decodes some more bytes of its processes' files. An
operation is *held* until it has *settled*, which means that no later record can change it. Then it
is handed over. A *source* is one recorded process. A *member* is one rank of one communicator. A
*shape* holds what many operations have in common, such as their function and data type.
"""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array, Table
from nccl_prof.reader.metadata import SourceRows
from nccl_prof.reader.shapes import Shape
from nccl_prof.reader.tables import Batch


@dataclass(frozen=True)
class SourceStatus(Table):
    """Says how far reading has got, with a row for each of some processes."""

    source: Array  # The process's number.
    n_unread_bytes: Array
    n_ops: Array  # How many it has handed over in this round.
    has_ended: Array  # All of its operations have been handed over.
    now_ns: Array  # The time up to which it has been read.
    held_ns: Array  # The earliest end of a finished operation that is still held, or HIGHEST.

    @classmethod
    def ended(cls, sources: list[int]) -> "SourceStatus":
        """Return the status of processes that have nothing more to hand over."""
        never = np.full(len(sources), groups.HIGHEST)
        zeros = np.zeros(len(sources), np.int64)
        return cls(np.array(sources, np.int64), zeros, zeros, zeros == 0, never, never)


@dataclass(frozen=True)
class RoundNews:
    """Holds what every MPI rank must learn of one rank's round."""

    status: SourceStatus  # Of the processes that were read.
    shapes: list[Shape]  # Those that are new. A batch numbers shapes in the order of these lists.
    texts: dict[int, str | None] = field(default_factory=dict)
    ended_members: list[int] = field(default_factory=list)  # They will hand over nothing more.
    n_hurried: int = 0  # Operations that were handed over unfinished, because too many were held.


class RoundReader(Protocol):
    """Reads this MPI rank's processes. Every rank makes the same calls."""

    def read(self, n_bytes: Array) -> tuple[list[Batch], RoundNews]:
        """Read about `n_bytes[source]` more bytes of each process, and return what has settled.

        The batches may also have rows for operations that are still held. Their `member` is
        LEFT_OUT.
        """

    def peek(self) -> tuple[list[Batch], RoundNews]:
        """Return the operations that are held, as if the trace ended here. They stay held."""

    def describe(self) -> list[SourceRows]:
        """Return the processes' rows of `TraceMetadata`, before the hosts' clocks are aligned."""
