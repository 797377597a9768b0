"""Assembles the `nccl-prof` program from its commands, and prints errors without a traceback."""

import gc
import io
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

from typer import Context, Exit, Option, Typer

import nccl_prof
from nccl_prof.commands import (
    bench,
    check_plugin,
    diagnose,
    diff,
    export,
    latency,
    machines,
    monitor,
    query,
    replay,
    run,
    setup,
    simulate,
    top,
)

_READ_ONLY_COMMANDS = ("report", "channels", "diagnose", "top", "diff", "query", "export", "hosts")
# Reading a trace makes many objects that live to the end. By default, Python would search them for
# cycles after every 700 new ones.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000

app = Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Plain help starts twice as fast.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _add_command(name: str, function: Callable[..., None], **options: Any) -> None:
    """Add a command, with the first line of its docstring as its summary in `--help`.

    Typer would cut the summary short if it were not passed explicitly.
    """
    summary = (function.__doc__ or "").partition("\n")[0]
    app.command(name, short_help=summary, **options)(function)


_add_command(
    "run", run.run, cls=run.RunCommand, context_settings={"allow_interspersed_args": False}
)
_add_command("bench", bench.bench)
_add_command("simulate", simulate.simulate)
_add_command("replay", replay.replay)
_add_command("report", latency.report)
_add_command("channels", latency.channels)
_add_command("diagnose", diagnose.diagnose)
_add_command("top", top.top)
_add_command("monitor", monitor.monitor)
_add_command("hosts", monitor.hosts)
_add_command("diff", diff.diff)
_add_command("query", query.query)
_add_command("export", export.export)
_add_command("calibrate", machines.calibrate)
_add_command("predict", machines.predict)
_add_command("check-plugin", check_plugin.check_plugin)
_add_command("doctor", setup.doctor)
_add_command("plugin-path", setup.plugin_path)
_add_command("install-plugin", setup.install_plugin)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nccl-prof {nccl_prof.__version__}")
        raise Exit


@app.callback()
def _options(
    context: Context,
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A profiler for NCCL: how long each collective takes, channel by channel."""
    # Only the read-only commands set these variables, because a job would inherit them.
    if context.invoked_subcommand in _READ_ONLY_COMMANDS:
        # NumPy's OpenBLAS starts threads that busy-wait for a while, and no analysis needs them.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        # In a virtual machine, getting huge pages can take longer than our arrays live.
        os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def main() -> None:
    """Run the program. An expected error prints one message, and exits with status 2."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="nccl-prof")
    except (nccl_prof.Error, OSError, MemoryError) as error:
        from nccl_base.team import OUT_OF_MEMORY, ToldElsewhereError
        from nccl_prof.reporters.terminal import harmless

        message = OUT_OF_MEMORY if isinstance(error, MemoryError) else str(error)
        # Under MPI, only one rank prints an error that all of them have.
        if not isinstance(error, ToldElsewhereError):
            print("error: " + harmless(message, keep="\n"), file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # Python would otherwise search all objects for cycles as it exits.
