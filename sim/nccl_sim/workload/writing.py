"""Writes a workload out as one file, in which its model has become ordinary steps."""

from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from nccl_base.drafts import atomic_write
from nccl_base.errors import Error
from nccl_base.units import counted, format_bytes
from nccl_sim.config.toml_files import MAX_FILE_BYTES, find_file
from nccl_sim.model.machine import PRESETS
from nccl_sim.workload.layers import FORMAT, Layers, WorkloadLike
from nccl_sim.workload.plan import FaultLike, describe_job, make_plan, read_workload
from nccl_sim.workload.settings import JOB_KEYS, sort_settings


def _as_toml_value(value: Any) -> Any:
    """Turn dataclasses into tables without their missing keys, and enums into their names."""
    if is_dataclass(value) or isinstance(value, Mapping):
        table = value if isinstance(value, Mapping) else vars(value)
        return {key: _as_toml_value(each) for key, each in table.items() if each is not None}
    if isinstance(value, list | tuple | range):
        return [_as_toml_value(each) for each in value]
    return value.value if isinstance(value, Enum) else value


def _machine_name(layers: Layers) -> str | None:
    """Name the machine so that it is found from any folder."""
    layer = layers.find("machine")
    if (name := layer.get("machine", None)) is None:
        return None
    path = find_file(name, PRESETS, "a machine", layer.folder)
    return path.stem if path.parent == PRESETS else str(path.absolute())


def write_workload(
    workload: WorkloadLike,
    target: Path,
    overrides: Mapping[str, Any],
    faults: Sequence[FaultLike],
    settings: Mapping[str, Any],
) -> None:
    """Write a workload with its bases, options and faults to a new file."""
    import tomli_w

    changes = sort_settings(settings)
    if changes.machine:
        raise Error(f"a workload cannot hold {min(changes.machine)}. Put it in a machine file.")
    if target.exists():
        raise Error(f"{target} exists. Name a new file, or delete that one.")
    plan = make_plan(workload, overrides, faults, settings=settings, is_profiled=False)
    if problem := plan.problem_without_stand_ins:
        raise Error(f"as ordinary steps, the job could not be run: {problem}")
    layers = read_workload(workload, overrides, faults, changes)
    job = describe_job(layers, changes.model)
    table = {
        "format": FORMAT,
        **{key: layers.get(key, None) for key in JOB_KEYS},
        "machine": _machine_name(layers),
        "nodes": job.nodes,
        "gpus_per_node": job.gpus_per_node,
        "comm": job.comms or None,
        "step": job.steps,
        "fault": [fault for each in layers.bottom_up() for fault in each.get("fault", [])] or None,
    }
    text = tomli_w.dumps(_as_toml_value(table))
    if job.model:
        text = f"# These steps are right only for {counted(job.nodes, 'node')}.\n{text}"
    content = text.encode(errors="replace")
    if len(content) > MAX_FILE_BYTES:
        raise Error(
            f"the workload would take {format_bytes(len(content))}, and a file may have "
            f"{format_bytes(MAX_FILE_BYTES)}. Lower batch, or use fewer stages or chunks."
        )
    try:
        with atomic_write(target) as draft:
            draft.write_bytes(content)
    except OSError as error:
        raise Error(f"cannot write {target}: {error.strerror}.") from None
