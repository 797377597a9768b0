"""Streams, waiting, clocks and seeds in a simulation."""

import random
from collections import defaultdict

import numpy as np
import pytest

import nccl_prof
from nccl_prof.reader.files import list_streams
from nccl_sim import Comm, Fault, Plugin, Step
from programs import column, note_kinds, rows, value
from simulated import ALL_REDUCE, record, traced, workload

EXACT = {"jitter": 0, "clock_drift_ppm": 0}
TIMER_STEP_NS = 32
TABLES = ["ops", "channels", "transfers", "workers", "comms", "members", "processes", "runs"]


def predicted_ns(op, size, nodes=2, gpus=2, **options):
    result = nccl_prof.predict(
        "h100", op=op, nodes=nodes, gpus_per_node=gpus, bytes=size, **options
    )
    return result.rows[0].duration_ns


@pytest.mark.parametrize(
    "op", ["AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce", "AllToAll", "SendRecv"]
)
@pytest.mark.quick(1)
def test_with_no_jitter_an_operation_lasts_what_predict_says(tmp_path, op):
    steps = [Step(op=op, bytes=size, sync=True) for size in ("4KiB", "64MiB")]
    trace = traced(tmp_path, workload(*steps, steps=1, **EXACT))
    longest = column(trace, "SELECT max(duration_ns) FROM ops GROUP BY bytes ORDER BY bytes")
    expected = [predicted_ns(op, "4KiB"), predicted_ns(op, "64MiB")]
    assert longest == pytest.approx(expected, abs=TIMER_STEP_NS)


def test_algorithms_protocols_and_channels_follow_the_size(tmp_path):
    steps = [Step(op="AllReduce", bytes=size) for size in (8, "8MiB", "4GiB")]
    chosen = "SELECT DISTINCT bytes, algo, proto, n_channels FROM ops ORDER BY bytes"
    small, medium, large = rows(
        traced(tmp_path / "a", workload(*steps, nodes=8, gpus_per_node=8, steps=1)), chosen
    )
    assert small[1:] == ("TREE", "LL", 1)
    assert medium[2:] == ("LL128", 16)
    assert large[2:] == ("SIMPLE", 16)
    one_node = traced(tmp_path / "b", workload(*steps, nodes=1, gpus_per_node=8, steps=1))
    assert rows(one_node, chosen)[-1][1] == "NVLS"


def test_a_step_can_choose_how_it_runs(tmp_path):
    step = Step(op="AllReduce", bytes="1GiB", algo="tree", proto="ll", channels=3)
    trace = traced(tmp_path, workload(step, steps=1))
    assert rows(trace, "SELECT DISTINCT algo, proto, n_channels FROM ops") == [("TREE", "LL", 3)]
    assert value(trace, "SELECT min(duration_ns) FROM ops") > 2 * predicted_ns("AllReduce", "1GiB")


def test_one_stream_runs_in_order_and_two_overlap():
    def run_ns(**keys):
        big = Step(op="AllReduce", bytes="1GiB", **keys)
        last = Step(op="AllReduce", bytes=8, wait=keys.get("stream"))
        job = workload(big, Step(compute="8ms"), last, steps=1, **EXACT)
        return nccl_prof.simulate(job).duration_ns

    transfer_ns = predicted_ns("AllReduce", "1GiB")
    assert transfer_ns > 8e6
    assert run_ns() == pytest.approx(transfer_ns + 8e6, abs=1e5)
    assert run_ns(stream="side") == pytest.approx(transfer_ns, abs=1e5)


def test_a_delay_spreads_from_one_communicator_to_the_next(tmp_path):
    comms = [Comm(name="pair", size=2), Comm(name="across", stride=2)]
    steps = [Step(op="AllReduce", bytes=8, comm=name) for name in ("pair", "across")]
    late = Fault(kind="straggler", rank=0, cause="host", delay="5ms")
    trace = traced(tmp_path, workload(*steps, comm=comms, fault=[late], steps=1))
    waited = "SELECT world_rank, name FROM ops JOIN workers USING (worker) JOIN comms USING (comm)"
    assert set(rows(trace, waited + " WHERE duration_ns > 4e6")) == {
        (1, "pair:r0-1"),
        (2, "across:r0,2"),
        (3, "across:r1,3"),
    }
    assert {row.comm for row in trace.report(comm="pair").operations} == {"pair:r0-1", "pair:r2-3"}


