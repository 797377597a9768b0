"""Stands in for torchrun and its ranks, with no GPU. Rank 2 has the fault that is named.

The ranks are real processes that drive the plugin, so they can be signalled and their stacks taken.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from nccl_sim._host import EVENT_TYPES, Event, Plugin

N_RANKS, CULPRIT, N_STEPS = 4, 2, 10


def all_reduce(plugin, context, seq, finishes):
    event = Event()
    event.type, event.func, event.dtype = EVENT_TYPES["Coll"], "AllReduce", "ncclFloat32"
    event.count, event.seq, event.n_channels = 1024, seq, 1
    channel = Event()
    channel.type, channel.parent = EVENT_TYPES["KernelCh"], plugin.start(context, event)
    channel.timer = time.time_ns()
    handle = plugin.start(context, channel)
    if finishes:
        plugin.state(handle, 22, time.time_ns())
        plugin.stop(handle)


def load_batch():
    time.sleep(600)  # The line of the data loader.


def new_group():
    time.sleep(600)


def wait_for_all(rank):
    """Meet the other ranks, through files beside the trace."""
    folder = Path(os.environ["NCCL_PROF_DIR"]).with_name("arrived")
    folder.mkdir(exist_ok=True)
    (folder / str(rank)).touch()
    while len(list(folder.iterdir())) < N_RANKS:
        time.sleep(0.01)


def run_rank(rank, fault):
    plugin = Plugin(os.environ["NCCL_PROFILER_PLUGIN"], 5)
    wait_for_all(rank)
    context = plugin.init(7, None, 1, N_RANKS, rank)
    for seq in range(N_STEPS):
        all_reduce(plugin, context, seq, finishes=True)
        time.sleep(0.5 if fault == "late loader" else 0.15)
    if fault == "idle":
        time.sleep(6)
    elif fault == "never joins" and rank != CULPRIT:
        new_group()
    elif rank != CULPRIT:
        all_reduce(plugin, context, N_STEPS, finishes=False)
        if fault == "cancelled":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(4 if fault == "cancelled" else 600)
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "raises":
        raise ValueError("a bad batch")
    elif fault == "cancelled":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        os.killpg(0, signal.SIGTERM)
        time.sleep(600)
    elif fault in ("SIGKILL", "SIGSTOP"):
        os.kill(os.getpid(), getattr(signal, fault))
    else:
        load_batch()


def launch(fault):
    """Start the ranks. As torchrun does, end all of them a moment after one has failed."""
    ranks = [
        subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"RANK": str(rank)})
        for rank in range(N_RANKS)
    ]
    if fault == "cancelled":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while None in (statuses := [each.poll() for each in ranks]) and not any(statuses):
        time.sleep(0.1)
    for each in ranks:
        each.terminate()
    statuses = [each.wait() for each in ranks]
    return int(any(statuses))


if __name__ == "__main__":
    if "RANK" in os.environ:
        run_rank(int(os.environ["RANK"]), sys.argv[1])
    else:
        sys.exit(launch(sys.argv[1]))
