"""Measures the monitor: its load, a week of its summaries, and its cost for a large model."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

import nccl_prof
from measured import NCCL_PROF, best_of, bytes_in, measure
from nccl_sim import Comm, Step, Workload

JOB_SIZES = [48] * 16 + [64] * 4
N_SECONDS, HANG_SECOND, HANG_TIMEOUT_S = 240, 190, 20
DAY_S = 86_400
# It records one job, and prints each file's size at the end of each second. From `hang` on, rank 3
# makes no call, and the others wait for it.
RECORD = """
import json, os, sys
from nccl_sim._host import Plugin, set_clock
from scripted import start_only
plugin, folder, sizes = Plugin(sys.argv[1], 5), os.environ["NCCL_PROF_DIR"], {}
n_ranks, n_seconds, hang = map(int, sys.argv[2:])
for rank in range(n_ranks):
    set_clock(0)
    process = plugin.add_process(source="benchmark", host=f"node{rank // 8}", run_id="r", pid=rank)
    plugin.play(process, rank % 8)
    context, name = plugin.init(1, None, n_ranks // 8, n_ranks, rank), None
    for tenth in range(10 * n_seconds):
        set_clock(tenth * 10**8)
        if tenth < 10 * hang:
            plugin.drive(context, 10, 8, first_seq=10 * tenth, rank=rank, period_ns=10**7)
        elif tenth == 10 * hang and rank != 3:
            start_only(plugin, context, 10 * tenth, tenth * 10**8)
        assert plugin.flush(process, False) == 0
        name = name or next(n for n in os.listdir(folder) if n not in sizes and "reserve" not in n)
        if tenth % 10 == 9:
            sizes.setdefault(name, []).append(os.path.getsize(f"{folder}/{name}"))
print(json.dumps(sizes), flush=True)
os._exit(0)
"""


def record(folder, n_ranks, hang_second):
    shape = map(str, (n_ranks, N_SECONDS, hang_second))
    support = str(Path(__file__).parents[1] / "tests" / "support")
    environment = {**os.environ, "NCCL_PROF_DIR": str(folder), "PYTHONPATH": support}
    command = [sys.executable, "-c", RECORD, nccl_prof.plugin_path(), *shape]
    sizes = json.loads(subprocess.check_output(command, env=environment))
    return {folder / name: own for name, own in sizes.items()}


def cpu_seconds_and_bytes(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    ticks, n_pages = int(fields[11]) + int(fields[12]), int(fields[21])
    return ticks / os.sysconf("SC_CLK_TCK"), n_pages * os.sysconf("SC_PAGE_SIZE")


def scrape(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return reply.read().decode().splitlines()


def test_twenty_jobs_take_under_half_a_core_and_a_hang_shows_soon(tmp_path, tell):
    """The jobs' files grow on the real clock. The metrics are scraped every 5 s."""
    sizes, live = {}, tmp_path / "live"
    for number, n_ranks in enumerate(JOB_SIZES):
        sizes |= record(tmp_path / str(number), n_ranks, N_SECONDS if number else HANG_SECOND)
        (live / str(number)).mkdir(parents=True)
    options = "--listen", "0", "--hang-timeout", f"{HANG_TIMEOUT_S}s"
    usage, hung_at = [], None
    with subprocess.Popen(
        [NCCL_PROF, "monitor", live, *options], stderr=subprocess.PIPE
    ) as monitor:
        url, began = monitor.stderr.readline().split()[-1].decode(), time.monotonic()
        for second in range(N_SECONDS):
            time.sleep(max(began + second + 1 - time.monotonic(), 0))
            for path, own in sizes.items():
                with path.open("rb") as whole, (live / path.relative_to(tmp_path)).open("ab") as to:
                    whole.seek(to.tell())
                    to.write(whole.read(own[second] - to.tell()))
            usage.append(cpu_seconds_and_bytes(monitor.pid))
            if second % 5 == 4:
                lines = scrape(url)
                if any("host_findings{" in line and '"hang"' in line for line in lines):
                    hung_at = hung_at or time.monotonic() - began
        monitor.kill()
    cores = [(usage[at + 59][0] - usage[at][0]) / 59 for at in range(0, N_SECONDS, 60)]
    peaks = [max(size for _, size in usage[at : at + 60]) for at in range(0, N_SECONDS, 60)]
    delay_s = hung_at - HANG_SECOND - HANG_TIMEOUT_S
    tell(f"by minute: {[round(each, 2) for each in cores]} cores, {[n >> 20 for n in peaks]} MiB")
    tell(f"the hang was in the metrics {delay_s:.1f} s after its timeout")
    n_ops = sum(float(line.split()[-1]) for line in lines if "_operations_total{" in line[:30])
    assert n_ops == pytest.approx(100 * (1024 * N_SECONDS - 48 * 50), rel=0.05)
    assert max(cores) < 0.5
    assert max(peaks) < 1e9
    assert peaks[-1] < 1.1 * peaks[-2]
    assert 0 <= delay_s <= 15


def test_a_week_is_small_and_is_diagnosed_quickly(tmp_path, tell):
    """Each of 64 ranks is in four communicators. From the second day, all compute is slower."""
    reduce = Step(compute="7s"), Step(op="AllReduce", comm="tp", bytes="64MiB", channels=2)
    job = Workload(
        nodes=8,
        steps=19_000,
        comm=[
            Comm(name="tp", size=8),
            Comm(name="dp", size=4, stride=8),
            Comm(name="pp", size=2, stride=32),
        ],
        step=[
            Step(op="Recv", comm="pp", shift=-1, bytes="16MiB"),
            *reduce,
            Step(op="Send", comm="pp", shift=1, bytes="16MiB"),
            Step(op="Recv", comm="pp", shift=1, bytes="16MiB"),
            *reduce,
            Step(op="Send", comm="pp", shift=-1, bytes="16MiB"),
            Step(op="AllReduce", comm="dp", bytes="1GiB", channels=2),
            Step(op="AllReduce", bytes=4),
        ],
    )
    nccl_prof.simulate(job, tmp_path, faults=["slowdown,factor=1.2,from_step=4500"])
    with nccl_prof.open(tmp_path) as trace:
        (truth,) = trace.query(
            "SELECT max(end_ns) + (SELECT started_unix_ns FROM runs) AS ns FROM ops "
            "JOIN comms USING (comm) WHERE name = 'world' AND seq = 4499"
        )
        (n_days,) = trace.query(f"SELECT max(end_ns) / {DAY_S}e9 AS n FROM ops")[0].values()
    measure(NCCL_PROF, "monitor", tmp_path, "--once", "--keep", "0s")
    assert not list(tmp_path.glob("*.ncclprof"))
    size = bytes_in(tmp_path) / 64 / n_days
    seconds, peak = best_of(2, "diagnose", tmp_path)
    output = subprocess.check_output([NCCL_PROF, "diagnose", tmp_path, "--format", "json"])
    (finding,) = json.loads(output)["findings"]
    error_s = (finding["since_unix_ns"] - truth["ns"]) / 1e9
    tell(f"{n_days:.1f} days: {size / 1e6:.2f} MB for a GPU and a day")
    tell(f"diagnose: {seconds:.1f} s, {peak / 1e9:.2f} GB; the onset is off by {error_s:.0f} s")
    assert n_days >= 7
    assert (finding["kind"], finding["cause"]) == ("slowdown", "compute")
    assert abs(error_s) <= 60
    assert size <= 1e6
    assert seconds <= 5


def test_one_nodes_monitor_keeps_up_with_a_large_model(tmp_path, tell):
    result = nccl_prof.simulate(Path(__file__).with_name("70b.toml"), whole := tmp_path / "whole")
    seconds, rate = result.duration_ns / 1e9, bytes_in(whole) / 512
    (node := tmp_path / "node").mkdir()
    for file in whole.glob("node20-*"):
        os.link(file, node / file.name)
    tell(f"a rank writes {rate / seconds / 1e3:.0f} kB a second, over {seconds:.0f} s")
    cores = {}
    for folder in (node, whole):
        _, cpu_s, peak = measure(NCCL_PROF, "monitor", folder, "--once")
        cores[folder] = cpu_s / seconds
        tell(f"the monitor of {folder.name}: {cores[folder]:.2f} cores, {peak / 1e9:.2f} GB")
    assert cores[node] < 0.5
