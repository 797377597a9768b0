"""NCCL Inspector's logs and PyTorch profiler traces; and bad files of any kind."""

import gzip
import io
import json
import os
import pickle
import random
import tarfile
from collections import Counter

import pytest

import nccl_prof
from dumps import Job
from nccl_prof.importers import unpacking
from nccl_prof.importers.json_stream import Document
from nccl_prof.importers.plain_pickle import read_pickle
from profiles import profile
from programs import (
    INSPECTOR,
    MPICH,
    NCCL_PROF,
    cli,
    execute,
    note_kinds,
    reading_notes,
    rows,
    shared,
    value,
)

PLAIN, VERBOSE = INSPECTOR / "mixed-4procs", INSPECTOR / "verbose-late-rank1-4procs"
LOG = gzip.decompress(min(VERBOSE.iterdir()).read_bytes())


def lines_of(folder):
    texts = (gzip.decompress(file.read_bytes()) for file in folder.iterdir())
    return [json.loads(line) for text in texts for line in text.splitlines()]


def test_the_late_rank_is_named_from_a_verbose_log():
    (finding,) = nccl_prof.open(VERBOSE).diagnose().findings
    assert (finding.kind, finding.ranks, finding.cause) == ("straggler", [1], "host")
    assert finding.evidence["lateness_p50_ns"] == pytest.approx(40e6, rel=0.1)


def test_sizes_and_times_give_inspectors_own_bandwidth():
    expected = Counter()
    for line in lines_of(PLAIN):
        prefix = "coll" if "coll_perf" in line else "p2p"
        perf = line[f"{prefix}_perf"]
        expected[line["header"]["rank"], perf[prefix], perf[f"{prefix}_algobw_gbs"]] += 1
    trace = nccl_prof.open(PLAIN)
    found = rows(trace, "SELECT rank, func, bytes / duration_ns FROM ops")
    assert Counter((rank, func, round(rate, 6)) for rank, func, rate in found) == expected
    assert rows(trace, "SELECT DISTINCT call_ns, start_ns, waiting_ns FROM ops") == [(None,) * 3]
    # It logged 150 of 186, and the last few leave no gap.
    assert 0 < value(trace, "SELECT sum(count) FROM losses WHERE reason = 'not_logged'") <= 36
    assert value(trace, "SELECT max(n_ranks_seen) FROM collectives WHERE func = 'SendRecv'") == 1


