"""Decides which of the signals that we receive must be passed on to the job.

The job shares our process group, so signals from the terminal and from launchers reach it and its
children directly. It must get a signal from us only if the sender left it out. We learn that from
the *witnesses*, two idle processes that report the signals they get (see witnesses.py). A sender
may signal processes one by one, so each signal is held briefly to give the witnesses time to get
it.

This module only keeps the records. It sends nothing and reads no clock.
"""

import signal
from collections.abc import Iterable
from dataclasses import dataclass

from nccl_prof.launch.witnesses import Receiver

# A sender that goes through a list of processes needs milliseconds. The price of a larger value
# is that a signal that was sent only to us reaches the job so much later.
HOLD_SECONDS = 0.25
# The kernel discards a pending one of these when the other arrives, and so must we.
_OPPOSITES: dict[int, int] = {signal.SIGTSTP: signal.SIGCONT, signal.SIGCONT: signal.SIGTSTP}


@dataclass(frozen=True)
class Delivery:
    """A signal that we must send, either to the job or to the whole of the job's process group."""

    number: int
    to_group: bool


@dataclass
class _Sending:
    """One sending of a signal, and the processes that are so far known to have received it."""

    number: int
    receivers: set[Receiver]
    deadline: float


class Relay:
    """Matches the signals that we received with those that the witnesses received."""

    def __init__(self) -> None:
        self._open: list[_Sending] = []  # Those whose deadline has not come yet.

    @property
    def is_holding(self) -> bool:
        """Tell whether a signal that we received is still waiting for a decision."""
        return any(Receiver.SUPERVISOR in sending.receivers for sending in self._open)

    def update(
        self,
        now: float,
        received: Iterable[int],
        witnessed: Iterable[tuple[int, Receiver]],
        job_shares_group: bool,
    ) -> list[Delivery]:
        """Take in the latest signals, and return those that are now due, oldest first.

        `now` must be read first, then `witnessed`, and then `received`. In that order, a delay of
        this process cannot separate our copy of a signal from a witness's copy.
        """
        for number in received:
            self._open = [other for other in self._open if other.number != _OPPOSITES.get(number)]
            self._add(now, number, Receiver.SUPERVISOR)
        for number, witness in witnessed:
            self._add(now, number, witness)
        due = [sending for sending in self._open if sending.deadline <= now]
        self._open = [sending for sending in self._open if sending.deadline > now]
        # If one of these witnesses got a signal, then the job got it too.
        witnesses_like_the_job = {Receiver.OUTSIDE_GROUP}
        if job_shares_group:
            witnesses_like_the_job.add(Receiver.INSIDE_GROUP)
        return [
            Delivery(sending.number, to_group=Receiver.INSIDE_GROUP in sending.receivers)
            for sending in due
            if Receiver.SUPERVISOR in sending.receivers
            and not sending.receivers & witnesses_like_the_job
        ]

    def _add(self, now: float, number: int, receiver: Receiver) -> None:
        """Note that `receiver` got a signal, as part of an open sending or else of a new one."""
        matching = [
            sending
            for sending in self._open
            if sending.number == number and receiver not in sending.receivers
        ]
        # A copy may match several sendings, because `timeout` signals us and then our group too.
        for sending in matching:
            sending.receivers.add(receiver)
        if not matching:
            self._open.append(_Sending(number, {receiver}, now + HOLD_SECONDS))
