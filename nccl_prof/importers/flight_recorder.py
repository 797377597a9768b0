"""Reads a PyTorch flight recorder dump: one rank's latest calls, or only its unfinished ones.

`flight_groups.py` then puts the dumps of all ranks together.
"""

import re
from collections import Counter
from pathlib import PurePath
from typing import Any

from nccl_prof.importers import torch_names, values
from nccl_prof.importers.flight_groups import Dump, Entry, GroupStatus, finish
from nccl_prof.importers.json_stream import Document
from nccl_prof.importers.logged import OpSignature
from nccl_prof.importers.plain_pickle import read_pickle
from nccl_prof.importers.problems import DamagedError
from nccl_prof.importers.registry import Capabilities, Importer, Unchecked
from nccl_prof.importers.unpacking import Log, Stream
from nccl_prof.reader.call_sites import Frame, call_site
from nccl_prof.reader.tables import State

_STATES = {"completed": State.DONE, "started": State.RUNNING, "scheduled": State.QUEUED}
# A send's name has "0->1", and a receive's "0<-1". The rank's own number comes first.
_PEERS = re.compile(r"\d{1,7}(?:->|<-)(?P<peer>\d{1,7})")
_KEYS = ("entries", "pg_config", "pg_status")  # A dump has at least one of these at its top level.
# These limit the work that one record can cause, since a dump cannot be trusted.
_MAX_TENSORS = 4096
_MAX_FRAMES = 256
_BACKEND = re.compile(r"[\w-]{1,32}")
# These do not communicate on a GPU. Any other backend, such as ncclx or xccl, is read like NCCL.
_CPU_BACKENDS = ("gloo", "mpi", "fake")


def is_pickle(stream: Stream) -> bool:
    """Tell whether the stream begins with the header of pickle protocol 2 to 5."""
    return bool(re.match(rb"\x80[\x02-\x05]", stream.head))


def recognises(stream: Stream) -> bool:
    if is_pickle(stream):
        return any(key.encode() in stream.head for key in _KEYS)
    head = stream.head_text.lstrip()
    return head.startswith("{") and any(re.search(rf'"{key}"\s*:', head) for key in _KEYS)


class _TensorSizes:
    """Adds up tensors' sizes. Results are cached, since a pickle may refer to one list often."""

    def __init__(self) -> None:
        # The keys are the lists' ids. The values keep the lists alive, so that no id is reused.
        self._known: dict[tuple[int, int], tuple[object, int | None]] = {}

    def total_bytes(self, record: dict[str, Any], direction: str) -> int | None:
        """Return the size of a record's "input" or "output" tensors, if all of it is known."""
        shapes = values.sequence(record.get(f"{direction}_sizes"))
        dtypes = values.sequence(record.get(f"{direction}_dtypes"))
        if not 0 < len(shapes) == len(dtypes) <= _MAX_TENSORS:
            return None
        if (key := (id(shapes), id(dtypes))) not in self._known:
            self._known[key] = (shapes, dtypes), _total_bytes(shapes, dtypes)
        return self._known[key][1]


def _total_bytes(shapes: list[object], dtypes: list[object]) -> int | None:
    total = 0
    for shape, dtype in zip(shapes, dtypes, strict=True):
        count, (_, element_bytes) = torch_names.n_elements(shape), torch_names.dtype_of(dtype)
        if count is None or element_bytes is None:
            return None
        total += count * element_bytes
    return total


def _site_of(frames: object) -> str | None:
    """Describe the line of the user's code that made a call, from a record's stack frames."""
    return call_site(
        Frame(
            values.text(frame.get("name")) or "?",
            values.text(frame.get("filename")) or "?",
            values.integer(frame.get("line")) or 0,
        )
        for frame in map(values.mapping, values.sequence(frames)[:_MAX_FRAMES])
    )


class _Sites:
    """Finds each record's line of code. A pickle may refer to one stack from many records."""

    def __init__(self) -> None:
        self._by_id: dict[int, str | None] = {}

    def of(self, frames: object) -> str | None:
        """Return the call site for a record's "frames".

        From a pickle, that is a list, which must stay alive because the cache uses its id. From
        JSON, it is the text that `_contents` has already made of the list.
        """
        if not isinstance(frames, list):
            return values.text(frames)
        if id(frames) not in self._by_id:
            self._by_id[id(frames)] = _site_of(frames)
        return self._by_id[id(frames)]


