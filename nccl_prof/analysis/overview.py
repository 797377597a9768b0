"""Counts what a trace holds, and writes notes on what it lacks.

A *worker* is one rank of the job, and a *member* is one worker in one communicator. A *run* is one
execution of a job. A trace's folder may hold several.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from nccl_base.display import displayable
from nccl_base.units import counted, format_bytes, format_ns, named_ranks
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.totals import Untimed
from nccl_prof.importers.registry import capabilities_of
from nccl_prof.reader import groups
from nccl_prof.reader.metadata import LossRow
from nccl_prof.reader.tables import State, Suspicion

# These reasons for a loss are faults, unlike sampling or a pause. Each comes with its explanation.
LOSS_CAUSES = {
    "buffer_full": "the plugin's buffer was full. Raise NCCL_PROF_BUFFER, or record fewer events",
    "write_failed": "the disk refused them",
    "damaged": "they lie in damaged or missing parts of the trace",
    "unmatched": "NCCL gave them no known parent or start",
}
_GPU_LOSSES = {
    "gpu_overflow": "The GPU's metrics have gaps on {}, where samples found no room (times: {}). "
    "Raise NCCL_PROF_GPU_SAMPLES, NCCL_PROF_GPU_BUFFER or NCCL_PROF_GPU_INTERVAL_US.",
    "pc_dropped": "The GPU of {} dropped PC samples (at least {}). Give NCCL_PROF_PC_SAMPLING a "
    "longer interval.",
}
# At most this many notes are written on unfinished operations, and on the plugin's warnings.
_MAX_UNFINISHED = 4
_MAX_WARNINGS = 5
# This is enough to name the first few, however large a damaged communicator claims to be.
_MAX_MISSING_RANKS = 100_000
_WHY_UNTIMED = {
    Untimed.NO_PROGRESS: "NCCL reported no progress",
    Untimed.SEND_TO_SELF: "a send to self has no channel",
    Untimed.COPY_ENGINE: "they ran on the copy engine",
    Untimed.NO_KERNEL_CHANNELS: "with no kernel channels, only work that crosses the network can "
    "be timed",
}
_SOURCES = {
    "replay": " Replayed from a tape of {}.",
    "simulation": " Simulated.",
    "live-cpu": " Run live on a CPU, which stands in for the GPU and its clock.",
    "live-gpu": " Run live on a GPU, without NCCL.",
}
_SUSPICIONS = {
    Suspicion.SHIFT: "NCCL reported times that belong to earlier work (2.26 to 2.30 are "
    "known to, after an all-to-all)",
    Suspicion.OVERRUN: "NCCL's poller fell over 64 operations behind, and reported later "
    "ones' times",
    Suspicion.INVALID: "they end before they start, or are no time at all",
}


@displayable
@dataclass(frozen=True)
class Note:
    kind: str
    message: str


@displayable
@dataclass(frozen=True)
class Overview:
    n_ranks: int
    n_comms: int
    n_ops: int
    n_lost: int
    first_call_ns: int | None
    last_call_ns: int | None
    duration_ns: int
    source: str
    nccl_version: str | None
    notes: list[Note]


def headline(overview: Overview) -> str:
    """Return the line that opens a report: the trace's size, its losses and its origin."""
    kinds = {note.kind for note in overview.notes}
    lost = "" if "source" in kinds else ", none lost"  # Another tool does not say.
    if overview.n_lost or kinds & {"damaged", "truncated"}:
        lost = f", {overview.n_lost:,} lost" if overview.n_lost else ", some unreadable"
    release = f"NCCL {overview.nccl_version}" if overview.nccl_version else "NCCL"
    source = _SOURCES.get(overview.source, " {}." if overview.nccl_version else "").format(release)
    if (log := capabilities_of(overview.source, has_channels=True)) is not None:
        source = f" {log.origin}"
    return (
        f"{counted(overview.n_ranks, 'rank')}, {counted(overview.n_comms, 'communicator')}, "
        f"{counted(overview.n_ops, 'operation')} in {format_ns(overview.duration_ns)}{lost}."
        + source
    )


