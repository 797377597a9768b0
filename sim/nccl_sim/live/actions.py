"""Extracts one rank's actions from a step's program, and splits their calls into channels.

A *program* is the tables that say what every rank does in a step. An *action* is one kernel on one
rank, and a *task* is one NCCL call in it. A *match* joins the tasks of a collective, or a send and
its receive. A *move* is one copy or sum on the device. Messages are received into a buffer called
the *inbox*, and sent from the *outbox*.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from nccl_base.operations import Op
from nccl_sim import _host
from nccl_sim.engine.program import NEVER, NONE, SYNC_ALL, Columns, Program, TaskFlag, func_index
from nccl_sim.limits import MAX_CHANNELS
from nccl_sim.live.ring import Move, RankOp, aligned, moves_by_channel
from nccl_sim.model.layout import Layout
from nccl_sim.workload.definition import FaultKind

_UINT8 = _host.DTYPES.index("ncclUint8")
_REDUCING_OPS = (Op.ALL_REDUCE, Op.REDUCE_SCATTER, Op.REDUCE)


@dataclass(frozen=True)
class Slowdown:
    """A fault that slows some channels of a call."""

    channels: int  # A bit mask.
    delay_ns: int  # NEVER for a hang.
    factor: float

    def extra_ns(self, usual_ns: int, n_shares: int = 1) -> int:
        """Return the time to add to work that usually takes `usual_ns`.

        If the delay is spread over `n_shares` pieces of work, this is the time for one of them.
        """
        if self.delay_ns == NEVER:
            return NEVER
        return self.delay_ns // n_shares + round((self.factor - 1) * usual_ns)


@dataclass(frozen=True, eq=False)
class Call:
    """One NCCL call of this rank: a task of the program, joined with its match."""

    rank_op: RankOp
    dtype: int
    count: int
    match: int  # The same on every rank that takes part.
    graph: int  # The same for a captured call and its replays. NONE outside a CUDA graph.
    flags: int
    algo: int
    proto: int
    channels: int  # A bit mask.
    is_mismatched: bool  # A fault made the ranks disagree about this call, so it never ends.
    slow_channels: tuple[Slowdown, ...]
    slow_links: tuple[Slowdown, ...]  # Only the links on which this rank sends.

    @property
    def data_dtype(self) -> int:
        """Return the type of the data that is really moved. A copy moves random bytes."""
        return self.dtype if self.rank_op.op in _REDUCING_OPS else _UINT8

    def for_plugin(self, api_handle: int = 0) -> _host.LiveCall:
        """Describe the call to the plugin's host. A replay gives the handle of its capture."""
        return _host.LiveCall(
            func_index(self.rank_op.op),
            self.dtype,
            self.count,
            self.rank_op.peer,
            self.algo,
            self.proto,
            self.channels,
            bool(self.flags & TaskFlag.SAME_WORK),
            api_handle,
        )


@dataclass(frozen=True)
class ChannelWork:
    """The moves of one call on one channel."""

    call_index: int  # Within its stage.
    channel: int
    moves: list[Move]
    # Its messages use the same range of the inbox and of the outbox.
    box_offset: int
    box_bytes: int


@dataclass(frozen=True, eq=False)
class Stage:
    """The calls that a kernel runs at once: one collective, or some sends and receives."""

    calls: tuple[Call, ...]

    @cached_property
    def works(self) -> list[ChannelWork]:
        """List the work of each call on each channel, each with its own range of the boxes."""
        works = []
        box_offset = 0
        for index, call in enumerate(self.calls):
            channels = channels_in(call.channels)
            by_channel = moves_by_channel(call.rank_op, len(channels))
            for channel, moves in zip(channels, by_channel, strict=True):
                box_bytes = aligned(max(move.n_bytes for move in moves))
                works.append(ChannelWork(index, channel, moves, box_offset, box_bytes))
                box_offset += box_bytes
        return works

    @property
    def box_bytes(self) -> int:
        return self.works[-1].box_offset + self.works[-1].box_bytes

    @cached_property
    def output_offsets(self) -> list[int]:
        """Return where each call's output starts, followed by where the last one's ends."""
        sizes = (aligned(call.rank_op.output_bytes) for call in self.calls)
        return list(accumulate(sizes, initial=0))


