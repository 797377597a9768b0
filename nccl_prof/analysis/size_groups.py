"""Decides the rows of a report: one for each communicator, function and size.

Whether sizes are too many to list shows only at the end. So each window's groups are kept under
*keys*, and the keys are joined into rows last.

An *accumulator* reads the trace in *windows*, which hold all ranks' operations for a stretch of the
job: `summarise` reduces one window, and `add` takes in the result. A *shape* holds what many
operations have in common, such as their function and data type.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array
from nccl_prof.reader.metadata import TraceMetadata

# With more distinct sizes than this, as in a mixture of experts, sizes are grouped by power of two.
MAX_EXACT_SIZES = 48


@dataclass(frozen=True)
class SizeGroup:
    """Describes the operations that make up one row of a report."""

    comm: str
    n_ranks: int
    func: str | None
    least: int | None  # This and `most` are bytes.
    most: int | None
    mean_bytes: float | None
    algo: str | None
    proto: str | None
    step: int | None
    region: str | None
    n_calls: int
    keys: list[int]


class _Label(NamedTuple):
    """Tells groups apart. The function and the region are numbers in the `ShapeTable`."""

    comm: int
    func: int
    is_varied: int
    size: int  # This is in bytes, unless `is_varied`. Then it stands for a power of two.
    step: int
    region: int


@dataclass
class SizeTally:
    """Sums up the calls under one label, in one window or in all so far."""

    label: _Label
    n_calls: int
    least: int
    most: int
    total_bytes: float
    shapes: set[int]


def _power(size: Array) -> Array:
    """Number the sizes by the power of two that they round up to. 0 and UNKNOWN are kept."""
    return np.where(size > 0, np.frexp(np.maximum(size, 1) - 1)[1] + 1, size)


def _names(names: set[str | None]) -> str | None:
    """Join the known names with "+", as in "RING+TREE", or return None if there are none."""
    return "+".join(sorted(name for name in names if name is not None)) or None


class SizeGroups:
    """Groups operations by communicator, function and size, and by step or region if `by` says."""

    def __init__(self, by: tuple[str, ...], steps_of: Callable[[Window], Array]) -> None:
        self._by, self._steps_of = by, steps_of
        self._keys: dict[_Label, int] = {}
        self._tallies: list[SizeTally] = []  # By key.

    def summarise(self, window: Window, rows: Array | slice) -> tuple[Array, list[SizeTally]]:
        """Group some rows of a window. Return each one's group, and a tally for each group."""
        columns = [window.comm[rows], window.shape[rows], window.ops.bytes[rows]]
        if "step" in self._by:
            columns.append(self._steps_of(window)[rows])
        # The rows are first reduced to their distinct kinds, which are usually few.
        kind = groups.factorize(*columns)
        first, n_calls = groups.first_rows(kind), groups.group_count(kind)
        comm, shape, size = (column[first] for column in columns[:3])
        func = window.shapes.func[shape]
        step = columns[3][first] if "step" in self._by else np.full(len(first), UNKNOWN)
        region = window.shapes.region[shape] * ("region" in self._by)

        series = groups.factorize(comm, func)
        distinct = groups.first_rows(groups.factorize(series, size))
        n_sizes = groups.group_sum(size[distinct] != UNKNOWN, series[distinct])
        is_varied = (n_sizes > MAX_EXACT_SIZES)[series]
        labels = [comm, func, is_varied, np.where(is_varied, _power(size), size), step, region]
        group = groups.factorize(*labels)
        tallies = [
            SizeTally(_Label(*label), n, least, most, total, set())
            for label, n, least, most, total in zip(
                np.stack(labels, axis=1)[groups.first_rows(group)].tolist(),
                groups.group_sum(n_calls, group).tolist(),
                groups.group_min(size, group).tolist(),
                groups.group_max(size, group).tolist(),
                np.bincount(group, n_calls * size.astype(float)).tolist(),
                strict=True,
            )
        ]
        pairs = groups.first_rows(groups.factorize(group, shape))
        for number, used in zip(group[pairs].tolist(), shape[pairs].tolist(), strict=True):
            tallies[number].shapes.add(used)
        return group.take(kind), tallies

    def add(self, tallies: list[SizeTally]) -> Array:
        """Add a window's tallies, and return the key of each."""
        for new in tallies:
            if new.label not in self._keys:
                self._keys[new.label] = len(self._tallies)
                self._tallies.append(SizeTally(new.label, 0, new.least, new.most, 0, set()))
            tally = self._tallies[self._keys[new.label]]
            tally.n_calls += new.n_calls
            tally.least, tally.most = min(tally.least, new.least), max(tally.most, new.most)
            tally.total_bytes += new.total_bytes
            tally.shapes |= new.shapes
        return np.array([self._keys[new.label] for new in tallies], np.int64)

    def result(self, metadata: TraceMetadata) -> tuple[list[SizeGroup], Array]:
        """Return the groups in the order of a report, and the group of each key."""
        sizes, varied = defaultdict(set), set()
        for label in self._keys:
            sizes[label.comm, label.func].add(label.size)
            if label.is_varied:
                varied.add((label.comm, label.func))
        varied |= {
            series for series, own in sizes.items() if len(own - {UNKNOWN}) > MAX_EXACT_SIZES
        }
        powers = _power(np.array([label.size for label in self._keys], np.int64)).tolist()
        keys_of: dict[_Label, list[int]] = defaultdict(list)
        for label, key in self._keys.items():
            needs_rounding = (label.comm, label.func) in varied and not label.is_varied
            keys_of[
                label._replace(is_varied=1, size=powers[key]) if needs_rounding else label
            ].append(key)

        def place(label: _Label) -> tuple[object, ...]:
            """Sort by each field in turn, with missing values last."""
            func, region = metadata.shapes.funcs[label.func], metadata.shapes.regions[label.region]
            size, step = ((each == UNKNOWN, each) for each in (label.size, label.step))
            return label.comm, func is None, func, size, step, region is None, region

        found = [
            self._group(metadata, label, keys_of[label]) for label in sorted(keys_of, key=place)
        ]
        group_of_key = np.zeros(len(self._keys), np.int64)
        for number, group in enumerate(found):
            group_of_key[group.keys] = number
        return found, group_of_key

    def _group(self, metadata: TraceMetadata, label: _Label, keys: list[int]) -> SizeGroup:
        tallies, has_size = [self._tallies[key] for key in keys], label.size != UNKNOWN
        shapes = [metadata.shapes.all[shape] for tally in tallies for shape in tally.shapes]
        n_calls = sum(tally.n_calls for tally in tallies)
        return SizeGroup(
            comm=metadata.comms[label.comm].name,
            n_ranks=metadata.comms[label.comm].n_ranks,
            func=metadata.shapes.funcs[label.func],
            least=min(tally.least for tally in tallies) if has_size else None,
            most=max(tally.most for tally in tallies) if has_size else None,
            mean_bytes=sum(tally.total_bytes for tally in tallies) / n_calls if has_size else None,
            algo=_names({shape.algo for shape in shapes}),
            proto=_names({shape.proto for shape in shapes}),
            step=None if label.step == UNKNOWN else label.step,
            region=metadata.shapes.regions[label.region],
            n_calls=n_calls,
            keys=keys,
        )
