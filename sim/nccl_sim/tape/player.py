"""Plays one process of a tape into a plugin. `replay` runs it in a process of its own.

A *tape* records every call that NCCL made into a plugin. It gives each context and each event's
handle a number, in place of the pointer that the plugin returned.
"""

import ctypes
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nccl_base.errors import Error
from nccl_sim import _host
from nccl_sim.host.child import load_plugin
from nccl_sim.host.guarded_heap import guard_heap_of
from nccl_sim.host.python_plugin import NEWEST_ABI
from nccl_sim.tape.reader import Call, TapeFile

# If a tape has more threads than this, the rest share the first one.
MAX_THREADS = 256
# A tape numbers its contexts and handles. A value this high that it never defined is a raw pointer,
# such as another process's, and is passed to the plugin as it is.
MIN_RAW_POINTER = 2**32

# The pause after a plugin is unloaded. If the plugin left a thread running, this gives that thread
# time to crash.
_UNLOADED_SECONDS = 0.02
# A tape does not keep what a NetPlugin event points to. This is a request with nothing in it.
_NET_REQUEST = ctypes.create_string_buffer(b"\1", 64)

# Maps a tape's keys, which are NCCL's own names, to the fields of `_host.Event`.
_EVENT_FIELDS = {
    "parent": "parent",
    "parentGroup": "group",
    "rank": "rank",
    "id": "net_id",
    "tsCpu": "cpu_ns",
    "name": "comm_name",
    "commHash": "comm_id",
    "func": "func",
    "datatype": "dtype",
    "algo": "algo",
    "proto": "proto",
    "kernelVariant": "variant",
    "phaseName": "variant",
    "syncStrategy": "variant",
    "seqNumber": "seq",
    "count": "count",
    "userTag": "user_tag",
    "stream": "stream",
    "peer": "peer",
    "root": "peer",
    "nChannels": "n_channels",
    "nWarps": "n_warps",
    "isSymColl": "symmetric",
    "graphCaptured": "captured",
    "groupDepth": "depth",
    "channelId": "channel",
    "phase": "phase",
    "phaseId": "phase",
    "pTimer": "timer",
    "pid": "pid",
    "nSteps": "steps",
    "step": "steps",
    "chunkSize": "chunk_bytes",
    "isSend": "is_send",
}
_BOOLEAN_FIELDS = {"symmetric", "captured", "is_send"}
_STATE_VALUE_KEYS = ("pTimer", "transSize", "appendedProxyOps")
# The word of NCCL_PROF_EVENTS that asks for each event type.
_EVENT_WORDS = {
    "ProxyStep": "net",
    "KernelPhase": "phases",
    "KernelLaunch": "launches",
    "ProxyCtrl": "proxy",
}


@dataclass(frozen=True)
class PlayedFile:
    n_calls: int
    is_cut_short: bool


class _BadCallError(Exception):
    """A call cannot be played. The caller adds the file and the line to the message."""


def load_guarded(library: Path, abi: int) -> _host.Plugin:
    """Load a plugin, and put its allocations on the guarded heap if that is preloaded.

    The guarded heap makes a plugin crash at once when it misuses its memory.
    """
    plugin = load_plugin(library, abi)
    guard_heap_of(library)
    return plugin


