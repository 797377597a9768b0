"""Answers questions from summaries, of traces that are gone and of nodes that saw only a part."""

import json
import shutil

import duckdb
import pytest

import nccl_prof
from monitored import Growing, split_by_node, stored, summarise
from nccl_sim import Comm, Step, Workload
from programs import FIELD, ROOT, cli
from simulated import workload

MINUTE_NS = 60 * 10**9
SAMPLE = ROOT / "tests" / "samples" / "summary-1"
DATA_PARALLEL = Step(compute="2s"), Step(op="AllReduce", bytes="4GiB", channels=2)
PIPELINE = {
    "comm": [Comm(name="pp", size=4, stride=2), Comm(name="dp", size=2)],
    "step": [
        Step(op="Recv", comm="pp", shift=-1, bytes="1MiB"),
        Step(compute="500ms"),
        Step(op="Send", comm="pp", shift=1, bytes="1MiB"),
        Step(op="Recv", comm="pp", shift=1, bytes="1MiB"),
        Step(compute="500ms"),
        Step(op="Send", comm="pp", shift=-1, bytes="1MiB"),
        Step(op="AllReduce", comm="dp", bytes="1MiB"),
    ],
}


def as_json(*arguments):
    return json.loads(cli(*arguments, "--format", "json").stdout)


def gathered(tmp_path, job, *faults):
    """Summarise each node's files alone, and return a folder with only those summaries."""
    nccl_prof.simulate(job, tmp_path / "whole", faults=list(faults))
    (folder := tmp_path / "gathered").mkdir()
    for node in split_by_node(tmp_path / "whole", tmp_path / "nodes"):
        assert summarise(node).warnings == []
        for file in node.glob("*.parquet"):
            shutil.copy(file, folder)
    return folder


def long_job(**keys):
    return workload(*DATA_PARALLEL, **{"nodes": 4, "steps": 900} | keys)


def test_gathered_summaries_show_a_slow_host(tmp_path):
    fault = "straggler,node=2,factor=1.2,from_step=300"
    (finding,) = as_json("diagnose", gathered(tmp_path, long_job(), fault))["findings"]
    assert (finding["kind"], finding["hosts"], finding["ranks"]) == ("straggler", ["node2"], [4, 5])
    assert finding["cost_ns"] == pytest.approx(600 * 0.4e9, rel=0.1)
    # A node that only waits for the slow one must not blame the network.
    alone = nccl_prof.open(tmp_path / "nodes" / "node0").diagnose().findings[0]
    assert (alone.kind, alone.cause) == ("slowdown", "unknown")


@pytest.mark.parametrize("cause", ["compute", "network"])
def test_gathered_summaries_place_a_slowdown_within_an_interval(tmp_path, cause):
    fault = f"slowdown,cause={cause},factor=2,from_step=300"
    folder = gathered(tmp_path, long_job(), fault)
    shutil.copytree(tmp_path / "nodes", tmp_path / "whole", dirs_exist_ok=True)
    (truth,) = nccl_prof.open(tmp_path / "whole").query(
        "SELECT min(start_ns) + (SELECT started_unix_ns FROM runs) AS ns FROM ops WHERE seq = 300"
    )
    (finding,) = as_json("diagnose", folder)["findings"]
    assert (finding["kind"], finding["cause"]) == ("slowdown", cause)
    assert abs(finding["since_unix_ns"] - truth["ns"]) <= MINUTE_NS


def test_gathered_summaries_show_a_slow_stage(tmp_path):
    job = Workload(nodes=4, gpus_per_node=2, steps=150, **PIPELINE)
    folder = gathered(tmp_path, job, "slow_stage,stage=2,factor=1.5")
    (finding,) = as_json("diagnose", folder)["findings"]
    assert (finding["kind"], finding["cause"], finding["ranks"]) == ("slow_stage", 2, [4, 5])


def test_summaries_of_a_healthy_job_show_nothing_and_clear_nothing(tmp_path):
    folder = gathered(tmp_path, long_job())
    diagnosis = as_json("diagnose", folder)
    assert (diagnosis["findings"], diagnosis["all_clear"]) == ([], False)
    assert cli("diagnose", folder, "--fail-on", "hang").returncode == 1
    assert "Only summaries are left of this job: 8 ranks on 4 hosts" in cli("report", folder).stdout
    assert "cannot be filtered" in cli("report", folder, "--rank", 1).stderr


