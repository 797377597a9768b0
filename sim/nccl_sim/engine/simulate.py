"""Runs a scenario under a plugin: ours, another library, or one in Python.

A *scenario* is a job that is ready to simulate. It runs in virtual time, whereas a *live* run moves
real data on real devices.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from nccl_base.display import displayable
from nccl_base.errors import Error
from nccl_base.libraries import plugin_path
from nccl_base.trace_folders import holds_a_run, staged
from nccl_sim import config
from nccl_sim.engine import not_modelled
from nccl_sim.engine.bottleneck import Bottleneck
from nccl_sim.engine.job import JobResult, RunIdentity, run_job
from nccl_sim.engine.releases import parse_release
from nccl_sim.engine.scenario import Scenario, scenario_of
from nccl_sim.host.child import (
    call_in_child,
    exported_versions,
    load_plugin,
    nvidia_plugin_settings,
)
from nccl_sim.host.python_plugin import NEWEST_ABI, Dispatcher, Plugin, event_mask, listener_plugin
from nccl_sim.workload.layers import WorkloadLike
from nccl_sim.workload.plan import FaultLike, make_plan

PluginLike = Plugin | str | os.PathLike[str]

_NO_OVERRUN_NOTE = (
    "No ring was overrun: that takes over 64 operations on a channel while the fault lasts."
)
_CHECK_PLUGIN_ADVICE = " `nccl-prof check-plugin` can say where."
NO_TRACE_NOTE = "No trace was written, since only nccl-prof's own plugin writes one."
_EVENT_WORDS = ("net", "phases", "launches", "proxy", "all", "channels", "-channels")


@displayable
@dataclass(frozen=True)
class Live:
    """Describes how a live run was carried out. The device is that of rank 0."""

    device: str
    device_name: str
    is_gpu: bool
    # "device" if the kernels recorded their own times, or "events" if the host took them from the
    # device's profiling events.
    timer: str
    mpi: str | None  # The library; None if the ranks were threads.
    n_checked: int  # Results that were compared with NumPy's. A wrong one is an error.
    sent_bytes: int
    event_ns: list[int]  # By rank: the time in its kernels, from the device's own events.


@displayable
@dataclass(frozen=True)
class Simulated:
    """The result of `simulate`. docs/reference/simulation.md describes its fields."""

    trace: Path | None
    machine: str | None  # None for a live run, and for a trace that is run as it was.
    abi: int
    n_ranks: int
    n_steps: int  # The steps that every rank finished.
    n_ops: int
    n_channels: int
    n_overruns: int  # Times that were overwritten in NCCL's ring of timestamps before being read.
    duration_ns: int  # In virtual time unless live, from the first call to the last end.
    hung_ranks: list[int]
    uncalibrated: dict[str, list[str]]  # By operation: what lay outside the machine's measurements.
    joined_other_runs: bool  # The trace's folder already held another run.
    notes: tuple[str, ...] = ()
    # These three are set when a trace is run again.
    recorded_duration_ns: int | None = None
    change: float | None = None  # The new duration divided by the recorded one, minus 1.
    without_straggler: str | None = None
    # These two are set when a trace is run on another number of nodes, or with faults.
    nodes: int | None = None
    faults: tuple[str, ...] = ()  # The kind of each.
    live: Live | None = None
    # These two are set when the run imitates a release of NCCL.
    nccl: str | None = None
    hung_in_destroy: list[int] = field(default_factory=list)  # These are in `hung_ranks` too.
    # These three are None for a live run. The first two are also None for a job that hung.
    step_ns: int | None = None
    # The share of time in which a GPU runs NCCL's kernels and no compute.
    communication_share: float | None = None
    bottleneck: Bottleneck | None = None
    not_modelled: tuple[str, ...] = ()  # The simplifications that this run depends on.


def _run_library(scenario: Scenario, library: Path, abi: int, identity: RunIdentity) -> JobResult:
    """Load a plugin library and run the job under it. This runs in a child process."""
    if release := scenario.release:
        # NCCL takes the newest version that both it and the plugin have.
        exported = exported_versions(library)
        abi = max((version for version in exported if version <= release.abi), default=0)
        if not abi:
            raise Error(
                f"NCCL {release} cannot load {library}: it knows the profiler ABI up to "
                f"v{release.abi}, and the plugin's oldest is v{exported[0]}."
            )
    return run_job(scenario, load_plugin(library, abi), identity)


def parse_abi(abi: int | None) -> int:
    """Check the `abi` option. None becomes 0, which means the plugin's newest version."""
    with config.Place("the options").checking("abi"):
        return 0 if abi is None else config.whole(1, NEWEST_ABI)(abi)


