"""Keeps each rank's latest calls in their order, to show whether it has left its usual pattern.

A *worker* is one rank of the job, and a *member* is one worker in one communicator. An
*accumulator* reads the trace in *windows*, which hold all ranks' operations for a stretch of the
job: `summarise` reduces one window, and `add` takes in the result.
"""

import numpy as np

from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Columns, joined, rows_of, sorted_by
from nccl_prof.reader.member_index import MemberIndex

# Each member keeps _MAX_PER_MEMBER calls, or fewer if the total would exceed _MAX_ROWS.
_MAX_PER_MEMBER, _MAX_ROWS = 256, 100_000


class RecentCalls:
    def __init__(self, index: MemberIndex) -> None:
        self._index = index
        self._per_member = min(_MAX_PER_MEMBER, _MAX_ROWS // max(index.n_members, 1))
        self._rows = dict.fromkeys(("member", "func", "peer", "call_ns"), np.empty(0, np.int64))

    def _latest(self, rows: Columns) -> Columns:
        """Keep the last rows of each member. The rows must be sorted by member."""
        end = groups.run_ends(rows["member"]) + 1
        n_kept = np.minimum(np.diff(end, prepend=0), self._per_member)
        return rows_of(rows, groups.expand_ranges(end - n_kept, n_kept))

    def summarise(self, window: Window) -> Columns:
        ops = window.ops
        rows = self._latest(
            {name: getattr(ops, name) for name in ("member", "shape", "peer", "call_ns")}
        )
        shape = rows.pop("shape")
        peer = rows["peer"] * window.shapes.flag("is_p2p")[shape]
        return rows | {"func": window.shapes.func[shape], "peer": peer}

    def add(self, summary: Columns) -> None:
        self._rows = self._latest(sorted_by(joined([self._rows, summary]), "member"))

    def of_worker(self, worker: int, until_ns: int) -> list[list[int]]:
        """Return the member, function and peer of a worker's calls up to a time, oldest first.

        A busy member's older calls have been dropped. So the list begins only where the calls of
        all the worker's members are still kept.
        """
        rows = rows_of(self._rows, self._index.worker[self._rows["member"]] == worker)
        member = groups.factorize(rows["member"])
        is_full = groups.group_count(member) == self._per_member
        since_ns = groups.group_min(rows["call_ns"], member)[is_full].max(initial=groups.LOWEST)
        rows = rows_of(rows, (rows["call_ns"] >= since_ns) & (rows["call_ns"] <= until_ns))
        rows = sorted_by(rows, "call_ns")
        calls: list[list[int]] = np.stack([rows["member"], rows["func"], rows["peer"]], 1).tolist()
        return calls
