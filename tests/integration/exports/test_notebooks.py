"""Queries give data frames, and results show well in a notebook. This needs the `test` extra."""

import dataclasses
import pickle
import re
import sys
import typing
from html.parser import HTMLParser

import pytest

import nccl_prof
from labelled import training
from nccl_prof import results
from programs import FIELD, HOSTILE_NAMES, ROOT
from public_surface import names_visible_from

TYPED = """SELECT * FROM (VALUES (9007199254740993, 'a', true), (NULL, NULL, NULL))
    t(ns, name, flag)"""  # A double cannot hold that number, which is 2**53 + 1.
OUR_TAGS = {"div", "p", "b", "small", "details", "summary", "table", "thead", "tbody", "tr"}


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(result._repr_html_())

    def handle_starttag(self, tag, _attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def trace():
    with nccl_prof.open(ROOT / "tests" / "pinned" / "traces" / "straggler") as opened:
        yield opened


def test_arrow_keeps_types_and_nulls(trace):
    table = trace.query(TYPED, to="arrow")
    assert [str(each) for each in table.schema.types] == ["int64", "string", "bool"]
    assert table["ns"].to_pylist() == [2**53 + 1, None]


def test_pandas_keeps_integers_exact_beside_nulls(trace):
    frame = trace.query(TYPED, to="pandas")
    assert (str(frame["ns"].dtype), str(frame["flag"].dtype)) == ("Int64", "boolean")
    assert frame["ns"][0] == 2**53 + 1
    assert frame.iloc[1].isna().all()


def test_polars_keeps_types_and_nulls(trace):
    frame = trace.query(TYPED, to="polars")
    assert [str(each) for each in frame.dtypes] == ["Int64", "String", "Boolean"]
    assert frame.rows() == [(2**53 + 1, "a", True), (None, None, None)]


@pytest.mark.parametrize("to", ["arrow", "pandas", "polars"])
def test_a_frame_takes_parameters_and_repeated_names(trace, to):
    frame = trace.query("SELECT worker, worker FROM workers WHERE world_rank < ?", [3], to=to)
    assert frame.shape == (3, 2)
    assert list(frame.column_names if to == "arrow" else frame.columns) == ["worker", "worker_1"]


@pytest.mark.parametrize("to", ["arrow", "pandas", "polars"])
def test_a_late_failure_of_a_frame_raises_our_error(trace, to):
    sql = "SELECT if(range < 1500000, range, error('too far')) FROM range(1600000)"
    with pytest.raises(nccl_prof.Error, match="too far"):
        trace.query(sql, to=to)


@pytest.mark.parametrize(
    ("to", "module"), [("arrow", "pyarrow"), ("pandas", "pandas"), ("polars", "pyarrow")]
)
def test_a_missing_library_names_its_extra(trace, monkeypatch, to, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(nccl_prof.Error, match=rf"needs {module}\. .* its \[{to}\] extra"):
        trace.query("SELECT 1", to=to)


def test_an_unknown_library_is_refused(trace):
    with pytest.raises(nccl_prof.Error, match="'arrow', 'pandas' or 'polars'"):
        trace.query("SELECT 1", to="excel")


def test_rows_are_still_a_list_of_dicts(trace):
    found = trace.query("SELECT range AS n FROM range(1000)")
    expected = [{"n": n} for n in range(1000)]
    assert isinstance(found, list)
    assert found == expected
    assert str(found) == str(expected)
    assert pickle.loads(pickle.dumps(found)) == expected


def test_many_rows_show_only_the_first(trace):
    found = trace.query("SELECT range AS n FROM range(1000)")
    assert repr(found) == "[{'n': 0}, {'n': 1}, ... (1,000 rows in all)]"
    assert Page(found).texts == ["n", *map(str, range(20)), "The first 20 of 1,000 rows"]


def test_no_rows_still_show_their_columns(trace):
    assert Page(trace.query("SELECT 1 AS n WHERE false")).texts == ["n", "0 rows"]


def test_results_have_a_short_repr(trace):
    report = trace.report()
    for result in (trace, report, report.diagnosis, report.operations[0], trace.channels()):
        assert len(repr(result)) < 350
    assert f"operations=[{len(report.operations)} OperationLatency]" in repr(report)


def test_a_report_shows_its_finding_before_its_operations(trace):
    report = trace.report()
    texts = Page(report).texts
    assert texts.index(report.diagnosis.findings[0].summary) < texts.index("operations")


@pytest.mark.parametrize("name", [*HOSTILE_NAMES, "<img src=x onerror=alert(1)>"])
@pytest.mark.quick(1)
def test_a_name_stays_text_in_a_notebook(tmp_path, name):
    trace = training(tmp_path, name, host=name)
    pivoted = trace.query("PIVOT workers ON host USING count(*) GROUP BY pid")
    for result in (trace.report(), trace.channels(), trace.query("FROM comms"), pivoted):
        page = Page(result)
        assert page.tags <= OUR_TAGS | {"th", "td"}
        assert name.replace("\x1b", "\\x1b").replace("\n", "\\n") in page.texts
        assert repr(result).isprintable()


def classes_within(annotation):
    if dataclasses.is_dataclass(annotation):
        yield annotation
        for inner in typing.get_type_hints(annotation, names_visible_from(annotation)).values():
            yield from classes_within(inner)
    for inner in typing.get_args(annotation):
        yield from classes_within(inner)


def test_every_result_class_is_public_and_displayable():
    functions = [getattr(nccl_prof, name) for name in nccl_prof.__all__]
    functions += vars(nccl_prof.Trace).values()
    returned = {results.Rows}
    for function in filter(callable, functions):
        annotation = getattr(function, "__annotations__", {}).get("return")
        if isinstance(annotation, str):
            annotation = names_visible_from(function).get(annotation)
        if not function.__name__.startswith("_"):
            returned.update(classes_within(annotation))
    assert returned == {getattr(results, name) for name in results.__all__}
    assert [cls for cls in returned if "_repr_html_" not in vars(cls)] == []


@pytest.mark.slow
def test_the_guide_runs_and_finds_the_slow_rank(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = (ROOT / "docs" / "guides" / "notebooks.md").read_text()
    *cells, last_cell = re.findall(r"```python\n(.*?)```", guide, re.S)
    exec("".join(cells), names := {})
    assert eval(last_cell, names)["world_rank"][0] == 11


@pytest.mark.slow
def test_results_and_queries_display_in_a_real_jupyter_kernel(monkeypatch, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    cells = [
        f"import nccl_prof; trace = nccl_prof.open({str(FIELD / 'threads-hybrid-group')!r})",
        "trace.report()",
        "trace.query('SELECT DISTINCT family FROM ops_wide')",
        "trace.query('SELECT DISTINCT family FROM ops_wide', to='pandas')",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=120, startup_timeout=120).execute()
    for cell in notebook.cells[1:]:
        (output,) = cell.outputs
        assert ">tp<" in output["data"]["text/html"]
