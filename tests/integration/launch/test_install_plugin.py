"""`nccl-prof install-plugin`."""

import json
import stat
import subprocess

import pytest

import nccl_prof
from programs import ONE_RANK, cli, execute, job_command

BUILT = nccl_prof.plugin_path()
COUNTERS = BUILT.with_name("libnccl-prof-counters.so")


def test_the_copy_records_a_job(tmp_path):
    path = cli("install-plugin", "lib", cwd=tmp_path).stdout.removesuffix("\n")
    assert path == str(tmp_path / "lib" / BUILT.name)
    env = {"NCCL_PROFILER_PLUGIN": path, "NCCL_PROF_DIR": tmp_path / "trace"}
    execute(job_command(ONE_RANK), env=env)
    assert nccl_prof.open(tmp_path / "trace").overview.n_ops == 10


@pytest.mark.skipif(not COUNTERS.exists(), reason="this build has no GPU sampling")
def test_the_sampling_library_comes_along_and_nothing_else(tmp_path):
    nccl_prof.install_plugin(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {BUILT.name, COUNTERS.name}
    assert (tmp_path / COUNTERS.name).read_bytes() == COUNTERS.read_bytes()


def test_every_user_can_load_it_despite_a_strict_umask(tmp_path):
    tmp_path.chmod(0o700)
    done = cli("install-plugin", tmp_path / "opt" / "lib", "--format", "json", umask=0o077)
    assert json.loads(done.stdout)["path"] == str(tmp_path / "opt" / "lib" / BUILT.name)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o755}
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


def test_a_running_job_keeps_the_plugin_that_it_loaded(tmp_path):
    installed, older_release = tmp_path / BUILT.name, BUILT.read_bytes() + b"older"
    installed.write_bytes(older_release)
    source = """
        plugin = Plugin(PLUGIN)
        context = plugin.init(1, None, 1, 1, 0)
        print(flush=True)
        input()
        plugin.drive(context, 10, 2)
        plugin.finalize(context)
        """
    env = {"NCCL_PROFILER_PLUGIN": installed, "NCCL_PROF_DIR": tmp_path / "trace"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        installed.open("rb") as old,
        subprocess.Popen(job_command(source), env=env, **pipes) as job,
    ):
        job.stdout.readline()
        nccl_prof.install_plugin(tmp_path)
        job.communicate(b"\n", timeout=60)
        assert old.read() == older_release
    assert job.returncode == 0
    assert installed.read_bytes() == BUILT.read_bytes()
    assert nccl_prof.open(tmp_path / "trace").overview.n_ops == 10


def test_a_copy_that_is_up_to_date_is_left_alone(tmp_path):
    before = nccl_prof.install_plugin(tmp_path).stat()
    assert nccl_prof.install_plugin(tmp_path).stat().st_ino == before.st_ino


def test_a_link_is_replaced_and_not_followed(tmp_path):
    (tmp_path / "other").write_text("kept")
    (tmp_path / BUILT.name).symlink_to("other")
    assert not nccl_prof.install_plugin(tmp_path).is_symlink()
    assert (tmp_path / "other").read_text() == "kept"


@pytest.mark.parametrize(
    ("folder", "message"),
    [("", "path is empty"), ("file", "is a file"), ("file/lib", "Not a directory")],
)
def test_a_bad_folder_is_named(tmp_path, folder, message):
    (tmp_path / "file").touch()
    done = cli("install-plugin", folder, cwd=tmp_path)
    assert done.returncode == 2
    assert message in done.stderr
