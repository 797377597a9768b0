"""The job gets each signal exactly once, however it was addressed.

The job here reports every signal that it gets. To show that no second copy is on its way, a test
sends a marker signal to `run` alone. `run` passes signals on in order, so the marker comes last.
"""

import contextlib
import os
import pty
import random
import select
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGSTOP, SIGTERM, SIGTSTP, SIGUSR1

import pytest

from programs import MPICH, NCCL_PROF, OPEN_MPI, execute

MARKER = signal.SIGRTMAX
SIGNALS = [SIGHUP, SIGINT, SIGQUIT, SIGUSR1, signal.SIGUSR2, SIGTERM, signal.SIGRTMIN]
PATIENCE_SECONDS = 60
RUN = [*NCCL_PROF, "run", "--"]

# Each process connects to the test, and says its own process id and its parent's.
COUNTING_JOB = """
import os, signal, socket, sys, threading
counted = signal.valid_signals() - {signal.SIGTSTP, signal.SIGTTIN, signal.SIGCONT, signal.SIGCHLD}
signal.pthread_sigmask(signal.SIG_BLOCK, counted)
if "leave-group" in sys.argv:
    os.setpgid(0, 0)
test = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
test.connect("reports")
test.send(f"{os.getpid()} {os.getppid()}".encode())
if "fork" in sys.argv and os.fork() == 0:
    test.close()
    os.execv(sys.executable, [sys.executable, "-S", sys.argv[0]])

def count():
    while True:
        test.send(str(signal.sigwaitinfo(counted).si_signo).encode())

threading.Thread(target=count, daemon=True).start()
while test.recv(99) == b"read":
    test.send(os.read(0, 99))
os._exit(7)
"""


class Reporter:
    """The test's connection to one process of the job."""

    def __init__(self, connection):
        self.connection = connection
        connection.settimeout(PATIENCE_SECONDS)
        self.pid, self.parent = map(int, connection.recv(99).split())

    def next_signal(self):
        return int(self.connection.recv(99))

    def remaining_signals(self, marker_target=None):
        os.kill(marker_target or self.parent, MARKER)
        return list(iter(self.next_signal, MARKER))

    def finish(self):
        self.connection.send(b"exit")

    def has_ended(self):
        return self.connection.recv(99) == b""


class Jobs:
    def __init__(self, folder, cleanup):
        self.folder, self.cleanup = folder, cleanup
        (folder / "counting_job.py").write_text(COUNTING_JOB)
        self.command = [sys.executable, "-S", str(folder / "counting_job.py")]
        self.listener = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.listener.bind("reports")
        self.listener.listen()
        self.listener.settimeout(PATIENCE_SECONDS)

    def start(self, command, **options):
        """Start a command in a session of its own, as torchrun starts a rank."""
        process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
        self.cleanup.callback(process.wait)
        self.cleanup.callback(process.kill)
        return process

    def accept(self):
        return Reporter(self.cleanup.enter_context(self.listener.accept()[0]))

    def run(self, *arguments):
        return self.start([*RUN, *self.command, *arguments]), self.accept()


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    with contextlib.ExitStack() as cleanup:
        yield Jobs(tmp_path, cleanup)


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def reaches_state(pid, wanted):
    return eventually(lambda: state(pid) == wanted)


def kill_each(pids, number):
    for pid in pids:
        os.kill(pid, number)


def parents_first(pid, number):
    kill_each([pid, *children(pid)], number)


def children_first(pid, number):
    kill_each([*reversed(children(pid)), pid], number)


@pytest.mark.parametrize(
    "arguments",
    [[], pytest.param(["leave-group"], marks=pytest.mark.slow)],
    ids=["same-group", "own-group"],
)
@pytest.mark.parametrize("send", [os.kill, os.killpg, parents_first, children_first])
@pytest.mark.quick(1)
def test_the_job_gets_each_signal_once(jobs, send, arguments):
    run, job = jobs.run(*arguments)
    for number in SIGNALS:
        send(run.pid, number)
    assert sorted(job.remaining_signals()) == SIGNALS
    job.finish()
    assert run.wait() == 7


