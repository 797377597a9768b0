"""Takes the Python and native stacks of this host's ranks with py-spy, when the job seems hung.

Inside a launcher, each rank has its own `nccl-prof run` process. The one that watches for hangs
writes a request file into the trace's folder. All the others poll for that file, and the first to
see it on each host takes the stacks of the whole host.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from nccl_base.drafts import atomic_write
from nccl_base.libraries import plugin_path
from nccl_prof.launch import nccl_library
from nccl_prof.launch.launchers import RANK_VARIABLES, find_rank_info
from nccl_prof.launch.processes import Watch, process_tree, stat_fields, traced_pids
from nccl_prof.reader.call_sites import Frame
from nccl_prof.reader.process_records import ProcessRecords, Stack, write_records

_REQUEST = "stacks-wanted"  # The request file's name.
_POLL_SECONDS = 1.0
_PY_SPY_TIMEOUT_SECONDS = 20
_MAX_PARALLEL_DUMPS = 8
# Of each process, only this many threads are stored, and this many innermost frames of each.
_MAX_THREADS, _MAX_FRAMES = 32, 128
NO_PY_SPY = "py-spy is not installed. Install it with `pip install py-spy`."
PTRACE_DENIED = (
    "py-spy may not attach to it. Allow that with `sysctl kernel.yama.ptrace_scope=0`, or in a "
    "container with the capability SYS_PTRACE."
)


class _SpyFrame(BaseModel):
    name: str
    filename: str
    line: int


class _SpyThread(BaseModel):
    """Holds the fields that we use of a thread in the output of `py-spy dump --json`."""

    os_thread_id: int | None = None
    thread_name: str | None = None
    frames: list[_SpyFrame]


_THREADS = TypeAdapter(list[_SpyThread])


def _py_spy() -> str | None:
    # pip installs it beside this Python, which need not be on PATH.
    return shutil.which("py-spy") or shutil.which("py-spy", path=Path(sys.executable).parent)


def _read_proc(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def _environment(pid: int) -> dict[str, str]:
    pairs = (each.partition("=") for each in _read_proc(pid, "environ").split("\0") if each)
    return {name: value for name, _, value in pairs}


def _launcher_rank(pid: int) -> int | None:
    info = find_rank_info(_environment(pid))
    return None if info is None else info.rank


def _is_launcher(pid: int) -> bool:
    """Tell whether a process gives ranks to others, as torchrun does when srun has started it."""
    own, *others = [_environment(each) for each in process_tree(pid)]
    return any(
        each.get(name, own.get(name)) != own.get(name) for each in others for name in RANK_VARIABLES
    )


def _dump(program: str, pid: int, mode: str) -> list[list[Frame]] | str:
    """Return each thread's frames with the main thread's first, or else why there are none."""
    command = [program, "dump", "--pid", str(pid), "--json", "--full-filenames", mode]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PY_SPY_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"py-spy failed: {error}"
    if result.returncode != 0:
        stderr = result.stderr.decode(errors="replace").strip()
        is_denied = "permission denied" in stderr.lower() or "not permitted" in stderr.lower()
        return (
            PTRACE_DENIED
            if is_denied
            else f"py-spy failed: {stderr.partition(chr(10))[0][:200].rstrip('.')}."
        )
    try:
        threads = _THREADS.validate_json(result.stdout)
    except ValidationError:
        return "py-spy printed something that is not a stack."
    threads.sort(key=lambda each: (each.os_thread_id != pid, each.thread_name != "MainThread"))
    return [
        [Frame(each.name, each.filename, each.line) for each in thread.frames[:_MAX_FRAMES]]
        for thread in threads[:_MAX_THREADS]
    ]


def take_stack(pid: int) -> Stack:
    """Take one process's stack. That pauses it for a moment, unless it is stopped already."""
    is_stopped, program = stat_fields(pid)[:1] == ["T"], _py_spy()
    found: list[list[Frame]] | str = NO_PY_SPY
    if program is not None and not is_stopped:
        found = _dump(program, pid, "--native")
    # Native frames cannot be had on every platform, nor without attaching to the process.
    if program is not None and isinstance(found, str):
        found = _dump(program, pid, "--nonblocking")
    stack = Stack(pid=pid, rank=_launcher_rank(pid), unix_ns=time.time_ns(), is_stopped=is_stopped)
    return stack.model_copy(update={"problem" if isinstance(found, str) else "threads": found})


class StackTaker(Watch):
    """Takes this host's stacks. As a thread, it does so whenever another `run` asks."""

    def __init__(self, trace: Path, job_processes: Callable[[], list[int]]) -> None:
        super().__init__()
        self._trace, self._job_processes = trace, job_processes
        self._lock, self._answered_request = threading.Lock(), self._latest_request()

    def _ranks(self) -> list[int]:
        """Return the pids of the processes that write the trace, or that may yet do so."""
        # A file may be an old one whose process id has been reused, so the plugin must be loaded.
        pids = {p for p in traced_pids(self._trace) if plugin_path().name in _read_proc(p, "maps")}
        seen_ranks = set(map(_launcher_rank, pids)) | {None}
        # A rank's own helpers, such as its data loaders, inherit its rank and come after it.
        for pid in self._job_processes():
            if (rank := _launcher_rank(pid)) in seen_ranks:
                continue
            if nccl_library.is_loaded_in(pid) and not _is_launcher(pid):
                pids.add(pid)
                seen_ranks.add(rank)
        return sorted(pids)

    def take(self) -> list[Stack]:
        """Take the stacks, and store them if the trace's folder allows."""
        with ThreadPoolExecutor(_MAX_PARALLEL_DUMPS) as pool:
            stacks = list(pool.map(take_stack, self._ranks()))
        if stacks:
            with contextlib.suppress(OSError):
                records = ProcessRecords(host=socket.gethostname(), stacks=stacks)
                write_records(records, self._trace, "stacks")
        return stacks

    def _latest_request(self) -> int | None:
        """Return the time of the latest request, by the clock of the folder's file system."""
        try:
            return (self._trace / _REQUEST).lstat().st_mtime_ns
        except OSError:
            return None

    def _claim(self, request: int | None) -> bool:
        """Claim a request for this host. Return False if another process here already has."""
        self._answered_request, self._claim_socket = request, socket.socket(socket.AF_UNIX)
        # The socket is a lock, since only one process can bind its address. An abstract address
        # belongs to one host, leaves no file, and is freed when we end.
        with contextlib.suppress(OSError):
            self._claim_socket.bind(
                f"\0nccl-prof-stacks-{os.getuid()}-{socket.gethostname()[:48]}-{request}"
            )
            return True
        return False

    def ask_other_hosts(self) -> None:
        """Write a request for stacks, and claim it here. The caller takes this host's stacks."""
        with self._lock, contextlib.suppress(OSError):
            with atomic_write(self._trace / _REQUEST) as draft:
                draft.touch()
            self._claim(self._latest_request())

    def run(self) -> None:
        while not self.ended.wait(_POLL_SECONDS):
            with self._lock:
                is_ours = (
                    request := self._latest_request()
                ) != self._answered_request and self._claim(request)
            if is_ours:
                self.take()
