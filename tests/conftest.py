import functools
import os

import pytest

import nccl_prof
from programs import TAPES

LAUNCHER_PREFIXES = ("NCCL_PROF", "OMPI_COMM", "PMI", "SLURM_", "TORCHELASTIC", "RANK", "MASTER_")


@pytest.fixture(scope="session", autouse=True)
def _plain_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(LAUNCHER_PREFIXES):
                patch.delenv(name)
        patch.setenv("COLUMNS", "80")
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
