"""Gathers everything that the page's scripts draw, and packs it within a limit on its size."""

import base64
import gzip
import json

import numpy as np

from nccl_prof.analysis.filters import Condition
from nccl_prof.analysis.latency import OperationLatency, Report
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.diagnosis.findings import Finding
from nccl_prof.diagnosis.slowdown.peers import compare_with_peers
from nccl_prof.exports.gpu_curves import make_titles
from nccl_prof.exports.page.cards import Card
from nccl_prof.exports.page.charts import BINS_PER_DOUBLING, KEYS, Cells, charts, thinned
from nccl_prof.exports.page.examples import examples_of
from nccl_prof.exports.page.hang import ending_of
from nccl_prof.exports.page.step_charts import (
    Reference,
    after_warm_up,
    darkest_ns,
    own_times,
    step_curve,
)
from nccl_prof.exports.page.timeline_excerpts import with_gpu_curves
from nccl_prof.exports.page.worst_collectives import worst_collectives, worst_excerpts
from nccl_prof.sql.database import Database

# Plotly takes 4.7 MB, so this keeps the page under 10 MB, which most mail servers accept.
MAX_PACKED_BYTES = 4_500_000
# A browser draws a heat map of this many cells in about a second.
MAX_CELLS = 250_000
# Heat maps are made no smaller than about this, even if the page is then too large.
_MIN_CELLS = 1000
# The excerpts of single collectives share this many operations.
_MAX_BARS = 20_000
_MAX_ROWS = 2000  # This limits the table of operations.
_SIGNIFICANT_DIGITS = 4


def _cells_as_json(cells: Cells, rank_axes: str, max_cells: int) -> dict[str, object]:
    """Convert a heat map to lists. Times and sizes are rounded, so that they compress better."""
    cells = thinned(cells, rank_axes, max_cells)
    lists: dict[str, object] = {"block": cells.block}
    for name, column in cells.columns.items():
        unit = np.ones(len(column))
        if name not in (*KEYS, "n"):
            unit = 10 ** (np.floor(np.log10(abs(column).clip(1))) + 1 - _SIGNIFICANT_DIGITS).clip(0)
        lists[name] = (np.rint(column / unit) * unit).astype(np.int64).tolist()
    return lists


class PageData:
    """Makes the queries once, so that their results can be packed at several sizes."""

    def __init__(
        self,
        database: Database,
        only: Condition,
        report: Report,
        account: Account,
        findings: list[Finding],
    ) -> None:
        self._report, self._account, self._findings = report, account, findings
        # This compares each rank's time outside NCCL, its *own time*, with that of similar ranks.
        compared = None if report.steps is None else compare_with_peers(account)
        self.has_step_time = compared is not None
        self._curve = None if compared is None else step_curve(account, compared, findings)
        # Where a log has no start times, the gaps between its operations are not known.
        self._compared = compared if account.has_starts else None
        self.has_own_time = self._compared is not None
        warm_up_end_ns = None
        if self._compared is not None:
            warm_up_end_ns = int(after_warm_up(account, self._compared).start_ns[0])
        self.rows: list[OperationLatency] = sorted(
            report.operations, key=lambda row: -(row.total_ns or 0)
        )[:_MAX_ROWS]
        self.charts = charts(database, only, report.operations, account, warm_up_end_ns)
        worst = worst_collectives(database, only, warm_up_end_ns=warm_up_end_ns)
        self.excerpts = [
            *examples_of(database, account, self._compared, findings),
            *worst_excerpts(database, worst, _MAX_BARS),
        ]
        self.ending = ending_of(database, findings)
        if make_titles(database):
            self.excerpts = [with_gpu_curves(database, each) for each in self.excerpts]
            self.ending = self.ending and with_gpu_curves(database, self.ending)

    def _as_json(self, cards: list[Card], max_cells: int) -> dict[str, object]:
        chart_data, compared, findings = self.charts, self._compared, self._findings
        return {
            **vars(chart_data),
            "channels": _cells_as_json(chart_data.channels, "y", max_cells),
            "lateness": _cells_as_json(chart_data.lateness, "y", max_cells),
            "latency": _cells_as_json(chart_data.latency, "", max_cells),
            "peers": _cells_as_json(chart_data.peers, "yx", max_cells),
            "bins_per_doubling": BINS_PER_DOUBLING,
            "step_curve": self._curve,
            "own_times": compared and own_times(self._account, compared, findings, max_cells),
            "darkest_lateness_ns": compared and darkest_ns(compared, findings, Reference.PEERS),
            "has_stages": bool(self._account.stage.max(initial=-1) > 0),
            "excerpts": self.excerpts,
            "ending": self.ending,
            "end_ns": self._report.overview.duration_ns,
            "findings": [
                {"label": card.label}
                | {key: getattr(card.finding, key) for key in ("kind", "ranks", "cost_share")}
                | {key: card.finding.evidence.get(key) for key in ("comm", "func", "waited_ns")}
                for card in cards
            ],
            "rows": self.rows,
            "n_rows": len(self._report.operations),
        }

    def packed(self, cards: list[Card]) -> str:
        """Return gzipped JSON in base 64. Heat maps get fewer cells until it is small enough."""
        max_cells = MAX_CELLS
        while True:
            text = json.dumps(self._as_json(cards, max_cells), separators=(",", ":"), default=vars)
            packed = base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
            if len(packed) <= MAX_PACKED_BYTES or max_cells <= _MIN_CELLS:
                return packed
            max_cells //= 2
