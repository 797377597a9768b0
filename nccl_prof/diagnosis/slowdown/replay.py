"""Finds a suspect's delays among the kernels of an excerpt, so that they can be replayed.

An *excerpt* has all the kernels of some consecutive steps, and a *cell* is one rank's part in one
step. A rank's *peers* made the same calls in that step, and its *excess* is how much longer it took
than the fast ones among them. A *suspect* is a possible cause of lost time.

To *replay* is to compute the job's timing again without some delays. A *gap* is the time between
two NCCL kernels of a rank. Compute is *hidden* if it ran during a collective, so no gap shows it.
The *judged* steps are those in which the ranks were compared. In a long job they are a sample.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.diagnosis.slowdown.compute_times import ComputeTimes
from nccl_prof.diagnosis.slowdown.kernel_graph import KernelGraph
from nccl_prof.diagnosis.slowdown.peers import Comparison
from nccl_prof.diagnosis.slowdown.suspects import Pattern, Suspect
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array

# A rank is slow together with another only if its excess is at least this share of that one's.
_MIN_SHARE_OF_WORST = 0.25


class Replay:
    """Computes what removing delays would save. Its arrays have a value for each kernel."""

    def __init__(self, account: Account, compared: Comparison, is_complete: bool = True) -> None:
        # A graph that lacks ranks or operations cannot tell who waits for whom.
        self.is_whole = is_complete and account.has_starts and account.index.has_all_ranks
        self.excerpt, self._compared = account.excerpt, compared
        self._kernels, self.compute = self.excerpt.kernels, ComputeTimes(account, compared)
        self.graph = KernelGraph(account, self.compute)

    @cached_property
    def _cell_excess_ns(self) -> Array:
        return groups.group_sum(self.compute.gap_excess_ns, self.excerpt.cell)

    @cached_property
    def _is_replayed(self) -> Array:
        """Mark the cells in the span of the judged steps, but for the steps that may be cut.

        An excerpt begins and ends in the middle of a step. A delay there may lie before the first
        kernel, or may not have reached the other ranks by the last, and would seem to cost nothing.
        """
        excerpt, judged = self.excerpt, self._compared.times.step
        first, last = (
            np.median(excerpt.step[rows(self._kernels.worker)])
            for rows in (groups.run_starts, groups.run_ends)
        )
        step = excerpt.step[excerpt.cell_starts]
        is_judged: Array = (step >= judged[0]) & (step <= judged[-1])
        is_whole: Array = is_judged & (step > first) & ((step < last) | (last >= judged[-1]))
        # The excerpt of a very large job may have no other steps.
        return is_whole if is_whole.any() else is_judged

    def certain_share(self, suspect: Suspect) -> float:
        """Return the share of a suspect's delay that needs no assumption about hidden compute."""
        is_delayed, compute = self._in_excerpt(suspect)[0], self.compute
        least_ns = compute.by_cell(compute.certain_excess_ns)[is_delayed].sum()
        total_ns = compute.by_cell(compute.excess_ns)[is_delayed].sum()
        return float(least_ns / total_ns) if total_ns > 0 else 1

    def host_share(self, suspect: Suspect) -> float | None:
        """Return the share of a suspect's delay that the host's late calls explain.

        Return None if the excerpt shows no delay of this suspect.
        """
        is_delayed, cell = self._in_excerpt(suspect)[0], self.excerpt.cell
        if not is_delayed.any():
            return None
        # A host's jitter has a long tail, which would dominate a mean.
        average = np.median if suspect.is_lasting else np.mean
        host_ns = average(groups.group_sum(self.compute.host_excess_ns, cell)[is_delayed])
        total_ns = average(self.compute.by_cell(self.compute.certain_excess_ns)[is_delayed])
        return float(host_ns / total_ns) if total_ns > 0 else None

    def confirmed(self, suspect: Suspect) -> Suspect | None:
        """Return a straggler without the ranks that only seemed slow, or None if all did.

        A rank seems slow if it waits less than its peers in collectives that overlap compute, since
        less of its compute is then hidden. That happens to ranks that work closely with a slow one.
        """
        is_delayed = self._in_excerpt(suspect)[0]
        worker = self._kernels.worker[self.excerpt.cell_starts][is_delayed]
        column, n_workers = np.searchsorted(suspect.workers, worker), len(suspect.workers)
        n_cells = groups.group_count(column, n_workers)
        real_ns, seeming_ns = (
            groups.group_sum(excess_ns[is_delayed], column, n_workers) / n_cells.clip(1)
            for excess_ns in (self.compute.by_cell(self.compute.excess_ns), self._cell_excess_ns)
        )
        least_ns = self._compared.least_ns[suspect.workers]
        is_slow = (real_ns > least_ns) | (2 * real_ns >= seeming_ns)
        if (real_ns > least_ns).any():
            is_slow &= (n_cells == 0) | (real_ns >= _MIN_SHARE_OF_WORST * real_ns.max())
        if not is_slow.any():
            return None
        return replace(
            suspect, workers=suspect.workers[is_slow], delay_ns=suspect.delay_ns[:, is_slow]
        )

    def _in_excerpt(self, suspect: Suspect) -> tuple[Array, Array]:
        """Return, for each cell of the excerpt, whether a suspect delays it, and by how much."""
        first = self.excerpt.cell_starts
        step, worker = self.excerpt.step[first], self._kernels.worker[first]
        judged = self._compared.times.step
        row = np.searchsorted(judged, step).clip(max=len(judged) - 1)
        column = np.searchsorted(suspect.workers, worker).clip(max=len(suspect.workers) - 1)
        is_in_suspect = (suspect.workers[column] == worker) & self._is_replayed
        delay_ns = suspect.delay_ns[row, column] * is_in_suspect
        if suspect.pattern == Pattern.SLOW_STAGE or suspect.is_seen_in_calls:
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
        """Return how much shorter the compute before each kernel would be without a suspect."""
        if suspect.pattern == Pattern.UNEVEN_WORK:
            return self._cuts_to_even_work_ns(suspect)
        is_delayed, delay_ns = self._in_excerpt(suspect)
        cell = self.excerpt.cell
        if suspect.pattern != Pattern.SLOW_STAGE:
            cuts_ns: Array = self.compute.excess_ns * is_delayed[cell]
            return cuts_ns
        share = (delay_ns / self.compute.by_cell(self.compute.reference_ns).clip(1)).clip(max=1)
        shares_ns: Array = self.compute.reference_ns * share[cell]
        return shares_ns.astype(np.int64)

    def _cuts_to_even_work_ns(self, suspect: Suspect) -> Array:
        """Return the cuts that give all ranks the same work. Those with too little get more.

        A rank that waits less than its peers hides less compute, so its gaps overstate its work.
        The cuts therefore come from the estimated compute before each kernel, and not from gaps.
        """
        excerpt, excess_ns = self.excerpt, self.compute.excess_ns
        if suspect.is_across_stages:
            excess_ns = excess_ns + self.compute.stage_excess_ns()
        first = excerpt.cell_starts
        least_ns = self._compared.least_ns[self._kernels.worker[first]]
        is_uneven = np.abs(self.compute.by_cell(excess_ns)) > least_ns
        is_uneven &= self._is_replayed
        for other in suspect.after:
            is_uneven &= ~self._in_excerpt(other)[0]
        cuts_ns: Array = excess_ns * is_uneven[excerpt.cell]
        return cuts_ns

    def real_share(self, suspect: Suspect) -> float:
        """Return the share of a suspect's delay, as its gaps show it, that is really more compute.

        The rest is compute that its peers also did, but that was hidden on them.
        """
        is_delayed, delay_ns = self._in_excerpt(suspect)
        total_ns = delay_ns[is_delayed].sum()
        real_ns = self.compute.by_cell(self.cuts_ns(suspect)).sum()
        return min(float(real_ns / total_ns), 1) if total_ns > 0 else 1

    def worst_delays_ns(self, suspect: Suspect) -> int:
        """Return the sum of a suspect's longest delay in each step of the excerpt."""
        is_delayed, delay_ns = self._in_excerpt(suspect)
        step = self.excerpt.step[self.excerpt.cell_starts] - self.excerpt.step.min()
        return int(groups.group_max(delay_ns * is_delayed, step).clip(0).sum())
