"""Puts the PyTorch profiler traces of a job's ranks together, into runs and process groups.

A *run* is a set of profiles that were recorded together, in one cycle of the profiler's schedule. A
`Member` holds one rank's kernels in one process group. Kernels on different ranks are *matched*, as
parts of one collective, by giving them the same sequence number, `seq`.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from nccl_base.units import counted
from nccl_prof.importers import kernel_names
from nccl_prof.importers.logged import LoggedProcess, Member
from nccl_prof.reader.columns import UNKNOWN, Array
from nccl_prof.reader.runs import split_runs
from nccl_prof.reader.shapes import WAIT_FOR_ALL

# PyTorch counts a rank's sends and receives together, whoever the peer is, so neither their numbers
# nor their order pair them. A kernel with no known function might be one of them.
_NEVER_MATCHED = ("", "Send", "Recv", "SendRecv")
# The error that is allowed between two ranks' clocks, apart from a constant offset.
_CLOCK_JITTER_NS = 1_000_000
_CLOCK_DRIFT = 1e-4


@dataclass(frozen=True)
class GroupListing:
    """What one profile says of a process group. PyTorch leaves out the middle of a long list."""

    name: str | None
    size: int
    first_ranks: tuple[int, ...]  # World ranks. These are all of them if the list is whole.
    last_ranks: tuple[int, ...] = ()

    @property
    def key(self) -> str:
        """Return a text that identifies the group on all ranks.

        Groups that were split off together may share a name, but never their first rank.
        """
        return f"group {self.name} of {self.size} from {min(self.first_ranks[:1], default=0)}"


@dataclass(eq=False)
class RankProfile:
    """One file's kernels. The ranks of its members, and their peers, are still world ranks."""

    logged: LoggedProcess
    rank: int | None
    world_size: int
    listings: dict[Member, GroupListing]  # The other members have kernels that name no group.
    may_be_world: bool  # The kernels that name no group could belong to a group of all ranks.
    has_one_group: bool  # PyTorch reports that the job has only one process group.
    other_kernels: Counter[str]  # Collectives that are not NCCL's, by name.

    @property
    def ungrouped(self) -> list[Member]:
        return [member for member in self.logged.members if member not in self.listings]


def member_of_stream(stream: int | None, rank: int, world_size: int) -> Member:
    """Make a member for kernels that name no process group. All that is known is their stream."""
    return Member(f"stream {stream}", f"stream {stream}", rank, world_size)


def _known_ranks(listing: GroupListing, seen: set[int]) -> list[int]:
    """Complete a group's list of world ranks as far as possible.

    The ranks that were `seen` to use the group fill the middle that PyTorch left out. If some are
    still missing, the ranks are taken to be evenly spaced, provided that all known ones fit that.
    """
    first, last = listing.first_ranks, listing.last_ranks
    if len(first) == listing.size:
        return list(first)
    known = [*first, *sorted(seen.difference(first, last)), *last]
    if len(known) < listing.size and len(first) > 1 and (stride := first[1] - first[0]) > 0:
        evenly_spaced = list(range(first[0], first[0] + stride * listing.size, stride))
        if tuple(evenly_spaced[: len(first)]) == first and set(evenly_spaced).issuperset(known):
            return evenly_spaced
    return known


def _place_in_groups(profiles: list[RankProfile]) -> None:
    """Turn each member's world rank, and those of its peers, into ranks within its group."""
    members_of: dict[tuple[GroupListing, int], list[tuple[RankProfile, Member]]] = defaultdict(list)
    for profile in profiles:
        for member, listing in profile.listings.items():
            members_of[listing, profile.world_size].append((profile, member))
    for (listing, world_size), members in members_of.items():
        ranks = _known_ranks(listing, {member.rank for _, member in members})
        if listing.size == world_size and len(ranks) < world_size:
            ranks = list(range(world_size))
        group_ranks = {rank: place for place, rank in enumerate(ranks)}
        for profile, member in members:
            if len(ranks) > listing.size:
                # Several groups have this name, and nothing says who is in which.
                del profile.listings[member]
                member.n_ranks, profile.may_be_world = world_size, False
                continue
            is_whole = len(ranks) == listing.size and member.rank in group_ranks
            member.rank = group_ranks.get(member.rank, min(member.rank, listing.size - 1))
            member.world_ranks = ranks if is_whole else None
            peers = member.ops["peer"]
            peers[:] = [group_ranks.get(peer, -1) for peer in peers.tolist()] if is_whole else -1


