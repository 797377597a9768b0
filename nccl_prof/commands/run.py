"""The command `run`."""

import contextlib
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option
from typer.core import TyperCommand

import nccl_prof
from nccl_prof.commands.options import Format, FormatOption, OutputOption, show

if TYPE_CHECKING:
    from nccl_prof.diagnosis.findings import Diagnosis
    from nccl_prof.launch.run import RunResult
    from nccl_prof.reporters.terminal import Terminal


# `RunCommand` skips the word after each of these. It must list every option of `run` with a value.
_OPTIONS_WITH_VALUES = (
    "-o",
    "--output",
    "--tape",
    "--hang-timeout",
    "--on-hang",
    "--format",
    "--gpu-metrics",
)


class RunCommand(TyperCommand):
    """Lets --gpu-metrics be given without a value, which Typer does not support."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Give a bare --gpu-metrics its default value. The job's own arguments are left alone."""
        index = 0
        while index < len(args) and args[index].startswith("-") and args[index] != "--":
            if args[index] == "--gpu-metrics" and not _starts_with_metrics(args[index + 1 :]):
                args[index] = "--gpu-metrics=default"
            index += 2 if args[index] in _OPTIONS_WITH_VALUES else 1
        return super().parse_args(ctx, args)


def _starts_with_metrics(words: list[str]) -> bool:
    """Tell whether the first word is a list of metrics, and not an option or the job's program."""
    if not words or words[0].startswith("-"):
        return False
    # Every metric's name has two underscores, as in dram__bytes_read.sum.
    looks_like_metrics = words[0] == "default" or ("__" in words[0] and "/" not in words[0])
    return looks_like_metrics or words[1:2] == ["--"]


def run(
    command: Annotated[
        list[str], Argument(metavar="COMMAND", help="The job and its arguments, after --.")
    ],
    output: OutputOption = None,
    tape: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Also record every call that NCCL makes, for a bug report. Slow."
        ),
    ] = None,
    hang_timeout: Annotated[
        str | None,
        Option(
            metavar="TIME",
            help="Print a diagnosis and stacks if the job hangs this long. The job is not killed.",
        ),
    ] = None,
    on_hang: Annotated[
        str | None,
        Option(
            metavar="COMMAND",
            help="Run this shell command once for each hang, with the diagnosis as JSON on stdin.",
        ),
    ] = None,
    gpu_metrics: Annotated[
        str | None,
        Option(
            metavar="[LIST]",
            help="Sample the GPU's hardware counters: the default metrics, or those that you list.",
        ),
    ] = None,
    pc_sampling: Annotated[
        bool, Option("--pc-sampling", help="Sample where the GPU's kernels stall, and why.")
    ] = False,
    format: FormatOption = Format.TABLE,
) -> None:
    """Profile a job, around its launcher or inside it. The summary goes to stderr."""
    if on_hang is not None and hang_timeout is None:
        raise nccl_prof.Error("--on-hang needs --hang-timeout, as in --hang-timeout 5min.")
    finished = nccl_prof.run(
        command,
        output,
        tape=tape,
        hang_timeout=hang_timeout,
        on_hang=partial(_tell_of_hang, format=format, command=on_hang),
        gpu_metrics=False if gpu_metrics is None else gpu_metrics,
        pc_sampling=pc_sampling,
    )
    if finished.summary or finished.problem:
        _print_to_stderr(finished, format, lambda terminal: _show_finished(terminal, finished))
    raise Exit(finished.exit_status)


def _print_to_stderr(result: object, format: Format, draw: Callable[["Terminal"], None]) -> None:
    text = io.StringIO()
    show(result, format, draw, text)
    # Unbuffered, so that a closed stderr cannot change the exit status now or at exit.
    with contextlib.suppress(OSError), open(2, "wb", buffering=0, closefd=False) as stderr:
        stderr.write(text.getvalue().encode(errors="backslashreplace"))


def _tell_of_hang(diagnosis: "Diagnosis", format: Format, command: str | None) -> None:
    """Print the diagnosis of a job that has hung, and run the --on-hang command if there is one."""
    from nccl_prof.launch.hooks import run_hook
    from nccl_prof.reporters.findings import show_finding, show_last_calls

    def draw(terminal: "Terminal") -> None:
        then = "The job is left running." if command is None else "The --on-hang command will run."
        terminal.line(f"nccl-prof: progress has stopped. {then}", "yellow")
        for finding in diagnosis.findings:
            show_finding(terminal, finding)
        show_last_calls(terminal, diagnosis.last_calls)
        for gap in diagnosis.unchecked:
            terminal.paragraph(gap, "dim")

    _print_to_stderr(diagnosis, format, draw)
    if command is not None:
        text = io.StringIO()
        show(diagnosis, Format.JSON, draw, text)
        if problem := run_hook(command, text.getvalue()):
            warning = f"nccl-prof: warning: the --on-hang command {problem}."
            _print_to_stderr(None, Format.TABLE, lambda terminal: terminal.line(warning, "yellow"))


def _show_finished(terminal: "Terminal", finished: "RunResult") -> None:
    if finished.tape:
        terminal.line(f"Tape: {finished.tape}")
    if finished.summary is None:
        terminal.line(f"nccl-prof: {finished.problem}", "yellow")
        return
    from nccl_prof.reporters.latency import show_summary

    show_summary(terminal, finished.summary, finished.trace)
