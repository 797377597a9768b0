"""Cutting a trace into windows, or following it as it grows, changes none of its operations."""

import random

import pytest

import nccl_prof
from answers import answers, small_rounds
from nccl_prof.monitor.live_job import LiveJob
from nccl_prof.pipeline import pipeline
from nccl_prof.pipeline.following import Follower
from nccl_prof.reader import files, trace_reader
from nccl_prof.reader.selection import Selection
from nccl_prof.trace import open_stretch
from nccl_sim import Fault, Step
from pinned_answers import STORED_TRACES
from programs import cli, column, job, note_kinds, rows
from simulated import workload

# A collective is named by its first operation, since the numbers mean nothing by themselves.
OPERATIONS = """
SELECT worker, comm, number, func, seq, bytes, duration_ns, timing, state, n_channels,
    min((worker, number)) OVER (PARTITION BY collective),
    (SELECT count(*) FROM transfers t WHERE t.op = ops.op)
FROM ops ORDER BY ALL"""
REAL_TRACES = [name for name in STORED_TRACES if name.startswith("tapes-")]


def count_windows(trace):
    return sum(len(window) > 0 for window in trace._reading._kept)


def random_job(folder, seed):
    draw = random.Random(seed)
    faults = ["straggler,rank=1,delay=2ms", "slow_channel,channel=1", "hang,rank=2,from_step=7"]
    name = draw.choice(["ddp", "fsdp", "3d", "moe"])
    options = {"events": draw.choice([None, None, "net"]), "nccl": draw.choice([None, "2.28.9"])}
    options |= {"faults": draw.sample(faults, draw.randrange(3)), "seed": seed}
    return nccl_prof.simulate(name, folder, nodes=2, steps=10, **options).trace


@pytest.mark.parametrize("name", REAL_TRACES)
@pytest.mark.quick(2)
def test_real_recordings_give_the_same_operations_in_many_windows(name, monkeypatch):
    expected = rows(nccl_prof.open(STORED_TRACES[name]), OPERATIONS)
    monkeypatch.setattr(pipeline, "round_bytes", lambda survey: 200 * len(survey.sources))
    assert rows(nccl_prof.open(STORED_TRACES[name]), OPERATIONS) == expected


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.quick(1)
def test_random_jobs_give_the_same_operations_in_many_windows(seed, tmp_path, monkeypatch):
    expected = rows(nccl_prof.open(random_job(tmp_path, seed)), OPERATIONS)
    monkeypatch.setattr(pipeline, "round_bytes", lambda survey: 500 * len(survey.sources))
    trace = nccl_prof.open(tmp_path)
    assert count_windows(trace) > 1
    assert rows(trace, OPERATIONS) == expected


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.quick(1)
def test_the_json_is_the_same_for_any_memory_limit_and_size_of_read(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "round_bytes", small_rounds)
    expected = answers(nccl_prof.open(random_job(tmp_path, seed)))
    draw = random.Random(seed)
    monkeypatch.setattr("nccl_prof.reader.streams._FIRST_MARGIN_BYTES", draw.randrange(1, 3000))
    monkeypatch.setattr("nccl_prof.reading.BYTES_PER_FILE_BYTE", draw.choice([16, 10**9]))
    assert answers(nccl_prof.open(tmp_path, memory_limit=draw.choice(["600MB", "8GB"]))) == expected