def _parse_entry(
    raw: dict[str, Any], sizes: _TensorSizes, sites: _Sites, dropped: Counter[str]
) -> Entry | None:
    """Convert one record of a dump. A record that is of no use is counted in `dropped` instead."""
    backend, _, name = (values.text(raw.get("profiling_name")) or "").partition(":")
    group = next(map(values.text, values.sequence(raw.get("process_group"))), None)
    # Before PyTorch 2.4 sends and collectives shared one count.
    seq = values.integer(raw.get("collective_seq_id", raw.get("seq_id")))
    if seq is None or not name or not _BACKEND.fullmatch(backend):
        dropped["that could not be read"] += 1
        return None
    if backend in _CPU_BACKENDS:
        dropped[f"of the {backend} backend"] += 1
        return None
    dtypes, peer_match = values.sequence(raw.get("input_dtypes")), _PEERS.search(name)
    dtype = torch_names.dtype_of(next(iter(dtypes), None))[0]
    signature = OpSignature(torch_names.func_of(name), dtype, site=sites.of(raw.get("frames")))
    return Entry(
        group=group or str(values.integer(raw.get("pg_id"))),
        local_id=values.integer(raw.get("pg_id")),
        kind=signature,
        is_p2p=signature.is_p2p or raw.get("is_p2p") is True,
        # A call such as allreduce_coalesced has tensors, and is tracked like any other.
        ends_batch=name == "coalesced"
        or (name.endswith("_coalesced") and not raw.get("input_sizes")),
        is_always_in_batch=name.endswith("_oop"),
        collective_seq=seq,
        p2p_seq=values.integer(raw.get("p2p_seq_id")),
        peer=int(peer_match["peer"]) if peer_match else None,
        input_bytes=sizes.total_bytes(raw, "input"),
        output_bytes=sizes.total_bytes(raw, "output"),
        call_ns=values.integer(raw.get("time_created_ns")),
        duration_ns=values.scaled(raw.get("duration_ms"), 10**6),
        state=_STATES.get(values.text(raw.get("state")) or "", State.UNKNOWN),
    )


def _contents(stream: Stream) -> dict[str, Any]:
    """Decode a dump from pickle or JSON. In JSON, each large stack is reduced to its call site."""
    if is_pickle(stream):
        return values.mapping(read_pickle(stream))
    document, contents = Document(stream), dict[str, Any]()
    for key in document.keys():  # noqa: SIM118 (it is no dict)
        if key == "entries" and document.peek() == "[":
            contents[key] = [
                raw | {"frames": _site_of(raw.get("frames"))}
                for raw in map(values.mapping, document.items())
            ]
        else:
            contents[key] = document.value()
    return contents


def _rank_of(name: PurePath, groups: list[list[int]]) -> int:
    """Work out whose dump this is, since a dump does not say.

    The rank is a member of each of the dump's groups. If that leaves several, the path decides.
    """
    known = [set(ranks) for ranks in groups if ranks]
    possible = set.intersection(*known) if known else set()
    if len(possible) == 1:
        return possible.pop()
    for rank in (
        torch_names.rank_in(name.name),
        torch_names.rank_in(name.parent.name, only_named=True),
    ):
        if rank is not None and (rank in possible or not possible):
            return rank
    raise DamagedError("neither it nor its name says whose dump it is. End its name with the rank")


def _group_status(contents: dict[str, Any]) -> dict[int, GroupStatus]:
    return {
        local_id: GroupStatus(
            values.integer(values.mapping(status).get("last_enqueued_collective")),
            values.integer(values.mapping(status).get("last_completed_collective")),
        )
        for key, status in values.mapping(contents.get("pg_status")).items()
        if (local_id := values.integer(key)) is not None
    }


def read(log: Log) -> list[Dump]:
    contents = _contents(log.stream)
    if contents.keys().isdisjoint(_KEYS):
        raise DamagedError("it is not a flight recorder dump")
    records = list(map(values.mapping, values.sequence(contents.get("entries"))))
    configs = {
        name: values.mapping(config)
        for name, config in values.mapping(contents.get("pg_config")).items()
    }
    # A pickle may refer to one long list from many groups, so each list is parsed only once.
    unparsed = {id(config.get("ranks")): config.get("ranks") for config in configs.values()}
    rank_lists = {key: values.rank_list(value) for key, value in unparsed.items()}
    groups = {
        values.text(name) or "": (
            torch_names.group_name(config.get("desc")),
            rank_lists[id(config.get("ranks"))],
        )
        for name, config in configs.items()
    }
    sizes, sites = _TensorSizes(), _Sites()
    entries = [entry for raw in records if (entry := _parse_entry(raw, sizes, sites, log.dropped))]
    if records and not entries:
        reason = log.dropped.most_common(1)[0][0]
        raise DamagedError(f"it holds no call to NCCL, and only records {reason}")
    counts_from_zero = all(raw.get("record_id") == index for index, raw in enumerate(records))
    version = contents.get("nccl_version", contents.get("comm_lib_version"))
    dump = Dump(
        name=log.name,
        rank=_rank_of(log.name, list(rank_lists.values())),
        entries=entries,
        is_whole=bool(records) and counts_from_zero,
        groups=groups,
        status=_group_status(contents),
        nccl_version=values.version_code(version),
    )
    return [dump]


IMPORTER = Importer(
    recognises=recognises,
    claims_named_file=is_pickle,
    read=read,
    finish=finish,
    capabilities=Capabilities(
        origin="From PyTorch's flight recorder.",
        note="A flight recorder dump has a rank's latest calls, but not when they ran, and "
        "durations only with TORCH_NCCL_ENABLE_TIMING=1. Without that, what is listed as queued "
        "may have started. A dump does not say how long anything waited, so unfinished counts as "
        "stuck.",
        unchecked=(
            Unchecked(
                ("straggler", "slow_channel", "slow_link", "slow_stage", "imbalance", "slowdown"),
                "Stragglers, slow channels and slow links: a dump does not say when anything ran.",
            ),
        ),
    ),
)
