"""Settings on the command line, and sweeps over them."""

import json

import pytest

import nccl_prof
from nccl_sim import Step, Workload
from programs import ROOT, cli

# Between two ranks, an AllReduce sends its whole size each way.
JOB = Workload(
    nodes=2,
    gpus_per_node=1,
    steps=3,
    jitter=0,
    step=[Step(compute="100ms"), Step(op="AllReduce", bytes=10**9)],
)


def test_a_sweep_gives_the_step_time_and_the_share_of_communication():
    swept = nccl_prof.sweep(JOB, {"nic": ["10GB/s", "160Gb/s", 40]})
    assert [row.settings for row in swept.rows] == [
        {"nic_gb_per_s": value} for value in ("10GB/s", "160Gb/s", 40)
    ]
    assert [row.step_ns for row in swept.rows] == pytest.approx([200e6, 150e6, 125e6], rel=0.005)
    shares = [row.communication_share for row in swept.rows]
    assert shares == pytest.approx([1 / 2, 1 / 3, 1 / 5], abs=0.005)
    assert [row.change for row in swept.rows] == pytest.approx([0, -0.25, -0.375], abs=0.005)


def test_communication_that_compute_hides_is_not_counted():
    steps = [Step(op="AllReduce", bytes=10**9, stream="side"), Step(compute="75ms")]
    job = Workload(nodes=2, gpus_per_node=1, jitter=0, step=steps)
    result = nccl_prof.simulate(job, settings={"nic": "10GB/s"})
    assert result.communication_share == pytest.approx(0.25, abs=0.005)


@pytest.mark.parametrize("speed", ["800Gb/s", "800 Gbps", "0.8Tbit/s", "100GB/s", "1e5MB/s", "100"])
def test_a_speed_may_have_any_usual_unit(tmp_path, speed):
    (tmp_path / "plain.toml").write_text('base = "h100"\nparameters.nic_gb_per_s = 100')
    (tmp_path / "unit.toml").write_text(f'base = "h100"\nparameters.nic_gb_per_s = "{speed}"')
    job = Workload(nodes=2, gpus_per_node=2, step=[Step(op="AllToAll", bytes="1GiB")])
    options = {"settings": {"net_pair_gb_per_s": 1e3, "net_channel_gb_per_s": 1e3}}
    expected = nccl_prof.simulate(job, machine=tmp_path / "plain.toml", **options).duration_ns
    assert nccl_prof.simulate(job, **options).duration_ns > 1.9 * expected
    assert (
        nccl_prof.simulate(job, machine=tmp_path / "unit.toml", **options).duration_ns == expected
    )
    options["settings"]["nic"] = speed
    assert nccl_prof.simulate(job, **options).duration_ns == expected


def test_the_command_runs_every_combination_and_writes_no_trace(tmp_path):
    arguments = ["llama3-8b", "--steps", 1, "--set", "layers=2", "--sweep", "nodes=1,2"]
    arguments += ["--sweep", "tp=1, 2"]
    found = json.loads(cli("simulate", *arguments, "--format", "json", cwd=tmp_path).stdout)
    assert [(row["n_ranks"], row["settings"]["tp"]) for row in found["rows"]] == [
        (8, "1"),
        (8, "2"),
        (16, "1"),
        (16, "2"),
    ]
    heading = cli("simulate", *arguments, cwd=tmp_path).stdout.splitlines()[1]
    assert heading.split()[:7] == ["nodes", "tp", "ranks", "run", "step", "change", "communication"]
    assert list(tmp_path.iterdir()) == []


def test_a_sweep_of_a_trace_starts_from_its_recorded_step():
    folder = ROOT / "tests" / "field" / "threads-dp-healthy"
    truth = json.loads((folder / "truth.json").read_text())
    recorded, larger = nccl_prof.sweep(folder, {"nodes": [1, 4]}).rows
    assert recorded.step_ns == pytest.approx(truth["step_p50_ns"], rel=0.02)
    assert larger.n_ranks == 32


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({"nodez": [1]}, {}, "'nodez' is not a setting. Did you mean nodes"),
        ({"nodes": []}, {}, "needs a setting and its values"),
        ({"seed": range(10**9)}, {}, "may have 256 runs"),
        ({"nodes": [2]}, {"nodes": 2}, "nodes is set twice"),
        ({"nic": [2]}, {"settings": {"nic_gb_per_s": 3}}, "both set and swept"),
        ({"nic": ["800gb"]}, {}, "Write 100GB/s for bytes, or 800Gb/s for bits"),
        ({"nic": ["0Gb/s"]}, {}, "not a number from"),
        ({"nodes": [2, 0]}, {}, "^with nodes=0: "),
        ({"tp": [2]}, {}, "this workload has none"),
        ({"nodes": [2]}, {"output": "trace"}, "Leave out --output"),
    ],
)
def test_a_mistake_in_a_sweep_is_named(values, options, message):
    with pytest.raises(nccl_prof.Error, match=message):
        nccl_prof.sweep(JOB, values, **options)
