"""Checks the findings for transformers whose collectives overlap compute, on several streams.

The truth is the fault that was injected, and the time that it added to the simulated run.
"""

import pytest

import nccl_prof
from nccl_sim import Model, Workload

LAYOUTS = {
    "tp and fsdp": {"tp": 4, "fsdp": 4},
    "tp and dp": {"tp": 4, "dp": 4},
    "fsdp": {"fsdp": 16},
    "hybrid sharding": {"fsdp": 8, "dp": 2},
    "experts": {"preset": "mixtral-8x7b", "ep": 4, "fsdp": 16},
}
# Each fault has the kind, the cause and the ranks of its one finding.
FAULTS = {
    "straggler,rank=3,cause=gpu,factor=1.3": ("straggler", "gpu", [3]),
    "straggler,node=1,factor=1.1,from_step=6": ("straggler", "gpu", list(range(8, 16))),
    "straggler,rank=1,cause=host,delay=300ms,from_step=5": ("straggler", "host", [1]),
    "straggler,rank=1,cause=gpu,delay=300ms": ("straggler", "gpu", [1]),
}


def transformer(**layout):
    return Workload(steps=16, model=Model(**{"preset": "llama3-8b", "layers": 8} | layout))


def diagnose(folder, job, *faults):
    result = nccl_prof.simulate(job, folder, faults=faults)
    return result, nccl_prof.open(folder).diagnose()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.quick(3)
def test_only_the_slow_ranks_are_named_and_not_their_partners(tmp_path, layout, fault):
    job = transformer(**LAYOUTS[layout])
    result, diagnosis = diagnose(tmp_path, job, fault)
    assert [(each.kind, each.cause, each.ranks) for each in diagnosis.findings] == [FAULTS[fault]]
    added_ns = result.duration_ns - nccl_prof.simulate(job).duration_ns
    assert diagnosis.findings[0].cost_ns == pytest.approx(added_ns, rel=0.3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.quick(1)
def test_uneven_work_blames_no_rank(tmp_path, layout):
    job = transformer(**LAYOUTS[layout])
    _, diagnosis = diagnose(tmp_path, job, "imbalance,cause=work,spread=0.3")
    assert [(each.kind, each.cause) for each in diagnosis.findings] == [("imbalance", "work")]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.quick(1)
def test_a_healthy_job_is_cleared(tmp_path, layout):
    assert diagnose(tmp_path, transformer(**LAYOUTS[layout]))[1].all_clear


@pytest.mark.parametrize(
    ("layout", "expected"),
    [("tp and fsdp", {"tp": False, "fsdp": True}), ("hybrid sharding", {"fsdp": True, "dp": True})],
)
@pytest.mark.quick(1)
def test_the_report_says_which_families_overlap_compute(tmp_path, layout, expected):
    nccl_prof.simulate(transformer(**LAYOUTS[layout]), tmp_path)
    families = nccl_prof.open(tmp_path).report().steps.families
    assert {f.family: f.overlaps_compute for f in families if f.family != "world"} == expected


def test_the_chunks_of_an_interleaved_pipeline_are_one_step(tmp_path):
    job = transformer(layers=32, tp=2, pp=4, dp=2, batch=16, chunks=2)
    nccl_prof.simulate(job, tmp_path, steps=6)
    assert nccl_prof.open(tmp_path).report().steps.n_steps == 6
