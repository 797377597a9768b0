"""Measures what it costs to follow a large job: 1,024 ranks, each with 100 operations a second."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import nccl_prof
from nccl_prof.monitor.live_metrics import LiveMetrics
from nccl_prof.reader.selection import Selection

N_SECONDS = 24
# It prints each file's size at the end of each second.
RECORD = """
import json, os, sys
from nccl_sim._host import Plugin, set_clock
plugin, folder, sizes = Plugin(sys.argv[1], 5), os.environ["NCCL_PROF_DIR"], {}
for rank in range(1024):
    set_clock(0)
    process = plugin.add_process(source="benchmark", host=f"node{rank // 8}", run_id="r", pid=rank)
    plugin.play(process, rank % 8)
    context, name = plugin.init(1, None, 128, 1024, rank), None
    for tenth in range(10 * int(sys.argv[2])):
        set_clock(tenth * 10**8)
        plugin.drive(context, 10, 8, first_seq=10 * tenth, rank=rank, period_ns=10**7)
        assert plugin.flush(process, False) == 0
        name = name or next(n for n in os.listdir(folder) if n not in sizes and "reserve" not in n)
        if tenth % 10 == 9:
            sizes.setdefault(name, []).append(os.path.getsize(f"{folder}/{name}"))
print(json.dumps(sizes), flush=True)
os._exit(0)
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    command = [sys.executable, "-c", RECORD, nccl_prof.plugin_path(), str(N_SECONDS)]
    environment = {**os.environ, "NCCL_PROF_DIR": str(folder)}
    return folder, json.loads(subprocess.check_output(command, env=environment))


def cpu_of_each_tick(recorded, live, tick):
    """Let the trace grow by a second at a time, and return the CPU seconds of each look at it."""
    folder, sizes = recorded
    for reserve in folder.glob("*.reserve.*"):
        os.link(reserve, live / reserve.name)
    costs = []
    for second in range(N_SECONDS):
        for name, own in sizes.items():
            with (live / name).open("ab") as file:
                file.write((folder / name).read_bytes()[file.tell() : own[second]])
        began = time.process_time()
        tick()
        costs.append(time.process_time() - began)
    return costs


def test_top_takes_under_half_a_core(recorded, tmp_path, tell):
    snapshots, seen = nccl_prof.top(tmp_path, interval=0), []
    costs = cpu_of_each_tick(recorded, tmp_path, lambda: seen.append(next(snapshots)))
    tell(
        f"top: {np.mean(costs[12:]):.2f} CPU-s for each second; early on {np.mean(costs[1:6]):.2f}"
    )
    assert seen[-1].rates[0].calls_per_s == pytest.approx(100, rel=0.02)
    assert np.mean(costs[12:]) < 0.5


def test_following_metrics_takes_under_half_a_core(recorded, tmp_path, tell):
    live = LiveMetrics(tmp_path, Selection(), None, {}, {})
    costs = cpu_of_each_tick(recorded, tmp_path, lambda: live.diagnose(live.look()))
    tell(f"metrics, updated each second: {np.mean(costs[12:]):.2f} CPU-s for each second")
    n_counted = sum(series.n_ops for series in live.metrics.series.values())
    assert n_counted == pytest.approx(1024 * 100 * N_SECONDS, rel=0.02)
    assert np.mean(costs[12:]) < 0.5