def grow_in_random_pieces(whole, live, seed):
    """Copy a trace a little at a time, each file at its own pace, and yield after each step."""
    draw, contents = random.Random(seed), {file.name: file.read_bytes() for file in whole.iterdir()}
    live.mkdir()
    for step in range(1, 13):
        for name, data in contents.items():
            share = 1 if step == 12 else (step - draw.random()) / 12
            with (live / name).open("ab") as file:
                file.write(data[file.tell() : max(int(len(data) * share), 1000)])
        yield


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.quick(1)
def test_bytes_that_arrive_in_random_pieces_give_each_operation_once(seed, tmp_path):
    steps = Step(compute="1ms"), Step(op="AllReduce", bytes="1MiB", channels=1 + seed)
    whole = nccl_prof.simulate(workload(*steps, steps=9000, seed=seed), tmp_path / "whole").trace
    follower, found = Follower(tmp_path / "live", Selection(), 60 * 10**9, may_skip=False), []

    def take(window):
        is_new, ops = follower.is_new(window.ops), window.ops
        columns = window.worker, ops.number, ops.duration_ns, window.waiting_ns >= 0
        found.extend(zip(*(each[is_new].tolist() for each in columns), strict=True))

    live_job = LiveJob(follower)
    for _ in grow_in_random_pieces(whole, tmp_path / "live", seed):
        live_job.look(take)
    sql = "SELECT worker, number, duration_ns, waiting_ns IS NOT NULL FROM ops ORDER BY ALL"
    assert sorted(found) == rows(nccl_prof.open(whole), sql)


GROWS = """
plugin, contexts = Plugin(PLUGIN, 5), []
process = plugin.add_process(source="test", host="node", run_id="r", pid=100)
plugin.play(process, 0)
for second in range(6):
    set_clock(second * 10**9)
    contexts.append(plugin.init(7 + second, None, 1, 2, 0))
    plugin.drive(contexts[-1], 10, 1, first_seq=1000 * second, period_ns=10**6)
    assert plugin.flush(process, second == 5) == 0
    print(sum(entry.stat().st_size for entry in os.scandir(os.environ["NCCL_PROF_DIR"])
        if "reserve" not in entry.name))
"""


def test_a_follower_finds_new_communicators_and_counts_nothing_twice(tmp_path):
    sizes = job(GROWS, tmp_path / "whole").stdout.split()
    (file,) = (each for each in (tmp_path / "whole").iterdir() if "reserve" not in each.name)
    (tmp_path / "live").mkdir()
    follower, n_new = Follower(tmp_path / "live", Selection(), 60 * 10**9, may_skip=False), []
    live_job, n_comms = LiveJob(follower), []
    for size in sizes:
        (tmp_path / "live" / file.name).write_bytes(file.read_bytes()[: int(size)])
        look = live_job.look(lambda window: n_new.append(follower.is_new(window.ops).sum()))
        n_comms.append(len(look.facts.metadata.comms))
    assert n_comms == [1, 2, 3, 4, 5, 6]
    assert sum(n_new) == 60


# A second communicator appears after 10 s, and then both are busy for five minutes.
APPEARS = """
plugin = Plugin(PLUGIN, 5)
process = plugin.add_process(source="test", host="node", run_id="r", pid=100)
plugin.play(process, 0)
set_clock(0)
contexts = [plugin.init(7, None, 1, 2, 0)]
for second in range(310):
    set_clock(second * 10**9)
    if second == 10:
        contexts.append(plugin.init(8, None, 1, 2, 0))
    for context in contexts:
        plugin.drive(context, 50, 1, first_seq=50 * second, period_ns=10**7)
    assert plugin.flush(process, second == 309) == 0
    if second == 5:
        print(sum(entry.stat().st_size for entry in os.scandir(os.environ["NCCL_PROF_DIR"])
            if "reserve" not in entry.name))
"""


def test_a_communicator_that_appeared_long_before_a_look_is_counted_whole(tmp_path):
    early_size = int(job(APPEARS, tmp_path / "whole").stdout)
    (file,) = (each for each in (tmp_path / "whole").iterdir() if "reserve" not in each.name)
    (tmp_path / "live").mkdir()
    follower, n_new = Follower(tmp_path / "live", Selection(), 60 * 10**9, may_skip=False), 0
    for size in (early_size, None):
        (tmp_path / "live" / file.name).write_bytes(file.read_bytes()[:size])
        n_new += sum(follower.is_new(window.ops).sum() for window in follower.windows())
    assert n_new == 50 * (310 + 300)


