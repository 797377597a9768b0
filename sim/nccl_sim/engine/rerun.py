"""Makes a scenario that runs a recording again, with other nodes, faults or hardware.

A *recording* is the operations of a real job, and a *scenario* is a job that is ready to simulate.
A *task* is one rank's collective, send or receive. A *match* joins the tasks of a collective, or a
send and its receive, and holds the time of their transfer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nccl_base.errors import Error
from nccl_sim.engine import not_modelled, transfers
from nccl_sim.engine.editing import capped_ns
from nccl_sim.engine.program import (
    NEVER,
    SEND,
    Columns,
    Program,
)
from nccl_sim.engine.recorded_compute import ready_to_run
from nccl_sim.engine.recorded_faults import host_share, inject_into_recording, plan_recorded_faults
from nccl_sim.engine.recorded_program import make_program, modelled_matches
from nccl_sim.engine.recording import (
    JobStructure,
    MatchedTasks,
    Recording,
    match_tasks,
    measurements_of,
)
from nccl_sim.engine.replicas import ResizedJob, resize
from nccl_sim.engine.scenario import Pace, Scenario, uncalibrated
from nccl_sim.engine.stages import sender_and_receiver
from nccl_sim.model.cost import Array
from nccl_sim.model.layout import Layout
from nccl_sim.model.links import Links
from nccl_sim.model.machine import PRESETS, Machine, links_of, load_machine
from nccl_sim.workload.definition import Fault
from nccl_sim.workload.faults import Cause, PlannedFault, ranks_with


@dataclass(frozen=True)
class Changes:
    """These are the ways in which the new run differs from the recorded one."""

    machine: Machine | None = None
    nodes: int | None = None
    faults: Sequence[Fault] = ()  # They must have been validated.
    seed: int = 0  # For the faults' draws.
    # Each row shortens the gap before its `op` by `delay_to_remove_ns`, and
    # `host_delay_to_remove_ns` of that comes out of the host's gap.
    delays_to_remove: Columns | None = None


@dataclass(frozen=True, eq=False)
class Rerun:
    """Holds the new run's scenario, and the facts that say which assumptions it rests on."""

    scenario: Scenario
    faults: tuple[PlannedFault, ...] = ()
    n_recorded_replicas: int | None = None  # This is set only if the job was resized.
    host_share: float | None = None  # The hosts' share of the work that faults multiply, if any do.


def _with_delays_to_remove(recording: Recording, delays: Columns) -> Recording:
    """Add the delays to the recording as columns. Its operations must be sorted by `op`."""
    ops = recording.ops
    is_recorded = np.isin(delays["op"], ops["op"])
    rows = np.searchsorted(ops["op"], delays["op"][is_recorded])
    added = {
        name: np.bincount(rows, delays[name][is_recorded], len(ops["op"])).astype(np.int64)
        for name in ("delay_to_remove_ns", "host_delay_to_remove_ns")
    }
    return replace(recording, ops=ops | added)


def _uses_network(layout: Layout, matched: MatchedTasks) -> Array:
    """Mark the matches whose time depends on the network between nodes."""
    member, func, peer = map(matched.by_match, ("member", "func", "peer"))
    crosses = transfers.crosses_nodes(layout, *sender_and_receiver(layout, member, func, peer))
    is_single_send = (func >= SEND) & ~matched.is_alltoall
    return np.where(is_single_send, crosses, layout.n_nodes[layout.comm[member]] > 1)


def _rescaled_matches(
    model: Machine, layout: Layout, matched: MatchedTasks, job: ResizedJob
) -> Columns:
    """Change a resized job's recorded transfers as much as the model's times change.

    A time that was measured within a node says nothing about the network, nor the other way round.
    So a transfer that moves from one to the other takes the model's own time. The network never
    makes it faster than it was within a node.
    """
    recorded, source = job.program.matches, job.recorded_match
    before_ns = modelled_matches(model, layout, matched)["transfer_ns"][source]
    after = modelled_matches(model, job.layout, job.matched)
    recorded_ns, after_ns = recorded["transfer_ns"], after["transfer_ns"]
    used_network = _uses_network(layout, matched)[source]
    uses_network = _uses_network(job.layout, job.matched)
    transfer_ns = np.select(
        [uses_network & ~used_network, used_network & ~uses_network],
        [np.maximum(recorded_ns, after_ns), np.minimum(recorded_ns, after_ns)],
        capped_ns(np.rint(recorded_ns * (after_ns / np.maximum(before_ns, 1)))),
    )
    is_changed = (after_ns != before_ns) | (uses_network != used_network)
    after |= {"transfer_ns": transfer_ns, "n_parties": recorded["n_parties"]}
    return {name: np.where(is_changed, after[name], recorded[name]) for name in recorded}


