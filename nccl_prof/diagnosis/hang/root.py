"""Defines the root of a hang: one reason for which a job has stopped."""

from dataclasses import dataclass, field

from nccl_prof.diagnosis.findings import Action
from nccl_prof.diagnosis.hang.calls import Call


@dataclass(frozen=True)
class Root:
    cause: str
    workers: list[int]  # This is empty if nobody can be blamed.
    call: Call | None  # Others wait in this call.
    # This says what the workers did, as in "never called ...". If `is_whole`, it has its subject.
    what: str
    is_whole: bool = False
    action: Action = Action.INVESTIGATE
    evidence: dict[str, object] = field(default_factory=dict)