@pytest.mark.parametrize("name", sorted(job.name for job in FIELD.glob("*healthy*")))
@pytest.mark.quick(2)
def test_a_healthy_real_job_counts_against_no_host(tmp_path, name):
    shutil.copytree(FIELD / name, tmp_path / "job")
    if not any((tmp_path / "job").glob("*.ncclprof")):
        pytest.skip("this recording is not a trace")
    summarise(tmp_path)
    assert [each["cost_ns"] for each in as_json("hosts", tmp_path)["hosts"]] == [0]


def test_a_fault_in_the_evicted_part_of_a_trace_is_still_found(tmp_path):
    job = long_job(nodes=2, steps=12_000)
    fault = "straggler,rank=3,factor=1.3,from_step=600,until_step=1500"
    nccl_prof.simulate(job, tmp_path / "whole", faults=[fault])
    Growing(tmp_path / "whole", folder := tmp_path / "live" / "job").grow(1)
    summarise(folder)
    for file in folder.glob("*.ncclprof"):
        data = file.read_bytes()
        file.write_bytes(data[data.index(b"\x89NCCLPRF", len(data) // 2) :])
    diagnosis = nccl_prof.open(folder).diagnose()
    (finding,) = (each for each in diagnosis.findings if each.kind != "data_quality")
    assert (finding.ranks, finding.evidence["source"]) == ([3], "summaries")
    assert any("only summaries are left" in each for each in diagnosis.unchecked)
    for file in folder.glob("*.parquet"):
        file.unlink()
    assert [each.kind for each in nccl_prof.open(folder).diagnose().findings] == ["data_quality"]


def test_hosts_tells_a_slow_host_from_a_slow_job(tmp_path):
    faults = {
        "a": ["straggler,rank=5,factor=1.1"],
        "b": ["straggler,rank=5,factor=1.2", "straggler,rank=0,factor=1.05"],
        "c": ["slowdown,factor=2,from_step=100"],
    }
    for name, own in faults.items():
        nccl_prof.simulate(long_job(steps=300), tmp_path / name, faults=own)
    summarise(tmp_path)
    shutil.copytree(tmp_path / "a", tmp_path / "a copy")
    ranking = as_json("hosts", tmp_path)
    found = [(each["host"], each["n_slow_jobs"], each["n_jobs"]) for each in ranking["hosts"]]
    assert found == [("node2", 2, 3), ("node0", 1, 3), ("node1", 0, 3), ("node3", 0, 3)]
    assert ranking["hosts"][0]["cost_ns"] == pytest.approx(300 * (0.2e9 + 0.4e9), rel=0.15)
    assert [(job["folder"], job["kind"]) for job in ranking["slow_jobs"]] == [
        (str(tmp_path / "c"), "slowdown")
    ]


def test_hosts_names_the_gpu_of_a_real_straggler(tmp_path):
    shutil.copytree(FIELD / "threads-hybrid-group", tmp_path / "job")
    summarise(tmp_path)
    (worker, *_) = nccl_prof.open(tmp_path / "job").query("SELECT gpu_uuid FROM workers")
    truth = json.loads((tmp_path / "job" / "truth.json").read_text())
    (gpu,) = as_json("hosts", tmp_path)["gpus"]
    assert gpu["gpu_uuid"] == worker["gpu_uuid"]
    assert gpu["cost_ns"] == pytest.approx(truth["cost_ns"], rel=0.15)


def test_a_summary_of_format_1_opens():
    """The sample is of two hosts for ten minutes. Rank 3 is slow from the fourth."""
    (finding,) = as_json("diagnose", SAMPLE)["findings"]
    assert (finding["kind"], finding["ranks"]) == ("straggler", [3])
    assert as_json("query", SAMPLE, "SELECT sum(n_ops) n FROM summaries") == [{"n": 4 * 270}]


def test_a_newer_format_is_refused_by_name(tmp_path):
    file = tmp_path / "a.000000.summary.parquet"
    metadata = """KV_METADATA {nccl_prof: '{"version": 2}'}"""
    duckdb.connect().execute(f"COPY (SELECT 1) TO '{file}' (FORMAT parquet, {metadata})")
    done = cli("diagnose", tmp_path)
    assert (done.returncode, "Upgrade nccl-prof" in done.stderr) == (2, True)


def test_hosts_says_how_to_make_summaries(tmp_path):
    done = cli("hosts", tmp_path)
    assert (done.returncode, "nccl-prof monitor" in done.stderr) == (2, True)


def test_weights_that_are_scattered_at_start_up_make_no_stages(tmp_path):
    shutil.copytree(FIELD / "torch-healthy-tp-dp", tmp_path / "job")
    summarise(tmp_path)
    assert stored(tmp_path, "count(stage), count(*) > 0") == [(0, True)]
