"""Defines the kernel of a live run, for each kind of device.

The kernel interprets a script, which is a list of instructions for each channel. This file has the
NumPy version, and ring_step.cl has the one for CUDA and OpenCL.

An instruction copies or adds data among four buffers: the call's input and output, the *inbox* of
received messages, and the *outbox* of messages to send. Or it writes to a *counter ring*, which is
a ring buffer through which the device tells the host that work has started or ended.
"""

from dataclasses import replace
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from nccl_sim import _host
from nccl_sim.devices import Kernel
from nccl_sim.devices.cpu import timer_ns
from nccl_sim.live import dtypes
from nccl_sim.model.cost import Array

NO_OFFSET = -1
# The number of fractional bits in a timer's nanoseconds per tick. ring_step.cl has the same.
SCALE_BITS = 24


class RingKind(IntEnum):
    """Each channel has two counter rings: one for the starts of its work, and one for the ends."""

    STARTED = 0
    COMPLETED = 1


def ring_index(channel: int, kind: RingKind) -> int:
    return channel * len(RingKind) + kind


class Instruction(NamedTuple):
    """Moves some data, writes to a counter ring, or does nothing. Offsets are in bytes.

    The fields are in the order that ring_step.cl expects.
    """

    n_bytes: int = 0
    dtype: int = 0
    inbox_offset: int = NO_OFFSET
    input_offset: int = NO_OFFSET
    output_offset: int = NO_OFFSET
    outbox_offset: int = NO_OFFSET
    ring: int = 0
    work: int = 0  # The work counter to write to that ring, with the time. 0 writes nothing.

    @property
    def ring_kind(self) -> RingKind:
        return RingKind(self.ring % len(RingKind))


def _move(
    instruction: Instruction, inbox: Array, input: Array, output: Array, outbox: Array
) -> None:
    """Copy one source, or add two, into each destination that the instruction names."""

    def views(*places: tuple[Array, int]) -> list[Array]:
        size = instruction.n_bytes
        return [array[offset : offset + size] for array, offset in places if offset != NO_OFFSET]

    sources = views((inbox, instruction.inbox_offset), (input, instruction.input_offset))
    first, *others = views((output, instruction.output_offset), (outbox, instruction.outbox_offset))
    if len(sources) == 2:
        dtypes.add(instruction.dtype, sources[0], sources[1], first)
    else:
        first[:] = sources[0]
    for other in others:
        other[:] = first


def _on_cpu(where: tuple[slice], script: Array, _n_instructions: int, *arrays: Array) -> None:
    """Run the instructions of the channels that `where` selects. The rest is as in ring_step.cl."""
    inbox, input, output, outbox, _sums, rings, *_timer = arrays
    for row in script[where].reshape(-1, len(Instruction._fields)).tolist():
        instruction = Instruction(*row)
        if instruction.n_bytes:
            _move(instruction, inbox, input, output, outbox)
        if instruction.work:
            _host.write_ring(rings, instruction.ring, instruction.work, timer_ns())


_SOURCE = Path(__file__).with_suffix(".cl").read_text()
RING_STEP = Kernel("ring_step", cpu=_on_cpu, cuda=_SOURCE, opencl=_SOURCE)
# For an OpenCL CPU, where each channel's group has a single work item.
ONE_ITEM_RING_STEP = replace(RING_STEP, opencl_options="-DONE_ITEM")
# A second kernel in ring_step.cl, which only stores the device's current ticks. timers.py uses it
# to calibrate OpenCL's timer. CUDA and the CPU need no calibration, since they count nanoseconds.
READ_TIMER = replace(ONE_ITEM_RING_STEP, name="read_timer", cpu=None, cuda=None)
