"""Runs kernels on NVIDIA GPUs, through CuPy."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from nccl_base.errors import Error
from nccl_base.extras import CUDA_EXTRAS, require
from nccl_sim.devices.arguments import Argument, Array, Memory, Shared, offset_within
from nccl_sim.devices.device import Device, Launch, LaunchLimits, Submission
from nccl_sim.devices.results import Event, EventKind
from nccl_sim.devices.work import Extent

# Unlike OpenCL, CUDA cannot add an offset to the threads' indexes. So every kernel takes an Item as
# its first parameter, which holds the offset and gives the thread's index in each dimension.
_PRELUDE = """
struct Item {
  long long offset[3];
  __device__ long long operator[](int d) const {
    return offset[d] + (d == 0   ? (long long)blockIdx.x * blockDim.x + threadIdx.x
                        : d == 1 ? (long long)blockIdx.y * blockDim.y + threadIdx.y
                                 : (long long)blockIdx.z * blockDim.z + threadIdx.z);
  }
};
__device__ inline unsigned long long timer_ns() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
#line 1
"""
_ITEM = np.dtype([("offset", np.int64, 3)])
# An event on an idle stream gets its timestamp at once, so it would time Python's launching too.
# The gate kernel holds the stream until everything is queued. It gives up after 5 ms, because
# loading another kernel may need an idle GPU.
_GATE = """
extern "C" __global__ void gate(volatile unsigned long long* opened, unsigned long long ticket) {
  for (unsigned long long began = timer_ns(); *opened < ticket && timer_ns() - began < 5000000;) {}
}"""
# CUDA gives the time between two events as float32 milliseconds, which are accurate to 0.1 µs up to
# this length. So times are measured from a recent event, the epoch, which is then replaced.
_MAX_EPOCH_NS = 10**9
_MAX_GROUP_SHAPE = (1024, 1024, 64)
_MAX_GRID_SHAPE = (2**31 - 1, 65_535, 65_535)

_Timed = tuple[EventKind, Any, Any]  # A kind of work, and the CUDA events before and after it.


def cuda_devices() -> list[Device]:
    cupy = require("cupy", CUDA_EXTRAS, "the cuda device")
    try:
        return [CudaDevice(cupy, number) for number in range(cupy.cuda.runtime.getDeviceCount())]
    except RuntimeError as error:
        raise Error(f"CUDA finds no GPU ({error}). The cpu device needs none.") from None


@cache
def _n_parameters(source: str, name: str) -> int | None:
    """Count a kernel's parameters in its source, or return None if that is not plain to see.

    CUDA does not check the number of arguments, and would read garbage for a missing one.
    """
    without_comments = re.sub(r"//[^\n]*|/\*.*?\*/", "", source, flags=re.DOTALL)
    found = re.findall(rf"__global__\s+void\s+{re.escape(name)}\s*\(([^()<#]*)\)", without_comments)
    return found[0].count(",") + 1 if len(found) == 1 else None


def _padded(extent: Extent, filler: int) -> Extent:
    """Pad an extent to three dimensions."""
    return (*extent, filler, filler)[:3]


class CudaDevice(Device):
    kind = "cuda"

    def __init__(self, cupy: Any, number: int) -> None:
        name = cupy.cuda.runtime.getDeviceProperties(number)["name"].decode()
        super().__init__(name, is_gpu=True, features={"shared", "atomics"})
        self._cupy, self._gpu = cupy, cupy.cuda.Device(number)
        self._kernels: dict[tuple[str, str], Any] = {}
        self._epoch: Any = None
        self._epoch_ns = 0

    def make_current(self) -> None:
        """Make this the calling thread's GPU. That is how a plugin learns a communicator's GPU."""
        self._gpu.use()
        self._cupy.cuda.runtime.free(0)  # This makes CUDA create the context.

    @cached_property
    def _stream(self) -> Any:
        return self._cupy.cuda.Stream(non_blocking=True)

    @cached_property
    def _gate_counter(self) -> Shared:
        return self.shared(1, np.uint64)

    def _allocate_shared(self, shape: Extent, dtype: np.dtype[Any]) -> tuple[Array, Any]:
        with self._gpu:
            pinned = self._cupy.cuda.alloc_pinned_memory(math.prod(shape) * dtype.itemsize)
        # Under unified addressing a GPU reaches pinned memory at the host's own address.
        return np.frombuffer(pinned, dtype, math.prod(shape)).reshape(shape), np.uint64(pinned.ptr)

    def _compiled(self, source: str, name: str) -> Any:
        """Return a compiled kernel, and the most threads that one of its blocks may have."""
        if (source, name) not in self._kernels:
            self._gpu.use()
            kernel = self._cupy.RawKernel(_PRELUDE + source, name)
            self._kernels[source, name] = kernel, kernel.max_threads_per_block
        return self._kernels[source, name]

    def check(self, submission: Submission) -> None:
        super().check(submission)
        n_parameters = _n_parameters(submission.kernel.cuda, submission.kernel.name)
        if n_parameters not in (None, len(submission.arguments) + 1):
            raise Error(
                f"kernel {submission.kernel.name} has {n_parameters} parameters in CUDA, and needs "
                f"{len(submission.arguments) + 1}: an Item, and then the task's arguments."
            )

    def _limits(self, submission: Submission) -> LaunchLimits:
        _, max_items = self._compiled(submission.kernel.cuda or "", submission.kernel.name)
        return LaunchLimits(max_items, _MAX_GROUP_SHAPE, _MAX_GRID_SHAPE)

    def _upload(self, memory: Memory) -> Any:
        copy = self._cupy.cuda.alloc(max(memory.array.nbytes, 1))
        copy.copy_from_host_async(memory.array.ctypes.data, memory.array.nbytes, self._stream)
        return copy

    def _kernel_argument(self, argument: Argument) -> Any:
        if isinstance(argument, Shared):
            return argument.handle
        return (
            self._device_copy(argument, self._upload) if isinstance(argument, Memory) else argument
        )

    @contextmanager
    def _hold_stream(self) -> Iterator[None]:
        """Keep the stream from running what is queued within the block, until the block ends."""
        opened = self._gate_counter
        ticket = opened.array[0] + np.uint64(1)
        gate, _ = self._compiled(_GATE, "gate")
        gate((1,), (1,), (opened.handle, ticket))
        try:
            yield
        finally:
            opened.array[0] = ticket

    def _timed(self, kind: EventKind, enqueue: Callable[[], object], profile: bool) -> _Timed:
        """Call `enqueue`, and with `profile`, record a CUDA event before it and one after it."""
        start = self._stream.record(self._cupy.cuda.Event()) if profile else None
        enqueue()
        end = self._stream.record(self._cupy.cuda.Event()) if profile else None
        return kind, start, end

    def _event_ns(self, event: Any) -> int:
        """Return a CUDA event's time, counted from the first event that this device timed."""
        self._epoch = self._epoch or event
        since_ns: int = round(self._cupy.cuda.get_elapsed_time(self._epoch, event) * 1e6)
        event_ns = self._epoch_ns + since_ns
        if since_ns > _MAX_EPOCH_NS:
            self._epoch, self._epoch_ns = event, event_ns
        return event_ns

    def _execute(self, submission: Submission, launches: list[Launch]) -> list[Event]:
        kernel, _ = self._compiled(submission.kernel.cuda or "", submission.kernel.name)
        timed = []
        with self._gpu, self._stream:
            on_device = {id(each): self._kernel_argument(each) for each in submission.arguments}
            values = [on_device[id(each)] for each in submission.arguments]
            values = [np.uint64(each.ptr) if hasattr(each, "ptr") else each for each in values]
            with self._hold_stream() if submission.profile else nullcontext():
                for work, local in launches:
                    grid = tuple(n // each for n, each in zip(work.size, local, strict=True))
                    item = np.array([(_padded(work.offset, 0),)], _ITEM)
                    launch = partial(kernel, grid, local, (item, *values))
                    timed.append(self._timed("kernel", launch, submission.profile))
            for memory, view in submission.reads:
                source = on_device[id(memory)] + offset_within(view, memory.array)
                read = partial(source.copy_to_host_async, view.ctypes.data, view.nbytes)
                timed.append(
                    self._timed("read_back", partial(read, self._stream), submission.profile)
                )
            self._stream.synchronize()
            return [
                Event(kind, self._event_ns(start), self._event_ns(end))
                for kind, start, end in timed
                if submission.profile
            ]
