"""Describes one rank's call to NCCL, and compares calls that should agree.

A *worker* is one rank of the job, identified by its index in the trace. A *message* is a send or a
receive. A *dump* comes from PyTorch's flight recorder.
"""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from nccl_base.units import format_bytes
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.shapes import DTYPE_BYTES, REDUCTIONS, SAME_SIZE

# This identifies a collective, or a send and its receive, by its `Series` and its `seq`. For a
# dump's collective, `WaitGraph.key_of` puts the communicator in place of the series.
Key = tuple[object, int | None]


class Progress(str, Enum):
    """Says how far a call has got."""

    RUNNING = "running"
    QUEUED = "queued"
    UNFINISHED = "unfinished"  # A dump does not say whether it has started.
    CALLED = "called"  # NCCL reports nothing that can be trusted about its progress.
    FINISHED = "finished"


class Series(NamedTuple):
    """Identifies a run of calls that share one counter of sequence numbers (`seq`).

    That is one collective function on a communicator, or the messages from one rank to another. A
    send and its receive are in the same series.
    """

    comm: int
    func: str | None  # This is None for messages.
    sender_and_receiver: tuple[int, int] | None
    is_counted_apart: bool


@lru_cache(maxsize=1 << 17)  # Looking one up is quicker than making it.
def series_of(
    comm: int, rank: int, func: str | None, peer: int | None, is_counted_apart: bool = False
) -> Series:
    if peer is None:
        return Series(comm, func, None, is_counted_apart)
    return Series(comm, None, (rank, peer) if func == "Send" else (peer, rank), is_counted_apart)


class Call(NamedTuple):
    """Describes one rank's call. It is a tuple for speed, since a large job has a million."""

    worker: int
    comm: int
    rank: int  # Its rank within the communicator.
    number: int  # Its place among all that this rank enqueued on the communicator, from 1.
    func: str | None
    seq: int | None  # Its sequence number within its `series`.
    peer: int | None
    bytes: int | None
    call_ns: int  # When the host made the call.
    progress: Progress
    start_ns: int | None = None  # When its kernel started.
    # The rest is known only if the operation itself was recorded.
    root: int | None = None
    dtype: str | None = None
    step: int | None = None
    region: str | None = None
    site: str | None = None  # The line of code that made the call.
    # NCCL never enqueued it, as with a symmetric kernel, so its `seq` is the plugin's own count.
    is_counted_apart: bool = False

    @property
    def series(self) -> Series:
        return series_of(self.comm, self.rank, self.func, self.peer, self.is_counted_apart)

    @property
    def key(self) -> Key:
        """Return a key that is the same for all of the calls that need each other."""
        return self.series, self.seq

    @property
    def since_ns(self) -> int:
        """Return when its wait began: at its kernel's start if known, or else at the call."""
        return self.call_ns if self.start_ns is None else max(self.call_ns, self.start_ns)

    @property
    def counterpart(self) -> "Call":
        """Return the matching Recv for a Send, and the reverse. A collective is unchanged."""
        if self.peer is None:
            return self
        func = "Recv" if self.func == "Send" else "Send"
        return self._replace(func=func, rank=self.peer, peer=self.rank)


@dataclass(frozen=True)
class Disagreement:
    """Describes how calls that should agree differ. In a tie, `odd` is of the lower rank."""

    cause: str  # One of function, dtype, count and root.
    odd: Call  # An example of the second most common call.
    usual: Call  # An example of the most common call.
    # These made the odd calls. For a tie, they are both ranks of a pair, and otherwise nobody.
    workers: list[int]
    is_tie: bool


def _arguments(call: Call, cause: str) -> object:
    """Return the call's value for one `cause`, or None if it may differ or is not known."""
    if cause == "function":
        return call.func if call.peer is None else None
    if cause == "count":
        return call.bytes if call.func in SAME_SIZE or call.peer is not None else None
    if cause == "dtype":
        # Data that is only moved may rightly be given as another type of the same size.
        return call.dtype if call.func in REDUCTIONS else None
    return call.root


