"""Tests `simulate TRACE` with --fault and --nodes.

The expected values come from real jobs that had the fault, from arithmetic on a job with no noise,
or from simulating the workload itself with the change.
"""

import json

import pytest

import nccl_prof
from labelled import N_STEPS, training
from nccl_sim import Comm, Fault, Step
from programs import FIELD, SHARED, cli, rows
from simulated import ALL_REDUCE, workload

MS = 1_000_000
DP_HEALTHY = FIELD / "threads-dp-healthy"
# Ten steps on four ranks, with no noise: 2 ms on the host, then 3 ms and 1 ms on the GPU.
PLAIN = workload(
    Step(host="2ms"),
    Step(compute="3ms"),
    ALL_REDUCE,
    Step(compute="1ms"),
    Step(op="AllReduce", bytes=8),
    jitter=0,
)


def field(name):
    for folder in (FIELD / name, SHARED.parent / "field" / name):
        if folder.exists():
            return folder
    return pytest.skip(f"the recording {name} is not beside this checkout")


def cost_ns(trace, *faults, **options):
    result = nccl_prof.simulate(trace, faults=faults, **options)
    return result.duration_ns - result.recorded_duration_ns


def notes_of(trace, **options):
    return " ".join(nccl_prof.simulate(trace, **options).not_modelled)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return nccl_prof.simulate(PLAIN, tmp_path_factory.mktemp("plain")).trace


@pytest.mark.parametrize(
    ("job", "faulty", "fault"),
    [
        ("dp", "slowdown", "slowdown,factor=1.25,from_step=100"),
        ("dp", "most", "straggler,rank=0,1,5-7,factor=1.2"),
        ("dp", "periodic", "straggler,rank=5,cause=host,delay=30ms,every=25"),
        ("dp", "stall", "straggler,rank=5,cause=host,delay=400ms,from_step=100,until_step=101"),
        ("hybrid", "group", "straggler,rank=4-5,factor=1.25"),
        ("hybrid", "loader", "straggler,rank=5,cause=host,delay=700us"),
        ("overlap", "heavy", "straggler,rank=5,factor=2"),
        ("pipe", "heavy", "straggler,rank=4,factor=2"),
        ("pipe", "stage", "slow_stage,stage=3,factor=1.5"),
    ],
)
@pytest.mark.quick(1)
def test_a_fault_added_to_a_healthy_job_costs_what_the_real_one_did(job, faulty, fault):
    truth = json.loads((field(f"threads-{job}-{faulty}") / "truth.json").read_text())
    predicted_ns = cost_ns(field(f"threads-{job}-healthy"), fault)
    assert predicted_ns == pytest.approx(truth["cost_ns"], rel=0.1)


@pytest.mark.parametrize(
    "name", ["threads-overlap-throttle", "threads-pipe-stage", "graph-eager-healthy"]
)
@pytest.mark.quick(1)
def test_finding_the_compute_leaves_the_recorded_time_as_it_was(name):
    same = nccl_prof.simulate(FIELD / name, faults=["slowdown,cause=network,factor=1,from_step=0"])
    assert same.duration_ns == nccl_prof.simulate(FIELD / name).duration_ns


def test_a_loaders_delay_comes_after_a_sharded_optimizers_gather():
    fault = "straggler,rank=2,cause=host,delay=11ms,from_step=36"
    # A real run of this job with this fault took so much longer.
    real_ns = 589_295_242
    predicted_ns = cost_ns(FIELD / "threads-drawn-varied-sizes-healthy", fault)
    assert predicted_ns == pytest.approx(real_ns, rel=0.1)


