"""The options with which `report`, `channels` and `export` choose what to read of a trace."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature, signature
from typing import TYPE_CHECKING, Any

import nccl_prof
from nccl_prof.commands import options

if TYPE_CHECKING:
    from nccl_prof.analysis.filters import Filters


@dataclass(frozen=True)
class Selection:
    """A trace, the filters and the ways to read it. Each field is a command-line parameter."""

    trace: options.TraceArgument
    comm: options.CommOption = None
    rank: options.RankOption = None
    op: options.OpOption = None
    size: options.SizeOption = None
    min_size: options.MinSizeOption = None
    max_size: options.MaxSizeOption = None
    since: options.SinceOption = None
    until: options.UntilOption = None
    step: options.StepOption = None
    region: options.RegionOption = None
    last: options.LastOption = None
    run: options.RunOption = None
    name: options.NameOption = None
    memory_limit: options.MemoryLimitOption = None
    no_cache: options.NoCacheOption = False
    mpi: options.MpiOption = False

    def open(self, only_the_stretch: bool = False) -> "nccl_prof.Trace":
        """Open the trace. With `only_the_stretch`, read only the time from --since to --until."""
        return options.read_trace(
            self.trace,
            last=self.last,
            run=self.run,
            name=self.name,
            memory_limit=self.memory_limit,
            mpi=self.mpi,
            since=self.since if only_the_stretch else None,
            until=self.until if only_the_stretch else None,
        )

    def filters(self) -> "Filters":
        return {
            "comm": self.comm,
            "rank": ",".join(self.rank) if self.rank else None,
            "op": self.op,
            "size": self.size,
            "min_size": self.min_size,
            "max_size": self.max_size,
            "since": self.since,
            "until": self.until,
            "step": ",".join(self.step) if self.step else None,
            "region": self.region,
        }


def with_selection(body: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a `Selection` as its first parameter.

    Typer makes an option of each parameter of a function, and cannot share a group of options
    between commands. So this returns a function whose signature lists the command's own parameters
    and the fields of `Selection`, and which packs those fields into one object.
    """
    shared = signature(Selection).parameters
    _, *own = signature(body).parameters.values()
    parameters = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in [*own, *shared.values()]]

    def command(**arguments: Any) -> None:
        selection = Selection(**{name: arguments.pop(name) for name in shared})
        body(selection, **arguments)

    command.__doc__ = body.__doc__
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return command
