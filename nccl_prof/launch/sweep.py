"""Runs the ranks of `bench`: real collectives through CuPy, checked and timed with CUDA events.

Under mpirun, `bench` calls `sweep_rank` directly. Otherwise it starts this module as a program.
"""

import ctypes
import json
import os
import pickle
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from threading import Barrier
from typing import Any

import numpy as np

from nccl_base.errors import Error
from nccl_base.extras import CUDA_EXTRAS, require

FUNCS = ("AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce", "SendRecv")
_ELEMENT_BYTES = 4
_ROOT = 0
_SPLIT_BY_RANK = ("AllGather", "ReduceScatter")  # For these, NCCL's `count` is one rank's part.
# Inputs repeat with this period. It is small, so float32 sums over thousands of ranks are exact.
_PATTERN_LENGTH = 251
_ID_WAIT_SECONDS = 120  # How long a process waits for NCCL's unique id from rank 0.

# What ranks need in order to share a GPU. Each is left alone if the user has set it.
_GPU_SHARING_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
}
_THREAD_SHARING_SETTINGS = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    "CUDA_MODULE_LOADING": "EAGER",
}
_FIRST_NCCL_WITH_SHARED_THREADS = 23000  # This is 2.30.0, as ncclGetVersion gives it.

# This kernel holds a stream until the host has queued every call, so the events time only the GPU.
_DELAY_KERNEL = """
extern "C" __global__ void wait_ns(long long ns) {
  long long began, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
  do { asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); } while (now - began < ns);
}"""
_DELAY_NS_PER_CALL = 100_000  # The time that the host is allowed for queueing each call.


@dataclass(frozen=True)
class Plan:
    """What every rank runs: each function at each size, `iterations` times."""

    funcs: list[str]
    sizes: list[int]
    iterations: int
    n_ranks: int
    nccl: str | None  # The library to load, in place of the one that CuPy would find.


@dataclass(frozen=True)
class Measurement:
    """One rank's result for one function at one size."""

    func: str
    bytes: int
    correct: bool
    event_ns: float  # The mean time of a call, by CUDA events.