@pytest.mark.slow
@pytest.mark.parametrize("send", [os.killpg, os.kill])
def test_a_repeated_signal_arrives_each_time(jobs, send):
    run, job = jobs.run()
    for _ in range(3):
        send(run.pid, SIGINT)
        assert job.next_signal() == SIGINT
    assert job.remaining_signals() == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_random_mix_of_senders_gives_each_signal_once(jobs, seed):
    choose = random.Random(seed)
    run, job = jobs.run(*choose.choice([[], ["leave-group"]]))
    for _ in range(8):
        sent = choose.sample(SIGNALS, 4)
        for number in sent:
            choose.choice([os.kill, os.killpg, parents_first, children_first])(run.pid, number)
        assert sorted(job.remaining_signals()) == sorted(sent)


@pytest.mark.quick(1)
@pytest.mark.parametrize("arguments", [[], ["leave-group"]], ids=["same-group", "own-group"])
def test_the_jobs_children_get_only_the_signals_for_the_group(jobs, arguments):
    run, job = jobs.run("fork", *arguments)
    child = jobs.accept()
    os.kill(run.pid, SIGUSR1)
    os.killpg(run.pid, SIGTERM)
    assert sorted(job.remaining_signals()) == [SIGUSR1, SIGTERM]
    assert child.remaining_signals(child.pid) == [SIGTERM]


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["counting_job.py", "nccl_prof", "python"])
def test_choosing_processes_by_command_line_gives_the_signal_once(jobs, pattern):
    """This is what `pkill -f` does, but only among this test's processes."""
    run, job = jobs.run()
    family = [run.pid, *children(run.pid)]
    kill_each([p for p in family if pattern in Path(f"/proc/{p}/cmdline").read_text()], SIGTERM)
    assert job.remaining_signals() == [SIGTERM]


def test_sigkill_for_the_group_leaves_no_process_behind(jobs):
    run, job = jobs.run()
    family = children(run.pid)
    os.killpg(run.pid, SIGKILL)
    assert job.has_ended()
    assert all(reaches_state(pid, "Z") for pid in family)


@pytest.mark.slow
def test_the_job_lives_on_if_only_run_is_killed(jobs):
    run, job = jobs.run()
    witnesses = set(children(run.pid)) - {job.pid}
    run.kill()
    assert all(reaches_state(pid, "Z") for pid in witnesses)
    assert job.remaining_signals(job.pid) == []


