"""Compares two traces, or two periods of one."""

import os
import re
from collections.abc import Mapping
from functools import partial

from nccl_base.errors import Error
from nccl_base.units import format_ns
from nccl_base.wall_clock import format_wall_clock
from nccl_prof.analysis.comparison import Comparison, Medians, Side, compare
from nccl_prof.analysis.filters import LAST_STEP, Filters
from nccl_prof.analysis.step_comparison import step_medians
from nccl_prof.analysis.steps.accounting import StepAccounting
from nccl_prof.diagnosis.hang.hangs import find_hangs
from nccl_prof.reader.workspace import OnProgress
from nccl_prof.trace import Trace, open_stretch


def _share(value: str | float) -> float:
    """Parse a share. Text is in percent, with or without the sign. A number is a fraction."""
    text = f"{value:.15f}" if isinstance(value, float) else str(value)
    match = re.fullmatch(r"\s*\+?(\d{1,6}\.?\d*|\.\d+)\s*%?\s*", text)
    if match is None:
        raise Error(f"{value!r} is not a share. Write it as 10%.")
    return float(match[1]) / (100 if isinstance(value, str) else 1)


def _halves(split: str | float | None, split_step: int | None) -> tuple[Filters, Filters]:
    """Return the filters for the periods before and after a point of one trace."""
    if split is not None and split_step is None:
        return {"until": split}, {"since": split}
    if split_step is None or split is not None:
        raise Error("give two traces to compare, or one trace and either --split or --split-step.")
    if split_step < 1:
        raise Error(f"no step comes before step {split_step}. Give --split-step 1 or more.")
    return {"step": f"0-{split_step - 1}"}, {"step": f"{split_step}-{LAST_STEP}"}


def _side(trace: Trace, filters: Filters) -> Side:
    """Read a trace, and return the medians of the operations and steps that the filters choose."""
    only = trace._filter(filters)
    medians, steps = Medians(only), StepAccounting(trace._reading.index, only)
    facts = trace._reading.read(medians, steps)
    return Side(facts, medians.result(), step_medians(steps.result()))


def diff(
    before: str | os.PathLike[str],
    after: str | os.PathLike[str] | None = None,
    *,
    fail_over: str | float | None = None,
    names: Mapping[str, str] | None = None,
    since: str | float | None = None,
    until: str | float | None = None,
    last: str | float | None = None,
    split: str | float | None = None,
    split_step: int | None = None,
    memory_limit: str | int | None = None,
    cache: bool = True,
    on_progress: OnProgress | None = None,
) -> Comparison:
    """Compare two traces by step, operation, size and channel, allowing for noise.

    `names` renames communicators of `before`, to match those of `after`. `since`, `until` and
    `last` choose the same stretch of each run. Each trace may take `memory_limit`.
    Without `after`, this compares the periods of one trace before and from `split`, which is a
    time, or `split_step`. With `fail_over`, such as "10%", the result's `passed` is false if
    anything is slower by more than that. `cache` has no effect.
    """
    max_slowdown = None if fail_over is None else _share(fail_over)
    stretch: Filters = {"since": since, "until": until}
    opened = partial(open_stretch, last=last, memory_limit=memory_limit, on_progress=on_progress)
    if after is None:
        halves = _halves(split, split_step)
        # Steps are counted from the start, so all of the trace must be read.
        with opened(before, None, None, names=names) as trace:
            old, new = (_side(trace, stretch | half) for half in halves)
            if not (old.medians and new.medians):
                span = format_ns(trace.overview.duration_ns)
                began = format_wall_clock(old.facts.unix_ns(0))
                raise Error(
                    "one side of the split has no timed operation. "
                    f"The run began at {began}, and lasted {span}."
                )
    elif (split, split_step) != (None, None):
        raise Error("--split and --split-step compare two periods of one trace. Give only one.")
    else:
        with opened(before, since, until, names=names) as trace:
            old = _side(trace, stretch)
        with opened(after, since, until) as trace:
            new = _side(trace, stretch)
    return compare(old, new, max_slowdown, ends_hung=bool(find_hangs(new.facts, None)))
