"""Hands over the operations of another tool's logs. They are in memory, so one round does it.

A *member* is one rank of one communicator. A *shape* holds what many operations have in common,
such as their function and data type.
"""

import numpy as np

from nccl_prof.reader import groups
from nccl_prof.reader.columns import Array, shifted
from nccl_prof.reader.metadata import SourceRows, describe_source
from nccl_prof.reader.rounds import RoundNews, SourceStatus
from nccl_prof.reader.shapes import ShapeTable
from nccl_prof.reader.streams import ImportedRows
from nccl_prof.reader.survey import Survey
from nccl_prof.reader.tables import Batch, Ops, RawChannels, Timing

_MAX_SPREAD_NS = 2**31 - 1  # The spread of an operation's channel ends is stored in 32 bits.


def _batch_of(rows: ImportedRows, member: int, to_timeline_ns: int, shapes: ShapeTable) -> Batch:
    """Convert one member's imported rows to a batch, with its times on the trace's timeline."""
    ops, channels = rows.ops, rows.channels
    n_ops, op = len(ops["seq"]), channels["op"]
    end_ns, n_channels = (
        channels["start_ns"] + channels["duration_ns"],
        np.bincount(op, None, n_ops),
    )
    spread_ns = groups.group_max(end_ns, op, n_ops) - groups.group_min(end_ns, op, n_ops)
    numbers = np.array([shapes.number_of(shape) for shape in rows.shapes], np.int64)
    zeros = np.zeros(n_ops, np.int64)
    columns = ops | {
        "member": zeros + member,
        "shape": numbers[ops["shape"]],
        "call_ns": shifted(ops["call_ns"], to_timeline_ns),
        "start_ns": shifted(ops["start_ns"], to_timeline_ns),
        "position": zeros,
        "user_tag": zeros,
        "enqueued": zeros + 1,
        "n_channels": n_channels,
        "n_channels_left_out": zeros,
        "lowest_channel": groups.group_min(channels["channel"], op, n_ops),
        "end_spread_ns": (spread_ns * (n_channels > 0)).clip(0, _MAX_SPREAD_NS),
        "first_channel": n_channels.cumsum() - n_channels,
        "channel_offset_ns": zeros + to_timeline_ns,
        "channel_timing": zeros + Timing.HOST,
    }
    number, no_suspicion = channels["channel"].astype(np.uint8), np.zeros(len(op), np.uint8)
    raw = RawChannels(channels["start_ns"], end_ns, number, no_suspicion)
    return Batch(Ops.of(**columns), [raw])


class ImportedReader:
    """Implements `RoundReader` for imported logs. The first `read` returns every operation."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._status = SourceStatus.ended([source.number for source in survey.streams])

    def read(self, n_bytes: Array) -> tuple[list[Batch], RoundNews]:
        shapes, member_ids = ShapeTable(), self._survey.member_ids
        batches = [
            _batch_of(context.imported, member_ids[context].member, source.to_timeline_ns, shapes)
            for source in self._survey.streams
            for context in source.process.members
            if context.imported is not None
        ]
        return batches, RoundNews(self._status, shapes.all)

    def peek(self) -> tuple[list[Batch], RoundNews]:
        return [], RoundNews(self._status, [])

    def describe(self) -> list[SourceRows]:
        survey = self._survey
        return [describe_source(survey, each, each.process, {}, {}) for each in survey.streams]
