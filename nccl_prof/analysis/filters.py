"""Narrows an analysis to some communicators, ranks, operations, sizes, times and labels.

A job's *labels* are the steps and regions that it marks with `nccl_prof.step` and
`nccl_prof.region`. If it marks no steps, they are *inferred* from the repetition of its calls. A
*worker* is one rank of the job. A *window* holds all ranks' operations for a stretch of the job.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import TypedDict

import numpy as np

from nccl_base.errors import Error
from nccl_base.units import format_ranks, parse_bytes, parse_ranges, parse_ranks
from nccl_base.wall_clock import parse_instant
from nccl_prof.analysis.job_shape import Family
from nccl_prof.analysis.steps.step_calls import StepCalls
from nccl_prof.pipeline.matching import Pattern, collective_name
from nccl_prof.pipeline.window import Window
from nccl_prof.reader.columns import UNKNOWN, Array
from nccl_prof.reader.member_index import MAX_NAMES_LISTED, MemberIndex, matching_comms
from nccl_prof.reader.shapes import ShapeTable

LABELS = ("step", "region")
# Rows are always grouped by these, so asking for them changes only what the terminal shows.
_USUAL_GROUPS = ("comm", "size")
# This is above any step's number that a job can set.
LAST_STEP = 2**47
_NCCL_FUNCS = ("AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce", "Send", "Recv")
# NCCL reports these collectives as sends and receives. Naming one chooses all that belong to it.
_EXCHANGES = {str(collective_name(each, None)): each for each in Pattern if each > Pattern.PAIR}
# Reports round sizes to three digits. So if no operation has exactly the size that was asked for,
# sizes within 1/200 of it match.
_SIZE_TOLERANCE_DIVISOR = 200


class Filters(TypedDict, total=False):
    """Holds the filters as the user gave them. `to_condition` checks and resolves them."""

    comm: str | int | Iterable[str | int] | None
    rank: str | int | Iterable[int] | None
    op: str | Iterable[str] | None
    size: str | int | None
    min_size: str | int | None
    max_size: str | int | None
    since: str | float | None
    until: str | float | None
    step: str | int | Iterable[int] | None
    region: str | Iterable[str] | None


@dataclass(frozen=True)
class Condition:
    """Chooses operations. A field that is None allows anything."""

    comms: tuple[int, ...] | None = None
    workers: tuple[int, ...] | None = None
    funcs: tuple[str, ...] | None = None
    regions: tuple[str, ...] | None = None
    steps: tuple[tuple[int, int], ...] | None = None  # Each range includes both of its ends.
    min_bytes: int | None = None
    max_bytes: int | None = None
    since_ns: int | None = None
    until_ns: int | None = None
    # If this is given, the job has no labels, and `steps` means the inferred ones.
    inferred: StepCalls | None = field(default=None, compare=False)

    def steps_of(self, window: Window) -> Array:
        return window.ops.step if self.inferred is None else self.inferred.steps_of(window)

    @property
    def is_all(self) -> bool:
        return self == Condition()

    @property
    def _patterns(self) -> list[int]:
        return [int(_EXCHANGES[func]) for func in self.funcs or () if func in _EXCHANGES]

    def mask(self, window: Window) -> Array:
        """Mark the chosen operations of a window."""
        ops, chosen = window.ops, np.ones(len(window), bool)
        funcs, regions = self.funcs, self.regions
        if self.comms is not None:
            chosen &= np.isin(window.comm, self.comms)
        if self.workers is not None:
            chosen &= np.isin(window.worker, self.workers)
        if funcs is not None:
            has_func = window.shapes.where(lambda shape: shape.func in funcs)[ops.shape]
            chosen &= has_func | np.isin(window.pattern, self._patterns)
        if regions is not None:
            chosen &= window.shapes.where(lambda shape: shape.region in regions)[ops.shape]
        if self.steps is not None:
            step = self.steps_of(window)
            chosen &= np.any([(step >= a) & (step <= b) for a, b in self.steps], axis=0)
        if self.min_bytes is not None:
            chosen &= ops.bytes >= self.min_bytes
        if self.max_bytes is not None:
            chosen &= (ops.bytes <= self.max_bytes) & (ops.bytes != UNKNOWN)
        if self.since_ns is not None:
            chosen &= ops.call_ns >= self.since_ns
        if self.until_ns is not None:
            chosen &= (ops.call_ns < self.until_ns) & (ops.call_ns != UNKNOWN)
        return chosen

    def rows(self, window: Window) -> Array | slice:
        """Return the chosen rows as an index. For all rows, it is one that copies nothing."""
        return slice(None) if self.is_all else np.flatnonzero(self.mask(window))

    @property
    def parameters(self) -> dict[str, list[str]]:
        """Return the parameters that `sql` takes. Users' text is passed only in this way."""
        texts = {"funcs": self.funcs, "regions": self.regions}
        return {name: list(values) for name, values in texts.items() if values is not None}

    def _steps_sql(self, first: int, last: int) -> str:
        if self.inferred is None:
            return f"step BETWEEN {first} AND {last}"
        low, high = (f"{ns}[worker + 1]" for ns in self.inferred.calls_between(first, last))
        return f"coalesce(call_ns, start_ns) BETWEEN {low} AND {high}"

    @property
    def sql(self) -> str:
        """Return the same condition in SQL, on the columns of the table `ops`."""
        steps = " OR ".join(self._steps_sql(first, last) for first, last in self.steps or ())
        funcs = "list_contains($funcs, func)"
        if patterns := ", ".join(map(str, self._patterns)):
            funcs = f"({funcs} OR op IN (SELECT op FROM raw_ops WHERE pattern IN ({patterns})))"
        terms = (
            (self.comms, f"comm IN ({', '.join(map(str, self.comms or ()))})"),
            (self.workers, f"worker IN ({', '.join(map(str, self.workers or ()))})"),
            (self.funcs, funcs),
            (self.regions, "list_contains($regions, region)"),
            (self.steps, f"({steps})"),
            (self.min_bytes, f"bytes >= {self.min_bytes}"),
            (self.max_bytes, f"bytes <= {self.max_bytes}"),
            (self.since_ns, f"call_ns >= {self.since_ns}"),
            (self.until_ns, f"call_ns < {self.until_ns}"),
        )
        return " AND ".join(term for value, term in terms if value is not None) or "true"


