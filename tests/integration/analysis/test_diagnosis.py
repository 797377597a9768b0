"""`diagnose`, on real tapes whose faults are known and on simulated ones."""

import json
import re
import shutil
import signal

import pytest

import nccl_prof
import tape_facts
from nccl_sim import Comm, Fault, Step, Workload
from programs import TAPE_NAMES, TAPES, cli, job
from retimed import retime
from simulated import ALL_REDUCE, traced, workload

FAULTY = {
    "2.32.7-v7-late-host-4threads": ("straggler", [1], "host"),
    "2.32.7-v7-late-gpu-4threads": ("straggler", [3], "gpu"),
    "2.28.9-v5-late-split-4procs": ("straggler", [2], "host"),
    "2.28.9-v5-slow-sender-4procs": ("slow_link", [2], 2),
    "2.28.9-v5-hang-absent-4procs": ("hang", [2], "absent"),
    "2.28.9-v5-hang-mismatch-4procs": ("hang", [1], "mismatch"),
    "2.28.9-v5-stale-hang-3procs": ("hang", [1], "absent"),
}
HEALTHY = "2.32.7-v7-healthy-4threads"


def verdicts(trace, **options):
    found = trace.diagnose(**options).findings
    return [(f.kind, f.ranks, f.cause) for f in found if f.cause != "suspect_times"]


def expected(name):
    return [FAULTY[name]] if name in FAULTY else []


@pytest.mark.parametrize("name", TAPE_NAMES)
@pytest.mark.quick(3)
def test_a_tape_gets_its_fault_and_no_other(replay, name):
    assert verdicts(replay(name)) == expected(name)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("name", [*FAULTY, HEALTHY])
@pytest.mark.quick(1)
def test_the_same_with_every_ranks_clocks_shifted_and_drifting(tmp_path, name, seed):
    nccl_prof.replay(retime(name, tmp_path / "tape", seed), tmp_path / "trace")
    assert verdicts(nccl_prof.open(tmp_path / "trace")) == expected(name)


def test_a_stragglers_evidence_is_what_the_job_did(replay):
    name = "2.32.7-v7-late-host-4threads"
    fault = json.loads((TAPES / name / "truth.json").read_text())["fault"]
    (finding,) = replay(name).diagnose().findings
    assert finding.evidence["lateness_p50_ns"] == pytest.approx(fault["delay_ms"] * 1e6, rel=0.1)
    assert (
        finding.evidence["n_late"] == finding.evidence["n_chances"] == 40 - fault["late_from_seq"]
    )
    assert finding.cost_ns == pytest.approx(30 * fault["delay_ms"] * 1e6, rel=0.1)


def test_a_rank_that_waited_for_the_straggler_is_its_victim(replay):
    assert replay("2.28.9-v5-late-split-4procs").diagnose().findings[0].victims == [3]


def test_a_slow_links_peer_is_in_the_evidence(replay):
    assert replay("2.28.9-v5-slow-sender-4procs").diagnose().findings[0].evidence["peer"] == 3


@pytest.mark.parametrize("share", [0.3, 0.45, 0.6, 0.75, 0.9])
@pytest.mark.parametrize("name", [HEALTHY, "2.32.7-v7-late-host-4threads"])
@pytest.mark.quick(1)
def test_a_tape_cut_off_in_mid_work_is_no_hang(tmp_path, name, share):
    (calls,) = tape_facts.calls_by_process(name)
    (tmp_path / "t.jsonl").write_text(
        "".join(json.dumps(c) + "\n" for c in calls[: int(len(calls) * share)])
    )
    nccl_prof.replay(tmp_path / "t.jsonl", tmp_path / "trace")
    assert "hang" not in [kind for kind, *_ in verdicts(nccl_prof.open(tmp_path / "trace"))]


def with_straggler(folder, name, cause, size):
    """Simulate a job whose rank 5 is slow. Return the finding, and what the fault added."""
    shape = {"nodes": 4, "steps": 12}
    faults = [f"straggler,rank=5,cause={cause},{size}"]
    faulty = nccl_prof.simulate(name, folder, **shape, faults=faults)
    (finding,) = nccl_prof.open(folder).diagnose().findings
    assert (finding.kind, finding.ranks, finding.cause) == ("straggler", [5], cause)
    return finding, faulty.duration_ns - nccl_prof.simulate(name, **shape).duration_ns


