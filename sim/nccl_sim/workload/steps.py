"""Checks a workload's steps against the job, and turns them into plain numbers.

The word "step" has two meanings in a workload: one iteration of the job, and one `[[step]]` entry
of that iteration. Once an entry is checked it is called an item, and a step is the iteration.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from nccl_base.errors import Error
from nccl_base.operations import Algo, Op, Proto
from nccl_base.units import parse_ns
from nccl_sim import _host, limits
from nccl_sim.config.place import Place
from nccl_sim.config.schema import allow_only, given_keys
from nccl_sim.config.values import plain, shown, suggestion, whole
from nccl_sim.workload.comms import WORLD, CommFamily, find_comm, select_ranks
from nccl_sim.workload.definition import Step

FLOAT32 = _host.DTYPES.index("ncclFloat32")
INT8 = _host.DTYPES.index("ncclInt8")

_DTYPES = {name.removeprefix("nccl").lower(): index for index, name in enumerate(_host.DTYPES)}
_DTYPE_ALIASES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
    "double": "float64",
}
_MAIN_STREAM = "main"
_SCHEDULING_KEYS = ("stream", "wait", "sync", "repeat")
_KEYS_OF_ANY_STEP = ("ranks", *_SCHEDULING_KEYS)
_KEYS_OF_ANY_OP = ("op", "bytes", "dtype", "comm", "channels")
_KEYS_OF_OP = {
    Op.ALL_REDUCE: ("algo", "proto", "symmetric"),
    Op.ALL_GATHER: ("algo", "proto", "symmetric"),
    Op.REDUCE_SCATTER: ("algo", "proto", "symmetric"),
    Op.BROADCAST: ("algo", "proto", "root"),
    Op.REDUCE: ("algo", "proto", "root"),
    Op.ALL_TO_ALL: (),
    Op.SEND_RECV: ("shift",),
    Op.SEND: ("peer", "shift"),
    Op.RECV: ("peer", "shift"),
}


class ItemKind(str, Enum):
    """Each kind of item has the name of the key in a Step that makes it."""

    COMPUTE = "compute"
    HOST = "host"
    OP = "op"
    DO = "do"
    GROUP = "group"
    GRAPH = "graph"


@dataclass(frozen=True, eq=False)
class Call:
    """One operation, which is called on every communicator of a family.

    A family is all the communicators that share a name, such as the tensor-parallel groups.
    """

    place: Place
    op: Op
    comm: CommFamily
    count: int  # Elements. For AllGather, ReduceScatter and AllToAll, one rank's part of them.
    dtype: int = FLOAT32  # An index into `_host.DTYPES`.
    ranks: tuple[int, ...] | None = None  # The world ranks that call it. None means all.
    peer: int | None = None  # A rank of the communicator. For Broadcast and Reduce, the root.
    shift: int = 0  # With no `peer`, each rank's peer is its own rank plus this.
    channels: int = 0  # 0 lets the cost model choose.
    algo: Algo | None = None
    proto: Proto | None = None
    # The GPU's work counter includes this call and the host's does not. NCCL then reports the times
    # of the wrong operation. Only a fault makes such a call.
    is_uncounted: bool = False
    is_symmetric: bool = False

    @property
    def bytes(self) -> int:
        """Return the size as nccl-tests counts it."""
        parts = self.comm.size if self.op.is_sliced else 1
        return self.count * _host.DTYPE_BYTES[self.dtype] * parts

    @property
    def tasks_per_rank(self) -> int:
        """Count the collectives, sends and receives that one rank makes for this call."""
        if self.op is Op.ALL_TO_ALL:
            return 2 * self.comm.size
        return 2 if self.op is Op.SEND_RECV else 1


@dataclass(frozen=True, eq=False)
class Item:
    """An item is work for the host or the GPU, one NCCL kernel, or a list of other items."""

    kind: ItemKind
    time_ns: int = 0  # For COMPUTE and HOST.
    calls: tuple[Call, ...] = ()  # For OP and GROUP.
    body: tuple["Item", ...] = ()  # For DO and GRAPH.
    ranks: tuple[int, ...] | None = None  # The world ranks that run it. None means all.
    stream: int = 0
    wait: int | None = None  # The stream that it first waits for.
    sync: bool = False  # The host first waits for its GPU.
    repeat: int = 1


class StepPlanner:
    """Turns validated Steps into Items, and numbers the streams that they name."""

    def __init__(
        self, comms: dict[str, CommFamily], simulated_ranks: tuple[int, ...] | None = None
    ) -> None:
        """If `simulated_ranks` is given, only those ranks run, and they stand in for the rest."""
        self._comms = comms
        self._simulated_ranks = simulated_ranks
        # A model's steps are a few objects that are used again and again, so each is planned once.
        # The key has the identities of a step and of its parent's ranks, which are slow to hash.
        self._planned: dict[tuple[int, int, int, tuple[ItemKind, ...]], Item] = {}
        self._stream_numbers = {_MAIN_STREAM: 0}
        self._streams_with_work = {_MAIN_STREAM}
        self._waits: list[tuple[str, Place]] = []

    def plan(self, steps: Sequence[Step], workload_place: Place) -> tuple[Item, ...]:
        whole_job = Item(ItemKind.DO, ranks=self._simulated_ranks)
        items = tuple(
            self._item(step, workload_place.below("step", index), whole_job, enclosing=())
            for index, step in enumerate(steps)
        )
        for name, place in self._waits:
            if name not in self._streams_with_work:
                hint = suggestion(name, self._streams_with_work)
                raise place.error(f"no step runs on a stream named {name!r}. {hint}", "wait")
        return items

    def _item(
        self, step: Step, place: Place, parent: Item, enclosing: tuple[ItemKind, ...]
    ) -> Item:
        """Plan one step and those inside it, or return the item that was already made for it.

        `enclosing` has the kinds of the steps around it.
        """
        key = id(step), id(parent.ranks), parent.stream, enclosing
        if key not in self._planned:
            self._planned[key] = self._new_item(step, place, parent, enclosing)
        return self._planned[key]

    def _new_item(
        self, step: Step, place: Place, parent: Item, enclosing: tuple[ItemKind, ...]
    ) -> Item:
        kind = _kind_of(step, place)
        _check_nesting(step, place, kind, enclosing)
        item = self._empty_item(step, place, kind, parent)
        if kind is ItemKind.OP:
            return replace(item, calls=(self._call(step, place, item.ranks),))
        allow_only((kind.value, *_KEYS_OF_ANY_STEP), step, place, f"a step of {kind.value}")
        if kind in (ItemKind.COMPUTE, ItemKind.HOST):
            return replace(item, time_ns=parse_ns(step.compute or step.host or 0))
        body = tuple(
            self._item(inner, place.below(kind.value, index), item, (*enclosing, kind))
            for index, inner in enumerate(step.do or step.group or step.graph or ())
        )
        if not body:
            raise place.error("it is empty. List the steps that it holds.", kind.value)
        if kind is not ItemKind.GROUP:
            return replace(item, body=body)
        calls = tuple(inner.calls[0] for inner in body)
        if any(call.comm is not calls[0].comm for call in calls):
            raise place.error("a group's operations must share one comm. Split it in two.")
        return replace(item, calls=calls)

    def _empty_item(self, step: Step, place: Place, kind: ItemKind, parent: Item) -> Item:
        """Make an item with only the keys that any step may have, and no work yet.

        By default, it has its parent's ranks and stream.
        """
        ranks, stream, wait = parent.ranks, parent.stream, None
        if step.ranks is not None:
            with place.checking("ranks"):
                ranks = select_ranks(step.ranks, self._comms)
            if parent.ranks is not None:
                ranks = tuple(sorted(set(ranks) & set(parent.ranks)))
        if step.stream is not None:
            self._streams_with_work.add(step.stream)
            with place.checking("stream"):
                stream = self._stream_number(step.stream)
        if step.wait is not None:
            self._waits.append((step.wait, place))
            with place.checking("wait"):
                wait = self._stream_number(step.wait)
        return Item(
            kind,
            ranks=ranks,
            stream=stream,
            wait=wait,
            sync=bool(step.sync),
            repeat=step.repeat or 1,
        )

    def _stream_number(self, name: str) -> int:
        if name not in self._stream_numbers:
            if len(self._stream_numbers) == limits.MAX_STREAMS:
                raise Error(f"a workload may have {limits.MAX_STREAMS} streams. Use fewer.")
            self._stream_numbers[name] = len(self._stream_numbers)
        return self._stream_numbers[name]

    def _call(self, step: Step, place: Place, ranks: tuple[int, ...] | None) -> Call:
        """Check a step that has `op`, and turn its size in bytes into a count of elements."""
        op = Op(step.op)
        allow_only((*_KEYS_OF_ANY_OP, *_KEYS_OF_OP[op], *_KEYS_OF_ANY_STEP), step, place, op.value)
        with place.checking("comm"):
            comm = find_comm(step.comm or WORLD, self._comms)
        if step.bytes is None:
            raise place.error('bytes is missing. Add it, as in bytes = "25MiB".')
        n_bytes = max(int(step.bytes) // comm.size, 1) if op.is_sliced else int(step.bytes)
        with place.checking("dtype"):
            dtype = _default_dtype(n_bytes) if step.dtype is None else dtype_index(step.dtype)
        if self._simulated_ranks is None:
            _check_participants(step, place, op, comm, ranks)
        peer_key, peer = ("root", step.root) if op.is_rooted else ("peer", step.peer)
        if peer is not None:
            with place.checking(peer_key):
                peer = whole(0, comm.size - 1)(peer)
        return Call(
            place=place,
            op=op,
            comm=comm,
            count=max(n_bytes // _host.DTYPE_BYTES[dtype], 1),
            dtype=dtype,
            ranks=ranks,
            peer=peer,
            shift=1 if step.shift is None else step.shift,
            channels=step.channels or 0,
            algo=None if step.algo is None else Algo(step.algo),
            proto=None if step.proto is None else Proto(step.proto),
            is_symmetric=bool(step.symmetric),
        )


def _kind_of(step: Step, place: Place) -> ItemKind:
    """Return a step's kind. A step with only `wait` or `sync` is a compute of no length."""
    keys = given_keys(step)
    kinds = [kind for kind in ItemKind if kind.value in keys]
    if len(kinds) > 1:
        both = f"{kinds[0].value} and {kinds[1].value}"
        raise place.error(f"it has both {both}. Give each a [[step]] of its own.")
    if not kinds and step.wait is None and step.sync is None:
        raise place.error('it does nothing. Add op = "AllReduce" or compute = "5ms".')
    return kinds[0] if kinds else ItemKind.COMPUTE


