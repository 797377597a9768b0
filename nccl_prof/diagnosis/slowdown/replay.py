"""Replays an excerpt of the job with some gaps shortened, to find what a delay really costs.

The graph has the start and the end of each kernel. A kernel starts a gap after the one before it,
and ends one transfer after the last rank has arrived. So a delay that slack hides costs nothing.
These starts and ends are the *events*: kernel k starts at event 2k, and ends at event 2k + 1.

An *excerpt* has all the kernels of some consecutive steps, and a *cell* is one rank's part in one
step. A rank's *peers* made the same calls in that step, and its *excess* is how much longer it took
than the fast ones among them. A *suspect* is a possible cause of lost time.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nccl_prof import _format
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.analysis.steps.excerpt import QUEUED_NS
from nccl_prof.analysis.steps.kernels import Flag
from nccl_prof.analysis.steps.learning import Source
from nccl_prof.diagnosis.slowdown.peers import MIN_DELAY_NS, Comparison, reference_of
from nccl_prof.diagnosis.slowdown.suspects import Pattern, Suspect
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array, Table

# A gap of less than this share of the time from start to start may be only noise.
_MIN_VISIBLE_SHARE = 0.05
# Other steps tell how long some hidden compute takes if it is visible at least this many times.
_MIN_VISIBLE_SAMPLES = 3
# Each round of corrections to the order of events reaches one kernel further.
_MAX_CORRECTIONS = 20


@dataclass(frozen=True)
class _Links(Table):
    """Has a row for each collective or message of each kernel."""

    kernel: Array
    collective: Array
    may_wait: Array  # It is not a buffered send, so a late rank may delay it.
    must_wait: Array  # It cannot end before every rank of the collective has started.


class Replay:
    """Computes what removing delays would save. Its arrays have a value for each kernel."""

    def __init__(self, account: Account, compared: Comparison, is_complete: bool = True) -> None:
        # A graph that lacks ranks or operations cannot tell who waits for whom.
        self.is_whole = is_complete and account.has_starts and account.index.has_all_ranks
        self.excerpt, self._account, self._compared = account.excerpt, account, compared
        self._kernels, self._gap_ns = self.excerpt.kernels, self.excerpt.gaps.own_ns

    def reference(self, values: Array) -> Array:
        """Return what the fast peers had for a value, at the same place of the same step."""
        if self._account.source == Source.NONE:
            return np.zeros_like(values)
        step, is_fast = self.excerpt.step, self._compared.is_fast[self._kernels.worker]
        return reference_of(values, step - step.min(), self._work, is_fast)

    @cached_property
    def _work(self) -> Array:
        """Number the kernels so that those of one pipeline stage and place in a step are equal."""
        return groups.factorize(self._account.stage[self._kernels.worker], self.excerpt.slot)

    @cached_property
    def reference_gap_ns(self) -> Array:
        return self.reference(self._gap_ns)

    @cached_property
    def _cell_excess_ns(self) -> Array:
        return groups.group_sum(self._gap_ns - self.reference_gap_ns, self.excerpt.cell)

    @cached_property
    def host_excess_ns(self) -> Array:
        uncalled_ns = self.excerpt.gaps.uncalled_ns
        excess_ns: Array = uncalled_ns - self.reference(uncalled_ns)
        return excess_ns

    @cached_property
    def _excesses_ns(self) -> tuple[Array, Array]:
        """Return how much longer than its peers a rank computed before each kernel.

        The first result is the least that it can be, and the second is an estimate. They differ
        only where compute overlaps collectives. There the peers' gaps shrink while they wait, so
        the time from start to start is compared. If their gaps are gone, their compute is hidden.
        """
        excerpt, gap_ns, reference_ns = self.excerpt, self._gap_ns, self.reference_gap_ns
        excess_ns, period_ns = gap_ns - reference_ns, gap_ns + excerpt.busy_before_ns
        visible_ns = np.maximum(_MIN_VISIBLE_SHARE * period_ns, QUEUED_NS)
        is_hidden = (reference_ns < visible_ns) & (excess_ns > visible_ns)
        if not is_hidden.any() and not excerpt.follows_overlap.any():
            return excess_ns, excess_ns
        longer_wait_ns = (self.reference(excerpt.busy_before_ns) - excerpt.busy_before_ns).clip(0)
        is_hidden &= longer_wait_ns > QUEUED_NS
        # A call that came late is a delay of its own, whatever the peers were doing.
        inherited_ns = np.minimum(longer_wait_ns, (excess_ns - self.host_excess_ns.clip(0)).clip(0))
        least_ns = excess_ns - inherited_ns * (is_hidden | excerpt.follows_overlap)
        guess_ns = self._guess_ns(least_ns, period_ns, reference_ns >= visible_ns)
        return least_ns, np.where(is_hidden, guess_ns.clip(least_ns, excess_ns), least_ns)

    def _guess_ns(self, least_ns: Array, period_ns: Array, is_visible: Array) -> Array:
        """Guess the excess where the peers' compute is hidden.

        Other steps may show that compute. If not, the rank is taken to be as much slower there as
        its GPU is in the visible part of the step.
        """
        excerpt, work = self.excerpt, self._work
        cell, n_works = excerpt.cell, groups.n_groups(work)
        whole_ns = np.where(excerpt.follows_overlap, period_ns, self._gap_ns).clip(1)
        per_mille = 1000 * (least_ns - self.host_excess_ns) // whole_ns
        # A late call says nothing about the GPU's speed.
        shows_gpu_speed = is_visible & (self.host_excess_ns < MIN_DELAY_NS)
        shows_gpu_speed |= is_visible & (2 * self.host_excess_ns < least_ns)
        cell_per_mille = groups.lower_median(
            per_mille[shows_gpu_speed], cell[shows_gpu_speed], groups.n_groups(cell)
        )
        is_sample = is_visible & self._compared.is_fast[self._kernels.worker] & (excerpt.step > 0)
        sampled_period_ns = groups.lower_median(period_ns[is_sample], work[is_sample], n_works)[
            work
        ]
        has_samples = groups.group_count(work[is_sample], n_works)[work] >= _MIN_VISIBLE_SAMPLES
        return np.where(
            has_samples, period_ns - sampled_period_ns, cell_per_mille[cell] * period_ns // 1000
        )

    @property
    def excess_ns(self) -> Array:
        return self._excesses_ns[1]

    def certain_share(self, suspect: Suspect) -> float:
        """Return the share of a suspect's delay that does not rest on a guess."""
        is_delayed = self._in_excerpt(suspect)[0][self.excerpt.cell]
        least_ns, total_ns = (each[is_delayed].sum() for each in self._excesses_ns)
        return float(least_ns / total_ns) if total_ns > 0 else 1

    def host_share(self, suspect: Suspect) -> float | None:
        """Return the share of a suspect's delay that its host lost, if the excerpt shows any."""
        is_delayed, cell = self._in_excerpt(suspect)[0], self.excerpt.cell
        if not is_delayed.any():
            return None
        # A host's jitter has a long tail, which would dominate a mean.
        average = np.median if suspect.is_lasting else np.mean
        host_ns, total_ns = (
            average(groups.group_sum(excess_ns, cell)[is_delayed])
            for excess_ns in (self.host_excess_ns, self._excesses_ns[0])
        )
        return float(host_ns / total_ns) if total_ns > 0 else None

    def _in_excerpt(self, suspect: Suspect) -> tuple[Array, Array]:
        """Return, for each cell of the excerpt, whether a suspect delays it, and by how much."""
        first = groups.run_starts(self.excerpt.cell)
        step, worker = self.excerpt.step[first], self._kernels.worker[first]
        judged = self._compared.times.step
        row = np.searchsorted(judged, step).clip(max=len(judged) - 1)
        column = np.searchsorted(suspect.workers, worker).clip(max=len(suspect.workers) - 1)
        is_in_suspect = (
            (suspect.workers[column] == worker) & (step >= judged[0]) & (step <= judged[-1])
        )
        delay_ns = suspect.delay_ns[row, column] * is_in_suspect
        if suspect.pattern == Pattern.SLOW_STAGE:
            return delay_ns != 0, delay_ns
        if suspect.is_lasting:
            return delay_ns != 0, self._cell_excess_ns
        # Of a long job, only a sample of the steps was judged. Any other step counts as delayed if
        # its excess reaches the suspect's smallest delay, and no earlier suspect explains it.
        min_delay_ns = suspect.delay_ns[suspect.delay_ns > 0].min(initial=groups.HIGHEST)
        is_as_slow = self._cell_excess_ns >= min_delay_ns
        if (judged[row] != step).any():
            for other in suspect.after:
                is_as_slow &= ~self._in_excerpt(other)[0]
        is_delayed = np.where(judged[row] == step, delay_ns != 0, is_as_slow & is_in_suspect)
        return is_delayed, self._cell_excess_ns

    def cuts_ns(self, suspect: Suspect) -> Array:
        """Return how much shorter each gap would be without a suspect."""
        is_delayed, delay_ns = self._in_excerpt(suspect)
        cell = self.excerpt.cell
        if suspect.pattern != Pattern.SLOW_STAGE:
            cuts_ns: Array = self.excess_ns * is_delayed[cell]
            return cuts_ns
        share = (delay_ns / groups.group_sum(self.reference_gap_ns, cell).clip(1)).clip(max=1)
        shares_ns: Array = self.reference_gap_ns * share[cell]
        return shares_ns.astype(np.int64)

    def real_share(self, suspect: Suspect) -> float:
        """Return the share of a suspect's longer gaps that is not its peers' hidden compute."""
        is_delayed, delay_ns = self._in_excerpt(suspect)
        total_ns = delay_ns[is_delayed].sum()
        return min(float(self.cuts_ns(suspect).sum() / total_ns), 1) if total_ns > 0 else 1

    def worst_delays_ns(self, suspect: Suspect) -> int:
        """Add up each step's longest delay in the excerpt, as `Suspect.worst_ns` has them."""
        is_delayed, delay_ns = self._in_excerpt(suspect)
        step = self.excerpt.step[groups.run_starts(self.excerpt.cell)] - self.excerpt.step.min()
        return int(groups.group_max(delay_ns * is_delayed, step).clip(0).sum())

    @cached_property
    def _links(self) -> _Links:
        kernels, messages = self._kernels, self.excerpt.messages
        further = groups.lookup((kernels.op,), (messages.op,)) if len(messages) else messages.op
        kernel = np.append(np.arange(len(kernels)), further[further >= 0])
        collective = np.append(kernels.collective, messages.collective[further >= 0])
        collective -= collective.min()
        is_send = np.append(kernels.has(Flag.SEND), messages.is_send[further >= 0])
        is_pair = kernels.has(Flag.PAIR)[kernel]
        # If any send ended before its receive began, then sends up to that size are buffered.
        last_start_ns = groups.group_max(kernels.start_ns[kernel], collective)[collective]
        is_early = is_pair & is_send & (kernels.end_ns[kernel] < last_start_ns)
        is_buffered = kernels.bytes[kernel] <= kernels.bytes[kernel[is_early]].max(initial=-1)
        return _Links(
            kernel,
            collective,
            may_wait=~(is_pair & is_send & is_buffered),
            must_wait=kernels.has(Flag.WAITS_FOR_ALL)[kernel] | (is_pair & ~is_send),
        ).sorted_by("kernel")

    @cached_property
    def _graph(self) -> tuple[Array, Array]:
        """Return the event that each kernel's start follows, and all events in their order."""
        kernels, rows = self._kernels, np.arange(len(self._kernels))
        ends_last = kernels.end_ns == groups.running_max(kernels.end_ns, kernels.worker)
        # A start usually follows the latest end among its rank's earlier kernels.
        cause = 2 * np.roll(np.maximum.accumulate(rows * ends_last), 1) + 1
        # A kernel that runs beside an earlier one follows the latest event of the one before it.
        is_after_end = kernels.start_ns >= np.roll(kernels.end_ns, 1)
        cause = np.where(self.excerpt.is_concurrent, 2 * rows - 2 + is_after_end, cause)
        cause[groups.run_starts(kernels.worker)] = -1
        return cause, np.argsort(self._causal_times_ns(cause), kind="stable")

    def _causal_times_ns(self, cause: Array) -> Array:
        """Return the time of each event, moved later where it seems to precede its cause.

        Clocks have errors, so a receive may seem to end before its send starts.
        """
        kernels, links = self._kernels, self._links
        kernel, collective, must_wait = links.kernel, links.collective, links.must_wait
        times_ns = np.stack([kernels.start_ns, kernels.end_ns], axis=1).ravel()
        for _ in range(_MAX_CORRECTIONS):
            start_ns = np.maximum(
                times_ns[::2], np.where(cause < 0, groups.LOWEST, times_ns[cause])
            )
            last_ns = groups.group_max(start_ns[kernel], collective)[collective]
            ready_ns = groups.group_max(last_ns[must_wait], kernel[must_wait], len(kernels)) + 1
            end_ns = np.maximum(np.maximum(times_ns[1::2], start_ns), ready_ns)
            if (start_ns == times_ns[::2]).all() and (end_ns == times_ns[1::2]).all():
                break
            times_ns = np.stack([start_ns, end_ns], axis=1).ravel()
        return times_ns

    def saved_ns(self, cuts_ns: Array) -> Array:
        """Return how much sooner each kernel would start and end, in two columns."""
        (cause, events), links = self._graph, self._links
        first_link = np.append(0, np.bincount(links.kernel).cumsum())
        saved_ns = _format.replay(
            self._kernels.start_ns,
            cause,
            first_link,
            links.collective,
            links.may_wait,
            events,
            cuts_ns,
        )
        return saved_ns.reshape(-1, 2)

    def saving_ns(self, cuts_ns: Array, workers: Array) -> int:
        """Return how much sooner the median of these workers would finish the excerpt."""
        worker, last = self._kernels.worker, groups.run_ends(self._kernels.worker)
        last = last[np.isin(worker[last], workers)]
        return int(np.median(self.saved_ns(cuts_ns)[last, 1])) if len(last) else 0
