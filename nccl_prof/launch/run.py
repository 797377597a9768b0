"""Runs a real job with the plugin loaded, and summarises its trace.

`nccl-prof run` may be around the job's launcher (`nccl-prof run -- mpirun app`), or inside it
(`mpirun nccl-prof run -- app`). Inside, each rank runs its own copy of this code, and `rank_info`
is not None. The *leader* is the copy that looks for hangs and summarises the job: rank 0's, or the
only one.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nccl_base.display import displayable
from nccl_base.errors import Error
from nccl_base.libraries import plugin_path
from nccl_base.plugin_settings import configured_folder, fill_placeholders, is_disabled
from nccl_base.units import parse_ns
from nccl_prof import _format
from nccl_prof.launch import nccl_library, taping
from nccl_prof.launch.exits import ExitWatch
from nccl_prof.launch.launchers import RankInfo, find_rank_info, forward
from nccl_prof.launch.processes import Watch, warn
from nccl_prof.launch.supervisor import signals_blocked, supervise

if TYPE_CHECKING:
    from nccl_prof.analysis.latency import Summary
    from nccl_prof.diagnosis.findings import Diagnosis

# The summary reads this much: about three million channel records, which take a second or two.
SUMMARY_BUDGET_BYTES = 20 << 20
# Inside a launcher, rank 0 gives the others this long to finish before it sums up.
_WAIT_FOR_OTHER_RANKS_SECONDS = 2.0
_LOOK_FOR_NCCL_SECONDS = 600  # After this long, stop searching the job's processes for NCCL.
_MIN_HANG_TIMEOUT_NS = 10**9  # A shorter one could fall between two of the plugin's heartbeats.
_FULL_DISK_BYTES = 1 << 20  # With less free space than this, a disk counts as full.
# The exit statuses that a shell gives for a command that it cannot start.
_STATUS_NOT_FOUND = 127
_STATUS_NOT_EXECUTABLE = 126


@displayable
@dataclass(frozen=True)
class RunResult:
    """The result of `run`."""

    exit_status: int
    trace: Path
    summary: Summary | None  # Inside a launcher, only rank 0 has one.
    problem: str | None  # Why there is no summary, or why the command did not start.
    tape: Path | None = None


def choose_folder(output: str | os.PathLike[str] | None, rank_info: RankInfo | None) -> Path:
    """Choose the trace's folder. Inside a launcher, all ranks must choose the same one."""
    if output:
        return fill_placeholders(output)
    if folder := configured_folder():
        return folder
    if rank_info is None:
        return Path(f"nccl-prof-{os.getpid()}")
    return Path(f"nccl-prof-{rank_info.job or 'trace'}")


def plugin_environment(trace: Path, rank_info: RankInfo | None) -> dict[str, str]:
    """Return the environment variables that make NCCL load the plugin and write to `trace`."""
    plugin = str(plugin_path())
    other = os.environ.get("NCCL_PROFILER_PLUGIN", "")
    # NCCL expands "prof" to our library's name. "none" and "" name no plugin.
    is_ours = Path(other).name in (Path(plugin).name, "prof", "none", "")
    if not is_ours and (rank_info is None or rank_info.rank == 0):
        warn(
            f"NCCL_PROFILER_PLUGIN was {other}. NCCL loads one profiler, so that one will not run."
        )
    run_id = (
        uuid.uuid4().hex if rank_info is None else os.environ.get("NCCL_PROF_RUN") or rank_info.job
    )
    settings = {"NCCL_PROFILER_PLUGIN": plugin, "NCCL_PROF_DIR": str(trace.absolute())}
    if run_id:
        settings["NCCL_PROF_RUN"] = run_id
    return settings


def _gpu_settings(metrics: bool | str | Sequence[str], pc_sampling: bool) -> dict[str, str]:
    """Return the variables for GPU sampling, from the arguments and the user's environment."""
    if isinstance(metrics, bool):
        metric_list = "default" if metrics else os.environ.get("NCCL_PROF_GPU_METRICS", "")
    else:
        metric_list = metrics if isinstance(metrics, str) else ",".join(metrics)
        if not metric_list:
            raise Error("the list of GPU metrics is empty.")
    # This setting is 0 for off, 1 for the default interval, or else an interval.
    pc_setting = os.environ.get("NCCL_PROF_PC_SAMPLING", "").strip().lstrip("0")
    if pc_sampling and not pc_setting:
        pc_setting = "1"
    if metric_list and pc_setting:
        raise Error(
            "GPU metrics and PC sampling cannot be collected at once. Run the job once with each."
        )
    settings = {"NCCL_PROF_GPU_METRICS": metric_list, "NCCL_PROF_PC_SAMPLING": pc_setting}
    return {name: value for name, value in settings.items() if value}


