"""The command `diff`."""

from typing import Annotated

from typer import Argument, Exit, Option

import nccl_prof
from nccl_prof.commands.options import (
    Format,
    FormatOption,
    LastOption,
    LimitOption,
    MemoryLimitOption,
    NameOption,
    NoCacheOption,
    SinceOption,
    UntilOption,
    prepare_to_read,
    show,
)


def diff(
    before: Annotated[str, Argument(metavar="A", help="The earlier trace.")],
    after: Annotated[
        str | None,
        Argument(
            metavar="[B]", help="The later trace. Leave it out to split A.", show_default=False
        ),
    ] = None,
    fail_over: Annotated[
        str | None,
        Option(metavar="PERCENT", help="Exit with 1 if anything is this much slower, such as 10%."),
    ] = None,
    split: Annotated[
        str | None, Option(metavar="TIME", help="Compare A before this time with A from then on.")
    ] = None,
    split_step: Annotated[
        int | None, Option(metavar="N", help="Compare A before this step with A from then on.")
    ] = None,
    since: SinceOption = None,
    until: UntilOption = None,
    last: LastOption = None,
    name: NameOption = None,
    memory_limit: MemoryLimitOption = None,
    no_cache: NoCacheOption = False,
    limit: LimitOption = 15,
    format: FormatOption = Format.TABLE,
) -> None:
    """Compare two traces, or two periods of one, by step, operation and channel."""
    from nccl_prof.reporters.comparison import show_comparison

    reading = prepare_to_read(name, memory_limit)
    result = nccl_prof.diff(
        before,
        after,
        fail_over=fail_over,
        since=since,
        until=until,
        last=last,
        split=split,
        split_step=split_step,
        **reading,
    )
    show(result, format, lambda terminal: show_comparison(terminal, result, limit))
    raise Exit(1 if result.passed is False else 0)
