"""Runs one simulated job under a plugin, from its first communicator to its exit or kill.

A *scenario* is a job that is ready to simulate. A *member* is one rank of one communicator. The
plugin is loaded once, and serves all ranks. Our own plugin can also be told the simulated time, and
which process each call comes from.
"""

import os
import time
import uuid
from dataclasses import asdict, dataclass

import numpy as np

from nccl_base.errors import Error
from nccl_sim import _host, limits
from nccl_sim.engine.bottleneck import Bottleneck, find_bottleneck
from nccl_sim.engine.groups import cumcount
from nccl_sim.engine.scenario import Scenario

# How long a hung job is left before it is killed.
_KILL_AFTER_NS = 60 * 10**9
_SET_UP_NS = 1_000_000  # Communicators are made this long before the first step.
_TEAR_DOWN_NS = 100_000  # A rank destroys them this long after its last work.
_DAY_NS = 86_400 * 10**9
_FIRST_PID = 1000
_NO_RELEASE = -1  # The NCCL version of a scenario that imitates no particular release.
# A seeded run always starts at the start of 2026, so that its trace is the same each time.
_SEEDED_START_UNIX_NS = 1_767_225_600 * 10**9
# This keeps the clocks' random numbers apart from the faults', which are seeded by their indexes.
_CLOCK_SEED = 2**32


@dataclass(frozen=True)
class RunIdentity:
    """The id and the start time that tell this run from others in the same folder."""

    run_id: str
    unix_ns: int

    @staticmethod
    def from_seed(seed: int) -> "RunIdentity":
        return RunIdentity(f"{seed:032x}", _SEEDED_START_UNIX_NS)

    @staticmethod
    def fresh() -> "RunIdentity":
        return RunIdentity(uuid.uuid4().hex, time.time_ns())


@dataclass(frozen=True)
class JobResult:
    abi: int  # The version of NCCL's profiler interface that was used.
    n_steps: int  # The steps that every rank finished.
    n_ops: int
    n_channels: int
    n_overruns: int  # Times that were overwritten in NCCL's ring of timestamps before being read.
    duration_ns: int  # From the first call to the last end.
    hung_ranks: list[int]
    hung_in_destroy: list[int]  # Those of the hung ranks that finished all their operations.
    step_ns: int | None  # The mean time of a step, with its last compute. None if the job hung.
    # The share of time in which a GPU ran NCCL's kernels and no compute.
    communication_share: float | None
    bottleneck: Bottleneck | None


