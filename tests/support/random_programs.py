"""Makes random programs of collectives and sends, puts one bug in, and records what then happens.

The executor here is independent of the simulator. Each rank runs its calls in order on one stream,
and a call ends once all of its ranks have started it. The events go through the real plugin.
"""

import json
import random
import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import nccl_prof
from nccl_sim._host import EVENT_TYPES, Event, Plugin, set_clock
from scripted import GPU_EPOCH_NS

TICK_NS = 1_000_000
BUGS = ("stops", "dies", "exits", "skips", "swaps", "function", "count", "dtype", "root")
FUNCS = ("AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce")


@dataclass(frozen=True)
class Call:
    comm: int
    func: str
    count: int
    peer: int = 0  # A rank of the communicator: the peer, or the root.
    dtype: str = "ncclFloat32"


@dataclass
class Job:
    comms: list[list[int]]
    programs: list[list[Call]]
    bug: str | None = None
    culprit: int | None = None
    # Where a call has only two ranks, nothing can tell which is wrong, so both are suspects.
    suspects: tuple[int, ...] = ()
    run_ahead: int = 0  # A host makes this many calls beyond the one that its GPU is in.


def healthy_job(draw):
    n_ranks = draw.choice([4, 6, 8, 12])
    size = draw.choice([each for each in (2, 3, 4) if n_ranks % each == 0 and each < n_ranks])
    ranks = list(range(n_ranks))
    comms = [ranks, *(ranks[at : at + size] for at in range(0, n_ranks, size))]
    comms += [ranks[at::size] for at in range(size)]
    programs = [[] for _ in ranks]
    for _ in range(draw.randint(4, 16)):
        comm, count = draw.randrange(len(comms)), draw.choice([1 << 20, 1 << 22, 3 << 20])
        if draw.random() < 0.25:
            sender, receiver = draw.sample(range(len(comms[comm])), 2)
            programs[comms[comm][sender]].append(Call(comm, "Send", count, receiver))
            programs[comms[comm][receiver]].append(Call(comm, "Recv", count, sender))
        else:
            func = draw.choice(FUNCS)
            root = draw.randrange(len(comms[comm])) if func in FUNCS[-2:] else 0
            for rank in comms[comm]:
                programs[rank].append(Call(comm, func, count, root))
    step_end = [Call(0, "AllReduce", 1)]
    return Job(comms, [(each + step_end) * 6 for each in programs], run_ahead=draw.choice([0, 3]))


def _changed(call, bug, n_ranks):
    """Return the call with a wrong argument, or None if it cannot have this bug."""
    if bug == "function" and call.func in FUNCS:
        return replace(call, func=FUNCS[FUNCS.index(call.func) - 1], peer=0)
    if bug == "dtype" and "Reduce" in call.func:
        return replace(call, dtype="ncclInt32")
    if bug == "root" and call.func in FUNCS[-2:]:
        return replace(call, peer=(call.peer + 1) % n_ranks)
    return replace(call, count=call.count + 2) if bug == "count" else None


def _pair(job, rank, call):
    members = job.comms[call.comm]
    if call.func in ("Send", "Recv"):
        return [rank, members[call.peer]]
    return list(members) if len(members) == 2 else [rank]


