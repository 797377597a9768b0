"""Metrics, and the dashboard and alerts that use them."""

import json
import re
import shutil
import subprocess
import time

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import nccl_prof
import tape_facts
from labelled import training
from nccl_prof.analysis.metrics import MAX_SERIES
from nccl_sim import Comm, Step
from programs import HOSTILE_NAMES, NCCL_PROF, ROOT, execute
from simulated import traced, workload

SHIPPED = ROOT / "examples" / "prometheus"
LATE = "2.32.7-v7-late-gpu-4threads"
LABEL_ORDER = ["comm", "op", "le", "reason", "kind", "host", "action"]
JOB_LABELS = {"trace", "job_id", "run"}
needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool"), reason="promtool is not installed"
)


def samples_in(file):
    """Map each sample's name and label values, apart from the job's, to its value."""
    samples = {}
    for family in text_string_to_metric_families(file.read_text()):
        for sample in family.samples:
            names = sorted(sample.labels.keys() - JOB_LABELS, key=LABEL_ORDER.index)
            key = sample.name.removeprefix("nccl_prof_"), *(sample.labels[name] for name in names)
            samples[key] = sample.value
    return samples


def metrics(trace, folder, **filters):
    trace.export(folder / "job.prom", to="prometheus", **filters)
    return samples_in(folder / "job.prom")


def test_counters_and_histograms_are_the_tapes(replay, tmp_path):
    times = np.zeros((2, 4, 40, 4))
    for channel in tape_facts.events(LATE, "KernelCh"):
        op, end = channel["parent"], channel["states"][0]["pTimer"]
        at = op["rank"], op["seqNumber"], channel["channelId"]
        times[(slice(None), *at)] = channel["pTimer"] % 10**13, end % 10**13
    starts = times[0].min(axis=2)
    seconds = {
        "latency": (times[1].max(axis=2) - starts) / 1e9,
        "lateness": (starts - starts.min(axis=0)) / 1e9,
    }
    found = metrics(replay(LATE), tmp_path)
    assert found["operations_total", "world", "AllReduce"] == 160
    assert found["bytes_total", "world", "AllReduce"] == 160 * op["count"] * 4
    for name, values in seconds.items():
        assert found[f"{name}_seconds_sum", "world", "AllReduce"] == pytest.approx(
            values.sum(), rel=0.01
        )
        for bound in ("0.0005", "0.002", "+Inf"):
            assert (
                found[f"{name}_seconds_bucket", "world", "AllReduce", bound]
                == (values <= float(bound)).sum()
            )
    assert found["culprit_rank", "straggler"] == replay(LATE).diagnose().findings[0].ranks[0]
    assert metrics(replay(LATE), tmp_path, rank=1)["operations_total", "world", "AllReduce"] == 40


def test_the_metrics_have_the_documented_names_types_and_labels(replay, tmp_path):
    replay(LATE).export(tmp_path / "job.prom", to="prometheus")
    text = (tmp_path / "job.prom").read_text()
    assert dict(re.findall(r"^# TYPE nccl_prof_(\w+) (\w+)$", text, re.MULTILINE)) == {
        "operations_total": "counter",
        "bytes_total": "counter",
        "waiting_seconds_total": "counter",
        "latency_seconds": "histogram",
        "lateness_seconds": "histogram",
        "lost_operations_total": "counter",
        "oldest_unfinished_age_seconds": "gauge",
        "ranks": "gauge",
        "last_write_timestamp_seconds": "gauge",
        "job_exited": "gauge",
        "findings": "gauge",
        "culprit_rank": "gauge",
        "host_findings": "gauge",
        "step_seconds": "gauge",
    }
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    assert {sample.labels["trace"] for sample in samples} == {replay(LATE).path.name}
    bounds = [sample.labels["le"] for sample in samples if "le" in sample.labels]
    assert {"1e-05", "0.5", "1", "100", "+Inf"} < set(bounds)


def test_a_hang_shows_its_age(tmp_path):
    trace = traced(tmp_path / "trace", workload(), faults=["hang,rank=2,cause=absent"])
    found, (hang,) = metrics(trace, tmp_path), trace.diagnose().findings
    assert found["oldest_unfinished_age_seconds",] == pytest.approx(hang.cost_ns / 1e9, rel=0.01)
    assert (found["culprit_rank", "hang"], found["job_exited",]) == (2, 0)


@pytest.mark.slow
def test_labels_are_bounded_however_many_communicators_there_are(tmp_path):
    comms = [Comm(name=f"c{n}", size=2) for n in range(MAX_SERIES + 6)]
    steps = [Step(op="AllReduce", bytes=8, comm=comm.name) for comm in comms]
    found = metrics(traced(tmp_path / "trace", workload(*steps, comm=comms, steps=1)), tmp_path)
    counts = {key[1]: n for key, n in found.items() if key[0] == "operations_total"}
    assert (len(counts), counts["other"], sum(counts.values())) == (
        MAX_SERIES + 1,
        6 * 4,
        len(comms) * 4,
    )


