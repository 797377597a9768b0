"""Works out which ranks are in each of a workload's communicators."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nccl_base.errors import Error
from nccl_sim.config.place import Place
from nccl_sim.config.quantities import parse_world_ranks
from nccl_sim.config.schema import allow_only
from nccl_sim.config.values import shown, suggestion, text, whole
from nccl_sim.model.cost import Array
from nccl_sim.workload.definition import Comm

WORLD = "world"
_MAX_NAME_BYTES = 100
_MAX_RANK_COUNT = 10**9
_RANK_COUNT_FORMULA = re.compile(
    r"\s*(?P<total>ranks|gpus_per_node)\s*(?:/\s*(?P<divisor>[1-9]\d{0,5})\s*)?"
)


@dataclass(frozen=True, eq=False)
class CommFamily:
    """A family is all the communicators that share a name, such as the tensor-parallel groups."""

    name: str | None  # The name that NCCL is given. The world has none.
    ranks: Array  # World ranks, with a row for each communicator.

    @property
    def size(self) -> int:
        return int(self.ranks.shape[1])


def plan_comms(
    comms: Sequence[Comm], workload_place: Place, n_ranks: int, gpus_per_node: int
) -> dict[str, CommFamily]:
    """Return the communicators by name: the world, and a family for each validated Comm."""
    families = {WORLD: CommFamily(None, np.arange(n_ranks).reshape(1, n_ranks))}
    for index, comm in enumerate(comms):
        place = workload_place.below("comm", index)
        name = comm.name
        if name in families:
            raise place.error(f"there is a {name!r} already. Choose another name.", "name")
        if len(name.encode(errors="replace")) > _MAX_NAME_BYTES or not name.isprintable():
            raise place.error(f"give it at most {_MAX_NAME_BYTES} printable bytes.", "name")
        families[name] = CommFamily(name, _world_ranks(comm, place, n_ranks, gpus_per_node))
    return families


def find_comm(name: str, families: dict[str, CommFamily]) -> CommFamily:
    """Look up a family by its exact name, or else by its name in any case."""
    if name in families:
        return families[name]
    for known, family in families.items():
        if known.lower() == name.lower():
            return family
    raise Error(f"no [[comm]] is named {shown(name)}. {suggestion(name, families)}")


def select_ranks(value: Any, families: dict[str, CommFamily]) -> tuple[int, ...]:
    """Return the world ranks that a step's `ranks` selects.

    The value is either world ranks, or a table such as {pp = 0}, which selects rank 0 of every "pp"
    communicator. With several names in the table, a rank must match all of them.
    """
    world = families[WORLD]
    if not isinstance(value, Mapping) or not value:
        return parse_world_ranks(value, world.size)
    selected = world.ranks.ravel()
    for name, comm_ranks in value.items():
        family = find_comm(text(name), families)
        ranks_in_comm = parse_world_ranks(comm_ranks, family.size, owner=name)
        selected = np.intersect1d(selected, family.ranks[:, list(ranks_in_comm)])
    return tuple(selected.tolist())


def _world_ranks(comm: Comm, place: Place, n_ranks: int, gpus_per_node: int) -> Array:
    """Return a row of world ranks for each communicator that `comm` describes."""
    if comm.ranks is not None:
        allow_only(("name", "ranks"), comm, place, "a communicator with a list of ranks")
        with place.checking("ranks"):
            return np.array([parse_world_ranks(comm.ranks, n_ranks)])
    stride = 1
    if comm.stride is not None:
        with place.checking("stride"):
            stride = _parse_rank_count(comm.stride, n_ranks, gpus_per_node)
    size = max(n_ranks // stride, 1)
    if comm.size is not None:
        with place.checking("size"):
            size = _parse_rank_count(comm.size, n_ranks, gpus_per_node)
    if n_ranks % (size * stride):
        raise place.error(
            f"{n_ranks} ranks do not split into communicators of {size}, {stride} apart. "
            f"The number of ranks must be a multiple of size × stride, {size * stride}."
        )
    # Each block of size × stride ranks holds `stride` communicators, as its columns.
    blocks = np.arange(n_ranks).reshape(-1, size, stride)
    return blocks.transpose(0, 2, 1).reshape(-1, size)


def _parse_rank_count(value: Any, n_ranks: int, gpus_per_node: int) -> int:
    """Parse a size or a stride, which is a number or a formula such as "ranks / 8"."""
    formula = _RANK_COUNT_FORMULA.fullmatch(str(value).lower())
    if formula is None:
        if isinstance(value, str) and not value.isdecimal():
            raise Error(f'{shown(value)} is not a number, "gpus_per_node", "ranks" or "ranks / 8".')
        return whole(1, _MAX_RANK_COUNT)(value)
    total = n_ranks if formula["total"] == "ranks" else gpus_per_node
    divisor = int(formula["divisor"] or 1)
    if total % divisor:
        raise Error(
            f"{total} {formula['total']} do not divide by {divisor}. Change the job's size."
        )
    return total // divisor
