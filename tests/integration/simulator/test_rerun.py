"""Tests `simulate TRACE`, which runs a recorded job again."""

import json

import pytest

import nccl_prof
import tape_facts
from nccl_sim import Fault, Step
from programs import TAPE_NAMES, cli, rows, value
from simulated import workload

LATE_HOST = "2.32.7-v7-late-host-4threads"


@pytest.mark.parametrize("name", ["ddp", "fsdp", "3d", "moe"])
@pytest.mark.quick(1)
def test_a_simulated_trace_runs_again_in_its_own_time(tmp_path, name):
    faults = ["straggler,rank=5,delay=2ms,every=2"]
    first = nccl_prof.simulate(name, tmp_path / "first", nodes=2, steps=6, faults=faults)
    again = nccl_prof.simulate(tmp_path / "first", tmp_path / "again")
    assert again.duration_ns == pytest.approx(first.duration_ns, rel=0.001)
    calls = """SELECT world_rank, name, func, seq, peer, bytes, dtype, algo, n_channels
        FROM ops JOIN workers USING (worker) JOIN comms USING (comm) ORDER BY ALL"""
    assert rows(nccl_prof.open(again.trace), calls) == rows(nccl_prof.open(first.trace), calls)


def test_on_another_machine_it_takes_what_the_workload_takes_there(tmp_path):
    nccl_prof.simulate("3d", tmp_path, steps=4)
    there = nccl_prof.simulate("3d", machine="a100", steps=4)
    moved = nccl_prof.simulate(tmp_path, machine="a100")
    assert moved.duration_ns == pytest.approx(there.duration_ns, rel=0.01)
    assert moved.change == pytest.approx(
        there.duration_ns / moved.recorded_duration_ns - 1, abs=0.01
    )
    assert moved.change > 0.1


@pytest.mark.parametrize("name", TAPE_NAMES)
@pytest.mark.quick(2)
def test_a_real_trace_runs_again_in_its_own_time(replay, name):
    assert abs(nccl_prof.simulate(replay(name).path).change) < 0.02


@pytest.mark.slow
def test_late_host_runs_in_its_own_time_on_a_machine_fitted_to_it(replay, tmp_path):
    trace, machine = replay(LATE_HOST).path, tmp_path / "machine.toml"
    assert cli("calibrate", trace, "-o", machine).returncode == 0
    result = json.loads(cli("simulate", trace, "--machine", machine, "--format", "json").stdout)
    first_ns = min(event["t"] for event in tape_facts.events(LATE_HOST, "CollApi"))
    last_ns = max(event["stop_t"] for event in tape_facts.events(LATE_HOST, "KernelCh"))
    assert result["duration_ns"] == pytest.approx(last_ns - first_ns, rel=0.02)
    transfer_ns = value(replay(LATE_HOST), "SELECT median(transfer_ns) FROM collectives")
    (row,) = nccl_prof.predict(machine, gpus_per_node=4, bytes="1MiB").rows
    assert (row.duration_ns, row.extrapolated) == (pytest.approx(transfer_ns, rel=0.02), False)


@pytest.mark.parametrize(
    "keys",
    [
        {"clock_skew": "20ms"},
        {"fault": [Fault(kind="data_quality", cause="missing_ranks", rank=[0, 3])]},
        {"fault": [Fault(kind="data_quality", cause="lost_records", rank=1, every=3)]},
        {"fault": [Fault(kind="hang", rank=1)]},
    ],
)
@pytest.mark.parametrize("machine", [None, "h100"])
@pytest.mark.quick(1)
def test_an_imperfect_trace_runs_again(tmp_path, keys, machine):
    nccl_prof.simulate(workload(steps=400, **keys), tmp_path)
    result = nccl_prof.simulate(tmp_path, machine=machine)
    assert result.n_ranks == 4
    assert abs(result.change) < (0.06 if machine else 0.001)


def test_a_trace_keeps_its_own_steps(replay):
    done = cli("simulate", replay(LATE_HOST).path, "--steps", 4)
    assert (done.returncode, "only a workload takes steps" in done.stderr) == (2, True)


def test_a_small_send_stays_eager_where_clocks_disagree(tmp_path):
    calls = [("Send", {"shift": 1}), ("AllReduce", {}), ("Recv", {"shift": -1})]
    steps = [Step(op=op, bytes=4096, **keys) for op, keys in calls]
    nccl_prof.simulate(workload(*steps, nodes=4, gpus_per_node=1, clock_skew="100us"), tmp_path)
    assert nccl_prof.simulate(tmp_path, machine="h100").n_ops == 10 * 10
