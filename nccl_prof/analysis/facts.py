"""Gathers what every report needs to know of a trace, once it has been read.

A *member* is one rank of one communicator. A *progress mark* is an operation that the plugin names
in its counters, such as the last one issued, even if that operation was not recorded.
"""

from dataclasses import dataclass
from functools import cached_property

from nccl_prof.analysis.activity import Activity
from nccl_prof.analysis.totals import Totals
from nccl_prof.importers.registry import Capabilities, capabilities_of
from nccl_prof.reader.groups import LOWEST
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.metadata import ProgressRow, TraceMetadata


def _log_capabilities(index: MemberIndex) -> Capabilities | None:
    return capabilities_of(index.source, bool(index.has_channels.any()))


def source_notes(index: MemberIndex) -> list[str]:
    """Return what a report must say of another tool's log. For a trace of ours, that is nothing."""
    log = _log_capabilities(index)
    return [] if log is None else [log.note]


@dataclass(frozen=True)
class TraceFacts:
    metadata: TraceMetadata
    totals: Totals
    activity: Activity

    @property
    def index(self) -> MemberIndex:
        return self.metadata.index

    @cached_property
    def log(self) -> Capabilities | None:
        """Return what another tool's log can show, or None for a trace of our own."""
        return _log_capabilities(self.index)

    @property
    def source_notes(self) -> list[str]:
        return source_notes(self.index)

    def unix_ns(self, time_ns: int) -> int:
        """Convert a time on the trace's timeline to Unix time, by the first rank's clock."""
        return time_ns + self.metadata.run_unix_ns()[0]

    @property
    def has_labels(self) -> bool:
        """Tell whether the job marked any step or region."""
        return self.totals.has_steps or len(self.metadata.shapes.regions) > 1

    @cached_property
    def comms_without_network_events(self) -> set[int]:
        """Return the communicators that span hosts, and whose transfers were not recorded."""
        unwatched = set(self.index.comm[~self.index.has_network].tolist())
        return {comm for comm in unwatched if (self.metadata.comms[comm].n_nodes or 0) > 1}

    @cached_property
    def newer_marks(self) -> list[ProgressRow]:
        """Return the progress marks that may be newer than the recorded operations.

        In an incomplete trace or an imported log, those are all of them. Otherwise they are the
        marks of the members on which no operation was seen to start.
        """
        metadata, started = self.metadata, self.activity.latest["started_number"]
        if not metadata.is_complete or self.log is not None:
            return metadata.progress
        return metadata.progress_of(each for each in metadata.members if started[each.member] < 0)

    @cached_property
    def idle_ns(self) -> int:
        """Return the time from the last progress of any operation to the last write."""
        metadata, latest = self.metadata, self.activity.latest
        times_ns = [*latest["moved_ns"].tolist(), *latest["call_ns"].tolist()]
        times_ns += [mark.call_ns for mark in self.newer_marks if mark.call_ns is not None]
        started_ns = max(process.started_ns for process in metadata.processes)
        moved_ns = max((each for each in times_ns if each > LOWEST), default=started_ns)
        return max(metadata.last_seen_ns - int(moved_ns), 0)