@pytest.mark.parametrize(("size", "waits"), [("4KiB", False), ("16MiB", True)])
@pytest.mark.quick(1)
def test_only_a_large_send_waits_for_its_receive(tmp_path, size, waits):
    job = workload(
        Step(op="Send", peer=3, ranks=0, bytes=size),
        Step(compute="20ms", ranks=3),
        Step(op="Recv", peer=0, ranks=3, bytes=size),
        steps=1,
    )
    sent_ns = value(traced(tmp_path, job), "SELECT duration_ns FROM ops WHERE func = 'Send'")
    assert (sent_ns > 19e6) == waits


def test_a_host_may_run_steps_ahead(tmp_path):
    queued = "SELECT max(start_ns - call_ns) FROM ops"
    for ahead in (0, 3):
        job = workload(Step(compute="10ms"), ALL_REDUCE, run_ahead=ahead)
        queued_ns = value(traced(tmp_path / str(ahead), job), queued)
        assert queued_ns == pytest.approx((ahead + 1) * 10e6, rel=0.05)


def random_job(seed):
    draw = random.Random(seed)

    def call():
        op = draw.choice(["AllReduce", "AllGather", "Reduce", "SendRecv", "AllToAll"])
        return {"op": op, "bytes": draw.choice([8, 5000, 1 << 22])}

    def step():
        placed = {"stream": draw.choice(["main", "side"]), "wait": draw.choice([None, "main"])}
        comm = draw.choice(["world", "row", "column"])
        return draw.choice(
            [
                Step(compute=f"{draw.randint(1, 300)}us", ranks=draw.sample(range(6), 3), **placed),
                Step(**call(), comm=comm, sync=draw.random() < 0.3, **placed),
                Step(group=[Step(**call(), comm=comm) for _ in range(3)], **placed),
                Step(graph=[Step(**call(), comm=comm), Step(compute="9us")], repeat=2, **placed),
            ]
        )

    return workload(
        *(step() for _ in range(8)),
        ALL_REDUCE,
        comm=[Comm(name="row", size=3), Comm(name="column", stride=3)],
        nodes=3,
        steps=3,
        seed=seed,
        run_ahead=draw.randint(0, 2),
    )


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.quick(1)
def test_any_workload_keeps_the_order_of_cause_and_effect(tmp_path, seed):
    result = nccl_prof.simulate(random_job(seed), tmp_path, abi=5 + seed % 4, events="all")
    trace = nccl_prof.open(tmp_path)
    # docs/reference/safety.md gives the rule for this note. Sends to self are untimed before v7.
    short_replays = """SELECT count(*) FROM ops
        WHERE is_replay AND (bytes <= 1048576 OR duration_ns < 100000)"""
    is_mostly_replays = value(trace, short_replays) > result.n_ops / 2
    assert note_kinds(trace) - {"untimed"} == ({"graph_overhead"} if is_mostly_replays else set())
    assert (trace.overview.n_ops, result.hung_ranks, result.n_overruns) == (result.n_ops, [], 0)
    assert value(trace, "SELECT count(*) FROM channels WHERE timing = 'gpu'") == result.n_channels
    assert value(trace, "SELECT min(start_ns - call_ns) FROM ops") > 0
    clock_error_ns = 5000
    ends_after_arrival = """SELECT min(end_ns) - max(start_ns) FROM ops
        WHERE peer IS NULL GROUP BY comm, func, seq"""
    assert min(column(trace, ends_after_arrival)) > -clock_error_ns
    gaps = """SELECT min(start_ns) - lag(max(end_ns)) OVER (PARTITION BY comm, rank ORDER BY kernel)
        FROM ops GROUP BY comm, rank, kernel"""
    assert min(gap for gap in column(trace, gaps) if gap is not None) > 0
    moved = "SELECT sum(bytes), sum(steps - steps_done) FROM transfers GROUP BY is_send"
    sent, received = rows(trace, moved)
    assert sent == received == (sent[0], 0)
    again = nccl_prof.simulate(tmp_path)
    assert again.duration_ns == pytest.approx(result.duration_ns, rel=0.02)


