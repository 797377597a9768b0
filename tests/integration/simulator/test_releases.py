"""`simulate --nccl`: the defects of real releases, and that our plugin hangs none of them."""

import json
from collections import Counter

import pytest

import nccl_prof
import tape_facts
from call_sequences import ALL_REDUCE, BROADCAST, destroy_sequence, random_sequence
from nccl_sim import Fault, Plugin, Step
from programs import ROOT, SHARED, cli, column, compile_cc, note_kinds, rows
from simulated import Recorder, play_sequences, record, traced, workload
from test_fidelity import graph

RELEASES = ["2.30.7", "2.29.7", "2.26.2", "2.26.5", "2.27.7", "2.28.9", "2.31.2", "2.32.7"]
RELEASES += ["2.23.4", "2.25.1"]
# On the tapes, the channels of one kernel start within this time, and two kernels never do.
SAME_START_NS = 5000


class AsksForChannels(Plugin):
    events = ("KernelCh",)


def two_ranks(*steps, **keys):
    return workload(*steps, **{"nodes": 2, "gpus_per_node": 1, "steps": 1} | keys)


def hangs(sequence, nccl):
    return bool(play_sequences([sequence], nccl, plugin=AsksForChannels()).hung_in_destroy)


def reported_starts(calls):
    """Return the start that each channel reports, for each collective of rank 0.

    The starts are numbered in the order of time, so that a real job and a simulated one compare.
    """
    ops = {}
    for call in calls:
        if call.get("type") == "Coll" and call["rank"] == 0:
            ops[call["handle"]] = {}
        elif call.get("type") == "KernelCh" and call["parent"] in ops:
            ops[call["parent"]][call["channelId"]] = call["pTimer"]
    numbers, previous, number = {}, None, -1
    for start in sorted(start for starts in ops.values() for start in starts.values()):
        number += previous is None or start - previous > SAME_START_NS
        numbers[start], previous = number, start
    return [{channel: numbers[start] for channel, start in op.items()} for op in ops.values()]


def starts_on_tape(name):
    return next(filter(None, map(reported_starts, tape_facts.calls_by_process(name))))


def simulated_starts(steps, **options):
    """There is no jitter, so that the poller skips no start, as it skipped none on the tapes."""
    return reported_starts(record(two_ranks(*steps, jitter=0), **options).calls)


def stale_job(n_channels, n_rounds):
    all_reduce = Step(op="AllReduce", bytes="1MiB", channels=n_channels, sync=True)
    return [all_reduce, *[Step(op="AllToAll", bytes=8192), *[all_reduce] * 4] * n_rounds]


