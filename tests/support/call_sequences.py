"""Sequences of NCCL calls on one communicator, for real NCCL and for the simulator.

A sequence is a list of (action, argument):

    ("eager", group)       Launch a group of calls.
    ("capture", groups)    Capture groups into a new CUDA graph.
    ("replay", number)     Replay a graph. They are numbered from 0.
    ("sync", None)         Wait for the GPU.
    ("sleep", seconds)     Make no call for a while. This is for real NCCL only.

A group is a list of calls. A call is (operation, bytes), with a root or a shift where it needs one.
"""

import random

ALL_REDUCE = [("AllReduce", 1 << 20)]
BROADCAST = [("Broadcast", 1 << 20, 0)]
ALL_TO_ALL = [("AllToAll", 1 << 16)]
_SIZES = (8, 4096, 1 << 16, 1 << 20)


def destroy_sequence(n_all_reduces):
    """Return the calls after which NCCL 2.29 and 2.30 hang if kernel channels are simply on."""
    return [("eager", group) for group in [ALL_TO_ALL, BROADCAST, *[ALL_REDUCE] * n_all_reduces]]


def random_group(rng):
    size = rng.choice(_SIZES)
    return rng.choice(
        [
            [("AllReduce", size)],
            [("AllReduce", size), ("AllGather", rng.choice(_SIZES))],
            [("ReduceScatter", size)],
            [("Reduce", size, 1)],
            [("Broadcast", size, rng.randrange(2))],
            [("Broadcast", size, rng.randrange(2))],
            [("Broadcast", size, 0), ("Broadcast", rng.choice(_SIZES), 1)],
            [("AllToAll", size)],
            [("SendRecv", size, 0)],  # A send to self.
            [("SendRecv", size, 1)],
        ]
    )


def random_sequence(seed):
    rng = random.Random(seed)
    sequence, n_graphs = [], 0
    for _ in range(rng.randint(3, 12)):
        (action,) = rng.choices(["eager", "capture", "replay", "sync"], [5, 2, 3 * n_graphs, 1])
        if action == "eager":
            sequence.append((action, random_group(rng)))
        elif action == "capture":
            sequence.append((action, [random_group(rng) for _ in range(rng.randint(1, 3))]))
            n_graphs += 1
        else:
            sequence.append((action, rng.randrange(n_graphs) if action == "replay" else None))
    return sequence
