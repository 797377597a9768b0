"""Plays a tape into a plugin. A tape is a recording of every call that NCCL made into a plugin."""

import os
from dataclasses import dataclass
from pathlib import Path

from nccl_base.display import displayable
from nccl_base.errors import Error
from nccl_base.libraries import plugin_path
from nccl_base.trace_folders import holds_a_run
from nccl_sim.tape.replay import replay as play


@displayable
@dataclass(frozen=True)
class Replayed:
    """The result of `replay`."""

    trace: Path | None
    n_processes: int
    n_calls: int
    cut_short: list[str]  # The tape's files that ended in mid-line.
    joined_other_runs: bool  # The trace's folder held another run already.


def replay(
    tape: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    plugin: str | os.PathLike[str] | None = None,
) -> Replayed:
    """Play each process of a tape in a process of its own, with the tape's clock and ABI."""
    if output is None and plugin is None:
        raise Error("name a folder for the trace with -o, or another plugin with --plugin.")
    trace = None if output is None else Path(output)
    holds_other_runs = trace is not None and holds_a_run(trace)
    played = play(Path(tape), trace, Path(plugin) if plugin else plugin_path())
    return Replayed(trace, played.processes, played.calls, played.cut_short, holds_other_runs)