def events_environment(events: str | Sequence[str] | None) -> dict[str, str]:
    """Check the `events` option, and return the environment variable that passes it on."""
    if not events:
        return {}
    listed = events.split(",") if isinstance(events, str) else events
    words = [str(word).strip().lower() for word in listed]
    for word in words:
        if word not in _EVENT_WORDS:
            raise Error(f"{word!r} is not a kind of event. {config.suggestion(word, _EVENT_WORDS)}")
    return {"NCCL_PROF_EVENTS": ",".join(words)}


def run_scenario(
    scenario: Scenario,
    machine: str | None = None,
    output: str | os.PathLike[str] | None = None,
    plugin: PluginLike | None = None,
    abi: int | None = None,
    events: str | Sequence[str] | None = None,
    nccl: str | None = None,
) -> Simulated:
    """Run a scenario. With neither an output nor a plugin, this only works out the times.

    A Python plugin runs in this process, and a library in a child. `machine` is only a name to put
    in the result.
    """
    version = parse_abi(abi)
    environment = events_environment(events)
    release = None if nccl is None else parse_release(nccl)
    if release is not None:
        if version not in (0, release.abi):
            raise Error(f"NCCL {release} has the profiler ABI v{release.abi}. Leave out --abi.")
        scenario = replace(scenario, release=release)
        version = release.abi
    folder = None if output is None else Path(output)
    has_other_runs = folder is not None and holds_a_run(folder)
    identity = RunIdentity.fresh() if has_other_runs else RunIdentity.from_seed(scenario.pace.seed)

    trace = None
    if isinstance(plugin, Plugin) or (plugin is None and folder is None):
        mask = event_mask(plugin.events) if plugin else 0
        with listener_plugin(Dispatcher(plugin or Plugin()), version, mask) as loaded:
            result = run_job(scenario, loaded, identity, calls_plugin=plugin is not None)
    elif isinstance(plugin, str | os.PathLike | None):
        library = Path(plugin).absolute() if plugin else plugin_path()
        with staged(folder) as staging_folder:
            environment |= {"NCCL_PROF_DIR": str(staging_folder), **nvidia_plugin_settings()}
            result = call_in_child(
                partial(_run_library, scenario, library, version, identity),
                environment,
                what=f"ran the simulation with {library.name}",
                advice=_CHECK_PLUGIN_ADVICE if plugin else "",
            )
            trace = folder if holds_a_run(staging_folder) else None
    else:
        raise Error(
            f"{config.shown(plugin)} is not a plugin: give a path, or an instance of Plugin."
        )

    notes = []
    if scenario.has_overrun_fault and result.n_overruns == 0:
        notes.append(_NO_OVERRUN_NOTE)
    if folder is not None and trace is None:
        notes.append(NO_TRACE_NOTE)
    return Simulated(
        trace=trace,
        machine=machine,
        n_ranks=len(scenario.layout.node),
        **vars(result),
        uncalibrated=scenario.uncalibrated,
        joined_other_runs=has_other_runs and trace is not None,
        notes=tuple(notes),
        not_modelled=(*scenario.not_modelled, *not_modelled.of_sharing(result.bottleneck)),
        nccl=None if release is None else str(release),
    )


def simulate_workload(
    workload: WorkloadLike,
    output: str | os.PathLike[str] | None = None,
    *,
    machine: str | os.PathLike[str] | None = None,
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    faults: Sequence[FaultLike] = (),
    settings: Mapping[str, Any] | None = None,
    plugin: PluginLike | None = None,
    abi: int | None = None,
    events: str | Sequence[str] | None = None,
    nccl: str | None = None,
) -> Simulated:
    """Simulate a workload in virtual time. The arguments are those of `nccl_prof.simulate`."""
    overrides = {
        "machine": machine,
        "nodes": nodes,
        "gpus_per_node": gpus_per_node,
        "steps": steps,
        "seed": seed,
    }
    is_profiled = output is not None or plugin is not None
    plan = make_plan(workload, overrides, faults, settings=settings, is_profiled=is_profiled)
    return run_scenario(scenario_of(plan), plan.machine.name, output, plugin, abi, events, nccl)
