"""Diagnoses random programs that have one bug, and that are killed at a random time."""

import json
import sys

import pytest

import nccl_prof
from programs import ROOT, execute

SECOND_NS = 10**9


def diagnosed(folder, seed, kind):
    program = ROOT / "tests" / "support" / "random_programs.py"
    command = [sys.executable, program, seed, kind, folder / "truth.json"]
    done = execute(command, {"NCCL_PROF_DIR": folder / "trace"})
    assert done.returncode == 0, done.stderr
    diagnosis = nccl_prof.open(folder / "trace").diagnose()
    faults = [each for each in diagnosis.findings if each.kind in ("hang", "mismatch")]
    return json.loads((folder / "truth.json").read_text()), diagnosis, faults


@pytest.mark.parametrize("seed", range(90))
@pytest.mark.quick(7)
def test_no_innocent_rank_is_named_and_no_stuck_job_is_cleared(tmp_path, seed):
    truth, diagnosis, faults = diagnosed(tmp_path, seed, "bug")
    assert {rank for each in faults for rank in each.ranks} <= set(truth["suspects"])
    assert "drain" not in [each.action for each in diagnosis.findings]
    if truth["stuck_for_ns"] > 0:
        assert not diagnosis.all_clear
    if truth["stuck_for_ns"] > 3 * SECOND_NS:
        assert "hang" in [each.kind for each in faults]
    if truth["has_finished"] and truth["bug"] in ("count", "dtype", "root"):
        assert [(each.kind, each.cause) for each in faults] == [("mismatch", truth["bug"])]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.quick(2)
def test_a_healthy_job_that_is_killed_has_no_fault(tmp_path, seed):
    assert diagnosed(tmp_path, seed, "healthy")[2] == []
