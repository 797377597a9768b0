"""Records how the reading of each log went, and tells the user what was left out."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from nccl_base.units import counted

_MAX_REASONS = 8  # A note lists at most this many reasons for leaving out files, or records.


@dataclass(frozen=True)
class Outcome:
    """The result of reading one log."""

    name: PurePath
    source: str | None = None  # The importer's key in the registry.
    results: list[Any] = field(default_factory=list)  # What the importer returned.
    dropped: Counter[str] = field(default_factory=Counter)  # Records left out, by reason.
    n_replaced_characters: int = 0
    failure: str | None = None  # Why none of it could be read.


def _name_files(names: list[PurePath]) -> str:
    others = f" and {counted(len(names) - 1, 'other file')}" if len(names) > 1 else ""
    return f"{names[0]}{others}"


def _failures(outcomes: list[Outcome]) -> list[str]:
    by_reason = defaultdict(list)
    for outcome in outcomes:
        if outcome.failure:
            by_reason[outcome.failure].append(outcome.name)
    reasons = list(by_reason.items())
    sentences = [f"Left out {_name_files(names)}: {why}." for why, names in reasons[:_MAX_REASONS]]
    if others := [name for _, names in reasons[_MAX_REASONS:] for name in names]:
        sentences.append(f"Left out {_name_files(others)} for other reasons.")
    return sentences


def _dropped_records(outcomes: list[Outcome]) -> list[str]:
    totals: Counter[str] = Counter()
    for outcome in outcomes:
        totals += outcome.dropped
    sentences = [
        f"Left out {counted(count, 'record')} {reason}, in "
        f"{_name_files([outcome.name for outcome in outcomes if outcome.dropped[reason]])}."
        for reason, count in totals.most_common(_MAX_REASONS)
    ]
    if n_others := sum(count for _, count in totals.most_common()[_MAX_REASONS:]):
        sentences.append(f"Left out {counted(n_others, 'record')} for other reasons.")
    return sentences


def _replaced_characters(outcomes: list[Outcome]) -> list[str]:
    names = [outcome.name for outcome in outcomes if outcome.n_replaced_characters]
    if not names:
        return []
    count = sum(outcome.n_replaced_characters for outcome in outcomes)
    return [
        f"Replaced {counted(count, 'character')} with no valid encoding, in {_name_files(names)}, "
        "so a name may look wrong. JSON must be saved as UTF-8 or UTF-16."
    ]


def reading_notes(outcomes: list[Outcome]) -> list[str]:
    """Sum up all files in at most two notes, since a report shows only a few."""
    notes = [_failures(outcomes), _dropped_records(outcomes) + _replaced_characters(outcomes)]
    return [" ".join(sentences) for sentences in notes if sentences]
