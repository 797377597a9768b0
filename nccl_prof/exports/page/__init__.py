"""Writes a report as one HTML file that needs no network."""

from importlib.resources import files
from pathlib import Path

from nccl_base.units import counted, format_bytes, format_ns, format_ranks
from nccl_prof._version import __version__
from nccl_prof.analysis.facts import TraceFacts
from nccl_prof.analysis.filters import Condition
from nccl_prof.analysis.gpu_use import describe_metrics, describe_stalls
from nccl_prof.analysis.latency import Report
from nccl_prof.analysis.overview import LOSS_CAUSES, headline
from nccl_prof.analysis.steps.accounting import Account
from nccl_prof.diagnosis.findings import verdict_of
from nccl_prof.exports.output import replacing
from nccl_prof.exports.page.cards import card_of
from nccl_prof.exports.page.data import PageData
from nccl_prof.exports.page.hang import shared_stacks
from nccl_prof.exports.page.plotly_js import plotly_js
from nccl_prof.sql.database import Database

# These limits keep the page small, however large the job is.
_MAX_FINDINGS = 20
_MAX_GPU_ROWS = 12
_MAX_RANK_GROUPS = 100
# Notes of these kinds mean that a part of the job is missing, so they go at the top of the page.
_URGENT_NOTES = {"no_clean_end", "truncated", "missing_ranks", *LOSS_CAUSES}
# These share one global scope, and each uses what the earlier ones define.
_SCRIPTS = (
    "values",
    "keyboard",
    "drawing",
    "heat_map",
    "step_charts",
    "charts",
    "timeline",
    "table",
    "page",
)


def _warnings(report: Report) -> list[str]:
    """Return the urgent notes on the trace's data that no finding states already."""
    findings = report.diagnosis.findings[:_MAX_FINDINGS]
    stated = {note for finding in findings for note in finding.evidence.get("notes", [])[:1]}
    notes = report.overview.notes
    return [n.message for n in notes if n.kind in _URGENT_NOTES and n.message not in stated]


def write_page(
    database: Database,
    only: Condition,
    report: Report,
    account: Account,
    facts: TraceFacts,
    output: Path,
) -> None:
    """Render page.html, with its styles, scripts and data inside it, and write it to `output`.

    `only` is the user's filters, and `account` holds what is known about the job's steps.
    """
    from jinja2 import Environment, StrictUndefined

    findings = report.diagnosis.findings[:_MAX_FINDINGS]
    data = PageData(database, only, report, account, findings)
    last_calls = report.diagnosis.last_calls[:_MAX_RANK_GROUPS]
    optional = {
        "step-time": data.has_step_time,
        "own-time": data.has_own_time,
        "ending": data.ending is not None,
        "last-calls": bool(last_calls),
    }
    sections = {name for name, is_there in optional.items() if is_there}
    example_of = {each.finding: place for place, each in enumerate(data.excerpts)}
    cards = [card_of(each, at, sections, example_of.get(at)) for at, each in enumerate(findings)]
    blamed = {rank for each in findings if each.kind == "hang" for rank in each.ranks}
    ((worst_error_ns,),) = database.execute("SELECT max(clock_error_ns) FROM workers").fetchall()
    assets = files(__name__)
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"time": format_ns, "ranks": format_ranks, "counted": counted}
    page = environment.from_string((assets / "page.html").read_text("utf-8")).render(
        name=database.metadata.path.absolute().name,
        headline=headline(report.overview),
        report=report,
        warnings=_warnings(report),
        cards=cards,
        verdict=verdict_of(report.diagnosis),
        sections=sections,
        last_calls=last_calls,
        blamed=blamed,
        stacks=shared_stacks(facts, blamed) if last_calls else [],
        n_comms_of_family={each.name: each.n_comms for each in report.shape.families},
        gpu_rows=[
            (
                f'{row.func} of {format_bytes(row.bytes or 0)} on "{row.comm}"',
                describe_metrics(row.gpu_metrics),
            )
            for row in data.rows
            if row.gpu_metrics
        ][:_MAX_GPU_ROWS],
        stalls=list(map(describe_stalls, report.stalls)),
        is_filtered=not only.is_all,
        n_series_left_out=data.charts.n_series_left_out,
        clock_error=None if worst_error_ns is None else format_ns(worst_error_ns),
        timings={row.timing for row in report.operations},
        version=__version__,
        data=data.packed(cards),
        style=(assets / "page.css").read_text("utf-8"),
        scripts=[plotly_js(), *((assets / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)],
    )
    with replacing(output) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
