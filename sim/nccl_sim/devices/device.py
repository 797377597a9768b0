"""Defines the base class of all devices, which checks, queues and runs its part of a task.

A *task* is one run of a kernel, which may be split among devices. The other terms are OpenCL's: an
*item* is a CUDA thread, a *group* is a block, and the *local size* is the shape of a group.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from nccl_base.errors import Error
from nccl_sim.devices.arguments import Argument, Array, Image, Kernel, Memory, Pipe, Shared
from nccl_sim.devices.results import Event, Part
from nccl_sim.devices.work import Extent, Work, choose_local_size, split_into_launches

# Eight warps or four wavefronts: enough to hide latency, and few enough to share a core.
_DEFAULT_GROUP_ITEMS = 256
UNLIMITED = (2**62,) * 3

Launch = tuple[Work, Extent]  # Some work, and the local size to launch it with.


@dataclass(frozen=True)
class Submission:
    """One device's part of a task."""

    kernel: Kernel
    arguments: Sequence[Argument]
    work: Work
    local_size: Extent | None
    after: Sequence[Callable[[], object]]  # Each of these blocks until one dependency is met.
    reads: Sequence[tuple[Memory, Array]]  # What to read back, and the view of its array to fill.
    is_split: bool  # Whether other devices run other parts of the task.
    profile: bool


@dataclass(frozen=True)
class LaunchLimits:
    max_group_items: int
    max_group_shape: Extent  # The items of a group, in each dimension.
    max_grid_shape: Extent  # The groups of a launch, in each dimension.

    def allows_group(self, local_size: Extent) -> bool:
        sides = zip(local_size, self.max_group_shape, strict=False)
        fits_each_side = all(side <= max_side for side, max_side in sides)
        return fits_each_side and math.prod(local_size) <= self.max_group_items


class Device(ABC):
    """A queue on one processor. Its tasks run in order, on a thread of its own.

    `features` may hold "images", "pipes", "shared" (virtual memory) and "atomics" (the host sees
    writes to shared memory while a kernel runs).
    """

    kind: ClassVar[str]

    def __init__(self, name: str, is_gpu: bool, features: set[str]) -> None:
        self.name, self.is_gpu, self.features = name, is_gpu, frozenset(features)
        self._queue = ThreadPoolExecutor(1, f"nccl-sim-{self.kind}")

    def __repr__(self) -> str:
        return f"{self.kind} ({self.name})"

    def shared(self, shape: int | Sequence[int], dtype: DTypeLike) -> Shared:
        """Allocate zeroed memory that the host and this device's kernels both use, with no copy."""
        if "shared" not in self.features:
            raise Error(f"{self} has no shared virtual memory. Use a Buffer.")
        shape = (int(shape),) if isinstance(shape, int | np.integer) else tuple(shape)
        if min(shape, default=1) < 1:
            raise Error(f"{shape} is not a shape for shared memory: each side must be 1 or more.")
        try:
            array, handle = self._allocate_shared(shape, np.dtype(dtype))
        except Exception as error:
            raise Error(f"{self} cannot share an array of {shape}: {error}") from error
        array[...] = 0
        return Shared(array, self, handle)

    def check(self, submission: Submission) -> None:
        """Raise an Error for any mistake that can be seen without running the kernel."""
        if getattr(submission.kernel, self.kind) is None:
            raise Error(
                f"kernel {submission.kernel.name} has nothing for {self}. Give it {self.kind}=."
            )
        for argument in submission.arguments:
            needed = {Image: "images", Pipe: "pipes"}.get(type(argument))
            if needed and needed not in self.features:
                raise Error(f"{self} has no {needed}. Use a Buffer, or another device.")
            if isinstance(argument, Shared) and not self._can_access(argument):
                raise Error(f"{self} cannot reach memory that {argument.device} shared.")

    def submit(self, submission: Submission) -> Future[Part]:
        return self._queue.submit(self._run, submission)

    def drain(self) -> None:
        """Wait until every task that has been submitted has ended."""
        self._queue.submit(lambda: None).result()

    def _checked_local_size(self, submission: Submission, limits: LaunchLimits) -> Extent:
        """Return the task's own local size if it gives one, and otherwise choose one."""
        local = submission.local_size or self._local_size(submission.work.size, limits)
        if not limits.allows_group(local):
            raise Error(
                f"local_size {local} is too large for {submission.kernel.name} on {self}, where a "
                f"group has at most {limits.max_group_items} items, and {limits.max_group_shape} "
                "by dimension."
            )
        return local

    def _run(self, submission: Submission) -> Part:
        """On the queue's thread, wait for the dependencies, run the kernel and read back."""
        for wait in submission.after:
            wait()
        work = submission.work
        try:
            limits = self._limits(submission)
            local = self._checked_local_size(submission, limits)
            launches = list(split_into_launches(work, local, limits.max_grid_shape))
            events = self._execute(submission, launches) if launches else []
        except Error:
            raise
        except Exception as error:
            raise Error(f"kernel {submission.kernel.name} failed on {self}: {error}") from error
        for memory, _ in submission.reads:
            # The host's array is now newer than the other devices' copies. After a split task it is
            # also newer than this device's, which lacks the other parts.
            for device in list(memory.copies):
                if device is not self or submission.is_split:
                    memory.copies.pop(device, None)
        profiled = tuple(events) if submission.profile else None
        return Part(repr(self), work.offset, work.size, local, profiled)

    def _device_copy(self, memory: Memory | Pipe, make: Callable[[Any], Any]) -> Any:
        """Return this device's copy of some memory. The first use calls `make` to upload it."""
        if (copy := memory.copies.get(self)) is None:
            copy = memory.copies[self] = make(memory)
        return copy

    def _local_size(self, size: Extent, limits: LaunchLimits) -> Extent:
        """Choose the shape of a group, for a task that gives none."""
        return choose_local_size(
            size, min(limits.max_group_items, _DEFAULT_GROUP_ITEMS), limits.max_group_shape
        )

    def _can_access(self, shared: Shared) -> bool:
        return shared.device is self

    @abstractmethod
    def _allocate_shared(self, shape: Extent, dtype: np.dtype[Any]) -> tuple[Array, Any]:
        """Return the host's view of new shared memory, and the handle that a kernel takes."""

    @abstractmethod
    def _limits(self, submission: Submission) -> LaunchLimits: ...

    @abstractmethod
    def _execute(self, submission: Submission, launches: list[Launch]) -> list[Event]:
        """Run the launches and the read-backs, wait for them, and return profiling events."""
