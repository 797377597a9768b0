"""The faults of real training jobs, the 1F1B workload, and the noise of a healthy run."""

import numpy as np
import pytest

import nccl_prof
from nccl_sim import Comm, Fault, Step, Workload
from programs import ROOT, column, rows
from simulated import ALL_REDUCE, traced, workload

EXACT = {"jitter": 0, "clock_drift_ppm": 0}
MS = 1_000_000
MIB = 1 << 20
# A gap also holds the fixed costs of a call and a launch, which come to 32 µs at most.
FIXED_COSTS_MS = 0.04
ALL_TO_ALL = Step(op="AllToAll", bytes="4MiB")
EXPERT_LAYER = [Step(compute="1ms"), ALL_TO_ALL, Step(compute="2ms"), ALL_TO_ALL]


def by_rank(trace, expression):
    """Return a value for each kernel, with a row for each world rank."""
    found = rows(
        trace,
        f"""SELECT list(x ORDER BY start_ns) FROM (
                SELECT world_rank, start_ns, {expression} AS x FROM (
                    SELECT world_rank, min(call_ns) AS call_ns, min(start_ns) AS start_ns,
                        max(end_ns) AS end_ns
                    FROM ops JOIN workers USING (worker) GROUP BY world_rank, comm, kernel)
                WINDOW own AS (PARTITION BY world_rank ORDER BY start_ns))
            GROUP BY world_rank ORDER BY world_rank""",
    )
    return np.array([values for (values,) in found], float)


def gaps_ms(trace, until="start_ns"):
    """Return the time before each kernel, from the end of the one before. The first is NaN."""
    return by_rank(trace, f"{until} - lag(end_ns) OVER own") / MS


def durations_ns(trace):
    return by_rank(trace, "end_ns - start_ns")


def transfers_ns(trace):
    """Return each collective's time on the rank that came last."""
    return durations_ns(trace).min(axis=0)


def about_ms(expected):
    return pytest.approx(np.array(expected, float), abs=FIXED_COSTS_MS)


def predicted_ns(op, size, **options):
    result = nccl_prof.predict("h100", op=op, nodes=2, gpus_per_node=2, bytes=size, **options)
    return result.rows[0].duration_ns


def paused_steps(folder, fault, **keys):
    """Return, for each rank, the steps from 1 on in which its host called over 10 ms late."""
    trace = traced(folder, workload(**(EXACT | keys)), faults=[fault])
    return [np.flatnonzero(own > 10).tolist() for own in gaps_ms(trace, "call_ns")]


PAUSES = "imbalance,cause=pauses,delay=12ms,every=7,from_step=1"


def test_each_rank_pauses_once_in_every_period(tmp_path):
    for steps in paused_steps(tmp_path, PAUSES, steps=22):
        assert np.diff(steps).tolist() == [7, 7]


def test_ranks_pause_at_steps_of_their_own(tmp_path):
    firsts = {steps[0] for steps in paused_steps(tmp_path, PAUSES, steps=8, nodes=8)}
    assert len(firsts) > 3


def test_the_seed_chooses_the_pauses(tmp_path):
    first, again, other = (
        paused_steps(tmp_path / str(index), PAUSES, steps=8, seed=seed)
        for index, seed in enumerate([1, 1, 2])
    )
    assert first == again != other


def test_a_pause_lasts_its_delay(tmp_path):
    gaps = gaps_ms(traced(tmp_path, workload(steps=8, **EXACT), faults=[PAUSES]))
    assert np.sort(gaps[:, 1:]) == about_ms([[1] * 6 + [13]] * 4)


def test_pauses_with_a_probability_are_drawn_for_each_rank(tmp_path):
    fault = "imbalance,delay=12ms,probability=0.25,from_step=1,until_step=101"
    paused = paused_steps(tmp_path, fault, steps=110)
    assert sum(map(len, paused)) == pytest.approx(400 * 0.25, abs=3 * (400 * 0.25 * 0.75) ** 0.5)
    assert paused[0] != paused[1]
    assert max(map(max, paused)) <= 100


