"""The time and memory that `query` takes to print a large result."""

import subprocess

import pytest

from measured import NCCL_PROF, best_of, make_trace

N_RANKS, N_OPS_PER_RANK = 64, 156_252  # These make just over ten million rows.
MAX_BYTES = 700e6


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return make_trace(tmp_path_factory.mktemp("query") / "trace", N_RANKS, N_OPS_PER_RANK, 2)


@pytest.mark.parametrize("table", ["ops", "ops_wide"])
def test_ten_million_rows_as_csv(trace, tell, table):
    seconds, peak_bytes = best_of(1, "query", trace, f"FROM {table}", "--format", "csv")
    tell(f"{table} as CSV: {seconds:.1f} s, {peak_bytes / 1e6:.0f} MB")
    assert peak_bytes < MAX_BYTES


def test_every_row_arrives(trace):
    command = [NCCL_PROF, "query", trace, "SELECT op FROM ops", "--format", "csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as query:
        assert sum(1 for _ in query.stdout) == 1 + N_RANKS * N_OPS_PER_RANK


@pytest.mark.parametrize("format", ["json", "table"])
def test_a_million_rows_in_the_other_formats(trace, tell, format):
    sql = "FROM ops WHERE op < 1000000"
    seconds, peak_bytes = best_of(1, "query", trace, sql, "--format", format)
    tell(f"A million rows as {format}: {seconds:.1f} s, {peak_bytes / 1e6:.0f} MB")
    assert peak_bytes < MAX_BYTES
