"""Finds NCCL, and its version, without loading it."""

import mmap
import re
from importlib.util import find_spec
from pathlib import Path

from nccl_prof.launch.processes import process_tree

FIRST_WITH_PLUGINS = (2, 23)  # The first NCCL release that loads profiler plugins.

Version = tuple[int, ...]


def version_of(library: Path) -> Version | None:
    """Read the version from the library's file name, or else from a string inside the file."""
    if named := re.search(r"\.so\.(\d+)\.(\d+)\.(\d+)$", library.resolve().name):
        return tuple(map(int, named.groups()))
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            found = re.search(rb"NCCL version (\d+)\.(\d+)\.(\d+)", data)
            version = found and tuple(map(int, found.groups()))
            del found  # It holds the mapping open.
    except (OSError, ValueError):
        return None
    return version


def installed(library_path: str) -> Path | None:
    """Find the NCCL that a Python job on this host would most likely load."""
    folders = [Path(folder) for folder in library_path.split(":") if folder]
    if (nvidia := find_spec("nvidia")) and nvidia.submodule_search_locations:
        folders += [Path(root, "nccl", "lib") for root in nvidia.submodule_search_locations]
    folders += [*Path("/usr/lib").glob("*-linux-gnu"), Path("/usr/lib64"), Path("/usr/local/lib")]
    return next((path for folder in folders if (path := folder / "libnccl.so.2").is_file()), None)


def _loaded_in(pid: int) -> Path | None:
    try:
        maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
    except OSError:
        return None  # It has just ended, or is not ours to look at.
    found = re.search(r" (/.*/lib[nr]ccl\.so[.\d]*)$", maps, re.MULTILINE)
    return found and Path(found[1])


def is_loaded_in(pid: int) -> bool:
    return _loaded_in(pid) is not None


def loaded_by(pid: int) -> Path | None:
    """Find the NCCL that a process, or one of its descendants on this host, has loaded."""
    return next(filter(None, map(_loaded_in, process_tree(pid))), None)


def format_version(version: Version) -> str:
    return ".".join(map(str, version))
