"""Puts the flight recorder dumps of a job's ranks together, process group by process group.

A *world rank* is a rank in the whole job, and a *group rank* is a rank within one group. A *batch*
is a set of calls that PyTorch coalesced into one launch. A `Member` holds one rank's operations in
one group.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

from nccl_base.units import counted
from nccl_prof.importers import torch_names
from nccl_prof.importers.logged import LoggedProcess, Member, OpSignature
from nccl_prof.reader.tables import State

SOURCE = "flight-recorder"


class GroupStatus(NamedTuple):
    """The sequence numbers of a rank's latest calls in one group, from a dump's `pg_status`."""

    last_enqueued: int | None = None
    last_completed: int | None = None


@dataclass(frozen=True)
class Entry:
    """One call in a dump."""

    group: str
    local_id: int | None  # The group's number in this process, which is its key in `pg_status`.
    kind: OpSignature
    is_p2p: bool
    # PyTorch launches some calls together. It then tracks only the entry that ends the batch, and
    # the entries of the calls themselves stay "scheduled" for ever.
    ends_batch: bool
    is_always_in_batch: bool  # It is one rank's part of an all_gather or reduce_scatter.
    collective_seq: int  # A send or receive has the number of the collective before it.
    p2p_seq: int | None
    peer: int | None  # A rank within the group.
    input_bytes: int | None
    output_bytes: int | None
    call_ns: int | None
    duration_ns: int | None
    state: State


@dataclass(frozen=True)
class Dump:
    """The contents of one rank's dump."""

    name: PurePath
    rank: int
    entries: list[Entry]
    is_whole: bool  # The dump has every call since the job began.
    groups: dict[str, tuple[str | None, list[int]]]  # Each one's description and ranks.
    status: dict[int, GroupStatus]  # By local id.
    nccl_version: int | None


@dataclass(eq=False)
class _Group:
    """One process group, with the entries of all its ranks."""

    key: str  # PyTorch's name for it, which groups that were split off together may share.
    name: str | None
    ranks: list[int]
    entries: dict[int, list[Entry]]  # By world rank.
    # Every call since the job began is listed and has finished, so they can be numbered as by NCCL.
    has_full_history: bool = False

    @cached_property
    def group_ranks(self) -> dict[int, int]:
        """Map each world rank to its rank within the group."""
        return {rank: index for index, rank in enumerate(self.ranks)}

    @cached_property
    def peers(self) -> dict[int, set[int]]:
        """Map each world rank to the group ranks that it sends to or receives from."""
        return {
            rank: {entry.peer for entry in own if entry.peer is not None}
            for rank, own in self.entries.items()
        }

    @cached_property
    def has_p2p(self) -> bool:
        return any(own[-1].is_p2p or own[-1].p2p_seq for own in self.entries.values())

    @cached_property
    def usual_local_id(self) -> int | None:
        return Counter(own[0].local_id for own in self.entries.values()).most_common(1)[0][0]


def _sort_into_groups(dumps: list[Dump]) -> list[_Group]:
    """Tell the groups apart by their names and their ranks, and give each its entries."""
    by_key: dict[str, dict[tuple[int, ...], _Group]] = defaultdict(dict)
    listed: dict[tuple[int, str], _Group] = {}  # By a dump's rank, and the key.
    for dump in dumps:
        for key, (name, ranks) in dump.groups.items():
            if ranks and key:
                new = _Group(key, name, ranks, defaultdict(list))
                listed[dump.rank, key] = by_key[key].setdefault(tuple(ranks), new)

    def find_unlisted(rank: int, key: str) -> _Group:
        """Find a group that this rank's dump does not describe, from the others' dumps."""
        namesakes = list(by_key[key].values())
        for group in namesakes:
            if rank in group.ranks or len(namesakes) == 1:
                return group
        return by_key[key].setdefault((), _Group(key, None, [], defaultdict(list)))

    for dump in dumps:
        for entry in dump.entries:
            if (dump.rank, entry.group) not in listed:
                listed[dump.rank, entry.group] = find_unlisted(dump.rank, entry.group)
            listed[dump.rank, entry.group].entries[dump.rank].append(entry)
    return [group for namesakes in by_key.values() for group in namesakes.values()]


