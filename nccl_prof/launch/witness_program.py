"""The program of a signal witness. See witnesses.py, which starts it and says why.

It starts with every signal blocked, so each one stays pending until it is asked for. Its standard
output is a socket to its parent. It answers each message with the numbers of the signals that
arrived since the last one, and it exits when the socket is closed.
"""

# ruff: noqa: E402
import sys

# Modules in the job's working directory must not replace those of the standard library.
sys.path[:] = filter(None, sys.path)

import os
import signal

_SOCKET = 1  # The descriptor of standard output.


def _take_signals(parent: int) -> set[int]:
    """Consume and return the pending signals, except the SIGCONT by which the parent wakes us."""
    numbers = set()
    while received := signal.sigtimedwait(signal.valid_signals(), 0):
        is_wake_up = received.si_signo == signal.SIGCONT and received.si_pid == parent
        if not is_wake_up:
            numbers.add(received.si_signo)
    return numbers


def main() -> None:
    parent = os.getppid()
    while os.read(_SOCKET, 64):
        # The leading 0 is padding, since an empty message would mean the end of the stream.
        os.write(_SOCKET, bytes([0, *_take_signals(parent)]))


if __name__ == "__main__":
    main()
