"""Carries out one stage of a kernel: moves on the device, messages between them, and a check.

A *stage* is the calls of a kernel that run at once. A *work* is what one call does on one channel.
It consists of *moves*, which are copies or sums on the device, with a *hop* of messages between one
move and the next.

The device writes each work's start and end to the channel's *counter rings*, which are ring
buffers. The *poller* is the thread that reads them and tells the plugin.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from nccl_base.errors import Error
from nccl_base.units import format_bytes
from nccl_sim import _host
from nccl_sim.devices.results import Event
from nccl_sim.engine.program import TaskFlag
from nccl_sim.live.actions import ChannelWork, Stage, channels_in
from nccl_sim.live.device_runner import DeviceRunner, Workspace
from nccl_sim.live.exchange import Exchange, Mark, SendLog
from nccl_sim.live.loop import FOREVER, NEXT_TURN, Coroutine, Loop, sleep, wait_until
from nccl_sim.live.member import Member
from nccl_sim.live.patterns import Patterns, shift_bytes
from nccl_sim.live.ring_step import NO_OFFSET, Instruction, RingKind, ring_index

# The device waits rather than get more than half a ring ahead of the poller. So even if the poller
# is not scheduled for a while, no timestamp is overwritten before it is read.
_MAX_UNPOLLED = _host.RINGS_SHAPE[1] // 2
# A check compares this many blocks before it lets the rank's other streams run.
_BLOCKS_PER_TURN = 8


@dataclass(eq=False)
class RankState:
    """The resources that all of a rank's operations use, and the totals that they add to."""

    loop: Loop
    runner: DeviceRunner
    patterns: Patterns
    send_log: SendLog = field(default_factory=SendLog)
    n_checked: int = 0
    event_ns: int = 0  # The time in operations, by the device's own events.
    longest_op_ns: int = 0


