"""Runs a rank's host and its streams as coroutines on one thread, which alone calls MPI.

A coroutine is a generator that yields what it waits for. asyncio is not used, because it cannot
sleep for less than a millisecond.
"""

import threading
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from nccl_sim.devices.results import Finished, Running
from nccl_sim.engine.program import NEVER

_T = TypeVar("_T")

# MPI makes progress only while it is polled. Its own waits spin, which starves ranks that share a
# core. So the loop polls, and pauses for a fraction of the time for which nothing has happened.
MIN_PAUSE_NS = 10_000
MAX_PAUSE_NS = 500_000
_IDLE_TIME_PER_PAUSE = 8  # A pause is the idle time divided by this.
# If a poll takes this long, MPI was copying a large message, and more of it is about to come.
_MIN_COPY_NS = 100_000


@dataclass(frozen=True)
class Wait:
    """A condition that a coroutine waits for."""

    is_over: Callable[[], object]
    # A bounded wait ends whatever the other ranks do, so it cannot be part of a hang.
    is_bounded: bool = False
    due_ns: int = NEVER  # When it will be over, if that is known.


Coroutine = Generator[Wait, None, _T]

FOREVER = Wait(lambda: False)
NEXT_TURN = Wait(lambda: True)


def sleep(time_ns: int) -> Coroutine[None]:
    if time_ns >= NEVER:
        yield FOREVER
    elif time_ns > 0:
        due_ns = time.monotonic_ns() + time_ns
        yield Wait(lambda: time.monotonic_ns() >= due_ns, is_bounded=True, due_ns=due_ns)


def wait_until(is_over: Callable[[], object]) -> Coroutine[None]:
    if not is_over():
        yield Wait(is_over)


def pause_ns(idle_ns: int) -> int:
    """Return how long to pause before the next poll, when nothing has happened for `idle_ns`."""
    return min(max(idle_ns // _IDLE_TIME_PER_PAUSE, MIN_PAUSE_NS), MAX_PAUSE_NS)


class Wakeup:
    """Lets any thread end a rank's pause early."""

    def __init__(self) -> None:
        # Not a SimpleQueue, whose `get` waits for ever if a short timeout runs out inside it.
        self._event = threading.Event()

    def notify(self) -> None:
        self._event.set()

    def wait(self, timeout_ns: int) -> None:
        self._event.wait(max(timeout_ns, 0) / 1e9)
        self._event.clear()


class Loop:
    """An event loop that polls what each of its coroutines is waiting for."""

    def __init__(self, wakeup: Wakeup) -> None:
        self._wakeup = wakeup
        self._waits: dict[Coroutine[Any], Wait] = {}
        self._last_resume_ns = time.monotonic_ns()
        self._last_busy_ns = self._last_resume_ns  # A bounded wait also counts as being busy.

    def start(self, coroutine: Coroutine[Any]) -> None:
        self._waits[coroutine] = NEXT_TURN

    def run_concurrently(self, coroutines: Iterable[Coroutine[None]]) -> Coroutine[None]:
        """Run one or more coroutines at once, and end when all of them have ended."""
        first, *others = coroutines
        for coroutine in others:
            self.start(coroutine)
        yield from first
        yield from wait_until(lambda: not any(other in self._waits for other in others))

    def wait_for_task(self, running: Running) -> Coroutine[Finished]:
        """Wait for a task on the device, and return its result. Its end wakes the loop at once."""
        running.future.add_done_callback(lambda _: self._wakeup.notify())
        yield Wait(running.done, is_bounded=True)
        return running.wait()

    @property
    def stuck_ns(self) -> int:
        """Return for how long every coroutine has been waiting for other ranks."""
        return time.monotonic_ns() - self._last_busy_ns

    def turn(self) -> None:
        """Resume each coroutine whose wait is over. If there is none, pause briefly."""
        began_ns = time.monotonic_ns()
        has_resumed = False
        for coroutine, wait in list(self._waits.items()):
            if wait.is_over():
                has_resumed = True
                try:
                    self._waits[coroutine] = next(coroutine)
                except StopIteration:
                    del self._waits[coroutine]
        now_ns = time.monotonic_ns()
        waits = self._waits.values()
        if has_resumed or any(wait.is_bounded for wait in waits):
            self._last_busy_ns = now_ns
        if has_resumed:
            self._last_resume_ns = now_ns
        else:
            is_copying = now_ns - began_ns > _MIN_COPY_NS
            idle_ns = 0 if is_copying else now_ns - self._last_resume_ns
            due_ns = min((wait.due_ns for wait in waits), default=NEVER)
            self._wakeup.wait(min(pause_ns(idle_ns), due_ns - now_ns))
