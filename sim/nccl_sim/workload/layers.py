"""Reads the layers of a workload: the caller's options, the workload itself, and its bases.

A *base* is another workload, named by the key `base`, which supplies the keys that are not given.
It may have a base of its own. These layers have nothing to do with those of a neural network.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nccl_base.errors import Error
from nccl_sim.config.place import Place
from nccl_sim.config.schema import match_keys, validate
from nccl_sim.config.toml_files import MAX_BASES, find_file, read_toml
from nccl_sim.config.values import shown, text
from nccl_sim.workload.definition import Workload

FORMAT = 1  # The newest version of the file's layout that can be read.
# The folder of the workloads that come with nccl-prof.
SHIPPED = Path(__file__).parents[1] / "workloads"

WorkloadLike = Workload | str | os.PathLike[str]


@dataclass(frozen=True)
class Layer:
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
class Layers:
    """The options override the workload, which overrides its bases."""

    options: Layer
    workload: Layer
    bases: list[Layer]

    def find(self, key: str) -> Layer:
        """Return the first layer that has the key, or else the workload."""
        layers = (self.options, self.workload, *self.bases)
        return next((layer for layer in layers if key in layer.values), self.workload)

    def get(self, key: str, default: Any) -> Any:
        return self.find(key).get(key, default)

    def has(self, key: str) -> bool:
        return key in self.find(key).values

    def bottom_up(self) -> list[Layer]:
        """List the layers from the deepest base to the options."""
        return [*reversed(self.bases), self.workload, self.options]


def _make_layer(table: Mapping[str, Any] | Workload, place: Place) -> Layer:
    return Layer(match_keys(Workload, table, place), place)


def _read_file(name: str, relative_to: Path) -> Layer:
    path = find_file(name, SHIPPED, "a workload", relative_to)
    layer = _make_layer(*read_toml(path, "a workload", FORMAT))
    place = Place(f"the {path.stem} workload") if path.parent == SHIPPED else layer.place
    return replace(layer, place=place, folder=path.parent)


def read_layers(workload: WorkloadLike, overrides: Mapping[str, Any]) -> Layers:
    """Read a workload and its bases. `overrides` become the layer of options."""
    options = _make_layer(overrides, Place("the options"))
    if isinstance(workload, Workload):
        top = _make_layer(workload, Place("Workload"))
    elif isinstance(workload, str | os.PathLike) and os.fspath(workload):
        top = _read_file(text(os.fspath(workload)), Path())
    else:
        raise Error(f"{shown(workload)} is not a workload: give a name, a path or a Workload.")
    bases: list[Layer] = []
    layer = top
    while base_name := layer.get("base", None):
        with layer.place.checking("base"):
            if len(bases) == MAX_BASES:
                raise Error(f"it is its own base, or has more than {MAX_BASES}.")
            layer = _read_file(base_name, layer.folder)
        bases.append(layer)
    return Layers(options, top, bases)
