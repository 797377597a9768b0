"""Makes a tape for each hazard: something surprising that real releases of NCCL do to a plugin.

Each function simulates an ordinary tape and then edits it. It returns None if the plugin asks for
none of the events that the hazard is about. HAZARDS, at the end, describes each one.

A *tape* is a list of NCCL's calls to a plugin. Its *opening* makes the communicators, its *body*
has the operations and may be repeated, and its *closing* comes last.
"""

from collections.abc import Callable
from dataclasses import dataclass

from nccl_sim.check.tapes import (
    CALLBACK_THREAD,
    CALLER_THREAD,
    FIRST_FREE_CONTEXT,
    PID,
    RANK,
    Tape,
    TapeMaker,
)
from nccl_sim.host.python_plugin import NEWEST_ABI
from nccl_sim.limits import MAX_CHANNELS
from nccl_sim.tape.reader import Call
from nccl_sim.workload.definition import Fault, Step

_TASK_TYPES = ("Coll", "P2p")
_API_TYPES = ("CollApi", "P2pApi")
_FIRST_ABI_WITH_COPY_ENGINE = 6
_ABI_OF_NCCL_2_30 = 6
_N_IDLE_COMMS = 32


@dataclass(frozen=True)
class Check:
    """A check's name on the command line, and a short description of what it does to a plugin."""

    name: str
    what: str


@dataclass(frozen=True)
class Hazard(Check):
    """A check that plays a tape."""

    make: Callable[[TapeMaker], Tape | None]
    newest_abi: int = NEWEST_ABI  # The ABI of the last release that has this hazard.


def _foreign_pointer(maker: TapeMaker) -> int:
    """Return an address that looks like another process's heap, and is not mapped in this one."""
    return 0x6000_0000_0000 + 16 * maker.random.getrandbits(32)


def normal(maker: TapeMaker) -> Tape:
    """Make a tape of ordinary work: single operations, and then a group."""
    group = Step(group=maker.operations(4, sync=None), sync=True)
    return maker.simulate([*maker.operations(24), group])


def late_children(maker: TapeMaker) -> Tape | None:
    """Move all the proxy's calls after the caller's, so that their parents stopped long before."""
    tape = maker.simulate(maker.operations(4, sync=False, repeat=150, bytes=1024, channels=1))
    tape.body.sort(key=lambda call: call["thread"])  # The proxy's calls now come last.
    return tape if tape.starts("KernelCh", "ProxyOp") else None


def early_children(maker: TapeMaker) -> Tape | None:
    """Hold the caller's stops back until its next start, so that the proxy's calls come first."""
    tape = maker.simulate()
    body: list[Call] = []
    held: list[Call] = []
    for call in tape.body:
        if call["thread"] != CALLER_THREAD:
            body.append(call)
        elif call["call"] == "start":
            body += [*held, call]
            held = []
        elif held or call["call"] == "stop":
            held.append(call)
        else:
            body.append(call)
    tape.body = body + held
    return tape if tape.starts("KernelCh", "ProxyOp") else None


def shifted_times(maker: TapeMaker) -> Tape | None:
    """Inject the fault that makes a channel report the times of earlier operations."""
    shift = Fault(kind="data_quality", cause="suspect_times", rank=RANK, comm="dp")
    tape = maker.simulate(maker.operations(8), shift, steps=3)
    return tape if tape.starts("KernelCh") else None


def overrun(maker: TapeMaker) -> Tape | None:
    """Hold up the polling until timestamps are overwritten, and move some starts 1 ms later."""
    held = Fault(kind="data_quality", cause="overrun", rank=RANK)
    tape = maker.simulate(maker.operations(1, repeat=200, bytes=1024, channels=1), held, nodes=1)
    # NCCL reads the start and the end separately, so the start alone may be that of a later work.
    for call in tape.starts("KernelCh")[::7]:
        if "pTimer" in call:
            call["pTimer"] += 1_000_000
    return tape if tape.starts("KernelCh") else None


