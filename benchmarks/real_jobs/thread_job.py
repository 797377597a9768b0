"""Runs one job with a thread for each rank, all on GPU 0. record.py starts it.

    python thread_job.py JOB N_STEPS TIMING_FILE LIBNCCL

The ranks really run at the same time, since a spin kernel of one thread stands in for compute.
"""

import ctypes
import gc
import json
import os
import random
import sys
import threading
import time
import traceback
from ctypes import byref, c_size_t, c_void_p
from itertools import pairwise
from pathlib import Path

import cupy
import numpy as np
import thread_models
from jobs import JOBS

BUFFER_BYTES = 32 << 20
FLOAT32, FLOAT32_BYTES, SUM = 7, 4, 0
# Real kernels never take exactly the same time twice.
COMPUTE_JITTER = 0.003
SPIN_SOURCE = r"""
extern "C" __global__ void spin(unsigned long long ns) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (now - start < ns);
}
"""


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


class Nccl:
    """The NCCL library, with failures raised as exceptions."""

    def __init__(self, path):
        self._library = ctypes.CDLL(path)
        self._library_holding_gil = ctypes.PyDLL(path)

    def call(self, name, *arguments):
        # These never block here, and handing the GIL to another rank takes longer than they do.
        is_quick = name in ("GroupStart", "Send", "Recv")
        library = self._library_holding_gil if is_quick else self._library
        if status := getattr(library, f"nccl{name}")(*arguments):
            raise RuntimeError(f"nccl{name} failed with status {status}")