def _with_ends_in_proportion(before: Program, after: Program) -> Program:
    """Scale each task's `early_ns` as much as its transfer's time has changed.

    `early_ns` says how long before the end of its match a task ends.
    """
    match = before.tasks["match"]
    before_ns, after_ns = (each.matches["transfer_ns"][match] for each in (before, after))
    ratio = np.where(after_ns == NEVER, 1, after_ns / np.maximum(before_ns, 1))
    early_ns = capped_ns(np.rint(before.tasks["early_ns"] * ratio))
    return replace(after, tasks=after.tasks | {"early_ns": early_ns})


def _scenario(
    layout: Layout, links: Links, program: Program, unprofiled: frozenset[int]
) -> Scenario:
    # The recorded gaps already include the fixed costs, and the noise.
    pace = Pace(call_ns=0, launch_ns=0, gap_ns=0, jitter=0)
    return Scenario(
        layout=layout, links=links, pace=pace, programs=[program], unprofiled=unprofiled
    )


def rerun(recording: Recording, changes: Changes, structure: JobStructure | None = None) -> Rerun:
    """Make a scenario that runs a recording again. With no machine, transfers keep their times.

    A change of machine, nodes or faults needs the job's `structure`.
    """
    if changes.delays_to_remove is not None:
        recording = _with_delays_to_remove(recording, changes.delays_to_remove)
    if structure is not None:
        added = {"step": structure.step, "follows_overlap": structure.follows_overlap}
        recording = replace(recording, ops=recording.ops | added)
    layout, matched, machine = recording.layout, match_tasks(recording), changes.machine
    program = make_program(recording, matched, machine)
    if structure is None:
        return Rerun(
            _scenario(layout, links_of(machine, layout.node), program, recording.unprofiled)
        )

    # Resizing and faults need a cost model even when the user named no machine.
    model = machine or load_machine(str(PRESETS / "h100.toml"))
    n_recorded_replicas = None
    if changes.nodes is not None and changes.nodes != layout.node.max() + 1:
        job = resize(recording, structure, matched, program, changes.nodes)
        if machine is None:
            matches = _rescaled_matches(model, layout, matched, job)
        else:
            matches = modelled_matches(machine, job.layout, job.matched)
            matches["n_parties"] = job.program.matches["n_parties"]
        program = _with_ends_in_proportion(job.program, replace(job.program, matches=matches))
        layout, matched, structure = job.layout, job.matched, job.structure
        n_recorded_replicas = job.n_recorded_replicas
    links = links_of(machine, layout.node)
    faults = plan_recorded_faults(
        changes.faults, changes.seed, layout, structure, links if machine else None
    )
    share = host_share(program, faults)
    if faults:
        faulty = inject_into_recording(program, faults, changes.seed, model, layout)
        program = _with_ends_in_proportion(program, faulty)

    unprofiled = recording.unprofiled | ranks_with(faults, Cause.MISSING_RANKS)
    if len(unprofiled) == len(layout.node):
        raise Error("with every rank missing there would be no trace. Keep one.")
    scenario = replace(
        _scenario(layout, links, ready_to_run(program), unprofiled),
        dying_ranks=ranks_with(faults, Cause.DEAD),
        has_overrun_fault=bool(ranks_with(faults, Cause.OVERRUN)),
    )
    if machine is not None:
        cases = [
            (m.op, m.nodes, m.gpus_per_node, m.bytes) for m in measurements_of(layout, matched)
        ]
        scenario = replace(
            scenario,
            uncalibrated=uncalibrated(machine, cases),
            not_modelled=tuple(not_modelled.of_machine(machine, int(layout.node.max()) + 1, cases)),
        )
    return Rerun(scenario, faults, n_recorded_replicas, share)
