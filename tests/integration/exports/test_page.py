"""The HTML report, in a real browser."""

import re
from importlib import import_module

import numpy as np
import pytest

import nccl_prof
from browser import chromium, visit, wait_until_drawn
from dumps import Job
from labelled import training
from programs import GPU_TRACES, HOSTILE_NAMES, INSPECTOR, cli, rows
from simulated import traced, workload

pytestmark = pytest.mark.slow

CHARTS = ["channels", "lateness", "bandwidth", "latency", "peers", "timeline"]


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def page_of(trace, folder, **options):
    trace.report(html=folder / "page.html", **options)
    return folder / "page.html"


def plotted(page, chart, what="data"):
    return page.evaluate(f"document.getElementById('{chart}-plot').{what}")


def drag(page, chart, start, end):
    """Between two points, given as shares of the chart's width and height."""
    area = page.locator(f"#{chart}-plot .nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    for (x, y), then in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"], steps=4)
        then()


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    faults = ["straggler,rank=11,delay=3ms", "slow_channel,channel=6,factor=1.5"]
    nccl_prof.simulate("3d", folder / "trace", faults=faults, steps=8)
    assert "Page: " in cli("report", folder / "trace", "--html", folder / "page.html").stdout
    return nccl_prof.open(folder / "trace"), folder / "page.html"


def test_findings_come_first_and_every_axis_has_a_unit(browser, faulty):
    trace, file = faulty
    with visit(browser, file) as page:
        assert page.locator("section").first.get_attribute("id") == "findings"
        summaries = [finding.summary for finding in trace.diagnose().findings]
        assert page.locator("#findings h3").all_inner_texts() == summaries
        for chart in CHARTS:
            titles = page.locator(f"#{chart}-plot :is(.xtitle, .ytitle)").all_text_contents()
            assert [bool(re.search(r"\(.+\)$", title)) for title in titles] == [True, True]
        parts = [each["name"] for each in plotted(page, "timeline")]
        assert parts[:2] == ["waiting for the last rank", "transfer"]


def test_filters_narrow_every_chart_to_the_tables_own_figures(browser, faulty):
    trace, file = faulty
    with visit(browser, file) as page:
        page.select_option("#comm", label="tp:r8-11")
        wait_until_drawn(page)
        heat = plotted(page, "channels")[0]
        expected = rows(
            trace,
            """SELECT avg(c.duration_ns) FROM channels c JOIN ops USING (op) JOIN comms USING (comm)
            WHERE name = 'tp:r8-11' GROUP BY rank, channel ORDER BY rank, channel""",
        )
        unit = {"µs": 1e3, "ms": 1e6}[heat["colorbar"]["title"]["text"][-3:-1]]
        np.testing.assert_allclose(np.ravel(heat["z"]) * unit, np.ravel(expected), rtol=1e-3)
        assert (heat["y0"], page.locator("#peers-plot").is_visible()) == (8, False)
        assert set(page.locator("#operations td:first-child").all_inner_texts()) == {"tp:r8-11"}

        page.select_option("#comm", label="all")
        page.select_option("#func", label="Send")
        wait_until_drawn(page)
        assert [line["name"] for line in plotted(page, "bandwidth")] == ["Send"]
        sent = sum(filter(None, np.ravel(plotted(page, "peers")[0]["z"])))
        ((total,),) = rows(trace, "SELECT sum(bytes) FROM ops WHERE func = 'Send'")
        assert sent * 2**20 == pytest.approx(total, rel=1e-3)


def test_each_finding_leads_to_its_evidence(browser, faulty):
    with visit(browser, faulty[1]) as page:
        page.click(".straggler a >> nth=0")
        wait_until_drawn(page)
        heat = plotted(page, "lateness")[0]
        assert heat["y0"] + np.nanmean(np.array(heat["z"], float), axis=1).argmax() == 11
        assert 0 <= page.locator("#lateness").bounding_box()["y"] < 200

        page.click(".straggler a >> nth=1")
        wait_until_drawn(page)
        assert "rank 11 came" in page.locator("#scene option:checked").inner_text()

        page.click(".slow_channel a >> nth=0")
        wait_until_drawn(page)
        assert set(np.nanargmax(np.array(plotted(page, "channels")[0]["z"], float), axis=1)) == {6}