def test_uneven_work_is_uniform_and_independent(tmp_path):
    job = workload(Step(compute="100ms"), ALL_REDUCE, steps=201, **EXACT)
    trace = traced(tmp_path, job, faults=[Fault(kind="imbalance", cause="work", spread=0.2)])
    factors = gaps_ms(trace)[:, 1:] / 100
    quartiles = np.quantile(factors, [0, 0.25, 0.5, 0.75, 1])
    assert quartiles == pytest.approx([0.8, 0.9, 1, 1.1, 1.2], abs=0.02)
    assert np.corrcoef(factors) == pytest.approx(np.eye(4), abs=0.25)


def test_one_factor_applies_to_all_of_a_ranks_compute_in_a_step(tmp_path):
    steps = [Step(compute="10ms"), ALL_REDUCE, Step(compute="20ms"), ALL_REDUCE]
    fault = "imbalance,cause=work,spread=0.5,from_step=2"
    gaps = gaps_ms(traced(tmp_path, workload(*steps, steps=4, **EXACT), faults=[fault]))
    assert gaps[:, 1:4] == about_ms([[20, 10, 20]] * 4)
    assert gaps[:, 5::2] == about_ms(2 * gaps[:, 4::2])
    assert gaps[:, 5].std() > 1


def test_uneven_work_leaves_a_hang_in_place():
    faults = ["imbalance,cause=work,spread=0.9", "hang,cause=queued,rank=1,from_step=3"]
    assert nccl_prof.simulate(workload(), faults=faults).n_steps == 3


PIPELINE = {
    "comm": [Comm(name="pp", stride=2), Comm(name="dp", size=2)],
    "steps": 2,
    **EXACT,
}
HAND_OVER = [
    Step(op="Recv", comm="pp", shift=-1, bytes=8),
    Step(op="Send", comm="pp", shift=1, bytes=8),
]


@pytest.mark.parametrize(
    ("keys", "expected_ms"), [("", [2, 2, 3, 3]), (",comm=dp", [2, 3, 2, 3])], ids=["pp", "dp"]
)
def test_a_slow_stage_slows_the_ranks_at_one_place_in_the_pipeline(tmp_path, keys, expected_ms):
    job = workload(*HAND_OVER, Step(compute="2ms"), ALL_REDUCE, **PIPELINE)
    trace = traced(tmp_path, job, faults=[f"slow_stage,stage=1,factor=1.5{keys}"])
    assert gaps_ms(trace)[:, -1] == about_ms(expected_ms)


def test_a_slow_host_slows_all_of_its_ranks(tmp_path):
    trace = traced(tmp_path, workload(steps=2, **EXACT), faults=["straggler,node=1,factor=3"])
    assert gaps_ms(trace)[:, 1] == about_ms([1, 1, 3, 3])


@pytest.mark.parametrize(
    ("keys", "expected_ms"), [(",from_step=2", [1, 2, 2, 2, 2]), ("", [1, 1, 2, 2, 2])]
)
def test_a_compute_slowdown_starts_at_its_step_or_halfway(tmp_path, keys, expected_ms):
    trace = traced(tmp_path, workload(steps=6, **EXACT), faults=[f"slowdown,factor=2{keys}"])
    assert gaps_ms(trace)[:, 1:] == about_ms([expected_ms] * 4)


def test_a_network_slowdown_stretches_only_the_transfers(tmp_path):
    fault = Fault(kind="slowdown", cause="network", factor=3, from_step=1, until_step=3)
    trace = traced(tmp_path, workload(steps=4, **EXACT), faults=[fault])
    usual_ns = predicted_ns("AllReduce", "4MiB", channels=4)
    assert transfers_ns(trace) / usual_ns == pytest.approx([1, 3, 3, 1], rel=0.01)
    assert gaps_ms(trace)[:, 1:] == about_ms(np.ones((4, 3)))


