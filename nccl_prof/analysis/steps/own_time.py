"""Measures the time that each rank spends between its NCCL kernels.

The time before a kernel in which its rank ran no NCCL kernel is that kernel's *gap*. The rank's
*own time* is its gaps, less any wait for a GPU that it shares with other ranks. A *worker* is one
rank of the job.
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof.analysis.steps.kernels import Flag, Kernels
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Table


@dataclass(frozen=True)
class Gaps(Table):
    """Has a row for each kernel, and describes the time before it."""

    idle_ns: Array  # For this long before its start, no NCCL kernel of its rank was running.
    own_ns: Array  # The part of `idle_ns` that cannot be a wait for a GPU that ranks share.
    uncalled_ns: Array  # For this part of `own_ns`, the host had not yet called it.


@dataclass(frozen=True)
class _Previous(Table):
    end_ns: Array  # The latest end of all the worker's earlier kernels.
    is_untimed: Array


class GapMeter:
    """Measures the gaps of one window after another. It remembers each worker's last kernel."""

    def __init__(self, n_workers: int) -> None:
        self._last = _Previous(np.full(n_workers, UNKNOWN), np.zeros(n_workers, bool))

    def _previous(self, kernels: Kernels) -> _Previous:
        """Return what came before each kernel, and remember each worker's last kernel."""
        first = groups.run_starts(kernels.worker)
        workers, last = kernels.worker[first], np.append(first[1:], len(kernels)) - 1
        end_ns = kernels.end_ns.copy()
        end_ns[first] = np.maximum(end_ns[first], self._last.end_ns[workers])
        own = _Previous(groups.running_max(end_ns, kernels.worker), kernels.has(Flag.UNTIMED))
        previous = {name: np.roll(column, 1) for name, column in vars(own).items()}
        for name, remembered in vars(self._last).items():
            previous[name][first] = remembered[workers]
            remembered[workers] = getattr(own, name)[last]
        # A worker's very first kernel has no gap.
        new = first[previous["end_ns"][first] == UNKNOWN]
        previous["end_ns"][new] = kernels.start_ns[new]
        return _Previous(**previous)

    def measure(self, kernels: Kernels, turn_ns: int) -> Gaps:
        """Return the gaps. A kernel may wait `turn_ns` for its turn at a GPU that is shared."""
        previous, call_ns = self._previous(kernels), kernels.call_ns
        idle_ns, uncalled_ns = kernels.start_ns - previous.end_ns, call_ns - previous.end_ns
        np.maximum(idle_ns, 0, out=idle_ns)
        uncalled_ns.clip(0, idle_ns, out=uncalled_ns)
        own_ns = np.maximum(idle_ns - turn_ns, uncalled_ns) if turn_ns else idle_ns.copy()
        # Beside a kernel with no trusted time, only the host's part of a gap is known.
        np.copyto(own_ns, uncalled_ns, where=previous.is_untimed | kernels.has(Flag.UNTIMED))
        if (is_left_out := kernels.has(Flag.LEFT_OUT)).any():
            own_ns[is_left_out] = uncalled_ns[is_left_out] = 0
        return Gaps(idle_ns, own_ns, uncalled_ns)


def lateness_by_operation(kernels: Kernels, gaps: Gaps, stage: Array) -> Gaps:
    """Return the part of each gap that made its rank late, for a job that has no steps.

    A rank is compared with those ranks of the collective that made the same call before it. It is
    late by the lesser of two times: how much later it started, and how much longer its gap was. A
    rank that was waiting in another collective starts late, but its gap is normal.
    """
    is_first = groups.begins_run(kernels.worker)
    previous_kind = np.where(is_first, 0, np.roll(kernels.kind, 1))
    peers = groups.factorize(kernels.collective, previous_kind, stage[kernels.worker])

    def above_peer_minimum(values: Array) -> Array:
        excess: Array = values - groups.group_min(values, peers)[peers]
        return excess

    late_ns = np.minimum(above_peer_minimum(kernels.start_ns), above_peer_minimum(gaps.own_ns))
    late_ns[kernels.has(Flag.PAIR) | is_first] = 0
    return Gaps(late_ns, late_ns, np.minimum(above_peer_minimum(gaps.uncalled_ns), late_ns))
