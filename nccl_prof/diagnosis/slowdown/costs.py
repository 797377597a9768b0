"""Works out what each suspect costs the job, and keeps those that matter.

A *suspect* is a possible cause of lost time, with its delays in each step. A *replay* computes how
much sooner the job would end without those delays. A suspect that costs enough is a *fault*.

*Slack* is time in which the job would have waited anyway, so a delay within it costs nothing.
*Uneven work* is the suspect that holds all the delays that no other suspect explains. It and
*pauses*, which are long delays that move from rank to rank, are the two kinds of *imbalance*.
"""

from dataclasses import dataclass, replace

import numpy as np

from nccl_prof.diagnosis.slowdown.peers import Comparison
from nccl_prof.diagnosis.slowdown.replay import Replay
from nccl_prof.diagnosis.slowdown.suspects import Pattern, Suspect, cause_of, uneven_work

# A fault is reported if it costs at least this share of the steps' time.
MIN_COST_SHARE = 0.01
# Healthy jobs lose 1 to 2% to jitter that moves from rank to rank, so an imbalance must cost more.
MIN_IMBALANCE_SHARE = 0.03
# Busy hosts jitter more. Real jobs whose ranks were Python threads lost up to 7.5% that way.
_MIN_NOISY_IMBALANCE_SHARE = 0.08
# A fault that is still going on is also reported if it costs this share of the time since it began.
_MIN_RECENT_SHARE = 0.03
# Another fault may hide what a slow rank costs. The rank is then named however little it costs, if
# its delays are this share of the steps' time, and this many times what the hosts' jitter costs.
_MIN_MASKED_SHARE, _MASKED_JITTER_FACTOR = 0.02, 2
# A rank that is only sometimes late counts as uneven work if it costs under this share of what that
# work costs, and its median delay is under this many times the upper quartile of the work's delays.
_MAX_SHARE_OF_WORK, _MAX_DELAY_RATIO = 0.5, 2
# It must also be late in no more than this share of the steps.
_MAX_SHARE_OF_STEPS = 0.25
# A slow stretch may be bad luck only if at least this many usual steps follow it.
_MIN_STEPS_AFTER_LUCK = 2
# A replay takes some milliseconds, so only this many of the costliest suspects are replayed. The
# others are taken to cost their whole delay.
_MAX_REPLAYED = 8
# Lost time below this share is not worth a replay.
_MIN_REPLAYED_SHARE = 0.005


@dataclass(frozen=True)
class Costed:
    """Holds a suspect and the time that it costs the job."""

    suspect: Suspect
    # This share of its delays makes the job longer. It is under 1 where slack hides some of them.
    exposed_share: float
    cost_ns: int
    is_masked: bool = False  # It would cost enough if another fault did not hide its delays.


@dataclass(frozen=True)
class Costs:
    """Holds the faults, and the lost time that none of them explains."""

    faults: list[Costed]  # The costliest comes first.
    unexplained_ns: int


def _matters(costed: Costed, compared: Comparison) -> bool:
    """Tell whether a suspect costs enough to be reported."""
    suspect = costed.suspect
    if suspect.pattern in (Pattern.PAUSES, Pattern.UNEVEN_WORK):
        return costed.cost_ns >= MIN_IMBALANCE_SHARE * compared.total_ns
    rows = suspect.late_rows
    if suspect.is_lasting and rows[-1] == len(compared.times) - 1:
        since_ns = compared.sum_ns(
            compared.times.duration_ns * (np.arange(rows[-1] + 1) >= rows[0])
        )
        if costed.cost_ns >= _MIN_RECENT_SHARE * since_ns:
            return True
    return costed.cost_ns >= MIN_COST_SHARE * compared.total_ns


def _is_jitter(costed: Costed, compared: Comparison, replay: Replay, is_noisy: bool) -> bool:
    """Tell whether uneven work is small, and may come from busy hosts or from other noise."""
    is_small = costed.cost_ns < _MIN_NOISY_IMBALANCE_SHARE * compared.total_ns
    if costed.suspect.pattern != Pattern.UNEVEN_WORK or not is_small:
        return False
    return is_noisy or cause_of(replay.host_share(costed.suspect) or 0) == "host"


def _host_jitter_ns(not_reported: list[Costed], replay: Replay) -> int:
    """Return the cost of the unreported uneven work, unless the GPUs are its cause."""
    return sum(
        each.cost_ns
        for each in not_reported
        if each.suspect.pattern == Pattern.UNEVEN_WORK
        and cause_of(replay.host_share(each.suspect) or 0) != "gpu"
    )


def _split_off_noise(
    costed: list[Costed], compared: Comparison, replay: Replay, has_slow_network: bool
) -> tuple[list[Costed], list[Costed]]:
    """Return the suspects that are faults, and the rest."""
    # Two things add noise. A slow network makes the ranks leave a collective at different times.
    # And while the others wait for a rank that stays slow, their compute may run during that
    # collective, so that it can only be estimated.
    is_noisy = has_slow_network or (
        any(each.suspect.is_lasting for each in costed) and replay.compute.is_partly_hidden
    )
    large: list[Costed] = []
    rest: list[Costed] = []
    for each in costed:
        is_large = _matters(each, compared) and not _is_jitter(each, compared, replay, is_noisy)
        (large if is_large else rest).append(each)
    # Where all hosts jitter, one of them is always a little later than the others.
    faults: list[Costed] = []
    jitter_ns = _host_jitter_ns(rest, replay) if large else 0
    for each in large:
        is_on_host = each.suspect.pattern == Pattern.STRAGGLER and each.suspect.cause != "gpu"
        (rest if is_on_host and each.cost_ns < jitter_ns else faults).append(each)
    return faults, rest