def test_a_straggler_stays_as_much_slower_after_a_slowdown(tmp_path):
    faults = ["straggler,rank=0,factor=1.5", "slowdown,factor=2"]
    trace = traced(tmp_path, workload(steps=2, **EXACT), faults=faults)
    assert gaps_ms(trace)[:, 1] == about_ms([3, 2, 2, 2])


def test_a_link_flaps(tmp_path):
    fault = "slow_link,node=0,factor=4,from_step=1,every=5,lasts=2"
    trace = traced(tmp_path, workload(steps=12, **EXACT), faults=[fault])
    slow = transfers_ns(trace) > 3 * predicted_ns("AllReduce", "4MiB", channels=4)
    assert np.flatnonzero(slow).tolist() == [1, 2, 6, 7, 11]


@pytest.fixture(scope="module")
def hot_expert(tmp_path_factory):
    job = workload(Step(do=EXPERT_LAYER, repeat=2), steps=2, **EXACT)
    fault = "straggler,cause=data,rank=2,factor=3,from_step=1"
    return traced(tmp_path_factory.mktemp("trace"), job, faults=[fault])


@pytest.mark.parametrize(
    ("func", "sender", "receiver"), [("Send", "rank", "peer"), ("Recv", "peer", "rank")]
)
def test_a_hot_expert_is_sent_more_and_sends_more_back(hot_expert, func, sender, receiver):
    sizes = column(
        hot_expert,
        f"SELECT bytes FROM ops WHERE func = '{func}' ORDER BY seq, {sender}, {receiver}",
    )
    expected = np.full((8, 4, 4), MIB)
    expected[[4, 6], :, 2] *= 3
    expected[[5, 7], 2, :] *= 3
    assert sizes == expected.ravel().tolist()


def test_a_hot_expert_computes_longer_only_between_dispatch_and_combine(hot_expert):
    usual = [1, 2, 1, 2]
    assert gaps_ms(hot_expert)[:, 4:] == about_ms([usual, usual, [1, 6, 1, 6], usual])


def test_a_hot_experts_dispatch_takes_as_long_as_a_larger_all_to_all(hot_expert):
    assert durations_ns(hot_expert)[2, 4] == pytest.approx(
        predicted_ns("AllToAll", "12MiB"), rel=0.01
    )


def test_the_new_faults_can_be_written_in_toml(tmp_path):
    (tmp_path / "w.toml").write_text(
        """base = "1f1b"
        nodes = 2
        steps = 4
        fault = [
          { kind = "slow_stage", stage = 2, factor = 1.5, every = 3, lasts = 2 },
          { kind = "imbalance", cause = "work", spread = 0.1 },
          { kind = "straggler", node = 1, delay = "1ms" },
        ]"""
    )
    faults = [
        "slow_stage,stage=2,factor=1.5,every=3,lasts=2",
        "imbalance,cause=work,spread=0.1",
        "straggler,node=1,delay=1ms",
    ]
    from_options = nccl_prof.simulate("1f1b", nodes=2, steps=4, faults=faults)
    assert nccl_prof.simulate(tmp_path / "w.toml") == from_options


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("imbalance,every=5", 'delay is missing. Add it, as in delay = "3ms"'),
        ("imbalance,delay=1ms", "every is missing. Add it, as in every = 50 or probability"),
        ("imbalance,delay=1ms,every=1000000", "every: with this seed it happens in no step"),
        ("imbalance,cause=work", "spread is missing"),
        ("imbalance,cause=work,spread=1.5", "spread: '1.5' is not a number from 0 to 1"),
        ("imbalance,cause=work,spread=0.1,probability=0", "happens in no step"),
        ("imbalance,cause=work,spread=0.1,rank=1", "imbalance with cause work takes no rank"),
        ("imbalance,cause=gc", "is not a cause of imbalance. Choose from pauses, work"),
        ("slow_stage,factor=2", "stage is missing"),
        ("slow_stage,stage=1,factor=2", "no step has a Send. Name the pipeline's communicator"),
        ("slow_stage,stage=4,factor=2,comm=world", "there is no stage 4. The job has 4"),
        ("slowdown,cause=network", "factor is missing"),
        ("straggler,node=2,factor=2", "node: there is no node 2. The job has 2"),
        ("straggler,node=1,rank=1,factor=2", "it has both rank and node"),
        ("straggler,factor=2", "rank is missing. Add it, as in rank = 3 or node = 1"),
        ("straggler,cause=data,rank=1,factor=2", "needs an AllToAll, and rank 1 has none"),
        ("straggler,cause=data,rank=1,delay=1ms", "straggler with cause data takes no delay"),
        ("slow_link,rank=1,lasts=2", "lasts: it needs the key every"),
        ("slow_link,rank=1,every=2,lasts=3", "lasts: 3 steps do not fit in every 2"),
    ],
)
def test_a_bad_fault_is_refused(fault, message):
    with pytest.raises(nccl_prof.Error, match=message):
        nccl_prof.simulate(workload(), faults=[fault])


