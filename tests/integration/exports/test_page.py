"""What the HTML report shows, in a real browser. test_page_controls.py covers how it is used."""

import json
import re
import shutil
from importlib import import_module

import numpy as np
import pytest

import nccl_prof
from browser import (
    choose,
    chromium,
    darkness_of,
    drag,
    follow,
    page_of,
    plotted,
    row_labels,
    values_of,
    visit,
)
from dumps import Job
from labelled import training
from nccl_sim import Step
from programs import FIELD, GPU_TRACES, HOSTILE_NAMES, INSPECTOR, ROOT
from simulated import ALL_REDUCE, traced, workload

pytestmark = pytest.mark.slow

HUNG_WITH_STACKS = ROOT / "tests" / "samples" / "process-records-1"
EXAMPLE = "text=Show an example"


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def field_page(browser, tmp_path):
    return lambda name: visit(browser, page_of(nccl_prof.open(FIELD / name), tmp_path))


def part_of(page, chart, name):
    (found,) = (each for each in plotted(page, chart) if each["name"] == name)
    return found


def test_a_healthy_job_looks_calm(field_page):
    with field_page("threads-dp-healthy") as page:
        assert plotted(page, "step-time", "layout.yaxis.range")[0] == 0
        for chart in ("own-time", "lateness", "channels"):
            assert np.nanmax(darkness_of(page, chart)) < 0.2, chart
        # Channel 0 also carries the calls of 8 bytes, which must not make it look quicker.
        choose(page, "measure", "mean latency")
        by_channel = values_of(page, "channels").mean(axis=0)
        assert by_channel.max() / by_channel.min() < 1.05


def test_a_healthy_pipeline_has_no_late_stage(browser, tmp_path):
    nccl_prof.simulate("3d", tmp_path / "trace", steps=8)
    with visit(browser, page_of(nccl_prof.open(tmp_path / "trace"), tmp_path)) as page:
        assert np.nanmax(darkness_of(page, "own-time")) < 0.2
        assert np.nanmax(darkness_of(page, "lateness")) < 0.2


def test_equal_pauses_look_equal(field_page):
    """Each of the 8 ranks pauses for 12 ms every 37 of the 200 steps."""
    with field_page("threads-dp-gc") as page:
        for chart in ("own-time", "lateness"):
            darkness = darkness_of(page, chart)
            assert set((darkness > 0.9).sum(axis=1)) <= {5, 6}, chart
            assert not ((darkness > 0.3) & (darkness < 0.9)).any(), chart
        follow(page, EXAMPLE)
        pause_ms = max(part_of(page, "timeline", "own time of a slow rank")["x"])
        assert 12 < pause_ms < 18


def test_a_slowdown_shows_where_it_began(field_page):
    """All ranks compute 25% slower from step 100."""
    with field_page("threads-dp-slowdown") as page:
        (mark,) = plotted(page, "step-time", "layout.annotations")
        assert mark["x"] == 99.5
        (curve,) = plotted(page, "step-time")
        step, took = np.array(curve["x"]), np.array(curve["y"])
        ratio = np.median(took[step >= 100]) / np.median(took[step < 100])
        assert ratio == pytest.approx(1.25, abs=0.03)
        is_dark = np.median(darkness_of(page, "own-time"), axis=0) > 0.5
        assert is_dark.tolist() == (step >= 100).tolist()
        follow(page, EXAMPLE)
        assert re.match(
            r"Step 99 takes 6\..+ step 101 takes 7\.", page.inner_text("#timeline-remark")
        )


def test_the_slow_stage_is_the_dark_one(field_page):
    with field_page("threads-pipe-stage") as page:
        assert row_labels(page, "own-time") == ["0", "4", "1", "5", "2", "6", "▶ 3", "▶ 7"]
        stages = page.locator("#own-time-plot .annotation").all_text_contents()
        assert sorted(stages) == ["stage 0", "stage 1", "stage 2", "stage 3"]
        assert (
            np.nanmean(darkness_of(page, "own-time"), axis=1).round().tolist() == [0] * 6 + [1] * 2
        )
        follow(page, EXAMPLE)
        marked = part_of(page, "timeline", "own time of a slow rank")
        assert set(map(round, marked["y"])) == {3, 7}


def test_where_a_step_goes(browser, tmp_path):
    job = workload(Step(compute="20ms"), ALL_REDUCE)
    with visit(browser, page_of(traced(tmp_path / "trace", job), tmp_path)) as page:
        names = page.locator("#step-parts th").all_inner_texts()
        assert names == ["compute and host", "dp (1 group)"]
        own_ms = float(page.inner_text("#step-parts td").removesuffix(" ms"))
        assert own_ms == pytest.approx(20, rel=0.02)


