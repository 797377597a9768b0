"""Works out the memory that a rank needs. All of it is allocated before the first step."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nccl_base.errors import Error
from nccl_base.units import counted, format_bytes
from nccl_sim.live.actions import Action
from nccl_sim.live.patterns import max_shift_bytes
from nccl_sim.live.ring import aligned


@dataclass(frozen=True)
class MemoryNeeds:
    """Holds the sizes of one rank's buffers."""

    input_bytes: Counter[int]  # By data type.
    output_bytes: Counter[int]  # By stream.
    # By stream. The inbox, for received messages, and the outbox each have this size.
    box_bytes: Counter[int]

    @property
    def total_bytes(self) -> int:
        return self.input_bytes.total() + self.output_bytes.total() + 2 * self.box_bytes.total()


def memory_needs(actions: Iterable[Action]) -> MemoryNeeds:
    """Return buffer sizes that are large enough for each of these actions."""
    inputs, outputs, boxes = Counter[int](), Counter[int](), Counter[int]()
    for action in actions:
        for stage in action.stages:
            # A stage is the calls of a kernel that run at the same time. Every stream with a stage
            # needs buffers, even if no data moves.
            outputs.setdefault(action.stream, 1)
            boxes.setdefault(action.stream, 1)
            # A call on which the ranks disagree hangs before it moves any data.
            if stage.calls[0].is_mismatched:
                continue
            outputs[action.stream] = max(outputs[action.stream], stage.output_offsets[-1])
            boxes[action.stream] = max(boxes[action.stream], stage.box_bytes)
            for call in stage.calls:
                # Each call starts to read the input at an offset of its own, so leave room for
                # that.
                n_bytes = aligned(call.rank_op.input_bytes) + max_shift_bytes(call.data_dtype)
                inputs[call.data_dtype] = max(inputs[call.data_dtype], n_bytes)
    return MemoryNeeds(inputs, outputs, boxes)


def check_free_memory(needed_bytes: list[int]) -> None:
    """Raise an Error if this host's ranks do not fit. The list has each rank's need.

    Linux does not refuse an allocation that is too large, but kills the process later.
    """
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    free_bytes = int(fields.get("MemAvailable:", fields["MemFree:"])) * 1024  # It is in KiB.
    if sum(needed_bytes) > free_bytes:
        raise Error(
            f"this host's {counted(len(needed_bytes), 'rank')} would need "
            f"{format_bytes(sum(needed_bytes))} of memory, and {format_bytes(free_bytes)} is free. "
            "Use smaller operations, or fewer ranks on a host."
        )
