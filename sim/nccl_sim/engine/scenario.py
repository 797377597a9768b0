"""A scenario holds all that a simulation needs. It is made from a workload or from a trace.

A *plan* is a workload that has been checked. A *program* is the tables that say what every rank
does in one step, and an *action* is one kernel on one rank.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from nccl_sim import limits
from nccl_sim.engine import injection, not_modelled
from nccl_sim.engine.imbalance import Imbalance
from nccl_sim.engine.lowering import JobSetup, lower, make_setup
from nccl_sim.engine.not_modelled import Case
from nccl_sim.engine.program import NEVER, NONE, Program
from nccl_sim.engine.releases import Release
from nccl_sim.model.layout import Layout
from nccl_sim.model.links import Links
from nccl_sim.model.machine import Machine
from nccl_sim.workload.definition import FaultKind, NoiseKind
from nccl_sim.workload.faults import Cause, PlannedFault, ranks_with
from nccl_sim.workload.plan import Plan
from nccl_sim.workload.steps import Item, ItemKind, walk_items

_MakeProgram = Callable[[tuple[PlannedFault, ...], bool], Program]


@dataclass(frozen=True)
class Pace:
    """The fixed costs of every action, and the settings of the noise.

    The default times were measured on `healthy`, a recording of real NCCL's calls to a plugin.
    """

    call_ns: int = 12_000  # The host's time in one NCCL call.
    launch_ns: int = 18_000  # From the end of the call to the kernel's start, on an idle GPU.
    gap_ns: int = 2_000  # Between kernels that run back to back.
    jitter: float = 1  # Scales the noise. At 1, it is that of a healthy job.
    seed: int = 0
    run_ahead: int = 0  # The steps by which a host may be ahead of its GPU.
    is_quiet: bool = False  # The noise is that of a benchmark's loop, and not of a training job.


@dataclass(frozen=True, eq=False)
class Scenario:
    """The ranks of a job, their clocks, and the program of each step."""

    layout: Layout
    links: Links
    pace: Pace
    programs: Iterable[Program]
    clock_drift_ppm: float = 0
    clock_skew_ns: int = 0
    unprofiled: frozenset[int] = frozenset()  # Ranks that run without the plugin.
    dying_ranks: frozenset[int] = frozenset()  # If one of these stops, its process has died.
    uncalibrated: dict[str, list[str]] = field(default_factory=dict)  # See Machine.outside.
    has_overrun_fault: bool = False
    release: Release | None = None  # The NCCL whose defects are simulated.
    n_simulated_ranks: int | None = None  # If only some ranks run, and stand in for the others.
    not_modelled: tuple[str, ...] = ()


class StepPrograms:
    """Iterates over the program of each step of a plan. Steps with the same faults share one."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # An imbalance differs in every step, so it is added to the shared program each time.
        self._shared_faults = tuple(
            fault for fault in plan.faults if fault.kind is not FaultKind.IMBALANCE
        )
        self._extra_comms = injection.extra_comms(plan)
        node = np.arange(plan.n_ranks) // plan.gpus_per_node
        families = [*plan.comms.values(), *self._extra_comms.values()]
        self.setup = make_setup(plan.machine, node, families, plan.simulated_ranks)

    def _program_maker(self) -> _MakeProgram:
        """Return a caching function from a step's faults, and whether it is first, to its program.

        The caches are small, because a program can be large.
        """
        plan = self._plan
        extra_items = {
            fault: injection.extra_items(plan, fault, self._extra_comms) for fault in plan.faults
        }
        has_graphs = any(item.kind is ItemKind.GRAPH for item in walk_items(plan.items))

        @lru_cache(maxsize=2)
        def lowered(faults_with_items: tuple[PlannedFault, ...], captures_graphs: bool) -> Program:
            items = [item for fault in faults_with_items for item in extra_items[fault]]
            return lower(self.setup, [*items, *plan.items], captures_graphs)

        @lru_cache(maxsize=8)
        def injected(faults: tuple[PlannedFault, ...], captures_graphs: bool) -> Program:
            faults_with_items = tuple(fault for fault in faults if extra_items[fault])
            return injection.inject(self.setup, lowered(faults_with_items, captures_graphs), faults)

        return lambda faults, is_first_step: injected(faults, has_graphs and is_first_step)

    def best_and_worst_case(self) -> list[Program]:
        """Return a first step with no fault, and a first step with every fault."""
        make_program = self._program_maker()
        return [make_program((), True), make_program(self._shared_faults, True)]

    def __iter__(self) -> Iterator[Program]:
        plan, make_program = self._plan, self._program_maker()
        # Try every fault at once, so that a mistake in a late fault shows before the run starts.
        self._validate(make_program(self._shared_faults, True))
        seeds = {fault: [plan.seed, index] for index, fault in enumerate(plan.faults)}
        is_active = {
            fault: self._active_steps(fault, seeds[fault]) for fault in self._shared_faults
        }
        imbalances = [
            Imbalance(fault, plan.n_ranks, seeds[fault], make_program(self._shared_faults, True))
            for fault in plan.faults
            if fault.kind is FaultKind.IMBALANCE
        ]
        for step in range(plan.n_steps):
            faults = tuple(fault for fault in self._shared_faults if is_active[fault][step])
            program = make_program(faults, step == 0)
            for imbalance in imbalances:
                program = imbalance.add_to(program, step)
            yield program

    def _active_steps(self, fault: PlannedFault, seed: list[int]) -> np.ndarray:
        active = fault.schedule.active_steps(self._plan.n_steps, seed)
        if not active.any():
            raise fault.never_strikes_error()
        return active

    def _validate(self, program: Program) -> None:
        """Refuse a job that never calls NCCL, or that is long enough to overflow the clock."""
        actions = program.actions
        if not (actions["member"] != NONE).any():
            raise self._plan.place.error(
                "no step calls NCCL on a communicator of two ranks or more."
            )
        own_ns = _finite_ns(actions["host_ns"]) + _finite_ns(actions["gpu_ns"])
        # The ranks could all wait for one another in turn, so only the sum bounds a step.
        step_ns = own_ns.sum() + _finite_ns(program.matches["transfer_ns"]).sum()
        if program.drags:
            step_ns += _finite_ns(program.drags["extra_ns"]).sum()
        busiest_rank_ns = np.bincount(actions["rank"], own_ns).max()
        if max(step_ns, busiest_rank_ns * self._plan.n_steps) > limits.MAX_RUN_NS:
            raise self._plan.place.error("it could last more than ten years. Check its units.")


