import functools
import os
import time
from collections import defaultdict

import pytest

import nccl_prof
from programs import TAPES

LAUNCHER_PREFIXES = ("NCCL_PROF", "OMPI_COMM", "PMI", "SLURM_", "TORCHELASTIC", "RANK", "MASTER_")
NCCL_SETTINGS = ("NCCL_ALLGATHERV_ENABLE", "NCCL_ENV_PLUGIN")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Move all but n evenly spread cases of a test marked `quick(n)` to the slow tier."""
    cases = defaultdict(list)
    for item in items:
        is_in_another_tier = item.get_closest_marker("slow") or item.get_closest_marker("gpu")
        if (mark := item.get_closest_marker("quick")) and not is_in_another_tier:
            cases[item.function, mark.args[0]].append(item)
    for (_, n), own in cases.items():
        for item in set(own) - {own[len(own) * place // n] for place in range(n)}:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _plain_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(LAUNCHER_PREFIXES) or name in NCCL_SETTINGS:
                patch.delenv(name)
        patch.setenv("COLUMNS", "80")
        patch.setenv("TZ", "UTC")
        # Open MPI's launcher would load PoCL, whose LLVM takes SIGUSR1 away from it.
        patch.setenv("HWLOC_COMPONENTS", "-opencl")
        time.tzset()
        yield


@pytest.fixture(scope="session")
def replay(tmp_path_factory):
    """Opens the trace of a bundled tape. Each is replayed once."""

    @functools.cache
    def open_tape(name):
        folder = tmp_path_factory.mktemp("trace")
        nccl_prof.replay(TAPES / name, folder)
        return nccl_prof.open(folder)

    return open_tape
