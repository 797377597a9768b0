"""Adds up a job's operations by interval of the wall clock, and by member.

A *member* is one rank of one communicator. Every value is a sum, so rows can be added together
whichever file or node they come from. `own_ns` is the time in which none of a rank's NCCL kernels
was running, and `waiting_ns` is the time that it waited for other ranks to arrive.
docs/reference/monitor.md describes all the columns.
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof.analysis.metrics import BOUNDS_NS
from nccl_prof.analysis.steps.accounting import KernelSummary
from nccl_prof.analysis.steps.own_time import GapMeter
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Columns, first_known
from nccl_prof.reader.member_index import MemberIndex

INTERVAL_NS = 60 * 10**9
SUMS = ("n_ops", "bytes", "n_kernels", "own_ns", "nccl_ns", "waiting_ns", "n_lost")
# These columns are a histogram of the operations' durations, with the upper bounds `BOUNDS_NS`.
BUCKETS = tuple(f"bucket_{number}" for number in range(len(BOUNDS_NS) + 1))


@dataclass
class Member:
    """Describes one rank of one communicator. The last three fields are learnt as the job runs."""

    host: str
    gpu_uuid: str | None
    world_rank: int
    comm: str
    comm_size: int
    # The trace has every rank of the communicator. Otherwise waiting cannot be told from transfers.
    has_all_ranks: bool
    family: str  # The name for communicators that do the same work, such as "tp".
    stage: int | None = None  # The rank's pipeline stage.
    kernels_per_step: float | None = None


class Intervals:
    """Holds the rows that are not in a finished file yet. `members` says whose they are."""

    def __init__(self) -> None:
        self.members: list[Member] = []
        self._keys = np.empty((0, 2), np.int64)  # Each row's interval and member.
        self._sums = np.empty((0, len(SUMS) + len(BUCKETS)), np.int64)
        # For each member in the reader's current index, its place in `members`.
        self._place_of_member = np.empty(0, np.int64)
        self._gap_meter, self._to_unix_ns = GapMeter(0), 0
        self._latest_interval = 0

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def n_intervals(self) -> int:
        return int(np.ptp(self._keys[:, 0])) + 1 if len(self) else 0

    def start_index(self, index: MemberIndex, numbers: list[int], to_unix_ns: int) -> None:
        """Switch to a new index, which the reader makes when a process or communicator appears.

        `numbers` has the place in `members` of each of its members. Adding `to_unix_ns` turns a
        time in the trace into Unix time.
        """
        self._place_of_member, self._to_unix_ns = np.array(numbers, np.int64), to_unix_ns
        self._gap_meter = GapMeter(index.n_workers)

    def _interval_of(self, time_ns: Array) -> Array:
        interval: Array = (time_ns + self._to_unix_ns) // INTERVAL_NS
        return interval

    def _add_rows(self, interval: Array, member: Array, values: Columns) -> Array:
        """Add values to the row for their interval and member, and return each value's row."""
        n_old = len(self)
        keys = [
            np.append(old, new) for old, new in zip(self._keys.T, (interval, member), strict=True)
        ]
        row = groups.factorize(*keys)
        first = groups.first_rows(row)
        sums = np.zeros((len(first), self._sums.shape[1]), np.int64)
        sums[row[:n_old]] = self._sums
        for name, column in values.items():
            sums[:, SUMS.index(name)] += groups.group_sum(column, row[n_old:], len(first))
        self._keys, self._sums = np.stack([key[first] for key in keys], axis=1), sums
        self._latest_interval = int(interval.max(initial=self._latest_interval))
        return row[n_old:]

    def add(self, window: Window, is_new: Array, summary: KernelSummary | None) -> None:
        """Count the window's new operations that have ended. `summary` has its kernels."""
        ops, rows = window.ops, np.flatnonzero(is_new)
        time_ns = first_known(window.end_ns, ops.call_ns)[rows]
        counts = {"n_ops": np.ones(len(rows), np.int64), "bytes": ops.bytes[rows].clip(0)}
        row_of_op = np.full(len(ops), -1)
        row_of_op[rows] = row = self._add_rows(
            self._interval_of(time_ns), self._place_of_member[ops.member[rows]], counts
        )
        is_timed = (duration_ns := ops.duration_ns[rows]) != UNKNOWN
        cell = row[is_timed] * len(BUCKETS) + np.searchsorted(BOUNDS_NS, duration_ns[is_timed])
        n_in_cell = groups.group_count(cell, len(self) * len(BUCKETS))
        self._sums[:, len(SUMS) :] += n_in_cell.reshape(-1, len(BUCKETS))
        if summary is None or len(kernels := summary.kernels) == 0:
            return
        # Even the kernels that are not new are measured, since the gaps after them are needed.
        gaps = self._gap_meter.measure(kernels, summary.turn_ns)
        row = row_of_op[kernels.op - window.first_op]
        times = {
            "n_kernels": np.ones(len(kernels), np.int64),
            "own_ns": gaps.own_ns,
            "nccl_ns": kernels.end_ns - kernels.start_ns,
            "waiting_ns": kernels.waiting_ns,
        }
        for name, values in times.items():
            # Group 0 takes the kernels that are not new.
            self._sums[:, SUMS.index(name)] += groups.group_sum(values, row + 1, len(self) + 1)[1:]

    def add_losses(self, member: int, n_lost: int) -> None:
        """Count lost operations in the latest interval, since their own times are not known."""
        interval, number = np.array([self._latest_interval]), self._place_of_member[[member]]
        self._add_rows(interval, number, {"n_lost": np.array([n_lost])})

    def columns(self) -> Columns:
        interval, member = self._keys.T
        columns = {"start_unix_ns": interval * INTERVAL_NS, "member": member}
        columns |= dict(zip(SUMS + BUCKETS, self._sums.T, strict=True))
        return {name: np.ascontiguousarray(column) for name, column in columns.items()}

    def clear(self) -> None:
        self._keys, self._sums = self._keys[:0], self._sums[:0]
