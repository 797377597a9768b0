"""Reads and writes machine files, which hold one cluster's cost parameters and its network.

A file may name a *base*: another machine, which supplies the values that it leaves out. A *preset*
is a machine file that comes with nccl-prof.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, make_dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from nccl_base.errors import Error
from nccl_base.operations import Op
from nccl_sim.config.field_types import Flag, Name, OpName
from nccl_sim.config.place import Place
from nccl_sim.config.quantities import parse_gb_per_s, parse_us
from nccl_sim.config.schema import KeysOf, ParsedBy, TableList, given_keys, validate
from nccl_sim.config.toml_files import MAX_BASES, find_file, read_toml
from nccl_sim.config.values import number, plain, shown, whole
from nccl_sim.model.cost import Array, Cost, Parameters, cost
from nccl_sim.model.links import Links, Network, list_links

FORMAT = 1  # The newest version of the file's layout that can be read.
PRESETS = Path(__file__).parents[1] / "machines"

_PARAMETER_NAMES = tuple(each.name for each in fields(Parameters))
_NETWORK_NAMES = tuple(each.name for each in fields(Network))
# These keys of a machine file can also be set on the command line.
SETTINGS = (*_PARAMETER_NAMES, *_NETWORK_NAMES, "nvls")

# nccl-tests rounds a size down to suit the number of ranks, so a size this near counts as measured.
_SIZE_TOLERANCE = 0.001


def _parse_range(value: Any) -> tuple[int, int]:
    if not isinstance(value, list) or len(value) != 2:
        raise Error(f"{shown(value)} is not a range. Write it as [1, 8].")
    smallest, largest = sorted(whole(1, 2**62)(end) for end in value)
    return smallest, largest


_Range = Annotated[tuple[int, int], ParsedBy(_parse_range)]


def _parameter_type(name: str) -> Any:
    """Return the type of a parameter in a file. Where its name ends in a unit, it may have one."""
    in_range = number(1e-6, 10**9)
    if name.endswith("_gb_per_s"):
        return Annotated[float, ParsedBy(lambda value: in_range(parse_gb_per_s(value)))]
    if name.endswith("_us"):
        return Annotated[float, ParsedBy(lambda value: in_range(parse_us(value)))]
    return Annotated[float, ParsedBy(in_range)]


# This has the fields of Parameters, but a file may leave out any of them.
_GivenParameters = make_dataclass(
    "_GivenParameters",
    [(each.name, _parameter_type(each.name) | None, None) for each in fields(Parameters)],
    frozen=True,
)
_ParameterTable: Any = Annotated[_GivenParameters, KeysOf(_GivenParameters)]


@dataclass(frozen=True)
class CalibratedRange:
    """This holds the smallest and largest values at which one operation was measured."""

    op: OpName = field(metadata={"example": '"AllReduce"'})
    nodes: _Range = field(metadata={"example": "[1, 8]"})
    gpus_per_node: _Range = field(metadata={"example": "[1, 8]"})
    bytes: _Range = field(metadata={"example": "[1, 8]"})


@dataclass(frozen=True)
class _MachineFile:
    """These are the keys of a machine file. Whatever it leaves out comes from its base."""

    base: Name | None = None
    nvls: Flag | None = None
    parameters: _ParameterTable | None = None
    network: Annotated[Network, KeysOf(Network)] | None = None
    calibrated: Annotated[Sequence[CalibratedRange], TableList()] = ()


@dataclass(frozen=True)
class Machine:
    """A machine is a cluster as the cost model sees it."""

    name: str
    nvls: bool  # Whether its NVSwitch can do the sums of an AllReduce.
    parameters: Parameters
    calibrated: Mapping[Op, CalibratedRange]
    network: Network = field(default_factory=Network)

    def cost(self, op: Op, *case: Any, **options: Any) -> Cost | None:
        """Ask the cost model about this machine. `cost.cost` describes the other arguments."""
        nics_per_node = self.network.nics_per_node
        return cost(self.parameters, self.nvls, op, *case, nics_per_node=nics_per_node, **options)

    def outside(self, op: Op, nodes: int, gpus_per_node: int, size: int) -> list[str]:
        """List which of "op", "nodes", "gpus_per_node" and "bytes" lie outside the measurements."""
        measured = self.calibrated.get(Op.SEND_RECV if op in (Op.SEND, Op.RECV) else op)
        if measured is None:
            return ["op"]
        min_bytes = measured.bytes[0] * (1 - _SIZE_TOLERANCE)
        max_bytes = measured.bytes[1] * (1 + _SIZE_TOLERANCE)
        min_gpus, max_gpus = measured.gpus_per_node
        is_inside = {
            "nodes": measured.nodes[0] <= nodes <= measured.nodes[1],
            "gpus_per_node": min_gpus <= gpus_per_node <= max_gpus,
            "bytes": min_bytes <= size <= max_bytes,
        }
        return [name for name in is_inside if not is_inside[name]]


def links_of(machine: Machine | None, node: Array) -> Links:
    """List the links of a job. `node` gives each rank's node.

    A trace that is run again with its recorded times has no machine. Its transfers use no link, so
    the default links will do.
    """
    if machine is None:
        return list_links(Parameters(), Network(), node)
    return list_links(machine.parameters, machine.network, node)


def load_machine(name: str, relative_to: Path = Path(), _depth: int = 0) -> Machine:
    """Load a preset by its name, or a machine file by its path."""
    path = find_file(name, PRESETS, "a machine", relative_to)
    values, place = read_toml(path, "a machine file", FORMAT)
    file = validate(_MachineFile, values, place)
    if _depth > MAX_BASES:
        raise Error(f"{path} is its own base, or has more than {MAX_BASES} below it.")
    if file.base is not None:
        base = load_machine(file.base, path.parent, _depth + 1)
    elif file.parameters is not None:
        base = Machine(name="", nvls=False, parameters=Parameters(), calibrated={})
    else:
        raise Error(f'{path} is not a machine: it needs [parameters], or a base such as "h100".')
    machine = _with_changes(base, file, place)
    return replace(machine, name=_display_name(name, path))


def with_settings(machine: Machine, settings: Mapping[str, Any]) -> Machine:
    """Return a machine with some keys changed. Each key must be one of SETTINGS."""
    place = Place("the settings")
    parameters = {key: value for key, value in settings.items() if key in _PARAMETER_NAMES}
    network = {key: value for key, value in settings.items() if key in _NETWORK_NAMES}
    changes = _MachineFile(
        nvls=validate(_MachineFile, {"nvls": settings.get("nvls")}, place).nvls,
        parameters=validate(_GivenParameters, parameters, place),
        network=validate(Network, network, place),
    )
    return _with_changes(machine, changes, place)


def _with_changes(base: Machine, changes: _MachineFile, place: Place) -> Machine:
    """Return `base` with the values that `changes` gives. `place` is where they were written."""

    def given(table: Any) -> dict[str, Any]:
        return {key: getattr(table, key) for key in given_keys(table)} if table else {}

    network = replace(base.network, **given(changes.network))
    network.check(place.below("network") if place.lines else place)
    return Machine(
        name=base.name,
        nvls=base.nvls if changes.nvls is None else changes.nvls,
        parameters=replace(base.parameters, **given(changes.parameters)),
        calibrated={Op(each.op): each for each in changes.calibrated} or base.calibrated,
        network=network,
    )


def _display_name(name: str, path: Path) -> str:
    """Return the name under which results show a machine."""
    if path.parent == PRESETS:
        return path.stem
    # A user's file that has a preset's name must not be mistaken for the preset.
    has_preset_name = any(plain(name) == preset.stem for preset in PRESETS.iterdir())
    return f"./{name}" if has_preset_name else name


def as_toml(machine: Machine, comment: str) -> str:
    """Return the text of a machine file, with `comment` as its first line."""
    lines = [f"# {comment}", f"format = {FORMAT}", f"nvls = {json.dumps(machine.nvls)}"]
    lines += ["", "[parameters]"]
    lines += [f"{name} = {value!r}" for name, value in asdict(machine.parameters).items()]
    for measured in machine.calibrated.values():
        lines += ["", "[[calibrated]]"]
        lines += [f"{name} = {json.dumps(value)}" for name, value in asdict(measured).items()]
    return "\n".join(lines) + "\n"
