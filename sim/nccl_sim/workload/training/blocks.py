"""Describes the blocks of a Llama-style transformer: the weights and FLOPs of one rank's part.

A layer has two blocks, attention and then an MLP or a mixture of experts. The embedding comes
before the first layer, and the head after the last. Every block but the embedding has a norm.
"""

from dataclasses import dataclass
from enum import Enum

from nccl_sim.workload.training.config import Training


class BlockKind(Enum):
    EMBEDDING = "embedding"
    ATTENTION = "attention"
    MLP = "mlp"
    EXPERTS = "experts"
    HEAD = "head"


@dataclass(frozen=True)
class Weight:
    """This is one matrix, as a rank holds it after tensor and expert parallelism have split it."""

    rows: int
    columns: int = 1
    is_norm: bool = False
    is_expert: bool = False

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def padded_size(self, n_shards: int) -> int:
        """Return the size after FSDP has added rows to make its shards equal."""
        return -(-self.rows // n_shards) * n_shards * self.columns


@dataclass(frozen=True)
class Block:
    kind: BlockKind
    weights: tuple[Weight, ...]  # In the order in which the forward pass uses them.
    flops_per_token: int  # In the forward pass. The backward pass takes twice as many.


def _block(kind: BlockKind, model: Training, *matrices: Weight, extra_flops: int = 0) -> Block:
    """Make a block in which each token is multiplied by every matrix, after a norm."""
    # Each weight costs one multiplication and one addition.
    flops = 2 * sum(matrix.size for matrix in matrices) + extra_flops
    return Block(kind, (Weight(model.hidden, is_norm=True), *matrices), flops)


def _vocabulary(model: Training) -> Weight:
    """Return one rank's part of the matrix that has a row for each token of the vocabulary."""
    return Weight(-(-model.vocab // model.tp), model.hidden)


def embedding(model: Training) -> Block:
    return Block(BlockKind.EMBEDDING, (_vocabulary(model),), flops_per_token=0)


def head(model: Training) -> Block:
    return _block(BlockKind.HEAD, model, _vocabulary(model))


def layer(model: Training) -> tuple[Block, Block]:
    """Return a layer's two blocks: attention, and then the MLP or the experts."""
    hidden, local_hidden, ffn = model.hidden, model.hidden // model.tp, model.ffn // model.tp
    key_or_value = Weight(local_hidden * model.kv_heads // model.heads, hidden)
    attention = _block(
        BlockKind.ATTENTION,
        model,
        # The projections of the query, the key, the value and the output.
        *(Weight(local_hidden, hidden), key_or_value, key_or_value, Weight(hidden, local_hidden)),
        # Each query is multiplied by every key, and the scores by every value. As in the usual
        # figures for achieved FLOP/s, the work that the causal mask saves is still counted.
        extra_flops=4 * model.sequence_length * local_hidden,
    )
    gated_mlp = Weight(ffn, hidden), Weight(ffn, hidden), Weight(hidden, ffn)
    if model.experts == 1:
        return attention, _block(BlockKind.MLP, model, *gated_mlp)
    router = _block(BlockKind.EXPERTS, model, Weight(model.experts, hidden))
    n_local = model.experts // model.ep
    experts = [Weight(n_local * each.rows, each.columns, is_expert=True) for each in gated_mlp]
    flops = 2 * model.active_experts * sum(each.size for each in gated_mlp)
    return attention, Block(
        BlockKind.EXPERTS, (*router.weights, *experts), router.flops_per_token + flops
    )