class Communicator:
    """One rank's side of a communicator. Sizes are those of the whole, unsharded buffer."""

    def __init__(self, owner, handle, rank, size):
        self.owner, self.handle, self.rank, self.size = owner, handle, rank, size
        self.nccl = owner.nccl

    def split(self, color, rank, size):
        """Return a smaller communicator. One with a single rank does nothing."""
        if size == self.size:
            return self
        handle = c_void_p()
        if size > 1:
            self.nccl.call("CommSplit", self.handle, color, rank, byref(handle), None)
        return Communicator(self.owner, handle, rank, size)

    def _enqueue(self, name, buffers, n_bytes, extra, stream=None):
        if self.size > 1:
            pointers = [c_void_p(buffer.data.ptr) for buffer in buffers]
            count = c_size_t(n_bytes // FLOAT32_BYTES)
            stream_handle = c_void_p((stream or self.owner.stream).ptr)
            self.nccl.call(name, *pointers, count, FLOAT32, *extra, self.handle, stream_handle)

    def all_reduce(self, n_bytes, stream=None):
        self._enqueue("AllReduce", self.owner.buffers, n_bytes, [SUM], stream)

    def all_gather(self, n_bytes, stream=None):
        self._enqueue("AllGather", self.owner.buffers, n_bytes // self.size, [], stream)

    def reduce_scatter(self, n_bytes, stream=None):
        self._enqueue("ReduceScatter", self.owner.buffers, n_bytes // self.size, [SUM], stream)

    def broadcast(self, n_bytes, root=0):
        self._enqueue("Broadcast", self.owner.buffers, n_bytes, [root])

    def send_recv(self, bytes_to: dict[int, int], bytes_from: dict[int, int]):
        """Send to some peers and receive from some, in one group."""
        if not bytes_to and not bytes_from:
            return
        source, target = self.owner.buffers
        self.nccl.call("GroupStart")
        for peer, n_bytes in bytes_to.items():
            self._enqueue("Send", [source], n_bytes, [peer])
        for peer, n_bytes in bytes_from.items():
            self._enqueue("Recv", [target], n_bytes, [peer])
        self.nccl.call("GroupEnd")


class Rank:
    """One rank's streams, buffers and communicators."""

    def __init__(self, number, job, nccl, spin, barrier):
        self.number, self.workload, self.fault = number, job.workload, job.fault
        self.nccl, self.spin, self.barrier = nccl, spin, barrier
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.side_stream = cupy.cuda.Stream(non_blocking=True)
        self.buffers = [cupy.zeros(BUFFER_BYTES, cupy.uint8) for _ in range(2)]
        self.jitter = random.Random(number)
        self.compute_factor = 1.0
        self.step_boundaries = []

    def compute(self, ms):
        factor = self.compute_factor * self.jitter.gauss(1, COMPUTE_JITTER)
        ns = np.uint64(ms * 1e6 * self.workload.compute_scale * factor)
        self.spin((1,), (1,), (ns,))

    def wait_for_all(self):
        self.stream.synchronize()
        self.barrier.wait()

    def connect(self, unique_id):
        """Make the communicators and use each once.

        NCCL allocates memory on first use, which can deadlock with another thread's kernel.
        """
        shape, handle = self.workload, c_void_p()
        self.nccl.call("CommInitRank", byref(handle), shape.n_ranks, unique_id, self.number)
        self.world = Communicator(self, handle, self.number, shape.n_ranks)
        self.tp = self._split_dimension(1, shape.tp)
        self.dp = self._split_dimension(shape.tp, shape.dp)
        self.pp = self._split_dimension(shape.tp * shape.dp, shape.pp)
        for comm in self.communicators():
            self.wait_for_all()
            comm.all_reduce(thread_models.MB)
        self.wait_for_all()
        if shape.model == "mixture_of_experts":
            comm, peers = self.world, range(shape.n_ranks)
        else:
            comm = self.pp
            peers = [peer for peer in range(comm.size) if abs(peer - comm.rank) == 1]
        sizes = dict.fromkeys(peers, thread_models.MB)
        comm.send_recv(sizes, sizes)
        self.wait_for_all()

    def _split_dimension(self, stride, size):
        index = self.number // stride % size
        return self.world.split(self.number - index * stride, index, size)

    def communicators(self):
        distinct = dict.fromkeys([self.tp, self.dp, self.pp, self.world])
        return [comm for comm in distinct if comm.size > 1]

    def run(self, unique_id, n_steps):
        self.stream.use()
        enqueue_step = getattr(thread_models, self.workload.model)
        self.step_boundaries = [cupy.cuda.Event() for _ in range(n_steps + 1)]
        self.connect(unique_id)
        self.step_boundaries[0].record(self.stream)
        for step in range(n_steps):
            if delay_ms := self.fault.host_delay_ms(self.number, step):
                time.sleep(delay_ms / 1000)
            self.compute_factor = self.fault.compute_factor(self.number, step)
            enqueue_step(self, step)
            self.step_boundaries[step + 1].record(self.stream)
            if (step + 1) % self.workload.sync_every == 0:
                self.stream.synchronize()
        self.wait_for_all()
        for comm in self.communicators():
            self.nccl.call("CommDestroy", comm.handle)

    def step_times_ns(self):
        pairs = pairwise(self.step_boundaries)
        return [round(cupy.cuda.get_elapsed_time(*pair) * 1e6) for pair in pairs]


def exit_on_error(failure):
    """End the process, since the other ranks would wait for the failed one for ever."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main(name, n_steps, timing_file, library):
    job, nccl = JOBS[name], Nccl(library)
    threading.excepthook = exit_on_error
    gc.disable()  # A collection would be a pause that nobody injected.
    spin = cupy.RawKernel(SPIN_SOURCE, "spin")
    spin((1,), (1,), (np.uint64(1),))
    barrier = threading.Barrier(job.workload.n_ranks)
    ranks = [Rank(number, job, nccl, spin, barrier) for number in range(barrier.parties)]
    cupy.cuda.Device().synchronize()
    unique_id = UniqueId()
    nccl.call("GetUniqueId", byref(unique_id))
    threads = [threading.Thread(target=rank.run, args=(unique_id, int(n_steps))) for rank in ranks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    Path(timing_file).write_text(json.dumps(ranks[0].step_times_ns()))


if __name__ == "__main__":
    main(*sys.argv[1:])
