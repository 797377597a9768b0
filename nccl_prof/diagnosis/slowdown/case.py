"""Holds what the findings about lost time are written from, and says when a fault began.

The *judged* steps are those in which the ranks were compared. They leave out the warm-up, and in a
long job they are only a sample. `rows` are indexes into the judged steps.

A fault's *onset* is when it began. A fault is *lasting* if it shows in every step of a run of
steps, and not only now and then.
"""

from dataclasses import dataclass, replace

import numpy as np

from nccl_base.wall_clock import format_wall_clock
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.diagnosis.findings import Finding
from nccl_prof.diagnosis.slowdown.peers import Comparison
from nccl_prof.diagnosis.slowdown.replay import Replay
from nccl_prof.reader.columns import Array

# This many steps on each side show the step's time before and after a change.
_STEPS_AROUND_ONSET = 50
# A fault that is missing from at most this many of the last steps has not ended.
_MAX_STEPS_MISSED = 2
# An intermittent fault can date from the start only if it shows in the first quarter of the steps.
_EARLY_STEPS_DIVISOR = 4


@dataclass(frozen=True)
class Onset:
    step: int
    time_ns: int
    is_from_start: bool  # The fault was probably there from the first step that was read.


@dataclass(frozen=True)
class Case:
    """Holds the results of the analyses that every finding about lost time draws on."""

    facts: TraceFacts
    account: Account
    compared: Comparison
    replay: Replay

    def onset(self, rows: Array) -> Onset:
        """Return when a fault began, given the judged steps that show it."""
        times, judged = self.account.all_times, self.compared.times.step
        # A fault that comes now and then need not show in the very first step.
        is_early = rows[0] <= len(judged) // _EARLY_STEPS_DIVISOR
        if len(rows) > 1 and rows[0] < np.diff(rows).max() and is_early:
            return Onset(int(times.number[0]), int(times.start_ns[0]), True)
        row = min(int(np.searchsorted(times.step, judged[rows[0]])), len(times) - 1)
        earliest = int(np.searchsorted(times.step, judged[max(rows[0] - 1, 0)], "right"))
        if earliest < row and len(rows) > 1 and rows[1] == rows[0] + 1:
            # The steps in between were not kept, so only their durations show which was the first.
            before_ns = np.median(times.duration_ns[:earliest][-_STEPS_AROUND_ONSET:])
            after_ns = np.median(times.duration_ns[row:][:_STEPS_AROUND_ONSET])
            is_longer = times.duration_ns[earliest:row] > (before_ns + after_ns) / 2
            # Cut where the fewest long steps lie before the cut, and the fewest short ones after.
            long_minus_short = np.append(0, np.where(is_longer, 1, -1).cumsum())
            row = earliest + int(long_minus_short.argmin())
        return Onset(int(times.number[row]), int(times.start_ns[row]), False)

    def when(self, onset: Onset, rows: Array, is_lasting: bool) -> str:
        """Return text such as "since 03:12:40 UTC (step 1,204)"."""
        has_steps = self.account.has_step_numbers(self.facts.metadata)
        start = format_wall_clock(self.facts.unix_ns(onset.time_ns))
        start += f" (step {onset.step:,})" if has_steps else ""
        if len(rows) == 1:
            return f"at {start}"
        if onset.is_from_start and not self.facts.metadata.lacks_beginning:
            start = "the start" if self.account.all_times.step[0] == 0 else start
        times = self.compared.times
        if not is_lasting or rows[-1] >= len(times) - 1 - _MAX_STEPS_MISSED:
            return f"since {start}"
        end_ns = int(times.start_ns[rows[-1]] + times.duration_ns[rows[-1]])
        end = format_wall_clock(self.facts.unix_ns(end_ns))
        end += f" (step {times.number[rows[-1]]:,})" if has_steps else ""
        return f"from {start} to {end}"

    def with_cost(self, finding: Finding, cost_ns: int, onset: Onset) -> Finding:
        """Add the cost and the onset. A fault from the start slows the warm-up too."""
        share = cost_ns / self.compared.total_ns
        n_judged = float(self.compared.weight.sum())
        if onset.is_from_start:
            cost_ns = round(cost_ns * (1 + self.compared.n_warm_up / n_judged))
        return replace(
            finding,
            cost_ns=cost_ns,
            cost_share=share,
            since_step=onset.step if self.account.has_step_numbers(self.facts.metadata) else None,
            evidence=finding.evidence | {"since_ns": onset.time_ns},
        )
