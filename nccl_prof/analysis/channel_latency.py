"""Works out latency by rank and channel, and by channel over all ranks.

A *size group* is the operations of one communicator, function and size. A channel has three times
in each operation: `took` is its duration, `queued` is the time from the host's call to its start,
and `skew` is the time from the operation's start to its own.

A *worker* is one rank of the job. A channel's time is *suspect* if NCCL's report of it cannot be
trusted. An *accumulator* reads the trace in *windows*, which hold all ranks' operations for a
stretch of the job: `summarise` reduces one window, and `add` takes in the result.
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof.analysis.distribution import Distribution, Values
from nccl_prof.analysis.filters import Condition
from nccl_prof.analysis.group_table import GroupTable
from nccl_prof.analysis.latency import (
    MEDIAN,
    SHARES,
    ChannelLatency,
    latency_columns,
    or_none,
    ratio,
    rounded,
)
from nccl_prof.analysis.size_groups import SizeGroup, SizeGroups, SizeTally
from nccl_prof.pipeline.matching import Pattern
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Columns
from nccl_prof.reader.metadata import TraceMetadata
from nccl_prof.reader.tables import Timing

# These are the quantiles that are reported for each time.
_QUANTILES_OF = {"took": SHARES, "queued": MEDIAN, "skew": MEDIAN}
# A cell is one channel of one worker in one size group. Its key packs those three into one integer.
_CHANNEL_BITS, _WORKER_BITS = 8, 24
_ALL_RANKS = -1
# The product of two numbers below this prime fits in 64 bits.
_PRIME, _MULTIPLIER = 2**31 - 1, 48_271


@dataclass(frozen=True)
class _Summary:
    sizes: list[SizeTally]
    group: Array  # Each cell's size group, among `sizes`.
    counts: Columns  # These are by cell, and their keys lack the size group.
    times: dict[str, Values]


def _medians(values: Array, group: Array) -> Array:
    """Return, for each row, the median of its group, leaving out NaN."""
    order = np.lexsort((values, group))
    sizes, known = groups.group_count(group), np.bincount(group, ~np.isnan(values)).astype(np.int64)
    first, ordered = (sizes.cumsum() - sizes)[group], values[order]
    low, high = first + (known[group] - 1).clip(0) // 2, first + known[group] // 2
    medians: Array = (ordered[low] + ordered[high]) / 2
    return medians


def _fingerprints(window: Window) -> Array:
    """Give each operation a pseudo-random number, which all ranks of a collective share.

    Two channels that have the same sum of these almost surely carried the same operations. Each
    send or receive has a number of its own.
    """
    is_collective = window.pattern == Pattern.COLLECTIVE
    number = np.where(
        is_collective,
        2 * (window.first_collective + window.collective),
        2 * (window.first_op + np.arange(len(window))) + 1,
    )
    # Cubing keeps different sets of numbers from having the same sum.
    scattered = (number * _MULTIPLIER + 1) % _PRIME
    cubed = (scattered * scattered % _PRIME) * scattered % _PRIME
    fingerprints: Array = cubed * window.ops.has_ended  # An unfinished one has no time to compare.
    return fingerprints


class ChannelLatencies:
    """Accumulates the channels of the chosen operations. `by` may split rows by step or region."""

    def __init__(self, only: Condition, by: tuple[str, ...] = ()) -> None:
        self._only, self._sizes = only, SizeGroups(by, only.steps_of)
        self._times = {name: Distribution() for name in _QUANTILES_OF}
        # `n_races` counts the operations in which the channel could have finished last.
        # `operations` sums their fingerprints, so it is equal where the operations are the same.
        names = ("calls", "n_on_host", "n_suspect", "n_races", "n_last", "operations")
        self._counts = GroupTable(["key"], **dict.fromkeys(names, groups.group_sum))

    @property
    def is_exact(self) -> bool:
        return all(times.is_exact for times in self._times.values())

    def summarise(self, window: Window) -> _Summary:
        ops, rows = window.ops, np.arange(len(window))[self._only.rows(window)]
        group, sizes = self._sizes.summarise(window, rows)
        channels, n_channels = window.batch.channels_of(rows), ops.n_channels[rows]

        def of_op(values: Array) -> Array:
            """Repeat each operation's value for each of its channels."""
            return np.repeat(values[rows], n_channels)

        series = groups.factorize(group, window.worker[rows])
        cell = groups.factorize(np.repeat(series, n_channels), channels.channel)
        first = groups.first_rows(cell)
        start_ns, took_ns, is_trusted = channels.start_ns, channels.duration_ns, channels.is_trusted
        has_trusted_start = is_trusted & (start_ns != UNKNOWN)
        skew_ns = start_ns - of_op(ops.start_ns)
        queued_ns = np.maximum(start_ns - of_op(ops.call_ns), 0)
        has_other_channels = (ops.n_channels - ops.n_channels_left_out > 1) & (ops.duration_ns >= 0)
        is_race = has_trusted_start & of_op(has_other_channels)
        flags = {
            "n_on_host": channels.timing == Timing.HOST,
            "n_suspect": channels.timing == Timing.SUSPECT,
            "n_races": is_race,
            "n_last": is_race & (skew_ns + took_ns == of_op(ops.duration_ns)),
        }
        # A distribution leaves out negative values.
        took_ns[~is_trusted] = -1
        queued_ns[~has_trusted_start] = -1
        skew_ns[~has_trusted_start] = -1
        times = {"took": took_ns, "queued": queued_ns, "skew": skew_ns}
        row = channels.row[first]
        counts = {
            "key": window.worker[row] << _CHANNEL_BITS | channels.channel[first],
            "calls": groups.group_count(cell),
            "operations": groups.group_sum(of_op(_fingerprints(window)), cell),
            **{name: groups.group_sum(each, cell) for name, each in flags.items()},
        }
        return _Summary(
            sizes,
            group[np.searchsorted(rows, row)],
            counts,
            {name: self._times[name].summarise(cell, values) for name, values in times.items()},
        )

    def add(self, summary: _Summary) -> None:
        size_key = self._sizes.add(summary.sizes)[summary.group]
        keys = size_key << (_WORKER_BITS + _CHANNEL_BITS) | summary.counts["key"]
        self._counts.add(summary.counts | {"key": keys})
        for name, values in summary.times.items():
            self._times[name].add(values, keys)

    def result(self, metadata: TraceMetadata) -> tuple[list[ChannelLatency], list[ChannelLatency]]:
        """Return the rows by rank and those over all ranks, slowest first in each size group."""
        sizes, group_of_size_key = self._sizes.result(metadata)
        keys, ranks = self._counts.rows()["key"], metadata.index.world_rank
        group = group_of_size_key[keys >> (_WORKER_BITS + _CHANNEL_BITS)]
        worker = (keys >> _CHANNEL_BITS) & (2**_WORKER_BITS - 1)
        channel = keys % 2**_CHANNEL_BITS
        return (
            self._rows(sizes, ranks, group, worker, channel),
            self._rows(sizes, ranks, group, np.full(len(keys), _ALL_RANKS), channel),
        )

    def _rows(
        self, sizes: list[SizeGroup], ranks: list[int], group: Array, worker: Array, channel: Array
    ) -> list[ChannelLatency]:
        """Merge the cells that have the same size group, worker and channel into one row each."""
        cells, row = self._counts.rows(), groups.factorize(group, worker, channel)
        first = groups.first_rows(row)
        group, worker, channel = group[first], worker[first], channel[first]
        counts = {name: groups.group_sum(values, row) for name, values in cells.items()}
        took, queued, skew = (
            self._times[name].quantiles(cells["key"], row, len(first), shares)
            for name, shares in _QUANTILES_OF.items()
        )
        # A mostly suspect channel has too few good times to be compared with the other channels.
        is_typical = 2 * counts["n_suspect"] <= counts["calls"]
        typical_ns = np.where(is_typical, took.quantiles[:, 0], np.nan)
        # Channels that carry different operations differ with no fault, so they are not compared.
        peers = groups.factorize(group, counts["operations"])
        has_no_peer = (groups.group_count(peers)[peers] == 1) & (
            groups.group_count(group)[group] > 1
        )
        peer_ns = np.where(has_no_peer, np.nan, _medians(typical_ns, peers))
        columns = [
            *latency_columns(sizes, group, counts["calls"], counts["n_on_host"], took, queued),
            [None if each == _ALL_RANKS else ranks[each] for each in worker.tolist()],
            channel.tolist(),
            counts["n_suspect"].tolist(),
            rounded(skew.quantiles[:, 0]),
            or_none(ratio(counts["n_last"], counts["n_races"])),
            or_none(ratio(typical_ns, peer_ns) - 1),
        ]
        rows = list(map(ChannelLatency, *columns))
        return [rows[at] for at in np.lexsort((channel, worker, -typical_ns, group)).tolist()]
