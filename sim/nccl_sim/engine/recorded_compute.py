"""Finds the compute in a recording's gaps, and gives it actions of its own, as a workload has.

A trace shows no compute, only the gaps between NCCL's kernels. The part of a gap before the call is
the host's. The part after the call is the GPU's, and is taken to be compute unless it is so short
that it may be only a launch.

Compute that overlaps a collective is longer than its gap, since it began when the compute before it
ended. That is when the collective started, unless the collective had to queue. In that case the
compute is *hidden*, and is taken to be as long as it usually is on that rank.

With no fault and the same transfers, the new actions take exactly the recorded time.

An *action* is a row of a program: one kernel on one rank. Its `host_ns` and `gpu_ns` are the two
parts of the gap before it, and its `sync` and `after_*` columns name the actions that it waits for.
"""

from dataclasses import dataclass, replace

import numpy as np

from nccl_sim.engine.editing import add_time, editable_copy
from nccl_sim.engine.groups import cumcount, factorize, group_max, group_median
from nccl_sim.engine.program import ACTION_DEFAULTS, NONE, Columns, Program
from nccl_sim.model.cost import Array

# A gap counts as compute only if it is longer than this. Real kernels that run back to back are up
# to 15 µs apart.
_MAX_QUEUED_GAP_NS = 20_000
# The kernel must also start more than this long after its call. On an idle GPU, a real kernel
# starts 30 to 90 µs after its call.
_MAX_LAUNCH_NS = 100_000
# These columns hold the parts of `host_ns` and `gpu_ns` that no fault may stretch.
_FIXED_COLUMNS = {"host_ns": "fixed_host_ns", "gpu_ns": "fixed_gpu_ns"}


@dataclass(frozen=True, eq=False)
class RecordedKernels:
    """Has a row for each of NCCL's kernels, sorted by rank and then by call."""

    call_ns: Array
    start_ns: Array
    step: Array  # NONE for a kernel that belongs to no step.
    follows_overlap: Array  # The compute before this kernel overlapped the previous NCCL kernel.


def _usual_ns(durations_ns: Array, is_known: Array, rank: Array, step: Array) -> Array:
    """Return each kernel's usual duration: the median over the steps in which it `is_known`.

    Kernels are compared if they have the same rank and the same position within their step.
    """
    position, _ = factorize(cumcount(step, rank), rank)
    usual_ns: Array = group_median(durations_ns[is_known], position[is_known], position.max() + 1)[
        position
    ]
    return usual_ns


def _overlapped_compute(
    kernels: RecordedKernels, actions: Columns, is_visible: Array
) -> tuple[Array, Array]:
    """Find the compute that overlapped a collective. `is_visible` marks the gaps that are compute.

    Returns, for each kernel, the earlier kernel whose compute its own follows, and the length of
    its own. The first is NONE where there is no overlap.
    """
    rank, step, call_ns = actions["rank"], kernels.step, kernels.call_ns
    # When each kernel had been called, and the kernels that it waits for had ended.
    ready_ns = kernels.start_ns - actions["gpu_ns"]
    opens_step = (np.diff(rank, prepend=NONE) != 0) | (np.diff(step, prepend=NONE) != 0)
    has_compute = is_visible | kernels.follows_overlap | opens_step
    # The latest earlier kernel that has compute before it.
    previous = np.roll(np.maximum.accumulate(np.arange(len(rank)) * has_compute), 1)
    overlaps = kernels.follows_overlap & ~opens_step & (kernels.start_ns[previous] <= ready_ns)
    is_hidden = overlaps & ~is_visible
    # When the compute before each kernel ended. For hidden compute, this is an upper bound so far.
    done_ns = np.where(is_visible, kernels.start_ns, ready_ns)

    def began_ns(rows: Array | slice = slice(None)) -> Array:
        """Return when the compute began: at the call, or when the compute before it ended."""
        times_ns: Array = np.maximum(call_ns[rows], done_ns[previous[rows]])
        return times_ns

    if len(hidden := np.flatnonzero(is_hidden)):
        is_known = overlaps & is_visible & ~is_hidden[previous]
        usual_ns = _usual_ns(done_ns - began_ns(), is_known, rank, step)
        # Each hidden compute begins where the one before it ends, so take them in that order.
        depth = cumcount((has_compute & ~is_hidden).cumsum()[hidden])
        by_depth = hidden[np.argsort(depth, kind="stable")]
        for rows in np.split(by_depth, np.bincount(depth).cumsum()[:-1]):
            done_ns[rows] = np.minimum(began_ns(rows) + usual_ns[rows], ready_ns[rows])
    return np.where(overlaps, previous, NONE), done_ns - began_ns()