class Player:
    """Makes a tape's calls into a plugin, and maps the tape's numbers to the plugin's handles.

    `load` opens the plugin. Like NCCL, the player closes the plugin after its last communicator,
    and opens it again for the next one.
    """

    def __init__(self, load: Callable[[], _host.Plugin], tape_pid: int) -> None:
        self._load = load
        self._plugin: _host.Plugin | None = load()
        self._tape_pid = tape_pid
        self._contexts: dict[int, int | None] = {}  # None where init failed.
        self._handles: dict[int, int] = {}
        # NCCL would not have raised these events, because the plugin gave an ancestor no handle.
        self._never_raised: set[int] = set()
        self._handlers = {
            "init": self._init,
            "start": self._start,
            "state": self._state,
            "stop": self._stop,
            "finalize": self._finalize,
        }
        self.n_open_comms = 0
        self.n_failed_inits = 0
        self.n_null_contexts = 0
        self.n_null_groups = 0
        self.last_ns = 0

    @property
    def plugin(self) -> _host.Plugin:
        """Return the plugin, and load it again if it has been closed."""
        self._plugin = self._plugin or self._load()
        return self._plugin

    def unload(self) -> None:
        """Close the plugin, unless a communicator is open. Our own plugin always stays loaded."""
        if self._plugin and self.n_open_comms <= 0 and not self._plugin.takes_clock:
            self._plugin.close()
            self._plugin = None
            time.sleep(_UNLOADED_SECONDS)

    def play(self, call: Call) -> None:
        self.last_ns = max(self.last_ns, call["t"])
        _host.set_clock(call["t"])
        self._handlers[call["call"]](call)

    def make_batch(self, lines: Iterable[tuple[int, Call]], context: int | None) -> _host.CallBatch:
        """Pack starts, states and stops that have been played, so that C++ can repeat them fast.

        If `context` is given, the starts use that context in place of their own.
        """
        batch = _host.CallBatch()
        for number, handle in self._handles.items():
            batch.set_handle(number, handle)
        for line, call in lines:
            if call["call"] == "state":
                batch.add_state(line, call["handle"], call["state"], *_state_arguments(call))
            elif call["call"] == "stop":
                batch.add_stop(line, call["handle"])
            elif (owner := self._context(context or call["context"])) is not None:
                batch.add_start(line, call["handle"], owner, self._event(call))
        return batch

    def _init(self, call: Call) -> None:
        if self._contexts and self.n_open_comms == 0:
            self.unload()
        context = self.plugin.init(
            call.get("commId", 0),
            call.get("commName"),
            call.get("nNodes", 0),
            call.get("nRanks", 0),
            call.get("rank", 0),
        )
        self._contexts[call["context"]] = context
        self.n_open_comms += 1
        if context is None:
            self.n_failed_inits += 1
        elif context == 0:
            self.n_null_contexts += 1

    def _context(self, number: int) -> int | None:
        """Return the plugin's context for a tape's number, or None if its init failed."""
        return self._contexts.get(number, number if number >= MIN_RAW_POINTER else 0)

    def _handle(self, number: int) -> int:
        """Return the plugin's handle for a tape's number. A raw pointer is passed on as it is."""
        return self._handles.get(number, number if number >= MIN_RAW_POINTER else 0)

    def _event(self, call: Call) -> _host.Event:
        """Build the event of a start. Its parent and its group are still the tape's numbers."""
        if call["type"] not in _host.EVENT_TYPES:
            raise _BadCallError(f"{call['type']!r} is not one of NCCL's event types")
        event = _host.Event()
        event.type = _host.EVENT_TYPES[call["type"]]
        for key, value in call.items():
            if (field := _EVENT_FIELDS.get(key)) is not None:
                try:
                    setattr(event, field, bool(value) if field in _BOOLEAN_FIELDS else value)
                except TypeError:
                    raise _BadCallError(f'"{key}" cannot be {json.dumps(value)}') from None
        if event.pid in (0, self._tape_pid):
            event.pid = os.getpid()
        event.net_data = ctypes.addressof(_NET_REQUEST)
        return event

    def _start(self, call: Call) -> None:
        """Start an event, unless NCCL would not raise it because its parent has a null handle."""
        event = self._event(call)
        has_null_parent = self._handles.get(event.parent) == 0
        if has_null_parent and (
            event.parent in self._never_raised
            or _host.needs_parent(self.plugin.version, event.type)
        ):
            self._never_raised.add(call["handle"])
            self._handles[call["handle"]] = 0
            return
        self._never_raised.discard(call["handle"])
        # The parent of another process's event stays a meaningless pointer, as it is in NCCL.
        if event.pid == os.getpid():
            event.parent = self._handle(event.parent)
        event.group = self._handle(event.group)
        context = self._context(call["context"])
        handle = 0 if context is None else self.plugin.start(context, event)
        self._handles[call["handle"]] = handle
        if handle == 0 and call["type"] == "Group":
            self.n_null_groups += 1

    def _state(self, call: Call) -> None:
        if handle := self._handles.get(call["handle"]):
            self.plugin.state(handle, call["state"], *_state_arguments(call), call.get("tsCpu", 0))

    def _stop(self, call: Call) -> None:
        if handle := self._handles.get(call["handle"]):
            self.plugin.stop(handle, call.get("tsCpu", 0))

    def _finalize(self, call: Call) -> None:
        if (context := self._contexts.get(call["context"])) is not None:
            self.plugin.finalize(context)
        self.n_open_comms -= 1


