"""Checks what `run` says of real processes that hang, freeze, crash or are cancelled."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest

import nccl_prof
from nccl_prof.launch import stacks
from programs import NCCL_PROF, ROOT, cli

JOB = ROOT / "tests" / "support" / "faulty_job.py"
LOADER_LINE = 1 + [" The line of the data" in each for each in JOB.read_text().splitlines()].index(
    True
)
LOADER = f"{JOB}:{LOADER_LINE} in load_batch"


@contextlib.contextmanager
def running(folder, fault, *options):
    command = [
        *NCCL_PROF,
        "run",
        "-o",
        folder / "trace",
        *options,
        "--",
        sys.executable,
        JOB,
        fault,
    ]
    with (folder / "stderr").open("w") as stderr:
        process = subprocess.Popen(command, stderr=stderr, start_new_session=True)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def hang_of(folder, fault):
    """Run a job until its hang is reported. Return the diagnosis that the hook was given."""
    told = folder / "told.json"
    hook = f"cd {shlex.quote(str(folder))} && cat > part && mv part told.json"
    with running(folder, fault, "--hang-timeout", "2s", "--on-hang", hook) as process:
        deadline = time.monotonic() + 60
        while not told.exists() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.1)
    return json.loads(told.read_text())


def verdicts(folder):
    findings = nccl_prof.open(folder / "trace").diagnose().findings
    return [(each.cause, each.ranks) for each in findings if each.kind == "hang"]


@pytest.fixture(scope="module")
def can_attach():
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True); input()"], stdin=-1, stdout=-1
    ) as child:
        child.stdout.readline()
        problem = stacks.take_stack(child.pid).problem
        child.kill()
    if problem == stacks.PTRACE_DENIED:
        pytest.skip("this system does not let py-spy attach to a process")


@pytest.mark.parametrize("fault", ["loader", "never joins"])
@pytest.mark.quick(1)
def test_a_stuck_rank_is_named_with_its_line_of_code(tmp_path, can_attach, fault):
    (finding,) = hang_of(tmp_path, fault)["findings"]
    assert (finding["cause"], finding["ranks"]) == ("absent", [2])
    assert finding["evidence"]["place"] == LOADER
    assert LOADER in (tmp_path / "stderr").read_text()
    assert verdicts(tmp_path) == [("absent", [2])]
    assert LOADER in cli("diagnose", tmp_path / "trace").stdout


@pytest.mark.slow
def test_a_frozen_rank_is_named(tmp_path):
    (finding,) = hang_of(tmp_path, "SIGSTOP")["findings"]
    assert (finding["cause"], finding["ranks"], finding["action"]) == ("dead", [2], "restart")
    assert "was stopped by a signal" in finding["summary"]


@pytest.mark.parametrize(
    ("fault", "how"), [("SIGKILL", "was killed by SIGKILL"), ("raises", "exited with status 1")]
)
@pytest.mark.quick(1)
def test_the_first_rank_to_fail_is_named_though_the_launcher_ends_the_rest(tmp_path, fault, how):
    with running(tmp_path, fault) as process:
        assert process.wait(60) == 1
    assert verdicts(tmp_path) == [("dead", [2])]
    said = " ".join((tmp_path / "stderr").read_text().split())
    assert f"failed first: it {how}" in said
    assert "killed by SIGTERM" in said


@pytest.mark.slow
def test_a_cancelled_job_is_no_finding_even_if_one_rank_exits_long_before_the_rest(tmp_path):
    with running(tmp_path, "cancelled") as process:
        process.wait(60)
    assert verdicts(tmp_path) == []


@pytest.mark.slow
def test_an_idle_job_is_not_hung_and_survives_having_its_stacks_taken(tmp_path, can_attach):
    with running(tmp_path, "idle", "--hang-timeout", "1s", "--on-hang", "exit 3") as process:
        assert process.wait(60) == 0
    assert "progress has stopped" not in (tmp_path / "stderr").read_text()
    assert len(list((tmp_path / "trace").glob("*-stacks.processes.json"))) == 1


@pytest.mark.slow
def test_the_hook_runs_once_and_its_failure_is_told(tmp_path):
    hook = f"echo once >> {shlex.quote(str(tmp_path / 'log'))}; exit 3"
    with running(tmp_path, "loader", "--hang-timeout", "1s", "--on-hang", hook):
        time.sleep(15)
    assert (tmp_path / "log").read_text() == "once\n"
    assert "the --on-hang command exited with status 3" in (tmp_path / "stderr").read_text()


@pytest.mark.slow
def test_an_earlier_jobs_hang_in_the_folder_is_not_reported(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "trace")
    watch = ["--hang-timeout", "1s", "--on-hang", "echo hooked"]
    done = cli("run", "-o", tmp_path / "trace", *watch, "--", "sleep", "4")
    assert "hooked" not in done.stderr
    assert "nothing was recorded" in done.stderr


@pytest.mark.slow
def test_without_stacks_a_job_that_was_cancelled_while_silent_fails_the_gate(tmp_path):
    with running(tmp_path, "never joins") as process:
        time.sleep(10)
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(60)
    assert cli("diagnose", tmp_path / "trace", "--fail-on", "hang").returncode == 1


@pytest.mark.slow
def test_a_signal_that_the_job_survives_does_not_excuse_a_later_hang(tmp_path):
    late = f"trap '' TERM; {sys.executable} {JOB} 'late loader' & wait"
    command = [*NCCL_PROF, "run", "-o", tmp_path / "trace", "--", "sh", "-c", late]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        while not list(tmp_path.glob("trace/*.ncclprof")) and process.poll() is None:
            time.sleep(0.05)
        time.sleep(0.3)
        process.terminate()
        time.sleep(10)
        os.killpg(process.pid, signal.SIGKILL)
    assert verdicts(tmp_path) == [("absent", [2])]


def test_output_that_is_no_stack_is_a_problem_and_no_crash(tmp_path, monkeypatch):
    (tmp_path / "py-spy").write_text("#!/bin/sh\necho hello\n")
    (tmp_path / "py-spy").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "not a stack" in stacks.take_stack(os.getpid()).problem


def test_a_hook_needs_a_timeout():
    done = cli("run", "--on-hang", "true", "--", "true")
    assert (done.returncode, "--on-hang needs --hang-timeout" in done.stderr) == (2, True)


def test_a_refusal_to_attach_says_how_to_allow_it(tmp_path, monkeypatch):
    refusing = tmp_path / "py-spy"
    refusing.write_text("#!/bin/sh\necho 'Permission Denied: Try running again' >&2\nexit 1\n")
    refusing.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "kernel.yama.ptrace_scope=0" in stacks.take_stack(os.getpid()).problem


SAMPLE = ROOT / "tests" / "samples" / "process-records-1"


def test_the_first_format_of_stacks_and_exits_still_opens():
    diagnosis = nccl_prof.open(SAMPLE).diagnose()
    assert [(each.cause, each.ranks) for each in diagnosis.findings] == [("absent", [2])]
    assert diagnosis.findings[0].evidence["place"].endswith("in load_batch")
    assert {each.process for each in diagnosis.last_calls} == {"killed by SIGTERM"}


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("{", "is damaged"),
        ("[" * 100_000, "is damaged"),
        ('{"format_version": 2}', "was written by a newer"),
    ],
    ids=["cut off", "nested", "newer"],
)
def test_a_bad_file_of_stacks_is_told_of_and_the_rest_is_read(tmp_path, text, why):
    shutil.copytree(SAMPLE, tmp_path / "trace")
    next((tmp_path / "trace").glob("*-stacks.processes.json")).write_text(text)
    diagnosis = nccl_prof.open(tmp_path / "trace").diagnose()
    assert diagnosis.findings[0].ranks == [2]
    assert any(why in each for each in diagnosis.unchecked)