def test_another_job_in_the_folder_does_not_make_a_follower_start_again(tmp_path):
    job(APPEARS, tmp_path / "older")
    job(
        APPEARS.replace('"r"', '"s"').replace("init(7", "init(9").replace("init(8", "init(6"),
        tmp_path / "newer",
    )
    contents = {file: file.read_bytes() for file in tmp_path.rglob("*0.ncclprof")}
    follower, indexes = Follower(tmp_path, Selection(), 60 * 10**9, may_skip=False), []
    for share in (0.5, 0.7, 0.9):
        for file, data in contents.items():
            file.write_bytes(data[: int(len(data) * share)])
        indexes += [window.index for window in follower.windows()]
    assert len(follower.pipeline.survey.runs) == 2
    assert len(indexes) >= 3
    assert all(index is indexes[0] for index in indexes)


@pytest.mark.parametrize(
    "fault",
    [
        Fault(kind="straggler", rank=2, cause="host", delay="2ms"),
        Fault(kind="straggler", rank=1, cause="gpu", delay="1ms", from_step=250),
        Fault(kind="slow_channel", rank=3, channel=2, factor=2),
    ],
    ids=lambda fault: fault.cause or fault.kind,
)
@pytest.mark.quick(1)
def test_many_windows_find_what_one_does(fault, tmp_path, monkeypatch):
    nccl_prof.simulate(workload(steps=600), tmp_path, faults=[fault])
    (expected,) = nccl_prof.open(tmp_path).diagnose().findings
    monkeypatch.setattr(pipeline, "round_bytes", lambda survey: 4000 * len(survey.sources))
    trace = nccl_prof.open(tmp_path)
    (found,) = trace.diagnose().findings
    assert count_windows(trace) >= 5
    assert (found.kind, found.ranks, found.cause) == (fault.kind, expected.ranks, expected.cause)
    assert found.cost_ns == pytest.approx(expected.cost_ns, rel=0.03)


def test_drifting_clocks_stay_aligned_from_window_to_window(tmp_path, monkeypatch):
    steps = Step(compute="100ms"), Step(op="AllReduce", bytes="1MiB", channels=1)
    shape = {
        "nodes": 4,
        "steps": 3000,
        "clock_drift_ppm": 50,
        "clock_skew": "90s",
        "noise": "quiet",
    }
    nccl_prof.simulate(workload(*steps, **shape), tmp_path)
    monkeypatch.setattr(pipeline, "round_bytes", lambda survey: 4000 * len(survey.sources))
    trace = nccl_prof.open(tmp_path)
    assert count_windows(trace) > 10
    # The simulated ranks end within microseconds of each other. Unaligned, they drift 15 ms apart.
    assert (
        max(column(trace, "SELECT max(end_ns) - min(end_ns) FROM ops GROUP BY collective")) < 30_000
    )


# Rank 1 stays alive, and makes its first call only after rank 0 has made all of its own.
LATE_PEER = """
plugin = Plugin(PLUGIN, 5)
for rank in range(2):
    set_clock(0)
    process = plugin.add_process(source="test", host="node", run_id="r", pid=100 + rank)
    plugin.play(process, rank)
    context = plugin.init(7, None, 1, 2, rank)
    for second in range(1, 201):
        set_clock(second * 10**9)
        if rank == 0:
            plugin.drive(context, 20, 1, first_seq=20 * second, period_ns=50 * 10**6)
        assert plugin.flush(process, False) == 0
os._exit(0)
"""


def test_a_note_says_when_too_many_operations_waited_for_a_rank(tmp_path, monkeypatch):
    job(LATE_PEER, tmp_path)
    monkeypatch.setattr(pipeline, "round_bytes", small_rounds)
    assert "backlog_full" not in note_kinds(nccl_prof.open(tmp_path))
    monkeypatch.setattr(pipeline, "MAX_WAITING_OPS", 10)
    monkeypatch.setattr(pipeline, "_MAX_WAITING_ROUNDS", 0)
    trace = nccl_prof.open(tmp_path)
    assert "backlog_full" in note_kinds(trace)
    assert trace.overview.n_ops == 4000


