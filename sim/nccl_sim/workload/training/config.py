"""Fills in a model's defaults, and checks that its degrees of parallelism fit it and the job.

The degrees are those of tensor (tp), pipeline (pp), data (dp), fully sharded data (fsdp) and expert
(ep) parallelism. Where a value does not fit, the error suggests the nearest one that would.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nccl_base.errors import Error
from nccl_sim import limits
from nccl_sim.config.place import Place
from nccl_sim.workload.definition import AUTO, PipelineSchedule, Preset
from nccl_sim.workload.steps import dtype_index

_LLAMA3 = {"kv_heads": 8, "vocab": 128_256, "sequence_length": 8192}
# The shapes are those of the published models' configuration files.
_PRESETS: dict[Preset, dict[str, Any]] = {
    Preset.LLAMA3_8B: {**_LLAMA3, "layers": 32, "hidden": 4096, "heads": 32, "ffn": 14_336},
    Preset.LLAMA3_70B: {**_LLAMA3, "layers": 80, "hidden": 8192, "heads": 64, "ffn": 28_672},
    Preset.LLAMA3_405B: {
        **_LLAMA3,
        "layers": 126,
        "hidden": 16_384,
        "heads": 128,
        "ffn": 53_248,
        "embeddings_as_layers": True,
    },
    Preset.MIXTRAL_8X7B: {
        "layers": 32,
        "hidden": 4096,
        "heads": 32,
        "kv_heads": 8,
        "ffn": 14_336,
        "vocab": 32_000,
        "experts": 8,
        "active_experts": 2,
        "sequence_length": 4096,
    },
}
# A model with no preset needs these keys. The values are examples for the error that says so.
_REQUIRED = {
    "layers": 32,
    "hidden": 4096,
    "heads": 32,
    "ffn": 14_336,
    "vocab": 128_256,
    "sequence_length": 8192,
}
_DEFAULT_GPUS_PER_NODE = 8
_DEFAULT_FLOPS = 400e12  # This is about 40% of an H100's peak in bfloat16.
_DEFAULT_CHUNKS = 2
# Each layer takes at least this many items in each micro-batch: two blocks, forward and backward.
_MIN_ITEMS_PER_LAYER = 4


@dataclass(frozen=True)
class Training:
    """This is a Model that has been checked, with its defaults filled in."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    experts: int  # 1 for a dense model, as is `active_experts`.
    active_experts: int
    sequence_length: int
    micro_batch: int
    n_micro_batches: int  # In one step of one pipeline.
    flops: float  # What one GPU achieves, in FLOP/s.
    dtype: str
    gradient_dtype: str
    tp: int
    pp: int
    dp: int
    fsdp: int
    ep: int
    sequence_parallel: bool
    schedule: PipelineSchedule
    layers_of_chunks: tuple[int, ...]  # A chunk is a run of layers. Chunk n is on stage n % pp.
    bucket: int | None  # The bytes in a bucket of gradients. None means PyTorch's default.

    @property
    def n_tokens(self) -> int:
        """Count the tokens in one micro-batch."""
        return self.micro_batch * self.sequence_length

    @property
    def n_replicas(self) -> int:
        """Count the pipelines that each take their own part of the batch."""
        return self.dp * self.fsdp


def _nearest(value: int, fits: Callable[[int], bool], largest: int) -> int:
    """Return the number from 1 to `largest` that fits and is nearest to `value`, or else 1."""
    value = min(value, largest)
    for distance in range(largest):
        for candidate in (value - distance, value + distance):
            if 1 <= candidate <= largest and fits(candidate):
                return candidate
    return 1


