"""Samples a GPU's metrics at a steady interval."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nccl_base.display import displayable
from nccl_base.units import parse_bytes, parse_ns
from nccl_prof.gpu.library import (
    MetricBatch,
    SamplerSettings,
    Service,
    call_for_table,
    device_number,
)

MetricList = str | Sequence[str]


@dataclass(frozen=True)
class Metric:
    name: str
    description: str


@displayable
@dataclass(frozen=True)
class Samples:
    """A batch of consecutive samples from one device. Times are on the clock of `time.time_ns`."""

    device: int
    start_ns: NDArray[np.int64]
    end_ns: NDArray[np.int64]
    values: dict[str, NDArray[np.float64]]


def list_metrics(device: int = 0) -> list[Metric]:
    """List every metric that the device has."""
    return [
        Metric(fields[0], " ".join(fields[1:]))
        for fields in call_for_table("metrics", device_number(device))
    ]


def join_metrics(metrics: MetricList) -> str:
    return metrics if isinstance(metrics, str) else ",".join(metrics)


def _clamp_to_uint64(value: int) -> int:
    """Keep ctypes from wrapping a value around, so that the library can reject it."""
    return min(max(value, 0), 2**63)


class Sampler(Service):
    """Samples metrics on one or more devices.

    Each batch goes to `on_samples`, which may be called on several threads at once. If there is no
    `on_samples`, the batches are kept until `read` is called.

    The GPU takes a sample every `interval`, into a buffer of `buffer` bytes. A thread decodes them
    at least every `decode_every`, and at most `samples_per_decode` at a time. One such thread
    serves up to `devices_per_thread` devices.
    """

    def __init__(
        self,
        metrics: MetricList = "default",
        devices: int | Sequence[int] = 0,
        *,
        on_samples: Callable[[Samples], object] | None = None,
        buffer: str | int = "64MB",
        interval: str | float = "500us",
        decode_every: str | float = "100ms",
        samples_per_decode: int = 500,
        devices_per_thread: int = 8,
    ) -> None:
        self.n_overflows = 0  # How often samples were lost because a buffer was full.
        self._unread: list[Samples] = []
        self._on_samples, self._samples_lock = on_samples, threading.Lock()
        settings = SamplerSettings(
            buffer_bytes=parse_bytes(buffer),
            interval_us=parse_ns(interval) // 1000,
            decode_ms=parse_ns(decode_every) // 10**6,
            samples=_clamp_to_uint64(samples_per_decode),
            devices_per_thread=_clamp_to_uint64(devices_per_thread),
        )
        super().__init__("sampler", MetricBatch, self._on_batch, ctypes.byref(settings))
        try:
            for device in devices if isinstance(devices, Sequence) else [devices]:
                self._perform("add", device_number(device), join_metrics(metrics))
        except BaseException:
            self.close()
            raise

    def _on_batch(self, batch: MetricBatch) -> None:
        with self._samples_lock:
            self.n_overflows += batch.n_overflows
        if batch.n_samples == 0:
            return
        # The library owns the batch's memory, so the arrays are copied.
        start_ns, end_ns = np.ctypeslib.as_array(batch.times_ns, (batch.n_samples, 2)).T.copy()
        values = np.ctypeslib.as_array(batch.values, (batch.n_samples, batch.n_metrics)).T.copy()
        names = batch.metrics.decode().split(",")
        samples = Samples(batch.device, start_ns, end_ns, dict(zip(names, values, strict=True)))
        if self._on_samples is not None:
            self._on_samples(samples)
            return
        with self._samples_lock:
            self._unread.append(samples)

    def read(self) -> list[Samples]:
        """Return the batches that have arrived since the last call."""
        with self._samples_lock:
            unread, self._unread = self._unread, []
        return unread
