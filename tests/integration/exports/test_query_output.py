"""`query` prints its rows as they come, in each format. The view `ops_wide` names its ranks."""

import csv
import io
import json
import os
import signal
import subprocess

import pytest

import nccl_prof
from labelled import training
from nccl_prof.reporters.rows import show_rows, write_csv
from nccl_prof.reporters.terminal import Terminal
from nccl_prof.sql import query
from nccl_prof.sql.database import Session, connect
from programs import HOSTILE_NAMES, NCCL_PROF, ROOT, cli, rows, value

# This is a simulated job on one host, with tensor and pipeline parallelism.
JOB = ROOT / "tests" / "pinned" / "traces" / "straggler"
SUMMARIES = ROOT / "tests" / "samples" / "summary-1"
ENDLESS = "SELECT range AS n FROM range(1000000000000)"


def csv_of(sql):
    return "".join(query.stream_csv(Session(connect()), sql))


def parsed(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_csv_tells_null_from_empty_text_and_quotes_what_it_must():
    sql = (
        """SELECT NULL AS a, '' AS b, 'x,"y"' || chr(10) AS c, 2::HUGEINT AS a, [1, 2] AS "l,m" """
    )
    assert csv_of(sql) == 'a,b,c,a_1,"l,m"\n,"","x,""y""\n",2,"[1, 2]"\n'


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@A1", "  =1", "\tx", "\rx"])
def test_csv_disarms_a_formula_in_any_kind_of_text(text):
    sql = f"""SELECT '{text}' AS "{text}", '{text}'::ENUM('{text}') AS e"""
    assert parsed(csv_of(sql)) == [["'" + text, "e"], ["'" + text] * 2]


def test_csv_leaves_negative_numbers_alone():
    sql = "SELECT -1 AS a, -1.5 AS b, -2.5::DOUBLE AS c, sum(-3) AS d"
    assert csv_of(sql) == "a,b,c,d\n-1,-1.5,-2.5,-3\n"


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT 1 AS n WHERE false", "n\n"),
        ("CREATE TABLE t AS SELECT 7 AS n; FROM t; -- The end.", "n\n7\n"),
        ("PIVOT (SELECT '=x' AS name) ON name USING count(*)", '"\'=x"\n1\n'),
        ("SET threads = 1", "Success\n"),
    ],
)
def test_csv_takes_any_statement(sql, expected):
    assert csv_of(sql) == expected


def test_csv_keeps_the_order_across_batches():
    lines = csv_of("SELECT range AS n FROM range(25000) ORDER BY n DESC").split()
    assert lines == ["n", *map(str, reversed(range(25000)))]


def test_csv_cannot_control_a_terminal():
    screen = io.StringIO()
    screen.isatty = lambda: True
    write_csv(["a\x1b[2J\n"], screen)
    assert screen.getvalue() == "a\\x1b[2J\n"


@pytest.mark.parametrize("name", HOSTILE_NAMES)
@pytest.mark.quick(2)
def test_a_name_stays_text_in_csv(tmp_path, name):
    trace = training(tmp_path, name, host=name)
    sql = "SELECT DISTINCT comm_name, host FROM ops_wide"
    done = cli("query", trace.path, sql, "--format", "csv")
    expected = "'=SUM(1)" if name == "=SUM(1)" else name
    assert parsed(done.stdout) == [["comm_name", "host"], [expected, expected]]


def test_a_table_stays_lined_up_across_batches(monkeypatch):
    monkeypatch.setattr(query, "BATCH_ROWS", 1)
    sql = "FROM (VALUES (1000, 'a'), (NULL, 'b'), (2, 'c')) t(n, name)"
    show_rows(Terminal(text := io.StringIO()), query.stream_rows(Session(connect()), sql))
    assert text.getvalue() == "   n  name\n1000  a\nNULL  b\n   2  c\n(3 rows)\n"


@pytest.mark.parametrize("n_rows", [25000, 0])
@pytest.mark.quick(1)
def test_json_is_one_list_whatever_the_batches(n_rows):
    done = cli("query", JOB, f"SELECT range AS n FROM range({n_rows})", "--format", "json")
    assert done.stdout == json.dumps([{"n": n} for n in range(n_rows)]) + "\n"


@pytest.mark.parametrize(
    ("format", "start"), [("csv", b"n\n0\n1\n"), ("json", b'[{"n": 0}, '), ("table", b"   n\n   0")]
)
@pytest.mark.quick(1)
def test_an_endless_result_starts_at_once_and_a_closed_pipe_ends_it(format, start):
    command = [*NCCL_PROF, "query", JOB, ENDLESS, "--format", format]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.read(len(start)) == start
            process.stdout.close()
            assert process.wait(timeout=60) == -signal.SIGPIPE
        finally:
            process.kill()
        assert b"Traceback" not in process.stderr.read()


@pytest.mark.parametrize("format", ["csv", "json", "table"])
@pytest.mark.quick(1)
def test_a_failure_after_the_first_rows_is_explained(format):
    sql = "SELECT CASE WHEN range < 500000 THEN range ELSE error('too far') END FROM range(600000)"
    done = cli("query", JOB, sql, "--format", format)
    assert done.returncode == 2
    assert "too far" in done.stderr


@pytest.mark.parametrize("sql", ["-- Nothing.", os.fsdecode(b"SELECT '\xff'"), "SELEC 1", ";"])
def test_bad_sql_raises_our_error(sql):
    with pytest.raises(nccl_prof.Error, match="the query"):
        query.fetch_rows(Session(connect()), sql)


def test_summaries_can_be_printed_as_csv():
    """The sample has 270 operations on each of four ranks."""
    done = cli("query", SUMMARIES, "SELECT sum(n_ops) AS n FROM summaries", "--format", "csv")
    assert done.stdout == "n\n1080\n"


def test_the_help_says_that_a_query_can_use_files():
    assert "can read and write any file" in cli("query", "--help").stdout


def test_ops_wide_gives_world_ranks_and_the_families_of_the_report():
    with nccl_prof.open(JOB) as trace:
        assert value(trace, "SELECT count(*) FROM ops_wide") == value(
            trace, "SELECT count(*) FROM ops"
        )
        second_group = """SELECT DISTINCT rank, world_rank, host, family FROM ops_wide
            WHERE comm_name = 'tp:r4-7' ORDER BY rank"""
        assert rows(trace, second_group) == [(rank, 4 + rank, "node0", "tp") for rank in range(4)]


def test_ops_wide_gives_an_unnamed_communicator_its_role(tmp_path):
    trace = training(tmp_path, name=None)
    assert rows(trace, "SELECT DISTINCT comm_name, family FROM ops_wide") == [("world", "dp")]
