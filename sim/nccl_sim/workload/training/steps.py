"""Writes out the communicators, the calls and the compute of one training step.

The calls are those of PyTorch's tensor parallelism, FSDP2 and DistributedDataParallel. Ranks are
numbered with tp innermost, then fsdp, then dp, and pp outermost.

A *block* is the attention, the MLP or the experts of a layer, or the embedding, or the head. A
*chunk* is a run of layers on one pipeline stage, and a *pass* takes one micro-batch forward or
backward through one chunk. A *unit* is the blocks whose weights FSDP gathers together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from nccl_base.operations import Op
from nccl_base.units import format_bytes
from nccl_sim import _host, limits
from nccl_sim.config.place import Place
from nccl_sim.workload.definition import Comm, Step
from nccl_sim.workload.steps import dtype_index
from nccl_sim.workload.training import blocks
from nccl_sim.workload.training.blocks import Block, BlockKind, Weight
from nccl_sim.workload.training.config import Training
from nccl_sim.workload.training.pipeline import Event, Exchange, Pass, plan_pipeline

# These are DistributedDataParallel's defaults.
_FIRST_BUCKET_BYTES = 1 << 20
_BUCKET_BYTES = 25 << 20
# A loss over a split vocabulary reduces each token's largest logit, its sum and its target's logit.
_LOSS_REDUCTIONS = 3
_BACKWARD_FLOPS_FACTOR = 2
# Steps that repeat with a period up to this long are written once, with `repeat`.
_MAX_PERIOD = 24

# The names of the streams: for compute, for FSDP's AllGather, for reducing gradients, for summing
# shards over the replicas, and for an interleaved pipeline's messages.
_MAIN, _GATHER, _REDUCE, _REPLICATE, _PIPELINE = "main", "gather", "reduce", "replicate", "pp"


def comms_of(model: Training) -> list[Comm]:
    """List the communicators. Those of a single rank are left out."""
    tp, fsdp, ep = model.tp, model.fsdp, model.ep
    size_and_stride = {
        "tp": (tp, 1),
        "fsdp": (fsdp, tp),
        "dp": (model.dp, tp * fsdp),
        "pp": (model.pp, tp * model.n_replicas),
        "ep": (ep, tp),
    }
    if ep > 1:
        # This communicator joins the data-parallel ranks that hold the same experts.
        data_axis = "fsdp" if fsdp > 1 else "dp"
        size_and_stride[f"expert-{data_axis}"] = size_and_stride[data_axis][0] // ep, tp * ep
    return [
        Comm(name=name, size=size, stride=stride)
        for name, (size, stride) in size_and_stride.items()
        if size > 1
    ]


@dataclass(frozen=True)
class _PassKind:
    """Passes that agree in all of these have the same steps."""

    is_forward: bool
    n_layers: int
    has_embedding: bool
    has_head: bool
    gathers_weights: bool
    reduces_gradients: bool


class _Buckets:
    """Collects gradients in the order of the backward pass, as DistributedDataParallel does."""

    def __init__(self, cap_bytes: int | None) -> None:
        self._cap_bytes = cap_bytes or _BUCKET_BYTES
        self._next_cap_bytes = cap_bytes or _FIRST_BUCKET_BYTES
        self.open_bytes = 0

    def add(self, n_bytes: int) -> int:
        """Add a gradient. If that fills the bucket, return the bucket's size, and otherwise 0."""
        self.open_bytes += n_bytes
        if self.open_bytes < self._next_cap_bytes:
            return 0
        full_bytes, self.open_bytes, self._next_cap_bytes = self.open_bytes, 0, self._cap_bytes
        return full_bytes


def _element_bytes(dtype: str) -> int:
    return _host.DTYPE_BYTES[dtype_index(dtype)]