def test_a_ring_sends_the_bytes_that_the_formula_gives(tmp_path):
    step = Step(op="AllReduce", bytes="64MiB", algo="ring")
    trace = traced(tmp_path, workload(step, nodes=3, steps=1), events="net")
    sent = """SELECT host, sum(t.bytes) FROM transfers t JOIN workers USING (worker)
        WHERE is_send GROUP BY host"""
    expected = (64 << 20) * 2 * 5 / 6
    assert dict(rows(trace, sent)) == pytest.approx(
        dict.fromkeys(["node0", "node1", "node2"], expected), rel=1e-4
    )
    assert value(trace, "SELECT count(*) FROM net_requests") == value(
        trace, "SELECT count(*) FROM transfers"
    )


def test_an_all_to_all_of_many_ranks_overruns_no_ring(tmp_path):
    job = workload(Step(op="AllToAll", bytes="1MiB"), nodes=75, gpus_per_node=4, steps=1)
    result = nccl_prof.simulate(job, tmp_path, plugin=nccl_prof.plugin_path())
    assert (result.n_channels, result.n_overruns) == (2 * 300 * 300, 0)


def test_each_gpu_has_a_clock_of_its_own():
    job = workload(Step(compute="1s"), Step(op="AllReduce", bytes=8), clock_drift_ppm=50, jitter=0)
    seen = defaultdict(list)
    for call in record(job, ["KernelCh"]).starts("KernelCh"):
        seen[call["context"]].append((call["t"], call["pTimer"]))
        assert call["pTimer"] % TIMER_STEP_NS == 0
    host, gpu = np.array(list(seen.values())).transpose(2, 0, 1)
    drift_ppm = ((gpu[:, -1] - gpu[:, 0]) / (host[:, -1] - host[:, 0]) - 1) * 1e6
    assert 5 < np.ptp(drift_ppm) <= 100
    assert np.abs(drift_ppm).max() <= 50
    assert np.ptp(gpu[:, 0]) > 1e6


def test_hosts_wall_clocks_can_disagree(tmp_path):
    nccl_prof.simulate(workload(nodes=4, clock_skew="50ms"), tmp_path)
    began_ns = [parts[0].process.count("unix_ns") for parts in list_streams(tmp_path).streams]
    assert 5e6 < np.ptp(began_ns) < 100e6


@pytest.mark.slow
def test_the_same_seed_gives_the_same_tables_and_another_does_not(tmp_path):
    def tables(name, seed):
        options = {"seed": seed, "steps": 3, "nodes": 2, "events": "net"}
        faults = ["straggler,rank=3,delay=1ms,probability=0.9"]
        trace = traced(tmp_path / name, "3d", faults=faults, **options)
        return [rows(trace, f"FROM {table} ORDER BY ALL") for table in TABLES]

    first = tables("a", 1)
    assert first == tables("b", 1)
    assert first[1] != tables("c", 2)[1]


@pytest.mark.slow
def test_a_second_run_in_a_folder_is_kept_beside_the_first(tmp_path):
    nccl_prof.simulate(workload(steps=2), tmp_path)
    assert nccl_prof.simulate(workload(steps=3), tmp_path).joined_other_runs
    assert [nccl_prof.open(tmp_path, run=n).overview.n_ops for n in (1, 2)] == [8, 12]


def test_a_python_plugin_gets_its_own_objects_back():
    class Durations(Plugin):
        events = ("KernelCh",)

        def __init__(self):
            self.found = []

        def state(self, handle, call):
            if handle["type"] == "KernelCh":
                self.found.append((handle["parent"]["func"], call["pTimer"] - handle["pTimer"]))

    plugin = Durations()
    nccl_prof.simulate(workload(ALL_REDUCE, steps=1, **EXACT), plugin=plugin)
    expected_ns = pytest.approx(predicted_ns("AllReduce", "4MiB", channels=4), abs=TIMER_STEP_NS)
    assert plugin.found == [("AllReduce", expected_ns)] * 16


def test_what_a_python_plugin_raises_reaches_the_caller():
    class Fragile(Plugin):
        def stop(self, handle, call):
            raise LookupError(handle["type"])

    with pytest.raises(LookupError, match="CollApi"):
        nccl_prof.simulate(workload(), plugin=Fragile())
