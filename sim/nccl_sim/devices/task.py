"""A task is a kernel with its arguments and its work. It runs on one device or on several."""

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from nccl_base.errors import Error
from nccl_sim.devices.arguments import (
    Argument,
    Array,
    Buffer,
    Image,
    Kernel,
    Memory,
    Pipe,
    Shared,
    offset_within,
)
from nccl_sim.devices.device import Device, Submission
from nccl_sim.devices.results import Running
from nccl_sim.devices.work import Extent, Work, split

_MAX_DIMENSIONS = 3
# `measure` takes the best of this many runs, because the first one compiles and allocates.
_MEASURED_RUNS = 3
# Our own tasks and the events of threading and OpenCL have `wait`. CUDA's events have
# `synchronize`, and futures have `result`.
_WAIT_METHODS = ("wait", "synchronize", "result")

_Read = tuple[Memory, Array]  # An argument, and the view of its array to read back.


def _checked_extent(name: str, value: int | Sequence[int], minimum: int) -> Extent:
    sides = tuple(value) if isinstance(value, Sequence) else (value,)
    if not 1 <= len(sides) <= _MAX_DIMENSIONS or not all(
        isinstance(side, numbers.Integral) and side >= minimum for side in sides
    ):
        raise Error(
            f"{name} takes one to three whole numbers from {minimum} up, and not {value!r}."
        )
    return tuple(map(int, sides))


def _wait_function(event: Any) -> Callable[[], object]:
    """Return the method that blocks until an event, a future or a running task has ended."""
    for name in _WAIT_METHODS:
        if callable(wait := getattr(event, name, None)):
            return wait  # type: ignore[no-any-return]
    raise Error(f"a task cannot wait for {event!r}. Give a running task, an event or a future.")


def _as_device_list(devices: Device | Sequence[Device]) -> list[Device]:
    listed = list(devices) if isinstance(devices, list | tuple) else [devices]
    if not listed or not all(isinstance(device, Device) for device in listed):
        raise Error(f"{devices!r} is not a device, or a list of them. Get some from find_devices.")
    return listed  # type: ignore[return-value]


def _checked_weights(weights: Sequence[float] | None, n_devices: int) -> Sequence[float]:
    if weights is None:
        return [1] * n_devices
    listed = list(weights) if isinstance(weights, Iterable) else []
    are_numbers = all(isinstance(w, numbers.Real) and 0 <= float(w) < math.inf for w in listed)
    if len(listed) != n_devices or not are_numbers or not any(listed):
        raise Error(
            f"{weights!r} are not weights for {n_devices} devices. Give each a number from 0 up, "
            "or take them from the task's measure()."
        )
    return listed


def _scratch_copy(argument: Any) -> Any:
    """Copy an argument's memory, so that a trial run cannot change the original."""
    if isinstance(argument, Memory):
        return (Image if isinstance(argument, Image) else Buffer)(argument.array.copy())
    return argument


