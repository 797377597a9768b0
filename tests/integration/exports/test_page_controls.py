"""How the HTML report is used: its filters, its links, the keyboard and a phone's screen."""

import itertools
import re

import numpy as np
import pytest

import nccl_prof
from browser import (
    choose,
    chromium,
    darkness_of,
    drag,
    follow,
    plotted,
    values_of,
    visit,
    wait_until_drawn,
)
from programs import cli, rows

pytestmark = pytest.mark.slow

CHARTS = [
    "step-time",
    "own-time",
    "lateness",
    "channels",
    "bandwidth",
    "latency",
    "peers",
    "timeline",
]


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    faults = ["straggler,rank=11,delay=3ms", "slow_channel,channel=6,factor=1.5"]
    nccl_prof.simulate("3d", folder / "trace", faults=faults, steps=8)
    assert "Page: " in cli("report", folder / "trace", "--html", folder / "page.html").stdout
    return folder


@pytest.fixture(scope="module")
def trace(folder):
    return nccl_prof.open(folder / "trace")


@pytest.fixture
def page(browser, folder):
    with visit(browser, folder / "page.html") as opened:
        yield opened


def everything_shown(page):
    charts = {chart: plotted(page, chart) for chart in CHARTS}
    return charts, page.inner_text("#operations")


def wait_for_value(page, control, value):
    """Wait for the page to follow the browser's history."""
    condition = "([id, value]) => document.getElementById(id).value === value"
    page.wait_for_function(condition, arg=[control, value])
    wait_until_drawn(page)


def is_uncovered(page, selector):
    return page.locator(selector).evaluate("""(element) => {
        const { left, top } = element.getBoundingClientRect();
        return element.contains(document.elementFromPoint(left + 2, top + 2));
    }""")


def test_findings_and_steps_come_first_and_every_axis_has_a_unit(page, trace):
    sections = page.eval_on_selector_all("section", "all => all.map((each) => each.id)")
    assert sections[:4] == ["findings", "step-time", "own-time", "step-parts"]
    summaries = [finding.summary for finding in trace.diagnose().findings]
    assert page.locator("#findings .summary").all_inner_texts() == summaries
    for chart in CHARTS:
        titles = page.locator(f"#{chart}-plot :is(.xtitle, .ytitle)").all_text_contents()
        assert [bool(re.search(r"\(.+\)$", title)) for title in titles] == [True, True]


def test_filters_narrow_every_chart_to_the_tables_own_figures(page, trace):
    choose(page, "measure", "mean latency")
    choose(page, "comm", "tp:r8-11")
    expected = rows(
        trace,
        """SELECT avg(c.duration_ns) FROM channels c JOIN ops USING (op) JOIN comms USING (comm)
        WHERE name = 'tp:r8-11' GROUP BY rank, channel ORDER BY rank, channel""",
    )
    np.testing.assert_allclose(values_of(page, "channels").ravel(), np.ravel(expected), rtol=1e-3)
    assert plotted(page, "channels", "layout.yaxis.ticktext") == ["8", "9", "10", "11"]
    assert not page.locator("#peers-plot").is_visible()
    assert set(page.locator("#operations td:first-child").all_inner_texts()) == {"tp:r8-11"}

    choose(page, "comm", "all")
    choose(page, "func", "Send")
    assert [line["name"] for line in plotted(page, "bandwidth")] == ["Send"]
    ((total,),) = rows(trace, "SELECT sum(bytes) FROM ops WHERE func = 'Send'")
    assert np.nansum(values_of(page, "peers")) == pytest.approx(total, rel=1e-3)


def test_every_communicator_has_a_timeline(page, trace):
    for (name,) in rows(trace, "SELECT name FROM comms ORDER BY comm")[::4]:
        choose(page, "comm", name)
        assert page.locator("#timeline-plot").is_visible()
        assert f'on "{name}"' in page.inner_text("#timeline-remark")


def test_clearing_a_filter_restores_the_charts(page):
    at_first = everything_shown(page)
    follow(page, ".slow_channel >> text=Show latency")
    choose(page, "comm", "tp (all 8)")
    choose(page, "func", "Send")
    assert not page.locator("#timeline-plot").is_visible()
    choose(page, "comm", "all")
    choose(page, "func", "all")
    assert everything_shown(page) == at_first

    choose(page, "comm", "tp:r8-11")
    choose(page, "measure", "mean latency")
    follow(page, "#clear")
    assert everything_shown(page) == at_first


def test_each_finding_leads_to_its_evidence(page):
    choose(page, "reference", "its own early steps")
    follow(page, ".straggler >> text=Show own time")
    assert np.flatnonzero(darkness_of(page, "own-time").mean(axis=1) > 0.5).tolist() == [11]
    assert is_uncovered(page, "#own-time h2")

    follow(page, ".slow_channel >> text=Show latency")
    assert set(np.nanargmax(values_of(page, "channels"), axis=1)) == {6}
    assert is_uncovered(page, "#channels h2")


