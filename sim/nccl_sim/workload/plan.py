"""Combines a workload with its bases and the caller's options, and checks it to make a Plan."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nccl_base.errors import Error
from nccl_base.units import parse_ns
from nccl_sim import limits
from nccl_sim.config.place import Place
from nccl_sim.config.schema import match_keys, validate
from nccl_sim.config.toml_files import MAX_BASES, find_file, read_toml
from nccl_sim.config.values import shown, text
from nccl_sim.model.machine import PRESETS, Machine, load_machine
from nccl_sim.workload.comms import CommFamily, plan_comms
from nccl_sim.workload.definition import Fault, NoiseKind, Workload
from nccl_sim.workload.faults import FaultContext, PlannedFault, parse_fault_option, plan_fault
from nccl_sim.workload.steps import Item, StepPlanner, count_items_and_calls

FORMAT = 1
SHIPPED = Path(__file__).parents[1] / "workloads"

WorkloadLike = Workload | str | os.PathLike[str]
FaultLike = Fault | str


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
    items: tuple[Item, ...]
    faults: tuple[PlannedFault, ...]
    place: Place

    @property
    def n_ranks(self) -> int:
        return self.nodes * self.gpus_per_node


@dataclass(frozen=True)
class _Layer:
    """A layer is one source of a workload's keys: the options, a file or a Workload."""

    values: dict[str, Any]  # By field name, and not yet validated.
    place: Place
    folder: Path = Path()  # Relative paths in the values start here.

    def get(self, key: str, default: Any) -> Any:
        """Validate and return one value. A value that another layer overrides is never read."""
        if key not in self.values:
            return default
        return getattr(validate(Workload, {key: self.values[key]}, self.place), key)


@dataclass(frozen=True)
class _Layers:
    """The options override the workload, which overrides its bases."""

    options: _Layer
    workload: _Layer
    bases: list[_Layer]

    def find(self, key: str) -> _Layer:
        """Return the first layer that has the key, or else the workload."""
        layers = (self.options, self.workload, *self.bases)
        return next((layer for layer in layers if key in layer.values), self.workload)

    def get(self, key: str, default: Any) -> Any:
        return self.find(key).get(key, default)


def make_plan(
    workload: WorkloadLike,
    overrides: Mapping[str, Any],
    extra_faults: Sequence[FaultLike] = (),
    written_for: int = 0,
) -> Plan:
    """Read and check a workload. `overrides` replace its keys, and `extra_faults` add to its own.

    A live run may have fewer ranks than its workload was written for. The workload's own faults
    may then still name any of `written_for` ranks.
    """
    layers = _read_layers(workload, {**overrides, "fault": _fault_tables(extra_faults)})
    place = layers.workload.place
    nodes, gpus_per_node = _shape(layers)
    n_ranks = nodes * gpus_per_node
    if not 2 <= n_ranks <= limits.MAX_RANKS:
        raise place.error(
            f"nodes × gpus_per_node is {n_ranks:,}. A job has from 2 to {limits.MAX_RANKS:,} ranks."
        )
    n_steps = layers.get("steps", 1)
    comms = plan_comms(layers.get("comm", []), layers.find("comm").place, n_ranks, gpus_per_node)
    steps = layers.get("step", [])
    if not steps:
        raise place.error('it has no [[step]]. Add one with op = "AllReduce" and bytes = "1MiB".')
    machine = _load_machine(layers.find("machine"))
    items = StepPlanner(comms).plan(steps, layers.find("step").place)
    context = FaultContext(comms, items, nodes, gpus_per_node, n_ranks, n_steps)
    plan = Plan(
        machine=machine,
        nodes=nodes,
        gpus_per_node=gpus_per_node,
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
    )
    _check_size(plan)
    return plan


