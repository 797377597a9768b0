"""One timeline from clocks that disagree."""

import numpy as np
import pytest

import nccl_prof
import tape_facts
from nccl_prof.reader import groups
from nccl_sim import Comm, Step
from programs import column, rows
from retimed import retime
from simulated import ALL_REDUCE, traced, workload

STARTS = "SELECT start_ns FROM ops ORDER BY comm, func, seq, rank"
BOUNDS = "SELECT clock_error_ns FROM ops JOIN workers USING (worker) ORDER BY comm, func, seq, rank"


def errors_ns(trace, truth_ns, n_ranks):
    """Against rank 0 at each collective, since the timeline as a whole has no truth."""
    apart = (np.array(column(trace, STARTS)) - truth_ns).reshape(-1, n_ranks)
    bounds = np.array(column(trace, BOUNDS)).reshape(-1, n_ranks)
    errors = np.abs(apart - apart[:, :1])[:, 1:]
    return errors, (errors <= bounds[:, 1:]).mean()


@pytest.mark.parametrize("threads_apart", [True, False])
@pytest.mark.parametrize("job", ["healthy", "late-host", "late-gpu"])
@pytest.mark.quick(1)
def test_shifted_ranks_of_one_gpu_are_put_back_together(tmp_path, job, threads_apart):
    name = f"2.32.7-v7-{job}-4threads"
    truth = {}
    for event in tape_facts.events(name, "KernelCh"):
        key = event["parent"]["seqNumber"], event["parent"]["rank"]
        truth[key] = min(truth.get(key, event["pTimer"]), event["pTimer"])
    nccl_prof.replay(retime(name, tmp_path / "tape", 1, threads_apart), tmp_path / "trace")
    errors, covered = errors_ns(
        nccl_prof.open(tmp_path / "trace"), [truth[k] for k in sorted(truth)], 4
    )
    print(
        f"{job}: median {np.median(errors):.0f} ns, worst {errors.max()} ns, {covered:.0%} covered"
    )
    assert np.median(errors) < 10_000
    assert covered >= 0.95


def test_an_hour_of_drift_is_followed(tmp_path):
    steps = Step(compute="1s"), Step(op="AllReduce", bytes="1MiB", channels=1)
    shape = {"nodes": 4, "steps": 3600, "noise": "quiet"}
    truth = traced(tmp_path / "a", workload(*steps, **shape, clock_drift_ppm=0))
    drifting = traced(
        tmp_path / "b", workload(*steps, **shape, clock_drift_ppm=50, clock_skew="5s")
    )
    errors, covered = errors_ns(drifting, column(truth, STARTS), 8)
    print(
        f"an hour: median {np.median(errors):.0f} ns, worst {errors.max()} ns, "
        f"{covered:.0%} covered"
    )
    assert np.median(errors) < 10_000
    assert covered >= 0.95
    # The twin's hosts agree, and no rank of it can start before the last collective has ended.
    gaps = (
        "SELECT min(start_ns) - lag(max(end_ns)) OVER (ORDER BY seq) FROM ops GROUP BY seq OFFSET 1"
    )
    assert all(0.98e9 < gap < 1.02e9 for gap in column(drifting, gaps) if gap is not None)


def test_hosts_that_only_send_to_each_other_are_lined_up(tmp_path):
    steps = [Step(op=op, shift=shift, bytes="8MiB") for op, shift in (("Recv", -1), ("Send", 1))]
    trace = traced(tmp_path, workload(*steps, nodes=4, gpus_per_node=1, clock_skew="2s"))
    spreads = "SELECT max(end_ns) - min(end_ns) FROM ops GROUP BY collective"
    assert max(column(trace, spreads)) < 40_000


def test_hosts_that_never_meet_are_said_not_to_be_aligned(tmp_path):
    step = Step(op="AllReduce", bytes=8, comm="local")
    trace = traced(tmp_path, workload(step, comm=[Comm(name="local", size=2)]))
    found = rows(trace, "SELECT is_aligned, clock_error_ns IS NULL FROM workers ORDER BY worker")
    assert found == [(True, False)] * 2 + [(False, True)] * 2
    assert "No collective joins the clocks of 2 ranks" in trace.diagnose().unchecked[-1]


def test_every_table_moves_together(tmp_path):
    trace = traced(tmp_path, workload(ALL_REDUCE, clock_skew="9s"), events="all")
    for table in ("channels", "transfers"):
        apart = f"SELECT max(abs(t.end_ns - o.end_ns)) FROM {table} t JOIN ops o USING (op)"
        assert column(trace, apart)[0] < 200_000
    assert column(trace, "SELECT max(last_seen_ns) - min(started_ns) FROM processes")[0] < 1e7


@pytest.mark.parametrize("seed", range(5))
def test_grouped_statistics_agree_with_numpy(seed):
    draw = np.random.default_rng(seed)
    a, b = draw.integers(-3, 4, 300), draw.choice([-(2**63), 0, 2**61], 300)
    group, values = groups.factorize(a, b), draw.integers(-(10**12), 10**12, 300)
    assert (group == np.unique(np.stack([a, b], 1), axis=0, return_inverse=True)[1].ravel()).all()
    medians = [np.quantile(values[group == g], 0.5, method="lower") for g in range(group.max() + 1)]
    assert groups.lower_median(values, group).tolist() == medians
    assert groups.ordinals(group).tolist() == [(group[:i] == g).sum() for i, g in enumerate(group)]
