"""Declares the types of the fields that several kinds of table have in common."""

from typing import Annotated

from nccl_base.operations import Op
from nccl_sim import limits
from nccl_sim.config.quantities import check_time, parse_size
from nccl_sim.config.schema import ParsedBy
from nccl_sim.config.values import choice, flag, text, whole

Name = Annotated[str, ParsedBy(text)]
Flag = Annotated[bool, ParsedBy(flag)]
Time = Annotated[str, ParsedBy(check_time)]  # Such as "5ms".
Size = Annotated[str | int, ParsedBy(parse_size)]  # Such as "25MiB".
OpName = Annotated[str, ParsedBy(choice(Op, "an operation"))]
NodeCount = Annotated[int, ParsedBy(whole(1, limits.MAX_RANKS_WITHOUT_TRACE))]
GpusPerNode = Annotated[int, ParsedBy(whole(1, limits.MAX_GPUS_PER_NODE))]
ChannelCount = Annotated[int, ParsedBy(whole(1, limits.MAX_CHANNELS))]
