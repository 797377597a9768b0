"""Exports a timeline as trace-event JSON, which Perfetto and chrome://tracing open.

DuckDB formats the events and writes them to temporary files, one event to a line. Each line starts
with a comma, so the files can be joined into one JSON array without being parsed.

Each rank is shown as a process (`pid`), and each of its *tracks* as a thread (`tid`). A *span* is
the time in which an operation, or one of its channels, ran. The trace is read one *window* at a
time, which is a batch of its operations. `only` is the user's filters, as a condition in SQL.
"""

import gzip
import json
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from nccl_base.errors import Error
from nccl_prof.analysis.filters import Condition, Filters
from nccl_prof.exports.gpu_curves import RATE, make_titles
from nccl_prof.exports.lanes import lanes_of
from nccl_prof.exports.merged import Merge, plan_merge
from nccl_prof.exports.output import Exported, Written, replacing, scratch_file
from nccl_prof.exports.request import OpenTrace, Request
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Columns, sorted_by
from nccl_prof.sql.database import Database, Session, quoted

_WHOLE_OP = -1  # This channel number marks the span of the operation itself.
_GZIP_LEVEL = 2
# A large window is written a few ranks at a time, because each span takes much memory.
_SPANS_AT_ONCE = 500_000
_TRACKS_PER_RANK = 10_000
_SORT_INDEXES_PER_RANK = 100  # The gap leaves room for the processes of merged profiles.

# This selects the operations that pass the filters. Perfetto takes process 0 for the Linux kernel,
# so a rank's `pid` is one more than the rank. "terrible" is the name of one of the format's
# colours.
_CHOSEN = """
CREATE OR REPLACE TEMP TABLE chosen AS
SELECT op, world_rank + 1 AS pid, comm, call_ns, start_ns, waiting_ns, state,
    coalesce(closed_ns, last_seen_ns) AS open_until_ns,
    state = 'running' OR state = 'aborted' AND start_ns IS NOT NULL AS is_cut_off,
    CASE WHEN is_cut_off THEN greatest(open_until_ns, start_ns) ELSE end_ns END AS end_ns,
    to_json(coalesce(func, 'Unknown') || CASE WHEN state IN ('running', 'queued', 'aborted')
        THEN ' (unfinished)' ELSE '' END) AS title,
    CASE WHEN state IN ('running', 'queued', 'aborted')
        THEN ',"cname":"terrible"' ELSE '' END AS colour,
    json_merge_patch('{{}}', json_object(
        'comm', name, 'seq', seq, 'bytes', bytes, 'peer', peer, 'dtype', dtype, 'algo', algo,
        'proto', proto, 'step', step, 'region', region, 'user_tag', user_tag, 'state', state,
        'timing', timing)) AS args
FROM (FROM ops WHERE {only}) JOIN (SELECT comm, name FROM comms) USING (comm)
    JOIN (SELECT worker, comm, closed_ns FROM members) USING (worker, comm)
    JOIN (SELECT worker, world_rank, last_seen_ns FROM workers JOIN processes USING (process))
    USING (worker)"""

# This gives a span for each chosen operation, and one for each of its trusted channels.
_SPANS = f"""
SELECT op, pid, comm, {_WHOLE_OP} AS channel, start_ns, end_ns, 0 AS is_open FROM chosen
WHERE end_ns >= start_ns
UNION ALL
SELECT op, pid, comm, channel, c.start_ns, coalesce(c.end_ns, greatest(open_until_ns, c.start_ns)),
    (c.end_ns IS NULL)::INT
FROM channels c JOIN chosen USING (op)
WHERE timing <> 'suspect' AND c.start_ns IS NOT NULL AND (c.end_ns IS NOT NULL OR is_cut_off)
"""


# GPU metrics, for the chosen ranks and times. Perfetto shows each value until the next sample.
_COUNTER_SAMPLES = f"""(
SELECT pid, start_ns, to_json(title) AS title, round({RATE} / scale, 3) AS value
FROM gpu_metrics JOIN raw_titles USING (metric) JOIN (
    SELECT world_rank + 1 AS pid, worker, from_ns, to_ns FROM workers JOIN (
        SELECT worker, min(call_ns) AS from_ns, max(coalesce(end_ns, start_ns)) AS to_ns
        FROM ops WHERE {{only}} GROUP BY worker
    ) USING (worker)
) USING (worker)
WHERE end_ns >= from_ns AND start_ns <= to_ns AND isfinite({RATE}))"""


def _us(time_ns: str) -> str:
    """Return SQL that formats nanoseconds as microseconds, which is the format's unit."""
    return f"printf('%.3f', ({time_ns}) / 1000)"


