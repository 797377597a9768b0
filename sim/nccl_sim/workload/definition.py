"""Declares the keys of a workload, for TOML files and for Python. See docs/reference/workloads.md.

Constructing these classes checks nothing. `make_plan` validates each field as its annotation says,
and then checks the rules that involve several fields. None means that a key was not given.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Annotated, Any

from nccl_base.errors import Error
from nccl_base.operations import Algo, Proto
from nccl_sim import limits
from nccl_sim.config.field_types import (
    ChannelCount,
    Flag,
    GpusPerNode,
    Name,
    NodeCount,
    OpName,
    Size,
    Time,
)
from nccl_sim.config.quantities import parse_flop_rate
from nccl_sim.config.schema import CHECKED_LATER, KeysOf, ParsedBy, TableList
from nccl_sim.config.values import choice, number, text, whole

WorldRanks = Annotated[int | str | Sequence[int], CHECKED_LATER]
# The ranks that run a step. A table such as {"pp": 0} picks them by their rank in a communicator.
StepRanks = Annotated[
    int | str | Sequence[int] | Mapping[str, int | str | Sequence[int]], CHECKED_LATER
]
Rank = Annotated[int, CHECKED_LATER]
RankCount = Annotated[int | str, CHECKED_LATER]  # Such as 4 or "ranks / 8".
NameOrPath = Annotated[str | os.PathLike[str], ParsedBy(text)]


class NoiseKind(str, Enum):
    TRAINING = "training"
    QUIET = "quiet"


class FaultKind(str, Enum):
    STRAGGLER = "straggler"
    SLOW_STAGE = "slow_stage"
    IMBALANCE = "imbalance"
    SLOWDOWN = "slowdown"
    SLOW_CHANNEL = "slow_channel"
    SLOW_LINK = "slow_link"
    SLOW_NIC = "slow_nic"
    SLOW_SWITCH = "slow_switch"
    HANG = "hang"
    DATA_QUALITY = "data_quality"


@dataclass(frozen=True, kw_only=True)
class Step:
    """One entry in the list of what a training step does, written as [[step]] in a file.

    It has one of `compute`, `host`, `op`, `do`, `group` and `graph`. It may also have none of them,
    and only `wait` or `sync`.
    """

    compute: Time | None = None  # Time on the GPU.
    host: Time | None = None  # Time on the host, such as loading data.
    op: OpName | None = None
    do: "Steps | None" = None  # A list that shares one `repeat`, `ranks` or `stream`.
    group: "Steps | None" = None  # Operations that run as one kernel, as in an NCCL group.
    graph: "Steps | None" = None  # A list that is captured and replayed as a CUDA graph.

    # These go with `op`.
    bytes: Size | None = None
    dtype: Name | None = None
    comm: Name | None = None
    root: Rank | None = None
    peer: Rank | None = None
    # Each rank's peer is its own rank plus `shift`.
    shift: Annotated[int, ParsedBy(whole(-limits.MAX_RANKS, limits.MAX_RANKS))] | None = None
    channels: ChannelCount | None = None
    algo: Annotated[str, ParsedBy(choice(Algo, "an algorithm"))] | None = None
    proto: Annotated[str, ParsedBy(choice(Proto, "a protocol"))] | None = None
    symmetric: Flag | None = None

    # These go with any step.
    ranks: StepRanks | None = None
    stream: Name | None = None
    wait: Name | None = None  # The GPU first waits for the work so far on this stream.
    sync: Flag | None = None  # The host first waits for its GPU.
    repeat: Annotated[int, ParsedBy(whole(1, limits.MAX_ITEMS_IN_STEP))] | None = None


def _check_step_limits(depth: int, n_steps: int) -> None:
    """Stop validation early, since in Python a list of steps can be huge or contain itself."""
    if n_steps > limits.MAX_ITEMS_IN_STEP:
        raise Error(f"a workload may list {limits.MAX_ITEMS_IN_STEP:,} steps.")
    if depth > limits.MAX_DEPTH:
        raise Error(f"steps may be nested {limits.MAX_DEPTH} deep.")


Steps = Annotated[Sequence[Step], TableList(_check_step_limits)]


@dataclass(frozen=True, kw_only=True)
class Comm:
    """A Comm splits the job into communicators of `size` ranks that are `stride` apart.

    With `ranks` in place of both, it is a single communicator of those ranks.
    """

    name: Name = field(metadata={"example": '"tp"'})
    size: RankCount | None = None
    stride: RankCount | None = None
    ranks: WorldRanks | None = None


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A fault slows some ranks or the whole job, hangs them, or damages their trace."""

    kind: Annotated[str, ParsedBy(choice(FaultKind, "a kind of fault"))] = field(
        metadata={"example": '"straggler"'}
    )
    cause: Annotated[str, CHECKED_LATER] | None = None
    rank: WorldRanks | None = None
    node: Annotated[int, CHECKED_LATER] | None = None
    stage: Annotated[int, CHECKED_LATER] | None = None  # Of a pipeline.
    nic: Annotated[int, CHECKED_LATER] | None = None
    leaf: Annotated[int, CHECKED_LATER] | None = None  # The number of a leaf switch.
    comm: Name | None = None
    channel: Annotated[int, ParsedBy(whole(0, limits.MAX_CHANNELS - 1))] | None = None
    peer: Rank | None = None
    delay: Time | None = None
    factor: Annotated[float, ParsedBy(number(1, limits.MAX_SLOWDOWN_FACTOR))] | None = None
    # Each rank's compute is multiplied by a random factor from 1 - spread to 1 + spread.
    spread: Annotated[float, ParsedBy(number(0, 1))] | None = None
    bytes: Size | None = None  # The wrong size that the rank passes, in a `mismatch` hang.

    # These say in which steps it happens: in the first `lasts` of every `every` steps, and each
    # time with `probability`.
    from_step: Annotated[int, ParsedBy(whole(0, limits.MAX_STEPS))] | None = None
    until_step: Annotated[int, CHECKED_LATER] | None = None
    every: Annotated[int, ParsedBy(whole(1, limits.MAX_STEPS))] | None = None
    lasts: Annotated[int, ParsedBy(whole(1, limits.MAX_STEPS))] | None = None
    probability: Annotated[float, ParsedBy(number(0, 1))] | None = None


