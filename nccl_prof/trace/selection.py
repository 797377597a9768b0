"""Decodes a trace's streams: all of them, or only their ends."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from nccl_prof.trace.files import Part, from_last
from nccl_prof.trace.streams import Process, decode

_T = TypeVar("_T")
_R = TypeVar("_R")

# A stream cannot be read from less than its last segment, which is up to about this long.
_SEGMENT_BYTES = 64 << 10
_MOST_THREADS = 8


@dataclass(frozen=True)
class Window:
    last_ns: int | None = None
    budget_bytes: int | None = None
    run_id: str | None = None  # If any stream has this one, the others are left out.


def in_parallel(function: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS)) as pool:
        return list(pool.map(function, items))


def _decode_from(parts: list[Part], is_early: Callable[[Part, int], bool]) -> Process:
    kept = from_last(parts, is_early)
    return decode(kept, skipped_start=kept[0] is not parts[0])


def _last_write_unix_ns(parts: list[Part]) -> int:
    process = _decode_from(parts, lambda part, bytes_left: True)
    return process.last_write_ns + process.unix_offset_ns


def decode_window(streams: list[list[Part]], window: Window) -> tuple[list[Process], list[Part]]:
    """The decoded streams, and the first part of each that the budget left out."""
    streams = (
        [s for s in streams if s[0].process.text("run_id") == window.run_id] or streams
        if window.run_id
        else streams
    )
    if window.last_ns is not None:
        since_ns = max(in_parallel(_last_write_unix_ns, streams)) - window.last_ns
        return in_parallel(
            lambda parts: _decode_from(parts, lambda p, _: p.process.count("unix_ns") <= since_ns),
            streams,
        ), []
    if window.budget_bytes is None:
        return in_parallel(decode, streams), []
    most = window.budget_bytes // _SEGMENT_BYTES
    streams = sorted(streams, key=lambda parts: parts[0].process.count("launcher_rank"))
    share = window.budget_bytes // min(len(streams), most)
    return in_parallel(
        lambda parts: _decode_from(parts, lambda _, bytes_left: bytes_left >= share), streams[:most]
    ), [parts[0] for parts in streams[most:]]
