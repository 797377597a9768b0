"""Checks what `run` says of PyTorch jobs that really hang. These need PyTorch and py-spy."""

import contextlib
import json
import os
import signal
import subprocess
import time

import pytest

import nccl_prof
from gpu_jobs import TORCHRUN
from nccl_prof.launch.processes import process_tree, traced_pids
from nccl_prof.launch.stacks import take_stack
from programs import NCCL_PROF, ROOT

pytestmark = pytest.mark.gpu

JOB = ROOT / "tests" / "support" / "hanging_torch_job.py"
LINE = 1 + ["# The line of the" in each for each in JOB.read_text().splitlines()].index(True)
FAULTS = ["loader", "eager_group", "lazy_group", "graph", "SIGSTOP", "SIGKILL", "healthy"]
SETTINGS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
SETTINGS |= {"NCCL_NVLS_ENABLE": "0", "NCCL_RAS_ENABLE": "0"}


@contextlib.contextmanager
def running(folder, fault):
    watch = ["--hang-timeout", "10s", "--on-hang", "cat > part && mv part told.json"]
    port = str(29600 + FAULTS.index(fault))
    job = [*TORCHRUN, "--master-port", port, "--nproc-per-node", "3", JOB, fault, folder]
    with (folder / "stderr").open("w") as stderr:
        command = [*NCCL_PROF, "run", "-o", "trace", *watch, "--", *job]
        process = subprocess.Popen(command, cwd=folder, env=os.environ | SETTINGS, stderr=stderr)
    try:
        yield process
    finally:
        for pid in list(process_tree(process.pid)) if process.poll() is None else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()


def wait_for(path, process):
    deadline = time.monotonic() + 100
    while not path.exists() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.1)


def hang_of(folder, fault):
    with running(folder, fault) as process:
        wait_for(folder / "told.json", process)
    (finding,) = json.loads((folder / "told.json").read_text())["findings"]
    seconds = (folder / "told.json").stat().st_mtime - (folder / "reached").stat().st_mtime
    print(f"{fault}: told {seconds - 10:.1f} s after the timeout. {finding['summary']}")
    return finding


@pytest.mark.parametrize("fault", FAULTS[:4])
def test_a_rank_that_does_not_come_is_named_with_its_line(tmp_path, fault):
    finding = hang_of(tmp_path, fault)
    assert (finding["cause"], finding["ranks"]) == ("absent", [1])
    assert finding["evidence"]["place"] == f"{JOB}:{LINE} in load_batch"


def test_a_stopped_rank_is_named(tmp_path):
    finding = hang_of(tmp_path, "SIGSTOP")
    assert (finding["cause"], finding["ranks"]) == ("dead", [1])


def test_a_killed_rank_is_named_after_torchrun_has_ended_the_rest(tmp_path):
    with running(tmp_path, "SIGKILL") as process:
        assert process.wait(100) != 0
    print(f"SIGKILL: told {time.time() - (tmp_path / 'reached').stat().st_mtime:.1f} s after it.")
    finding = nccl_prof.open(tmp_path / "trace").diagnose().findings[0]
    assert (finding.cause, finding.ranks, finding.evidence["signal"]) == ("dead", [1], 9)


def test_a_healthy_job_gets_its_sums_right_while_its_stacks_are_taken(tmp_path):
    with running(tmp_path, "healthy") as process:
        wait_for(tmp_path / "reached", process)
        stacks = [take_stack(pid) for pid in [*traced_pids(tmp_path / "trace")] * 2]
        assert process.wait(100) == 0
    assert [bool(stack.threads) for stack in stacks] == [True] * 6
    assert not (tmp_path / "told.json").exists()
