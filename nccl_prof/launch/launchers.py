"""Deals with launchers such as mpirun, srun and torchrun.

If a launcher started us, `find_rank_info` tells which rank we are. If we start the launcher,
`forward` makes it pass our environment variables to every rank.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath

from nccl_prof.launch import open_mpi, srun
from nccl_prof.launch.wrappers import find_launch

# Each launcher's variables for the rank and the number of ranks. Launchers may be nested, as with
# torchrun under srun, so the innermost comes first. The plugin uses the same order.
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("PMIX_RANK", "PMIX_SIZE"),
)
RANK_VARIABLES = tuple(rank for rank, _ in _RANK_AND_SIZE)
_JOB_ID_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "PBS_JOBID",
    "LSB_JOBID",
)
_MAX_JOB_ID_LENGTH = 80  # The id becomes part of a folder's name.


@dataclass(frozen=True)
class RankInfo:
    """This process's place in a job that a launcher started."""

    rank: int
    size: int | None
    job: str | None  # An id that all ranks share, if the launcher gives one.


def _job_id(environment: Mapping[str, str], rank_variable: str) -> str | None:
    """Return an id for the job that is the same on all of its ranks."""
    if slurm_job := environment.get("SLURM_JOB_ID"):
        # mpirun inside a Slurm job starts its first host's ranks outside any step. So all ranks
        # share a step id only if srun started them.
        by_srun = (
            rank_variable in ("SLURM_PROCID", "RANK") and "OMPI_COMM_WORLD_RANK" not in environment
        )
        step = environment.get("SLURM_STEP_ID")
        return f"{slurm_job}.{step}" if by_srun and step else slurm_job
    for name in _JOB_ID_VARIABLES:
        if environment.get(name, "") not in ("", "none"):
            return environment[name]
    port = environment.get("MASTER_PORT")
    return f"{environment.get('MASTER_ADDR')}-{port}" if port else None


def find_rank_info(environment: Mapping[str, str]) -> RankInfo | None:
    """Read this process's rank from the environment. Return None if no launcher started it."""
    for rank, size in _RANK_AND_SIZE:
        if environment.get(rank, "").isdecimal():
            count = environment.get(size, "")
            job = _job_id(environment, rank)
            return RankInfo(
                int(environment[rank]),
                int(count) if count.isdecimal() else None,
                job and re.sub(r"[^\w.-]", "_", job)[:_MAX_JOB_ID_LENGTH],
            )
    return None


def _is_launcher(name: str) -> bool:
    return name == "srun" or bool(open_mpi.LAUNCHER_NAME.fullmatch(name))


def forward(
    command: list[str],
    environment: dict[str, str],
    names: Iterable[str],
    warn: Callable[[str], None] = lambda _: None,
) -> list[str]:
    """Return the command, changed so that its launcher gives these variables to every rank.

    Only the launcher's own options change, and its settings in `environment`. Where that is not
    enough, `warn` gets a message.
    """

    def warn_with_advice(reason: str) -> None:
        warn(
            f"{reason}. Some ranks may not be profiled. To profile them all, put `nccl-prof run` "
            "after the launcher, directly before the program."
        )

    launch = find_launch(command, environment, _is_launcher)
    if launch is None:
        return command
    removed = environment.keys() - launch.environment.keys()  # By `env -u` or `env -i`.
    if not (wanted := sorted(set(names) - removed)):
        return command
    launcher = srun if PurePath(launch.program).name == "srun" else open_mpi
    arguments: list[str] = launcher.forward(launch, environment, wanted, warn_with_advice)
    if arguments != launch.arguments and not launch.is_certain:
        warn_with_advice(
            f"{launch.program} may be only an argument of another program, "
            "so the options after it were left as they are"
        )
        return command
    return command[: len(command) - len(launch.arguments)] + arguments
