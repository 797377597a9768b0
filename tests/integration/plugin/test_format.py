"""The files themselves: as documented, and when they are cut, damaged, mixed or foreign."""

import random
import re
import shutil
import struct
import zlib

import pytest

import nccl_prof
import tape_facts
from nccl_prof import _format
from nccl_prof.launch import run
from programs import ROOT, TAPES, cli, column, job, note_kinds, rows, synthetic, value
from scripted import Script, play

MARKER = b"\x89NCCLPRF\x01\x00\xfe\xff"
N_OPS = 30_000


def segments(data):
    """List each segment's (kind, payload), by docs/internals/trace-format.md and zlib's CRC."""
    found, at = [], 0
    while at < len(data):
        if data.startswith(MARKER, at):
            found.append([])
            crc, at = zlib.crc32(MARKER), at + len(MARKER)
        head, expected = struct.unpack_from("<II", data, at)
        payload = data[at + 8 : at + 8 + (head >> 8)]
        crc = zlib.crc32(data[at : at + 4] + payload, crc)
        assert crc == expected
        found[-1].append((head & 0xFF, payload))
        at += 8 + len(payload)
    return found


def encode(all_segments):
    data = b""
    for blocks in all_segments:
        data, crc = data + MARKER, zlib.crc32(MARKER)
        for kind, payload in blocks:
            head = struct.pack("<I", len(payload) << 8 | kind)
            crc = zlib.crc32(head + payload, crc)
            data += head + struct.pack("<I", crc) + payload
    return data


@pytest.fixture(scope="module")
def long_trace(tmp_path_factory):
    (file,) = synthetic(tmp_path_factory.mktemp("long"), N_OPS).iterdir()
    return file.read_bytes()


def opened(folder, data):
    (folder / "a.ncclprof").write_bytes(data)
    return nccl_prof.open(folder)


def test_the_documented_keys_and_records_are_the_decoders():
    manual = (ROOT / "docs" / "internals" / "trace-format.md").read_text()
    for first, last, names in re.findall(
        r"^\| (\d+)(?:(?:-|, )(\d+))? \| (`.*?`) \| (?:process|comm|counters|heart|shape|nested)",
        manual,
        re.M,
    ):
        for key, name in zip(
            range(int(first), int(last or first) + 1), re.findall("`(.*?)`", names), strict=True
        ):
            field = bytes([2 * key] if key < 64 else [2 * key & 0x7F | 0x80, 1]) + b"\0"
            # A name such as `_channels` is short for `sampled_channels`, after `sampled_ops`.
            prefix = names.split("`")[1].removesuffix("_ops") if name.startswith("_") else ""
            assert _format.Fields(field).number(prefix + name) == 0
    for kind, columns in _format.DETAIL_COLUMNS.items():
        (line,) = re.findall(rf"^\| \d+ \| `{kind}` \| (.*)", manual, re.M)
        assert re.findall(r"`(\w+)`", line)[: len(columns.split())] == columns.split()


def test_every_segment_opens_alone(tmp_path, long_trace):
    all_segments = segments(long_trace)
    assert len(all_segments) > 5
    seqs = []
    for blocks in all_segments:
        trace = opened(tmp_path, encode([blocks]))
        assert rows(trace, "SELECT host, name FROM workers, comms") == [("node0", "world")]
        assert (
            value(trace, "SELECT count(*) FROM ops WHERE timing = 'gpu' AND start_ns IS NULL") == 0
        )
        seqs += column(trace, "SELECT seq FROM ops ORDER BY op")
    assert seqs == list(range(N_OPS))


def test_blocks_of_every_length_pass_with_zlibs_checksum(tmp_path):
    (blocks,) = segments(next(synthetic(tmp_path / "plain", 10).iterdir()).read_bytes())
    shutil.rmtree(tmp_path / "plain")
    draw = random.Random(0)
    # The reader checks 64 bytes at a time, and skips blocks of a kind that it does not know.
    fillers = [(200, draw.randbytes(length)) for length in range(400)]
    trace = opened(tmp_path, encode([[blocks[0], *fillers, *blocks[1:]]]))
    assert trace.overview.n_ops == 10
    assert "damaged" not in note_kinds(trace)


