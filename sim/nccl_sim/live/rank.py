"""Runs one rank of a live job: a host makes the calls in order, and streams carry them out.

An *action* is one kernel, with the host's and the GPU's time before it. A *member* is this rank in
one communicator. The *poller* is the thread that reports the kernels' starts and ends to the
plugin.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from nccl_sim import _host
from nccl_sim.engine.program import ActionFlag
from nccl_sim.live.actions import Action
from nccl_sim.live.loop import Coroutine, sleep, wait_until
from nccl_sim.live.member import Member
from nccl_sim.live.operation import Operation, RankState

# The plugin is given made-up addresses for CUDA streams.
_FIRST_STREAM_ADDRESS = 0x5000_0000
_STREAM_SPACING = 0x1000


@dataclass(eq=False)
class _IssuedAction:
    """An action that the host has handed to a stream."""

    action: Action
    step: int
    after: list["_IssuedAction"]
    calls: list[_host.LiveCall] = field(default_factory=list)
    is_enqueued: bool = False
    has_ended: bool = False


class Rank:
    def __init__(
        self, state: RankState, members: Mapping[int, Member], poller: _host.Poller, run_ahead: int
    ) -> None:
        self._state = state
        self._members = members
        self._poller = poller
        self._run_ahead = run_ahead  # The steps by which the host may lead the device.
        self._streams: dict[int, deque[_IssuedAction]] = {}
        # Each captured call's API event, by the call's `graph` number.
        self._capture_handles: dict[int, int] = {}
        self._n_issued_steps = 0
        self.n_ops = 0
        self.is_finished = False

    @property
    def n_steps(self) -> int:
        """Return the number of steps that have ended, on the host and on the device."""
        oldest = [queue[0].step for queue in self._streams.values() if queue]
        return min([self._n_issued_steps, *oldest])

    def run_host(self, steps: Iterable[list[Action]]) -> Coroutine[None]:
        """Issue each step's actions in order, and then wait for the streams to finish them."""
        for step, actions in enumerate(steps):
            yield from wait_until(lambda: self.n_steps >= self._n_issued_steps - self._run_ahead)
            issued: list[_IssuedAction] = []
            for action in actions:
                if action.syncs:
                    yield from wait_until(self._is_idle)
                yield from sleep(action.host_ns)
                after = [issued[index] for index in action.after]
                issued.append(_IssuedAction(action, step, after))
                self._issue(issued[-1])
            self._n_issued_steps += 1
        yield from wait_until(self._is_idle)
        self.is_finished = True

    def _is_idle(self) -> bool:
        return not any(self._streams.values())

    def _issue(self, issued: _IssuedAction) -> None:
        """Make an action's NCCL calls, and put it on its stream unless a graph is capturing it."""
        action = issued.action
        if action.stages:
            self._call_nccl(issued, self._members[action.member])
        if not action.flags & ActionFlag.CAPTURE:
            if action.stream not in self._streams:
                self._streams[action.stream] = deque()
                self._state.loop.start(self._run_stream(self._streams[action.stream]))
            self._streams[action.stream].append(issued)

    def _call_nccl(self, issued: _IssuedAction, member: Member) -> None:
        """Raise the events of an action's NCCL calls.

        Usually NCCL enqueues a kernel during the call. A graph's replay is enqueued only when its
        stream reaches it, and so is any later call on the same communicator.
        """
        action, calls = issued.action, issued.action.calls
        if action.flags & ActionFlag.REPLAY:
            issued.calls = [
                call.for_plugin(self._capture_handles.get(call.graph, 0)) for call in calls
            ]
            member.n_deferred += 1
            return
        is_capture = bool(action.flags & ActionFlag.CAPTURE)
        enqueues = not is_capture and member.n_deferred == 0
        issued.calls = member.events.call(
            [call.for_plugin() for call in calls],
            _FIRST_STREAM_ADDRESS + action.stream * _STREAM_SPACING,
            bool(action.flags & ActionFlag.GROUPED),
            is_capture,
            enqueues,
        )
        if is_capture:
            for call, captured in zip(calls, issued.calls, strict=True):
                self._capture_handles[call.graph] = captured.api_handle
        elif enqueues:
            self._note_enqueued(issued)
        else:
            member.n_deferred += 1

    def _note_enqueued(self, issued: _IssuedAction) -> None:
        issued.is_enqueued = True
        self.n_ops += len(issued.calls)
        self._poller.wake()

    def _run_stream(self, queue: deque[_IssuedAction]) -> Coroutine[None]:
        """Carry out a stream's actions in order, as they are issued. This never ends."""

        def may_start() -> bool:
            if not queue or self.n_steps < queue[0].step:
                return False
            return all(earlier.has_ended for earlier in queue[0].after)

        while True:
            yield from wait_until(may_start)
            issued = queue[0]
            yield from sleep(issued.action.gpu_ns)
            if issued.action.stages:
                yield from self._run_kernel(issued, self._members[issued.action.member])
            issued.has_ended = True
            issued.after = []  # Otherwise each action would keep all earlier ones in memory.
            queue.popleft()

    def _run_kernel(self, issued: _IssuedAction, member: Member) -> Coroutine[None]:
        """Run an NCCL kernel's stages in order. If its enqueueing was put off, do that first."""
        action = issued.action
        if not issued.is_enqueued:
            is_replay = bool(action.flags & ActionFlag.REPLAY)
            issued.calls = member.events.enqueue(issued.calls, is_replay)
            member.n_deferred -= 1
            self._note_enqueued(issued)
        workspace = self._state.runner.workspaces[action.stream]
        calls = iter(issued.calls)
        for stage in action.stages:
            enqueued = [next(calls) for _ in stage.calls]
            yield from Operation(self._state, member, workspace, stage, enqueued, issued.step).run()
