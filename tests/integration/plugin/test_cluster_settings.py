"""The placeholders of NCCL_PROF_DIR, and the off switch. See docs/reference/settings.md."""

import json
import os
import re
import socket

import pytest

import nccl_prof
from nccl_base.plugin_settings import fill_placeholders
from nccl_sim import _host
from programs import ONE_RANK, TAPES, cli, execute, job, job_command, plugin_warnings

HOST = re.sub(r"[^A-Za-z0-9.-]", "_", socket.gethostname())


@pytest.fixture(autouse=True)
def _no_job_or_user(monkeypatch):
    for name in ("USER", "LOGNAME", "PBS_JOBID", "LSB_JOBID", "OMPI_MCA_ess_base_jobid"):
        monkeypatch.delenv(name, raising=False)


def trace_folders(root):
    return {path.parent for path in root.rglob("*.ncclprof")}


@pytest.mark.parametrize(
    ("pattern", "variables", "expected"),
    [
        ("{user}/{job}/{host}", {"USER": "ada", "SLURM_JOB_ID": "42"}, f"ada/42/{HOST}"),
        ("{job}-{job}", {"PBS_JOBID": "7.head", "TORCHELASTIC_RUN_ID": "x"}, "7.head-7.head"),
        ("{job}", {"LSB_JOBID": "8", "PMIX_NAMESPACE": "x"}, "8"),
        ("{job}", {"TORCHELASTIC_RUN_ID": "none", "PMIX_NAMESPACE": "prte@1"}, "prte_1"),
        ("{job}", {"OMPI_MCA_ess_base_jobid": "9"}, "9"),
        ("{user}", {"SLURM_JOB_USER": "ada", "USER": "root"}, "ada"),
        ("{user}", {"USER": "", "LOGNAME": "ada"}, "ada"),
        ("{user}-{job}", {}, f"{os.getuid()}-no-job"),
        # Text that is no placeholder keeps its meaning.
        ("a/../{}{JOB}{rank}%j%h$USER{job", {"USER": "ada"}, "a/../{}{JOB}{rank}%j%h$USER{job"),
        # No value can leave the folder, add one, or be filled in a second time.
        ("{job}/x", {"SLURM_JOB_ID": ".."}, "_./x"),
        (".{job}/x", {"SLURM_JOB_ID": "."}, "._/x"),
        ("{user}{job}", {"USER": ".", "SLURM_JOB_ID": "."}, "__"),
        ("{job}", {"SLURM_JOB_ID": "/a/../../b"}, "_a_.._.._b"),
        ("{job}", {"SLURM_JOB_ID": "{user}", "USER": "ada"}, "_user_"),
        ("{user}", {"USER": "zoë k\n\udcff"}, "zo___k__"),
        ("{job}", {"SLURM_JOB_ID": "9" * 300}, "9" * 80),
    ],
)
def test_the_plugin_and_python_choose_the_same_folder(
    tmp_path, monkeypatch, pattern, variables, expected
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    root = tmp_path / "two" / "deep"
    job(ONE_RANK, root / pattern)
    assert trace_folders(tmp_path) == {(root / expected).resolve()}
    assert fill_placeholders(root / pattern) == root / expected


def test_the_name_of_the_working_folder_is_not_filled_in(tmp_path):
    (here := tmp_path / "{job}").mkdir()
    execute(job_command(ONE_RANK), env={"NCCL_PROF_DIR": "trace"}, cwd=here)
    assert trace_folders(tmp_path) == {here / "trace"}


@pytest.mark.parametrize("options", [[], ["-o", "job-{job}"]])
def test_run_finds_the_trace_in_the_filled_in_folder(tmp_path, options):
    env = {"NCCL_PROF_DIR": "job-{job}", "SLURM_JOB_ID": 42}
    done = cli("run", *options, "--", *job_command(ONE_RANK), env=env, cwd=tmp_path)
    assert "10 operations" in done.stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "job-42"]


def doctors_checks(env):
    done = cli("doctor", "--format", "json", env=env)
    return [(check["status"], check["message"]) for check in json.loads(done.stdout)["checks"]]


def test_doctor_explains_the_folder_and_the_switch(tmp_path):
    env = {"NCCL_PROF_DIR": tmp_path / "{user}-{jobid}", "USER": "ada", "NCCL_PROF_DISABLE": 1}
    checks = doctors_checks(env)
    assert "problem" not in {status for status, _ in checks}
    messages = "\n".join(message for _, message in checks)
    assert f"{tmp_path}/ada-{{jobid}} is writable" in messages
    assert "{jobid} in NCCL_PROF_DIR stays as it is" in messages
    assert "jobs record nothing" in messages


@pytest.mark.parametrize("abi", range(1, _host.NEWEST_ABI + 1))
def test_a_disabled_plugin_asks_for_nothing_and_does_nothing(tmp_path, abi):
    source = f"""
        threads = os.listdir("/proc/self/task")
        plugin = Plugin(PLUGIN, {abi})
        for comm in (1, 2):
            context = plugin.init(comm, None, 1, 1, 0)
            assert plugin.mask == 0
            plugin.drive(context, 10, 2)
            assert os.listdir("/proc/self/task") == threads
            plugin.finalize(context)
        """
    done = job(source, tmp_path / "trace", disable=1, gpu_metrics="default", sample="bad")
    assert done.stderr == ""
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("abi", "setting"), [(5, None), (6, b"0"), (7, None)])
def test_a_disabled_rank_runs_broadcasts_like_the_ranks_that_record(tmp_path, abi, setting):
    source = f"""
        import ctypes
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        Plugin(PLUGIN, {abi}).init(1, None, 1, 2, 0)
        print(getenv(b"NCCL_ALLGATHERV_ENABLE"))
        """
    assert job(source, tmp_path, disable=1).stdout == f"{setting}\n"


@pytest.mark.parametrize(("value", "n_warnings"), [("0", 0), ("", 0), ("yes", 1)])
def test_any_other_value_leaves_the_plugin_on(tmp_path, value, n_warnings):
    done = job(ONE_RANK, tmp_path, disable=value)
    assert len(plugin_warnings(done)) == n_warnings
    assert nccl_prof.open(tmp_path).overview.n_ops == 10


def test_run_says_that_the_plugin_was_off(tmp_path):
    done = cli("run", "--", *job_command(ONE_RANK), env={"NCCL_PROF_DISABLE": 1}, cwd=tmp_path)
    assert done.returncode == 0
    assert "NCCL_PROF_DISABLE=1 turns the plugin off" in done.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["replay", TAPES / "2.28.9-v5-stale-2procs"],
        ["simulate", "ddp", "--steps", 2],
        pytest.param(
            ["simulate", "ddp", "--steps", 1, "--nodes", 1, "--gpus-per-node", 2, "--live"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_replays_and_simulations_record_whatever_the_switch_says(tmp_path, command):
    done = cli(*command, "-o", tmp_path, env={"NCCL_PROF_DISABLE": 1})
    assert done.returncode == 0, done.stderr
    assert nccl_prof.open(tmp_path).overview.n_ops > 0
