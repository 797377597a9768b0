"""Finds the shared libraries that were built with this package."""

from importlib.util import find_spec
from pathlib import Path

from nccl_base.errors import Error


def _find_library(package: str, name: str) -> Path:
    # An editable install keeps built files apart from the source, so start from a compiled module.
    host = find_spec("nccl_sim._host")
    if host and host.origin:
        path = Path(host.origin).parents[1] / package / name
        if path.is_file():
            return path.absolute()
    raise Error(f"{name} is not built. Install the package with `pip install .` or `make install`.")


def plugin_path() -> Path:
    """Return the path of the profiler plugin, which is the value for NCCL_PROFILER_PLUGIN."""
    return _find_library("nccl_prof", "libnccl-profiler-prof.so")


def tape_recorder_path() -> Path:
    """Return the path of the plugin that records NCCL's calls, so that they can be replayed."""
    return _find_library("nccl_prof", "libnccl-profiler-tape.so")


def cuda_stand_ins_path() -> Path:
    """Return the path of the CUDA stubs that let NVIDIA's plugins run with no GPU."""
    return _find_library("nccl_sim", "libcuda-stand-ins.so")


def guarded_heap_path() -> Path:
    """Return the path of the malloc that makes a plugin's memory errors crash at once."""
    return _find_library("nccl_sim", "libguarded-heap.so")
