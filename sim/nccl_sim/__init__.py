"""Simulates NCCL without a GPU. The names in `__all__` are public; see docs/reference/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nccl_sim.host.python_plugin import Plugin
    from nccl_sim.workload.definition import Comm, Fault, Model, Step, Workload

__all__ = ["Comm", "Fault", "Model", "Plugin", "Step", "Workload"]

if not TYPE_CHECKING:
    # Every command and every run of pytest imports this package, so load each name on first use.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'nccl_sim' has no attribute {name!r}")
        module = "host.python_plugin" if name == "Plugin" else "workload.definition"
        return getattr(import_module(f"nccl_sim.{module}"), name)
