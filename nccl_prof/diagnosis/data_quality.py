"""Turns the notes on missing or suspect data into findings, so that CI can gate on them.

A *note* is a remark in the trace's overview. A time is *suspect* if NCCL's report of it cannot be
trusted.
"""

from collections.abc import Callable
from dataclasses import dataclass

from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.overview import LOSS_CAUSES
from nccl_prof.diagnosis.detector import Detector, DetectorResult, Record
from nccl_prof.diagnosis.findings import Finding

# This protects against a damaged trace that claims billions of ranks.
_MAX_RANKS = 1_000_000


def _ranks_with_losses(facts: TraceFacts) -> list[int]:
    return facts.index.ranks(x.worker for x in facts.metadata.losses if x.reason in LOSS_CAUSES)


def _missing_ranks(facts: TraceFacts) -> list[int]:
    """Return the world ranks that the communicators imply, and of which nothing was recorded."""
    rosters = facts.metadata.rosters
    sizes = [comm.n_ranks for comm in facts.metadata.comms if comm.comm not in rosters]
    expected = set(range(min(max(sizes, default=0), _MAX_RANKS))).union(*rosters.values())
    return sorted(expected.difference(facts.index.ranks(facts.index.worker.tolist())))


def _ranks_with_suspects(facts: TraceFacts) -> list[int]:
    return facts.index.ranks(facts.totals.workers_with_suspects)


@dataclass(frozen=True)
class _Problem:
    """Describes one way in which a trace's data can be incomplete or wrong."""

    cause: str
    note_kinds: tuple[str, ...]  # The notes that show this problem.
    affected_ranks: Callable[[TraceFacts], list[int]]
    advice: str
    doubt: str  # This follows "the job cannot be cleared:".
    blames_ranks: bool = True  # The finding names the affected ranks as its cause.


_PROBLEMS = (
    _Problem(
        "lost_records",
        (*LOSS_CAUSES, "truncated"),
        _ranks_with_losses,
        "The findings do not include what was lost.",
        "some of its records were lost",
    ),
    _Problem(
        "missing_ranks",
        ("missing_ranks",),
        _missing_ranks,
        "A fault on a missing rank cannot be named.",
        "some of its ranks were not recorded",
    ),
    _Problem(
        "suspect_times",
        ("suspect",),
        _ranks_with_suspects,
        "This is a fault of NCCL's reports, and not of the job.",
        "some of its times are suspect",
        blames_ranks=False,
    ),
)


class DataQuality(Detector):
    kinds = ("data_quality",)

    def result(self, record: Record) -> DetectorResult:
        facts, overview, findings = record.facts, record.overview, []
        for problem in _PROBLEMS:
            messages = [note.message for note in overview.notes if note.kind in problem.note_kinds]
            if not messages:
                continue
            ranks = problem.affected_ranks(facts)
            first_sentence, _, rest = messages[0].partition(". ")
            findings.append(
                Finding(
                    kind="data_quality",
                    ranks=ranks if problem.blames_ranks else [],
                    cause=problem.cause,
                    summary=first_sentence.removesuffix(".") + ".",
                    advice=f"{rest} {problem.advice}".strip(),
                    evidence={"ranks": ranks, "notes": messages},
                )
            )
        doubts = [
            problem.doubt for problem in _PROBLEMS for f in findings if f.cause == problem.cause
        ]
        if not facts.metadata.is_complete and not doubts:
            doubts.append("only some of its operations were recorded")
        return DetectorResult(findings, coverage=[], doubts=doubts)
