"""Runs a function in a child process, because a plugin reads its settings once and may crash.

The parent pickles the function into a scratch folder, and the child pickles the result there.
"""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

from nccl_base.errors import Error
from nccl_base.libraries import cuda_stand_ins_path
from nccl_sim import _host
from nccl_sim.host.python_plugin import NEWEST_ABI

_T = TypeVar("_T")

_CUDA_LIBRARY_NAMES = (
    "libcuda.so",
    "libcuda.so.1",
    "libcudart.so",
    "libcudart.so.11.0",
    "libcudart.so.12",
    "libcudart.so.13",
)
_STDERR = 2
_PR_SET_PDEATHSIG = 1
# NVIDIA's plugins do nothing until they are told to.
_NVIDIA_PLUGIN_SETTINGS = {
    "NCCL_INSPECTOR_ENABLE": "1",
    "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS": "500",
    "NCCL_INSPECTOR_DUMP_MIN_SIZE_BYTES": "0",
    "NCCL_PROFILE_EVENT_MASK": str(2**15 - 1),  # Every event type.
}


def nvidia_plugin_settings() -> dict[str, str]:
    """Return the variables that turn NVIDIA's plugins on. Values that the user has set are kept."""
    return {name: os.environ.get(name, value) for name, value in _NVIDIA_PLUGIN_SETTINGS.items()}


def describe_status(status: int) -> str:
    """Describe a process's return code, which is negative if a signal killed it."""
    return f"exit status {status}" if status >= 0 else signal.strsignal(-status) or "a signal"


@dataclass(frozen=True)
class Child(Generic[_T]):
    """A child process that is running a function, and the folder where it leaves the result."""

    process: "subprocess.Popen[bytes]"
    folder: Path

    @property
    def has_returned(self) -> bool:
        return (self.folder / "result").exists()

    def wait(self, seconds: float) -> None:
        """Wait until the process exits, or until `seconds` have passed."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)

    def result(self) -> _T:
        """Return what the function returned, or raise the Error that it raised."""
        result: _T | Error = pickle.loads((self.folder / "result").read_bytes())
        if isinstance(result, Error):
            raise result
        return result


@contextmanager
def start_child(
    function: Callable[[], _T],
    environment: Mapping[str, str],
    output: IO[bytes] | None = None,
    run_in_scratch_folder: bool = False,
) -> Iterator[Child[_T]]:
    """Start a child that calls `function`, and kill it when the block ends.

    The child finds stand-ins in place of the CUDA libraries. What it prints goes to `output`, or
    else to our standard error.
    """
    with tempfile.TemporaryDirectory(prefix="nccl-sim-") as scratch:
        folder = Path(scratch)
        for name in _CUDA_LIBRARY_NAMES:
            (folder / name).symlink_to(cuda_stand_ins_path())
        (folder / "function").write_bytes(pickle.dumps(function))
        libraries = os.pathsep.join(filter(None, [scratch, os.environ.get("LD_LIBRARY_PATH")]))
        # The child must find the same packages as this process, wherever it runs.
        packages = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)  # noqa: PTH100
        ours = {"LD_LIBRARY_PATH": libraries, "PYTHONPATH": packages, "OPENBLAS_NUM_THREADS": "1"}
        with subprocess.Popen(
            [sys.executable, "-m", __name__, scratch],
            env={**os.environ, **environment, **ours},
            cwd=scratch if run_in_scratch_folder else None,
            stdin=subprocess.DEVNULL,
            stdout=output or _STDERR,  # What a plugin prints must not get into a command's JSON.
            stderr=output,
        ) as process:
            try:
                yield Child(process, folder)
            finally:
                process.kill()


def call_in_child(
    function: Callable[[], _T], environment: Mapping[str, str], what: str, advice: str = ""
) -> _T:
    """Call `function` in a child and return its result.

    If the child crashes, the error says "the process that `what` failed", and ends with `advice`.
    """
    with start_child(function, environment) as child:
        status = child.process.wait()
        if status == -signal.SIGINT:
            raise KeyboardInterrupt
        if status != 0 or not child.has_returned:
            raise Error(f"the process that {what} failed: {describe_status(status)}.{advice}")
        return child.result()


def load_plugin(library: Path, abi: int = 0) -> _host.Plugin:
    """Load a plugin at one version of the ABI. With `abi` 0, use the newest that it exports."""
    # Some plugins count on the application to have loaded CUDA.
    ctypes.CDLL(str(cuda_stand_ins_path()), ctypes.RTLD_GLOBAL)
    try:
        return _host.Plugin(str(library), abi)
    except RuntimeError as error:
        raise Error(f"{error}.") from None


def exported_versions(library: Path) -> list[int]:
    """Load a plugin, and return the versions of the profiler ABI that it exports."""
    load_plugin(library)
    loaded = ctypes.CDLL(str(library))
    return [v for v in range(1, NEWEST_ABI + 1) if hasattr(loaded, f"ncclProfiler_v{v}")]


def _main(folder: Path) -> None:
    """Call the pickled function in the child, and leave its result or its Error in `folder`."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # Die when the parent does.
    try:
        result: Any = pickle.loads((folder / "function").read_bytes())()
    except Error as error:
        result = error
    except MemoryError:
        result = Error("out of memory. Use fewer ranks, or less in each step.")
    # The rename makes sure that the parent never sees half a result.
    (folder / "partial").write_bytes(pickle.dumps(result))
    (folder / "partial").rename(folder / "result")


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
