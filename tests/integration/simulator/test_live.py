"""Live runs. Those marked `gpu` need CuPy, PyOpenCL, mpi4py and an mpiexec; one GPU is enough."""

import json
import shutil
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

import nccl_prof
from nccl_sim import Fault, Step, Workload
from nccl_sim.live import device_runner, dtypes
from programs import NCCL_PROF, cli, column, execute, rows, value

slow, gpu = pytest.mark.slow, pytest.mark.gpu

GPUS = ["cuda", "opencl:gpu"]
MPICH = Path(sys.executable).with_name("mpiexec")
FOR_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    "OMPI_MCA_rmaps_base_oversubscribe": 1,
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "HWLOC_COMPONENTS": "-opencl",  # See docs/reference/live.md.
}

# No size divides by its channels and by 2, 3 or 4 ranks, and the second leaves most with nothing.
UNEVEN = """
steps = 2
[[step]]
do = [
  { op = "AllReduce", bytes = 100003, dtype = "int8", channels = 5 },
  { op = "AllReduce", bytes = 4, dtype = "float32", channels = 2 },
  { op = "ReduceScatter", bytes = 84012, dtype = "int8", channels = 5 },
  { op = "AllGather", bytes = 84036, dtype = "int8", channels = 5 },
  { op = "Broadcast", bytes = 700201, dtype = "int8", root = 1, channels = 3 },
  { op = "Reduce", bytes = 70024, dtype = "int64", root = 1, channels = 3 },
  { op = "SendRecv", bytes = 600001, dtype = "int8", channels = 2 },
]
"""
# By operation: its bytes, its channels, and how often a ring of n ranks sends those bytes.
UNEVEN_CALLS = [
    ("AllReduce", 100003, 5, lambda n: 2 * (n - 1)),
    ("AllReduce", 4, 2, lambda n: 2 * (n - 1)),
    ("ReduceScatter", 84012, 5, lambda n: n - 1),
    ("AllGather", 84036, 5, lambda n: n - 1),
    ("Broadcast", 700201, 3, lambda n: n - 1),
    ("Reduce", 70024, 3, lambda n: n - 1),
    ("Send", 600001, 2, lambda n: n),
    ("Recv", 600001, 2, lambda n: 0),
]
STEADY = """
steps = 14
[[step]]
compute = "1ms"
[[step]]
op = "AllReduce"
bytes = 40004
channels = 4
"""
# Many times the slice that a busy scheduler, or a shared GPU, gives to each process.
DELAY_MS = 100


def cases(*quick):
    """List each number of ranks on each device. CPU cases not in `quick` are marked slow."""
    on_cpus = [(n_ranks, device) for n_ranks in (2, 3, 4) for device in ("cpu", "opencl:cpu")]
    return [
        *(pytest.param(*case, marks=() if case in quick else slow) for case in on_cpus),
        *(pytest.param(n_ranks, device, marks=gpu) for n_ranks in (2, 3, 4) for device in GPUS),
    ]


def launch(n_ranks, *command, mpiexec=None):
    mpiexec = mpiexec or (MPICH if MPICH.exists() else "mpiexec")
    done = execute([mpiexec, "-n", n_ranks, *command], env=FOR_OPEN_MPI)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def simulate_arguments(folder, text, *options):
    (folder / "job.toml").write_text(text)
    return ["simulate", folder / "job.toml", "--live", "-o", folder / "trace", *options]


def run_live(folder, text, n_ranks, *options, mpiexec=None):
    arguments = simulate_arguments(folder, text, "--format", "json", *options)
    done = launch(n_ranks, *NCCL_PROF, *arguments, mpiexec=mpiexec)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), nccl_prof.open(folder / "trace")


def python_then_cli(source):
    """Return a command that runs some Python source and then the command line."""
    main = "from nccl_prof.commands.app import main; main()"
    return [sys.executable, "-c", f"import os, sys\n{source}\n{main}"]


