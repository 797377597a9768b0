"""Collects a straggler's delays, so that a simulation can run the job without them."""

import numpy as np

from nccl_base.errors import Error
from nccl_prof.analysis.steps.accounting import StepAccounting
from nccl_prof.analysis.steps.excerpt import ExcerptKeeper
from nccl_prof.diagnosis.slowdown.peers import compare_with_peers
from nccl_prof.diagnosis.slowdown.replay import Replay
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Columns
from nccl_prof.reading import Reading


def delays_of(reading: Reading, workers: list[int]) -> Columns:
    """Return how much longer than its peers each of these workers took before each operation."""
    accounting = StepAccounting(reading.index, keeper=ExcerptKeeper(keeps_all=True))
    reading.read(accounting)
    account = accounting.result()
    if (compared := compare_with_peers(account)) is not None:
        replay, kernels, cell = (
            Replay(account, compared),
            account.excerpt.kernels,
            account.excerpt.cell,
        )
        is_late = groups.group_sum(replay.excess_ns, cell)[cell] > compared.least_ns[kernels.worker]
        rows = np.flatnonzero(is_late & np.isin(kernels.worker, workers))
        if len(rows):
            delay_ns = replay.excess_ns[rows].clip(0)
            return {
                "op": kernels.op[rows],
                "delay_to_remove_ns": delay_ns,
                "host_delay_to_remove_ns": replay.host_excess_ns[rows].clip(0, delay_ns),
            }
    raise Error("that rank causes no delay itself. `nccl-prof diagnose` names any rank that does.")
