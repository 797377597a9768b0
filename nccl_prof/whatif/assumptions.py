"""Lists the assumptions behind a trace that is run again with changes.

A run gets only the notes that apply to it. A *gap* is the time between two NCCL kernels of a rank,
which is all that a trace shows of compute. A *replica* is the ranks that hold one copy of the
model.
"""

import numpy as np

from nccl_prof.whatif.structure import StructuredJob
from nccl_sim.engine.recording import Recording
from nccl_sim.engine.rerun import Changes, Rerun

# A note is added if host time is at least this share of a rank's work. In real jobs that keep their
# GPUs busy, just making the calls takes up to 12%.
_MIN_HOST_SHARE = 0.15


def _fault_notes(
    recording: Recording, job: StructuredJob, changes: Changes, made: Rerun
) -> list[str]:
    """List what limits the accuracy of faults on this trace."""
    notes = []
    if not job.has_steps:
        notes.append(
            "No steps were found, so the whole trace is one step, with its start-up: a delay is "
            "added only once. Label the job's steps to add it to each."
        )
    elif not job.has_own_numbers and any(f.from_step or f.until_step for f in changes.faults):
        notes.append("Steps are counted from 0 at the first one read, and not as the job did.")
    if made.host_share is None:
        return notes
    if not recording.ops["has_call"][job.structure.step >= 0].all():
        notes.append(
            "Some calls have no time on the host, as in a graph's replay. The whole gap before "
            "each of them counts as the GPU's compute."
        )
    elif made.host_share >= _MIN_HOST_SHARE:
        notes.append(
            f"{made.host_share:.0%} of the slowed ranks' work came before their hosts' calls, so "
            "it counts as host time. Any compute in that time is not seen: a factor on compute "
            "leaves it out, and a straggler with cause=host includes it."
        )
    return notes


def _resizing_notes(recording: Recording, changes: Changes, n_replicas: int) -> list[str]:
    """List what running on another number of nodes assumes. The trace had `n_replicas`."""
    node = recording.layout.node
    notes = [
        "Each replica repeats the gaps of a recorded one, so the batch changes with the job's "
        "size. A slow rank is copied with its replica, and more ranks bring no new noise."
    ]
    if n_replicas == 1:
        notes.append(
            "The trace has a single replica. What only several would exchange, such as their "
            "experts' gradients, is missing, so the time may be far too short. Record two or more."
        )
    if (np.diff(node) < 0).any():
        notes.append(
            "The new job's ranks fill its nodes in order, which the recorded ones did not."
        )
    if changes.machine is not None:
        return notes
    if node.max() == 0:
        how = (
            "The trace is from one node, so it says nothing about the network. A transfer between "
            "nodes takes the time that the model gives for h100, or its recorded time if longer."
        )
    else:
        how = (
            "Each transfer's recorded time is scaled as the model's time changes on h100. One that "
            "moves onto or off the network takes the model's own time."
        )
    return [*notes, f"{how} For your own cluster, give --machine a file from `calibrate`."]


def assumptions(
    recording: Recording, job: StructuredJob, changes: Changes, made: Rerun
) -> list[str]:
    """Return a sentence or two for each assumption that this run's result rests on."""
    if not (made.faults or made.n_recorded_replicas or changes.machine):
        return []
    notes = _fault_notes(recording, job, changes, made) if made.faults else []
    if made.n_recorded_replicas:
        notes += _resizing_notes(recording, changes, made.n_recorded_replicas)
    if changes.machine is None and made.n_recorded_replicas:
        notes.append("Without --machine, transfers that share a link do not slow each other more.")
    if job.structure.follows_overlap.any():
        how = (
            "Its length is inferred from their starts. It neither slows them nor waits for them "
            "within a step, so slower transfers may cost more than this shows."
            if changes.delays_to_remove is None
            else "With --without-straggler it is taken to follow them, which distorts the change."
        )
        notes.append(f"Compute overlapped collectives. {how}")
    elif job.account.has_concurrent_kernels:
        notes.append(
            "Kernels of one rank ran at the same time. Each is taken to wait for the last that "
            "ended before it, so any compute beside them is not seen."
        )
    if job.account.turn_ns:
        notes.append(
            "The ranks took turns at one GPU. Their waits for a turn count as compute or as "
            "transfers, and the simulated ranks do not take turns, so this is only a rough guide."
        )
    return notes
