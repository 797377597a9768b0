"""Checks a workload, with its bases and the caller's options, to make a Plan.

A *base* is another workload that supplies the keys that are not given. The options, the workload
and each base are the *layers*, of which an earlier one overrides a later one. A *profiled* job runs
under a plugin. If a job is large and not profiled, only some of its data-parallel replicas are
simulated, and their ranks are *stand-ins* for the rest.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nccl_base.errors import Error
from nccl_base.units import parse_ns
from nccl_sim import limits
from nccl_sim.config.place import Place
from nccl_sim.config.schema import given_keys, validate
from nccl_sim.model.links import Links
from nccl_sim.model.machine import PRESETS, Machine, links_of, load_machine, with_settings
from nccl_sim.workload.comms import CommFamily, plan_comms
from nccl_sim.workload.definition import Comm, Fault, Model, NoiseKind, Step
from nccl_sim.workload.faults import FaultContext, PlannedFault, parse_fault_option, plan_fault
from nccl_sim.workload.layers import Layer, Layers, WorkloadLike, read_layers
from nccl_sim.workload.settings import Settings, merge_options, sort_settings
from nccl_sim.workload.steps import Item, StepPlanner, count_items_and_calls
from nccl_sim.workload.training.config import ModelKeys, Training
from nccl_sim.workload.training.steps import comms_of, not_modelled, steps_of
from nccl_sim.workload.training.symmetry import stand_in_ranks

FaultLike = Fault | str


class TooLargeToTraceError(Error):
    """The job is too large to run under a plugin, but might run under none."""


@dataclass(frozen=True, eq=False)
class Plan:
    """A plan is a workload that has been checked, with its defaults filled in."""

    machine: Machine
    nodes: int
    gpus_per_node: int
    n_steps: int
    seed: int
    jitter: float
    noise: NoiseKind
    run_ahead: int
    clock_drift_ppm: float
    clock_skew_ns: int
    comms: dict[str, CommFamily]
    items: tuple[Item, ...]  # What one step does: the checked [[step]] entries.
    faults: tuple[PlannedFault, ...]
    place: Place
    links: Links
    simulated_ranks: tuple[int, ...] | None = None  # The stand-ins. None if all ranks run.
    # The limit that would be exceeded if all ranks ran.
    problem_without_stand_ins: str | None = None
    not_modelled: tuple[str, ...] = ()  # Notes for the user on what the simulation leaves out.

    @property
    def n_ranks(self) -> int:
        return self.nodes * self.gpus_per_node


@dataclass(frozen=True)
class Job:
    """This holds a job's size, and its communicators and steps as a workload file would."""

    nodes: int
    gpus_per_node: int
    comms: Sequence[Comm]
    steps: Sequence[Step]
    model: Training | None  # The model that the communicators and steps come from, if any.


def read_workload(
    workload: WorkloadLike,
    overrides: Mapping[str, Any],
    extra_faults: Sequence[FaultLike],
    settings: Settings,
) -> Layers:
    """Read a workload's layers.

    `overrides` and `settings` replace its keys, and `extra_faults` are added to its own faults.
    """
    given = merge_options(overrides, settings)
    return read_layers(workload, {**given, "fault": _fault_tables(extra_faults)})