def check_uneven(result, trace, n_ranks):
    found = rows(
        trace,
        """SELECT rank, func, bytes, state, count(*), min(c.timing), max(c.timing)
        FROM ops JOIN channels c USING (op) GROUP BY op, rank, func, bytes, state""",
    )
    assert Counter(found) == {
        (rank, func, n_bytes, "done", n_channels, "gpu", "gpu"): 2
        for rank in range(n_ranks)
        for func, n_bytes, n_channels, _ in UNEVEN_CALLS
    }
    assert trace.query("FROM losses") == []
    assert (result["n_ops"], result["n_overruns"]) == (len(found), 0)
    # Only a Reduce's root has a result.
    assert result["live"]["n_checked"] == len(found) - 2 * (n_ranks - 1)
    sent_bytes = sum(n_bytes * times(n_ranks) for _, n_bytes, _, times in UNEVEN_CALLS)
    assert result["live"]["sent_bytes"] == 2 * sent_bytes


@pytest.mark.parametrize(("n_ranks", "device"), cases((2, "opencl:cpu"), (3, "cpu")))
@pytest.mark.quick(1)
def test_uneven_sizes_come_out_right_and_no_event_is_lost(tmp_path, n_ranks, device):
    result, trace = run_live(tmp_path, UNEVEN, n_ranks, "--device", device)
    check_uneven(result, trace, n_ranks)
    assert result["live"]["device"] == device.partition(":")[0]
    assert result["live"]["is_gpu"] == (device in GPUS)
    assert len(set(column(trace, "SELECT pid FROM workers"))) == n_ranks


@slow
def test_open_mpi_does_as_well(tmp_path):
    if not (mpiexec := shutil.which("mpirun.openmpi")):
        pytest.skip("needs Debian's openmpi-bin")
    result, trace = run_live(tmp_path, UNEVEN, 3, mpiexec=mpiexec)
    check_uneven(result, trace, 3)
    assert result["live"]["mpi"].startswith("Open MPI")


@pytest.mark.slow
def test_one_process_needs_no_mpi_cupy_or_pyopencl(tmp_path):
    without = python_then_cli("sys.modules.update(mpi4py=None, cupy=None, pyopencl=None)")
    arguments = simulate_arguments(tmp_path, UNEVEN, "--gpus-per-node", 3, "--format", "json")
    done = execute([*without, *arguments])
    assert (done.returncode, done.stderr) == (0, "")
    check_uneven(json.loads(done.stdout), nccl_prof.open(tmp_path / "trace"), 3)
    assert json.loads(done.stdout)["live"]["mpi"] is None
    report = execute([*without, "report", tmp_path / "trace"])
    assert "Run live on a CPU" in " ".join(report.stdout.split())


@pytest.mark.parametrize(("n_ranks", "device"), cases((3, "opencl:cpu")))
@pytest.mark.slow
def test_diagnose_names_a_delayed_rank(tmp_path, n_ranks, device):
    fault = f"straggler,rank={n_ranks - 1},delay={DELAY_MS}ms"
    _, trace = run_live(tmp_path, STEADY, n_ranks, "--device", device, "--fault", fault)
    worst = trace.diagnose().findings[0]
    assert (worst.kind, list(worst.ranks), worst.cause) == ("straggler", [n_ranks - 1], "gpu")


@pytest.mark.parametrize(("n_ranks", "device"), cases((4, "cpu")))
@pytest.mark.slow
def test_diagnose_names_a_slowed_channel(tmp_path, n_ranks, device):
    fault = f"slow_channel,channel=2,delay={DELAY_MS}ms"
    _, trace = run_live(tmp_path, STEADY, n_ranks, "--device", device, "--fault", fault)
    worst = trace.diagnose().findings[0]
    assert (worst.kind, str(worst.cause)) == ("slow_channel", "2")


@slow
def test_diagnose_names_a_late_host_and_a_slowed_link(tmp_path):
    late = f"straggler,rank=1,cause=host,delay={DELAY_MS}ms"
    worst = run_live(tmp_path, STEADY, 3, "--fault", late)[1].diagnose().findings[0]
    assert (worst.kind, list(worst.ranks), worst.cause) == ("straggler", [1], "host")
    options = "--events", "net", "--fault", f"slow_link,rank=2,delay={2 * DELAY_MS}ms"
    worst = run_live(tmp_path, STEADY, 3, *options)[1].diagnose().findings[0]
    assert (worst.kind, list(worst.ranks)) == ("slow_link", [2])


