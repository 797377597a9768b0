"""Collects a trace's reports and tables, in a form that does not depend on how it was read.

Run this file to store today's answers in pinned/answers/. Do that only after a deliberate change,
and only once you have checked each difference that test_pinned.py shows.
"""

import gzip
import io
import json
import os
import time

import nccl_prof
from nccl_prof.reporters.as_json import write_object
from programs import GPU_TRACES, INSPECTOR, ROOT, column
from public_surface import PUBLIC_TABLES

PINNED = ROOT / "tests" / "pinned"
STORED_TRACES = {
    f"{folder.name}-{path.name}": path
    for folder in (PINNED / "tapes", PINNED / "traces", GPU_TRACES, INSPECTOR)
    for path in sorted(folder.iterdir())
    if path.is_dir()
}
# Only the number of rows is stored for the two tables of samples, and for a view of `ops`.
COUNTED_TABLES = {"gpu_metrics", "pc_samples", "ops_wide"}


def as_json(result):
    text = io.StringIO()
    write_object(result, text)
    return json.loads(text.getvalue())


def tables_of(trace):
    """Return each public table's rows, in a fixed order.

    The numbers of operations, transfers and collectives mean nothing by themselves. So the first
    two are numbered again in each rank's own order, and a collective by its first operation.
    """
    ops = trace.query("SELECT op, collective FROM ops ORDER BY worker, comm, rank, op")
    transfers = trace.query("SELECT transfer FROM transfers ORDER BY worker, comm, transfer")
    numbers = {
        "op": {row["op"]: number for number, row in enumerate(ops)},
        "collective": {row["collective"]: number for number, row in reversed(list(enumerate(ops)))},
        "transfer": {row["transfer"]: number for number, row in enumerate(transfers)},
    }
    tables = {}
    for table in sorted(set(column(trace, PUBLIC_TABLES))):
        rows = [
            {
                name: numbers[name].get(value) if name in numbers else value
                for name, value in row.items()
            }
            for row in trace.query(f"FROM {table}")
        ]
        tables[table] = len(rows) if table in COUNTED_TABLES else sorted(rows, key=sort_key)
    return tables


def sort_key(row):
    return [(value is None, value) for value in row.values()]


def answers_of(trace):
    return {
        "report": as_json(trace.report()),
        "channels": as_json(trace.channels()),
        "diagnose": as_json(trace.diagnose()),
        "tables": as_json(tables_of(trace)),
    }


def pinned_answers(name):
    return json.loads(gzip.decompress((PINNED / "answers" / f"{name}.json.gz").read_bytes()))


def pin(name, path):
    with nccl_prof.open(path, cache=False) as trace:
        packed = gzip.compress(json.dumps(answers_of(trace)).encode(), mtime=0)
    (PINNED / "answers" / f"{name}.json.gz").write_bytes(packed)


def main():
    os.environ["TZ"] = "UTC"  # Findings give their onset in local time.
    time.tzset()
    for name, path in STORED_TRACES.items():
        pin(name, path)


if __name__ == "__main__":
    main()
