"""Is a PyTorch job for torchrun on one GPU, in which rank 1 has the fault that is named."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

RANK, N_RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FAULT, FOLDER = sys.argv[1], Path(sys.argv[2])
IS_CULPRIT = RANK == 1


def load_batch():
    time.sleep(600)  # The line of the data loader.


def sum_over_ranks(values, group=None):
    values.fill_(RANK + 1)
    dist.all_reduce(values, group=group)
    assert values[0].item() == N_RANKS * (N_RANKS + 1) / 2


def replay_graphs(values):
    """Replay with an eager call in between, after which NCCL 2.26 to 2.30 report old times."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dist.all_reduce(values)
    for _ in range(2):
        sum_over_ranks(values)
        for _ in range(3):
            graph.replay()
            torch.cuda.synchronize()
    return graph


def main():
    # NCCL lets ranks share a GPU only if it takes them for separate hosts.
    os.environ["NCCL_HOSTID"] = f"rank{RANK}"
    device = torch.device("cuda:0")
    dist.init_process_group("nccl", device_id=None if FAULT == "lazy_group" else device)
    values = torch.zeros(4096, device=device)
    for _ in range(5):
        sum_over_ranks(values)
    graph = replay_graphs(values) if FAULT == "graph" else None
    (FOLDER / "reached").touch()
    if FAULT == "healthy":
        for _ in range(40):
            sum_over_ranks(values)
            time.sleep(0.25)
        return dist.destroy_process_group()
    if IS_CULPRIT and FAULT.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, FAULT))
    if IS_CULPRIT:
        load_batch()
    if graph is not None:
        graph.replay()
        return torch.cuda.synchronize()
    return sum_over_ranks(values, dist.new_group() if FAULT.endswith("group") else None)


main()