def compare_calls(
    calls: Sequence[Call], n_ranks: int, made_before: Container[tuple[str | None, int | None]] = ()
) -> Disagreement | None:
    """Find how the calls of one collective of `n_ranks`, or a send and its receive, differ.

    The value that most ranks passed is taken to be right. `made_before` has the function and size
    of collectives that finished earlier. Between equal votes, a call that is among those wins.
    Return None if the calls agree.
    """
    for cause in ("function", "dtype", "count", "root"):
        known = [(value, call) for call in calls if (value := _arguments(call, cause)) is not None]
        votes, examples = Counter(value for value, _ in known), dict(reversed(known))
        if len(votes) < 2:
            continue
        scores = {
            value: (n, call.peer is None and (call.func, call.bytes) in made_before)
            for value, n in votes.items()
            for call in [examples[value]]
        }
        first, second, *_ = sorted(scores, key=scores.__getitem__, reverse=True)
        usual, odd, is_tie = examples[first], examples[second], scores[first] == scores[second]
        if is_tie:
            workers = [call.worker for _, call in known] if n_ranks == 2 else []
            odd, usual = sorted((odd, usual), key=lambda call: call.rank)
        else:
            workers = [call.worker for value, call in known if value != first]
        # Sizes are compared in bytes. If the numbers of elements agree, the data type is to blame.
        if cause == "count" and odd.dtype != usual.dtype and _count(odd) == _count(usual):
            cause = "dtype"
        return Disagreement(cause, odd, usual, workers, is_tie)
    return None


def _count(call: Call) -> int:
    """Return the call's number of elements, or of bytes if its data type is not known."""
    return (call.bytes or 0) // DTYPE_BYTES.get(call.dtype or "", 1)


def world_rank_of(index: MemberIndex, comm: int, rank: int) -> str:
    """Return text such as "rank 11" for a rank of a communicator."""
    members = ((index.comm == comm) & (index.rank == rank)).nonzero()[0]
    if len(members) == 0:
        return f"the communicator's rank {rank}"
    return f"rank {index.world_rank[index.worker[members[0]]]}"


def name_of(call: Call, index: MemberIndex) -> str:
    """Return text such as 'AllReduce #8 on "world"', or 'Recv #0 from rank 3 on "pp"'."""
    words = [call.func or "an operation"] + ([] if call.seq is None else [f"#{call.seq}"])
    if call.peer is not None:
        words += [
            "to" if call.func == "Send" else "from",
            world_rank_of(index, call.comm, call.peer),
        ]
    return f'{" ".join(words)} on "{index.comm_name[call.comm]}"'


def _describe_arguments(call: Call, cause: str, index: MemberIndex) -> str:
    """Describe a call's arguments as the program gave them."""
    if cause == "root":
        return f"{call.func} with root {call.root}"
    if cause == "function":
        return f"{call.func}{f' of {format_bytes(call.bytes)}' if call.bytes else ''}"
    if call.dtype not in DTYPE_BYTES:
        return f"{call.func} of {call.bytes or 0:,} bytes"
    count, per_rank = _count(call), ""
    if call.func in ("AllGather", "ReduceScatter"):
        count, per_rank = count // index.comm_size[call.comm], " per rank"
    return f"{call.func} of {count:,} element{'s' * (count != 1)} of {call.dtype}{per_rank}"


def describe_disagreement(found: Disagreement, index: MemberIndex) -> str:
    """Return a clause that says who called what, and that begins in lower case."""
    odd, usual = (
        _describe_arguments(call, found.cause, index) for call in (found.odd, found.usual)
    )
    number = (
        "" if found.odd.seq is None or found.cause == "function" else f" (call #{found.odd.seq})"
    )
    where = f'on "{index.comm_name[found.odd.comm]}"{number}'
    if not found.is_tie:
        return f"{who(index, found.workers)} called {odd} {where}, where the others called {usual}"
    first, second = (index.world_rank[call.worker] for call in (found.odd, found.usual))
    text = f"rank {first} called {odd} {where}, and rank {second} called {usual}"
    return text if found.workers else f"{text}; neither call has a majority"


def evidence_of(found: Disagreement, index: MemberIndex) -> dict[str, object]:
    calls = [
        {"rank": index.world_rank[call.worker]}
        | {name: getattr(call, name) for name in ("func", "bytes", "dtype", "root")}
        for call in (found.odd, found.usual)
    ]
    return {"differs_in": found.cause, "calls": calls}


def who(index: MemberIndex, workers: list[int]) -> str:
    """Return text such as "rank 11 (node2, GPU 3)", for the middle of a sentence."""
    return index.describe(workers).replace("Rank", "rank", 1)
