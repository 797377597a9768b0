"""Prints the ranking of hosts to a terminal."""

from collections.abc import Sequence

from nccl_base.units import counted, format_ns
from nccl_prof.reporters.terminal import Column, Terminal
from nccl_prof.summaries.hosts import GpuCost, HostCost, HostRanking

_NS_PER_HOUR = 3600e9


def _costs(rows: Sequence[HostCost | GpuCost]) -> list[Column]:
    return [
        Column(
            "slow in", [f"{each.n_slow_jobs:,} of {counted(each.n_jobs, 'job')}" for each in rows]
        ),
        Column("cost", [format_ns(each.cost_ns) for each in rows]),
        Column("GPU hours", [f"{each.gpu_cost_ns / _NS_PER_HOUR:,.2f}" for each in rows]),
    ]


def show_hosts(terminal: Terminal, ranking: HostRanking, limit: int) -> None:
    costly = [each for each in ranking.hosts if each.cost_ns or each.n_hangs]
    terminal.paragraph(
        f"{counted(ranking.n_jobs, 'job')} ran on {counted(len(ranking.hosts), 'host')}, "
        f"of which {len(costly) or 'none'} held a job back.",
        "bold",
    )
    if hosts := costly[: limit or None]:
        terminal.blank()
        names = Column("host", [each.host for each in hosts], left=True)
        terminal.table([names, *_costs(hosts), Column("hangs", [str(h.n_hangs) for h in hosts])])
    if gpus := ranking.gpus[: limit or None]:
        terminal.blank()
        names = Column("GPU", [f"{each.host} {each.gpu_uuid}" for each in gpus], left=True)
        terminal.table([names, *_costs(gpus)])
    if costly:
        terminal.paragraph(
            "A host that is slow in most of its jobs is probably faulty. Costs are upper bounds.",
            "dim",
        )
    if slow_jobs := ranking.slow_jobs[: limit or None]:
        terminal.blank()
        terminal.paragraph("These jobs were slow by themselves, which counts against no host:")
    for job in slow_jobs:
        terminal.paragraph(f"{job.job_id or job.folder}: {job.summary}", label="  ")
    if limit and max(len(costly), len(ranking.gpus), len(ranking.slow_jobs)) > limit:
        terminal.paragraph("There are more, which --limit 0 shows.", "dim")
    for note in ranking.notes:
        terminal.paragraph(note[0].upper() + note[1:], "yellow", label="! ")
