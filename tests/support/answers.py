"""Collects all that a trace can be asked, as JSON. As a program, it asks over MPI.

mpiexec -n N python answers.py OUTPUT TRACE...   ({rank} in a trace's path is replaced)
"""

import hashlib
import io
import json
import sys
import tempfile
from pathlib import Path

import nccl_prof
from nccl_prof.pipeline import pipeline
from nccl_prof.reporters.as_json import write_object

_COMPARED = ["ops", "channels", "transfers", "collectives", "peer_bytes", "workers", "losses"]


def small_rounds(survey):
    """Stand in for `pipeline.round_bytes`, so that a small trace has many windows."""
    return 1500 * len(survey.sources)


def _plain(result):
    text = io.StringIO()
    write_object(result, text)
    return json.loads(text.getvalue())


def _digest(file):
    lines = sorted(file.read_text().splitlines())
    return [len(lines), hashlib.sha256(repr(lines).encode()).hexdigest()]


def answers(trace):
    found = {
        "report": _plain(trace.report()),
        "channels": _plain(trace.channels()),
        "one rank": _plain(trace.report(rank=1)),
    }
    with tempfile.TemporaryDirectory() as folder:
        trace.export(folder, to="csv", tables=_COMPARED)
        return found | {file.name: _digest(file) for file in Path(folder).iterdir()}


def main(output, *paths):
    from mpi4py import MPI

    rank, found = MPI.COMM_WORLD.rank, []
    pipeline.round_bytes = small_rounds
    for path in paths:
        with nccl_prof.open(path.replace("{rank}", str(rank)), mpi=True) as trace:
            found.append(answers(trace))
    Path(f"{output}.{rank}").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
