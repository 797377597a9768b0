"""Checks the findings about lost time, the all-clear, and `diff` of steps, on simulated jobs."""

import json
from datetime import datetime, timezone

import pytest

import nccl_prof
from nccl_sim import Comm, Model, Step, Workload
from programs import FIELD, cli, column
from simulated import traced, workload

STEP = Step(compute="5ms"), Step(op="AllReduce", bytes="25MiB")


def with_tensor_parallelism():
    """Each of four hosts is one tensor-parallel group of eight."""
    layers = [Step(compute="2ms"), Step(op="AllReduce", bytes="8MiB", comm="tp")] * 4
    comms = [Comm(name="tp", size=8), Comm(name="dp", size=4, stride=8)]
    gradients = Step(op="AllReduce", bytes="16MiB", comm="dp")
    return workload(*layers, gradients, nodes=4, gpus_per_node=8, steps=30, comm=comms)


def only_finding(trace):
    (finding,) = trace.diagnose().findings
    return finding


@pytest.mark.parametrize(
    ("name", "fault", "kind", "cause", "action"),
    [
        ("1f1b", "slow_stage,stage=2,factor=1.3", "slow_stage", 2, "rebalance"),
        ("3d", "imbalance,cause=pauses,delay=40ms,every=30", "imbalance", "pauses", "fix_code"),
        ("moe", "imbalance,cause=work,spread=0.3", "imbalance", "work", "rebalance"),
        ("3d", "slowdown,cause=compute,factor=1.2", "slowdown", "compute", "investigate"),
        ("3d", "slowdown,cause=network,factor=2", "slowdown", "network", "investigate"),
        ("3d", "straggler,rank=5,cause=gpu,factor=1.3", "straggler", "gpu", "drain"),
        ("moe", "straggler,rank=5,cause=data,factor=3", "straggler", "gpu", "rebalance"),
        ("3d", "straggler,rank=5,cause=host,delay=9ms", "straggler", "host", "investigate"),
    ],
)
@pytest.mark.quick(3)
def test_a_fault_gets_its_finding_and_its_cost(tmp_path, name, fault, kind, cause, action):
    healthy = nccl_prof.simulate(name, steps=30)
    faulty = nccl_prof.simulate(name, tmp_path, steps=30, faults=[fault])
    finding = only_finding(nccl_prof.open(tmp_path))
    assert (finding.kind, finding.cause, finding.action) == (kind, cause, action)
    assert finding.cost_ns == pytest.approx(faulty.duration_ns - healthy.duration_ns, rel=0.1)


@pytest.mark.parametrize("round_bytes", [150_000, 210_000, 330_000])
@pytest.mark.quick(1)
def test_a_cost_is_right_if_only_a_few_steps_are_replayed(tmp_path, monkeypatch, round_bytes):
    """That happens in a large job. Its windows end where a few ranks have begun the next step."""
    monkeypatch.setattr("nccl_prof.pipeline.pipeline.round_bytes", lambda _: round_bytes)
    monkeypatch.setattr("nccl_prof.analysis.steps.excerpt._MIN_KERNELS", 1)
    job, faults = {"nodes": 8, "steps": 24}, ["imbalance,cause=pauses,delay=50ms,every=12"]
    added_ns = nccl_prof.simulate("moe", tmp_path, faults=faults, **job).duration_ns
    added_ns -= nccl_prof.simulate("moe", **job).duration_ns
    assert only_finding(nccl_prof.open(tmp_path)).cost_ns == pytest.approx(added_ns, rel=0.05)


def test_a_run_of_bad_luck_under_uneven_work_is_no_straggler(tmp_path):
    """This seed gives rank 0 more work than its peers in 9 of 11 steps."""
    job = Workload(base="fsdp", machine="a100", nodes=1, steps=24, seed=2743406508)
    trace = traced(tmp_path, job, faults=["imbalance,cause=work,spread=0.4446"])
    assert only_finding(trace).kind == "imbalance"