def _groups(dumps: list[Dump]) -> list[_Group]:
    """Return the job's groups, with the lists of ranks completed where the dumps lack them."""
    groups = _sort_into_groups(dumps)
    ranks_with_whole_dumps = {dump.rank for dump in dumps if dump.is_whole}
    all_ranks = list(range(max(dump.rank for dump in dumps) + 1))
    for group in groups:
        if not group.entries.keys() <= set(group.ranks):
            is_default_group = group.key == "0"
            group.ranks = all_ranks if is_default_group else sorted({*group.ranks, *group.entries})
        group.has_full_history = group.entries.keys() <= ranks_with_whole_dumps and all(
            entry.state == State.DONE
            for own in group.entries.values()
            for entry in _resolve_batches(own, GroupStatus())
        )
    return groups


def _local_ids(dump: Dump, groups: dict[str, _Group]) -> dict[str, int | None]:
    """Find the local id of each of a dump's groups, by which its status is looked up.

    Only an entry has both a group's name and its local id, and a group may have no entries. But
    names and ids both count up as groups are made, so they are paired in order if that agrees
    with the entries. Otherwise, a group with no entries gets the id that it has on other ranks.
    """
    ids_in_entries = {entry.group: entry.local_id for entry in dump.entries}
    if len(dump.groups) == len(dump.status) and all(map(str.isdecimal, dump.groups)):
        in_order = dict(zip(sorted(dump.groups, key=int), sorted(dump.status), strict=True))
        if all(in_order.get(name) == number for name, number in ids_in_entries.items()):
            return dict(in_order)
    ids_on_other_ranks = {
        key: group.usual_local_id
        for key, group in groups.items()
        if group.entries and dump.rank in group.group_ranks
    }
    return {
        key: number
        for key, number in ids_on_other_ranks.items()
        if number not in ids_in_entries.values()
    } | ids_in_entries


def _is_in_batch(entry: Entry, end: Entry) -> bool:
    """Tell whether the call `entry` is part of the batch that the later entry `end` closes."""
    if entry.is_p2p and end.is_p2p:
        return entry.p2p_seq == end.p2p_seq
    is_same_call = (entry.collective_seq, entry.p2p_seq) == (end.collective_seq, end.p2p_seq)
    return is_same_call or entry.is_always_in_batch


def _has_finished_with_its_batch(entries: list[Entry], index: int, status: GroupStatus) -> bool:
    """Tell whether a call belongs to a batch that has finished, when no entry ends that batch.

    A dump may list only unfinished entries. The end of a finished batch is then missing, but its
    calls are still listed as scheduled. So the group's status and the later calls must decide.
    """
    entry, (enqueued, completed) = entries[index], status
    if entry.is_p2p:
        if not entry.p2p_seq or completed is None:
            return False
        return completed >= entry.p2p_seq and completed > entry.collective_seq
    neighbours = entries[max(index - 1, 0) : index] + entries[index + 1 : index + 2]
    is_in_batch = entry.is_always_in_batch or any(
        not other.is_p2p and other.collective_seq == entry.collective_seq for other in neighbours
    )
    # The end is recorded before any later call is, so only its completion can have removed it.
    has_later_call = entries[-1].collective_seq > entry.collective_seq
    # After a send or receive, the status holds that call's p2p number, which may be lower than the
    # collective's. So it also counts if everything that was enqueued has completed.
    is_past = completed is not None and (completed >= entry.collective_seq or completed == enqueued)
    return is_in_batch and (has_later_call or is_past)


def _resolve_batches(entries: list[Entry], status: GroupStatus) -> list[Entry]:
    """Give each call in a batch the state of the batch, and remove the entries that end batches."""
    resolved: list[Entry] = []
    end = None
    for index, entry in reversed(list(enumerate(entries))):
        if entry.ends_batch:
            end = entry
            before = entries[index - 1] if index else None
            has_calls = before is not None and not before.ends_batch and _is_in_batch(before, end)
            # Where PyTorch did not list the collectives of a batch, its end stands for them.
            if not has_calls and not entry.is_p2p:
                resolved.append(entry)
        elif end is not None and _is_in_batch(entry, end):
            resolved.append(replace(entry, state=end.state))
        else:
            end = None
            is_done = _has_finished_with_its_batch(entries, index, status)
            resolved.append(replace(entry, state=State.DONE) if is_done else entry)
    return resolved[::-1]