def overview(facts: TraceFacts) -> Overview:
    metadata, totals = facts.metadata, facts.totals
    checks = (
        _source,
        _runs,
        _coverage,
        _missing_ranks,
        _losses,
        _damage,
        _endings,
        _unfinished,
        _aborted,
        _hurried,
        _suspects,
        _untimed,
        _graph_overhead,
    )
    has_calls = totals.first_call_ns <= totals.last_call_ns
    versions = {process.nccl_version for process in metadata.processes}
    return Overview(
        n_ranks=len({member.worker for member in metadata.members}),
        n_comms=len(metadata.comms),
        n_ops=totals.n_ops,
        n_lost=sum(loss.count for loss in metadata.losses if loss.reason in LOSS_CAUSES),
        first_call_ns=totals.first_call_ns if has_calls else None,
        last_call_ns=totals.last_call_ns if has_calls else None,
        duration_ns=metadata.last_seen_ns,
        source=facts.index.source,
        nccl_version=", ".join(sorted(filter(None, versions))) or None,
        notes=[note for check in checks for note in check(facts)],
    )


def _source(facts: TraceFacts) -> Iterator[Note]:
    return (Note("source", message) for message in facts.source_notes)


def _runs(facts: TraceFacts) -> Iterator[Note]:
    runs = facts.metadata.runs
    if len(runs) > 1:
        run = next(run for run in runs if run.is_open)
        when = datetime.fromtimestamp(max(run.started_unix_ns, 0) / 1e9, timezone.utc)
        yield Note(
            "several_runs",
            f"This folder holds {len(runs)} runs. This is run {run.run} alone, which began at "
            f"{when:%Y-%m-%d %H:%M:%S} UTC. Choose another with --run.",
        )


def _losses_by_reason(facts: TraceFacts) -> list[tuple[str, list[LossRow]]]:
    by_reason = defaultdict(list)
    for loss in facts.metadata.losses:
        by_reason[loss.reason].append(loss)
    return sorted(by_reason.items())


def _unread(facts: TraceFacts, reason: str) -> list[str]:
    return [file.path for file in facts.metadata.unread_files if file.reason == reason]


def _coverage(facts: TraceFacts) -> Iterator[Note]:
    """Yield notes on what was left out on purpose, as by sampling, a pause or the disk cap."""
    for reason, losses in _losses_by_reason(facts):
        processes = [facts.metadata.process_of(loss.worker) for loss in losses]
        ops = counted(sum(loss.count for loss in losses), "operation")
        since = format_ns(max(process.from_ns or 0 for process in processes))
        sample = max(process.sample for process in processes)
        min_bytes = max(process.min_bytes for process in processes)
        message = {
            "not_read": f"This covers only the end, from {since} on. Not read: {ops} before that.",
            "evicted": f"The disk cap (NCCL_PROF_MAX_DISK) evicted the oldest {ops}. "
            f"The trace is whole from {since} on.",
            "sampled": f"Sampling kept 1 in {sample}, and left out {ops}.",
            "min_bytes": f"The minimum size of {format_bytes(min_bytes)} left out {ops}.",
            "paused": f"Recording was paused for {ops}.",
            "not_logged": f"Gaps in the log's numbers show that it left out at least {ops}.",
        }.get(reason)
        if reason == "not_read" and facts.metadata.skips_middle:
            message = f"This covers only the chosen stretch and the very end. Not read: {ops}."
        if message:
            yield Note(reason, message)
    if n_left_out := len(_unread(facts, "not_read")):
        yield Note("not_read", f"This leaves out {counted(n_left_out, 'process', 'processes')}.")


