"""Runs the shell command that a user gave to be notified of a hang or another finding."""

import os
import signal
import tempfile


def run_hook(command: str, text: str) -> str | None:
    """Run a shell command with `text` on its standard input. Return what went wrong, if anything.

    The command is passed on exactly as the user gave it. Its output goes to our standard error,
    since our standard output is the job's.
    """
    try:
        # A file, unlike a pipe, does not block us if the command never reads it.
        with tempfile.TemporaryFile() as file:
            file.write(text.encode())
            file.seek(0)
            pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", command],
                os.environ,
                file_actions=[(os.POSIX_SPAWN_DUP2, file.fileno(), 0), (os.POSIX_SPAWN_DUP2, 2, 1)],
                setsigmask=(),  # The calling thread has the job's signals blocked.
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except OSError as error:
        return f"could not be started: {error.strerror}"
    if status == 0:
        return None
    return f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
