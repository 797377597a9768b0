"""Looks for everything that makes a job slow, and says how far the trace could have shown it.

It combines three searches: for slow network links, for slow channels, and for time that is lost to
late ranks or to a change in the whole job. `Coverage` says whether a kind of finding could be
checked. A *doubt* is a reason why a slow job could look healthy in this trace.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nccl_base.units import counted, named_ranks
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.analysis.steps.learning import Source
from nccl_prof.diagnosis.detector import Detector, DetectorResult, Question, Record
from nccl_prof.diagnosis.findings import Coverage
from nccl_prof.diagnosis.slowdown.costs import MIN_COST_SHARE
from nccl_prof.diagnosis.slowdown.evidence import GpuEvidence
from nccl_prof.diagnosis.slowdown.lost_time import LostTime, explain_lost_time
from nccl_prof.diagnosis.slowdown.slow_channels import Channels, ChannelSummary
from nccl_prof.diagnosis.slowdown.slow_links import NETWORK_HINT, Links, LinkSummary
from nccl_prof.pipeline.matching import Pattern
from nccl_prof.pipeline.window import Window
from nccl_prof.reader.columns import UNKNOWN
from nccl_prof.reader.member_index import MemberIndex

# The first kinds of finding come from comparing ranks. The second also need the job to have steps.
_RANK_KINDS = ["straggler", "imbalance"]
_STEP_KINDS = ["slow_stage", "slowdown"]
# A job is called healthy only if the steps that were compared cover this share of its time, there
# are this many of them, and at most this share of its operations has no trusted time.
_MIN_JUDGED_SHARE = 0.5
_MIN_JUDGED_STEPS = 5
_MAX_UNTIMED_SHARE = 0.05


@dataclass(frozen=True)
class _Summary:
    gpu: Any
    links: LinkSummary | None
    channels: ChannelSummary | None
    has_two_channels: bool
    has_timed_sends: bool


def _step_coverage(
    lost: LostTime | None, account: Account, facts: TraceFacts
) -> Iterator[Coverage]:
    """Yield which kinds of finding about ranks and steps could be checked, or else why not."""
    if lost is None:
        reason = "Stragglers: no collective has times from two ranks that can be compared."
        yield Coverage(_RANK_KINDS + _STEP_KINDS, False, reason)
    elif account.source == Source.NONE:
        yield Coverage(_RANK_KINDS, True, "stragglers in single collectives")
        if not account.has_starts:
            why = "the log has no start times"
        elif account.index.is_sampled:
            why = "operations were sampled"
        else:
            why = "the job has no steps"
        yield Coverage(_STEP_KINDS, False, f"Slow stages and slowdowns: {why}.")
    else:
        yield Coverage(_RANK_KINDS, True, f"stragglers in {counted(lost.n_steps, 'step')}")
        yield Coverage(_STEP_KINDS, True, "slowdowns")
    if lost is not None and not facts.index.has_channels.any() and facts.log is None:
        reason = "Stragglers whose GPU is late: no channel shows when a kernel started."
        yield Coverage(["straggler"], False, reason)


def _doubts(
    lost: LostTime | None, account: Account, facts: TraceFacts, is_whole: bool
) -> Iterator[str]:
    """Yield the reasons for which a slow job could look healthy in this trace."""
    if lost is None and not account.parts and not is_whole:
        yield "the filters leave no operation to judge"
        return
    if lost is None:
        yield "no times of different ranks could be compared"
        return
    usage = account.usage
    if account.turn_ns:
        yield "its ranks take turns at one GPU, which hides delays of some milliseconds"
    if usage.n_untimed.sum() > _MAX_UNTIMED_SHARE * usage.n_calls.sum():
        yield "many of its operations have no trusted time"
    elif not facts.index.has_channels.any() and facts.log is None:
        yield "no channel shows when its kernels started"
    if lost.n_steps < _MIN_JUDGED_STEPS:
        yield "it is too short to judge"
    elif account.source != Source.NONE and lost.judged_ns < _MIN_JUDGED_SHARE * (
        usage.last_ns.max() - usage.first_ns.min()
    ):
        yield "most of its time lies outside its steps"
    if lost.lone_ranks:
        yield f"no peer makes the same calls as {named_ranks(lost.lone_ranks)}"


class Slowdowns(Detector):
    kinds = ("straggler", "slow_link", "slow_channel", "slow_stage", "imbalance", "slowdown")

    def __init__(self, index: MemberIndex, question: Question) -> None:
        super().__init__(index, question)
        self._gpu = GpuEvidence(index)
        self._links, self._channels = Links(question.only), Channels(question.only)
        self._has_two_channels = self._has_timed_sends = False

    def summarise(self, window: Window) -> _Summary:
        ops, sends = window.ops, window.details.get("transfers")
        has_two = (window.pattern == Pattern.COLLECTIVE) & (
            ops.n_channels - ops.n_channels_left_out > 1
        )
        is_timed = (
            None if sends is None else (sends["is_send"] == 1) & (sends["net_wait_ns"] != UNKNOWN)
        )
        return _Summary(
            self._gpu.summarise(window),
            self._links.summarise(window),
            self._channels.summarise(window),
            bool(has_two.any()),
            is_timed is not None and bool(is_timed.any()),
        )

    def add(self, summary: _Summary) -> None:
        self._gpu.add(summary.gpu)
        self._links.add(summary.links)
        self._channels.add(summary.channels)
        self._has_two_channels |= summary.has_two_channels
        self._has_timed_sends |= summary.has_timed_sends

    def result(self, record: Record) -> DetectorResult:
        facts, account, only = record.facts, record.account, self.question.only
        run_ns = facts.totals.span.length_ns(only.since_ns, only.until_ns)
        links, explained = self._links.findings(facts, run_ns)
        least_ns = MIN_COST_SHARE * min(run_ns, self._links.watched_ns)
        findings = [each for each in links if (each.cost_ns or 0) >= least_ns]
        channels = self._channels.findings(facts, run_ns, explained)
        findings += [each for each in channels if (each.cost_share or 0) >= MIN_COST_SHARE]
        if lost := explain_lost_time(account, facts, self._gpu, has_slow_network=bool(findings)):
            findings += lost.findings
        return DetectorResult(
            sorted(findings, key=lambda finding: -(finding.cost_ns or 0)),
            [*_step_coverage(lost, account, facts), *self._network_coverage(facts)],
            list(_doubts(lost, account, facts, only.is_all)),
            # Gaps between sampled calls include waiting, which would count as lost time.
            lost.unexplained_share if lost and not account.index.is_sampled else None,
        )

    def _network_coverage(self, facts: TraceFacts) -> Iterator[Coverage]:
        """Yield whether channels and links could be checked, and whether any clock is unaligned."""
        if self._has_two_channels:
            yield Coverage(["slow_channel"], True, "slow channels")
        else:
            reason = "Slow channels: no collective has times from two channels."
            yield Coverage(["slow_channel"], False, reason)
        if self._has_timed_sends:
            yield Coverage(["slow_link"], True, "slow links")
        elif facts.comms_without_network_events:
            yield Coverage(
                ["slow_link"], False, f"Slow links: network events were off. {NETWORK_HINT}"
            )
        n_unaligned = sum(not worker.is_aligned for worker in facts.metadata.workers)
        if n_unaligned and facts.log is None:
            ranks = counted(n_unaligned, "rank")
            yield Coverage(
                [], False, f"No collective joins the clocks of {ranks} to the first rank's."
            )
