"""The simulator's time and memory, through the real plugin."""

import pytest

import nccl_prof
from measured import best_of

WORKLOAD = """
[[step]]
compute = "1ms"

[[step]]
op = "AllReduce"
bytes = "25MiB"
channels = 8
"""


@pytest.fixture
def simulate(tmp_path, tell):
    (tmp_path / "w.toml").write_text(WORKLOAD)

    def run(n_ranks, steps, workload=tmp_path / "w.toml"):
        trace = tmp_path / f"{n_ranks}-{steps}"
        shape = ["--nodes", str(n_ranks // 8), "--steps", str(steps)]
        seconds, peak = best_of(1, "simulate", workload, *shape, "-o", trace)
        tell(f"{n_ranks} ranks, {steps} steps: {seconds:.1f} s, {peak / 1e9:.2f} GB")
        return seconds, peak, trace

    return run


def test_a_million_operations_in_ten_seconds(simulate):
    seconds, _, trace = simulate(1024, 1000)
    opened = nccl_prof.open(trace)
    assert opened.overview.notes == []
    assert opened.query("SELECT count(*) AS n FROM channels") == [{"n": 1024 * 1000 * 8}]
    assert seconds <= 10


def test_time_grows_in_step_with_events(simulate):
    seconds = [simulate(1024, steps)[0] for steps in (1000, 4000)]
    assert seconds[1] <= 4 * 1.25 * seconds[0]


@pytest.mark.parametrize("steps", [100, 2000])
def test_16384_ranks_fit_in_4_gb(simulate, steps):
    assert simulate(16_384, steps)[1] < 4e9


@pytest.mark.parametrize("name", ["ddp", "fsdp", "3d", "moe"])
def test_16384_ranks_of_a_shipped_workload_fit_in_4_gb(simulate, name):
    assert simulate(16_384, 6, name)[1] < 4e9


@pytest.mark.parametrize(
    "arguments",
    [
        "llama3-405b",
        "llama3-405b --set nodes_per_leaf=32 --set rails=8 --set oversubscription=4",
        "llama3-8b --nodes 16384 --set fsdp=1",
        "ddp --nodes 16384",
    ],
)
def test_one_step_of_a_very_large_job_with_no_trace(arguments, tell):
    seconds, peak = best_of(1, "simulate", *arguments.split(), "--steps", "1", "--no-trace")
    tell(f"{arguments}: {seconds:.1f} s, {peak / 1e9:.2f} GB")
    assert seconds < 30
    assert peak < 4e9
