"""Finds the links on which a sender keeps waiting for the network.

A *link* goes from one worker (a rank of the job) to another. A *step* here is one of the chunks in
which NCCL's proxy sends data, and not a training step. A *turn* is all that one link sends in one
collective. Turns are counted instead of sends, because a link's channels are slow together.
"""

from dataclasses import dataclass, replace

import numpy as np

from nccl_base.units import format_ns, format_ranks
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.filters import Condition
from nccl_prof.analysis.group_table import GroupTable, Sample
from nccl_prof.diagnosis.findings import Action, Finding
from nccl_prof.diagnosis.labels import LabelTable, with_labels
from nccl_prof.diagnosis.slowdown.link_blame import blame_hosts, link_number
from nccl_prof.diagnosis.slowdown.significance import MIN_EVENTS, is_outlier
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Columns, rows_of
from nccl_prof.reader.member_index import MemberIndex

# A send is slow if its wait for one step is over this threshold:
# MIN_LINK_FACTOR × the usual wait + TIMES_LINK_SCATTER × the usual scatter + MIN_LINK_EXTRA_NS.
# The scatter is the median distance of a link's waits from their median.
MIN_LINK_FACTOR = 1.3
TIMES_LINK_SCATTER = 6
MIN_LINK_EXTRA_NS = 5_000
# Waits are counted at each of these multiples of the threshold. Otherwise a busy host's many short
# hiccups would hide a link that is far slower.
TIMES_THRESHOLD = (1, 4, 16, 64)
NETWORK_HINT = (
    "To see which link, if any, is slow, set NCCL_PROF_EVENTS=net, or create a file named "
    "network-events in a running job's folder."
)

# A congested switch may slow most of a job's links. So where a quarter of the links, and at least
# this many, are this many times faster than the median link, they set the usual wait.
_MIN_FAST_LINKS = 4
_FAST_LINKS_FACTOR = 2
# However many links are slow, one is reported if it is slow in this share of its turns, and enough
# other links are fast in this share of theirs.
_STEADY_SHARE = 0.9
# If transfers were recorded for under this share of the run, a finding says what its cost covers.
_MOSTLY_WATCHED_SHARE = 0.5
_MAX_NAMED_HOSTS = 16
# Each of these columns counts the turns in which most sends were over a multiple of the threshold.
_N_OVER_COLUMNS = [f"n_over_{times}" for times in TIMES_THRESHOLD]
_SLOW_SEND_COLUMNS = [
    "worker",
    "to_worker",
    "comm",
    "collective",
    "channel",
    "size",
    "start_ns",
    "wait_ns",
    "usual_ns",
    "extra_ns",
]


def _timed_sends(window: Window, only: Condition) -> Columns:
    """Return the chosen operations' finished sends, each with its mean wait for one step."""
    index, sends = window.index, window.details["transfers"]
    is_usable = (sends["is_send"] == 1) & (sends["steps_done"] > 0) & (sends["bytes"] > 0)
    is_usable &= (sends["net_wait_ns"] != UNKNOWN) & (sends["end_ns"] != UNKNOWN)
    # An unknown row or member is -1, which selects the appended value.
    sends = rows_of(sends, is_usable & np.append(only.mask(window), False)[sends["row"]])
    to_worker = np.append(index.worker, -1)[index.member_at(sends["comm"], sends["peer"])]
    return sends | {
        "to_worker": to_worker,
        "link": link_number(index, sends["worker"], to_worker),
        "collective": window.collective[sends["row"]],
        "wait_ns": sends["net_wait_ns"] // sends["steps_done"],
        # Steps are alike if their sizes are within half a power of two.
        "size": np.rint(2 * np.log2(sends["bytes"] / sends["steps_done"])).astype(np.int64),
    }


def _usual_wait_ns(link_median_ns: Array, size: Array) -> Array:
    """Return the usual wait for each size, from a median for each size and link."""
    median_ns = groups.lower_median(link_median_ns, size)
    is_fast = _FAST_LINKS_FACTOR * link_median_ns < median_ns[size]
    n_fast, n_links = groups.group_sum(is_fast, size), groups.group_count(size)
    fast_ns = groups.lower_median(link_median_ns[is_fast], size[is_fast], len(median_ns))
    return np.where(n_fast >= np.maximum(n_links / 4, _MIN_FAST_LINKS), fast_ns, median_ns)


def _is_slow_beside_fast_links(n_slow: Array, n_turns: Array) -> Array:
    """Mark the links that are steadily slow, however many they are, if enough others are not."""
    n_fast_links = int((n_slow <= (1 - _STEADY_SHARE) * n_turns).sum())
    is_steady: Array = (n_slow >= _STEADY_SHARE * n_turns) & (n_slow >= MIN_EVENTS)
    return is_steady & (n_fast_links >= max(len(n_turns) / 4, _MIN_FAST_LINKS))


