"""Runs kernels on the host's own cores, as Python functions on NumPy arrays."""

import os
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from nccl_base.units import counted
from nccl_sim.devices.arguments import Array, Memory, Shared
from nccl_sim.devices.device import UNLIMITED, Device, Launch, LaunchLimits, Submission
from nccl_sim.devices.results import Event
from nccl_sim.devices.work import Extent, split_into_launches

_UNIX_OFFSET_NS = time.time_ns() - time.monotonic_ns()


def timer_ns() -> int:
    """Read a monotonic clock that is close to Unix time, as a GPU's timer is."""
    return time.monotonic_ns() + _UNIX_OFFSET_NS


class CpuDevice(Device):
    kind = "cpu"

    def __init__(self, n_threads: int | None = None) -> None:
        self._n_threads = n_threads or len(os.sched_getaffinity(0))
        name = counted(self._n_threads, "thread")
        super().__init__(name, is_gpu=False, features={"images", "shared", "atomics"})
        self._helper_threads = ThreadPoolExecutor(self._n_threads, "nccl-sim-cpu")

    def _allocate_shared(self, shape: Extent, dtype: np.dtype[Any]) -> tuple[Array, Any]:
        return np.empty(shape, dtype), None

    def _can_access(self, shared: Shared) -> bool:
        """Accept any device's shared memory, if the host may use it while kernels run."""
        return isinstance(shared.device, Device) and "atomics" in shared.device.features

    def _limits(self, submission: Submission) -> LaunchLimits:
        return LaunchLimits(UNLIMITED[0], UNLIMITED, UNLIMITED)

    def _local_size(self, size: Extent, limits: LaunchLimits) -> Extent:
        """Make one group for each thread. A group is one call, and NumPy prefers large calls."""
        return (*size[:-1], max((size[-1] + self._n_threads - 1) // self._n_threads, 1))

    def _execute(self, submission: Submission, launches: list[Launch]) -> list[Event]:
        function = submission.kernel.cpu
        assert function is not None
        values = [each.array if isinstance(each, Memory) else each for each in submission.arguments]
        groups = [
            group
            for work, local in launches
            for group, _ in split_into_launches(work, local, (1, 1, 1))
        ]
        n_threads = min(self._n_threads, len(groups))

        def run(thread_index: int) -> None:
            for group in groups[thread_index::n_threads]:
                function(group.slices, *values)

        start_ns = timer_ns()
        others = [
            self._helper_threads.submit(run, thread_index) for thread_index in range(1, n_threads)
        ]
        try:
            run(0)  # The queue's own thread does a part too.
        finally:
            wait(others)
        for other in others:
            other.result()
        return [Event("kernel", start_ns, timer_ns())]