@pytest.mark.parametrize(
    ("name", "cause", "size", "tolerance"),
    [
        *((name, "host", "delay=4ms", 0.1) for name in ("ddp", "fsdp", "3d", "moe")),
        *((name, "gpu", "delay=4ms", 0.1) for name in ("3d", "moe")),
        *((name, "gpu", "factor=1.3", 0.1) for name in ("3d", "moe")),
        # Here collectives overlap compute, so a part of the peers' compute cannot be seen.
        *((name, "gpu", "factor=1.3", 0.3) for name in ("ddp", "fsdp")),
        ("fsdp", "gpu", "delay=4ms", 0.3),
    ],
)
@pytest.mark.quick(1)
def test_a_straggler_costs_what_removing_it_saves(tmp_path, name, cause, size, tolerance):
    finding, added_ns = with_straggler(tmp_path, name, cause, size)
    assert finding.cost_ns == pytest.approx(added_ns, rel=tolerance)
    recorded, cured = (nccl_prof.simulate(tmp_path, without_straggler=r) for r in (None, 5))
    assert recorded.duration_ns - cured.duration_ns == pytest.approx(added_ns, rel=tolerance)


def test_a_cost_that_the_trace_cannot_settle_is_given_as_a_range(tmp_path):
    """If the peers' backward pass is never seen, one long kernel and a slow GPU look the same."""
    finding, added_ns = with_straggler(tmp_path, "ddp", "gpu", "delay=4ms")
    assert finding.evidence["cost_min_ns"] == pytest.approx(added_ns, rel=0.1)
    assert finding.cost_ns > finding.evidence["cost_min_ns"]
    assert "the cost is an estimate" in finding.advice


def test_two_faults_with_one_trace_both_lie_in_the_range(tmp_path):
    """A delay of 6 ms at one place, and a GPU that is twice as slow at lighter layers."""
    reduce = Step(op="AllReduce", bytes="25MiB", stream="nccl", wait="main")
    starts_ns, added_ns, findings = [], [], []
    for layer, fault in (("3ms", "delay=6ms"), ("1500us", "factor=2")):
        backward = Step(repeat=7, do=[Step(compute=layer), reduce])
        steps = [Step(compute="6ms"), reduce, backward, Step(compute="1us", wait="nccl")]
        job, folder = Workload(nodes=2, steps=12, jitter=0, step=steps), tmp_path / layer
        faulty = nccl_prof.simulate(job, folder, faults=[f"straggler,rank=3,cause=gpu,{fault}"])
        added_ns.append(faulty.duration_ns - nccl_prof.simulate(job).duration_ns)
        trace = nccl_prof.open(folder)
        rows = trace.query("SELECT start_ns FROM ops ORDER BY rank, seq")
        starts_ns.append([row["start_ns"] for row in rows])
        findings += trace.diagnose().findings
    assert starts_ns[0] == pytest.approx(starts_ns[1], abs=50_000)
    assert added_ns[1] / added_ns[0] == pytest.approx((6 + 7 * 1.5) / 6, rel=0.05)
    ranges = [[each.evidence["cost_min_ns"], each.cost_ns] for each in findings]
    assert ranges == [pytest.approx(added_ns, rel=0.05)] * 2


def test_a_gpu_that_is_slower_throughout_costs_each_of_its_delays(tmp_path):
    faulty = nccl_prof.simulate("3d", tmp_path, steps=8, faults=["straggler,rank=21,factor=1.3"])
    saved_ns = faulty.duration_ns - nccl_prof.simulate("3d", steps=8).duration_ns
    (finding,) = nccl_prof.open(tmp_path).diagnose().findings
    assert (finding.ranks, finding.cause) == ([21], "gpu")
    assert finding.cost_ns == pytest.approx(saved_ns, rel=0.1)


def test_waiting_is_followed_across_communicators(tmp_path, monkeypatch):
    comms = [Comm(name="tp", size=4), Comm(name="dp", stride=4)]
    steps = [Step(compute="2ms"), *(Step(op="AllReduce", bytes="1MiB", comm=c.name) for c in comms)]
    late = workload(
        *steps,
        comm=comms,
        gpus_per_node=8,
        steps=60,
        fault=[Fault(kind="straggler", rank=11, delay="3ms")],
    )
    (finding,) = traced(tmp_path / "whole", late).diagnose().findings
    assert (finding.ranks, finding.victims) == ([11], [8, 9, 10])
    monkeypatch.setenv("NCCL_PROF_SAMPLE", "2")
    assert verdicts(traced(tmp_path / "sampled", late)) == [("straggler", [11], "gpu")]


def test_a_slow_host_is_one_finding(tmp_path):
    fault = Fault(kind="straggler", rank="4-7", cause="host", delay="2ms")
    trace = traced(tmp_path, workload(nodes=4, gpus_per_node=4, fault=[fault]))
    assert verdicts(trace) == [("straggler", [4, 5, 6, 7], "host")]


