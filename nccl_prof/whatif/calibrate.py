"""Fits a machine to nccl-tests logs and traces, and saves it.

A *machine* is the cost model's description of one cluster.
"""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from nccl_base.display import displayable
from nccl_base.drafts import atomic_write
from nccl_base.errors import Error
from nccl_base.trace_folders import holds_a_run, is_trace
from nccl_base.units import counted
from nccl_prof.whatif.simulate import holds_logs
from nccl_sim.model.calibrate import FitError, fit_errors, fit_machine
from nccl_sim.model.cost import Parameters
from nccl_sim.model.machine import as_toml, load_machine
from nccl_sim.model.nccl_tests import Log, Measurement, NoResultsError, read_log
from nccl_sim.model.slow_hosts import find_slow_hosts

_Path = str | os.PathLike[str]
_MAX_LISTED = 5
_MAX_NOTES_IN_ERROR = 3


@displayable
@dataclass(frozen=True)
class CalibrationResult:
    """The result of `calibrate`: where the machine was saved, and how well it fits."""

    machine: Path
    median_error: float  # Both errors are shares of the measured time.
    worst_error: float
    n_measurements: int
    rows: list[FitError]
    nvls: bool
    parameters: dict[str, float]
    notes: list[str]


def _read_trace(path: Path, last: str | float | None) -> Log:
    """Take measurements from a trace, in the form that a log of nccl-tests gives."""
    from nccl_prof.trace import open_trace
    from nccl_sim.engine.recording import measurements

    with open_trace(path, last=last) as trace:
        taken = trace._recording(with_stand_ins=False)
    return Log(measurements(taken.recording), set(taken.recording.gpu_names), taken.notes)


def _is_profile(path: Path) -> bool:
    """Tell a trace, or another profiler's logs, from the output of nccl-tests."""
    return holds_logs(path) or (holds_a_run(path) if path.is_dir() else is_trace(path))


def _log_files(path: Path, output: Path) -> list[Path]:
    """List the files that may be logs of nccl-tests. A log may have any name."""
    if not path.is_dir():
        path.stat()  # A name with a typing mistake is an error, and not a log to leave out.
        return [path]
    files = [
        file
        for file in sorted(path.iterdir())
        if file.is_file() and not file.name.startswith(".") and file.resolve() != output.resolve()
    ]
    if not files:
        raise Error(f"{path} holds neither a trace nor a log of nccl-tests.")
    return files


def _name_some(names: Sequence[object]) -> str:
    """List the first few names for a message, and say how many more there are."""
    more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(str, names[:_MAX_LISTED])) + more


def _read_all(paths: list[Path], output: Path, last: str | float | None) -> Log:
    """Read every input. A bad log becomes a note, unless it is the only input."""
    logs: list[Log] = []
    failures: dict[Path, Error] = {}
    for path in paths:
        try:
            files = [] if _is_profile(path) else _log_files(path, output)
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}.") from None
        if not files:
            logs.append(_read_trace(path, last))
        for file in files:
            try:
                logs.append(read_log(file))
            except Error as error:
                failures[file] = error
    if not logs and len(failures) == 1:
        raise next(iter(failures.values()))
    empty = [file for file, error in failures.items() if isinstance(error, NoResultsError)]
    notes = [f"Left out a file: {error}" for file, error in failures.items() if file not in empty]
    if empty:
        notes.append(
            f"Left out {counted(len(empty), 'file')} with no results of nccl-tests, as after a "
            f"run that failed: {_name_some(empty)}."
        )
    return Log(
        [row for log in logs for row in log.measurements],
        {name for log in logs for name in log.gpu_names if name},
        notes + [note for log in logs for note in log.notes],
    )


def _without_slow_hosts(rows: list[Measurement]) -> tuple[list[Measurement], list[str]]:
    """Leave out the runs on slow hosts. Return the other measurements, and notes."""
    slow_hosts, slow_runs = find_slow_hosts(rows)
    notes = [
        f"Every run with {_name_some(sorted(slow.hosts))} has at most "
        f"{slow.bandwidth_share:.0%} of the bandwidth that other hosts reach. Check "
        f"{'that host' if len(slow.hosts) == 1 else 'those hosts'}. "
        "These runs were left out of the fit."
        for slow in slow_hosts
    ]
    if slow_runs:
        worst = slow_runs[0]
        notes.append(
            f"Some hosts are slow only together ({counted(len(slow_runs), 'set')} of hosts). The "
            f"slowest set is {_name_some(sorted(worst.hosts))}, with {worst.bandwidth_share:.0%} "
            "of the usual bandwidth. Check the network between them. These runs stay in the fit."
        )
    left_out = {host for slow in slow_hosts for host in slow.hosts}
    return [row for row in rows if left_out.isdisjoint(row.hosts)], notes


def _check_output(output: Path) -> None:
    """Refuse to overwrite anything but a machine file, as `calibrate -o *.log` would."""
    if output.is_dir():
        raise Error(f"{output} is a folder. Name a file, such as {output / 'machine.toml'}.")
    if output.is_file() and output.stat().st_size > 0:
        try:
            load_machine(str(output.absolute()))
        except Error:
            raise Error(
                f"{output} exists and is not a machine file. Name another output."
            ) from None


def _save(text: str, output: Path) -> None:
    try:
        if output.exists() and not output.is_file():
            return  # A device such as /dev/null must not be replaced.
        with atomic_write(output) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise Error(f"cannot write {output}: {error.strerror}.") from None


def calibrate(
    logs: Sequence[_Path] | _Path, output: _Path, *, last: str | float | None = None
) -> CalibrationResult:
    """Fit a machine to measurements, and save it as `output`.

    Each of `logs` is a file of nccl-tests' output, a folder of such files, or a trace.
    """
    paths = [Path(logs)] if isinstance(logs, str | os.PathLike) else [Path(log) for log in logs]
    target = Path(output)
    _check_output(target)
    read = _read_all(paths, target, last)
    rows, gpu_names, notes = read.measurements, read.gpu_names, read.notes
    if not rows:
        raise Error(" ".join(["there is nothing to fit.", *notes[:_MAX_NOTES_IN_ERROR]]))
    if len(gpu_names) > 1:
        notes.append(
            f"A machine has one kind of GPU, and these have {', '.join(sorted(gpu_names))}."
        )
    else:
        rows, host_notes = _without_slow_hosts(rows)
        notes = host_notes + notes
    machine = fit_machine(str(target), rows, gpu_names)
    parameters = asdict(machine.parameters)
    defaults = asdict(Parameters())
    if unfitted := [name for name, value in defaults.items() if parameters[name] == value]:
        notes.append(
            "The logs say nothing about these parameters, so they keep their default values: "
            f"{', '.join(unfitted)}."
        )
    overall, by_case = fit_errors(machine, rows)
    comment = f"Fitted by nccl-prof calibrate, with a median error of {overall.median_error:.1%}."
    _save(as_toml(machine, comment), target)
    return CalibrationResult(
        machine=target,
        median_error=overall.median_error,
        worst_error=overall.worst_error,
        n_measurements=overall.n_measurements,
        rows=by_case,
        nvls=machine.nvls,
        parameters=parameters,
        notes=notes,
    )
