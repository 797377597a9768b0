"""Finds slow hosts in measurements of the same tests on different sets of hosts.

People test a cluster by running nccl-tests on each node, or on pairs of nodes. A run is as slow as
its slowest host, so a host is judged by the best run that it took part in. The usual bandwidth is
the median of those best runs over all hosts, which is right while at most half of them are slow.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median, median_low

from nccl_base.operations import Op
from nccl_sim.model.nccl_tests import Measurement

# A run is slow below this share of the usual bandwidth. Healthy runs differ by a few percent, and
# one NIC or link at half of its speed costs far more.
_MIN_HEALTHY_SHARE = 0.8
# With only two runs that differ, nothing says which one is normal.
_MIN_HOST_SETS = 3
# Only the largest sizes of a sweep show the bandwidth, and only if they reach _MIN_BYTES.
_N_LARGEST_SIZES = 3
_MIN_BYTES = 1 << 20

_Hosts = frozenset[str]


@dataclass(frozen=True)
class SlowHosts:
    """Some hosts that are slow. The runs cannot tell which of them is the cause."""

    hosts: _Hosts
    bandwidth_share: float  # Of the usual bandwidth.


def _shares_in_one_test(durations_ns: dict[_Hosts, list[float]]) -> dict[_Hosts, float]:
    """Return each set of hosts' share of the usual bandwidth, at one operation, size and shape."""
    typical_ns = {hosts: median(times) for hosts, times in durations_ns.items()}
    best_ns: dict[str, float] = {}
    for hosts, time_ns in typical_ns.items():
        for host in hosts:
            best_ns[host] = min(best_ns.get(host, time_ns), time_ns)
    usual_ns = median_low(best_ns.values())
    return {hosts: usual_ns / time_ns for hosts, time_ns in typical_ns.items()}


def _bandwidth_shares(rows: Sequence[Measurement]) -> dict[_Hosts, float]:
    """Return the share of the usual bandwidth that each set of hosts reached."""
    # A test is one operation, number of GPUs per node and size. The largest sizes come first.
    by_test: dict[tuple[Op, int, int], dict[_Hosts, list[float]]] = defaultdict(dict)
    for row in sorted(rows, key=lambda row: -row.bytes):
        if row.hosts and row.bytes >= _MIN_BYTES:
            test = by_test[row.op, row.gpus_per_node, row.bytes]
            test.setdefault(row.hosts, []).append(row.duration_ns)
    n_sizes: dict[tuple[Op, int, _Hosts], int] = defaultdict(int)
    shares = defaultdict(list)
    for (op, gpus_per_node, _), durations_ns in by_test.items():
        if len(durations_ns) >= _MIN_HOST_SETS:
            for hosts, share in _shares_in_one_test(durations_ns).items():
                n_sizes[op, gpus_per_node, hosts] += 1
                if n_sizes[op, gpus_per_node, hosts] <= _N_LARGEST_SIZES:
                    shares[hosts].append(share)
    return {hosts: median(each) for hosts, each in shares.items()}


def _hosts_with_only_slow_runs(shares: dict[_Hosts, float]) -> list[SlowHosts]:
    """Find the hosts whose runs are all slow. Hosts that always ran together are grouped."""
    runs_of = defaultdict(set)
    for hosts in shares:
        for host in hosts:
            runs_of[host].add(hosts)
    suspects = defaultdict(set)  # Hosts, by the set of runs that they took part in.
    for host, runs in runs_of.items():
        if all(shares[run] < _MIN_HEALTHY_SHARE for run in runs):
            suspects[frozenset(runs)].add(host)
    return [
        SlowHosts(frozenset(hosts), max(shares[run] for run in runs))
        for runs, hosts in suspects.items()
        # Another suspect is the cause if it was in all of these runs, and in other slow runs too.
        if not any(runs < other for other in suspects)
    ]


def find_slow_hosts(rows: Sequence[Measurement]) -> tuple[list[SlowHosts], list[SlowHosts]]:
    """Return the slow hosts, and the slow sets of hosts that those do not explain, worst first.

    Each number of nodes is judged apart, since a host with a bad NIC is healthy when it runs alone.
    """
    slow_hosts: list[SlowHosts] = []
    slow_runs: list[SlowHosts] = []
    blamed: set[str] = set()
    for n_nodes in sorted({row.nodes for row in rows}):
        shares = _bandwidth_shares(
            [row for row in rows if row.nodes == n_nodes and blamed.isdisjoint(row.hosts)]
        )
        for slow in _hosts_with_only_slow_runs(shares):
            slow_hosts.append(slow)
            blamed |= slow.hosts
        slow_runs += [
            SlowHosts(hosts, share) for hosts, share in shares.items() if share < _MIN_HEALTHY_SHARE
        ]

    def worst_first(slow: SlowHosts) -> tuple[float, list[str]]:
        return slow.bandwidth_share, sorted(slow.hosts)

    unexplained = [slow for slow in slow_runs if blamed.isdisjoint(slow.hosts)]
    return sorted(slow_hosts, key=worst_first), sorted(unexplained, key=worst_first)
