"""Follows jobs with the monitor: its totals, its findings, and what may go wrong around it."""

import json
import random
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

import nccl_prof
from monitored import Growing, Watcher, make_old, split_by_node, stored, summarise
from nccl_sim import Step
from programs import FIELD, HOSTILE_NAMES, NCCL_PROF, cli, execute
from simulated import workload

N_RANKS, N_STEPS, SIZE = 4, 3000, 4096 * 4
N_OPS = N_RANKS * N_STEPS
STEP = Step(compute="100ms"), Step(op="AllReduce", bytes=SIZE, channels=4)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Record a healthy job of five minutes."""
    return nccl_prof.simulate(workload(*STEP, steps=N_STEPS), tmp_path_factory.mktemp("job")).trace


def short(folder, *faults, **keys):
    nccl_prof.simulate(workload(**{"steps": 40} | keys), folder, faults=list(faults))


def test_it_starts_before_its_folder_and_counts_a_growing_job(whole, tmp_path):
    watcher, job = Watcher(tmp_path / "all"), Growing(whole, tmp_path / "all" / "user" / "7")
    watcher.look()
    for share in (0.001, 0.3, 0.7, 1):
        job.grow(share)
        watcher.look()
    assert watcher.total("operations_total") == watcher.total("latency_seconds_count") == N_OPS
    assert stored(tmp_path, "sum(n_ops), sum(bytes), sum(list_sum(latency_counts))") == [
        (N_OPS, N_OPS * SIZE, N_OPS)
    ]
    assert watcher.total("step_seconds") == pytest.approx(0.1, rel=0.02)
    assert (watcher.total("job_exited"), watcher.warnings, watcher.news) == (1, [], [])


def test_a_summary_has_each_ranks_steps_and_own_time(whole, tmp_path):
    shutil.copytree(whole, tmp_path / "job")
    summarise(tmp_path)
    by_rank = stored(tmp_path, "sum(n_steps), sum(own_ns), count(*)", "GROUP BY world_rank")
    expected = pytest.approx(N_STEPS), pytest.approx(N_STEPS * 100e6, rel=0.01), 6
    assert by_rank == [expected] * N_RANKS


def test_counters_have_the_host_and_the_family(tmp_path):
    nccl_prof.simulate("3d", tmp_path / "job", steps=8)
    watcher = summarise(tmp_path)
    found = {(s.labels["host"], s.labels["family"]) for s in watcher.samples("bytes_total")}
    assert found == {(f"node{n}", f) for n in range(4) for f in ("tp", "pp", "dp", "world")}
    (rate,) = (
        sample.value
        for sample in watcher.samples("bandwidth_bytes_per_second")
        if (sample.labels["host"], sample.labels["family"]) == ("node0", "tp")
    )
    ((size, transfer_ns),) = map(
        dict.values,
        nccl_prof.open(tmp_path / "job").query(
            "SELECT sum(bytes), sum(duration_ns - waiting_ns) FROM ops JOIN comms USING (comm) "
            "JOIN workers USING (worker) WHERE host = 'node0' AND name LIKE 'tp%'"
        ),
    )
    assert rate == pytest.approx(1e9 * size / transfer_ns, rel=0.01)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.quick(2)
def test_totals_are_exact_and_never_fall_through_restarts(whole, tmp_path, seed):
    draw, job = random.Random(seed), Growing(whole, tmp_path / "job")
    watcher, before = Watcher(tmp_path), {}
    for share in [*sorted(draw.random() for _ in range(7)), 1]:
        job.grow(share)
        if draw.random() < 0.6:
            watcher.close()
            watcher = Watcher(tmp_path)
        # With this, the job seems to have been killed, though it will go on.
        make_old(tmp_path, 60 if draw.random() < 0.3 else 0)
        watcher.look(is_only_look=True)
        counters = [s for f in watcher.collector.collect() if f.type != "gauge" for s in f.samples]
        now = {(s.name, *s.labels.values()): s.value for s in counters}
        assert all(now[key] >= value for key, value in before.items())
        before = now
    watcher.close()
    last = summarise(tmp_path)
    assert stored(tmp_path, "sum(n_ops), sum(bytes)") == [(N_OPS, N_OPS * SIZE)]
    assert watcher.warnings == last.warnings == []


def test_counters_are_shown_only_once_they_are_saved(whole, tmp_path):
    watcher, job = Watcher(tmp_path), Growing(whole, tmp_path / "job")
    for share in (0.5, 0.95):
        job.grow(share)
        watcher.look()
        assert [(watcher.total("operations_total"),)] == stored(tmp_path, "sum(n_ops)")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "name", ["torch-healthy-pipeline", "threads-hybrid-group", "torch-moe-hot-expert-2.32"]
)
@pytest.mark.quick(1)
def test_a_real_jobs_totals_are_exact_through_restarts(tmp_path, name, seed):
    """Real files have many small blocks, so a restart may come in the middle of a collective."""
    draw, job = random.Random(seed), Growing(FIELD / name, tmp_path / "job")
    for share in [*sorted(draw.random() for _ in range(12)), 1]:
        job.grow(share)
        make_old(tmp_path, 60 if share == 1 or draw.random() < 0.3 else 0)
        assert summarise(tmp_path).warnings == []
    (truth,) = nccl_prof.open(FIELD / name).query("SELECT count(*), sum(bytes) FROM ops")
    assert stored(tmp_path, "sum(n_ops), sum(bytes)") == [tuple(truth.values())]


@pytest.mark.slow
def test_killing_the_monitor_at_random_moments_loses_nothing(whole, tmp_path):
    draw, job = random.Random(1), Growing(whole, tmp_path / "job")
    for turn in range(10):
        command = [*NCCL_PROF, "monitor", tmp_path, "--interval", "0.1s"]
        with subprocess.Popen(command) as process:
            for part in range(10):
                job.grow((10 * turn + part + 1) / 101)
                time.sleep(draw.uniform(0.02, 0.35))
            process.kill()
    assert 0 < stored(tmp_path, "sum(n_ops)")[0][0] < N_OPS
    job.grow(1)
    assert cli("monitor", tmp_path, "--once").stderr == ""
    assert stored(tmp_path, "sum(n_ops), sum(bytes)") == [(N_OPS, N_OPS * SIZE)]


def test_a_killed_jobs_last_operations_count_once_even_if_it_comes_back(tmp_path_factory):
    whole, tmp_path = map(tmp_path_factory.mktemp, ("whole", "all"))
    short(whole, steps=N_STEPS * 4)
    job = Growing(whole, tmp_path / "job")
    job.grow(0.5)
    (done,) = nccl_prof.open(job.folder).query("SELECT count(*) n FROM ops WHERE state = 'done'")
    assert summarise(tmp_path).total("operations_total") < done["n"]
    make_old(tmp_path, 60)
    assert summarise(tmp_path).total("operations_total") == done["n"]
    job.grow(1)
    assert summarise(tmp_path).total("operations_total") == N_OPS * 4


def test_jobs_are_told_apart_in_one_folder_and_in_folders_of_one_name(tmp_path):
    for name in ("threads-dp-healthy", "threads-dp-slowdown"):
        shutil.copytree(FIELD / name, tmp_path / "a" / "trace", dirs_exist_ok=True)
    shutil.copytree(FIELD / "threads-dp-healthy", tmp_path / "b" / "trace")
    make_old(tmp_path, 0)
    watcher = summarise(tmp_path)
    assert len({sample.labels["run"] for sample in watcher.samples("ranks")}) == 3
    assert [[each.kind for each in news.findings] for news in watcher.news] == [["slowdown"]]


def test_a_hang_names_its_host_and_is_told_once(tmp_path):
    short(tmp_path / "job", "hang,rank=2,cause=queued")
    watcher = Watcher(tmp_path)
    watcher.look()
    watcher.look()
    watcher.close()
    (sample,) = watcher.samples("host_findings")
    assert (sample.labels["host"], sample.labels["kind"]) == ("node1", "hang")
    assert [each.ranks for news in watcher.news for each in news.findings] == [[2]]
    assert summarise(tmp_path).news == []


def test_a_wait_that_is_shorter_than_the_timeout_is_no_hang(tmp_path):
    short(tmp_path / "job", "hang,rank=2")
    assert summarise(tmp_path, hang_timeout_s=120).total("findings") == 0


@pytest.mark.parametrize("cause", ["absent", "queued", "stalled", "dead"])
def test_a_node_that_waits_for_another_does_not_name_itself(tmp_path, cause):
    short(tmp_path / "whole", f"hang,rank=2,cause={cause}")
    waiting, _ = split_by_node(tmp_path / "whole", tmp_path / "nodes")
    watcher = summarise(waiting)
    ((finding,),) = (news.findings for news in watcher.news)
    assert (finding.kind, finding.cause, finding.hosts) == ("hang", "unknown", [])
    assert "culprit is unknown" in finding.summary
    assert watcher.samples("host_findings") == []
    assert stored(waiting, "count(waiting_ns), count(transfer_ns), min(nccl_ns) > 0") == [
        (0, 0, True)
    ]


def test_the_command_gets_new_findings_as_json_and_nothing_is_pasted_into_it(tmp_path):
    short(folder := tmp_path / "all" / "$(touch pasted)", "hang,rank=2")
    arguments = "--once", "--hang-timeout", "20s", "--on-finding", "cat > told.json; exit 3"
    done = cli("monitor", tmp_path / "all", *arguments, cwd=tmp_path)
    told = json.loads((tmp_path / "told.json").read_text())
    assert (told["folder"], told["findings"][0]["hosts"]) == (str(folder), ["node1"])
    assert "exited with status 3" in done.stderr
    assert not (tmp_path / "pasted").exists()


@pytest.mark.parametrize("name", [*HOSTILE_NAMES[1:], "[a]*?", "k=v"])
def test_any_folder_name_works(tmp_path, name):
    short(tmp_path / name, steps=5)
    assert summarise(tmp_path).warnings == []
    done = cli("hosts", tmp_path, "--format", "json")
    assert (json.loads(done.stdout)["n_jobs"], json.loads(done.stdout)["notes"]) == (1, [])


def test_a_damaged_job_gives_one_message_and_stops_no_other(tmp_path):
    short(tmp_path / "good")
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / "a-1-2.000000.ncclprof").write_bytes(b"not a trace")
    watcher = Watcher(tmp_path)
    watcher.look()
    watcher.look()
    assert watcher.total("operations_total") == 160
    assert [("bad" in each, "damaged" in each) for each in watcher.warnings] == [(True, True)]


def test_a_damaged_summary_gives_one_message_and_is_made_again(whole, tmp_path):
    job = Growing(whole, tmp_path / "job")
    for share in (0.5, 0.95):
        job.grow(share)
        summarise(tmp_path)
    newest = max(job.folder.glob("*.parquet"))
    newest.write_bytes(newest.read_bytes()[:-100])
    job.grow(1)
    watcher = summarise(tmp_path)
    assert watcher.warnings == [f"the summary {newest} is damaged, and is left out."]
    done = cli("query", job.folder, "SELECT sum(n_ops) n FROM summaries", "--format", "json")
    assert json.loads(done.stdout) == [{"n": N_OPS}]
    assert done.stderr.count("is damaged") == 1


def test_a_full_disk_gives_one_message_and_loses_nothing(whole, tmp_path):
    Growing(whole, tmp_path / "job").grow(1)
    program = f"""
