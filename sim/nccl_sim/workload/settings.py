"""Sorts the settings of `--set` and `--sweep` into those of a job, a model and a machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from nccl_base.errors import Error
from nccl_sim.config.values import closest_name, plain, shown
from nccl_sim.model import machine
from nccl_sim.workload.definition import Model, Workload

_TABLES = ("base", "model", "comm", "step", "fault")
JOB_KEYS = tuple(each.name for each in fields(Workload) if each.name not in _TABLES)
_MODEL_KEYS = tuple(each.name for each in fields(Model))
# A value such as 800Gb/s has its own unit, so these names may leave theirs out.
_SHORT_NAMES = {"nic": "nic_gb_per_s", "nvlink": "nvlink_gb_per_s"}
_NAMES = {plain(key): key for key in (*JOB_KEYS, *_MODEL_KEYS, *machine.SETTINGS)} | _SHORT_NAMES


@dataclass(frozen=True)
class Settings:
    """The settings, grouped by what they change. Each dict maps keys to unvalidated values."""

    job: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    machine: dict[str, Any] = field(default_factory=dict)


def setting_name(key: str) -> str:
    """Return the usual spelling of a setting's name."""
    if name := _NAMES.get(plain(str(key))):
        return name
    closest = closest_name(str(key), _NAMES.values())
    advice = (
        f"Did you mean {closest}?"
        if closest
        else "Name a key of a workload, of its [model] or of a machine, such as nodes, tp or nic."
    )
    raise Error(f"{shown(key)} is not a setting. {advice}")


def sort_settings(given: Mapping[str, Any] | None) -> Settings:
    """Group the settings into those of the job, the model and the machine."""
    settings = Settings()
    for key, value in (given or {}).items():
        name = setting_name(key)
        if name in JOB_KEYS:
            table = settings.job
        else:
            table = settings.model if name in _MODEL_KEYS else settings.machine
        if name in table:
            raise Error(f"{name} is set twice. Keep one.")
        table[name] = value
    return settings


def merge_options(options: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """Return the keys of the job that are given, as options such as --nodes or as settings."""
    given = {key: value for key, value in options.items() if value is not None}
    if twice := given.keys() & settings.job.keys():
        raise Error(f"{min(twice)} is set twice. Keep one.")
    return given | settings.job
