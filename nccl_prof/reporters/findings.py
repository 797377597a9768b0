"""Prints findings to a terminal."""

from nccl_base.units import format_bytes, named_ranks
from nccl_prof.diagnosis.findings import Diagnosis, Finding, cost_of, verdict_of
from nccl_prof.reporters.terminal import Terminal

_MAX_STANDINGS = 6
_STATES = {"running": "is running", "queued": "has not started", "unfinished": "is unfinished"}


def show_finding(terminal: Terminal, finding: Finding) -> None:
    terminal.paragraph(finding.summary, "yellow" if finding.kind == "data_quality" else "bold red")
    terminal.paragraph(finding.advice + cost_of(finding), label="  ")
    standings = finding.evidence.get("oldest_unfinished", [])
    for each in standings[:_MAX_STANDINGS]:
        size = "" if each["bytes"] is None else f" of {format_bytes(each['bytes'])}"
        seq = "" if each["seq"] is None else f" #{each['seq']}"
        state = _STATES[each["state"]]
        terminal.paragraph(
            f"""On {named_ranks(each["ranks"])}, {each["func"]}{seq}{size} on """
            f""""{each["comm"]}" {state}.""",
            "dim",
            "  ",
        )
    if len(standings) > _MAX_STANDINGS:
        terminal.line(
            f"  ... and {len(standings) - _MAX_STANDINGS:,} more, which --format json lists.",
            "dim",
        )


def show_diagnosis(
    terminal: Terminal, diagnosis: Diagnosis, limit: int = 0, with_quality: bool = True
) -> None:
    """Print the findings and what was checked.

    A report passes `with_quality=False`, because it has its own notes on the data's quality.
    """
    findings = [f for f in diagnosis.findings if with_quality or f.kind != "data_quality"]
    for finding in findings[: limit or None]:
        terminal.blank()
        show_finding(terminal, finding)
    if 0 < limit < len(findings):
        terminal.paragraph(
            f"... and {len(findings) - limit:,} more, which diagnose --limit 0 shows."
        )
    verdict = verdict_of(diagnosis)
    if verdict or with_quality:
        terminal.blank()
        checked = f"Checked for {', '.join(diagnosis.checked)}."
        terminal.paragraph(
            f"{verdict} {checked if diagnosis.checked else 'Nothing could be checked.'}".strip(),
            "green" if diagnosis.all_clear else "yellow" if verdict else "dim",
        )
        for gap in diagnosis.unchecked:
            terminal.paragraph(f"Not checked. {gap}", "dim")