def import_cupy(nccl: str | None) -> Any:
    """Import CuPy with its NCCL bindings. If `nccl` names a library, they use that one."""
    if nccl:
        try:
            ctypes.CDLL(nccl, ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise Error(f"cannot load NCCL: {error}.") from None
    # Import the last of these ourselves, since CuPy would hide the reason for its failure.
    modules = "cupy", "cupy.cuda.nccl", "cupy_backends.cuda.libs.nccl"
    cupy, *_ = [require(module, CUDA_EXTRAS, "bench", "CuPy and NCCL") for module in modules]
    return cupy


def count_gpus() -> int:
    """Count the visible GPUs, without creating a CUDA context or loading NCCL."""
    try:
        cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    failed = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def share_gpu(rank: int, n_ranks: int, threads: bool, one_host: bool = True) -> None:
    """Set the environment variables that let several ranks use one GPU.

    NCCL normally refuses that. For threads, a setting allows it. Each process instead gets a host
    id of its own, so that NCCL takes them for different hosts.
    """
    settings = dict(_GPU_SHARING_SETTINGS) if one_host else {}
    if threads:
        settings |= _THREAD_SHARING_SETTINGS
        if n_ranks > 2:
            # Every rank's kernel must fit on the GPU at once, or they wait for each other for ever.
            settings["NCCL_MAX_CTAS"] = "4"
    else:
        os.environ["NCCL_HOSTID"] = f"nccl-prof-bench-{rank}"
    for name, value in settings.items():
        os.environ.setdefault(name, value)


def element_count(func: str, size: int, n_ranks: int) -> int:
    """Convert a size in bytes, as nccl-tests counts it, to NCCL's `count` argument."""
    return max(size // _ELEMENT_BYTES // (n_ranks if func in _SPLIT_BY_RANK else 1), 1)


def _input(rank: int, start: int, count: int) -> Any:
    """Return `count` elements of a rank's send buffer, from element `start` on."""
    return ((np.arange(start, start + count) + rank) % _PATTERN_LENGTH).astype(np.float32)


def expected_output(func: str, count: int, rank: int, n_ranks: int) -> Any:
    """Compute on the CPU what a rank should receive. The root is rank 0, and sends form a ring."""
    if func == "AllGather":
        return np.concatenate([_input(sender, 0, count) for sender in range(n_ranks)])
    if func in ("Broadcast", "SendRecv"):
        return _input(_ROOT if func == "Broadcast" else (rank - 1) % n_ranks, 0, count)
    if func == "Reduce" and rank != _ROOT:
        return np.empty(0, np.float32)
    start = rank * count if func == "ReduceScatter" else 0
    period = sum(_input(sender, start, _PATTERN_LENGTH) for sender in range(n_ranks))
    return np.resize(period, count)


class _Rank:
    """One rank's stream and buffers, and the calls that it makes."""

    def __init__(self, cupy: Any, plan: Plan, rank: int, device: int) -> None:
        self._cupy, self._plan, self._rank = cupy, plan, rank
        cupy.cuda.Device(device).use()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        # Allocate and compile now. Later, another rank's kernel may be waiting on this GPU, and
        # either would deadlock.
        length = max(max(plan.sizes) // _ELEMENT_BYTES, plan.n_ranks)
        self._send = cupy.asarray(_input(rank, 0, length))
        self._recv = cupy.empty_like(self._send)
        self._delay_kernel = cupy.RawKernel(_DELAY_KERNEL, "wait_ns")
        self._delay_kernel((1,), (1,), (np.int64(0),))
        self._events = [cupy.cuda.Event() for _ in range(2)]
        cupy.cuda.Device(device).synchronize()

    def _call(self, comm: Any, func: str, count: int) -> None:
        nccl, stream, n_ranks = self._cupy.cuda.nccl, self._stream.ptr, self._plan.n_ranks
        send, recv, dtype = self._send.data.ptr, self._recv.data.ptr, nccl.NCCL_FLOAT32
        if func == "SendRecv":
            nccl.groupStart()
            comm.send(send, count, dtype, (self._rank + 1) % n_ranks, stream)
            comm.recv(recv, count, dtype, (self._rank - 1) % n_ranks, stream)
            nccl.groupEnd()
        elif func == "AllReduce":
            comm.allReduce(send, recv, count, dtype, nccl.NCCL_SUM, stream)
        elif func == "AllGather":
            comm.allGather(send, recv, count, dtype, stream)
        elif func == "ReduceScatter":
            comm.reduceScatter(send, recv, count, dtype, nccl.NCCL_SUM, stream)
        elif func == "Broadcast":
            comm.broadcast(send, recv, count, dtype, _ROOT, stream)
        else:
            comm.reduce(send, recv, count, dtype, nccl.NCCL_SUM, _ROOT, stream)

    def _measure(
        self, comm: Any, func: str, size: int, barrier: Callable[[], object]
    ) -> Measurement:
        """Check the result of one call, and then time a series of calls."""
        plan, stream = self._plan, self._stream
        count = element_count(func, size, plan.n_ranks)
        expected = expected_output(func, count, self._rank, plan.n_ranks)
        # These bytes are NaN as float32, so an earlier result cannot pass for this call's.
        self._recv.data.memset_async(0xFF, self._recv.nbytes, stream)
        self._call(comm, func, count)
        stream.synchronize()
        correct = np.array_equal(self._recv[: len(expected)].get(stream), expected)
        barrier()
        with stream:
            self._delay_kernel((1,), (1,), (np.int64(_DELAY_NS_PER_CALL * plan.iterations),))
        self._call(comm, func, count)  # This untimed call brings the ranks into step.
        self._events[0].record(stream)
        for _ in range(plan.iterations):
            self._call(comm, func, count)
        self._events[1].record(stream)
        stream.synchronize()
        elapsed_ms = self._cupy.cuda.get_elapsed_time(*self._events)
        n_parts = plan.n_ranks if func in _SPLIT_BY_RANK else 1
        return Measurement(
            func=func,
            bytes=count * _ELEMENT_BYTES * n_parts,
            correct=bool(correct),
            event_ns=elapsed_ms * 1e6 / plan.iterations,
        )

    def sweep(self, unique_id: Any, barrier: Callable[[], object]) -> list[Measurement]:
        plan = self._plan
        barrier()
        comm = self._cupy.cuda.nccl.NcclCommunicator(plan.n_ranks, unique_id, self._rank)
        results = []
        for func in plan.funcs:
            # Sizes that round to the same count are measured only once.
            counts = {element_count(func, size, plan.n_ranks): size for size in plan.sizes}
            results += [self._measure(comm, func, size, barrier) for size in counts.values()]
        barrier()
        comm.destroy()
        return results


def sweep_rank(
    cupy: Any, plan: Plan, rank: int, device: int, unique_id: Any, barrier: Callable[[], object]
) -> list[Measurement]:
    """Run the plan as one rank. `barrier` must wait until all ranks of this launch call it."""
    try:
        return _Rank(cupy, plan, rank, device).sweep(unique_id, barrier)
    except (RuntimeError, MemoryError) as error:
        raise Error(f"rank {rank} failed: {error}") from None


def _exchange_id(cupy: Any, rank: int, folder: Path) -> Any:
    """Pass NCCL's unique id from rank 0 to the other processes, through a private folder."""
    path = folder / "id"
    if rank == 0:
        (folder / "draft").write_bytes(pickle.dumps(cupy.cuda.nccl.get_unique_id()))
        (folder / "draft").rename(path)
    deadline = time.monotonic() + _ID_WAIT_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise Error(f"rank {rank} waited {_ID_WAIT_SECONDS} s for rank 0, which did not start.")
        time.sleep(0.01)
    return pickle.loads(path.read_bytes())


def _sweep_ranks(
    plan: Plan, ranks: list[int], n_gpus: int, folder: Path
) -> list[list[Measurement]]:
    """Run these ranks in this process, on a thread each."""
    if plan.n_ranks > n_gpus:
        share_gpu(ranks[0], plan.n_ranks, threads=len(ranks) > 1)
    cupy = import_cupy(plan.nccl)
    if len(ranks) > n_gpus and cupy.cuda.nccl.get_version() < _FIRST_NCCL_WITH_SHARED_THREADS:
        raise Error("threads can share a GPU only from NCCL 2.30. Name a newer one with --nccl.")
    unique_id, barrier = _exchange_id(cupy, ranks[0], folder), Barrier(len(ranks))

    def sweep(rank: int) -> list[Measurement]:
        try:
            return sweep_rank(cupy, plan, rank, rank % n_gpus, unique_id, barrier.wait)
        except Error as error:
            _fail(error, folder)  # Exit at once, since the other threads would wait for ever.
            raise

    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(sweep, ranks))


def _fail(error: Error, folder: Path) -> None:
    """Leave the message for `bench` to print, and end the process."""
    (folder / "error").write_text(str(error))
    os._exit(1)


def main() -> None:
    """Run the ranks that the JSON argument names, and write their results to its folder."""
    job = json.loads(sys.argv[1])
    folder, ranks = Path(job["folder"]), job["ranks"]
    try:
        results = _sweep_ranks(Plan(**job["plan"]), ranks, job["n_gpus"], folder)
    except Error as error:
        _fail(error, folder)
    (folder / f"{ranks[0]}.json").write_text(json.dumps(results, default=asdict))


if __name__ == "__main__":
    main()
