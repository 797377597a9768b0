"""Finds a job's processes on this host, and defines the threads that watch them."""

import contextlib
import glob
import re
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from nccl_prof import _format

# The job's exit status must not wait for longer than this for py-spy or a user's command.
_MAX_FINISH_SECONDS = 30


def warn(message: str) -> None:
    print(f"nccl-prof: warning: {message}", file=sys.stderr)


def process_tree(pid: int) -> Iterator[int]:
    """Yield a process and then its descendants. Any that end meanwhile are left out."""
    yield pid
    children: list[str] = []
    with contextlib.suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                children += listing.read_text().split()
    for child in children:
        yield from process_tree(int(child))


def stat_fields(pid: int) -> list[str]:
    """Return the fields of /proc/PID/stat from the third on, or none if the process has gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return []


def traced_pids(trace: Path) -> set[int]:
    """Return the ids of this host's processes that have files in a trace. Some may have ended."""
    # The plugin names its files HOST-PID-TOKEN.PART. It cuts the host's name to 64 characters, and
    # replaces "/", spaces and all that is not printable ASCII.
    prefix = re.sub(r"[^!-.0-~]", "_", socket.gethostname()[:64]) + "-"
    paths = trace.glob(f"{glob.escape(prefix)}*{_format.SUFFIX}")
    words = (path.name.removeprefix(prefix).split("-") for path in paths)
    return {int(each[0]) for each in words if len(each) == 2 and each[0].isdecimal()}


class Watch(threading.Thread):
    """A thread that runs beside the job. Its `run` must return once `ended` is set."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.ended = threading.Event()

    def finish(self) -> None:
        self.ended.set()
        self.join(_MAX_FINISH_SECONDS)
