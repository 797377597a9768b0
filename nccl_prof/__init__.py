"""A profiler for NCCL. The names in `__all__` are public; see docs/reference/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nccl_base.errors import Error
from nccl_prof._version import __version__

if TYPE_CHECKING:
    from nccl_base.libraries import plugin_path
    from nccl_prof import gpu, results
    from nccl_prof._labels import pause, region, resume, step
    from nccl_prof.comparison import diff
    from nccl_prof.launch.bench import bench
    from nccl_prof.launch.doctor import doctor
    from nccl_prof.launch.install import install_plugin
    from nccl_prof.launch.run import run
    from nccl_prof.monitor.watch import top
    from nccl_prof.trace import Trace
    from nccl_prof.trace import open_trace as open
    from nccl_prof.whatif.calibrate import calibrate
    from nccl_prof.whatif.replay import replay
    from nccl_prof.whatif.simulate import simulate
    from nccl_prof.whatif.sweep import sweep
    from nccl_sim.check.verdicts import check_plugin
    from nccl_sim.model.predict import predict

__all__ = [
    "Error",
    "Trace",
    "__version__",
    "bench",
    "calibrate",
    "check_plugin",
    "diff",
    "doctor",
    "gpu",
    "install_plugin",
    "open",
    "pause",
    "plugin_path",
    "predict",
    "region",
    "replay",
    "results",
    "resume",
    "run",
    "simulate",
    "step",
    "sweep",
    "top",
]

# This says where each public name is defined. A name is imported on first use, because loading
# NumPy and DuckDB would make `--help` slow.
_HOMES = {
    "Trace": "nccl_prof.trace.Trace",
    "open": "nccl_prof.trace.open_trace",
    "bench": "nccl_prof.launch.bench.bench",
    "calibrate": "nccl_prof.whatif.calibrate.calibrate",
    "check_plugin": "nccl_sim.check.verdicts.check_plugin",
    "diff": "nccl_prof.comparison.diff",
    "top": "nccl_prof.monitor.watch.top",
    "doctor": "nccl_prof.launch.doctor.doctor",
    "install_plugin": "nccl_prof.launch.install.install_plugin",
    "plugin_path": "nccl_base.libraries.plugin_path",
    "predict": "nccl_sim.model.predict.predict",
    "replay": "nccl_prof.whatif.replay.replay",
    "run": "nccl_prof.launch.run.run",
    "simulate": "nccl_prof.whatif.simulate.simulate",
    "sweep": "nccl_prof.whatif.sweep.sweep",
    **{name: f"nccl_prof._labels.{name}" for name in ("step", "region", "pause", "resume")},
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("gpu", "results"):
            return import_module(f"nccl_prof.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'nccl_prof' has no attribute {name!r}")
        module, _, attribute = _HOMES[name].rpartition(".")
        # Cache it, because a training loop looks up `step` and `region` again and again.
        globals()[name] = getattr(import_module(module), attribute)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