@pytest.mark.parametrize(
    "command",
    [
        ["report"],
        ["channels"],
        ["diagnose"],
        ["top"],
        ["diff", VERBOSE],
        ["query", "FROM comms"],
        ["simulate"],
        ["calibrate", "-o", "machine.toml"],
        ["export", "--to", "perfetto", "-o", "out.json"],
    ],
    ids=lambda command: command[0],
)
@pytest.mark.quick(1)
def test_every_command_opens_a_log_and_says_what_it_cannot_tell(command, tmp_path):
    done = cli(command[0], VERBOSE, *command[1:], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "log has no data types" in " ".join((done.stdout + done.stderr).split())


@pytest.mark.slow
def test_ranks_share_the_reading_of_logs():
    arguments = ["report", VERBOSE, "--format", "json"]
    assert (
        execute([MPICH, "-n", 2, *NCCL_PROF, *arguments, "--mpi"]).stdout == cli(*arguments).stdout
    )


def kernels_in(text):
    events = json.loads(text)["traceEvents"]
    return [e for e in events if e.get("cat") == "kernel" and e["name"].startswith("nccl")]


def test_all_kernels_of_a_profile_with_metadata_are_found():
    path = shared("kineto/a100-rank0-of-2-with-metadata.json.gz")
    expected = [
        (
            k["args"]["In msg nelems"] * {"Float": 4, "Long": 8}[k["args"]["dtype"]],
            round(k["dur"] * 1000),
        )
        for k in kernels_in(gzip.decompress(path.read_bytes()))
    ]
    trace = nccl_prof.open(path)
    assert sorted(rows(trace, "SELECT bytes, duration_ns FROM ops")) == sorted(expected)
    assert rows(trace, "SELECT step, count(*) FROM ops GROUP BY 1 ORDER BY 1") == [
        (4, 7),
        (5, 7),
        (6, 7),
    ]
    assert "missing_ranks" in note_kinds(trace)


def test_all_kernels_of_profiles_with_no_metadata_are_found_and_matched():
    path = shared("kineto/dlrm-v100x8.tar.gz")
    with tarfile.open(path) as archive:
        expected = [
            (int(member.name.partition("worker")[2][0]), kernel["dur"] * 1000)
            for member in archive
            if member.isfile()
            for kernel in kernels_in(archive.extractfile(member).read())
        ]
    trace = nccl_prof.open(path)
    assert sorted(rows(trace, "SELECT rank, duration_ns FROM ops")) == sorted(expected)
    matched = "SELECT func, n_ranks_seen, count(*) FROM collectives GROUP BY ALL ORDER BY 1"
    assert rows(trace, matched) == [("AllReduce", 8, 3), ("AlltoAll", 8, 5)]


def test_profiles_that_began_at_different_calls_are_not_matched_wrongly(tmp_path):
    for rank in range(2):
        kernels = [(1000 * n, 100) for n in range(rank, 5)]
        (tmp_path / f"{rank}.json").write_text(json.dumps(profile(rank, kernels)))
    trace = nccl_prof.open(tmp_path)
    assert rows(trace, "SELECT count(*), count(waiting_ns), count(seq) FROM ops") == [(9, 0, 0)]


def as_tar(data):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in (("._log", b"\0\5\x16\7"), ("../log.gz", gzip.compress(data))):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


PROFILE = json.dumps(profile(0, [(1000 * n, 100) for n in range(40)]), indent=1).encode()
DUMP = Job([0])
for _ in range(40):
    DUMP.done(0)
TEXTS = {"inspector": LOG, "kineto": PROFILE, "dump": json.dumps(DUMP.dump(0), indent=1).encode()}
SAVED_AS = {
    "BOM and CRLF": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
    "UTF-16": lambda data: data.decode().encode("utf-16"),
    "gzip in two parts": lambda data: gzip.compress(data[:999]) + gzip.compress(data[999:]),
    "tar": as_tar,
}


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.quick(4)
def test_a_log_is_known_by_its_content_however_it_was_saved(tmp_path, kind, way):
    (tmp_path / "any name").write_bytes(SAVED_AS[way](TEXTS[kind]))
    assert nccl_prof.open(tmp_path / "any name").overview.n_ops == 40
    assert [file.name for file in tmp_path.iterdir()] == ["any name"]


@pytest.mark.parametrize(
    "data", [LOG[:-50], PROFILE[:-300], gzip.compress(LOG)[:-60]], ids=range(3)
)
def test_a_cut_off_log_gives_what_came_before(tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    trace = nccl_prof.open(tmp_path)
    assert 36 <= trace.overview.n_ops < 40
    assert "truncated" in note_kinds(trace)


def test_a_damaged_dump_among_good_ones_is_noted(tmp_path):
    Job(range(3)).done(0).write(tmp_path)
    os.truncate(tmp_path / "nccl_trace_rank_1", 200)
    (tmp_path / "checkpoint.pt").write_bytes(pickle.dumps(Counter))
    assert {"damaged", "missing_ranks"} < note_kinds(nccl_prof.open(tmp_path))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


DEEP = b"[" * 100_000
BAD = {
    "code": (pickle.dumps({"entries": [Trap()]}), "could import or run code"),
    "old code": (b"\x80\x02cos\nmkdir\n(S'ran'\ntR.", "could import or run code"),
    "deep pickle": (b"\x80\x02)" + b"\x85" * 10**6 + b".", "over 64 deep"),
    "deep lists": (b"\x80\x02" + b"]" * 1000 + b"a" * 999 + b".", "over 64 deep"),
    "huge memo": (b"\x80\x02}r\xff\xff\xff\x7f.", "not a flight recorder dump"),
    "huge text": (b"\x80\x04\x8d" + (2**60).to_bytes(8, "little"), "cut off or broken"),
    "deep profile": (b'{"traceEvents": [' + DEEP, "over 64 deep"),
    "fairly deep": (b'{"traceEvents": [' + b"[" * 65 + b"]" * 65 + b"]}", "over 64 deep"),
    "deep dump": (b'{"entries": ' + DEEP, "over 64 deep"),
    "deep line": (LOG + b'{"a":' + DEEP, "over 64 deep"),
    "bomb": (gzip.compress(b'{"traceEvents": [') + gzip.compress(b" " * 2**20) * 5000, "250 times"),
    "line bomb": (gzip.compress(LOG) + gzip.compress(b"x" * 2**20) * 5000, "16 MiB long"),
    "blank bomb": (gzip.compress(LOG) + gzip.compress(b"\n" * 2**20) * 5000, "250 times"),
    "no kernels": (b'{"traceEvents": []}', "no NCCL kernel"),
    "unknown": (b"step 1 loss 0.5\n", "NCCL Inspector logs, PyTorch profiler.*flight recorder"),
}


@pytest.mark.parametrize("name", BAD)
@pytest.mark.quick(1)
def test_a_bad_file_is_refused_with_its_reason(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rank0").write_bytes(BAD[name][0])
    with pytest.raises(nccl_prof.Error, match=BAD[name][1]):
        nccl_prof.open(tmp_path / "rank0")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["code", "deep profile", "deep line", "no kernels"])
@pytest.mark.quick(1)
def test_a_bad_log_among_good_ones_is_left_out_with_its_reason(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good").write_bytes(LOG)
    (tmp_path / "bad").write_bytes(BAD[name][0])
    trace = nccl_prof.open(tmp_path)
    assert trace.overview.n_ops == 40
    (note,) = reading_notes(trace)
    assert note.startswith(f"Left out {tmp_path / 'bad'}: ")
    assert BAD[name][1] in note
    assert not (tmp_path / "ran").exists()


def any_value(choose, depth=0):
    kind = choose.randrange(8 if depth < 4 else 6)
    if kind < 6:
        number = choose.choice([-1, 0, 2**31, 2**62, 10**30, choose.randrange(300)])
        return [None, True, number, choose.random() * 1e6, "é\n\\" * choose.randrange(30), "7"][
            kind
        ]
    items = [any_value(choose, depth + 1) for _ in range(choose.randrange(5))]
    return items if kind == 6 else {f"k{at}": item for at, item in enumerate(items)}


@pytest.mark.parametrize("seed", range(5))
def test_the_readers_agree_with_pythons_own(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "_CHUNK_BYTES", 7)
    monkeypatch.setattr(unpacking, "HEAD_BYTES", 3)
    choose, file = random.Random(seed), tmp_path / "file"
    values = [any_value(choose) for _ in range(200)]
    file.write_bytes(pickle.dumps(values * 2, 2 + seed % 4))
    assert [read_pickle(log.stream) for log in unpacking.unpack(file, False)] == [values * 2]
    file.write_text(json.dumps(values, ensure_ascii=seed % 2, indent=seed or None), "utf-8")
    assert [list(Document(log.stream).items()) for log in unpacking.unpack(file, False)] == [values]


def spoilt(value, choose):
    if choose.random() < 0.015:
        return any_value(choose)
    if isinstance(value, dict):
        return {key: spoilt(each, choose) for key, each in value.items()}
    return [spoilt(each, choose) for each in value] if isinstance(value, list | tuple) else value


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 60))]
)
@pytest.mark.quick(1)
def test_wrong_values_anywhere_give_a_report_or_an_error(seed, tmp_path):
    choose = random.Random(seed)
    job = Job(range(3), [0, 2]).done(0).done(1).p2p(1, 0, "send", 2).waiting(0, without=[1])
    for rank, file in enumerate(sorted(VERBOSE.iterdir())[:3]):
        lines = map(json.loads, gzip.decompress(file.read_bytes()).splitlines())
        kernels = [(1000 * n, 100 + rank) for n in range(9)]
        documents = [list(lines), [profile(rank, kernels)], [job.dump(rank)]][seed % 3]
        text = "".join(json.dumps(spoilt(each, choose)) + "\n" for each in documents)
        (tmp_path / f"rank{rank}").write_text(text)
    try:
        trace = nccl_prof.open(tmp_path)
        assert sum(row.calls for row in trace.report().operations) == trace.overview.n_ops
    except nccl_prof.Error as error:
        assert str(tmp_path) in str(error)  # noqa: PT017 (either outcome is right)


