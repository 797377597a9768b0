"""Runs a trial in a child process, and says where the plugin crashed or hung.

A *tape* is a list of NCCL's calls to a profiler plugin, one to a line. A *trial* plays one tape
into the plugin. The child writes its current line to a shared file, which survives a crash.
"""

import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Literal

import numpy as np

from nccl_base.plugin_settings import ALWAYS_RECORD
from nccl_sim import _host
from nccl_sim.check.tapes import PID, Tape
from nccl_sim.check.trial import (
    EXITING,
    LINE,
    LOADING,
    PROGRESS_SHAPE,
    REPEAT,
    Mode,
    TrialResult,
    run_trial,
)
from nccl_sim.host.child import describe_status, nvidia_plugin_settings, start_child
from nccl_sim.host.guarded_heap import guarded_heap_settings
from nccl_sim.tape.player import MIN_RAW_POINTER
from nccl_sim.tape.reader import Call

# If the plugin is our own, it records every event, into the child's scratch folder.
_OUR_SETTINGS = {
    **ALWAYS_RECORD,
    "NCCL_PROF_DIR": "trace",
    "NCCL_PROF_EVENTS": "all,channels",
    "NCCL_PROF_MAX_DISK": "16MiB",
}
# A failure is reported with this much of the end of the child's output.
_TAIL_BYTES = 600
# This is added to a child's first timeout, so that a slow start of Python is not taken for a hang.
START_SECONDS = 10
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Failure:
    # "hang" is a call to the plugin that does not return. "job_hang" is NCCL hanging because of it.
    problem: Literal["crash", "hang", "job_hang"]
    message: str
    line: int | None  # The line of the tape that was being played.
    output: str  # The end of what the process printed.


def child_settings() -> dict[str, str]:
    """Return the environment variables under which a plugin is checked."""
    return nvidia_plugin_settings() | _OUR_SETTINGS


def last_output(output: IO[bytes]) -> str:
    output.seek(max(output.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    return output.read().decode(errors="replace").strip()


def _has_stopped(earlier: list[Call], handle: object) -> bool:
    """Tell whether the latest event with this handle has stopped. Handles may be used again."""
    for call in reversed(earlier):
        if call["call"] in ("start", "stop") and call["handle"] == handle:
            return bool(call["call"] == "stop")
    return False


def _is_finalized(earlier: list[Call], context: object) -> bool:
    """Tell whether the latest communicator with this context has been finalized."""
    for call in reversed(earlier):
        if call["call"] in ("init", "finalize") and call["context"] == context:
            return bool(call["call"] == "finalize")
    return False


def _describe_unusual_call(earlier: list[Call], call: Call) -> str:
    """Return a clause on what a plugin may not have expected about a call, or an empty string."""
    if call["call"] != "start":
        return ", which had stopped already" if _has_stopped(earlier, call.get("handle")) else ""
    if call.get("pid", PID) != PID or call["context"] >= MIN_RAW_POINTER:
        return " from another process"
    if call["parent"] >= MIN_RAW_POINTER:
        return " whose parent is garbage"
    if _is_finalized(earlier, call["context"]):
        return " on a finalized context"
    if not earlier[0]["mask"] & _host.EVENT_TYPES[call["type"]]:
        return ", which it did not ask for"
    return " whose parent had stopped" if _has_stopped(earlier, call["parent"]) else ""


def _describe_place(tape: Tape, line: int, repeat: int, mode: Mode) -> str:
    """Return a clause on where in a trial the plugin crashed or hung."""
    if line == LOADING:
        return "while it was loaded"
    if line == EXITING:
        return "at its unloading, or at exit"
    is_repeat = repeat > 0 and line <= len(tape.opening) + len(tape.body)
    if is_repeat and mode is Mode.THREADS:
        return "with several threads at work"
    *earlier, call = tape.calls[:line]
    what = f"{call['call']} of a {call['type']}" if "type" in call else call["call"]
    on_repeat = f", on repeat {repeat:,}" if is_repeat else ""
    return f"in the {what}{_describe_unusual_call(earlier, call)} (line {line:,}{on_repeat})"


def supervise(
    library: Path, abi: int, tape: Tape, mode: Mode, timeout_s: float
) -> TrialResult | Failure:
    """Run a trial in a child. The plugin has hung if one call, or its exit, takes `timeout_s`."""
    environment = child_settings()
    if mode is not Mode.COST:
        environment |= guarded_heap_settings()
    with tempfile.NamedTemporaryFile() as progress_file, tempfile.TemporaryFile() as output:
        progress = np.memmap(progress_file.name, np.int64, "w+", shape=PROGRESS_SHAPE)
        run = partial(run_trial, library, abi, tape, mode, Path(progress_file.name))
        with start_child(run, environment, output, run_in_scratch_folder=True) as child:
            status = _wait_while_progressing(child.process, progress, timeout_s)
            if status == 0 and child.has_returned:
                return child.result()
        line, repeat = int(progress[LINE]), int(progress[REPEAT])
        tail = last_output(output)
    what = f"No return for {timeout_s:g} s" if status is None else describe_status(status)
    message = f"{what[0].upper()}{what[1:]} {_describe_place(tape, line, repeat, mode)}."
    return Failure("hang" if status is None else "crash", message, line if line > 0 else None, tail)


def _wait_while_progressing(
    process: "subprocess.Popen[bytes]", progress: np.ndarray, timeout_s: float
) -> int | None:
    """Return the process's exit status, or None once its progress stands still for `timeout_s`."""
    last_progress = progress.tolist()
    deadline = time.monotonic() + timeout_s + START_SECONDS
    while (status := process.poll()) is None and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        if progress.tolist() != last_progress:
            last_progress = progress.tolist()
            deadline = time.monotonic() + timeout_s
    return status
