"""Checks faults against a recorded job, and adds them to its program.

A workload has a program for each step. A recorded job is one program, whose actions each have a
`step`. So here a fault carries the steps in which it happens, and is injected only once.

A *program* is the tables that the scheduler runs, and an *action* is one kernel on one rank. A
*family* is a set of communicators that do the same thing for different ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nccl_base.errors import Error
from nccl_sim import limits
from nccl_sim.config.place import Place
from nccl_sim.config.schema import given_keys
from nccl_sim.config.values import shown, suggestion
from nccl_sim.engine.imbalance import Imbalance
from nccl_sim.engine.injection import inject
from nccl_sim.engine.lowering import JobSetup
from nccl_sim.engine.program import NEVER, NONE, Program
from nccl_sim.engine.recording import JobStructure, Role
from nccl_sim.model.cost import Array
from nccl_sim.model.layout import Layout
from nccl_sim.model.links import Links
from nccl_sim.model.machine import Machine
from nccl_sim.workload.comms import WORLD, CommFamily
from nccl_sim.workload.definition import Fault, FaultKind
from nccl_sim.workload.faults import SCHEDULE_KEYS, Cause, FaultContext, PlannedFault, plan_fault

OPTIONS = Place("the options")
# A trace keeps its calls, so these causes are refused. Each has the reason, and what to do.
_REFUSED_CAUSES: dict[Cause | None, str] = {
    Cause.DATA: "a hot expert changes the sizes of the calls, and a trace keeps its own. Use "
    "cause=gpu for its extra compute, or simulate a workload.",
    Cause.DEADLOCK: "a deadlock adds calls, and a trace keeps its own. Use cause=absent, or "
    "simulate a workload.",
    Cause.SUSPECT_TIMES: "suspect_times adds a call, and a trace keeps its own. Simulate a "
    "workload.",
}
_CAUSES_THAT_STRETCH_WORK = (Cause.GPU, Cause.HOST, Cause.COMPUTE, Cause.WORK)


@dataclass(frozen=True, eq=False)
class _RecordedComms(CommFamily):
    """A family of a recorded job. Its communicators may lie anywhere in the layout."""

    comms: Array  # Indexes into the layout.


class _RecordedSetup(JobSetup):
    """Finds the members of a `_RecordedComms`, so that a workload's fault injection can be used."""

    def members(self, family: CommFamily, ranks: Sequence[int] | None = None) -> Array:
        assert isinstance(family, _RecordedComms)
        is_chosen = np.isin(self.layout.comm, family.comms)
        if ranks is not None:
            is_chosen &= np.isin(self.layout.world_rank, ranks)
        return np.flatnonzero(is_chosen)


def _comms_by_name(layout: Layout, structure: JobStructure) -> dict[str, Array]:
    """Return the communicators that each name stands for.

    If names clash, a family's name wins, then its role such as "tp", then a communicator's name.
    """
    named = {family.name: family.comms for family in structure.families}
    for family in structure.families:
        if family.role is not None:
            named.setdefault(family.role.value, family.comms)
    for comm, name in enumerate(layout.comm_name):
        if name is not None:
            named.setdefault(name, np.array([comm]))
    if len(whole_job := np.flatnonzero(layout.n_ranks == len(layout.node))):
        named.setdefault(WORLD, whole_job)
    return named


def _find_comms(name: str, layout: Layout, structure: JobStructure) -> _RecordedComms:
    """Look up the communicators that a fault names, by the exact name or else in any case."""
    named = _comms_by_name(layout, structure)
    in_any_case = {known.lower(): comms for known, comms in named.items()}
    if (comms := named.get(name, in_any_case.get(name.lower()))) is None:
        families = [family.name for family in structure.families]
        raise Error(f"the job has no communicator {shown(name)}. {suggestion(name, families)}")
    # The table of ranks needs rows of one length, so it takes the smallest communicator's size. The
    # sizes differ only in a job that has been resized.
    members = layout.first_member[comms, np.newaxis] + np.arange(layout.n_ranks[comms].min())
    return _RecordedComms(name, layout.world_rank[members], comms)


def _pipeline(comm: _RecordedComms | None, structure: JobStructure) -> CommFamily:
    """Return a family whose columns are the pipeline's stages. The user may have named `comm`.

    The stages that the profiler found are preferred to the communicator's ranks, since one
    communicator may carry many pipelines.
    """
    pipelines = [family.comms for family in structure.families if family.role is Role.PP]
    is_pipeline = comm is None or any(np.isin(comm.comms, each).all() for each in pipelines)
    if is_pipeline and (structure.stage != NONE).any():
        stages = [np.flatnonzero(structure.stage == n) for n in range(structure.stage.max() + 1)]
        # A stage with fewer ranks repeats some of them, so that all columns have one length.
        longest = max(map(len, stages))
        return CommFamily(None, np.column_stack([np.resize(ranks, longest) for ranks in stages]))
    if comm is None:
        raise Error(
            "no pipeline was found in the trace. Name the communicator whose ranks are the stages, "
            "or use straggler with the stage's ranks."
        )
    return comm


