"""Adds to a finding the steps and regions in which it was seen.

Steps and regions are the *labels* that a job sets with `nccl_prof.step` and `nccl_prof.region`. An
*accumulator* reads the trace in *windows*, which hold all ranks' operations for a stretch of the
job: `summarise` reduces one window, and `add` takes in the result.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from nccl_base.units import counted
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.group_table import GroupTable
from nccl_prof.diagnosis.findings import Finding
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array, Columns, rows_of


@dataclass(frozen=True)
class Labels:
    """Holds the labels of the operations that show a fault."""

    n_by_region: Counter[str | None]
    steps: list[int]  # These include the first and the last.


class LabelTable:
    """Counts operations' labels by key, until it is known which keys are at fault.

    A key is an integer that the detector chooses, for whatever it may later blame.
    """

    def __init__(self) -> None:
        self._table = GroupTable(
            ["key", "region"], n=groups.group_sum, first=groups.group_min, last=groups.group_max
        )

    def summarise(self, window: Window, rows: Array, keys: Array) -> Columns:
        """Count the labels of some rows of a window. `keys` has a value for each of those rows."""
        step, region = window.ops.step[rows], window.shapes.region[window.ops.shape[rows]]
        columns = {
            "key": keys,
            "region": region,
            "n": np.ones(len(rows)),
            "first": step,
            "last": step,
        }
        return self._table.reduce(columns)

    def add(self, summary: Columns) -> None:
        self._table.add(summary)

    def labels(self, keys: Iterable[int], facts: TraceFacts) -> Labels:
        """Return the labels that were seen under these keys."""
        rows = rows_of(self._table.rows(), np.isin(self._table.rows()["key"], list(keys)))
        counts = Counter[str | None]()
        for region, n in zip(rows["region"].tolist(), rows["n"].tolist(), strict=True):
            counts[facts.metadata.shapes.regions[region]] += n
        steps = np.append(rows["first"], rows["last"])
        return Labels(counts, steps[np.abs(steps) < groups.HIGHEST].tolist())


def with_labels(finding: Finding, labels: Labels, facts: TraceFacts) -> Finding:
    """Add the steps and the commonest region to a finding's advice, and all to its evidence."""
    if not facts.has_labels:
        return finding
    counts = sorted((-n, region) for region, n in labels.n_by_region.items() if region is not None)
    regions = {region: -n / labels.n_by_region.total() for n, region in counts}
    first, last = min(labels.steps, default=None), max(labels.steps, default=None)
    places = [f"step {first}" if first == last else f"steps {first}-{last}"] if labels.steps else []
    if regions:
        name, share = next(iter(regions.items()))
        place = f'"{name}"' if share == 1 else f'"{name}" ({share:.0%})'
        if len(regions) > 1:
            place += f" and {counted(len(regions) - 1, 'other region')}"
        places.append(place)
    seen = f"Seen in {', in '.join(places)}. " if places else ""
    evidence = {"first_step": first, "last_step": last, "regions": regions}
    return replace(finding, advice=seen + finding.advice, evidence=finding.evidence | evidence)
