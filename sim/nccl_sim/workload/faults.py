"""Checks a workload's faults against the job, and turns them into plain numbers.

A *fault* is a problem that the simulator injects, such as a slow rank. A `Place` says where in the
workload something was written, so that an error can point there.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from nccl_base.errors import Error
from nccl_base.operations import Op
from nccl_base.units import parse_ns
from nccl_sim import limits
from nccl_sim.config.place import Place
from nccl_sim.config.quantities import parse_world_ranks
from nccl_sim.config.schema import allow_only, given_keys
from nccl_sim.config.values import choice, whole
from nccl_sim.model.cost import Array
from nccl_sim.model.links import Links
from nccl_sim.workload.comms import CommFamily, find_comm
from nccl_sim.workload.definition import Fault, FaultKind
from nccl_sim.workload.steps import Item, walk_items

# A slow channel, link, NIC or switch gets this factor if it has neither a delay nor a factor.
_DEFAULT_FACTOR = 2.0
SCHEDULE_KEYS = ("from_step", "until_step", "every", "lasts", "probability")
# With no schedule, these start halfway, so that the trace shows the job before and after.
_KINDS_THAT_START_HALFWAY = (FaultKind.HANG, FaultKind.SLOWDOWN)
# A separator counts only before a key, so that "rank=0,4-7" stays in one piece.
_OPTION_SEPARATOR = re.compile(r"[,:\s]\s*(?=[A-Za-z_-]+\s*=)")


class Cause(str, Enum):
    """The variants of the kinds of fault. `_KEYS` says which kind has which causes."""

    # A straggler loses time on its GPU, on its host or on both, or it is a hot expert.
    GPU = "gpu"
    HOST = "host"
    UNKNOWN = "unknown"
    DATA = "data"
    # In an imbalance, every rank has pauses on its host, or a varying amount of compute.
    PAUSES = "pauses"
    WORK = "work"
    # A slowdown stretches all compute, or all transfers.
    COMPUTE = "compute"
    NETWORK = "network"
    # These are hangs.
    ABSENT = "absent"  # The rank never makes the call.
    QUEUED = "queued"  # It makes the call, and the kernel never starts.
    STALLED = "stalled"  # The kernel starts, and never ends.
    DEAD = "dead"  # The process dies.
    MISMATCH = "mismatch"  # It calls another collective, or gives another size.
    DEADLOCK = "deadlock"  # It uses two communicators in the opposite order to its peers.
    # These damage the trace.
    LOST_RECORDS = "lost_records"  # The plugin finds its buffer full.
    SUSPECT_TIMES = "suspect_times"  # A channel reports the times of an earlier operation.
    OVERRUN = "overrun"  # NCCL's timestamps are overwritten before they are read.
    MISSING_RANKS = "missing_ranks"  # The rank does not load the plugin.


@dataclass(frozen=True)
class _Keys:
    """The keys that one kind and cause of fault takes."""

    needed: tuple[tuple[str, ...], ...]  # It needs at least one key from each of these.
    optional: tuple[str, ...] = ()
    has_schedule: bool = True


_TARGET_KEYS = ("rank", "node")
_SEVERITY_KEYS = ("delay", "factor")
_ON_RANKS = _Keys((_TARGET_KEYS,), ("comm",))
_LATE_RANKS = _Keys((_SEVERITY_KEYS, _TARGET_KEYS), ("comm",))
# The first cause of each kind is its default.
_KEYS: dict[FaultKind, dict[Cause | None, _Keys]] = {
    FaultKind.STRAGGLER: {
        Cause.GPU: _LATE_RANKS,
        Cause.HOST: _LATE_RANKS,
        Cause.UNKNOWN: _LATE_RANKS,
        Cause.DATA: _Keys((("factor",), _TARGET_KEYS), ("comm",)),
    },
    FaultKind.SLOW_STAGE: {None: _Keys((("stage",), ("factor",)), ("comm",))},
    FaultKind.IMBALANCE: {
        Cause.PAUSES: _Keys((("delay",), ("every", "probability"))),
        Cause.WORK: _Keys((("spread",),)),
    },
    FaultKind.SLOWDOWN: {
        Cause.COMPUTE: _Keys((("factor",),)),
        Cause.NETWORK: _Keys((("factor",),), ("comm",)),
    },
    FaultKind.SLOW_CHANNEL: {
        None: _Keys((("channel",),), (*_TARGET_KEYS, *_SEVERITY_KEYS, "comm"))
    },
    FaultKind.SLOW_LINK: {None: _Keys((_TARGET_KEYS,), ("peer", *_SEVERITY_KEYS, "comm"))},
    FaultKind.SLOW_NIC: {None: _Keys((_TARGET_KEYS,), ("nic", "factor"))},
    FaultKind.SLOW_SWITCH: {None: _Keys((("leaf",),), ("factor",))},
    FaultKind.HANG: {
        Cause.ABSENT: _ON_RANKS,
        Cause.QUEUED: _ON_RANKS,
        Cause.STALLED: _Keys((_TARGET_KEYS,), ("peer", "comm")),
        Cause.DEAD: _ON_RANKS,
        Cause.MISMATCH: _Keys((_TARGET_KEYS,), ("bytes", "comm")),
        Cause.DEADLOCK: _ON_RANKS,
    },
    FaultKind.DATA_QUALITY: {
        Cause.LOST_RECORDS: _ON_RANKS,
        Cause.SUSPECT_TIMES: _ON_RANKS,
        Cause.OVERRUN: _ON_RANKS,
        Cause.MISSING_RANKS: _Keys((_TARGET_KEYS,), has_schedule=False),
    },
}
# The values that an error suggests for a missing key.
_EXAMPLES = {
    "rank": "3",
    "node": "1",
    "stage": "1",
    "channel": "3",
    "leaf": "1",
    "delay": '"3ms"',
    "factor": "1.5",
    "spread": "0.2",
    "every": "50",
    "probability": "0.02",
}


@dataclass(frozen=True, eq=False)
class FaultContext:
    """The facts about a job that its faults are checked against."""

    comms: dict[str, CommFamily]
    items: tuple[Item, ...]  # The checked entries of the workload's step.
    node: Array  # Each world rank's node.
    n_ranks: int  # How many ranks a fault may name. A live run may really have fewer.
    n_steps: int  # One more than the last step's number.
    links: Links | None  # None if the transfers' times do not come from a machine.
    first_step: int = 0  # A recorded job may number its steps from above 0.


@dataclass(frozen=True)
class Schedule:
    """A fault happens in the first `lasts` of every `every` steps, each time with `probability`."""

    steps: range
    every: int
    lasts: int
    probability: float

    def is_due(self, step: Array | int, offset: Array | int = 0) -> Array:
        """Say whether a step is in the part of the cycle that has the fault.

        An `offset` starts the cycle that many steps later.
        """
        elapsed = np.asarray(step) - self.steps.start
        is_within = (elapsed >= 0) & (elapsed < len(self.steps))
        is_due: Array = is_within & ((elapsed - offset) % self.every < self.lasts)
        return is_due

    def active_steps(self, n_steps: int, seed: list[int]) -> Array:
        """Return a boolean for each step, which says whether the fault happens in it."""
        active = self.is_due(np.arange(n_steps))
        if self.probability < 1:
            active &= np.random.default_rng(seed).random(n_steps) < self.probability
        return active


@dataclass(frozen=True, eq=False)
class PlannedFault:
    """This is a Fault that has been checked, with its defaults filled in."""

    place: Place
    kind: FaultKind
    cause: Cause | None
    ranks: tuple[int, ...] | None  # World ranks. None means all.
    comm: CommFamily | None
    channel: int
    peer: int | None  # A world rank.
    delay_ns: int
    factor: float
    spread: float
    bytes: int | None
    schedule: Schedule
    links: tuple[int, ...] = ()  # The links that a slow NIC or a slow switch slows.
    # The numbers of the steps in which the fault happens. This is set only for a recorded job,
    # whose steps are all simulated as one program.
    active_steps: Array | None = None

    def never_strikes_error(self) -> Error:
        """Make the error for a fault that the seed leaves out of every step."""
        if self.schedule.probability < 1:
            return self.place.error(
                "with this seed it happens in no step. Raise it.", "probability"
            )
        return self.place.error("with this seed it happens in no step. Lower it.", "every")


def parse_fault_option(option: str) -> dict[str, str]:
    """Split the command line's form, such as "straggler,rank=3,delay=2ms", into keys and values."""
    values = {}
    for index, part in enumerate(_OPTION_SEPARATOR.split(option.strip())):
        if "=" in part:
            key, value = part.split("=", 1)
        elif index == 0:
            key, value = "kind", part
        else:
            raise Error(f"{option!r} is not a fault. Write it as straggler,rank=3,delay=2ms.")
        values[key.strip()] = value.strip(" ,")
    return values


