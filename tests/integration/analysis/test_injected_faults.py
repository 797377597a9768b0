"""Tests what each injected fault leaves in a trace."""

import pytest

import nccl_prof
from nccl_sim import Comm, Fault, Step
from programs import column, note_kinds, rows, value
from simulated import ALL_REDUCE, traced, workload

RANKED = "ops JOIN workers USING (worker)"


def with_fault(folder, *steps, events=None, shape=None, **fault):
    return traced(folder, workload(*steps, fault=[Fault(**fault)], **shape or {}), events=events)


def lateness_ms(trace, instant):
    """Return how much later rank 1 is than rank 0, which shares its host, in each step."""
    sql = f"""SELECT max({instant}) FILTER (rank = 1) - max({instant}) FILTER (rank = 0)
        FROM ops GROUP BY seq ORDER BY seq"""
    return [round(late_ns / 1e6) for late_ns in column(trace, sql)]


@pytest.mark.parametrize(("cause", "call_ms"), [("host", 4), ("gpu", 0), ("unknown", 2)])
@pytest.mark.quick(1)
def test_a_straggler_starts_late_and_calls_late_if_the_cause_is_its_host(tmp_path, cause, call_ms):
    trace = with_fault(tmp_path, kind="straggler", rank=1, cause=cause, delay="4ms")
    assert lateness_ms(trace, "start_ns") == [4] * 10
    assert lateness_ms(trace, "call_ns") == [call_ms] * 10


def test_a_factor_stretches_a_stragglers_compute(tmp_path):
    trace = with_fault(tmp_path, kind="straggler", rank=1, factor=3)
    assert lateness_ms(trace, "start_ns") == [2] * 10


@pytest.mark.parametrize(
    ("when", "steps"),
    [
        ({"from_step": 7}, [7, 8, 9]),
        ({"from_step": 2, "until_step": 4}, [2, 3]),
        ({"from_step": 1, "every": 4}, [1, 5, 9]),
    ],
)
@pytest.mark.quick(1)
def test_a_fault_strikes_in_the_steps_that_it_names(tmp_path, when, steps):
    trace = with_fault(tmp_path, kind="straggler", rank=1, delay="4ms", **when)
    assert lateness_ms(trace, "start_ns") == [4 * (step in steps) for step in range(10)]


def test_a_fault_can_strike_at_random(tmp_path):
    fault = {"kind": "straggler", "rank": 1, "delay": "4ms", "probability": 0.25}
    late = lateness_ms(with_fault(tmp_path, shape={"steps": 800}, **fault), "start_ns")
    assert late.count(4) == pytest.approx(200, abs=4 * (800 * 0.25 * 0.75) ** 0.5)


def test_a_slow_channel_is_slow_on_its_communicator_alone(tmp_path):
    step = Step(op="AllReduce", bytes="64MiB", channels=4, comm="pair")
    shape = {"comm": [Comm(name="pair", size=2)], "jitter": 0}
    trace = with_fault(
        tmp_path, step, shape=shape, kind="slow_channel", channel=2, rank=3, factor=3
    )
    sql = f"""SELECT world_rank, channel, median(c.duration_ns) FROM {RANKED}
        JOIN channels c USING (op) GROUP BY ALL"""
    durations = {(rank, channel): time for rank, channel, time in rows(trace, sql)}
    ratios = {key: round(time / durations[0, 0], 2) for key, time in durations.items()}
    assert {key: ratio for key, ratio in ratios.items() if ratio != 1} == {(2, 2): 3, (3, 2): 3}


def test_only_the_sender_on_a_slow_link_waits_for_the_network(tmp_path):
    fault = {"kind": "slow_link", "rank": 3, "delay": "8ms"}
    trace = with_fault(tmp_path, events="net", shape={"nodes": 3}, **fault)
    slow = """SELECT DISTINCT world_rank, peer FROM transfers JOIN workers USING (worker)
        WHERE is_send AND net_wait_ns > 4e6"""
    assert rows(trace, slow) == [(3, 5)]
    dragged = "SELECT DISTINCT channel FROM channels WHERE duration_ns > 8e6 ORDER BY 1"
    assert column(trace, dragged) == [1, 3]


def final_state(trace):
    """Return each rank's unfinished operations, and whether it lived until it was killed."""
    waiting = dict(
        rows(
            trace,
            f"""SELECT world_rank, list(func || ' ' || seq || ' ' || state ORDER BY call_ns)
            FROM {RANKED} WHERE state <> 'done' GROUP BY ALL""",
        )
    )
    lives = (
        "SELECT world_rank, last_seen_ns > 59e9, exited FROM workers JOIN processes USING (process)"
    )
    assert not any(exited for *_, exited in rows(trace, lives))
    return [(waiting.get(rank, []), is_alive) for rank, is_alive, _ in sorted(rows(trace, lives))]


@pytest.mark.parametrize(
    ("cause", "culprit", "others"),
    [
        ("absent", ([], True), ["AllReduce 6 running"]),
        ("dead", ([], False), ["AllReduce 6 running"]),
        ("queued", (["AllReduce 6 queued"], True), ["AllReduce 6 running"]),
        ("stalled", (["AllReduce 6 running"], True), ["AllReduce 7 running"]),
        ("mismatch", (["AllGather 0 running"], True), ["AllReduce 6 running"]),
        (
            "deadlock",
            (["AllReduce 0 running", "AllReduce 6 queued", "AllReduce 7 queued"], True),
            ["AllReduce 6 running", "AllReduce 0 queued", "AllReduce 7 queued"],
        ),
    ],
)
@pytest.mark.quick(1)
def test_a_hang_leaves_what_a_killed_job_would(tmp_path, cause, culprit, others):
    job = workload(fault=[Fault(kind="hang", cause=cause, rank=2, from_step=6)], steps=1_000_000)
    result = nccl_prof.simulate(job, tmp_path)
    assert (result.n_steps, result.hung_ranks) == (6, [0, 1, 2, 3])
    assert final_state(nccl_prof.open(tmp_path)) == [(others, True)] * 2 + [culprit, (others, True)]


