"""Workloads that are worked out from a transformer's shape and its parallelism."""

import json
import random
import re
from collections import defaultdict
from dataclasses import fields

import pytest

import nccl_prof
from nccl_sim import Model, Workload
from nccl_sim.workload.training import symmetry
from programs import ROOT, cli, rows, value

# This is the model of tests/support/torch_transformer.py.
SMALL = {"layers": 3, "hidden": 128, "heads": 8, "kv_heads": 4, "ffn": 352, "vocab": 1000}
SMALL |= {"sequence_length": 32, "micro_batch": 2}
PYTORCH_CASES = {
    "fsdp": {"fsdp": 4, "vocab": 1002},
    "fsdp_accumulate": {"fsdp": 4, "vocab": 1002, "batch": 16},
    "hsdp": {"dp": 2, "fsdp": 2, "vocab": 1002},
    "tp": {"tp": 4},
    "tp_no_sp": {"tp": 4, "sequence_parallel": False},
    "fsdp_tp": {"fsdp": 2, "tp": 2},
    "ddp": {"dp": 4, "vocab": 1002, "bucket": int(0.52 * 2**20)},
}
# Messages take next to no time on this machine, so only compute and the schedule are left.
INSTANT = {"launch_us": 0.001, "nvlink": "1000TB/s", "nic": "1000TB/s"}


def job(job_keys=None, **model):
    return Workload(**{"jitter": 0} | (job_keys or {}), model=Model(**model))


def calls_of_rank_0(folder):
    sql = """SELECT c.name, func, dtype, bytes FROM ops JOIN workers USING (worker)
        JOIN comms c USING (comm) WHERE world_rank = 0 ORDER BY call_ns"""
    by_comm = defaultdict(list)
    for name, func, dtype, n_bytes in rows(nccl_prof.open(folder), sql):
        by_comm[name.partition(":")[0]].append((func, dtype.removeprefix("nccl").lower(), n_bytes))
    return by_comm


@pytest.mark.parametrize("case", PYTORCH_CASES)
@pytest.mark.quick(3)
def test_the_calls_are_those_that_pytorch_made_on_a_real_gpu(tmp_path, case):
    recorded = calls_of_rank_0(ROOT / "tests" / "samples" / "pytorch-transformer" / case)
    nccl_prof.simulate(job(**SMALL | PYTORCH_CASES[case]), tmp_path)
    generated = calls_of_rank_0(tmp_path)
    assert generated.pop("world") == [("AllReduce", "float32", 4)]  # The gradients' norm.
    # A recorded communicator is named after its ranks. Those of the inner one are neighbours.
    names = ["world"] if len(generated) == 1 else ["r0-1", "r0,2"]
    steps = [generated[role] for role in ("tp", "fsdp", "dp") if role in generated]
    assert sorted(recorded) == sorted(names)
    for name, step in zip(names, steps, strict=True):
        # Start-up and the first step have calls of their own. Two whole steps follow them.
        assert recorded[name][-2 * len(step) :] == 2 * step


def test_ddps_first_bucket_is_small_by_default(tmp_path):
    nccl_prof.simulate(job(**SMALL | {"dp": 4, "vocab": 1002}), tmp_path)
    # PyTorch 2.13 made these two buckets.
    assert [size for _, _, size in calls_of_rank_0(tmp_path)["dp"]] == [1_054_208, 2_187_264]


@pytest.mark.parametrize(
    ("preset", "n_parameters"),
    [
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
        ("mixtral-8x7b", 46_702_792_704),
    ],
)
@pytest.mark.quick(1)
def test_a_preset_has_the_published_number_of_parameters(tmp_path, preset, n_parameters):
    nccl_prof.simulate(job(preset=preset, dp=2), tmp_path)
    assert sum(size for _, _, size in calls_of_rank_0(tmp_path)["dp"]) == 4 * n_parameters


