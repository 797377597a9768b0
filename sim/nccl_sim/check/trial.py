"""Plays one tape into a plugin and measures it. This runs in a child, which the plugin may kill.

A *tape* is a list of NCCL's calls to a profiler plugin. It has an *opening* that makes the
communicators, a *body* of operations that can be repeated, and a *closing*.
"""

import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy as np

from nccl_sim.check.tapes import N_RANKS, Tape
from nccl_sim.host.guarded_heap import stop_guarding_heap
from nccl_sim.tape.player import Player, TapeThreads, load_guarded
from nccl_sim.tape.reader import Call

# Memory is measured after each round. A round ends at whichever of these comes first.
_ROUND_OPS = 25_000
_ROUND_SECONDS = 0.5
# Memory has stopped growing once it stays flat for this many operations.
_FLAT_OPS = 2 * _ROUND_OPS
# It is flat while it grows by less than the larger of these.
_MIN_GROWTH_BYTES_PER_OP = 4
_MIN_GROWTH_BYTES = 64 << 10
# A plugin's pools and buffers have until one of these limits to fill up.
_MAX_ROUNDS = 40
_MAX_GROWTH_BYTES = 512 << 20
_MAX_GROWTH_SECONDS = 10

# Mode.COST repeats the body for this long, and at least this many times.
_COST_SECONDS = 0.5
_MIN_COST_REPEATS = 3
# A pause between repeats lets the plugin's own threads keep up. Otherwise a plugin that drops
# events when it falls behind would look cheap.
_COST_PAUSE_SECONDS = 0.002

# In Mode.THREADS, each rank has a thread, which stops at whichever of these comes first.
_THREAD_OPS = 10 * _ROUND_OPS
_THREAD_SECONDS = 0.5

# The time on the GPU's clock between the end of one repeat and the start of the next.
_REPEAT_GAP_NS = 1_000_000

# A trial keeps its progress in a mapped file, where the parent can still read it after a crash.
# The file holds two int64 values: the tape's current line, and the number of repeats so far.
PROGRESS_SHAPE = (2,)
LINE = 0
REPEAT = 1
# These stand in for the line before the first call and after the last.
LOADING = 0
EXITING = -1


class Mode(Enum):
    """Says what a trial does after it has played the tape's body once."""

    ONCE = "once"  # Nothing.
    MEMORY = "memory"  # Repeat the body and watch for a leak.
    THREADS = "threads"  # Repeat the body on several threads at once.
    COST = "cost"  # Repeat the body and time it.


@dataclass(frozen=True)
class TrialResult:
    mask: int  # The events that the plugin asked for.
    n_failed_inits: int
    n_null_contexts: int  # Calls of init that succeeded, but gave a null context.
    n_null_groups: int  # Group events that got a null handle.
    growth_bytes_per_op: float | None  # None if memory stopped growing, or was not watched.
    cost_ns_per_op: float | None
    n_ops: int


def _private_bytes() -> int:
    """Return this process's resident memory, without shared pages such as those of mapped files."""
    _, resident, shared, *_ = Path("/proc/self/statm").read_text().split()
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


def _count_ops(calls: list[Call]) -> int:
    """Count operations by their most frequent event, as a plugin may ask for only some events."""
    starts = Counter(call["type"] for call in calls if call["call"] == "start")
    n_tasks = starts["Coll"] + starts["P2p"] + starts["CeColl"]
    n_api_calls = starts["CollApi"] + starts["P2pApi"]
    return max(n_tasks, n_api_calls, starts["Group"], starts["GroupApi"], 1)


class _Repeater:
    """Plays a tape's body again and again, with later sequence numbers and times each time."""

    def __init__(
        self, player: Player, tape: Tape, progress: np.ndarray, context: int | None = None
    ) -> None:
        self._player = player
        self._progress = progress
        self._batch = player.make_batch(enumerate(tape.body, len(tape.opening) + 1), context)
        first_ns = min(call["t"] for call in tape.body)
        self._period_ns = tape.body[-1]["t"] - first_ns + _REPEAT_GAP_NS
        self.ops_per_repeat = _count_ops(tape.body)
        self.n_repeats = 0

    def repeat(self) -> None:
        self.n_repeats += 1
        self._progress[REPEAT] += 1
        seq_offset = self.n_repeats * self.ops_per_repeat
        timer_offset = self.n_repeats * self._period_ns
        self._batch.play(self._player.plugin, seq_offset, timer_offset, self._progress)

    def run(self, max_ops: int, max_seconds: float) -> int:
        """Repeat until either limit is reached, and return the number of operations played."""
        deadline = time.monotonic() + max_seconds
        n_ops = 0
        while n_ops < max_ops and time.monotonic() < deadline:
            self.repeat()
            n_ops += self.ops_per_repeat
        return n_ops


