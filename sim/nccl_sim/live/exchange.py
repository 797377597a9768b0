"""Sends and receives the messages between an operation's moves, and raises the proxy's events.

A *move* is one copy or sum on the device. A *hop* is the exchange of messages between two moves. A
*work* is the moves of one call on one channel. The events are the ProxyOp and ProxyStep events that
NCCL's proxy thread would raise, with one step for each hop.
"""

import time
from collections import deque
from enum import IntEnum

from nccl_sim import _host
from nccl_sim.engine.transfers import EAGER_BYTES
from nccl_sim.live.actions import Call, ChannelWork
from nccl_sim.live.loop import Coroutine, Wait, sleep, wait_until
from nccl_sim.live.member import EMPTY_MESSAGE, Member, Tag
from nccl_sim.live.ring import Move
from nccl_sim.live.transport import IsDone
from nccl_sim.model.cost import Array


class Mark(IntEnum):
    """The states of one network step, as in Transfer::Mark in csrc/host/proxy_events.h."""

    POSTED = 0
    HAS_DATA = 1  # A send has its data from the GPU, or a receive has it from the network.
    HANDED_ON = 2  # The data has been passed to the network, or to the GPU.
    DONE = 3


class SendLog:
    """Keeps track of one rank's sends, across all of its operations."""

    def __init__(self) -> None:
        self.sent_bytes = 0
        # The time that the latest send of each size took. A slow link's factor stretches it.
        self.usual_ns: dict[int, int] = {}
        self._eager_sends: deque[IsDone] = deque()

    def add_eager_send(self, is_done: IsDone) -> None:
        """Keep a send that nobody waits for, and release the earlier ones that have ended."""
        self._eager_sends.append(is_done)
        while self._eager_sends and self._eager_sends[0]():
            self._eager_sends.popleft()


def _all_of(requests: list[IsDone]) -> IsDone:
    """Return a function that polls these requests, and tells whether all of them are done."""

    def are_done() -> bool:
        # MPI may move only one message each time that it is polled, so poll them all.
        requests[:] = [is_done for is_done in requests if not is_done()]
        return not requests

    return are_done


class Exchange:
    """One direction of one call: its messages to the next rank, or from the previous one.

    In hop n, a rank sends what its move n produced, and receives what its move n + 1 will read.
    """

    def __init__(
        self,
        member: Member,
        log: SendLog,
        call: Call,
        handle: int,
        works: list[ChannelWork],
        is_send: bool,
    ) -> None:
        """`handle` is the plugin's handle for the call, which is the parent of the proxy events."""
        self._member = member
        self._log = log
        self._call = call
        self._works = works
        self.is_send = is_send
        self._peer = call.rank_op.neighbour(is_send)
        is_p2p = call.rank_op.op.is_p2p
        self._data_tag = Tag.P2P_DATA if is_p2p else Tag.RING_DATA
        self._ready_tag = Tag.P2P_READY if is_p2p else Tag.RING_READY
        # An eager send is small enough that it does not wait for its receiver to be ready.
        self._is_eager = is_p2p and call.rank_op.n_bytes <= EAGER_BYTES
        # The hops in which it has a message. They are the same on every channel.
        self.hops = [hop for hop in range(len(works[0].moves) - 1) if self._has_message(hop)]
        self.busy_ns = 0  # The time spent sending, without the waits for the receiver.
        self._transfers = []
        if self.hops and member.events.wants_transfers and self._peer != member.rank:
            self._transfers = [self._start_transfer(handle, work) for work in works]

    def _move(self, work: ChannelWork, hop: int) -> Move:
        """Return the move that writes this hop's message, or that reads it."""
        return work.moves[hop if self.is_send else hop + 1]

    def _has_message(self, hop: int) -> bool:
        move = self._move(self._works[0], hop)
        return move.sends if self.is_send else move.receives

    def _start_transfer(self, handle: int, work: ChannelWork) -> _host.Transfer:
        """Raise the ProxyOp event of one channel, and return the object that tracks its steps."""
        n_steps = len(self.hops)
        n_bytes = sum(self._move(work, hop).n_bytes for hop in self.hops)
        step_bytes = (n_bytes + n_steps - 1) // n_steps
        transfer = _host.Transfer(
            handle, self._member.rank, work.channel, self._peer, self.is_send, n_steps, step_bytes
        )
        self._member.events.start(transfer)
        return transfer

    def mark(self, hop: int, *marks: Mark) -> None:
        """Tell the plugin that a hop's network step has reached these states, on every channel."""
        for transfer in self._transfers:
            for mark in marks:
                self._member.events.mark(transfer, hop - self.hops[0], mark)

    def _messages(self, box: Array, hop: int) -> list[tuple[Array, int]]:
        """Return each channel's part of the inbox or the outbox, with its tag."""
        messages = []
        for work in self._works:
            end = work.box_offset + self._move(work, hop).n_bytes
            messages.append((box[work.box_offset : end], self._data_tag + work.channel))
        return messages

    def receive(self, inbox: Array, hop: int) -> Coroutine[None]:
        """Post a hop's receives, tell the sender that they are ready, and wait for the data."""
        member, peer = self._member, self._peer
        self.mark(hop, Mark.POSTED)
        requests = [member.receive(buffer, peer, tag) for buffer, tag in self._messages(inbox, hop)]
        if not self._is_eager:
            requests.append(member.send(EMPTY_MESSAGE, peer, self._ready_tag))
        yield from wait_until(_all_of(requests))
        self.mark(hop, Mark.HAS_DATA, Mark.HANDED_ON)

    def send(self, outbox: Array, hop: int) -> Coroutine[None]:
        """Send a hop's data once the receiver is ready, so a late receiver is not a slow link."""
        member, peer, log = self._member, self._peer, self._log
        messages = self._messages(outbox, hop)
        n_bytes = sum(len(data) for data, _ in messages)
        self.mark(hop, Mark.POSTED, Mark.HAS_DATA)
        if not self._is_eager:
            yield from wait_until(member.receive(EMPTY_MESSAGE, peer, self._ready_tag))
        self.mark(hop, Mark.HANDED_ON)
        for slowdown in self._call.slow_links:
            yield from sleep(slowdown.extra_ns(log.usual_ns.get(n_bytes, 0), len(self.hops)))
        began_ns = time.monotonic_ns()
        if self._is_eager:
            # The next operation may reuse the outbox before these are received, so send copies.
            for data, tag in messages:
                log.add_eager_send(member.send(data.copy(), peer, tag))
        else:
            requests = [member.send(data, peer, tag) for data, tag in messages]
            yield Wait(_all_of(requests), is_bounded=True)
        duration_ns = time.monotonic_ns() - began_ns
        self.busy_ns += duration_ns
        log.usual_ns[n_bytes] = duration_ns
        log.sent_bytes += n_bytes
        self.mark(hop, Mark.DONE)
