"""Runs the command line, and small programs that stand in for a job."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import nccl_prof

ROOT = Path(__file__).parents[2]
TAPES = ROOT / "examples" / "tapes"
SHARED = ROOT.parent / "shared" / "data"
INSPECTOR = ROOT / "examples" / "inspector"
GPU_TRACES = ROOT / "examples" / "gpu"
FIELD = ROOT / "tests" / "field"
# Each would do harm somewhere, were it not kept as text.
HOSTILE_NAMES = ["</script><b>", "=SUM(1)", 'a"b\\', "x'); DROP TABLE ops; --\x1b[2J\n"]
TAPE_NAMES = sorted(path.name for path in TAPES.iterdir() if path.is_dir())
NCCL_PROF = [sys.executable, "-m", "nccl_prof"]
MPICH = Path(sys.executable).with_name("mpiexec")
OPEN_MPI = [shutil.which("mpirun.openmpi"), "--allow-run-as-root", "--oversubscribe"]

PRELUDE = f"""
import os, signal, sys, time
sys.path.insert(0, {str(ROOT / "tests" / "support")!r})
from nccl_sim._host import EVENT_TYPES, Event, Plugin, set_clock
PLUGIN = os.environ.get("NCCL_PROFILER_PLUGIN") or {str(nccl_prof.plugin_path())!r}
"""

# The source of a job that makes 10 operations.
ONE_RANK = """
plugin = Plugin(PLUGIN)
context = plugin.init(1, None, 1, 1, 0)
plugin.drive(context, 10, 2)
plugin.finalize(context)
"""


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is other people's data, which is not beside this checkout")
    return SHARED / name


def execute(command, env=None, **options):
    return subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        **{"capture_output": True, "text": True, "timeout": 120, **options},
    )


def compile_cc(output, *arguments):
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-pthread", f"-I{ROOT / 'csrc'}"]
    done = execute([*compiler, *arguments, "-o", output])
    assert done.returncode == 0, done.stderr
    return output


def cli(*arguments, **options):
    done = execute([*NCCL_PROF, *arguments], **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def job_command(source):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]


def job(source, folder, status=0, **settings):
    """Runs Python that drives the plugin. Settings are NCCL_PROF_* without the prefix."""
    env = {f"NCCL_PROF_{name.upper()}": value for name, value in settings.items()}
    done = execute(job_command(source), env={"NCCL_PROF_DIR": folder, **env})
    assert done.returncode == status, done.stderr
    return done


def plugin_warnings(done):
    return [line for line in done.stderr.splitlines() if line.startswith("nccl-prof: warning")]


def synthetic(folder, n_ops, n_channels=2, n_ranks=1, **settings):
    """A trace of back-to-back AllReduce on a supplied clock, a process for each rank."""
    job(
        f"""
        plugin = Plugin(PLUGIN, 5)
        for rank in range({n_ranks}):
            set_clock(0)
            process = plugin.add_process(
                source="test", host=f"node{{rank // 8}}", run_id="r", pid=100 + rank
            )
            plugin.play(process, rank % 8)
            context = plugin.init(7, None, 1, {n_ranks}, rank)
            plugin.drive(context, {n_ops}, {n_channels}, rank=rank)
            plugin.finalize(context)
            assert plugin.flush(process, True) == 0
        """,
        folder,
        **settings,
    )
    return folder


def column(trace, sql):
    return [next(iter(row.values())) for row in trace.query(sql)]


def value(trace, sql):
    (only,) = column(trace, sql)
    return only


def rows(trace, sql):
    return [tuple(row.values()) for row in trace.query(sql)]


def note_kinds(trace):
    return {note.kind for note in trace.overview.notes}


def reading_notes(trace):
    """Return what the importers of other tools' logs told the user."""
    return [note.message for note in trace.overview.notes if note.kind == "plugin_warning"]
