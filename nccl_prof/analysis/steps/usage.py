"""Adds up what each rank does on each communicator, over all steps but the first.

A *worker* is one rank of the job, and a *member* is one worker in one communicator. A `Use` is a
class of call, such as a large AllReduce or a tiny collective. *Own time* is the time between a
rank's NCCL kernels.
"""

from dataclasses import dataclass

import numpy as np

from nccl_prof.analysis.job_shape import Use
from nccl_prof.analysis.steps.kernels import Flag, Kernels
from nccl_prof.analysis.steps.own_time import Gaps
from nccl_prof.pipeline.matching import Pattern
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.shapes import ShapeTable

_USE_OF_FUNC: dict[str | None, Use] = {
    "AllReduce": Use.ALL_REDUCE,
    "AllGather": Use.ALL_GATHER,
    "ReduceScatter": Use.REDUCE_SCATTER,
    "AlltoAll": Use.ALL_TO_ALL,
    "Send": Use.SEND_RECV,
    "Recv": Use.SEND_RECV,
}


def uses_of_shapes(shapes: ShapeTable) -> Array:
    """Return the `Use` of each shape (an operation's function, data type and so on)."""
    return np.array([_USE_OF_FUNC.get(shape.func, Use.OTHER) for shape in shapes.all], np.int64)


@dataclass
class Usage:
    # These have a row for each member, and a column for each `Use`.
    n_calls: Array
    bytes: Array
    n_untimed: Array  # Calls with no trusted time. The next two include estimates for them.
    waiting_ns: Array
    transfer_ns: Array
    # These have a value for each worker.
    own_ns: Array
    first_ns: Array
    last_ns: Array

    @classmethod
    def zeros(cls, index: MemberIndex) -> "Usage":
        by_member = np.zeros((5, index.n_members, len(Use)), np.int64)
        by_worker = (np.full(index.n_workers, x) for x in (0, groups.HIGHEST, groups.LOWEST))
        return cls(*by_member, *by_worker)

    def add(self, kernels: Kernels, gaps: Gaps, use_of_shape: Array) -> None:
        if len(kernels) == 0:
            return
        use = use_of_shape.astype(np.uint8).take(kernels.shape)
        use[kernels.has(Flag.TINY)] = Use.TINY
        use[kernels.pattern == Pattern.ALL_TO_ALL] = Use.ALL_TO_ALL
        use[kernels.pattern > Pattern.ALL_TO_ALL] = Use.OTHER
        entry, shape = (kernels.member * len(Use) + use).astype(np.int64), self.n_calls.shape

        def total(values: Array) -> Array:
            return groups.group_sum(values, entry, self.n_calls.size).reshape(shape)

        self.n_calls += groups.group_count(entry, self.n_calls.size).reshape(shape)
        untimed = entry[kernels.has(Flag.UNTIMED)]
        self.n_untimed += groups.group_count(untimed, self.n_calls.size).reshape(shape)
        self.bytes += total(kernels.bytes)
        waiting_ns = total(kernels.waiting_ns)
        self.waiting_ns += waiting_ns
        self.transfer_ns += total(kernels.end_ns - kernels.start_ns) - waiting_ns

        first = groups.run_starts(kernels.worker)
        worker = kernels.worker[first]
        self.own_ns[worker] += np.add.reduceat(gaps.own_ns, first)
        began_ns = kernels.start_ns[first] - gaps.idle_ns[first]
        self.first_ns[worker] = np.minimum(self.first_ns[worker], began_ns)
        ended_ns = np.maximum.reduceat(kernels.end_ns, first)
        self.last_ns[worker] = np.maximum(self.last_ns[worker], ended_ns)