def test_what_a_later_writer_may_add_is_skipped(tmp_path):
    (blocks,) = segments(next(synthetic(tmp_path / "plain", 10).iterdir()).read_bytes())
    unknown_field, unknown_record = b"\xc1\x07\x02hi", b"\x3f\x03abc"
    # A channel's start, with the extension bit, on the running operation.
    extended = b"\x9c\x09\x00\x02xy"
    section = unknown_record + extended
    grown = [
        (
            kind,
            payload + (b"\x01" + bytes([len(section)]) + section if kind == 5 else unknown_field),
        )
        for kind, payload in blocks
    ]
    shutil.rmtree(tmp_path / "plain")
    trace = opened(tmp_path, encode([[grown[0], (200, b"new kind of block"), *grown[1:]]]))
    assert trace.overview.n_ops == 10
    assert rows(trace, "SELECT op FROM channels WHERE channel = 9") == [(9,)]
    assert "damaged" not in note_kinds(trace)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.quick(1)
def test_a_truncated_trace_opens_as_far_as_it_is_whole(tmp_path, long_trace, seed):
    length = random.Random(seed).randrange(100_000, len(long_trace) - 1000)
    trace = opened(tmp_path, long_trace[:length])
    assert column(trace, "SELECT seq FROM ops ORDER BY op") == list(range(trace.overview.n_ops))
    assert trace.overview.n_ops >= N_OPS * (length - 80_000) / len(long_trace)
    assert "truncated" in note_kinds(trace)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.quick(1)
def test_a_flipped_bit_costs_one_segment_and_the_loss_is_counted(tmp_path, long_trace, seed):
    chance, data = random.Random(seed), bytearray(long_trace)
    # The first seeds hit a marker's version and a block's length.
    at = (
        [8, long_trace.index(MARKER, 100) + 15][seed]
        if seed < 2
        else chance.randrange(len(data) - 80_000)
    )
    data[at] ^= 1 << chance.randrange(8)
    trace = opened(tmp_path, data)
    assert "damaged" in note_kinds(trace)
    assert 0 < trace.overview.n_lost < N_OPS / 5
    assert trace.overview.n_ops + trace.overview.n_lost == N_OPS
    assert set(column(trace, "SELECT duration_ns FROM channels WHERE timing = 'gpu'")) == {
        2048,
        2080,
    }
    assert value(trace, "SELECT count(*) FROM ops WHERE state IN ('running', 'queued')") == 0


def test_a_missing_block_or_segment_is_noticed(tmp_path, long_trace):
    first, second, *rest = segments(long_trace)
    for kept in ([first, *rest], [first, second[:-1], *rest]):
        trace = opened(tmp_path, encode(kept))
        assert "damaged" in note_kinds(trace)
        assert trace.overview.n_ops + trace.overview.n_lost == N_OPS


def test_files_gathered_twice_count_once(tmp_path, long_trace):
    (tmp_path / "host").mkdir()
    (tmp_path / "host" / "earlier copy.ncclprof").write_bytes(long_trace[:200_000])
    trace = opened(tmp_path, long_trace)
    assert trace.overview.n_ops == N_OPS
    assert trace.overview.notes == []


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.quick(1)
def test_mutated_blocks_with_good_checksums_open_or_get_a_clear_error(tmp_path, replay, seed):
    chance = random.Random(seed)
    name = chance.choice(
        ["2.28.9-v5-graph-2procs", "2.25.1-v2-mixed-2procs", "2.30.7-v6-mixed-2threads"]
    )
    for file in sorted(replay(name).path.iterdir()):
        (blocks,) = segments(file.read_bytes())
        for index in chance.choices(range(len(blocks)), [len(p) ** 0.5 for _, p in blocks], k=3):
            kind, payload = blocks[index]
            at = chance.randrange(len(payload))
            noise = chance.choice(
                [chance.randbytes(1), b"\xff" * 9 + b"\x01", b"\xff" * 8 + b"\x7f"]
            )
            blocks[index] = kind, payload[:at] + noise + payload[at + 1 :]
        (tmp_path / file.name).write_bytes(encode([blocks]))
    try:
        trace = nccl_prof.open(tmp_path)
        n_rows = sum(row.calls for row in trace.report().operations)
    except nccl_prof.Error as error:
        assert str(tmp_path) in str(error)  # noqa: PT017
        return
    assert n_rows == trace.overview.n_ops
    assert sum(row.calls for row in trace.channels().channels) == value(
        trace, "SELECT count(*) FROM channels"
    )
    for table in column(trace, "SHOW TABLES"):
        trace.query(f"SELECT max(COLUMNS(*)) FROM {table}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "holds no *.ncclprof files"),
        (b"", "is empty"),
        (b'{"header": {"id": "0x1"}}\n', "not an nccl-prof trace"),
        (MARKER + b"\x01\x40", "cut off"),
        (b"\x89NCCLPRF\x02\x00\xfd\xff" + bytes(64), "format 2, which is newer"),
    ],
)
@pytest.mark.quick(1)
def test_what_is_not_a_readable_trace_gets_a_clear_error(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "x.ncclprof").write_bytes(content)
    done = cli("report", tmp_path, "--format", "json")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith(f"error: {tmp_path}")
    assert cause in done.stderr


