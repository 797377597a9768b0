"""Groups the members that processes recorded into communicators.

A *member* is one rank of one communicator, and a `Context` describes what it recorded.

A communicator's id is not always enough. All shrinks of one parent get the same id, and so does
everything that is made under NCCL_COMM_ID. Making a communicator is a collective call, so those
with one id are told apart by their size and by when they were made.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from nccl_prof.reader.streams import Context, Process


@dataclass(eq=False)
class Comm:
    members: list[Context]
    n_ranks: int
    n_nodes: int | None
    name: str = ""


def _clock_of(process: Process) -> object:
    """Return a key that is equal for processes that are known to read the same host clock."""
    return process.first.text("clock_id") or process


def _creation_times_ns(processes: list[Process]) -> dict[Context, int]:
    """Return when each member was made, counted from the first communicator on its host.

    All hosts make their first communicator together, so these times can be compared between hosts
    whose wall clocks disagree.
    """
    origins_ns: dict[object, int] = {}
    for process in sorted(processes, key=lambda process: process.started_ns):
        origins_ns.setdefault(_clock_of(process), process.started_ns)
    return {
        member: (member.identity.number("started_ns") or 0) - origin_ns
        for process in processes
        for origin_ns in [origins_ns[_clock_of(process)]]
        for member in process.members
    }


def _split_by_time(members: list[Context], made_ns: dict[Context, int]) -> list[list[Context]]:
    """Split members with the same id and size into groups in which no rank occurs twice.

    The n-th member to be made with a rank belongs to the n-th communicator. If some of that rank's
    members were not recorded, each of the others goes to the communicator that is nearest in time.
    """
    by_rank = defaultdict(list)
    for member in sorted(members, key=lambda member: (made_ns[member], member.number)):
        by_rank[member.rank].append(member)
    references = max(by_rank.values(), key=len)
    groups: dict[Context, list[Context]] = {reference: [] for reference in references}
    for of_rank in by_rank.values():
        free = list(references)
        for member in of_rank:
            chosen = free[0]
            if len(of_rank) < len(references):
                chosen = min(free, key=lambda other: abs(made_ns[other] - made_ns[member]))
            groups[chosen].append(member)
            free.remove(chosen)
    return list(groups.values())


def _comm_of(members: list[Context]) -> Comm:
    """Make a communicator from its members, and infer its size if none of them knows it."""
    n_ranks = max(member.n_ranks or 0 for member in members)
    if n_ranks == 0:
        # Before ABI v4 only the ranks that were seen, as callers, peers or roots, tell the size.
        n_ranks = 1 + max(max(each.totals.largest_peer, each.rank or 0) for each in members)
    return Comm(members, n_ranks, members[0].identity.small("n_nodes"))


def find_comms(processes: list[Process]) -> list[Comm]:
    """Group members by id, then by size, and then by time if a rank still occurs twice."""
    by_id = defaultdict(list)
    for process in processes:
        for member in process.members:
            by_id[member.comm_id].append(member)
    made_ns = cache(lambda: _creation_times_ns(processes))
    comms: list[Comm] = []
    for members in by_id.values():
        by_size = defaultdict(list)
        for member in members:
            by_size[member.n_ranks].append(member)
        # Before ABI v4 a member does not know the size, and an imported log may not give it.
        unknown = by_size.pop(None, [])
        groups = list(by_size.values()) or [[]]
        groups[0] += unknown
        for of_size in groups:
            if len({member.rank for member in of_size}) == len(of_size):
                comms.append(_comm_of(of_size))
            else:
                comms += map(_comm_of, _split_by_time(of_size, made_ns()))
    return comms
