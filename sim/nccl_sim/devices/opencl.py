"""Runs kernels on GPUs and CPUs of any maker, through PyOpenCL."""

import threading
import warnings
from functools import cache, cached_property
from typing import Any

import numpy as np

from nccl_base.errors import Error
from nccl_base.extras import require
from nccl_sim.devices.arguments import Argument, Array, Image, Memory, Pipe, Shared, offset_within
from nccl_sim.devices.device import Device, Launch, LaunchLimits, Submission
from nccl_sim.devices.results import Event, EventKind
from nccl_sim.devices.work import Extent

_NO_DRIVER = (
    "OpenCL finds no device. Install your GPU's OpenCL driver, or PoCL for the CPU, as with "
    "`apt install pocl-opencl-icd`."
)
_CHANNEL_ORDERS = {1: "R", 2: "RG", 4: "RGBA"}
_CHANNEL_TYPES = {
    "float32": "FLOAT",
    "float16": "HALF_FLOAT",
    "int8": "SIGNED_INT8",
    "int16": "SIGNED_INT16",
    "int32": "SIGNED_INT32",
    "uint8": "UNSIGNED_INT8",
    "uint16": "UNSIGNED_INT16",
    "uint32": "UNSIGNED_INT32",
}
# OpenCL states no limit on the groups of a launch, but NVIDIA's driver has CUDA's limit.
_MAX_GRID_SHAPE = (2**31 - 1, 65_535, 65_535)

# PyOpenCL's caches of programs and of generated code are not safe across threads.
_build_lock = threading.Lock()


def opencl_devices() -> list[Device]:
    """Return every OpenCL device, GPUs first."""
    cl = require("pyopencl", "[opencl]", "the opencl device")
    platforms = dict.fromkeys(_query_or(cl, cl.get_platforms, []))  # A driver may be listed twice.
    found: list[Device] = []
    for platform in platforms:
        found += [OpenClDevice(cl, each) for each in _query_or(cl, platform.get_devices, [])]
    if not found:
        raise Error(_NO_DRIVER)
    return sorted(found, key=lambda device: not device.is_gpu)


def _query_or(cl: Any, ask: Any, default: Any) -> Any:
    """Ask the driver something, and return `default` if that fails.

    A driver raises an error when it has nothing to list, or when it is too old for the query.
    """
    try:
        return ask()
    except (cl.Error, AttributeError):
        return default


@cache
def _context_of(cl: Any, device: Any) -> Any:
    return cl.Context([device])


@cache
def _program(cl: Any, context: Any, source: str, options: str) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cl.CompilerWarning)  # NVIDIA warns about every kernel.
        return cl.Program(context, source).build(options)


