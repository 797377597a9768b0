"""Prints findings to a terminal. A *finding* is one fault that the diagnosis found."""

from nccl_base.units import format_ns, format_ranks
from nccl_prof.diagnosis.findings import Diagnosis, Finding, RankGroup, cost_of, verdict_of
from nccl_prof.reporters.terminal import MISSING, Column, Terminal

_MAX_RANK_GROUPS = 8
# A list of ranks with more characters than this is shortened to "3 and 40 more".
_MAX_RANKS_TEXT = 18


def show_finding(terminal: Terminal, finding: Finding) -> None:
    terminal.paragraph(finding.summary, "yellow" if finding.kind == "data_quality" else "bold red")
    terminal.paragraph(finding.advice + cost_of(finding), label="  ")


def _ranks(group: RankGroup) -> str:
    text = format_ranks(group.ranks)
    return (
        text
        if len(text) <= _MAX_RANKS_TEXT
        else f"{group.ranks[0]} and {len(group.ranks) - 1:,} more"
    )


def _call(group: RankGroup) -> str:
    seq = "" if group.seq is None else f" #{group.seq}"
    return MISSING if group.comm is None else f"{group.func or 'unknown'}{seq} on {group.comm}"


def show_last_calls(terminal: Terminal, groups: list[RankGroup]) -> None:
    """Print a row for each group of ranks, with its line of code below it if that is known."""
    if not (shown := groups[:_MAX_RANK_GROUPS]):
        return
    columns = [
        Column("ranks", [_ranks(each) for each in shown], left=True),
        Column("last call", [_call(each) for each in shown], left=True),
        Column("state", [each.state or MISSING for each in shown], left=True),
    ]
    if shown[0].process is not None:
        columns += [
            Column("process", [each.process or MISSING for each in shown], left=True),
            Column("heartbeat", [format_ns(each.last_heartbeat_ns or 0) for each in shown]),
        ]
    heading, *rows = terminal.layout(columns)
    terminal.blank()
    terminal.line(heading, "bold")
    for group, row in zip(shown, rows, strict=True):
        terminal.line(row)
        if group.place is not None:
            terminal.line(f"  at {group.place}", "dim")
    if n_more := len(groups) - len(shown):
        terminal.line(f"... and {n_more:,} more groups, which --format json lists.", "dim")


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
    show_last_calls(terminal, diagnosis.last_calls)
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
