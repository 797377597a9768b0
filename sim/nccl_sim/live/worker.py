"""Takes one rank from start to end: it picks a device, joins its communicators, runs and leaves."""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from nccl_base.errors import Error
from nccl_base.units import format_ns
from nccl_sim import _host
from nccl_sim.devices import find_devices
from nccl_sim.devices.cuda import CudaDevice
from nccl_sim.devices.device import Device
from nccl_sim.engine.scenario import StepPrograms
from nccl_sim.live.actions import Action, actions_of
from nccl_sim.live.consensus import Status, on_every_rank, run_until_all_stop
from nccl_sim.live.device_runner import DeviceRunner
from nccl_sim.live.loop import Loop
from nccl_sim.live.member import Member
from nccl_sim.live.memory import MemoryNeeds, check_free_memory, memory_needs
from nccl_sim.live.operation import RankState
from nccl_sim.live.patterns import Patterns
from nccl_sim.live.plugin_session import PluginSession
from nccl_sim.live.rank import Rank
from nccl_sim.live.transport import Transport
from nccl_sim.workload.plan import Plan

# A hung job is stopped only once `nccl-prof diagnose` could tell from its trace that it hangs. That
# takes 2 s of the plugin's heartbeats, which come once a second, and three times as long as the
# longest operation.
_HANG_NS = 4 * 10**9
_HANG_TIMES_LONGEST_OP = 3
# The rank's own thread and its poller each need a core. The device gets the rest. The poller is the
# thread that reports the kernels' starts and ends to the plugin, as NCCL's proxy thread does.
_RESERVED_CORES = 2
# If the poller has a core to itself, it spins for this long after an event before it pauses.
_SPIN_NS = 10**9
_PROGRESS_INTERVAL_NS = 10 * 10**9
_MAX_CACHED_PROGRAMS = 8


@dataclass(frozen=True)
class RankResult:
    """Describes what one rank did in a live run."""

    device_kind: str
    device_name: str
    is_gpu: bool
    has_timer: bool  # Kernels can read the device's own timer.
    is_finished: bool
    n_steps: int
    n_ops: int
    n_channels: int  # The kernel-channel events that were stopped, over all operations.
    n_overruns: int  # Times that were overwritten in NCCL's ring of timestamps before being read.
    n_checked: int  # Results that were compared with the expected values.
    sent_bytes: int
    event_ns: int  # The time in operations, measured with the device's own events.
    duration_ns: int  # This leaves out the time for which the rank was stuck at the end.


@dataclass(frozen=True)
class _Placement:
    host: str
    cores: frozenset[int]  # Those that the rank may run on.