def test_compute_follows_the_usual_count_of_flops():
    result = nccl_prof.simulate(job(preset="llama3-8b", dp=2, batch=8, flops="500TFLOP/s"))
    n_multiplied = 8_030_261_248 - 128_256 * 4096  # The embedding is only looked up.
    flops = 4 * 8192 * (6 * n_multiplied + 12 * 32 * 4096 * 8192)
    compute_ns = result.step_ns * (1 - result.communication_share)
    assert compute_ns == pytest.approx(flops / 500e12 * 1e9, rel=0.002)


@pytest.mark.parametrize(
    ("schedule", "pp", "chunks", "n_micro_batches"),
    [
        ("1f1b", 4, 1, 8),
        ("1f1b", 8, 1, 3),
        ("gpipe", 4, 1, 8),
        ("interleaved", 4, 2, 8),
        ("interleaved", 2, 4, 2),
        ("interleaved", 8, 3, 16),
    ],
)
def test_a_pipelines_bubble_is_as_the_formula_says(schedule, pp, chunks, n_micro_batches):
    # With a vocabulary of one, the last stage has no more work than the others.
    shape = {"preset": "llama3-8b", "layers": 24, "vocab": 1, "flops": "1TFLOP/s"}
    model = job(**shape, schedule=schedule, pp=pp, chunks=chunks, batch=n_micro_batches)
    result = nccl_prof.simulate(model, settings=INSTANT)
    # Filling and draining the pipeline idles each stage for pp - 1 passes through one chunk.
    bubble = (pp - 1) / (chunks * n_micro_batches)
    assert result.communication_share == pytest.approx(bubble / (1 + bubble), abs=0.002)


def test_experts_get_each_token_once_for_each_active_expert(tmp_path):
    nccl_prof.simulate(job(preset="mixtral-8x7b", layers=2, ep=4, dp=8), tmp_path)
    calls = calls_of_rank_0(tmp_path)
    sent = sum(size for func, _, size in calls["ep"] if func == "Send")
    # Each layer sends them out and takes them back, forward and backward.
    assert sent == 2 * 4 * (4096 * 2 * 4096 * 2)
    n_own_expert_weights = 2 * 2 * 3 * 4096 * 14_336
    assert sum(size for _, _, size in calls["expert-dp"]) == 4 * n_own_expert_weights


def random_model(draw):
    pp, chunks = draw.choice([(1, 1), (2, 1), (3, 1), (2, 2), (4, 2), (3, 3)])
    data = draw.choice([{"dp": 2}, {"fsdp": 2}, {"dp": 2, "fsdp": 4}, {"dp": 4}])
    experts = draw.choice([{}, {"experts": 4, "active_experts": 2, "ep": draw.choice([1, 2])}])
    n_micro_batches = pp * draw.randint(1, 3) if chunks > 1 else draw.randint(1, 7)
    return (
        SMALL
        | data
        | experts
        | {
            "layers": pp * chunks * draw.randint(1, 2),
            "sequence_length": draw.choice([32, 16_384]),  # Only small sends are buffered.
            "tp": draw.choice([1, 2]),
            "pp": pp,
            "chunks": chunks,
            "schedule": "interleaved" if chunks > 1 else draw.choice(["1f1b", "gpipe"]),
            "batch": 2 * data.get("dp", 1) * data.get("fsdp", 1) * n_micro_batches,
        }
    )


@pytest.mark.parametrize("seed", range(25))
def test_any_model_finishes_even_with_uneven_ranks(seed):
    model = job({"steps": 2, "jitter": 30}, **random_model(random.Random(seed)))
    result = nccl_prof.simulate(model, faults=["imbalance,cause=work,spread=0.9"], seed=seed)
    assert (result.n_steps, result.hung_ranks) == (2, [])


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.quick(2)
def test_a_model_that_is_written_out_runs_the_same(tmp_path, seed):
    keys = [
        f"{key} = {json.dumps(each)}" for key, each in random_model(random.Random(seed)).items()
    ]
    (tmp_path / "model.toml").write_text("\n".join(["steps = 2", "[model]", *keys]))
    fault = "straggler,rank=1,factor=1.5"
    written = tmp_path / "steps.toml"
    cli("simulate", tmp_path / "model.toml", "--fault", fault, "--write-workload", written)
    assert "[model]" not in written.read_text()
    before = nccl_prof.simulate(tmp_path / "model.toml", faults=[fault])
    after = nccl_prof.simulate(written)
    assert (after.duration_ns, after.n_ops) == (before.duration_ns, before.n_ops)


