"""Shows a progress bar once the work has taken a second, and erases it at the end."""

import time
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.progress import Progress

_PATIENCE_SECONDS = 1.0


class ProgressBar:
    def __init__(self, file: TextIO) -> None:
        self._file, self._began = file, time.monotonic()
        self._bar: Progress | None = None

    def __call__(self, what: str, done: int, n_items: int) -> None:
        """Report that `done` of `n_items` are finished. `what` is the bar's label."""
        if done >= n_items:
            self.clear()
        elif self._bar is not None:
            self._bar.update(self._bar.task_ids[0], description=what, completed=done, refresh=True)
        elif time.monotonic() - self._began > _PATIENCE_SECONDS:
            from rich.console import Console
            from rich.progress import Progress

            console = Console(file=self._file)
            self._bar = Progress(console=console, transient=True, redirect_stdout=False)
            self._bar.add_task(what, total=n_items, completed=done)
            self._bar.start()
            console.show_cursor()  # Ctrl-C ends these commands with no chance to bring it back.

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
