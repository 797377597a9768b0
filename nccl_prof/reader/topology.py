"""Works out who took part in a run: its workers and communicators, and their ranks and names.

A *worker* is one rank of the job: a process, or a thread of one, with its GPU. A *member* is one
worker's place in one communicator.
"""

import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from nccl_base.units import format_ranks
from nccl_prof.reader.communicators import Comm, find_comms
from nccl_prof.reader.fields import Fields
from nccl_prof.reader.streams import Context, Process

# A longer list of ranks would make a communicator's name too wide for a report.
_MAX_RANK_LIST_CHARS = 14


@dataclass(eq=False)
class Worker:
    process: Process
    members: list[Context]
    world_rank: int = -1

    @property
    def gpu(self) -> Fields:
        """Return the fields that identify its GPU."""
        return self.members[0].identity if self.members else Fields(b"")


class MemberId(NamedTuple):
    """Holds the numbers by which the tables refer to a member."""

    member: int
    worker: int
    comm: int
    n_ranks: int


@dataclass(frozen=True)
class Topology:
    workers: list[Worker]  # In the order of their world ranks.
    comms: list[Comm]

    def member_ids(self) -> dict[Context, MemberId]:
        """Number the members from 0, in the order of their workers."""
        comm_of = {m: number for number, comm in enumerate(self.comms) for m in comm.members}
        member_ids: dict[Context, MemberId] = {}
        for number, worker in enumerate(self.workers):
            for member in worker.members:
                comm = comm_of[member]
                member_ids[member] = MemberId(
                    len(member_ids), number, comm, self.comms[comm].n_ranks
                )
        return member_ids


def _split_shared_gpu(members: list[Context], comm_of: dict[Context, Comm]) -> list[list[Context]]:
    """Divide the members that one process has on one GPU into workers.

    Two ranks of one communicator must be two workers. Other members follow their threads.
    """
    comms = [comm_of[member] for member in members]
    if len(set(comms)) == len(comms):
        return [members]
    n_needed = max(Counter(comms).values())

    def thread_of(member: Context) -> int | None:
        return member.identity.number("thread")

    workers: list[list[Context]] = []
    for member in sorted(members, key=lambda member: (thread_of(member) is None, member.number)):
        free = [each for each in workers if comm_of[member] not in map(comm_of.get, each)]
        same_thread = [each for each in free if thread_of(each[0]) == thread_of(member)]
        if same_thread and thread_of(member) is not None:
            same_thread[0].append(member)
        elif free and len(workers) >= n_needed:
            free[0].append(member)
        else:
            workers.append([member])
    return workers


def _workers_of(process: Process, comm_of: dict[Context, Comm]) -> list[Worker]:
    """Divide a process into workers by GPU. A process with no communicator is still one worker."""
    by_gpu = defaultdict(list)
    for member in process.members:
        by_gpu[member.identity.number("device"), member.identity.text("gpu_uuid")].append(member)
    workers = [
        Worker(process, members)
        for of_gpu in by_gpu.values()
        for members in _split_shared_gpu(of_gpu, comm_of)
    ]
    return workers or [Worker(process, [])]


def _creation_order(comm: Comm) -> int:
    """Return a sort key: the number that the process of its lowest rank gave to its context."""
    return min(comm.members, key=lambda member: member.rank or 0).number


def _assign_world_ranks(workers: list[Worker], comms: list[Comm]) -> None:
    """Take the launcher's ranks if they are all distinct, and else the largest communicator's."""
    launcher = [worker.process.first.small("launcher_rank") for worker in workers]
    if None not in launcher and len(set(launcher)) == len(launcher):
        for worker, rank in zip(workers, launcher, strict=True):
            worker.world_rank = rank or 0
        return
    owner = {member: worker for worker in workers for member in worker.members}
    taken: set[int] = set()
    by_size = sorted(comms, key=lambda c: (-c.n_ranks, -len(c.members), _creation_order(c)))
    for member in by_size[0].members if by_size else []:
        if member.rank is not None and member.rank not in taken:
            owner[member].world_rank = member.rank
            taken.add(member.rank)
    # Workers outside the largest communicator come after it.
    next_rank = max(by_size[0].n_ranks, max(taken, default=-1) + 1) if by_size else 0
    for worker in workers:
        if worker.world_rank < 0:
            worker.world_rank, next_rank = next_rank, next_rank + 1


def _describe_members(ranks: list[int], n_ranks: int, world_size: int) -> str:
    """Make a name from world ranks, such as "world", "r0-7" or, with a stride, "r0-56/8"."""
    if n_ranks >= world_size:
        return "world"
    listed = format_ranks(ranks, max_parts=len(ranks))
    strides = {b - a for a, b in pairwise(ranks)}
    if len(ranks) > 3 and len(strides) == 1 and strides != {1}:
        listed = f"{ranks[0]}-{ranks[-1]}/{strides.pop()}"
    elif len(listed) > _MAX_RANK_LIST_CHARS:
        # A hash of the full list tells apart communicators with the same first and last rank.
        listed = f"{ranks[0]}..{ranks[-1]}~{zlib.crc32(listed.encode()) % 0x10000:04x}"
    return f"r{listed}"


def _name_comms(comms: list[Comm], workers: list[Worker]) -> list[Comm]:
    """Name the communicators, and return them with the largest first.

    A name depends only on the members and the order of creation, so it is the same in every run.
    """
    world_rank = {member: worker.world_rank for worker in workers for member in worker.members}
    ranks = {
        comm: sorted(comm.members[0].world_ranks or [world_rank[each] for each in comm.members])
        for comm in comms
    }
    world_size = max([sum(bool(w.members) for w in workers), *(comm.n_ranks for comm in comms)])
    given = {comm: comm.members[0].identity.text("name") for comm in comms}
    uses = Counter(given.values())
    seen: Counter[str] = Counter()
    ordered = sorted(comms, key=lambda c: (-c.n_ranks, ranks[c], _creation_order(c)))
    for comm in ordered:
        members = _describe_members(ranks[comm], comm.n_ranks, world_size)
        name = given[comm] or members
        if given[comm] and uses[name] > 1:
            name = f"{name}:{members}"
        seen[name] += 1
        comm.name = name if seen[name] == 1 else f"{name}#{seen[name]}"
    return ordered


def find_topology(processes: list[Process]) -> Topology:
    by_place = sorted(processes, key=lambda p: (p.first.text("host") or "", p.first.count("pid")))
    comms = find_comms(by_place)
    comm_of = {member: comm for comm in comms for member in comm.members}
    workers = [worker for process in by_place for worker in _workers_of(process, comm_of)]
    _assign_world_ranks(workers, comms)
    workers.sort(key=lambda worker: worker.world_rank)
    return Topology(workers, _name_comms(comms, workers))