def _pair_seq(entry: Entry, group: _Group, rank: int, peer: int | None) -> int | None:
    """Return a number that pairs a send with its receive, if there is one.

    PyTorch counts all of a rank's sends and receives together, whoever the peer is. So the counts
    of two ranks agree only if neither talks to a third.
    """
    if peer is None or group.peers[rank] != {peer}:
        return None
    peers_of_peer = group.peers.get(group.ranks[peer], set())
    return entry.p2p_seq if peers_of_peer <= {group.group_ranks[rank]} else None


def _member(key: str, group: _Group, dump: Dump, local_id: int | None) -> Member:
    """Make the member that holds one dump's operations in one group."""
    member = Member(f"group {key}", group.name, group.group_ranks[dump.rank], len(group.ranks))
    member.world_ranks = group.ranks
    status = dump.status.get(-1 if local_id is None else local_id, GroupStatus())
    entries = _resolve_batches(group.entries.get(dump.rank, []), status)
    # After a send or receive, the status holds that call's p2p number, and not a collective's.
    last_enqueued = 0 if group.has_p2p else status.last_enqueued or 0
    seqs = [last_enqueued, *(entry.collective_seq for entry in entries)]
    member.last_seq = None if group.has_full_history else max(seqs)
    # With a full history, calls are numbered as NCCL does: from 0, for each function and peer.
    ordinals: Counter[object] = Counter()
    for entry in entries:
        peer = entry.peer if entry.peer is not None and entry.peer < member.n_ranks else None
        seq = _pair_seq(entry, group, dump.rank, peer) if entry.is_p2p else entry.collective_seq
        member.add(
            entry.kind,
            seq=ordinals[entry.kind.func, peer] if group.has_full_history else seq,
            size=torch_names.size_of(
                entry.kind.func, entry.input_bytes, entry.output_bytes, member.n_ranks
            ),
            peer=peer,
            call_ns=entry.call_ns,
            duration_ns=entry.duration_ns,
            state=entry.state,
        )
        ordinals[entry.kind.func, peer] += 1
    return member


def _processes_of_job(name: str, dumps: list[Dump]) -> list[LoggedProcess]:
    """Make a process of each dump of one job, with a member for each group that has entries."""
    groups, processes = _groups(dumps), []
    groups_of_rank = defaultdict(list)
    for number, group in enumerate(groups):
        for rank in group.group_ranks if group.entries else ():
            groups_of_rank[rank].append((number, group))
    last_entries = [dump.entries[-1] for dump in dumps if dump.entries]
    last_calls_ns = [entry.call_ns for entry in last_entries if entry.call_ns]
    times_ns = [max(last_calls_ns)] if last_calls_ns else []
    for dump in dumps:
        local_ids = _local_ids(dump, {group.key: group for _, group in groups_of_rank[dump.rank]})
        members = [
            _member(f"{number} of {name}", group, dump, local_ids.get(group.key))
            for number, group in groups_of_rank[dump.rank]
        ]
        facts = {"run_id": name, "launcher_rank": dump.rank, "nccl_version": dump.nccl_version}
        # Every dump was taken after the last call in any.
        processes.append(LoggedProcess(SOURCE, facts, members, times_ns=times_ns))
    return processes


def finish(dumps: list[Dump]) -> list[LoggedProcess]:
    """Turn the dumps into processes.

    They are all one job, unless some rank has several dumps. In that case each folder is a job,
    and only each rank's latest dump in it is used.
    """
    is_one_job = len({dump.rank for dump in dumps}) == len(dumps)
    jobs: dict[str, dict[int, Dump]] = defaultdict(dict)
    for dump in sorted(dumps, key=lambda dump: [entry.call_ns or 0 for entry in dump.entries[-1:]]):
        jobs["dumps" if is_one_job else str(dump.name.parent)][dump.rank] = dump
    processes = [
        process
        for name, job in jobs.items()
        for process in _processes_of_job(name, list(job.values()))
    ]
    if n_older := len(dumps) - len(processes):
        for process in processes:
            process.notes.append(
                f"Left out {counted(n_older, 'older dump')}. Of a rank's dumps in one folder, "
                "only the latest is read."
            )
    return processes
