"""Collects a straggler's delays, so that a simulation can run the job without them."""

import numpy as np

from nccl_base.errors import Error
from nccl_prof.analysis.steps.accounting import StepAccounting
from nccl_prof.analysis.steps.excerpt import ExcerptKeeper
from nccl_prof.diagnosis.slowdown.compute_times import ComputeTimes
from nccl_prof.diagnosis.slowdown.peers import compare_with_peers
from nccl_prof.reader.columns import Columns
from nccl_prof.reading import Reading


def delays_of(reading: Reading, workers: list[int]) -> Columns:
    """Return how much longer than its peers each of these workers took before each operation.

    A *worker* is a rank of the job. Only the steps count in which its total excess is large enough
    to be a fault. The result has a row for each kernel of those steps: its first operation, the
    delay, and the host's part of that delay. Raises an Error if there is no such step.
    """
    accounting = StepAccounting(reading.index, keeper=ExcerptKeeper(keeps_all=True))
    reading.read(accounting)
    account = accounting.result()
    if (compared := compare_with_peers(account)) is not None:
        compute = ComputeTimes(account, compared)
        # A cell is one worker's part of one step.
        kernels, cell = account.excerpt.kernels, account.excerpt.cell
        is_late = compute.by_cell(compute.excess_ns)[cell] > compared.least_ns[kernels.worker]
        rows = np.flatnonzero(is_late & np.isin(kernels.worker, workers))
        if len(rows):
            delay_ns = compute.excess_ns[rows].clip(0)
            return {
                "op": kernels.op[rows],
                "delay_to_remove_ns": delay_ns,
                "host_delay_to_remove_ns": compute.host_excess_ns[rows].clip(0, delay_ns),
            }
    raise Error("that rank causes no delay itself. `nccl-prof diagnose` names any rank that does.")