def _check_nesting(
    step: Step, place: Place, kind: ItemKind, enclosing: tuple[ItemKind, ...]
) -> None:
    """Check that a step inside a group or a graph is allowed there."""
    if ItemKind.GROUP in enclosing:
        if kind is not ItemKind.OP or any(key in _SCHEDULING_KEYS for key in given_keys(step)):
            raise place.error(
                "a group is one kernel, and lists only operations. "
                "Put stream, wait, sync and repeat on the group itself."
            )
    elif ItemKind.GRAPH in enclosing and (
        kind in (ItemKind.HOST, ItemKind.GRAPH) or step.sync is not None
    ):
        raise place.error("a graph holds only GPU work. Move this out of it.")


def _check_participants(
    step: Step, place: Place, op: Op, comm: CommFamily, ranks: tuple[int, ...] | None
) -> None:
    """Check that a send or receive has one peer, and that anything else has whole communicators."""
    if op in (Op.SEND, Op.RECV):
        if (step.peer is None) == (step.shift is None):
            raise place.error(
                f"{op.value} needs either peer = 1 (a rank of its communicator), or "
                f"shift = {1 if op is Op.SEND else -1} (so many ranks on from each)."
            )
    elif ranks is not None:
        n_callers = np.isin(comm.ranks, ranks).sum(axis=1)
        if ((n_callers > 0) & (n_callers < comm.size)).any():
            raise place.error(
                f"{op.value} needs every rank of its communicator. For fewer, "
                "make a [[comm]] of those ranks, and name it with comm."
            )


