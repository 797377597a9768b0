"""Tells the simulator what the profiler has worked out about a job: its steps, roles and stages.

A *recording* is the trace in the simulator's form. The *account* is the profiler's analysis of the
steps, and its *excerpt* has a row for each NCCL kernel. A kernel's *gap* is the time before it in
which its rank ran no NCCL kernel, and its *slot* is its place in a step. A *label* is a step number
that the job itself set.

A *family* is a set of communicators that do the same thing for different ranks, and its *role* is
what they do, such as tensor parallelism. A *stage* is a stage of a pipeline.
"""

import re
from dataclasses import dataclass

import numpy as np

from nccl_prof.analysis.steps.accounting import Account, StepAccounting
from nccl_prof.analysis.steps.excerpt import QUEUED_NS, ExcerptKeeper
from nccl_prof.analysis.steps.kernels import Flag
from nccl_prof.analysis.steps.learning import Source
from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array
from nccl_prof.reading import Reading
from nccl_sim import limits
from nccl_sim.engine.program import NONE
from nccl_sim.engine.recording import JobStructure, RecordedFamily, Recording, Role

# The reader names a communicator by its ranks, or adds them to a name that is not unique. This
# matches that addition, so that removing it leaves the name that the job gave.
_ADDED_TO_NAME = re.compile(r"((^|:)(world|r\d[\d,/-]*|r\d+\.\.\d+~\w+))?(#\d+)?$")
# Overlap is told from how gaps vary. Less than this is only the GPU timer's steps of 32 ns.
_MIN_GAP_NOISE_NS = 100
# A kind of call is trusted to overlap compute if it seems to do so this often.
_MIN_OVERLAP_SHARE = 0.25
_ROLES = {role.value: role for role in Role}


@dataclass(frozen=True)
class StructuredJob:
    structure: JobStructure
    account: Account
    has_steps: bool  # If not, the whole trace is one step.
    has_own_numbers: bool  # The steps' numbers are the job's own, and not just a count of them.


def _labels(account: Account, n_steps: int) -> Array | None:
    """Return each step's label, or None unless they rise and are in the simulator's range."""
    step, label = account.excerpt.step, account.excerpt.kernels.label
    labels = groups.group_max(label[step >= 0], step[step >= 0], n_steps)[:n_steps]
    is_rising = (np.diff(labels) > 0).all()
    return labels if is_rising and labels[0] >= 0 and labels[-1] < limits.MAX_STEPS else None


def _kernel_of_each_op(account: Account, recording: Recording) -> Array:
    """Return the excerpt's row of each operation's kernel, or NONE.

    The excerpt names only the first operation of each kernel. So this takes the last kernel that
    begins at or before the operation, and checks that it is on the same rank.
    """
    kernels, ops = account.excerpt.kernels, recording.ops
    order = np.argsort(kernels.op)
    kernel = order[(np.searchsorted(kernels.op[order], ops["op"], "right") - 1).clip(0)]
    world_rank = np.array(account.index.world_rank)[kernels.worker[kernel]]
    return np.where(world_rank == recording.layout.world_rank[ops["member"]], kernel, NONE)


def _follows_overlap(account: Account) -> Array:
    """Mark the kernels whose compute overlapped a collective, where the trace shows it clearly.

    The profiler's test compares how gaps vary, and a wrong mark would turn a wait into compute.
    So it is not trusted where gaps have no noise, or after a send or a receive, or after a kind of
    call for which it seldom holds.
    """
    excerpt, kernels = account.excerpt, account.excerpt.kernels
    noise_ns = groups.lower_median(np.abs(excerpt.gaps.own_ns - excerpt.usual_gap_ns), excerpt.slot)
    can_tell = (noise_ns >= _MIN_GAP_NOISE_NS)[excerpt.slot] | (excerpt.usual_gap_ns < QUEUED_NS)
    follows = account.overlap.follows_overlap & can_tell & ~np.roll(kernels.has(Flag.PAIR), 1)
    kind_before = groups.factorize(np.roll(kernels.kind, 1))
    is_usual = np.bincount(kind_before, follows) >= _MIN_OVERLAP_SHARE * np.bincount(kind_before)
    is_overlapped: Array = follows & is_usual[kind_before]
    return is_overlapped


def _families(account: Account, recording: Recording) -> tuple[RecordedFamily, ...]:
    """List the families. A name such as "tp" that the job gave is trusted over the role found."""
    comm_of_name = {name: comm for comm, name in enumerate(recording.layout.comm_name)}
    families = []
    for family in account.shape.families:
        role = _ROLES.get(family.name.lower(), _ROLES.get(family.role or ""))
        if comms := [comm_of_name[name] for name in family.comms if name in comm_of_name]:
            families.append(RecordedFamily(family.name, role, np.array(comms)))
    return tuple(families)


def _hosts(account: Account, node: Array) -> list[str]:
    """Return each node's host name, or an empty list unless every node has a name of its own."""
    index = account.index
    hosts = dict(zip(node[index.world_rank].tolist(), index.host, strict=True))
    is_named = len(set(hosts.values()) - {""}) == node.max() + 1
    return [hosts[number] for number in sorted(hosts)] if is_named else []


def structure_of(reading: Reading, recording: Recording) -> StructuredJob:
    """Find the steps, families and stages of a recording that was taken from this reading."""
    accounting = StepAccounting(reading.index, keeper=ExcerptKeeper(keeps_all=True))
    facts = reading.read(accounting)
    account, layout = accounting.result(), recording.layout
    has_steps = account.source != Source.NONE and len(account.all_times) > 0
    has_own_numbers = has_steps and account.has_step_numbers(facts.metadata)
    step, numbers = np.zeros(len(recording.ops["op"]), np.int64), np.arange(1)
    follows_overlap = np.zeros(len(step), bool)
    if has_steps:
        numbers = np.arange(account.all_times.step.max() + 1)
        if account.source == Source.LABELS:
            labels = _labels(account, len(numbers))
            has_own_numbers = labels is not None
            numbers = numbers if labels is None else labels
        kernel = _kernel_of_each_op(account, recording)
        place = account.excerpt.step[kernel]
        is_in_step = (kernel != NONE) & (place >= 0) & (place < len(numbers))
        step = np.where(is_in_step, numbers[place * is_in_step], NONE)
        follows_overlap = is_in_step & _follows_overlap(account)[kernel]
    stage = np.full(len(layout.node), NONE)
    stage[account.index.world_rank] = account.stage
    structure = JobStructure(
        steps=range(int(numbers[0]), int(numbers[-1]) + 1),
        step=step,
        follows_overlap=follows_overlap,
        families=_families(account, recording),
        given_names=[_ADDED_TO_NAME.sub("", name or "") or None for name in layout.comm_name],
        stage=stage,
        hosts=_hosts(account, layout.node),
    )
    return StructuredJob(structure, account, has_steps, has_own_numbers)