@pytest.mark.parametrize(
    ("step", "fault", "message"),
    [
        (ALL_REDUCE, "slowdown,factor=2", "there is no compute to stretch"),
        (ALL_REDUCE, "imbalance,cause=work,spread=0.1", "there is no compute to stretch"),
        (Step(graph=EXPERT_LAYER), "straggler,cause=data,rank=1,factor=2", "a graph's sizes"),
        (Step(op="AllToAll", bytes="1TiB"), "straggler,cause=data,rank=1,factor=5", "exceed 1"),
    ],
)
def test_a_fault_that_does_not_fit_the_workload_is_refused(step, fault, message):
    with pytest.raises(nccl_prof.Error, match=message):
        nccl_prof.simulate(workload(step), faults=[fault])


@pytest.mark.parametrize(
    ("ranks", "message"),
    [({"pp": 2}, "there is no rank 2. pp's ranks are 0 to 1"), ({"ep": 0}, "is named 'ep'")],
)
def test_a_bad_table_of_ranks_is_refused(ranks, message):
    with pytest.raises(nccl_prof.Error, match=message):
        nccl_prof.simulate(workload(Step(compute="1ms", ranks=ranks), ALL_REDUCE, **PIPELINE))


def test_a_table_of_ranks_picks_those_that_match_every_entry(tmp_path):
    job = workload(Step(compute="1ms", ranks={"pp": 1, "dp": 0}), ALL_REDUCE, **PIPELINE)
    assert gaps_ms(traced(tmp_path, job))[:, 1] == about_ms([0, 0, 1, 0])


def test_a_live_run_has_a_hot_experts_sizes(tmp_path):
    job = workload(Step(op="AllToAll", bytes=4096, repeat=2), nodes=1, steps=1)
    trace = traced(tmp_path, job, live=True, faults=["straggler,cause=data,rank=1,factor=2"])
    sizes = column(trace, "SELECT bytes FROM ops WHERE func = 'Send' ORDER BY seq, rank, peer")
    assert sizes == [2048, 4096, 2048, 4096, 2048, 2048, 4096, 4096]


def test_a_live_run_pauses_and_slows_down():
    job = workload(Step(compute="1ms"), Step(op="AllReduce", bytes=64), nodes=1, steps=3)
    faults = ["imbalance,delay=100ms,every=1,from_step=2", "slowdown,factor=100,from_step=2"]
    assert nccl_prof.simulate(job, live=True, faults=faults).duration_ns > 200 * MS


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("slowdown,cause=network,factor=2", "cannot be done live"),
        ("straggler,cause=data,rank=1,factor=1000", "a live send may have 1"),
    ],
)
def test_a_live_run_refuses_what_it_cannot_do(fault, message):
    job = workload(Step(op="AllToAll", bytes="8MiB"))
    with pytest.raises(nccl_prof.Error, match=message):
        nccl_prof.simulate(job, live=True, faults=[fault])


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    job = Workload(base="1f1b", nodes=1, steps=1, **EXACT)
    return traced(tmp_path_factory.mktemp("trace"), job)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_1f1b_warms_up_alternates_and_cools_down(pipeline, stage):
    """Between a stage and the one before it, a grouped send and receive is the steady state."""
    kernels = column(
        pipeline,
        f"""SELECT string_agg(func, '+' ORDER BY func) FROM ops JOIN workers USING (worker)
            WHERE world_rank = {2 * stage} AND peer = {stage - 1}
            GROUP BY kernel ORDER BY kernel""",
    )
    in_flight = 4 - stage
    assert kernels == ["Recv"] * in_flight + ["Recv+Send"] * (8 - in_flight) + ["Send"] * in_flight


