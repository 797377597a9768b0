"""Calls libnccl-prof-counters.so, our C++ library that samples GPUs through NVIDIA's CUPTI.

The structures mirror csrc/abi/counters.h, which describes their fields. A *handler* is a Python
function that the library calls, on one of its own threads, with a batch of samples.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_double, c_int64, c_uint64, c_void_p
from functools import cache
from typing import TYPE_CHECKING, Any

from nccl_base.errors import Error
from nccl_base.libraries import plugin_path

if TYPE_CHECKING:
    from typing_extensions import Self

_NOT_BUILT = (
    "this nccl-prof was built without CUPTI's headers. Install them (pip install "
    "nvidia-cuda-cupti nvidia-cuda-runtime, or set CUDA_HOME), and then nccl-prof again."
)


class SamplerSettings(ctypes.Structure):
    _fields_ = [
        ("buffer_bytes", c_uint64),
        ("interval_us", c_uint64),
        ("decode_ms", c_uint64),
        ("samples", c_uint64),
        ("devices_per_thread", c_uint64),
    ]


class MetricBatch(ctypes.Structure):
    _fields_ = [
        ("device", c_int64),
        ("metrics", c_char_p),
        ("n_metrics", c_uint64),
        ("n_samples", c_uint64),
        ("times_ns", POINTER(c_int64)),
        ("values", POINTER(c_double)),
        ("n_overflows", c_uint64),
        ("failure", c_char_p),
    ]


class _PcRow(ctypes.Structure):
    _fields_ = [
        ("module", c_uint64),
        ("function", c_char_p),
        ("address", c_uint64),
        ("reason", c_char_p),
        ("n_samples", c_uint64),
    ]


class PcBatch(ctypes.Structure):
    _fields_ = [
        ("device", c_int64),
        ("n_rows", c_uint64),
        ("rows", POINTER(_PcRow)),
        ("n_dropped", c_uint64),
        ("failure", c_char_p),
    ]


@cache
def _library() -> ctypes.CDLL:
    given = os.environ.get("NCCL_PROF_COUNTERS")
    path = given or plugin_path().with_name("libnccl-prof-counters.so")
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        is_missing = not given and not os.path.exists(path)  # noqa: PTH110 (it may be text)
        raise Error(_NOT_BUILT if is_missing else f"cannot load {error}.") from None


def call(name: str, *arguments: object) -> None:
    """Call the library's function `nccl_prof_NAME`, which returns null or an error message."""
    function = getattr(_library(), f"nccl_prof_{name}")
    function.restype = c_char_p
    encoded = [each.encode() if isinstance(each, str) else each for each in arguments]
    failure = function(*encoded)
    if failure is not None:
        raise Error(failure.decode(errors="replace"))


def call_for_table(name: str, *arguments: object) -> list[list[str]]:
    """Call a function that answers with lines of tab-separated text, and return their fields."""
    answer = c_char_p()
    call(name, *arguments, ctypes.byref(answer))
    text = (answer.value or b"").decode(errors="replace")
    return [line.split("\t") for line in text.splitlines()]


def device_number(device: object) -> int:
    """Return a GPU's number, after checking that it fits the library's `int`."""
    if not isinstance(device, int) or not 0 <= device < 2**31:
        raise Error(f"{device!r} is not a GPU's number.")
    return device


class _HandlerState(threading.local):
    """Records whether this thread is running a handler, which must not call the library again."""

    is_inside = False


_handler_state = _HandlerState()


class Service:
    """A sampler in the library, which delivers batches on its own threads until it is closed.

    `kind` is the prefix of its functions' names. An exception cannot pass through the library's
    threads, so the first one is kept, and is raised by the next call such as `stop`.
    """

    def __init__(
        self,
        kind: str,
        batch_type: type[ctypes.Structure],
        on_batch: Callable[[Any], None],
        *settings: object,
    ) -> None:
        self._kind, self._handle, self._pid = kind, c_void_p(), os.getpid()
        self._failure: BaseException | None = None
        self._lock = threading.RLock()

        def receive(pointer: Any) -> None:
            _handler_state.is_inside = True
            try:
                if (failure := pointer.contents.failure) is not None:
                    raise Error(failure.decode(errors="replace"))
                on_batch(pointer.contents)
            except BaseException as error:
                self._failure = self._failure or error
            finally:
                _handler_state.is_inside = False

        self._callback = ctypes.CFUNCTYPE(None, POINTER(batch_type))(receive)
        call(f"{kind}_open", *settings, self._callback, ctypes.byref(self._handle))
        # The library's threads must not call into Python once it has begun to shut down.
        atexit.register(self.close)

    def _perform(self, action: str, *arguments: object) -> None:
        """Call `nccl_prof_KIND_ACTION`, and raise any exception kept from the library's threads."""
        if _handler_state.is_inside:
            raise Error(f"a handler cannot {action} sampling, which would wait for the handler.")
        if os.getpid() != self._pid:
            raise Error(
                f"cannot {action}: it belongs to the process that this one was forked from."
            )
        with self._lock:
            if not (handle := self._handle) and action != "close":
                raise Error(f"cannot {action}: it is closed.")
            # Forget the handle before the call, since a signal may raise an exception as the call
            # returns. The handle must not be closed twice.
            if action == "close":
                self._handle = c_void_p()
            if handle:
                call(f"{self._kind}_{action}", handle, *arguments)
            failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def start(self) -> None:
        self._perform("start")

    def stop(self) -> None:
        """Stop sampling, and wait until every sample is delivered. It can be started again."""
        self._perform("stop")

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._perform("close")
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
