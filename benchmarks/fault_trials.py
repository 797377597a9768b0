"""Simulates seeded jobs with known faults, and scores every finding that `diagnose` gives."""

import random
import tempfile
from dataclasses import dataclass

import nccl_prof
from nccl_sim import Fault, Workload

WORKLOADS = ("ddp", "fsdp", "3d", "moe", "1f1b")
OVERLAPPING = ("ddp", "fsdp")
N_STAGES = {"3d": 2, "1f1b": 4}
# These are numbers of nodes of 8 GPUs, and how often each is drawn. The large ones take longest.
NODES = {1: 24, 2: 28, 4: 24, 8: 12, 16: 6, 32: 3, 64: 1.5, 128: 1, 512: 0.5}
HANGS = ("absent", "queued", "stalled", "dead", "mismatch", "deadlock")
SLOW = (
    *(f"straggler {how}" for how in ("host", "gpu", "unknown", "factor", "node", "stall", "data")),
    "slow_stage",
    *("imbalance pauses", "imbalance work", "slowdown compute", "slowdown network"),
    *("slow_channel", "slow_link", "slow_link flaps", "slow_link node"),
)
KINDS = (
    *SLOW,
    *(f"hang {cause}" for cause in HANGS),
    *(f"data_quality {cause}" for cause in ("lost_records", "suspect_times", "missing_ranks")),
)
# A fault is drawn again if it adds less than this to the run, as when slack hides it. That is twice
# the share from which it is reported.
LEAST_EFFECT = {"imbalance": 0.06, "slowdown": 0.04}
LEAST_EFFECT_OF_OTHERS = 0.02
STEPS = 24


@dataclass(frozen=True)
class Injected:
    """Holds a fault, and what a right finding says of it."""

    fault: Fault
    ranks: list[int] | None  # This and `cause` are None if any will do.
    cause: str | int | None

    def is_named_by(self, finding):
        ranks = finding.evidence.get("ranks") if self.cause == "suspect_times" else finding.ranks
        is_right_cause = self.cause in (None, finding.cause)
        return finding.kind == self.fault.kind and is_right_cause and self.ranks in (None, ranks)


@dataclass(frozen=True)
class Trial:
    kind: str
    workload: str
    description: str
    is_right: bool
    drains_a_healthy_rank: bool
    cost_error: float | None = None
    onset_error: int | None = None


def draw_job(draw):
    (nodes,) = draw.choices(list(NODES), list(NODES.values()))
    return {
        "base": draw.choice(WORKLOADS),
        "machine": draw.choice(["a100", "h100"]),
        "nodes": nodes,
        "steps": STEPS,
        "seed": draw.getrandbits(32),
        "jitter": draw.choice([1, 1, 2]),
        "run_ahead": draw.choice([0, 0, 0, 1]),
        "clock_skew": draw.choice(["0s", "5ms", "3s"]),
    }


def _draw_straggler(draw, how, job, when):
    n_ranks = 8 * job["nodes"]
    rank, node = draw.randrange(n_ranks), draw.randrange(job["nodes"])
    # A node that holds half of the job, or a whole stage, has too few healthy peers to tell.
    if how == "node" and job["nodes"] >= 2 * N_STAGES.get(job["base"], 1):
        fault = Fault(kind="straggler", node=node, factor=draw.uniform(1.1, 2), **when)
        return Injected(fault, list(range(8 * node, 8 * node + 8)), "gpu")
    keys = {
        "factor": {"cause": "gpu", "factor": draw.uniform(1.1, 2), **when},
        "data": {"cause": "data", "factor": draw.uniform(2, 6)},
        "stall": {"cause": "host", "delay": f"{draw.randint(200, 2000)}ms", "every": STEPS},
    }.get(how, {"cause": how, "delay": f"{draw.randint(1000, 8000)}us", **when})
    if how == "stall":
        keys["from_step"] = draw.randrange(4, STEPS - 1)
    cause = None if how == "data" else keys["cause"]
    return (
        None
        if how == "node"
        else Injected(Fault(kind="straggler", rank=rank, **keys), [rank], cause)
    )