def test_writing_a_workload_keeps_a_file_that_is_there(tmp_path):
    (tmp_path / "w.toml").write_text("mine")
    assert "exists" in cli("simulate", "llama3-8b", "--write-workload", tmp_path / "w.toml").stderr
    assert (tmp_path / "w.toml").read_text() == "mine"


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"tp": 4, "pp": 2, "fsdp": "auto"}, {}),
        ({"pp": 2, "chunks": 2}, {"settings": {"nodes_per_leaf": 2, "oversubscription": 16}}),
        ({"tp": 2, "fsdp": 8}, {"faults": ["straggler,rank=77,factor=1.5"]}),
        ({"experts": 16, "ep": 16, "fsdp": "auto"}, {"faults": ["slow_nic,node=9,factor=4"]}),
        ({"tp": 8, "pp": 2}, {"faults": ["slow_stage,stage=0,factor=2"]}),
    ],
)
def test_a_few_replicas_take_as_long_as_the_whole_job(monkeypatch, model, options):
    workload = job({"nodes": 16}, preset="llama3-8b", layers=4, **model)
    whole = nccl_prof.simulate(workload, **options)
    monkeypatch.setattr(symmetry, "_CALLS_WORTH_SIMULATING", 1)
    few = nccl_prof.simulate(workload, **options)
    assert "Only some replicas" in " ".join(few.not_modelled)
    assert "Only some replicas" not in " ".join(whole.not_modelled)
    assert few.step_ns == pytest.approx(whole.step_ns, rel=0.002)
    assert few.n_ops == whole.n_ops


@pytest.mark.slow
def test_the_profiler_finds_the_grid_and_the_steps_of_a_model(tmp_path):
    model = job({"nodes": 2, "steps": 6, "jitter": 1}, preset="llama3-8b", layers=4, tp=4, pp=2)
    nccl_prof.simulate(model, tmp_path)
    assert "TP 4 x PP 2 x DP 2" in " ".join(cli("report", tmp_path).stdout.split())
    assert value(nccl_prof.open(tmp_path), "SELECT count(DISTINCT step) FROM steps") == 6