@slow
@pytest.mark.parametrize("cause", ["absent", "queued", "mismatch"])
def test_a_hung_job_is_stopped_and_its_trace_names_the_cause(tmp_path, cause):
    result, trace = run_live(tmp_path, STEADY, 3, "--fault", f"hang,rank=1,cause={cause}")
    assert (result["hung_ranks"], result["n_steps"]) == ([0, 1, 2], 7)
    worst = trace.diagnose().findings[0]
    assert (worst.kind, list(worst.ranks), worst.cause) == ("hang", [1], cause)


@pytest.mark.parametrize(
    "device", ["cpu", "opencl:cpu", *(pytest.param(name, marks=gpu) for name in GPUS)]
)
@pytest.mark.quick(1)
def test_every_data_type_sums_right(device):
    integers = ["int8", "uint8", "int32", "uint32", "int64", "uint64"]
    floats = ["float16", "float32", "float64", "bfloat16", "float8e4m3", "float8e5m2"]
    calls = [Step(op="AllReduce", bytes=8008, dtype=name, channels=2) for name in integers + floats]
    result = nccl_prof.simulate(Workload(gpus_per_node=3, step=calls), live=True, device=device)
    assert result.live.n_checked == 3 * 12


@slow
def test_doubles_sum_right_where_opencl_has_none(monkeypatch):
    without = replace(
        device_runner.ONE_ITEM_RING_STEP, opencl_options="-DONE_ITEM -DWITHOUT_DOUBLES"
    )
    monkeypatch.setattr(device_runner, "ONE_ITEM_RING_STEP", without)
    job = Workload(gpus_per_node=3, step=[Step(op="AllReduce", bytes=80008, dtype="float64")])
    assert nccl_prof.simulate(job, live=True, device="opencl:cpu").live.n_checked == 3


def test_graphs_streams_and_all_to_all_run_as_in_virtual_time(tmp_path):
    pair = [Step(op="Send", bytes=700, shift=1), Step(op="Recv", bytes=700, shift=-1)]
    steps = [
        Step(op="AllToAll", bytes=3000, stream="side"),
        Step(graph=[Step(op="AllReduce", bytes=4000, channels=2), Step(group=pair)]),
    ]
    job = Workload(gpus_per_node=3, steps=3, step=steps)
    calls = "SELECT rank, func, peer, seq, bytes, state FROM ops ORDER BY ALL"
    nccl_prof.simulate(job, tmp_path / "live", live=True)
    nccl_prof.simulate(job, tmp_path / "virtual")
    live, virtual = (rows(nccl_prof.open(tmp_path / name), calls) for name in ("live", "virtual"))
    assert live == virtual
    assert len(live) == 3 * (3 * (6 + 1) + 2 * 2)  # The pairs do not wrap round.


def test_a_device_with_no_shared_atomics_uses_its_events_and_says_so(tmp_path):
    plain = python_then_cli(
        "import pyopencl; pyopencl.Device.svm_capabilities = property(lambda _: 0)"
    )
    arguments = simulate_arguments(tmp_path, STEADY, "--device", "opencl:cpu", "--steps", 2)
    done = execute([*plain, *arguments])
    assert (done.returncode, done.stderr) == (0, "")
    text = " ".join(done.stdout.split())
    assert "8 results checked" in text
    assert "event profiling" in text
    timed = "SELECT count(*) FROM channels WHERE timing = 'gpu' AND duration_ns > 0"
    assert value(nccl_prof.open(tmp_path / "trace"), timed) == 2 * 4 * 4


@gpu
@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("size", ["8MiB", "32MiB", "128MiB"])
def test_polled_durations_agree_with_the_devices_own_events(tmp_path, device, size):
    """Both are the device's clock, so this does not depend on how busy the machine is."""
    job = Workload(gpus_per_node=2, step=[Step(op="AllReduce", bytes=size, channels=8)])
    result = nccl_prof.simulate(job, tmp_path, live=True, device=device)
    polled_ns = column(nccl_prof.open(tmp_path), "SELECT duration_ns FROM ops ORDER BY rank")
    print(f"{device}, {size}: polled {polled_ns} ns, events {result.live.event_ns} ns")
    assert min(polled_ns) >= 1_000_000
    assert polled_ns == pytest.approx(result.live.event_ns, rel=0.05)