def equal_times(maker: TapeMaker) -> Tape | None:
    """Give every GPU timestamp the same value."""
    tape = maker.simulate([Step(group=maker.operations(3, sync=None), repeat=8)])
    timed = [call for call in tape.body if "pTimer" in call]
    for call in timed:
        call["pTimer"] = timed[0]["pTimer"]
    return tape if timed else None


def api_only(maker: TapeMaker) -> Tape | None:
    """Drop each Broadcast's Coll event with its descendants, and keep its API event."""
    tape = maker.simulate([*maker.operations(12, op="Broadcast"), *maker.operations(4)])
    silent = [call for call in tape.starts("Coll") if call["func"] == "Broadcast"]
    tape.drop(tape.with_descendants(silent))
    return tape if tape.starts("CollApi") else None


def sparse_channels(maker: TapeMaker) -> Tape | None:
    """Drop channel 1's KernelCh events, and give the channels scattered ids, up to the highest."""
    tape = maker.simulate(
        [*maker.operations(12, channels=4), Step(op="AllToAll", bytes=4096, repeat=4)]
    )
    tape.drop({call["handle"] for call in tape.starts("KernelCh") if call["channelId"] == 1})
    highest = MAX_CHANNELS - 1
    ids = [*sorted(maker.random.sample(range(highest), 3)), highest]
    for call in tape.starts("KernelCh", "ProxyOp"):
        call["channelId"] = ids[call["channelId"] % len(ids)]
    return tape if tape.starts("KernelCh", "ProxyOp") else None


def unknown_type(maker: TapeMaker) -> Tape | None:
    """Use uint8, a data type whose name NCCL gives to plugins as "Unknown"."""
    tape = maker.simulate(maker.operations(24, dtype="uint8"))
    return tape if tape.starts(*_TASK_TYPES, *_API_TYPES) else None


def reordered_group(maker: TapeMaker) -> Tape | None:
    """Reverse the API calls within each group, and leave the operations in their order."""
    tape = maker.simulate([Step(group=maker.operations(6, sync=None), repeat=4)])
    for group in tape.starts("GroupApi"):
        calls = [call for call in tape.starts(*_API_TYPES) if call["parent"] == group["handle"]]
        for call, swapped in zip(calls, [dict(call) for call in reversed(calls)], strict=True):
            stop = tape.body[tape.body.index(call) + 1]
            swapped["t"] = call["t"]
            call.clear()
            call.update(swapped)
            stop.update(handle=call["handle"], type=call["type"])
    return tape if tape.starts(*_TASK_TYPES) else None


def no_name(maker: TapeMaker) -> Tape:
    tape = maker.simulate()
    for call in tape.calls:
        for key in ("commName", "name"):
            if key in call:
                call[key] = None
    return tape


def graph_replays(maker: TapeMaker) -> Tape | None:
    """Move a graph's replays to CUDA's callback thread, and its capture into the opening."""
    graph = Step(graph=maker.operations(3, sync=None, comm="world"), repeat=3)
    tape = maker.simulate([graph, *maker.operations(2, repeat=20, bytes=1024, channels=1)], steps=3)
    world = tape.opening[0]["context"]  # Only the graph uses this communicator.

    def graph_events(*types: str) -> set[int]:
        return {call["handle"] for call in tape.starts(*types) if call["context"] == world}

    replayed = graph_events("Group", *_TASK_TYPES)
    captured = graph_events("GroupApi", "KernelLaunch", *_API_TYPES)
    for call in tape.body:
        if call["handle"] in replayed:
            call["thread"] = CALLBACK_THREAD
    # The capture comes once, however often the replays do.
    tape.opening += [call for call in tape.body if call["handle"] in captured]
    tape.drop(captured)
    return tape if tape.starts(*_TASK_TYPES) else None


def open_steps(maker: TapeMaker) -> Tape | None:
    """Leave every third receive step without a stop, and start every fifth one twice."""
    tape = maker.simulate()
    receives = {call["handle"] for call in tape.starts("ProxyOp") if not call["isSend"]}
    steps = [call for call in tape.starts("ProxyStep") if call["parent"] in receives]
    left_open = {call["handle"] for call in steps[::3]}
    tape.body = [
        call for call in tape.body if call["call"] != "stop" or call["handle"] not in left_open
    ]
    for call, handle in zip(steps[1::5], tape.new_handles(), strict=False):
        tape.body.insert(tape.body.index(call), call | {"handle": handle})
    return tape if steps else None