def _prepare_folder(trace: Path) -> str | None:
    """Create the trace's folder, and return a message if it cannot be written to.

    That does not stop the job, since its other hosts may be able to write there.
    """
    try:
        trace.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        return f"cannot write to {trace}: {error.strerror}."
    return None if os.access(trace, os.W_OK) else f"cannot write to {trace}: Permission denied."


def _trace_files(trace: Path) -> set[Path]:
    try:
        return set(trace.glob(f"*{_format.SUFFIX}"))
    except OSError:
        return set()


class _NcclWatch:
    """Notes which NCCL the job loads, to explain a trace that stays empty."""

    def __init__(self) -> None:
        self.library: Path | None = None
        self._began = self._next_look = time.monotonic()

    def __call__(self, pid: int) -> None:
        now = time.monotonic()
        if not self.library and self._next_look <= now < self._began + _LOOK_FOR_NCCL_SECONDS:
            # Look less often as time passes.
            self._next_look = now + (now - self._began) / 4
            self.library = nccl_library.loaded_by(pid)


def _why_nothing_was_recorded(trace: Path, library: Path | None, status: int) -> str:
    if is_disabled():
        return "NCCL_PROF_DISABLE=1 turns the plugin off. Unset it to profile the job."
    if not trace.exists():
        return f"{trace} was removed while the job ran."
    if shutil.disk_usage(trace).free < _FULL_DISK_BYTES:
        return f"the disk that holds {trace} is full."
    version = library and nccl_library.version_of(library)
    if version and version < nccl_library.FIRST_WITH_PLUGINS:
        return (
            f"NCCL {nccl_library.format_version(version)} was loaded, "
            "and profiler plugins need 2.23 or later."
        )
    failed = f"The command failed, with status {status}. " if status else ""
    if library:
        return (
            f"{library.name} was loaded, but it never called the plugin. {failed}Either no "
            "communicator was made, or NCCL_PROFILER_PLUGIN was changed or its file is hidden from "
            "the job. NCCL_DEBUG=INFO shows what NCCL tried."
        )
    return (
        f"NCCL never loaded the plugin. {failed}No process on this host was seen to use NCCL 2.23 "
        "or later. Ranks on other hosts or in containers need the plugin and the trace's folder at "
        "the same paths. `nccl-prof doctor` checks the set-up."
    )


def summarise(trace: Path, run_id: str | None, rank_info: RankInfo | None) -> Summary:
    """Summarise a run within seconds. Of a large trace, only the end is read."""
    from nccl_prof.reader.selection import Selection
    from nccl_prof.trace import Trace

    deadline = time.monotonic() + (_WAIT_FOR_OTHER_RANKS_SECONDS if rank_info else 0)
    # A process keeps a reserve file (space set aside for a full disk) while it has a communicator
    # open. So such a file shows that a rank is still running.
    while time.monotonic() < deadline and any(trace.glob(f"*.reserve*{_format.SUFFIX}")):
        time.sleep(0.1)
    with Trace(trace, Selection(budget_bytes=SUMMARY_BUDGET_BYTES, run_id=run_id)) as opened:
        return opened._summary()


def _warn_of_hang(diagnosis: Diagnosis) -> None:
    warn(" ".join(finding.summary for finding in diagnosis.findings))


class _Observer:
    """Watches the job's processes on this host. Only the leader looks for a hang and for NCCL."""

    def __init__(self, trace: Path, is_leader: bool) -> None:
        self.nccl, self._exits = _NcclWatch(), ExitWatch(trace)
        self._trace, self._is_leader = trace, is_leader
        self._threads: list[Watch] = [self._exits]

    def watch_for_hangs(
        self, run_id: str | None, timeout_ns: int, on_hang: Callable[[Diagnosis], None]
    ) -> None:
        # Threads that libraries start as they are imported must leave the job's signals alone too.
        with signals_blocked():
            from nccl_prof.launch.hang_watch import HangWatch
            from nccl_prof.launch.stacks import StackTaker

        taker = StackTaker(self._trace, self._exits.local_processes)
        self._threads.append(taker)
        if self._is_leader:
            self._threads.append(HangWatch(self._trace, run_id, timeout_ns, taker, on_hang))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with signals_blocked():  # The threads must leave the job's signals to the supervisor.
            for thread in self._threads:
                thread.start()
        try:
            yield
        finally:
            for thread in self._threads:
                thread.finish()

    def tick(self, pid: int) -> None:
        self._exits.job_pid = pid
        if self._is_leader:
            self.nccl(pid)

    def signalled(self, number: int) -> None:
        self._exits.signalled(number)

    def ended(self, pid: int, wait_status: int) -> None:
        self._exits.add(pid, wait_status)


