"""Runs real collectives over a range of sizes, with the plugin loaded.

This module plans the work, starts the ranks and merges their results. Each rank runs `sweep.py`.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from nccl_base import mpi
from nccl_base.display import displayable
from nccl_base.errors import Error
from nccl_base.plugin_settings import ALWAYS_RECORD
from nccl_base.units import counted, parse_bytes
from nccl_prof.analysis.latency import Summary
from nccl_prof.launch import sweep
from nccl_prof.launch.launchers import RankInfo, find_rank_info
from nccl_prof.launch.run import choose_folder, plugin_environment, summarise

MAX_RANKS = 64  # The limit for ranks that we start ourselves. It does not apply under mpirun.
# All timed calls are queued before the first one runs, and CUDA's queue holds about a thousand.
MAX_ITERATIONS = 500
_MPI_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
_POLL_SECONDS = 0.02


@displayable
@dataclass(frozen=True)
class BenchCheck:
    """The result of one function at one size, over all ranks."""

    func: str
    bytes: int
    correct: bool
    event_ns: int  # The time of one call by CUDA events, including the gap before the next.


@displayable
@dataclass(frozen=True)
class BenchResult:
    """The result of `bench`."""

    trace: Path
    sharing: str | None  # How ranks shared a GPU, if they had to.
    checks: list[BenchCheck]
    summary: Summary


def _make_plan(
    ops: Sequence[str],
    smallest: int,
    largest: int,
    factor: int,
    iterations: int,
    n_ranks: int,
    nccl: str | None,
) -> sweep.Plan:
    """Check the user's arguments, and list the functions and the sizes to run."""
    known = {func.lower(): func for func in sweep.FUNCS}
    names = [name.strip().lower().replace("_", "") for op in ops for name in op.split(",")]
    if unknown := set(names) - {*known, "all"}:
        raise Error(
            f"bench has no operation {min(unknown)!r}. It has {', '.join(sweep.FUNCS)}, and all."
        )
    if not 0 < smallest <= largest:
        raise Error("--min-size must be above 0, and no more than --max-size.")
    if factor < 2 or not 1 <= iterations <= MAX_ITERATIONS:
        raise Error(f"--factor must be 2 or more, and --iterations from 1 to {MAX_ITERATIONS}.")
    if n_ranks < 2:
        raise Error("bench needs two ranks or more: NCCL reports nothing for one.")
    sizes, size = [], smallest
    while size < largest:
        sizes.append(size)
        size *= factor
    sizes.append(largest)
    funcs = list(sweep.FUNCS) if "all" in names else [known[name] for name in dict.fromkeys(names)]
    return sweep.Plan(funcs, sizes, iterations, n_ranks, nccl)


def _combine(by_rank: list[list[sweep.Measurement]]) -> list[BenchCheck]:
    """Merge the ranks' measurements. A result is correct if every rank's is. Times are medians."""
    return [
        BenchCheck(
            func=of_ranks[0].func,
            bytes=of_ranks[0].bytes,
            correct=all(each.correct for each in of_ranks),
            event_ns=round(statistics.median(each.event_ns for each in of_ranks)),
        )
        for of_ranks in zip(*by_rank, strict=True)
    ]


def _sharing_note(n_ranks: int, n_gpus: int, threads: bool) -> str | None:
    """Explain how sharing a GPU affects the times, or return None if each rank has its own."""
    if n_ranks <= n_gpus:
        return None
    how = (
        "a thread each. They run at once, through the GPU's memory, so no link is measured"
        if threads
        else "a process each. The GPU is time-sliced and they talk over loopback sockets, so "
        "operations take milliseconds that say nothing of a real cluster"
    )
    return f"{n_ranks} ranks shared {counted(n_gpus, 'GPU')}, {how}."


