"""Faults to inject into a job, and what a diagnosis must say about each.

Steps are numbered from 0. A fault makes a rank's compute longer, or makes its host sleep before a
step. It knows nothing of the workload, so any fault fits any job.
"""

import math
import random
from dataclasses import dataclass


def name_ranks(ranks: tuple[int, ...]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"


class Fault:
    """The base class injects nothing."""

    def compute_factor(self, rank: int, step: int) -> float:
        """Return how many times longer than usual the rank computes in this step."""
        return 1.0

    def host_delay_ms(self, rank: int, step: int) -> float:
        """Return how long the rank's host sleeps before this step."""
        return 0.0

    def affects(self, rank: int, step: int) -> bool:
        """Return whether anything is injected into the rank in this step."""
        return self.compute_factor(rank, step) != 1 or self.host_delay_ms(rank, step) > 0

    def truth(self) -> dict:
        """Return the fields of truth.json that follow from the fault alone."""
        return {"what": "Healthy."}


HEALTHY = Fault()


@dataclass(frozen=True)
class SlowGpu(Fault):
    """Some ranks compute more slowly, from step `start` up to step `stop`."""

    ranks: tuple[int, ...]
    percent: int
    start: int = 0
    stop: float = math.inf

    def compute_factor(self, rank, step):
        is_slow = rank in self.ranks and self.start <= step < self.stop
        return 1 + self.percent / 100 if is_slow else 1.0

    def truth(self):
        until = f" until step {self.stop}" if math.isfinite(self.stop) else ""
        what = f"Compute on {name_ranks(self.ranks)} takes {self.percent}% longer"
        return {
            "what": f"{what} from step {self.start}{until}.",
            "kinds": ["straggler"],
            "ranks": list(self.ranks),
            "cause": "gpu",
            **({"since_step": self.start} if self.start else {}),
        }


@dataclass(frozen=True)
class SlowStage(Fault):
    """Every rank of one pipeline stage has more work than the other stages."""

    stage: int
    ranks: tuple[int, ...]
    percent: int

    def compute_factor(self, rank, step):
        return 1 + self.percent / 100 if rank in self.ranks else 1.0

    def truth(self):
        return {
            "what": f"Stage {self.stage} computes {self.percent}% longer, in every replica.",
            "kinds": ["slow_stage"],
            "ranks": list(self.ranks),
            "never_drain": True,
        }


@dataclass(frozen=True)
class HostStall(Fault):
    """One host sleeps before some steps: all of them for a slow loader, or only a few."""

    rank: int
    ms: float
    start: int = 0
    stop: float = math.inf
    every: int = 1

    def host_delay_ms(self, rank, step):
        is_due = self.start <= step < self.stop and (step - self.start) % self.every == 0
        return self.ms if rank == self.rank and is_due else 0.0

    def truth(self):
        if self.stop == self.start + 1:
            when = f"once, before step {self.start}"
        else:
            when = "before each step" if self.every == 1 else f"every {self.every} steps"
            when += f" from step {self.start}"
            when += f" until step {self.stop}" if math.isfinite(self.stop) else ""
        return {
            "what": f"Rank {self.rank}'s host waits {self.ms} ms {when}.",
            "kinds": ["straggler"],
            "ranks": [self.rank],
            "cause": "host",
            # A periodic stall has no clear onset.
            **({"since_step": self.start} if self.start and self.every == 1 else {}),
        }


@dataclass(frozen=True)
class MovingPauses(Fault):
    """Each host pauses at random steps of its own, as for garbage collection."""

    ms: float
    mean_interval: int

    def host_delay_ms(self, rank, step):
        draw = random.Random(f"pause {rank} {step}").random()
        return self.ms if draw < 1 / self.mean_interval else 0.0

    def truth(self):
        return {
            "what": f"Each host pauses for {self.ms} ms at random, "
            f"about once in {self.mean_interval} steps.",
            "kinds": ["imbalance"],
            "ranks": [],
            "cause": "pauses",
            "never_drain": True,
        }


@dataclass(frozen=True)
class UnevenWork(Fault):
    """Each rank draws its own amount of work in each step. The mean does not change."""

    percent: int

    def compute_factor(self, rank, step):
        return 1 + random.Random(f"work {rank} {step}").uniform(-1, 1) * self.percent / 100

    def truth(self):
        return {
            "what": f"Each rank's compute varies by up to {self.percent}% either way, "
            "independently in each step.",
            "kinds": ["imbalance"],
            "ranks": [],
            "cause": "work",
            "never_drain": True,
        }


@dataclass(frozen=True)
class Slowdown(Fault):
    """Every rank computes more slowly from one step on."""

    percent: int
    start: int

    def compute_factor(self, rank, step):
        return 1 + self.percent / 100 if step >= self.start else 1.0

    def truth(self):
        return {
            "what": f"All ranks compute {self.percent}% longer from step {self.start}.",
            "kinds": ["slowdown"],
            "ranks": [],
            "cause": "compute",
            "since_step": self.start,
            "never_drain": True,
        }
