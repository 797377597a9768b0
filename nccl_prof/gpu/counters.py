"""Splits metrics into groups that can each be collected in one pass, and keeps their totals.

A GPU has only so many hardware counters. A *pass* is one configuration of them, so metrics that do
not fit into one pass cannot be collected at the same time.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from nccl_prof.gpu.library import call_for_table, device_number
from nccl_prof.gpu.sampler import Metric, MetricList, Sampler, Samples, join_metrics, list_metrics

if TYPE_CHECKING:
    from typing_extensions import Self

Handler = Callable[["CounterGroup", Samples], object]


def _is_total(metric: str) -> bool:
    """Tell whether a metric's samples are added up. The others are averaged over time."""
    return metric.endswith(".sum")


class CounterGroup:
    """Metrics that are collected together. Only one of a device's groups can run at a time."""

    def __init__(
        self, device: int, metrics: list[str], on_data: Handler | None, interval: str | float
    ) -> None:
        self.metrics = tuple(metrics)
        self._on_data, self._lock = on_data, threading.Lock()
        self.reset()
        self._sampler = Sampler(metrics, device, on_samples=self._add, interval=interval)

    def _add(self, samples: Samples) -> None:
        lengths_ns = samples.end_ns - samples.start_ns
        with self._lock:
            self._sampled_ns += int(lengths_ns.sum())
            for name, values in samples.values.items():
                weighted = values if _is_total(name) else values * lengths_ns
                self._totals[name] += float(weighted.sum())
        if self._on_data is not None:
            self._on_data(self, samples)

    def start(self) -> None:
        self._sampler.start()

    def stop(self) -> None:
        self._sampler.stop()

    def read(self) -> dict[str, float | None]:
        """Return each metric's value since the last reset, or None if there is no sample yet.

        A name that ends in .sum gets its total, and any other its mean over time. While the group
        is running, its latest samples may not have arrived.
        """
        with self._lock:
            if self._sampled_ns == 0:
                return dict.fromkeys(self.metrics)
            return {
                name: total if _is_total(name) else total / self._sampled_ns
                for name, total in self._totals.items()
            }

    def reset(self) -> None:
        with self._lock:
            self._totals, self._sampled_ns = dict.fromkeys(self.metrics, 0.0), 0


class Counters:
    """Splits a device's metrics into `groups`, each of which is started and read by itself.

    `on_data` is called on another thread whenever a group has a batch of samples.
    """

    def __init__(
        self,
        device: int = 0,
        metrics: MetricList = "default",
        *,
        on_data: Handler | None = None,
        interval: str | float = "500us",
    ) -> None:
        self.device = device_number(device)
        self.groups: list[CounterGroup] = []
        with ExitStack() as stack:
            for names in call_for_table("groups", device, join_metrics(metrics)):
                self.groups.append(CounterGroup(device, names, on_data, interval))
                stack.enter_context(self.groups[-1]._sampler)
            self._open_samplers = stack.pop_all()

    def list_metrics(self) -> list[Metric]:
        """List every metric that the device has."""
        return list_metrics(self.device)

    def close(self) -> None:
        """Stop whichever group is running. The groups can still be read afterwards."""
        self._open_samplers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
