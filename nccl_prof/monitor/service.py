"""Follows every job below a folder. docs/reference/monitor.md says what it does with them.

A *job* is one run in one trace folder. A *stream* is the files of one process, and is known by the
name that they begin with. Each stream is assigned to a job once. A *look* is one poll of the files.
A *summary* is a Parquet file of a job's sums, with a *checkpoint* from which a restarted monitor
goes on. An *old* job is one that has exited or was killed.
"""

import fcntl
import gc
import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from nccl_base.errors import Error
from nccl_prof import _format
from nccl_prof.diagnosis.findings import Diagnosis, Finding
from nccl_prof.diagnosis.hang.lives import DEAD_NS
from nccl_prof.monitor.collector import JobCollector, JobLabels, JobMetrics
from nccl_prof.monitor.folders import Listing, Tree, last_modified_ns
from nccl_prof.monitor.job import Checkpoint, FollowedJob
from nccl_prof.reader.files import first_part, read_bytes
from nccl_prof.reader.runs import split_runs
from nccl_prof.reader.selection import last_segment
from nccl_prof.reader.streams import Process, describe
from nccl_prof.summaries import files as summaries

# A job that has ended stays in the metrics for this long. One that ended longer ago is still
# summarised, but its findings are not reported.
_RECENT_NS = 15 * 60 * 10**9
# Old jobs' files are looked at this often, to see if they have grown or may be deleted.
_OLD_JOBS_SECONDS = 60
# A job that could not be read is tried again after this long.
_RETRY_SECONDS = 60
# A running job's summary is written this often, or sooner if it has a new finding. A save happens
# only during a look, so with the default of 5 s between looks, this gives one every 15 s.
_SAVE_SECONDS = 14


@dataclass(frozen=True)
class News:
    """Holds a job's findings that have not been reported before, and its whole diagnosis."""

    folder: Path
    labels: JobLabels
    findings: list[Finding]
    diagnosis: Diagnosis


@dataclass(eq=False)
class _Job:
    """What the monitor remembers of one job, even after it has stopped reading the job's trace."""

    folder: Path
    series: str  # The names of its summary files begin with this.
    streams: set[str]
    file_number: int = 0  # The number of the summary file that the next save writes.
    saved: Path | None = None  # The summary with its latest checkpoint.
    state: str = "running"  # One of running, exited and killed.
    modified_ns: int = 0  # The trace's latest modification time, as of that checkpoint.
    followed: FollowedJob | None = None  # This is None while the trace is not being read.
    metrics: JobMetrics | None = None
    next_try: float = 0  # This and the next are times of `time.monotonic`.
    next_save: float = 0


