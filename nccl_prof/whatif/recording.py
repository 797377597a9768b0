"""Takes from a trace what the simulator needs to run it again.

A *worker* is a rank of the job, and a *member* is one rank of one communicator. A *shape* holds
what many operations have in common, such as their function, data type and algorithm.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nccl_base.errors import Error
from nccl_base.units import counted, named_ranks
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Columns, first_known, joined, rows_of
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.metadata import CommRow, TraceMetadata
from nccl_prof.reader.shapes import ShapeTable
from nccl_prof.reader.tables import Ops
from nccl_sim import _host, limits
from nccl_sim.engine.recording import Recording, without_overlaps
from nccl_sim.model.layout import Layout, lay_out

_RUNNABLE = tuple(name for name in _host.FUNCS if name != "SendRecv")
# Some logs give an all-to-all without its sends. An AllGather can stand in for it: each rank waits
# for all the others, and gets all but its own share of the bytes. This offset is added to a
# stand-in's sequence number, so that it is never matched with a real AllGather.
_STAND_IN_SEQ = 2**40
# An algorithm or a protocol that is not known is taken to be Ring, or Simple.
_DEFAULT_ALGO, _DEFAULT_PROTO = 1, 2


@dataclass(frozen=True)
class RecordingWithNotes:
    recording: Recording
    notes: list[str]


def _indexes_in(names: Sequence[str | None], known: Sequence[str], otherwise: int) -> Array:
    """Return the index of each name in `known`, or `otherwise` for a name that is not there."""
    return np.array([known.index(name) if name in known else otherwise for name in names], np.int64)


def runnable_rows(
    ops: Ops, op: Array, index: MemberIndex, shapes: ShapeTable, with_stand_ins: bool = True
) -> Columns:
    """Return the operations that can be run again, as the columns that a `Recording` has.

    `op` has the number in the trace of each of `ops`. Each operation is put on channel 0 alone.

    With `with_stand_ins`, an all-to-all that the log gives without its sends becomes an AllGather.
    """
    shape, n_ranks, rank = ops.shape, index.n_ranks[ops.member], index.rank[ops.member]
    is_stand_in = shapes.where(lambda each: with_stand_ins and each.func == "AlltoAll")
    funcs = [
        "AllGather" if stands_in else s.func
        for s, stands_in in zip(shapes.all, is_stand_in, strict=True)
    ]
    peer = ops.peer.clip(0) * (shapes.flag("is_p2p") | shapes.flag("has_root"))[shape]
    streams = sorted({each.stream for each in shapes.all}, key=repr)
    columns = {
        "op": op,
        "member": ops.member,
        "func": _indexes_in(funcs, _host.FUNCS, 0)[shape],
        "dtype": _indexes_in([each.dtype for each in shapes.all], _host.DTYPES, 0)[shape],
        "algo": _indexes_in([each.algo for each in shapes.all], _host.ALGOS, _DEFAULT_ALGO)[shape],
        "proto": _indexes_in([each.proto for each in shapes.all], _host.PROTOS, _DEFAULT_PROTO)[
            shape
        ],
        "stream": np.array([streams.index(each.stream) for each in shapes.all], np.int64)[shape],
        "peer": peer.astype(np.int64),
        "bytes": ops.bytes,
        "seq": ops.seq + _STAND_IN_SEQ * is_stand_in[shape],
        "number": ops.number,
        "kernel": ops.number - ops.position,
        "call_ns": first_known(ops.call_ns, ops.start_ns),
        "has_call": (ops.call_ns != UNKNOWN) & ~shapes.flag("is_replay")[shape],
        "start_ns": ops.start_ns,
        "end_ns": ops.start_ns + ops.duration_ns,
        "channels": np.ones(len(ops), np.int64),
    }
    is_usable = (
        (ops.start_ns != UNKNOWN) & (ops.duration_ns >= 0) & (ops.bytes >= 0) & (ops.seq >= 0)
    )
    is_usable &= ops.enqueued & (ops.number >= 0) & (rank < n_ranks) & (peer < n_ranks)
    return rows_of(columns, is_usable & (_indexes_in(funcs, _RUNNABLE, -1) >= 0)[shape])


def _nodes(hosts: dict[int, str], n_ranks: int, largest: CommRow) -> Array:
    """Return each rank's node.

    Host names decide, unless ranks are missing or NCCL was told that one host is several nodes. The
    ranks are then spread evenly.
    """
    number = {host: index for index, host in enumerate(dict.fromkeys(hosts.values()))}
    n_nodes = max(largest.n_nodes or 0, len(number))
    if len(hosts) == n_ranks and len(number) == n_nodes:
        return np.array([number[hosts[rank]] for rank in range(n_ranks)])
    return np.arange(n_ranks) * n_nodes // n_ranks


def _layout(metadata: TraceMetadata) -> tuple[Layout, frozenset[int], Array]:
    """Return the job's layout, and the ranks that were not recorded.

    The third result maps the trace's number for each communicator to its index in the layout.
    """
    hosts = {worker.world_rank: worker.host or "" for worker in metadata.workers}
    world_ranks: dict[int, dict[int, int]] = defaultdict(dict)
    for member in metadata.members:
        if member.rank < metadata.comms[member.comm].n_ranks:
            world_ranks[member.comm][member.rank] = metadata.workers[member.worker].world_rank
    comms = [comm for comm in metadata.comms if comm.comm in world_ranks]  # The largest is first.
    n_ranks = max(max(hosts) + 1, comms[0].n_ranks)
    if n_ranks > limits.MAX_RANKS or sum(comm.n_ranks for comm in comms) > limits.MAX_MEMBERS:
        raise Error(f"{metadata.path} has more ranks or communicators than can be simulated.")
    missing = sorted(set(range(n_ranks)) - hosts.keys())
    members = []
    for comm in comms:
        ranks = np.full(comm.n_ranks, -1)
        ranks[list(world_ranks[comm.comm])] = list(world_ranks[comm.comm].values())
        # The trace does not say who the unrecorded members are. Fill them in with the missing world
        # ranks, and then with any others that are not in this communicator.
        if n_unseen := int((ranks < 0).sum()):
            spare = np.setdiff1d(np.arange(n_ranks), [*ranks, *missing])
            ranks[ranks < 0] = [*missing, *spare][:n_unseen]
        members.append((comm.name, ranks))
    layout_comm = np.zeros(len(metadata.comms), np.int64)
    layout_comm[[comm.comm for comm in comms]] = np.arange(len(comms))
    return lay_out(_nodes(hosts, n_ranks, comms[0]), members), frozenset(missing), layout_comm


def recording_of(ops: Columns, metadata: TraceMetadata) -> Recording:
    """Make a recording of what `runnable_rows` returned."""
    if len(ops["op"]) == 0:
        raise Error(
            f"none of the operations in {metadata.path} has a time. See `nccl-prof report`."
        )
    layout, unprofiled, layout_comm = _layout(metadata)
    member = layout.first_member[layout_comm[metadata.index.comm]] + metadata.index.rank
    gpu_names = frozenset(filter(None, (worker.gpu_name for worker in metadata.workers)))
    ops = without_overlaps(ops | {"member": member[ops["member"]]})
    return Recording(layout, unprofiled, ops, gpu_names)


class Recorder:
    """Collects all of a trace's timed operations, with their channels.

    The trace is read in *windows*, which are batches of operations. `summarise` is called for each
    window, `add` with each of its results, and `result` at the end.
    """

    def __init__(self, with_stand_ins: bool) -> None:
        self._with_stand_ins = with_stand_ins
        self._parts: list[Columns] = []
        self._n_by_func = Counter[str | None]()

    def summarise(self, window: Window) -> tuple[Columns, dict[str | None, int]]:
        """Return a window's runnable operations, and a count of all its operations by function."""
        rows, shapes = np.arange(len(window)), window.shapes
        ops = runnable_rows(
            window.ops, window.first_op + rows, window.index, shapes, self._with_stand_ins
        )
        channels = window.batch.channels_of(ops["op"] - window.first_op)
        channel = channels.channel.astype(np.int64) % limits.MAX_CHANNELS
        # Each channel of an operation is counted once, so the sum of their bits is the mask.
        once = groups.first_rows(groups.factorize(channels.row, channel))
        masks = groups.group_sum(1 << channel[once], channels.row[once], len(rows))
        ops["channels"] = np.where(masks, masks, 1)[ops["op"] - window.first_op]
        return ops, dict(
            zip(shapes.funcs, np.bincount(shapes.func[window.shape]).tolist(), strict=False)
        )

    def add(self, summary: tuple[Columns, dict[str | None, int]]) -> None:
        """Keep a window's operations. Past the limit, only count them for `result` to refuse."""
        self._n_by_func.update(summary[1])
        if self._n_by_func.total() <= limits.MAX_CALLS_IN_STEP:
            self._parts.append(summary[0])

    def result(self, facts: TraceFacts) -> RecordingWithNotes:
        """Return the recording, with notes on what was left out."""
        path, n_ops = facts.metadata.path, facts.totals.n_ops
        if n_ops > limits.MAX_CALLS_IN_STEP:
            raise Error(
                f"{path} has {n_ops:,} operations, and the limit here is "
                f"{limits.MAX_CALLS_IN_STEP:,}. Take only its end, with --last."
            )
        recording = recording_of(joined(self._parts), facts.metadata)
        notes, n_left_out = facts.source_notes, n_ops - len(recording.ops["seq"])
        for func in sorted(filter(None, (+self._n_by_func).keys() - set(_RUNNABLE))):
            if func == "AlltoAll" and self._with_stand_ins:
                notes.append(f"{path} gives AlltoAll without its sends, so it is run as AllGather.")
            else:
                count = self._n_by_func[func]
                notes.append(f"{path}: left out {count:,} {func}, whose sends it does not give.")
                n_left_out -= count
        if n_left_out:
            notes.append(
                f"{path}: left out {counted(n_left_out, 'operation')} with no trusted time."
            )
        if not facts.metadata.is_complete:
            notes.append(f"{path} does not hold every operation. The others count as gaps.")
        if recording.unprofiled:
            notes.append(f"{path} lacks {named_ranks(recording.unprofiled)}, which is left out.")
        return RecordingWithNotes(recording, notes)
