"""Connects ranks that are the processes of an MPI job."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from nccl_base import mpi
from nccl_sim.live.loop import Wakeup, pause_ns
from nccl_sim.live.transport import IsDone
from nccl_sim.model.cost import Array

_T = TypeVar("_T")

# This goes into the error that says that MPI is missing.
_NEEDED_BY = "under a launcher, a live run"


def _poll_until(is_over: Callable[[], object]) -> None:
    """Wait with pauses between polls. MPI's own waits spin, and starve ranks that share a core."""
    began_ns = time.monotonic_ns()
    while not is_over():
        time.sleep(pause_ns(time.monotonic_ns() - began_ns) / 1e9)


class MpiTransport:
    def __init__(self) -> None:
        self._mpi = mpi.library(_NEEDED_BY)
        self._comm = mpi.world(_NEEDED_BY).Dup()
        self.rank: int = self._comm.rank
        self.size: int = self._comm.size
        self.wakeup = Wakeup()
        vendor, version = self._mpi.get_vendor()
        self.library: str | None = f"{vendor} {'.'.join(map(str, version))}"
        # The pending requests by their id, each with its array.
        self._sends: dict[int, tuple[Any, Array]] = {}
        self._receives: dict[int, tuple[Any, Array]] = {}
        self._n_sent = [0] * self.size
        self._n_received = 0

    @staticmethod
    def _track(pending: dict[int, tuple[Any, Array]], request: Any, array: Array) -> IsDone:
        """Keep a request and its array alive until it is done. Returns a function to poll it."""
        pending[id(request)] = request, array

        def is_done() -> bool:
            if id(request) in pending and request.Test():
                del pending[id(request)]
            return id(request) not in pending

        return is_done

    def send(self, data: Array, to: int, tag: int) -> IsDone:
        self._n_sent[to] += 1
        return self._track(self._sends, self._comm.Isend([data, self._mpi.BYTE], to, tag), data)

    def receive(self, buffer: Array, source: int, tag: int) -> IsDone:
        self._n_received += 1
        request = self._comm.Irecv([buffer, self._mpi.BYTE], source, tag)
        return self._track(self._receives, request, buffer)

    def start_allreduce_or(self, bits: int) -> Callable[[], int | None]:
        value_buffer = np.array([bits], np.int32)
        request = self._comm.Iallreduce(self._mpi.IN_PLACE, value_buffer, self._mpi.BOR)
        return lambda: int(value_buffer[0]) if request.Test() else None

    def allgather(self, value: _T) -> list[_T]:
        # Wait for the other ranks with pauses first, since the allgather itself would spin.
        _poll_until(self._comm.Ibarrier().Test)
        values: list[_T] = self._comm.allgather(value)
        return values

    def abandon(self) -> None:
        """Make this rank abort the job when it exits. The others would wait for it for ever."""
        from mpi4py.run import set_abort_status

        set_abort_status(1)

    def _discard_one_message(self) -> None:
        status = self._mpi.Status()
        _poll_until(lambda: self._comm.Iprobe(status=status))
        buffer = np.empty(status.Get_count(self._mpi.BYTE), np.uint8)
        self._comm.Recv([buffer, self._mpi.BYTE], status.source, status.tag)

    def close(self) -> None:
        """Cancel the open receives, and receive and discard every message that is still under way.

        MPI may not be finalized while a message is under way, and a send cannot be cancelled.
        """
        for request, _ in self._receives.values():
            request.Cancel()
            status = self._mpi.Status()
            request.Wait(status)
            if status.Is_cancelled():
                self._n_received -= 1
        n_sent_to_us = sum(n_sent[self.rank] for n_sent in self.allgather(self._n_sent))
        for _ in range(n_sent_to_us - self._n_received):
            self._discard_one_message()
        sends = [request for request, _ in self._sends.values()]
        _poll_until(lambda: self._mpi.Request.Testall(sends))
        self._comm.Free()