@dataclass(frozen=True, eq=False)
class Task:
    """A task is a kernel, its arguments and its work items. See docs/reference/devices.md.

    A plain array among the arguments is copied to the device on each run, and a Buffer only once.
    """

    kernel: Kernel
    arguments: Sequence[Any]
    size: int | Sequence[int]
    _: KW_ONLY
    offset: int | Sequence[int] | None = None
    local_size: int | Sequence[int] | None = None
    after: Sequence[Any] = ()
    read_back: Sequence[Array | Memory] = ()

    def _checked_work(self) -> tuple[Work, Extent | None]:
        """Return the range of work items, and the local size if one was given."""
        size = _checked_extent("size", self.size, 0)
        offset = (
            (0,) * len(size) if self.offset is None else _checked_extent("offset", self.offset, 0)
        )
        local = (
            None if self.local_size is None else _checked_extent("local_size", self.local_size, 1)
        )
        if not len(size) == len(offset) == len(local or size):
            raise Error("size, offset and local_size must have as many dimensions as each other.")
        if local and any(side % each for side, each in zip(size, local, strict=True)):
            raise Error(f"local_size {local} does not divide size {size}. Leave it to be chosen.")
        return Work(offset, size), local

    def _checked_arguments(self) -> list[Argument]:
        """Return the arguments, with each plain array wrapped in a Buffer for this run only."""
        if not isinstance(self.kernel, Kernel):
            raise Error(f"{self.kernel!r} is not a Kernel. Wrap a function or its source in one.")
        for name in ("arguments", "after", "read_back"):
            if not isinstance(getattr(self, name), list | tuple):
                raise Error(f"a task's {name} must be a list or a tuple.")
        buffers = {id(a): Buffer(a) for a in self.arguments if isinstance(a, np.ndarray)}
        arguments = [buffers.get(id(argument), argument) for argument in self.arguments]
        for number, argument in enumerate(arguments, 1):
            if not isinstance(argument, Argument):
                raise Error(
                    f"argument {number} of {self.kernel.name} is a Python "
                    f"{type(argument).__name__}. Give an array, a Buffer, or a scalar of a set "
                    "width, such as numpy.float32(2)."
                )
        return arguments

    def _checked_reads(self, arguments: list[Argument]) -> list[_Read]:
        """Find the argument that holds each item of `read_back`. Shared memory needs no read."""
        memories = [argument for argument in arguments if isinstance(argument, Memory)]
        reads = []
        for wanted in self.read_back:
            view = wanted.array if isinstance(wanted, Memory) else wanted
            is_contiguous = isinstance(view, np.ndarray) and view.flags.c_contiguous
            owners = [
                m for m in memories if is_contiguous and offset_within(view, m.array) is not None
            ]
            # If several arguments overlap, prefer the one that was named.
            owners.sort(key=lambda memory: (memory is not wanted, memory.array is not view))
            if not owners or not view.flags.writeable:
                raise Error(
                    "read_back takes the task's own arrays, buffers and images, or contiguous "
                    "slices of their arrays. They must be writeable."
                )
            owner = owners[0]
            if isinstance(owner, Image) and view.shape[1:] != owner.array.shape[1:]:
                raise Error("an image is read back in whole rows. Slice only its first axis.")
            if not isinstance(owner, Shared) and view.size:
                reads.append((owner, view))
        return reads

    def _check_split(self, work: Work, arguments: list[Argument], reads: list[_Read]) -> None:
        """Check that the task can be split, so that each device reads back its own rows."""
        if any(isinstance(argument, Pipe) for argument in arguments):
            raise Error("a pipe lives on one device, so a task that has one cannot be split.")
        end = work.offset[-1] + work.size[-1]
        for _, view in reads:
            if view.shape[:1] != (end,):
                raise Error(
                    f"to gather an array of shape {view.shape} from several devices, its first "
                    f"axis must be the work's last dimension, which ends at {end}. Reshape it to "
                    f"({end}, -1), or read back only [:{end}]."
                )

    def run(
        self,
        devices: Device | Sequence[Device],
        *,
        weights: Sequence[float] | None = None,
        profile: bool = False,
    ) -> Running:
        """Submit the task and return at once.

        Several devices share the work's last dimension, equally or by `weights`.
        """
        devices = _as_device_list(devices)
        arguments = self._checked_arguments()
        work, local = self._checked_work()
        reads = self._checked_reads(arguments)
        after = [_wait_function(event) for event in self.after]
        is_split = len(devices) > 1
        if is_split:
            self._check_split(work, arguments, reads)
        parts = split(work, _checked_weights(weights, len(devices)), local[-1] if local else 1)
        submissions = []
        for device, part in zip(devices, parts, strict=True):
            # Of a split task, each device reads back only the rows that it computed.
            rows = part.slices[0]
            own_reads = [(memory, view[rows]) for memory, view in reads] if is_split else reads
            submission = Submission(
                self.kernel, arguments, part, local, after, own_reads, is_split, profile
            )
            device.check(submission)
            submissions.append((device, submission))
        # Nothing is submitted until every device has accepted its part.
        return Running([device.submit(submission) for device, submission in submissions])

    def measure(self, devices: Device | Sequence[Device]) -> list[float]:
        """Time the whole task on each device, and return weights for `run` that add up to 1.

        This blocks. The task runs on copies of the host's arrays, so none of its arguments change.
        """
        arguments = self._checked_arguments()
        if any(isinstance(argument, Pipe) for argument in arguments):
            raise Error("a task with a pipe cannot be measured, as that would use its packets.")
        for event in self.after:
            _wait_function(event)()
        read = [memory for memory, _ in self._checked_reads(arguments)]
        speeds = []
        for device in _as_device_list(devices):
            times_ns = []
            for _ in range(_MEASURED_RUNS):
                copies = {id(argument): _scratch_copy(argument) for argument in arguments}
                trial = replace(
                    self,
                    arguments=[copies[id(argument)] for argument in arguments],
                    after=(),
                    read_back=[copies[id(memory)] for memory in read],
                )
                done = trial.run(device, profile=True).wait()
                times_ns.append((done.kernel_ns or 0) + (done.read_back_ns or 0))
            speeds.append(1 / max(min(times_ns), 1))
        return [speed / sum(speeds) for speed in speeds]
