from collections.abc import Callable, Mapping, Sequence
from typing import Any

NEWEST_ABI: int
EVENT_TYPES: dict[str, int]
FUNCS: tuple[str, ...]
ALGOS: tuple[str, ...]
PROTOS: tuple[str, ...]
DTYPES: tuple[str, ...]
DTYPE_BYTES: tuple[int, ...]
RINGS_SHAPE: tuple[int, int, int]

def needs_parent(version: int, type: int, /) -> bool: ...
def set_clock(now_ns: int, /) -> None: ...
def write_ring(rings: Any, ring: int, work: int, timestamp: int) -> None: ...
def listen(receive: Callable[[str], object], version: int, mask: int, /) -> Plugin: ...

class Event:
    type: int
    parent: int
    rank: int
    cpu_ns: int
    comm_name: str | None
    comm_id: int
    group: int
    func: str | None
    dtype: str | None
    algo: str | None
    proto: str | None
    variant: str | None
    seq: int
    count: int
    user_tag: int
    stream: int
    peer: int
    n_channels: int
    n_warps: int
    symmetric: bool
    captured: bool
    depth: int
    channel: int
    phase: int
    timer: int
    pid: int
    steps: int
    chunk_bytes: int
    is_send: bool
    net_id: int
    net_data: int

class Plugin:
    def __init__(self, path: str, version: int = 0) -> None: ...
    @property
    def version(self) -> int: ...
    @property
    def mask(self) -> int: ...
    @property
    def takes_clock(self) -> bool: ...
    def close(self) -> None: ...
    def init(
        self, comm_id: int, name: str | None, n_nodes: int, n_ranks: int, rank: int
    ) -> int | None: ...
    def start(self, context: int, event: Event, /) -> int: ...
    def state(
        self, handle: int, state: int, value: int | None = None, steps: int = 0, cpu_ns: int = 0
    ) -> None: ...
    def stop(self, handle: int, cpu_ns: int = 0) -> None: ...
    def finalize(self, context: int, /) -> None: ...
    def drive(
        self,
        context: int,
        n_ops: int,
        n_channels: int,
        *,
        first_seq: int = 0,
        rank: int = 0,
        count: int = ...,
        period_ns: int = ...,
        duration_ns: int = ...,
    ) -> None: ...
    def add_process(
        self,
        *,
        source: str,
        host: str,
        run_id: str,
        pid: int,
        launcher_rank: int = -1,
        nccl_version: int = -1,
        unix_offset_ns: int = 0,
    ) -> int: ...
    def play(self, process: int, device: int = -1) -> None: ...
    def play_release(self, nccl_version: int) -> None: ...
    def flush(self, process: int, exited: bool) -> int: ...

class CallBatch:
    def set_handle(self, slot: int, handle: int, /) -> None: ...
    def add_start(self, line: int, slot: int, context: int, event: Event, /) -> None: ...
    def add_state(
        self, line: int, slot: int, state: int, value: int | None, steps: int
    ) -> None: ...
    def add_stop(self, line: int, slot: int, /) -> None: ...
    def play(self, plugin: Plugin, seq_offset: int, timer_offset: int, line: Any, /) -> None: ...

class Clock:
    def __init__(self, offset_ns: int, drift: float) -> None: ...
    def at(self, true_ns: int, /) -> int: ...

class RankClocks:
    def __init__(self, host: Clock, gpu: Clock) -> None: ...
    @property
    def host(self) -> Clock: ...

class Pace:
    def __init__(
        self,
        call_ns: int,
        launch_ns: int,
        gap_ns: int,
        jitter: float,
        seed: int,
        run_ahead: int,
        is_quiet: bool = False,
    ) -> None: ...

class Totals:
    n_ops: int
    n_channels: int
    n_overruns: int
    first_call_ns: int
    last_end_ns: int
    last_work_ns: int
    exposed_ns: float

class TransferTimes:
    limited_by_link_ns: list[float]
    delayed_by_link_ns: list[float]
    limited_as_if_alone_ns: list[float]
    latency_ns: float

class FlowSolver:
    def __init__(self, n_links: int, /) -> None: ...
    def set_capacity(self, link: int, capacity: float, /) -> None: ...
    def start(
        self, path: Sequence[tuple[int, float]], n_bytes: float, max_rate: float, /
    ) -> int: ...
    def advance(self, until_ns: int, /) -> int: ...
    def rate(self, flow: int, /) -> float: ...
    @property
    def now_ns(self) -> int: ...

_Columns = Mapping[str, Any]

class Simulator:
    def __init__(
        self,
        plugin: Plugin,
        pace: Pace,
        clocks: Sequence[RankClocks],
        members: _Columns,
        comm_names: Sequence[str | None],
        links_of_ranks: _Columns,
        capacities: Sequence[float],
        nccl_version: int,
        /,
    ) -> None: ...
    def run(
        self,
        actions: _Columns,
        tasks: _Columns,
        matches: _Columns,
        drags: _Columns,
        slow_links: Mapping[int, float],
        /,
    ) -> bool: ...
    def finish(self) -> None: ...
    def is_stuck(self, rank: int, /) -> bool: ...
    def blocks_destroy(self, member: int, /) -> bool: ...
    def last_ns(self, rank: int, /) -> int: ...
    @property
    def any_is_stuck(self) -> bool: ...
    @property
    def totals(self) -> Totals: ...
    @property
    def transfer_times(self) -> TransferTimes: ...

class LiveCall:
    def __init__(
        self,
        func: int,
        dtype: int,
        count: int,
        peer: int,
        algo: int,
        proto: int,
        channels: int,
        is_same_work: bool,
        api_handle: int,
    ) -> None: ...
    @property
    def api_handle(self) -> int: ...
    @property
    def handle(self) -> int: ...
    @property
    def watched(self) -> int: ...
    @property
    def works(self) -> int: ...

class Transfer:
    def __init__(
        self,
        parent: int,
        rank: int,
        channel: int,
        peer: int,
        is_send: bool,
        n_steps: int,
        step_bytes: int,
    ) -> None: ...

class LiveMember:
    def __init__(
        self, plugin: Plugin, rings: Any, context: int, comm_id: int, name: str | None, rank: int
    ) -> None: ...
    def call(
        self, calls: Sequence[LiveCall], stream: int, grouped: bool, captured: bool, enqueues: bool
    ) -> list[LiveCall]: ...
    def enqueue(self, calls: Sequence[LiveCall], is_replay: bool, /) -> list[LiveCall]: ...
    def start(self, transfer: Transfer, /) -> None: ...
    def mark(self, transfer: Transfer, step: int, mark: int, /) -> None: ...
    @property
    def wants_transfers(self) -> bool: ...
    @property
    def n_stopped(self) -> int: ...
    @property
    def n_overruns(self) -> int: ...

class Poller:
    def __init__(self, members: tuple[LiveMember, ...], spin_ns: int) -> None: ...
    def wake(self) -> None: ...
    def stop(self) -> None: ...