def _nearest_divisor(value: int, total: int) -> int:
    small = [each for each in range(1, math.isqrt(total) + 1) if total % each == 0]
    divisors = sorted({*small, *(total // each for each in small)})
    return min(divisors, key=lambda divisor: abs(divisor - value))


class ModelKeys:
    """Holds the validated keys of a [model], each with the place where it was written."""

    def __init__(self, given: Mapping[str, tuple[Any, Place]], place: Place) -> None:
        self._given, self.place = given, place
        preset = _PRESETS[given["preset"][0]] if "preset" in given else {}
        self._values = preset | {key: value for key, (value, _) in given.items()}
        for key, example in _REQUIRED.items():
            if key not in self._values:
                raise place.error(
                    f"{key} is missing. Add it, as in {key} = {example}, or give a preset."
                )
        if self._values.get("dp") == self._values.get("fsdp") == AUTO:
            raise self._error("fsdp", 'only one of dp and fsdp can be "auto". dp = 1 would fit.')

    def _get(self, key: str, default: Any = 1) -> Any:
        return self._values.get(key, default)

    def _error(self, key: str, problem: str) -> Error:
        """Make an error that points to where the key was written, or else to the [model]."""
        return (self._given[key][1] if key in self._given else self.place).error(problem, key)

    def _require_divisor(self, key: str, value: int, total: int, what: str) -> None:
        if total % value:
            fit = _nearest_divisor(value, total)
            raise self._error(key, f"{value:,} does not divide {what}. {key} = {fit} would fit.")

    @property
    def _free_degree(self) -> str | None:
        """Return "dp" or "fsdp" if that degree is "auto", and so takes all the remaining ranks."""
        if self._get("fsdp") == AUTO:
            return "fsdp"
        return "dp" if self._get("dp", AUTO) == AUTO else None

    def _stated_degrees(self) -> dict[str, int]:
        """Return tp, pp, fsdp and dp, except for the one that is "auto"."""
        keys = ("tp", "pp", "fsdp", "dp")
        return {key: self._get(key) for key in keys if key != self._free_degree}

    def smallest_job(self, gpus_per_node: int | None) -> tuple[int, int]:
        """Return the nodes and the GPUs in each, for a workload that does not state its nodes."""
        degrees = self._stated_degrees()
        n_ranks = math.prod(degrees.values())
        if self._free_degree:
            n_replicas = degrees.get("dp", 1) * degrees.get("fsdp", 1)
            # Add replicas until the expert-parallel degree divides their number.
            n_ranks *= math.lcm(n_replicas, self._get("ep")) // n_replicas
            if gpus_per_node or n_ranks == 1:
                n_ranks = math.lcm(n_ranks, gpus_per_node or _DEFAULT_GPUS_PER_NODE)
        gpus_per_node = gpus_per_node or math.gcd(n_ranks, _DEFAULT_GPUS_PER_NODE)
        return max(n_ranks // gpus_per_node, 1), gpus_per_node

    def _fit_ranks(self, nodes: int, gpus_per_node: int) -> dict[str, int]:
        """Return tp, pp, fsdp and dp, whose product is the number of ranks."""
        degrees, n_ranks = self._stated_degrees(), nodes * gpus_per_node
        stated = math.prod(degrees.values())
        if n_ranks == stated or (self._free_degree and n_ranks % stated == 0):
            return {self._free_degree or "": n_ranks // stated} | degrees
        product = " × ".join(f"{key} {value:,}" for key, value in degrees.items() if value > 1)
        problem = f"the job's {n_ranks:,} ranks do not fit {product or 'degrees of 1'}."
        fitting_ranks = stated
        if self._free_degree:
            unit = math.lcm(stated, gpus_per_node)
            fitting_ranks = max(round(n_ranks / unit), 1) * unit
        other_way = ""
        if fitting_ranks % gpus_per_node == 0:
            other_way = f", and so would nodes = {fitting_ranks // gpus_per_node}"
        # Divide the ranks by each degree in turn, and blame the first one that leaves a remainder.
        # If none does, blame the last.
        n_ranks_left = n_ranks
        for key, value in degrees.items():
            if n_ranks_left % value or key == list(degrees)[-1]:
                fit = (
                    n_ranks_left
                    if key == "dp" and not self._free_degree
                    else self._nearest_fit(key, n_ranks_left)
                )
                raise self._error(key, f"{problem} {key} = {fit} would fit{other_way}.")
            n_ranks_left //= value
        raise AssertionError

    def _nearest_fit(self, key: str, n_ranks: int) -> int:
        """Find the nearest value of a degree that divides `n_ranks` and also suits the model."""
        if key == "tp":
            return _nearest_divisor(
                self._get(key), math.gcd(n_ranks, *self._split_by_tp().values())
            )
        if key == "pp":
            return _nearest(
                self._get(key),
                lambda pp: n_ranks % pp == 0 and self._split_layers(pp * self._chunks) is not None,
                limits.MAX_STAGES,
            )
        return _nearest_divisor(self._get(key), n_ranks)

    @property
    def _sequence_parallel(self) -> bool:
        return bool(self._get("sequence_parallel", True))

    def _split_by_tp(self) -> dict[str, int]:
        """Return the sizes that tensor parallelism cuts into equal parts, by their descriptions."""
        sizes = {
            "the {:,} heads": self._get("heads"),
            "the {:,} kv_heads": self._get("kv_heads", self._get("heads")),
            "the ffn of {:,}": self._get("ffn"),
        }
        if self._sequence_parallel:
            sizes["the sequence_length of {:,}"] = self._get("sequence_length")
        return {text.format(size): size for text, size in sizes.items()}

    def _check_shape(self, n_ranks: int) -> None:
        """Check that the model's sizes divide as they must, and that its data types exist."""
        hidden, heads, experts = self._get("hidden"), self._get("heads"), self._get("experts")
        self._require_divisor("heads", heads, hidden, f"the hidden size of {hidden:,}")
        self._require_divisor("kv_heads", self._get("kv_heads", heads), heads, f"the {heads} heads")
        tp, sizes = self._get("tp"), self._split_by_tp()
        for what, size in sizes.items():
            if size % tp:
                fit = self._nearest_fit("tp", n_ranks)
                raise self._error("tp", f"{tp:,} does not divide {what}. tp = {fit} would fit.")
        if self._get("active_experts") > experts:
            problem = f"the model has only {experts}. active_experts = {experts} would fit."
            raise self._error("active_experts", problem)
        if experts == 1 and self._get("ep") > 1:
            raise self._error("ep", "the model has no experts. ep = 1 would fit.")
        self._require_divisor("ep", self._get("ep"), experts, f"the {experts} experts")
        if experts > 1 and tp > 1 and not self._sequence_parallel:
            problem = "experts need it when tp is over 1. sequence_parallel = true would fit."
            raise self._error("sequence_parallel", problem)
        for key in ("dtype", "gradient_dtype"):
            try:
                dtype_index(self._get(key, "float32"))
            except Error as error:
                raise self._error(key, str(error)) from None

    @property
    def _schedule(self) -> PipelineSchedule:
        has_chunks = self._get("chunks") > 1
        default = PipelineSchedule.INTERLEAVED if has_chunks else PipelineSchedule.ONE_F_ONE_B
        return PipelineSchedule(self._get("schedule", default))

    @property
    def _chunks(self) -> int:
        """Return the chunks on each stage. Only an interleaved pipeline has more than one."""
        is_interleaved = self._schedule is PipelineSchedule.INTERLEAVED and self._get("pp") > 1
        return int(self._get("chunks", _DEFAULT_CHUNKS)) if is_interleaved else 1

    def _split_layers(self, n_chunks: int) -> tuple[int, ...] | None:
        """Return the number of layers in each chunk, or None if the chunks cannot be equal.

        With `embeddings_as_layers`, the embedding and the head may each take the place of a layer.
        """
        layers = self._get("layers")
        if layers % n_chunks == 0:
            return (layers // n_chunks,) * n_chunks
        if self._get("embeddings_as_layers", False) and (layers + 2) % n_chunks == 0:
            each = (layers + 2) // n_chunks
            return (each - 1, *[each] * (n_chunks - 2), each - 1)
        return None

    def _layers_of_chunks(self, n_ranks: int) -> tuple[int, ...]:
        """Split the layers over the pipeline's chunks, or raise an error that suggests a fix."""
        pp, chunks, layers = self._get("pp"), self._chunks, self._get("layers")
        if pp > limits.MAX_STAGES:
            raise self._error("pp", f"a pipeline may have {limits.MAX_STAGES} stages. Lower it.")
        if split := self._split_layers(pp * chunks):
            return split
        if self._split_layers(pp):
            fit = _nearest(chunks, lambda each: bool(self._split_layers(pp * each)), layers)
            problem = f"{layers} layers do not split evenly into {chunks} chunks on {pp} stages."
            raise self._error("chunks", f"{problem} chunks = {fit} would fit.")
        fit = self._nearest_fit("pp", max(n_ranks // self._get("tp"), 1))
        problem = f"{layers} layers do not split evenly into {pp} stages."
        raise self._error("pp", f"{problem} pp = {fit} would fit.")

    def _count_micro_batches(self, n_replicas: int) -> int:
        """Return the micro-batches that one pipeline runs in a step, after checking the batch."""
        pp, micro_batch = self._get("pp"), self._get("micro_batch")
        batch_multiple = n_replicas * micro_batch
        batch = self._get("batch", batch_multiple * pp)
        reason = f"{n_replicas:,} data-parallel replicas each take micro-batches of {micro_batch}"
        if self._chunks > 1:
            batch_multiple *= pp
            reason += f", and an interleaved pipeline takes {pp} of those at a time"
        if batch % batch_multiple:
            fit = max(round(batch / batch_multiple), 1) * batch_multiple
            problem = f"{batch:,} sequences do not split evenly, since {reason}."
            raise self._error("batch", f"{problem} batch = {fit} would fit.")
        n_micro_batches: int = batch // (n_replicas * micro_batch)
        if n_micro_batches * self._get("layers") * _MIN_ITEMS_PER_LAYER > limits.MAX_ITEMS_IN_STEP:
            raise self._error(
                "batch",
                f"{n_micro_batches:,} micro-batches of {self._get('layers'):,} layers are more "
                f"than the {limits.MAX_ITEMS_IN_STEP:,} items that a step may have. Lower it, or "
                "raise micro_batch.",
            )
        return n_micro_batches

    def training(self, nodes: int, gpus_per_node: int) -> Training:
        """Check the model against a job of this size."""
        self._check_shape(nodes * gpus_per_node)
        layers_of_chunks = self._layers_of_chunks(nodes * gpus_per_node)
        degrees = self._fit_ranks(nodes, gpus_per_node)
        # Expert parallelism takes no ranks of its own. It splits the ranks of fsdp if the model is
        # sharded, and otherwise those of dp.
        data_axis, ep = "fsdp" if degrees["fsdp"] > 1 else "dp", self._get("ep")
        if degrees[data_axis] % ep:
            fit = _nearest_divisor(ep, math.gcd(degrees[data_axis], self._get("experts")))
            problem = f"{ep} does not divide {data_axis}, which is {degrees[data_axis]:,}."
            raise self._error("ep", f"{problem} ep = {fit} would fit.")
        return Training(
            **{key: self._values[key] for key in _REQUIRED},
            **{key: degrees[key] for key in ("tp", "pp", "dp", "fsdp")},
            kv_heads=self._get("kv_heads", self._get("heads")),
            experts=self._get("experts"),
            active_experts=self._get("active_experts"),
            micro_batch=self._get("micro_batch"),
            n_micro_batches=self._count_micro_batches(degrees["dp"] * degrees["fsdp"]),
            flops=self._get("flops", _DEFAULT_FLOPS),
            dtype=self._get("dtype", "bf16"),
            gradient_dtype=self._get("gradient_dtype", "float32"),
            ep=ep,
            sequence_parallel=self._sequence_parallel,
            schedule=self._schedule,
            layers_of_chunks=layers_of_chunks,
            bucket=self._get("bucket", None),
        )