def test_1f1b_has_the_textbook_bubble(pipeline):
    """A step of p stages and m micro-batches takes m + p - 1 forward and backward passes."""
    ((first_ns, last_ns),) = rows(
        pipeline,
        """SELECT min(start_ns), max(start_ns) FILTER (bytes = 256 << 20) FROM ops
           WHERE func <> 'Recv'""",
    )
    # The first send comes after one forward pass. The transfers add a little.
    assert 1 < (last_ns - first_ns + 2 * MS) / ((8 + 4 - 1) * 6 * MS) < 1.06


@pytest.mark.parametrize("nodes", [3, 512])
def test_1f1b_runs_on_any_multiple_of_8_ranks(nodes):
    result = nccl_prof.simulate("1f1b", nodes=nodes, steps=1)
    # A replica has 3 links, 8 micro-batches, 2 directions and 2 ends; a rank has 2 AllReduce.
    assert result.n_ops == 2 * nodes * (3 * 8 * 2 * 2) + 8 * nodes * 2


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    """Simulate a job like the recorded one in docs/reference/simulation.md."""
    small = Step(op="AllReduce", bytes=8)
    medium = Step(op="AllReduce", bytes="2MiB", channels=4)
    job = Workload(steps=200, step=[small, Step(compute="1.2ms"), medium, small])
    return traced(tmp_path_factory.mktemp("trace"), job)


def test_healthy_compute_varies_by_one_percent(healthy):
    assert gaps_ms(healthy)[:, 1::3].std() == pytest.approx(0.012, rel=0.15)


def test_collectives_in_a_row_are_as_far_apart_as_real_ones(healthy):
    deciles_us = 1000 * np.quantile(gaps_ms(healthy)[:, 2::3], [0.1, 0.5, 0.9])
    assert deciles_us == pytest.approx([5.5, 8.5, 11.5], abs=1.5)


@pytest.mark.parametrize(("instant", "recorded_ns"), [("start_ns", 42_000), ("end_ns", 18_000)])
def test_healthy_ranks_are_as_far_apart_as_real_ones(healthy, instant, recorded_ns):
    spreads_ns = np.ptp(by_rank(healthy, instant)[:, 1::3], axis=0)
    assert np.median(spreads_ns) == pytest.approx(recorded_ns, rel=0.2)


@pytest.mark.parametrize("noise", ["training", "quiet"])
def test_with_no_jitter_there_is_no_noise(tmp_path, noise):
    job = workload(Step(compute="1ms"), ALL_REDUCE, ALL_REDUCE, noise=noise, **EXACT)
    gaps_ns = MS * gaps_ms(traced(tmp_path, job))
    # The GPU's timer has steps of 32 ns.
    assert gaps_ns[:, 2::2] == pytest.approx(1_002_000, abs=64)
    assert gaps_ns[:, 1::2] == pytest.approx(2000, abs=64)


def test_quiet_noise_gives_a_pinned_trace_again(tmp_path):
    job = Workload(base="3d", nodes=1, steps=5, seed=1, noise="quiet")
    again = traced(tmp_path, job, faults=["straggler,rank=5,cause=gpu,delay=3ms"])
    pinned = nccl_prof.open(ROOT / "tests" / "pinned" / "traces" / "straggler", cache=False)
    assert rows(again, "FROM ops ORDER BY ALL") == rows(pinned, "FROM ops ORDER BY ALL")