@pytest.mark.parametrize(
    ("fault", "expected_ms"),
    [
        ("straggler,rank=1,factor=2", 10 * 4),
        ("straggler,rank=1,cause=host,factor=2,from_step=1", 9 * 2),
        ("straggler,rank=1,cause=unknown,delay=4ms", 10 * 4),
        ("straggler,node=node1,delay=1ms,from_step=2,until_step=5", 3),
        ("straggler,rank=1,delay=1ms,every=4,lasts=2", 6),
        ("slowdown,factor=1.5", 5 * 2),
        ("imbalance,delay=5ms,every=1,from_step=1", 9 * 5),
    ],
)
def test_a_fault_stretches_the_right_time_in_the_right_steps(plain, fault, expected_ms):
    assert cost_ns(plain, fault) == pytest.approx(expected_ms * MS, rel=0.01)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("ddp", "straggler,rank=5,factor=1.5"),
        ("ddp", "imbalance,cause=work,spread=0.3"),
        ("ddp", "imbalance,delay=9ms,every=7,probability=0.5"),
        ("ddp", "slow_link,rank=3,factor=4"),
        ("ddp", "slow_channel,channel=0,factor=3"),
        ("fsdp", "straggler,node=1,factor=1.5"),
        ("3d", "slowdown,cause=network,comm=tp,factor=3"),
        ("3d", "straggler,rank=5,comm=dp,delay=4ms"),
        ("1f1b", "slow_stage,stage=2,factor=1.3"),
    ],
)
@pytest.mark.quick(1)
def test_a_fault_costs_a_trace_what_it_costs_the_workload(tmp_path, name, fault):
    options = {"nodes": 2, "steps": 10, "seed": 3}
    healthy = nccl_prof.simulate(name, tmp_path, **options)
    added_ns = nccl_prof.simulate(name, faults=[fault], **options).duration_ns - healthy.duration_ns
    assert cost_ns(tmp_path, fault, seed=3) == pytest.approx(added_ns, rel=0.1)


def test_start_up_calls_are_not_stretched(tmp_path):
    first_calls = """SELECT world_rank, seq, end_ns - min(call_ns) OVER () FROM ops
        JOIN workers USING (worker) WHERE seq <= 1 ORDER BY ALL"""  # There are two on each rank.
    slow = ["slowdown,factor=9,from_step=0", "slowdown,cause=network,factor=9,from_step=0"]
    before, after = (
        rows(
            nccl_prof.open(nccl_prof.simulate(DP_HEALTHY, tmp_path / name, faults=faults).trace),
            first_calls,
        )
        for name, faults in (("before", []), ("after", slow))
    )
    assert [row[-1] for row in after] == pytest.approx([row[-1] for row in before], abs=20_000)


def test_the_end_of_the_start_up_is_not_stretched_with_the_first_step(tmp_path):
    slow_start = "straggler,rank=0-3,delay=1s,until_step=1"
    nccl_prof.simulate(PLAIN, tmp_path, faults=[slow_start])
    assert cost_ns(tmp_path, "straggler,rank=1,factor=2") == pytest.approx(10 * 4 * MS, rel=0.1)


def test_steps_are_counted_by_their_labels(tmp_path):
    training(tmp_path, first_label=1000)
    fault = f"straggler,rank=2,cause=host,delay=10ms,from_step={1000 + N_STEPS - 3}"
    assert cost_ns(tmp_path, fault) == pytest.approx(3 * 10 * MS, rel=0.03)


