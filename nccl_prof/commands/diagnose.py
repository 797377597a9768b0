"""The command `diagnose`.

The *gate* is the check that --fail-on asks for. It makes the command exit with status 1, as for CI.
"""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Exit, Option

import nccl_prof
from nccl_prof.commands.options import (
    Format,
    FormatOption,
    LastOption,
    LimitOption,
    MemoryLimitOption,
    MpiOption,
    NameOption,
    NoCacheOption,
    RegionOption,
    RunOption,
    SinceOption,
    StepOption,
    TraceArgument,
    UntilOption,
    fail_gate,
    prepare_to_read,
    read_trace,
    show,
)
from nccl_prof.commands.past import show_from_summaries

if TYPE_CHECKING:
    from nccl_prof.diagnosis.findings import Diagnosis


def _parse_kinds(words: list[str], known: tuple[str, ...]) -> set[str]:
    """Return the kinds of finding that the values of --fail-on name. "any" means all of them."""
    kinds = {kind.strip().lower().replace("-", "_") for word in words for kind in word.split(",")}
    if unknown := kinds - {*known, "any"}:
        raise nccl_prof.Error(
            f"--fail-on takes {', '.join(known)} or any, and not {min(unknown)!r}."
        )
    return set(known) if "any" in kinds else kinds


def _fail(trace: "nccl_prof.Trace", why: str) -> NoReturn:
    """Exit with status 1. Under MPI, only the first rank says why."""
    if trace._is_first_rank:
        fail_gate(why)
    raise Exit(1)


def _apply_gate(result: "Diagnosis", gated: set[str], fail: Callable[[str], NoReturn]) -> None:
    """Exit with 1 if a kind in `gated` was found. Call `fail` if one could not be checked."""
    from nccl_prof.diagnosis.findings import unchecked_kinds
    from nccl_prof.diagnosis.registry import KINDS

    if any(finding.kind in gated for finding in result.findings):
        raise Exit(1)
    # A gate on every kind asks only for whatever can be checked.
    if gated == set(KINDS) and result.checked:
        return
    for kind, reason in unchecked_kinds(result).items():
        if kind in gated:
            fail(f"it could not be checked. {reason}")


def diagnose(
    trace: TraceArgument,
    fail_on: Annotated[
        list[str] | None,
        Option(
            metavar="KIND",
            help="Exit with 1 on a finding of this kind, such as hang, straggler or any.",
        ),
    ] = None,
    hang_timeout: Annotated[
        str | None,
        Option(
            metavar="TIME", help="Treat a wait this long as a hang. By default it is estimated."
        ),
    ] = None,
    step: StepOption = None,
    region: RegionOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    last: LastOption = None,
    run: RunOption = None,
    name: NameOption = None,
    memory_limit: MemoryLimitOption = None,
    no_cache: NoCacheOption = False,
    mpi: MpiOption = False,
    limit: LimitOption = 10,
    format: FormatOption = Format.TABLE,
) -> None:
    """Name the rank, channel or link that is slow or hung, and what it cost."""
    from nccl_prof.diagnosis.registry import KINDS
    from nccl_prof.hang_at_end import hang_at_end
    from nccl_prof.reader.files import has_only_summaries
    from nccl_prof.reporters.findings import show_diagnosis
    from nccl_prof.reporters.latency import show_findings

    gated = _parse_kinds(fail_on or [], KINDS)
    is_unfiltered = not (step or region or since or until or last or mpi)
    if has_only_summaries(Path(trace)):
        past = show_from_summaries(trace, run, not is_unfiltered, limit, format, is_report=False)
        _apply_gate(past, gated, fail_gate)
        return
    # A large trace that ends in a hang can be diagnosed from its end alone. That checks for nothing
    # else, so it is not tried if --fail-on asks for particular other kinds.
    if is_unfiltered and (gated <= {"hang"} or gated == set(KINDS)):
        reading = prepare_to_read(name, memory_limit)
        gc.disable()  # Nearly all of the many objects that this makes stay alive until it ends.
        stopped = hang_at_end(Path(trace), run, hang_timeout, reading["names"] or {})
        if stopped is not None:
            show(stopped, format, lambda terminal: show_diagnosis(terminal, stopped, limit))
            raise Exit(1 if gated else 0)
        gc.enable()
    opened = read_trace(
        trace,
        last=last,
        run=run,
        name=name,
        memory_limit=memory_limit,
        mpi=mpi,
        since=since,
        until=until,
    )
    steps = ",".join(step) if step else None
    try:
        result = opened.diagnose(
            hang_timeout=hang_timeout, step=steps, region=region, since=since, until=until
        )
    except nccl_prof.Error as error:
        if gated and opened.overview.n_ops == 0:
            _fail(opened, str(error))
        raise
    show(result, format, lambda terminal: show_findings(terminal, opened.overview, result, limit))
    _apply_gate(result, gated, lambda why: _fail(opened, why))