def _missing_ranks(facts: TraceFacts) -> Iterator[Note]:
    metadata, seen = facts.metadata, defaultdict(set)
    for member in metadata.members:
        seen[member.comm].add(member.rank)
    incomplete = [comm for comm in metadata.comms if len(seen[comm.comm]) < comm.n_ranks]
    if not incomplete or _unread(facts, "not_read"):
        return
    first, recorded = incomplete[0], seen[incomplete[0].comm]
    missing = set(range(min(first.n_ranks, len(recorded) + _MAX_MISSING_RANKS))) - recorded
    if (roster := metadata.rosters.get(first.comm)) is not None:
        missing = {roster[rank] for rank in missing if rank < len(roster)}
    others = f" Ranks of {len(incomplete) - 1:,} more are missing." if len(incomplete) > 1 else ""
    settings = "" if facts.log else "every host got the plugin's variables, and that "
    yield Note(
        "missing_ranks",
        f"Nothing was recorded for {named_ranks(list(missing))} of "
        f'"{first.name}".{others} Check that {settings}all files are in the folder opened.',
    )


def _losses(facts: TraceFacts) -> Iterator[Note]:
    for reason, losses in _losses_by_reason(facts):
        ranks = named_ranks(facts.index.ranks(loss.worker for loss in losses))
        counts = {
            "operation": sum(loss.count for loss in losses),
            "channel": sum(loss.channels for loss in losses),
            "other record": sum(loss.other_records for loss in losses),
        }
        if reason in _GPU_LOSSES:
            yield Note(reason, _GPU_LOSSES[reason].format(ranks, f"{counts['other record']:,}"))
        elif reason in LOSS_CAUSES:
            lost = ", ".join(counted(count, noun) for noun, count in counts.items() if count)
            yield Note(reason, f"Lost on {ranks}: {lost}; {LOSS_CAUSES[reason]}.")


def _damage(facts: TraceFacts) -> Iterator[Note]:
    """Yield notes on damaged or unreadable files, and pass on the plugin's own warnings."""
    processes = facts.metadata.processes
    damaged = {process.process for process in processes if process.damaged_bytes or process.gaps}
    if ranks := [each.world_rank for each in facts.metadata.workers if each.process in damaged]:
        n_bytes = sum(process.damaged_bytes for process in processes)
        skipped = f"; {format_bytes(n_bytes)} were skipped" if n_bytes else ""
        yield Note(
            "damaged",
            f"Parts of the files of {named_ranks(ranks)} are damaged or missing{skipped}. "
            "What is lost at the very end of a file cannot be counted.",
        )
    if paths := _unread(facts, "unreadable"):
        more = f", nor in {counted(len(paths) - 1, 'other file')}" if len(paths) > 1 else ""
        yield Note("damaged", f"Nothing could be read in {min(paths)}{more}.")
    texts = {process.warnings for process in processes if process.warnings}
    warnings = sorted({line for text in texts for line in text.strip("\n").split("\n")})
    # Eviction has a note of its own. The trace stores the plugin's warnings only as text.
    warnings = [warning for warning in warnings if "NCCL_PROF_MAX_DISK (" not in warning]
    for warning in warnings[:_MAX_WARNINGS]:
        yield Note("plugin_warning", warning if facts.log else f"The plugin warned: {warning}")


def _endings(facts: TraceFacts) -> Iterator[Note]:
    """Yield notes on the ranks whose files are cut off, or end with no clean exit."""
    metadata = facts.metadata
    still_open = {member.worker for member in metadata.members if member.closed_ns is None}
    closed = {member.worker for member in metadata.members} - still_open
    by_cut = defaultdict(list)
    for worker in range(facts.index.n_workers):
        process = metadata.process_of(worker)
        if process.cut_short or not (process.exited or process.damaged_bytes or worker in closed):
            by_cut[process.cut_short].append(worker)
    for is_cut, workers in sorted(by_cut.items()):
        ranks = named_ranks(facts.index.ranks(workers))
        if facts.log:
            yield Note("truncated", f"The log of {ranks} is cut off. What came before was read.")
            continue
        last_seen_ns = max(metadata.process_of(worker).last_seen_ns for worker in workers)
        how = "is cut off in mid-block" if is_cut else "has no clean end"
        yield Note(
            "truncated" if is_cut else "no_clean_end",
            f"The trace of {ranks} {how}: the job is still running, or was killed, or the "
            f"files were cut. Anything after {format_ns(last_seen_ns)} is missing.",
        )