def test_one_wrong_element_is_caught(monkeypatch):
    add = dtypes.add

    def add_wrongly(dtype, one, other, out):
        add(dtype, one, other, out)
        out[-1] ^= 1

    monkeypatch.setattr(dtypes, "add", add_wrongly)
    job = Workload(gpus_per_node=2, step=[Step(op="Reduce", bytes=999, dtype="uint8", channels=1)])
    with pytest.raises(nccl_prof.Error, match=r"rank 0: a wrong result from Reduce.*byte 998 "):
        nccl_prof.simulate(job, live=True)


@pytest.mark.slow
def test_a_failing_rank_stops_all_with_its_message(tmp_path):
    failing = python_then_cli(
        "from nccl_sim.live import dtypes\n"
        "def fail(*_): raise RuntimeError('the adder is on fire')\n"
        "if os.environ.get('PMI_RANK', os.environ.get('OMPI_COMM_WORLD_RANK')) == '1':\n"
        "    dtypes.add = fail"
    )
    done = launch(3, *failing, *simulate_arguments(tmp_path, STEADY))
    assert (done.returncode, done.stdout) == (2, "")
    text = " ".join(done.stderr.split())
    assert text.startswith("error: rank 1: ")
    assert text.count("the adder is on fire") == 1


@slow
def test_a_rank_that_is_interrupted_alone_leaves_none_waiting(tmp_path):
    interrupted = python_then_cli(
        "from nccl_sim.live.loop import Loop\n"
        "def interrupt(_): raise KeyboardInterrupt\n"
        "if os.environ['PMI_RANK'] == '1': Loop.turn = interrupt"
    )
    assert launch(3, *interrupted, *simulate_arguments(tmp_path, STEADY)).returncode != 0


@pytest.mark.parametrize(
    ("module", "device", "launcher", "extra"),
    [
        ("mpi4py", "cpu", {"PMI_SIZE": 2}, "[mpi] extra"),
        ("cupy", "cuda", {}, "[cuda12] or [cuda13] extra"),
        ("pyopencl", "opencl", {}, "[opencl] extra"),
    ],
)
@pytest.mark.quick(1)
def test_a_missing_package_names_its_extra(tmp_path, module, device, launcher, extra):
    without = python_then_cli(f"sys.modules[{module!r}] = None")
    done = execute(
        [*without, *simulate_arguments(tmp_path, STEADY, "--device", device)], env=launcher
    )
    assert done.returncode == 2
    assert done.stderr.startswith("error: ")
    assert extra in " ".join(done.stderr.split())
    assert not (tmp_path / "trace").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cudda"}, "cuda"),
        ({"device": "opencl:99"}, "there is no device opencl:99. Here opencl:0 is"),
        ({"device": "cpu", "live": False}, "Add --live"),
        ({"machine": "a100"}, "Leave out --machine"),
        ({"nodes": 100}, "as threads"),
        ({"faults": [Fault(kind="hang", cause="dead", rank=1)]}, "cannot be done live"),
    ],
)
def test_what_cannot_be_run_live_is_refused(tmp_path, options, message):
    job = Workload(gpus_per_node=2, steps=2, step=[Step(op="AllReduce", bytes=64)])
    with pytest.raises(nccl_prof.Error, match=message):
        nccl_prof.simulate(job, tmp_path / "trace", **{"live": True} | options)
    assert not (tmp_path / "trace").exists()


@slow
@pytest.mark.parametrize("name", ["ddp", "fsdp", "3d", "moe"])
def test_each_shipped_workload_runs_live(tmp_path, name):
    done = cli("simulate", name, "--live", "--steps", 1, "-o", tmp_path, "--format", "json")
    assert done.returncode == 0, done.stderr
    done_ops = value(nccl_prof.open(tmp_path), "SELECT count(*) FROM ops WHERE state = 'done'")
    assert done_ops == json.loads(done.stdout)["n_ops"] > 0