def test_one_rank_among_many_shows_and_zooming_singles_it_out(browser, tmp_path):
    job = workload(nodes=64, gpus_per_node=8, steps=12)
    trace = traced(tmp_path / "trace", job, faults=["straggler,rank=301,delay=2ms"])
    with visit(browser, page_of(trace, tmp_path)) as page:

        def dark_ranks():
            (row,) = np.flatnonzero(darkness_of(page, "own-time").min(axis=1) > 0.9)
            top, bottom = plotted(page, "own-time")[0]["y"][row : row + 2]
            return list(range(round(top + 0.5), round(bottom + 0.5)))

        assert 301 in dark_ranks()
        assert "▶ 301" in row_labels(page, "own-time")
        assert "node37" in page.locator("#own-time-plot .annotation").all_text_contents()
        drag(page, "own-time", (0.3, 0.53), (0.9, 0.65))
        page.wait_for_function("""() => {
            const { y } = document.getElementById("own-time-plot").data[0];
            return y[1] - y[0] === 1;
        }""")
        assert dark_ranks() == [301]
        page.dispatch_event("#own-time-plot [data-title='Reset axes']", "click")
        page.wait_for_function("() => document.getElementById('own-time-plot').data[0].y[0] < 0")
        assert plotted(page, "own-time")[0]["y"][-1] == 511.5


def test_a_long_job_keeps_its_one_stall(browser, tmp_path):
    fault = "straggler,rank=2,delay=50ms,from_step=7000,until_step=7001"
    trace = traced(tmp_path / "trace", workload(steps=12_000), faults=[fault])
    with visit(browser, page_of(trace, tmp_path)) as page:
        longest = plotted(page, "step-time")[0]
        assert len(longest["x"]) <= 1000
        assert longest["x"][np.argmax(longest["y"])] == pytest.approx(7000, abs=12)
        ((row, column),) = np.argwhere(darkness_of(page, "own-time") > 0.9)
        left, right = plotted(page, "own-time")[0]["x"][column : column + 2]
        assert row == 2
        assert left < 7000 < right


def test_ranks_are_merged_until_the_page_is_small_enough(browser, tmp_path, monkeypatch):
    job = workload(nodes=16, gpus_per_node=8, steps=200)
    trace = traced(tmp_path / "trace", job, faults=["straggler,rank=77,delay=2ms"])

    def packed_bytes(file):
        return len(re.search(r'octet-stream">([^<]*)', file.read_text())[1])

    limit = packed_bytes(page_of(trace, tmp_path)) // 2
    monkeypatch.setattr(import_module("nccl_prof.exports.page.data"), "MAX_PACKED_BYTES", limit)
    file = page_of(trace, tmp_path)
    assert packed_bytes(file) <= limit
    with visit(browser, file) as page:
        assert "merged in blocks" in page.inner_text("#own-time-remark")
        assert "merged in blocks" in page.inner_text("#lateness-remark")
        assert (darkness_of(page, "own-time").min(axis=1) > 0.9).sum() == 1
        for chart in ("own-time", "lateness"):
            assert [label for label in row_labels(page, chart) if "▶" in label] == ["▶ 77"]


def test_a_hang_opens_on_where_the_job_stopped(browser, tmp_path):
    """Rank 2 stays in load_batch, and the trace ends at 8 s."""
    with visit(browser, page_of(nccl_prof.open(HUNG_WITH_STACKS), tmp_path)) as page:
        sections = page.eval_on_selector_all("section", "all => all.map((each) => each.id)")
        assert sections[:3] == ["findings", "ending", "last-calls"]
        assert "no clean end" in page.inner_text("header")
        stuck = part_of(page, "ending", "started, never finished")
        assert sorted(map(round, stuck["y"])) == [0, 1, 3]
        assert plotted(page, "ending", "layout.xaxis2.range")[1] == pytest.approx(8, abs=0.1)
        assert page.locator("#last-calls td:first-child").all_inner_texts() == ["▶\xa02", "0-1,3"]
        owners = [each.split(":")[0] for each in page.locator(".stack summary").all_inner_texts()]
        assert owners == ["Rank 2", "Ranks 0-1,3"]
        assert "/job/train.py:32 in load_batch" in page.inner_text(".stack pre")


