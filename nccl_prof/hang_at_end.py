"""Names the hang of a large job from the very end of its trace, however long the job has run."""

import os
from collections.abc import Mapping
from pathlib import Path

from nccl_base.units import parse_ns
from nccl_prof import _format
from nccl_prof.diagnosis.findings import Coverage, Diagnosis, make_diagnosis
from nccl_prof.diagnosis.hang.detector import HANGS_CHECKED
from nccl_prof.diagnosis.hang.hangs import examine
from nccl_prof.diagnosis.registry import KINDS
from nccl_prof.reader import files
from nccl_prof.reader.selection import HANG_HISTORY_NS, Selection, idle_ns
from nccl_prof.reader.workspace import Workspace
from nccl_prof.reading import Reading

# A smaller trace is read whole in a few seconds.
MIN_TRACE_BYTES = 100 << 20
# The end does not show how long the job's usual waits are, so a hang must have lasted this long.
_MIN_WAIT_NS = 30 * 10**9
# Only this many of the newest files are opened to see whether the job has stopped making calls.
_N_PROBED = 8
_NOT_READ = Coverage(
    [kind for kind in KINDS if kind != "hang"],
    False,
    "Everything but hangs: the trace is large and the job is hung, so only the end was read. "
    "With --since 0s, all of it is.",
)


def _seems_stopped(path: Path, wait_ns: int) -> bool:
    """Tell whether a trace is large, and some of its newest files show no call for a long time."""
    if not path.is_dir():
        return False
    sizes = []
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.name.endswith(_format.SUFFIX) and ".reserve." not in entry.name:
                sizes.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    if sum(size for _, size, _ in sizes) < MIN_TRACE_BYTES:
        return False
    newest = (files.first_part(Path(name), []) for _, _, name in sorted(sizes)[-_N_PROBED:])
    return any(idle_ns([part]) >= wait_ns for part in newest if part)


def hang_at_end(
    path: Path, run: int | None, hang_timeout: str | None, names: Mapping[str, str]
) -> Diagnosis | None:
    """Diagnose a large trace that ends in a hang. Return None if the whole trace must be read."""
    wait_ns = _MIN_WAIT_NS if hang_timeout is None else parse_ns(hang_timeout)
    try:
        if not _seems_stopped(path, wait_ns):
            return None
    except OSError:
        return None  # The disk cap has just deleted a file, or a full read will report the error.
    # The very end shows most hangs. If a finding names no rank, or says only that an operation has
    # stalled, look again with the last few seconds of calls.
    for selection in (Selection(is_only_end=True), Selection(last_ns=HANG_HISTORY_NS)):
        facts = Reading(path, selection, run, names, Workspace()).facts
        if not (hung := examine(facts, wait_ns, is_final=False)).findings:
            return None
        if all(each.ranks and each.cause != "stalled" for each in hung.findings):
            break
    return make_diagnosis(hung.findings, [HANGS_CHECKED, _NOT_READ], last_calls=hung.last_calls)
