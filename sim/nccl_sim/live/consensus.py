"""Brings all ranks to the same end together, whether the job finishes, fails or hangs."""

import time
from collections.abc import Callable
from enum import IntFlag
from typing import TypeVar

from nccl_base.errors import Error
from nccl_base.units import named_ranks
from nccl_sim.live.loop import MAX_PAUSE_NS
from nccl_sim.live.transport import Transport

_T = TypeVar("_T")

# The time between one exchange of the ranks' statuses and the next.
_STATUS_INTERVAL_NS = 50_000_000


class Status(IntFlag):
    """The status of one rank. The job's status is the bitwise OR over all ranks."""

    FINISHED = 0
    STUCK = 1  # It has waited for other ranks for so long that it counts as hung.
    MOVING = 2
    FAILED = 4


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory. Use smaller operations, or fewer ranks on a host."
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _raise_if_any_failed(transport: Transport, problem: str | None) -> None:
    """Raise the same Error on every rank if any rank has a problem. All ranks must call this."""
    problems = transport.allgather(problem)
    if first := next(filter(None, problems), None):
        ranks = [rank for rank, own in enumerate(problems) if own == first]
        raise Error(first if len(ranks) == transport.size else f"{named_ranks(ranks)}: {first}")


def on_every_rank(transport: Transport, function: Callable[[], _T]) -> _T:
    """Call a function on every rank. If it fails on any rank, all of them raise the same Error."""
    try:
        result = function()
    except Exception as error:
        _raise_if_any_failed(transport, _describe(error))
        raise
    _raise_if_any_failed(transport, None)
    return result


def run_until_all_stop(transport: Transport, turn: Callable[[], Status]) -> Status:
    """Call `turn` until no rank is moving, and return the job's status. Raise if any rank fails.

    Between turns, the ranks combine their statuses with an allreduce that does not block. A rank
    that has failed takes no more turns, but goes on with the allreduces so that the others hear.
    """
    problem = None
    status = Status.MOVING
    poll_job_status: Callable[[], int | None] | None = None
    next_allreduce_ns = 0
    while True:
        if problem is None:
            try:
                status = turn()
            except Exception as error:
                problem, status = _describe(error), Status.FAILED
        else:
            transport.wakeup.wait(MAX_PAUSE_NS)
        if poll_job_status is None:
            if time.monotonic_ns() >= next_allreduce_ns:
                poll_job_status = transport.start_allreduce_or(status)
        elif (bits := poll_job_status()) is not None:
            if bits & Status.FAILED or not bits & Status.MOVING:
                _raise_if_any_failed(transport, problem)
                return Status(bits)
            poll_job_status = None
            next_allreduce_ns = time.monotonic_ns() + _STATUS_INTERVAL_NS