def test_a_missing_folder_and_a_tape_are_named_as_such(tmp_path):
    with pytest.raises(nccl_prof.Error, match="does not exist"):
        nccl_prof.open(tmp_path / "nowhere")
    with pytest.raises(nccl_prof.Error, match="is a tape, not a trace"):
        nccl_prof.open(TAPES / "2.28.9-v5-stale-2procs")


@pytest.mark.slow
def test_two_replays_of_one_tape_are_two_runs(tmp_path):
    for _ in range(2):
        nccl_prof.replay(TAPES / "2.28.9-v5-stale-2procs", tmp_path)
    for trace in (nccl_prof.open(tmp_path), nccl_prof.open(tmp_path, run=1)):
        assert (trace.overview.n_ranks, trace.overview.n_ops) == (2, 50)
        assert "several_runs" in note_kinds(trace)
    assert "holds 2 runs" in cli("query", tmp_path, "SELECT 1").stderr
    with pytest.raises(nccl_prof.Error, match="numbered 1 to 2"):
        nccl_prof.open(tmp_path, run=3)


@pytest.mark.parametrize("settings", [{}, {"run": "one script"}])
@pytest.mark.quick(1)
def test_jobs_are_told_apart_by_their_communicators(tmp_path, settings):
    for comm_id, n_ops in ((11, 5), (22, 7)):
        for rank in range(2):
            source = (
                f"p = Plugin(PLUGIN, 5); p.drive(p.init({comm_id}, None, 1, 2, {rank}), {n_ops}, 1)"
            )
            job(source, tmp_path, **settings)
    assert [nccl_prof.open(tmp_path, run=run).overview.n_ops for run in (1, 2, None)] == [
        10,
        14,
        14,
    ]


def test_hosts_that_each_started_their_own_run_are_one_job(tmp_path):
    for rank in range(2):
        job(
            f"p = Plugin(PLUGIN, 5); p.drive(p.init(5, None, 2, 2, {rank}), 3, 1)",
            tmp_path,
            run=rank,
        )
    assert nccl_prof.open(tmp_path).overview.n_ranks == 2


def test_a_rank_with_no_file_is_reported(tmp_path):
    trace = play(tmp_path, *(Script(rank=rank, n_ranks=8) for rank in (0, 1, 5)))
    (note,) = trace.overview.notes
    assert note.message.startswith('Nothing was recorded for ranks 2-4,6-7 of "world".')


def test_only_the_end_is_read_on_request(tmp_path, long_trace):
    (tmp_path / "a.ncclprof").write_bytes(long_trace)
    trace = nccl_prof.open(tmp_path, last="20ms")
    assert 4000 <= trace.overview.n_ops < N_OPS / 3
    assert (
        trace.overview.n_ops + value(trace, "SELECT count FROM losses WHERE reason = 'not_read'")
        == N_OPS
    )
    assert trace.report().operations[0].calls == pytest.approx(4000, abs=1)


def test_a_summary_of_a_large_trace_says_what_it_covers(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "SUMMARY_BUDGET_BYTES", 200_000)
    summary = run.summarise(synthetic(tmp_path, N_OPS, n_ranks=4), None, None)
    assert summary.overview.n_ops < N_OPS
    end, processes = (note.message for note in summary.overview.notes)
    assert end.startswith("This covers only the end")
    assert processes == "This leaves out 1 process."


def test_the_sample_of_format_1_opens_whole():
    name = "2.28.9-v5-graph-2procs"
    trace = nccl_prof.open(ROOT / "tests" / "samples" / "format-1")
    found = rows(trace, "SELECT rank, func, bytes, coalesce(peer, root, 0) FROM ops")
    expected = [
        (rank, *c) for rank, calls in tape_facts.true_calls(name).items() for c in calls.elements()
    ]
    assert sorted(found) == sorted(expected)
    durations = [
        tape_facts.gpu_duration(channel) for channel in tape_facts.events(name, "KernelCh")
    ]
    assert sorted(column(trace, "SELECT duration_ns FROM channels WHERE timing = 'gpu'")) == sorted(
        durations
    )
    assert value(trace, "SELECT count(op) FROM transfers") == len(
        tape_facts.events(name, "ProxyOp")
    )
    assert [note.kind for note in trace.overview.notes] == ["graph_overhead"]
