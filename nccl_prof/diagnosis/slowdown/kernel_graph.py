"""Works out how much sooner each kernel of an excerpt would run, if some compute were shorter.

The graph has the start and the end of each kernel. A kernel starts when the compute before it is
done and the kernel before it has ended. It ends one transfer time after the last rank arrives. So a
delay that slack hides costs nothing. These starts and ends are the *events*: kernel k starts at
event 2k, and ends at event 2k + 1. A kernel's *gap* is the time since its rank's latest event.

An *excerpt* has all the NCCL kernels of some consecutive steps. *Slack* is time in which a rank
would have waited for something else anyway. A *worker* is a rank of the job.
"""

from collections import deque
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nccl_prof import _format
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.analysis.steps.excerpt import QUEUED_NS
from nccl_prof.analysis.steps.kernels import Flag
from nccl_prof.diagnosis.slowdown.compute_times import ComputeTimes
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array, Table

# Each round of corrections to the order of events reaches one kernel further.
_MAX_CORRECTIONS = 20
# Two suspects need three replays: without one, without the other, and without both.
_N_REPLAYS_KEPT = 3


@dataclass(frozen=True)
class _Links(Table):
    """Has a row for each collective or message of each kernel."""

    kernel: Array
    collective: Array
    may_wait: Array  # It is not a buffered send, so a late rank may delay it.
    must_wait: Array  # It cannot end before every rank of the collective has started.


class KernelGraph:
    """Replays the kernels of an excerpt with less compute, and measures the time that this saves.

    Its methods take `cuts_ns`, which says how much shorter the compute before each kernel would be.
    """

    def __init__(self, account: Account, compute: ComputeTimes) -> None:
        self._kernels, self._messages = account.excerpt.kernels, account.excerpt.messages
        self._overlap, self._compute = account.overlap, compute
        self._latest: deque[tuple[Array, Array]] = deque(maxlen=_N_REPLAYS_KEPT)

    @cached_property
    def _links(self) -> _Links:
        kernels, messages = self._kernels, self._messages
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

    def _slack_ns(self, cuts_ns: Array) -> tuple[Array, Array]:
        """Return how much closer each kernel's start may move to each of two earlier events.

        The first array is for the event at which its compute begins. The second is for the event at
        which its gap begins, and sets no limit if that is the same event. A kernel that waited for
        the second event keeps its distance from it, apart from its cut.
        """
        bounds, gap_ns = self._compute.bounds, self._overlap.gap_ns
        waited_ns = bounds.most_ns - self._compute.estimate_ns
        is_same = bounds.first_event == self._overlap.gap_event
        free_ns = (gap_ns - QUEUED_NS).clip(0)
        free_ns = np.where(waited_ns > 0, cuts_ns.clip(0, free_ns), free_ns)
        return waited_ns + cuts_ns, np.where(is_same, groups.HIGHEST, free_ns)

    @cached_property
    def _events(self) -> Array:
        """Return the numbers of all events, sorted by time so that causes come before effects."""
        return np.argsort(self._causal_times_ns(self._overlap.gap_event), kind="stable")

    def _causal_times_ns(self, cause: Array) -> Array:
        """Return the time of each event, moved later where it seems to precede its cause.

        Clocks have errors, so a receive may seem to end before its send starts. `cause` has the
        event that each kernel's start must follow, or -1.
        """
        kernels, links = self._kernels, self._links
        kernel, collective, must_wait = links.kernel, links.collective, links.must_wait
        times_ns = self._overlap.event_times_ns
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
        # The same cuts are often asked for several times, so the latest results are kept.
        for earlier_ns, saved_ns in self._latest:
            if np.array_equal(earlier_ns, cuts_ns):
                return saved_ns
        self._latest.append((cuts_ns, saved_ns := self._replay(cuts_ns)))
        return saved_ns

    def _replay(self, cuts_ns: Array) -> Array:
        links, (compute_slack_ns, gap_slack_ns) = self._links, self._slack_ns(cuts_ns)
        saved_ns = _format.replay(
            start_ns=self._kernels.start_ns,
            compute_event=self._compute.bounds.first_event,
            compute_slack_ns=compute_slack_ns,
            gap_event=self._overlap.gap_event,
            gap_slack_ns=gap_slack_ns,
            first_link=np.append(0, np.bincount(links.kernel).cumsum()),
            collective=links.collective,
            waits=links.may_wait,
            events=self._events,
        )
        return saved_ns.reshape(-1, 2)

    def saving_ns(self, cuts_ns: Array, workers: Array) -> int:
        """Return how much sooner the median of these workers would finish the excerpt."""
        worker, last = self._kernels.worker, groups.run_ends(self._kernels.worker)
        last = last[np.isin(worker[last], workers)]
        return int(np.median(self.saved_ns(cuts_ns)[last, 1])) if len(last) else 0