@pytest.mark.slow
def test_following_a_growing_trace_counts_each_operation_once(tmp_path):
    job = workload(Step(compute="100ms"), Step(op="AllReduce", bytes=64, channels=8), steps=3000)
    whole = metrics(traced(tmp_path / "whole", job), tmp_path)
    files = {file.name: file.read_bytes() for file in (tmp_path / "whole").iterdir()}
    (tmp_path / "live").mkdir()

    def grow(share):
        for lag, (name, data) in enumerate(files.items()):
            with (tmp_path / "live" / name).open("ab") as file:
                file.write(data[file.tell() : int(len(data) * share) - 99 * lag * (share < 1)])

    grow(0.3)
    out, counts = tmp_path / "live.prom", [0]
    command = [*NCCL_PROF, "export", tmp_path / "live", "--to", "prometheus", "-o", out, "--follow"]
    with subprocess.Popen([*command, "--interval", "0.1s"], stdout=subprocess.DEVNULL) as process:
        try:
            for share in (0.65, 1):
                deadline = time.monotonic() + 60
                while (
                    not out.exists()
                    or (n := samples_in(out).get(("operations_total", "world", "AllReduce"), 0))
                    <= counts[-1]
                ):
                    assert time.monotonic() < deadline
                    time.sleep(0.05)
                counts.append(n)
                grow(share)
            assert process.wait(60) == 0
        finally:
            process.kill()
    found = samples_in(out)
    assert counts[-1] < 4 * 3000
    for key in (key for key in whole if key[0].startswith(("operations", "bytes", "latency"))):
        assert found[key] == pytest.approx(whole[key])
    assert [file.name for file in tmp_path.glob(".*")] == []


@needs_promtool
@pytest.mark.parametrize("name", HOSTILE_NAMES[2:])
def test_promtool_accepts_the_metrics(tmp_path, name):
    training(tmp_path / name, name).export(tmp_path / "job.prom", to="prometheus")
    done = execute(["promtool", "check", "metrics"], input=(tmp_path / "job.prom").read_text())
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@needs_promtool
def test_the_alerts_and_the_dashboard_are_valid_and_use_metrics_that_exist(replay, tmp_path):
    panels = json.loads((SHIPPED / "dashboard.json").read_text())["panels"]
    queries = [t["expr"].replace("$__rate_interval", "1m") for p in panels for t in p["targets"]]
    rules = [{"record": f"q{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    done = execute(["promtool", "check", "rules", SHIPPED / "alerts.yml", tmp_path / "rules.yml"])
    assert done.returncode == 0, done.stdout + done.stderr
    used = {
        name
        for file in SHIPPED.iterdir()
        for name in re.findall(r"nccl_prof_(\w+)", file.read_text())
    }
    only_from_the_monitor = {"bandwidth_bytes_per_second"}
    assert used - only_from_the_monitor <= {name for name, *_ in metrics(replay(LATE), tmp_path)}


def test_two_traces_with_one_name_have_different_series(tmp_path):
    label_sets = []
    for parent in ("a", "b"):
        traced(tmp_path / parent / "trace", workload()).export(
            tmp_path / "job.prom", to="prometheus"
        )
        first, *_ = text_string_to_metric_families((tmp_path / "job.prom").read_text())
        label_sets.append(first.samples[0].labels)
    assert label_sets[0]["trace"] == label_sets[1]["trace"] == "trace"
    assert label_sets[0] != label_sets[1]


@needs_promtool
@pytest.mark.parametrize(("has_exited", "firing"), [(0, 1), (1, 0)])
def test_the_hang_alert_fires_only_while_the_job_is_there(tmp_path, has_exited, firing):
    series = {"oldest_unfinished_age_seconds": "0+60x10", "job_exited": f"{has_exited}+0x10"}
    query = {
        "expr": 'count(ALERTS{alertname="NcclJobHung",alertstate="firing"})',
        "eval_time": "9m",
    }
    test = {
        "interval": "1m",
        "input_series": [
            {"series": f'nccl_prof_{n}{{trace="t"}}', "values": v} for n, v in series.items()
        ],
        "promql_expr_test": [query | {"exp_samples": [{"labels": "{}", "value": 1}] * firing}],
    }
    (tmp_path / "test.yml").write_text(
        json.dumps({"rule_files": [str(SHIPPED / "alerts.yml")], "tests": [test]})
    )
    done = execute(["promtool", "test", "rules", tmp_path / "test.yml"])
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "options",
    [
        {"to": "csv", "follow": True},
        {"to": "prometheus", "merge": "x"},
        {"to": "prometheus", "interval": 1},
    ],
)
def test_an_option_for_another_kind_is_refused(replay, tmp_path, options):
    with pytest.raises(nccl_prof.Error, match="is only for"):
        replay(LATE).export(tmp_path / "out", **options)