def test_a_slowdown_is_found_while_the_ranks_compute_during_their_wait_for_a_straggler(tmp_path):
    faults = ["straggler,rank=13,factor=1.5", "slowdown,cause=compute,factor=1.5,from_step=12"]
    findings = traced(tmp_path, "fsdp", nodes=2, steps=24, faults=faults).diagnose().findings
    assert {(each.kind, *each.ranks) for each in findings} == {("straggler", 13), ("slowdown",)}


def test_a_host_that_is_a_tenth_slower_is_found_under_tensor_parallelism(tmp_path):
    faults = ["straggler,node=2,factor=1.1"]
    finding = only_finding(traced(tmp_path, with_tensor_parallelism(), faults=faults))
    assert (finding.ranks, finding.hosts) == (list(range(16, 24)), ["node2"])
    assert finding.summary.startswith("Host node2 (ranks 16-23) is")


def test_a_host_that_is_slow_in_every_other_step_is_one_finding(tmp_path):
    faults = ["straggler,node=2,factor=1.2,every=2"]
    finding = only_finding(traced(tmp_path, with_tensor_parallelism(), faults=faults))
    assert finding.ranks == list(range(16, 24))
    assert "late in 14 of" in finding.summary


@pytest.mark.slow
def test_a_rank_is_not_taken_to_stall_where_its_records_are_missing(tmp_path):
    job = Workload(base="moe", nodes=128, steps=24, seed=2228717274, jitter=2, run_ahead=0)
    faults = ["data_quality,cause=lost_records,rank=129,from_step=8"]
    nccl_prof.simulate(job, tmp_path, faults=faults, abi=5)
    assert only_finding(nccl_prof.open(tmp_path)).kind == "data_quality"


def test_a_finding_names_the_gpu_that_the_plugin_saw():
    trace = nccl_prof.open(FIELD / "threads-overlap-throttle")
    (uuid,) = column(trace, "SELECT DISTINCT gpu_uuid FROM workers")
    assert only_finding(trace).gpu_uuids == [uuid]


def test_a_slow_majority_is_named_and_not_drained(tmp_path):
    faults = [
        "straggler,node=0,factor=1.3",
        "straggler,node=1,factor=1.3",
        "straggler,node=3,factor=1.3",
    ]
    finding = only_finding(traced(tmp_path, with_tensor_parallelism(), faults=faults))
    assert (finding.hosts, finding.action) == (["node0", "node1", "node3"], "investigate")


@pytest.mark.parametrize("factor", [1.15, 3])
def test_a_hot_expert_is_not_drained(tmp_path, factor):
    faults = [f"straggler,cause=data,rank=5,factor={factor}"]
    finding = only_finding(traced(tmp_path, "moe", steps=20, faults=faults))
    assert (finding.ranks, finding.action) == ([5], "rebalance")


@pytest.mark.parametrize("only", [{}, {"step": "5-20"}])
def test_a_rank_that_has_recovered_is_not_drained(tmp_path, only):
    trace = traced(tmp_path, "ddp", steps=40, faults=["straggler,rank=3,factor=1.5,until_step=36"])
    assert [(each.ranks, each.action) for each in trace.diagnose(**only).findings] == [
        ([3], "investigate")
    ]


@pytest.mark.parametrize("only", [{"since": "1s"}, {"step": "1-30"}])
def test_a_part_of_a_healthy_job_is_healthy(tmp_path, only):
    assert traced(tmp_path, "ddp", steps=60).diagnose(**only).findings == []


