"""Checks the diagnosis of real jobs against what was done to them. See tests/field/README.md."""

import functools
import json

import pytest

import nccl_prof
from programs import FIELD, ROOT

# The folders beside a checkout have more such jobs, and are used where they exist.
FOLDERS = [ROOT.parent / "shared" / "field", ROOT.parent / "shared" / "cases" / "verdicts", FIELD]
JOBS = {path.parent.name: path.parent for each in FOLDERS for path in each.glob("*/truth.json")}
TRUTHS = {name: json.loads((JOBS[name] / "truth.json").read_text()) for name in sorted(JOBS)}


def jobs_with(key):
    return [name for name, truth in TRUTHS.items() if key in truth]


@functools.cache
def report_of(name):
    with nccl_prof.open(JOBS[name]) as trace:
        return trace.report()


def faults_of(name):
    return [each for each in report_of(name).diagnosis.findings if each.kind != "data_quality"]


@pytest.mark.parametrize("name", jobs_with("kinds"))
def test_the_first_finding_is_the_fault(name):
    truth, first = TRUTHS[name], faults_of(name)[0]
    assert first.kind in truth["kinds"]
    assert (first.ranks, first.cause) == (truth["ranks"], truth.get("cause", first.cause))


@pytest.mark.parametrize("name", jobs_with("kinds"))
def test_no_later_finding_blames_the_innocent(name):
    truth = TRUTHS[name]
    guilty = {*truth["ranks"], *truth.get("may_name", [])}
    false_alarms = [
        each.summary
        for each in faults_of(name)[1:]
        if each.kind in ("slow_channel", "slow_link")
        or not guilty.issuperset(each.ranks)
        or not (each.ranks or each.kind in truth.get("may_find", []))
    ]
    assert false_alarms == []


@pytest.mark.parametrize("name", sorted(TRUTHS.keys() - jobs_with("kinds")))
def test_a_healthy_job_has_no_finding(name):
    assert faults_of(name) == []


@pytest.mark.parametrize("name", jobs_with("all_clear"))
def test_the_all_clear_is_earned(name):
    assert report_of(name).diagnosis.all_clear is TRUTHS[name]["all_clear"]


@pytest.mark.parametrize("name", jobs_with("never_drain"))
def test_sound_hardware_is_not_drained(name):
    assert "drain" not in [each.action for each in faults_of(name)]


@pytest.mark.parametrize("name", jobs_with("since_step"))
def test_the_onset_is_placed_within_three_steps(name):
    assert faults_of(name)[0].since_step == pytest.approx(TRUTHS[name]["since_step"], abs=3)


@pytest.mark.parametrize("name", jobs_with("cost_ns"))
def test_the_cost_is_what_the_job_lost(name):
    truth = TRUTHS[name]
    tolerance = truth.get("cost_tolerance", 0.3 if "overlap" in name else 0.15)
    assert faults_of(name)[0].cost_ns == pytest.approx(truth["cost_ns"], rel=tolerance)


@pytest.mark.parametrize("name", jobs_with("n_steps"))
def test_the_steps_are_those_that_the_job_counted(name):
    assert report_of(name).steps.n_steps == pytest.approx(TRUTHS[name]["n_steps"], abs=3)


@pytest.mark.parametrize("name", jobs_with("step_p50_ns"))
def test_a_step_takes_as_long_as_the_job_measured(name):
    assert report_of(name).steps.p50_ns == pytest.approx(TRUTHS[name]["step_p50_ns"], rel=0.02)


@pytest.mark.parametrize(
    ("name", "grid"),
    [
        ("threads-dp-healthy", {"dp": 8}),
        ("threads-hybrid-group", {"tp": 2, "dp": 4}),
        ("threads-pipe-stage", {"pp": 4, "dp": 2}),
        ("torch-fsdp-loader", {"fsdp": 4}),
        ("torch-healthy-tp-dp", {"tp": 2, "dp": 2}),
        ("torch-healthy-pipeline", {"pp": 4}),
    ],
)
def test_the_grid_is_the_one_that_the_job_set_up(name, grid):
    assert report_of(name).shape.grid == grid


@pytest.mark.parametrize(
    ("name", "overlaps"), [("threads-overlap-throttle", True), ("threads-dp-healthy", False)]
)
def test_collectives_on_a_second_stream_are_said_to_overlap_compute(name, overlaps):
    assert [each.overlaps_compute for each in report_of(name).steps.families] == [overlaps]
