"""Groups the ranks' delays into as few *suspects*, or possible causes of lost time, as it can.

A rank is a straggler if it is slow for a stretch of steps, or if its long delays stand out from
those of the others. Long delays that move from rank to rank are pauses.

*Own time* is the time between a rank's NCCL kernels, and its *excess* is how much longer that was
than on the rank's fast peers. A *victim* is a rank whose own time may include waiting for others.
The tables here have a row for each step that was compared (a *judged* step), and a column for each
worker (a rank of the job). `weight` says how many of the job's steps each row stands for.
A slow stretch's *level* is the typical excess in its steps.
"""

from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from nccl_prof.diagnosis.slowdown.peers import Comparison
from nccl_prof.diagnosis.slowdown.significance import MIN_EVENTS, is_unlikely
from nccl_prof.diagnosis.slowdown.stretches import (
    OUTLIER_SIGMAS,
    Stretches,
    find_stretches,
    noise_of,
)
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array

# The host is the cause if its late calls explain at least this share of the delay.
_HOST_SHARE = 0.75
# The GPU is the cause if the host's late calls explain at most this share.
_GPU_SHARE = 0.3
# A rank's delays stand out if they add up to this many times those of the other ranks.
_OUTLIER_FACTOR = 4
# Delays at this many different times, on different ranks, are a pattern and no coincidence.
_MIN_SEPARATE_DELAYS = 3
# Ranks are slow for one reason if their delays by step have this cosine similarity, and if the size
# of their delays is at least this share of the worst rank's.
_MIN_SIMILARITY = 0.8
_MIN_SIZE_RATIO = 0.6
_MAX_STRAGGLERS = 32
# A rank is slow throughout a stretch only if it is late in this share of its steps.
_MIN_LASTING_SHARE = 0.6
# The usual rate of late steps is measured on at most this many workers.
_MAX_WORKERS_FOR_RATE = 64
# Late calls are searched by themselves if own times have over this many times their noise.
_MIN_NOISE_RATIO = 3
# A straggler's untypical delays count as jitter if they add up to at most this share of its delays.
_MAX_ODD_SHARE = 0.1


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
    cause: str | int = ""  # For a straggler, the result of `cause_of`. For a stage, its number.
    after: tuple["Suspect", ...] = ()  # It has only the delays that these leave unexplained.
    is_across_stages: bool = False  # It includes work that varies between a pipeline's stages.
    is_seen_in_calls: bool = False  # Its delays are those of its calls, and not of its own time.

    @property
    def worst_ns(self) -> Array:
        """Return each step's longest delay. It costs that much, unless the job waits anyway."""
        worst_ns: Array = self.delay_ns.max(axis=1).clip(0)
        return worst_ns

    @property
    def late_rows(self) -> Array:
        return np.flatnonzero(self.delay_ns.any(axis=1))


def cause_of(host_share: float) -> str:
    """Name the cause of a delay, given the share of it that the host's late calls explain."""
    if host_share >= _HOST_SHARE:
        return "host"
    return "gpu" if host_share <= _GPU_SHARE else "unknown"