def draw_fault(draw, name, job):
    """Return a fault of this kind, or None if the job cannot have one."""
    kind, _, how = name.partition(" ")
    n_ranks, later = 8 * job["nodes"], {"from_step": STEPS // 3}
    rank, when = draw.randrange(n_ranks), draw.choice([{}, later, {"every": 2}])
    factor = draw.uniform(1.5, 4)
    if kind == "straggler":
        return _draw_straggler(draw, how, job, when)
    if kind == "slow_stage":
        if (n_stages := N_STAGES.get(job["base"])) is None:
            return None
        stage, size = draw.randrange(n_stages), n_ranks // n_stages
        fault = Fault(
            kind=kind, stage=stage, factor=draw.uniform(1.2, 2), **draw.choice([{}, later])
        )
        return Injected(fault, list(range(stage * size, (stage + 1) * size)), stage)
    if name == "imbalance pauses":
        keys = {"delay": f"{draw.randint(20, 200)}ms", "every": draw.randint(10, 40)}
        return Injected(Fault(kind=kind, cause=how, **keys), [], how)
    if name == "imbalance work":
        return Injected(Fault(kind=kind, cause=how, spread=draw.uniform(0.1, 0.5)), [], how)
    if kind == "slowdown":
        factor = factor if how == "network" else draw.uniform(1.1, 1.5)
        return Injected(Fault(kind=kind, cause=how, factor=factor, from_step=STEPS // 2), [], how)
    if kind == "slow_channel":
        channel = draw.randrange(4)
        return Injected(
            Fault(kind=kind, rank=rank, channel=channel, factor=factor, **when), None, channel
        )
    if name == "slow_link node":
        fault = Fault(kind=kind, node=rank // 8, factor=factor)
        return Injected(fault, None, None) if job["nodes"] > 2 else None
    if kind == "slow_link":
        when = {"every": 6, "lasts": 2} if how == "flaps" else when
        return Injected(Fault(kind=kind, rank=rank, factor=factor, **when), [rank], rank)
    when = {} if kind == "hang" or how == "missing_ranks" else when
    return Injected(Fault(kind=kind, cause=how, rank=rank, **when), [rank], how)


def duration_ns(job, *faults):
    return nccl_prof.simulate(Workload(**job, fault=faults)).duration_ns


def diagnosed(job, faults, events=None):
    with tempfile.TemporaryDirectory() as folder:
        nccl_prof.simulate(Workload(**job, fault=faults), folder, events=events, abi=5)
        with nccl_prof.open(folder) as trace:
            return trace.diagnose()


def _added_ns(job, injected):
    """Return what a fault adds to the run, or None if that is too little to count."""
    try:
        added_ns = duration_ns(job, injected.fault) - (healthy_ns := duration_ns(job))
    except nccl_prof.Error:
        return None  # An example is a slow link on one node.
    if injected.fault.kind in ("hang", "data_quality"):
        return added_ns
    least = LEAST_EFFECT.get(injected.fault.kind, LEAST_EFFECT_OF_OTHERS)
    return added_ns if added_ns >= least * healthy_ns else None


def _draw_trial(draw, name, has_second):
    while True:
        job = draw_job(draw)
        # A host that runs ahead hides its own delays, but for the first.
        job["run_ahead"] *= name not in ("straggler host", "straggler unknown")
        # Network events take too much room beyond this.
        if name.startswith("slow_link") and job["nodes"] > 16:
            continue
        if (first := draw_fault(draw, name, job)) is None or (
            added_ns := _added_ns(job, first)
        ) is None:
            continue
        if not has_second:
            return job, [first], added_ns
        second = _draw_straggler(draw, "factor", job, {})
        is_apart = second.fault.rank // 8 != (first.fault.rank or 0) // 8 or job["nodes"] == 1
        is_apart &= second.fault.rank not in (first.ranks or [])
        if is_apart and second.fault.rank // 8 != first.fault.node and _added_ns(job, second):
            return job, [first, second], None


def _culprits(injected):
    fault = injected.fault
    if fault.node is not None:
        return range(8 * fault.node, 8 * fault.node + 8)
    return [] if fault.rank is None else [fault.rank]


def _is_right(findings, injected):
    """Tell whether each fault has a finding, and each finding a fault.

    Two stragglers that are alike may share a finding.
    """
    if all(each.fault.kind == "straggler" for each in injected) and len(findings) == 1:
        together = sorted(rank for each in injected for rank in each.ranks)
        injected = [Injected(injected[0].fault, together, injected[0].cause)]
    links = [f for f in findings if f.kind == "slow_link"]
    guilty = {rank for each in injected for rank in _culprits(each)}
    return (
        len(findings) == len(injected)
        and all(any(each.is_named_by(finding) for finding in findings) for each in injected)
        and all(guilty.issuperset(finding.ranks) for finding in links)
    )


def _described(job, injected, findings):
    faults = [{k: v for k, v in vars(each.fault).items() if v is not None} for each in injected]
    found = [f"{f.kind} {f.ranks[:4]} {f.cause} {f.cost_share or 0:.1%}" for f in findings[:4]]
    return f"{job} {faults} -> {found}"


def with_fault(seed):
    """Every fifth job also has a slow GPU."""
    draw, name = random.Random(seed), KINDS[seed % len(KINDS)]
    job, injected, added_ns = _draw_trial(draw, name, seed // len(KINDS) % 5 == 4)
    events = "net" if name.startswith("slow_link") else None
    findings = diagnosed(job, [each.fault for each in injected], events).findings
    is_right, fault = _is_right(findings, injected), injected[0].fault
    guilty = {rank for each in injected for rank in _culprits(each)}
    is_alone = is_right and len(injected) == 1
    has_cost = is_alone and fault.kind in ("straggler", "slow_stage", "imbalance", "slowdown")
    has_onset = has_cost and fault.from_step is not None
    return Trial(
        kind="two faults" if len(injected) > 1 else name,
        workload=job["base"],
        description=f"seed {seed}: {_described(job, injected, findings)}",
        is_right=is_right,
        drains_a_healthy_rank=any(f.action == "drain" and set(f.ranks) - guilty for f in findings),
        cost_error=findings[0].cost_ns / added_ns - 1 if has_cost else None,
        onset_error=findings[0].since_step - fault.from_step if has_onset else None,
    )


def healthy(seed):
    job = draw_job(random.Random(f"healthy {seed}"))
    diagnosis = diagnosed(job, [], "net" if seed % 4 == 0 and job["nodes"] <= 8 else None)
    findings = diagnosis.findings
    description = f"seed {seed}: {_described(job, [], findings)} {diagnosis.doubts}"
    is_drained = any(finding.action == "drain" for finding in findings)
    return Trial("healthy", job["base"], description, diagnosis.all_clear, is_drained)
