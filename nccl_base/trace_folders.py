"""Recognizes and creates trace folders, and adds files to one only when they are complete.

A *trace* is a folder of the files that the plugin writes. A *run* is one execution of a job.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nccl_base.errors import Error

SUFFIX = ".ncclprof"


def is_trace(path: str | os.PathLike[str]) -> bool:
    """Tell whether a path is meant as a trace: it is a folder, or has a trace file's suffix."""
    return os.path.isdir(path) or Path(path).suffix == SUFFIX  # noqa: PTH112 (it never raises)


def holds_a_run(folder: Path) -> bool:
    """Tell whether a folder has any trace file in it."""
    try:
        return any(folder.glob(f"*{SUFFIX}"))
    except OSError:
        return False


@contextlib.contextmanager
def make_folder(output: Path) -> Iterator[Path]:
    """Make sure that `output` is a writable folder. If it is new and stays empty, remove it."""
    is_new = False
    try:
        if output.is_file():
            raise Error(f"{output} is a file, and a trace needs a folder.")
        is_new = not output.exists()
        output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=output).close()  # This fails early if we may not write there.
        yield output
    except OSError as error:
        raise Error(f"cannot write to {output}: {error.strerror}.") from None
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                output.rmdir()  # This fails unless the folder is empty.


@contextlib.contextmanager
def staged(output: Path | None) -> Iterator[Path]:
    """Yield a temporary folder, and move its files to `output` if the block succeeds.

    If `output` is None, the files are deleted.
    """
    if output is None:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return
    with (
        make_folder(output),
        tempfile.TemporaryDirectory(prefix=".unfinished-", dir=output) as staging,
    ):
        yield Path(staging).resolve()
        for written in Path(staging).iterdir():
            written.rename(output / written.name)
