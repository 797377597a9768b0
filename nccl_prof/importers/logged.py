"""The records that an importer fills in, and their conversion to the reader's processes."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Columns, rows_of
from nccl_prof.reader.fields import MAX_SANE_VALUE, fields_of
from nccl_prof.reader.shapes import Shape
from nccl_prof.reader.streams import KERNEL_CHANNELS, Context, ImportedRows, Process
from nccl_prof.reader.tables import State, Timing

_OP_COLUMNS = (
    "shape",
    "number",
    "seq",
    "peer",
    "bytes",
    "call_ns",
    "start_ns",
    "duration_ns",
    "timing",
    "state",
    "step",
)
_CHANNEL_COLUMNS = ("op", "channel", "start_ns", "duration_ns")


@dataclass(frozen=True)
class OpSignature:
    """The properties that many operations share, which are stored once for all of them."""

    func: str | None
    dtype: str | None = None
    algo: str | None = None
    proto: str | None = None
    stream: int | None = None
    region: str | None = None
    site: str | None = None

    @property
    def is_p2p(self) -> bool:
        return self.func in ("Send", "Recv")


def _columns(rows: "array[int]", names: tuple[str, ...]) -> Columns:
    """Split flat rows into columns. These are views, so writing to them changes the rows."""
    table = np.frombuffer(rows, np.int64).reshape(-1, len(names))
    return dict(zip(names, table.T, strict=True))


@dataclass(eq=False)
class Member:
    """A member is one rank's operations on one communicator. Times are Unix nanoseconds."""

    key: str  # It identifies the communicator, and is the same on all ranks.
    name: str | None
    rank: int
    n_ranks: int
    n_nodes: int | None = None
    device: int | None = None
    gpu_name: str | None = None
    world_ranks: list[int] | None = None  # The communicator's ranks, if the log lists them.
    n_not_logged: int = 0  # Operations that ran, but are missing from the log.
    last_seq: int | None = None  # The number of the latest collective, even if the log omits it.
    # The column "shape" holds each operation's index in this table.
    kinds: dict[OpSignature, int] = field(default_factory=dict)
    # These hold rows of `_OP_COLUMNS` and of `_CHANNEL_COLUMNS`, one row after another.
    _ops: "array[int]" = field(default_factory=lambda: array("q"))
    _channels: "array[int]" = field(default_factory=lambda: array("q"))

    def __len__(self) -> int:
        return len(self._ops) // len(_OP_COLUMNS)

    def add(
        self,
        kind: OpSignature,
        *,
        seq: int | None,
        size: int | None,
        number: int | None = None,
        peer: int | None = None,
        call_ns: int | None = None,
        start_ns: int | None = None,
        duration_ns: int | None = None,
        timing: Timing = Timing.GPU,
        state: State = State.DONE,
        step: int | None = None,
    ) -> None:
        """Add an operation. A value that is None, or absurdly large, is stored as unknown.

        `seq` pairs the operation with those of other ranks. `number` is its place in this member's
        own order of calls, which by default is the order of adding. `size` is in bytes.
        """
        row = (
            self.kinds.setdefault(kind, len(self.kinds)),
            len(self) + 1 if number is None else number,
            seq,
            -1 if peer is None else peer,
            size,
            call_ns,
            start_ns,
            duration_ns,
            Timing.NONE if duration_ns is None else timing,
            state,
            step,
        )
        self._ops.extend([UNKNOWN if v is None or v >= MAX_SANE_VALUE else v for v in row])

    def add_channel(self, channel: int, start_ns: int, end_ns: int) -> None:
        """Add a channel's times, on the host's clock, to the latest operation."""
        self._channels.extend((len(self) - 1, channel, start_ns, end_ns - start_ns))

    @property
    def ops(self) -> Columns:
        return _columns(self._ops, _OP_COLUMNS)

    def series(self) -> Array:
        """Number the distinct pairs of function and peer, and return each operation's number."""
        funcs = sorted({kind.func or "" for kind in self.kinds})
        func = np.array([funcs.index(kind.func or "") for kind in self.kinds], np.int64)
        return groups.factorize(func[self.ops["shape"]], self.ops["peer"])

    def as_context(self, process: Process, number: int, source: str) -> Context:
        """Convert the member to what the reader makes of one communicator in a trace file."""
        order = np.argsort(self.ops["number"], kind="stable")
        ops, channels = rows_of(self.ops, order), _columns(self._channels, _CHANNEL_COLUMNS)
        channels["op"] = np.argsort(order)[channels["op"]]
        # A key such as "0x1f" is NCCL's own communicator id. For any other, a hash stands in.
        digest = hashlib.sha256(f"{source} {self.key}".encode()).digest()
        is_id = self.key.startswith("0x")
        identity = fields_of(
            comm_id=int(self.key, 16) % 2**64 if is_id else int.from_bytes(digest[:8], "little"),
            name=self.name,
            rank=self.rank,
            n_ranks=self.n_ranks,
            n_nodes=self.n_nodes,
            device=self.device,
            gpu_name=self.gpu_name,
            started_ns=process.started_ns,
            mask=KERNEL_CHANNELS if self._channels else 0,
        )
        last = None if self.last_seq is None else fields_of(seq=self.last_seq)
        return Context(
            process,
            number,
            identity,
            fields_of(last_issued=last),
            imported=ImportedRows(
                ops,
                rows_of(channels, np.argsort(channels["op"], kind="stable")),
                [Shape(**vars(kind), is_p2p=kind.is_p2p) for kind in self.kinds],
                self.n_not_logged,
            ),
            world_ranks=self.world_ranks,
        )


@dataclass(eq=False)
class LoggedProcess:
    """One process in a log. The keys of `facts` are the names of a trace's `process` fields."""

    source: str
    facts: dict[str, Any]
    members: list[Member]
    is_cut_short: bool = False
    times_ns: list[int] = field(default_factory=list)  # Other times at which it was alive.
    notes: list[str] = field(default_factory=list)  # For the user. A report shows each one once.

    def span_ns(self) -> tuple[int, int] | None:
        """Return the first and the last time that is known of the process."""
        times = [np.array(self.times_ns, np.int64)]
        for ops in (member.ops for member in self.members):
            ends = np.where(ops["start_ns"] < 0, -1, ops["start_ns"] + ops["duration_ns"].clip(0))
            times += [ops["call_ns"], ops["start_ns"], ends]
        joined = np.concatenate(times)
        known = joined[(joined >= 0) & (joined < MAX_SANE_VALUE)]
        return (int(known.min()), int(known.max())) if len(known) else None

    def as_process(self) -> Process:
        first_ns, last_ns = self.span_ns() or (0, 0)
        times = dict.fromkeys(("started_ns", "begin_ns", "unix_ns"), first_ns)
        fields = fields_of(
            source=self.source, warnings="\n".join(self.notes), **times, **self.facts
        )
        process = Process(fields, fields, fields_of(exited=1), last_ns, cut_short=self.is_cut_short)
        process.contexts = [
            member.as_context(process, number, self.source)
            for number, member in enumerate(self.members, 1)
        ]
        return process
