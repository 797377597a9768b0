"""Lists the detectors, and runs them all on a trace.

To add a kind of finding, write a module with a `Detector`, and add that to `DETECTORS`.
`--fail-on` and the exported metrics take the kinds from here.

An *accumulator* reads the trace in *windows*, which hold all ranks' operations for a stretch of the
job: `summarise` reduces one window, and `add` takes in the result.
"""

from typing import Any

from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.overview import Overview
from nccl_prof.analysis.steps.accounting import Account, KernelSummary, StepAccounting
from nccl_prof.diagnosis.data_quality import DataQuality
from nccl_prof.diagnosis.detector import Detector, Question, Record
from nccl_prof.diagnosis.findings import Coverage, Diagnosis, make_diagnosis
from nccl_prof.diagnosis.hang.detector import Hangs
from nccl_prof.diagnosis.mismatches import Mismatches
from nccl_prof.diagnosis.places import with_places
from nccl_prof.diagnosis.slowdown.detector import Slowdowns
from nccl_prof.pipeline.window import Window
from nccl_prof.reader.member_index import MemberIndex

# Findings are reported in this order, so the most serious kinds come first.
DETECTORS: tuple[type[Detector], ...] = (
    Hangs,
    Mismatches,
    Slowdowns,
    DataQuality,
)
KINDS = tuple(kind for detector in DETECTORS for kind in detector.kinds)


class Diagnoser:
    """Runs every detector, and works out where the time of the job's steps goes, in one pass."""

    def __init__(self, index: MemberIndex, question: Question) -> None:
        self._steps = StepAccounting(index, question.only, is_live=question.is_live)
        self._detectors = [detector(index, question) for detector in DETECTORS]

    def summarise(self, window: Window) -> list[Any]:
        return [self._steps.summarise(window), *(d.summarise(window) for d in self._detectors)]

    @staticmethod
    def kernels_in(summary: list[Any]) -> KernelSummary | None:
        """Return the steps' part of a result of `summarise`."""
        kernels: KernelSummary | None = summary[0]
        return kernels

    def add(self, summary: list[Any]) -> None:
        self._steps.add(summary[0])
        for detector, own in zip(self._detectors, summary[1:], strict=True):
            detector.add(own)

    def account(self) -> Account:
        """Return what is known so far about the job's steps."""
        return self._steps.result()

    def record(self, facts: TraceFacts, overview: Overview) -> Record:
        return Record(facts, overview, self.account())

    def result(self, record: Record) -> Diagnosis:
        """Return what the detectors found, and what they could and could not look for."""
        results, log = [detector.result(record) for detector in self._detectors], record.facts.log
        coverage = [each for result in results for each in result.coverage]
        findings = [finding for result in results for finding in result.findings]
        if log is not None:
            # An importer knows best why its tool's logs cannot show a kind of finding.
            limits = [Coverage(list(each.kinds), False, each.reason) for each in log.unchecked]
            impossible = {kind for limit in limits for kind in limit.kinds}
            coverage = limits + [each for each in coverage if impossible.isdisjoint(each.kinds)]
            findings = [finding for finding in findings if finding.kind not in impossible]
        shares = [each.unexplained_share for each in results if each.unexplained_share is not None]
        return make_diagnosis(
            [with_places(finding, record.facts, record.account) for finding in findings],
            coverage,
            [doubt for result in results for doubt in result.doubts],
            sum(shares) if shares else None,
            [group for result in results for group in result.last_calls],
        )
