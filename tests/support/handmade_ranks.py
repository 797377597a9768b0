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
        plugin, comm, event, channel = self._plugin, comm or self.world, Event(), Event()
        set_clock(at_ms * MS_NS)
        event.type = EVENT_TYPES["P2p" if func in ("Send", "Recv") else "Coll"]
        event.func, event.dtype, event.count, event.peer = func, "ncclFloat32", count, peer
        event.seq, event.n_channels = self._seqs[comm, func], 1
        self._seqs[comm, func] += 1
        channel.type, channel.parent = EVENT_TYPES["KernelCh"], plugin.start(comm, event)
        channel.timer = GPU_EPOCH_NS + (at_ms - stale_ms) * MS_NS
        handle = plugin.start(comm, channel)
        if ends:
            set_clock((at_ms + 1) * MS_NS)
            plugin.state(handle, 22, channel.timer + MS_NS)
            plugin.stop(handle)

    def stop(self, at_ms, exits=False):
        set_clock(at_ms * MS_NS)
        self._plugin.flush(self._process, exits)


def ranks():
    plugin = Plugin(str(nccl_prof.plugin_path()), 5)
    return (Rank(plugin, number) for number in range(N_RANKS))