def _event(phase: str, tid: str, time_ns: str, rest: str) -> str:
    """Return a SELECT clause that formats one event. All but `phase` are SQL expressions.

    `phase` is the event's type: "X" is a slice, "s" and "f" are the start and the finish of an
    arrow, and "C" is a counter's value. `rest` gives the event's other fields.
    """
    start = f"""',{{"ph":"{phase}","pid":', pid, ',"tid":', {tid}, ',"ts":', {_us(time_ns)}"""
    return f"SELECT concat({start}, {rest}, '}}')"


def _slice(tid: str, start_ns: str, duration_ns: str, rest: str) -> str:
    return _event("X", tid, start_ns, f"""',"dur":', {_us(duration_ns)}, ',"name":', {rest}""")


# Each rank's first track holds its calls on the host. An arrow leads from each call to its kernel.
_CALLS_TID = f"pid * {_TRACKS_PER_RANK}"
_ARROW = """',"cat":"launch","name":"launch","bp":"e","id":', op"""
_OPS = f"chosen JOIN (SELECT op, tid FROM spans WHERE channel = {_WHOLE_OP}) USING (op)"
_EVENTS = " UNION ALL ".join(
    [
        # How long a call took is not recorded, and an arrow needs a slice to start from.
        _slice(_CALLS_TID, "call_ns", "1", """title, colour, ',"cat":"call","args":', args""")
        + " FROM chosen WHERE call_ns IS NOT NULL",
        _event("s", _CALLS_TID, "call_ns", _ARROW) + f" FROM {_OPS} WHERE call_ns <= start_ns",
        _slice(
            "tid", "start_ns", "end_ns - start_ns", """title, colour, ',"cat":"op","args":', args"""
        )
        + f" FROM {_OPS}",
        _event("f", "tid", "start_ns", _ARROW) + f" FROM {_OPS} WHERE call_ns <= start_ns",
        _slice("tid", "start_ns", "waiting_ns", """'"waiting","cat":"waiting"'""")
        + f" FROM {_OPS} WHERE waiting_ns > 0",
        _slice(
            "tid",
            "s.start_ns",
            "s.end_ns - s.start_ns",
            """CASE is_open WHEN 1 THEN title || colour
            ELSE replace(title, ' (unfinished)', '') END, ',"cat":"channel"'""",
        )
        + " FROM spans s JOIN (SELECT op, title, colour FROM chosen) USING (op)"
        + f" WHERE channel <> {_WHOLE_OP}",
    ]
)
_COUNTER_EVENT = _event(
    "C", "0", "start_ns", """',"name":', title, ',"args":{"value":', value, '}'"""
)


def _metadata_events(kind: str, pid: int, name: str, place: int, tid: int = 0) -> Iterator[str]:
    """Yield the events that give a "process" or a "thread" its name and its sort index."""
    for what, args in (("name", {"name": name}), ("sort_index", {"sort_index": place})):
        event = {"ph": "M", "pid": pid, "tid": tid, "name": f"{kind}_{what}", "args": args}
        yield f",{json.dumps(event)}\n"


