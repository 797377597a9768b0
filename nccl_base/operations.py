"""Names NCCL's operations, algorithms and protocols."""

from enum import Enum


class Op(str, Enum):
    ALL_REDUCE = "AllReduce"
    ALL_GATHER = "AllGather"
    REDUCE_SCATTER = "ReduceScatter"
    BROADCAST = "Broadcast"
    REDUCE = "Reduce"
    ALL_TO_ALL = "AllToAll"
    SEND_RECV = "SendRecv"
    SEND = "Send"
    RECV = "Recv"

    @property
    def is_p2p(self) -> bool:
        """Tell whether NCCL carries it out as sends and receives."""
        return self in (Op.ALL_TO_ALL, Op.SEND_RECV, Op.SEND, Op.RECV)

    @property
    def is_sliced(self) -> bool:
        """Tell whether its size, as nccl-tests counts it, is the sum of a part for each rank."""
        return self in (Op.ALL_GATHER, Op.REDUCE_SCATTER, Op.ALL_TO_ALL)

    @property
    def is_rooted(self) -> bool:
        """Tell whether the call names a root rank."""
        return self in (Op.BROADCAST, Op.REDUCE)


class Algo(str, Enum):
    RING = "RING"
    TREE = "TREE"
    NVLS = "NVLS"
    NVLS_TREE = "NVLS_TREE"


class Proto(str, Enum):
    LL = "LL"
    LL128 = "LL128"
    SIMPLE = "SIMPLE"
