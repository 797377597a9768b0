"""Checks that a job on this host could be profiled."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from importlib.util import find_spec
from pathlib import Path

from nccl_base.display import displayable
from nccl_base.errors import Error
from nccl_base.extras import CUDA_EXTRAS
from nccl_base.libraries import plugin_path
from nccl_base.plugin_settings import ALWAYS_RECORD, configured_folder, is_disabled
from nccl_base.units import counted, format_bytes
from nccl_prof.launch import nccl_library
from nccl_prof.launch.sweep import count_gpus
from nccl_prof.trace import open_trace

# With less free space in /dev/shm than the larger of these, the plugin does not ask NCCL for kernel
# channel events, which give each channel's start and end.
_MIN_SHM_BYTES = 128 << 20
_SHM_BYTES_PER_GPU = 36 << 20
_DEFAULT_CAP_BYTES = 1 << 30  # The default of NCCL_PROF_MAX_DISK, which limits a trace's size.
_SELF_TEST_OPS = 100
# This program stands in for NCCL. It makes a communicator of two ranks in the plugin, and reports
# operations with two channels each. The arguments of `init` are the communicator's id, its name,
# the number of nodes, the number of ranks, and this rank.
_SELF_TEST = f"""
import sys
from nccl_sim._host import Plugin
plugin = Plugin(sys.argv[1])
context = plugin.init(1, None, 1, 2, 0)
plugin.drive(context, {_SELF_TEST_OPS}, 2)
plugin.finalize(context)
"""
# These are the settings' names after NCCL_PROF_.
_SETTINGS = {
    "DIR",
    "DISABLE",
    "RUN",
    "TAPE",
    "EVENTS",
    "SAMPLE",
    "MIN_BYTES",
    "MAX_DISK",
    "BUFFER",
    "FLUSH_MS",
    "GPU_METRICS",
    "GPU_BUFFER",
    "GPU_INTERVAL_US",
    "GPU_DECODE_MS",
    "GPU_SAMPLES",
    "GPU_DEVICES_PER_THREAD",
    "PC_SAMPLING",
    "CUPTI",
    "COUNTERS",
}
_TRY_COUNTERS = """
import sys
from nccl_prof import Error, gpu
try:
    with gpu.Sampler() as sampler:
        sampler.start()
except Error as error:
    sys.exit(str(error))
"""
_TEST_TIMEOUT_SECONDS = 60


class Status(str, Enum):
    OK = "ok"
    NOTE = "note"
    PROBLEM = "problem"


@displayable
@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    message: str


@displayable
@dataclass(frozen=True)
class Checkup:
    checks: list[Check]


def doctor() -> Checkup:
    """Check the plugin, the settings, NCCL, the GPUs and the disk."""
    n_gpus = count_gpus()
    return Checkup(
        [
            *_check_plugin(),
            _check_nccl(),
            _check_gpus(n_gpus),
            _check_counters(),
            _check_shm(n_gpus),
            _check_trace_folder(),
            *_check_extras(),
        ]
    )


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _check_plugin() -> Iterator[Check]:
    """Let the plugin record a few calls under the user's own settings, and read them back."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            test = subprocess.run(
                [sys.executable, "-c", _SELF_TEST, str(plugin_path())],
                env={
                    **os.environ,
                    **(ALWAYS_RECORD if is_disabled() else {}),
                    "NCCL_PROF_DIR": folder,
                    "NCCL_PROF_GPU_METRICS": "",
                    "NCCL_PROF_PC_SAMPLING": "",
                },
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TEST_TIMEOUT_SECONDS,
                check=False,
            )
            if test.returncode != 0:
                raise Error(f"it failed to run: {_last_line(test.stderr)}")
            # The user's settings, such as sampling, may leave operations out. The table `losses`
            # counts those too, so the sum must still be exact.
            with open_trace(folder) as trace:
                (row,) = trace.query(
                    "SELECT (SELECT count(*) FROM ops) + coalesce(sum(count), 0) AS n FROM losses"
                )
            if row["n"] != _SELF_TEST_OPS:
                raise Error(f"it accounted for {row['n']} of {_SELF_TEST_OPS} test operations.")
        except subprocess.TimeoutExpired:
            yield Check("plugin", Status.PROBLEM, f"it hung for {_TEST_TIMEOUT_SECONDS} s.")
            return
        except Error as error:
            yield Check("plugin", Status.PROBLEM, str(error))
            return
    yield Check("plugin", Status.OK, f"Records and reads back: {plugin_path()}")
    yield from _check_settings(test.stderr.replace("nccl-prof: warning: ", "").splitlines())


def _check_settings(warnings: list[str]) -> Iterator[Check]:
    """Report unknown settings, and the warnings that the plugin printed about the others."""
    given = sorted(name for name in os.environ if name.startswith("NCCL_PROF_"))
    unknown = [name for name in given if name.removeprefix("NCCL_PROF_") not in _SETTINGS]
    problems = warnings + [f"{name} is not a setting, and is ignored." for name in unknown]
    yield from (Check("settings", Status.PROBLEM, problem) for problem in problems)
    if not problems:
        values = ", ".join(f"{name}={os.environ[name]}" for name in given)
        yield Check("settings", Status.OK, values or "All at their defaults.")
    if is_disabled():
        yield Check("settings", Status.NOTE, "NCCL_PROF_DISABLE=1, so jobs record nothing.")
    if unfilled := re.search(r"\{\w*\}", str(configured_folder() or "")):
        yield Check(
            "settings",
            Status.NOTE,
            f"{unfilled[0]} in NCCL_PROF_DIR stays as it is. "
            "The placeholders are {job}, {user} and {host}.",
        )
    other = os.environ.get("NCCL_PROFILER_PLUGIN")
    if other and Path(other).name != plugin_path().name:
        yield Check("settings", Status.NOTE, f"NCCL_PROFILER_PLUGIN is {other}; `run` replaces it.")


