"""Opens a page in headless Chromium, and reads the charts that it draws."""

import contextlib
import shutil

import numpy as np
import pytest

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]
# Tests wait for conditions, so this only ends a test that has failed. It allows for a busy machine.
_TIMEOUT_MS = 120_000


@contextlib.contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=_QUIET)


def page_of(trace, folder, **options):
    trace.report(html=folder / "page.html", **options)
    return folder / "page.html"


def wait_until_drawn(page):
    page.wait_for_selector("body[data-drawn=true]")


@contextlib.contextmanager
def visit(browser, file, width=1250, fragment=""):
    """Open a page. Afterwards, check that nothing went wrong and that nothing was fetched."""
    page, problems, requests = browser.new_page(viewport={"width": width, "height": 900}), [], []
    page.set_default_timeout(_TIMEOUT_MS)
    page.on("console", lambda message: problems.extend([message.text] * (message.type == "error")))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url.partition("#")[0]))
    page.goto(file.as_uri() + fragment)
    wait_until_drawn(page)
    yield page
    page.close()
    assert problems == []
    assert {url for url in requests if not url.startswith(("data:", "blob:"))} == {file.as_uri()}


def choose(page, control, label):
    page.select_option(f"#{control}", label=label)
    wait_until_drawn(page)


def follow(page, link):
    page.click(link)
    wait_until_drawn(page)


def plotted(page, chart, what="data"):
    return page.evaluate(f"document.getElementById('{chart}-plot').{what}")


def values_of(page, chart):
    """Return a heat map's values, with NaN for a cell that has none."""
    return np.array(plotted(page, chart)[0]["z"], float)


def darkness_of(page, chart):
    """Return a heat map's colours, from 0 for the palest to 1 for the darkest."""
    heat = plotted(page, chart)[0]
    return ((np.array(heat["z"], float) - heat["zmin"]) / (heat["zmax"] - heat["zmin"])).clip(0, 1)


def row_labels(page, chart):
    return page.locator(f"#{chart}-plot .ytick text").all_text_contents()


def drag(page, chart, start, end):
    """Drag between two points, which are given as shares of the chart's width and height."""
    area = page.locator(f"#{chart}-plot .nsewdrag")
    area.evaluate("element => element.scrollIntoView({block: 'center'})")
    box = area.bounding_box()
    for (x, y), then in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"], steps=4)
        then()
