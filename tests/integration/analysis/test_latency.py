"""`report` and `channels`, against NumPy on the tape's own times."""

import json
import re
from collections import defaultdict

import numpy as np
import pytest

import nccl_prof
import tape_facts
from nccl_prof.reader.timing import screening
from programs import TAPE_NAMES, cli, job, synthetic
from scripted import Script, play

LATE = "2.32.7-v7-late-gpu-4threads"
SPLIT = "2.28.9-v5-late-split-4procs"
MIXED = "2.32.7-v7-mixed-4threads"
US = 1000


@pytest.fixture(scope="module")
def late_times():
    """Starts and ends, by rank, operation and channel."""
    times = np.zeros((2, 4, 40, 4), np.int64)
    for channel in tape_facts.events(LATE, "KernelCh"):
        op = channel["parent"]
        times[:, op["rank"], op["seqNumber"], channel["channelId"]] = (
            channel["pTimer"],
            channel["states"][0]["pTimer"],
        )
    return times


def test_report_gives_numpys_percentiles(replay, late_times):
    starts, ends = late_times
    durations = ends.max(axis=2) - starts.min(axis=2)
    (row,) = replay(LATE).report().operations
    found = row.p50_ns, row.p90_ns, row.p99_ns, row.max_ns
    assert found == pytest.approx(np.percentile(durations, [50, 90, 99, 100]), abs=0.5)
    assert (row.calls, row.total_ns, row.timing) == (160, durations.sum(), "gpu")
    assert row.algbw_gb_per_s == pytest.approx(row.bytes / np.median(durations))


def test_channels_gives_skew_and_who_finished_last(replay, late_times):
    starts, ends = late_times
    report = replay(LATE).channels()
    assert len(report.channels) == 16
    for row in report.channels:
        start, end = starts[row.rank, :, row.channel], ends[row.rank, :, row.channel]
        assert row.p90_ns == pytest.approx(np.percentile(end - start, 90), abs=0.5)
        assert row.start_skew_p50_ns == np.median(start - starts[row.rank].min(axis=1))
        assert row.finished_last == np.mean(end == ends[row.rank].max(axis=1))
    medians = [row.p50_ns for row in report.channels]
    assert medians == sorted(medians, reverse=True)
    assert report.channels[0].vs_median == pytest.approx(medians[0] / np.median(medians) - 1)
    for row in report.across_ranks:
        assert row.p50_ns == np.median((ends - starts)[:, :, row.channel])


def test_bus_bandwidth_follows_nccl_tests(replay):
    factors = defaultdict(list)
    for row in replay(MIXED).report().operations:
        factors[row.func].append(round(row.busbw_gb_per_s / row.algbw_gb_per_s, 9))
    expected = {"AllReduce": 1.5, "AllGather": 0.75, "ReduceScatter": 0.75}
    assert {func: set(found) for func, found in factors.items()} == {
        func: {expected.get(func, 1)} for func in (*expected, "Broadcast", "Reduce", "Send", "Recv")
    }


def test_time_queued_runs_from_the_call_to_the_start(tmp_path):
    script = Script()
    for t in range(0, 50_000 * US, 1000 * US):
        script.all_reduce(t, [(t + 300 * US, t + 400 * US)])
    (row,) = play(tmp_path, script).report().operations
    assert row.queued_p50_ns == 302 * US  # The poller's 2 µs cannot be told from the wait.


def test_suspect_times_enter_no_statistic(replay):
    name = "2.28.9-v5-stale-2procs"
    on_tape = {
        (c["pid"], c["parent"]["seqNumber"]): tape_facts.gpu_duration(c)
        for c in tape_facts.events(name, "KernelCh")
        if c["channelId"] == 0 and c["parent"]["func"] == "AllReduce"
    }
    suspect = """SELECT c.duration_ns FROM channels c JOIN ops USING (op)
        WHERE func = 'AllReduce' AND c.timing = 'suspect'"""
    every = (
        "SELECT sum(c.duration_ns) FROM channels c JOIN ops USING (op) "
        "WHERE func = 'AllReduce' AND channel = 0"
    )
    left_out = [row["duration_ns"] for row in replay(name).query(suspect)]
    (total,) = replay(name).query(every)[0].values()
    (row,) = [r for r in replay(name).channels(op="AllReduce").across_ranks if r.channel == 0]
    assert set(left_out) <= set(on_tape.values())
    assert (row.calls, row.timed, row.suspect, row.total_ns) == (26, 20, 6, total - sum(left_out))


def test_what_was_not_measured_is_missing_and_not_zero(replay):
    row, *_ = replay("2.30.7-v6-mixed-2threads").report(op="broadcast").operations
    assert row.calls == 4
    assert {row.p50_ns, row.max_ns, row.total_ns, row.queued_p50_ns, row.busbw_gb_per_s} == {None}


@pytest.mark.parametrize(
    ("filters", "calls"),
    [
        ({"comm": "r2-3"}, 24),
        ({"comm": ["r0,2", "world"]}, 28),
        ({"comm": "r?-?"}, 48),
        ({"rank": 3}, 25),
        ({"rank": "0, 2-3", "op": "all_gather"}, 36),
        ({"rank": [0, 1], "op": ["AllGather", "allreduce"]}, 50),
        ({"size": "64KiB"}, 48),
        ({"min_size": "2k", "max_size": 32768}, 48),
        ({"op": "Send"}, 0),
        ({"comm": 0}, 4),
        ({"rank": np.int64(3)}, 25),
    ],
)
@pytest.mark.quick(3)
def test_filters_narrow_the_calls(replay, filters, calls):
    assert sum(row.calls for row in replay(SPLIT).report(**filters).operations) == calls


