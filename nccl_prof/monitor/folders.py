"""Finds the trace folders below the monitor's root folder, and changes them safely.

The monitor may run as the root user, in folders that any user can write to, so it must not follow
symbolic links. It opens a folder one path component at a time from the root folder, and then works
through that descriptor.
"""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from nccl_prof import _format
from nccl_prof.reader.files import stream_name
from nccl_prof.summaries.files import SummaryFile

MAX_DEPTH = 6  # Folders are searched down to this many levels below the root folder.
# A file system may store modification times this coarsely. If a folder is listed within this time
# of a change, a second change may leave its time the same, so that listing is not reused.
_TIME_STEP_NS = 2 * 10**9
_WRITTEN_BY_PLUGIN = re.compile(r".+-\d+-[0-9a-f]{16}\.(\d{6,}|reserve\d*)\.ncclprof", re.DOTALL)
_WRITTEN_BY_RUN = re.compile(r".+-(stacks|exits-\w+)\.processes\.json|stacks-wanted", re.DOTALL)


@dataclass
class Listing:
    """Holds what one folder itself contains. Links are left out."""

    # A stream is the trace files of one process. Its key is the name that they all begin with.
    streams: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    summaries: list[SummaryFile] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    modified_ns: int | None = None  # While the folder has this time, the listing still holds.


def _list(folder: Path) -> Listing:
    modified_ns = folder.stat().st_mtime_ns
    is_settled = time.time_ns() - modified_ns > _TIME_STEP_NS
    listing = Listing(modified_ns=modified_ns if is_settled else None)
    with os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                listing.folders.append(folder / entry.name)
            elif entry.is_file(follow_symlinks=False) and entry.name.endswith(_format.SUFFIX):
                listing.streams[stream_name(folder / entry.name)].append(folder / entry.name)
            elif entry.is_file(follow_symlinks=False):
                listing.summaries += filter(None, [SummaryFile.at(folder / entry.name)])
    return listing


class Tree:
    """Lists a folder and those below it. It reads again only the folders that have changed."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.listings: dict[Path, Listing] = {}

    def refresh(self, warn: Callable[[Path, str], None]) -> None:
        known, self.listings, pending = self.listings, {}, [(self.root, 0)]
        while pending:
            folder, depth = pending.pop()
            try:
                listing = known.get(folder)
                if listing is None or listing.modified_ns != folder.stat().st_mtime_ns:
                    listing = _list(folder)
            except FileNotFoundError:
                continue
            except OSError as error:
                warn(folder, f"cannot read {folder}: {error.strerror}.")
                continue
            self.listings[folder] = listing
            pending += [(each, depth + 1) for each in listing.folders if depth < MAX_DEPTH]

    @contextmanager
    def opened(self, folder: Path) -> Iterator[Path]:
        """Yield a path that leads to this folder, even if someone then puts a link in its place."""
        with ExitStack() as cleanup:
            descriptor = os.open(self.root, os.O_PATH | os.O_DIRECTORY)
            cleanup.callback(os.close, descriptor)
            for name in folder.relative_to(self.root).parts:
                flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
                descriptor = os.open(name, flags, dir_fd=descriptor)
                cleanup.callback(os.close, descriptor)
            yield Path(f"/proc/self/fd/{descriptor}")

    def delete_trace(self, folder: Path, names: list[str]) -> None:
        """Delete those of these files that the plugin wrote.

        If no trace is then left in the folder, the files that `nccl-prof run` wrote are deleted
        too.
        """
        with self.opened(folder) as safe:
            for name in filter(_WRITTEN_BY_PLUGIN.fullmatch, names):
                with suppress(FileNotFoundError):
                    if _begins_as_a_trace(safe / name):
                        (safe / name).unlink()
            left = [file for file in safe.iterdir() if not file.is_symlink() and file.is_file()]
            if not any(file.suffix == _format.SUFFIX for file in left):
                for file in (each for each in left if _WRITTEN_BY_RUN.fullmatch(each.name)):
                    file.unlink(missing_ok=True)


def _begins_as_a_trace(file: Path) -> bool:
    """Tell whether a file starts with the trace format's magic bytes, or is an unused reserve.

    A reserve file is space that the plugin sets aside. It holds only zeros until the disk is full.
    """
    descriptor = os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        start = os.read(descriptor, len(_format.MAGIC))
    finally:
        os.close(descriptor)
    return start == _format.MAGIC or (".reserve" in file.suffixes[-2] and not any(start))


def last_modified_ns(files: list[Path]) -> int:
    """Return the latest modification time of these files, or 0 if none exists."""
    times_ns = [0]
    for file in files:
        with suppress(FileNotFoundError):
            times_ns.append(file.lstat().st_mtime_ns)
    return max(times_ns)