def _growth_bytes_per_op(repeater: _Repeater) -> float | None:
    """Return the rate at which the process's memory grows, or None if it stops growing.

    A plugin may fill pools and buffers for a while, which is not a leak. So growth counts only if
    it has not stopped by the time that one of the limits is reached.
    """
    repeater.run(_ROUND_OPS, _ROUND_SECONDS)  # Warm up.
    first_bytes = last_bytes = _private_bytes()
    deadline = time.monotonic() + _MAX_GROWTH_SECONDS
    n_growing_ops = 0  # Up to the last time that memory grew.
    n_flat_ops = 0  # Since then.
    for _ in range(_MAX_ROUNDS):
        n_flat_ops += repeater.run(_ROUND_OPS, _ROUND_SECONDS)
        now_bytes = _private_bytes()
        if now_bytes - last_bytes >= max(_MIN_GROWTH_BYTES_PER_OP * n_flat_ops, _MIN_GROWTH_BYTES):
            last_bytes = now_bytes
            n_growing_ops += n_flat_ops
            n_flat_ops = 0
        elif n_flat_ops >= _FLAT_OPS:
            return None
        if now_bytes - first_bytes > _MAX_GROWTH_BYTES or time.monotonic() > deadline:
            break
    return (last_bytes - first_bytes) / n_growing_ops if n_growing_ops > n_flat_ops else None


def _cost_ns_per_op(repeater: _Repeater) -> float:
    """Return the time that one operation's calls take, in the fastest repeat."""
    durations_ns: list[int] = []
    deadline = time.monotonic() + _COST_SECONDS
    while time.monotonic() < deadline or len(durations_ns) < _MIN_COST_REPEATS:
        began_ns = time.perf_counter_ns()
        repeater.repeat()
        durations_ns.append(time.perf_counter_ns() - began_ns)
        time.sleep(_COST_PAUSE_SECONDS)
    return min(durations_ns) / repeater.ops_per_repeat


def run_trial(library: Path, abi: int, tape: Tape, mode: Mode, progress_file: Path) -> TrialResult:
    """Play a tape's opening and body, repeat the body as `mode` says, and play the closing."""
    progress = np.memmap(progress_file, np.int64, "r+", shape=PROGRESS_SHAPE)
    player = Player(lambda: load_guarded(library, abi), tape.opening[0]["pid"])
    threads = TapeThreads()

    def play_line(line: int, call: Call) -> None:
        progress[LINE] = line
        player.play(call)

    n_played = threads.play(enumerate(tape.opening + tape.body, 1), play_line)
    mask = player.plugin.mask
    growth_bytes = cost_ns = None
    repeaters = []
    if tape.body:
        stop_guarding_heap()  # Guarding takes too much time and memory for what is measured next.
        if mode is Mode.THREADS:
            inits = tape.opening[-N_RANKS:]
            repeaters = [_Repeater(player, tape, progress, init["context"]) for init in inits]
            with ThreadPoolExecutor(N_RANKS) as pool:
                list(pool.map(lambda each: each.run(_THREAD_OPS, _THREAD_SECONDS), repeaters))
        else:
            repeaters = [_Repeater(player, tape, progress)]
        if mode is Mode.MEMORY:
            growth_bytes = _growth_bytes_per_op(repeaters[0])
        elif mode is Mode.COST:
            cost_ns = _cost_ns_per_op(repeaters[0])
    threads.play(enumerate(tape.closing, n_played + 1), play_line)
    progress[LINE] = EXITING
    player.unload()
    return TrialResult(
        mask=mask,
        n_failed_inits=player.n_failed_inits,
        n_null_contexts=player.n_null_contexts,
        n_null_groups=player.n_null_groups,
        growth_bytes_per_op=growth_bytes,
        cost_ns_per_op=cost_ns,
        n_ops=sum((each.n_repeats + 1) * each.ops_per_repeat for each in repeaters),
    )