def no_finalize(maker: TapeMaker) -> Tape:
    """Hang the job in its second step, so that its events and communicators stay open."""
    absent = Fault(kind="hang", rank=0, from_step=1)
    tape = maker.simulate(maker.operations(12, sync=False, bytes=1 << 20), absent, steps=2)
    return Tape(tape.opening, body=[], closing=tape.body)


def abort(maker: TapeMaker) -> Tape:
    """Finalize the communicators of a hung job, while their events are still open."""
    tape = no_finalize(maker)
    last_ns = tape.calls[-1]["t"]
    tape.closing += [
        {"t": last_ns, "thread": CALLER_THREAD, "call": "finalize", "context": init["context"]}
        for init in tape.opening
    ]
    return tape


def foreign_proxy(maker: TapeMaker) -> Tape | None:
    """Make every other ProxyOp belong to another process, as it does under PXN."""
    tape = maker.simulate()
    foreign_ops = tape.starts("ProxyOp")[::2]
    foreign_events = tape.with_descendants(foreign_ops)
    foreign_context = _foreign_pointer(maker)
    for call in foreign_ops:
        call.update(pid=PID + 1, parent=_foreign_pointer(maker))
    for call in tape.starts("ProxyOp", "ProxyStep", "NetPlugin"):
        if call["handle"] in foreign_events:
            call["context"] = foreign_context
    return tape if foreign_ops else None


def skipped_start(maker: TapeMaker) -> Tape | None:
    """Drop the start of every fourth channel event, and send its other calls to an older one."""
    tape = maker.simulate(maker.operations(24, channels=1))
    channels = [call["handle"] for call in tape.starts("KernelCh")]
    older = {channels[index]: channels[index - 3] for index in range(4, len(channels), 4)}
    tape.body = [
        call for call in tape.body if call["call"] != "start" or call["handle"] not in older
    ]
    for call in tape.body:
        call["handle"] = older.get(call["handle"], call["handle"])
    return tape if older else None


def finalized_context(maker: TapeMaker) -> Tape | None:
    """Finalize the first communicator early, and give its context to the ProxyCtrl events."""
    tape = maker.simulate()
    parent = tape.opening[0]["context"]
    for call in tape.starts("ProxyCtrl"):
        call["context"] = parent
    finalize = tape.closing.pop(0)
    tape.opening.append(finalize | {"t": tape.opening[-1]["t"]})
    return tape if tape.starts("ProxyCtrl") else None


def copy_engine(maker: TapeMaker) -> Tape | None:
    """Append copy-engine collectives, call by call, because the simulator has none."""
    kinds = [kind for kind in ("CeSync", "CeBatch") if maker.wants(kind)]
    if maker.abi < _FIRST_ABI_WITH_COPY_ENGINE or not (kinds or maker.wants("CeColl")):
        return None
    tape = maker.simulate(maker.operations(4, op="AllReduce"))
    common = {key: tape.closing[-1][key] for key in ("t", "thread", "context")} | {"rank": RANK}
    fields = {"func": "AllGather", "count": 1024, "datatype": "ncclInt8", "root": 0}
    has_api = bool(tape.starts("CollApi"))
    handles = tape.new_handles()

    def start(kind: str, parent: int, **more: object) -> int:
        handle = next(handles)
        call = {"call": "start", "handle": handle, "type": kind, "parent": parent, **more}
        tape.body.append(common | call)
        return handle

    def stop(handle: int, kind: str) -> None:
        tape.body.append(common | {"call": "stop", "handle": handle, "type": kind})

    for seq in range(16):
        group = call = 0
        if has_api:
            group = start("GroupApi", 0, groupDepth=1)
            call = start("CollApi", group, **fields)
            stop(call, "CollApi")
        collective = start("CeColl", call, seqNumber=seq, syncStrategy="MC", **fields)
        for kind in kinds:
            stop(start(kind, collective), kind)
        stop(collective, "CeColl")
        if has_api:
            stop(group, "GroupApi")
    return tape


