"""`query`, `replay`, `doctor`, `plugin-path` and, as far as no GPU allows, `bench`."""

import gzip
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nccl_prof
from nccl_prof.launch import sweep
from programs import NCCL_PROF, ROOT, TAPES, cli, column, execute

STALE = "2.28.9-v5-stale-2procs"
(ONE_FILE, _) = sorted((TAPES / STALE).glob("*.gz"))
TEXT = gzip.decompress(ONE_FILE.read_bytes()).decode()


def test_query_prints_a_list_of_rows_as_valid_json(replay):
    sql = "SELECT count(*) AS n, 1.5 AS d, 'nan'::DOUBLE AS x, 1 AS n, [NULL] AS l FROM ops"
    done = cli("query", replay(STALE).path, "-", "--format", "json", input=sql)
    assert json.loads(done.stdout) == [{"n": 50, "d": 1.5, "x": None, "n_1": 1, "l": [None]}]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("FROM operations", "The tables are: channels, collectives"),
        ("SELEC 1", "syntax error"),
        (" ;", "empty"),
    ],
)
@pytest.mark.quick(1)
def test_a_bad_query_is_explained(replay, sql, message):
    done = cli("query", replay(STALE).path, sql)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_the_manual_lists_every_table_and_column(replay):
    trace, manual = replay(STALE), (ROOT / "docs" / "reference" / "tables.md").read_text()
    sections = dict(re.findall(r"^## `(\w+)`\n(.*?)(?=^## |\Z)", manual, re.M | re.S))
    tables = [name for name in column(trace, "SHOW TABLES") if not name.startswith("raw_")]
    assert sorted(sections) == tables
    for table in tables:
        first_cells = "".join(re.findall(r"^\| (.*?) \|", sections[table], re.M))
        assert set(re.findall(r"`(\w+)`", first_cells)) == set(
            column(trace, f"DESCRIBE {table}")
        ), table


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jsonl", TEXT.encode()),
        ("windows.JSONL", ("\ufeff" + TEXT.replace("\n", "\r\n\r\n")).encode()),
        ("powershell.jsonl", TEXT.encode("utf-16")),
        ("unpacked.jsonl.gz", TEXT.rstrip().encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.quick(1)
def test_a_tape_is_read_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert nccl_prof.replay(tmp_path, tmp_path / "trace").n_calls == TEXT.count("\n")
    assert nccl_prof.open(tmp_path / "trace").overview.n_ops == 25


@pytest.mark.parametrize(
    "content", [TEXT.encode()[:-500], ONE_FILE.read_bytes()[:-500]], ids=["text", "gzip"]
)
@pytest.mark.quick(1)
def test_a_tape_that_is_cut_off_plays_as_far_as_it_is_whole(tmp_path, content):
    (tmp_path / "p.jsonl").write_bytes(content)
    done = cli("replay", tmp_path, "-o", tmp_path / "trace")
    assert "cut off" in " ".join(done.stderr.split())
    assert 15 < nccl_prof.open(tmp_path / "trace").overview.n_ops <= 25


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("oops", "not JSON"),
        ('{"t": 1, "call": "begin"}', '"call" must be'),
        ('{"t": "soon", "call": "stop"}', '"t" must be'),
        ('{"t": 1, "call": "stop"}', 'needs "handle"'),
        ('{"t": 1, "call": "start", "type": "Colll"}', "not one of NCCL's event types"),
        ('{"t": 1, "call": "start", "type": "Coll", "count": -1}', '"count" cannot be -1'),
        ('{"t": 1, "call": "state", "handle": 1, "state": "x"}', "wrong type"),
        ("[" * 5000, "nested"),
        (" " * 20_000, "longer than 16,384"),
    ],
    ids=lambda value: value[:20],
)
@pytest.mark.quick(1)
def test_a_bad_line_is_named_and_leaves_no_partial_trace(tmp_path, line, message):
    (tmp_path / "good.jsonl").write_text(TEXT)
    (tmp_path / "spoilt.jsonl").write_text(f"{TEXT}{line}\n")
    where = re.escape(f"spoilt.jsonl, line {TEXT.count(chr(10)) + 1}: ")
    with pytest.raises(nccl_prof.Error, match=f"{where}.*{message}"):
        nccl_prof.replay(tmp_path, tmp_path / "trace")
    assert not (tmp_path / "trace").exists()


