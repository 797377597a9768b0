"""A program says what every rank does in one step. The C++ scheduler runs it.

It consists of four tables, whose columns csrc/sim/program.h describes:

- An action is one kernel on one rank: NCCL's, or the application's own work.
- A task is one NCCL call within such a kernel.
- A match joins tasks across ranks. It is a collective, or a send with its receive.
- A drag is an extra delay, which a fault puts on some channels of a match.

A member is one rank of one communicator, given as an index into the `Layout`.
"""

from dataclasses import dataclass, field
from enum import IntFlag
from typing import Any

import numpy as np

from nccl_base.operations import Op
from nccl_sim import _host
from nccl_sim.model.cost import Array

NEVER = 2**63 - 1  # A time that never comes, or a delay without end.
# Longer times are cut to this so that sums cannot overflow. The workload is then refused.
MAX_DURATION_NS = 2**60
NONE = -1  # An index that refers to nothing.
SYNC_ALL = -2  # In the `sync` column: the host waits for all of the rank's earlier actions.

Columns = dict[str, Array]


class ActionFlag(IntFlag):
    """The bits of an action's `flags`, as in Action::Flag."""

    GROUPED = 1  # Its calls are made within one NCCL group.
    CAPTURE = 2  # It is captured into a CUDA graph, so nothing runs.
    REPLAY = 4  # It is a replay of a captured kernel.
    LOSES_RECORDS = 8  # The plugin finds its buffer full during this action.
    HOLDS_POLLER = 16  # NCCL does not read the channels' times while this action runs.


class TaskFlag(IntFlag):
    """The bits of a task's `flags`, as in Task::Flag."""

    SAME_STAGE = 1  # It runs at the same time as the previous task.
    SAME_WORK = 2  # It shares its times with the previous task, on the channels that both use.
    EAGER = 4  # It is a send that fits the buffers, and does not wait for its receive.
    STALLS = 8  # It starts, and never ends.
    UNCOUNTED = 16  # The GPU counts it and the host does not, so later times are misattributed.
    TO_SELF = 32  # It is a send or a receive whose peer is the rank itself.
    SYMMETRIC = 64  # Its buffers are registered as symmetric memory.


ACTION_DEFAULTS = {
    **dict.fromkeys(["rank", "host_ns", "gpu_ns", "first_task", "n_tasks", "stream", "flags"], 0),
    **dict.fromkeys(["member", "sync", "after_stream", "after_comm", "after_event"], NONE),
}
TASK_DEFAULTS = {
    **dict.fromkeys(["match", "func", "dtype", "count", "peer", "flags"], 0),
    "graph": NONE,
}
MATCH_DEFAULTS = {
    **dict.fromkeys(["n_parties", "transfer_ns", "net_bytes", "channels", "algo", "proto"], 0),
    **dict.fromkeys(["data_ns", "nvlink_bytes", "nic_bytes", "limit"], 0),
    # The scheduler does not read this. For a send of an all-to-all, it is the `channels` that the
    # workload asked for, or 0 if it left that to the model. A fault needs it to resize the send.
    "alltoall_channels": NONE,
}
DRAG_DEFAULTS = dict.fromkeys(["match", "channels", "extra_ns", "sender"], 0)


def func_index(op: Op) -> int:
    """Return the value that stands for an operation in the `func` column."""
    return _host.FUNCS.index(op.value)


# Every collective has a lower index than these, so `func >= SEND` means point to point.
SEND = func_index(Op.SEND)
RECV = func_index(Op.RECV)
# For these collectives, `count` is one rank's part of the data, and not the whole.
SLICED_FUNCS = (func_index(Op.ALL_GATHER), func_index(Op.REDUCE_SCATTER))


def dtype_bytes(dtype: Array) -> Array:
    """Return the size of one element, for each value of a `dtype` column."""
    sizes: Array = np.array(_host.DTYPE_BYTES)[dtype]
    return sizes


@dataclass(frozen=True, eq=False)
class Program:
    """The tables of one step. Each action's tasks are consecutive rows."""

    actions: Columns
    tasks: Columns
    matches: Columns
    drags: Columns = field(default_factory=dict)
    # Each drag's PlannedFault. A live run, which moves real data, needs the fault's own delay and
    # factor, because a drag's `extra_ns` comes from the modelled time.
    drag_faults: Array | None = None
    # For each link that a fault slows: the factor by which its capacity is divided.
    slow_links: dict[int, float] = field(default_factory=dict)

    @property
    def scheduled_matches(self) -> Columns:
        """Return the columns of `matches` that the scheduler reads."""
        return {
            name: column for name, column in self.matches.items() if name != "alltoall_channels"
        }


class TableBuilder:
    """Collects blocks of rows, and joins them into a table of int64 columns."""

    def __init__(self, defaults: dict[str, int]) -> None:
        self._defaults = defaults
        self._blocks: list[tuple[int, int, dict[str, Any]]] = []
        self.size = 0

    def add(self, count: int, /, **values: Any) -> Array:
        """Append `count` rows and return their indexes. Each value is a scalar or a column."""
        first = self.size
        self.size += count
        self._blocks.append((first, self.size, values))
        return np.arange(first, self.size)

    def finish(self) -> Columns:
        """Return the table. This frees the blocks as it goes, so call it only once."""
        columns = {
            name: np.full(self.size, value, np.int64) for name, value in self._defaults.items()
        }
        while self._blocks:
            first, end, values = self._blocks.pop()
            for name, value in values.items():
                columns[name][first:end] = value
        return columns
