"""Reads a PyTorch profiler (Kineto) trace of one rank. Each NCCL kernel becomes an operation.

A kernel's correlation id leads to the CUDA call that launched it. The host's spans around that call
give its function, size, step and regions. `kineto_groups.py` then matches the ranks' kernels.

A *span* is an event with a start and an end. A *step* is a ProfilerStep span, and a *region* is a
span that the program named, as with `record_function`. A `Member` holds this rank's operations in
one process group.
"""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from nccl_prof.importers import kernel_names, torch_names, values
from nccl_prof.importers.json_stream import Document
from nccl_prof.importers.kineto_groups import GroupListing, RankProfile, finish, member_of_stream
from nccl_prof.importers.logged import LoggedProcess, Member, OpSignature
from nccl_prof.importers.problems import DamagedError
from nccl_prof.importers.registry import (
    NO_NETWORK_EVENTS,
    ONLY_FINISHED_OPERATIONS,
    Capabilities,
    Importer,
    Unchecked,
)
from nccl_prof.importers.unpacking import Log, Stream

SOURCE = "kineto"
_NS_PER_US = 1000
_STEP = re.compile(r"ProfilerStep#(\d{1,12})")
# The operator under which PyTorch records a call's function, sizes and process group.
_METADATA = "record_param_comms"
# PyTorch marks a call with its backend and function, as in "nccl:all_reduce" or "ncclx:send".
_CALL = re.compile(r"[a-z]{1,4}ccl[\w-]{0,8}:(?!:)")
_MAX_REGIONS = 16  # Of the nested spans around one time, only this many innermost ones are used.

Event = dict[str, Any]


def recognises(stream: Stream) -> bool:
    head = stream.head_text.lstrip()
    return head.startswith("{") and bool(re.search('"(traceEvents|schemaVersion)"', head))


def _items_of(stream: Stream, header: dict[str, Any]) -> Iterator[Any]:
    """Yield the items of "traceEvents", valid or not, and fill `header` as `events_of` does."""
    document, has_events = Document(stream), False
    try:
        for key in document.keys():  # noqa: SIM118 (it is no dict)
            if key == "traceEvents":
                has_events = True
                yield from document.items()
            else:
                header[key] = document.value()
    except DamagedError:
        if not has_events:
            raise
        header["is_cut_short"] = True


def events_of(stream: Stream, header: dict[str, Any]) -> Iterator[Event]:
    """Yield a profile's events, and put its other top-level keys into `header` as they are met.

    If the file is cut off, `header` also gets the key "is_cut_short".
    """
    return (event for event in _items_of(stream, header) if isinstance(event, dict))


@dataclass(frozen=True)
class _Span:
    start_ns: int
    end_ns: int
    name: str
    thread: str
    args: dict[str, Any]


class _SpanIndex:
    """Finds the spans that contain a given time."""

    def __init__(self, spans: list[_Span]) -> None:
        self._spans = sorted(spans, key=lambda span: (span.start_ns, -span.end_ns))
        self._starts = [span.start_ns for span in self._spans]
        self._parents: list[int] = []  # For each span, the latest one still open at its start.
        for index, span in enumerate(self._spans):
            self._parents.append(self._open_at(index - 1, span.start_ns))

    def _open_at(self, index: int, time_ns: int) -> int:
        """Go outwards from span `index` to the first that has not ended by `time_ns`, or to -1."""
        while index >= 0 and self._spans[index].end_ns < time_ns:
            index = self._parents[index]
        return index

    def around(self, time_ns: int) -> list[_Span]:
        """Return the spans that contain this time, outermost first."""
        found: list[_Span] = []
        index = bisect_right(self._starts, time_ns) - 1
        while len(found) < _MAX_REGIONS and (index := self._open_at(index, time_ns)) >= 0:
            found.insert(0, self._spans[index])
            index = self._parents[index]
        return found

    def innermost(self, time_ns: int, thread: str) -> _Span | None:
        return next(
            (span for span in reversed(self.around(time_ns)) if span.thread == thread), None
        )