class Worker:
    """Sets up one rank and runs it. All ranks must make their Worker and run it together."""

    def __init__(
        self, transport: Transport, plan: Plan, session: PluginSession, run_number: int
    ) -> None:
        self._transport = transport
        self._plan = plan
        self._session = session
        self._run_number = run_number
        self._programs = StepPrograms(plan)
        self._layout = self._programs.setup.layout
        # A member is this rank in one communicator. The key is its index in the layout.
        self._members: dict[int, Member] = {}

        own = _Placement(socket.gethostname(), frozenset(os.sched_getaffinity(0)))
        self._placements = transport.allgather(own)
        self._local_ranks = [
            rank for rank, placement in enumerate(self._placements) if placement.host == own.host
        ]
        n_sharing = sum(
            bool(self._placements[rank].cores & own.cores) for rank in self._local_ranks
        )
        self._n_device_cores = len(own.cores) // n_sharing - _RESERVED_CORES

    def _pick_device(self, name: str) -> Device:
        """Choose this rank's device. A host's ranks take its devices of one model in turn."""
        if name.strip().lower() == "cpu":
            name = f"cpu:{max(self._n_device_cores, 1)}"
        found = find_devices(name)
        same_model = [device for device in found if device.name == found[0].name]
        device = same_model[self._local_ranks.index(self._transport.rank) % len(same_model)]
        if isinstance(device, CudaDevice):
            device.make_current()
        return device

    def _actions_by_step(self) -> Iterator[list[Action]]:
        own_actions = partial(actions_of, layout=self._layout, world_rank=self._transport.rank)
        # Steps with the same faults share a program, so they can share its actions too.
        return map(lru_cache(maxsize=_MAX_CACHED_PROGRAMS)(own_actions), self._programs)

    def _memory_needs(self) -> MemoryNeeds:
        """Return buffer sizes that suit both a step with no fault and one with every fault."""
        next(iter(self._programs))  # This validates the plan, and refuses a fault with no effect.
        return memory_needs(
            action
            for program in self._programs.best_and_worst_case()
            for action in actions_of(program, self._layout, self._transport.rank)
        )

    def _allocate(self, device_name: str) -> RankState:
        """Pick a device and allocate all memory, once the host is known to have enough."""
        transport = self._transport
        needs = on_every_rank(transport, self._memory_needs)
        device = on_every_rank(transport, partial(self._pick_device, device_name))
        # OpenCL on a CPU keeps the device's copy of each buffer in host memory too.
        n_copies = 2 if device.kind == "opencl" and not device.is_gpu else 1
        needed_bytes = transport.allgather(needs.total_bytes * n_copies)
        local_bytes = [needed_bytes[rank] for rank in self._local_ranks]
        on_every_rank(transport, partial(check_free_memory, local_bytes))
        loop = Loop(transport.wakeup)
        patterns = Patterns(self._plan.seed, transport.size)
        runner = on_every_rank(
            transport, partial(DeviceRunner, device, needs, patterns, transport.rank, loop)
        )
        return RankState(loop, runner, patterns)

    def _init_comms(self, runner: DeviceRunner) -> None:
        """Call the plugin's init for each of this rank's communicators, and make its Member."""
        layout, plugin = self._layout, self._session.plugin
        random = np.random.default_rng(self._run_number)  # Every rank draws the same ids.
        comm_ids = random.integers(1, 2**63, len(layout.n_ranks)).tolist()
        family_starts = self._programs.setup.first_member.values()
        for index in np.flatnonzero(layout.world_rank == self._transport.rank).tolist():
            comm, rank = int(layout.comm[index]), int(layout.rank[index])
            name = layout.comm_name[comm]
            world_ranks = layout.world_rank[layout.comm == comm].tolist()
            n_nodes = len({self._placements[other].host for other in world_ranks})
            rings = runner.new_rings()
            context = plugin.init(comm_ids[comm], name, n_nodes, len(world_ranks), rank)
            if context is None:
                raise Error("the plugin's init failed, so NCCL would send it nothing.")
            self._members[index] = Member(
                name=name or "world",
                rank=rank,
                world_ranks=world_ranks,
                family=sum(start <= index for start in family_starts) - 1,
                transport=self._transport,
                context=context,
                events=_host.LiveMember(plugin, rings.array, context, comm_ids[comm], name, rank),
                rings=rings,
            )

    def _finalize_comms(self) -> None:
        for member in self._members.values():
            self._session.plugin.finalize(member.context)

    def _run_steps(self, state: RankState, rank: Rank) -> tuple[Status, int]:
        """Run until the job ends. Returns how it ended, and for how long this rank was moving."""
        began_ns = last_report_ns = time.monotonic_ns()
        moving_ns = 0

        def turn() -> Status:
            nonlocal last_report_ns, moving_ns
            was_finished = rank.is_finished
            state.loop.turn()
            if was_finished:
                return Status.FINISHED
            now_ns, stuck_ns = time.monotonic_ns(), state.loop.stuck_ns
            moving_ns = now_ns - stuck_ns - began_ns
            if self._transport.rank == 0 and now_ns - last_report_ns > _PROGRESS_INTERVAL_NS:
                last_report_ns = now_ns
                done = f"{rank.n_steps:,} of {self._plan.n_steps:,} steps"
                print(f"{done} after {format_ns(now_ns - began_ns)}", file=sys.stderr, flush=True)
            is_stuck = stuck_ns > _HANG_NS + _HANG_TIMES_LONGEST_OP * state.longest_op_ns
            return Status.STUCK if is_stuck else Status.MOVING

        state.loop.start(rank.run_host(self._actions_by_step()))
        status = run_until_all_stop(self._transport, turn)
        return status, moving_ns

    def _truncate_trace(self) -> None:
        """End the trace of a hung job here, so that it looks as if the job had been killed."""
        # With no MPI library, the ranks are threads that share one process's files, so only one of
        # them may do this.
        if self._transport.library is not None or self._transport.rank == 0:
            self._session.truncate_as_if_killed()

    def run(self, device_name: str) -> RankResult:
        """Run this rank. Either every rank returns, or every rank raises the same Error."""
        state = self._allocate(device_name)
        device = state.runner.device
        with ExitStack() as stack:
            stack.callback(self._finalize_comms)
            on_every_rank(self._transport, partial(self._init_comms, state.runner))
            polled = tuple(member.events for member in self._members.values())
            poller = _host.Poller(polled, _SPIN_NS if self._n_device_cores > 0 else 0)
            stack.callback(poller.stop)
            stack.callback(device.drain)
            rank = Rank(state, self._members, poller, self._plan.run_ahead)
            status, duration_ns = self._run_steps(state, rank)
            if status is Status.STUCK:
                on_every_rank(self._transport, self._truncate_trace)
        return RankResult(
            device_kind=device.kind,
            device_name=device.name,
            is_gpu=device.is_gpu,
            has_timer=state.runner.timer is not None,
            is_finished=rank.is_finished,
            n_steps=rank.n_steps,
            n_ops=rank.n_ops,
            n_channels=sum(events.n_stopped for events in polled),
            n_overruns=sum(events.n_overruns for events in polled),
            n_checked=state.n_checked,
            sent_bytes=state.send_log.sent_bytes,
            event_ns=state.event_ns,
            duration_ns=duration_ns,
        )