def test_the_seed_decides_the_faults_draws(plain):
    fault = "imbalance,cause=work,spread=0.5"
    first, again, other = (cost_ns(plain, fault, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("cause", ["absent", "queued", "stalled", "dead", "mismatch"])
@pytest.mark.quick(1)
def test_a_hang_added_to_a_real_job_is_diagnosed(tmp_path, cause):
    result = nccl_prof.simulate(DP_HEALTHY, tmp_path, faults=[f"hang,rank=3,cause={cause}"])
    finding = nccl_prof.open(tmp_path).diagnose().findings[0]
    assert (finding.kind, finding.cause, finding.ranks) == ("hang", cause, [3])
    assert result.change is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"faults": ["straggler,rank=1,cause=data,factor=2"]}, "a trace keeps its own"),
        ({"faults": ["hang,rank=1,cause=deadlock"]}, "Use cause=absent"),
        ({"faults": ["slow_stage,stage=1,factor=2"]}, "no pipeline was found"),
        ({"faults": ["straggler,rank=4,factor=2"]}, "rank"),
        ({"faults": ["straggler,node=2,factor=2"]}, "there is no node 2"),
        ({"faults": ["straggler,node=gpu7,factor=2"]}, "no host 'gpu7'"),
        ({"faults": ["straggler,rank=1,delay=1ms,comm=tp"]}, "no communicator 'tp'"),
        ({"faults": ["straggler,rank=1,factor=2,from_step=10"]}, "The job's are 0 to 9"),
        ({"faults": ["straggler,rank=1,factor=2,probability=0"]}, "happens in no step"),
        ({"faults": ["slow_link,rank=0"], "nodes": 1}, "nothing over the network"),
        ({"seed": 1}, "Add --fault"),
        ({"nodes": 0}, "not a whole number"),
        ({"nodes": 40_000}, "Use at most --nodes 32768"),
    ],
)
def test_a_change_that_cannot_be_made_is_refused(plain, options, message):
    with pytest.raises(nccl_prof.Error, match=message):
        nccl_prof.simulate(plain, **options)


def test_a_factor_is_refused_where_there_is_no_compute(tmp_path):
    nccl_prof.simulate(workload(ALL_REDUCE), tmp_path)
    with pytest.raises(nccl_prof.Error, match="no compute to stretch"):
        nccl_prof.simulate(tmp_path, faults=["slowdown,factor=2"])


@pytest.mark.parametrize(
    ("name", "recorded", "nodes"),
    [("3d", 2, 5), ("3d", 4, 1), ("ddp", 1, 4), ("fsdp", 2, 4), ("1f1b", 2, 4), ("moe", 2, 8)],
)
@pytest.mark.quick(1)
def test_on_other_nodes_it_is_the_job_that_the_workload_makes_there(
    tmp_path, name, recorded, nodes
):
    nccl_prof.simulate(name, tmp_path / "recorded", nodes=recorded, steps=6)
    there = nccl_prof.simulate(name, tmp_path / "there", nodes=nodes, steps=6)
    resized = nccl_prof.simulate(tmp_path / "recorded", tmp_path / "resized", nodes=nodes)
    assert resized.duration_ns == pytest.approx(there.duration_ns, rel=0.02)
    calls = """SELECT world_rank, name, n_ranks, rank, func, seq, peer, bytes
        FROM ops JOIN workers USING (worker) JOIN comms USING (comm) ORDER BY ALL"""
    assert rows(nccl_prof.open(resized.trace), calls) == rows(nccl_prof.open(there.trace), calls)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        # A network that is 3 times slower than the model's stays so.
        ({}, {"faults": ["slowdown,cause=network,factor=3,from_step=0"]}),
        ({"machine": "a100"}, {"machine": "a100"}),
    ],
)
def test_transfers_are_scaled_unless_a_machine_is_given(tmp_path, options, expected):
    job = workload(Step(compute="1ms"), Step(op="AllReduce", bytes="256MiB"), jitter=0)
    slow = ["slowdown,cause=network,factor=3,from_step=0"]
    nccl_prof.simulate(job, tmp_path, faults=slow)
    there = nccl_prof.simulate(job, nodes=8, **expected)
    resized = nccl_prof.simulate(tmp_path, nodes=8, **options)
    assert resized.duration_ns == pytest.approx(there.duration_ns, rel=0.01)


def test_a_trace_of_one_node_takes_its_network_from_the_model(tmp_path):
    job = workload(Step(compute="1ms"), Step(op="AllReduce", bytes="256MiB"), jitter=0)
    nccl_prof.simulate(job, tmp_path, nodes=1, faults=["slowdown,cause=network,factor=1.5"])
    resized = nccl_prof.simulate(tmp_path, nodes=8)
    assert resized.duration_ns == pytest.approx(
        nccl_prof.simulate(job, nodes=8).duration_ns, rel=0.01
    )
    assert "says nothing about the network" in " ".join(resized.not_modelled)


