"""mpirun, srun and torchrun: being started by one, and getting variables through one."""

import os
import re
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath

# Innermost first, as the plugin reads them.
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("PMIX_RANK", "PMIX_SIZE"),
)
_MPI_LAUNCHER = re.compile(r"(mpirun|mpiexec|orterun|prterun)([.-].*)?")
_ENV_LIST = "mca_base_env_list"


@dataclass(frozen=True)
class Seat:
    """This process's place in a job that a launcher started."""

    rank: int
    size: int | None
    job: str | None  # The same on every rank, where the launcher gives any such thing.


def _job_of(environment: Mapping[str, str], rank_variable: str) -> str | None:
    get = environment.get
    if slurm := get("SLURM_JOB_ID"):
        # mpirun inside a Slurm job starts its first host's ranks outside any step.
        by_srun = (
            rank_variable in ("SLURM_PROCID", "RANK") and "OMPI_COMM_WORLD_RANK" not in environment
        )
        return f"{slurm}.{get('SLURM_STEP_ID')}" if by_srun and get("SLURM_STEP_ID") else slurm
    for name in (
        "TORCHELASTIC_RUN_ID",
        "PMIX_NAMESPACE",
        "OMPI_MCA_ess_base_jobid",
        "PBS_JOBID",
        "LSB_JOBID",
    ):
        if get(name, "none") not in ("", "none"):
            return environment[name]
    return f"{get('MASTER_ADDR')}-{get('MASTER_PORT')}" if get("MASTER_PORT") else None


def find_seat(environment: Mapping[str, str]) -> Seat | None:
    for rank, size in _RANK_AND_SIZE:
        if environment.get(rank, "").isdecimal():
            count = environment.get(size, "")
            job = _job_of(environment, rank)
            return Seat(
                int(environment[rank]),
                int(count) if count.isdecimal() else None,
                job and re.sub(r"[^\w.-]", "_", job)[:80],
            )
    return None


def _is_open_mpi(program: str) -> bool:
    try:
        answer = subprocess.run(
            [program, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=10,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return bool(re.search(rb"Open MPI|OpenRTE|PRRTE|Spectrum MPI", answer.stdout + answer.stderr))


def _through_open_mpi(rest: list[str], environment: dict[str, str], names: list[str]) -> list[str]:
    # Open MPI refuses a job that uses both its list and -x, so follow the job's choice.
    delimiter = environment.get(f"OMPI_MCA_{_ENV_LIST}_delimiter", ";")
    if _ENV_LIST in rest[:-1]:
        at = rest.index(_ENV_LIST) + 1
        return [*rest[:at], delimiter.join([rest[at], *names]), *rest[at + 1 :]]
    if listed := environment.get(f"OMPI_MCA_{_ENV_LIST}"):
        environment[f"OMPI_MCA_{_ENV_LIST}"] = delimiter.join([listed, *names])
        return rest
    # -x holds for one program, and ":" starts the next.
    flags = [word for name in names for word in ("-x", name)]
    return flags + [
        word for given in rest for word in ([given, *flags] if given == ":" else [given])
    ]


def _exported(value: str, names: list[str]) -> str:
    return ",".join(names if value.upper() in ("NONE", "NIL") else [value, *names])


def _through_srun(rest: list[str], environment: dict[str, str], names: list[str]) -> list[str]:
    """srun passes on every variable, unless it was told otherwise."""
    for variable in ("SLURM_EXPORT_ENV", "SRUN_EXPORT_ENV"):
        if not (value := environment.get(variable, "ALL")).upper().startswith("ALL"):
            environment[variable] = _exported(value, names)
    for at, word in enumerate(rest):
        if word == "--export" and at + 1 < len(rest):
            prefix, at, value = "", at + 1, rest[at + 1]
        elif word.startswith("--export="):
            prefix, value = "--export=", word.removeprefix("--export=")
        else:
            continue
        if not value.upper().startswith("ALL"):
            return [*rest[:at], prefix + _exported(value, names), *rest[at + 1 :]]
        break
    return rest


def forward(command: list[str], environment: dict[str, str], names: Iterable[str]) -> list[str]:
    """The command, changed so that its launcher gives these variables to ranks on other hosts."""
    for at, word in enumerate(command):
        program, head, rest = PurePath(word).name, command[: at + 1], command[at + 1 :]
        if program == "srun":
            return head + _through_srun(rest, environment, sorted(names))
        if _MPI_LAUNCHER.fullmatch(program) and not os.path.isdir(word) and _is_open_mpi(word):  # noqa: PTH112
            return head + _through_open_mpi(rest, environment, sorted(names))
    return command
