"""Keeps up with a running job, for `top`, the hang watch and the exported metrics.

A *look* is one poll of the trace. The trace is read in *windows*, each of which holds the
operations of all ranks for one period. A window has *settled* once later records cannot change it.
The operations that are not in a settled window yet form the *preview*.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nccl_prof.analysis.activity import Activity
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.totals import Totals
from nccl_prof.pipeline.accumulator import update
from nccl_prof.pipeline.following import Follower
from nccl_prof.pipeline.window import Window
from nccl_prof.reader.selection import Selection


@dataclass(frozen=True)
class Look:
    """The result of one look at a running job."""

    facts: TraceFacts  # Its activity includes the preview. Its totals are of the preview alone.
    preview: Window  # The newest operations, which a later window will have again.


class LiveJob:
    """Follows a growing trace, and keeps track of each rank's latest activity."""

    def __init__(self, follower: Follower) -> None:
        self.follower = follower
        self._activity: Activity | None = None

    def look(self, on_window: Callable[[Window], None] | None = None) -> Look:
        """Read what is new, and call `on_window` with each window that has settled."""
        for window in self.follower.windows():
            if self._activity is None or self._activity.index is not window.index:
                self._activity = Activity(window.index)
            update(self._activity, window)
            if on_window is not None:
                on_window(window)
        assert self._activity is not None, "a follower's first look gives a window"
        pipeline = self.follower.pipeline
        preview, totals = pipeline.preview(), Totals()
        # The preview's operations will come again, so they are added to a copy. It shares the
        # index.
        activity = copy.deepcopy(self._activity, {id(pipeline.index): pipeline.index})
        update(activity, preview)
        update(totals, preview)
        return Look(TraceFacts(pipeline.metadata(), totals, activity), preview)


def end_of_job(path: Path, history_ns: int, run_id: str | None = None) -> LiveJob:
    """Follow only the last `history_ns` of a job.

    If more time than that passes between two looks, the second one skips ahead in the trace.
    """
    return LiveJob(Follower(path, Selection(history_ns, run_id=run_id), history_ns, may_skip=True))