def _wait_for_first_failure(processes: list[subprocess.Popen[bytes]]) -> int:
    """Return the status of the first process to fail, or 0. The others are then killed."""
    try:
        while True:
            statuses = [process.poll() for process in processes]
            if failures := [status for status in statuses if status]:
                return failures[0]
            if None not in statuses:
                return 0
            time.sleep(_POLL_SECONDS)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _run_locally(
    plan: sweep.Plan, n_gpus: int, threads: bool, settings: dict[str, str]
) -> list[BenchCheck]:
    """Start the ranks on this host, as a process each or as the threads of one process."""
    all_ranks = list(range(plan.n_ranks))
    ranks_by_process = [all_ranks] if threads else [[rank] for rank in all_ranks]
    with tempfile.TemporaryDirectory() as scratch:
        job = {"plan": asdict(plan), "n_gpus": n_gpus, "folder": scratch}
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", sweep.__name__, json.dumps({**job, "ranks": ranks})],
                env={**os.environ, **settings},
                cwd=scratch,
                stdout=2,  # NCCL logs to stdout, which must hold only our result.
            )
            for ranks in ranks_by_process
        ]
        if status := _wait_for_first_failure(processes):
            error = Path(scratch, "error")
            failure = f"a rank ended with status {status}."
            raise Error(error.read_text() if error.exists() else failure)
        by_rank = []
        for ranks in ranks_by_process:
            for rows in json.loads(Path(scratch, f"{ranks[0]}.json").read_text()):
                by_rank.append([sweep.Measurement(**row) for row in rows])
    return _combine(by_rank)


def _run_under_mpi(
    plan: sweep.Plan, n_gpus: int, settings: dict[str, str]
) -> tuple[list[BenchCheck], str | None]:
    """Run as one of mpirun's ranks. Return the checks, and a note if ranks shared a GPU."""
    world = mpi.world("under mpirun, bench")
    host_comm = world.Split_type(mpi.library("bench").COMM_TYPE_SHARED)
    os.environ.update(world.bcast(settings))
    # A launcher may show each rank only its own GPU, so count those that they see between them.
    visible = set(host_comm.allgather(os.environ.get("CUDA_VISIBLE_DEVICES")))
    sharing = _sharing_note(host_comm.size, n_gpus * len(visible), threads=False)
    if sharing:
        sweep.share_gpu(
            world.rank, world.size, threads=False, one_host=host_comm.size == world.size
        )
    try:
        cupy = sweep.import_cupy(plan.nccl)
        unique_id = world.bcast(cupy.cuda.nccl.get_unique_id() if world.rank == 0 else None)
        rows = sweep.sweep_rank(
            cupy, plan, world.rank, host_comm.rank % n_gpus, unique_id, world.Barrier
        )
    except Error as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        world.Abort(2)  # The others would wait for ever.
        raise
    return _combine(world.allgather(rows)), sharing


def _mpi_rank_info() -> RankInfo | None:
    """Return this process's rank if an MPI launcher started it, and otherwise None."""
    return (
        find_rank_info(os.environ) if any(name in os.environ for name in _MPI_VARIABLES) else None
    )


def bench(
    output: str | os.PathLike[str] | None = None,
    *,
    ops: Sequence[str] = ("AllReduce",),
    min_size: str | int = 8,
    max_size: str | int = "16MiB",
    factor: int = 8,
    iterations: int = 20,
    ranks: int | None = None,
    threads: bool = False,
    nccl: str | os.PathLike[str] | None = None,
) -> BenchResult | None:
    """Run real collectives over a range of sizes, check their results, and profile them.

    Under mpirun, only rank 0 gets the result, and the other ranks get None.
    """
    rank_info, n_gpus = _mpi_rank_info(), sweep.count_gpus()
    if rank_info and (ranks is not None or threads):
        raise Error("under mpirun the launcher decides the ranks: leave out --ranks and --threads.")
    if ranks is not None and ranks > MAX_RANKS:
        raise Error(f"by itself bench starts at most {MAX_RANKS} ranks. Use mpirun for more.")
    if rank_info:
        n_ranks = rank_info.size or 0
    elif ranks is None:
        n_ranks = max(n_gpus, 2)
    else:
        n_ranks = ranks
    library = str(Path(nccl).absolute()) if nccl else None
    ops = [ops] if isinstance(ops, str) else ops
    plan = _make_plan(
        ops, parse_bytes(min_size), parse_bytes(max_size), factor, iterations, n_ranks, library
    )
    if n_gpus == 0:
        raise Error(
            "bench needs an NVIDIA GPU, and found none. With no GPU, try `nccl-prof replay`."
        )
    trace = choose_folder(output, rank_info)
    settings = plugin_environment(trace, rank_info) | ALWAYS_RECORD
    if rank_info:
        checks, sharing = _run_under_mpi(plan, n_gpus, settings)
        if rank_info.rank != 0:
            return None
    else:
        checks = _run_locally(plan, n_gpus, threads, settings)
        sharing = _sharing_note(n_ranks, n_gpus, threads)
    if not trace.exists():
        raise Error("NCCL ran, but never called the plugin. Plugins need NCCL 2.23 or later.")
    summary = summarise(trace, settings.get("NCCL_PROF_RUN"), None)
    return BenchResult(trace, sharing, checks, summary)
