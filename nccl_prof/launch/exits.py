"""Records when and how a job's processes on this host end, so that the first to fail is known.

The ranks are children of a launcher such as torchrun, so we cannot call `waitpid` for them. Instead
we hold a pidfd (a file descriptor for a process) for each. Linux makes it readable as soon as the
process ends, and shows the exit status in /proc until the parent has collected it. From Linux 6.15
on, the pidfd keeps the status after that too.
"""

import contextlib
import fcntl
import os
import select
import signal
import socket
import struct
import threading
import time
import uuid
from pathlib import Path

from nccl_base.signals import CANCELLING_SIGNALS
from nccl_prof.launch.processes import Watch, process_tree, stat_fields, traced_pids

# How often to search for new processes, and how long to wait for the last ones of a failed job.
_SCAN_SECONDS, _LAST_EXITS_SECONDS = 1.0, 0.3
_POLL_MILLISECONDS = 50
# Signals that come within this time of a cancelling signal are part of the same cancellation.
_SAME_CANCELLATION_NS = 60 * 10**9
# These limit the open pidfds, and the exits that are kept in memory. The oldest exits are dropped.
_MAX_WATCHED, _MAX_REMEMBERED = 256, 4096
# These are indexes into the result of `stat_fields`.
_STATE, _EXIT_CODE = 0, 49
# These come from linux/pidfd.h. Of `struct pidfd_info`, only the mask and the exit code are read.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_PIDFD_INFO = struct.Struct("=Q52xi")


def _wait_status(pid: int, pidfd: int) -> int | None:
    """Return the wait status of a process that has ended, or None if it can no longer be known."""
    fields = stat_fields(pid)
    if len(fields) > _EXIT_CODE and fields[_STATE] == "Z":
        return int(fields[_EXIT_CODE])
    try:
        answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
    except OSError:
        return None
    mask, status = _PIDFD_INFO.unpack(answer)
    return status if mask & _PIDFD_INFO_EXIT else None


class ExitWatch(Watch):
    """A thread that notes the exits of the job's processes.

    It writes them into the trace's folder only if a process failed or the job was cancelled.
    """

    def __init__(self, trace: Path) -> None:
        super().__init__()
        self.job_pid: int | None = None  # The caller sets this once the job has started.
        # Our file gets a random name, since process ids repeat when a container is restarted.
        self._name = uuid.uuid4().hex[:12]
        self._trace, self._lock = trace, threading.Lock()
        self._watched: dict[int, int] = {}  # This maps a pidfd to its process.
        self._exits: dict[int, tuple[int, int | None]] = {}  # By pid: Unix time, wait status.
        self._cancelled_unix_ns: int | None = None
        self._has_news = False  # Something has gone wrong since the last save.

    def local_processes(self) -> list[int]:
        return [] if self.job_pid is None else list(process_tree(self.job_pid))

    def signalled(self, number: int) -> None:
        """Note a signal that cancels the job, unless it is ignored or only repeats the last."""
        is_new = time.time_ns() - (self._cancelled_unix_ns or 0) > _SAME_CANCELLATION_NS
        if number in CANCELLING_SIGNALS and signal.getsignal(number) != signal.SIG_IGN and is_new:
            self._cancelled_unix_ns, self._has_news = time.time_ns(), True

    def add(self, pid: int, wait_status: int | None) -> None:
        """Record that a process has ended. A second report keeps the time of the first."""
        with self._lock:
            unix_ns, known = self._exits.pop(pid, (time.time_ns(), None))
            self._exits[pid] = unix_ns, known if wait_status is None else wait_status
            self._has_news |= bool(wait_status)
            if len(self._exits) > _MAX_REMEMBERED:
                del self._exits[next(iter(self._exits))]

    def run(self) -> None:
        poller, next_scan = select.poll(), 0.0
        while not self.ended.is_set():
            if self.job_pid is not None and time.monotonic() >= next_scan:
                self._watch_new_processes(poller)
                next_scan = time.monotonic() + _SCAN_SECONDS
                if self._has_news:
                    self._save()
            self._collect(poller, _POLL_MILLISECONDS)
        # Ranks that were ended together with their launcher may take a moment longer.
        deadline = time.monotonic() + (_LAST_EXITS_SECONDS if self._has_news else 0)
        self._collect(poller, 0)
        while self._watched and time.monotonic() < deadline:
            self._collect(poller, _POLL_MILLISECONDS)
        for descriptor in self._watched:
            os.close(descriptor)
        self._save()

    def _watch_new_processes(self, poller: "select.poll") -> None:
        known = set(self._watched.values())
        for pid in self.local_processes():
            is_new = pid not in known and stat_fields(pid)[:1] not in ([], ["Z"])
            if is_new and len(self._watched) < _MAX_WATCHED:
                # It may have just ended, and Linux before 5.3 has no such call.
                with contextlib.suppress(OSError, AttributeError):
                    self._watched[descriptor := os.pidfd_open(pid)] = pid
                    poller.register(descriptor, select.POLLIN)

    def _collect(self, poller: "select.poll", milliseconds: int) -> None:
        """Wait up to `milliseconds` for watched processes to end, and record those that do."""
        for descriptor, _ in poller.poll(milliseconds):
            pid = self._watched.pop(descriptor)
            self.add(pid, _wait_status(pid, descriptor))
            poller.unregister(descriptor)
            os.close(descriptor)

    def _save(self) -> None:
        """Write the exits of the traced processes, if something went wrong."""
        with self._lock:
            ends, self._has_news = dict(self._exits), False
        if self._cancelled_unix_ns is None and not any(status for _, status in ends.values()):
            return
        # The job's own exit status matters more than this record.
        with contextlib.suppress(OSError):
            if not (pids := traced_pids(self._trace)) and self._cancelled_unix_ns is None:
                return
            from nccl_prof.reader.process_records import Exit, ProcessRecords, write_records

            exits = []
            for pid in sorted(pids & ends.keys()):
                unix_ns, wait_status = ends[pid]
                code = None if wait_status is None else os.waitstatus_to_exitcode(wait_status)
                how = {} if code is None else {"signal": -code} if code < 0 else {"status": code}
                exits.append(Exit(pid=pid, unix_ns=unix_ns, **how))
            if exits or any(self._trace.iterdir()):
                records = ProcessRecords(
                    host=socket.gethostname(),
                    exits=exits,
                    cancelled_unix_ns=self._cancelled_unix_ns,
                )
                write_records(records, self._trace, f"exits-{self._name}")