class _StepWriter:
    """Makes the steps. Equal steps are one object, so that each is planned only once."""

    def __init__(self, model: Training, place: Place) -> None:
        self._model, self._place = model, place
        self._sizes = {comm.name: int(comm.size or 1) for comm in comms_of(model)}
        self._layer = blocks.layer(model)
        self._streams: dict[str, None] = {}  # The side streams that have had work, in order.
        self._steps: dict[tuple[Any, ...], Step] = {}
        self._pass = cache(self._new_pass)

    def _step(self, **keys: Any) -> Step:
        """Return the one Step that has these keys. Inner steps are compared by identity."""
        identity = tuple(
            (key, tuple(map(id, value)) if isinstance(value, tuple) else value)
            for key, value in keys.items()
        )
        if identity not in self._steps:
            self._steps[identity] = Step(**keys)
        return self._steps[identity]

    def _call(self, op: Op, comm: str, count: int, dtype: str, **keys: Any) -> list[Step]:
        """Return a call of `count` elements in all, or nothing if it would have only one rank."""
        if comm not in self._sizes or count == 0:
            return []
        n_bytes = count * _element_bytes(dtype)
        if n_bytes > limits.MAX_BYTES:
            raise self._place.error(
                f"one {op.value} would have {format_bytes(n_bytes)}, and the limit is "
                f"{format_bytes(limits.MAX_BYTES)}. Make the model or micro_batch smaller."
            )
        if "stream" in keys:
            self._streams[keys["stream"]] = None
        return [self._step(op=op.value, comm=comm, bytes=n_bytes, dtype=dtype, **keys)]

    def _compute(self, block: Block, is_forward: bool) -> list[Step]:
        flops = block.flops_per_token * self._model.n_tokens
        time_ns = flops * (1 if is_forward else _BACKWARD_FLOPS_FACTOR) / self._model.flops * 1e9
        if time_ns > limits.MAX_TIME_NS:
            raise self._place.error("one block would compute for more than a day. Check flops.")
        return [self._step(compute=f"{max(round(time_ns), 1)}ns")] if flops else []

    def _block_steps(self, block: Block, is_forward: bool) -> list[Step]:
        """Return a block's compute, with the calls of tensor and expert parallelism around it."""
        model, dtype = self._model, self._model.dtype
        count = model.n_tokens * model.hidden
        to_experts = []
        if block.kind is BlockKind.EXPERTS:
            count *= model.active_experts
            to_experts = self._call(Op.ALL_TO_ALL, "ep", count // model.tp, dtype)
        # Every rank needs the block's whole input, and makes a partial sum of its output. The
        # backward pass does the same with their gradients.
        if model.sequence_parallel:
            gather = self._call(Op.ALL_GATHER, "tp", count, dtype)
            add_up = self._call(Op.REDUCE_SCATTER, "tp", count, dtype)
        else:
            gather, add_up = [], self._call(Op.ALL_REDUCE, "tp", count, dtype)
        compute = self._compute(block, is_forward)
        if block.kind is BlockKind.EMBEDDING:
            return add_up if is_forward else gather
        if block.kind is BlockKind.HEAD:
            loss = self._call(Op.ALL_REDUCE, "tp", model.n_tokens, "float32") * _LOSS_REDUCTIONS
            return [*gather, *compute, *loss] if is_forward else [*compute, *add_up]
        return [*to_experts, *gather, *compute, *add_up, *to_experts]

    def _by_comm(self, data_axis: str, weights: Sequence[Weight]) -> dict[str, list[Weight]]:
        """Group weights by the communicator over which they are sharded or replicated.

        That is `data_axis` ("fsdp" or "dp"), or for weights that `ep` has split, its "expert-"
        form.
        """
        groups: dict[str, list[Weight]] = {}
        for weight in weights:
            is_split = weight.is_expert and self._model.ep > 1
            groups.setdefault(f"expert-{data_axis}" if is_split else data_axis, []).append(weight)
        return groups

    def _sharded_counts(self, unit: Sequence[Block]) -> Iterator[tuple[str, int]]:
        """Yield each communicator that shards these blocks, and the elements that it gathers."""
        weights = [weight for block in unit for weight in block.weights]
        for comm, group in self._by_comm("fsdp", weights).items():
            yield comm, sum(weight.padded_size(self._sizes.get(comm, 1)) for weight in group)

    def _gather(self, unit: Sequence[Block]) -> list[Step]:
        """Return the AllGather calls that fetch a unit's weights."""
        dtype = self._model.dtype
        return [
            step
            for comm, count in self._sharded_counts(unit)
            for step in self._call(Op.ALL_GATHER, comm, count, dtype, stream=_GATHER, wait=_MAIN)
        ]

    def _reduce_norms(self, unit: Sequence[Block]) -> list[Step]:
        """Sum the norms' gradients, since each rank has seen only a part of the sequence."""
        if not self._model.sequence_parallel:
            return []
        n_norms = sum(weight.is_norm for block in unit for weight in block.weights)
        return self._call(Op.ALL_REDUCE, "tp", self._model.hidden, self._model.dtype) * n_norms

    def _reduce_shards(self, unit: Sequence[Block]) -> list[Step]:
        """Sum a unit's gradients over its shards, and then each shard over its replicas."""
        dtype, steps = self._model.gradient_dtype, self._reduce_norms(unit)
        for comm, count in self._sharded_counts(unit):
            scatter = self._call(Op.REDUCE_SCATTER, comm, count, dtype, stream=_REDUCE, wait=_MAIN)
            shard, wait = count // self._sizes.get(comm, 1), _REDUCE if scatter else _MAIN
            steps += scatter
            steps += self._call(Op.ALL_REDUCE, "dp", shard, dtype, stream=_REPLICATE, wait=wait)
        return steps

    def _reduce_bucket(self, comm: str, n_bytes: int) -> list[Step]:
        dtype = self._model.gradient_dtype
        count = n_bytes // _element_bytes(dtype)
        return self._call(Op.ALL_REDUCE, comm, count, dtype, stream=_REDUCE, wait=_MAIN)

    def _sharded_pass(self, kind: _PassKind, first: list[Block], last: list[Block]) -> list[Step]:
        """Run `first`, the layers and `last`, while FSDP gathers each layer ahead of its use.

        Each layer is a unit of FSDP. The embedding and the head together are another, whose weights
        stay gathered from the forward pass until the end of the backward pass.
        """
        layer = self._layer if kind.is_forward else self._layer[::-1]
        steps = self._gather([*first, *last]) if kind.gathers_weights and kind.is_forward else []
        has_gathered = bool(steps)
        for index, unit in enumerate([first, *[layer] * kind.n_layers]):
            if has_gathered:
                steps.append(self._step(wait=_GATHER))
            has_gathered = kind.gathers_weights and index < kind.n_layers
            if has_gathered:
                steps += self._gather(layer)
            for block in unit:
                steps += self._block_steps(block, kind.is_forward)
            if kind.reduces_gradients and index > 0:
                steps += self._reduce_shards(layer)
        for block in last:
            steps += self._block_steps(block, kind.is_forward)
        return steps + (self._reduce_shards([*first, *last]) if kind.reduces_gradients else [])

    def _replicated_pass(self, kind: _PassKind, all_blocks: list[Block]) -> list[Step]:
        """Run the blocks, and sum each bucket of gradients over the replicas once it is full."""
        element_bytes = _element_bytes(self._model.gradient_dtype)
        buckets = {comm: _Buckets(self._model.bucket) for comm in ("dp", "expert-dp")}
        steps = []
        for block in all_blocks:
            steps += self._block_steps(block, kind.is_forward)
            ready = block.weights[::-1] if kind.reduces_gradients else ()
            for comm, weights in self._by_comm("dp", ready).items():
                for weight in weights:
                    steps += self._reduce_bucket(
                        comm, buckets[comm].add(weight.size * element_bytes)
                    )
        for comm, bucket in buckets.items():
            steps += self._reduce_bucket(comm, bucket.open_bytes)
        return steps + (self._reduce_norms(all_blocks) if kind.reduces_gradients else [])

    def _new_pass(self, kind: _PassKind) -> Step:
        """Write out one pass as a single step. `self._pass` is the cached form of this."""
        first = [blocks.embedding(self._model)] if kind.has_embedding else []
        last = [blocks.head(self._model)] if kind.has_head else []
        all_blocks = [*first, *self._layer * kind.n_layers, *last]
        if not kind.is_forward:
            first, last, all_blocks = last, first, all_blocks[::-1]
        if self._model.fsdp > 1:
            steps = self._sharded_pass(kind, first, last)
        else:
            steps = self._replicated_pass(kind, all_blocks)
        # A chunk that has only the embedding may have nothing to do, but a list cannot be empty.
        return self._step(do=self._with_repeats(steps)) if steps else self._step(compute="0ns")

    def _kind_of(self, chunk_pass: Pass) -> _PassKind:
        model = self._model
        # Without a pipeline, FSDP gathers and reduces in every micro-batch. In a pipeline, it
        # gathers a chunk's weights for the first micro-batch and keeps them. There, and whenever
        # there is no FSDP, gradients are reduced only after the last micro-batch.
        in_every_pass = model.fsdp > 1 and model.pp == 1
        is_last = chunk_pass.micro_batch == model.n_micro_batches - 1
        return _PassKind(
            is_forward=chunk_pass.is_forward,
            n_layers=model.layers_of_chunks[chunk_pass.chunk],
            has_embedding=chunk_pass.chunk == 0,
            has_head=chunk_pass.chunk == len(model.layers_of_chunks) - 1,
            gathers_weights=in_every_pass
            or (chunk_pass.is_forward and chunk_pass.micro_batch == 0),
            reduces_gradients=not chunk_pass.is_forward and (in_every_pass or is_last),
        )

    def _exchange(self, exchange: Exchange) -> Step:
        """Return the sends and receives of one exchange between stages.

        They run on the main stream, unless the pipeline is interleaved.
        """
        model = self._model
        count = model.n_tokens * model.hidden // (model.tp if model.sequence_parallel else 1)
        calls = [
            step
            for op, peers in ((Op.SEND, exchange.send_to), (Op.RECV, exchange.receive_from))
            for peer in peers
            for step in self._call(op, "pp", count, model.dtype, peer=peer)
        ]
        if len(model.layers_of_chunks) == model.pp:
            return calls[0] if len(calls) == 1 else self._step(group=tuple(calls))
        wait = _MAIN if exchange.send_to else None
        return self._step(group=tuple(calls), stream=_PIPELINE, wait=wait)

    def _event_step(self, event: Event) -> Step:
        if isinstance(event, Pass):
            return self._pass(self._kind_of(event))
        return self._exchange(event) if isinstance(event, Exchange) else self._step(wait=_PIPELINE)

    def _with_repeats(self, steps: list[Step]) -> tuple[Step, ...]:
        """Replace each stretch that repeats with one step that has `repeat`."""
        identities = list(map(id, steps))
        shortened, start = [], 0
        while start < len(steps):
            period, n_repeats = _longest_repetition(identities, start)
            body = tuple(steps[start : start + period])
            shortened.append(self._step(repeat=n_repeats, do=body) if n_repeats > 1 else body[0])
            start += period * n_repeats
        return tuple(shortened)

    def write(self) -> list[Step]:
        """Return the steps of every stage, followed by the end that all ranks share."""
        model = self._model
        n_chunks = len(model.layers_of_chunks)
        stages = [
            self._with_repeats([self._event_step(event) for event in events])
            for events in plan_pipeline(model.schedule, model.pp, n_chunks, model.n_micro_batches)
        ]
        if model.pp == 1:
            steps = list(stages[0])
        else:
            steps = [Step(ranks={"pp": stage}, do=own) for stage, own in enumerate(stages)]
        # The step ends with the norm of the gradients, which needs all of them.
        steps += [self._step(wait=stream) for stream in self._streams if stream != _GATHER]
        return [*steps, Step(op=Op.ALL_REDUCE.value, bytes=4)]


def _longest_repetition(items: list[int], start: int) -> tuple[int, int]:
    """Find the period and the count of the repetition that covers most items from `start`."""
    best = 1, 1
    for period in range(1, min(_MAX_PERIOD, (len(items) - start) // 2) + 1):
        end = start + period
        while end < len(items) and items[end] == items[end - period]:
            end += 1
        n_repeats = (end - start) // period
        if n_repeats > 1 and period * n_repeats > best[0] * best[1]:
            best = period, n_repeats
    return best


def steps_of(model: Training, place: Place) -> list[Step]:
    """Return the steps of a model. `place` is where it was written, for errors."""
    return _StepWriter(model, place).write()


def not_modelled(model: Training) -> Iterator[str]:
    """Say what the steps of a model leave out."""
    yield (
        f"Compute takes its FLOPs at {model.flops / 1e12:g} TFLOP/s. The optimizer, the data "
        "loader and recomputed activations take no time, and nothing checks that the model fits "
        "in a GPU's memory."
    )
    if model.experts > 1:
        yield (
            "Every expert gets the same number of tokens. For a hot expert, add a straggler with "
            "cause=data."
        )