def stated_shape(workload: WorkloadLike) -> tuple[int, int] | None:
    """Return a workload's nodes and GPUs per node, or None if it states neither."""
    layers = _read_layers(workload, {})
    is_stated = any(key in layers.find(key).values for key in ("nodes", "gpus_per_node"))
    return _shape(layers) if is_stated else None


def _shape(layers: _Layers) -> tuple[int, int]:
    return layers.get("nodes", 1), layers.get("gpus_per_node", 8)


def _fault_tables(faults: Sequence[FaultLike] | FaultLike | None) -> list[Fault | dict[str, str]]:
    listed = [faults] if isinstance(faults, Fault | str) else faults or []
    return [parse_fault_option(fault) if isinstance(fault, str) else fault for fault in listed]


def _make_layer(table: Mapping[str, Any] | Workload, place: Place) -> _Layer:
    return _Layer(match_keys(Workload, table, place), place)


def _read_file(name: str, relative_to: Path) -> _Layer:
    path = find_file(name, SHIPPED, "a workload", relative_to)
    layer = _make_layer(*read_toml(path, "a workload", FORMAT))
    place = Place(f"the {path.stem} workload") if path.parent == SHIPPED else layer.place
    return replace(layer, place=place, folder=path.parent)


def _read_layers(workload: WorkloadLike, overrides: Mapping[str, Any]) -> _Layers:
    options = _make_layer(overrides, Place("the options"))
    if isinstance(workload, Workload):
        top = _make_layer(workload, Place("Workload"))
    elif isinstance(workload, str | os.PathLike) and os.fspath(workload):
        top = _read_file(text(os.fspath(workload)), Path())
    else:
        raise Error(f"{shown(workload)} is not a workload: give a name, a path or a Workload.")
    bases: list[_Layer] = []
    layer = top
    while base_name := layer.get("base", None):
        with layer.place.checking("base"):
            if len(bases) == MAX_BASES:
                raise Error(f"it is its own base, or has more than {MAX_BASES}.")
            layer = _read_file(base_name, layer.folder)
        bases.append(layer)
    return _Layers(options, top, bases)


def _load_machine(layer: _Layer) -> Machine:
    name = layer.get("machine", str(PRESETS / "h100.toml"))
    with layer.place.checking("machine"):
        return load_machine(name, layer.folder)


def _plan_faults(
    layers: _Layers, context: FaultContext, written_for: int
) -> tuple[PlannedFault, ...]:
    """Plan the faults of every layer, starting with the deepest base."""
    planned: list[PlannedFault] = []
    as_written = replace(context, n_ranks=max(context.n_ranks, written_for))
    for layer in (*reversed(layers.bases), layers.workload, layers.options):
        faults = layer.get("fault", [])
        if len(planned) + len(faults) > limits.MAX_FAULTS:
            problem = f"it has more than {limits.MAX_FAULTS} faults. One can name many ranks."
            raise layers.workload.place.error(problem)
        layer_context = context if layer is layers.options else as_written
        for index, fault in enumerate(faults):
            place = layer.place.below("fault", index)
            planned.append(plan_fault(fault, place, layer_context))
    return tuple(planned)


def _check_size(plan: Plan) -> None:
    def check(amount: int, limit: int, what: str, advice: str) -> None:
        if amount > limit:
            problem = f"it has {amount:,} {what}, and the limit is {limit:,}. {advice}."
            raise plan.place.error(problem)

    n_items, n_calls = count_items_and_calls(plan.items, plan.n_ranks)
    n_members = sum(family.ranks.size for family in plan.comms.values())
    check(n_members, limits.MAX_MEMBERS, "ranks over all communicators", "Use fewer")
    check(n_items, limits.MAX_ITEMS_IN_STEP, "items in a step", "Lower repeat, and raise steps")
    check(n_calls, limits.MAX_CALLS_IN_STEP, "calls in a step", "Lower repeat or the ranks")
    check(n_calls * plan.n_steps, limits.MAX_CALLS, "calls in all", "Lower steps")