def test_a_call_that_was_never_seen_to_start_is_named(field_page):
    """Rank 2 calls an AllReduce of one float, where the others call one of 256 KiB."""
    with field_page("torch-hang-uneven") as page:
        labels = page.locator("#ending-plot .annotation").all_text_contents()
        assert labels[2] == 'called AllReduce #8 of 4 B on "world"'


def test_the_table_has_every_row(browser, tmp_path):
    trace = training(tmp_path / "trace")
    with visit(browser, page_of(trace, tmp_path, by=["step", "region"])) as page:
        assert page.locator("#operations tbody tr").count() == 30 * 2
        assert page.locator("#operations .untrusted").count() == 0


def test_the_table_marks_rows_with_untrusted_times(browser, replay, tmp_path):
    trace = replay("2.30.7-v6-overrun-2threads")
    ((n_calls, n_timed),) = (
        row.values() for row in trace.query("SELECT count(*), count(duration_ns) FROM ops")
    )
    assert n_timed < n_calls
    with visit(browser, page_of(trace, tmp_path)) as page:
        assert re.search(r"(only [\d,]+|none) timed", page.inner_text("#operations .untrusted"))


def test_grey_cells_are_explained(field_page):
    with field_page("threads-pipe-stage") as page:
        assert "nothing sent" in page.inner_text("#peers-legend")


def test_the_timeline_has_the_gpus_counters(browser, tmp_path):
    with visit(browser, page_of(nccl_prof.open(GPU_TRACES / "metrics"), tmp_path)) as page:
        # The late kernel reads 3 GiB in 2.4 ms.
        assert max(part_of(page, "timeline", "DRAM read (GB/s)")["y"]) == pytest.approx(
            1340, rel=0.1
        )
        assert max(part_of(page, "timeline", "SM active (&#37;)")["y"]) == pytest.approx(100, abs=1)
        assert "DRAM read" in page.inner_text("#gpu")


@pytest.mark.parametrize("source", ["mixed-4procs", "verbose-late-rank1-4procs", "dumps"])
def test_a_log_shows_what_it_has_and_says_what_it_lacks(browser, tmp_path, source):
    path = (
        Job(range(3)).waiting(0, without=[1]).write(tmp_path)
        if source == "dumps"
        else INSPECTOR / source
    )
    trace = nccl_prof.open(path)
    with visit(browser, page_of(trace, tmp_path), fragment="#measure=time") as page:
        assert trace.overview.notes[0].message in page.inner_text("#quality")
        assert page.locator("#channels-plot").is_visible() == source.startswith("verbose")


@pytest.mark.parametrize("name", [*HOSTILE_NAMES[:3], "<a href='http://localhost:9'>x</a>%{x}"])
def test_names_stay_text(browser, tmp_path, name):
    trace = training(tmp_path / "trace", name, host=name, regions=("forward", name))
    with visit(browser, page_of(trace, tmp_path, by="region")) as page:
        assert page.inner_text("#findings .summary").startswith(f"Rank 2 ({name}, GPU 2) is ")
        assert page.locator("#comm option").all_inner_texts() == ["all", name]
        assert page.locator("#operations td").all_inner_texts()[:3:2] == [name, name]
        for chart in ("own-time", "timeline"):
            page.press(f"#{chart}-plot", "ArrowRight")
            assert name in page.inner_text(f"#{chart}-readout")
            page.wait_for_selector(f"#{chart}-plot .hovertext", state="attached")
            assert name in page.text_content(f"#{chart}-plot .hoverlayer")
        choose(page, "comm", name)
        assert page.locator("#comm option:checked").inner_text() == name
        assert page.locator("main b, svg a[href], svg a[*|href]").count() == 0


def test_the_name_of_a_family_stays_text(browser, tmp_path):
    traced(tmp_path / "trace", workload())
    trace = nccl_prof.open(tmp_path / "trace", names={"world": "<b>x</b>:y"})
    with visit(browser, page_of(trace, tmp_path)) as page:
        assert "<b>x</b> (1 group)" in page.locator("#step-parts th").all_inner_texts()
        assert page.locator("main b").count() == 0


def test_a_stack_stays_text(browser, tmp_path):
    name, trace = "</pre><b>x", shutil.copytree(HUNG_WITH_STACKS, tmp_path / "trace")
    stacks = trace / "vm-stacks.processes.json"
    stacks.write_text(stacks.read_text().replace('"load_batch"', json.dumps(name)))
    with visit(browser, page_of(nccl_prof.open(trace), tmp_path)) as page:
        assert name in page.inner_text(".stack pre")
        assert name in page.inner_text("#last-calls table")
        assert page.locator("main b").count() == 0
