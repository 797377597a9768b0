"""Holds what all exports share: their result types, and the steps of writing an output file."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from nccl_base.display import displayable
from nccl_base.drafts import atomic_write
from nccl_base.errors import Error
from nccl_prof import _format
from nccl_prof.reader.workspace import Workspace


@displayable
@dataclass(frozen=True)
class Written:
    """One file that an export wrote. `n_rows` counts its rows, slices or samples."""

    path: Path
    n_rows: int


@displayable
@dataclass(frozen=True)
class Exported:
    """The result of an export. `to` is the name of its format."""

    to: str
    files: list[Written]
    notes: list[str]  # What the files lack.


def scratch_file(work: Workspace) -> Path:
    """Return an unused path in the workspace's private temporary folder."""
    return work.scratch / uuid.uuid4().hex


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Check an output path, and yield a draft that replaces it unless an exception is raised."""
    if os.path.isdir(path):  # noqa: PTH112 (it never raises)
        raise Error(f"{path} is a folder. Name a file.")
    if path.suffix == _format.SUFFIX:
        raise Error(f"{path} would be taken for part of a trace. Give it another ending.")
    try:
        if path.exists() and not path.is_file():
            raise Error(f"{path} is not a regular file, so it cannot be replaced. Name a file.")
        with atomic_write(path) as draft:
            yield draft
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}.") from None
