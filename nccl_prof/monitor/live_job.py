"""Keeps up with a running job, for `top`, the hang watch and the exported metrics."""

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
    facts: TraceFacts  # These include the preview.
    preview: Window  # The newest operations, which a later window will have again.


class LiveJob:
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
        activity = copy.deepcopy(self._activity, {id(pipeline.index): pipeline.index})
        update(activity, preview)
        update(totals, preview)
        return Look(TraceFacts(pipeline.metadata(), totals, activity), preview)


def end_of_job(path: Path, history_ns: int, run_id: str | None = None) -> LiveJob:
    """Follow only a job's recent past. A look that comes later than that skips to the end."""
    return LiveJob(Follower(path, Selection(history_ns, run_id=run_id), history_ns, may_skip=True))
