EVENT_TYPES: dict[str, int]

def set_clock(now_ns: int, /) -> None: ...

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
    def init(
        self, comm_id: int, name: str | None, n_nodes: int, n_ranks: int, rank: int
    ) -> int: ...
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
    def flush(self, process: int, exited: bool) -> int: ...
