"""Orders the passes of each pipeline stage, and the messages between the stages.

A *pass* takes one micro-batch forward or backward through one chunk of layers. The schedule fixes
the order of a stage's passes. The messages are then placed by playing the pipeline in ideal time,
in which a forward pass takes one tick, a backward pass two, and a message none. Both ends of a
message exchange it in the same tick. All stages therefore agree on the order of the exchanges, and
the pipeline cannot deadlock, whatever the real times are.
"""

from collections import deque
from dataclasses import dataclass, field

from nccl_sim.workload.definition import PipelineSchedule

_TICKS_FORWARD, _TICKS_BACKWARD = 1, 2


@dataclass(frozen=True)
class Pass:
    is_forward: bool
    micro_batch: int
    chunk: int  # Counted through the whole model. It is on stage `chunk % n_stages`.


@dataclass(frozen=True)
class Exchange:
    """One NCCL group, in which a stage sends to some stages and receives from some."""

    send_to: tuple[int, ...]
    receive_from: tuple[int, ...]


@dataclass(frozen=True)
class WaitForExchanges:
    """Makes the next pass wait for all earlier exchanges, if they run beside the passes."""


Event = Pass | Exchange | WaitForExchanges


def order_passes(
    schedule: PipelineSchedule, stage: int, n_stages: int, n_chunks: int, n_micro_batches: int
) -> list[Pass]:
    """List one stage's passes: some forward to warm up, then one of each in turn, then the rest.

    GPipe runs all its forward passes as the warm-up.
    """
    own_chunks = range(stage, n_chunks, n_stages)
    # A round of micro-batches goes through all of a stage's chunks before the next round starts.
    rounds = [
        range(first, min(first + n_stages, n_micro_batches))
        for first in range(0, n_micro_batches, n_stages)
    ]
    forward = [Pass(True, each, chunk) for one in rounds for chunk in own_chunks for each in one]
    backward = [
        Pass(False, each, chunk) for one in rounds for chunk in reversed(own_chunks) for each in one
    ]
    n_later_stages = n_stages - 1 - stage
    if schedule is PipelineSchedule.GPIPE:
        n_warm_up = len(forward)
    elif len(own_chunks) > 1:
        n_warm_up = 2 * n_later_stages + (len(own_chunks) - 1) * n_stages
    else:
        n_warm_up = n_later_stages
    steady = [each for pair in zip(forward[n_warm_up:], backward, strict=False) for each in pair]
    return [*forward[:n_warm_up], *steady, *backward[len(steady) // 2 :]]


@dataclass
class _Stage:
    """The state of one stage while the ideal pipeline is played."""

    waiting: deque[Pass]  # The passes that it has not started yet.
    events: list[Event] = field(default_factory=list)
    running: Pass | None = None
    end_tick: int = 0
    unsent: Pass | None = None  # The pass on another stage that needs this stage's last output.
    has_waited: bool = False  # It has waited for the input of its next pass already.


class _IdealPipeline:
    """Plays all stages in ideal time, and notes what each one does.

    With `overlaps`, messages travel while passes run. Otherwise a stage stops until its message has
    been exchanged.
    """

    def __init__(self, passes: list[list[Pass]], n_chunks: int, overlaps: bool) -> None:
        self.stages = [_Stage(deque(own)) for own in passes]
        self._n_chunks, self._overlaps = n_chunks, overlaps
        self._delivered: set[Pass] = set()  # The passes whose input has arrived.

    def _needs_message(self, chunk_pass: Pass) -> bool:
        """Tell whether a pass gets its input from another chunk."""
        return chunk_pass.chunk != (0 if chunk_pass.is_forward else self._n_chunks - 1)

    def _wait_for_input(self, stage: _Stage) -> None:
        """Add one wait for the next pass's input once it is sent, if exchanges overlap compute."""
        if self._overlaps and not stage.has_waited and stage.waiting[0] in self._delivered:
            stage.events.append(WaitForExchanges())
            stage.has_waited = True

    def _end_pass(self, stage: _Stage, ended: Pass) -> None:
        stage.running = None
        chunk = ended.chunk + (1 if ended.is_forward else -1)
        if 0 <= chunk < self._n_chunks:
            stage.unsent = Pass(ended.is_forward, ended.micro_batch, chunk)
        if stage.waiting:
            # Waiting before the send lets that send overlap the next pass.
            self._wait_for_input(stage)

    def _exchange(self) -> None:
        """Deliver each message whose receiver is ready for it."""
        send_to: dict[int, int] = {}
        receive_from: dict[int, list[int]] = {}
        for sender, stage in enumerate(self.stages):
            if stage.unsent is None:
                continue
            receiver = stage.unsent.chunk % len(self.stages)
            other = self.stages[receiver]
            if self._overlaps or (other.running is None and other.waiting[0] == stage.unsent):
                self._delivered.add(stage.unsent)
                stage.unsent = None
                send_to[sender] = receiver
                receive_from.setdefault(receiver, []).append(sender)
        for index in send_to.keys() | receive_from.keys():
            sends = (send_to[index],) if index in send_to else ()
            self.stages[index].events.append(Exchange(sends, tuple(receive_from.get(index, ()))))

    def _start_pass(self, stage: _Stage, tick: int) -> None:
        if self._needs_message(stage.waiting[0]) and stage.waiting[0] not in self._delivered:
            return
        self._wait_for_input(stage)
        stage.running, stage.has_waited = stage.waiting.popleft(), False
        stage.events.append(stage.running)
        stage.end_tick = tick + (_TICKS_FORWARD if stage.running.is_forward else _TICKS_BACKWARD)

    def play(self) -> None:
        """Fill in each stage's `events`, by jumping from one end of a pass to the next."""
        tick: int | None = 0
        while tick is not None:
            for stage in self.stages:
                if stage.running and stage.end_tick == tick:
                    self._end_pass(stage, stage.running)
            self._exchange()
            for stage in self.stages:
                if stage.waiting and stage.running is None and stage.unsent is None:
                    self._start_pass(stage, tick)
            tick = min((stage.end_tick for stage in self.stages if stage.running), default=None)
        assert not any(stage.waiting or stage.unsent for stage in self.stages)


def plan_pipeline(
    schedule: PipelineSchedule, n_stages: int, n_chunks: int, n_micro_batches: int
) -> list[list[Event]]:
    """Return what each stage does in one step.

    As in Megatron-LM, a stage with several chunks exchanges its messages beside its passes, and a
    stage with one chunk stops for them.
    """
    passes = [
        order_passes(schedule, stage, n_stages, n_chunks, n_micro_batches)
        for stage in range(n_stages)
    ]
    pipeline = _IdealPipeline(passes, n_chunks, overlaps=n_chunks > n_stages)
    pipeline.play()
    return [stage.events for stage in pipeline.stages]