def _slow_stretches(compared: Comparison, is_victim: Array) -> Stretches:
    """Find the stretches in which a worker is slow far more often than the fast workers are."""
    excess_ns, is_present = compared.excess_ns, compared.cells.is_present
    found = find_stretches(excess_ns, compared.noise_ns, compared.least_ns)
    is_real = found.is_real & ~is_victim
    # Where luck lasts for several steps, nearly all workers have a stretch. The few that have none
    # would give too low a rate, so all count towards it.
    per_trial = compared.steps_per_trial
    is_usual = ~found.is_real | (per_trial > 1)
    if is_real.any() and is_usual.any():
        columns, others = np.flatnonzero(is_real), np.flatnonzero(is_usual)
        others = others[:: -(-len(others) // _MAX_WORKERS_FOR_RATE)]
        # A step counts as late if its excess is over half of the stretch's level.
        is_inside, late_ns = found.mask(len(excess_ns))[:, columns], found.level[columns] / 2
        n_late = ((excess_ns[:, columns] > late_ns) & is_inside).sum(axis=0)
        # Noise may change during a job, so the others' rate is also measured in the same steps.
        is_also_late = (excess_ns[:, [each]] > late_ns for each in others)
        n_also_late, n_tried = sum(is_also_late), is_present[:, others].sum(axis=1)
        rate = np.maximum(
            (np.sum(n_also_late, axis=0) + 1) / (n_tried.sum() + 2),  # This is never 0 or 1.
            np.sum(n_also_late * is_inside, axis=0) / (n_tried @ is_inside + 1),
        )
        n_steps = is_inside.sum(axis=0)
        is_real[columns] = is_unlikely(
            n_late / per_trial, n_steps / per_trial, rate, excess_ns.size
        )
        is_real[columns] &= n_late >= _MIN_LASTING_SHARE * n_steps
    return replace(found, is_real=is_real)


def _are_often_late(delay_ns: Array, compared: Comparison) -> Array:
    """Mark the workers whose delays are far more frequent and costly than those of the others."""
    weight, per_trial = compared.weight, compared.steps_per_trial
    total_ns, n_delays, n_steps = weight @ delay_ns, (delay_ns > 0).sum(axis=0), len(delay_ns)
    # Those that are late most often are left out of the rate, since they are being tested.
    is_other: Array = 2 * n_delays <= n_delays.max()
    if not is_other.any():
        return is_other
    # The added 1 and 2 keep the rate from being 0 or 1.
    rate = (n_delays[is_other].sum() + 1) / (n_steps * is_other.sum() + 2)
    is_often: Array = is_unlikely(n_delays / per_trial, n_steps / per_trial, rate, len(total_ns))
    is_often &= n_delays >= MIN_EVENTS
    is_often &= total_ns > _OUTLIER_FACTOR * total_ns[is_other].mean()
    return is_often


def _have_long_stalls(delay_ns: Array, weight: Array) -> Array:
    """Mark the workers whose delays, however few, are far longer than those of the others."""
    total_ns = weight @ delay_ns
    # Ranks whose worst delay is in the same step count once, since they may share a cause.
    sorted_totals_ns = np.sort(
        groups.group_max(total_ns, delay_ns.argmax(axis=0), _MIN_SEPARATE_DELAYS).clip(0)
    )
    ordinary_ns = sorted_totals_ns[-min(_MIN_SEPARATE_DELAYS, max(len(total_ns), 2))]
    is_long: Array = total_ns > _OUTLIER_FACTOR * ordinary_ns + 1
    return is_long


def _is_jitter(lasting_ns: Array, stall_ns: Array, ordinary_ns: float) -> Array:
    """Mark the delays that a straggler would have had without its fault, as any rank has some.

    Those lie outside its slow stretch, or are far shorter than its typical stall, and add up to
    little. They would otherwise move its onset. `ordinary_ns` is a healthy worker's total.
    """
    delay_ns = (lasting_ns + stall_ns).astype(float)
    total_ns = delay_ns.sum(axis=0)
    typical_ns = (delay_ns**2).sum(axis=0) / total_ns.clip(1)  # Each is weighted by its length.
    is_lasting = 2 * lasting_ns.sum(axis=0) > total_ns
    is_odd = np.where(
        is_lasting,
        (lasting_ns == 0) & (delay_ns < _OUTLIER_FACTOR * typical_ns),
        _OUTLIER_FACTOR * delay_ns < typical_ns,
    )
    limit_ns = np.maximum(_MAX_ODD_SHARE * total_ns, _OUTLIER_FACTOR * ordinary_ns)
    is_jitter: Array = is_odd & ((delay_ns * is_odd).sum(axis=0) <= limit_ns)
    return is_jitter


def _late_cells(compared: Comparison, is_victim: Array) -> tuple[Array, Array, Array]:
    """Split the delays into three tables.

    The first has the delays in a slow stretch of steps. The second has the single delays (stalls)
    of workers that are outliers. The third has the single delays (spikes) of all other workers.
    """
    excess_ns, stretches = compared.excess_ns, _slow_stretches(compared, is_victim)
    margin_ns = compared.least_ns + OUTLIER_SIGMAS * compared.noise_ns
    # A stall in the middle of a slow stretch may be another fault.
    is_slow = stretches.mask(len(excess_ns)) & (excess_ns < 2 * stretches.level + margin_ns)
    rest_ns = excess_ns * (~is_slow & ~is_victim)
    spike_ns = rest_ns * (rest_ns > margin_ns)
    # Frequent delays need only half the margin for noise that a single delay needs.
    small_ns = rest_ns * (2 * rest_ns > margin_ns + compared.least_ns)
    is_often = _are_often_late(small_ns, compared)
    is_outlier = is_often | _are_often_late(spike_ns, compared)
    is_outlier |= _have_long_stalls(spike_ns * ~is_outlier, compared.weight)
    stall_ns = np.where(is_often, small_ns, spike_ns) * is_outlier
    lasting_ns, is_healthy = is_slow * stretches.level, ~is_outlier & ~stretches.is_real
    ordinary_ns = small_ns[:, is_healthy].sum() / max(is_healthy.sum(), 1)
    is_fault = ~_is_jitter(lasting_ns, stall_ns, ordinary_ns)
    return lasting_ns * is_fault, stall_ns * is_fault, spike_ns * ~(is_outlier & is_fault)


def _late_together(
    compared: Comparison, profile_ns: Array, leader: int, is_unassigned: Array, host: Array
) -> Array:
    """Return the workers that are late when the leader is, on its host or by about as much.

    The leader is the worker with the most delay that is in no suspect yet. `profile_ns` has the
    delays that make workers stragglers. The result includes the leader.
    """
    weights, own_ns = profile_ns[:, leader], compared.excess_ns[:, leader]
    size = weights @ own_ns
    is_as_late = weights @ compared.excess_ns >= _MIN_SIZE_RATIO * size
    # A worker that was not found late by itself must be late in nearly all of the leader's steps.
    is_late_too = compared.excess_ns > np.maximum(own_ns[:, None] / 2, compared.least_ns)
    is_late_in_same_steps = weights @ is_late_too >= _MIN_SIMILARITY * weights.sum()
    norms = np.linalg.norm(profile_ns, axis=0)
    is_similar = weights @ profile_ns >= _MIN_SIMILARITY * norms * norms[leader]
    is_similar &= norms > 0
    is_together = is_unassigned & (is_as_late & (is_similar | is_late_in_same_steps))
    if len(set(host.tolist())) > 1:
        is_together |= is_unassigned & is_similar & (host == host[leader])
    # A worker that is late because of its host is never grouped with one whose GPU is slow.
    host_shares = weights @ compared.host_excess_ns / (weights @ compared.excess_ns).clip(1)
    is_together &= np.abs(host_shares - host_shares[leader]) < _HOST_SHARE - _GPU_SHARE
    is_together[leader] = True
    return np.flatnonzero(is_together)


def find_stragglers(compared: Comparison, is_victim: Array, host: Array) -> list[Suspect]:
    """Return the stragglers, and then the pauses of the other ranks, if there are any.

    Ranks that are slow together are one straggler, since fixing only one would save nothing.
    """
    lasting_ns, stall_ns, spike_ns = _late_cells(compared, is_victim)
    profile_ns, is_unassigned = lasting_ns + stall_ns, ~is_victim
    total_ns, suspects = profile_ns.sum(axis=0), list[Suspect]()
    while (total_ns * is_unassigned).any() and len(suspects) < _MAX_STRAGGLERS:
        leader = int((total_ns * is_unassigned).argmax())
        workers = _late_together(compared, profile_ns, leader, is_unassigned, host)
        is_unassigned[workers] = False
        is_late = (profile_ns[:, workers] > 0) | (profile_ns[:, [leader]] > 0)
        # A spike of twice the leader's delay or more is that rank's own, and not the group's.
        is_late &= (spike_ns[:, workers] < 2 * profile_ns[:, [leader]]) | (
            profile_ns[:, workers] > 0
        )
        spike_ns[:, workers] *= ~is_late
        delay_ns = compared.excess_ns[:, workers] * is_late
        host_ns = (compared.host_excess_ns[:, workers] * is_late).sum()
        is_lasting = 2 * lasting_ns[:, leader].sum() > total_ns[leader]
        cause = cause_of(host_ns / max(delay_ns.sum(), 1))
        suspects.append(Suspect(Pattern.STRAGGLER, workers, delay_ns, is_lasting, cause))
    # The remaining spikes are pauses only if late calls explain a part. The others are uneven work.
    spike_ns *= compared.host_excess_ns > _GPU_SHARE * spike_ns / 2
    if len(workers := np.flatnonzero(spike_ns.any(axis=0))):
        suspects.append(Suspect(Pattern.PAUSES, workers, spike_ns[:, workers], after=(*suspects,)))
    return suspects


def find_late_hosts(
    compared: Comparison, is_victim: Array, host: Array, found: list[Suspect]
) -> list[Suspect]:
    """Return the lasting stragglers that only their late calls show, beyond those already found.

    Where collectives overlap compute, a rank's own time varies with how much of its compute they
    hid. The time for which its GPU waited for a call does not vary with that.
    """
    noise_ns = float(np.median(noise_of(compared.host_excess_ns)))
    if _MIN_NOISE_RATIO * noise_ns >= np.median(compared.noise_ns):
        return []
    of_calls = replace(
        compared, excess_ns=compared.host_excess_ns, noise_ns=np.full(len(host), noise_ns)
    )
    is_known = is_victim.copy()
    for suspect in found:
        is_known[suspect.workers] |= suspect.pattern == Pattern.STRAGGLER
    late = find_stragglers(of_calls, is_known, host)
    return [replace(each, is_seen_in_calls=True) for each in late if each.is_lasting]


def uneven_work(compared: Comparison, others: list[Suspect]) -> Suspect:
    """Return the excess that is large enough to count, and that no other suspect accounts for."""
    delay_ns = compared.excess_ns * (compared.excess_ns > compared.least_ns)
    after = tuple(each for each in others if each.pattern != Pattern.SLOW_STAGE)
    for suspect in after:
        delay_ns[:, suspect.workers] *= suspect.delay_ns == 0
    workers, has_no_slow_stage = np.arange(delay_ns.shape[1]), len(after) == len(others)
    return Suspect(
        Pattern.UNEVEN_WORK, workers, delay_ns, after=after, is_across_stages=has_no_slow_stage
    )
