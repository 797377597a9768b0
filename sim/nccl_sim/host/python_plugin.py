"""Lets a profiler plugin be written in Python.

A *tape* is a recording of the calls that NCCL made into a plugin, with one JSON object on each
line. The simulator passes its calls to Python in the same form.
"""

import json
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from nccl_base.errors import Error
from nccl_sim import _host
from nccl_sim.config import shown, suggestion

NEWEST_ABI = _host.NEWEST_ABI

# Only these have children that may start after they stop.
_TYPES_WITH_LATE_CHILDREN = ("Group", "Coll", "P2p", "CollApi", "P2pApi")
# The C++ extension has room for only one `listener_plugin` at a time.
_listener_lock = threading.RLock()

_ChannelKey = tuple[int, int]  # A context and a channel id.


class Plugin:
    """The base class of a plugin in Python. Override any of its methods.

    Each `call` is a line of a tape, as a dict.
    """

    # The event types to ask for. NCCL raises their parents too.
    events: Collection[str] = tuple(_host.EVENT_TYPES)

    def init(self, call: dict[str, Any]) -> Any:
        """Handle a new communicator, and return the context that its later calls get."""
        return call

    def start(self, context: Any, call: dict[str, Any]) -> Any:
        """Handle the start of an event and return its handle, or None for a null handle.

        The event's children get that handle as their `parent`.
        """
        return call

    def state(self, handle: Any, call: dict[str, Any]) -> None:
        """Handle a change in an event's state. `handle` is what `start` returned for it."""

    def stop(self, handle: Any, call: dict[str, Any]) -> None:
        """Handle the end of an event. `handle` is what `start` returned for it."""

    def finalize(self, context: Any, call: dict[str, Any]) -> None:
        """Handle the end of a communicator. `context` is what `init` returned for it."""


class Dispatcher:
    """Calls a Python plugin for each line of a tape.

    A tape refers to contexts and events by number. The plugin gets the objects that it returned for
    them instead.
    """

    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin
        self._contexts: dict[int, Any] = {}
        self._open: dict[int, Any] = {}
        self._parents: dict[int, Any] = {}  # These are kept after their stop, for late children.
        # NCCL up to 2.30 may stop a channel's latest event again, so that event's handle is kept.
        self._channel_of: dict[int, _ChannelKey] = {}
        self._stopped: dict[int, Any] = {}
        self._last_stopped: dict[_ChannelKey, int] = {}

    def __call__(self, line: str) -> bool:
        """Pass one line to the plugin. Returns False if the plugin gave a null handle."""
        call = json.loads(line)
        if call["call"] == "start":
            return self._start(call)
        if call["call"] == "state":
            self._plugin.state(self._handle(call["handle"]), call)
        elif call["call"] == "stop":
            self._stop(call)
        elif call["call"] == "init":
            number = call["context"]
            self._contexts[number] = self._plugin.init(call)
        else:
            self._plugin.finalize(self._contexts[call["context"]], call)
        return True

    def _handle(self, number: int) -> Any:
        return self._open.get(number, self._stopped.get(number))

    def _stop(self, call: dict[str, Any]) -> None:
        number = call["handle"]
        handle = self._handle(number)
        self._open.pop(number, None)
        if (channel := self._channel_of.pop(number, None)) is not None:
            self._stopped.pop(self._last_stopped.get(channel, 0), None)
            self._stopped[number] = handle
            self._last_stopped[channel] = number
        self._plugin.stop(handle, call)

    def _start(self, call: dict[str, Any]) -> bool:
        number = call["handle"]
        for key in ("parent", "parentGroup"):
            if key in call:
                call[key] = self._open.get(call[key], self._parents.get(call[key]))
        handle = self._plugin.start(self._contexts[call["context"]], call)
        if handle is not None:
            self._open[number] = handle
            if call["type"] in _TYPES_WITH_LATE_CHILDREN:
                self._parents[number] = handle
            elif call["type"] == "KernelCh":
                self._channel_of[number] = call["context"], call["channelId"]
        return handle is not None


def event_mask(events: Collection[str]) -> int:
    """Turn the names of event types into NCCL's activation mask."""
    mask = 0
    for name in [events] if isinstance(events, str) else events:
        if name not in _host.EVENT_TYPES:
            hint = suggestion(str(name), _host.EVENT_TYPES)
            raise Error(f"{shown(name)} is not one of NCCL's event types. {hint}")
        mask |= _host.EVENT_TYPES[name]
    return mask


@contextmanager
def listener_plugin(
    receive: Callable[[str], object], abi: int, mask: int
) -> Iterator[_host.Plugin]:
    """Make a native plugin that passes each call to `receive`, as a line of a tape.

    An `abi` of 0 means the newest. `mask` has a bit for each type of event to ask for.
    """
    with _listener_lock:
        yield _host.listen(receive, abi or NEWEST_ABI, mask)
