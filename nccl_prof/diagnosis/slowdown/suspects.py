"""Explains the ranks' excess own time with the smallest description that accounts for it.

A rank is a straggler if it is slow for a stretch of steps, or if its long delays stand out from
those of the others. Long delays that move from rank to rank are pauses.
"""

from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from nccl_prof.diagnosis.slowdown.peers import Comparison
from nccl_prof.diagnosis.slowdown.significance import MIN_EVENTS, is_unlikely
from nccl_prof.diagnosis.slowdown.stretches import OUTLIER_SIGMAS, Stretches, find_stretches
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array

# The host is the cause if it lost at least the first share of the time, and the GPU if at most the
# second.
_HOST_SHARE, _GPU_SHARE = 0.75, 0.3
# A rank's delays stand out if they add up to this many times those of the crowd.
_TIMES_THE_CROWD = 4
# Delays at this many different times, on different ranks, are a pattern and no coincidence.
_MIN_CROWD = 3
# Ranks are slow for one reason if their delays are this similar in time (a cosine) and in size.
_MIN_SIMILARITY, _MIN_SIZE_RATIO = 0.8, 0.6
_MAX_STRAGGLERS = 32
_CROWD_PER_SUSPECT = 16


class Pattern(Enum):
    STRAGGLER = "straggler"
    SLOW_STAGE = "slow_stage"
    PAUSES = "pauses"
    UNEVEN_WORK = "work"


@dataclass(frozen=True)
class Suspect:
    """Describes one cause of lost time."""

    pattern: Pattern
    workers: Array
    delay_ns: Array  # This has a row for each judged step, and a column for each of `workers`.
    is_lasting: bool = False  # It is slow in every step of a stretch.
    cause: str | int = ""
    after: tuple["Suspect", ...] = ()  # It has only the delays that these leave unexplained.

    @property
    def worst_ns(self) -> Array:
        """Return each step's longest delay. That is what it costs, unless the job has slack."""
        worst_ns: Array = self.delay_ns.max(axis=1).clip(0)
        return worst_ns

    @property
    def late_rows(self) -> Array:
        return np.flatnonzero(self.delay_ns.any(axis=1))


def cause_of(host_share: float) -> str:
    return "host" if host_share >= _HOST_SHARE else "gpu" if host_share <= _GPU_SHARE else "unknown"


def _slow_stretches(compared: Comparison, is_victim: Array) -> Stretches:
    """Find the stretches in which a worker is slow far more often than the fast workers are."""
    excess_ns, is_present = compared.excess_ns, compared.cells.is_present
    found = find_stretches(excess_ns, compared.noise_ns, compared.least_ns)
    is_real = found.is_real & ~is_victim
    if is_real.any() and (is_crowd := compared.is_fast & ~found.is_real).any():
        crowd_ns = np.sort(excess_ns[:, is_crowd][is_present[:, is_crowd]])
        n_above = len(crowd_ns) - np.searchsorted(crowd_ns, found.level / 2)
        n_late = ((excess_ns > found.level / 2) & found.mask(len(excess_ns))).sum(axis=0)
        rate = (n_above + 1) / (len(crowd_ns) + 2)
        is_real &= is_unlikely(n_late, found.end - found.first, rate, excess_ns.size)
    return replace(found, is_real=is_real)