def job_with_bug(seed):
    draw, bug = random.Random(seed), BUGS[seed % len(BUGS)]
    while True:
        job = healthy_job(draw)
        rank = draw.randrange(len(job.programs))
        program = job.programs[rank]
        at = draw.randrange(len(program) // 3, 2 * len(program) // 3)
        call, following = program[at : at + 2]
        suspects = _pair(job, rank, call)
        if bug in ("stops", "dies", "exits"):
            suspects, program[at:] = [rank], []
        elif bug == "skips":
            del program[at]
        elif bug == "swaps" and call != following:
            program[at : at + 2] = following, call
            suspects += _pair(job, rank, following)
        elif wrong := _changed(call, bug, len(job.comms[call.comm])):
            program[at] = wrong
        else:
            continue
        return replace(job, bug=bug, culprit=rank, suspects=tuple(suspects))


def execute(job, wrong_calls_finish):
    """Return the tick at which each rank started each call, and that at which it ended it."""
    starts, ends = ([[] for _ in job.programs] for _ in range(2))
    tick = -1
    while True:
        tick, current = tick + 2, {}
        for rank, program in enumerate(job.programs):
            if len(ends[rank]) < len(program):
                current[rank] = program[len(ends[rank])]
                starts[rank] += [tick] * (len(starts[rank]) == len(ends[rank]))
        done = [r for r in current if _can_end(job, r, current, wrong_calls_finish)]
        for rank in done:
            ends[rank].append(tick + 1)
        if not done:
            return starts, ends


def _can_end(job, rank, current, wrong_calls_finish):
    call, members = current[rank], job.comms[current[rank].comm]
    wanted = dict.fromkeys(members, call)
    if call.func in ("Send", "Recv"):
        func = "Recv" if call.func == "Send" else "Send"
        wanted = {members[call.peer]: replace(call, func=func, peer=members.index(rank))}

    def meets(theirs, own):
        if wrong_calls_finish and theirs is not None:
            is_pair = own.func in ("Send", "Recv")
            theirs = replace(theirs, count=own.count, dtype=own.dtype)
            theirs = theirs if is_pair else replace(theirs, peer=own.peer)
        return theirs == own

    return all(meets(current.get(other), own) for other, own in wanted.items())


def _record_rank(plugin, job, rank, times, killed_ns):
    (starts, ends), is_culprit = times, rank == job.culprit
    set_clock(0)
    process = plugin.add_process(source="test", host=f"node{rank // 4}", run_id="r", pid=rank + 1)
    plugin.play(process, rank % 4)
    contexts = {
        comm: plugin.init(comm + 1, None, 1, len(members), members.index(rank))
        for comm, members in enumerate(job.comms)
        if rank in members
    }
    program, seqs, handles = job.programs[rank], Counter(), []

    def is_in_time(tick):
        if tick * TICK_NS <= killed_ns:
            set_clock(tick * TICK_NS)
        return tick * TICK_NS <= killed_ns

    def enqueue(call):
        event = Event()
        event.type = EVENT_TYPES["P2p" if call.func in ("Send", "Recv") else "Coll"]
        event.func, event.dtype, event.count = call.func, call.dtype, call.count
        event.peer, event.seq, event.n_channels = call.peer, seqs[call.comm, call.func], 1
        seqs[call.comm, call.func] += 1
        handles.append(plugin.start(contexts[call.comm], event))
        plugin.stop(handles[-1])

    for place, tick in enumerate(starts):
        if not is_in_time(tick):
            break
        for order, call in enumerate(program[len(handles) : place + 1 + job.run_ahead]):
            set_clock(tick * TICK_NS - 100 + order)
            enqueue(call)
        set_clock(tick * TICK_NS)
        channel = Event()
        channel.type, channel.parent = EVENT_TYPES["KernelCh"], handles[place]
        channel.timer = GPU_EPOCH_NS + tick * TICK_NS
        handle = plugin.start(contexts[program[place].comm], channel)
        if place < len(ends) and is_in_time(ends[place]):
            plugin.state(handle, 22, GPU_EPOCH_NS + ends[place] * TICK_NS)
            plugin.stop(handle)
    last_ns = max(ends, default=0) * TICK_NS
    has_finished = len(ends) == len(program) and last_ns <= killed_ns
    exits = has_finished and not (is_culprit and job.bug in ("stops", "dies"))
    if not exits and not (has_finished and job.bug == "dies"):
        set_clock(killed_ns)
    plugin.flush(process, exits)


def record(job, wrong_calls_finish, killed_ns):
    """Write the trace of a job that is killed at some time. Return when it stopped moving."""
    plugin, (starts, ends) = (
        Plugin(str(nccl_prof.plugin_path()), 5),
        execute(job, wrong_calls_finish),
    )
    for rank in range(len(job.programs)):
        _record_rank(plugin, job, rank, (starts[rank], ends[rank]), killed_ns)
    is_stuck = any(len(own) < len(program) for own, program in zip(ends, job.programs, strict=True))
    return is_stuck, max(map(max, filter(None, starts + ends))) * TICK_NS


def main():
    """Record the job of a seed. The plugin reads its folder once, so each needs a process."""
    seed, kind = int(sys.argv[1]), sys.argv[2]
    draw = random.Random(f"kill {seed}")
    job = job_with_bug(seed) if kind == "bug" else healthy_job(random.Random(seed))
    longest_ns = draw.choice([0.2, 1, 5, 60]) * 1e9 if kind == "bug" else 0.1e9
    killed_ns = round(draw.uniform(0.05, 1) * longest_ns)
    is_stuck, moved_ns = record(job, draw.random() < 0.5, killed_ns)
    truth = {"bug": job.bug, "culprit": job.culprit, "suspects": job.suspects}
    truth["stuck_for_ns"] = max(killed_ns - moved_ns, 0) * is_stuck
    truth["has_finished"] = not is_stuck and killed_ns >= moved_ns
    Path(sys.argv[3]).write_text(json.dumps(truth))


if __name__ == "__main__":
    main()
