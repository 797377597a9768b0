"""Plays a tape into a plugin, each of its processes in a process of its own.

A *tape* records every call that NCCL made into a plugin, with one file for each process.
"""

import os
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nccl_base.libraries import plugin_path
from nccl_base.trace_folders import staged
from nccl_sim.host.child import call_in_child, nvidia_plugin_settings
from nccl_sim.host.guarded_heap import guarded_heap_settings
from nccl_sim.tape.player import PlayedFile, first_init, play_file
from nccl_sim.tape.reader import TapeFile, process_files


@dataclass(frozen=True)
class Played:
    processes: int
    calls: int
    cut_short: list[str]  # The files that ended in mid-line.


def replay(tape: Path, output: Path | None, plugin: Path) -> Played:
    """Play all of a tape's files. Nothing is added to `output` unless every one of them plays."""
    files = process_files(tape)
    began_ns = min(first_init(TapeFile(file))["t"] for file in files)
    play = partial(
        play_file,
        plugin=plugin.resolve(),
        run_id=uuid.uuid4().hex,
        nccl_version=_version_in_name(files[0].resolve().parent.name),
        unix_offset_ns=time.time_ns() - began_ns,
    )
    with staged(output) as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        environment = {"NCCL_PROF_DIR": str(folder), **nvidia_plugin_settings()}
        if plugin != plugin_path():
            environment |= guarded_heap_settings()

        def play_in_child(file: Path) -> PlayedFile:
            what = f"played {file} into the plugin"
            return call_in_child(partial(play, file), environment, what)

        results = dict(zip(files, pool.map(play_in_child, files), strict=True))
    return Played(
        processes=len(files),
        calls=sum(result.n_calls for result in results.values()),
        cut_short=[str(file) for file, result in results.items() if result.is_cut_short],
    )


def _version_in_name(folder: str) -> int:
    """Read NCCL's version, as ncclGetVersion gives it, from a tape's name. Returns -1 if absent.

    Tapes are named RELEASE-ABI-JOB-RANKS, such as 2.27.7-v4-mixed-2procs.
    """
    match = re.match(r"(\d)\.(\d\d)\.(\d\d?)-v\d", folder)
    if match is None:
        return -1
    major, minor, patch = map(int, match.groups())
    return major * 10_000 + minor * 100 + patch
