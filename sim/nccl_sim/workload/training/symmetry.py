"""Chooses the ranks that stand in for a job that is too large to simulate whole.

A model's data-parallel replicas all do the same. They are taken in *slices*, which are whole
replicas that fill whole nodes and whole leaf switches in every pipeline stage. So no link is shared
between two slices, and a slice's links carry the same traffic whether or not the others run. A
collective across slices takes the time that it would for all its ranks, but waits only for those
that run.
"""

import math
from collections.abc import Sequence

import numpy as np

from nccl_sim.model.links import Links
from nccl_sim.workload.definition import FaultKind
from nccl_sim.workload.faults import PlannedFault
from nccl_sim.workload.training.config import Training

# A step with this many calls and kernels takes about a second to simulate. A larger job runs as
# many slices as fit in this number, and at least one.
_CALLS_WORTH_SIMULATING = 1_000_000
# The outcome of these depends on every rank of the job.
_KINDS_THAT_NEED_ALL_RANKS = (FaultKind.IMBALANCE, FaultKind.HANG, FaultKind.DATA_QUALITY)


def _ranks_that_differ(fault: PlannedFault, links: Links) -> Sequence[int]:
    """Return the ranks that a fault makes different from those of the other replicas."""
    if fault.links:
        return np.flatnonzero(np.isin(links.nic, fault.links)).tolist()
    return () if fault.kind is FaultKind.SLOW_STAGE else fault.ranks or ()


def stand_in_ranks(
    model: Training, n_calls: int, ranks_on_links: int, links: Links, faults: Sequence[PlannedFault]
) -> tuple[int, ...] | None:
    """Return the world ranks to simulate, or None for all of them.

    `n_calls` counts the whole job's calls in a step. `ranks_on_links` is the number of consecutive
    ranks that may share a link: those of a node, or of a leaf switch.
    """
    stage_size = model.tp * model.n_replicas
    slice_size = math.lcm(ranks_on_links, model.tp * model.ep)  # A slice's ranks in one stage.
    # A slice must either divide the ranks that shard one model, or hold a whole number of such
    # sets.
    if (model.tp * model.fsdp) % slice_size:
        slice_size = math.lcm(slice_size, model.tp * model.fsdp)
    if stage_size % slice_size or any(fault.kind in _KINDS_THAT_NEED_ALL_RANKS for fault in faults):
        return None
    n_slices = stage_size // slice_size
    chosen = set(range(min(max(_CALLS_WORTH_SIMULATING * n_slices // n_calls, 1), n_slices)))
    # A slice in which a fault happens cannot be stood in for, so it runs too.
    for fault in faults:
        chosen.update(rank % stage_size // slice_size for rank in _ranks_that_differ(fault, links))
    if len(chosen) == n_slices:
        return None
    slice_of_rank = np.arange(stage_size * model.pp) % stage_size // slice_size
    return tuple(np.flatnonzero(np.isin(slice_of_rank, list(chosen))).tolist())
