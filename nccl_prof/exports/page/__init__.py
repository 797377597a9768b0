"""Writes a report as one HTML file that needs no network."""

import base64
import gzip
import json
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path

import numpy as np

from nccl_base.units import format_bytes, format_ns, format_ranks
from nccl_prof._version import __version__
from nccl_prof.analysis.filters import Condition
from nccl_prof.analysis.gpu_use import describe_metrics, describe_stalls
from nccl_prof.analysis.latency import Report
from nccl_prof.analysis.overview import headline
from nccl_prof.diagnosis.findings import Finding, cost_of, verdict_of
from nccl_prof.exports.output import replacing
from nccl_prof.exports.page.charts import BINS_PER_DOUBLING, Cells, charts
from nccl_prof.exports.page.plotly_js import plotly_js
from nccl_prof.exports.page.timeline_excerpts import timeline_excerpts
from nccl_prof.sql.database import Database

# These limits keep the page small, however large the job is.
_MAX_FINDINGS = 20
_MAX_ROWS = 2000
_MAX_LISTED = 12
# For each kind of finding: the id of the section with its evidence, and the text of the link to it.
_TIMELINE = ("timeline", "the timeline")
# A finding of any other kind links to the timeline.
_CHARTS = {
    "straggler": ("lateness", "lateness by rank"),
    "slow_stage": ("lateness", "lateness by rank"),
    "imbalance": ("lateness", "lateness by rank"),
    "slowdown": ("lateness", "lateness by rank"),
    "slow_channel": ("channels", "latency by channel"),
    "slow_link": ("channels", "latency by channel"),
    "data_quality": ("quality", "data quality"),
}


def _cells_as_json(cells: Cells) -> dict[str, object]:
    """Convert a heat map to lists. Totals become means of four digits, which compress better."""
    columns = dict(cells.columns)
    mean = columns.pop("total") / np.maximum(columns["n"], 1)
    unit = 10 ** np.floor(np.log10(np.maximum(mean, 1000)) - 3)
    columns["mean"] = np.rint(mean / unit) * unit
    lists = {name: column.astype(np.int64).tolist() for name, column in columns.items()}
    return {**lists, "block": cells.block}


def _format_evidence(key: str, value: object) -> str:
    """Format one value of a finding's evidence. Its key tells its unit."""
    if isinstance(value, int) and key.endswith(("_ns", "bytes")):
        return format_ns(value) if key.endswith("_ns") else format_bytes(value)
    if isinstance(value, float):
        return f"{value:.1%}" if key.startswith(("share", "slowdown")) else f"{value:.3g}"
    if isinstance(value, dict) and key == "gpu_metrics":
        return describe_metrics(value)
    if isinstance(value, dict):
        return ", ".join(f"{k} {_format_evidence(k, v)}" for k, v in value.items() if v is not None)
    if isinstance(value, list) and all(isinstance(each, int) for each in value):
        return format_ranks(value, _MAX_LISTED)
    if isinstance(value, list):
        more = ["..."] if len(value) > _MAX_LISTED else []
        return "\n".join([*(_format_evidence("", each) for each in value[:_MAX_LISTED]), *more])
    return str(value)


def _card(finding: Finding) -> dict[str, object]:
    """Return what the template needs to show one finding."""
    facts = {"ranks": finding.ranks, "victims": finding.victims} | finding.evidence
    return {
        "finding": finding,
        "cost": cost_of(finding),
        "chart": _CHARTS.get(finding.kind, _TIMELINE),
        "facts": {
            key.removesuffix("_ns").replace("_", " "): _format_evidence(key, value)
            for key, value in facts.items()
            if value not in (None, [], {})
        },
    }


def write_page(database: Database, only: Condition, report: Report, output: Path) -> None:
    from jinja2 import Environment, StrictUndefined

    findings = report.diagnosis.findings[:_MAX_FINDINGS]
    chart_data = charts(database, only, report.operations)
    excerpts = timeline_excerpts(database, only, findings)
    rows = sorted(report.operations, key=lambda row: -(row.total_ns or 0))[:_MAX_ROWS]
    data = {
        **{
            k: _cells_as_json(v) if isinstance(v, Cells) else v for k, v in vars(chart_data).items()
        },
        "bins_per_doubling": BINS_PER_DOUBLING,
        "scenes": list(map(vars, excerpts)),
        "findings": [
            {"kind": each.kind, "ranks": each.ranks[:_MAX_LISTED], "cause": each.cause}
            | {key: each.evidence.get(key) for key in ("comm", "comms", "func")}
            for each in findings
        ],
        "rows": list(map(asdict, rows)),
    }
    packed = gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6, mtime=0)
    ((worst_error_ns,),) = database.execute("SELECT max(clock_error_ns) FROM workers").fetchall()
    assets = files(__name__)
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(
        (assets / "page.html").read_text("utf-8")
    )
    page = template.render(
        name=database.metadata.path.absolute().name,
        headline=headline(report.overview),
        report=report,
        cards=list(map(_card, findings)),
        verdict=verdict_of(report.diagnosis),
        gpu_rows=[
            (
                f'{row.func} of {format_bytes(row.bytes or 0)} on "{row.comm}"',
                describe_metrics(row.gpu_metrics),
            )
            for row in rows
            if row.gpu_metrics
        ][:_MAX_LISTED],
        stalls=list(map(describe_stalls, report.stalls)),
        is_filtered=not only.is_all,
        n_series_left_out=chart_data.n_series_left_out,
        clock_error=None if worst_error_ns is None else format_ns(worst_error_ns),
        timings={row.timing for row in report.operations},
        version=__version__,
        data=base64.b64encode(packed).decode(),
        style=(assets / "page.css").read_text("utf-8"),
        scripts=[
            plotly_js(),
            *(
                (assets / f"{name}.js").read_text("utf-8")
                for name in ("drawing", "charts", "timeline", "page")
            ),
        ],
    )
    with replacing(output) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
