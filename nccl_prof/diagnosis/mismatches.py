"""Finds calls that disagreed between ranks and finished anyway, which silently gives wrong data.

An *accumulator* reads the trace in *windows*, which hold all ranks' operations for a stretch of the
job: `summarise` reduces one window, and `add` takes in the result. A *member* is one rank of one
communicator. `seq` is the sequence number by which the ranks' calls are matched.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from nccl_base.units import counted
from nccl_prof.diagnosis.detector import Detector, DetectorResult, Question, Record
from nccl_prof.diagnosis.findings import Action, Coverage, Finding
from nccl_prof.diagnosis.hang.calls import (
    Call,
    Disagreement,
    Key,
    Progress,
    compare_calls,
    describe_disagreement,
    evidence_of,
)
from nccl_prof.diagnosis.hang.standings import calls_of
from nccl_prof.pipeline.matching import OpKeys, series_keys
from nccl_prof.pipeline.window import Window
from nccl_prof.reader import groups
from nccl_prof.reader.columns import UNKNOWN, Array
from nccl_prof.reader.member_index import MemberIndex
from nccl_prof.reader.shapes import REDUCTIONS, SAME_SIZE
from nccl_prof.reader.tables import Ops, State

# To bound memory, further mismatches are only counted once this many calls have been kept.
_MAX_KEPT_ROWS = 200_000


@dataclass(frozen=True)
class _Summary:
    ops: Ops  # These are all the calls of each communicator's first mismatch.
    comm: Array  # The communicator of each collective or message whose calls disagree.


def _differ(values: Array, group: Array) -> Array:
    """Mark the groups whose known values are not all equal."""
    differ: Array = groups.group_min(values, group) < groups.group_max(values, group)
    return differ


def _suspect_rows(window: Window) -> Array:
    """Return the rows of the collectives and messages that differ in size, data type or root.

    This is a cheap first test, which nearly always finds none.
    """
    ops, shapes = window.ops, window.shapes
    is_p2p, group = shapes.flag("is_p2p"), window.collective
    if is_p2p.any() and len(rows := np.flatnonzero(is_p2p[window.shape])):
        # The messages of an all-to-all are one collective, and each has a size of its own.
        keys = OpKeys(*(getattr(ops, name)[rows] for name in OpKeys.names()))
        message = groups.factorize(*series_keys(keys, window.index, shapes), keys.seq)
        group = group.copy()
        group[rows] = groups.n_groups(group) + message
    differs = _differ(ops.bytes, group)
    dtypes = [shape.dtype if shape.func in REDUCTIONS else None for shape in shapes.all]
    if len(known := sorted(set(filter(None, dtypes)))) > 1:
        dtype = np.array([UNKNOWN if each is None else known.index(each) for each in dtypes])
        differs |= _differ(dtype[window.shape], group)
    if shapes.flag("has_root").any():
        has_root = shapes.flag("has_root")[window.shape] & (ops.peer >= 0)
        differs |= _differ(np.where(has_root, ops.peer.astype(np.int64), UNKNOWN), group)
    return np.flatnonzero(differs[group]) if differs.any() else group[:0]


def _can_be_compared(window: Window, rows: Array, group: Array) -> Array:
    """Mark the groups of rows that surely belong together, have finished, and must be equal."""
    ops, shapes = window.ops.take(rows), window.shapes
    must_agree = shapes.where(lambda shape: shape.func in SAME_SIZE)
    # Other tools count sends and receives in ways that need not pair them.
    must_agree |= shapes.flag("is_p2p") & (not window.index.is_imported)
    is_unsure = ~must_agree[ops.shape] | (ops.state >= State.RUNNING) | (ops.seq == UNKNOWN)
    # If a `seq` repeats, or NCCL enqueued the call on only some ranks, the match is a guess.
    call_keys = (
        window.ops.member,
        shapes.func[window.shape],
        window.ops.peer * shapes.flag("is_p2p")[window.shape],
    )
    same_call = groups.factorize(*call_keys, window.ops.seq, window.ops.enqueued)
    is_unsure |= groups.group_count(same_call)[same_call[rows]] > 1
    is_sure: Array = ~groups.group_any(is_unsure, group) & ~_differ(ops.enqueued, group)
    return is_sure


class Mismatches(Detector):
    kinds = ("mismatch",)

    def __init__(self, index: MemberIndex, question: Question) -> None:
        super().__init__(index, question)
        self._kept: list[Ops] = []
        self._n_by_comm = np.zeros(len(index.comm_name), np.int64)

    def summarise(self, window: Window) -> _Summary | None:
        if len(window) == 0 or len(rows := _suspect_rows(window)) == 0:
            return None
        keys = OpKeys(*(getattr(window.ops, name)[rows] for name in OpKeys.names()))
        group = groups.factorize(*series_keys(keys, window.index, window.shapes), keys.seq)
        sure = np.flatnonzero(_can_be_compared(window, rows, group))
        sure = sure[np.argsort(groups.group_min(keys.call_ns, group)[sure], kind="stable")]
        comm = groups.group_max(window.comm[rows], group)[sure]
        first = sure[groups.ordinals(comm) == 0]
        return _Summary(window.ops.take(rows[np.isin(group, first)]), comm)

    def add(self, summary: _Summary | None) -> None:
        if summary is not None:
            if (
                not self._n_by_comm[summary.comm].all()
                and sum(map(len, self._kept)) < _MAX_KEPT_ROWS
            ):
                self._kept.append(summary.ops)
            self._n_by_comm += np.bincount(summary.comm, minlength=len(self._n_by_comm))

    def result(self, record: Record) -> DetectorResult:
        alike: dict[Key, list[Call]] = defaultdict(list)
        for ops in self._kept:
            for call in calls_of(vars(ops), record.facts.metadata):
                alike[call.key].append(call)
        # Once ranks are out of step, many later calls disagree too. Only the first is the cause.
        first: dict[int, Disagreement] = {}
        for calls in sorted(alike.values(), key=lambda calls: calls[0].call_ns):
            n_ranks = self.index.comm_size[calls[0].comm] if calls[0].peer is None else 2
            if calls[0].comm not in first and (found := compare_calls(calls, n_ranks)):
                first[calls[0].comm] = found
        findings = [self._finding(found) for found in first.values()]
        return DetectorResult(findings, [Coverage(["mismatch"], True, "mismatched calls")])

    def _finding(self, found: Disagreement) -> Finding:
        call, index = found.odd, self.index
        n_mismatches = int(self._n_by_comm[call.comm])
        ended = "finished" if call.progress == Progress.FINISHED else "may have finished"
        advice = f"NCCL does not check this. The call {ended}, so its result is probably wrong."
        if n_mismatches > 1:
            advice += (
                f" On this communicator, {counted(n_mismatches - 1, 'later call')} disagreed too."
            )
        if call.site is not None:
            advice += f" Rank {index.world_rank[call.worker]} made it at {call.site}."
        text = describe_disagreement(found, index)
        evidence = {"comm": index.comm_name[call.comm], "func": call.func, "seq": call.seq}
        return Finding(
            "mismatch",
            index.ranks(found.workers),
            found.cause,
            f"{text[0].upper()}{text[1:]}.",
            advice,
            {
                **evidence,
                **evidence_of(found, index),
                "n_mismatches": n_mismatches,
                "since_ns": call.call_ns,
            },
            action=Action.FIX_CODE,
        )