def test_zooming_in_shows_single_ranks_and_shorter_times(browser, tmp_path):
    job = workload(nodes=64, gpus_per_node=8, steps=12)
    trace = traced(tmp_path / "trace", job, faults=["straggler,rank=301,delay=2ms"])
    with visit(browser, page_of(trace, tmp_path)) as page:

        def latest_row():
            heat = plotted(page, "lateness")[0]
            return heat["y0"] + heat["dy"] * np.nanmean(
                np.array(heat["z"], float), axis=1
            ).argmax(), heat["dy"]

        assert latest_row() == (301.5, 4)
        drag(page, "lateness", (0.3, 0.5), (0.9, 0.7))
        page.wait_for_function("() => document.getElementById('lateness-plot').data[0].dy === 1")
        assert latest_row() == (301, 1)
        before = np.ptp(plotted(page, "timeline", "layout.xaxis.range"))
        drag(page, "timeline", (0.25, 0.5), (0.5, 0.5))
        assert np.ptp(plotted(page, "timeline", "layout.xaxis.range")) == pytest.approx(
            before / 4, rel=0.05
        )


def test_past_the_limit_on_cells_ranks_are_merged(browser, faulty, tmp_path, monkeypatch):
    monkeypatch.setattr(import_module("nccl_prof.exports.page.charts"), "MAX_CELLS", 700)
    with visit(browser, page_of(faulty[0], tmp_path, op="AllReduce")) as page:
        assert "merged in blocks" in page.inner_text("#channels-remark")


def test_a_hang_opens_on_where_the_job_stopped(browser, replay, tmp_path):
    with visit(browser, page_of(replay("2.28.9-v5-hang-absent-4procs"), tmp_path)) as page:
        (stuck,) = (each for each in plotted(page, "timeline") if "never finished" in each["name"])
        assert sorted(map(round, stuck["y"])) == [0, 1, 3]


def test_the_timeline_has_the_gpus_counters(browser, tmp_path):
    with visit(browser, page_of(nccl_prof.open(GPU_TRACES / "metrics"), tmp_path)) as page:
        curves = {each["name"]: each for each in plotted(page, "timeline")}
        # The late kernel reads 3 GiB in 2.4 ms.
        assert max(curves["DRAM read (GB/s)"]["y"]) == pytest.approx(1340, rel=0.1)
        assert max(curves["SM active (&#37;)"]["y"]) == pytest.approx(100, abs=1)
        assert "DRAM read" in page.inner_text("#gpu")


@pytest.mark.parametrize("source", ["mixed-4procs", "verbose-late-rank1-4procs", "dumps"])
def test_a_log_shows_what_it_has_and_says_what_it_lacks(browser, tmp_path, source):
    path = (
        Job(range(3)).waiting(0, without=[1]).write(tmp_path)
        if source == "dumps"
        else INSPECTOR / source
    )
    trace = nccl_prof.open(path)
    with visit(browser, page_of(trace, tmp_path)) as page:
        assert trace.overview.notes[0].message in page.inner_text("#quality")
        assert page.locator("#channels-plot").is_visible() == source.startswith("verbose")


@pytest.mark.parametrize("name", [*HOSTILE_NAMES[:3], "<a href='http://localhost:9'>x</a>%{x}"])
def test_names_stay_text(browser, tmp_path, name):
    trace = training(tmp_path / "trace", name, host=name, regions=("forward", name))
    with visit(browser, page_of(trace, tmp_path, by="region")) as page:
        assert page.inner_text("#findings h3").startswith(f"Rank 2 ({name}, GPU 2) is ")
        assert page.locator("#comm option").all_inner_texts() == ["all", name]
        assert page.locator("#operations td").all_inner_texts()[:3:2] == [name, name]
        page.evaluate("Plotly.Fx.hover('timeline-plot', [{curveNumber: 0, pointNumber: 0}])")
        assert name in page.text_content("#timeline-plot .hoverlayer")
        assert page.locator("main b, svg a[href], svg a[*|href]").count() == 0
