"""The command `bench`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import nccl_prof
from nccl_prof.commands.options import Format, FormatOption, OutputOption, show


def bench(
    output: OutputOption = None,
    op: Annotated[
        list[str] | None,
        Option(
            metavar="FUNC",
            help="AllReduce, AllGather, ReduceScatter, Broadcast, Reduce, SendRecv or all.",
            show_default="AllReduce",
        ),
    ] = None,
    min_size: Annotated[str, Option(metavar="SIZE", help="The smallest size.")] = "8",
    max_size: Annotated[str, Option(metavar="SIZE", help="The largest size.")] = "16MiB",
    factor: Annotated[
        int, Option(metavar="N", help="Multiply each size by this to get the next.")
    ] = 8,
    iterations: Annotated[
        int, Option(metavar="N", help="The number of timed calls at each size.")
    ] = 20,
    ranks: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The number of ranks to start, if not under mpirun.",
            show_default="a GPU each, at least 2",
        ),
    ] = None,
    threads: Annotated[
        bool, Option("--threads", help="Run each rank as a thread, not as a process.")
    ] = False,
    nccl: Annotated[Path | None, Option(metavar="LIBRARY", help="The libnccl.so.2 to use.")] = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Run real NCCL collectives at a range of sizes, check the results, and profile them."""
    from nccl_prof.reporters.checks import show_bench

    benched = nccl_prof.bench(
        output,
        ops=op or ["AllReduce"],
        min_size=min_size,
        max_size=max_size,
        factor=factor,
        iterations=iterations,
        ranks=ranks,
        threads=threads,
        nccl=nccl,
    )
    if benched:
        show(benched, format, lambda terminal: show_bench(terminal, benched))
        raise Exit(0 if all(check.correct for check in benched.checks) else 1)