def _unfinished(facts: TraceFacts) -> Iterator[Note]:
    """Yield notes on each member's oldest operation that was unfinished when the trace ended."""
    index, ops = facts.index, facts.activity.unfinished
    ops = ops.take(ops.state != State.ABORTED)
    oldest = ops.take(groups.run_starts(ops.member))
    workers = defaultdict(list)
    for member, state, shape in zip(oldest.member, oldest.state, oldest.shape, strict=True):
        func = facts.metadata.shapes.all[shape].func
        workers[index.comm[member], State(state), func].append(index.worker[member])
    found = sorted(workers, key=lambda key: (*key[:2], key[2] is None, key[2]))
    for comm, state, func in found[:_MAX_UNFINISHED]:
        what = f"was called and had not {'finished' if facts.log else 'started'}"
        if state == State.RUNNING:
            what = "had started and not finished"
        ranks = named_ranks(index.ranks(workers[comm, state, func]))
        yield Note(
            "unfinished", f'At the end, {func} on "{index.comm_name[comm]}" {what} on {ranks}.'
        )
    if len(found) > _MAX_UNFINISHED:
        yield Note("unfinished", "More was unfinished: query ops for state <> 'done'.")


def _aborted(facts: TraceFacts) -> Iterator[Note]:
    if counts := facts.totals.n_aborted_by_worker:
        yield Note(
            "aborted",
            f"On {named_ranks(facts.index.ranks(counts))}, a communicator was aborted or destroyed "
            f"before {counted(counts.total(), 'operation')} had finished.",
        )


def _hurried(facts: TraceFacts) -> Iterator[Note]:
    """Yield a note if the reader had to pass operations on early, to bound its memory."""
    if count := facts.metadata.n_hurried:
        yield Note(
            "backlog_full",
            f"To keep memory bounded, {counted(count, 'operation')} could not be held until they "
            "had finished on all ranks. Their states and waiting times may be incomplete.",
        )


def _suspects(facts: TraceFacts) -> Iterator[Note]:
    """Yield notes on the channel times that NCCL reported wrongly, and on those repaired."""
    totals = facts.totals
    for suspicion in (Suspicion.INVALID, Suspicion.OVERRUN, Suspicion.SHIFT):
        if count := totals.n_by_suspicion[suspicion]:
            yield Note(
                "suspect",
                f"{count:,} of {totals.n_channels:,} channel times are suspect: "
                f"{_SUSPICIONS[suspicion]}. "
                "They enter no statistic; an operation is timed from any other channels it has.",
            )
    if count := totals.n_by_suspicion[Suspicion.REPAIRED_SHIFT]:
        yield Note(
            "repaired",
            f"{count:,} of {totals.n_channels:,} channel times were repaired: NCCL gave them to a "
            "later operation, and the other channels show whose they are.",
        )
    if count := totals.n_suspect_ops:
        yield Note("suspect", f"That leaves {counted(count, 'operation')} with no trusted time.")


def _untimed(facts: TraceFacts) -> Iterator[Note]:
    for reason, why in _WHY_UNTIMED.items():
        if count := facts.totals.n_untimed[reason]:
            yield Note("untimed", f"Listed without a time: {counted(count, 'operation')}; {why}.")


def _graph_overhead(facts: TraceFacts) -> Iterator[Note]:
    """Warn if most operations are short graph replays, which kernel channels slow down."""
    n_short, n_ops = facts.totals.n_short_replays, facts.totals.n_ops
    if 2 * n_short > n_ops:
        yield Note(
            "graph_overhead",
            f"{n_short / n_ops:.0%} of the operations are short CUDA graph replays. To report "
            "their channels, NCCL runs a host function before each, which can slow such a job by "
            "tens of percent. For serving, set NCCL_PROF_EVENTS=-channels. Work inside a node is "
            "then counted but not timed.",
        )


def with_rounding_note(whole: Overview) -> Overview:
    """Add the note which says that a report's quantiles are not exact."""
    note = Note(
        "approximate_quantiles",
        "Quantiles of over a million times come from a histogram, and are within 0.4%. "
        "Counts, totals and maxima are exact.",
    )
    return replace(whole, notes=[*whole.notes, note])