def _thresholds_ns(sends: Columns, link: Array) -> tuple[Array, Array]:
    """Return the wait above which each send is slow, and the usual wait for its size."""
    size = groups.factorize(sends["size"])
    size_and_link = groups.factorize(size, link)
    link_median_ns = groups.lower_median(sends["wait_ns"], size_and_link)
    usual_ns = _usual_wait_ns(link_median_ns, groups.group_max(size, size_and_link))[size]
    # Scatter is measured around each link's own median, so a steadily slow link adds none.
    scatter_ns = groups.lower_median(
        np.abs(sends["wait_ns"] - link_median_ns[size_and_link]), size_and_link
    )
    usual_scatter_ns = groups.lower_median(scatter_ns, groups.group_max(size, size_and_link))[size]
    noise_ns = TIMES_LINK_SCATTER * usual_scatter_ns + MIN_LINK_EXTRA_NS
    return MIN_LINK_FACTOR * usual_ns + noise_ns, usual_ns


def _cost_ns(sends: Columns) -> int:
    """Return the most that one communicator lost. Communicators may run side by side."""
    collective = groups.factorize(sends["collective"])
    extra_ns = groups.lower_median(sends["extra_ns"], collective)
    return int(groups.group_sum(extra_ns, groups.group_max(sends["comm"], collective)).max())


@dataclass(frozen=True)
class LinkSummary:
    """Holds what one window shows about the links."""

    turns: Columns  # By link: the counts of its turns, and of those that were slow.
    carried: Columns  # The communicators and channels that each link carries.
    slow: Columns  # A row for each slow send.
    labels: Columns  # The job's own labels on the slow operations.
    first_ns: int  # The sends lie between these two times.
    last_ns: int


class Links:
    """Counts each link's slow turns over all windows, and reports the links that are outliers."""

    def __init__(self, only: Condition) -> None:
        self._only = only
        counts = dict.fromkeys(["n_turns", "n_slow_sends", *_N_OVER_COLUMNS], groups.group_sum)
        self._turns = GroupTable(["link"], **counts)
        self._carried = GroupTable(["link", "comm", "channel"])
        self._slow, self._labels = Sample(["link"], _SLOW_SEND_COLUMNS), LabelTable()
        self._first_ns, self._last_ns = groups.HIGHEST, groups.LOWEST

    @property
    def watched_ns(self) -> int:
        """Return the time from the first send to the last. Network events may be on only then."""
        return max(self._last_ns - self._first_ns, 0)

    def summarise(self, window: Window) -> LinkSummary | None:
        if "transfers" not in window.details:
            return None
        sends = _timed_sends(window, self._only)
        link = groups.factorize(sends["link"])
        threshold_ns, sends["usual_ns"] = _thresholds_ns(sends, link)
        turn = groups.factorize(link, sends["collective"])
        n_sends = groups.group_count(turn)
        n_over = [
            groups.group_sum(sends["wait_ns"] > t * threshold_ns, turn) for t in TIMES_THRESHOLD
        ]
        turns = {name: 2 * n > n_sends for name, n in zip(_N_OVER_COLUMNS, n_over, strict=True)}
        turns |= {"link": groups.group_max(sends["link"], turn), "n_turns": n_sends > 0}

        is_slow = sends["wait_ns"] > threshold_ns
        slow = rows_of(sends, is_slow)
        # The shortest duration is that of the rank that came last, which waited for no other.
        transfer_ns = groups.group_min(window.ops.duration_ns, window.collective)
        transfer_ns[transfer_ns == groups.HIGHEST] = 0
        # Steps overlap, so their waits may add up to more than the collective took.
        extra_ns = (slow["wait_ns"] - slow["usual_ns"]) * slow["steps_done"]
        slow["extra_ns"] = np.minimum(extra_ns, transfer_ns[slow["collective"]])
        slow["collective"] = slow["collective"] + window.first_collective
        first_of_turn = groups.first_rows(groups.factorize(turn[is_slow]))
        return LinkSummary(
            self._turns.reduce(turns | {"n_slow_sends": n_over[0]}),
            self._carried.reduce(sends),
            {name: slow[name] for name in ("link", *_SLOW_SEND_COLUMNS)},
            self._labels.summarise(window, slow["row"][first_of_turn], slow["link"][first_of_turn]),
            int(sends["start_ns"].min(initial=groups.HIGHEST)),
            int(sends["end_ns"].max(initial=groups.LOWEST)),
        )

    def add(self, summary: LinkSummary | None) -> None:
        if summary is not None:
            self._turns.add(summary.turns)
            self._carried.add(summary.carried)
            self._slow.add(summary.slow)
            self._labels.add(summary.labels)
            self._first_ns = min(self._first_ns, summary.first_ns)
            self._last_ns = max(self._last_ns, summary.last_ns)

    def findings(
        self, facts: TraceFacts, run_ns: int
    ) -> tuple[list[Finding], set[tuple[int, int]]]:
        """Return the findings, and the communicators and channels that their links carry."""
        turns, sends = self._turns.rows(), self._slow.rows()
        n_turns = turns["n_turns"]
        is_slow_link = [
            is_outlier(turns[name], n_turns, 2 * turns[name] > n_turns) for name in _N_OVER_COLUMNS
        ]
        is_slow_link.append(_is_slow_beside_fast_links(turns[_N_OVER_COLUMNS[0]], n_turns))
        sends = rows_of(sends, np.isin(sends["link"], turns["link"][np.any(is_slow_link, axis=0)]))
        findings = []
        for hosts, is_theirs in blame_hosts(facts.index, sends, turns["link"]):
            own = rows_of(sends, is_theirs)
            links = rows_of(turns, np.isin(turns["link"], own["link"]))
            share = links[_N_OVER_COLUMNS[0]].sum() / links["n_turns"].sum()
            # Of a long trace only some slow sends were kept, and they stand for all.
            cost_ns = _cost_ns(own) * int(links["n_slow_sends"].sum()) // len(own["link"])
            finding = _link_finding(facts.index, own, hosts, share, min(cost_ns, run_ns), run_ns)
            if self.watched_ns < _MOSTLY_WATCHED_SHARE * run_ns:
                watched = f"the {format_ns(self.watched_ns)} in which transfers were recorded"
                finding = replace(finding, advice=f"{finding.advice} Its cost is for {watched}.")
            findings.append(with_labels(finding, self._labels.labels(links["link"], facts), facts))
        carried = rows_of(
            self._carried.rows(), np.isin(self._carried.rows()["link"], sends["link"])
        )
        return findings, set(
            zip(carried["comm"].tolist(), carried["channel"].tolist(), strict=True)
        )