class Preset(str, Enum):
    LLAMA3_8B = "llama3-8b"
    LLAMA3_70B = "llama3-70b"
    LLAMA3_405B = "llama3-405b"
    MIXTRAL_8X7B = "mixtral-8x7b"


class PipelineSchedule(str, Enum):
    ONE_F_ONE_B = "1f1b"
    INTERLEAVED = "interleaved"
    GPIPE = "gpipe"


# As the value of `dp` or `fsdp`, this takes all the ranks that the other degrees leave.
AUTO = "auto"


def _parse_data_degree(value: Any) -> int | str:
    return AUTO if str(value).lower() == AUTO else whole(1, limits.MAX_RANKS_WITHOUT_TRACE)(value)


Dimension = Annotated[int, ParsedBy(whole(1, limits.MAX_MODEL_DIMENSION))]
Degree = Annotated[int, ParsedBy(whole(1, limits.MAX_RANKS_WITHOUT_TRACE))]
DataDegree = Annotated[int | str, ParsedBy(_parse_data_degree)]


@dataclass(frozen=True, kw_only=True)
class Model:
    """A Model describes the training of a transformer. The simulator works out its steps."""

    preset: Annotated[str, ParsedBy(choice(Preset, "a preset"))] | None = None
    layers: Annotated[int, ParsedBy(whole(1, limits.MAX_LAYERS))] | None = None
    hidden: Dimension | None = None
    heads: Dimension | None = None
    kv_heads: Dimension | None = None
    ffn: Dimension | None = None
    vocab: Dimension | None = None
    experts: Dimension | None = None
    active_experts: Dimension | None = None

    sequence_length: Dimension | None = None
    batch: Dimension | None = None  # The sequences in one step of the whole job.
    micro_batch: Dimension | None = None
    # The FLOP/s that one GPU achieves while it computes.
    flops: Annotated[str | float, ParsedBy(parse_flop_rate)] | None = None
    dtype: Name | None = None
    gradient_dtype: Name | None = None

    # The degrees of tensor, pipeline, data, fully sharded data and expert parallelism.
    tp: Degree | None = None
    pp: Degree | None = None
    dp: DataDegree | None = None
    fsdp: DataDegree | None = None
    ep: Degree | None = None
    sequence_parallel: Flag | None = None
    schedule: Annotated[str, ParsedBy(choice(PipelineSchedule, "a schedule"))] | None = None
    # The runs of layers on each stage of an interleaved pipeline.
    chunks: Annotated[int, ParsedBy(whole(1, limits.MAX_LAYERS))] | None = None
    # If the layers do not divide evenly over the pipeline, the embedding and the output head may
    # each take the place of one layer.
    embeddings_as_layers: Flag | None = None
    bucket: Size | None = None  # Without FSDP, gradients are reduced in buckets of this size.


def _parse_step_count(value: Any) -> int:
    if isinstance(value, list | tuple | Mapping | Step):
        raise Error("this is how many times to run. What to run goes under [[step]], with no s.")
    return whole(1, limits.MAX_STEPS)(value)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A workload says what every rank of a simulated job does in one step, and how often."""

    base: NameOrPath | None = None  # Another workload, which supplies the missing keys.
    machine: NameOrPath | None = None  # The cluster whose speeds the transfers have.
    nodes: NodeCount | None = None
    gpus_per_node: GpusPerNode | None = None
    # `steps` is how many training steps to run. `step`, below, lists the items of one of them.
    steps: Annotated[int, ParsedBy(_parse_step_count)] | None = None
    seed: Annotated[int, ParsedBy(whole(0, limits.MAX_SEED))] | None = None
    # Scales the noise. 0 turns it off.
    jitter: Annotated[float, ParsedBy(number(0, limits.MAX_JITTER))] | None = None
    noise: Annotated[str, ParsedBy(choice(NoiseKind, "a kind of noise"))] | None = None
    # The number of steps by which a host may be ahead of its GPU.
    run_ahead: Annotated[int, ParsedBy(whole(0, limits.MAX_RUN_AHEAD))] | None = None
    clock_drift_ppm: Annotated[float, ParsedBy(number(0, limits.MAX_CLOCK_DRIFT_PPM))] | None = None
    clock_skew: Time | None = None

    # A model takes the place of `comm` and `step`.
    model: Annotated[Model, KeysOf(Model)] | None = None
    comm: Annotated[Sequence[Comm], TableList()] | None = None
    step: Steps | None = None
    fault: Annotated[Sequence[Fault], TableList()] | None = None