def test_each_example_shows_its_own_finding(page):
    choose(page, "func", "Send")
    follow(page, ".straggler >> text=Show an example")
    delay = re.search(r"rank 11 spends ([\d.]+) ms longer", page.inner_text("#timeline-remark"))
    assert float(delay[1]) == pytest.approx(3, rel=0.05)
    parts = {each["name"]: each for each in plotted(page, "timeline")}
    assert {text.split(":")[0] for text in parts["own time of a slow rank"]["hovertext"]} == {
        "rank 11"
    }

    follow(page, ".slow_channel >> text=Show an example")
    assert "channel 6 finishes" in page.inner_text("#timeline-remark")
    parts = {each["name"]: each for each in plotted(page, "timeline")}
    # The channel takes 1.5 times as long, so it runs alone for a third of the transfer.
    alone = np.mean(parts["only the slow channel still runs"]["x"])
    transfer = parts["transfer"]
    own = [
        x
        for x, shade in zip(transfer["x"], transfer["marker"]["opacity"], strict=True)
        if shade == 1
    ]
    assert alone / np.mean(own) == pytest.approx(1 / 3, abs=0.05)


def test_back_and_forward_undo_and_redo_each_choice(page):
    at_first = everything_shown(page)
    choose(page, "comm", "tp:r8-11")
    filtered = everything_shown(page)
    follow(page, ".straggler >> text=Show an example")
    page.go_back()
    wait_for_value(page, "comm", "comm tp:r8-11")
    assert everything_shown(page) == filtered
    page.go_back()
    wait_for_value(page, "comm", "")
    assert everything_shown(page) == at_first
    page.go_forward()
    wait_for_value(page, "comm", "comm tp:r8-11")
    assert everything_shown(page) == filtered


def test_a_reload_keeps_the_filters(page):
    choose(page, "comm", "dp (all 8)")
    choose(page, "func", "AllReduce")
    choose(page, "reference", "the other stages")
    before = everything_shown(page)
    page.reload()
    wait_until_drawn(page)
    assert page.input_value("#comm") == "family dp"
    assert everything_shown(page) == before


def test_an_address_with_unknown_choices_shows_the_whole_job(browser, folder, page):
    fragment = "#comm=gone&func=x&finding=length&excerpt=999&reference=x&measure=x&at=nowhere"
    with visit(browser, folder / "page.html", fragment=fragment) as other:
        assert everything_shown(other) == everything_shown(page)


def test_dragging_zooms_the_timeline(page):
    before = np.ptp(plotted(page, "timeline", "layout.xaxis.range"))
    drag(page, "timeline", (0.25, 0.5), (0.5, 0.5))
    page.wait_for_function(
        "() => document.getElementById('timeline-plot').layout.xaxis.range[0] > 0"
    )
    after = np.ptp(plotted(page, "timeline", "layout.xaxis.range"))
    assert after == pytest.approx(before / 4, rel=0.05)


def test_focus_follows_a_link_and_the_arrow_keys_read_the_chart(page):
    page.press(".straggler >> text=Show own time", "Enter")
    wait_until_drawn(page)
    assert page.evaluate("document.activeElement.id") == "own-time-title"
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    assert "arrow keys" in page.inner_text("#own-time-readout")
    page.keyboard.press("Home")
    reading = page.inner_text("#own-time-readout")
    assert reading.startswith("rank 11 (node1), step 1.")
    assert float(re.search(r"([\d.]+) ms longer", reading)[1]) == pytest.approx(3, rel=0.1)
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowDown")
    assert page.inner_text("#own-time-readout").startswith("rank 12 (node1), step 2.")


def test_tab_reaches_every_chart_and_each_can_be_read(page):
    read = []
    while "timeline-plot" not in read:
        assert len(read) < 100
        page.keyboard.press("Tab")
        read.append(focused := page.evaluate("document.activeElement.id"))
        if focused.endswith("-plot"):
            page.keyboard.press("End")
            assert re.search(
                r"\d|nothing", page.inner_text(f"#{focused.replace('plot', 'readout')}")
            )
    assert [each.removesuffix("-plot") for each in read if each.endswith("-plot")] == CHARTS


def test_on_a_phone_nothing_is_cut_off_overprinted_or_covered(browser, folder):
    with visit(browser, folder / "page.html", width=390) as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        for chart in CHARTS:
            boxes = page.eval_on_selector_all(
                f"#{chart} :is(.legend > span, .xtick text, .ytick text, .annotation-text)",
                "all => all.map((each) => each.getBoundingClientRect().toJSON())",
            )
            assert all(box["left"] >= 0 and box["right"] <= 390 for box in boxes), chart
            for one, other in itertools.combinations(boxes, 2):
                across = min(one["right"], other["right"]) - max(one["left"], other["left"])
                down = min(one["bottom"], other["bottom"]) - max(one["top"], other["top"])
                assert min(across, down) <= 2, chart
        follow(page, ".slow_channel >> text=Show latency")
        assert is_uncovered(page, "#channels h2")
