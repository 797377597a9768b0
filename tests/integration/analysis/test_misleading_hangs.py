"""Checks jobs whose traces point at an innocent rank, or hide a hang."""

import shutil
import textwrap

import pytest

import nccl_prof
from programs import FIELD, job
from simulated import traced


def faults_in(trace):
    findings = trace.diagnose().findings
    return [
        (f.kind, f.cause, f.ranks, f.action) for f in findings if f.kind in ("hang", "mismatch")
    ]


def faults_of(folder, program, **settings):
    """Run a program once for each `rank`, and return the faults that are found."""
    body = textwrap.indent(textwrap.dedent(program), "    ")
    job(f"from handmade_ranks import ranks\nfor rank in ranks():\n{body}", folder, **settings)
    return faults_in(nccl_prof.open(folder))


def test_the_one_rank_with_true_times_is_not_blamed_for_a_hang_of_all(tmp_path):
    program = """
        for step in range(201):
            is_stale = step >= 100 and rank.number != 5
            rank.call(10 + 10 * step, ends=step < 200 or is_stale, stale_ms=10 * is_stale)
        rank.stop(60_000)
        """
    assert faults_of(tmp_path, program) == [("hang", "stalled", [], "investigate")]


@pytest.mark.parametrize("sample", ["1", "10"])
def test_a_sender_that_finished_is_not_blamed_though_its_send_was_not_sampled(tmp_path, sample):
    program = """
        for step in range(55):
            func, ends = ["Send", "Recv"][rank.number % 2], (step, rank.number) != (54, 3)
            rank.call(10 + 10 * step, func, peer=rank.number ^ 1, ends=ends)
        rank.stop(60_000)
        """
    assert [fault[:3] for fault in faults_of(tmp_path, program, sample=sample)] == [
        ("hang", "stalled", [3])
    ]


@pytest.mark.parametrize("n_channels", [1, 2])
@pytest.mark.parametrize("is_hung", [False, True])
def test_a_rank_is_not_blamed_because_nccl_skipped_the_start_of_a_channel(
    tmp_path, n_channels, is_hung
):
    program = f"""
        for step in range(50):
            rank.call(10 + 10 * step, comm=rank.host)
        if rank.number == 2:
            rank.call_with_a_skipped_start(600, rank.host, {n_channels})
        else:
            rank.call(600, comm=rank.host)
        if {is_hung} and rank.number != 6:
            rank.call(700, ends=False)
        rank.stop(60_000)
        """
    expected = [("hang", "absent", [6], "investigate")] if is_hung else []
    assert faults_of(tmp_path, program) == expected


def test_a_root_that_has_finished_its_broadcast_is_not_waiting(tmp_path):
    program = """
        rank.call(10)
        if rank.number == 0:
            rank.call(1000, "Broadcast")
        rank.stop(20_000)
        """
    assert faults_of(tmp_path, program) == []


def test_work_on_another_communicator_does_not_hide_a_hang(tmp_path):
    program = """
        rank.call(10)
        if rank.number != 2:
            rank.call(1000, ends=False)
        for second in range(2, 100):
            rank.call(1000 * second, comm=rank.host)
        rank.stop(100_000)
        """
    assert faults_of(tmp_path, program) == [("hang", "absent", [2], "investigate")]


def test_many_mismatches_on_one_communicator_do_not_hide_one_on_another(tmp_path):
    program = """
        rank.call(5)
        for step in range(40):
            is_wrong = rank.number == 1 or (rank.number, step) == (6, 30)
            rank.call(10 + 10 * step, comm=rank.host, count=1024 + is_wrong)
        rank.stop(1000, exits=True)
        """
    assert [fault[2] for fault in faults_of(tmp_path, program)] == [[1], [6]]


@pytest.mark.parametrize("cause", ["absent", "queued", "stalled"])
@pytest.mark.quick(1)
def test_a_rank_that_loses_its_records_is_not_blamed(tmp_path, cause):
    faults = [f"hang,rank=3,cause={cause}", "data_quality,cause=lost_records,rank=5"]
    ((_, _, ranks, _),) = faults_in(traced(tmp_path, "ddp", steps=20, faults=faults))
    assert ranks in ([3], [])


def test_a_rank_whose_file_was_cut_short_has_not_failed(tmp_path):
    shutil.copytree(FIELD / "torch-hang-mesh", tmp_path / "trace")
    first = min((tmp_path / "trace").glob("*.000000.ncclprof"))
    first.write_bytes(first.read_bytes()[: first.stat().st_size // 2])
    assert faults_in(nccl_prof.open(tmp_path / "trace")) == [("hang", "unknown", [], "investigate")]
