"""Writes a trace of eight ranks call by call, through the plugin and on a supplied clock."""

from collections import Counter

import nccl_prof
from nccl_sim._host import EVENT_TYPES, Event, Plugin, set_clock
from scripted import GPU_EPOCH_NS

N_RANKS, RANKS_PER_HOST = 8, 4
MS_NS = 10**6


class Rank:
    def __init__(self, plugin, number):
        set_clock(0)
        self.number, self._plugin, self._seqs = number, plugin, Counter()
        host = f"node{number // RANKS_PER_HOST}"
        self._process = plugin.add_process(source="test", host=host, run_id="r", pid=number + 1)
        plugin.play(self._process, number % RANKS_PER_HOST)
        self.world = plugin.init(1, None, 2, N_RANKS, number)
        self.host = plugin.init(2 + number // 4, None, 1, RANKS_PER_HOST, number % RANKS_PER_HOST)

    def call(self, at_ms, func="AllReduce", comm=None, ends=True, count=1024, peer=0, stale_ms=0):
        """Make a call whose one channel starts at once. Its times are reported `stale_ms` early."""
        comm = comm or self.world
        self._run_channel(
            comm, self._enqueue(at_ms, func, comm, count, peer), at_ms, ends, stale_ms
        )

    def call_with_a_skipped_start(self, at_ms, comm, n_channels):
        """Finish a call. For its last channel, NCCL ends the previous call's for a second time."""
        older = self._last_channel
        op = self._enqueue(at_ms, "AllReduce", comm, 1024, 0, n_channels)
        for channel in range(1, n_channels):
            self._run_channel(comm, op, at_ms, channel=channel)
        self._end_channel(older, at_ms)

    def _enqueue(self, at_ms, func, comm, count, peer, n_channels=1):
        set_clock(at_ms * MS_NS)
        event = Event()
        event.type = EVENT_TYPES["P2p" if func in ("Send", "Recv") else "Coll"]
        event.func, event.dtype, event.count, event.peer = func, "ncclFloat32", count, peer
        event.seq, event.n_channels = self._seqs[comm, func], n_channels
        self._seqs[comm, func] += 1
        return self._plugin.start(comm, event)

    def _run_channel(self, comm, op, at_ms, ends=True, stale_ms=0, channel=0):
        event = Event()
        event.type, event.parent, event.channel = EVENT_TYPES["KernelCh"], op, channel
        event.timer = GPU_EPOCH_NS + (at_ms - stale_ms) * MS_NS
        self._last_channel = self._plugin.start(comm, event)
        if ends:
            self._end_channel(self._last_channel, at_ms, stale_ms)

    def _end_channel(self, handle, at_ms, stale_ms=0):
        set_clock((at_ms + 1) * MS_NS)
        self._plugin.state(handle, 22, GPU_EPOCH_NS + (at_ms + 1 - stale_ms) * MS_NS)
        self._plugin.stop(handle)

    def stop(self, at_ms, exits=False):
        set_clock(at_ms * MS_NS)
        self._plugin.flush(self._process, exits)


def ranks():
    plugin = Plugin(str(nccl_prof.plugin_path()), 5)
    return (Rank(plugin, number) for number in range(N_RANKS))