def test_a_decompression_bomb_is_refused(tmp_path):
    (tmp_path / "p.jsonl.gz").write_bytes(gzip.compress(b"\n" * 20_000_000))
    with pytest.raises(nccl_prof.Error, match="expands more than 200-fold"):
        nccl_prof.replay(tmp_path, tmp_path / "trace")


def test_a_library_that_is_no_plugin_is_named(tmp_path):
    with pytest.raises(nccl_prof.Error, match="exports no ncclProfiler_v5"):
        nccl_prof.replay(TAPES / STALE, tmp_path, plugin=nccl_prof._format.__file__)


def test_plugin_path_prints_only_the_path():
    path = Path(cli("plugin-path").stdout.removesuffix("\n"))
    assert path.read_bytes().startswith(b"\x7fELF")
    assert json.loads(cli("plugin-path", "--format", "json").stdout) == {
        "schema_version": 1,
        "path": str(path),
    }


def problems(tmp_path, env):
    done = cli("doctor", "--format", "json", cwd=tmp_path, env=env)
    found = [c["message"] for c in json.loads(done.stdout)["checks"] if c["status"] == "problem"]
    assert done.returncode == bool(found)
    return found


def test_doctor_passes_a_plain_set_up(tmp_path):
    assert problems(tmp_path, {}) == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("NCCL_PROF_SAMPLE", "often", "not a whole number"),
        ("NCCL_PROF_SAMPLES", "2", "not a setting"),
        ("NCCL_PROF_DIR", "/dev/null/trace", "Cannot write"),
        ("LD_LIBRARY_PATH", ".", "2.21.5"),
    ],
)
@pytest.mark.quick(1)
def test_doctor_finds_a_problem(tmp_path, name, text, message):
    (tmp_path / "libnccl.so.2").write_bytes(b"\0NCCL version 2.21.5+cuda12.4\0")
    (problem,) = problems(tmp_path, {name: text})
    assert message in problem


@pytest.mark.parametrize(
    ("release", "status", "words"),
    [
        ("2.31.2", "note", "4 to 13%"),
        ("2.26.2", "note", "Kernel channels stay off"),
        ("2.27.7", "note", "uneven all-to-all"),
        ("2.30.7", "note", "NCCL_ALLGATHERV_ENABLE=0"),
        ("2.32.7", "ok", "2.32.7"),
    ],
)
@pytest.mark.quick(1)
def test_doctor_names_the_hazards_of_a_release(tmp_path, release, status, words):
    (tmp_path / "libnccl.so.2").write_bytes(f"\0NCCL version {release}+cuda12.4\0".encode())
    done = cli("doctor", "--format", "json", cwd=tmp_path, env={"LD_LIBRARY_PATH": "."})
    (check,) = (check for check in json.loads(done.stdout)["checks"] if check["name"] == "NCCL")
    assert check["status"] == status
    assert words in check["message"]


def test_help_loads_nothing_heavy():
    done = execute([sys.executable, "-X", "importtime", "-m", "nccl_prof", "--help"])
    assert "plugin-path" in done.stdout
    assert not re.search(r"\| +(numpy|duckdb)$", done.stderr, re.M)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs an NVIDIA GPU"),
        (["--op", "Scan"], "no operation 'scan'"),
        (["--ranks", 1], "two ranks"),
    ],
)
@pytest.mark.quick(1)
def test_bench_says_why_it_cannot_run(tmp_path, arguments, message):
    done = cli("bench", *arguments, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 2
    assert message in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_bench_expects_what_each_collective_defines():
    inputs = np.array([(np.arange(900) + rank) % 251 for rank in range(3)])
    definitions = {
        "AllReduce": inputs.sum(axis=0)[:300],
        "ReduceScatter": inputs.sum(axis=0)[300:600],
        "AllGather": inputs[:, :300].ravel(),
        "Broadcast": inputs[0, :300],
        "SendRecv": inputs[0, :300],
        "Reduce": [],
    }
    for func in sweep.FUNCS:
        assert np.array_equal(sweep.expected_output(func, 300, 1, 3), definitions[func])


def test_ctrl_c_ends_a_long_query(replay):
    command = [
        *NCCL_PROF,
        "query",
        replay(STALE).path,
        "FROM range(1000000000000) WHERE hash(range) = 1",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as query:
        query.stderr.readline()  # The note on suspect times, which comes just before the query.
        query.send_signal(signal.SIGINT)
        assert b"Traceback" not in query.communicate(timeout=30)[1]
    assert query.returncode == -signal.SIGINT


def test_an_empty_path_is_not_the_current_folder(replay):
    assert "path is empty" in cli("report", "", cwd=replay(STALE).path).stderr
