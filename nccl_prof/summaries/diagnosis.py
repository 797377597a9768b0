"""Diagnoses the periods of a job whose trace has been evicted or deleted, from its summaries.

A trace's oldest files are *evicted* when the plugin deletes them to stay within its disk limit. The
monitor's summaries remain, and give findings in two ways. *Recorded* findings are those that the
monitor made at the time. *Judged* findings are made now by `Judge`, from the sums for each
interval.
"""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from nccl_base.errors import Error
from nccl_prof.diagnosis.findings import Action, Coverage, Diagnosis, Finding, make_diagnosis
from nccl_prof.diagnosis.registry import KINDS
from nccl_prof.summaries.files import reading
from nccl_prof.summaries.findings import Judge, can_be_judged, format_date
from nccl_prof.summaries.history import (
    History,
    SummarisedJob,
    find_jobs,
    read_history,
    summary_files,
)

_JUDGED_KINDS = ["straggler", "slow_stage", "slowdown"]
_CHECKED = Coverage(_JUDGED_KINDS, True, "slow hosts, slow stages and slowdowns in the summaries")


@dataclass(frozen=True)
class Past:
    """Holds what the summaries say of one job."""

    history: History
    findings: list[Finding]
    is_judged: bool  # If False, `findings` has only recorded findings.
    problems: list[str]  # Why any files were left out.


def _as_recorded(stored: dict[str, Any]) -> Finding:
    """Return a finding that the monitor made while it could still read the trace."""
    values = {each.name: stored[each.name] for each in fields(Finding) if each.name in stored}
    advice = (
        f"{stored['advice']} The monitor last saw this at {format_date(stored['seen_unix_ns'])}."
    )
    evidence = {"source": "summaries", "seen_unix_ns": stored["seen_unix_ns"]}
    # The stored `cost_share` is a share of a minute or two, and not of the run, so it is dropped.
    values |= {"evidence": evidence, "action": Action(stored["action"]), "cost_share": None}
    return replace(Finding(**values), advice=advice)


def _is_the_same_fault(one: Finding, other: Finding) -> bool:
    """Tell whether two findings are of one kind, and share a rank or both name none."""
    return one.kind == other.kind and (
        one.ranks == other.ranks or bool({*one.ranks} & {*other.ranks})
    )


def _past_of(job: SummarisedJob, problems: list[str]) -> Past | None:
    """Combine a job's judged and recorded findings. Return None if it has no history to read."""
    if (history := read_history(job, problems)) is None:
        return None
    with reading(job.files[-1]):
        recorded = [_as_recorded(each) for each in reversed(job.findings)]
    # The monitor saw only a minute or two at a time, so a judged finding wins over its own.
    judged = Judge(history).findings() if (is_judged := can_be_judged(job, history)) else []
    if is_judged and len(job.series) > 1:
        # To a monitor that sees only one node, a slow host looks like a slowdown of the whole job.
        recorded = [each for each in recorded if each.kind != "slowdown"]
    findings: list[Finding] = []
    for finding in [*judged, *recorded]:
        if not any(_is_the_same_fault(finding, each) for each in findings):
            findings.append(finding)
    findings.sort(key=lambda finding: finding.kind not in ("hang", "mismatch"))
    return Past(history, findings, is_judged, problems)


def _coverage(past: Past, period: str) -> list[Coverage]:
    """Say which kinds of fault the summaries were checked for, and which they cannot show."""
    checked = [_CHECKED] if past.is_judged else []
    others = [kind for kind in KINDS if not checked or kind not in _JUDGED_KINDS]
    what = "Anything else" if checked else "Faults"
    message = f"{what} in {period}: only summaries are left, with what the monitor found."
    problems = [Coverage([], False, f"Some intervals: {each}") for each in past.problems]
    return [*checked, Coverage(others, False, message), *problems]


def past_of_folder(folder: Path, run: int | None) -> Past:
    """Read one of a folder's jobs. `run` is counted from 1, and the default is the latest."""
    problems: list[str] = []
    jobs = find_jobs(summary_files(folder), problems)
    jobs.sort(key=lambda job: min(header.began_unix_ns for header in job.headers))
    if run is not None and not 1 <= run <= len(jobs):
        raise Error(f"{folder} has no run {run}: its summaries are of {len(jobs)} runs.")
    for job in reversed(jobs) if run is None else [jobs[run - 1]]:
        if past := _past_of(job, problems):
            return past
    raise Error(f"{folder} has only summaries, and they hold no operations. {' '.join(problems)}")


def diagnosis_of(past: Past) -> Diagnosis:
    doubt = "only summaries are left of its trace"
    return make_diagnosis(past.findings, _coverage(past, "the run"), [doubt])


def with_evicted_past(
    diagnosis: Diagnosis, folder: Path, series: set[str], first_unix_ns: int
) -> Diagnosis:
    """Add what the summaries say of the time before a trace's first call.

    `series` has the names that the files of the trace's processes begin with.
    """
    problems: list[str] = []
    job = next((j for j in find_jobs(summary_files(folder), problems) if j.series & series), None)
    past = _past_of(job, problems) if job else None
    if past is None or past.history.start_unix_ns[0] + past.history.interval_ns > first_unix_ns:
        return diagnosis
    findings = list(diagnosis.findings)
    for old in past.findings:
        if old.kind == "data_quality" or (old.since_unix_ns or 0) >= first_unix_ns:
            continue
        same_fault_at = [
            place for place, each in enumerate(findings) if _is_the_same_fault(old, each)
        ]
        for place in same_fault_at if old.since_unix_ns is not None else ():
            began = f"The summaries show that it began at {format_date(old.since_unix_ns or 0)}."
            advice = f"{findings[place].advice} {began}"
            findings[place] = replace(
                findings[place], advice=advice, since_unix_ns=old.since_unix_ns
            )
        if not same_fault_at:
            # It goes after the other faults, and before the findings about data quality.
            findings.insert(sum(each.kind != "data_quality" for each in findings), old)
    period = f"the time before {format_date(first_unix_ns)}"
    coverage = [*diagnosis.coverage, *_coverage(past, period)]
    combined = make_diagnosis(findings, coverage, last_calls=diagnosis.last_calls)
    return replace(
        combined,
        unexplained_share=diagnosis.unexplained_share,
        doubts=diagnosis.doubts,
        all_clear=diagnosis.all_clear and not findings,
    )
