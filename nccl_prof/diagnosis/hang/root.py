"""Defines a root cause of a hang: one reason for which a job has stopped."""

from dataclasses import dataclass, field

from nccl_prof.diagnosis.findings import Action
from nccl_prof.diagnosis.hang.calls import Call


@dataclass(frozen=True)
class Root:
    """Holds one root cause. `wording.findings_of` turns the roots into findings."""

    cause: str  # One of mismatch, dead, absent, queued, deadlock, stalled and unknown.
    workers: list[int]  # The ranks to blame, as indices in the trace. There may be none.
    call: Call | None  # Others wait in this call.
    # This says what the workers did, as in "never called ...". Their names are put in front of it,
    # unless `is_whole` says that it is already a whole clause with its own subject.
    what: str
    is_whole: bool = False
    action: Action = Action.INVESTIGATE
    evidence: dict[str, object] = field(default_factory=dict)
