"""Works out how a job is laid out: its families of communicators, their roles, and its stages.

A *family* is a set of communicators that do the same thing for different ranks, such as all the
tensor-parallel groups.

A family's *role* is its kind of parallelism: tensor (tp), data (dp), fully sharded data (fsdp),
pipeline (pp) or expert (ep). A *stage* is a rank's place in a pipeline. A *worker* is one rank of
the job, and a *member* is one worker in one communicator. An *accumulator* reads the trace in
*windows*, which hold all ranks' operations for a stretch of the job: `summarise` reduces one
window, and `add` takes in the result.
"""

import math
from collections import Counter
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from nccl_base.display import displayable
from nccl_prof.analysis.group_table import GroupTable
from nccl_prof.pipeline.matching import Pattern
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Columns, rows_of
from nccl_prof.reader.member_index import MemberIndex

# Two ranks that exchange less than this share of the busiest pair's messages are not neighbours.
_MIN_NEIGHBOUR_SHARE = 0.05
# Nor are two ranks that exchange fewer messages than this.
_MIN_MESSAGES = 3
# A pipeline's communicator makes at most this many large collectives for each send or receive.
_MAX_COLLECTIVES_PER_MESSAGE = 4
# FSDP gathers its weights twice for each ReduceScatter. Sequence parallelism gathers 1.5 times.
_MIN_FSDP_GATHERS = 1.7
# A role needs this share of a family's bytes.
_MIN_ROLE_SHARE = 0.5
# Beside FSDP, replicas reduce once for each layer, and tensor parallelism does so at least twice.
_MIN_TP_CALLS_PER_LAYER = 1.5
# Of two families that reduce, one must do so this many times as often, or both stay unnamed.
_MIN_TP_TO_DP_CALLS = 2
# A family is a dimension of the job's grid only if it covers more than this share of the workers.
_MIN_DIMENSION_SHARE = 0.75
_GRID_ORDER = ("tp", "pp", "fsdp", "dp")


class Use(IntEnum):
    """Says what a kernel does, as far as that tells its communicator's role."""

    TINY = 0
    ALL_REDUCE = 1
    ALL_GATHER = 2
    REDUCE_SCATTER = 3
    SEND_RECV = 4
    ALL_TO_ALL = 5
    OTHER = 6


@displayable
@dataclass(frozen=True)
class Family:
    name: str  # The name that its communicators share, or else its role, or else its first name.
    role: str | None  # tp, dp, fsdp, pp or ep. It is None if the trace does not make it clear.
    n_comms: int
    n_ranks: int  # In each communicator.
    comms: list[str]


@displayable
@dataclass(frozen=True)
class JobShape:
    n_ranks: int
    n_hosts: int
    grid: dict[str, int]  # The degree of each role. It is empty unless they account for all ranks.
    families: list[Family]


def _shared_name(name: str) -> str:
    """Return the "tp" of "tp:r0-3", or empty text."""
    return name.rpartition(":")[0]


def find_families(index: MemberIndex) -> Array:
    """Number each communicator's family, by its name, its size and the stride of its ranks."""
    n_comms, rank = len(index.comm_name), np.array(index.world_rank, np.int64)[index.worker]
    lowest = groups.group_min(rank, index.comm, n_comms)
    stride = np.zeros(n_comms, np.int64)
    np.gcd.at(stride, index.comm, rank - lowest[index.comm])
    n_seen = Counter[tuple[object, ...]]()
    numbers: dict[tuple[object, ...], int] = {}
    family = []
    for name, size, step, first in zip(
        index.comm_name, index.comm_size, stride.tolist(), lowest.tolist(), strict=True
    ):
        # A second communicator of the same ranks serves another purpose.
        key = _shared_name(name), size, 0 if _shared_name(name) else step
        n_seen[(*key, first)] += 1
        family.append(numbers.setdefault((*key, n_seen[(*key, first)]), len(numbers)))
    return np.array(family, np.int64)