@dataclass(frozen=True, eq=False)
class Action:
    """One kernel of this rank: NCCL's, or the application's own work if it has no stages."""

    host_ns: int  # The host's time before the call.
    gpu_ns: int  # The GPU's time before NCCL's kernel, or the length of the application's kernel.
    member: int  # This rank in the kernel's communicator, as an index into the layout.
    stream: int
    flags: int
    syncs: bool  # The host first waits for all of the rank's streams.
    after: tuple[int, ...]  # The actions that it waits for, as indexes into the rank's own list.
    stages: tuple[Stage, ...]

    @property
    def calls(self) -> list[Call]:
        return [call for stage in self.stages for call in stage.calls]


def channels_in(bits: int) -> list[int]:
    """List the channels in a bit mask."""
    return [
        channel for channel in range(min(bits.bit_length(), MAX_CHANNELS)) if bits >> channel & 1
    ]


def _row_as_dict(columns: Columns, index: int) -> dict[str, int]:
    return {name: int(column[index]) for name, column in columns.items()}


def _unsigned(bits: int) -> int:
    """Turn a mask of channels from a signed 64-bit column into a non-negative int."""
    return bits % (1 << MAX_CHANNELS)


def _slowdowns(program: Program, match: dict[str, int], sender: int) -> tuple[Slowdown, ...]:
    """Return a match's slow links from this sender, or its slow channels if `sender` is NONE."""
    if program.drag_faults is None:
        return ()
    slowdowns = []
    for index in range(match["first_drag"], match["first_drag"] + match["n_drags"]):
        row, fault = _row_as_dict(program.drags, index), program.drag_faults[index]
        if row["sender"] == sender:
            delay_ns = NEVER if fault.kind is FaultKind.HANG else fault.delay_ns
            slowdowns.append(Slowdown(_unsigned(row["channels"]), delay_ns, fault.factor))
    return tuple(slowdowns)


def _make_call(program: Program, layout: Layout, member: int, index: int) -> Call:
    task = _row_as_dict(program.tasks, index)
    match = _row_as_dict(program.matches, task["match"])
    rank, n_ranks = int(layout.rank[member]), int(layout.n_ranks[layout.comm[member]])
    n_bytes = task["count"] * _host.DTYPE_BYTES[task["dtype"]]
    return Call(
        RankOp(Op(_host.FUNCS[task["func"]]), rank, n_ranks, n_bytes, task["peer"]),
        dtype=task["dtype"],
        count=task["count"],
        match=task["match"],
        graph=task["graph"],
        flags=task["flags"],
        algo=match["algo"],
        proto=match["proto"],
        channels=_unsigned(match["channels"]),
        is_mismatched=match["transfer_ns"] == NEVER,
        slow_channels=_slowdowns(program, match, NONE),
        slow_links=_slowdowns(program, match, int(layout.world_rank[member])),
    )


def _group_into_stages(calls: list[Call]) -> tuple[Stage, ...]:
    stages: list[list[Call]] = []
    for call in calls:
        if call.flags & TaskFlag.SAME_STAGE:
            stages[-1].append(call)
        else:
            stages.append([call])
    return tuple(Stage(tuple(stage)) for stage in stages)


def actions_of(program: Program, layout: Layout, world_rank: int) -> list[Action]:
    """Return one rank's actions, in the order in which its host issues them."""
    own = np.flatnonzero(program.actions["rank"] == world_rank).tolist()
    position_of = {index: position for position, index in enumerate(own)}
    actions = []
    for row in (_row_as_dict(program.actions, index) for index in own):
        tasks = range(row["first_task"], row["first_task"] + row["n_tasks"])
        earlier = row["after_comm"], row["after_event"]
        actions.append(
            Action(
                host_ns=row["host_ns"],
                gpu_ns=row["gpu_ns"],
                member=row["member"],
                stream=row["stream"],
                flags=row["flags"],
                syncs=row["sync"] == SYNC_ALL,
                after=tuple(position_of[index] for index in earlier if index != NONE),
                stages=_group_into_stages(
                    [_make_call(program, layout, row["member"], task) for task in tasks]
                ),
            )
        )
    return actions