@pytest.mark.parametrize(
    ("name", "n_channels"), [("2.28.9-v5-stale-2procs", 2), ("2.30.7-v6-stale-ahead-2threads", 4)]
)
def test_after_an_all_to_all_channels_report_the_same_wrong_work_as_on_a_tape(name, n_channels):
    real = starts_on_tape(name)
    job = stale_job(n_channels, len(real) // 4)
    assert simulated_starts(job, nccl=name.split("-")[0]) == real
    assert simulated_starts(job) != real


def test_2_32_does_not_shift_after_an_all_to_all():
    assert simulated_starts(stale_job(2, 3), nccl="2.32.7") == [{0: n, 1: n} for n in range(13)]


@pytest.mark.parametrize("name", ["2.28.9-v5-graph-2procs", "2.32.7-v7-graph-2procs"])
def test_replays_report_the_same_work_as_on_a_tape(name):
    def of_channel_0(starts):
        return [op[0] for op in starts]

    ours = simulated_starts(graph(2), nccl=name.split("-")[0])
    assert of_channel_0(ours) == of_channel_0(starts_on_tape(name))


SMALL = Step(op="AllReduce", bytes="16KiB", channels=1, sync=True)
REPLAY = Step(
    do=[Step(sync=True), Step(graph=[Step(op="AllReduce", bytes="16KiB", channels=1)] * 3)]
)
OF_RANK_0 = "SELECT seq, timing, state FROM ops WHERE rank = 0 ORDER BY seq"


def field_trace(name):
    if not (path := SHARED.parent / "field" / name).exists():
        pytest.skip(f"the recording {name} is not beside this checkout")
    return nccl_prof.open(path)


def paced_replays(count):
    return Step(do=[Step(host="1ms"), REPLAY], repeat=count)


@pytest.mark.parametrize(
    ("steps", "events", "has_note"),
    [
        ([paced_replays(5)], "", True),
        ([SMALL, paced_replays(5)], "", True),
        ([paced_replays(5)], "-channels", False),
        ([Step(do=[SMALL], repeat=16), paced_replays(5)], "", False),
        ([Step(graph=[Step(op="AllReduce", bytes="256MiB")], repeat=5)], "", False),
    ],
    ids=["short", "suspect times", "channels off", "mostly eager", "long"],
)
@pytest.mark.quick(1)
def test_a_trace_of_short_graph_replays_notes_their_cost(tmp_path, steps, events, has_note):
    trace = traced(tmp_path, two_ranks(*steps), nccl="2.28.9", events=events)
    assert ("graph_overhead" in note_kinds(trace)) == has_note


def test_replays_after_an_eager_call_report_the_last_replay_before_it():
    job = [Step(do=[SMALL, paced_replays(2)], repeat=2)]
    starts = [op[0] for op in simulated_starts(job, nccl="2.28.9")]
    assert starts == [0, 1, 2, 3, 4, 5, 6, 7, 4, 5, 6, 4, 5, 6]


def test_replays_after_an_eager_call_are_as_suspect_as_in_a_real_job(tmp_path):
    # The real job has four more replays at its end.
    job = workload(SMALL, paced_replays(10), nodes=3, gpus_per_node=1, steps=2, jitter=0)
    ours = rows(traced(tmp_path, job, nccl="2.28.9"), OF_RANK_0)
    assert ours == rows(field_trace("graph-eager-healthy"), OF_RANK_0)[:62]


@pytest.mark.parametrize(("name", "eager"), [("graph-hang", []), ("graph-eager-hang", [SMALL])])
@pytest.mark.quick(1)
def test_a_replay_that_hangs_looks_as_it_does_in_a_real_job(tmp_path, name, eager):
    absent = Fault(kind="hang", cause="absent", rank=1, from_step=3)
    job = workload(paced_replays(1), *eager, nodes=3, gpus_per_node=1, fault=[absent], jitter=0)
    replays = "SELECT timing, state FROM ops WHERE rank = 0 AND is_replay ORDER BY seq"
    ours = rows(traced(tmp_path, job, nccl="2.28.9"), replays)
    # In the real job, NCCL also announced the two kernels that were queued behind the hung one.
    assert ours[-1] == rows(field_trace(name), replays)[-3]


def held_poller(nccl, **keys):
    held = Fault(kind="data_quality", cause="overrun", rank=0, every=2)
    calls = Step(op="AllReduce", bytes=8, channels=1, **keys)
    return record(
        two_ranks(calls, Step(sync=True), steps=40, fault=[held]), ["KernelCh"], nccl=nccl
    )


def test_a_poller_more_than_a_ring_behind_reports_later_work():
    starts = [op.get(0) for op in reported_starts(held_poller("2.32.7", repeat=70).calls)]
    assert starts[:6] == starts[64:70]
    assert len(set(starts[:64])) == 64


def n_repeated_stops(recorder):
    stops = Counter(call["handle"] for call in recorder.calls if call["call"] == "stop")
    return stops.total() - len(stops)


def test_a_skipped_start_sends_its_stop_to_an_older_handle():
    recorder = held_poller("2.30.7")
    n_skipped = len(recorder.starts("Coll")) - len(recorder.starts("KernelCh"))
    assert n_repeated_stops(recorder) == n_skipped > 0


def test_no_start_is_skipped_from_2_31():
    recorder = held_poller("2.32.7")
    assert len(recorder.starts("KernelCh")) == len(recorder.starts("Coll")) == 80
    assert n_repeated_stops(recorder) == 0


def test_a_python_plugin_gets_its_own_handle_for_a_repeated_stop():
    class Strict(Recorder):
        def stop(self, handle, call):
            assert handle == call["handle"]
            self.calls.append(call)

    held = Fault(kind="data_quality", cause="overrun", rank=0, every=2)
    job = two_ranks(SMALL, steps=40, fault=[held])
    nccl_prof.simulate(job, plugin=(plugin := Strict(["KernelCh"])), nccl="2.30.7")
    assert n_repeated_stops(plugin) > 0


SYMMETRIC = Step(op="AllReduce", bytes=8, channels=1, symmetric=True)


@pytest.mark.parametrize(
    ("nccl", "numbers", "n_channels"),
    [
        ("2.26.5", [0, 1, 2, 3], 4),
        ("2.30.7", [0], 1),
        ("2.32.7", [0, 1, 2, 3], 2),
        (None, [0, 1, 2, 3], 4),
    ],
)
def test_symmetric_kernels_raise_the_events_of_their_release(nccl, numbers, n_channels):
    job = two_ranks(SYMMETRIC, Step(graph=[SYMMETRIC], repeat=2), SMALL, jitter=0)
    recorder = record(job, nccl=nccl)
    assert [call["seqNumber"] for call in recorder.starts("Coll") if call["rank"] == 0] == numbers
    assert len(recorder.starts("KernelCh")) == 2 * n_channels


@pytest.mark.parametrize("nccl", RELEASES)
@pytest.mark.parametrize("n_all_reduces", [1, 3, 70])
@pytest.mark.quick(10)
def test_the_destroy_sequence_hangs_where_it_hangs_real_nccl(nccl, n_all_reduces):
    # After 64 more works, the GPU has written the slot that the poller waits for.
    expected = nccl in ("2.29.7", "2.30.7") and n_all_reduces < 64
    assert hangs(destroy_sequence(n_all_reduces), nccl) == expected


def test_random_sequences_that_hung_real_nccl_hang_the_simulator():
    # Measured on an H200 with NCCL 2.30.7 and a process for each rank, with the plugin's safeguard
    # turned off by NCCL_ALLGATHERV_ENABLE=1 and NCCL_PROF_EVENTS=channels. The other seeds ended.
    hung_real_nccl = {3, 6, 10, 12, 14, 16, 18, 20, 25, 29, 30, 37, 38, 39, 45}
    predicted = {seed for seed in range(48) if hangs(random_sequence(seed), "2.30.7")}
    assert predicted >= hung_real_nccl
    assert len(predicted - hung_real_nccl) <= 3


def test_a_captured_broadcast_hangs_2_30_7():
    assert hangs([("capture", [ALL_REDUCE, BROADCAST]), ("replay", 0)], "2.30.7")


@pytest.mark.parametrize(("nccl", "expected"), [("2.26.2", True), ("2.26.5", False)])
def test_a_graph_hangs_only_2_26_2(nccl, expected):
    sequence = [("eager", ALL_REDUCE), ("capture", [ALL_REDUCE]), *[("replay", 0)] * 3]
    assert hangs(sequence, nccl) == expected


def test_nothing_hangs_without_a_release_or_without_channels():
    assert not hangs(destroy_sequence(1), None)
    assert not play_sequences([destroy_sequence(1)], "2.30.7", plugin=Recorder(["Coll"])).hung_ranks


RANDOM_SEQUENCES = [random_sequence(seed) for seed in range(200)]


def test_some_random_sequences_hang_a_plugin_that_simply_asks_for_channels():
    assert any(hangs(sequence, "2.30.7") for sequence in RANDOM_SEQUENCES)


@pytest.mark.parametrize(("n_ranks", "symmetric_bytes"), [(2, None), (3, 4096)])
@pytest.mark.parametrize("nccl", RELEASES)
@pytest.mark.quick(1)
def test_no_random_sequence_hangs_with_our_plugin(tmp_path, nccl, n_ranks, symmetric_bytes):
    result = play_sequences(RANDOM_SEQUENCES, nccl, tmp_path, None, n_ranks, symmetric_bytes)
    assert result.hung_ranks == []
    assert (result.n_channels > 0) == (nccl not in ("2.23.4", "2.25.1", "2.26.2"))


def test_our_plugin_times_every_operation_of_a_job_that_begins_with_broadcasts(tmp_path):
    job = workload(Step(op="Broadcast", bytes="1MiB"), Step(op="AllReduce", bytes="4MiB"))
    trace = traced(tmp_path, job, nccl="2.30.7")
    assert trace.overview.nccl_version == "2.30.7"
    assert column(trace, "SELECT timing FROM ops") == ["gpu"] * 80


FUSED_BROADCASTS = {"NCCL_ALLGATHERV_ENABLE": "1"}
DESTROY_HANG = ROOT / "examples" / "destroy-hang.toml"


def test_the_command_says_that_the_job_would_hang(tmp_path):
    arguments = ["simulate", DESTROY_HANG, "--nccl", "2.30", "--events", "channels", "-o", tmp_path]
    text = " ".join(cli(*arguments, env=FUSED_BROADCASTS).stdout.split())
    assert "on ranks 0-1, NCCL 2.30.7 would wait for ever in ncclCommDestroy" in text
    assert rows(nccl_prof.open(tmp_path), "SELECT exited FROM processes") == [(False,)] * 2


def test_our_plugin_gives_up_channels_if_the_user_wants_fused_broadcasts(tmp_path):
    arguments = ["simulate", DESTROY_HANG, "--nccl", "2.30.7", "-o", tmp_path, "--format", "json"]
    done = cli(*arguments, env=FUSED_BROADCASTS)
    result = json.loads(done.stdout)
    assert (result["hung_in_destroy"], result["n_channels"]) == ([], 0)
    assert done.stderr.count("kernel channels are off") == 1


@pytest.mark.parametrize(
    ("name", "abi"),
    [
        ("2.23.4", 1),
        ("2.25.1", 2),
        ("2.26", 3),
        ("2.27.7", 4),
        ("v2.28.9-1", 5),
        ("2.30.7", 6),
        ("2.32.5", 7),
        ("2.32.6", 8),
    ],
)
def test_a_release_picks_its_abi(name, abi):
    assert nccl_prof.simulate(two_ranks(SMALL), nccl=name).abi == abi


@pytest.mark.slow
def test_a_release_takes_an_older_abi_if_the_plugin_has_no_newer(tmp_path):
    flags = ["-shared", "-fPIC", "-DOLD", ROOT / "tests" / "native" / "broken_plugin.cc"]
    old = compile_cc(tmp_path / "libold.so", *flags)
    assert nccl_prof.simulate(two_ranks(SMALL), plugin=old, nccl="2.30.7").abi == 4
    with pytest.raises(nccl_prof.Error, match=r"NCCL 2\.26\.5 cannot load"):
        nccl_prof.simulate(two_ranks(SMALL), plugin=old, nccl="2.26.5")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nccl": "2.22.3"}, "It knows 2.23 to 2.32"),
        ({"nccl": "latest"}, "does not know the NCCL release"),
        ({"nccl": 2.30}, "Give one as text"),
        ({"nccl": "2.30.7", "abi": 5}, "Leave out --abi"),
        ({"nccl": "2.30.7", "live": True}, "Leave out --nccl"),
    ],
)
def test_a_release_that_cannot_be_imitated_is_refused(options, message):
    with pytest.raises(nccl_prof.Error, match=message):
        nccl_prof.simulate(two_ranks(SMALL), **options)