class _EventWriter:
    """Writes one window's events after another to temporary files, and names each track once.

    Each rank has a track for each communicator and channel. Spans that overlap get further tracks.
    """

    def __init__(self, database: Database, only: Condition) -> None:
        self._database, self._only, self._index = database, only, database.index
        self._tids: dict[int, dict[tuple[int, int, int], int]] = defaultdict(dict)  # By process.
        self._named_pids: set[int] = set()
        self.n_slices = 0

    def _assign_tracks(self, spans: Columns) -> Iterator[str]:
        """Add the column `tid` to `spans`, and yield the events that name any new tracks."""
        keys = [spans[name] for name in ("pid", "comm", "channel")]
        keys.append(lanes_of(groups.factorize(*keys), spans["start_ns"], spans["end_ns"]))
        track, tids = groups.factorize(*keys), []
        for pid, comm, channel, lane in np.stack(keys, axis=1)[groups.first_rows(track)].tolist():
            own = self._tids[pid]
            if (comm, channel, lane) not in own:
                tid = own[comm, channel, lane] = pid * _TRACKS_PER_RANK + 1 + len(own)
                name = self._index.comm_name[comm]
                name += "" if channel == _WHOLE_OP else f", channel {channel}"
                name += f" ({lane + 1})" if lane > 0 else ""
                yield from _metadata_events("thread", pid, name, tid, tid)
            tids.append(own[comm, channel, lane])
        spans["tid"] = np.array(tids, np.int64)[track]

    def _name_processes(self, session: Session) -> Iterator[str]:
        """Yield the events that name each new rank, and its track of calls."""
        for pid, host, device, n_calls in session.execute("""
            SELECT pid, host, device, n
            FROM (SELECT pid, count(call_ns) AS n FROM chosen GROUP BY pid)
            JOIN (SELECT world_rank + 1 AS pid, host, device FROM workers) USING (pid) ORDER BY pid
            """).fetchall():
            if pid in self._named_pids:
                continue
            self._named_pids.add(pid)
            place = ", ".join(filter(None, [host, None if device is None else f"GPU {device}"]))
            title = f"rank {pid - 1} ({place})" if place else f"rank {pid - 1}"
            yield from _metadata_events("process", pid, title, pid * _SORT_INDEXES_PER_RANK)
            if n_calls:
                yield from _metadata_events("thread", pid, "calls", 0, tid=pid * _TRACKS_PER_RANK)

    def _copy(self, session: Session, events: str, parameters: object = None) -> Path:
        """Write the lines that the query `events` gives to a new temporary file."""
        file, options = (
            scratch_file(self._database.work),
            "FORMAT csv, HEADER false, QUOTE '', ESCAPE ''",
        )
        session.execute(f"COPY ({events}) TO {quoted(file)} ({options})", parameters)
        return file

    def _write(self, session: Session, workers: range) -> Path:
        """Write one window's events for some ranks to a temporary file, and return its path."""
        only = f"{self._only.sql} AND worker >= {workers.start} AND worker < {workers.stop}"
        session.execute(_CHOSEN.format(only=only), self._only.parameters)
        spans = sorted_by(session.integers(_SPANS), "op")
        names = [*self._assign_tracks(spans), *self._name_processes(session)]
        counts = "SELECT count(call_ns) + count(*) FILTER (waiting_ns > 0) FROM chosen"
        self.n_slices += len(spans["op"]) + session.execute(counts).fetchall()[0][0]
        with session.registered("spans", spans):
            file = self._copy(session, _EVENTS)
        session.execute("DROP TABLE chosen")
        with file.open("a", encoding="utf-8") as out:
            out.writelines(names)
        return file

    def files(self) -> Iterator[Path]:
        """Write the events, and yield each temporary file as soon as it is complete."""
        for session in self._database.by_window("Exporting"):
            ((n_spans,),) = session.execute("SELECT sum(1 + n_channels) FROM raw_ops").fetchall()
            n_workers = self._index.n_workers
            step = max(n_workers * _SPANS_AT_ONCE // (n_spans or 1), 1)
            for first in range(0, n_workers, step):
                yield self._write(session, range(first, min(first + step, n_workers)))
        if make_titles(self._database):
            events = f"{_COUNTER_EVENT} FROM {_COUNTER_SAMPLES.format(only=self._only.sql)}"
            yield self._copy(self._database, events, self._only.parameters)


def _join(files: Iterator[Path], merges: Sequence[Merge], output: Path) -> None:
    """Join the temporary files of events and the merged profiles into one JSON document."""
    with replacing(output) as draft, ExitStack() as stack:
        raw = stack.enter_context(draft.open("wb"))
        is_gzip = output.suffix.lower() == ".gz"
        out = stack.enter_context(gzip.GzipFile("", "wb", _GZIP_LEVEL, raw)) if is_gzip else raw
        out.write(b'{"displayTimeUnit":"ns","traceEvents":[\n')
        out.write(b'{"ph":"M","pid":0,"tid":0,"name":"exported_by","args":{"name":"nccl-prof"}}\n')
        for file in files:
            with file.open("rb") as events:
                shutil.copyfileobj(events, out, 1 << 20)
            file.unlink()
        for number, merge in enumerate(merges):
            sort_index = (merge.rank + 1) * _SORT_INDEXES_PER_RANK
            out.writelines(line.encode() for line in merge.events(number, sort_index))
        out.write(b"]}\n")


def _export(database: Database, request: Request, only: Condition) -> Exported:
    def has_op(sql: str) -> bool:
        found = database.execute(f"FROM ops WHERE {sql} AND {only.sql} LIMIT 1", only.parameters)
        return bool(found.fetchall())

    if not has_op("true"):
        raise Error("no operation matches the filters, so there is no timeline.")
    merges, notes = [], []
    for path in request.merge:
        planned, left_out = plan_merge(database, path)
        merges += planned
        notes += left_out
    if not has_op("coalesce(call_ns, start_ns) IS NOT NULL"):
        raise Error("no operation that was chosen has a place in time, so there is no timeline.")
    writer = _EventWriter(database, only)
    _join(writer.files(), merges, request.output)
    return Exported(request.to, [Written(request.output, writer.n_slices)], notes)


def export_perfetto(trace: OpenTrace, request: Request, filters: Filters) -> Exported:
    only = trace._condition(filters)
    return trace._reading.with_database(lambda database: _export(database, request, only))
