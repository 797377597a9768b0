"""Moves a PyTorch profiler trace's events onto our timeline, for `export --merge`.

Here a *profile* is PyTorch's trace of one rank. It is first placed by the wall clock, and then more
exactly, by matching its NCCL kernels with the operations in our trace.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np

from nccl_base.errors import Error
from nccl_prof.importers import kineto, values
from nccl_prof.importers.logs import each_log, log_files
from nccl_prof.importers.outcomes import Outcome, reading_notes
from nccl_prof.importers.problems import UnreadableError
from nccl_prof.reader.columns import Array
from nccl_prof.sql.database import Database

# The wall clock gives a first estimate of where a profile belongs. It may be wrong by this much.
_MAX_CLOCK_ERROR_NS = 200_000_000
# Two times, or two offsets, count as equal if they are this close.
_TOLERANCE_NS = 20_000
# Two durations may also differ by one part in this many.
_DURATION_TOLERANCE_DIVISOR = 50
# Each kernel that votes is compared with every operation, so only a sample of them vote.
_MAX_VOTING_KERNELS = 200
# An offset needs this many votes, and at least half as many as there are voting kernels.
_MIN_VOTES = 3
# In a regular job, an offset that is whole steps too early or late gets nearly as many votes.
_NEAR_TIE_SHARE = 0.9
# Merged processes get ids from here on, above those of the ranks.
_FIRST_PID = 10_000_000
_PIDS_PER_FILE = 100


@dataclass(frozen=True)
class Merge:
    """One rank's profile, and the shift that puts its times on our timeline."""

    file: Path
    name: PurePath  # The profile's own name, which differs from `file` inside an archive.
    rank: int
    shift_ns: int

    def events(self, number: int, sort_index: int) -> Iterator[str]:
        """Yield the shifted events as lines of JSON, each with a comma in front.

        `number` counts the merged profiles, and keeps their process ids and flow ids apart.
        The profile's processes are sorted directly after `sort_index`.
        """
        pids: dict[str, int] = {}
        for log in (log for log in each_log(self.file) if log.name == self.name):
            for event in kineto.events_of(log.stream, {}):
                order = pids.setdefault(str(event.get("pid")), len(pids)) % _PIDS_PER_FILE
                event["pid"] = _FIRST_PID + number * _PIDS_PER_FILE + order
                if (time_ns := values.scaled(event.get("ts"), 1000)) is not None:
                    event["ts"] = (time_ns + self.shift_ns) / 1000
                if (flow_id := values.integer(event.get("id"))) is not None:
                    event["id"] = ((number + 1) << 32) + flow_id % 2**32
                args = values.mapping(event.get("args"))
                if event.get("name") == "process_name":
                    args["name"] = f"rank {self.rank}: {args.get('name')}"
                elif event.get("name") == "process_sort_index":
                    args["sort_index"] = sort_index + 1 + order
                yield f",{_strict_json(event)}\n"


def _strict_json(event: kineto.Event) -> str:
    """Encode an event. NaN and the infinities, which are not valid JSON, become strings."""
    try:
        return json.dumps(event, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(event), parse_constant=str))


def _correction_ns(kernels: Array, ops: Array) -> int:
    """Find the offset that moves the most of a profile's kernels onto our operations.

    Each row of both arrays is a start and a duration, and the two are already roughly aligned.
    Each kernel votes for its offset to every nearby operation of the same duration. Of the offsets
    with about the most votes, the smallest wins. With too few votes, the result is 0.
    """
    op_starts_ns, op_durations_ns = ops.T
    voters = kernels[:: len(kernels) // _MAX_VOTING_KERNELS + 1]
    candidates = [np.empty(0, np.int64)]
    for start_ns, duration_ns in voters.tolist():
        tolerance_ns = _TOLERANCE_NS + duration_ns // _DURATION_TOLERANCE_DIVISOR
        is_as_long = np.abs(op_durations_ns - duration_ns) <= tolerance_ns
        is_near = np.abs(op_starts_ns - start_ns) < _MAX_CLOCK_ERROR_NS
        candidates.append(op_starts_ns[is_as_long & is_near] - start_ns)
    offsets_ns = np.sort(np.concatenate(candidates))
    votes = np.searchsorted(offsets_ns, offsets_ns + _TOLERANCE_NS) - np.arange(len(offsets_ns))
    if votes.max(initial=0) < max(len(voters) / 2, _MIN_VOTES):
        return 0
    best = np.flatnonzero(votes >= _NEAR_TIE_SHARE * votes.max())
    winner = best[np.abs(offsets_ns[best]).argmin()]
    return int(np.median(offsets_ns[winner : winner + votes[winner]]))


def _shift_ns(database: Database, profile: kineto.Profile, rank: int, name: PurePath) -> int:
    """Return what to add to a profile's times: an estimate by the wall clock, then corrected."""
    found = database.execute(
        """SELECT worker, started_ns, last_seen_ns, started_unix_ns, last_seen_unix_ns
        FROM workers JOIN processes USING (process) WHERE world_rank = ?""",
        [rank],
    ).fetchall()
    if not found:
        raise Error(f"{name} is a profile of rank {rank}, which this trace does not have.")
    worker, first_ns, last_ns, first_unix_ns, last_unix_ns = found[0]
    begin_ns, end_ns = (profile.base_ns + time_ns for time_ns in profile.span_ns)
    if (
        end_ns < first_unix_ns - _MAX_CLOCK_ERROR_NS
        or begin_ns > last_unix_ns + _MAX_CLOCK_ERROR_NS
    ):
        raise Error(f"{name} is not of this run: by the wall clock, their times do not overlap.")
    # The wall clock drifts against our timeline, so interpolate between the process's two ends.
    elapsed_share = np.clip((begin_ns - first_unix_ns) / max(last_unix_ns - first_unix_ns, 1), 0, 1)
    drift_ns = (last_ns - last_unix_ns) - (first_ns - first_unix_ns)
    shift_ns: int = profile.base_ns + first_ns - first_unix_ns + round(elapsed_share * drift_ns)
    ours = database.integers(
        """SELECT start_ns, duration_ns FROM ops
        WHERE worker = ? AND start_ns BETWEEN ? AND ? AND duration_ns IS NOT NULL""",
        [
            worker,
            profile.span_ns[0] + shift_ns - _MAX_CLOCK_ERROR_NS,
            profile.span_ns[1] + shift_ns + _MAX_CLOCK_ERROR_NS,
        ],
    )
    kernels = np.array([(k.start_ns + shift_ns, k.end_ns - k.start_ns) for k in profile.kernels])
    return shift_ns + _correction_ns(kernels, np.stack(list(ours.values()), axis=1))


def plan_merge(database: Database, path: Path) -> tuple[list[Merge], list[str]]:
    """Work out the shift of each profile in a file, a folder or an archive.

    Also return notes on the profiles that could not be read.
    """
    merges, outcomes = [], []
    for file in log_files(path):
        for log in (log for log in each_log(file) if kineto.recognises(log.stream)):
            try:
                profile = kineto.Profile(log)
            except UnreadableError as error:
                outcomes.append(Outcome(log.name, failure=str(error)))
                continue
            rank = profile.rank or 0
            merges.append(Merge(file, log.name, rank, _shift_ns(database, profile, rank, log.name)))
    if outcomes and not merges:
        raise Error(f"cannot read {outcomes[0].name}: {outcomes[0].failure}.")
    if not merges:
        why = "holds no PyTorch profiler trace" if path.exists() else "does not exist"
        raise Error(f"{path} {why}.")
    return merges, reading_notes(outcomes)