class Neighbours:
    """Finds a pipeline's stages, from who sends to whom."""

    def __init__(self, index: MemberIndex) -> None:
        self._index, self._sends = index, GroupTable(["member", "peer"], n=groups.group_sum)

    def summarise(self, window: Window) -> Columns:
        """Count the sends that were launched alone. Ranks that only swap data have none."""
        ops, rows = window.ops, np.flatnonzero(window.pattern == Pattern.PAIR)
        is_alone = (ops.position[rows] == 0) & (np.pad(ops.position, (0, 1))[rows + 1] == 0)
        rows = rows[is_alone & window.shapes.is_send[ops.shape[rows]]]
        return self._sends.reduce(
            {"member": ops.member[rows], "peer": ops.peer[rows], "n": np.ones(len(rows), np.int64)}
        )

    def add(self, summary: Columns) -> None:
        self._sends.add(summary)

    def stages(self) -> Array:
        """Return each worker's stage, or -1 if it is in no pipeline. Stages follow rank order.

        Workers that send to each other often are linked into chains. Those are pipelines if no
        worker has more than two neighbours, and the longest chains hold at least half of the
        workers.
        """
        index, sends = self._index, self._sends.rows()
        n_workers, none = index.n_workers, np.full(index.n_workers, -1)
        enough = max(_MIN_MESSAGES, _MIN_NEIGHBOUR_SHARE * sends["n"].max(initial=0))
        sends = rows_of(sends, sends["n"] >= enough)
        receiver = index.member_at(index.comm[sends["member"]], sends["peer"])
        ends = index.worker[np.stack([sends["member"], receiver])[:, receiver >= 0]]
        ends = np.unique(ends[:, ends[0] != ends[1]], axis=1)
        if ends.size == 0:
            return none
        links = np.unique(np.sort(ends, axis=0), axis=1)
        chain = groups.components(n_workers, links.ravel(), np.tile(np.arange(links.shape[1]), 2))
        length, degree = np.bincount(chain)[chain], np.bincount(links.ravel(), None, n_workers)
        # A ring that runs one way passes data round, and has no first stage.
        is_one_way_ring = (degree == 2).all() and ends.shape[1] == links.shape[1]
        is_whole = length == length.max()
        if degree.max() > 2 or is_one_way_ring or 2 * is_whole.sum() < n_workers:
            return none
        return self._with_broken_chains(np.where(is_whole, groups.ordinals(chain), UNKNOWN))

    def guessed_stages(self) -> Array:
        """Return the stages as `stages` does, when the other ends of the sends were not recorded.

        A rank's place in a communicator gives its stage, if that is the only one on which it sends.
        Its neighbours lie a fixed distance away. In a communicator of all ranks, a distance of 1
        does not show where one pipeline ends and the next begins.
        """
        index, sends = self._index, self._sends.rows()
        enough = max(_MIN_MESSAGES, _MIN_NEIGHBOUR_SHARE * sends["n"].max(initial=0))
        member, peer = (sends[name][sends["n"] >= enough] for name in ("member", "peer"))
        worker, rank = index.worker[member], index.rank[member]

        def only_value(values: Array) -> Array:
            lowest = groups.group_min(values, worker, index.n_workers)
            return np.where(lowest == groups.group_max(values, worker, index.n_workers), lowest, -1)

        member, distance = only_value(member), only_value(np.abs(peer - rank))
        is_known = (member >= 0) & (distance > 0)
        is_known &= (distance > 1) | (index.n_ranks[member] < max(index.comm_size))
        stage = index.rank[member] // distance.clip(1)
        return stage if is_known.all() else np.full(index.n_workers, -1)

    def _with_broken_chains(self, stage: Array) -> Array:
        """Give a stage to the workers whose chain is too short, because it lacks a rank.

        Such a worker takes the stage of a communicator of its own whose placed workers are all in
        one stage, such as its data-parallel group.
        """
        index = self._index
        of_member = stage[index.worker]
        lowest, highest = (f(of_member, index.comm) for f in (groups.group_min, groups.group_max))
        of_comm = np.where(lowest == highest, lowest, -1)
        beside = groups.group_max(of_comm[index.comm], index.worker, index.n_workers).clip(-1)
        return np.where(stage == UNKNOWN, beside, stage)


def only_if_pipelined(stage: Array, n_calls: Array) -> Array:
    """Drop stages that come from a few sends among collectives, as when weights are scattered.

    `n_calls` has a row for each member, and a column for each `Use`.
    """
    n_messages = n_calls[:, Use.SEND_RECV]
    n_large = n_calls[:, Use.ALL_REDUCE : Use.REDUCE_SCATTER + 1].sum(axis=1)
    is_pipelined = (n_messages > 0) & (n_large <= _MAX_COLLECTIVES_PER_MESSAGE * n_messages)
    return stage if is_pipelined.any() else np.full_like(stage, -1)


