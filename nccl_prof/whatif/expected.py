"""Predicts how long a job's transfers should take on a machine, which is a model of a cluster."""

import math
import os

from nccl_base.operations import Op
from nccl_prof.analysis.steps.summary import ExpectedTime, Transfer
from nccl_sim.model.machine import load_machine


def expected_times(machine: str | os.PathLike[str]) -> ExpectedTime:
    """Return a function that gives a transfer's time in ns, or 0 if the model cannot run it."""
    loaded = load_machine(os.fspath(machine))

    def expected_ns(transfer: Transfer) -> float:
        op = Op.ALL_TO_ALL if transfer.func == "AlltoAll" else Op(transfer.func)
        n_hosts, n_ranks = transfer.n_hosts, transfer.n_ranks
        if op == Op.SEND_RECV:  # A message joins two ranks, however large their communicator is.
            n_hosts, n_ranks = min(n_hosts, 2), 2
        per_host = math.ceil(n_ranks / n_hosts)
        costs = loaded.cost(op, n_hosts, per_host, [transfer.bytes], channels=0)
        return 0 if costs is None else float(costs.duration_ns[0])

    return expected_ns