def _random_clocks(scenario: Scenario, unix_ns: int) -> tuple[list[_host.RankClocks], list[int]]:
    """Give each host and each GPU a clock with its own offset and drift.

    Returns, for each rank, its two clocks, and what to add to its host's clock to get its wall
    clock.
    """
    node = scenario.layout.node
    n_nodes = int(node.max()) + 1
    random = np.random.default_rng([scenario.pace.seed, _CLOCK_SEED])
    uptime_ns = random.integers(_DAY_NS // 24, 10 * _DAY_NS, n_nodes)
    gpu_ns = unix_ns + random.integers(-(10**9), 10**9, len(node))
    gpu_drift = random.uniform(-1e-6, 1e-6, len(node)) * scenario.clock_drift_ppm
    skew_ns = (random.uniform(-1, 1, n_nodes) * scenario.clock_skew_ns).astype(np.int64)
    # Hosts whose wall clocks disagree have no NTP, and so drift as well.
    host_drift = random.uniform(-1e-6, 1e-6, n_nodes) * scenario.clock_drift_ppm
    host_drift[skew_ns == 0] = 0
    hosts = list(map(_host.Clock, uptime_ns.tolist(), host_drift.tolist()))
    gpus = map(_host.Clock, gpu_ns.tolist(), gpu_drift.tolist())
    clocks = [
        _host.RankClocks(hosts[index], gpu) for index, gpu in zip(node.tolist(), gpus, strict=True)
    ]
    return clocks, (unix_ns + skew_ns - uptime_ns)[node].tolist()


class _Job:
    """Makes the calls to the plugin that come before the first step and after the last."""

    def __init__(self, scenario: Scenario, plugin: _host.Plugin, identity: RunIdentity) -> None:
        self._scenario, self._plugin = scenario, plugin
        self._clocks, self._unix_offsets_ns = _random_clocks(scenario, identity.unix_ns)
        self._identity = identity
        self._nccl_version = scenario.release.version if scenario.release else _NO_RELEASE
        self._processes: dict[int, int] = {}  # By world rank. Only our own plugin has these.
        # By member, which is one rank of one communicator. None if it is not profiled.
        self._contexts: list[int | None] = []

    def _set_clock(self, rank: int, true_ns: int) -> None:
        """Set the clock that the plugin reads to what this rank's host shows at `true_ns`."""
        _host.set_clock(self._clocks[rank].host.at(true_ns))

    def _switch_process(self, rank: int, device: int) -> None:
        """Tell our own plugin that the next calls come from this rank's process."""
        if rank not in self._processes:
            self._processes[rank] = self._plugin.add_process(
                source="simulation",
                host=f"node{self._scenario.layout.node[rank]}",
                run_id=self._identity.run_id,
                pid=_FIRST_PID + rank,
                launcher_rank=rank,
                nccl_version=self._nccl_version,
                unix_offset_ns=self._unix_offsets_ns[rank],
            )
        self._plugin.play(self._processes[rank], device)

    def _init_members(self, comm_ids: list[int]) -> None:
        """Call the plugin's init for each profiled rank of each communicator."""
        layout, plugin = self._scenario.layout, self._plugin
        device = cumcount(layout.node).tolist()
        is_our_plugin = plugin.takes_clock  # Only ours accepts a simulated clock.
        if is_our_plugin and self._scenario.release:
            plugin.play_release(self._nccl_version)
        members = zip(
            layout.comm.tolist(), layout.rank.tolist(), layout.world_rank.tolist(), strict=True
        )
        for comm, rank, world_rank in members:
            if world_rank in self._scenario.unprofiled:
                self._contexts.append(None)
                continue
            self._set_clock(world_rank, -_SET_UP_NS)
            if is_our_plugin:
                self._switch_process(world_rank, device[world_rank])
            n_nodes, n_ranks = int(layout.n_nodes[comm]), int(layout.n_ranks[comm])
            context = plugin.init(comm_ids[comm], layout.comm_name[comm], n_nodes, n_ranks, rank)
            self._contexts.append(context)
        if all(context is None for context in self._contexts):
            raise Error("the plugin's init failed for every rank, so NCCL would send it nothing.")

    def open(self, calls_plugin: bool) -> _host.Simulator:
        """Create the communicators, and return the scheduler that runs the steps."""
        layout = self._scenario.layout
        random = np.random.default_rng(int(self._identity.run_id, 16))
        comm_ids = random.integers(1, 2**63, len(layout.n_ranks))
        if calls_plugin:
            self._init_members(comm_ids.tolist())
        else:
            self._contexts = [None] * len(layout.comm)
        contexts = np.array([context or 0 for context in self._contexts], np.uint64)
        members = {
            "comm_id": comm_ids[layout.comm],
            "context": contexts.view(np.int64),
            "is_profiled": np.array([context is not None for context in self._contexts], np.int64),
            "world_rank": layout.world_rank.astype(np.int64),
            "rank": layout.rank.astype(np.int64),
            "net_channels": layout.net_channels.astype(np.int64),
            "send_peer": layout.send_peer.astype(np.int64),
            "recv_peer": layout.recv_peer.astype(np.int64),
        }
        names = [layout.comm_name[comm] for comm in layout.comm.tolist()]
        pace = _host.Pace(**asdict(self._scenario.pace))
        links = self._scenario.links
        of_ranks = {"nvlink": links.nvlink, "nic": links.nic, "uplink": links.uplink}
        return _host.Simulator(
            self._plugin,
            pace,
            self._clocks,
            members,
            names,
            of_ranks,
            links.gb_per_s.tolist(),
            self._nccl_version,
        )

    def close(self, simulator: _host.Simulator, stuck: set[int]) -> list[int]:
        """Let each rank that is not stuck destroy its communicators and exit.

        `stuck` has the ranks that hang in an operation. Returns the other ranks that hang, which
        are those on which ncclCommDestroy waits for ever.
        """
        ranks = range(len(self._clocks))
        end_ns = [simulator.last_ns(rank) + _TEAR_DOWN_NS for rank in ranks]
        kill_ns = max(end_ns) + _KILL_AFTER_NS
        hung = set(stuck)
        for member, rank in enumerate(self._scenario.layout.world_rank.tolist()):
            if simulator.blocks_destroy(member):
                hung.add(rank)
            if (context := self._contexts[member]) is not None and rank not in hung:
                self._set_clock(rank, end_ns[rank])
                self._plugin.finalize(context)
        for rank, process in self._processes.items():
            # A hung rank lives on until it is killed. One that has died ends with its last work.
            is_killed = rank in hung and rank not in self._scenario.dying_ranks
            self._set_clock(rank, kill_ns if is_killed else end_ns[rank])
            if error_number := self._plugin.flush(process, exited=rank not in hung):
                raise Error(f"cannot write the trace: {os.strerror(error_number)}.")
        return sorted(hung - stuck)


def run_job(
    scenario: Scenario, plugin: _host.Plugin, identity: RunIdentity, calls_plugin: bool = True
) -> JobResult:
    """Run every step of a scenario, or as many as run before the job hangs.

    Without `calls_plugin`, this only works out the times.
    """
    job = _Job(scenario, plugin, identity)
    simulator = None
    n_steps = 0
    for program in scenario.programs:
        # Making the first program may refuse the workload, and the plugin must then write no files.
        simulator = simulator or job.open(calls_plugin)
        if not simulator.run(
            program.actions,
            program.tasks,
            program.scheduled_matches,
            program.drags,
            program.slow_links,
        ):
            break
        if simulator.totals.last_end_ns > limits.MAX_RUN_NS:
            raise Error(
                "the job has run for ten years of virtual time. Check the workload's units."
            )
        if not simulator.any_is_stuck:
            n_steps += 1
    assert simulator is not None
    simulator.finish()
    stuck = [rank for rank in range(len(scenario.layout.node)) if simulator.is_stuck(rank)]
    in_destroy = job.close(simulator, set(stuck))
    totals = simulator.totals
    n_simulated = scenario.n_simulated_ranks or len(scenario.layout.node)
    has_ended = not stuck and totals.last_work_ns > 0
    return JobResult(
        abi=plugin.version,
        n_steps=n_steps,
        # If only some ranks ran to stand in for the rest, scale their count up to the whole job.
        n_ops=totals.n_ops * len(scenario.layout.node) // n_simulated,
        n_channels=totals.n_channels,
        n_overruns=totals.n_overruns,
        duration_ns=max(totals.last_end_ns - totals.first_call_ns, 0),
        hung_ranks=sorted(stuck + in_destroy),
        hung_in_destroy=in_destroy,
        step_ns=totals.last_work_ns // n_steps if has_ended else None,
        communication_share=(
            totals.exposed_ns / n_simulated / totals.last_work_ns if has_ended else None
        ),
        bottleneck=find_bottleneck(simulator.transfer_times, scenario.links),
    )