@pytest.mark.parametrize("stages", [2, 4, 8])
@pytest.mark.quick(1)
def test_a_pipelines_bubble_is_no_fault(tmp_path, stages):
    def sweep(shift):
        calls = [
            Step(op="Recv", shift=-shift, bytes="4MiB"),
            Step(compute="3ms"),
            Step(op="Send", shift=shift, bytes="4MiB"),
        ]
        return Step(do=calls, repeat=3)

    trace = traced(
        tmp_path, workload(sweep(1), sweep(-1), ALL_REDUCE, nodes=stages, gpus_per_node=1)
    )
    assert verdicts(trace) == []


def test_a_very_slow_link_is_not_hidden_by_another_links_hiccups(tmp_path):
    hiccups = Fault(kind="slow_link", rank=0, factor=2, from_step=8)
    slow = Fault(kind="slow_link", rank=2, delay="200ms")
    job = workload(nodes=3, gpus_per_node=1, steps=14, fault=[hiccups, slow])
    assert verdicts(traced(tmp_path, job, events="net"))[0] == ("slow_link", [2], 2)


def test_a_slow_link_is_named_with_network_events_and_hinted_at_without(tmp_path):
    slow = workload(nodes=3, steps=20, fault=[Fault(kind="slow_link", rank=3, factor=3)])
    assert verdicts(traced(tmp_path / "on", slow, events="net")) == [("slow_link", [3], 3)]
    blind = traced(tmp_path / "off", slow).diagnose()
    assert sorted((f.kind, f.cause) for f in blind.findings) == [
        ("slow_channel", 1),
        ("slow_channel", 3),
    ]
    assert "NCCL_PROF_EVENTS=net" in blind.findings[0].advice


def test_a_slow_channel_is_named_with_its_ranks(tmp_path):
    trace = traced(
        tmp_path, "3d", nodes=2, steps=4, faults=["slow_channel,channel=6,rank=9,comm=tp"]
    )
    assert verdicts(trace) == [("slow_channel", [8, 9, 10, 11], 6)]


@pytest.mark.parametrize("cause", ["absent", "queued", "stalled", "dead", "mismatch", "deadlock"])
@pytest.mark.parametrize("name", ["3d", "moe"])
@pytest.mark.quick(1)
def test_the_root_of_a_hang_is_found(tmp_path, name, cause):
    job = Workload(
        base=name,
        nodes=2,
        steps=4,
        clock_skew="3s",
        fault=[Fault(kind="hang", cause=cause, rank=6)],
    )
    trace = traced(tmp_path, job)
    assert verdicts(trace) == [("hang", [6], cause)]
    assert trace.diagnose().findings[0].victims == [rank for rank in range(16) if rank != 6]
    assert verdicts(trace, hang_timeout="2min") == []


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("cause=mismatch,bytes=64", ("hang", [1], "mismatch")),
        ("cause=stalled,peer=3", ("hang", [1], "stalled")),
    ],
)
@pytest.mark.quick(1)
def test_a_wrong_size_and_a_dead_link_are_found(tmp_path, fault, verdict):
    assert verdicts(
        traced(tmp_path, workload(), events="net", faults=[f"hang,rank=1,{fault}"])
    ) == [verdict]


