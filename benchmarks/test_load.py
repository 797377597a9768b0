"""The plugin in real time: 200,000 operations a second for a minute, and SIGKILL."""

import json
import os
import subprocess
import sys
import time

import nccl_prof
from measured import bytes_in

RATE = 200_000
SECONDS = 60
CHANNELS = 8
MIB = 2**20

JOB = f"""
import json, resource, sys, time
from nccl_sim._host import Plugin

def resident():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * resource.getpagesize()

before = resident()
plugin = Plugin(sys.argv[1], 5)
context = plugin.init(1, None, 1, 2, 0)
began, memory = time.monotonic(), []
for ms in range({SECONDS} * 1000):
    time.sleep(max(began + ms / 1000 - time.monotonic(), 0))
    plugin.drive(context, {RATE // 1000}, {CHANNELS}, first_seq=ms * {RATE // 1000})
    if ms % 1000 == 999:
        memory.append(resident() - before)
seconds = time.monotonic() - began
plugin.finalize(context)
cpu = time.process_time() - time.thread_time()
print(json.dumps({{"seconds": seconds, "memory": memory, "writer_cpu": cpu / seconds}}))
"""


def test_nothing_is_lost_and_memory_is_flat(tmp_path, tell):
    env = {**os.environ, "NCCL_PROF_DIR": str(tmp_path), "NCCL_PROF_MAX_DISK": "4GiB"}
    command = [sys.executable, "-c", JOB, nccl_prof.plugin_path()]
    job = json.loads(subprocess.run(command, env=env, capture_output=True, check=True).stdout)
    # The losses of the whole trace are known from its end, as is the count of all before it.
    (found,) = nccl_prof.open(tmp_path, last="1s").query("""
        SELECT (SELECT count(*) FROM ops) + sum(count) AS ops, list(reason) AS reasons,
            (SELECT count(*) FROM channels) + sum(channels) AS channels FROM losses""")
    memory = job["memory"]
    tell(
        f"{found['ops'] / job['seconds']:,.0f} operations a second; "
        f"memory {memory[4] / MIB:.1f} MiB "
        f"at 5 s, at most {max(memory) / MIB:.1f}; the writer used {job['writer_cpu']:.0%} of a "
        f"core; {bytes_in(tmp_path) / found['ops']:.1f} B an operation"
    )
    total = RATE * SECONDS
    assert found == {"ops": total, "channels": total * CHANNELS, "reasons": ["not_read"]}
    assert job["seconds"] < SECONDS * 1.01
    assert max(memory) < 48 * MIB
    assert max(memory) - memory[4] < 2 * MIB


KILLED_JOB = """
import os, sys, time
from nccl_sim._host import Plugin
plugin = Plugin(sys.argv[1], 5)
context = plugin.init(1, None, 1, 2, 0)
for seq in range(10**6):
    plugin.drive(context, 1, 8, first_seq=seq)
    os.write(1, b"%d\\n" % time.monotonic_ns())
    time.sleep(0.001)
"""


def test_a_kill_costs_less_than_the_last_100_ms(tmp_path, tell):
    ages_ms = []
    for trial in range(20):
        env = {**os.environ, "NCCL_PROF_DIR": str(tmp_path / str(trial))}
        command = [sys.executable, "-c", KILLED_JOB, nccl_prof.plugin_path()]
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as job:
            time.sleep(0.5 + 0.007 * trial)
            killed_ns = time.monotonic_ns()
            job.kill()
            made_ns = [*map(int, job.stdout), killed_ns]
        whole = "SELECT count(duration_ns) // 8 AS n FROM channels"
        (kept,) = nccl_prof.open(env["NCCL_PROF_DIR"]).query(whole)
        ages_ms.append((killed_ns - made_ns[kept["n"]]) / 1e6)
    tell(f"the oldest operation that a kill cost was {max(ages_ms):.0f} ms old")
    assert max(ages_ms) < 100