def make_plan(
    workload: WorkloadLike,
    overrides: Mapping[str, Any],
    extra_faults: Sequence[FaultLike] = (),
    written_for: int = 0,
    *,
    settings: Mapping[str, Any] | None = None,
    is_profiled: bool = True,
) -> Plan:
    """Read and check a workload.

    A live run may have fewer ranks than its workload was written for. The workload's own faults
    may then still name any of `written_for` ranks. A job that is not profiled may be larger, and
    of a large model only some replicas then run.
    """
    changes = sort_settings(settings)
    layers = read_workload(workload, overrides, extra_faults, changes)
    place = layers.workload.place
    job = describe_job(layers, changes.model)
    n_ranks, n_steps = job.nodes * job.gpus_per_node, layers.get("steps", 1)
    comms = plan_comms(job.comms, layers.find("comm").place, n_ranks, job.gpus_per_node)
    if not job.steps:
        raise place.error('it has no [[step]]. Add one with op = "AllReduce" and bytes = "1MiB".')
    machine = with_settings(_load_machine(layers.find("machine")), changes.machine)
    node = np.arange(n_ranks) // job.gpus_per_node
    links = links_of(machine, node)
    items = StepPlanner(comms).plan(job.steps, layers.find("step").place)
    context = FaultContext(comms, items, node, n_ranks, n_steps, links)
    plan = Plan(
        machine=machine,
        nodes=job.nodes,
        gpus_per_node=job.gpus_per_node,
        n_steps=n_steps,
        seed=layers.get("seed", 0),
        jitter=layers.get("jitter", 1.0),
        noise=layers.get("noise", NoiseKind.TRAINING),
        run_ahead=layers.get("run_ahead", 0),
        clock_drift_ppm=layers.get("clock_drift_ppm", 10.0),
        clock_skew_ns=parse_ns(layers.get("clock_skew", 0)),
        comms=comms,
        items=items,
        faults=_plan_faults(layers, context, written_for),
        place=place,
        links=links,
        not_modelled=tuple(not_modelled(job.model)) if job.model else (),
    )
    if is_profiled and (problem := _size_problem(plan, job, is_profiled)):
        if not _size_problem(_with_stand_ins(plan, job), job, is_profiled=False):
            advice = "Or write no trace and load no plugin, since such a job may be larger."
            raise TooLargeToTraceError(str(place.error(f"{problem} {advice}")))
        raise place.error(problem)
    plan = plan if is_profiled else _with_stand_ins(plan, job)
    if problem := _size_problem(plan, job, is_profiled):
        raise place.error(problem)
    return plan


def describe_job(layers: Layers, model_settings: Mapping[str, Any]) -> Job:
    """Work out a job's size. If it has a model, also work out its communicators and steps."""
    keys = _model_keys(layers, model_settings)
    nodes, gpus_per_node = _shape(layers, keys)
    n_ranks = nodes * gpus_per_node
    if not 2 <= n_ranks <= limits.MAX_RANKS_WITHOUT_TRACE:
        raise layers.workload.place.error(
            f"nodes × gpus_per_node is {n_ranks:,}. A job has from 2 to {limits.MAX_RANKS:,} "
            f"ranks, or up to {limits.MAX_RANKS_WITHOUT_TRACE:,} if it writes no trace."
        )
    if keys is None:
        return Job(nodes, gpus_per_node, layers.get("comm", []), layers.get("step", []), None)
    model = keys.training(nodes, gpus_per_node)
    return Job(nodes, gpus_per_node, comms_of(model), steps_of(model, keys.place), model)


def stated_shape(workload: WorkloadLike) -> tuple[int, int] | None:
    """Return a workload's nodes and GPUs per node, or None if nothing in it says them."""
    layers = read_layers(workload, {})
    keys = _model_keys(layers, {})
    is_stated = keys or layers.has("nodes") or layers.has("gpus_per_node")
    return _shape(layers, keys) if is_stated else None


def _shape(layers: Layers, model: ModelKeys | None) -> tuple[int, int]:
    """Return the job's nodes and GPUs per node. By default, a model gets the fewest that fit."""
    if model and not layers.has("nodes"):
        return model.smallest_job(layers.get("gpus_per_node", None))
    return layers.get("nodes", 1), layers.get("gpus_per_node", 8)


def _model_keys(layers: Layers, settings: Mapping[str, Any]) -> ModelKeys | None:
    """Merge the [model] of every layer, key by key. Returns None if there is none."""
    if not layers.has("model"):
        if settings:
            raise Error(f"{min(settings)} is a key of a [model], and this workload has none.")
        return None
    for key in ("step", "comm"):
        if layers.has(key):
            problem = f"a workload with a [model] has no [[{key}]]. Keep one of them."
            raise layers.find(key).place.error(problem, key)
    tables = [
        (each.get("model", Model()), each.place.below("model")) for each in layers.bottom_up()
    ]
    place = Place("the settings")
    tables.append((validate(Model, settings, place), place))
    given = {
        key: (getattr(table, key), place) for table, place in tables for key in given_keys(table)
    }
    return ModelKeys(given, layers.find("model").place.below("model"))


