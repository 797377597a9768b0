"""Simulates a workload or a trace once for each value of some settings."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nccl_base.display import displayable
from nccl_base.errors import Error
from nccl_prof.whatif.simulate import simulate
from nccl_sim.engine.simulate import Simulated
from nccl_sim.workload.layers import WorkloadLike
from nccl_sim.workload.settings import setting_name

MAX_RUNS = 256
_OPTIONS_OF_ONE_RUN = ("output", "plugin", "abi", "events", "nccl", "live", "device")


@displayable
@dataclass(frozen=True)
class SweepRow:
    """The result of one run. `settings` has its swept values, and the rest is from `simulate`."""

    settings: dict[str, Any]
    n_ranks: int
    duration_ns: int
    step_ns: int | None
    change: float | None  # `step_ns` divided by the first row's, minus 1.
    hung: bool
    communication_share: float | None
    bottleneck: str | None


@displayable
@dataclass(frozen=True)
class Swept:
    """The result of `sweep`. The last three fields merge those of all runs, without repeats."""

    machine: str | None
    rows: list[SweepRow]
    uncalibrated: dict[str, list[str]]
    notes: list[str]
    not_modelled: list[str]


def _row(settings: dict[str, Any], result: Simulated, first: Simulated) -> SweepRow:
    return SweepRow(
        settings=settings,
        n_ranks=result.n_ranks,
        duration_ns=result.duration_ns,
        step_ns=result.step_ns,
        change=result.step_ns / first.step_ns - 1 if result.step_ns and first.step_ns else None,
        hung=bool(result.hung_ranks),
        communication_share=result.communication_share,
        bottleneck=result.bottleneck.resource if result.bottleneck else None,
    )


def _combinations(values: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """List the settings of each run: every combination of one value for each key."""
    lists = {}
    for key, each in values.items():
        is_one_value = isinstance(each, str) or not isinstance(each, Iterable)
        name = setting_name(key)
        if name in lists:
            raise Error(f"{name} is swept twice. Keep one.")
        lists[name] = [each] if is_one_value else list(itertools.islice(each, MAX_RUNS + 1))
    if not lists or not all(lists.values()):
        raise Error("a sweep needs a setting and its values, as in nodes=2,4,8.")
    if math.prod(map(len, lists.values())) > MAX_RUNS:
        raise Error(f"a sweep may have {MAX_RUNS} runs. Give fewer values.")
    return [dict(zip(lists, row, strict=True)) for row in itertools.product(*lists.values())]


def sweep(workload: WorkloadLike, values: Mapping[str, Iterable[Any]], **options: Any) -> Swept:
    """Simulate every combination of `values`, such as {"nodes": [2, 4, 8]}. No trace is written.

    The options are those of `simulate`.
    """
    for option in _OPTIONS_OF_ONE_RUN:
        if options.get(option):
            raise Error(f"a sweep only works out times, and runs no plugin. Leave out --{option}.")
    fixed = dict(options.pop("settings", None) or {})
    combinations = _combinations(values)
    if twice := combinations[0].keys() & set(map(setting_name, fixed)):
        raise Error(f"{min(twice)} is both set and swept. Keep one.")
    results = []
    for settings in combinations:
        try:
            results.append(simulate(workload, settings=fixed | settings, **options))
        except Error as error:
            written = ", ".join(f"{key}={value}" for key, value in settings.items())
            raise Error(f"with {written}: {error}") from None
    uncalibrated: dict[str, list[str]] = {}
    for op, outside in (pair for result in results for pair in result.uncalibrated.items()):
        uncalibrated[op] = list(dict.fromkeys([*uncalibrated.get(op, []), *outside]))
    machines = {result.machine for result in results}
    return Swept(
        machine=machines.pop() if len(machines) == 1 else None,
        rows=[_row(*pair, results[0]) for pair in zip(combinations, results, strict=True)],
        uncalibrated=uncalibrated,
        notes=list(dict.fromkeys(note for result in results for note in result.notes)),
        not_modelled=list(dict.fromkeys(each for one in results for each in one.not_modelled)),
    )
