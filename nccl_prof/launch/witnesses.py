"""Finds out who else was sent a signal that this process received.

The kernel does not say whether a signal was addressed to one process or to its whole group. So we
start two idle processes, called witnesses, which only report the signals that they get. One is in
our process group, and the other has a group of its own. If only the first gets a signal, it was
sent to the group. If the second gets it, the sender is going through all processes of a session,
a tree or a cgroup, as schedulers do. If neither gets it, it was sent to us alone.

Putting the job in a group of its own and passing on every signal would be simpler. But the job
could then not read the terminal, would miss a SIGKILL for our group, and would still get two
copies from a scheduler.
"""

import contextlib
import enum
import os
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_PROGRAM = Path(__file__).with_name("witness_program.py")
# A witness answers at once, unless it is stopped, or is still starting on a very busy host.
_WAKE_UP_AFTER_SECONDS = 0.2
_GIVE_UP_AFTER_SECONDS = 10.0


class Receiver(enum.Enum):
    """A process whose signals we can see: this one, or one of the two witnesses."""

    SUPERVISOR = enum.auto()
    INSIDE_GROUP = enum.auto()
    OUTSIDE_GROUP = enum.auto()


class _Witness:
    """One witness process. If it cannot start or has died, it reports no signals."""

    def __init__(self, command: Sequence[str], has_own_group: bool) -> None:
        self._pid: int | None = None
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("PYTHON")
        }
        # With another name in argv[0], Python needs to be told where its library is.
        environment["PYTHONHOME"] = f"{sys.base_prefix}:{sys.base_exec_prefix}"
        group: dict[str, Any] = {"setpgroup": 0} if has_own_group else {}
        with theirs, contextlib.suppress(OSError):
            self._pid = os.posix_spawn(
                sys.executable,
                # The command line has the job's words and none of ours, so that `pkill -f` finds
                # a witness when it finds the job. That is why the program comes on standard input.
                ["signal-witness", "-S", "-", *command],
                environment,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), 1),
                    (os.POSIX_SPAWN_OPEN, 0, _PROGRAM, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
                ],
                setsigmask=signal.valid_signals(),
                **group,
            )

    def report(self) -> set[int]:
        """Return the signals that the witness received since its last report."""
        if self._pid is None:
            return set()
        try:
            self._socket.send(b"report", socket.MSG_NOSIGNAL)
            try:
                answer = self._receive(_WAKE_UP_AFTER_SECONDS)
            except TimeoutError:
                os.kill(self._pid, signal.SIGCONT)
                answer = self._receive(_GIVE_UP_AFTER_SECONDS)
        except OSError:
            self.close()
            return set()
        return set(answer[1:])  # The first byte is padding.

    def _receive(self, timeout_seconds: float) -> bytes:
        self._socket.settimeout(timeout_seconds)
        return self._socket.recv(signal.NSIG)

    def close(self) -> None:
        if self._pid is not None:
            with contextlib.suppress(OSError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
            self._pid = None
        self._socket.close()


class Witnesses:
    """The two witnesses of one job."""

    def __init__(self, command: Sequence[str]) -> None:
        self._witnesses = {
            Receiver.INSIDE_GROUP: _Witness(command, has_own_group=False),
            Receiver.OUTSIDE_GROUP: _Witness(command, has_own_group=True),
        }

    def report(self) -> list[tuple[int, Receiver]]:
        """Return each signal that arrived since the last report, and the witness that got it."""
        return [
            (number, receiver)
            for receiver, witness in self._witnesses.items()
            for number in witness.report()
        ]

    def close(self) -> None:
        for witness in self._witnesses.values():
            witness.close()