def _with_stand_ins(plan: Plan, job: Job) -> Plan:
    """Return a plan in which only some of a large model's replicas run."""
    if job.model is None:
        return plan
    _, n_calls = count_items_and_calls(plan.items, plan.n_ranks)
    ranks_on_links = plan.gpus_per_node * (plan.machine.network.nodes_per_leaf or 1)
    ranks = stand_in_ranks(job.model, n_calls, ranks_on_links, plan.links, plan.faults)
    if ranks is None:
        return plan
    note = (
        "Only some replicas were simulated, since the others do the same. Collectives take their "
        "full time, but the noise of the other ranks would make them wait a little longer."
    )
    return replace(
        plan,
        items=StepPlanner(plan.comms, ranks).plan(job.steps, plan.place),
        simulated_ranks=ranks,
        problem_without_stand_ins=_size_problem(plan, job, is_profiled=False),
        not_modelled=(*plan.not_modelled, note),
    )


def _fault_tables(faults: Sequence[FaultLike] | FaultLike | None) -> list[Fault | dict[str, str]]:
    """List the faults, and parse those that are in the command line's form."""
    listed = [faults] if isinstance(faults, Fault | str) else faults or []
    return [parse_fault_option(fault) if isinstance(fault, str) else fault for fault in listed]


def _load_machine(layer: Layer) -> Machine:
    name = layer.get("machine", str(PRESETS / "h100.toml"))
    with layer.place.checking("machine"):
        return load_machine(name, layer.folder)


def _plan_faults(
    layers: Layers, context: FaultContext, written_for: int
) -> tuple[PlannedFault, ...]:
    """Plan the faults of every layer, starting with the deepest base.

    The workload's own faults may name any of `written_for` ranks. Those of the options must fit the
    real job.
    """
    planned: list[PlannedFault] = []
    as_written = replace(context, n_ranks=max(context.n_ranks, written_for))
    for layer in layers.bottom_up():
        faults = layer.get("fault", [])
        if len(planned) + len(faults) > limits.MAX_FAULTS:
            problem = f"it has more than {limits.MAX_FAULTS} faults. One can name many ranks."
            raise layers.workload.place.error(problem)
        layer_context = context if layer is layers.options else as_written
        for index, fault in enumerate(faults):
            place = layer.place.below("fault", index)
            planned.append(plan_fault(fault, place, layer_context))
    return tuple(planned)


def _size_problem(plan: Plan, job: Job, is_profiled: bool) -> str | None:
    """Describe the first limit that a plan exceeds, or return None if it exceeds none."""
    n_items, n_calls = count_items_and_calls(plan.items, plan.n_ranks)
    n_members = sum(family.ranks.size for family in plan.comms.values())
    max_ranks = limits.MAX_RANKS if is_profiled else limits.MAX_RANKS_WITHOUT_TRACE
    max_members = limits.MAX_MEMBERS if is_profiled else limits.MAX_MEMBERS_WITHOUT_TRACE
    max_calls = limits.MAX_CALLS_IN_STEP if is_profiled else limits.MAX_CALLS_IN_STEP_WITHOUT_TRACE
    if job.model:
        fewer_items, fewer_calls = "Lower batch, or raise micro_batch", "Lower batch or the ranks"
    else:
        fewer_items, fewer_calls = "Lower repeat, and raise steps", "Lower repeat or the ranks"
    for amount, limit, what, advice in (
        (plan.n_ranks, max_ranks, "ranks", "Use fewer"),
        (n_members, max_members, "ranks over all communicators", "Use fewer"),
        (n_items, limits.MAX_ITEMS_IN_STEP, "items in a step", fewer_items),
        (n_calls, max_calls, "calls in a step", fewer_calls),
        (n_calls * plan.n_steps, limits.MAX_CALLS, "calls in all", "Lower steps"),
    ):
        if amount > limit:
            return f"it has {amount:,} {what}, and the limit is {limit:,}. {advice}."
    return None