class AnyMatch:
    """Finds out whether any operation meets a condition."""

    def __init__(self, condition: Condition) -> None:
        self._condition, self.is_found = condition, False

    def summarise(self, window: Window) -> bool:
        return bool(self._condition.mask(window).any())

    def add(self, summary: bool) -> None:
        self.is_found |= summary


@dataclass(frozen=True)
class Contents:
    """Answers what filters need to know of a trace. Calling its functions may read all of it."""

    index: MemberIndex
    shapes: Callable[[], ShapeTable]
    has_match: Callable[[Condition], bool]
    inferred_steps: Callable[[], StepCalls | None]
    run_unix_ns: Callable[[], tuple[int, int]]  # The timeline's start, and the last write.
    families: Callable[[], list[Family]] = list


def _words(value: object) -> list[str]:
    """Turn one value, or a list of values, into a list of strings."""
    values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    words = [str(word) for word in values]
    if not words:
        raise Error("a filter's list is empty, so nothing could match it.")
    return words


def _listed(names: list[str]) -> str:
    return ", ".join(names[:MAX_NAMES_LISTED]) + (", ..." if len(names) > MAX_NAMES_LISTED else "")


def _comms(contents: Contents, wanted: list[str]) -> Iterator[int]:
    """Yield the communicators with these names or numbers, or else those of a family so named."""
    names = contents.index.comm_name
    for text in wanted:
        matches = matching_comms(names, text) or [n for n in range(len(names)) if str(n) == text]
        if not matches:
            families = [each for each in contents.families() if text in (each.name, each.role)]
            in_family = {name for family in families for name in family.comms}
            matches = [number for number, name in enumerate(names) if name in in_family]
        if not matches:
            raise Error(f"no communicator matches {text!r}. This trace has: {_listed(names)}.")
        yield from matches


def workers_of(index: MemberIndex, wanted: str) -> list[int]:
    """Return the workers with these world ranks, which are written as "0,4-7"."""
    ranges = parse_ranks(wanted)
    found = [w for w, rank in enumerate(index.world_rank) if any(a <= rank <= b for a, b in ranges)]
    if not found:
        raise Error(f"this trace has no rank {wanted}. It has {format_ranks(index.world_rank)}.")
    return found


def _funcs(contents: Contents, wanted: list[str]) -> Iterator[str]:
    """Yield the functions that these names mean, ignoring case, separators and a leading "nccl"."""

    def plain(name: str) -> str:
        return re.sub(r"^nccl|[\s_-]", "", name.lower())

    known = {plain(func): func for func in (*_NCCL_FUNCS, *_EXCHANGES)}
    for text in (word for words in wanted for word in words.split(",")):
        if plain(text) not in known:
            known |= {plain(func): func for func in sorted(filter(None, contents.shapes().funcs))}
        if plain(text) not in known:
            raise Error(f"{text!r} is not one of {', '.join(known.values())}.")
        yield known[plain(text)]


