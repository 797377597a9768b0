"""Checks a request for an export, and passes it to the function of its format."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from nccl_base.errors import Error
from nccl_prof.analysis.facts import source_notes
from nccl_prof.analysis.filters import Condition, Filters
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.diagnosis.findings import Diagnosis
from nccl_prof.exports.output import Exported
from nccl_prof.exports.registry import FORMATS, ExportOption, formats_with
from nccl_prof.pipeline.accumulator import Accumulator
from nccl_prof.reading import Reading


class OpenTrace(Protocol):
    """Describes the part of `nccl_prof.Trace` that exports use.

    They cannot import that class, because its module imports them.
    """

    path: Path
    _reading: Reading

    def _condition(self, filters: Filters) -> Condition: ...

    def _diagnose(self, *also: Accumulator[Any]) -> tuple[Diagnosis, Account]: ...


@dataclass(frozen=True)
class Request:
    """The arguments of `Trace.export`, apart from the filters."""

    to: str
    output: Path
    tables: Sequence[str] | None
    merge: Sequence[Path]
    follow: bool
    interval: str | float | None

    def __post_init__(self) -> None:
        if self.to not in FORMATS:
            raise Error(f"{self.to!r} is not a kind of export. There are {', '.join(FORMATS)}.")
        given = {
            ExportOption.TABLE: self.tables,
            ExportOption.MERGE: self.merge,
            ExportOption.FOLLOW: self.follow,
        }
        for option, value in given.items():
            if value and option not in FORMATS[self.to].options:
                raise Error(f"{option.value} is only for {' and '.join(formats_with(option))}.")
        if self.interval is not None and not self.follow:
            raise Error("--interval is only for --follow.")


# Such a function writes the files of one format. Under MPI, every rank calls it.
ExportFunction = Callable[[OpenTrace, Request, Filters], Exported]


def _refuse_to_overwrite(inputs: list[Path], output: Path) -> None:
    if output.is_file() and any(path.exists() and output.samefile(path) for path in inputs):
        raise Error(f"{output} is being read. Name another output.")


def export(trace: OpenTrace, request: Request, filters: Filters) -> Exported:
    """Write the trace in the requested format, and add the notes that apply to every format."""
    _refuse_to_overwrite([trace.path, *request.merge], request.output)
    write: ExportFunction = pkgutil.resolve_name(f"{__package__}.{FORMATS[request.to].function}")
    exported = write(trace, request, filters)
    notes = source_notes(trace._reading.index)
    # A job that is being followed may not have made its first call when the trace is opened.
    if not request.follow and not trace._reading.has_match(trace._condition(filters)):
        notes.append("No operation matches the filters.")
    return replace(exported, notes=notes + exported.notes)