def test_times_filter_by_the_call(tmp_path):
    trace = nccl_prof.open(synthetic(tmp_path, 1000))
    assert trace.report(since="1ms", until=0.0025).operations[0].calls == 300
    assert trace.channels(until="50us").channels[0].calls == 10


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"comm": "pp"}, "This trace has: world, r0-1"),
        ({"comm": "x') OR (1=1"}, "no communicator matches"),
        ({"rank": 4}, "It has 0-3"),
        ({"op": []}, "list is empty"),
        ({"rank": "3-1"}, "not a list of ranks"),
        ({"op": "all-to-none"}, "not one of AllReduce, .* AlltoAll"),
        ({"size": "12 parsecs"}, "not a size"),
        ({"min_size": "1e99"}, "not a size"),
        ({"since": "-1s"}, "not a time"),
    ],
)
def test_a_bad_filter_names_the_way_out(replay, filters, message):
    with pytest.raises(nccl_prof.Error, match=message):
        replay(SPLIT).report(**filters)


def test_many_sizes_are_grouped_by_power_of_two(tmp_path):
    script = Script()
    for count in range(129, 513):
        t = count * 100 * US
        script.all_reduce(t, [(t + 10 * US, t + 20 * US)], count)
    found = [(r.min_bytes, r.bytes, r.calls) for r in play(tmp_path, script).report().operations]
    assert found == [(516, 1024, 128), (1028, 2048, 256)]


def test_the_command_prints_what_the_function_returns(replay):
    trace = replay(SPLIT)
    printed = json.loads(
        cli(
            "channels",
            trace.path,
            "--rank",
            1,
            "--rank",
            2,
            "--op",
            "AllGather",
            "--format",
            "JSON",
        ).stdout
    )
    assert printed["schema_version"] == 1
    assert printed["channels"] == [
        vars(row) for row in trace.channels(rank="1-2", op="AllGather").channels
    ]


@pytest.mark.parametrize(
    "name", [name for name in TAPE_NAMES if "mixed" in name or "stale-h" in name]
)
@pytest.mark.quick(1)
def test_reports_fit_80_columns(replay, name):
    for command in ("report", "channels"):
        assert max(map(len, cli(command, replay(name).path).stdout.splitlines())) <= 80


@pytest.mark.slow
def test_a_thousand_ranks_fit_a_screen(tmp_path):
    synthetic(tmp_path, 4, n_channels=8, n_ranks=1024)
    for command in ("report", "channels"):
        lines = cli(command, tmp_path).stdout.splitlines()
        assert lines[0].startswith("1,024 ranks, 1 communicator, 4,096 operations")
        assert len(lines) <= 30
        assert max(map(len, lines)) <= 80


@pytest.mark.slow
def test_a_name_stays_text(tmp_path):
    name = "[red]a\"b\\'); DROP\x1b[2J\n"
    script = Script(name=name, n_ranks=1)
    script.all_reduce(0, [(10 * US, 20 * US)])
    trace = play(tmp_path, script)
    assert trace.report(comm=name).operations[0].comm == name
    for arguments in (["report"], ["channels"], ["query", "SELECT name FROM comms"]):
        assert (
            "[red]a\"b\\'); DROP\\x1b[2J\\n" in cli(arguments[0], trace.path, *arguments[1:]).stdout
        )


@pytest.mark.slow
def test_a_communicator_can_be_renamed(replay):
    assert (
        'AllGather on "dp"'
        in cli(
            "report", replay(SPLIT).path, "--name", "r0,2=dp", "--comm", "dp", "--by", "comm"
        ).stdout
    )
    assert (
        "no communicator is named 'tp'"
        in cli("report", replay(SPLIT).path, "--name", "tp=x").stderr
    )
    assert "two communicators" in cli("report", replay(SPLIT).path, "--name", "r0-1=world").stderr


def test_a_mostly_suspect_channel_is_not_called_the_slowest(replay, monkeypatch):
    monkeypatch.setattr(screening, "repair", lambda op, *_: np.zeros(len(op), bool))
    trace = nccl_prof.open(replay("2.28.9-v5-stale-2procs").path)
    found = trace.channels(op="AllReduce").channels
    assert [(row.channel, row.vs_median is None) for row in found] == [(1, False)] * 2 + [
        (0, True)
    ] * 2
    assert " 10/13 " in cli("channels", trace.path).stdout


@pytest.mark.slow
def test_a_size_as_it_is_printed_works_as_a_filter(replay):
    trace = replay("2.28.9-v5-torch-ddp-2procs")
    printed = re.findall(
        r"^ +([\d.]+ (?:[KM]i)?B) ", cli("report", trace.path, "--by", "size").stdout, re.M
    )
    assert "3.01 MiB" in printed
    for size, row in zip(printed, trace.report().operations, strict=True):
        assert row in trace.report(size=size).operations


def test_ranks_on_different_releases_list_them_all(tmp_path):
    source = """
        plugin = Plugin(PLUGIN, 5)
        for rank, version in enumerate((22809, 23007)):
            played = plugin.add_process(
                source="test", host="h", run_id="r", pid=rank, nccl_version=version
            )
            plugin.play(played)
            plugin.init(1, None, 1, 2, rank)
            plugin.flush(played, True)
        """
    job(source, tmp_path)
    assert nccl_prof.open(tmp_path).overview.nccl_version == "2.28.9, 2.30.7"


def test_simulated_times_are_not_passed_off_as_a_gpus(tmp_path):
    nccl_prof.simulate("ddp", tmp_path, steps=2, nodes=1)
    assert "Times are from the simulated GPU's clock" in cli("report", tmp_path).stdout