def _all_regions(contents: Contents) -> list[str]:
    return sorted(region for region in contents.shapes().regions if region is not None)


def _with_steps(only: Condition, contents: Contents) -> Condition:
    """Let a condition use the job's labelled steps, or else the inferred ones."""
    if contents.has_match(Condition(steps=((UNKNOWN + 1, -UNKNOWN - 1),))):
        return only
    if (inferred := contents.inferred_steps()) is None:
        raise Error(
            "this trace has no steps, and its calls do not repeat. A job can mark its steps with "
            "nccl_prof.step()."
        )
    return replace(only, inferred=inferred)


def _require_regions(contents: Contents) -> None:
    if not _all_regions(contents):
        raise Error("this trace has no regions. A job marks them with nccl_prof.region().")


def _regions(contents: Contents, wanted: list[str]) -> Iterator[str]:
    """Yield the regions that match, and the regions within them."""
    _require_regions(contents)
    paths = _all_regions(contents)
    for text in wanted:
        matches = [path for path in paths if f"/{text}/" in f"/{path}/"]
        if not (matches := matches or [p for p in paths if fnmatchcase(f"/{p}/", f"*/{text}/*")]):
            raise Error(f"no region matches {text!r}. This trace has: {_listed(paths)}.")
        yield from matches


def grouping(
    contents: Contents, only: Condition, by: str | Iterable[str] | None
) -> tuple[Condition, tuple[str, ...]]:
    """Check `by`, and return the condition and the labels that rows are to be grouped by.

    If rows are grouped by step and the job marks none, the returned condition has the inferred
    steps.
    """
    words = _words(by) if by else []
    given = {word.strip().lower() for each in words for word in each.split(",")}
    if unknown := given - {*LABELS, *_USUAL_GROUPS}:
        raise Error(
            f"rows can be grouped by comm, size, step or region, and not by {min(unknown)!r}."
        )
    if "region" in given:
        _require_regions(contents)
    return _with_steps(only, contents) if "step" in given else only, tuple(
        sorted(given & {*LABELS})
    )


def _size_limits(contents: Contents, filters: Filters) -> tuple[int | None, int | None]:
    """Return the smallest and the largest size in bytes that the three size filters allow."""
    lows = [parse_bytes(size) for size in [filters.get("min_size")] if size is not None]
    highs = [parse_bytes(size) for size in [filters.get("max_size")] if size is not None]
    if (wanted := filters.get("size")) is not None:
        size = parse_bytes(wanted)
        is_exact = contents.has_match(Condition(min_bytes=size, max_bytes=size))
        tolerance = 0 if is_exact else size // _SIZE_TOLERANCE_DIVISOR
        lows.append(size - tolerance)
        highs.append(size + tolerance)
    return max(lows, default=None), min(highs, default=None)


def to_condition(contents: Contents, filters: Filters) -> Condition:
    """Resolve a user's filters against a trace. An unknown name, rank or region is an error."""
    if unknown := filters.keys() - Filters.__annotations__.keys():
        known = ", ".join(Filters.__annotations__)
        raise TypeError(f"no filter {min(unknown)!r}; there are {known}")
    only = Condition()
    if (comms := filters.get("comm")) is not None:
        only = replace(only, comms=tuple(_comms(contents, _words(comms))))
    if (ranks := filters.get("rank")) is not None:
        only = replace(only, workers=tuple(workers_of(contents.index, ",".join(_words(ranks)))))
    if (funcs := filters.get("op")) is not None:
        only = replace(only, funcs=tuple(_funcs(contents, _words(funcs))))
    if (steps := filters.get("step")) is not None:
        ranges = parse_ranges(",".join(_words(steps)), "steps", LAST_STEP)
        only = _with_steps(only, contents)
        only = replace(only, steps=tuple((first, last) for first, last in ranges))
    if (regions := filters.get("region")) is not None:
        only = replace(only, regions=tuple(_regions(contents, _words(regions))))
    min_bytes, max_bytes = _size_limits(contents, filters)
    since, until = filters.get("since"), filters.get("until")
    return replace(
        only,
        min_bytes=min_bytes,
        max_bytes=max_bytes,
        since_ns=None if since is None else parse_instant(since, contents.run_unix_ns),
        until_ns=None if until is None else parse_instant(until, contents.run_unix_ns),
    )
