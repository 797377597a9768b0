"""Lists the importers, and tells what each one's logs can and cannot show.

To add an importer, write a module that defines `IMPORTER`, and add a line to `_MODULES`.
An importer's module is imported on first use, so importing this one is cheap.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nccl_prof.importers.logged import LoggedProcess
    from nccl_prof.importers.unpacking import Log, Stream

# Each key is the `source` that the importer gives its processes. They are tried in this order.
_MODULES = {
    "inspector": "nccl_prof.importers.inspector",
    "kineto": "nccl_prof.importers.kineto",
    "flight-recorder": "nccl_prof.importers.flight_recorder",
}


@dataclass(frozen=True)
class Unchecked:
    """Kinds of finding that a log cannot show, and a sentence that says why."""

    kinds: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Capabilities:
    """What a report must tell the user about a log from another tool."""

    origin: str  # A sentence for the headline, which names the tool.
    note: str  # What the log has, and what it lacks.
    unchecked: tuple[Unchecked, ...]


ONLY_FINISHED_OPERATIONS = Unchecked(
    ("hang",), "Hangs: the log holds only operations that finished."
)
NO_NETWORK_EVENTS = Unchecked(("slow_link",), "Slow links: the log has no network events.")


@dataclass(frozen=True)
class Importer:
    """How one tool's logs are recognised and read."""

    # Tells from the stream's first bytes whether it is such a log. It must not read the stream.
    recognises: Callable[[Stream], bool]
    # Reads one log, or raises UnreadableError. The results must be picklable, for MPI.
    read: Callable[[Log], list[Any]]
    capabilities: Capabilities
    # Turns the results of all logs into processes. By default they are processes already.
    finish: Callable[[list[Any]], list[LoggedProcess]] = list
    # For a tool whose logs may or may not have channel times, this describes a log without them.
    capabilities_without_channels: Capabilities | None = None
    # A looser test for a file that the user named, so that the importer can say what is wrong.
    claims_named_file: Callable[[Stream], bool] | None = None


def importer_of(source: str) -> Importer:
    importer: Importer = import_module(_MODULES[source]).IMPORTER
    return importer


def all_importers() -> dict[str, Importer]:
    """Return every importer by its source, in the order in which they are tried."""
    return {source: importer_of(source) for source in _MODULES}


def capabilities_of(source: str, has_channels: bool) -> Capabilities | None:
    """Return what a log from this source can show, or None for a trace of our own."""
    if source not in _MODULES:
        return None
    importer = importer_of(source)
    if not has_channels and importer.capabilities_without_channels:
        return importer.capabilities_without_channels
    return importer.capabilities
