"""The list of jobs. A job is a workload, either healthy or with one fault."""

import random
from dataclasses import dataclass

from faults import HEALTHY, Fault, HostStall, MovingPauses, Slowdown, SlowGpu, SlowStage, UnevenWork


@dataclass(frozen=True)
class Workload:
    # The name starts with "threads" or "torch". It has "overlap" if collectives overlap compute.
    name: str
    # A function in thread_models.py or in torch_job.py.
    model: str
    n_steps: int
    # The sizes of the tensor, data and pipeline dimensions. The first varies fastest with the rank.
    tp: int = 1
    dp: int = 1
    pp: int = 1
    # Multiplies the length of every spin kernel.
    compute_scale: float = 1.0
    # The host waits for the GPU once in this many steps, and runs ahead in between.
    sync_every: int = 1
    # A server's `n_steps` counts requests, which are not steps.
    has_steps: bool = True

    @property
    def n_ranks(self) -> int:
        return self.tp * self.dp * self.pp

    @property
    def uses_threads(self) -> bool:
        return self.name.startswith("threads")

    @property
    def healthy_job(self) -> str:
        return f"{self.name}-healthy"


@dataclass(frozen=True)
class Job:
    workload: Workload
    fault: Fault


FAULTS_BY_WORKLOAD: dict[Workload, dict[str, Fault]] = {
    # With shorter kernels, eight Python threads cannot enqueue fast enough to keep the GPU busy.
    Workload("threads-tp4-dp2", "tensor_parallel", 240, tp=4, dp=2, compute_scale=2.5): {
        "slow-gpu": SlowGpu((2,), percent=18, start=70),
        "loader": HostStall(7, ms=6),
    },
    Workload("threads-tp2-pp2-dp2", "pipeline", 160, tp=2, dp=2, pp=2): {
        "stage": SlowStage(0, (0, 1, 2, 3), percent=30),
        "passing-slow-gpu": SlowGpu((6,), percent=55, start=45, stop=95),
    },
    Workload("threads-1f1b", "pipeline", 130, dp=2, pp=4): {
        "stage": SlowStage(1, (2, 3), percent=22),
        "periodic-stall": HostStall(1, ms=85, start=9, every=16),
    },
    Workload("threads-fsdp-overlap", "fully_sharded", 180, dp=8): {
        "slow-set": SlowGpu((1, 3, 4), percent=35),
        "one-stall": HostStall(6, ms=1300, start=131, stop=132),
    },
    Workload("threads-accumulate", "gradient_accumulation", 210, dp=6): {
        "pauses": MovingPauses(ms=45, mean_interval=55),
        "slowdown": Slowdown(percent=16, start=58),
    },
    Workload("threads-experts", "mixture_of_experts", 110, dp=8, compute_scale=2): {
        "uneven-work": UnevenWork(percent=25),
        "slow-gpu": SlowGpu((0,), percent=6),
    },
    Workload("threads-varied-sizes", "sequence_parallel", 220, tp=2, dp=3): {
        "passing-loader": HostStall(3, ms=9, start=120, stop=185),
        "slow-set": SlowGpu((0, 1), percent=40, start=40),
    },
    Workload("threads-server", "server", 70, tp=4, has_steps=False): {
        "slow-gpu": SlowGpu((1,), percent=28),
    },
    Workload("threads-run-ahead-overlap", "bucketed_data_parallel", 220, dp=6, sync_every=5): {
        "slow-gpu": SlowGpu((4,), percent=24, start=150),
    },
    Workload("threads-long-3d", "pipeline", 2000, tp=2, dp=2, pp=2, compute_scale=3.3): {},
    Workload("threads-long-overlap", "bucketed_data_parallel", 2200, dp=8, compute_scale=4): {},
    Workload("torch-convnet-ddp-overlap", "convnet_ddp", 36, dp=3): {
        "loader": HostStall(0, ms=110, start=10),
    },
    Workload("torch-fsdp2-overlap", "transformer_fsdp", 30, dp=3): {
        "one-stall": HostStall(1, ms=2600, start=21, stop=22),
    },
    Workload("torch-tp4", "transformer_tensor_parallel", 30, tp=4): {
        "periodic-stall": HostStall(3, ms=450, start=4, every=6),
    },
    Workload("torch-pipeline", "transformer_pipeline", 40, pp=3): {
        "pauses": MovingPauses(ms=320, mean_interval=12),
    },
}

# Each of these workloads gets faults that are drawn at random, so that nobody chooses easy ones.
N_DRAWN_STEPS = 90
DRAWN_WORKLOADS = [
    Workload(f"threads-drawn-{name}", model, N_DRAWN_STEPS, **layout)
    for name, model, layout in [
        ("tp2-dp3", "tensor_parallel", {"tp": 2, "dp": 3, "compute_scale": 2}),
        ("3d", "pipeline", {"tp": 2, "dp": 2, "pp": 2}),
        ("1f1b", "pipeline", {"dp": 2, "pp": 3}),
        ("gpipe", "all_forward_then_backward", {"dp": 2, "pp": 4}),
        ("fsdp-overlap", "fully_sharded", {"dp": 6}),
        ("tp2-fsdp-overlap", "fully_sharded", {"tp": 2, "dp": 3, "compute_scale": 2}),
        (
            "tp2-ddp-overlap",
            "tensor_parallel_with_buckets",
            {"tp": 2, "dp": 4, "compute_scale": 1.5},
        ),
        ("ddp-overlap", "bucketed_data_parallel", {"dp": 5}),
        ("accumulate", "gradient_accumulation", {"dp": 4}),
        ("experts", "mixture_of_experts", {"dp": 4, "compute_scale": 1.5}),
        ("varied-sizes", "sequence_parallel", {"tp": 2, "dp": 2}),
    ]
]
N_DRAWS = 20


def draw_fault(workload: Workload, number: int) -> Fault:
    """Draw a fault's culprit, size and time. Consecutive numbers get different kinds of fault."""
    draw = random.Random(f"{workload.name} {number}")
    rank, start = draw.randrange(workload.n_ranks), draw.randrange(15, 60)
    percent = round(10 * 10 ** draw.random())
    stage_size = workload.tp * workload.dp
    if workload.pp > 1:
        stage = rank // stage_size
        ranks = tuple(range(stage * stage_size, (stage + 1) * stage_size))
        several: Fault = SlowStage(stage, ranks, 15 + percent)
    else:
        several = SlowGpu(tuple(sorted(draw.sample(range(workload.n_ranks), 2))), percent, start)
    kinds = [
        SlowGpu((rank,), percent),
        UnevenWork(draw.randint(20, 50)),
        HostStall(rank, draw.randint(4, 30), draw.choice([0, start])),
        Slowdown(percent, start),
        several,
        MovingPauses(draw.randint(30, 120), draw.randint(15, 50)),
        SlowGpu((rank,), percent, start, draw.choice([start + 20, N_DRAWN_STEPS + 1])),
        HostStall(rank, draw.randint(60, 300), start % 15, every=draw.randint(8, 20)),
        HostStall(rank, draw.randint(300, 1500), start, start + 1),
    ]
    return kinds[(number + DRAWN_WORKLOADS.index(workload)) % len(kinds)]


FAULTS_BY_WORKLOAD |= {
    workload: {f"{number:02}": draw_fault(workload, number) for number in range(N_DRAWS)}
    for workload in DRAWN_WORKLOADS
}

JOBS = {
    f"{workload.name}-{name}": Job(workload, fault)
    for workload, faults in FAULTS_BY_WORKLOAD.items()
    for name, fault in {"healthy": HEALTHY, **faults}.items()
}
