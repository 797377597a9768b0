"""Simulates tapes of one rank, which hold only the events that a given plugin asks for.

A *tape* is a list of NCCL's calls to a profiler plugin, each as a dict.
"""

import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nccl_sim import _host
from nccl_sim.engine.job import RunIdentity, run_job
from nccl_sim.engine.scenario import scenario_of
from nccl_sim.host.python_plugin import listener_plugin
from nccl_sim.tape.player import MIN_RAW_POINTER
from nccl_sim.tape.reader import Call
from nccl_sim.workload.definition import Comm, Fault, Step, Workload
from nccl_sim.workload.plan import make_plan

# Each tape is of one rank of a job of four ranks. Its process always has this id.
N_RANKS = 4
RANK = 1
OTHER_RANKS = (0, 2, 3)
PID = 1000
# A tape opens with two communicators, whose contexts are 1 and 2.
FIRST_FREE_CONTEXT = 3
CALLER_THREAD = 0
PROXY_THREAD = 1
CALLBACK_THREAD = 2  # CUDA's, on which NCCL enqueues the replays of a graph.
_PROXY_EVENT_TYPES = ("ProxyOp", "ProxyStep", "ProxyCtrl", "KernelCh", "NetPlugin")
_COLLECTIVES = ("AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce")


@dataclass
class Tape:
    """Holds a tape in three parts, of which only the body may be played more than once.

    Unlike on a real tape, each state and each stop also carries its event's `type`.
    """

    opening: list[Call]  # Usually the calls of init.
    body: list[Call]  # The starts, states and stops of events.
    closing: list[Call]  # Usually the calls of finalize.

    @property
    def calls(self) -> list[Call]:
        return [*self.opening, *self.body, *self.closing]

    def starts(self, *types: str) -> list[Call]:
        """Return the calls in the body that start an event of one of these types."""
        return [call for call in self.body if call["call"] == "start" and call["type"] in types]

    def with_descendants(self, roots: Sequence[Call]) -> set[int]:
        """Return the handles of these events and of all their descendants."""
        handles = {call["handle"] for call in roots}
        for call in self.body:
            if call["call"] == "start" and call["parent"] in handles:
                handles.add(call["handle"])
        return handles

    def drop(self, handles: set[int]) -> None:
        """Remove these events' calls from the body."""
        self.body = [call for call in self.body if call["handle"] not in handles]

    def new_handles(self) -> Iterator[int]:
        """Return an iterator over handles that the tape does not use yet."""
        first = 1 + max(call.get("handle", 0) for call in self.calls)
        return iter(range(first, MIN_RAW_POINTER))


def _add_threads_and_types(calls: list[Call]) -> None:
    """Put each call on the thread that NCCL would use, and give it its event's type."""
    events: dict[int, Call] = {}
    for call in calls:
        if "pid" in call:
            call["pid"] = PID
        if call["call"] == "start":
            events[call["handle"]] = call
        if "handle" in call:
            call["type"] = events[call["handle"]]["type"]
            call["thread"] = PROXY_THREAD if call["type"] in _PROXY_EVENT_TYPES else CALLER_THREAD


@dataclass(frozen=True)
class TapeMaker:
    """Makes random tapes for a plugin with a given ABI version and event mask."""

    abi: int
    mask: int
    random: random.Random

    def wants(self, event_type: str) -> bool:
        return bool(self.mask & _host.EVENT_TYPES[event_type])

    def operations(self, count: int, **keys: Any) -> list[Step]:
        """Return random operations, each of which the host waits for. `keys` override fields."""
        steps = []
        for _ in range(count):
            fields: dict[str, Any] = {
                "op": self.random.choice([*_COLLECTIVES, "SendRecv"]),
                "bytes": 4 ** self.random.randint(2, 10),  # From 16 B to 1 MiB.
                "comm": "dp",
                "channels": self.random.randint(1, 4),
                "sync": True,
            }
            steps.append(Step(**(fields | keys)))
        return steps

    def simulate(
        self, steps: Sequence[Step] = (), /, *faults: Fault, nodes: int = N_RANKS, **keys: Any
    ) -> Tape:
        """Simulate a job and return the tape of RANK. `keys` are more fields of the workload.

        The rank's first communicator is the world, and its second is "dp".
        """
        only_one_rank = Fault(kind="data_quality", cause="missing_ranks", rank=list(OTHER_RANKS))
        workload = Workload(
            nodes=nodes,
            gpus_per_node=N_RANKS // nodes,
            seed=self.random.getrandbits(32),
            comm=[Comm(name="dp")],
            step=steps or self.operations(24),
            fault=[only_one_rank, *faults],
            **keys,
        )
        lines: list[str] = []
        scenario = scenario_of(make_plan(workload, {}))
        with listener_plugin(lines.append, self.abi, self.mask) as plugin:
            run_job(scenario, plugin, RunIdentity.from_seed(scenario.pace.seed))
        calls = list(map(json.loads, lines))
        _add_threads_and_types(calls)
        tape = Tape(
            opening=[call for call in calls if call["call"] == "init"],
            body=[call for call in calls if "handle" in call],
            closing=[call for call in calls if call["call"] == "finalize"],
        )
        for call in tape.opening:
            if "commName" in call and not call["commName"]:
                call["commName"] = "world"  # A null name has a check of its own.
        return tape