def test_pipelines_that_share_the_world_are_copied(tmp_path):
    nccl_prof.simulate(FIELD / "threads-pipe-stage", tmp_path, nodes=2)
    assert nccl_prof.open(tmp_path).report().shape.grid == {"pp": 4, "dp": 4}


def test_an_all_to_all_on_the_world_stays_within_its_replica(tmp_path):
    job = workload(Step(compute="1ms"), Step(op="AllToAll", bytes="1MiB"), ALL_REDUCE)
    nccl_prof.simulate(job, tmp_path / "recorded")
    resized = nccl_prof.simulate(tmp_path / "recorded", tmp_path / "resized", nodes=4)
    assert "a single replica" in " ".join(resized.not_modelled)
    sizes = "SELECT DISTINCT func, n_ranks FROM ops JOIN comms USING (comm) ORDER BY ALL"
    found = rows(nccl_prof.open(tmp_path / "resized"), sizes)
    assert found == [("AllReduce", 8), ("Recv", 4), ("Send", 4)]


def test_hybrid_sharding_keeps_its_shards_and_gains_replicas(tmp_path):
    comms = [Comm(name="fsdp", size=2), Comm(name="dp", stride=2)]
    calls = [("AllGather", "fsdp"), ("ReduceScatter", "fsdp"), ("AllReduce", "dp")]
    steps = [Step(op=op, comm=comm, bytes="4MiB") for op, comm in calls]
    nccl_prof.simulate(workload(Step(compute="1ms"), *steps, comm=comms), tmp_path / "recorded")
    nccl_prof.simulate(tmp_path / "recorded", tmp_path / "resized", nodes=3)
    sizes = "SELECT DISTINCT func, n_ranks FROM ops JOIN comms USING (comm) ORDER BY ALL"
    found = rows(nccl_prof.open(tmp_path / "resized"), sizes)
    assert found == [("AllGather", 2), ("AllReduce", 3), ("ReduceScatter", 2)]


def test_a_fault_names_the_ranks_of_the_resized_job(plain, tmp_path):
    fault = Fault(kind="straggler", rank=7, factor=2)
    nccl_prof.simulate(plain, tmp_path, nodes=4, faults=[fault])
    assert nccl_prof.open(tmp_path).diagnose().findings[0].ranks == [7]


@pytest.mark.parametrize(
    ("name", "message"),
    [("torch-healthy-tp-dp", "--nodes 2 or 4"), ("torch-healthy-pipeline", "no data parallelism")],
)
def test_nodes_that_do_not_fit_the_job_are_refused(name, message):
    with pytest.raises(nccl_prof.Error, match=message):
        nccl_prof.simulate(FIELD / name, nodes=3)


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("threads-overlap-throttle", "Compute overlapped collectives"),
        ("torch-healthy-tp-dp", "took turns at one GPU"),
        ("torch-healthy-pipeline", "counts as host time"),
        ("graph-eager-healthy", "no time on the host"),
    ],
)
def test_a_note_says_what_the_run_does_not_model(name, note):
    assert note in notes_of(FIELD / name, faults=["straggler,rank=1,factor=2"])


def test_a_run_that_needs_no_assumption_has_no_note():
    assert notes_of(DP_HEALTHY, faults=["straggler,rank=1,factor=2"]) == ""


def test_a_job_with_no_steps_is_one_step(tmp_path):
    nccl_prof.simulate(workload(steps=2), tmp_path)
    fault = "straggler,rank=1,delay=5ms"
    assert cost_ns(tmp_path, fault) == pytest.approx(5 * MS, rel=0.03)
    assert "No steps were found" in notes_of(tmp_path, faults=[fault])


def test_the_headline_says_what_was_changed(plain):
    done = cli("simulate", plain, "--nodes", 4, "--fault", "straggler,rank=7,factor=2")
    assert "Simulated on 4 nodes with 1 fault (straggler):" in " ".join(done.stdout.split())
