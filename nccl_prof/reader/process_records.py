"""Reads and writes what `nccl-prof run` learns of a job's processes: their stacks and exits.

These are JSON files in the trace's folder. docs/internals/trace-format.md describes them.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from nccl_base.drafts import atomic_write
from nccl_prof.reader.call_sites import Frame

SUFFIX = ".processes.json"
MAX_FILE_BYTES = 16 << 20
_UnixNs = Annotated[int, Field(ge=0, lt=2**63)]


class Stack(BaseModel):
    pid: int
    rank: int | None = None  # The rank that its launcher gave it.
    unix_ns: _UnixNs
    is_stopped: bool = False  # A signal such as SIGSTOP has suspended it.
    # Each thread's frames, the innermost first. The main thread comes first.
    threads: list[list[Frame]] = []
    problem: str | None = None  # This says why there are no frames.


class Exit(BaseModel):
    pid: int
    unix_ns: _UnixNs
    status: int | None = None  # This and `signal` are both None if its parent reaped it too soon.
    signal: int | None = None


class ProcessRecords(BaseModel):
    format_version: Literal[1] = 1
    host: str
    stacks: list[Stack] = []
    exits: list[Exit] = []
    cancelled_unix_ns: _UnixNs | None = None  # When `run` was last told to end the job.


def file_of(trace: Path, host: str, name: str) -> Path:
    return trace / f"{re.sub(r'[^A-Za-z0-9_.-]', '_', host)}-{name}{SUFFIX}"


def write_records(records: ProcessRecords, trace: Path, name: str) -> None:
    with atomic_write(file_of(trace, records.host, name)) as draft:
        draft.write_text(records.model_dump_json(), encoding="utf-8")


@dataclass(frozen=True)
class FolderRecords:
    files: list[ProcessRecords] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # Each names a file that was left out.


def read_records(trace: Path) -> FolderRecords:
    """Read every such file in a trace's folder. A bad file is listed as a problem, and skipped."""
    found = FolderRecords()
    for path in sorted(trace.glob(f"*{SUFFIX}")):
        try:
            if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
                found.problems.append(f"{path.name} is not a plain file of at most 16 MiB.")
            else:
                found.files.append(ProcessRecords.model_validate_json(path.read_bytes()))
        except OSError as error:
            found.problems.append(f"{path.name} cannot be read: {error.strerror}.")
        except ValidationError as error:
            is_newer = error.errors()[0]["loc"] == ("format_version",)
            why = "was written by a newer nccl-prof" if is_newer else "is damaged"
            found.problems.append(f"{path.name} {why}.")
    return found
