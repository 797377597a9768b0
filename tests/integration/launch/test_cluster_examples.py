"""The examples in examples/cluster. The task prolog runs under a real Slurm."""

import pwd
import shlex

import pytest

import nccl_prof
from programs import NCCL_PROF, ROOT, execute, job_command, rows
from slurm import one_node_slurm

EXAMPLES = ROOT / "examples" / "cluster"
PLUGIN = "/opt/nccl-prof/lib/libnccl-profiler-prof.so"
# Like NCCL, this loads only the plugin that the environment names.
TASK = job_command(
    """
    plugin = Plugin(os.environ["NCCL_PROFILER_PLUGIN"])
    rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    context = plugin.init(1, None, 1, size, rank)
    plugin.drive(context, 10, 2, rank=rank)
    plugin.finalize(context)
    print(os.environ["SLURM_JOB_ID"])
    """
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that is set up as docs/guides/cluster.md says, but for the two fixed paths."""
    folder = tmp_path_factory.mktemp("site")
    nccl_prof.install_plugin(folder / "opt" / "lib")
    (folder / "traces").mkdir()
    example = EXAMPLES / "slurm" / "task-prolog.sh"
    text = example.read_text().replace("/opt/nccl-prof", str(folder / "opt"))
    (folder / example.name).write_text(text.replace("/var/lib/nccl-prof", str(folder / "traces")))
    (folder / example.name).chmod(example.stat().st_mode)
    return folder


@pytest.fixture(scope="module")
def on_node(site):
    with one_node_slurm(site, site / "task-prolog.sh") as run:
        yield run


def job_id_of(done):
    assert done.returncode == 0, done.stderr
    (job_id,) = set(done.stdout.split())
    return job_id


def folder_of(site, job_id):
    return site / "traces" / f"{pwd.getpwuid(0).pw_name}-{job_id}"


@pytest.mark.slow
def test_each_job_of_srun_is_recorded_in_its_own_folder(site, on_node):
    for options in ([], ["--export=NONE"]):
        job_id = job_id_of(on_node("srun", "--ntasks", 2, *options, *TASK))
        with nccl_prof.open(folder_of(site, job_id)) as trace:
            assert trace.overview.n_ops == 20
            processes = rows(trace, "SELECT job_id, host FROM workers")
        assert processes == [(job_id, "node1")] * 2


@pytest.mark.slow
def test_a_batch_script_without_srun_is_recorded(site, on_node):
    done = on_node("sbatch", "--parsable", "--wait", "--ntasks", 1, "--wrap", shlex.join(TASK))
    assert nccl_prof.open(folder_of(site, job_id_of(done))).overview.n_ops == 10


@pytest.mark.slow
def test_a_job_can_turn_the_plugin_off(site, on_node):
    job_id = job_id_of(on_node("srun", "--ntasks", 2, *TASK, env={"NCCL_PROF_DISABLE": 1}))
    assert not folder_of(site, job_id).exists()


@pytest.mark.slow
def test_a_job_keeps_its_own_profiler(on_node):
    env = {"NCCL_PROFILER_PLUGIN": "none"}
    assert on_node("srun", "printenv", "NCCL_PROFILER_PLUGIN", env=env).stdout == "none\n"


@pytest.mark.slow
def test_a_job_keeps_its_own_folder(site, on_node):
    job_id = job_id_of(on_node("srun", "--ntasks", 1, *TASK, env={"NCCL_PROF_DIR": "{host}/{job}"}))
    assert nccl_prof.open(site / "node1" / job_id).overview.n_ops == 10


@pytest.mark.slow
def test_run_still_works_under_the_prolog(site, on_node):
    done = on_node("srun", "--ntasks", 1, *NCCL_PROF, "run", "--", *TASK)
    assert "10 operations" in done.stderr
    assert "warning" not in done.stderr
    assert folder_of(site, job_id_of(done)).is_dir()


def run_enroot_hook(folder, container_environment, host_environment):
    """Run the hook on the two files that enroot would give it, and return their lines."""
    mounts, environ = folder / "fstab", folder / "environment"
    environ.write_text(container_environment)
    files = {"ENROOT_MOUNTS": mounts, "ENROOT_ENVIRON": environ, "USER": "ada"}
    done = execute([EXAMPLES / "enroot" / "50-nccl-prof.sh"], env=files | host_environment)
    assert (done.returncode, done.stderr) == (0, "")
    return mounts.read_text().splitlines(), environ.read_text().splitlines()


def test_the_enroot_hook_gives_a_container_the_plugin_and_the_jobs_id(tmp_path):
    mounts, variables = run_enroot_hook(tmp_path, "", {"SLURM_JOB_ID": 42})
    assert [line.split()[1] for line in mounts] == ["/opt/nccl-prof", "/var/lib/nccl-prof"]
    assert variables == [
        f"NCCL_PROFILER_PLUGIN={PLUGIN}",
        "NCCL_PROF_DIR=/var/lib/nccl-prof/{user}-{job}",
        "SLURM_JOB_ID=42",
        "USER=ada",
    ]


def test_the_enroot_hook_keeps_what_the_container_or_the_job_chose(tmp_path):
    job = {"NCCL_PROF_DIR": "/mine", "NCCL_PROF_DISABLE": 1}
    _, variables = run_enroot_hook(tmp_path, "NCCL_PROFILER_PLUGIN=none\n", job)
    assert variables == [
        "NCCL_PROFILER_PLUGIN=none",
        "NCCL_PROF_DIR=/mine",
        "NCCL_PROF_DISABLE=1",
        "USER=ada",
    ]
