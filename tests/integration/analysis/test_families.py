"""The report's rows by family, all-to-all as one operation, and which channels are compared."""

import csv
import json

import pytest

import nccl_prof
from nccl_sim import Step
from programs import ROOT, cli, rows
from simulated import traced, workload

FIELD = ROOT / "tests" / "field"
MIB = 1 << 20


@pytest.mark.parametrize("nodes", [4, 64])
@pytest.mark.quick(1)
def test_a_hybrid_jobs_report_fits_one_screen(tmp_path, nodes):
    nccl_prof.simulate("3d", tmp_path, nodes=nodes)
    lines = cli("report", tmp_path).stdout.splitlines()
    assert len(lines) <= 60
    assert max(map(len, lines)) <= 80
    starts = {tuple(line.split()[:2]) for line in lines}
    assert {("tp", "AllReduce"), ("pp", "Send"), ("pp", "Recv"), ("dp", "AllReduce")} <= starts


def test_a_familys_row_agrees_with_sql_over_its_communicators(tmp_path):
    nccl_prof.simulate("3d", tmp_path, steps=4)
    trace = nccl_prof.open(tmp_path)
    sql = """SELECT count(*), median(duration_ns), quantile_cont(duration_ns, 0.99),
        sum(waiting_ns) / sum(duration_ns), 2 * 3 / 4 * sum(bytes) / sum(transfer_ns)
        FROM ops JOIN comms USING (comm) WHERE name LIKE 'tp:%'"""
    (row,) = [each for each in trace.report().families if each.family == "tp"]
    found = row.calls, row.p50_ns, row.p99_ns, row.waiting_share, row.transfer_busbw_gb_per_s
    assert found == pytest.approx(rows(trace, sql)[0], rel=1e-5)


def test_the_json_keeps_its_rows_by_communicator_and_an_option_shows_them(tmp_path):
    nccl_prof.simulate("3d", tmp_path, steps=2)
    report = json.loads(cli("report", tmp_path, "--format", "json").stdout)
    assert sum(row["comm"].startswith("tp:") for row in report["operations"]) == 8
    assert 'AllReduce on "tp:r0-3"' in cli("report", tmp_path, "--by", "comm").stdout
    assert "tp:r0-3" not in cli("report", tmp_path).stdout


def test_an_inferred_family_can_be_chosen_by_its_name():
    report = nccl_prof.open(FIELD / "threads-dp-healthy").report(comm="dp")
    assert {row.comm for row in report.operations} == {"world"}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Run an all-to-all, to which rank 1 comes 5 ms late, and then a ring of sends, three times."""
    steps = [
        Step(compute="5ms", ranks=1),
        Step(op="AllToAll", bytes="64MiB"),
        Step(op="SendRecv", bytes="1MiB", sync=True),
    ]
    return traced(tmp_path_factory.mktemp("mixed"), workload(*steps, steps=3, jitter=0))


def test_an_all_to_all_is_one_call_of_its_whole_size(mixed):
    by_func = {row.func: row for row in mixed.report().families}
    assert {func: row.calls for func, row in by_func.items()} == dict.fromkeys(
        ["AlltoAll", "Send", "Recv"], 3 * 4
    )
    row = by_func["AlltoAll"]
    assert (row.min_bytes, row.bytes) == (64 * MIB, 64 * MIB)
    (alone,) = nccl_prof.predict(
        "h100", op="AllToAll", nodes=2, gpus_per_node=2, bytes=64 * MIB
    ).rows
    assert row.transfer_busbw_gb_per_s == pytest.approx(alone.busbw_gb_per_s, rel=0.01)
    assert row.waiting_share * row.total_ns == pytest.approx(3 * 3 * 5e6, rel=0.02)


def test_the_filter_for_all_to_all_takes_its_messages_and_no_others(mixed, tmp_path):
    assert [row.func for row in mixed.report(op="alltoall").families] == ["AlltoAll"]
    assert {row.bytes for row in mixed.channels(op="all_to_all").channels} == {16 * MIB}
    mixed.export(tmp_path, to="csv", tables="ops", op="alltoall")
    with (tmp_path / "ops.csv").open() as file:
        sizes = [int(row["bytes"]) for row in csv.DictReader(file)]
    assert sizes == [16 * MIB] * (3 * 4 * 4 * 2)
    mixed.export(tmp_path / "trace.json", to="perfetto", op="alltoall")
    assert (tmp_path / "trace.json").stat().st_size > 0


def test_a_channel_is_compared_only_with_those_that_carry_the_same_operations(tmp_path):
    # Most operations of this size use channels 0 and 1 alone, and so take longer.
    steps = [
        Step(op="AllReduce", bytes="32MiB", channels=2, repeat=3),
        Step(op="AllReduce", bytes="32MiB", channels=8),
    ]
    found = traced(tmp_path, workload(*steps, steps=4, jitter=0)).channels()
    slowest, *_, fastest = found.across_ranks
    assert slowest.p50_ns > 2 * fastest.p50_ns
    assert max(abs(row.vs_median) for row in found.channels + found.across_ranks) < 0.01