def _whole_cost(suspect: Suspect, compared: Comparison) -> Costed:
    """Return what a suspect would cost if slack hid none of its delays."""
    return Costed(suspect, 1, compared.sum_ns(suspect.worst_ns))


def _replayed(costed: list[Costed], replay: Replay) -> list[Costed]:
    """Correct each cost to what the suspect would add to a job without the others in this list.

    If the trace is too incomplete for a replay, keep the share of each cost that is extra compute.
    """
    if not replay.is_whole:
        shares = [replay.real_share(each.suspect) for each in costed]
        return [
            Costed(each.suspect, share, round(share * each.cost_ns))
            for each, share in zip(costed, shares, strict=True)
        ]
    cuts_ns = [replay.cuts_ns(each.suspect) for each in costed]
    all_cuts_ns, corrected = np.sum(cuts_ns, axis=0), []
    for each, own_ns in zip(costed, cuts_ns, strict=True):
        if (delays_ns := replay.worst_delays_ns(each.suspect)) > 0:
            workers = each.suspect.workers
            saved_ns = replay.graph.saving_ns(all_cuts_ns, workers)
            if len(costed) > 1:
                saved_ns -= replay.graph.saving_ns(all_cuts_ns - own_ns, workers)
            share = max(saved_ns, 0) / delays_ns
            corrected.append(Costed(each.suspect, share, round(share * each.cost_ns)))
        else:
            corrected.append(each)
    return corrected


def _is_part_of(work: Costed, other: Costed) -> bool:
    """Tell whether a suspect's delays are only the longest ones of some uneven work."""
    suspect = other.suspect
    if suspect.pattern == Pattern.PAUSES:
        return other.cost_ns < work.cost_ns
    rows, n_steps = suspect.late_rows, len(suspect.delay_ns)
    delay_ns, long_ns = np.median(suspect.worst_ns[rows]), np.quantile(work.suspect.worst_ns, 0.75)
    if suspect.is_lasting:
        # Among many ranks, one has a run of bad luck. It ends, and the others are often as late.
        has_ended = rows[-1] < n_steps - _MIN_STEPS_AFTER_LUCK
        return bool(has_ended and other.cost_ns < work.cost_ns and delay_ns < long_ns)
    is_rare = len(rows) <= _MAX_SHARE_OF_STEPS * n_steps
    is_cheap = other.cost_ns < _MAX_SHARE_OF_WORK * work.cost_ns
    return bool(is_rare and is_cheap and delay_ns < _MAX_DELAY_RATIO * long_ns)


def _with_uneven_work(costed: list[Costed], compared: Comparison) -> list[Costed]:
    """Add the delays that these suspects leave unexplained, as one suspect of uneven work.

    Suspects that are only the longest delays of that work are merged into it.
    """
    work = _whole_cost(uneven_work(compared, [each.suspect for each in costed]), compared)
    others = [each for each in costed if not _is_part_of(work, each)]
    if len(others) < len(costed):
        work = _whole_cost(uneven_work(compared, [each.suspect for each in others]), compared)
    return [*others, work]


def weigh(
    suspects: list[Suspect], compared: Comparison, replay: Replay, has_slow_network: bool
) -> Costs:
    """Return the suspects that cost enough, and the time that none of them explains."""
    costed = [_whole_cost(each, compared) for each in suspects]
    costed = [
        each
        for each in costed
        if each.suspect.pattern == Pattern.PAUSES or _matters(each, compared)
    ]
    costed = _with_uneven_work(costed, compared)
    costed.sort(key=lambda each: -each.cost_ns)
    if costed[0].cost_ns >= _MIN_REPLAYED_SHARE * compared.total_ns:
        costed = _replayed(costed[:_MAX_REPLAYED], replay) + costed[_MAX_REPLAYED:]
    faults, rest = _split_off_noise(costed, compared, replay, has_slow_network)
    if faults and rest and len(faults) <= _MAX_REPLAYED:
        # Ordinary jitter would still be there without the faults, and hides a part of their delays.
        faults = _replayed([_whole_cost(each.suspect, compared) for each in faults], replay)
    unexplained_ns = sum(each.cost_ns for each in rest)
    if faults or has_slow_network:
        # A replay cannot undo longer transfers, so they may hide a slow rank that is real.
        least_ns = max(
            _MIN_MASKED_SHARE * compared.total_ns,
            _MASKED_JITTER_FACTOR * _host_jitter_ns(rest, replay),
        )
        masked = [
            replace(each, is_masked=True)
            for each in rest
            if each.suspect.pattern == Pattern.STRAGGLER
            and each.suspect.is_lasting
            and _whole_cost(each.suspect, compared).cost_ns * replay.real_share(each.suspect)
            >= least_ns
        ]
        faults += masked
        unexplained_ns -= sum(each.cost_ns for each in masked)
    return Costs(sorted(faults, key=lambda each: -each.cost_ns), unexplained_ns)
