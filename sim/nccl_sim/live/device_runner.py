"""Holds a rank's memory on its device, and launches the ring step kernel there.

That kernel runs a *script*: a list of instructions for each channel. An instruction copies or adds
some data, or writes to a *counter ring*. Those are the ring buffers of work numbers and timestamps
through which a device tells the host that work has started or ended.
"""

import random
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from itertools import accumulate, chain

import numpy as np

from nccl_sim import _host
from nccl_sim.devices import Buffer, Task
from nccl_sim.devices.arguments import Memory, Shared
from nccl_sim.devices.device import Device
from nccl_sim.devices.results import Event
from nccl_sim.live import dtypes
from nccl_sim.live.loop import Coroutine, Loop
from nccl_sim.live.memory import MemoryNeeds
from nccl_sim.live.patterns import Patterns
from nccl_sim.live.ring_step import NO_OFFSET, ONE_ITEM_RING_STEP, RING_STEP, Instruction, RingKind
from nccl_sim.live.timers import Timer, find_timer
from nccl_sim.model.cost import Array

# The number of work items in a channel's group. A CPU runs a group's items one after another, so a
# single item is fastest there.
_CUDA_GROUP_SIZE = 1024
_OPENCL_GPU_GROUP_SIZE = 256
_CPU_GROUP_SIZE = 1

Script = Mapping[int, list[Instruction]]  # The instructions of each channel.
_EMPTY_SCRIPT: Script = {0: [Instruction()]}


@dataclass(frozen=True)
class Workspace:
    """The buffers of one stream.

    Messages are received into the inbox and sent from the outbox, much as NCCL's proxy uses its
    buffers in host memory.
    """

    inbox: Memory
    outbox: Memory
    output: Buffer


def _prefaulted_buffer(n_bytes: int) -> Buffer:
    """Allocate a buffer and write to all of it, so that no operation pays for its page faults."""
    return Buffer(np.full(max(n_bytes, 1), 0, np.uint8))


def _group_size(device: Device) -> int:
    if not device.is_gpu:
        return _CPU_GROUP_SIZE
    return _CUDA_GROUP_SIZE if device.kind == "cuda" else _OPENCL_GPU_GROUP_SIZE


def _used_box_bytes(script: Script) -> tuple[int, int]:
    """Return how much of the inbox a script reads, and how much of the outbox it writes."""
    inbox_bytes = outbox_bytes = 0
    for instruction in chain(*script.values()):
        if instruction.inbox_offset != NO_OFFSET:
            inbox_bytes = max(inbox_bytes, instruction.inbox_offset + instruction.n_bytes)
        if instruction.outbox_offset != NO_OFFSET:
            outbox_bytes = max(outbox_bytes, instruction.outbox_offset + instruction.n_bytes)
    return inbox_bytes, outbox_bytes


