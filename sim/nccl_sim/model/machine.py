"""Reads and writes machine files, which hold the cost model's parameters for one cluster."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from nccl_base.errors import Error
from nccl_base.operations import Op
from nccl_sim.config.field_types import Flag, Name, OpName
from nccl_sim.config.schema import KeysOf, ParsedBy, TableList, validate
from nccl_sim.config.toml_files import MAX_BASES, find_file, read_toml
from nccl_sim.config.values import number, plain, shown, whole
from nccl_sim.model.cost import Parameters

FORMAT = 1
PRESETS = Path(__file__).parents[1] / "machines"

# nccl-tests rounds a size down to suit the number of ranks, so a size this near counts as measured.
_SIZE_TOLERANCE = 0.001


def _parse_range(value: Any) -> tuple[int, int]:
    if not isinstance(value, list) or len(value) != 2:
        raise Error(f"{shown(value)} is not a range. Write it as [1, 8].")
    smallest, largest = sorted(whole(1, 2**62)(end) for end in value)
    return smallest, largest


_Range = Annotated[tuple[int, int], ParsedBy(_parse_range)]
_ParameterValue = Annotated[float, ParsedBy(number(1e-6, 10**9))]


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
    parameters: Annotated[dict[str, _ParameterValue], KeysOf(Parameters)] | None = None
    calibrated: Annotated[Sequence[CalibratedRange], TableList()] = ()


@dataclass(frozen=True)
class Machine:
    """A machine is a cluster as the cost model sees it."""

    name: str
    nvls: bool  # Whether its NVSwitch can do the sums of an AllReduce.
    parameters: Parameters
    calibrated: Mapping[Op, CalibratedRange]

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


def load_machine(name: str, relative_to: Path = Path(), _depth: int = 0) -> Machine:
    """Load a preset by its name, or a machine file by its path."""
    path = find_file(name, PRESETS, "a machine", relative_to)
    file = validate(_MachineFile, *read_toml(path, "a machine file", FORMAT))
    if _depth > MAX_BASES:
        raise Error(f"{path} is its own base, or has more than {MAX_BASES} below it.")
    if file.base is not None:
        base = load_machine(file.base, path.parent, _depth + 1)
    elif file.parameters is not None:
        base = Machine(name="", nvls=False, parameters=Parameters(), calibrated={})
    else:
        raise Error(f'{path} is not a machine: it needs [parameters], or a base such as "h100".')
    return Machine(
        name=_display_name(name, path),
        nvls=base.nvls if file.nvls is None else file.nvls,
        parameters=replace(base.parameters, **(file.parameters or {})),
        calibrated={Op(measured.op): measured for measured in file.calibrated} or base.calibrated,
    )


def _display_name(name: str, path: Path) -> str:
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