def plan_fault(fault: Fault, place: Place, job: FaultContext) -> PlannedFault:
    """Check a validated Fault against the job, and fill in its defaults."""
    kind = FaultKind(fault.kind)
    cause = next(iter(_KEYS[kind]))
    if cause is not None and fault.cause is not None:
        with place.checking("cause"):
            cause = choice(filter(None, _KEYS[kind]), f"a cause of {kind.value}")(fault.cause)
    _check_keys(fault, place, kind, cause)
    with place.checking("comm"):
        comm = None if fault.comm is None else find_comm(fault.comm, job.comms)
    if kind is FaultKind.SLOW_STAGE:
        # Here `comm` only says which ranks are in the stage, and does not confine the fault.
        ranks, comm = _ranks_of_stage(fault, place, comm or _pipeline_comm(place, job)), None
    else:
        ranks = _named_ranks(fault, place, job)
    with place.checking("peer"):
        peer = None if fault.peer is None else whole(0, job.n_ranks - 1)(fault.peer)
    return PlannedFault(
        place=place,
        kind=kind,
        cause=cause,
        ranks=ranks,
        comm=comm,
        channel=fault.channel or 0,
        peer=peer,
        delay_ns=parse_ns(fault.delay or 0),
        factor=fault.factor or (_DEFAULT_FACTOR if fault.delay is None else 1),
        spread=fault.spread or 0,
        bytes=None if fault.bytes is None else int(fault.bytes),
        schedule=_plan_schedule(fault, place, job.n_steps, job.first_step),
        links=_slowed_links(fault, place, job, ranks),
    )


