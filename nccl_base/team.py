"""Lets the processes that analyse a trace together exchange values: one alone, or MPI ranks.

Every rank runs the same code, and so makes the same calls here in the same order.

If one rank fails, the others must not wait for it for ever. So inside `together`, a rank that fails
sends its error in one last `allgather`. The others receive it at their next exchange, and raise it
too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from nccl_base import mpi
from nccl_base.errors import Error

_T = TypeVar("_T")
OUT_OF_MEMORY = "out of memory. Change --memory-limit, or open only the trace's end with --last."


class ToldElsewhereError(Error):
    """Ends an MPI rank other than 0. Rank 0 has the same error, and prints it."""


class Team:
    """Stands for a single process. `MpiTeam` has the same methods for several."""

    rank = 0
    size = 1

    def allgather(self, value: _T) -> list[_T]:
        """Return every rank's value, in the order of the ranks."""
        return [value]

    def alltoall(self, values: list[_T]) -> list[_T]:
        """Send `values[r]` to each rank r, and return what each rank sent to this one."""
        return values

    def gather(self, value: _T, root: int) -> list[_T]:
        """Return every rank's value on the rank `root`, and an empty list on the others."""
        given = self.alltoall([[value] if rank == root else [] for rank in range(self.size)])
        return [each for values in given for each in values]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make all ranks raise the error if any of them fails inside this block."""
        yield


@dataclass(frozen=True)
class _Failure:
    """Carries the error of a rank that has failed, which sends this in place of its next value."""

    message: str


class _OtherRankError(Exception):
    """Says that another rank failed.

    It is not an `Error`, so that no `except Error` catches it before it reaches `together`.
    """


class MpiTeam(Team):
    """Exchanges values among all the ranks of the MPI job."""

    def __init__(self) -> None:
        world = mpi.world("--mpi")
        from mpi4py.util import pkl5

        # This sends each array from its own memory, and does not first copy it into a pickle.
        self._comm = pkl5.Intracomm(world.Dup())
        self.rank, self.size = self._comm.rank, self._comm.size
        self._is_inside = False

    def allgather(self, value: _T) -> list[_T]:
        values: list[Any] = self._comm.allgather(value)
        for each in values:
            if isinstance(each, _Failure):
                raise _OtherRankError(each.message)
        return values

    def alltoall(self, values: list[_T]) -> list[_T]:
        # A rank that has failed is waiting in `allgather`, so every exchange must begin with one.
        self.allgather(None)
        sent = [None if rank == self.rank else value for rank, value in enumerate(values)]
        received: list[_T] = self._comm.alltoall(sent)
        received[self.rank] = values[self.rank]
        return received

    @contextmanager
    def together(self) -> Iterator[None]:
        if self._is_inside:
            yield
            return
        self._is_inside = True
        kind = ToldElsewhereError if self.rank else Error
        try:
            yield
            self.allgather(None)
        except _OtherRankError as error:
            raise kind(str(error)) from None
        except Exception as error:
            is_expected = isinstance(error, Error | OSError | MemoryError)
            message = str(error) if is_expected else repr(error)
            mine = _Failure(OUT_OF_MEMORY if isinstance(error, MemoryError) else message)
            failures = [each for each in self._comm.allgather(mine) if isinstance(each, _Failure)]
            if not is_expected:
                raise
            raise kind(failures[0].message) from None
        finally:
            self._is_inside = False