class OpenClDevice(Device):
    kind = "opencl"

    def __init__(self, cl: Any, device: Any) -> None:
        self._cl, self._device = cl, device
        self._version = device.version.split()[1]
        has_opencl_2 = self._version >= "2"
        # SVM is shared virtual memory. If it is fine-grained, the host may use it without mapping.
        svm = _query_or(cl, lambda: device.svm_capabilities, 0) if has_opencl_2 else 0
        svm_bits = cl.device_svm_capabilities
        self._is_fine_grained = bool(svm & svm_bits.FINE_GRAIN_BUFFER)
        has_feature = {
            "images": device.image_support,
            "pipes": has_opencl_2 and _query_or(cl, lambda: device.max_pipe_args, 0) > 0,
            "shared": svm & svm_bits.COARSE_GRAIN_BUFFER,
            "atomics": self._is_fine_grained and svm & svm_bits.ATOMICS,
        }
        super().__init__(
            f"{device.name.strip()}, {device.platform.name.strip()}",
            is_gpu=not device.type & cl.device_type.CPU,
            features={feature for feature, is_there in has_feature.items() if is_there},
        )
        self._kernels: dict[tuple[str, str, str, tuple[bool, ...]], Any] = {}

    @cached_property
    def _context(self) -> Any:
        with _build_lock:
            return _context_of(self._cl, self._device)

    @cached_property
    def _command_queue(self) -> Any:
        profiling = self._cl.command_queue_properties.PROFILING_ENABLE
        return self._cl.CommandQueue(self._context, properties=profiling)

    def _allocate_shared(self, shape: Extent, dtype: np.dtype[Any]) -> tuple[Array, Any]:
        cl, flags = self._cl, self._cl.svm_mem_flags
        grain = flags.SVM_FINE_GRAIN_BUFFER if self._is_fine_grained else 0
        atomics = flags.SVM_ATOMICS if "atomics" in self.features else 0
        array = cl.svm_empty(self._context, flags.READ_WRITE | grain | atomics, shape, dtype)
        handle = _SvmHandle(cl.SVM(array))
        if not self._is_fine_grained:
            self._queue.submit(lambda: handle.give_to_host(self._command_queue)).result()
        return array, handle

    def _kernel(self, submission: Submission) -> Any:
        """Return the compiled kernel. It is built on first use."""
        source, options = submission.kernel.opencl or "", submission.kernel.opencl_options
        if "-cl-std" not in options and any(
            isinstance(each, Pipe) for each in submission.arguments
        ):
            options += " -cl-std=CL3.0" if self._version >= "3" else " -cl-std=CL2.0"
        # NVIDIA's driver refuses a buffer for a parameter that has once had shared memory.
        shared = tuple(isinstance(each, Shared) for each in submission.arguments)
        key = source, options, submission.kernel.name, shared
        if key not in self._kernels:
            context = self._context
            with _build_lock:
                program = _program(self._cl, context, source, options)
                self._kernels[key] = self._cl.Kernel(program, submission.kernel.name)
        return self._kernels[key]

    def _limits(self, submission: Submission) -> LaunchLimits:
        kernel = self._kernel(submission)
        if kernel.num_args != len(submission.arguments):
            raise Error(
                f"kernel {submission.kernel.name} has {kernel.num_args} parameters in OpenCL, "
                f"and the task gives {len(submission.arguments)}."
            )
        query = self._cl.kernel_work_group_info.WORK_GROUP_SIZE
        max_items = kernel.get_work_group_info(query, self._device)
        return LaunchLimits(max_items, tuple(self._device.max_work_item_sizes), _MAX_GRID_SHAPE)

    def _upload(self, memory: Memory | Pipe) -> Any:
        cl, flags = self._cl, self._cl.mem_flags
        if isinstance(memory, Pipe):
            packet_bytes = np.dtype(memory.dtype).itemsize
            access = flags.READ_WRITE | flags.HOST_NO_ACCESS
            return cl.Pipe(self._context, access, packet_bytes, memory.capacity, ())
        copied = flags.READ_WRITE | flags.COPY_HOST_PTR
        if isinstance(memory, Image):
            layout = cl.ImageFormat(
                getattr(cl.channel_order, _CHANNEL_ORDERS[memory.n_channels]),
                getattr(cl.channel_type, _CHANNEL_TYPES[memory.array.dtype.name]),
            )
            extent, pixels = memory.extent, memory.array
            return cl.create_image(self._context, copied, layout, shape=extent, hostbuf=pixels)
        if memory.array.nbytes == 0:  # OpenCL has no empty buffer.
            return cl.Buffer(self._context, flags.READ_WRITE, 1)
        return cl.Buffer(self._context, copied, hostbuf=memory.array)

    def _kernel_argument(self, argument: Argument) -> Any:
        if isinstance(argument, Shared):
            return argument.handle.pointer
        if isinstance(argument, Memory | Pipe):
            return self._device_copy(argument, self._upload)
        return argument

    def _enqueue_read(self, copy: Any, memory: Memory, view: Array) -> Any:
        """Queue a read from the device's `copy` of `memory` into `view`, a part of its array."""
        offset = offset_within(view, memory.array) or 0
        where: dict[str, Any] = {"src_offset": offset}
        if isinstance(memory, Image):
            row_bytes, row_extent = memory.array[0].nbytes, memory.extent[:-1]
            # The view is a range of whole rows, so the origin is 0 in all but the last dimension.
            where = {
                "origin": (0,) * len(row_extent) + (offset // row_bytes,),
                "region": (*row_extent, view.nbytes // row_bytes),
            }
        return self._cl.enqueue_copy(self._command_queue, view, copy, is_blocking=False, **where)

    def _execute(self, submission: Submission, launches: list[Launch]) -> list[Event]:
        kernel, queue = self._kernel(submission), self._command_queue
        on_device = {id(each): self._kernel_argument(each) for each in submission.arguments}
        for index, each in enumerate(submission.arguments):
            kernel.set_arg(index, on_device[id(each)])
        shared = {each.handle for each in submission.arguments if isinstance(each, Shared)}
        coarse = () if self._is_fine_grained else shared
        timed: list[tuple[EventKind, Any]] = []
        for handle in coarse:
            handle.give_to_device(queue)
        try:
            for work, local in launches:
                launch = queue, kernel, work.size, local, work.offset
                timed.append(("kernel", self._cl.enqueue_nd_range_kernel(*launch)))
            for memory, view in submission.reads:
                timed.append(("read_back", self._enqueue_read(on_device[id(memory)], memory, view)))
        finally:
            for handle in coarse:
                handle.give_to_host(queue)
            queue.finish()
        for _, event in timed:
            event.wait()  # Raises if it failed, which `finish` does not.
        return [
            Event(kind, e.profile.start, e.profile.end) for kind, e in timed if submission.profile
        ]


class _SvmHandle:
    """Points to shared virtual memory.

    Coarse-grained memory belongs either to the host or to the device. Between tasks, the host has
    it.
    """

    def __init__(self, pointer: Any) -> None:
        self.pointer = pointer
        self._mapping: Any = None

    def give_to_host(self, queue: Any) -> None:
        self._mapping = self.pointer.map_rw(queue)

    def give_to_device(self, queue: Any) -> None:
        self._mapping.release(queue)