def _check_keys(fault: Fault, place: Place, kind: FaultKind, cause: Cause | None) -> None:
    """Check that a fault has the keys that its kind and cause need, and no others."""
    keys = _KEYS[kind][cause]
    allowed = ["kind"] if cause is None else ["kind", "cause"]
    allowed += [key for alternatives in keys.needed for key in alternatives]
    allowed += keys.optional
    if keys.has_schedule:
        allowed += [key for key in SCHEDULE_KEYS if key not in allowed]
    description = kind.value if cause is None else f"{kind.value} with cause {cause.value}"
    allow_only(allowed, fault, place, description)
    for alternatives in keys.needed:
        if set(alternatives).isdisjoint(given_keys(fault)):
            examples = " or ".join(f"{key} = {_EXAMPLES[key]}" for key in alternatives)
            if alternatives == _SEVERITY_KEYS:
                raise place.error(f"say how slow it is, as in {examples}.")
            raise place.error(f"{alternatives[0]} is missing. Add it, as in {examples}.")


def _named_ranks(fault: Fault, place: Place, job: FaultContext) -> tuple[int, ...] | None:
    """Return the world ranks that a fault's `rank` or `node` names, or None if it has neither."""
    if fault.node is None:
        with place.checking("rank"):
            return None if fault.rank is None else parse_world_ranks(fault.rank, job.n_ranks)
    if fault.rank is not None:
        raise place.error("it has both rank and node. Keep one.", "node")
    with place.checking("node"):
        node = _parse_index(fault.node, "node", int(job.node.max()) + 1)
    return tuple(np.flatnonzero(job.node == node).tolist())


def _ranks_of_stage(fault: Fault, place: Place, pipeline: CommFamily) -> tuple[int, ...] | None:
    """Return the world ranks whose rank in the pipeline's communicator is the fault's `stage`."""
    with place.checking("stage"):
        stage = _parse_index(fault.stage, "stage", pipeline.size)
    return tuple(sorted(pipeline.ranks[:, stage].tolist()))