def _finite_ns(times_ns: np.ndarray) -> np.ndarray:
    """Return the times as floats, which cannot overflow, with 0 in place of NEVER."""
    return np.where(times_ns == NEVER, 0, times_ns).astype(float)


def uncalibrated(machine: Machine, cases: Iterable[Case]) -> dict[str, list[str]]:
    """List, for each operation, what lies outside the range that the machine was calibrated on."""
    found: dict[str, list[str]] = {}
    for op, nodes, gpus_per_node, n_bytes in dict.fromkeys(cases):
        for name in machine.outside(op, nodes, gpus_per_node, n_bytes):
            if name not in found.setdefault(op.value, []):
                found[op.value].append(name)
    return found


def _cases(setup: JobSetup, items: Iterable[Item]) -> Iterator[Case]:
    """Yield each call's operation, nodes, GPUs per node and bytes, by its first communicator."""
    layout = setup.layout
    for call in (call for item in walk_items(items) for call in item.calls if call.comm.size > 1):
        comm = layout.comm[setup.first_member[call.comm]]
        yield call.op, int(layout.n_nodes[comm]), int(layout.gpus_per_node[comm]), call.bytes


def scenario_of(plan: Plan) -> Scenario:
    if len(ranks_with(plan.faults, Cause.MISSING_RANKS)) == plan.n_ranks:
        raise plan.place.error("with every rank missing there would be no trace. Keep one.")
    programs = StepPrograms(plan)
    cases = list(dict.fromkeys(_cases(programs.setup, plan.items)))
    return Scenario(
        layout=programs.setup.layout,
        links=plan.links,
        pace=Pace(
            jitter=plan.jitter,
            seed=plan.seed,
            run_ahead=plan.run_ahead,
            is_quiet=plan.noise is NoiseKind.QUIET,
        ),
        programs=programs,
        clock_drift_ppm=plan.clock_drift_ppm,
        clock_skew_ns=plan.clock_skew_ns,
        unprofiled=ranks_with(plan.faults, Cause.MISSING_RANKS),
        dying_ranks=ranks_with(plan.faults, Cause.DEAD),
        uncalibrated=uncalibrated(plan.machine, cases),
        n_simulated_ranks=len(plan.simulated_ranks) if plan.simulated_ranks else None,
        not_modelled=(
            *not_modelled.of_workload(plan),
            *not_modelled.of_machine(plan.machine, plan.nodes, cases),
        ),
        has_overrun_fault=bool(ranks_with(plan.faults, Cause.OVERRUN)),
    )
