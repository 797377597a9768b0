"""Finds the stages of a pipeline that have more work than the others.

A stage's *work* in a step is the time that its fast ranks spend between NCCL kernels (their
*gaps*), plus any work of the host that the gaps do not show. The *fast* ranks are those that are
about as fast as the fastest that make the same calls, so that one straggler does not make a slow
stage.
"""

import numpy as np

from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.diagnosis.slowdown.peers import Comparison
from nccl_prof.diagnosis.slowdown.stretches import find_stretches, noise_of
from nccl_prof.diagnosis.slowdown.suspects import Pattern, Suspect
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array

# A slow stage works this much longer than the median other stage. Stages rarely have exactly the
# same work, because the first and the last have extra layers.
_MIN_EXCESS_SHARE = 0.15
# Only the slowest stage is reported, and any that has at least this share of its work.
_MIN_SHARE_OF_SLOWEST = 0.9
# Host work that the gaps between kernels do not show is measured on this many ranks of each stage.
_MAX_WORKERS_PER_STAGE = 4


def _host_work_ns(call_ns: Array, start_ns: Array, end_ns: Array, turn_ns: int) -> Array:
    """Return how long one rank's host is known to have worked before each call but the first.

    A host that is far ahead of its GPU may be held back by a full queue, so the time between its
    calls counts only while its GPU stays in one NCCL kernel.
    """
    end_ns, between_ns = np.maximum.accumulate(end_ns), np.diff(call_ns)
    running = np.searchsorted(end_ns, call_ns, "right").clip(max=len(end_ns) - 1)
    is_in_one_kernel = (running[1:] == running[:-1]) & (start_ns[running[:-1]] <= call_ns[1:])
    is_known = is_in_one_kernel | (call_ns[1:] >= start_ns[:-1])
    after_end_ns = call_ns[1:] - end_ns[:-1]
    # A host also works while its previous kernel waits for a turn at a shared GPU.
    queued_ns = (start_ns - call_ns)[:-1].clip(0, turn_ns)
    work_ns: Array = np.where(after_end_ns >= 0, after_end_ns + queued_ns, between_ns * is_known)
    return work_ns


def _hidden_host_work_ns(account: Account, worker: int) -> float:
    """Return how much longer a rank's host works in a step than its GPU's gaps show.

    A host can do its work while its GPU waits in a receive, which leaves no gap.
    """
    excerpt = account.excerpt
    rows = slice(*np.searchsorted(excerpt.kernels.worker, [worker, worker + 1]))
    own = excerpt.kernels.take(rows)
    if len(own) < 2:
        return 0
    extra_ns = (
        _host_work_ns(own.call_ns, own.start_ns, own.end_ns, account.turn_ns)
        - excerpt.gaps.own_ns[rows][1:]
    )
    extra_by_step_ns = np.bincount(groups.factorize(excerpt.step[rows][1:]), weights=extra_ns)
    return max(float(np.median(extra_by_step_ns)), 0)


def stage_work_ns(account: Account, compared: Comparison, stage: int) -> Array:
    """Return how long a stage's fast ranks work in each step, or 0 where that is not known."""
    workers = np.flatnonzero((account.stage == stage) & compared.is_fast)
    step, column = np.nonzero(compared.cells.is_present[:, workers])
    own_ns = groups.lower_median(
        compared.reference_ns[step, workers[column]], step, len(compared.times)
    )
    hidden_ns = [_hidden_host_work_ns(account, each) for each in workers[:_MAX_WORKERS_PER_STAGE]]
    is_known = groups.group_count(step, len(compared.times)) > 0
    # The added 1 ns keeps a known time from being 0.
    return np.where(is_known, own_ns + min(hidden_ns, default=0) + 1, 0)


def find_slow_stages(account: Account, compared: Comparison) -> list[Suspect]:
    """Return the slowest stages, if they work longer than the median other stage."""
    if (n_stages := groups.n_groups(account.stage)) < 2:
        return []
    work_ns = np.stack(
        [stage_work_ns(account, compared, stage) for stage in range(n_stages)], axis=1
    )
    others_ns = np.stack(
        [np.median(np.delete(work_ns, stage, axis=1), axis=1) for stage in range(n_stages)], axis=1
    )
    excess_ns = (work_ns - others_ns) * (work_ns.min(axis=1, keepdims=True) > 0)
    excess_ns *= work_ns >= _MIN_SHARE_OF_SLOWEST * work_ns.max(axis=1)[:, None]
    least_ns = np.maximum(_MIN_EXCESS_SHARE * np.median(others_ns, axis=0), compared.least_ns.max())
    # Differences between neighbours ignore a lasting change, and have twice the variance.
    noise_ns = noise_of(np.diff(excess_ns, axis=0, prepend=excess_ns[:1])) / np.sqrt(2)
    delay_ns = excess_ns * find_stretches(excess_ns, noise_ns, least_ns).mask(len(work_ns))
    suspects = []
    for stage in np.flatnonzero(delay_ns.any(axis=0)).tolist():
        workers = np.flatnonzero(account.stage == stage)
        of_workers_ns = delay_ns[:, [stage]].astype(np.int64).repeat(len(workers), axis=1)
        suspects.append(
            Suspect(Pattern.SLOW_STAGE, workers, of_workers_ns, is_lasting=True, cause=stage)
        )
    return suspects
