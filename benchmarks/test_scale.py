"""Measures the memory and the time that large traces take, alone and under MPI."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import nccl_prof
from measured import NCCL_PROF, best_of, bytes_in, make_trace
from nccl_sim import Step, Workload

MPIEXEC = Path(sys.executable).with_name("mpiexec")


@pytest.fixture(scope="module")
def ten_million(tmp_path_factory):
    return make_trace(tmp_path_factory.mktemp("ten"), 1024, 1224, 8)


@pytest.fixture(scope="module")
def hundred_million(tmp_path_factory):
    return make_trace(tmp_path_factory.mktemp("hundred"), 4096, 3052, 8)


@pytest.mark.parametrize("command", ["report", "diagnose"])
def test_a_hundred_million_records(ten_million, hundred_million, command, tell):
    small_s, _ = best_of(2, command, ten_million)
    seconds, peak = best_of(1, command, hundred_million)
    tell(f"{command}: {seconds:.0f} s, {seconds / small_s:.1f} times as long, {peak / 1e9:.2f} GB")
    assert peak <= 1e9
    assert seconds <= 12 * small_s


def test_four_processes_at_the_disk_cap(tmp_path, tell):
    trace = make_trace(tmp_path, 4, 22_000_000, 8)
    seconds, peak = best_of(1, "report", trace)
    tell(f"four processes, {bytes_in(trace) / 1e9:.1f} GB: {seconds:.0f} s, {peak / 1e9:.2f} GB")
    assert bytes_in(trace) > 3.5 * 2**30
    assert peak <= 1e9


def test_16384_ranks(tmp_path, tell):
    steps = [Step(compute="1ms"), Step(op="AllReduce", bytes="25MiB", channels=8)]
    faults = ["straggler,rank=11,delay=500us"]
    nccl_prof.simulate(Workload(nodes=2048, steps=400, step=steps), tmp_path, faults=faults)
    seconds, peak = best_of(1, "report", tmp_path)
    tell(f"16,384 ranks, {bytes_in(tmp_path) / 1e6:.0f} MB: {seconds:.0f} s, {peak / 1e9:.2f} GB")
    assert peak <= 1e9


def test_the_least_memory_limit(ten_million, tell):
    seconds, peak = best_of(1, "report", ten_million, "--memory-limit", "600MB")
    tell(f"within 600 MB: {seconds:.1f} s, {peak / 1e9:.2f} GB")
    assert peak <= 600e6


def test_mpi_ranks_with_a_core_each(tmp_path, tell):
    trace = make_trace(tmp_path, 1024, 3 * 1224, 8)
    counts = [n for n in (1, 2, 4, 8, 16) if n <= len(os.sched_getaffinity(0))]
    arguments, seconds = ["report", trace, "--mpi"], {}
    for n in counts * 3:
        took, _ = best_of(1, *arguments, launcher=[MPIEXEC, "-bind-to", "hwthread", "-n", str(n)])
        seconds[n] = min(took, seconds.get(n, took))
    tell("; ".join(f"{n}: {s:.1f} s, {seconds[1] / s:.2f}×" for n, s in seconds.items()))
    assert seconds[1] / seconds[2] >= 1.6


@pytest.mark.parametrize(("job", "steps"), [("ddp", 12), ("ddp", 100), ("3d", 8), ("3d", 40)])
def test_a_hang_among_16384_ranks_is_named_however_long_the_job_has_run(tmp_path, job, steps, tell):
    faults = [f"hang,rank=7000,from_step={steps - 1}"]
    nccl_prof.simulate(job, tmp_path, nodes=2048, steps=steps, faults=faults)
    seconds, peak = best_of(3, "diagnose", tmp_path)
    tell(f"16,384 ranks of {job}, hung after {steps} steps: {seconds:.1f} s, {peak / 1e9:.2f} GB")
    done = subprocess.run(
        [NCCL_PROF, "diagnose", tmp_path, "--format", "json"], capture_output=True
    )
    assert [each["ranks"] for each in json.loads(done.stdout)["findings"]] == [[7000]]
    assert seconds <= 10
