"""Infers the steps and the shape of jobs that have no labels."""

import random

import pytest

import nccl_prof
from nccl_prof.analysis.steps import accounting, ledger
from nccl_prof.pipeline import pipeline
from nccl_sim import Step
from programs import FIELD, cli, column, rows, value
from simulated import traced, workload

GRADIENTS = Step(op="AllReduce", bytes="25MiB")
LOSS = Step(op="AllReduce", bytes=4)


def written_out(steps):
    """Make a job that runs a list of steps once, so that its repeats are not the workload's."""
    return workload(*steps, steps=1)


def training_step(size="25MiB"):
    return [Step(compute="5ms"), Step(op="AllReduce", bytes=size), Step(compute="1ms"), LOSS]


def micro_batch():
    return [Step(op="AllGather", bytes="8MiB"), Step(compute="2ms")]


def evaluation():
    return [Step(compute="1ms"), Step(op="AllGather", bytes="1MiB")] * 6


def with_start_up():
    start_up = [Step(op="Broadcast", bytes="64MiB")] * 5 + [Step(op="AllReduce", bytes="1MiB")]
    return start_up + training_step() * 20


def with_accumulation():
    return (micro_batch() * 4 + [Step(op="ReduceScatter", bytes="32MiB")]) * 20


def with_evaluations():
    return (training_step() * 5 + evaluation()) * 4


def with_varying_sizes():
    draw = random.Random(1)
    return [each for _ in range(20) for each in training_step(f"{draw.randint(8, 40)}MiB")]


def with_equal_buckets():
    return [Step(compute="8ms"), *[Step(compute="1ms"), GRADIENTS] * 4] * 20


@pytest.mark.parametrize(
    "make",
    [with_start_up, with_accumulation, with_evaluations, with_varying_sizes, with_equal_buckets],
)
def test_twenty_steps_are_found_in_a_healthy_job(tmp_path, make):
    report = traced(tmp_path, written_out(make())).report()
    assert (report.steps.n_steps, report.steps.source) == (20, "inferred")
    assert report.diagnosis.findings == []


def test_each_replay_of_a_graph_is_a_step(tmp_path):
    graph = Step(graph=[Step(compute="2ms"), GRADIENTS, Step(compute="1ms"), LOSS])
    assert traced(tmp_path, workload(graph, steps=20)).report().steps.n_steps == 20


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.quick(3)
def test_any_repeated_sequence_of_different_calls_is_a_step(tmp_path, seed):
    draw, steps = random.Random(seed), []
    for size in draw.sample(range(1, 64), draw.randint(1, 7)):
        op = draw.choice(["AllReduce", "AllGather", "ReduceScatter", "Broadcast"])
        steps += [Step(compute=f"{draw.randint(200, 3000)}us"), Step(op=op, bytes=f"{size}MiB")]
    n_steps = draw.randint(15, 60)
    run = nccl_prof.simulate(workload(*steps, steps=n_steps, seed=seed), tmp_path)
    found = nccl_prof.open(tmp_path).report().steps
    assert found.n_steps == pytest.approx(n_steps, abs=1)
    assert found.p50_ns == pytest.approx(run.duration_ns / n_steps, rel=0.05)


def server(tmp_path, **options):
    """Simulate requests of any size that arrive at random."""
    draw, requests = random.Random(2), []
    for _ in range(120):
        wait, size = 1 + round(draw.expovariate(1 / 3000)), draw.randint(64, 4000)
        requests += [
            Step(host=f"{wait}us"),
            Step(op="AllReduce", bytes=f"{size}KiB"),
            Step(sync=True),
        ]
    return traced(tmp_path, written_out(requests), **options)


def test_a_server_has_no_steps_and_says_so(tmp_path):
    trace = server(tmp_path)
    assert trace.report().steps is None
    assert value(trace, "SELECT count(*) FROM steps") == 0
    assert "the job has no steps" in " ".join(trace.diagnose().unchecked)