# After five AllReduce, rank 0 enqueues 995 more, and none of those starts.
QUEUES_UP = """
plugin, event = Plugin(PLUGIN, 5), Event()
process = plugin.add_process(source="test", host="node", run_id="r", pid=100)
plugin.play(process, 0)
set_clock(0)
contexts = [plugin.init(7, None, 1, 2, rank) for rank in range(2)]
for rank, context in enumerate(contexts):
    plugin.drive(context, 5, 1, rank=rank)
assert plugin.flush(process, False) == 0
event.type, event.func, event.dtype = EVENT_TYPES["Coll"], "AllReduce", "ncclInt8"
for event.seq in range(5, 1000):
    plugin.stop(plugin.start(contexts[0], event))
assert plugin.flush(process, False) == 0
os._exit(0)
"""


def test_operations_that_are_too_many_to_hold_are_kept_with_a_note(tmp_path, monkeypatch):
    job(QUEUES_UP, tmp_path)
    monkeypatch.setattr(pipeline, "round_bytes", small_rounds)
    monkeypatch.setattr(trace_reader, "MAX_HELD_OPS", 0)
    monkeypatch.setattr(trace_reader, "MIN_HELD_OPS_PER_MEMBER", 100)
    trace = nccl_prof.open(tmp_path)
    assert "backlog_full" in note_kinds(trace)
    assert rows(trace, "SELECT state, count(*) FROM ops GROUP BY 1 ORDER BY 1") == [
        ("done", 10),
        ("queued", 995),
    ]


@pytest.fixture(scope="module")
def an_hour(tmp_path_factory):
    """Three ranks make 20 AllReduce a second for an hour. Rank 1 then misses one."""
    folder = tmp_path_factory.mktemp("hour")
    job(AN_HOUR, folder)
    return folder


AN_HOUR = """
from scripted import start_only
plugin = Plugin(PLUGIN, 5)
for rank in range(3):
    set_clock(0)
    process = plugin.add_process(source="test", host="node", run_id="r", pid=100 + rank)
    plugin.play(process, rank)
    context = plugin.init(7, None, 1, 3, rank)
    for second in range(3630):
        set_clock(second * 10**9)
        if second < 3600:
            plugin.drive(context, 20, 1, rank=rank, first_seq=20 * second, period_ns=50 * 10**6)
        if second == 3600 and rank != 1:
            start_only(plugin, context, seq=20 * second, at_ns=second * 10**9)
        assert plugin.flush(process, False) == 0
os._exit(0)
"""


@pytest.mark.slow
def test_a_stretch_is_read_without_the_rest(an_hour, monkeypatch):
    n_read, read_bytes = [], files.read_bytes

    def counting(*arguments):
        n_read.append(len(data := read_bytes(*arguments)))
        return data

    stretch = {"since": "1000s", "until": "1010s"}
    expected = nccl_prof.open(an_hour).channels(**stretch).channels
    monkeypatch.setattr(files, "read_bytes", counting)
    trace = open_stretch(an_hour, **stretch)
    assert [(row.rank, row.calls, row.p50_ns) for row in trace.channels(**stretch).channels] == [
        (row.rank, row.calls, row.p50_ns) for row in expected
    ]
    assert trace.overview.n_ops < 3 * 3600 * 20 / 5
    assert sum(n_read) < sum(file.stat().st_size for file in an_hour.iterdir()) / 2
    assert (trace.overview.n_lost, "damaged" in note_kinds(trace)) == (0, False)


@pytest.mark.slow
def test_diagnosing_a_stretch_still_shows_the_hang_at_the_end(an_hour):
    done = cli("diagnose", an_hour, "--since", "1000s", "--until", "1010s", "--fail-on", "hang")
    assert done.returncode == 1
    assert "rank 1 (node, GPU 1) never called AllReduce #72000" in " ".join(done.stdout.split())
