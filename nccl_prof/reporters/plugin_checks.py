"""Prints the result of `check-plugin` to a terminal.

A failed check may leave a *tape*: a recording of its calls to the plugin, which can be replayed.
"""

import shlex
from collections import Counter
from itertools import groupby

from nccl_base.units import counted, format_ns, format_ranks
from nccl_prof.reporters.terminal import Terminal
from nccl_sim.check.verdicts import PluginChecked, Verdict

_STYLES = {"passed": "", "failed": "red", "warning": "yellow", "skipped": "dim"}
_INDENT = " " * 9


def _show_alike(terminal: Terminal, checks: list[Verdict]) -> None:
    """Print one line for a check that had the same result at several ABI versions."""
    first = checks[0]
    abis = f"v{format_ranks(check.abi or 0 for check in checks)}" if first.abi else ""
    label = f"{first.status.upper() if first.status == 'failed' else first.status:<9}"
    label += f"{first.name:<18}{abis:<5} "
    terminal.paragraph(
        first.message if first.status == "skipped" else first.what, _STYLES[first.status], label
    )
    if first.status in ("failed", "warning"):
        terminal.paragraph(first.message, _STYLES[first.status], _INDENT)
    for line in first.output.splitlines()[-3:]:
        terminal.line(f"{_INDENT}| {line}")
    if first.tape:
        terminal.line(f"{_INDENT}Tape: {first.tape}")


def show_plugin_checks(terminal: Terminal, result: PluginChecked) -> None:
    counts = Counter(check.status for check in result.checks)
    n_run = counted(len(result.checks) - counts["skipped"], "check")
    verdict = f"passed all {n_run}" if result.passed else f"failed {counts['failed']} of {n_run}"
    skipped = f" {counts['skipped']} did not apply." if counts["skipped"] else ""
    terminal.paragraph(f"{result.library} {verdict}.{skipped}", "bold")
    if result.events:
        terminal.paragraph(
            f"It exports ABI v{format_ranks(result.abis)}, and asks for {', '.join(result.events)}."
        )
    if result.cost_ns_per_op:
        terminal.paragraph(
            f"One AllReduce on 8 channels costs it {format_ns(result.cost_ns_per_op)} here."
        )
    terminal.blank()
    for _, alike in groupby(result.checks, lambda check: (check.name, check.status, check.message)):
        _show_alike(terminal, list(alike))
    if failed := next((check for check in result.checks if check.tape), None):
        library = shlex.quote(str(result.library))
        terminal.blank()
        terminal.line("To see one again, or to play its tape once:")
        terminal.line(
            f"  nccl-prof check-plugin {library} --only {failed.name} --seed {result.seed}"
        )
        terminal.line(f"  nccl-prof replay {shlex.quote(str(failed.tape))} --plugin {library}")