def _roles(
    n_calls: Array, n_bytes: Array, is_dimension: Array, has_stages: bool
) -> list[str | None]:
    """Name each family's role, or give None where the calls do not make it clear.

    `n_calls` and `n_bytes` have a row for each family, with the totals of its mean member, and a
    column for each `Use`. Only the families that `is_dimension` marks can get a role.
    """
    roles: list[str | None] = [None] * len(n_calls)
    reducing = []
    for family in np.flatnonzero(is_dimension & (n_calls[:, Use.TINY + 1 :].sum(axis=1) > 0)):
        calls, share = n_calls[family], n_bytes[family] / max(n_bytes[family].sum(), 1)
        if share[Use.SEND_RECV] > _MIN_ROLE_SHARE:
            roles[family] = "pp" if has_stages else None
        elif share[Use.ALL_TO_ALL] > _MIN_ROLE_SHARE:
            roles[family] = "ep"
        elif calls[Use.ALL_GATHER] >= _MIN_FSDP_GATHERS * calls[Use.REDUCE_SCATTER] > 0:
            roles[family] = "fsdp"
        elif n_reductions := calls[Use.ALL_REDUCE] + calls[Use.REDUCE_SCATTER]:
            reducing.append((n_reductions, family))
    # Gradients are reduced less often than the activations of tensor parallelism.
    reducing.sort()
    if reducing and "fsdp" in roles:
        # FSDP's ReduceScatters stand for the layers.
        n_layers = n_calls[roles.index("fsdp"), Use.REDUCE_SCATTER]
        roles[reducing[-1][1]] = (
            "tp" if reducing[-1][0] >= _MIN_TP_CALLS_PER_LAYER * n_layers else "dp"
        )
    elif len(reducing) == 1:
        roles[reducing[0][1]] = "dp"
    elif reducing and reducing[-1][0] >= _MIN_TP_TO_DP_CALLS * reducing[-2][0]:
        roles[reducing[-1][1]], roles[reducing[-2][1]] = "tp", "dp"
    return roles


def describe_job(
    index: MemberIndex, family: Array, stage: Array, n_calls: Array, n_bytes: Array
) -> JobShape:
    """Describe a job. The last two have a row for each member, and a column for each `Use`."""
    of_member, n_families = family[index.comm], groups.n_groups(family)
    n_members = groups.group_count(of_member, n_families)
    calls, sizes = (
        np.stack([np.bincount(of_member, column, n_families) for column in table.T], axis=1)
        / n_members.clip(1)[:, None]
        for table in (n_calls, n_bytes)
    )
    n_stages = groups.n_groups(stage)
    is_dimension = n_members > _MIN_DIMENSION_SHARE * index.n_workers
    # In a pipeline, a family that spans the whole job reduces only statistics, such as a norm.
    size = groups.group_max(np.array(index.comm_size), family)
    reduces = calls[:, Use.ALL_REDUCE] + calls[:, Use.REDUCE_SCATTER] > 0
    if n_stages > 1 and (is_dimension & reduces & (size < index.n_workers)).any():
        is_dimension &= (size < index.n_workers) | (calls[:, Use.SEND_RECV] > 0)
    roles = _roles(calls, sizes, is_dimension, n_stages > 1)
    families, n_uses = [], Counter[str]()
    for number, role in enumerate(roles):
        comms = np.flatnonzero(family == number).tolist()
        names = [index.comm_name[comm] for comm in comms]
        name = _shared_name(names[0]) or role or names[0]
        n_uses[name] += 1
        name += f"#{n_uses[name]}" if n_uses[name] > 1 else ""
        families.append(Family(name, role, len(comms), index.comm_size[comms[0]], names))
    degrees = {each.role: each.n_ranks for each in families}
    if "pp" in degrees:
        degrees["pp"] = n_stages
    grid = {role: degrees[role] for role in _GRID_ORDER if role in degrees}
    # Experts either take a part of the ranks for themselves, or are spread over the replicas.
    is_whole = index.n_workers in (
        math.prod(grid.values()),
        math.prod(grid.values()) * degrees.get("ep", 1),
    )
    if "ep" in degrees:
        grid["ep"] = degrees["ep"]
    return JobShape(index.n_workers, len(set(index.host)), grid if is_whole else {}, families)
