"""Trains a small Llama-style transformer with real PyTorch, under one kind of parallelism.

    nccl-prof run -o fsdp_tp -- torchrun --nproc-per-node 4 torch_transformer.py fsdp_tp

All ranks share one GPU. `tests/samples/pytorch-transformer` holds a trace of each case, from
PyTorch 2.11 and NCCL 2.28.9 on an H200.
"""

import argparse
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn import functional

N_LAYERS, HIDDEN, N_HEADS, N_KV_HEADS, FFN = 3, 128, 8, 4, 352
HEAD_SIZE = HIDDEN // N_HEADS
SEQUENCE, MICRO_BATCH, N_STEPS = 32, 2, 3
# Four shards do not divide 1002 rows, so FSDP's padding shows in the sizes.
VOCAB, VOCAB_WITH_TP = 1002, 1000
# The gradients take 3.1 MiB, which this cuts into five buckets.
BUCKET_CAP_MB = 0.52

# The device mesh of each case. The last dimension is the innermost.
MESHES = {
    "fsdp": {"fsdp": 4},
    "fsdp_accumulate": {"fsdp": 4},
    "hsdp": {"dp": 2, "fsdp": 2},
    "tp": {"tp": 4},
    "tp_no_sp": {"tp": 4},
    "fsdp_tp": {"fsdp": 2, "tp": 2},
    "ddp": {"dp": 4},
}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq = nn.Linear(HIDDEN, N_HEADS * HEAD_SIZE, bias=False)
        self.wk = nn.Linear(HIDDEN, N_KV_HEADS * HEAD_SIZE, bias=False)
        self.wv = nn.Linear(HIDDEN, N_KV_HEADS * HEAD_SIZE, bias=False)
        self.wo = nn.Linear(N_HEADS * HEAD_SIZE, HIDDEN, bias=False)

    def forward(self, x):
        # With tensor parallelism a rank has only some of the heads, so their number is inferred.
        q, k, v = (
            projection(x).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for projection in (self.wq, self.wk, self.wv)
        )
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.wo(heads.transpose(1, 2).flatten(2))


class GatedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1 = nn.Linear(HIDDEN, FFN, bias=False)
        self.w3 = nn.Linear(HIDDEN, FFN, bias=False)
        self.w2 = nn.Linear(FFN, HIDDEN, bias=False)

    def forward(self, x):
        return self.w2(functional.silu(self.w1(x)) * self.w3(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.RMSNorm(HIDDEN)
        self.attention = Attention()
        self.mlp_norm = nn.RMSNorm(HIDDEN)
        self.mlp = GatedMlp()

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    def __init__(self, vocab):
        super().__init__()
        self.embedding = nn.Embedding(vocab, HIDDEN)
        self.layers = nn.Sequential(*(Layer() for _ in range(N_LAYERS)))
        self.norm = nn.RMSNorm(HIDDEN)
        self.output = nn.Linear(HIDDEN, vocab, bias=False)

    def forward(self, tokens):
        return self.output(self.norm(self.layers(self.embedding(tokens))))


def apply_tensor_parallelism(model, mesh, sequence_parallel):
    between_blocks = Shard(1) if sequence_parallel else Replicate()
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=between_blocks),
        "output": ColwiseParallel(
            input_layouts=between_blocks, output_layouts=Shard(-1), use_local_output=False
        ),
    }
    for block in ("attention", "mlp"):
        # The projections then share one DTensor, so their input gradients are summed locally
        # and reduced once. Without this, each projection reduces its own.
        plan[f"layers.*.{block}"] = PrepareModuleInput(
            input_layouts=between_blocks, desired_input_layouts=Replicate()
        )
    for name in ("attention.wq", "attention.wk", "attention.wv", "mlp.w1", "mlp.w3"):
        plan[f"layers.*.{name}"] = ColwiseParallel()
    for name in ("attention.wo", "mlp.w2"):
        plan[f"layers.*.{name}"] = RowwiseParallel(output_layouts=between_blocks)
    if sequence_parallel:
        for name in ("layers.*.attention_norm", "layers.*.mlp_norm", "norm"):
            plan[name] = SequenceParallel()
    parallelize_module(model, mesh, plan)


def apply_fsdp(model, mesh):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def parallelize(model, case, mesh):
    dims = mesh.mesh_dim_names
    if case == "ddp":
        return nn.parallel.DistributedDataParallel(
            model, process_group=mesh.get_group("dp"), bucket_cap_mb=BUCKET_CAP_MB
        )
    if "fsdp" not in dims:
        model.to(torch.bfloat16)
    if "tp" in dims:
        apply_tensor_parallelism(model, mesh["tp"], sequence_parallel=case != "tp_no_sp")
    if "fsdp" in dims:
        apply_fsdp(model, mesh["fsdp"] if "tp" in dims else mesh)
    return model


def train_step(model, optimizer, micro_batches, has_tp):
    optimizer.zero_grad()
    for tokens in micro_batches:
        logits = model(tokens[:, :-1])
        with loss_parallel() if has_tp else nullcontext():
            loss = functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
            loss.backward()
    optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=MESHES)
    options = parser.parse_args()

    # NCCL lets ranks share a GPU only if it takes them for separate hosts.
    os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
    # DeviceMesh may choose a GPU from the local rank.
    os.environ["LOCAL_RANK"] = "0"
    device = torch.device("cuda:0")
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    dims = MESHES[options.case]
    mesh = init_device_mesh(device.type, tuple(dims.values()), mesh_dim_names=tuple(dims))
    has_tp = "tp" in dims
    vocab = VOCAB_WITH_TP if has_tp else VOCAB

    torch.manual_seed(0)
    model = parallelize(Transformer(vocab).to(device), options.case, mesh)
    # One update of all parameters at once would fail, since only some of them are DTensors.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    # The ranks of a tensor-parallel group must see the same tokens.
    torch.manual_seed(dist.get_rank() // dims.get("tp", 1))
    n_micro_batches = 2 if options.case == "fsdp_accumulate" else 1
    steps = torch.randint(vocab, (N_STEPS, n_micro_batches, MICRO_BATCH, SEQUENCE + 1))
    for micro_batches in steps.to(device):
        train_step(model, optimizer, micro_batches, has_tp)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