class _Role(Enum):
    """The kinds of event that the importer uses."""

    KERNEL = auto()
    LAUNCH = auto()  # The CUDA call that launched a kernel.
    CALL = auto()  # PyTorch's span for a call, such as "nccl:all_reduce".
    METADATA = auto()  # A "record_param_comms" span.
    STEP = auto()
    REGION = auto()


def _role_of(category: str, name: str) -> _Role | None:
    if category.lower() == "kernel":
        return _Role.KERNEL if kernel_names.is_nccl(name) else None
    if category.lower().endswith(("runtime", "driver")):
        return _Role.LAUNCH if "Launch" in name else None
    if category not in ("user_annotation", "cpu_op", "Operator"):
        return None
    if name == _METADATA:
        return _Role.METADATA
    if _CALL.match(name):
        return _Role.CALL
    if _STEP.fullmatch(name):
        return _Role.STEP
    return _Role.REGION if category == "user_annotation" else None


class Profile:
    """The NCCL kernels of one profile, and the host events that describe them."""

    def __init__(self, log: Log) -> None:
        self.header: dict[str, Any] = {}
        # The time and the thread of each launch, by correlation id.
        self.launches: dict[int | None, tuple[int, str]] = {}
        self.pid: int | None = None
        self.other_kernels: Counter[str] = Counter()  # Collectives that are not NCCL's, by name.
        self._spans: dict[_Role, list[_Span]] = defaultdict(list)
        for event in _items_of(log.stream, self.header):
            if not isinstance(event, dict) or not self._keep_if_useful(event):
                log.dropped["that could not be read"] += 1
        self.launches.pop(None, None)
        self.calls, self.steps, self.regions = (
            _SpanIndex(self._spans[role]) for role in (_Role.CALL, _Role.STEP, _Role.REGION)
        )
        metadata = _SpanIndex(self._spans[_Role.METADATA])
        self.kernels = [self._with_metadata(each, metadata) for each in self._spans[_Role.KERNEL]]
        self.job = values.mapping(self.header.get("distributedInfo"))
        self.base_ns = values.integer(self.header.get("baseTimeNanoseconds")) or 0
        self.rank = values.rank(self.job.get("rank"))
        if self.rank is None:
            self.rank = torch_names.rank_in(log.name.name, only_named=True)
        if self.other_kernels and not self.kernels:
            name = self.other_kernels.most_common(1)[0][0]
            raise DamagedError(
                f"it has no NCCL kernel. Its collectives run in others, such as {name}"
            )
        if not self.kernels:
            raise DamagedError("it has no NCCL kernel. Profile with ProfilerActivity.CUDA")
        self.span_ns = min(k.start_ns for k in self.kernels), max(k.end_ns for k in self.kernels)
        self.world_size = max(values.rank(self.job.get("world_size")) or 0, (self.rank or 0) + 1)

    def _keep_if_useful(self, event: Event) -> bool:
        """Keep an event if it is of use. Return false if it would be, but has no valid times."""
        category, name = (values.text(event.get(key)) or "" for key in ("cat", "name"))
        role = _role_of(category, name)
        if role is None:
            if category.lower() == "kernel" and kernel_names.collective_in(name):
                self.other_kernels[kernel_names.short_name(name)] += 1
            return True
        if (span := _span(event, name)) is None:
            # Only phase "X", a complete event, must have a duration. An instant, say, has none.
            return values.text(event.get("ph")) not in ("X", None)
        if role is not _Role.KERNEL:
            self.pid = values.integer(event.get("pid"), 2**31)
        if role is _Role.LAUNCH:
            self.launches[values.integer(span.args.get("correlation"))] = span.start_ns, span.thread
        else:
            self._spans[role].append(span)
        return True

    def launch_of(self, kernel: _Span) -> tuple[int | None, str]:
        """Return when the kernel was launched, and by which thread."""
        return self.launches.get(values.integer(kernel.args.get("correlation")), (None, ""))

    def _with_metadata(self, kernel: _Span, metadata: _SpanIndex) -> _Span:
        """Copy a call's metadata to its kernel, where the profiler has not done so itself."""
        call_ns, thread = self.launch_of(kernel)
        if call_ns is None or "Collective name" in kernel.args:
            return kernel
        call = metadata.innermost(call_ns, thread)
        return kernel if call is None else replace(kernel, args=call.args | kernel.args)


