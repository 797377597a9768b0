"""A member is one rank of one communicator, with its events, its rings and its messages.

The *counter rings* are ring buffers in which the device writes the number and the time of each work
on a channel, as it does in NCCL. The *progress engine* polls them, and tells the plugin.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from nccl_sim import _host
from nccl_sim.devices.arguments import Memory
from nccl_sim.limits import MAX_CHANNELS
from nccl_sim.live.loop import Coroutine, wait_until
from nccl_sim.live.transport import IsDone, Transport
from nccl_sim.model.cost import Array

EMPTY_MESSAGE = np.empty(0, np.uint8)


class Tag(IntEnum):
    """The kinds of message. The tag of a channel's data is RING_DATA or P2P_DATA plus its id."""

    RING_DATA = 0
    P2P_DATA = MAX_CHANNELS
    RING_READY = 2 * MAX_CHANNELS  # A receiver tells its sender that it has posted its receives.
    P2P_READY = RING_READY + 1
    BARRIER = RING_READY + 2


_TAGS_PER_FAMILY = 4 * MAX_CHANNELS


@dataclass(eq=False)
class Member:
    name: str
    rank: int
    world_ranks: Sequence[int]
    # The index of its family, which is all the communicators that share a name. Two ranks share at
    # most one communicator of each family, so this keeps the tags of their communicators apart.
    family: int
    transport: Transport
    context: int  # What the plugin's init returned.
    events: _host.LiveMember  # Raises NCCL's events in the plugin.
    rings: Memory  # The counter rings, which the device writes and the progress engine polls.
    # The work counter of each channel.
    n_works: list[int] = field(default_factory=lambda: [0] * MAX_CHANNELS)
    n_deferred: int = 0  # Kernels that have been called, but not yet enqueued.
    n_ended: int = 0  # Channel events that have ended, counted as `events.n_stopped` counts them.

    def send(self, data: Array, to: int, tag: int) -> IsDone:
        return self.transport.send(data, self.world_ranks[to], self.family * _TAGS_PER_FAMILY + tag)

    def receive(self, buffer: Array, source: int, tag: int) -> IsDone:
        tag += self.family * _TAGS_PER_FAMILY
        return self.transport.receive(buffer, self.world_ranks[source], tag)

    def barrier(self) -> Coroutine[None]:
        """Wait until every rank of the communicator is here, by the dissemination algorithm."""
        n_ranks = len(self.world_ranks)
        for distance in (2**power for power in range((n_ranks - 1).bit_length())):
            ahead, behind = (self.rank + distance) % n_ranks, (self.rank - distance) % n_ranks
            is_sent = self.send(EMPTY_MESSAGE, ahead, Tag.BARRIER)
            yield from wait_until(self.receive(EMPTY_MESSAGE, behind, Tag.BARRIER))
            yield from wait_until(is_sent)