def _default_dtype(n_bytes: int) -> int:
    """Return float32, or int8 if float32 does not divide the size."""
    return FLOAT32 if n_bytes % _host.DTYPE_BYTES[FLOAT32] == 0 else INT8


def dtype_index(given: str) -> int:
    """Look up a data type by any of its usual names."""
    name = plain(given).removeprefix("nccl")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in _DTYPES:
        raise Error(f"{shown(given)} is not a data type. {suggestion(name, _DTYPES)}")
    return _DTYPES[name]


def walk_items(items: Iterable[Item]) -> Iterator[Item]:
    """Yield these items, and all the items inside them."""
    for item in items:
        yield item
        yield from walk_items(item.body)


def count_items_and_calls(items: tuple[Item, ...], n_ranks: int) -> tuple[int, int]:
    """Return the number of items and the number of calls, with every repeat written out.

    The calls are summed over all ranks. An item of compute or host time counts as one call on each
    rank that runs it.
    """
    total_items = total_calls = 0
    for item in items:
        if item.body:
            n_items, n_calls = count_items_and_calls(item.body, n_ranks)
        elif item.calls:
            n_items, n_calls = len(item.calls), 0
            for call in item.calls:
                n_callers = call.comm.ranks.size if call.ranks is None else len(call.ranks)
                n_calls += call.tasks_per_rank * n_callers
        else:
            n_items, n_calls = 1, n_ranks if item.ranks is None else len(item.ranks)
        total_items += item.repeat * n_items
        total_calls += item.repeat * n_calls
    return total_items, total_calls