def test_a_mismatch_can_be_of_size(tmp_path):
    trace = with_fault(tmp_path, kind="hang", cause="mismatch", rank=2, bytes=64)
    hung = "SELECT bytes FROM ops WHERE state = 'running' AND seq = 5 ORDER BY rank"
    assert column(trace, hung) == [4 << 20, 4 << 20, 64, 4 << 20]


def test_a_dead_link_leaves_its_sender_waiting_for_the_network(tmp_path):
    trace = with_fault(tmp_path, events="net", kind="hang", cause="stalled", rank=1, peer=3)
    stuck = """SELECT DISTINCT world_rank FROM transfers JOIN workers USING (worker)
        WHERE is_send AND waiting_for = 'net'"""
    assert column(trace, stuck) == [1]


def test_ranks_that_a_hang_does_not_reach_finish_and_exit(tmp_path):
    step = Step(op="AllReduce", bytes=8, comm="pair")
    job = workload(step, comm=[Comm(name="pair", size=2)], fault=[Fault(kind="hang", rank=0)])
    assert nccl_prof.simulate(job, tmp_path).hung_ranks == [0, 1]
    exited = "SELECT exited FROM processes ORDER BY pid"
    assert column(nccl_prof.open(tmp_path), exited) == [False, False, True, True]


def test_lost_records_are_counted(tmp_path):
    trace = with_fault(tmp_path, kind="data_quality", cause="lost_records", rank=1, every=5)
    lost = "SELECT world_rank, reason, count, channels FROM losses JOIN workers USING (worker)"
    assert rows(trace, lost) == [(1, "buffer_full", 2, 8)]
    assert column(trace, "SELECT seq FROM ops WHERE rank = 1") == [1, 2, 3, 4, 6, 7, 8, 9]


def test_suspect_times_are_a_shift_on_channel_0(tmp_path):
    fault = Fault(kind="data_quality", cause="suspect_times", rank=1, from_step=4, until_step=5)
    trace = traced(tmp_path, workload(fault=[fault]), abi=5)
    suspect = """SELECT rank, channel, suspicion, list(seq ORDER BY seq) FROM ops
        JOIN channels c USING (op) WHERE c.timing <> 'gpu' GROUP BY ALL"""
    assert rows(trace, suspect) == [(1, 0, "shift", [4, 5, 6, 7, 8, 9])]


def test_a_poller_that_is_held_up_is_overrun_by_all_but_a_ring(tmp_path):
    fault = Fault(kind="data_quality", cause="overrun", rank=1)
    result = nccl_prof.simulate(workload(ALL_REDUCE, fault=[fault], steps=100), tmp_path)
    assert result.n_overruns == 4 * (100 - 64)
    overrun = "SELECT count(*) FROM channels WHERE suspicion = 'overrun'"
    assert value(nccl_prof.open(tmp_path), overrun) >= result.n_overruns


def test_a_poller_that_is_not_held_for_long_enough_is_noted():
    result = nccl_prof.simulate(workload(), faults=["data_quality,cause=overrun,rank=1"])
    assert "No ring was overrun" in result.notes[0]


def test_missing_ranks_leave_no_files(tmp_path):
    trace = with_fault(tmp_path, kind="data_quality", cause="missing_ranks", rank="1-2")
    assert column(trace, "SELECT world_rank FROM workers") == [0, 3]
    assert "missing_ranks" in note_kinds(trace)


def test_nothing_in_the_trace_names_the_fault(tmp_path):
    def all_but_times(trace):
        listed = [
            rows(
                trace,
                f"SELECT COLUMNS(lambda c: c NOT LIKE '%_ns' AND c NOT LIKE '%ppm') FROM {table}",
            )
            for table in ("ops", "workers", "comms", "members", "processes", "runs")
        ]
        return [sorted(table, key=str) for table in listed]

    faulty = with_fault(tmp_path / "faulty", kind="straggler", rank=1, delay="4ms")
    assert all_but_times(faulty) == all_but_times(traced(tmp_path / "healthy", workload()))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("slow_channel,channel=9", "none of those operations uses channel 9; the highest is 3"),
        ("slow_link,rank=1,peer=2", "its rank sends only to 3"),
        ("straggler,rank=1,cause=host,factor=2", "no host time for factor to stretch"),
        ("straggler,rank=1", "say how slow it is"),
        ("straggler,rank=4,delay=1ms", "there is no rank 4. The job's ranks are 0 to 3"),
        ("straggler,rank=1,delay=1ms,probability=0", "happens in no step"),
        ("straggler,rank=1,delay=1ms,from_step=10", "there is no step 10"),
        ("stragler,rank=1", "Did you mean straggler?"),
        ("hang,rank=1,cause=gpu", "'gpu' is not a cause of hang"),
        ("hang,rank=1,delay=1ms", "takes no delay"),
        ("hang,rank=1,cause=mismatch,bytes=4MiB", "the other ranks give this size too"),
        ("hang,rank=0-3,cause=deadlock", "some rank must keep the usual order"),
        ("data_quality,cause=missing_ranks,rank=0-3", "there would be no trace"),
    ],
)
def test_a_fault_that_could_do_nothing_is_refused(tmp_path, fault, message):
    with pytest.raises(nccl_prof.Error) as error:
        nccl_prof.simulate(workload(), faults=[fault])
    assert message in str(error.value)