def test_a_server_is_judged_by_its_operations(tmp_path):
    (finding,) = (
        server(tmp_path, faults=["straggler,rank=1,cause=host,factor=1.5"]).diagnose().findings
    )
    assert (finding.kind, finding.ranks, finding.since_step) == ("straggler", [1], None)


@pytest.fixture(scope="module")
def late(tmp_path_factory):
    """Rank 2 computes for 8 ms from step 10 on, where the others take 5 ms."""
    faults = ["straggler,rank=2,cause=gpu,delay=3ms,from_step=10"]
    job = workload(Step(compute="5ms"), GRADIENTS, steps=20)
    return traced(tmp_path_factory.mktemp("late"), job, faults=faults)


def test_the_table_has_each_ranks_own_time_and_waiting(late):
    sql = """SELECT round(avg(own_ns) / 1e6), round(avg(waiting_ns) / 1e6) FROM steps
        WHERE step >= 10 GROUP BY world_rank ORDER BY world_rank"""
    assert rows(late, sql) == [(5, 3), (5, 3), (8, 0), (5, 3)]


def test_the_parts_of_a_step_add_up_to_it(late):
    sql = "SELECT max(abs(own_ns + waiting_ns + transfer_ns - duration_ns)) FROM steps"
    assert value(late, sql) == 0


def test_inferred_steps_choose_operations(late):
    assert [row.calls for row in late.report(step="10-14").operations] == [4 * 5]
    assert late.diagnose(step="0-9").findings == []


def test_inferred_steps_split_the_rows(late):
    assert sorted(row.step for row in late.report(by="step").operations) == list(range(20))


def test_a_sample_of_the_steps_gives_the_same_answer(tmp_path, monkeypatch):
    faults = ["straggler,rank=2,cause=gpu,delay=1ms,from_step=700"]
    job = workload(Step(compute="5ms"), GRADIENTS, Step(compute="1ms"), LOSS, steps=1500)
    whole = traced(tmp_path, job, faults=faults)
    table, (expected,) = rows(whole, "FROM steps ORDER BY ALL"), whole.diagnose().findings
    monkeypatch.setattr(ledger, "_MAX_STEPS_KEPT", 100)
    monkeypatch.setattr(accounting, "_MAX_OPEN_CELLS", 200)
    monkeypatch.setattr(pipeline, "round_bytes", lambda survey: 20_000)
    sampled = nccl_prof.open(tmp_path)
    (found,) = sampled.diagnose().findings
    assert (found.ranks, found.since_step) == ([2], 700)
    assert found.cost_ns == pytest.approx(expected.cost_ns, rel=0.2)
    assert len(column(sampled, "SELECT step FROM steps")) == len(table)


@pytest.mark.parametrize(
    ("name", "grid"),
    [
        ("ddp", {"dp": 32}),
        ("fsdp", {"fsdp": 32}),
        ("3d", {"tp": 4, "pp": 2, "dp": 4}),
    ],
)
def test_the_grid_of_a_shipped_workload(tmp_path, name, grid):
    assert traced(tmp_path, name, nodes=4, steps=6).report().shape.grid == grid


def test_a_wildcard_gives_many_communicators_one_name():
    trace = nccl_prof.open(FIELD / "threads-hybrid-group", names={"r?-?": "pairs"})
    families = {each.name: each.n_comms for each in trace.report().shape.families}
    assert families["pairs"] == 4


def test_bandwidth_is_set_against_the_machines(tmp_path):
    nccl_prof.simulate("ddp", tmp_path, machine="h100", steps=8)
    (family,) = nccl_prof.open(tmp_path).report(machine="h100").steps.families
    assert family.busbw_gb_per_s == pytest.approx(family.expected_busbw_gb_per_s, rel=0.1)
    assert "of expected" in cli("report", tmp_path, "--machine", "h100").stdout
