"""Defines the result of a diagnosis: its findings, and what was and was not checked.

A *finding* is one fault, with its cause. A *victim* is a rank that only waited because of it. A job
gets the *all-clear* if its lost time was measured, nothing was found, and there is no reason to
doubt that result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from nccl_base.display import displayable
from nccl_base.units import format_ns

# A job that loses this share of its time for no known reason gets no all-clear.
MAX_UNEXPLAINED_SHARE = 0.03


class Action(str, Enum):
    """Says what to do about a finding. Only evidence that points at hardware leads to DRAIN."""

    DRAIN = "drain"
    RESTART = "restart"
    FIX_CODE = "fix_code"
    REBALANCE = "rebalance"
    INVESTIGATE = "investigate"

    def __str__(self) -> str:
        return self.value


@displayable
@dataclass(frozen=True)
class Finding:
    kind: str
    ranks: list[int]  # World ranks of the cause, never of its victims.
    cause: str | int
    summary: str
    advice: str
    evidence: dict[str, Any]
    victims: list[int] = field(default_factory=list)
    cost_ns: int | None = None
    cost_share: float | None = None  # The cost as a share of the run's time.
    hosts: list[str] = field(default_factory=list)  # This and `gpu_uuids` say where `ranks` ran.
    gpu_uuids: list[str] = field(default_factory=list)
    since_step: int | None = None
    since_unix_ns: int | None = None
    action: Action = Action.INVESTIGATE


@displayable
@dataclass(frozen=True)
class Coverage:
    """Says that some kinds of finding were looked for, or why they could not be."""

    kinds: list[str]  # This is empty for a limit that applies to all kinds.
    is_checked: bool
    message: str


@displayable
@dataclass(frozen=True)
class RankGroup:
    """Describes ranks that were in the same position when their records ended."""

    ranks: list[int]
    # These four describe the call that they wait in, or else their last call, if they made any.
    comm: str | None
    func: str | None
    seq: int | None
    state: str | None  # One of running, queued, unfinished, called and finished.
    process: str | None  # Text such as "alive", "silent" or "killed by SIGKILL".
    place: str | None  # The line of code, from a stack or from a dump.
    last_heartbeat_ns: int | None  # Of several ranks, this is the earliest.


@displayable
@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]  # The worst comes first.
    checked: list[str]  # This and `unchecked` are the messages of `coverage`.
    unchecked: list[str]
    coverage: list[Coverage]
    # The lost time that no finding explains, as a share of the steps' time, if it was measured.
    unexplained_share: float | None
    all_clear: bool
    doubts: list[str]  # Each is a reason, other than a finding, for which there is no all-clear.
    last_calls: list[RankGroup]  # This is empty unless the job is hung, or has not ended cleanly.


def make_diagnosis(
    findings: list[Finding],
    coverage: list[Coverage],
    doubts: Sequence[str] = (),
    unexplained_share: float | None = None,
    last_calls: Sequence[RankGroup] = (),
) -> Diagnosis:
    checked = [each.message for each in coverage if each.is_checked]
    unchecked = [each.message for each in coverage if not each.is_checked]
    doubts = list(doubts)
    if unexplained_share is not None and unexplained_share >= MAX_UNEXPLAINED_SHARE:
        doubts.insert(0, f"it loses {unexplained_share:.0%} of its time for no known reason")
    all_clear = unexplained_share is not None and not findings and not doubts
    return Diagnosis(
        findings,
        checked,
        unchecked,
        coverage,
        unexplained_share,
        all_clear,
        doubts,
        list(last_calls),
    )


def unchecked_kinds(diagnosis: Diagnosis) -> dict[str, str]:
    """Return the kinds of finding that could not be looked for at all, each with the reason."""
    checked = {kind for each in diagnosis.coverage if each.is_checked for kind in each.kinds}
    return {
        kind: each.message
        for each in diagnosis.coverage
        for kind in each.kinds
        if kind not in checked
    }


def verdict_of(diagnosis: Diagnosis) -> str:
    """Return the sentence that sums up a diagnosis, or empty text if its findings say it all."""
    if diagnosis.all_clear:
        return "No fault found."
    if any(finding.kind != "data_quality" for finding in diagnosis.findings):
        share = diagnosis.unexplained_share or 0
        is_large = share >= MAX_UNEXPLAINED_SHARE
        return f"Another {share:.0%} of the time is lost for no known reason." if is_large else ""
    reasons = "; ".join(diagnosis.doubts) or "its data is incomplete"
    return f"There is no culprit to name, but the job cannot be cleared: {reasons}."


def cost_of(finding: Finding) -> str:
    """Return a sentence on a finding's cost, to follow its advice, or else empty text."""
    if finding.cost_ns is None or finding.cost_share is None or finding.kind == "hang":
        return ""
    bound = "up to " if finding.kind in ("slow_link", "slow_channel") else ""
    # A share that rounds to less than 10% gets a decimal place.
    share = (
        f"{finding.cost_share:.0%}" if finding.cost_share >= 0.095 else f"{finding.cost_share:.1%}"
    )
    return f" Cost: {bound}{share} of the run ({format_ns(finding.cost_ns)})."
