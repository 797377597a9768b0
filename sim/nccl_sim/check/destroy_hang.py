"""Finds out whether the events that a plugin asks for would make ncclCommDestroy hang.

The plugin does nothing wrong in its callbacks when this happens, so playing a *tape* of recorded
calls into it cannot show the hang. The check simulates a job under the rules of an affected release
of NCCL instead.
"""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from nccl_sim.check.supervision import START_SECONDS, Failure, child_settings, last_output
from nccl_sim.engine.job import RunIdentity, run_job
from nccl_sim.engine.releases import parse_release
from nccl_sim.engine.scenario import scenario_of
from nccl_sim.host.child import describe_status, load_plugin, start_child
from nccl_sim.workload.definition import Step, Workload
from nccl_sim.workload.plan import make_plan

RELEASE = parse_release("2.30.7")

# These calls hang real NCCL 2.30.7. There is no jitter, so that NCCL's polling thread never skips
# the start of a channel's event. The `skipped-start` check is about that.
_WORKLOAD = Workload(
    nodes=1,
    gpus_per_node=2,
    steps=1,
    jitter=0,
    step=[Step(op=op, bytes=1024, sync=True) for op in ("AllToAll", "Broadcast", "AllReduce")],
)
_MESSAGE = (
    f"With this plugin, a job on NCCL {RELEASE} that calls an all-to-all, a Broadcast and an "
    "AllReduce waits for ever in ncclCommDestroy. The cause is that it asks for KernelCh. On NCCL "
    "2.29 and 2.30, set NCCL_ALLGATHERV_ENABLE=0 in its init, or do not ask for KernelCh."
)


def _hangs(library: Path, abi: int) -> bool:
    scenario = replace(scenario_of(make_plan(_WORKLOAD, {})), release=RELEASE)
    return bool(
        run_job(scenario, load_plugin(library, abi), RunIdentity.from_seed(0)).hung_in_destroy
    )


def find_destroy_hang(library: Path, abi: int, timeout_s: float) -> Failure | None:
    """Simulate the job in a child process, and return what went wrong, if anything did."""
    run = partial(_hangs, library, abi)
    with (
        tempfile.TemporaryFile() as output,
        start_child(run, child_settings(), output, run_in_scratch_folder=True) as child,
    ):
        child.wait(timeout_s + START_SECONDS)
        if child.has_returned:
            return Failure("job_hang", _MESSAGE, None, "") if child.result() else None
        if (status := child.process.poll()) is None:
            message = f"The simulated job did not end within {timeout_s:g} s."
            return Failure("hang", message, None, last_output(output))
        message = f"The simulated job ended early: {describe_status(status)}."
        return Failure("crash", message, None, last_output(output))
