"""Makes a Machine from measurements, and reports how well it fits them.

A *machine* is the cost model's description of one cluster. The *loss* is what the fit minimizes.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nccl_base.display import displayable
from nccl_base.operations import Op
from nccl_sim.model.fit import MIN_SIGNIFICANT_BYTES, fit_parameters, relative_errors
from nccl_sim.model.machine import CalibratedRange, Machine
from nccl_sim.model.nccl_tests import Measurement

# NVLS needs an NVSwitch that can add, and Hopper's was the first. This matches the names of Hopper
# and Blackwell GPUs, except for the PCIe and NVL cards.
_MAY_HAVE_NVLS = re.compile(r"\bG?[HB]\d{2,3}\b(?!.*(PCIe|NVL\b))")
# The measurements overrule our guess about NVLS only if the opposite guess has less than this share
# of its loss.
_CLEARLY_BETTER_LOSS = 0.8
# One run of nccl-tests has about 30 sizes. Beyond this many measurements, the fit uses an even
# sample of them. The reported errors still cover them all.
_MAX_FITTED_ROWS = 3000


@displayable
@dataclass(frozen=True)
class FitError:
    """This says how far the model is from some measurements, as shares of the measured time."""

    op: str | None  # None for the total over all measurements, as are the next two.
    nodes: int | None
    gpus_per_node: int | None
    n_measurements: int
    median_error: float
    worst_error: float
    worst_bytes: int


def fit_machine(name: str, rows: Sequence[Measurement], gpu_names: Collection[str]) -> Machine:
    """Fit the model's parameters, and decide from the GPUs and the fit whether there is NVLS."""
    sample = rows[:: math.ceil(len(rows) / _MAX_FITTED_ROWS)]
    nvls = any(_MAY_HAVE_NVLS.search(gpu) for gpu in gpu_names)
    parameters, loss = fit_parameters(sample, nvls)
    if nvls or not gpu_names:  # Older GPUs certainly have no NVLS.
        other_parameters, other_loss = fit_parameters(sample, not nvls)
        if other_loss < _CLEARLY_BETTER_LOSS * loss:
            nvls, parameters = not nvls, other_parameters
    calibrated = {}
    for op in Op:
        if measured := [row for row in rows if row.op is op]:
            calibrated[op] = CalibratedRange(
                op=op,
                nodes=_min_and_max([row.nodes for row in measured]),
                gpus_per_node=_min_and_max([row.gpus_per_node for row in measured]),
                bytes=_min_and_max([row.bytes for row in measured]),
            )
    return Machine(name, nvls, parameters, calibrated)


def _min_and_max(values: list[int]) -> tuple[int, int]:
    return min(values), max(values)


def fit_errors(machine: Machine, rows: Sequence[Measurement]) -> tuple[FitError, list[FitError]]:
    """Return the model's overall error, and its error for each operation and shape of job."""
    groups: dict[Op, dict[tuple[int, int], list[Measurement]]]
    groups = {op: defaultdict(list) for op in Op}
    for row in rows:
        groups[row.op][row.nodes, row.gpus_per_node].append(row)
    errors = [
        replace(_fit_error(machine, group), op=op.value, nodes=nodes, gpus_per_node=gpus_per_node)
        for op, by_shape in groups.items()
        for (nodes, gpus_per_node), group in sorted(by_shape.items())
    ]
    return _fit_error(machine, rows), errors


def _fit_error(machine: Machine, rows: Sequence[Measurement]) -> FitError:
    """Summarize the errors, leaving out small sizes unless there are no others."""
    rows = [row for row in rows if row.bytes >= MIN_SIGNIFICANT_BYTES] or rows
    errors = np.abs(relative_errors(machine.parameters, machine.nvls, rows))
    return FitError(
        op=None,
        nodes=None,
        gpus_per_node=None,
        n_measurements=len(rows),
        median_error=float(np.median(errors)),
        worst_error=float(errors.max()),
        worst_bytes=rows[int(errors.argmax())].bytes,
    )
