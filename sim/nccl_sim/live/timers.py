"""Finds out whether a device's kernels can read a timer, and how its ticks become nanoseconds.

The *profiling clock* is the one on which OpenCL reports when a kernel started and ended.
"""

import time
from dataclasses import dataclass

import numpy as np

from nccl_sim.devices import Task
from nccl_sim.devices.cpu import timer_ns
from nccl_sim.devices.device import Device
from nccl_sim.live.ring_step import READ_TIMER, SCALE_BITS

# A reading is accurate to about 20 µs, so over this time the rate is accurate to 0.04%. The clock
# fit in the trace's reader removes the rest of the error.
_CALIBRATION_SECONDS = 0.05
_READS_PER_SAMPLE = 5


@dataclass(frozen=True)
class Timer:
    """A linear map from ticks to nanoseconds. By default, a tick is one nanosecond."""

    zero_ticks: int = 0
    zero_ns: int = 0
    scale: int = 1 << SCALE_BITS  # Nanoseconds per tick, in fixed point.


def _read_timer(device: Device) -> tuple[int, int]:
    """Return the device's ticks, and the time on its profiling clock at the same moment.

    The shortest of several kernels is used, because it was delayed least.
    """
    samples = []
    for _ in range(_READS_PER_SAMPLE):
        ticks = np.zeros(1, np.uint64)
        done = Task(READ_TIMER, [ticks], 1, read_back=[ticks]).run(device, profile=True).wait()
        kernel, _ = done.parts[0].events or ()
        samples.append((kernel.end_ns - kernel.start_ns, int(ticks[0]), kernel.end_ns))
    _, n_ticks, end_ns = min(samples)
    return n_ticks, end_ns


def find_timer(device: Device) -> Timer | None:
    """Return the device's timer, or None if its kernels cannot record times for the host to read.

    CUDA and the CPU count in nanoseconds. OpenCL's ticks are calibrated against its profiling
    events.
    """
    if device.kind != "opencl":
        return Timer()
    if "atomics" not in device.features:
        return None
    first_ticks, first_ns = _read_timer(device)
    time.sleep(_CALIBRATION_SECONDS)
    ticks, event_ns = _read_timer(device)
    if ticks <= first_ticks:
        return None
    scale = ((event_ns - first_ns) << SCALE_BITS) // (ticks - first_ticks)
    return Timer(zero_ticks=ticks, zero_ns=timer_ns(), scale=scale)