import resource, signal, sys
from pathlib import Path
sys.path.insert(0, {str(Path(__file__).parents[2] / "support")!r})
from monitored import Watcher
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
watcher = Watcher(Path({str(tmp_path)!r}), keep_s=0)
for limit in (1000, 1000, resource.RLIM_INFINITY):
    print(len(list(Path({str(tmp_path)!r}).rglob("*.ncclprof"))))
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    watcher.look()
print(*watcher.warnings, sep="\\n")
"""
    *n_files, warning = execute([NCCL_PROF[0], "-c", program]).stdout.splitlines()
    assert n_files == ["4", "4", "4"]  # The trace is kept for as long as it has no summary.
    assert warning.startswith(f"cannot write a summary in {tmp_path / 'job'}: File too large.")
    assert stored(tmp_path, "sum(n_ops)") == [(N_OPS,)]


def test_keep_deletes_only_old_traces_and_only_what_we_wrote(tmp_path):
    for name in ("old", "new"):
        short(tmp_path / "all" / name, steps=5)
    old, outside = tmp_path / "all" / "old", tmp_path / "outside"
    short(outside, steps=5)
    stream = next(old.iterdir()).name.removesuffix(".000000.ncclprof")
    others = {"notes.txt", f"{stream}.000007.ncclprof", f"{stream}.000008.ncclprof", "link"}
    (old / "notes.txt").write_text("mine")
    (old / f"{stream}.000007.ncclprof").write_text("mine")
    (old / f"{stream}.000008.ncclprof").symlink_to(next(outside.iterdir()))
    (old / "link").symlink_to(outside)
    for reserve in ("reserve", "reserve1"):
        (old / f"{stream}.{reserve}.ncclprof").write_bytes(bytes(4096))
    for folder in (old, outside):
        make_old(folder, 7200)
    summarise(tmp_path / "all", keep_s=3600)
    assert {file.name for file in old.iterdir() if file.suffix != ".parquet"} == others
    assert len(list((tmp_path / "all" / "new").glob("*.ncclprof"))) == 4
    assert [file.suffix for file in outside.iterdir()] == [".ncclprof"] * 4


def test_links_that_are_planted_later_are_not_followed(whole, tmp_path):
    job, victim = Growing(whole, tmp_path / "all" / "job"), tmp_path / "victim"
    victim.write_text("mine")
    job.grow(0.3)
    watcher = Watcher(tmp_path / "all")
    watcher.look()
    (summary,) = job.folder.glob("*.parquet")
    summary.unlink()
    summary.symlink_to(victim)
    job.grow(0.6)
    watcher.look(is_only_look=True)
    assert (victim.read_text(), summary.is_symlink()) == ("mine", False)
    # The folder itself is swapped after the monitor has listed it.
    job.folder.rename(tmp_path / "moved")
    job.folder.symlink_to(tmp_path / "moved")
    with pytest.raises(NotADirectoryError), watcher._tree.opened(job.folder):
        pass


def test_a_second_monitor_is_refused(tmp_path):
    first = Watcher(tmp_path)
    first.look()
    done = cli("monitor", tmp_path, "--once")
    assert (done.returncode, "another monitor" in done.stderr) == (2, True)


def test_a_port_in_use_gives_a_clear_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        done = cli("monitor", tmp_path, "--listen", server.getsockname()[1])
    assert (done.returncode, "Address already in use" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "arguments", [["--listen", "a:b"], ["--listen", "70000"], ["--keep", "soon"]], ids=str
)
def test_a_bad_option_is_named(tmp_path, arguments):
    done = cli("monitor", tmp_path, *arguments)
    assert (done.returncode, arguments[1] in done.stderr) == (2, True)
