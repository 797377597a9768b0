"""Runs sequences of calls on real NCCL, with a process for each rank, all on GPU 0.

    python real_nccl_job.py LIBNCCL N_RANKS SECONDS < sequences.json

Each sequence gets a new communicator, and destroys it. `call_sequences.py` describes the input.
A rank that spends more than SECONDS in one stage prints that stage, and the job exits with 1.
"""

import ctypes
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import time
from ctypes import byref, c_size_t, c_void_p

BUFFER_BYTES = 64 << 20
INT8, SUM = 0, 0
NON_BLOCKING, RELAXED_CAPTURE = 1, 2
STAGES = ("init", "the calls", "ncclCommDestroy")
SETTINGS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
}


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


class Checked:
    """A C library whose functions return 0 for success."""

    def __init__(self, path):
        self._library = ctypes.CDLL(path)

    def __getattr__(self, name):
        def call(*arguments):
            if status := getattr(self._library, name)(*arguments):
                raise RuntimeError(f"{name} failed with status {status}")

        return call


def made_by(function, *arguments):
    """Return the handle that a function writes to its first argument."""
    handle = c_void_p()
    function(byref(handle), *arguments)
    return handle


class Rank:
    def __init__(self, library, rank, n_ranks):
        self.rank, self.n_ranks = rank, n_ranks
        self.cuda, self.nccl = Checked("libcuda.so.1"), Checked(library)
        self.cuda.cuInit(0)
        self.cuda.cuCtxSetCurrent(made_by(self.cuda.cuDevicePrimaryCtxRetain, 0))
        self.stream = made_by(self.cuda.cuStreamCreate, NON_BLOCKING)
        self.source = made_by(self.cuda.cuMemAlloc_v2, c_size_t(BUFFER_BYTES))
        self.target = made_by(self.cuda.cuMemAlloc_v2, c_size_t(BUFFER_BYTES))
        self.comm = None

    def exchange(self, to, sent_bytes, source, received_bytes):
        place = self.comm, self.stream
        self.nccl.ncclSend(self.source, c_size_t(sent_bytes), INT8, to, *place)
        self.nccl.ncclRecv(self.target, c_size_t(received_bytes), INT8, source, *place)

    def call(self, op, n_bytes, argument=0):
        if op == "AllToAll":
            # With an argument, the last rank gets and sends that size in place of the usual one.
            last = self.n_ranks - 1
            for peer in range(self.n_ranks):
                size = argument if argument and last in (peer, self.rank) else n_bytes
                self.exchange(peer, size, peer, size)
        elif op == "SendRecv":
            to, source = ((self.rank + shift) % self.n_ranks for shift in (argument, -argument))
            self.exchange(to, n_bytes, source, n_bytes)
        else:
            extra = {"AllGather": (), "Broadcast": (argument,), "Reduce": (SUM, argument)}
            buffers = self.source, self.target, c_size_t(n_bytes), INT8
            function = getattr(self.nccl, f"nccl{op}")
            function(*buffers, *extra.get(op, (SUM,)), self.comm, self.stream)

    def launch(self, group):
        self.nccl.ncclGroupStart()
        for call in group:
            self.call(*call)
        self.nccl.ncclGroupEnd()

    def capture(self, groups):
        self.cuda.cuStreamBeginCapture_v2(self.stream, RELAXED_CAPTURE)
        for group in groups:
            self.launch(group)
        graph = c_void_p()
        self.cuda.cuStreamEndCapture(self.stream, byref(graph))
        ready = made_by(self.cuda.cuGraphInstantiateWithFlags, graph, c_size_t(0))
        self.cuda.cuGraphDestroy(graph)
        return ready

    def play(self, sequence):
        graphs = []
        for action, argument in sequence:
            if action == "eager":
                self.launch(argument)
            elif action == "capture":
                graphs.append(self.capture(argument))
            elif action == "replay":
                self.cuda.cuGraphLaunch(graphs[argument], self.stream)
            elif action == "sleep":
                time.sleep(argument)
            else:
                self.cuda.cuStreamSynchronize(self.stream)
        self.cuda.cuStreamSynchronize(self.stream)
        for graph in graphs:
            self.cuda.cuGraphExecDestroy(graph)


def run_rank(library, number, sequences, inboxes, progress):
    os.environ |= SETTINGS | {"NCCL_HOSTID": f"rank{number}", "RANK": str(number)}
    rank = Rank(library, number, len(inboxes))
    for sequence in sequences:
        if number == 0:
            unique_id = UniqueId()
            rank.nccl.ncclGetUniqueId(byref(unique_id))
            for inbox in inboxes:
                inbox.put(bytes(unique_id))
        unique_id = UniqueId.from_buffer_copy(inboxes[number].get())
        rank.comm = made_by(rank.nccl.ncclCommInitRank, rank.n_ranks, unique_id, number)
        progress[number] += 1
        rank.play(sequence)
        progress[number] += 1
        rank.nccl.ncclCommDestroy(rank.comm)
        progress[number] += 1


def watch(ranks, progress, seconds):
    """Return what went wrong, or None once every rank has exited normally."""
    seen, deadline = None, 0
    while running := [rank.sentinel for rank in ranks if rank.is_alive()]:
        multiprocessing.connection.wait(running, 0.1)
        if seen != list(progress):
            # The first stage also starts CUDA and loads NCCL's kernels, which may take long.
            seen, deadline = list(progress), time.monotonic() + (seconds if min(progress) else 60)
        elif time.monotonic() > deadline:
            sequence, stage = divmod(min(seen), len(STAGES))
            return f"Sequence {sequence} hung in {STAGES[stage]}."
    return "A rank failed." if any(rank.exitcode for rank in ranks) else None


def main(library, n_ranks, seconds):
    sequences = json.load(sys.stdin)
    forking = multiprocessing.get_context("fork")
    inboxes = [forking.SimpleQueue() for _ in range(int(n_ranks))]
    progress = forking.RawArray("i", len(inboxes))
    ranks = [
        forking.Process(target=run_rank, args=(library, number, sequences, inboxes, progress))
        for number in range(len(inboxes))
    ]
    for rank in ranks:
        rank.start()
    problem = watch(ranks, progress, float(seconds))
    for rank in ranks:
        rank.kill()
    print(problem or f"All {len(sequences)} ended normally.")
    return int(problem is not None)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