def _stretchable_ns(times_ns: Array, rank: Array, step: Array) -> Array:
    """Return the part of each time that a fault may stretch.

    The first step's gaps also hold the end of the start-up, such as making connections. So they
    count only up to the longest gap of the rank's usual step.
    """
    first_step = step[step != NONE].min(initial=step.max())
    if not (is_later := step > first_step).any():
        return times_ns
    rank_step, first_row = factorize(step[is_later], rank[is_later])
    longest_ns = group_max(times_ns[is_later], rank_step)
    usual_ns = group_median(longest_ns, rank[is_later][first_row], rank.max() + 1)
    return np.where(step == first_step, np.minimum(times_ns, usual_ns[rank]), times_ns)


def _compute_action(kernel: Array) -> Array:
    """Return the row of the compute before each kernel. Compute and NCCL's kernels alternate."""
    return np.where(kernel == NONE, NONE, 2 * kernel)


def _nccl_action(kernel: Array) -> Array:
    """Return the row that each of NCCL's kernels has once the compute is put between them."""
    return np.where(kernel == NONE, NONE, 2 * kernel + 1)


def separate_compute(actions: Columns, kernels: RecordedKernels) -> Columns:
    """Put an action of compute before each of NCCL's. Where there was none, it takes no time.

    The result has extra columns: each action's `step`, and the times that no fault may stretch.
    `ready_to_run` takes them out again.
    """
    rank, step, gap_ns = actions["rank"], kernels.step, actions["gpu_ns"]
    is_visible = gap_ns > _MAX_QUEUED_GAP_NS
    is_visible &= kernels.start_ns - kernels.call_ns > _MAX_LAUNCH_NS
    previous, overlapped_ns = _overlapped_compute(kernels, actions, is_visible)
    overlaps = previous != NONE
    compute_ns = np.where(overlaps, overlapped_ns, gap_ns * is_visible)
    host_ns, gpu_ns = (_stretchable_ns(ns, rank, step) for ns in (actions["host_ns"], compute_ns))
    after_event, after_comm = map(_nccl_action, (actions["after_event"], actions["after_comm"]))
    # A kernel that waited for its compute did not wait for a collective on another stream.
    is_other_stream = actions["stream"][actions["after_event"]] != actions["stream"]
    both: dict[str, Array | int] = {"rank": rank, "step": step, "fixed_host_ns": 0}
    compute = both | {
        "sync": _nccl_action(actions["sync"]),
        "host_ns": host_ns,
        "fixed_host_ns": actions["host_ns"] - host_ns,
        "gpu_ns": gpu_ns,
        "fixed_gpu_ns": compute_ns - gpu_ns,
        "after_stream": np.where(overlaps, _compute_action(previous), after_comm),
        "after_event": np.where(overlaps, NONE, after_event),
    }
    nccl = both | {
        **{name: actions[name] for name in ("member", "first_task", "n_tasks", "stream", "flags")},
        "fixed_gpu_ns": gap_ns * ~is_visible,
        "after_stream": np.where(is_visible & is_other_stream, NONE, after_event),
        "after_comm": after_comm,
        "after_event": _compute_action(np.arange(len(rank))),
    }
    compute, nccl = ACTION_DEFAULTS | compute, ACTION_DEFAULTS | nccl
    separated = {name: np.empty(2 * len(rank), np.int64) for name in compute}
    for name, column in separated.items():
        column[0::2], column[1::2] = compute[name], nccl[name]
    return separated


def ready_to_run(program: Program) -> Program:
    """Add the fixed times to the others, and drop the columns that the scheduler does not know."""
    actions = editable_copy(program).actions
    for name, fixed in _FIXED_COLUMNS.items():
        rows = np.flatnonzero(actions[fixed])
        add_time(actions, name, rows, actions[fixed][rows])
    return replace(program, actions={name: actions[name] for name in ACTION_DEFAULTS})
