"""Runs a job as our child, with the same signals and exit status that it would have without us.

Some signals reach the job directly, and must not be passed on a second time. `witnesses.py` finds
out who else got a signal, and `relay.py` decides from that whether to pass it on.
"""

import contextlib
import errno
import os
import signal
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

from nccl_prof.launch.relay import Delivery, Relay
from nccl_prof.launch.witnesses import Witnesses

# These are the signals that people and schedulers send. The rest, such as SIGSEGV, SIGPIPE and
# SIGPROF, report something about the process that gets them.
_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGABRT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGXCPU,
    signal.SIGPWR,
    signal.SIGTSTP,
    signal.SIGCONT,
    signal.SIGURG,
    signal.SIGWINCH,
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
}
_WATCHED = _PASSED_ON | {signal.SIGCHLD}
# The longest wait for a signal. It is shorter while the relay is holding one, to pass that on in
# time.
_TICK_SECONDS = 0.2
_TICK_WHILE_HOLDING_SECONDS = 0.02


class Observer(Protocol):
    """Receives news of the job from `supervise`. Its methods must return quickly."""

    def tick(self, pid: int) -> None:
        """Do any periodic work. This is called a few times a second, with the job's pid."""

    def signalled(self, number: int) -> None:
        """Note a signal that was sent to us for the job."""

    def ended(self, pid: int, wait_status: int) -> None:
        """Note that the job has ended, with the status that `waitpid` gave."""


def _spawn(command: list[str], environment: Mapping[str, str], blocked: Iterable[int]) -> int:
    """Start the job. It inherits our descriptors, since MPI ranks reach their launcher by one."""
    restored = (signal.SIGPIPE, signal.SIGXFSZ)  # Python ignores these for itself.
    try:
        return os.posix_spawnp(
            command[0], command, environment, setsigmask=blocked, setsigdef=restored
        )
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script with no #! line, which a shell would run.
    return _spawn(["/bin/sh", "-c", 'exec "$@"', "sh", *command], environment, blocked)


def _take_pending(numbers: Iterable[int] = _PASSED_ON) -> list[int]:
    """Remove these signals from the pending ones, and return those that were there."""
    taken = []
    while received := signal.sigtimedwait(numbers, 0):
        taken.append(received.si_signo)
    return taken


@contextlib.contextmanager
def signals_blocked() -> Iterator[set[int]]:
    """Block the job's signals in this thread and in new ones. Yield the earlier signal mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    try:
        yield before
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Job:
    """The job's first process, which is our child."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.wait_status, self.is_stopped = 0, False
        self.exit_status: int | None = None  # As in a shell, death by signal N gives 128 + N.

    def poll(self) -> None:
        changed, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if changed:
            self.wait_status, self.is_stopped = status, os.WIFSTOPPED(status)
            if os.WIFEXITED(status):
                self.exit_status = os.WEXITSTATUS(status)
            elif os.WIFSIGNALED(status):
                self.exit_status = 128 + os.WTERMSIG(status)

    def shares_our_group(self) -> bool:
        """Return False if the job has moved to a process group of its own, as `timeout` does."""
        return os.getpgid(self.pid) == os.getpgrp()

    def send(self, delivery: Delivery) -> None:
        # We may not signal a job that has become another user.
        with contextlib.suppress(PermissionError):
            if delivery.to_group:
                os.killpg(os.getpgid(self.pid), delivery.number)
            else:
                os.kill(self.pid, delivery.number)


def _stop_with(job: _Job) -> None:
    """Stop this process until SIGCONT, so that the shell sees that the job is suspended."""
    # The signal is raised while it is blocked, so any SIGCONT from here on cancels it.
    signal.raise_signal(signal.SIGTSTP)
    job.poll()
    if job.is_stopped:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTSTP})
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTSTP})
    else:
        _take_pending({signal.SIGTSTP})


def _wait_for(job: _Job, witnesses: Witnesses, observer: Observer) -> int:
    """Pass on signals until the job has ended, and return its exit status."""
    relay = Relay()
    # We stop with the job only if we were asked to, as by Ctrl-Z. If a debugger or SIGSTOP stops
    # only the job, we go on watching it.
    is_asked_to_stop = False
    while job.exit_status is None:
        seconds = _TICK_WHILE_HOLDING_SECONDS if relay.is_holding else _TICK_SECONDS
        first = signal.sigtimedwait(_WATCHED, seconds)
        if first is None:
            observer.tick(job.pid)
        received = [first.si_signo] if first and first.si_signo in _PASSED_ON else []
        now = time.monotonic()
        witnessed = witnesses.report()
        received += _take_pending()
        for delivery in relay.update(now, received, witnessed, job.shares_our_group()):
            job.send(delivery)
        for number in received:
            observer.signalled(number)
            if number in (signal.SIGTSTP, signal.SIGCONT):
                is_asked_to_stop = number == signal.SIGTSTP
        job.poll()
        if is_asked_to_stop and job.is_stopped and not relay.is_holding:
            is_asked_to_stop = False
            _stop_with(job)
    observer.ended(job.pid, job.wait_status)
    return job.exit_status


def supervise(command: list[str], environment: Mapping[str, str], observer: Observer) -> int:
    """Run the job, and return its exit status as a shell would.

    Raises OSError if the job cannot be started.
    """
    with signals_blocked() as original_mask:
        try:
            with contextlib.closing(Witnesses(command)) as witnesses:
                # However these were addressed, they came too early to reach the job.
                early = _take_pending()
                job = _Job(_spawn(command, environment, original_mask))
                for number in early:
                    job.send(Delivery(number, to_group=False))
                return _wait_for(job, witnesses, observer)
        finally:
            _take_pending()  # These were meant for the job, which has ended.