class Monitor:
    """Finds the jobs below `root`, follows them, and saves their summaries.

    New findings go to `tell`. A job's trace is deleted `keep_ns` after its last write, or never if
    that is None.
    """

    def __init__(
        self,
        root: Path,
        hang_timeout_ns: int,
        keep_ns: int | None,
        warn: Callable[[str], None],
        tell: Callable[[News], None],
    ) -> None:
        self.collector = JobCollector([])
        self._tree, self._hang_timeout_ns = Tree(root.absolute()), hang_timeout_ns
        self._keep_ns, self._warn, self._tell = keep_ns, warn, tell
        self._jobs: dict[Path, list[_Job]] = {}  # These are by folder.
        self._warned: dict[Path, str] = {}
        # The streams that had nothing to read yet, by first file, with their modification time
        # then. They are not read again until that changes.
        self._postponed: dict[Path, int] = {}
        self._lock: int | None = None
        self._looked_at_old_jobs = -float("inf")

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _warn_once(self, subject: Path, message: str) -> None:
        if self._warned.get(subject) != message:
            self._warned[subject] = message
            self._warn(message)

    def _take_lock(self) -> None:
        """Keep a second monitor of this host out of the folder, once that exists."""
        root = self._tree.root
        if root.exists() and not root.is_dir():
            raise Error(f"{root} is a file. Name the folder that the jobs' traces are below.")
        try:
            self._lock = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"another monitor is already following {root}.") from None
        except OSError:
            pass  # The folder is not there yet, or its file system has no such locks.

    def _files_of(self, job: _Job) -> list[Path]:
        streams = self._tree.listings.get(job.folder, Listing()).streams
        return [file for name in sorted(job.streams) for file in streams.get(name, ())]

    def _restore(self, folder: Path, listing: Listing) -> list[_Job]:
        """Return the jobs that an earlier monitor has summarised in a folder."""
        by_series, jobs = defaultdict(list), []
        for file in sorted(listing.summaries, reverse=True):
            by_series[file.series].append(file)
        for series, newest_first in by_series.items():
            job = _Job(folder, series, {series}, newest_first[0].number + 1)
            for file in newest_first:
                try:
                    with summaries.reading(file.path):
                        state = summaries.read_header(file.path).state
                        checkpoint = Checkpoint(**summaries.read_checkpoint(file.path))
                        job.streams = set(checkpoint.streams)
                        job.modified_ns = int(checkpoint.modified_ns)
                except Error as error:
                    self._warn_once(file.path, str(error))
                else:
                    job.saved, job.state = file.path, state
                    break
            jobs.append(job)
        return jobs

    def _describe(self, files: list[Path]) -> Process | None:
        """Describe a process from the end of its files. Return None if it has no communicator."""
        modified_ns, unreadable = last_modified_ns(files), list[Path]()
        if self._postponed.get(files[0]) == modified_ns:
            return None
        try:
            parts = list(filter(None, (first_part(file, unreadable) for file in files)))
            if parts and (process := describe(last_segment(parts), is_live=True)).members:
                self._postponed.pop(files[0], None)
                return process
            # A file that has only just been made may end within its first block.
            starts = (read_bytes(file, 0, len(_format.MAGIC)) for file in unreadable)
            if not parts and not all(map(_format.MAGIC.startswith, starts)):
                raise Error(f"{unreadable[0]} is damaged, or is not a trace.")
        except (Error, OSError) as error:
            self._warn_once(files[0], f"{error} It is left out.")
        self._postponed[files[0]] = modified_ns
        return None

    def _find_jobs(self, folder: Path, listing: Listing) -> None:
        """Give each new process to the job that it belongs to, or to a new one."""
        jobs = self._jobs[folder]
        job_of = {name: job for job in jobs for name in job.streams}
        new_streams = listing.streams.keys() - job_of.keys()
        stream_of_process = {
            self._describe(listing.streams[name]): name for name in sorted(new_streams)
        }
        if not any(stream_of_process):
            return
        # One job's files may arrive far apart in time, so it may only seem to have ended. A new
        # process can therefore join a recent job, as well as a running one.
        for job in jobs:
            if time.time_ns() - job.modified_ns < _RECENT_NS or job.state == "running":
                own = sorted(job.streams & listing.streams.keys())
                stream_of_process |= {self._describe(listing.streams[name]): name for name in own}
        for run in split_runs(list(filter(None, stream_of_process))):
            streams = sorted(stream_of_process[process] for process in run.processes)
            owner = next((job_of[name] for name in streams if name in job_of), None)
            if owner is None:
                jobs.append(owner := _Job(folder, streams[0], set()))
            if arrived := new_streams.intersection(streams):
                owner.streams |= arrived
                owner.state, owner.next_save = "running", 0

    def _follow(self, job: _Job) -> FollowedJob:
        """Start reading a job's trace, from its latest checkpoint if it has one."""
        checkpoint = Checkpoint([])
        if job.saved is not None:
            try:
                checkpoint = Checkpoint(**summaries.read_checkpoint(job.saved))
            except Error:
                # The next look finds the checkpoint before it, as it would after a restart.
                del self._jobs[job.folder]
                raise
            # A checkpoint does not restore the rows of its summary file, and a save replaces a file
            # whole. So go on in a new file, or those rows would be lost.
            last = summaries.SummaryFile.at(job.saved)
            job.file_number = max(job.file_number, last.number + 1 if last else 0)
        return FollowedJob(
            job.folder, job.series, lambda: self._files_of(job), checkpoint, self._hang_timeout_ns
        )

    def _save(self, job: _Job, followed: FollowedJob, modified_ns: int) -> None:
        header, checkpoint = followed.to_save(modified_ns)
        name = summaries.name_of(job.series, job.file_number)
        fields = vars(checkpoint) | {"streams": sorted(job.streams)}
        try:
            # `safe` leads to the job's folder even if someone puts a symbolic link in its place.
            with self._tree.opened(job.folder) as safe:
                summaries.write(safe / name, header, fields, followed.intervals)
        except OSError as error:
            self._warn_once(
                job.folder,
                f"cannot write a summary in {job.folder}: {error.strerror}. "
                "It is kept in memory, and will be written when that is possible.",
            )
            return
        self._warned.pop(job.folder, None)
        job.saved, job.state, job.modified_ns = job.folder / name, header.state, modified_ns
        job.file_number += followed.finish_file_if_full()
        if job.state != "running":
            job.followed = None

    def _look_at_running(self, job: _Job, is_only_look: bool) -> None:
        """Read what a running job has written, save its summary if due, and report new findings."""
        if not (files := self._files_of(job)):
            job.followed, job.state = None, "killed"  # Someone has deleted its trace.
            return
        modified_ns = last_modified_ns(files)
        age_ns = time.time_ns() - modified_ns
        followed = job.followed = job.followed or self._follow(job)
        # `followed` notices by itself when it has seen no write for `DEAD_NS`. The files' age only
        # spares that wait, for a job that ended long ago or when there will be no second look.
        new = followed.look(has_stopped=age_ns >= (DEAD_NS if is_only_look else _RECENT_NS))
        metrics, is_due = followed.metrics, time.monotonic() >= job.next_save
        assert metrics is not None, "a look gives metrics"
        if is_due or is_only_look or new or followed.state != "running":
            job.next_save = time.monotonic() + _SAVE_SECONDS
            self._save(job, followed, modified_ns)
        elif job.metrics is not None:
            # Counters are shown only once they are saved, so that no restart can make them fall.
            # Here `series` means the Prometheus time series, and not the name of the summary files.
            saved = job.metrics
            metrics = replace(
                metrics, series=saved.series, n_lost=saved.n_lost, by_host=saved.by_host
            )
        if age_ns < _RECENT_NS:
            job.metrics = metrics
            if new:
                self._tell(News(job.folder, metrics.labels, new, followed.diagnosis))

    def _look_at_old(self, job: _Job) -> None:
        """Resume an old job that has written again, or else delete its trace if that is due."""
        files = self._files_of(job)
        modified_ns = last_modified_ns(files)
        age_ns = time.time_ns() - modified_ns
        if age_ns >= _RECENT_NS:
            job.metrics = None
        if files and modified_ns != job.modified_ns:
            job.state, job.next_save = "running", 0
        elif files and self._keep_ns is not None and age_ns >= self._keep_ns:
            self._tree.delete_trace(job.folder, [file.name for file in files])

    def look(self, is_only_look: bool = False) -> None:
        """Look once at every job.

        Normally a job counts as killed once it has been seen to write nothing for `DEAD_NS`. With
        `is_only_look` there will be no second look, so the age of its files decides that instead.
        """
        if self._lock is None:
            self._take_lock()
        self._tree.refresh(self._warn_once)
        listings = {f: each for f, each in self._tree.listings.items() if each.streams}
        self._jobs = {folder: self._jobs[folder] for folder in self._jobs.keys() & listings.keys()}
        are_old_jobs_due = time.monotonic() - self._looked_at_old_jobs >= _OLD_JOBS_SECONDS
        if are_old_jobs_due:
            self._looked_at_old_jobs = time.monotonic()
            # The command line makes Python's garbage collections rare, which suits only short runs.
            gc.collect()
        for folder, listing in listings.items():
            if folder not in self._jobs:
                self._jobs[folder] = self._restore(folder, listing)
            self._find_jobs(folder, listing)
            for job in list(self._jobs[folder]):
                self._try_job(job, are_old_jobs_due, is_only_look)
        jobs = (job for of_folder in self._jobs.values() for job in of_folder)
        self.collector.jobs = [job.metrics for job in jobs if job.metrics is not None]

    def _try_job(self, job: _Job, are_old_jobs_due: bool, is_only_look: bool) -> None:
        """Look at one job. If that fails, warn and leave the job alone for `_RETRY_SECONDS`."""
        if time.monotonic() < job.next_try:
            return
        try:
            if job.state != "running" and are_old_jobs_due:
                self._look_at_old(job)
            if job.state == "running":
                self._look_at_running(job, is_only_look)
                if job.state != "running":
                    self._look_at_old(job)
        except Exception as error:  # Whatever is wrong with one job must not stop the others.
            why = str(error) if isinstance(error, Error | OSError) else repr(error)
            self._warn_once(job.folder / job.series, f"a job in {job.folder} is left out: {why}")
            # What it has counted since its checkpoint may be half done, so it starts from there.
            job.followed, job.next_try = None, time.monotonic() + _RETRY_SECONDS
