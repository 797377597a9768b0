"""Makes large traces, and times whole commands."""

import os
import subprocess
import sys
from pathlib import Path

import nccl_prof

NCCL_PROF = Path(sys.executable).with_name("nccl-prof")

_MAKE_TRACE = """
import sys
from nccl_sim._host import Plugin, set_clock
plugin = Plugin(sys.argv[1], 5)
n_ranks, n_ops, n_channels = map(int, sys.argv[2:])
for rank in range(n_ranks):
    set_clock(0)
    process = plugin.add_process(source="benchmark", host=f"node{rank // 8}", run_id="r", pid=rank)
    plugin.play(process, rank % 8)
    context = plugin.init(1, None, max(n_ranks // 8, 1), n_ranks, rank)
    for size in range(4):
        plugin.drive(
            context, n_ops // 4, n_channels, first_seq=size * (n_ops // 4), rank=rank,
            count=1 << 16 + 2 * size, period_ns=2_000_000, duration_ns=100_000 * (size + 1) + rank,
        )
    plugin.finalize(context)
    assert plugin.flush(process, True) == 0
"""


def make_trace(folder, n_ranks, n_ops, n_channels):
    """Record AllReduce of four sizes, one every 2 ms on each rank."""
    shape = map(str, (n_ranks, n_ops, n_channels))
    command = [sys.executable, "-c", _MAKE_TRACE, nccl_prof.plugin_path(), *shape]
    subprocess.run(command, env={**os.environ, "NCCL_PROF_DIR": str(folder)}, check=True)
    return folder


# Linux counts a parent's memory at the time of the fork in its child's peak. So a small process
# starts the command, and not pytest, which may have grown large.
_MEASURE = """
import os, subprocess, sys, time
began = time.perf_counter()
process = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(process.pid, 0)
print(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def measure(*command):
    """Run a command, and return its seconds, its CPU seconds and its peak bytes of memory."""
    printed = subprocess.check_output([sys.executable, "-c", _MEASURE, *command])
    return tuple(map(float, printed.split()))


def best_of(times, *arguments, launcher=()):
    """Return the least seconds, and the most bytes of memory, that a command of ours took."""
    seconds, _, peaks = zip(
        *(measure(*launcher, NCCL_PROF, *arguments) for _ in range(times)), strict=True
    )
    return min(seconds), max(peaks)


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
