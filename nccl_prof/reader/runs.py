"""Tells apart the runs that share a folder.

A *run* is one execution of a job. A *member* is one rank of one communicator.

Each process starts as a run of its own. Two runs are then joined if they share a communicator, or
if the launcher gave them the same name and they overlap in time. They are never joined if both
claim the same rank of the job's first communicator, as two replays of one tape do.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from nccl_prof.reader.streams import Process


class _Launch(NamedTuple):
    """Holds the ids that the launcher, or `nccl-prof run`, gave to the job."""

    run_id: str | None
    job_id: str | None
    attempt: int | None


class _Claim(NamedTuple):
    """Names one rank of a communicator. Within a run, only one process can have that rank."""

    comm_id: int | None
    n_ranks: int | None
    rank: int | None
    # Under NCCL_COMM_ID, sibling communicators have the same id. This tells their members apart.
    launcher_rank: int | None = None


@dataclass(eq=False)
class Run:
    processes: list[Process]
    launches: set[_Launch]
    claims: set[_Claim]
    comm_ids: set[int | None]
    began_unix_ns: int
    ended_unix_ns: int

    def absorb(self, other: "Run") -> None:
        self.processes += other.processes
        self.launches |= other.launches
        self.claims |= other.claims
        self.comm_ids |= other.comm_ids
        self.began_unix_ns = min(self.began_unix_ns, other.began_unix_ns)
        self.ended_unix_ns = max(self.ended_unix_ns, other.ended_unix_ns)


def _claims_of(process: Process) -> set[_Claim]:
    """Return the process's ranks in its first communicator.

    Later communicators prove nothing, because NCCL may give two of them the same id. The ids that
    an importer makes up never repeat.
    """
    claims: dict[object, _Claim] = {}
    members = sorted(process.members, key=lambda member: member.number)
    for member in members:
        first = members[0]
        if member.imported is not None:
            claims[member] = _Claim(member.comm_id, member.n_ranks, member.rank)
        elif (member.comm_id, member.n_ranks) == (first.comm_id, first.n_ranks):
            worker = member.identity.number("device"), member.identity.number("thread")
            launcher_rank = process.first.small("launcher_rank")
            claims.setdefault(
                worker, _Claim(first.comm_id, first.n_ranks, member.rank, launcher_rank)
            )
    return set(claims.values())


def _run_of(process: Process) -> Run:
    fields = process.first
    return Run(
        processes=[process],
        launches={_Launch(fields.text("run_id"), fields.text("job_id"), fields.number("attempt"))},
        claims=_claims_of(process),
        comm_ids={member.comm_id for member in process.members},
        began_unix_ns=process.started_ns + process.unix_offset_ns,
        ended_unix_ns=process.last_write_ns + process.unix_offset_ns,
    )


def _belong_together(one: Run, other: Run, across_launches: bool) -> bool:
    """Tell whether two groups of processes are parts of one run.

    With `across_launches`, a shared communicator is enough even if their launches' ids differ.
    """
    if not one.claims.isdisjoint(other.claims):
        return False
    shared_launches = one.launches & other.launches
    # NCCL draws a job's first id at random, and derives the others, so one in common settles it.
    if not one.comm_ids.isdisjoint(other.comm_ids):
        return bool(shared_launches) or across_launches
    # A name alone is not enough: jobs that one script starts one after another all have it.
    is_named = any(launch.run_id or launch.job_id for launch in shared_launches)
    lacks_comms = not one.comm_ids or not other.comm_ids
    overlaps = one.began_unix_ns <= other.ended_unix_ns and other.began_unix_ns <= one.ended_unix_ns
    return bool(shared_launches) and overlaps and (is_named or lacks_comms)


class _RunIndex:
    """Finds the few runs that another could belong to, so that a folder may hold thousands."""

    def __init__(self) -> None:
        self.positions: dict[Run, int] = {}  # The runs that have not been absorbed, oldest first.
        self._n_added = 0
        self._by_comm_id: dict[int | None, set[Run]] = defaultdict(set)
        self._by_launch: dict[_Launch, set[Run]] = defaultdict(set)

    def add(self, part: Run, run: Run) -> None:
        """Record that `part` now belongs to `run`, which may be `part` itself."""
        if run not in self.positions:
            self.positions[run] = self._n_added
            self._n_added += 1
        for comm_id in part.comm_ids:
            self._by_comm_id[comm_id].add(run)
        for launch in part.launches:
            self._by_launch[launch].add(run)

    def candidates(self, new: Run) -> list[Run]:
        """Return the runs that share a communicator or an ongoing launch with `new`, newest first.

        Calls must come in the order in which the runs began, because a launch's runs that ended
        before `new` began are forgotten.
        """
        found = set[Run]().union(*(self._by_comm_id[comm_id] for comm_id in new.comm_ids))
        for launch in new.launches:
            ongoing = self._by_launch[launch]
            ongoing -= {run for run in ongoing if run.ended_unix_ns < new.began_unix_ns}
            found |= ongoing
        return sorted(found & self.positions.keys(), key=self.positions.__getitem__, reverse=True)


def _join(parts: list[Run], across_launches: bool) -> list[Run]:
    """Merge the partial runs that belong together, and return the runs that remain."""
    index = _RunIndex()
    for part in sorted(parts, key=lambda run: run.began_unix_ns):
        joined = part
        for run in index.candidates(part):
            if _belong_together(run, joined, across_launches):
                run.absorb(joined)
                index.add(joined, run)
                index.positions.pop(joined, None)
                joined = run
        if joined is part:
            index.add(part, part)
    return list(index.positions)


def split_runs(processes: list[Process]) -> list[Run]:
    """Group processes into runs, and return the oldest first."""
    within_launches = _join([_run_of(process) for process in processes], across_launches=False)
    return sorted(_join(within_launches, across_launches=True), key=lambda run: run.began_unix_ns)
