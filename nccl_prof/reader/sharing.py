"""Divides a trace's files among the MPI ranks that read it, which may each see only some files.

A *stream* is one recorded process's series of files, and a *part* is the piece of one file that is
to be read. Each stream is read by one MPI rank, its *owner*. That is a rank that sees as much of
the stream as any, and the parts that it cannot see are copied to it.

A *view* is a set of MPI ranks that see the same files.
"""

import hashlib
import heapq
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from nccl_base.team import Team
from nccl_prof.reader.files import Listing, Part, first_part, list_streams, read_bytes, trace_files
from nccl_prof.reader.workspace import Workspace

# A file is sent in pieces of this size, so that it is never in memory whole.
_COPY_BYTES = 64 << 20


class Dealer:
    """Gives work to the least loaded rank that sees its files. All ranks reach the same result."""

    def __init__(self, team: Team, names: list[str]) -> None:
        digest = hashlib.sha256(os.fsencode("\0".join(names))).digest()
        digests = team.allgather(digest)
        # A view has the number of its first rank.
        first = {each: rank for rank, each in reversed(list(enumerate(digests)))}
        self.view_of = [first[each] for each in digests]
        self.views: dict[str, list[int]] = {}  # For each file, the views that have it.
        for view, seen in enumerate(team.allgather(names if first[digest] == team.rank else [])):
            for name in seen:
                self.views.setdefault(name, []).append(view)
        self.start_again()

    def start_again(self) -> None:
        """Set every rank's load to 0. Each view has a heap of (load, rank)."""
        self._loads: dict[int, list[tuple[int, int]]] = {}
        for rank, view in enumerate(self.view_of):
            self._loads.setdefault(view, []).append((0, rank))

    def deal(self, views: Iterable[int], weight: int) -> int:
        """Give work of this weight to the least loaded rank in these views. Return that rank."""
        loads = min((self._loads[view] for view in views), key=lambda heap: heap[0])
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + weight, rank))
        return rank


def _copy(wanted: list[tuple[Part, int, int]], work: Workspace) -> dict[Part, Part]:
    """Copy parts between MPI ranks, and return this rank's copy of each part that it received.

    `wanted` has each part, the rank that can read it, and the rank that needs it.
    """
    team, copies = work.team, {}
    for number, (part, holder, owner) in enumerate(wanted):
        if team.rank == owner:
            copies[part] = replace(part, path=work.scratch / f"{number}-{part.path.name}")
        for offset in range(0, part.size, _COPY_BYTES):
            outgoing = [b""] * team.size
            if team.rank == holder:
                outgoing[owner] = read_bytes(part.path, offset, _COPY_BYTES)
            incoming = team.alltoall(outgoing)[holder]
            if team.rank == owner:
                with copies[part].path.open("ab") as file:
                    file.write(incoming)
    return copies


def share_out(path: Path, work: Workspace) -> tuple[Listing, list[int]]:
    """Return the streams that this rank is to read, and each one's place among all streams."""
    team, root = work.team, path.parent if path.is_file() else path
    dealer = Dealer(team, [str(file.relative_to(root)) for file in trace_files(path)])
    # First, one rank reads the beginning of each file, so that all can list the streams.
    readers = {name: dealer.deal(views, 1) for name, views in dealer.views.items()}
    heads = {}
    for name in (name for name, reader in readers.items() if reader == team.rank):
        unreadable: list[Path] = []
        heads[name] = first_part(root / name, unreadable), unreadable
    known = {root / name: head for each in team.allgather(heads) for name, head in each.items()}

    def first(file: Path, unreadable: list[Path]) -> Part | None:
        part, refused = known[file]
        unreadable += refused
        return part and replace(part, path=file)

    listing = list_streams(path, first=first, files=sorted(known))
    dealer.start_again()
    # Then each stream gets an owner, with the load measured in bytes.
    places, lacking = [], []
    for place, parts in enumerate(listing.streams):
        names = [str(part.path.relative_to(root)) for part in parts]
        seen: Counter[int] = Counter()
        for part, name in zip(parts, names, strict=True):
            seen.update(dict.fromkeys(dealer.views[name], part.size))
        most = max(seen.values())
        best = (view for view, n_bytes in seen.items() if n_bytes == most)
        owner = dealer.deal(best, sum(part.size for part in parts))
        if owner == team.rank:
            places.append(place)
        lacking += [
            (part, readers[name], owner)
            for part, name in zip(parts, names, strict=True)
            if dealer.view_of[owner] not in dealer.views[name]
        ]
    copies = _copy(lacking, work)
    own = [[copies.get(part, part) for part in listing.streams[place]] for place in places]
    return replace(listing, streams=own), places