def _named_hosts(names: list[str]) -> str:
    if len(names) > _MAX_NAMED_HOSTS:
        return f"{', '.join(names[:_MAX_NAMED_HOSTS])} and {len(names) - _MAX_NAMED_HOSTS} more"
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _link_finding(
    index: MemberIndex, sends: Columns, hosts: Array, share: float, cost_ns: int, run_ns: int
) -> Finding:
    """Make one finding for all the slow links of a host, or of hosts that are slow together."""
    n_links = len(np.unique(sends["link"]))
    sends = rows_of(sends, np.isin(index.host_number[sends["worker"]], hosts))
    senders = np.unique(sends["worker"]).tolist()
    peers = index.ranks(np.unique(sends["to_worker"][sends["to_worker"] >= 0]).tolist())
    wait_ns, usual_ns = (int(np.median(sends[name])) for name in ("wait_ns", "usual_ns"))
    noun = "ranks" if len(peers) > 1 else "rank"
    to = f" to {noun} {format_ranks(peers)}" if peers else ""
    ranks = index.ranks(senders)
    waits, its = ("waits", "its") if len(senders) == 1 else ("wait", "their")
    if len(hosts) > 1:
        names = list(dict.fromkeys(str(index.host[worker]) for worker in senders))
        advice = (
            f"The links of {_named_hosts(names)} are slow together, and the other ranks only wait. "
            "Look at the switch that these hosts share, and at other traffic through it."
        )
    else:
        advice = f"The ranks downstream only wait. Look at {its} NIC, cable and switch port."
    # One slow link may be the fault of either end, and several hosts' that of a switch.
    is_host_at_fault = len(hosts) == 1 and n_links > 1 and len(peers) > 1
    return Finding(
        "slow_link",
        ranks,
        ranks[0],
        f"{index.describe(senders)} {waits} {format_ns(wait_ns)} for the network on each chunk of "
        f"{share:.0%} of {its} sends{to}, where other links take {format_ns(usual_ns)}.",
        advice,
        {
            "peer": peers[0] if peers else None,
            "peers": peers,
            "comms": [index.comm_name[comm] for comm in np.unique(sends["comm"])],
            "channels": np.unique(sends["channel"]).tolist(),
            "net_wait_p50_ns": wait_ns,
            "usual_net_wait_ns": usual_ns,
            "share_of_sends": float(share),
            "since_ns": int(sends["start_ns"].min()),
        },
        cost_ns=cost_ns,
        cost_share=cost_ns / run_ns,
        action=Action.DRAIN if is_host_at_fault else Action.INVESTIGATE,
    )
