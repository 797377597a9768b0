"""Runs one rank of a PyTorch job, on GPU 0. record.py starts a process for each rank.

    RANK=0 python torch_job.py JOB N_STEPS TIMING_FILE RENDEZVOUS_FILE

The processes take turns at the GPU, so only faults of the host are injected. Each model function
returns the module to optimize, and a function that runs its forward and backward passes.
"""

import gc
import json
import os
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from jobs import JOBS
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

DEVICE = torch.device("cuda:0")
BATCH, TOKENS, WIDTH, HEAD_WIDTH = 4, 64, 128, 32


class Block(nn.Module):
    """A transformer block with causal attention."""

    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, 3 * HEAD_WIDTH)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(*heads.chunk(3, -1), is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


def transformer(n_blocks):
    return nn.Sequential(*(Block() for _ in range(n_blocks))).to(DEVICE)


def random_batch(size=BATCH):
    return torch.randn(size, TOKENS, WIDTH, device=DEVICE)


def convnet_ddp(n_ranks):
    """Train a convnet under DDP, with buckets so small that each layer fills one."""
    layers = [nn.Conv2d(3, 64, 3, padding=1)]
    for _ in range(9):
        layers += [nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1)]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*layers).to(DEVICE), bucket_cap_mb=0.1
    )

    def run_passes():
        images = torch.randn(16, 3, 32, 32, device=DEVICE)
        labels = torch.randint(10, (16,), device=DEVICE)
        functional.cross_entropy(model(images), labels).backward()

    return model, run_passes


def transformer_fsdp(n_ranks):
    """Train a transformer under FSDP2, with two micro-batches a step."""
    model, mesh = transformer(3), init_device_mesh("cuda", (n_ranks,))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)

    def run_passes():
        for is_last in (False, True):
            model.set_requires_gradient_sync(is_last)
            model(random_batch()).square().mean().backward()

    return model, run_passes


def transformer_tensor_parallel(n_ranks):
    """Train a transformer whose attention heads and MLP are split over the ranks."""
    model, mesh = transformer(2), init_device_mesh("cuda", (n_ranks,))
    for block in model:
        columns = {"qkv": ColwiseParallel(), "up": ColwiseParallel()}
        rows = {"out": RowwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block, mesh, columns | rows)
    return model, lambda: model(random_batch()).square().mean().backward()


def transformer_pipeline(n_ranks):
    """Train a transformer with two blocks on each rank, on the 1F1B schedule."""
    model, rank, n_micro_batches = transformer(2), dist.get_rank(), 6
    stage = PipelineStage(model, rank, n_ranks, DEVICE)
    schedule = Schedule1F1B(stage, n_micro_batches, loss_fn=functional.mse_loss)

    def run_passes():
        batch = random_batch(BATCH * n_micro_batches)
        if stage.is_first:
            schedule.step(batch)
        else:
            schedule.step(target=batch if stage.is_last else None)
        dist.all_reduce(torch.ones(1, device=DEVICE))  # Stands in for the gradients' norm.

    return model, run_passes


MODELS = {
    model.__name__: model
    for model in (convnet_ddp, transformer_fsdp, transformer_tensor_parallel, transformer_pipeline)
}


def main(name, n_steps, timing_file, rendezvous_file):
    job, rank, store = JOBS[name], int(os.environ["RANK"]), f"file://{rendezvous_file}"
    n_ranks = job.workload.n_ranks
    torch.cuda.set_device(DEVICE)
    torch.manual_seed(0)
    dist.init_process_group("nccl", store, rank=rank, world_size=n_ranks, device_id=DEVICE)
    model, run_passes = MODELS[job.workload.model](n_ranks)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, foreach=False)
    gc.disable()  # A collection would be a pause that nobody injected.
    dist.barrier()
    boundaries = [time.perf_counter_ns()]
    for step in range(int(n_steps)):
        if delay_ms := job.fault.host_delay_ms(rank, step):
            time.sleep(delay_ms / 1000)
        optimizer.zero_grad()
        run_passes()
        optimizer.step()
        torch.cuda.synchronize()
        boundaries.append(time.perf_counter_ns())
    if rank == 0:
        times = [end - start for start, end in pairwise(boundaries)]
        Path(timing_file).write_text(json.dumps(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