@pytest.mark.slow
def test_signals_still_arrive_if_the_witnesses_are_killed(jobs):
    run, job = jobs.run()
    kill_each(set(children(run.pid)) - {job.pid}, SIGKILL)
    os.kill(run.pid, SIGTERM)
    assert job.remaining_signals() == [SIGTERM]
    job.finish()
    assert run.wait() == 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop", "number", "resume"),
    [
        (os.kill, SIGTSTP, os.kill),
        (os.kill, SIGTSTP, os.killpg),
        (os.killpg, SIGSTOP, os.kill),
        (os.killpg, SIGSTOP, os.killpg),
        (parents_first, SIGTSTP, children_first),
    ],
)
def test_run_and_the_job_stop_and_continue_together(jobs, stop, number, resume):
    # The kernel ignores SIGTSTP in a group that has no parent in its session, so bash is one.
    shell = ["bash", "-c", 'set -m; "$@" & read', "-"]
    jobs.start([*shell, *RUN, *jobs.command], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
    job = jobs.accept()
    stop(job.parent, number)
    assert reaches_state(job.pid, "T")
    assert reaches_state(job.parent, "T")
    resume(job.parent, SIGCONT)
    assert job.remaining_signals() == []
    os.killpg(job.parent, SIGTERM)
    assert job.remaining_signals() == [SIGTERM]


@pytest.mark.slow
def test_run_goes_on_while_only_the_job_is_stopped(jobs):
    run, job = jobs.run()
    os.kill(job.pid, SIGSTOP)
    assert reaches_state(job.pid, "T")
    os.kill(job.pid, SIGKILL)
    assert run.wait(PATIENCE_SECONDS) == 128 + SIGKILL


class Terminal:
    """An interactive bash at a pseudo-terminal."""

    def __init__(self, jobs):
        self.keyboard, tty = pty.openpty()
        jobs.cleanup.callback(os.close, self.keyboard)
        attach = f"import os; os.open({os.ttyname(tty)!r}, os.O_RDWR); "
        shell = "os.execvp('bash', ['bash', '--norc', '--noediting', '+o', 'history', '-i'])"
        self.shell = jobs.start(
            [sys.executable, "-S", "-c", attach + shell],
            stdin=tty,
            stdout=tty,
            stderr=tty,
            env={**os.environ, "PS1": "[status $?]"},
        )
        os.close(tty)
        assert self.next_status() == 0

    def type(self, text):
        os.write(self.keyboard, text.encode())

    def next_status(self):
        """Wait for the next prompt, which shows the last command's exit status."""
        screen = b""
        while not (b"[status " in screen and screen.endswith(b"]")):
            assert select.select([self.keyboard], [], [], PATIENCE_SECONDS)[0], screen
            screen += os.read(self.keyboard, 1)
        return int(screen.rpartition(b" ")[2][:-1])


def test_the_terminal_works_as_it_does_without_run(jobs):
    terminal = Terminal(jobs)
    terminal.type(shlex.join([*RUN, *jobs.command]) + "\n")
    job = jobs.accept()
    for key, number in [("\x03", SIGINT), ("\x1c", SIGQUIT)]:
        terminal.type(key)
        assert job.next_signal() == number
    for _ in range(2):
        terminal.type("\x1a")
        assert terminal.next_status() == 128 + SIGTSTP
        assert state(job.pid) == "T"
        terminal.type("fg\n")
        assert job.remaining_signals() == []
        job.connection.send(b"read")
        terminal.type("a line\n")
        assert job.connection.recv(99) == b"a line\n"
    job.finish()
    assert terminal.next_status() == 7


@pytest.mark.slow
def test_the_keys_reach_a_job_that_left_the_group(jobs):
    terminal = Terminal(jobs)
    terminal.type(shlex.join([*RUN, *jobs.command, "leave-group"]) + "\n")
    job = jobs.accept()
    terminal.type("\x03")
    assert job.next_signal() == SIGINT
    terminal.type("\x1a")
    assert terminal.next_status() == 128 + SIGTSTP
    assert state(job.pid) == "T"
    terminal.type("fg\n")
    assert job.remaining_signals() == []


@pytest.mark.slow
def test_a_background_job_that_reads_the_terminal_waits_for_fg(jobs):
    terminal = Terminal(jobs)
    terminal.type(shlex.join([*RUN, *jobs.command]) + " &\n")
    job = jobs.accept()
    job.connection.send(b"read")
    assert reaches_state(job.parent, "T")
    terminal.type("wait %1; fg\na line\n")
    assert job.connection.recv(99) == b"a line\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [[MPICH], pytest.param(OPEN_MPI, marks=pytest.mark.skipif(not OPEN_MPI[0], reason="missing"))],
    ids=["mpich", "openmpi"],
)
def test_each_rank_inside_mpirun_gets_a_forwarded_signal_once(jobs, launcher):
    mpirun = jobs.start([*launcher, "-n", 2, *RUN, *jobs.command], stdin=subprocess.DEVNULL)
    ranks = [jobs.accept(), jobs.accept()]
    mpirun.send_signal(SIGUSR1)
    assert [rank.next_signal() for rank in ranks] == [SIGUSR1, SIGUSR1]
    assert [rank.remaining_signals() for rank in ranks] == [[], []]
    for rank in ranks:
        rank.finish()
    assert mpirun.wait(PATIENCE_SECONDS) == 7


def test_the_job_inherits_ignored_and_blocked_signals(tmp_path):
    def start_as_nohup_might():
        for number in (SIGHUP, SIGINT):
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, {SIGUSR1})

    def masks(prefix):
        command = [*prefix, "grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
        done = execute(command, preexec_fn=start_as_nohup_might, cwd=tmp_path)
        # The C library keeps signals 32 and 33 for itself.
        return [int(mask, 16) & ~(0b11 << 31) for mask in done.stdout.split()[1::2]]

    blocked, ignored = masks(RUN)
    assert blocked == 1 << (SIGUSR1 - 1)
    assert ignored == masks([])[1]
