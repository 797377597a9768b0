"""Finds slow hosts, slow stages and slowdowns in a job's history, without its trace.

A *history* has sums for each interval of time and each rank. A rank's *own time* is the time in
which none of its NCCL kernels is running. A *stage* is a stage of pipeline parallelism.

This module uses only what each node knows by itself: a rank's own time, its time in NCCL, and how
many kernels it ran. Ranks that work in step all take equally long, so the one with the greatest
share of own time is the one that the others wait for. Summaries cannot show whether the others
would have had to wait anyway, so each cost is an upper bound.
"""

from collections.abc import Iterator
from datetime import datetime

import numpy as np

from nccl_base.units import format_ns, named_ranks
from nccl_prof.diagnosis.findings import Action, Finding
from nccl_prof.diagnosis.slowdown.stretches import MIN_STRETCH_STEPS, find_stretches, noise_of
from nccl_prof.reader.columns import Array
from nccl_prof.summaries.history import History, SummarisedJob

# Healthy ranks differ by 1 to 2% of the time, and a healthy job's pace drifts by as much.
_MIN_STRAGGLER_SHARE, _MIN_SLOWDOWN = 0.025, 0.04
# A stage is slow if its own time exceeds the median of the other stages' by this fraction.
_MIN_STAGE_EXCESS = 0.15
# An interval is judged only if its ranks ran for this share of the usual time in it.
_MIN_COVERED_SHARE = 0.25
# The first and the last interval are partial, so a job needs this many to have a whole one.
_MIN_INTERVALS = 3
# The first tenth of the intervals gives the usual pace.
_BASELINE_DIVISOR = 10
# If the bytes per kernel grew by more than this fraction of the slowdown, the job has moved to
# larger batches, and that is not a fault.
_DATA_GROWTH_SHARE = 0.25
# `find_stretches` is made for large numbers, so it gets shares in parts per million.
_PARTS_PER_MILLION = 1e6


def _lasting_excess(values: Array, threshold: float | Array) -> Array:
    """Mark, in each column, the stretch of intervals in which a share stays above `threshold`."""
    threshold = np.broadcast_to(threshold, values.shape[1])
    if len(values) <= MIN_STRETCH_STEPS:
        # There are too few intervals to measure the noise, so all must be above the threshold.
        return np.broadcast_to((values > threshold).all(axis=0), values.shape)
    # Differences between neighbours ignore a lasting shift. Their noise is sqrt(2) times a value's.
    noise = noise_of(np.diff(values, axis=0)) / np.sqrt(2)
    return find_stretches(
        _PARTS_PER_MILLION * values, _PARTS_PER_MILLION * noise, _PARTS_PER_MILLION * threshold
    ).mask(len(values))


