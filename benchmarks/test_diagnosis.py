"""How often `diagnose` is right on simulated faults, and how fast it is."""

import os
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import fault_trials
import nccl_prof
from measured import best_of
from nccl_sim import Fault, Step, Workload

# The rules were tuned on seeds below this.
FIRST_SEED = 70_000
N_FAULTY, N_HEALTHY = 500, 200


def in_parallel(function, items):
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(function, items))


@pytest.fixture(scope="module")
def trials():
    return in_parallel(fault_trials.with_fault, range(FIRST_SEED, FIRST_SEED + N_FAULTY))


def test_every_finding_is_right(trials, tell):
    by_kind = defaultdict(list)
    for trial in trials:
        by_kind[trial.kind].append(trial.is_right)
    tell("\n".join(f"{kind}: {sum(right)} of {len(right)}" for kind, right in by_kind.items()))
    tell("\n".join(trial.description for trial in trials if not trial.is_right))
    assert np.mean([trial.is_right for trial in trials]) >= 0.98


def test_no_healthy_rank_is_drained(trials):
    assert [trial.description for trial in trials if trial.drains_a_healthy_rank] == []


@pytest.mark.parametrize("workload", fault_trials.WORKLOADS)
def test_a_cost_is_what_the_fault_added(trials, workload, tell):
    bound = 0.3 if workload in fault_trials.OVERLAPPING else 0.1
    own = [t for t in trials if t.cost_error is not None and t.workload == workload]
    misses = [f"{t.cost_error:+.0%} {t.description}" for t in own if abs(t.cost_error) > bound]
    median = np.median([abs(trial.cost_error) for trial in own])
    score = f"{workload}: {len(own) - len(misses)} of {len(own)} within {bound:.0%}"
    tell("\n".join([f"{score}, median {median:.1%}", *misses]))
    assert len(misses) == 0


def test_an_onset_is_placed_within_three_steps(trials, tell):
    own = [trial for trial in trials if trial.onset_error is not None]
    misses = [f"{t.onset_error:+} {t.description}" for t in own if abs(t.onset_error) > 3]
    tell("\n".join([f"{len(own) - len(misses)} of {len(own)} onsets within 3 steps", *misses]))
    assert len(misses) == 0


def test_healthy_jobs_get_an_all_clear(tell):
    found = in_parallel(fault_trials.healthy, range(FIRST_SEED, FIRST_SEED + N_HEALTHY))
    alarms = [trial.description for trial in found if not trial.is_right]
    tell("\n".join([f"{len(alarms)} of {N_HEALTHY} were not cleared", *alarms]))
    assert len(alarms) <= N_HEALTHY // 100
    assert not any(trial.drains_a_healthy_rank for trial in found)


def _is_caught(case):
    fault, seed = case
    steps = [Step(compute="5ms"), Step(op="AllReduce", bytes="25MiB", channels=8)]
    job = {"nodes": 4, "steps": 100, "seed": seed, "step": steps}
    events = "net" if fault.kind == "slow_link" else None
    findings = fault_trials.diagnosed(job, [fault], events).findings
    return [(each.kind, 11 in each.ranks) for each in findings] == [(fault.kind, True)]


@pytest.mark.parametrize(
    ("keys", "size", "sizes"),
    [
        (
            {"kind": "straggler", "cause": "gpu"},
            "delay",
            ["400us", "200us", "150us", "100us", "50us"],
        ),
        (
            {"kind": "straggler", "cause": "host"},
            "delay",
            ["400us", "200us", "150us", "100us", "50us"],
        ),
        ({"kind": "slow_channel", "channel": 2}, "factor", [1.5, 1.2, 1.1, 1.05, 1.02]),
        ({"kind": "slow_link"}, "factor", [2, 1.5, 1.3, 1.2, 1.1]),
    ],
)
def test_the_smallest_fault_that_is_caught(keys, size, sizes, tell):
    cases = [(Fault(**keys, rank=11, **{size: each}), seed) for each in sizes for seed in range(4)]
    caught = np.reshape(in_parallel(_is_caught, cases), (len(sizes), -1)).sum(axis=1)
    tell(f"{keys}, of 4: {dict(zip(sizes, caught.tolist(), strict=True))}")
    assert caught[0] == 4


def test_ten_million_channel_records(tmp_path, tell):
    steps = [Step(compute="5ms"), Step(op="AllReduce", bytes="25MiB", channels=8)]
    faults = ["straggler,rank=11,delay=3ms", "slow_channel,channel=6"]
    nccl_prof.simulate(Workload(nodes=128, steps=1221, step=steps), tmp_path, faults=faults)
    seconds, peak = best_of(1, "diagnose", tmp_path)
    tell(f"1,024 ranks, 10 million records, two faults: {seconds:.1f} s, {peak / 1e9:.2f} GB")
    assert seconds <= 15
    assert peak <= 2e9
