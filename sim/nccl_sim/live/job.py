"""Starts a live job. This process is one of an MPI launcher's ranks, or runs all as threads.

A *live* job moves real data on real devices, in real time.
"""

import os
import socket
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nccl_base import mpi
from nccl_base.errors import Error
from nccl_base.libraries import plugin_path
from nccl_base.plugin_settings import ALWAYS_RECORD, fill_placeholders
from nccl_base.trace_folders import holds_a_run
from nccl_sim import config
from nccl_sim.devices import find_devices
from nccl_sim.engine.simulate import (
    NO_TRACE_NOTE,
    Live,
    PluginLike,
    Simulated,
    events_environment,
    parse_abi,
)
from nccl_sim.host.child import nvidia_plugin_settings
from nccl_sim.live.adaptation import AdaptedPlan, Overrides, adapt
from nccl_sim.live.consensus import on_every_rank
from nccl_sim.live.mpi_transport import MpiTransport
from nccl_sim.live.plugin_session import PluginSession, plugin_session
from nccl_sim.live.thread_transport import run_on_threads
from nccl_sim.live.transport import Transport
from nccl_sim.live.worker import RankResult, Worker
from nccl_sim.workload.layers import WorkloadLike
from nccl_sim.workload.plan import FaultLike


@dataclass(frozen=True)
class _Request:
    """The caller's arguments."""

    workload: WorkloadLike
    overrides: Overrides
    faults: Sequence[FaultLike]
    device: str
    plugin: PluginLike | None
    abi: int | None
    events: str | Sequence[str] | None


@dataclass(frozen=True)
class _Run:
    """The facts about a run that rank 0 decides for all ranks."""

    output: Path | None
    number: int  # It is random, and identifies the run.
    joins_other_runs: bool


def _load_plugin(request: _Request, run: _Run, stack: ExitStack) -> PluginSession:
    """Load the plugin with this run's settings, which stay in force until `stack` closes."""
    if not isinstance(request.plugin, str | os.PathLike | None):
        raise Error(
            f"a live run takes a plugin's path, and not {config.shown(request.plugin)}: "
            "its polling thread never runs Python."
        )
    library = Path(request.plugin).absolute() if request.plugin else plugin_path()
    device = find_devices(request.device)[0]
    # The run id tells the trace's reader that this is not NCCL, and whether the times are a GPU's.
    run_id = f"live-{'gpu' if device.is_gpu else 'cpu'}:{device.kind}:{run.number:032x}"
    settings = {
        "NCCL_PROF_RUN": run_id,
        **ALWAYS_RECORD,
        **events_environment(request.events),
        **nvidia_plugin_settings(),
    }
    abi = parse_abi(request.abi)
    return stack.enter_context(plugin_session(library, abi, run.output, settings))


def _summary(
    results: list[RankResult], adapted: AdaptedPlan, run: _Run, abi: int, mpi_library: str | None
) -> Simulated:
    first = results[0]
    trace = run.output if run.output and holds_a_run(run.output) else None
    notes = adapted.notes
    if run.output is not None and trace is None:
        notes += (NO_TRACE_NOTE,)
    return Simulated(
        trace=trace,
        machine=None,
        abi=abi,
        n_ranks=len(results),
        n_steps=min(result.n_steps for result in results),
        n_ops=sum(result.n_ops for result in results),
        n_channels=sum(result.n_channels for result in results),
        n_overruns=sum(result.n_overruns for result in results),
        duration_ns=max(result.duration_ns for result in results),
        hung_ranks=[rank for rank, result in enumerate(results) if not result.is_finished],
        uncalibrated={},
        joined_other_runs=run.joins_other_runs and trace is not None,
        notes=notes,
        live=Live(
            device=first.device_kind,
            device_name=first.device_name,
            is_gpu=first.is_gpu,
            timer="device" if first.has_timer else "events",
            mpi=mpi_library,
            n_checked=sum(result.n_checked for result in results),
            sent_bytes=sum(result.sent_bytes for result in results),
            event_ns=[result.event_ns for result in results],
        ),
    )


def _run_rank(
    request: _Request, adapted: AdaptedPlan, run: _Run, session: PluginSession, transport: Transport
) -> Simulated:
    """Run one rank, and return the result of the whole job."""
    worker = Worker(transport, adapted.plan, session, run.number)
    results = transport.allgather(worker.run(request.device))
    return _summary(results, adapted, run, session.plugin.version, transport.library)


def _run_under_launcher(request: _Request, proposed: _Run) -> Simulated:
    """Run this process's rank of an MPI job. All ranks adopt the run that rank 0 `proposed`."""
    with ExitStack() as stack:
        transport = MpiTransport()
        run = transport.allgather(proposed)[0]
        hosts = transport.allgather(socket.gethostname())
        try:
            adapted = on_every_rank(
                transport, lambda: adapt(request.workload, request.overrides, request.faults, hosts)
            )
            session = on_every_rank(transport, partial(_load_plugin, request, run, stack))
            result = _run_rank(request, adapted, run, session, transport)
        except Error:  # Every rank raises it, so they can all close together.
            transport.close()
            raise
        except BaseException:
            transport.abandon()
            raise
        transport.close()
        return result


def simulate_live(
    workload: WorkloadLike,
    output: str | os.PathLike[str] | None = None,
    *,
    device: str = "cpu",
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    faults: Sequence[FaultLike] = (),
    plugin: PluginLike | None = None,
    abi: int | None = None,
    events: str | Sequence[str] | None = None,
) -> Simulated:
    """Really carry out a workload. The arguments are those of `nccl_prof.simulate`."""
    overrides = Overrides(nodes, gpus_per_node, steps, seed)
    request = _Request(workload, overrides, faults, device, plugin, abi, events)
    folder = None if output is None else fill_placeholders(output)  # As the plugin will.
    run = _Run(folder, uuid.uuid4().int, folder is not None and holds_a_run(folder))
    if mpi.launched_size() > 1:
        return _run_under_launcher(request, run)
    adapted = adapt(workload, overrides, faults, hosts=None)
    with ExitStack() as stack:
        session = _load_plugin(request, run, stack)
        return run_on_threads(
            adapted.plan.n_ranks, partial(_run_rank, request, adapted, run, session)
        )