def _span(event: Event, name: str) -> _Span | None:
    start_ns, duration_ns = (values.scaled(event.get(key), _NS_PER_US) for key in ("ts", "dur"))
    if start_ns is None or duration_ns is None:
        return None
    thread = event.get("tid") if isinstance(event.get("tid"), int | str) else ""
    args = values.mapping(event.get("args"))
    return _Span(start_ns, start_ns + duration_ns, name, str(thread), args)


def _listing(profile: Profile, args: Event) -> GroupListing | None:
    """Return what the profile says of a kernel's process group, if it says which one that is."""
    name = values.text(args.get("Process Group Name"))
    configs = map(values.mapping, values.sequence(profile.job.get("pg_config")))
    config = next((each for each in configs if name and each.get("pg_name") == name), {})
    lists = [config.get("ranks"), args.get("Process Group Ranks")]
    if all_ranks := next(filter(None, map(values.rank_list, lists)), None):
        return GroupListing(name, len(all_ranks), tuple(all_ranks))
    abbreviated = next((each for each in lists if isinstance(each, str) and "..." in each), "")
    first, _, last = abbreviated.partition("...")
    if name is None and not first:
        return None
    size = values.rank(args.get("Group size")) or values.rank(config.get("pg_size"))
    ends = tuple(values.rank_list(first)), tuple(values.rank_list(last))
    return GroupListing(name, size or profile.world_size, *ends)


def _may_have_only_the_world(profile: Profile) -> bool:
    """Tell whether all of the kernels could belong to one group of all ranks."""
    if profile.job.get("pg_count") == 1:
        return True
    configs = map(values.mapping, values.sequence(profile.job.get("pg_config")))
    sizes = [values.rank(config.get("pg_size")) for config in configs]
    if not sizes and values.rank(profile.job.get("pg_count")):
        return False
    sizes += [values.rank(kernel.args.get("Group size")) for kernel in profile.kernels]
    # Each process group has a stream of its own, unless its calls are synchronous.
    streams = {values.integer(kernel.args.get("stream")) for kernel in profile.kernels}
    return len(streams) == 1 and all(size in (None, profile.world_size) for size in sizes)


def _dtype_and_size(
    func: str | None, args: Event, call: _Span | None, n_ranks: int | None
) -> tuple[str | None, int | None]:
    """Return a kernel's data type and its size in bytes, from its metadata or else its call."""
    n_in = values.integer(args.get("In msg nelems"))
    n_out = values.integer(args.get("Out msg nelems"))
    dtype, element_bytes = torch_names.dtype_of(args.get("dtype"))
    if element_bytes is None and call is not None:
        shapes = values.sequence(call.args.get("Input Dims"))
        types = values.sequence(call.args.get("Input type"))
        dtype, element_bytes = torch_names.dtype_of(types[0] if len(types) == 1 else None)
        n_in = torch_names.n_elements(shapes[0]) if shapes else None
    count = torch_names.size_of(func, n_in, n_out, n_ranks)
    return dtype, None if count is None or element_bytes is None else count * element_bytes