def _lower_median(values: Array, is_present: Array) -> Array:
    """Return each row's lower median among the values that are present, or 0."""
    ordered, n_present = np.sort(np.where(is_present, values, np.inf)), is_present.sum(axis=1)
    middle = ordered[np.arange(len(values)), ((n_present - 1) // 2).clip(0)]
    return np.where(n_present > 0, middle, 0)


def format_date(unix_ns: int) -> str:
    return datetime.fromtimestamp(unix_ns // 10**9).astimezone().strftime("%Y-%m-%d %H:%M %Z")


def can_be_judged(job: SummarisedJob, history: History) -> bool:
    """Tell whether the sums can show a fault. If not, only the monitor's own findings count."""
    takes_turns = any(header.takes_turns for header in job.headers)
    return len(history.start_unix_ns) >= _MIN_INTERVALS and not takes_turns


class Judge:
    """Compares the ranks and the intervals of one history that `can_be_judged`.

    Its arrays have a row for each interval that is judged. `length_ns` is how long the ranks ran in
    that interval. `rank_delay` is the share of that time by which each rank delayed the job: its
    share of own time, less the median share in its stage, wherever that excess lasts.
    """

    def __init__(self, history: History) -> None:
        elapsed_ns = history.own_ns + history.nccl_ns
        length_ns = _lower_median(elapsed_ns, history.n_kernels > 0)
        is_judged = length_ns >= _MIN_COVERED_SHARE * np.median(length_ns)
        is_judged[0] = False  # It holds the job's start-up.
        self.history, self._rows = history, np.flatnonzero(is_judged)
        self.length_ns, self._is_present = length_ns[is_judged], history.n_kernels[is_judged] > 0
        own_share = (history.own_ns / elapsed_ns.clip(1))[is_judged]

        # A rank is compared with the others of its stage. `_usual_share` has a column per stage.
        self._stages, stage_of_rank = np.unique(history.stage, return_inverse=True)
        self._usual_share = np.stack(
            [
                _lower_median(own_share[:, is_in_stage], self._is_present[:, is_in_stage])
                for is_in_stage in history.stage == self._stages[:, None]
            ],
            axis=1,
        )
        excess = (own_share - self._usual_share[:, stage_of_rank]) * self._is_present
        # These are the shares of each interval that each rank, and each stage, delayed the job by.
        self.rank_delay = (excess * _lasting_excess(excess, _MIN_STRAGGLER_SHARE)).clip(0)
        self._stage_delay = self._delay_of_stages()

    def _delay_of_stages(self) -> Array:
        """Return the share of each interval by which each stage delayed the job.

        It is all zeros unless there are several stages, and every rank is in one.
        """
        share = self._usual_share
        if len(self._stages) < 2 or self._stages[0] < 0:
            return np.zeros_like(share)
        median_of_others = [
            np.median(np.delete(share, each, 1), axis=1) for each in range(share.shape[1])
        ]
        excess = (share - np.transpose(median_of_others)) * (share.min(axis=1, keepdims=True) > 0)
        threshold = np.maximum(
            _MIN_STAGE_EXCESS * np.median(median_of_others, axis=1), _MIN_STRAGGLER_SHARE
        )
        delay: Array = (excess * _lasting_excess(excess, threshold)).clip(0)
        return delay

    def _finding(
        self, kind: str, cause: str | int, columns: Array, what: str, advice: str, delay: Array
    ) -> Finding:
        """Make a finding about the ranks in these columns. `delay` is a share of each interval."""
        history, delayed_rows = self.history, self._rows[np.flatnonzero(delay)]
        since_ns = int(
            history.start_unix_ns[0 if delayed_rows[0] == self._rows[0] else delayed_rows[0]]
        )
        until_ns = int(history.start_unix_ns[delayed_rows[-1]]) + history.interval_ns
        when = f"since {format_date(since_ns)}"
        if delayed_rows[-1] != self._rows[-1]:
            when = f"from {format_date(since_ns)} to {format_date(until_ns)}"
        cost_ns = round(delay @ self.length_ns)
        return Finding(
            kind,
            [history.world_rank[each] for each in columns],
            cause,
            f"{what}, {when}.",
            f"{advice} This comes from the summaries, so its cost is an upper bound.",
            {"source": "summaries", "interval_ns": history.interval_ns, "until_unix_ns": until_ns},
            cost_ns=cost_ns,
            cost_share=cost_ns / float(self.length_ns.sum()),
            hosts=list(dict.fromkeys(filter(None, (history.host[each] for each in columns)))),
            gpu_uuids=list(dict.fromkeys(filter(None, (history.gpu_uuid[c] for c in columns)))),
            since_unix_ns=since_ns,
            action=Action.REBALANCE if kind == "slow_stage" else Action.INVESTIGATE,
        )

    def _stragglers(self) -> Iterator[Finding]:
        """Yield one finding for each host that has ranks which delayed the job."""
        history, slow = self.history, np.flatnonzero(self.rank_delay.any(axis=0))
        for host in dict.fromkeys(history.host[each] for each in slow):
            columns = np.array([each for each in slow if history.host[each] == host])
            delay = self.rank_delay[:, columns].max(axis=1)
            ranks = named_ranks(history.world_rank[each] for each in columns)
            who = f"Host {host} ({ranks})" if host else ranks.capitalize()
            share = np.median(delay[delay > 0])
            what = f"{who} works for {share:.0%} of the time while its peers wait"
            advice = "Look at its GPUs and at its host, and not at the network."
            yield self._finding("straggler", "unknown", columns, what, advice, delay)

    def _slow_stages(self) -> Iterator[Finding]:
        for place in np.flatnonzero(self._stage_delay.any(axis=0)):
            stage, delay = int(self._stages[place]), self._stage_delay[:, place]
            share = self._usual_share[delay > 0, place]
            ratio = np.median(share / (share - delay[delay > 0]).clip(1 / _PARTS_PER_MILLION))
            what = f"Stage {stage} works {ratio:.2f} times as long as the other stages"
            columns = np.flatnonzero(self.history.stage == stage)
            advice = "Give it fewer layers."
            yield self._finding("slow_stage", stage, columns, what, advice, delay)

    def _per_kernel(self, table: Array) -> Array:
        """Return a table's sum over all ranks, per NCCL kernel, for each judged interval."""
        values: Array = (table.sum(axis=1) / self.history.n_kernels.sum(axis=1))[self._rows]
        return values

    def _slowdown(self) -> Iterator[Finding]:
        """Yield a finding if the whole job became slower than it was at its start.

        The job's *pace* is its time per NCCL kernel, without the delay that slow ranks and stages
        already explain. The cause is "compute" if own time accounts for at least half of the
        growth, and otherwise "network".
        """
        history = self.history
        if len(self._rows) <= MIN_STRETCH_STEPS:
            return
        own_ns, nccl_ns = self._per_kernel(history.own_ns), self._per_kernel(history.nccl_ns)
        explained = np.maximum(self.rank_delay.max(axis=1), self._stage_delay.max(axis=1))
        pace_ns = (own_ns + nccl_ns) * (1 - explained)
        usual_ns = np.median(pace_ns[: max(len(pace_ns) // _BASELINE_DIVISOR, 1)])
        is_slow = _lasting_excess((pace_ns / max(usual_ns, 1) - 1)[:, None], _MIN_SLOWDOWN)[:, 0]
        if not is_slow.any() or is_slow[0]:
            return

        def medians(values: Array) -> tuple[float, float]:
            return float(np.median(values[~is_slow])), float(np.median(values[is_slow]))

        (before_ns, after_ns), sizes = medians(pace_ns), medians(self._per_kernel(history.bytes))
        growth = after_ns / before_ns - 1
        if growth < _MIN_SLOWDOWN or sizes[1] > sizes[0] * (1 + _DATA_GROWTH_SHARE * growth):
            return
        what = f"The whole job is {growth:.0%} slower"
        if (steps_per_kernel := np.median(self._per_kernel(history.n_steps))) > 0:
            step_ns = [format_ns(each / steps_per_kernel) for each in (after_ns, before_ns)]
            what += f" (steps take {step_ns[0]}, and took {step_ns[1]})"
        cause, advice = "network", "The time in NCCL grew, so look at what shares the network."
        if 2 * np.diff(medians(own_ns))[0] >= after_ns - before_ns:
            cause, advice = "compute", "The time outside NCCL grew on all ranks. Look at the job."
        delay = (1 - before_ns / pace_ns).clip(1 / _PARTS_PER_MILLION) * is_slow
        yield self._finding("slowdown", cause, np.empty(0, np.int64), what, advice, delay)

    def findings(self) -> list[Finding]:
        found = [*self._stragglers(), *self._slow_stages(), *self._slowdown()]
        return sorted(found, key=lambda finding: -(finding.cost_ns or 0))
