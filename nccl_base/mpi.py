"""Loads mpi4py, and finds out about the MPI job that this process belongs to."""

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

from nccl_base.errors import Error
from nccl_base.extras import require

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# Each of these variables is set by only one MPI's launcher. The values name that MPI's library.
_LIBRARY_NAMES = {
    "OMPI_COMM_WORLD_SIZE": ("libmpi.so.40",),
    "MPI_LOCALNRANKS": ("libmpi.so.12", "libmpich.so.12"),
}
# With these variables, a user tells mpi4py which MPI to load.
_LIBRARY_VARIABLE = "MPI4PY_LIBMPI"
_ABI_VARIABLE = "MPI4PY_MPIABI"


def launched_size() -> int:
    """Return how many ranks the launcher started, or 1 if there is no launcher."""
    sizes = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    return next((int(size) for size in sizes if size.isdecimal()), 1)


def _find_launchers_library() -> str | None:
    """Find the launcher's MPI library, in the Python environment or else on the system."""
    variable = next((name for name in _LIBRARY_NAMES if name in os.environ), None)
    if variable is None:
        return None
    names = _LIBRARY_NAMES[variable]
    in_environment = [str(Path(sys.exec_prefix, "lib", name)) for name in names]
    for path in (*in_environment, *names):
        try:
            ctypes.CDLL(path)
        except OSError:
            continue
        return path
    return None


def library(needed_by: str) -> Any:
    """Import and return mpi4py.MPI. `needed_by` names the feature, for the error if that fails.

    mpi4py's wheels load the first MPI that they find, so this points them at the launcher's.
    """
    is_chosen = (
        "mpi4py.MPI" in sys.modules
        or _LIBRARY_VARIABLE in os.environ
        or _ABI_VARIABLE in os.environ
    )
    path = None if is_chosen else _find_launchers_library()
    if path:
        os.environ[_LIBRARY_VARIABLE] = path
    try:
        return require("mpi4py.MPI", "[mpi]", needed_by)
    finally:
        if path:
            del os.environ[_LIBRARY_VARIABLE]


def world(needed_by: str) -> Any:
    """Return mpi4py's COMM_WORLD, after checking that it belongs to the launcher's MPI."""
    comm = library(needed_by).COMM_WORLD
    if comm.size == 1 and launched_size() > 1:
        raise Error(
            f"the launcher started {launched_size()} ranks, but mpi4py sees 1. It loaded another "
            f"MPI: use that one's mpiexec, or set {_LIBRARY_VARIABLE} to this launcher's libmpi."
        )
    return comm


def is_non_root_rank() -> bool:
    """Tell whether this process is an MPI rank other than 0. Only rank 0 should print."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return False
    return bool(mpi.COMM_WORLD.rank > 0)