@pytest.mark.parametrize(
    ("nodes", "model", "key"),
    [
        (4, {"tp": 3}, "tp"),
        (4, {"tp": 16}, "tp"),  # The model has 8 kv_heads.
        (5, {"pp": 5}, "pp"),
        (16, {"layers": 80, "tp": 8, "pp": 6}, "pp"),  # 5 fits the layers, but not the ranks.
        (3, {"tp": 8, "pp": 2}, "pp"),
        (4, {"tp": 8, "dp": 3}, "dp"),
        (4, {"tp": 8, "dp": 2}, "dp"),
        (4, {"fsdp": 5}, "fsdp"),
        (4, {"fsdp": 4, "dp": 3}, "dp"),
        (4, {"pp": 4, "chunks": 3}, "chunks"),
        (4, {"batch": 50}, "batch"),
        (4, {"pp": 4, "chunks": 2, "batch": 48}, "batch"),
        (4, {"heads": 48}, "heads"),
        (4, {"kv_heads": 5}, "kv_heads"),
        (4, {"ep": 2}, "ep"),
        (4, {"experts": 8, "ep": 3}, "ep"),
        (1, {"experts": 8, "ep": 8, "tp": 4}, "ep"),
        (4, {"experts": 2, "active_experts": 3}, "active_experts"),
    ],
)
def test_a_degree_that_does_not_fit_is_named_with_a_value_that_does(nodes, model, key):
    with pytest.raises(nccl_prof.Error, match=f"^Workload, model, {key}: ") as error:
        nccl_prof.simulate(job({"nodes": nodes}, preset="llama3-8b", **model))
    fit = int(re.search(rf"\b{key} = (\d+) would fit", str(error.value))[1])
    mended = job({"nodes": nodes}, preset="llama3-8b", **model | {key: fit})
    assert nccl_prof.simulate(mended).n_steps == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[model]\nlayers = 4", "model: hidden is missing"),
        ('[model]\npreset = "llama-8b"', "line 2, model, preset: .* Did you mean llama3-8b"),
        ('base = "llama3-8b"\n[model]\nflops = 400', "line 3, model, flops: .* Write it as"),
        ('base = "llama3-8b"\n[model]\ndtype = "bf17"', "line 3, model, dtype: .* not a data type"),
        ('base = "llama3-8b"\n[model]\nbatch = 64e6', "batch: .* items that a step may have"),
        ('base = "llama3-8b"\n[model]\nhidden = 64e6', "the limit is 1 TiB"),
        ('base = "llama3-8b"\nnodes = 100_000', "up to 262,144 if it writes no trace"),
        ('base = "llama3-8b"\n[[step]]\nhost = "1ms"', "with a .model. has no"),
    ],
)
def test_a_mistake_in_a_model_is_named(tmp_path, text, message):
    (tmp_path / "w.toml").write_text(text)
    with pytest.raises(nccl_prof.Error, match=message):
        nccl_prof.simulate(tmp_path / "w.toml")


def test_a_job_too_large_for_a_trace_is_refused_only_if_one_is_asked_for(tmp_path):
    with pytest.raises(nccl_prof.Error, match=r"the limit is 65,536.* Or write no trace"):
        nccl_prof.simulate("llama3-8b", tmp_path / "trace", nodes=16_384)
    assert not (tmp_path / "trace").exists()


def test_the_manual_lists_every_key():
    manual = (ROOT / "docs" / "reference" / "models.md").read_text()
    assert [each.name for each in fields(Model) if f"`{each.name}`" not in manual] == []


@pytest.mark.parametrize(
    "model",
    [
        {"tp": 2, "layers": 16, "batch": 32},
        {"tp": 2, "pp": 2, "layers": 16, "batch": 32},
        {"tp": 2, "pp": 2, "fsdp": 2, "layers": 16, "batch": 32},
        {"pp": 4, "schedule": "gpipe", "layers": 8, "batch": 16},
        {"tp": 2, "fsdp": 2, "layers": 80},
        {"tp": 2, "pp": 2, "layers": 40, "batch": 32},
    ],
)
@pytest.mark.parametrize("n_steps", [3, 7])
@pytest.mark.quick(1)
def test_the_profiler_takes_no_layer_or_micro_batch_for_a_step(tmp_path, model, n_steps):
    workload = job({"nodes": 1, "steps": n_steps, "jitter": 1}, preset="llama3-8b", **model)
    simulated = nccl_prof.simulate(workload, tmp_path)
    report = nccl_prof.open(tmp_path).report()
    assert report.steps.n_steps == n_steps
    assert report.steps.p50_ns == pytest.approx(simulated.step_ns, rel=0.02)
    assert "straggler" not in [finding.kind for finding in report.diagnosis.findings]


@pytest.mark.slow
def test_steps_of_many_seconds_keep_their_calls_together(tmp_path):
    nccl_prof.simulate("llama3-70b", tmp_path, nodes=8, steps=6, settings={"batch": 32})
    trace = nccl_prof.open(tmp_path)
    sql = "SELECT min(own_ns) / max(own_ns) FROM steps WHERE step > 0"
    assert value(trace, sql) > 0.9
    assert trace.diagnose().all_clear