def _slowed_links(
    fault: Fault, place: Place, job: FaultContext, ranks: tuple[int, ...] | None
) -> tuple[int, ...]:
    """Return the numbers of the links that a slow NIC or a slow switch slows.

    For a leaf switch, these are its uplink and all the NICs below it. Other faults slow no link.
    """
    if fault.kind not in (FaultKind.SLOW_NIC, FaultKind.SLOW_SWITCH):
        return ()
    links = job.links
    if links is None:
        raise place.error("a recording does not say which links it used. Add --machine.")
    if fault.leaf is not None:
        if links.n_leaves == 0:
            raise place.error(
                "the machine describes no leaf switches. Give its [network] a nodes_per_leaf, "
                "or add --set nodes_per_leaf=16."
            )
        with place.checking("leaf"):
            uplink = links.first_uplink + _parse_index(fault.leaf, "leaf", links.n_leaves)
        return (*np.unique(links.nic[links.uplink == uplink]).tolist(), uplink)
    # In a live run, a fault may name more ranks than the job has.
    nics = np.unique(links.nic[[rank % len(links.nic) for rank in ranks or ()]]).tolist()
    if fault.nic is None:
        return tuple(nics)
    if fault.node is None:
        raise place.error("it needs node, since a rank has only one NIC.", "nic")
    with place.checking("nic"):
        return (nics[_parse_index(fault.nic, "NIC", len(nics), owner="The node")],)


def _parse_index(value: object, noun: str, count: int, owner: str = "The job") -> int:
    """Parse the number of one of `count` things. `noun` and `owner` name them in an error."""
    index = whole(0, limits.MAX_RANKS_WITHOUT_TRACE)(value)
    if index >= count:
        raise Error(f"there is no {noun} {index}. {owner} has {count}, counted from 0.")
    return index


def _pipeline_comm(place: Place, job: FaultContext) -> CommFamily:
    """Find the one communicator that carries Send and Recv, or failing that, SendRecv."""
    calls = [call for item in walk_items(job.items) for call in item.calls]
    carriers = {call.comm for call in calls if call.op is Op.SEND}
    carriers = carriers or {call.comm for call in calls if call.op is Op.SEND_RECV}
    if len(carriers) == 1:
        return carriers.pop()
    names = [name for name, family in job.comms.items() if family in carriers]
    problem = f"there are sends on {' and '.join(names)}" if names else "no step has a Send"
    raise place.error(f'{problem}. Name the pipeline\'s communicator, as in comm = "pp".')


def _plan_schedule(fault: Fault, place: Place, n_steps: int, first_step: int) -> Schedule:
    """Check the keys that say in which steps a fault happens, and fill in their defaults."""
    first = first_step if fault.from_step is None else fault.from_step
    if not first_step <= first < n_steps:
        problem = f"there is no step {first}. The job's are {first_step} to {n_steps - 1}."
        raise place.error(problem, "from_step")
    has_schedule = any(key in SCHEDULE_KEYS for key in given_keys(fault))
    if fault.kind in _KINDS_THAT_START_HALFWAY and not has_schedule:
        first = (first_step + n_steps) // 2
    until = n_steps
    if fault.until_step is not None:
        with place.checking("until_step"):
            until = whole(first + 1, limits.MAX_STEPS)(fault.until_step)
    every, lasts = fault.every or 1, fault.lasts or 1
    if fault.lasts is not None and fault.every is None:
        problem = "it needs the key every, as in every = 20. For a single stretch, use until_step."
        raise place.error(problem, "lasts")
    if lasts > every:
        raise place.error(f"{lasts} steps do not fit in every {every}. Lower it.", "lasts")
    probability = 1.0 if fault.probability is None else fault.probability
    return Schedule(range(first, min(until, n_steps)), every, lasts, probability)


def ranks_with(faults: Sequence[PlannedFault], cause: Cause) -> frozenset[int]:
    """Return the ranks that are named by any fault with this cause."""
    return frozenset(rank for each in faults if each.cause is cause for rank in each.ranks or ())
