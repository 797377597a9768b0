"""Works out which resource limited a run's transfers."""

from dataclasses import dataclass

import numpy as np

from nccl_base.display import displayable
from nccl_sim import _host
from nccl_sim.model.cost import Limit
from nccl_sim.model.links import LinkKind, Links

# The worst link is named only if shared or slow links cost at least this share of the transfers'
# time.
MIN_NAMED_DELAY_SHARE = 0.01


@displayable
@dataclass(frozen=True)
class Bottleneck:
    """This says what limited the transfers. Shares are of their time, summed over the ranks."""

    resource: str  # The key of the largest share.
    shares: dict[str, float]  # For nvlink, nic, uplink, channels and latency.
    delay_share: float  # The time that transfers lost because a link was shared or slow.
    worst_link: str | None  # The link on which they lost most.


def find_bottleneck(times: _host.TransferTimes, links: Links) -> Bottleneck | None:
    """Add up the scheduler's times by resource. Returns None if no transfer used a link."""
    limited_ns, delayed_ns = np.array(times.limited_by_link_ns), np.array(times.delayed_by_link_ns)
    time_ns = {kind.value: float(limited_ns[links.of_kind(kind)].sum()) for kind in LinkKind}
    # Add the transfers that no shared or slow link held up, under what the cost model says limits
    # them.
    for limit, alone_ns in zip(Limit, times.limited_as_if_alone_ns, strict=True):
        time_ns[limit.name.lower()] = time_ns.get(limit.name.lower(), 0) + alone_ns
    time_ns["latency"] = times.latency_ns
    total_ns = sum(time_ns.values())
    if total_ns == 0:
        return None
    delay_share = float(delayed_ns.sum()) / total_ns
    is_delayed = delay_share >= MIN_NAMED_DELAY_SHARE
    return Bottleneck(
        resource=max(time_ns, key=time_ns.__getitem__),
        shares={name: value / total_ns for name, value in time_ns.items()},
        delay_share=delay_share,
        worst_link=links.describe(int(delayed_ns.argmax())) if is_delayed else None,
    )
