"""Keeps account of a running job's steps, and finds what slows it, for `top`."""

from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.steps.accounting import KernelSummary, StepAccounting
from nccl_prof.diagnosis.findings import Finding
from nccl_prof.diagnosis.places import with_places
from nccl_prof.diagnosis.slowdown.evidence import GpuEvidence
from nccl_prof.diagnosis.slowdown.lost_time import explain_lost_time
from nccl_prof.reader.member_index import MemberIndex


class LiveSteps(StepAccounting):
    """Accounts for the time of each step, and repeats the diagnosis only after new kernels."""

    def __init__(self, index: MemberIndex) -> None:
        super().__init__(index, is_live=True)
        self._verdict: tuple[list[Finding], int | None] = [], None
        self._has_new_kernels = False

    def add(self, summary: KernelSummary | None) -> None:
        super().add(summary)
        self._has_new_kernels |= summary is not None

    def verdict(self, facts: TraceFacts) -> tuple[list[Finding], int | None]:
        """Return what slows the job, and the median time of its latest steps if it has steps."""
        if self._has_new_kernels:
            account, self._has_new_kernels = self.result(), False
            lost = explain_lost_time(account, facts, GpuEvidence(facts.index))
            findings = [with_places(each, facts) for each in lost.findings] if lost else []
            self._verdict = findings, account.latest_step_ns
        return self._verdict
