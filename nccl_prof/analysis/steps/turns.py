"""Tells whether ranks take turns at one GPU, which gives them long gaps with no fault."""

import numpy as np

from nccl_prof.analysis.steps.kernels import Flag, Kernels
from nccl_prof.reader import groups
from nccl_prof.reader.member_index import MemberIndex

# The driver gives each process 2.3 ms at a time on an H100 or an H200. This is a little more.
_TIME_SLICE_NS = 2_500_000
# Ranks that run at the same time end a collective within some tens of microseconds. Ranks that are
# known to share a GPU take turns if their ends are further apart than the first limit. If the trace
# does not name every GPU, the second limit applies.
_CONCURRENT_SPREAD_NS, _TAKING_TURNS_SPREAD_NS = 50_000, 300_000
# The spread needs at least this many collectives, and is measured on a sample of about this size.
_MIN_COLLECTIVES, _MAX_KERNELS_MEASURED = 3, 20_000


def _end_spread_ns(kernels: Kernels) -> int | None:
    """Return how far apart the ranks of a collective usually end, if any collective shows it."""
    is_used = kernels.has(Flag.WAITS_FOR_ALL) & ~kernels.has(Flag.UNTIMED)
    # The stride is odd, so that it does not pick the same collective of each step.
    if (stride := np.count_nonzero(is_used) // _MAX_KERNELS_MEASURED | 1) > 1:
        is_used &= kernels.collective // stride * stride == kernels.collective
    rows = np.flatnonzero(is_used)
    collective, end_ns = groups.factorize(kernels.collective[rows]), kernels.end_ns[rows]
    spreads_ns = groups.group_max(end_ns, collective) - groups.group_min(end_ns, collective)
    spreads_ns = spreads_ns[groups.group_count(collective) > 1]
    return int(np.median(spreads_ns)) if len(spreads_ns) >= _MIN_COLLECTIVES else None


def turn_ns(kernels: Kernels, index: MemberIndex) -> int:
    """Return how long a kernel may wait for its turn, or 0 if the ranks do not take turns.

    Processes that share a GPU take turns, unless NVIDIA's Multi-Process Service runs them together.
    """
    n_sharing = 1
    if all(index.gpu_uuid):
        first_of_process = groups.first_rows(groups.factorize(index.gpu, index.process))
        if (n_sharing := int(np.bincount(index.gpu[first_of_process]).max())) == 1:
            return 0
    if (spread_ns := _end_spread_ns(kernels)) is None:
        return n_sharing * _TIME_SLICE_NS if n_sharing > 1 else 0
    if spread_ns <= (_CONCURRENT_SPREAD_NS if n_sharing > 1 else _TAKING_TURNS_SPREAD_NS):
        return 0
    return max(2 * spread_ns, n_sharing * _TIME_SLICE_NS)