def idle_comms(maker: TapeMaker) -> Tape:
    """Add communicators that are made and destroyed, and raise no event."""
    tape = maker.simulate()
    init, finalize = tape.opening[0], tape.closing[0]
    for context in range(FIRST_FREE_CONTEXT, FIRST_FREE_CONTEXT + _N_IDLE_COMMS):
        idle = init | {"context": context}
        comm_id = maker.random.getrandbits(63)
        if "commId" in init:  # Older ABIs do not describe the communicator.
            idle.update(commId=comm_id, nRanks=1, nNodes=1, rank=0)
        tape.opening.append(idle)
        tape.closing.append(finalize | {"context": context})
    return tape


def reload(maker: TapeMaker) -> Tape:
    """Join two jobs. The player closes the plugin after the first, and opens it for the second."""
    first, second = maker.simulate(), maker.simulate()
    return Tape([*first.calls, *second.opening], body=[], closing=[*second.body, *second.closing])


def rccl_channels(maker: TapeMaker) -> Tape | None:
    """Imitate RCCL's high channel ids, its garbage in nChannels, and its slower timer."""
    tape = maker.simulate()
    for call in tape.body:
        if "channelId" in call:
            call["channelId"] = MAX_CHANNELS + 63 * (call["channelId"] % 4)  # Up to 253.
        if "nChannels" in call:
            call["nChannels"] = maker.random.choice([0, 1, 128, 255])
        if "pTimer" in call:
            call["pTimer"] = call["pTimer"] % 10**15 // 10  # RCCL's timer ticks at 100 MHz.
    return tape if tape.starts(*_TASK_TYPES) else None


def rccl_parents(maker: TapeMaker) -> Tape | None:
    """Give every third operation an invalid pointer as its parent."""
    tape = maker.simulate()
    for call in tape.starts(*_TASK_TYPES)[::3]:
        call["parent"] = _foreign_pointer(maker)
    return tape if tape.starts(*_TASK_TYPES) else None


NORMAL = Hazard("normal", "Ordinary work, with parents it did not ask for", normal)
HAZARDS = (
    Hazard("late-children", "Children come long after their parent stops", late_children),
    Hazard("early-children", "Children come and go before their parent stops", early_children),
    Hazard(
        "shifted-times", "A channel reports earlier work's times", shifted_times, _ABI_OF_NCCL_2_30
    ),
    Hazard("overrun", "Times repeat, and may end before they start", overrun),
    Hazard("equal-times", "Fused work shares its times, and may last 0 ns", equal_times),
    Hazard("api-only", "A call raises its API event and nothing else", api_only, _ABI_OF_NCCL_2_30),
    Hazard(
        "sparse-channels",
        "Fewer channels than nChannels, with ids to 63",
        sparse_channels,
        _ABI_OF_NCCL_2_30,
    ),
    Hazard("unknown-type", 'The data type is "Unknown"', unknown_type),
    Hazard("reordered-group", "A group runs in another order than its calls", reordered_group),
    Hazard("no-name", "The communicator's name is null", no_name),
    Hazard("graph-replays", "Replays come under a long-stopped parent", graph_replays),
    Hazard("open-steps", "Receive steps start twice, or never stop", open_steps),
    Hazard("abort", "A communicator is finalized with events open", abort),
    Hazard("no-finalize", "The process exits with everything open", no_finalize),
    Hazard("pxn", "Another process's context and parent", foreign_proxy),
    Hazard(
        "skipped-start",
        "A channel that has stopped is stopped again",
        skipped_start,
        _ABI_OF_NCCL_2_30,
    ),
    Hazard("finalized-context", "ProxyCtrl uses a context after its finalize", finalized_context),
    Hazard("copy-engine", "Copy-engine collectives, which have no channels", copy_engine),
    Hazard("idle-comms", "Communicators of one rank, which raise nothing", idle_comms),
    Hazard("reload", "The library is closed and opened again", reload),
    Hazard("rccl-channels", "RCCL: channel ids above 63, garbage nChannels", rccl_channels),
    Hazard("rccl-parents", "RCCL: garbage for an operation's parent", rccl_parents),
)