def _check_nccl() -> Check:
    library = nccl_library.installed(os.environ.get("LD_LIBRARY_PATH", ""))
    version = library and nccl_library.version_of(library)
    if not version:
        return Check(
            "NCCL", Status.NOTE, "No NCCL was found. A job may bring its own, from 2.23 on."
        )
    found = f"{nccl_library.format_version(version)} at {library}."
    if version < nccl_library.FIRST_WITH_PLUGINS:
        return Check("NCCL", Status.PROBLEM, f"{found} Profiler plugins need 2.23 or later.")
    caveats = _nccl_caveats(version)
    return Check("NCCL", Status.NOTE if caveats else Status.OK, " ".join([found, *caveats]))


def _nccl_caveats(version: tuple[int, ...]) -> list[str]:
    """List what this release does badly under a profiler. See docs/reference/safety.md."""
    caveats = []
    if version < (2, 27):
        caveats.append("Times come from the GPU only from 2.27 on.")
    if (2, 26) <= version < (2, 31):
        caveats.append("After an all-to-all, some channel times are suspect.")
    if (2, 29) <= version < (2, 31):
        caveats.append(
            "To prevent a hang, the plugin sets NCCL_ALLGATHERV_ENABLE=0. Set that for any rank "
            "that runs without the plugin."
        )
    if version == (2, 26, 2):
        caveats.append("Kernel channels stay off, since they hang jobs that use CUDA graphs.")
    elif (2, 26) <= version < (2, 28):
        caveats.append(
            "Kernel channels can make an uneven all-to-all fail, or a job that captures a CUDA "
            "graph without synchronizing hang at its end. Prefer 2.28 or later."
        )
    if platform.machine() == "aarch64" and (2, 28, 9) <= version <= (2, 29, 2):
        caveats.append("On Arm it can hang under load. Prefer 2.29.3 or later.")
    if version == (2, 31, 2):
        caveats.append("Kernel channels are reported to slow its collectives by 4 to 13%.")
    return caveats


def _check_gpus(n_gpus: int) -> Check:
    if n_gpus == 0:
        return Check(
            "GPU", Status.NOTE, "No GPU was found. Replaying tapes and reading traces need none."
        )
    return Check("GPU", Status.OK, f"{counted(n_gpus, 'GPU')}.")


def _check_counters() -> Check:
    """Try to sample GPU counters. A child process does it, since a wrong driver can crash CUPTI."""
    try:
        test = subprocess.run(
            [sys.executable, "-c", _TRY_COUNTERS],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TEST_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        why = f"CUPTI gave no answer in {_TEST_TIMEOUT_SECONDS} s."
    else:
        if test.returncode == 0:
            return Check(
                "GPU counters", Status.OK, "CUPTI is installed, and GPU 0's counters can be read."
            )
        why = _last_line(test.stderr) or "CUPTI crashed."
    wants_metrics = bool(os.environ.get("NCCL_PROF_GPU_METRICS"))
    wants_pc_samples = bool(os.environ.get("NCCL_PROF_PC_SAMPLING", "").strip("0"))
    status = Status.PROBLEM if wants_metrics or wants_pc_samples else Status.NOTE
    return Check("GPU counters", status, f"No --gpu-metrics or --pc-sampling: {why}")


def _check_shm(n_gpus: int) -> Check:
    if not Path("/dev/shm").is_dir():
        return Check("/dev/shm", Status.PROBLEM, "Missing, and NCCL needs it.")
    usage = shutil.disk_usage("/dev/shm")
    needed = max(_MIN_SHM_BYTES, _SHM_BYTES_PER_GPU * n_gpus)
    # A tmpfs with no size limit reports a total of 0.
    if usage.total and usage.free < needed:
        return Check(
            "/dev/shm",
            Status.NOTE,
            f"{format_bytes(usage.free)} free. With less than {format_bytes(needed)}, kernel "
            "channels stay off on NCCL 2.26 to 2.30. Enlarge it: docker run --ipc=host.",
        )
    return Check("/dev/shm", Status.OK, f"{format_bytes(usage.free)} free.")


def _check_trace_folder() -> Check:
    folder = (configured_folder() or Path()).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=nearest):
            free = shutil.disk_usage(nearest).free
    except OSError as error:
        return Check("trace folder", Status.PROBLEM, f"Cannot write to {folder}: {error.strerror}.")
    status = Status.OK if free >= _DEFAULT_CAP_BYTES else Status.NOTE
    return Check("trace folder", status, f"{folder} is writable, with {format_bytes(free)} free.")


def _check_extras() -> Iterator[Check]:
    """Report which optional packages are installed, for each feature that needs some."""
    needs = {
        "bench": {"cupy": f"CuPy ({CUDA_EXTRAS})", "mpi4py": "mpi4py ([mpi]) for mpirun"},
        "live runs": {
            "mpi4py": "mpi4py ([mpi]) for mpirun",
            "cupy": f"CuPy ({CUDA_EXTRAS}) for --device cuda",
            "pyopencl": "PyOpenCL ([opencl]) for --device opencl",
        },
    }
    for name, extras in needs.items():
        if missing := [text for module, text in extras.items() if not find_spec(module)]:
            yield Check(name, Status.NOTE, f"Needs {', and '.join(missing)}.")
        else:
            found = ", ".join(text.partition(" ")[0] for text in extras.values())
            yield Check(name, Status.OK, f"Installed: {found}.")
