"""Reads NCCL_PROF_DIR and NCCL_PROF_DISABLE as the plugin does.

csrc/plugin/placeholders.cc and csrc/plugin/settings.cc have the same rules, and must agree.
"""

import os
import re
from pathlib import Path

# Commands whose only purpose is to make a trace pass this to the plugin, whatever the user has set.
ALWAYS_RECORD = {"NCCL_PROF_DISABLE": "0"}

_JOB_VARIABLES = (
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "TORCHELASTIC_RUN_ID",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
)
_USER_VARIABLES = ("SLURM_JOB_USER", "USER", "LOGNAME")
# Each placeholder's value is cut to this, so that all three fit in a file name of 255 bytes.
_MAX_VALUE_BYTES = 80


def _first_set(variables: tuple[str, ...]) -> str | None:
    values = (os.environ.get(name, "") for name in variables)
    # torchrun's run id is "none" unless it is given one.
    return next((value for value in values if value not in ("", "none")), None)


def _as_file_name(value: str) -> str:
    """Replace slashes, a leading dot and unusual bytes, so that a value cannot leave its folder."""
    return re.sub(rb"^\.|[^A-Za-z0-9.-]", b"_", os.fsencode(value)[:_MAX_VALUE_BYTES]).decode()


def fill_placeholders(pattern: str | os.PathLike[str]) -> Path:
    """Replace each {job}, {user} and {host} in a folder's path, and keep all other text."""
    values = {
        "job": _first_set(_JOB_VARIABLES) or "no-job",
        "user": _first_set(_USER_VARIABLES) or str(os.getuid()),
        "host": os.uname().nodename or "no-host",
    }
    placeholder = re.compile(r"\{(job|user|host)\}")
    return Path(placeholder.sub(lambda found: _as_file_name(values[found[1]]), os.fspath(pattern)))


def configured_folder() -> Path | None:
    """Return the folder that NCCL_PROF_DIR names, or None if it is not set."""
    pattern = os.environ.get("NCCL_PROF_DIR")
    return fill_placeholders(pattern) if pattern else None


def is_disabled() -> bool:
    """Tell whether NCCL_PROF_DISABLE turns the plugin off."""
    return re.sub(r"[ \r]", "", os.environ.get("NCCL_PROF_DISABLE", "")).lstrip("0") == "1"
