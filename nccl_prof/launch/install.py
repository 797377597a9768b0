"""Copies the plugin to a fixed path, where containers and other users' jobs can load it."""

import os
import stat
from pathlib import Path

from nccl_base.drafts import atomic_write
from nccl_base.errors import Error
from nccl_base.libraries import plugin_path

_COUNTERS_LIBRARY = "libnccl-prof-counters.so"
# Every user's job must be able to load the plugin, even if it was installed with a strict umask.
_MODE = 0o755


def _make_folders(folder: Path) -> None:
    """Create a folder and its parents. Those that exist keep their permissions."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    for path in reversed(missing):
        path.mkdir(exist_ok=True)
        path.chmod(_MODE)


def _is_installed(contents: bytes, target: Path) -> bool:
    """Tell whether `target` is already a regular file of ours, with this mode and contents."""
    try:
        status = target.lstat()
    except FileNotFoundError:
        return False
    is_ours = status.st_uid == os.geteuid() and status.st_mode == stat.S_IFREG | _MODE
    return is_ours and target.read_bytes() == contents


def _install_library(source: Path, folder: Path) -> None:
    """Replace a library by renaming, because writing into it would crash the jobs that map it."""
    contents, target = source.read_bytes(), folder / source.name
    if _is_installed(contents, target):
        return
    with atomic_write(target) as draft, draft.open("wb") as file:
        file.write(contents)
        file.flush()
        os.fchmod(file.fileno(), _MODE)
        os.fsync(file.fileno())  # A node that loses power must not come back with half a plugin.


def install_plugin(folder: str | os.PathLike[str]) -> Path:
    """Copy the plugin and the GPU sampling library to a folder, and return the plugin's new path.

    Jobs that are running keep the copy that they have loaded.
    """
    if not os.fspath(folder):
        raise Error("the folder's path is empty. Name one, such as /opt/nccl-prof/lib.")
    destination, plugin = Path(folder).absolute(), plugin_path()
    counters = plugin.with_name(_COUNTERS_LIBRARY)
    try:
        if destination.exists() and not destination.is_dir():
            raise Error(f"{destination} is a file. Name the folder that should hold the plugin.")
        _make_folders(destination)
        # This comes first, so that a job which loads the new plugin finds the library beside it.
        if counters.is_file():
            _install_library(counters, destination)
        _install_library(plugin, destination)
    except OSError as error:
        raise Error(f"cannot install the plugin in {destination}: {error.strerror}.") from None
    return destination / plugin.name
