"""Finds the channels that keep finishing last.

A *lane* here is one channel of one communicator. Its key packs the two into one integer.
A channel's *lag* is how long after the mean of the operation's other channels it ended.

A *chance* is a collective that ran on a lane, and so could have shown a lag there. A *worker* is
one rank of the job, and a *member* is one worker in one communicator.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from nccl_base.units import format_ns, format_ranks
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.filters import Condition
from nccl_prof.analysis.group_table import GroupTable, Sample
from nccl_prof.diagnosis.findings import Finding
from nccl_prof.diagnosis.labels import LabelTable, with_labels
from nccl_prof.diagnosis.slowdown.significance import MIN_EVENTS, is_outlier
from nccl_prof.diagnosis.slowdown.slow_links import NETWORK_HINT
from nccl_prof.pipeline.matching import Pattern
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array, Columns, rows_of
from nccl_prof.reader.member_index import MemberIndex

# A healthy operation's channels end about 1 µs apart.
MIN_CHANNEL_LAG_NS = 10_000
# The lag must also be over this share of the other channels' transfer time.
MIN_CHANNEL_LAG_SHARE = 0.08
# A channel must have lost this much over the whole run.
# With 64 channels on one GPU, the last few are some 15 µs late with no fault.
MIN_CHANNEL_COST_NS = 500_000
# Ranks that end this far apart are taking turns at a GPU, and so are their channels.
_TAKING_TURNS_NS = 300_000
# Where ranks take turns, a lag must be this many times the usual spread of their ends.
_TAKING_TURNS_FACTOR = 3
# A finding names a rank unless another saw the channel lag over this many times as often.
_MAX_COUNT_RATIO = 4
# A channel's number is stored in one byte.
_LANES_PER_COMM = 256
_MILLION = 10**6


def _min_lag_ns(window: Window) -> Array:
    """Return, for each communicator, the lag that taking turns at a GPU could explain."""
    rows = np.flatnonzero((window.pattern == Pattern.COLLECTIVE) & window.is_timed)
    collective, end_ns = groups.factorize(window.collective[rows]), window.end_ns[rows]
    spreads_ns = groups.group_max(end_ns, collective) - groups.group_min(end_ns, collective)
    comm = groups.group_max(window.comm[rows], collective)
    usual_ns = groups.lower_median(spreads_ns, comm, len(window.index.comm_name))
    return np.where(usual_ns > _TAKING_TURNS_NS, _TAKING_TURNS_FACTOR * usual_ns, 0)


def _lags(window: Window, rows: Array) -> Columns:
    """Return each channel of these operations that ended well after the mean of the others."""
    ops = window.ops
    # No channel lags by more than the spread of the ends, so most operations need no closer look.
    rows = rows[window.is_timed[rows] & (ops.end_spread_ns[rows] > MIN_CHANNEL_LAG_NS)]
    transfer_ns = ops.duration_ns - window.waiting_ns.clip(0) if len(rows) else ops.duration_ns
    spread_ns = ops.end_spread_ns[rows]
    channels = window.batch.channels_of(
        rows[spread_ns > MIN_CHANNEL_LAG_SHARE * (transfer_ns[rows] - spread_ns)]
    )
    channels = channels.take(channels.is_trusted)
    row = channels.row
    end_ns = channels.start_ns + channels.duration_ns - ops.start_ns[row]
    n, total_ns = np.bincount(row)[row], groups.group_sum(end_ns, row)[row]
    # This equals the channel's end, less the mean end of the other n - 1 channels.
    lag_ns = np.rint((end_ns * n - total_ns) / np.maximum(n - 1, 1)).astype(np.int64)
    others_ns, comm = transfer_ns[row] - lag_ns, window.comm[row]
    is_late = (lag_ns > MIN_CHANNEL_LAG_NS) & (lag_ns > MIN_CHANNEL_LAG_SHARE * others_ns)
    if is_late.any():
        is_late &= lag_ns > _min_lag_ns(window)[comm]
    lags = {"row": row, "lane": comm * _LANES_PER_COMM + channels.channel, "lag_ns": lag_ns}
    return rows_of(lags | {"others_ns": others_ns}, is_late)


@dataclass(frozen=True)
class ChannelSummary:
    """Holds what one window shows about the channels."""

    chances: Columns  # How many collectives each member ran on each range of channels.
    by_collective: Columns  # A row for each lane that lagged in a collective.
    by_worker: Columns  # How often each lane lagged on each worker.
    labels: Columns  # The job's own labels on the operations that lagged.


class Channels:
    """Counts each lane's lags over all windows, and reports the channels that are outliers."""

    def __init__(self, only: Condition) -> None:
        self._only = only
        # A collective runs on `n_channels` consecutive channels.
        self._chances = GroupTable(["member", "lowest_channel", "n_channels"], n=groups.group_sum)
        self._lanes = GroupTable(["lane"], n=groups.group_sum, lag_ns=groups.group_sum)
        self._by_worker = GroupTable(["lane", "worker"], n=groups.group_sum)
        self._sample = Sample(["lane"], ["start_ns", "lag_ns", "slowdown_ppm"])
        self._labels = LabelTable()

    def summarise(self, window: Window) -> ChannelSummary | None:
        ops = window.ops
        has_several_channels = (window.pattern == Pattern.COLLECTIVE) & (ops.n_channels > 1)
        if len(rows := np.flatnonzero(has_several_channels & self._only.mask(window))) == 0:
            return None
        chances = {
            name: getattr(ops, name)[rows] for name in ("member", "lowest_channel", "n_channels")
        }
        lags = _lags(window, rows)
        row, lane, lag_ns = lags["row"], lags["lane"], lags["lag_ns"]
        slowdown_ppm = (_MILLION * (lag_ns / np.maximum(lags["others_ns"], 1))).astype(np.int64)
        each = groups.factorize(lane, window.collective[row])
        by_collective = {
            "lane": groups.group_min(lane, each),
            "start_ns": groups.group_min(ops.start_ns[row], each),
            "lag_ns": groups.lower_median(lag_ns, each),
            "slowdown_ppm": groups.lower_median(slowdown_ppm, each),
        }
        return ChannelSummary(
            self._chances.reduce(chances | {"n": np.ones(len(rows), np.int64)}),
            by_collective,
            self._by_worker.reduce(
                {"lane": lane, "worker": window.worker[row], "n": np.ones(len(lane), bool)}
            ),
            self._labels.summarise(window, row[groups.first_rows(each)], by_collective["lane"]),
        )

    def add(self, summary: ChannelSummary | None) -> None:
        if summary is not None:
            lane, lag_ns = summary.by_collective["lane"], summary.by_collective["lag_ns"]
            self._chances.add(summary.chances)
            self._lanes.add({"lane": lane, "n": np.ones(len(lane), np.int64), "lag_ns": lag_ns})
            self._sample.add(summary.by_collective)
            self._by_worker.add(summary.by_worker)
            self._labels.add(summary.labels)

    def _counts_by_lane(self, index: MemberIndex) -> tuple[Array, Array, Array]:
        """Return every lane, how many collectives it ran, and in how many it was slow."""
        rows, slow = self._chances.rows(), self._lanes.rows()
        member, n = (np.repeat(rows[name], rows["n_channels"]) for name in ("member", "n"))
        channel = groups.expand_ranges(rows["lowest_channel"], rows["n_channels"]) % _LANES_PER_COMM
        lane = index.comm[member] * _LANES_PER_COMM + channel
        lanes = np.union1d(lane, slow["lane"])
        place = np.searchsorted(lanes, lane)
        first_of_member = groups.first_rows(groups.factorize(place, member))
        n_members = np.bincount(place[first_of_member], minlength=len(lanes))
        n_slow = groups.group_sum(slow["n"], np.searchsorted(lanes, slow["lane"]), len(lanes))
        n_collectives = np.ceil(groups.group_sum(n, place, len(lanes)) / n_members.clip(1))
        return lanes, np.where(n_members > 0, n_collectives, n_slow), n_slow

    def findings(
        self, facts: TraceFacts, run_ns: int, explained: set[tuple[int, int]]
    ) -> list[Finding]:
        """Return the findings. Skip the (communicator, channel) pairs that a slow link explains."""
        if self._lanes.rows()["n"].sum() < MIN_EVENTS:
            return []
        lanes, n_collectives, n_slow = self._counts_by_lane(facts.index)
        comms, channels = np.divmod(lanes, _LANES_PER_COMM)
        of_channel: dict[int, list[int]] = defaultdict(list)
        for comm in np.unique(comms[n_slow >= MIN_EVENTS]).tolist():
            at = np.arange(*np.searchsorted(comms, [comm, comm + 1]))
            is_mostly_slow = 2 * n_slow[at] > n_collectives[at]
            for place in at[is_outlier(n_slow[at], n_collectives[at], is_mostly_slow)]:
                if (comm, int(channels[place])) not in explained:
                    of_channel[int(channels[place])].append(int(place))
        findings = [
            self._finding(
                facts, run_ns, lanes[at], min(n_slow[at].sum() / n_collectives[at].sum(), 1)
            )
            for at in of_channel.values()
        ]
        return [finding for finding in findings if (finding.cost_ns or 0) >= MIN_CHANNEL_COST_NS]

    def _finding(self, facts: TraceFacts, run_ns: int, lanes: Array, share: float) -> Finding:
        """Make the finding for one channel, which is slow in these lanes."""
        lags, workers, totals = (
            rows_of(table.rows(), np.isin(table.rows()["lane"], lanes))
            for table in (self._sample, self._by_worker, self._lanes)
        )
        counts = groups.group_sum(workers["n"], workers["worker"])
        ranks = facts.index.ranks(
            np.flatnonzero(_MAX_COUNT_RATIO * counts >= counts.max()).tolist()
        )
        channel, comms = int(lanes[0] % _LANES_PER_COMM), (lanes // _LANES_PER_COMM).tolist()
        names = [facts.index.comm_name[comm] for comm in comms]
        lag_ns = int(np.median(lags["lag_ns"]))
        slowdown = float(np.median(lags["slowdown_ppm"])) / _MILLION
        # Communicators may run side by side, so this is the most that any one of them lost.
        cost_ns = min(int(totals["lag_ns"].max()), run_ns)
        lacks_network_events = not facts.comms_without_network_events.isdisjoint(comms)
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        finding = Finding(
            "slow_channel",
            ranks,
            channel,
            f"Channel {channel} finishes {format_ns(lag_ns)} ({slowdown:.0%}) after the "
            f'others in {share:.0%} of collectives on "{names[0]}"{others}, '
            f"on rank{'s' if len(ranks) > 1 else ''} {format_ranks(ranks)}.",
            "A channel's ring passes through all of those ranks, so one link on it may be at "
            "fault. "
            + (
                NETWORK_HINT
                if lacks_network_events
                else "NCCL_DEBUG=INFO prints each channel's path."
            ),
            {
                "channel": channel,
                "comms": names,
                "lag_p50_ns": lag_ns,
                "slowdown": slowdown,
                "share_of_collectives": float(share),
                "since_ns": int(lags["start_ns"].min()),
            },
            cost_ns=cost_ns,
            cost_share=cost_ns / run_ns,
        )
        return with_labels(finding, self._labels.labels(lanes, facts), facts)
