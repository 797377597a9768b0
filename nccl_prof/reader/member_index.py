"""Looks up the workers, communicators and ranks of a run's members.

A *worker* is one rank of the job, and a *member* is one worker in one communicator. Workers,
members and communicators are each numbered from 0. A *run* is one execution of a job. A trace's
folder may hold several. The *survey* is the quick first pass over the files, which finds out who
took part.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import numpy as np

from nccl_base.errors import Error
from nccl_base.units import named_ranks
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array
from nccl_prof.reader.survey import Survey

# An error lists only this many names.
MAX_NAMES_LISTED = 12


def matching_comms(names: list[str], text: str) -> list[int]:
    """Return the numbers of the communicators that a user's text names.

    An exact name wins. Otherwise the text may be a pattern with * and ?, or a shared name, such as
    "tp" for "tp:r0-3" and "tp:r4-7".
    """
    return [comm for comm, name in enumerate(names) if name == text] or [
        comm
        for comm, name in enumerate(names)
        if fnmatchcase(name, text) or name.startswith(f"{text}:")
    ]


def _renamed(old: list[str], names: Mapping[str, str]) -> list[str]:
    """Rename communicators. Those that share a name keep their ranks, as in "tp:r0-3"."""
    given = {comm: new for text, new in names.items() for comm in matching_comms(old, text)}
    n_uses = Counter(given.values())
    renamed = list(old)
    for comm, new in given.items():
        renamed[comm] = new if n_uses[new] == 1 else f"{new}:{old[comm].rpartition(':')[2]}"
    return renamed


def check_renaming(survey: Survey, names: Mapping[str, str]) -> None:
    """Raise an error unless `names` matches communicators of this trace, and keeps them apart."""
    old = [comm.name for comm in survey.topology.comms]
    if unknown := [text for text in names if not matching_comms(old, text)]:
        known = ", ".join(old[:MAX_NAMES_LISTED])
        raise Error(f"no communicator is named {min(unknown)!r}. This trace has: {known}.")
    if taken := [name for name, n_uses in Counter(_renamed(old, names)).items() if n_uses > 1]:
        raise Error(f"two communicators would be named {taken[0]!r}. Choose another name.")


def _numbered(names: list[str]) -> Array:
    """Give each name a number. Distinct names are numbered in the order of their first use."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(name, len(numbers)) for name in names], np.int64)


class MemberIndex:
    """Holds what is known of a run before its events are read. It never changes."""

    def __init__(self, survey: Survey, names: Mapping[str, str] | None = None) -> None:
        """Index a survey. `names` renames communicators, from old to new."""
        comms, workers = survey.topology.comms, survey.topology.workers
        ids, contexts = list(survey.member_ids.values()), list(survey.member_ids)

        # These have a value for each member.
        self.worker = np.array([each.worker for each in ids], np.int64)
        self.comm = np.array([each.comm for each in ids], np.int64)
        self.n_ranks = np.array([each.n_ranks for each in ids], np.int64)
        self.rank = np.array([context.rank for context in contexts], np.int64)
        self.has_channels = np.array([context.has_kernel_channels for context in contexts], bool)
        self.has_network = np.array([context.has_network for context in contexts], bool)

        # These have a value for each communicator.
        self.comm_name = _renamed([comm.name for comm in comms], names or {})
        self.comm_size = [comm.n_ranks for comm in comms]

        # These have a value for each worker.
        gpus = [worker.gpu for worker in workers]
        firsts = [worker.process.first for worker in workers]
        source_of = {source.process: source.number for source in survey.sources}
        self.world_rank = [worker.world_rank for worker in workers]
        self.process = np.array([source_of[worker.process] for worker in workers], np.int64)
        self.host = [first.text("host") or "" for first in firsts]
        self.host_number = _numbered(self.host)
        self.device = [gpu.small("device") for gpu in gpus]
        self.gpu_uuid = [gpu.text("gpu_uuid") for gpu in gpus]
        # Workers with the same number here read the same host clock.
        self.clock = _numbered([f.text("clock_id") or f.text("host") or "" for f in firsts])
        self.gpu = _numbered(  # Workers may share a GPU.
            [
                gpu.text("gpu_uuid") or f"{host} {first.small('pid')} {gpu.small('device')}"
                for gpu, host, first in zip(gpus, self.host, firsts, strict=True)
            ]
        )

        self.has_all_ranks = len(ids) >= sum(self.comm_size)
        self.is_sampled = any(first.count("sample") > 1 for first in firsts)
        self.n_members, self.n_workers = len(ids), len(workers)
        # `source` says what made the records; see `Process.origin`. A *tape* is a recording of
        # NCCL's calls to a plugin, and a *dump* comes from PyTorch's flight recorder.
        sources = {source.process.origin for source in survey.sources}
        self.source, self.is_imported = min(sources), survey.is_imported
        self.is_tape, self.is_dump = "replay" in sources, self.source == "flight-recorder"

    def member_at(self, comm: Array, rank: Array) -> Array:
        """Return the member with each rank in each communicator, or -1 if it was not recorded."""
        return groups.lookup((self.comm, self.rank), (comm, rank))

    def ranks(self, workers: Iterable[int]) -> list[int]:
        """Return the distinct world ranks of some workers, in order."""
        return sorted({self.world_rank[worker] for worker in workers})

    def describe(self, workers: list[int]) -> str:
        """Return text such as "Rank 11 (node2, GPU 3)"."""
        hosts = {self.host[worker] for worker in workers}
        places = [] if self.is_tape or len(hosts) > 1 else list(filter(None, hosts))
        if len(workers) == 1 and self.device[workers[0]] is not None:
            places.append(f"GPU {self.device[workers[0]]}")
        where = f" ({', '.join(places)})" if places else ""
        return named_ranks(self.ranks(workers)).capitalize() + where