def _parse_hang_timeout(hang_timeout: str | float | None) -> int | None:
    if hang_timeout is None:
        return None
    timeout_ns = parse_ns(hang_timeout)
    if timeout_ns < _MIN_HANG_TIMEOUT_NS:
        raise Error(
            f"a hang timeout of {hang_timeout} is shorter than the plugin's heartbeat. "
            "Give 1s or more."
        )
    return timeout_ns


def run(
    command: Sequence[str],
    output: str | os.PathLike[str] | None = None,
    *,
    tape: str | os.PathLike[str] | None = None,
    hang_timeout: str | float | None = None,
    on_hang: Callable[[Diagnosis], None] = _warn_of_hang,
    gpu_metrics: bool | str | Sequence[str] = False,
    pc_sampling: bool = False,
) -> RunResult:
    """Run a command with the plugin loaded, around its launcher or inside it.

    If its progress stops for `hang_timeout`, the ranks' stacks are taken, and `on_hang` is called
    once on another thread. `gpu_metrics` is a list of metrics, or True for the default list.

    `tape` names a folder for a tape, which is a log of every call that NCCL makes to the plugin.
    """
    if isinstance(command, str) or not command or not command[0]:
        raise Error("name a command and its arguments, as in: nccl-prof run -- python train.py")
    timeout_ns = _parse_hang_timeout(hang_timeout)
    rank_info = find_rank_info(os.environ)
    is_leader = rank_info is None or rank_info.rank == 0
    trace = choose_folder(output, rank_info)
    environment = {**os.environ, **plugin_environment(trace, rank_info)}
    environment |= _gpu_settings(gpu_metrics, pc_sampling)
    tape_folder = None if tape is None else Path(tape)
    if tape_folder:
        environment |= taping.prepare(tape_folder, is_alone=rank_info is None)
    is_new = not os.path.lexists(trace)
    unwritable = _prepare_folder(trace)
    earlier_files = _trace_files(trace)

    our_variables = [name for name in environment if name.startswith("NCCL_PROF")]
    observer = _Observer(trace, is_leader)
    if timeout_ns is not None:
        observer.watch_for_hangs(environment.get("NCCL_PROF_RUN"), timeout_ns, on_hang)
    summary = problem = None
    try:
        full_command = forward(list(command), environment, our_variables, warn)
        with observer.running():
            status = supervise(full_command, environment, observer)
    except OSError as error:
        status = (
            _STATUS_NOT_FOUND if isinstance(error, FileNotFoundError) else _STATUS_NOT_EXECUTABLE
        )
        problem = f"cannot run {command[0]}: {error.strerror}."

    try:
        has_new_files = bool(_trace_files(trace) - earlier_files)
        # Inside a launcher, this job's other ranks may have written before we first looked.
        others_wrote_first = bool(rank_info and earlier_files and observer.nccl.library)
        if is_leader and (has_new_files or others_wrote_first):
            summary = summarise(trace, environment.get("NCCL_PROF_RUN"), rank_info)
        elif is_leader and not problem:
            reason = unwritable or _why_nothing_was_recorded(trace, observer.nccl.library, status)
            problem = f"nothing was recorded: {reason}"
    except Exception as error:  # Whatever goes wrong here, the job's exit status must get through.
        problem = str(error) if isinstance(error, Error) else f"there is no summary: {error!r}"

    if is_new and rank_info is None:
        with contextlib.suppress(OSError):
            trace.rmdir()  # Only if it is empty.
    has_tape = tape_folder and taping.finish(tape_folder, is_alone=rank_info is None)
    if tape_folder and is_leader and not has_tape:
        warn(f"there is no tape in {tape_folder}: NCCL never loaded the recorder.")
    return RunResult(status, trace, summary, problem, tape_folder if has_tape else None)
