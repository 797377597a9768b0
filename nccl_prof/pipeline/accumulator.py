"""Defines what an analysis must do, and runs analyses over a finished trace, alone or under MPI.

A *window* holds all ranks' operations for a stretch of the job. A *team* is the MPI ranks that
analyse the trace together, or just this process.
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, Protocol, TypeVar

from nccl_base.team import Team
from nccl_prof.pipeline.window import Window

_Summary = TypeVar("_Summary")


class Accumulator(Protocol[_Summary]):
    """Analyses a trace one window at a time. It knows nothing of files or of MPI.

    The work is in two steps, so that different MPI ranks can summarise different windows.
    """

    def summarise(self, window: Window) -> _Summary:
        """Reduce a window to a small value that can be pickled, without changing any state."""

    def add(self, summary: _Summary) -> None:
        """Take in the next window's summary. Summaries come in the order of their windows."""


def update(accumulator: Accumulator[Any], window: Window) -> None:
    accumulator.add(accumulator.summarise(window))


def accumulate(
    windows: Iterable[Window | None], accumulators: Sequence[Accumulator[Any]], team: Team
) -> None:
    """Feed windows to the accumulators. A window that another MPI rank holds is None."""
    remaining = iter(windows)
    # Each rank first gets one window, so that all of them summarise at the same time.
    while turn := list(islice(remaining, team.size)):
        own = [[each.summarise(w) for each in accumulators] for w in turn if w is not None]
        turn.clear()  # This frees the windows before the next ones are read.
        for of_rank in team.allgather(own):
            for summaries in of_rank:
                for accumulator, summary in zip(accumulators, summaries, strict=True):
                    accumulator.add(summary)
