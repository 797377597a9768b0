"""Holds a task that is running, and the result that it reports at its end."""

import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, Literal

from nccl_sim.devices.work import Extent

EventKind = Literal["kernel", "read_back"]


@dataclass(frozen=True)
class Event:
    """The time that a kernel or a read-back took, on its device's own clock."""

    kind: EventKind
    start_ns: int
    end_ns: int


@dataclass(frozen=True)
class Part:
    """The share of a task that one device ran. Without profiling it has no events or times."""

    device: str
    offset: Extent
    size: Extent
    local_size: Extent
    events: tuple[Event, ...] | None

    def _total_ns(self, kind: EventKind) -> int | None:
        if self.events is None:
            return None
        return sum(event.end_ns - event.start_ns for event in self.events if event.kind == kind)

    @property
    def kernel_ns(self) -> int | None:
        return self._total_ns("kernel")

    @property
    def read_back_ns(self) -> int | None:
        return self._total_ns("read_back")


def _sum_ns(times_ns: list[int | None]) -> int | None:
    return None if None in times_ns else sum(filter(None, times_ns))


@dataclass(frozen=True)
class Finished:
    """The result of a task. Times are summed over the devices, and None without profiling."""

    parts: tuple[Part, ...]  # One for each device, in the order given.

    @property
    def kernel_ns(self) -> int | None:
        return _sum_ns([part.kernel_ns for part in self.parts])

    @property
    def read_back_ns(self) -> int | None:
        return _sum_ns([part.read_back_ns for part in self.parts])


class Running:
    """A task that has been submitted. It can be polled, waited for or awaited.

    It ends only once every part has ended, so no device is still writing when a failure is raised.
    """

    def __init__(self, parts: Sequence[Future[Part]]) -> None:
        self.future: Future[Finished] = Future()
        self.future.set_running_or_notify_cancel()  # A kernel cannot be cancelled.
        self._parts = parts
        self._n_left = len(parts)
        self._lock = threading.Lock()
        for part in parts:
            part.add_done_callback(self._on_part_done)

    def _on_part_done(self, _: Future[Part]) -> None:
        with self._lock:
            self._n_left -= 1
            if self._n_left:
                return
        parts, self._parts = self._parts, ()
        try:
            self.future.set_result(Finished(tuple(part.result() for part in parts)))
        except Exception as error:
            self.future.set_exception(error)

    def done(self) -> bool:
        return self.future.done()

    def wait(self, timeout: float | None = None) -> Finished:
        """Block until the task ends and return its result. `timeout` is in seconds."""
        if not self.done() and not wait([self.future], timeout).done:
            raise TimeoutError(f"the task is still running after {timeout} s")
        return self.future.result()

    def __await__(self) -> Generator[Any, None, Finished]:
        import asyncio

        return asyncio.wrap_future(self.future).__await__()
