"""Steps, regions and pausing, from Python and from C."""

import json
import random
import subprocess
import time

import pytest

import nccl_prof
from labelled import FIRST_LATE_STEP, LATE_RANK, LOADED, N_STEPS, run_labelled, training
from programs import cli, column, execute, job_command, rows, synthetic, value

BEGIN = """
    import nccl_prof, threading
    from nccl_prof import pause, region, resume, step
    plugin, seqs = Plugin(PLUGIN, {abi}), iter(range(10**9))
    def call(n=1):
        for _ in range(n):
            plugin.drive(context, 1, 2, first_seq=next(seqs))
    """
INIT = "context = plugin.init(7, None, 1, 2, 0)\n    "


def labels_of(tmp_path, body, abi=5, **settings):
    run_labelled(BEGIN.format(abi=abi) + body, tmp_path, **settings)
    return nccl_prof.open(tmp_path)


@pytest.mark.parametrize("abi", [2, 4, 8])
def test_a_call_takes_the_labels_that_hold_whichever_thread_makes_it(tmp_path, abi):
    body = """
    with region("setup"):  # Before NCCL has made a communicator.
        context = plugin.init(7, None, 1, 2, 0)
        call()
    call()
    step()
    with region("backward"):
        thread = threading.Thread(target=call)
        thread.start()
        thread.join()
        with region("layer 1"):
            call()
        step()
        call()
    step(1000)
    call()
    step()
    call()
    """
    assert rows(labels_of(tmp_path, body, abi), "SELECT step, region FROM ops ORDER BY seq") == [
        (None, "setup"),
        (None, None),
        (0, "backward"),
        (0, "backward/layer 1"),
        (1, "backward"),
        (1000, None),
        (1001, None),
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.quick(1)
def test_any_order_of_labels_and_pauses_agrees_with_a_list(tmp_path, seed):
    choose, lines, expected = random.Random(seed), [], []
    step, is_open, is_paused, n_calls = None, {}, False, 0
    for number in range(1500):
        move = choose.choice("ccccsbbeepr")
        if move == "c":
            lines.append("call()")
            expected += [(n_calls, step, "/".join(is_open.values()) or None)] * (not is_paused)
            n_calls += 1
        elif move == "s":
            lines.append("step()")
            step = 0 if step is None else step + 1
        elif move == "b" and len(is_open) < 16:
            is_open[number] = choose.choice("abé")
            lines.append(f"r{number} = region({is_open[number]!r}); r{number}.__enter__()")
        elif move == "e" and is_open:
            del is_open[ended := choose.choice(list(is_open))]
            lines.append(f"r{ended}.__exit__(None, None, None)")
        elif move in "pr":
            lines.append("pause()" if (is_paused := move == "p") else "resume()")
    trace = labels_of(tmp_path, INIT + "\n    ".join(lines))
    assert rows(trace, "SELECT seq, step, region FROM ops ORDER BY seq") == expected
    n_paused = n_calls - len(expected)
    assert rows(trace, "SELECT reason, count, channels FROM losses") == [
        ("paused", n_paused, 2 * n_paused)
    ]
    assert trace.overview.n_lost == 0


def test_labels_outlive_the_segment_in_which_they_were_set(tmp_path):
    body = INIT + "step(5)\n    with region('long'):\n        plugin.drive(context, 40_000, 2)"
    trace = labels_of(tmp_path, body, max_disk="256KiB")
    assert column(trace, "SELECT reason FROM losses") == ["evicted"]
    assert rows(trace, "SELECT DISTINCT step, region FROM ops") == [(5, "long")]


def test_a_call_that_is_enqueued_much_later_keeps_its_own_labels(tmp_path):
    body = """
    event = Event()
    event.type, event.func, event.dtype = EVENT_TYPES["CollApi"], "AllReduce", "ncclInt8"
    step(3)
    with region("first"):
        event.parent = plugin.start(context, event)
    time.sleep(0.3)
    step()
    pause()
    event.type = EVENT_TYPES["Coll"]
    plugin.start(context, event)
    """
    trace = labels_of(tmp_path, INIT + body)
    assert rows(trace, "SELECT step, region, number FROM ops") == [(3, "first", 1)]


def test_names_and_nesting_past_the_limits_are_cut(tmp_path):
    body = """
    import contextlib
    with region("é" * 40):
        call()
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(region("x"))
        call()
    for number in range(9000):
        with region(str(number)):
            call(number in (0, 8999))
    call()
    """
    found = column(labels_of(tmp_path, INIT + body), "SELECT region FROM ops ORDER BY seq")
    assert found == ["é" * 31, "/".join("x" * 16), "0", "(too many regions)", None]


def test_with_no_plugin_labels_do_nothing_and_import_little(tmp_path):
    source = """
        import nccl_prof
        nccl_prof.step(); nccl_prof.pause(); nccl_prof.resume()
        with nccl_prof.region("x"):
            assert not {"numpy", "duckdb"} & sys.modules.keys()
        assert "libnccl-profiler" not in open("/proc/self/maps").read()
        """
    for env in ({}, {"NCCL_PROFILER_PLUGIN": "none"}):
        done = execute(job_command(source), env=env, cwd=tmp_path)
        assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (0, "", [])
    with pytest.raises(ValueError, match="from 0"):
        nccl_prof.step(-1)


def test_c_programs_need_only_the_header(tmp_path):
    (tmp_path / "app.c").write_text("""
        #include <nccl_prof.h>
        static uint64_t open;
        void begin(void) {
          nccl_prof_set_step(7);
          nccl_prof_step();
          open = nccl_prof_region_begin("c");
        }
        void end(void) { nccl_prof_region_end(open); nccl_prof_pause(); }
        void again(void) { nccl_prof_resume(); }
        """)
    flags = ["-x", "c", "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-shared", "-fPIC"]
    header = f"-I{nccl_prof.plugin_path().parent}"
    done = execute(["c++", *flags, header, tmp_path / "app.c", "-ldl", "-o", tmp_path / "app.so"])
    assert done.returncode == 0, done.stderr
    body = f"""
    import ctypes
    app = ctypes.CDLL({str(tmp_path / "app.so")!r})
    for action in (app.begin, app.end, app.again):
        action()
        call()
    """
    trace = labels_of(tmp_path / "trace", INIT + body)
    assert rows(trace, "SELECT seq, step, region FROM ops") == [(0, 8, "c"), (2, 8, None)]


@pytest.mark.slow
def test_an_operator_pauses_and_resumes_a_running_job_with_a_file(tmp_path):
    source = (
        BEGIN.format(abi=5) + INIT + "for line in sys.stdin:\n        call(); print(flush=True)"
    )
    env = {"NCCL_PROF_DIR": str(tmp_path), **LOADED}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(job_command(source), env=env, text=True, **pipes) as process:

        def call_until(sql):
            for _ in range(200):
                print(file=process.stdin, flush=True)
                process.stdout.readline()
                time.sleep(0.2)
                if any(tmp_path.glob("*0.ncclprof")) and value(nccl_prof.open(tmp_path), sql):
                    return
            raise AssertionError(sql)

        call_until("SELECT count(*) FROM ops")
        (tmp_path / "pause").touch()
        call_until("SELECT count(*) FROM losses WHERE reason = 'paused'")
        (tmp_path / "pause").unlink()
        call_until("SELECT max(seq) >= count(*) FROM ops")
        assert "recording is paused while" in process.communicate()[1]
    trace = nccl_prof.open(tmp_path)
    n_paused = value(trace, "SELECT count FROM losses WHERE reason = 'paused'")
    assert value(trace, "SELECT max(seq) + 1 - count(*) FROM ops") == n_paused


def test_a_hang_shows_while_paused(tmp_path):
    source = """
        import nccl_prof
        from scripted import start_only
        plugin = Plugin(PLUGIN, 5)
        for rank in range(2):
            set_clock(0)
            process = plugin.add_process(source="test", host="a", run_id="r", pid=100 + rank)
            plugin.play(process, rank)
            context = plugin.init(7, None, 1, 2, rank)
            nccl_prof.resume()
            plugin.drive(context, 3, 1, rank=rank)
            nccl_prof.pause()
            if rank == 0:
                start_only(plugin, context, 3, 10**9)
            set_clock(20 * 10**9)
            plugin.flush(process, False)
        """
    run_labelled(source, tmp_path)
    finding = nccl_prof.open(tmp_path).diagnose().findings[0]
    assert (finding.kind, finding.cause, finding.ranks) == ("hang", "absent", [1])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return training(tmp_path_factory.mktemp("trained"))


def test_reports_group_and_filter_by_label(trained):
    by_region = trained.report(by="region", rank=0).operations
    assert [(row.region, row.step, row.calls, row.p50_ns // 1000) for row in by_region] == [
        ("backward", None, N_STEPS, 2300),
        ("forward", None, N_STEPS, 300),
    ]
    by_step = trained.channels(by=["step"], step="9-10", region="back*", rank=0).across_ranks
    assert {(row.step, row.p50_ns // 100_000) for row in by_step} == {(9, 3), (10, 23)}
    shown = cli("report", trained.path, "--by", "step,region", "--step", 12).stdout
    assert [line.split()[2::8] for line in shown.splitlines() if "1 MiB" in line] == [
        ["12", "backward"],
        ["12", "forward"],
    ]


def test_findings_say_where_and_can_be_narrowed(trained):
    (finding,) = trained.diagnose().findings
    assert (finding.ranks, finding.evidence["regions"]) == ([LATE_RANK], {"backward": 1})
    assert f'Seen in steps {FIRST_LATE_STEP}-{N_STEPS - 1}, in "backward".' in finding.advice
    assert trained.diagnose(region="forward").findings == []
    assert trained.report(step=range(FIRST_LATE_STEP)).diagnosis.findings == []
    done = cli("diagnose", trained.path, "--step", "20-25", "--format", "json")
    assert json.loads(done.stdout)["findings"][0]["evidence"]["n_late"] == 6


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"region": "sideways"}, "This trace has: backward, forward"),
        ({"step": "last"}, "not a list of steps"),
        ({"by": "colour"}, "step or region"),
    ],
)
def test_a_label_that_is_not_there_is_named(trained, options, words):
    with pytest.raises(nccl_prof.Error, match=words):
        trained.report(**options)


def test_a_trace_with_no_labels_and_no_pattern_says_how_to_get_them(tmp_path):
    with pytest.raises(nccl_prof.Error, match=r"no steps.*nccl_prof\.step\(\)"):
        nccl_prof.open(synthetic(tmp_path, 2)).report(by="step")