def _join_cycles(profiles: list[RankProfile]) -> None:
    """Mark the profiles of one job, so that ranks with no group in common still form one run.

    Processes with the same run id form a run if their times overlap. If all ranks have equally many
    profiles, each rank's Nth profile is taken to be of the same cycle. Those profiles get one time
    in common, so that they overlap even if their kernels do not.
    """
    jobs: dict[int, dict[int, list[LoggedProcess]]] = defaultdict(lambda: defaultdict(list))
    starts_ns = {each.logged: (each.logged.span_ns() or (0, 0))[0] for each in profiles}
    for profile in sorted(profiles, key=lambda profile: starts_ns[profile.logged]):
        if profile.rank is not None:
            profile.logged.facts["run_id"] = f"profiles of {counted(profile.world_size, 'rank')}"
            jobs[profile.world_size][profile.rank].append(profile.logged)
    for by_rank in jobs.values():
        if len({len(own) for own in by_rank.values()}) == 1:
            for cycle in zip(*by_rank.values(), strict=True):
                last_start_ns = max(starts_ns[logged] for logged in cycle)
                for logged in cycle:
                    logged.times_ns.append(last_start_ns)


def _funcs(member: Member) -> Array:
    """Return each operation's function, or "" where it is unknown."""
    funcs: Array = np.array([kind.func or "" for kind in member.kinds], str)[member.ops["shape"]]
    return funcs


def _assign_seqs(members: list[Member]) -> None:
    """Give the kernels of each collective the same `seq` on all ranks of a communicator.

    Newer profiles have PyTorch's own sequence numbers. Otherwise the kernels of a function are
    numbered in order, but only if all ranks launched equally many of them.
    """
    funcs = [_funcs(member) for member in members]
    for func in set[str]().union(*(own.tolist() for own in funcs)):
        pairs = [(member.ops, own == func) for member, own in zip(members, funcs, strict=True)]
        if func in _NEVER_MATCHED:
            for ops, rows in pairs:
                ops["seq"][rows] = UNKNOWN
        elif all((ops["seq"][rows] == UNKNOWN).all() for ops, rows in pairs):
            pairs = [(ops, rows & (ops["call_ns"] != UNKNOWN)) for ops, rows in pairs]
            if len({int(rows.sum()) for _, rows in pairs}) == 1:
                for ops, rows in pairs:
                    ops["seq"][rows] = np.arange(rows.sum())


def _could_have_run_together(first: Member, second: Member) -> bool:
    """Tell whether some offset between two ranks' clocks makes all their collectives overlap."""
    for func in WAIT_FOR_ALL:
        spans = []
        for member in (first, second):
            rows = (_funcs(member) == func) & (member.ops["seq"] != UNKNOWN)
            start_ns = member.ops["start_ns"][rows].astype(float)
            spans.append((start_ns, start_ns + member.ops["duration_ns"][rows]))
        (first_start, first_end), (second_start, second_end) = spans
        if len(first_start) == len(second_start) > 0:
            slack_ns = _CLOCK_JITTER_NS + _CLOCK_DRIFT * np.ptp(first_start)
            # Each collective allows a range of offsets. This tests whether no offset is in them
            # all.
            if (first_start - second_end).max() > (first_end - second_start).min() + slack_ns:
                return False
    return True


def _match_as_world(run: list[RankProfile]) -> bool:
    """Try to match the kernels that name no group as one group of all ranks.

    Return False if they may belong to several groups. The caller must then undo the matching, with
    `_leave_unmatched`.
    """
    members = [member for profile in run for member in profile.ungrouped]
    if not all(profile.may_be_world for profile in run):
        return False
    _assign_seqs(members)
    is_certain = all(profile.has_one_group for profile in run)
    if not is_certain and not all(
        _could_have_run_together(members[0], member) for member in members[1:]
    ):
        return False
    for member in members:
        member.key, member.name = "world", None
    return True


