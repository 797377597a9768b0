"""Finds other tools' logs at a path, tells their kind by content, and reads them.

A *source* is the name under which `registry.py` lists an importer, such as "kineto".
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path, PurePath

from nccl_base.errors import Error
from nccl_prof import _format
from nccl_prof.importers.logged import LoggedProcess
from nccl_prof.importers.outcomes import Outcome, reading_notes
from nccl_prof.importers.problems import UnreadableError
from nccl_prof.importers.registry import all_importers, importer_of
from nccl_prof.importers.unpacking import Log, Stream, unpack
from nccl_prof.reader.files import other_files
from nccl_prof.reader.sharing import Dealer
from nccl_prof.reader.survey import Imported
from nccl_prof.reader.workspace import Workspace

_ARCHIVES = (".tar", ".tar.gz", ".tgz")


@contextmanager
def _naming_errors(path: PurePath) -> Iterator[None]:
    """Turn a failure to read into an error that names the file."""
    try:
        yield
    except UnreadableError as error:
        raise Error(f"cannot read {path}: {error}.") from None
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}.") from None


def _source_of(stream: Stream, is_named: bool) -> str | None:
    """Return the source of the importer that recognises the stream, if any does."""
    importers = all_importers()
    if is_named:
        for source, importer in importers.items():
            if importer.claims_named_file and importer.claims_named_file(stream):
                return source
    for source, importer in importers.items():
        if importer.recognises(stream):
            return source
    return None


def _logs_in(file: Path, is_named: bool) -> Iterator[tuple[Log, str]]:
    """Yield each log in a file, with its source.

    `is_named` is true if the user named this file, and false if it was found in a folder.
    """
    for log in unpack(file, with_archives=is_named):
        if log.stream.head.startswith(_format.MAGIC) and is_named:
            raise Error(f"{file} holds a trace that is packed. Unpack it first.")
        if source := _source_of(log.stream, is_named and log.name == file):
            yield log, source


def _read_log(log: Log, source: str) -> Outcome:
    try:
        results = importer_of(source).read(log)
    except UnreadableError as error:
        return Outcome(log.name, failure=str(error))
    return Outcome(log.name, source, results, log.dropped, log.stream.n_replaced_characters)


def _read(file: Path, is_named: bool) -> list[Outcome]:
    """Read each log in a file. An archive that breaks off still gives those before the break."""
    outcomes = []
    try:
        for log, source in _logs_in(file, is_named):
            outcomes.append(_read_log(log, source))
    except UnreadableError as error:
        outcomes.append(Outcome(file, failure=str(error)))
    except OSError as error:
        outcomes.append(Outcome(file, failure=error.strerror))
    return outcomes


def _is_log(file: Path, is_named: bool) -> bool:
    """Tell whether a file holds a log. An unreadable file is an error only if the user named it."""
    try:
        with _naming_errors(file):
            return any(_logs_in(file, is_named))
    except Error:
        if is_named:
            raise
        return False  # A folder may hold anything.


def log_files(path: Path) -> list[Path]:
    """List the files at `path` that hold other tools' logs, or none if it holds a trace of ours."""
    return [file for file in other_files(path) if _is_log(file, file == path)]


def each_log(path: Path) -> Iterator[Log]:
    """Yield each log at `path`. A log can be read only until the next one is yielded."""
    for file in log_files(path):
        with _naming_errors(file):
            yield from (log for log, _ in _logs_in(file, file == path))


def _read_files(path: Path, files: list[Path], work: Workspace) -> list[Outcome]:
    """Share the files among the MPI ranks, and give every rank all outcomes, sorted by name.

    These are the MPI ranks of nccl-prof itself, and not those of the profiled job.
    """
    root, team = path.parent if path.is_file() else path, work.team
    # Hosts may see different files. Each file goes to the least loaded rank that can see it.
    dealer = Dealer(team, [str(file.relative_to(root)) for file in files])
    own = [
        root / name for name, views in dealer.views.items() if dealer.deal(views, 1) == team.rank
    ]
    by_file = [_read(file, file == path) for file in work.with_progress("Reading", own)]
    outcomes = list(chain.from_iterable(team.allgather(list(chain.from_iterable(by_file)))))
    denied = [file for file in other_files(path) if not os.access(file, os.R_OK)]
    for file in set(chain.from_iterable(team.allgather(denied))):
        outcomes.append(Outcome(file, failure="there is no permission to read it"))
    return sorted(outcomes, key=lambda outcome: outcome.name.parts[len(root.parts) :])


def _unread_archive(path: Path, work: Workspace) -> str | None:
    """Name an archive in the folder, if there is one. Archives are read only when named."""
    own = [
        str(file) for file in other_files(path) if file != path and file.name.endswith(_ARCHIVES)
    ]
    return min(chain.from_iterable(work.team.allgather(own)), default=None)


def read_logs(path: Path, files: list[Path], work: Workspace) -> Imported:
    """Read the logs that `log_files` found at `path`. Every MPI rank gets the whole result."""
    outcomes = _read_files(path, files, work)
    failed = [outcome for outcome in outcomes if outcome.failure]
    processes: list[LoggedProcess] = []
    for source, importer in all_importers().items():
        of_source = [outcome for outcome in outcomes if outcome.source == source]
        if results := [result for outcome in of_source for result in outcome.results]:
            processes += importer.finish(results)
    if not processes:
        first = failed[0] if failed else Outcome(path, failure="it has changed")
        raise Error(f"cannot read {first.name}: {first.failure}.")
    notes = reading_notes(outcomes)
    if archive := _unread_archive(path, work):
        notes.append(f"{archive} was not read. To open it, name it.")
    for process in processes:
        process.notes += notes
    return Imported([each.as_process() for each in processes], [Path(each.name) for each in failed])
