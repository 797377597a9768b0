"""Decides which hosts are behind a job's slow links.

A slow link is blamed on its sender, as a rule. But a host whose NIC or switch is slow also slows
the sends to it, and their senders are healthy. So where the receiver's own sends are about as slow,
the link is blamed on whichever end has the larger share of slow links, in both directions. Blamed
hosts that such links join are slow for one reason, such as a switch that they share.

A *link* goes from one *worker* (a rank of the job) to another. A send's *slowdown* is its wait for
the network, as a percentage of the usual wait.
"""

from collections.abc import Iterator

import numpy as np

from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array, Columns
from nccl_prof.reader.member_index import MemberIndex

# Two hosts are about equally slow if their slowdowns are within this ratio of each other.
_SIMILAR_SLOWDOWN_RATIO = 2


def link_number(index: MemberIndex, worker: Array, to_worker: Array) -> Array:
    """Give each pair of workers a number. `to_worker` is -1 where the receiver is not known."""
    number: Array = worker * (index.n_workers + 1) + to_worker + 1
    return number


def _hosts_at_ends(index: MemberIndex, link: Array) -> tuple[Array, Array]:
    """Return each link's sending and receiving host. An unknown host has the number `n_workers`."""
    worker, to_worker = np.divmod(link, index.n_workers + 1)
    return index.host_number[worker], np.append(index.n_workers, index.host_number)[to_worker]


def _count_by_host(index: MemberIndex, links: Array) -> Array:
    """Count the links that start or end at each host."""
    return np.bincount(np.concatenate(_hosts_at_ends(index, links)), minlength=index.n_workers + 1)


def blame_hosts(
    index: MemberIndex, slow_sends: Columns, all_links: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield each set of hosts that are slow for one reason, and a mask of the sends due to it."""
    if len(slow_sends["link"]) == 0:
        return
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    n_hosts = index.n_workers + 1
    sender, receiver = _hosts_at_ends(index, slow_sends["link"])
    # A slow link costs small sends less than large ones, so a host has a range of slowdowns.
    percent = 100 * slow_sends["wait_ns"] // np.maximum(slow_sends["usual_ns"], 1)
    host_and_size = groups.factorize(sender, slow_sends["size"])
    slowdown = groups.lower_median(percent, host_and_size)[host_and_size]
    least, most = np.full(n_hosts, np.inf), np.zeros(n_hosts)
    np.minimum.at(least, sender, slowdown)
    np.maximum.at(most, sender, slowdown)
    is_alike = least[receiver] < _SIMILAR_SLOWDOWN_RATIO * slowdown
    is_alike &= slowdown < _SIMILAR_SLOWDOWN_RATIO * most[receiver]
    n_slow = _count_by_host(index, np.unique(slow_sends["link"]))
    slow_share = n_slow / np.maximum(_count_by_host(index, all_links), 1)
    blamed = np.where(is_alike & (slow_share[receiver] > slow_share[sender]), receiver, sender)

    joins = is_alike & np.isin(sender, blamed) & np.isin(receiver, blamed)
    graph = coo_array((np.ones(joins.sum()), (sender[joins], receiver[joins])), (n_hosts, n_hosts))
    reason = connected_components(graph, directed=False)[1][blamed]
    for number in np.unique(reason):
        yield np.unique(blamed[reason == number]), reason == number