def test_sampling_invents_no_lost_time(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_PROF_SAMPLE", "7")
    diagnosis = traced(tmp_path, "1f1b", nodes=4, steps=10, faults=["hang,rank=11"]).diagnose()
    assert ([each.kind for each in diagnosis.findings], diagnosis.unexplained_share) == (
        ["hang"],
        None,
    )


def test_rare_long_steps_fail_the_gate():
    result = nccl_prof.diff(FIELD / "threads-dp-healthy", FIELD / "threads-dp-gc", fail_over="10%")
    assert result.passed is False


def test_the_headline_gives_the_whole_delay_of_a_step(tmp_path):
    faults = ["straggler,rank=1,cause=host,delay=200ms"]
    finding = only_finding(traced(tmp_path, "3d", steps=8, faults=faults))
    assert finding.evidence["delay_per_step_ns"] == pytest.approx(200e6, rel=0.02)


def test_one_hosts_slow_links_make_one_finding(tmp_path):
    faults = ["slow_link,node=1,factor=3"]
    trace = traced(tmp_path, "3d", nodes=4, steps=8, events="net", faults=faults)
    assert (only_finding(trace).kind, only_finding(trace).hosts) == ("slow_link", ["node1"])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("fault", ["slowdown,cause=compute", "straggler,rank=1,cause=gpu"])
@pytest.mark.quick(2)
def test_a_lasting_change_of_a_tenth_is_placed_within_three_steps(tmp_path, fault, seed):
    faults = [f"{fault},factor=1.1,from_step={20 + 7 * seed}"]
    finding = only_finding(traced(tmp_path, workload(*STEP, steps=80, seed=seed), faults=faults))
    assert finding.since_step == pytest.approx(20 + 7 * seed, abs=3)


@pytest.mark.parametrize("kind", ["slowdown,cause=compute", "straggler,rank=1,cause=gpu"])
@pytest.mark.parametrize(("nodes", "step"), [(2, 200), (128, 1500)], ids=["small", "sampled"])
@pytest.mark.quick(2)
def test_top_shows_a_change_of_a_tenth_within_ten_steps(tmp_path, kind, nodes, step):
    faults = [f"{kind},factor=1.1,from_step={step}"]
    nccl_prof.simulate(workload(*STEP, nodes=nodes, steps=step + 10), tmp_path, faults=faults)
    (finding,) = next(nccl_prof.top(tmp_path, window=60)).slow
    assert finding.kind == kind.partition(",")[0]
    assert finding.since_step == pytest.approx(step, abs=3)


def test_a_healthy_job_is_cleared(tmp_path):
    diagnosis = traced(tmp_path, workload(*STEP, steps=30)).diagnose()
    assert (diagnosis.all_clear, diagnosis.doubts) == (True, [])
    assert diagnosis.unexplained_share < 0.03


def sampled(folder, monkeypatch):
    monkeypatch.setenv("NCCL_PROF_SAMPLE", "4")
    return traced(folder, workload(*STEP, steps=200))


def lacking_a_rank(folder, monkeypatch):
    faults = ["data_quality,cause=missing_ranks,rank=1"]
    return traced(folder, workload(*STEP, steps=30), faults=faults)


def with_suspect_times(folder, monkeypatch):
    faults = ["data_quality,cause=suspect_times,rank=1"]
    return traced(folder, workload(*STEP, steps=30), faults=faults, abi=5)


def too_short(folder, monkeypatch):
    return traced(folder, workload(*STEP, steps=4))


@pytest.mark.parametrize("make", [sampled, lacking_a_rank, with_suspect_times, too_short])
def test_data_that_could_hide_a_fault_gets_no_all_clear(tmp_path, monkeypatch, make):
    assert make(tmp_path, monkeypatch).diagnose().all_clear is False
    text = " ".join(cli("diagnose", tmp_path).stdout.split())
    assert "No fault found" not in text
    assert "cannot be cleared" in text


@pytest.fixture(scope="module")
def slowed():
    """This real job became 23% slower at step 100."""
    return nccl_prof.open(FIELD / "threads-dp-slowdown")


def test_a_findings_wall_clock_time_chooses_the_same_steps(slowed):
    finding = only_finding(slowed)
    since = datetime.fromtimestamp(finding.since_unix_ns / 1e9, timezone.utc)
    by_step = sum(row.calls for row in slowed.report(step=f"{finding.since_step}-999").operations)
    for text in (since.isoformat(), since.time().isoformat()):
        by_time = sum(row.calls for row in slowed.report(since=text).operations)
        assert by_time == pytest.approx(by_step, rel=0.03)


def test_two_periods_of_one_trace_are_compared(slowed):
    done = cli("diff", slowed.path, "--split-step", 100, "--fail-over", "10%", "--format", "json")
    verdicts = {each["measure"]: each["verdict"] for each in json.loads(done.stdout)["steps"]}
    assert done.returncode == 1
    assert (verdicts["step_ns"], verdicts["own_ns"], verdicts["bytes"]) == (
        "slower",
        "slower",
        "same",
    )


@pytest.mark.parametrize(
    ("steps", "passed"),
    [
        (STEP, True),
        ((Step(compute="10ms"), STEP[1]), False),
        ((*STEP, Step(op="AllGather", bytes="64KiB")), False),
    ],
    ids=["the same", "twice the compute", "one more call"],
)
def test_diff_gates_on_the_step(tmp_path, steps, passed):
    nccl_prof.simulate(workload(*STEP, steps=40), tmp_path / "a")
    nccl_prof.simulate(workload(*steps, steps=40, seed=1), tmp_path / "b")
    assert nccl_prof.diff(tmp_path / "a", tmp_path / "b", fail_over="10%").passed is passed


@pytest.mark.parametrize("factor", [1.5, 2])
def test_delays_too_short_to_name_still_deny_the_all_clear(tmp_path, factor):
    job = Workload(
        steps=50,
        step=[Step(repeat=16, do=[Step(compute="50us"), Step(op="AllReduce", bytes="64KiB")])],
    )
    nccl_prof.simulate(job, tmp_path / "healthy")
    slow = nccl_prof.simulate(job, tmp_path / "slow", faults=[f"straggler,rank=3,factor={factor}"])
    assert nccl_prof.open(tmp_path / "healthy").diagnose().all_clear
    diagnosis = nccl_prof.open(tmp_path / "slow").diagnose()
    assert not diagnosis.all_clear
    # The whole delay is counted, though the healthy job's own jitter would have hidden some of it.
    delay_share = 50 * 16 * 50_000 * (factor - 1) / slow.duration_ns
    assert diagnosis.unexplained_share == pytest.approx(delay_share, rel=0.15)


@pytest.mark.parametrize("rank", range(4))
@pytest.mark.quick(1)
def test_a_stall_that_repeats_in_one_stage_is_not_that_stages_step(tmp_path, rank):
    """The pipeline has one micro-batch, so all its sends look alike."""
    steps = []
    for stage in range(4):
        receive = [Step(op="Recv", comm="pp", shift=-1, bytes="4MiB")] if stage > 0 else []
        send = [Step(op="Send", comm="pp", shift=1, bytes="4MiB")] if stage < 3 else []
        steps.append(Step(ranks={"pp": stage}, do=[*receive, Step(compute="1ms"), *send]))
    job = workload(*steps, steps=80, comm=[Comm(name="pp", size=4)])
    faults = [f"straggler,rank={rank},cause=host,delay=100ms,every=8,from_step=3"]
    finding = only_finding(traced(tmp_path, job, faults=faults))
    assert (finding.kind, finding.ranks) == ("straggler", [rank])


@pytest.mark.parametrize("seed", [10, 3, 11, 12, 14])
@pytest.mark.parametrize("slow", [[], [3]])
@pytest.mark.quick(1)
def test_luck_that_lasts_for_a_batchs_micro_batches_is_no_straggler(tmp_path, slow, seed):
    """FSDP reduces in each of the four micro-batches, so each is taken for a step."""
    model = Model(preset="llama3-8b", layers=8, fsdp=8, batch=32)
    faults = ["imbalance,cause=work,spread=0.3", *(f"straggler,rank={r},factor=1.5" for r in slow)]
    trace = traced(tmp_path, Workload(steps=16, seed=seed, model=model), faults=faults)
    assert [rank for each in trace.diagnose().findings for rank in each.ranks] == slow


@pytest.mark.slow
def test_a_late_host_is_named_by_its_calls_where_overlap_makes_the_gaps_vary(tmp_path):
    job = Workload(steps=16, model=Model(preset="llama3-70b", tp=2, fsdp=2))
    faults = ["straggler,rank=1,cause=host,delay=300ms,from_step=5"]
    finding = only_finding(traced(tmp_path, job, faults=faults))
    assert (finding.ranks, finding.cause, finding.since_step) == ([1], "host", 5)
    assert finding.cost_ns == pytest.approx(11 * 300e6, rel=0.1)