def _are_often_late(delay_ns: Array, weight: Array) -> Array:
    """Mark the workers whose delays are far more frequent and costly than those of the crowd."""
    total_ns, n_delays, n_steps = weight @ delay_ns, (delay_ns > 0).sum(axis=0), len(delay_ns)
    crowd = np.argsort(total_ns, kind="stable")[: (len(total_ns) + 1) // 2]
    # The worst few are left out of the rate, since they are the ones that are being tested.
    most = np.argsort(total_ns, kind="stable")[: -max(len(total_ns) // _CROWD_PER_SUSPECT, 1)]
    others = crowd if not n_delays[crowd].any() and n_delays.max() > n_steps // 4 else most
    rate = (n_delays[others].sum() + 1) / (n_steps * len(others) + 2)
    is_often: Array = is_unlikely(n_delays, n_steps, rate, len(total_ns)) & (n_delays >= MIN_EVENTS)
    is_often &= total_ns > _TIMES_THE_CROWD * total_ns[others].sum() / max(len(others), 1)
    return is_often


def _have_long_stalls(delay_ns: Array, weight: Array) -> Array:
    """Mark the workers whose delays, however few, are too long to be everybody's."""
    total_ns = weight @ delay_ns
    # Ranks whose worst delay is in the same step count once, since they may share a cause.
    by_time = np.sort(groups.group_max(total_ns, delay_ns.argmax(axis=0), _MIN_CROWD).clip(0))
    crowd_ns = by_time[-min(_MIN_CROWD, max(len(total_ns), 2))]
    is_long: Array = total_ns > _TIMES_THE_CROWD * crowd_ns + 1
    return is_long


def _late_cells(compared: Comparison, is_victim: Array) -> tuple[Array, Array, Array]:
    """Return three tables: lasting delays, single delays that stand out, and those that do not."""
    excess_ns, stretches = compared.excess_ns, _slow_stretches(compared, is_victim)
    margin_ns = compared.least_ns + OUTLIER_SIGMAS * compared.noise_ns
    # A stall in the middle of a slow stretch may be another fault.
    is_slow = stretches.mask(len(excess_ns)) & (excess_ns < 2 * stretches.level + margin_ns)
    rest_ns = excess_ns * (~is_slow & ~is_victim)
    spike_ns = rest_ns * (rest_ns > margin_ns)
    # Frequent delays are believed at half the size that a single one needs.
    small_ns = rest_ns * (2 * rest_ns > margin_ns + compared.least_ns)
    is_often = _are_often_late(small_ns, compared.weight)
    stand_out = is_often | _are_often_late(spike_ns, compared.weight)
    stand_out |= _have_long_stalls(spike_ns * ~stand_out, compared.weight)
    stall_ns = np.where(is_often, small_ns, spike_ns) * stand_out
    return is_slow * stretches.level, stall_ns, spike_ns * ~stand_out


def _fellows(
    compared: Comparison, profile_ns: Array, leader: int, is_free: Array, host: Array
) -> Array:
    """Return the workers that are late when the leader is, on its host or by about as much."""
    weights, own_ns = profile_ns[:, leader], compared.excess_ns[:, leader]
    size = weights @ own_ns
    is_as_late = weights @ compared.excess_ns >= _MIN_SIZE_RATIO * size
    # A worker that was not found late by itself must be late in nearly all of the leader's steps.
    is_late_too = compared.excess_ns > np.maximum(own_ns[:, None] / 2, compared.least_ns)
    is_with_it = weights @ is_late_too >= _MIN_SIMILARITY * weights.sum()
    norms = np.linalg.norm(profile_ns, axis=0)
    is_similar = weights @ profile_ns >= _MIN_SIMILARITY * norms * norms[leader]
    is_similar &= norms > 0
    is_fellow = is_free & (is_as_late & (is_similar | is_with_it))
    if len(set(host.tolist())) > 1:
        is_fellow |= is_free & is_similar & (host == host[leader])
    host_shares = weights @ compared.host_excess_ns / (weights @ compared.excess_ns).clip(1)
    is_fellow &= np.abs(host_shares - host_shares[leader]) < _HOST_SHARE - _GPU_SHARE
    is_fellow[leader] = True
    return np.flatnonzero(is_fellow)


def find_stragglers(compared: Comparison, is_victim: Array, host: Array) -> list[Suspect]:
    """Return the stragglers, and then the pauses of the other ranks, if there are any.

    Ranks that are slow together are one straggler, since fixing only one would save nothing.
    """
    lasting_ns, stall_ns, spike_ns = _late_cells(compared, is_victim)
    profile_ns, is_free = lasting_ns + stall_ns, ~is_victim
    total_ns, suspects = profile_ns.sum(axis=0), list[Suspect]()
    while (total_ns * is_free).any() and len(suspects) < _MAX_STRAGGLERS:
        leader = int((total_ns * is_free).argmax())
        workers = _fellows(compared, profile_ns, leader, is_free, host)
        is_free[workers] = False
        is_late = (profile_ns[:, workers] > 0) | (profile_ns[:, [leader]] > 0)
        # One rank's own pause is not a part of what they share.
        is_late &= (spike_ns[:, workers] < 2 * profile_ns[:, [leader]]) | (
            profile_ns[:, workers] > 0
        )
        spike_ns[:, workers] *= ~is_late
        delay_ns = compared.excess_ns[:, workers] * is_late
        host_ns = (compared.host_excess_ns[:, workers] * is_late).sum()
        is_lasting = 2 * lasting_ns[:, leader].sum() > total_ns[leader]
        cause = cause_of(host_ns / max(delay_ns.sum(), 1))
        suspects.append(Suspect(Pattern.STRAGGLER, workers, delay_ns, is_lasting, cause))
    # Delays that move and are not the host's come from uneven work.
    spike_ns *= compared.host_excess_ns > _GPU_SHARE * spike_ns / 2
    if len(workers := np.flatnonzero(spike_ns.any(axis=0))):
        suspects.append(Suspect(Pattern.PAUSES, workers, spike_ns[:, workers], after=(*suspects,)))
    return suspects


def uneven_work(compared: Comparison, others: list[Suspect]) -> Suspect:
    """Return the excess that is large enough to count, and that no other suspect accounts for."""
    delay_ns = compared.excess_ns * (compared.excess_ns > compared.least_ns)
    after = tuple(each for each in others if each.pattern != Pattern.SLOW_STAGE)
    for suspect in after:
        delay_ns[:, suspect.workers] *= suspect.delay_ns == 0
    return Suspect(Pattern.UNEVEN_WORK, np.arange(delay_ns.shape[1]), delay_ns, after=after)