def _leave_unmatched(run: list[RankProfile]) -> None:
    """Match none of the kernels that name no group."""
    examples = {member.key: member for profile in run for member in profile.ungrouped}
    for profile in run:
        for member in profile.ungrouped:
            member.ops["seq"][:] = UNKNOWN
        # Each rank numbers its streams differently. A rank that lacks another rank's stream gets an
        # empty member for it, so that the rank is not reported as missing.
        own = profile.logged.members
        for key in sorted(examples.keys() - {member.key for member in own}):
            empty = Member(key, examples[key].name, profile.rank or 0, profile.world_size)
            empty.device, empty.gpu_name = own[0].device, own[0].gpu_name
            own.append(empty)


def _unmatched_note(n_ungrouped: int, n_generic: int) -> str:
    """Explain why kernels with no known group, or no known function, are not matched."""
    sentences = []
    if n_ungrouped:
        sentences.append(
            "The job has several process groups, and the profile does not say which one launched "
            f"{counted(n_ungrouped, 'kernel')}. Those are not matched across ranks, and their bus "
            "bandwidth assumes a group of all ranks."
        )
    if n_generic:
        sentences.append(
            f"The profile does not name the function of {counted(n_generic, 'generic kernel')}, "
            "so those are not matched across ranks."
        )
    if sentences:
        sentences.append("Profile with ProfilerActivity.CPU as well, and with record_shapes=True.")
    return " ".join(sentences)


def _other_kernels_note(run: list[RankProfile], funcs: list[Counter[str]]) -> str:
    """Say how many collectives bypass NCCL. `funcs` counts NCCL's kernels in each profile."""
    names = sum((profile.other_kernels for profile in run), Counter[str]())
    example_of = {kernel_names.collective_in(name): name for name, _ in names.most_common()[::-1]}
    sentences = []
    for func, example in example_of.items():
        others = [
            sum(
                n
                for name, n in own.other_kernels.items()
                if kernel_names.collective_in(name) == func
            )
            for own in run
        ]
        totals = [n + of_nccl[func or ""] for n, of_nccl in zip(others, funcs, strict=True)]
        share = f"{sum(others):,} of all ranks' {sum(totals):,}"
        if len(set(zip(others, totals, strict=True))) == 1:
            share = f"{others[0]:,} of each rank's {totals[0]:,}"
        sentences.append(f"{share} {func} kernels are not NCCL's, such as {example}.")
    if sentences:
        sentences.append("They are left out, so their time counts as time outside NCCL.")
    return " ".join(sentences)


def _finish_run(run: list[RankProfile]) -> None:
    """Match the kernels of one run across its ranks, and add notes on what was left out."""
    comms = defaultdict(list)
    for member in (member for profile in run for member in profile.listings):
        comms[member.key].append(member)
    for members in comms.values():
        _assign_seqs(members)
    n_ungrouped = 0
    if not _match_as_world(run):
        n_ungrouped = sum(len(member) for profile in run for member in profile.ungrouped)
        _leave_unmatched(run)
    funcs = [
        Counter(func for member in profile.logged.members for func in _funcs(member).tolist())
        for profile in run
    ]
    notes = [
        _unmatched_note(n_ungrouped, sum(own[""] for own in funcs)),
        _other_kernels_note(run, funcs),
    ]
    for profile in run:
        profile.logged.notes += filter(None, notes)


def finish(profiles: list[RankProfile]) -> list[LoggedProcess]:
    """Match the kernels of all ranks' profiles. Each cycle of the profiler becomes a run."""
    _place_in_groups(profiles)
    _join_cycles(profiles)
    by_process = {profile.logged.as_process(): profile for profile in profiles}
    for run in split_runs(list(by_process)):
        _finish_run([by_process[process] for process in run.processes])
    return [profile.logged for profile in profiles]