def _node_number(node: object, hosts: list[str]) -> object:
    """Turn a host's name into its number. Anything else is left for `plan_fault` to check."""
    if not isinstance(node, str) or node.isdecimal() or not hosts:
        return node
    if node not in hosts:
        raise Error(f"the trace has no host {shown(node)}. {suggestion(node, hosts)}")
    return hosts.index(node)


def _plan(
    fault: Fault, place: Place, layout: Layout, structure: JobStructure, links: Links | None
) -> PlannedFault:
    """Resolve a fault's names against the trace, and check it as a workload's fault is checked."""
    with place.checking("comm"):
        found = None if fault.comm is None else _find_comms(fault.comm, layout, structure)
        is_stage = fault.kind == FaultKind.SLOW_STAGE
        comm = _pipeline(found, structure) if is_stage else found
    with place.checking("node"):
        node = _node_number(fault.node, structure.hosts)
    name = fault.comm or Role.PP.value
    context = FaultContext(
        comms={} if comm is None else {name: comm},
        items=(),
        node=layout.node,
        links=links,
        n_ranks=len(layout.node),
        n_steps=structure.steps.stop,
        first_step=structure.steps.start,
    )
    resolved = replace(fault, node=node, comm=None if comm is None else name)  # type: ignore[arg-type]
    planned = plan_fault(resolved, place, context)
    if planned.cause in _REFUSED_CAUSES:
        raise place.error(_REFUSED_CAUSES[planned.cause], "cause")
    if planned.links and (keys := [key for key in given_keys(fault) if key in SCHEDULE_KEYS]):
        raise place.error(
            "on a trace, a NIC or a switch is slow all the time. Leave it out.", keys[0]
        )
    return planned


def plan_recorded_faults(
    faults: Sequence[Fault], seed: int, layout: Layout, structure: JobStructure, links: Links | None
) -> tuple[PlannedFault, ...]:
    """Check validated faults against a recorded job, and draw the steps in which each happens."""
    planned = []
    for index, fault in enumerate(faults):
        each = _plan(fault, OPTIONS.below("fault", index), layout, structure, links)
        is_active = each.schedule.active_steps(structure.steps.stop, [seed, index])
        steps = np.flatnonzero(is_active)
        # Pauses are drawn for each rank, and `Imbalance` checks those.
        if each.cause is not Cause.PAUSES and not np.isin(steps, structure.step).any():
            if len(steps) == 0:
                raise each.never_strikes_error()
            raise each.place.error("the trace has no call in those steps. Choose others.")
        planned.append(replace(each, active_steps=steps))
    return tuple(planned)


def _stretches_work(fault: PlannedFault) -> bool:
    """Tell whether a fault multiplies just one of the host's time and the GPU's time.

    Its effect then depends on how the trace's gaps were divided between the two.
    """
    is_work = fault.kind is FaultKind.SLOW_STAGE or fault.cause in _CAUSES_THAT_STRETCH_WORK
    return is_work and (fault.factor != 1 or fault.spread > 0)


def host_share(healthy: Program, faults: Sequence[PlannedFault]) -> float | None:
    """Return the share of host time in the gaps of the ranks whose work a fault multiplies.

    Returns None if there is no such fault.
    """
    if not (stretching := list(filter(_stretches_work, faults))):
        return None
    actions = healthy.actions
    rows = actions["step"] != NONE
    if all(fault.ranks is not None for fault in stretching):
        rows &= np.isin(actions["rank"], [rank for each in stretching for rank in each.ranks or ()])
    host_ns, gpu_ns = (int(actions[name][rows].sum()) for name in ("host_ns", "gpu_ns"))
    return host_ns / max(host_ns + gpu_ns, 1)


def _check_length(program: Program) -> None:
    """Refuse a job that is long enough to overflow the clock."""
    columns = [
        program.actions["host_ns"],
        program.actions["gpu_ns"],
        program.matches["transfer_ns"],
    ]
    if program.drags:
        columns.append(program.drags["extra_ns"])
    if (
        sum(times_ns[times_ns != NEVER].sum(dtype=float) for times_ns in columns)
        > limits.MAX_RUN_NS
    ):
        raise OPTIONS.error("with these faults it could last over ten years. Check their units.")


def inject_into_recording(
    program: Program, faults: Sequence[PlannedFault], seed: int, machine: Machine, layout: Layout
) -> Program:
    """Return a copy of a recorded job's program with the faults in it.

    As in a workload, an imbalance is added after all other faults.
    """
    others = [fault for fault in faults if fault.kind is not FaultKind.IMBALANCE]
    program = inject(_RecordedSetup(machine, layout, {}), program, others)
    for index, fault in enumerate(faults):
        if fault.kind is FaultKind.IMBALANCE:
            imbalance = Imbalance(fault, len(layout.node), [seed, index], program)
            program = imbalance.add_to_recorded_steps(program)
    _check_length(program)
    return program
