"""Counts, by reason, the records that a process saw and that the tables do not hold.

A *context* holds a process's records for one rank of one communicator. Context 0 holds those of the
process as a whole. A *segment* is a piece of a trace file that can be read alone. Old files are
*evicted* when the plugin deletes them to stay under its disk cap. The section "Counting" of
docs/internals/trace-format.md gives the rules.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

from nccl_prof.reader.streams import Context, Process

# The reasons that the plugin counts itself.
_COUNTED = ("buffer_full", "write_failed", "sampled", "min_bytes", "unmatched", "paused")
_UNITS = ("ops", "channels", "others")
# For each counter's key, this has its reason and its unit's index in `_UNITS`.
_COUNTERS = {
    f"{reason}_{unit}": (reason, index) for reason in _COUNTED for index, unit in enumerate(_UNITS)
}

# These losses leave holes at unknown places among the calls that were read.
DROPS = ("buffer_full", "write_failed", "damaged")

# For each reason, the number of operations, of channels and of other records.
Losses = dict[str, list[int]]


def _start_reason(process: Process) -> str:
    """Say why the records before the first segment that was read are missing."""
    if process.skipped_start:
        return "not_read"
    evicted = process.last.count("evicted_parts") or process.heartbeat.count("evicted_parts")
    return "evicted" if evicted else "damaged"


def _lost_nothing(context: Context) -> bool:
    """Tell quickly whether a context surely has no losses, as is true of nearly all."""
    totals = context.totals
    if any(totals.missing + totals.missing_before) or totals.orphan_channels or totals.stray_ends:
        return False
    return context.imported is None and not context.counters.nonzero(_COUNTERS)


def _losses_of(context: Context) -> Losses:
    """Add up the losses that the plugin counted, and the written records that were not read."""
    totals, n_recovered = context.totals, context.totals.recovered_calls
    losses: Losses = defaultdict(lambda: [0, 0, 0])
    for key in context.counters.nonzero(_COUNTERS):
        reason, unit = _COUNTERS[key]
        losses[reason][unit] = context.counters.count(key)
    if context.imported is not None:
        losses["not_logged"][0] = context.imported.n_not_logged
    at_start = _start_reason(context.process)
    later = "not_read" if context.process.skipped_middle else "damaged"
    for unit in (0, 1):
        before = max(totals.missing_before[unit], 0)
        losses[at_start][unit] += before
        losses[later][unit] += max(totals.missing[unit] - before, 0)
    # A channel whose operation is missing counts as lost too, under the first reason that lost
    # anything. A lost call is no loss if its operation's record was read, so it is taken off.
    causes = [r for r in (at_start, "damaged", "write_failed") if any(losses[r])]
    losses[causes[0] if causes else "unmatched"][1] += totals.orphan_channels
    for reason in causes:
        found = min(n_recovered, losses[reason][0])
        losses[reason][0] -= found
        n_recovered -= found
    if not causes and context.process.first.count("segment") == 0:
        losses["unmatched"][2] += totals.stray_ends
    return losses


def _losses_of_process(own: Context, gpu_losses: Mapping[str, int]) -> Losses:
    """Count the losses of context 0, which stands for the whole process.

    Its counters also include those of closed contexts. A closed context that was read reports its
    own losses, so these are taken off again.
    """
    losses = _losses_of(own)
    at_start = _start_reason(own.process)
    unread = [own.counters.count(f"written_{unit}") for unit in _UNITS[:2]]
    for context in own.process.contexts:
        if context.totals.counters_segment < own.totals.counters_segment:
            for key in context.counters.nonzero(_COUNTERS):
                reason, unit = _COUNTERS[key]
                losses[reason][unit] -= context.counters.count(key)
            # The context's last counters may be older than its last records.
            for index in (0, 1):
                unread[index] -= context.totals.n_read[index] + context.totals.missing[index]
    losses[at_start][:2] = losses["damaged"][:2] = 0, 0
    losses[at_start][:2] = unread
    for reason, count in gpu_losses.items():
        losses[reason][2] = count
    return losses


def find_losses(
    process: Process, members: Container[int], gpu_losses: Mapping[str, int]
) -> Iterator[tuple[Context, str, list[int]]]:
    """Yield each context's losses by reason. `members` are the numbers of those that have rows."""
    for context in process.contexts:
        if context.number in members and _lost_nothing(context):
            continue
        if context.number == 0:
            losses = _losses_of_process(context, gpu_losses)
        else:
            losses = _losses_of(context)
            if context.number not in members:
                losses["unmatched"][0] += context.totals.n_held[0]
                losses["unmatched"][1] += context.totals.n_held[1]
        for reason, counts in losses.items():
            if max(counts) > 0:
                yield context, reason, [max(count, 0) for count in counts]
