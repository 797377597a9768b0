"""Checks what is said of hangs and crashes, and of the cases in which none could be seen."""

import json

import pytest

import nccl_prof
from dumps import Job
from nccl_prof import hang_at_end
from nccl_sim import Step
from programs import FIELD, ROOT, cli
from simulated import traced, workload

SAMPLES = ROOT / "tests" / "samples"


def said(*arguments):
    return " ".join(cli(*arguments).stdout.split())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (
            "torch-hang-both-receive",
            "rank 2 waits to receive from rank 3, and rank 3 waits to receive from rank 2; "
            "neither sends",
        ),
        ("torch-hang-root", "called Broadcast with root 3"),
        ("dumps-finished-wrong-count", "409,600 elements"),
        ("dumps-finished-wrong-count", "409,598 elements"),
        ("hang-broadcast-size", "25,503,912 elements"),
    ],
)
@pytest.mark.quick(2)
def test_the_calls_that_disagree_are_given_exactly(name, words):
    assert words in said("diagnose", FIELD / name)


def test_the_table_puts_the_culprit_first():
    rows = nccl_prof.open(FIELD / "torch-crash-exception").diagnose().last_calls
    assert [(row.ranks, row.state, row.process) for row in rows] == [
        ([2], "finished", "exited"),
        ([0, 1, 3], "running", "alive"),
    ]


def test_a_job_that_ends_cleanly_has_no_table():
    assert nccl_prof.open(FIELD / "torch-healthy-tp-dp").diagnose().last_calls == []


@pytest.mark.parametrize(
    ("cause", "action"),
    [
        ("stalled", "drain"),
        ("dead", "restart"),
        ("mismatch", "fix_code"),
        ("absent", "investigate"),
    ],
)
def test_only_a_stall_among_calls_that_agree_is_drained(tmp_path, cause, action):
    (finding,) = (
        traced(tmp_path, workload(), faults=[f"hang,rank=2,cause={cause}"]).diagnose().findings
    )
    assert (finding.action, finding.hosts, finding.since_step) == (action, ["node1"], 4)


def test_a_hang_that_could_not_be_seen_fails_the_gate(tmp_path):
    nccl_prof.replay(SAMPLES / "tape-deadlock", tmp_path)
    for trace in (tmp_path, FIELD / "torch-hang-never-joins", SAMPLES / "trace-symmetric-graph"):
        done = cli("diagnose", trace, "--fail-on", "hang")
        assert (done.returncode, "Not checked. Hangs" in done.stdout) == (1, True)


def test_calls_that_can_never_be_timed_do_not_look_queued():
    trace = nccl_prof.open(SAMPLES / "trace-symmetric-graph")
    assert trace.diagnose().findings == []
    assert [row.state for row in trace.diagnose().last_calls] == ["called"]


def test_a_hang_in_destroy_blames_nobody():
    finding = nccl_prof.open(SAMPLES / "trace-destroy-hang").diagnose().findings[0]
    assert (finding.kind, finding.ranks, finding.action) == ("hang", [], "investigate")


@pytest.mark.parametrize("as_json", [False, True])
def test_a_dump_shows_the_users_line_and_not_pytorchs(tmp_path, as_json):
    job = Job(range(4)).done(0).waiting(0, without=[2])
    for entry in (entry for entries in job.entries.values() for entry in entries):
        line = 10 if entry["state"] == "completed" else 20
        entry["frames"] = [
            {"name": "all_reduce", "filename": "/env/site-packages/torch/c10d.py", "line": 1},
            {"name": "step", "filename": "/job/train.py", "line": line},
            {"name": "<module>", "filename": "/job/train.py", "line": 99},
        ]
    rows = nccl_prof.open(job.write(tmp_path, as_json=as_json)).diagnose().last_calls
    assert [row.place for row in rows] == ["/job/train.py:10 in step", "/job/train.py:20 in step"]


@pytest.mark.parametrize(
    ("name", "words"),
    [("graph-eager-hang", "never called"), ("torch-wrong-count", "32,768 elements")],
)
@pytest.mark.quick(1)
def test_the_page_has_the_finding(tmp_path, name, words):
    nccl_prof.open(FIELD / name).report(html=tmp_path / "page.html")
    assert words in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("cause", ["absent", "queued", "stalled", "dead", "mismatch", "deadlock"])
@pytest.mark.parametrize("steps", [1210, 1297, 3000])
@pytest.mark.quick(2)
def test_the_end_of_a_trace_alone_names_the_hang(tmp_path, monkeypatch, cause, steps):
    """A segment holds about 1,300 of these steps, so some hangs begin just after a new one."""
    step = Step(compute="1ms"), Step(op="AllReduce", bytes="4MiB", channels=8)
    faults = [f"hang,rank=2,cause={cause},from_step={steps - 2}"]
    nccl_prof.simulate(workload(*step, steps=steps, run_ahead=1), tmp_path, faults=faults)
    monkeypatch.setattr(hang_at_end, "MIN_TRACE_BYTES", 0)
    (finding,) = hang_at_end.hang_at_end(tmp_path, None, None, {}).findings
    assert (finding.cause, finding.ranks, finding.victims) == (cause, [2], [0, 1, 3])


def test_the_end_of_a_healthy_trace_is_no_answer(tmp_path, monkeypatch):
    nccl_prof.simulate(workload(), tmp_path)
    monkeypatch.setattr(hang_at_end, "MIN_TRACE_BYTES", 0)
    assert hang_at_end.hang_at_end(tmp_path, None, None, {}) is None


@pytest.mark.parametrize("bug", ["both-receive", "frozen", "mesh", "root", "uneven"])
def test_the_end_of_a_real_trace_alone_names_the_hang(monkeypatch, bug):
    name = f"torch-hang-{bug}"
    truth = json.loads((FIELD / name / "truth.json").read_text())
    monkeypatch.setattr(hang_at_end, "MIN_TRACE_BYTES", 0)
    (finding,) = hang_at_end.hang_at_end(FIELD / name, None, "3s", {}).findings
    assert finding.ranks == truth["ranks"]
