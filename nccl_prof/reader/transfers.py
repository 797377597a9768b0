"""Makes rows of `transfers` from the records of network transfers.

With PXN, one process carries another's transfers, and records them in its context 0. They are given
back to the member whose operation they serve.

A *member* is one rank of one communicator. A *context* holds a process's records for one rank of
one communicator. Context 0 holds those of the process as a whole. A *source* is one recorded
process.
"""

from collections.abc import Iterator

import numpy as np

from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array, Columns, rows_of, shifted
from nccl_prof.reader.survey import Survey

_FIRST_ABI_WITH_PEER_WAIT = 4
_N_CHANNEL_NUMBERS = 256
# A transfer's number is that of the process that recorded it, and this many bits of its id there.
_ID_BITS = 40


def transfer_numbers(source: Array, ids: Array) -> Array:
    """Give transfers numbers that are unique in the trace. An id is unique only in its process."""
    numbers: Array = source << _ID_BITS | ids & (2**_ID_BITS - 1)
    return numbers


def latest_records(records: Columns) -> Columns:
    """Keep the last record of each transfer. The plugin writes one again when it has changed."""
    transfer = groups.factorize(records["transfer"])
    return rows_of(records, groups.group_max(np.arange(len(transfer)), transfer))


def find_owners(survey: Survey, records: Columns) -> Array:
    """Return the member that each transfer carried by PXN serves, or -1 if that is not known."""
    by_place = {
        (source.process.first.text("host"), source.process.first.number("pid")): source
        for source in reversed(survey.sources)
    }
    keys = [records[name] for name in ("source", "origin_pid", "origin_context")]
    origin = groups.factorize(*keys)
    owners = []
    for carrier, pid, context in zip(
        *(key[groups.first_rows(origin)] for key in keys), strict=True
    ):
        host = survey.sources[carrier].process.first.text("host")
        source = by_place.get((host, pid)) if pid else None
        found = (
            [each for each in source.process.members if each.number == context] if source else []
        )
        owners.append(survey.member_ids[found[0]].member if found else -1)
    return np.array(owners, np.int64)[origin]


def stand_in_channels(records: Columns) -> Iterator[tuple[int, Columns]]:
    """Make channels from transfers, for members that record no kernel channels.

    This yields each member with its channels. A channel lasts from the start of its first transfer
    in an operation to the end of its last.
    """
    channel = records["channel"] % _N_CHANNEL_NUMBERS
    group = groups.factorize(records["member"], records["op"], channel)
    first = groups.first_rows(group)
    is_open = groups.group_any(records["end_ns"] == UNKNOWN, group)
    channels = {
        "op": records["op"][first],
        "start": groups.group_min(records["start_ns"], group),
        "end": np.where(is_open, UNKNOWN, groups.group_max(records["end_ns"], group)),
        "channel": channel[first].astype(np.uint8),
    }
    member = records["member"][first]
    starts = groups.run_starts(member)
    for start, end in zip(starts, [*starts[1:], len(member)], strict=False):
        yield int(member[start]), rows_of(channels, slice(start, end))


def transfer_rows(records: Columns) -> Columns:
    """Convert records to rows. The waits are known only if the transfer's steps were timed."""
    is_send, is_timed = records["is_send"] == 1, records["timed_steps"] == 1
    has_peer_wait = is_send & (records["abi"] >= _FIRST_ABI_WITH_PEER_WAIT)

    def if_timed(send: Array | int, receive: Array | int) -> Array:
        return np.where(is_timed, np.where(is_send, send, receive), UNKNOWN)

    kept = ("member", "worker", "comm", "transfer", "channel", "peer", "steps", "state", "is_send")
    return {
        **{name: records[name] for name in kept},
        "number": records["op"],
        "bytes": np.where(records["bytes"] >= 0, records["bytes"], UNKNOWN),
        "steps_done": np.where(is_timed, records["steps_done"], UNKNOWN),
        "start_ns": shifted(records["start_ns"], records["to_timeline_ns"]),
        "end_ns": shifted(records["end_ns"], records["to_timeline_ns"]),
        "gpu_wait_ns": if_timed(records["send_gpu_wait_ns"], records["recv_gpu_wait_ns"]),
        "peer_wait_ns": np.where(is_timed & has_peer_wait, records["peer_wait_ns"], UNKNOWN),
        "net_wait_ns": if_timed(records["send_wait_ns"], records["recv_wait_ns"]),
        "flush_wait_ns": if_timed(UNKNOWN, records["flush_wait_ns"]),
    }
