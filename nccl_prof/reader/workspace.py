"""Holds what reading a trace may use: its team of processes, its memory and its scratch space.

A *team* is the MPI ranks that read a trace together, or just this process. A *window* holds all
ranks' operations for a stretch of the job.
"""

import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from nccl_base.errors import Error
from nccl_base.team import Team
from nccl_base.units import format_bytes

_T = TypeVar("_T")
OnProgress = Callable[[str, int, int], None]  # What is being done, how much of it, and out of what.

_DEFAULT_LIMIT_BYTES = 10**9
# Python with NumPy and DuckDB takes this much before any trace is read.
IDLE_BYTES = 200 * 10**6
# This leaves room for one window, and for the arrays that an analysis makes from it.
_MIN_LIMIT_BYTES = 600 * 10**6


class Workspace:
    def __init__(
        self,
        team: Team | None = None,
        limit_bytes: int | None = None,
        on_progress: OnProgress | None = None,
    ) -> None:
        if limit_bytes is not None and limit_bytes < _MIN_LIMIT_BYTES:
            raise Error(
                f"a memory limit of {format_bytes(limit_bytes)} is too small. "
                f"Give {_MIN_LIMIT_BYTES // 10**6}MB or more."
            )
        self.team = team or Team()
        self.limit_bytes = limit_bytes
        self._on_progress = on_progress

    @property
    def spare_bytes(self) -> int:
        """Return the memory that may be used to keep windows from one analysis to the next."""
        return ((self.limit_bytes or _DEFAULT_LIMIT_BYTES) - IDLE_BYTES) // 3

    @cached_property
    def scratch(self) -> Path:
        """Return a private folder that is removed with this workspace, even after a kill."""
        try:
            folder = tempfile.mkdtemp(prefix="nccl-prof-")
            # The shell waits until its input is closed, which also happens if this process dies.
            sweeper = subprocess.Popen(
                ["/bin/sh", "-c", 'read -r _; command -p rm -rf -- "$0"', folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            raise Error(
                f"cannot keep working files in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room."
            ) from None
        self._remove_scratch = weakref.finalize(self, sweeper.communicate, b"\n")
        return Path(folder)

    def close(self) -> None:
        if "scratch" in vars(self):
            self._remove_scratch()

    def show_progress(self, what: str, done: int, total: int) -> None:
        if self._on_progress is not None:
            self._on_progress(what, done, total)

    def with_progress(self, what: str, items: Sequence[_T]) -> Iterator[_T]:
        """Yield the items, and show how many of them are done."""
        for done, item in enumerate(items):
            self.show_progress(what, done, len(items))
            yield item
        self.show_progress(what, len(items), len(items))
