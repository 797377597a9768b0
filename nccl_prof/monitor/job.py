"""Follows one job for the monitor: it counts, diagnoses, and saves summaries with a checkpoint."""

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
# A node can tell these from its own ranks. Any other hang may have begun on another node.
_LOCAL_CAUSES = ("absent", "mismatch", "deadlock")
# A file is rewritten at each look, so it is finished once it has this many rows or intervals.
_ROWS_PER_FILE, _INTERVALS_PER_FILE = 5000, 60
_MAX_TOLD = 1000


@dataclass
class Checkpoint:
    """Holds what a monitor needs to go on with a job, as JSON can hold it."""

    streams: list[str]  # The names that the files of the job's processes begin with.
    position: dict[str, Any] = field(default_factory=dict)
    metrics: list[Any] = field(default_factory=list)
    host_counters: list[Any] = field(default_factory=list)
    n_lost: dict[str, dict[str, int]] = field(default_factory=dict)
    families: dict[str, str] = field(default_factory=dict)  # These are by communicator.
    told: list[str] = field(default_factory=list)  # The keys of the findings that were reported.
    takes_turns: bool = False
    modified_ns: int = 0  # The files' latest time, when they had been read this far.


def _key_of(finding: Finding) -> str:
    """Return what stays the same for as long as a finding lasts."""
    call = (
        [finding.evidence.get(name) for name in ("comm", "seq")] if finding.kind == "hang" else []
    )
    return short_hash(repr((finding.kind, finding.cause, finding.ranks, call)))


def _seen_from_one_node(hang: Finding) -> Finding:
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
    """Return an id that the monitors of all of a job's nodes work out alike."""
    first, comms = survey.chosen.processes[0].first, survey.topology.comms
    launch = first.text("job_id"), first.text("run_id"), first.number("attempt")
    # Only a communicator of all ranks has the same id on every node.
    has_world = bool(comms) and comms[0].n_ranks >= first.count("launcher_size")
    return short_hash(repr((launch, comms[0].members[0].comm_id if has_world else None)))


class FollowedJob:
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
        self._member_numbers: dict[str, int] = {}  # These are places in `intervals.members`.
        self._members: list[Member] = []  # These are those of the present index.
        self._findings: dict[str, dict[str, Any]] = {}  # Those that the present file holds.
        self._slow = make_diagnosis([], [])
        self._step_ns: int | None = None
        self._diagnosed_at = -np.inf
        self.state, self.diagnosis = "running", self._slow
        self.metrics: JobMetrics | None = None

    @property
    def _survey(self) -> Survey:
        return self._live.follower.pipeline.survey

    def _start_index(self, index: MemberIndex) -> None:
        self._index, self._members, numbers = index, [], []
        n_recorded, members = np.bincount(index.comm).tolist(), self.intervals.members
        for context, at in self._survey.member_ids.items():
            number = self._member_numbers.setdefault(member_key(context), len(members))
            name, size = index.comm_name[at.comm], index.comm_size[at.comm]
            member = Member(
                index.host[at.worker],
                index.gpu_uuid[at.worker],
                index.world_rank[at.worker],
                name,
                size,
                has_all_ranks=n_recorded[at.comm] >= size,
                family=self._checkpoint.families.get(name) or family_of(name, size),
            )
            for old in members[number : number + 1]:
                member.stage, member.kernels_per_step = old.stage, old.kernels_per_step
            members[number : number + 1] = [member]
            self._members.append(member)
            numbers.append(number)
        first = self._survey.sources[0]
        to_unix_ns = first.process.unix_offset_ns - first.to_timeline_ns
        self.intervals.start_index(index, numbers, to_unix_ns)

    def _count(self, window: Window, is_new: Array, kernels: KernelSummary | None) -> None:
        if window.index is not self._index:
            self._start_index(window.index)
        if not self._checkpoint.families and is_new.any():
            # The counters' labels need the families, so these are learnt as soon as they can be.
            self._learn(self._live.account())
        self.intervals.add(window, is_new, kernels)
        first_member = groups.first_rows(window.index.comm).tolist()
        self._by_host.add(window, is_new, [self._members[each].family for each in first_member])

    def _learn(self, account: Account) -> None:
        """Note the communicators' families, and each rank's stage and length of step."""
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
        has_ended = self.state != "running"
        if has_ended or time.monotonic() - self._diagnosed_at >= _DIAGNOSIS_SECONDS:
            self._slow, account = self._live.diagnose(facts)
            if account is not None:
                self._learn(account)
                self._step_ns, self._diagnosed_at = account.latest_step_ns, time.monotonic()
        # Once a job has ended, even a short wait may show which rank failed first.
        hung = examine(facts, None if has_ended else self._hang_timeout_ns, is_final=False)
        hangs = hung.findings
        if hangs and not facts.index.has_all_ranks:
            hangs = list({_key_of(each): each for each in map(_seen_from_one_node, hangs)}.values())
        slow = self._slow
        # A monitor on each node always lacks the other nodes' ranks.
        others = [f for f in slow.findings if f.kind != "hang" and f.cause != "missing_ranks"]
        findings, all_clear = hangs + others, slow.all_clear and not hangs
        return replace(slow, findings=findings, all_clear=all_clear, last_calls=hung.last_calls)

    def look(self, has_stopped: bool) -> list[Finding]:
        """Read what is new, and return the findings that have not been reported before."""
        live = self._live
        facts = live.look(has_stopped)
        self.state = "running"
        if facts.metadata.has_exited or live.has_stopped:
            self.state = "exited" if facts.metadata.has_exited else "killed"
        for worker, n_lost in live.new_losses(facts).items():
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
        """Forget the rows that have been saved if there are many, and tell whether there were."""
        n_intervals = self.intervals.n_intervals
        is_large = len(self.intervals) >= _ROWS_PER_FILE and n_intervals > 1
        if is_full := is_large or n_intervals > _INTERVALS_PER_FILE:
            self.intervals.clear()
            self._findings = {}
        return is_full
