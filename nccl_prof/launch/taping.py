"""Prepares the folder for `run --tape`, and compresses the tape when the job has ended.

A *tape* is a log of every call that NCCL makes to the plugin. It is a folder with one JSON lines
file for each process, and `nccl-prof replay` turns it into a trace.
"""

import contextlib
import os
import shutil
import stat
from pathlib import Path

from nccl_base.drafts import atomic_write
from nccl_base.errors import Error
from nccl_base.libraries import tape_recorder_path

_GZIP_LEVEL = 3


def prepare(folder: Path, is_alone: bool) -> dict[str, str]:
    """Create the tape's folder, and return the environment variables that turn recording on.

    `is_alone` is false inside a launcher, where other ranks may be writing to the folder already.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if is_alone and any(folder.glob("process-*.jsonl*")):
            raise Error(
                f"{folder} holds a tape already, and a tape is one job. Name another folder."
            )
    except OSError as error:
        raise Error(f"cannot write a tape to {folder}: {error.strerror}.") from None
    return {
        "NCCL_PROFILER_PLUGIN": str(tape_recorder_path()),
        "NCCL_PROF_TAPE": str(folder.absolute()),
    }


def _writer_is_running(file: Path) -> bool:
    """Tell whether the process whose pid is in the file's name still runs on this host."""
    pid = file.stem.split("-")[1]
    return os.path.exists(f"/proc/{pid}")  # noqa: PTH110 (it never raises)


def _compress(file: Path) -> None:
    """Replace a file with a gzipped copy. A link or a pipe of that name is left alone."""
    import gzip

    # Through a link, another user could make us copy a private file into a shared folder.
    with os.fdopen(os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as source:
        if not stat.S_ISREG(os.fstat(source.fileno()).st_mode):
            return
        with (
            atomic_write(Path(f"{file}.gz")) as draft,
            draft.open("wb") as raw,
            gzip.GzipFile(file.name, "wb", _GZIP_LEVEL, raw) as packed,
        ):
            shutil.copyfileobj(source, packed)
    file.unlink()


def finish(folder: Path, is_alone: bool) -> bool:
    """Compress the files whose writers have surely ended. Return whether there is a tape."""
    files = list(folder.glob("process-*.jsonl")) if folder.is_dir() else []
    for file in files:
        if is_alone and not _writer_is_running(file):
            # If this fails, the plain file is still a valid tape.
            with contextlib.suppress(OSError, Error):
                _compress(file)
    return bool(files)