class DeviceRunner:
    """Runs scripts on one rank's device.

    If the device has a timer, its kernels write the counter rings. Otherwise the host writes them
    after each kernel, with the times of the device's profiling events.
    """

    def __init__(
        self, device: Device, needs: MemoryNeeds, patterns: Patterns, world_rank: int, loop: Loop
    ) -> None:
        self.device = device
        self.timer = find_timer(device)
        self._loop = loop
        self._group_size = _group_size(device)
        self._random = random.Random(world_rank)
        self._eight_bit_sums = Buffer(dtypes.eight_bit_sums())
        self._no_rings = _prefaulted_buffer(1)  # A placeholder for a kernel that writes no ring.

        # One buffer holds the inputs of all data types, each at its own offset.
        *offsets, n_input_bytes = accumulate(needs.input_bytes.values(), initial=0)
        self.input_offset = dict(zip(needs.input_bytes, offsets, strict=True))
        self._input = _prefaulted_buffer(n_input_bytes)
        for dtype, offset in self.input_offset.items():
            end = offset + needs.input_bytes[dtype]
            patterns.fill(self._input.array[offset:end], dtype, world_rank)

        self.workspaces = {
            stream: Workspace(
                inbox=self._new_box(box_bytes),
                outbox=self._new_box(box_bytes),
                output=_prefaulted_buffer(needs.output_bytes[stream]),
            )
            for stream, box_bytes in needs.box_bytes.items()
        }
        # Compile the kernel and upload the buffers now, before anything is timed.
        for workspace in self.workspaces.values():
            self._task(_EMPTY_SCRIPT, workspace, self._no_rings).run(device, profile=True).wait()

    def _new_box(self, n_bytes: int) -> Memory:
        """Allocate an inbox or an outbox, in memory that the device shares if that is possible."""
        if "atomics" in self.device.features:
            return self.device.shared(n_bytes, np.uint8)
        return _prefaulted_buffer(n_bytes)

    def new_rings(self) -> Memory:
        """Allocate a communicator's counter rings, where whoever writes them can reach them."""
        if self.timer:
            return self.device.shared(_host.RINGS_SHAPE, np.uint64)
        return Buffer(np.zeros(_host.RINGS_SHAPE, np.uint64))

    def _script_table(self, script: Script) -> Array:
        """Pad the channels' instructions to one length, and stack them in a random order."""
        # A CPU runs the groups in order, so in a fixed order the last channel would look slow.
        channels = self._random.sample(list(script.values()), len(script))
        length = max(map(len, channels))
        padded = [each + [Instruction()] * (length - len(each)) for each in channels]
        table = np.array(padded, np.int64)
        if not self.timer:
            # The kernel then writes no ring, and `run` does it instead.
            table[..., Instruction._fields.index("work")] = 0
        return table

    def _task(
        self, script: Script, workspace: Workspace, rings: Memory, read_output_bytes: int = 0
    ) -> Task:
        """Make the task that runs a script, and reads back `read_output_bytes` of the output."""
        table = self._script_table(script)
        n_channels, n_instructions, _ = table.shape
        read_back = [workspace.output.array[:read_output_bytes]] if read_output_bytes else []
        inbox: Memory | Array = workspace.inbox
        if not isinstance(inbox, Shared):
            # A plain array is uploaded on every run, which brings the new messages to the device.
            inbox_bytes, outbox_bytes = _used_box_bytes(script)
            inbox = workspace.inbox.array[:inbox_bytes]
            if outbox_bytes:
                read_back.append(workspace.outbox.array[:outbox_bytes])
        arguments = [
            table,
            np.int64(n_instructions),
            inbox,
            self._input,
            workspace.output,
            workspace.outbox,
            self._eight_bit_sums,
            rings if self.timer else self._no_rings,
            *map(np.uint64, astuple(self.timer or Timer())),
        ]
        return Task(
            RING_STEP if self._group_size > 1 else ONE_ITEM_RING_STEP,
            arguments,
            n_channels * self._group_size,
            local_size=self._group_size,
            read_back=read_back,
        )

    def run(self, script: Script, workspace: Workspace, rings: Memory) -> Coroutine[Event]:
        """Run a script as one kernel, and return the device's profiling event for that kernel."""
        running = self._task(script, workspace, rings).run(self.device, profile=True)
        finished = yield from self._loop.wait_for_task(running)
        kernel, *_ = finished.parts[0].events or ()
        if not self.timer:
            for instruction in chain(*script.values()):
                if instruction.work:
                    is_start = instruction.ring_kind is RingKind.STARTED
                    time_ns = kernel.start_ns if is_start else kernel.end_ns
                    _host.write_ring(rings.array, instruction.ring, instruction.work, time_ns)
        return kernel

    def read_output(self, workspace: Workspace, n_bytes: int) -> Coroutine[Array]:
        """Copy the start of a stream's output to the host, and return it."""
        if self.device.kind != "cpu":
            task = self._task(_EMPTY_SCRIPT, workspace, self._no_rings, n_bytes)
            yield from self._loop.wait_for_task(task.run(self.device))
        return workspace.output.array[:n_bytes]