def test_a_hang_shows_even_if_it_was_sampled_out(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_PROF_SAMPLE", "50")
    trace = traced(tmp_path, workload(steps=400), faults=["hang,rank=2,from_step=301"])
    assert trace.query("FROM ops WHERE seq = 301") == []
    assert verdicts(trace) == [("hang", [2], "absent")]


def test_a_hang_with_a_rank_missing_blames_nobody(tmp_path):
    faults = ["hang,rank=2", "data_quality,cause=missing_ranks,rank=2"]
    assert verdicts(traced(tmp_path, workload(), faults=faults)) == [
        ("hang", [], "unknown"),
        ("data_quality", [2], "missing_ranks"),
    ]


@pytest.mark.parametrize(
    ("host", "silent_s", "verdict"),
    [
        ("b", 10, ("hang", [], "unknown")),
        ("b", 40, ("hang", [1], "dead")),
        ("a", 10, ("hang", [1], "dead")),
    ],
)
@pytest.mark.quick(1)
def test_late_files_blame_nobody_until_the_rank_is_plainly_dead(tmp_path, host, silent_s, verdict):
    job(
        f"""
        from scripted import start_only
        plugin = Plugin(PLUGIN, 5)
        for rank, host in enumerate(["a", {host!r}]):
            set_clock(0)
            process = plugin.add_process(source="test", host=host, run_id="r", pid=rank)
            plugin.play(process)
            context = plugin.init(7, None, 2, 2, rank)
            plugin.drive(context, 20, 1, rank=rank)
            if rank == 0:
                start_only(plugin, context, seq=20, at_ns=200_000)
                set_clock({silent_s} * 10**9)
            plugin.flush(process, False)
        """,
        tmp_path,
    )
    assert verdicts(nccl_prof.open(tmp_path)) == [verdict]


def test_a_job_that_was_killed_while_healthy_is_no_hang(tmp_path):
    source = """
        from scripted import start_only
        plugin = Plugin(PLUGIN, 5)
        contexts = [plugin.init(7, None, 1, 2, rank) for rank in range(2)]
        for rank, context in enumerate(contexts):
            plugin.drive(context, 20, 1, rank=rank)
        start_only(plugin, contexts[0], seq=20, at_ns=200_000)
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
        """
    job(source, tmp_path, status=-signal.SIGKILL)
    trace = nccl_prof.open(tmp_path)
    assert trace.query("SELECT count(*) AS n FROM ops WHERE state = 'running'") == [{"n": 1}]
    assert "hang" not in [kind for kind, *_ in verdicts(trace)]


def test_the_command_leads_with_the_finding_and_can_gate_on_it(replay):
    trace = replay("2.32.7-v7-late-gpu-4threads").path
    for command in ("diagnose", "report"):
        finding = cli(command, trace).stdout.split("\n\n")[1]
        assert re.match(r"Rank 3 is (9\d\d µs|1\.0\d ms) late in each step", finding)
    done = cli("diagnose", trace, "--format", "json", "--fail-on", "hang,straggler")
    assert (done.returncode, json.loads(done.stdout)["findings"][0]["ranks"]) == (1, [3])
    assert cli("diagnose", trace, "--fail-on", "hang").returncode == 0
    assert cli("diagnose", trace, "--fail-on", "hung").returncode == 2


def test_with_no_finding_it_says_what_was_checked(replay):
    text = " ".join(cli("diagnose", replay(HEALTHY).path).stdout.split())
    assert "No fault found. Checked for hangs, mismatched calls, stragglers in" in text


def test_ranks_that_take_turns_at_a_gpu_are_not_cleared(replay):
    text = " ".join(cli("diagnose", replay("2.32.7-v7-graph-2procs").path).stdout.split())
    assert "No fault found" not in text
    assert "cannot be cleared: its ranks take turns at one GPU" in text
    assert "Slow links: network events were off" in text


def test_a_gate_fails_on_an_empty_trace(tmp_path):
    job("Plugin(PLUGIN, 5).init(7, None, 1, 2, 0)", tmp_path / "empty")
    assert cli("diagnose", tmp_path / "empty", "--fail-on", "any").returncode == 1
    shutil.copytree(tmp_path / "empty", tmp_path / "other")
    assert cli("diff", tmp_path / "empty", tmp_path / "other", "--fail-over", "10%").returncode == 1


LOSS = "data_quality,cause=lost_records,from_step=3,until_step=5,rank="


@pytest.mark.parametrize("cause", ["absent", "stalled", "mismatch"])
@pytest.mark.parametrize(("sample", "loss"), [("4", []), ("1", [LOSS + "2"]), ("1", [LOSS + "3"])])
@pytest.mark.quick(1)
def test_unrecorded_operations_do_not_move_the_blame_for_a_hang(
    tmp_path, monkeypatch, cause, sample, loss
):
    monkeypatch.setenv("NCCL_PROF_SAMPLE", sample)
    trace = traced(tmp_path, workload(steps=30), faults=[f"hang,rank=2,cause={cause}", *loss])
    hangs = [f for f in trace.diagnose().findings if f.kind == "hang"]
    assert [(f.ranks, f.cause, f.victims) for f in hangs] == [([2], cause, [0, 1, 3])]


def test_a_mismatch_does_not_hide_a_dead_rank(tmp_path):
    faults = ["hang,rank=2,cause=mismatch", "hang,rank=1,cause=dead"]
    assert verdicts(traced(tmp_path, workload(), faults=faults)) == [
        ("hang", [2], "mismatch"),
        ("hang", [1], "dead"),
    ]


@pytest.mark.parametrize(("nodes", "gap"), [(1, "Hangs"), (2, "Stragglers whose GPU is late")])
@pytest.mark.quick(1)
def test_what_cannot_be_seen_without_channels_is_not_called_checked(tmp_path, nodes, gap):
    diagnosis = traced(tmp_path, workload(nodes=nodes), abi=2).diagnose()
    assert gap in [each.partition(":")[0] for each in diagnosis.unchecked]
    assert ("hangs" in diagnosis.checked) == (nodes == 2)


def test_a_hung_job_does_not_pass_for_a_fast_one(tmp_path):
    nccl_prof.simulate(workload(steps=30), tmp_path / "a")
    nccl_prof.simulate(workload(steps=30), tmp_path / "b", faults=["hang,rank=2"])
    result = nccl_prof.diff(tmp_path / "a", tmp_path / "b", fail_over="10%")
    assert (result.passed, "is hung" in result.problem) == (False, True)
