"""Defines what a detector must do.

An *accumulator* reads the trace in *windows*, which hold all ranks' operations for a stretch of the
job: `summarise` reduces one window, and `add` takes in the result. These are two steps so that
different MPI ranks can summarise different windows. So `summarise` must change no state, and must
return a small value that can be pickled.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.filters import Condition
from nccl_prof.analysis.overview import Overview
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.diagnosis.findings import Coverage, Finding, RankGroup
from nccl_prof.pipeline.window import Window
from nccl_prof.reader.member_index import MemberIndex


@dataclass(frozen=True)
class Question:
    """Holds what the user asked of a diagnosis."""

    only: Condition  # These operations are judged to be slow or not. A hang is found anywhere.
    hang_timeout_ns: int | None = None  # If this is None, the trace shows how long is too long.
    is_live: bool = False  # It is asked again and again of a running job, so it must be quick.


@dataclass(frozen=True)
class Record:
    """Holds what every detector may know, once the trace has been read."""

    facts: TraceFacts
    overview: Overview
    account: Account  # What is known about the job's steps.


@dataclass(frozen=True)
class DetectorResult:
    findings: list[Finding]  # The worst comes first.
    coverage: list[Coverage]  # What was looked for, and what could not be.
    # Each says why a faulty job could look healthy. It follows "the job cannot be cleared:".
    doubts: list[str] = field(default_factory=list)
    # `Diagnosis` describes these two.
    unexplained_share: float | None = None
    last_calls: list[RankGroup] = field(default_factory=list)


class Detector(ABC):
    """Looks for some kinds of finding. It is an accumulator, and so sees every window.

    A detector that needs only the `Record` need not override `summarise` and `add`.
    """

    kinds: ClassVar[tuple[str, ...]]

    def __init__(self, index: MemberIndex, question: Question) -> None:
        self.index, self.question = index, question

    def summarise(self, window: Window) -> Any:
        return None

    def add(self, summary: Any) -> None:
        return

    @abstractmethod
    def result(self, record: Record) -> DetectorResult: ...