def two_profiles(folder, func):
    """Rank 1 is 1 ms late to each of 10 operations, which are 5 ms apart."""
    for rank in range(2):
        kernels = [(5000 * n + 1000 * rank, 1100 - 1000 * rank) for n in range(10)]
        text = json.dumps(profile(rank, kernels)).replace('"allreduce"', f'"{func}"')
        (folder / f"{rank}.json").write_text(text)
    return folder


@pytest.mark.slow
def test_an_all_to_all_with_no_sends_is_run_again_but_not_fitted(tmp_path):
    ran = nccl_prof.simulate(two_profiles(tmp_path, "all_to_all"), without_straggler=1)
    assert ran.n_ops == 20
    assert ran.recorded_duration_ns - ran.duration_ns == pytest.approx(10e6, rel=0.15)
    assert any("it is run as AllGather" in note for note in ran.notes)
    assert cli("calibrate", tmp_path, "-o", tmp_path / "machine.toml").returncode == 2


@pytest.mark.parametrize(
    ("log", "kind", "status"),
    [
        (PLAIN, "slowdown", 1),
        (PLAIN, "slow_channel", 1),
        (PLAIN, "straggler", 0),
        (VERBOSE, "hang", 1),
        (VERBOSE, "slow_channel", 0),
    ],
)
@pytest.mark.quick(1)
def test_a_gate_fails_on_what_could_not_be_checked(log, kind, status):
    done = cli("diagnose", log, "--fail-on", kind)
    assert (done.returncode, "could not be checked" in done.stderr) == (status, bool(status))


def test_an_archive_in_a_folder_is_told_of(tmp_path):
    (two_profiles(tmp_path, "allreduce") / "more.tar.gz").write_bytes(b"")
    notes = nccl_prof.open(tmp_path).overview.notes
    assert any("more.tar.gz was not read" in note.message for note in notes)


def test_a_log_exports_no_gauge_that_it_cannot_know(tmp_path):
    nccl_prof.open(PLAIN).export(tmp_path / "job.prom", to="prometheus")
    text = (tmp_path / "job.prom").read_text()
    assert ("nccl_prof_ranks" in text, "job_exited" in text) == (True, False)
