"""Follows one job for the monitor: it counts operations, diagnoses, and prepares summaries.

A *look* is one poll of the job's trace. A *summary* is a Parquet file of sums for each interval of
time, which outlives the trace. It also holds a *checkpoint*, from which a restarted monitor goes
on.

A *worker* is one GPU in one process, and a *member* is one rank of one communicator. The reader's
*survey* lists them, and its *index* numbers them. Both are made anew when a process or a
communicator appears. A *family* is a set of communicators that do the same work for different
ranks, such as all the tensor-parallel groups.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.metrics import family_of
from nccl_prof.analysis.steps.accounting import Account, KernelSummary
from nccl_prof.analysis.steps.learning import Source
from nccl_prof.diagnosis.findings import Action, Diagnosis, Finding, make_diagnosis
from nccl_prof.diagnosis.hang.hangs import examine
from nccl_prof.monitor.collector import JobLabels, JobMetrics, short_hash
from nccl_prof.monitor.host_counters import HostCounters
from nccl_prof.monitor.live_metrics import LiveMetrics
from nccl_prof.pipeline.following import Position, member_key
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.selection import Selection
from nccl_prof.reader.survey import Survey
from nccl_prof.summaries.files import Header
from nccl_prof.summaries.intervals import Intervals, Member

# Every look checks for a hang. Slowdowns cost more to find, and are looked for this often.
_DIAGNOSIS_SECONDS = 30
# These causes of a hang can be seen from one node's ranks. Any other may have begun on another
# node.
_LOCAL_CAUSES = ("absent", "mismatch", "deadlock")
# The current summary file is rewritten whole at each save, so a new one is begun at about this
# size.
_ROWS_PER_FILE, _INTERVALS_PER_FILE = 5000, 60
_MAX_TOLD = 1000  # About this many reported findings are remembered, so as not to repeat them.


@dataclass
class Checkpoint:
    """Holds what a restarted monitor needs to go on with a job, in values that JSON can store."""

    streams: list[str]  # The names that the files of the job's processes begin with.
    position: dict[str, Any] = field(default_factory=dict)  # How far the trace has been read.
    metrics: list[Any] = field(default_factory=list)
    host_counters: list[Any] = field(default_factory=list)
    n_lost: dict[str, dict[str, int]] = field(default_factory=dict)
    families: dict[str, str] = field(default_factory=dict)  # By communicator name.
    told: list[str] = field(default_factory=list)  # The keys of the findings that were reported.
    takes_turns: bool = False  # The job's ranks take turns on a shared GPU.
    modified_ns: int = 0  # The trace's latest modification time, when it had been read this far.


def _key_of(finding: Finding) -> str:
    """Return a key that identifies a finding, and stays the same for as long as it lasts."""
    call = (
        [finding.evidence.get(name) for name in ("comm", "seq")] if finding.kind == "hang" else []
    )
    return short_hash(repr((finding.kind, finding.cause, finding.ranks, call)))


def _seen_from_one_node(hang: Finding) -> Finding:
    """Remove the blame from a hang if its real cause may be on a node whose files we lack."""
    if hang.cause in _LOCAL_CAUSES:
        return hang
    return replace(
        hang,
        cause="unknown",
        summary="The job is hung: its ranks are waiting here, and the culprit is unknown.",
        advice="Only some of its ranks write to this folder. Look at the other nodes' monitors, "
        "or gather all nodes' files and run diagnose on them.",
        victims=sorted({*hang.ranks, *hang.victims}),
        ranks=[],
        hosts=[],
        gpu_uuids=[],
        action=Action.INVESTIGATE,
    )


def _shared_run(survey: Survey) -> str:
    """Return an id for the job, which the monitors on all of its nodes compute alike."""
    first, comms = survey.chosen.processes[0].first, survey.topology.comms
    launch = first.text("job_id"), first.text("run_id"), first.number("attempt")
    # Only a communicator of all ranks has the same id on every node.
    has_world = bool(comms) and comms[0].n_ranks >= first.count("launcher_size")
    return short_hash(repr((launch, comms[0].members[0].comm_id if has_world else None)))


class FollowedJob:
    """Reads one job's trace as it grows, and keeps its metrics, diagnosis and summary rows.

    `series` is the name that the job's summary files begin with.
    """

    def __init__(
        self,
        folder: Path,
        series: str,
        list_files: Callable[[], list[Path]],
        checkpoint: Checkpoint,
        hang_timeout_ns: int,
    ) -> None:
        self._folder, self._run = folder, short_hash(f"{folder}/{series}")
        self._checkpoint, self._hang_timeout_ns = checkpoint, hang_timeout_ns
        self._live = LiveMetrics(
            folder,
            Selection(list_files=list_files),
            None,
            {},
            {},
            position=Position(**checkpoint.position),
            hang_timeout_ns=hang_timeout_ns,
            on_window=self._count,
        )
        self._live.metrics.add_json(checkpoint.metrics)
        self._live.n_lost.update(checkpoint.n_lost)
        self._by_host = HostCounters()
        self._by_host.add_json(checkpoint.host_counters)
        self.intervals = Intervals()
        self._index: MemberIndex | None = None
        self._member_numbers: dict[
            str, int
        ] = {}  # By member key: its place in `intervals.members`.
        self._members: list[Member] = []  # The members of the current index, in its order.
        self._findings: dict[str, dict[str, Any]] = {}  # Those of the current summary file, by key.
        self._last_full_diagnosis = make_diagnosis([], [])
        self._step_ns: int | None = None
        self._diagnosed_at = -np.inf
        self.state, self.diagnosis = "running", self._last_full_diagnosis
        self.metrics: JobMetrics | None = None

    @property
    def _survey(self) -> Survey:
        return self._live.follower.pipeline.survey

    def _start_index(self, index: MemberIndex) -> None:
        """Switch to a new index. A member that was known before keeps its number and its stage."""
        self._index, self._members, numbers = index, [], []
        n_recorded, members = np.bincount(index.comm).tolist(), self.intervals.members
        for context, member_id in self._survey.member_ids.items():
            number = self._member_numbers.setdefault(member_key(context), len(members))
            name, size = index.comm_name[member_id.comm], index.comm_size[member_id.comm]
            member = Member(
                index.host[member_id.worker],
                index.gpu_uuid[member_id.worker],
                index.world_rank[member_id.worker],
                name,
                size,
                has_all_ranks=n_recorded[member_id.comm] >= size,
                family=self._checkpoint.families.get(name) or family_of(name, size),
            )
            # For a new member the slice is empty, so the loop does nothing and the assignment
            # appends.
            for old in members[number : number + 1]:
                member.stage, member.kernels_per_step = old.stage, old.kernels_per_step
            members[number : number + 1] = [member]
            self._members.append(member)
            numbers.append(number)
        first = self._survey.sources[0]
        to_unix_ns = first.process.unix_offset_ns - first.to_timeline_ns
        self.intervals.start_index(index, numbers, to_unix_ns)

    def _count(self, window: Window, is_new: Array, kernels: KernelSummary | None) -> None:
        """Add a window's new operations to the summary rows and to the counters by host."""
        if window.index is not self._index:
            self._start_index(window.index)
        if not self._checkpoint.families and is_new.any():
            # The counters' labels need the families, so these are learnt as soon as they can be.
            self._learn_layout(self._live.account())
        self.intervals.add(window, is_new, kernels)
        first_member = groups.first_rows(window.index.comm).tolist()
        self._by_host.add(window, is_new, [self._members[each].family for each in first_member])

    def _learn_layout(self, account: Account) -> None:
        """Note each communicator's family, and each rank's pipeline stage and kernels per step."""
        index, families, cells = account.index, self._checkpoint.families, account.ledger.cells
        self._checkpoint.takes_turns |= account.turn_ns > 0
        if account.source == Source.NONE or len(cells) == 0:
            return
        for family in account.shape.families:
            for comm in family.comms if family.role else ():
                families.setdefault(comm, family.name)
        for name, size in zip(index.comm_name, index.comm_size, strict=True):
            families.setdefault(name, family_of(name, size))
        stages = (account.stage if index.has_all_ranks else account.guessed_stage).tolist()
        n_kernels = np.median(cells.n_kernels, axis=0).tolist()
        for member, worker in zip(self._members, index.worker.tolist(), strict=True):
            member.family = families[member.comm]
            member.stage = stages[worker] if stages[worker] >= 0 else member.stage
            member.kernels_per_step = n_kernels[worker] or member.kernels_per_step

    def _diagnose(self, facts: TraceFacts) -> Diagnosis:
        """Check for a hang now, and combine the result with the latest search for slowdowns."""
        has_ended = self.state != "running"
        if has_ended or time.monotonic() - self._diagnosed_at >= _DIAGNOSIS_SECONDS:
            self._last_full_diagnosis, account = self._live.diagnose(facts)
            if account is not None:
                self._learn_layout(account)
                self._step_ns, self._diagnosed_at = account.latest_step_ns, time.monotonic()
        # Once a job has ended, even a short wait may show which rank failed first.
        hung = examine(facts, None if has_ended else self._hang_timeout_ns, is_final=False)
        hangs = hung.findings
        if hangs and not facts.index.has_all_ranks:
            hangs = list({_key_of(each): each for each in map(_seen_from_one_node, hangs)}.values())
        full = self._last_full_diagnosis
        # A monitor on each node always lacks the other nodes' ranks.
        others = [f for f in full.findings if f.kind != "hang" and f.cause != "missing_ranks"]
        findings, all_clear = hangs + others, full.all_clear and not hangs
        return replace(full, findings=findings, all_clear=all_clear, last_calls=hung.last_calls)

    def look(self, has_stopped: bool) -> list[Finding]:
        """Read what is new, and return the findings that have not been reported before.

        `has_stopped` says that the files are so old that the job must have ended.
        """
        live = self._live
        facts = live.look(has_stopped)
        self.state = "running"
        if facts.metadata.has_exited or live.has_stopped:
            self.state = "exited" if facts.metadata.has_exited else "killed"
        for worker, n_lost in live.new_losses(facts).items():
            # Losses are known only by worker, so they are counted under its first member.
            for member in np.flatnonzero(facts.index.worker == worker)[:1].tolist():
                self.intervals.add_losses(member, n_lost)
        self.diagnosis = self._diagnose(facts)
        labels = JobLabels.of(self._survey)._replace(run=self._run)
        self.metrics = replace(
            JobMetrics.of(
                labels, facts, live.metrics, live.lost_by_reason(), self.diagnosis, self._step_ns
            ),
            by_host=dict(self._by_host.counts),
            bandwidths=self._by_host.take_bandwidths(),
        )
        new, told = [], self._checkpoint.told
        for finding in self.diagnosis.findings:
            stored = {k: v for k, v in vars(finding).items() if k not in ("evidence", "victims")}
            key, seen_unix_ns = _key_of(finding), facts.metadata.run_unix_ns()[1]
            self._findings[key] = stored | {"key": key, "seen_unix_ns": seen_unix_ns}
            if key not in told:
                new.append(finding)
                told[:] = [*told[-_MAX_TOLD:], key]
        return new

    def to_save(self, modified_ns: int) -> tuple[Header, Checkpoint]:
        """Return the header and the checkpoint for the job's current summary file."""
        assert self.metrics is not None, "`look` must be called first"
        is_whole = self._live.follower.pipeline.index.has_all_ranks
        header = Header(
            run=self._run if is_whole else _shared_run(self._survey),
            job_id=self.metrics.labels.job_id,
            folder=str(self._folder),
            began_unix_ns=self._survey.chosen.began_unix_ns,
            state=self.state,
            findings=list(self._findings.values()),
            takes_turns=self._checkpoint.takes_turns,
        )
        checkpoint = replace(
            self._checkpoint,
            position=vars(self._live.follower.position()),
            metrics=self._live.metrics.to_json(),
            host_counters=self._by_host.to_json(),
            n_lost=self._live.n_lost,
            modified_ns=modified_ns,
        )
        return header, checkpoint

    def finish_file_if_full(self) -> bool:
        """If the summary that was just saved is full, drop its rows from memory and return True."""
        n_intervals = self.intervals.n_intervals
        is_large = len(self.intervals) >= _ROWS_PER_FILE and n_intervals > 1
        if is_full := is_large or n_intervals > _INTERVALS_PER_FILE:
            self.intervals.clear()
            self._findings = {}
        return is_full