@dataclass(eq=False)
class Operation:
    """One run of one stage, on one rank."""

    state: RankState
    member: Member
    workspace: Workspace
    stage: Stage
    enqueued: Sequence[_host.LiveCall]  # One for each of the stage's calls.
    step: int
    # The values that it gives to each channel's work counter.
    _counters: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    _kernel_events: list[Event] = field(default_factory=list)

    def run(self) -> Coroutine[None]:
        """Number the works, move the data and check the result. A fault may make this hang."""
        member, state = self.member, self.state
        yield from wait_until(lambda: member.n_ended - member.events.n_stopped <= _MAX_UNPOLLED)
        for enqueued in self.enqueued:
            for channel in channels_in(enqueued.works):
                member.n_works[channel] += 1
                self._counters[channel].append(member.n_works[channel])
        if self.stage.calls[0].is_mismatched:
            yield from self._start_and_hang()
        began_ns = time.monotonic_ns()
        yield from self._move_data()
        member.n_ended += sum(enqueued.watched.bit_count() for enqueued in self.enqueued)
        state.longest_op_ns = max(state.longest_op_ns, time.monotonic_ns() - began_ns)
        state.event_ns += self._kernel_events[-1].end_ns - self._kernel_events[0].start_ns
        yield from self._check_output()
        # A check's time depends on the OS scheduler. Without a barrier, the rank whose check was
        # slowest would look late in the next collective.
        if not self.stage.calls[0].rank_op.op.is_p2p:
            yield from member.barrier()
        if self._stalls:
            yield FOREVER

    @property
    def _stalls(self) -> bool:
        """Tell whether a fault makes this stage move its data, but never report its end."""
        return any(call.flags & TaskFlag.STALLS for call in self.stage.calls)

    def _start_and_hang(self) -> Coroutine[None]:
        """Report a start on every channel, move no data, and never end."""
        channels = dict.fromkeys(work.channel for work in self.stage.works)
        yield from self._launch(
            {each: [*self._ring_writes(each, RingKind.STARTED), Instruction()] for each in channels}
        )
        yield FOREVER

    def _move_data(self) -> Coroutine[None]:
        """Alternate between a kernel that makes one move on every channel, and a hop's messages."""
        works, exchanges = self.stage.works, self._exchanges()
        last = len(works[0].moves) - 1
        inbox, outbox = self.workspace.inbox.array, self.workspace.outbox.array

        def mark_consumed(hop: int) -> None:
            """Tell the plugin that the device has read what was received in this hop."""
            for exchange in exchanges:
                if not exchange.is_send and hop in exchange.hops:
                    exchange.mark(hop, Mark.DONE)

        for hop in range(last):
            yield from self._launch_move(works, hop, completes=False)
            mark_consumed(hop - 1)
            yield from self.state.loop.run_concurrently(
                exchange.send(outbox, hop) if exchange.is_send else exchange.receive(inbox, hop)
                for exchange in exchanges
                if hop in exchange.hops
            )

        # A slow channel makes its last move later than the others, in a kernel of its own.
        usual_ns = sum(event.end_ns - event.start_ns for event in self._kernel_events)
        usual_ns += max(exchange.busy_ns for exchange in exchanges)
        waited_ns = 0
        for delay_ns, delayed_works in self._works_by_delay(usual_ns):
            yield from sleep(delay_ns - waited_ns)
            waited_ns = delay_ns
            yield from self._launch_move(delayed_works, last, completes=not self._stalls)
        mark_consumed(last - 1)

    def _exchanges(self) -> list[Exchange]:
        """Return a receiving and a sending exchange for each call."""
        works_of_call = defaultdict(list)
        for work in self.stage.works:
            works_of_call[work.call_index].append(work)
        log = self.state.send_log
        exchanges = []
        for index, call in enumerate(self.stage.calls):
            handle, works = self.enqueued[index].handle, works_of_call[index]
            exchanges.append(Exchange(self.member, log, call, handle, works, is_send=False))
            exchanges.append(Exchange(self.member, log, call, handle, works, is_send=True))
        return exchanges

    def _works_by_delay(self, usual_ns: int) -> list[tuple[int, list[ChannelWork]]]:
        """Group the works by how long a fault delays their last move, shortest first."""
        delays_ns: dict[int, int] = defaultdict(int)
        for call in self.stage.calls:
            for slowdown in call.slow_channels:
                for channel in channels_in(slowdown.channels):
                    delays_ns[channel] = max(delays_ns[channel], slowdown.extra_ns(usual_ns))
        works = defaultdict(list)
        for work in self.stage.works:
            works[delays_ns[work.channel]].append(work)
        return sorted(works.items())

    def _launch_move(
        self, works: Iterable[ChannelWork], move_index: int, completes: bool
    ) -> Coroutine[None]:
        """Run one move of each work, in one kernel.

        Move 0 also writes each channel's start to its ring. With `completes`, the end is written
        too.
        """
        script: dict[int, list[Instruction]] = defaultdict(list)
        for work in works:
            if move_index == 0 and work.channel not in script:
                script[work.channel] += self._ring_writes(work.channel, RingKind.STARTED)
            script[work.channel].append(self._move_instruction(work, move_index))
        if completes:
            for channel, instructions in script.items():
                instructions.extend(self._ring_writes(channel, RingKind.COMPLETED))
        yield from self._launch(script)

    def _launch(self, script: dict[int, list[Instruction]]) -> Coroutine[None]:
        event = yield from self.state.runner.run(script, self.workspace, self.member.rings)
        self._kernel_events.append(event)

    def _ring_writes(self, channel: int, kind: RingKind) -> list[Instruction]:
        """Return the instructions that report the start or the end of a channel's works."""
        ring = ring_index(channel, kind)
        return [Instruction(ring=ring, work=counter) for counter in self._counters[channel]]

    def _move_instruction(self, work: ChannelWork, move_index: int) -> Instruction:
        """Translate a move's offsets within its call into offsets within the device's buffers."""
        call, move = self.stage.calls[work.call_index], work.moves[move_index]
        if move.n_bytes == 0:
            return Instruction()
        input_start = self.state.runner.input_offset[call.data_dtype] + shift_bytes(call, self.step)
        output_start = self.stage.output_offsets[work.call_index]

        def absolute(start: int, offset: int | None) -> int:
            return NO_OFFSET if offset is None else start + offset

        return Instruction(
            n_bytes=move.n_bytes,
            dtype=call.data_dtype,
            inbox_offset=work.box_offset if move.receives else NO_OFFSET,
            input_offset=absolute(input_start, move.input_offset),
            output_offset=absolute(output_start, move.output_offset),
            outbox_offset=work.box_offset if move.sends else NO_OFFSET,
        )

    def _check_output(self) -> Coroutine[None]:
        """Compare each call's output with NumPy's result, and raise an Error if they differ."""
        offsets = self.stage.output_offsets
        output = yield from self.state.runner.read_output(self.workspace, offsets[-1])
        for call, offset in zip(self.stage.calls, offsets, strict=False):
            problems = self.state.patterns.compare(
                output[offset:], call, self.step, self.member.world_ranks
            )
            for n_blocks, problem in enumerate(problems, 1):
                if problem:
                    raise Error(
                        f"a wrong result from {call.rank_op.op.value} of "
                        f'{format_bytes(call.rank_op.output_bytes)} on "{self.member.name}", '
                        f"in step {self.step}: {problem}."
                    )
                if n_blocks % _BLOCKS_PER_TURN == 0:
                    yield NEXT_TURN
            if call.rank_op.output_bytes > 0:
                self.state.n_checked += 1