def _state_arguments(call: Call) -> tuple[int | None, int]:
    """Return a state's value and its number of steps. The value is None if NCCL passed null."""
    steps = call.get("steps", 0)
    for key in _STATE_VALUE_KEYS:
        if key in call:
            return call[key], steps
    return (None if "args" in call else 0), steps


class TapeThreads:
    """Keeps a real thread for each thread of a tape, since a plugin may keep state by thread."""

    def __init__(self) -> None:
        self._by_name: dict[str, ThreadPoolExecutor] = {}

    def _thread(self, name: str) -> ThreadPoolExecutor:
        if name not in self._by_name and len(self._by_name) < MAX_THREADS:
            self._by_name[name] = ThreadPoolExecutor(1)
        return self._by_name.get(name) or next(iter(self._by_name.values()))

    def play(self, lines: Iterable[tuple[int, Call]], play: Callable[[int, Call], None]) -> int:
        """Play the lines one at a time and in order, each on its thread. Returns their number."""
        n_calls = 0
        for name, run in itertools.groupby(lines, lambda line: str(line[1].get("thread"))):
            # The map is lazy, so the calls happen on the thread that turns it into a list.
            calls = itertools.starmap(play, run)
            n_calls += len(self._thread(name).submit(list, calls).result())
        return n_calls


def _events_setting(mask: int) -> str:
    """Return the NCCL_PROF_EVENTS that matches a tape's mask, so the trace says what was on."""
    words = [word for kind, word in _EVENT_WORDS.items() if mask & _host.EVENT_TYPES[kind]]
    return ",".join([*words, "channels" if mask & _host.EVENT_TYPES["KernelCh"] else "-channels"])


def _play_line(player: Player, tape: TapeFile, number: int, call: Call) -> None:
    """Play one call, and turn a mistake in it into an Error that names its line."""
    try:
        player.play(call)
    except KeyError as missing:
        raise tape.error(number, f'a "{call["call"]}" needs "{missing.args[0]}"') from None
    except TypeError:
        raise tape.error(number, "a value is of the wrong type, or out of range") from None
    except _BadCallError as error:
        raise tape.error(number, str(error)) from None


def first_init(tape: TapeFile) -> Call:
    """Return a tape's first call, after checking that it is a valid init."""
    number, call = next(tape.calls(), (0, None))
    if call is None:
        raise Error(f"{tape.path} holds no calls.")
    if call["call"] != "init":
        raise tape.error(number, 'a tape starts with an "init"')
    abi = call.get("abi")
    if not isinstance(abi, int) or not 1 <= abi <= NEWEST_ABI:
        raise tape.error(number, f'"abi" is {json.dumps(abi)}, and must be 1 to {NEWEST_ABI}')
    for key in ("pid", "mask"):
        if not isinstance(call.get(key, 0), int) or not 0 <= call.get(key, 0) < 2**31:
            raise tape.error(number, f'"{key}" cannot be {json.dumps(call[key])}')
    return call


def play_file(
    path: Path, plugin: Path, run_id: str, nccl_version: int, unix_offset_ns: int
) -> PlayedFile:
    """Play one file of a tape into a plugin, in this process.

    `run_id`, `nccl_version` and `unix_offset_ns` only label the trace that our own plugin writes.
    """
    tape = TapeFile(path)
    init = first_init(tape)
    os.environ["NCCL_PROF_EVENTS"] = _events_setting(init.get("mask", -1))
    player = Player(partial(load_guarded, plugin, init["abi"]), init.get("pid", 0))
    is_our_plugin = player.plugin.takes_clock  # Only ours accepts the tape's clock.
    if is_our_plugin:
        _host.set_clock(init["t"])
        player.plugin.add_process(
            source="replay",
            host="tape",
            run_id=run_id,
            pid=init.get("pid", -1),
            nccl_version=nccl_version,
            unix_offset_ns=unix_offset_ns,
        )
    n_calls = TapeThreads().play(tape.calls(), partial(_play_line, player, tape))
    _host.set_clock(player.last_ns)
    # A tape does not say how its process ended. One that left a communicator open counts as killed.
    has_exited = player.n_open_comms <= 0
    if is_our_plugin and (error_number := player.plugin.flush(0, exited=has_exited)):
        raise Error(f"cannot write the trace: {os.strerror(error_number)}.")
    player.unload()
    return PlayedFile(n_calls, tape.cut_short)
