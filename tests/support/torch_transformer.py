"""Trains a small Llama-style transformer with real PyTorch, under one kind of parallelism.

    torchrun --nproc-per-node 4 torch_transformer.py fsdp_tp --print-calls

It runs with gloo on CPUs, or with `--backend nccl` on one GPU that all ranks share.
`tests/samples/pytorch-calls.json` holds what `--print-calls` printed for each case.
"""

import argparse
import json
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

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

# For each PyTorch operator: NCCL's name for it, and the argument that holds its input.
COLLECTIVES = {
    "c10d::allreduce_": ("AllReduce", "tensors"),
    "c10d::broadcast_": ("Broadcast", "tensors"),
    "c10d::_allgather_base_": ("AllGather", "input_tensor"),
    "c10d::_reduce_scatter_base_": ("ReduceScatter", "input_tensor"),
    "_c10d_functional::all_reduce": ("AllReduce", "input"),
    "_c10d_functional::all_gather_into_tensor": ("AllGather", "input"),
    "_c10d_functional::reduce_scatter_tensor": ("ReduceScatter", "input"),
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


class CallRecorder(TorchDispatchMode):
    """Records collectives as they enter c10d, before a backend decides how to carry them out."""

    def __init__(self, mesh):
        super().__init__()
        self.calls = []
        self.mesh = mesh
        self.comm_of_group = {mesh.get_group(dim).group_name: dim for dim in mesh.mesh_dim_names}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            # DTensor then runs first, and its operators on plain tensors come back here.
            return NotImplemented
        names = [argument.name for argument in operator._schema.arguments]
        arguments = dict(zip(names, args, strict=False))
        if "process_group" in arguments:
            group = dist.ProcessGroup.unbox(arguments["process_group"])
            self.record(operator, arguments, group.group_name)
        elif "group_name" in arguments:
            self.record(operator, arguments, arguments["group_name"])
        return operator(*args, **(kwargs or {}))

    def record(self, operator, arguments, group_name):
        """Note one call. An unknown collective raises KeyError, so that it cannot be missed."""
        op, input_name = COLLECTIVES[operator.name()]
        comm = self.comm_of_group[group_name]
        inputs = arguments[input_name]
        for tensor in inputs if isinstance(inputs, list) else [inputs]:
            # As in nccl-tests, the size of an AllGather is that of the gathered buffer.
            n_bytes = tensor.nbytes * (self.mesh[comm].size() if op == "AllGather" else 1)
            dtype = str(tensor.dtype).removeprefix("torch.")
            self.calls.append({"comm": comm, "op": op, "dtype": dtype, "bytes": n_bytes})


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
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument(
        "--print-calls", action="store_true", help="Print rank 0's last step as JSON."
    )
    options = parser.parse_args()

    device = torch.device("cuda:0" if options.backend == "nccl" else "cpu")
    if options.backend == "nccl":
        # NCCL lets ranks share a GPU only if it takes them for separate hosts.
        os.environ["NCCL_HOSTID"] = f"rank{os.environ['RANK']}"
        # DeviceMesh may choose a GPU from the local rank.
        os.environ["LOCAL_RANK"] = "0"
        torch.cuda.set_device(device)
    dist.init_process_group(options.backend)
    dims = MESHES[options.case]
    mesh = init_device_mesh(device.type, tuple(dims.values()), mesh_dim_names=tuple(dims))
    has_tp = "tp" in dims
    vocab = VOCAB_WITH_TP if has_tp else VOCAB

    torch.manual_seed(0)
    model = parallelize(Transformer(vocab).to(device), options.case, mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    # The ranks of a tensor-parallel group must see the same tokens.
    torch.manual_seed(dist.get_rank() // dims.get("tp", 1))
    n_micro_batches = 2 if options.case == "fsdp_accumulate" else 1
    steps = torch.randint(vocab, (N_STEPS, n_micro_batches, MICRO_BATCH, SEQUENCE + 1))
    for micro_batches in steps.to(device):
        with CallRecorder(mesh) if options.print_calls else nullcontext() as recorder:
            train_step(model, optimizer, micro_batches, has_tp)
    if options.print_calls and dist.get_rank() == 0:
        print(json.dumps(recorder.calls))
    # With gloo, a rank can hang on exit if DDP outlives the process group.
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
