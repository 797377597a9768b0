"""Samples the program counters (PCs) of a GPU's warps, and the reasons why they are stalled."""

import threading
from collections import Counter
from ctypes import c_uint64
from dataclasses import dataclass

from nccl_base.errors import Error
from nccl_prof.gpu.library import PcBatch, Service, call_for_table, device_number


@dataclass(frozen=True)
class PcOption:
    """A way of sampling that a device supports."""

    method: str
    unit: str
    min_interval: int
    max_interval: int
    only_powers_of_two: bool
    default_interval: int


@dataclass(frozen=True)
class PcSample:
    """The number of samples at one instruction that had one stall reason."""

    device: int
    function: str
    address: int  # The offset from the function's start.
    reason: str
    count: int


class PcSampling(Service):
    """Samples program counters.

    A process may run only one of these at a time, and cannot sample hardware counters meanwhile. It
    may be started before CUDA is initialised. It then begins on each device as soon as the program
    uses that device.
    """

    def __init__(self) -> None:
        self.n_dropped = 0
        self.n_unnamed = 0  # Samples for which CUPTI gives neither a function nor a stall reason.
        self._counts: Counter[tuple[int, bytes, int, bytes]] = Counter()
        self._counts_lock = threading.Lock()
        super().__init__("pc", PcBatch, self._on_batch)

    @staticmethod
    def options(device: int = 0) -> list[PcOption]:
        """List the ways of sampling that the device supports."""
        rows = call_for_table("pc_options", device_number(device))
        return [
            PcOption(method, unit, int(minimum), int(maximum), powers_of_two == "1", int(default))
            for method, unit, minimum, maximum, powers_of_two, default in rows
        ]

    def configure(
        self,
        device: int = 0,
        *,
        method: str | None = None,
        unit: str | None = None,
        interval: int | None = None,
    ) -> None:
        """Choose how to sample a device. This may be done only once for each device.

        The defaults are those of the first entry in `options(device)`.
        """
        if interval is not None and not (isinstance(interval, int) and 0 < interval < 2**64):
            raise Error(f"{interval!r} is not an interval. Give a whole number above 0.")
        self._perform(
            "configure", device_number(device), method or "", unit or "", c_uint64(interval or 0)
        )

    def _on_batch(self, batch: PcBatch) -> None:
        with self._counts_lock:
            self.n_dropped += batch.n_dropped
            for row in batch.rows[: batch.n_rows] if batch.n_rows else ():
                if row.reason:
                    where = batch.device, row.function, row.address, row.reason
                    self._counts[where] += row.n_samples
                else:
                    self.n_unnamed += row.n_samples

    def flush(self) -> None:
        """Wait until everything that was sampled so far can be read."""
        self._perform("flush")

    def read(self) -> list[PcSample]:
        """Return the samples that have arrived since the last call, the most frequent first."""
        with self._counts_lock:
            counts, self._counts = self._counts, Counter()
        return [
            PcSample(device, function.decode(errors="replace"), address, reason.decode(), count)
            for (device, function, address, reason), count in counts.most_common()
        ]
