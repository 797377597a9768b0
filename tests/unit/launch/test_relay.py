"""Checks which signals the relay passes on to a job, given what it and its witnesses received."""

from signal import SIGCONT, SIGINT, SIGTERM, SIGTSTP

import pytest

from nccl_prof.launch.relay import HOLD_SECONDS, Delivery, Relay
from nccl_prof.launch.witnesses import Receiver


def deliveries(events, job_shares_group=True):
    """Feed (time as a share of the hold, received, witnessed) to a relay, and let it finish."""
    relay = Relay()
    return [
        delivery
        for share, received, witnessed in [*events, (99, [], [])]
        for delivery in relay.update(share * HOLD_SECONDS, received, witnessed, job_shares_group)
    ]


GROUP = [(SIGTERM, Receiver.INSIDE_GROUP)]
OUTSIDE = [(SIGTERM, Receiver.OUTSIDE_GROUP)]
EVERYONE = GROUP + OUTSIDE


@pytest.mark.parametrize(
    ("events", "n_passed_on"),
    [
        pytest.param([(0, [SIGTERM], []), (0.9, [], EVERYONE)], 0, id="slow sender, us first"),
        pytest.param([(0, [], EVERYONE), (0.9, [SIGTERM], [])], 0, id="slow sender, us last"),
        pytest.param([(0, [SIGTERM], []), (50, [], GROUP)], 0, id="we were not scheduled"),
        pytest.param([(0, [SIGTERM], []), (0.1, [SIGTERM], GROUP)], 0, id="as timeout sends it"),
        pytest.param([(0, [SIGTERM], GROUP), (0.1, [SIGTERM], [])], 1, id="group, then us"),
        pytest.param([(0, [], GROUP), (2, [], []), (3, [SIGTERM], [])], 1, id="stale report"),
        pytest.param([(0, [SIGTERM], [(SIGINT, Receiver.INSIDE_GROUP)])], 1, id="another signal"),
        pytest.param([(0, [SIGTERM], []), (0.1, [SIGTERM], [])], 2, id="twice to us"),
        pytest.param(
            [(0, [SIGTERM], GROUP), (0.1, [], OUTSIDE), (0.2, [SIGTERM], [])],
            1,
            id="everyone, with one late report, then us",
        ),
    ],
)
def test_the_relay_passes_on_what_the_job_missed(events, n_passed_on):
    assert deliveries(events) == [Delivery(SIGTERM, to_group=False)] * n_passed_on


def test_sigcont_cancels_a_stop_that_is_still_held():
    to_group = [(SIGCONT, Receiver.INSIDE_GROUP)]
    assert deliveries([(0, [SIGTSTP], []), (0.1, [SIGCONT], to_group)]) == []