def _add_kernel(member: Member, profile: Profile, kernel: _Span, n_ranks: int | None) -> None:
    """Add a kernel as an operation. Its peer is still a world rank, as PyTorch wrote it."""
    args = kernel.args
    call_ns, thread = profile.launch_of(kernel)
    steps, regions = (
        [] if call_ns is None else spans.around(call_ns)
        for spans in (profile.steps, profile.regions)
    )
    call = None if call_ns is None else profile.calls.innermost(call_ns, thread)
    # The kernel's own name comes last, since RCCL runs every function in one generic kernel.
    names = [
        values.text(args.get("Collective name")),
        call and call.name,
        kernel_names.short_name(kernel.name),
    ]
    func = next(filter(None, (torch_names.func_of(name or "") for name in names)), None)
    dtype, size = _dtype_and_size(func, args, call, n_ranks or values.rank(args.get("Group size")))
    region = values.text("/".join(span.name for span in regions))
    # The algorithm and protocol in a kernel's name are not used, since one kernel runs them all.
    signature = OpSignature(func, dtype, stream=values.integer(args.get("stream")), region=region)
    peer = values.rank(args.get("Dst Rank" if func == "Send" else "Src Rank"))
    member.add(
        signature,
        seq=values.integer(args.get("Seq")),
        size=size,
        peer=peer if signature.is_p2p else None,
        call_ns=None if call_ns is None else profile.base_ns + call_ns,
        start_ns=profile.base_ns + kernel.start_ns,
        duration_ns=kernel.end_ns - kernel.start_ns,
        step=int(steps[-1].name.partition("#")[2]) if steps else None,
    )


def _new_member(profile: Profile, args: Event, listing: GroupListing | None) -> Member:
    """Make a member. Its rank is the world rank for now, and `finish` makes it the group rank."""
    rank = profile.rank or 0
    if listing is not None:
        name = torch_names.group_name(args.get("Process Group Description"))
        member = Member(listing.key, name, rank, listing.size)
    else:
        member = member_of_stream(values.integer(args.get("stream")), rank, profile.world_size)
    member.device = values.rank(args.get("device"))
    gpus = map(values.mapping, values.sequence(profile.header.get("deviceProperties")))
    names = (values.text(gpu.get("name")) for gpu in gpus if gpu.get("id") == member.device)
    member.gpu_name = next(names, None)
    return member


def read(log: Log) -> list[RankProfile]:
    profile = Profile(log)
    may_be_world = _may_have_only_the_world(profile)
    listings: dict[tuple[str | None, ...], GroupListing | None] = {}
    members: dict[GroupListing | int | None, Member] = {}  # By group, or else by stream.
    for kernel in sorted(profile.kernels, key=lambda kernel: kernel.start_ns):
        args = kernel.args
        group = tuple(values.text(args.get(f"Process Group {key}")) for key in ("Name", "Ranks"))
        if group not in listings:
            listings[group] = _listing(profile, args)
        listing = listings[group]
        member_key = listing or (None if may_be_world else values.integer(args.get("stream")))
        if member_key not in members:
            members[member_key] = _new_member(profile, args, listing)
        n_ranks = listing.size if listing else profile.world_size if may_be_world else None
        _add_kernel(members[member_key], profile, kernel, n_ranks)
    host = values.text(profile.header.get("host_name"))
    facts = {
        "host": host,
        "clock_id": host or str(log.name),
        "pid": profile.pid,
        "launcher_rank": profile.rank,
        "nccl_version": values.version_code(profile.job.get("nccl_version")),
    }
    found = RankProfile(
        LoggedProcess(SOURCE, facts, list(members.values()), "is_cut_short" in profile.header),
        rank=profile.rank,
        world_size=profile.world_size,
        listings={member: key for key, member in members.items() if isinstance(key, GroupListing)},
        may_be_world=may_be_world,
        has_one_group=profile.job.get("pg_count") == 1,
        other_kernels=profile.other_kernels,
    )
    return [found]


IMPORTER = Importer(
    recognises=recognises,
    read=read,
    finish=finish,
    capabilities=Capabilities(
        origin="From the PyTorch profiler.",
        note="A PyTorch profiler trace has one time for each kernel: no channels, algorithms or "
        "network events, and nothing that never finished. Sends are not matched across ranks. In "
        "a profile with no sequence numbers, neither is a function that the ranks called "
        "unequally often.",
        unchecked=(
            ONLY_FINISHED_OPERATIONS,
            Unchecked(("slow_channel",), "Slow channels: the log has no channels."),
            Unchecked(("mismatch",), "Mismatched calls: a profile does not pair them reliably."),
            NO_NETWORK_EVENTS,
        ),
    ),
)
