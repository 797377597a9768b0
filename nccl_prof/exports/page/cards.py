"""Prepares each finding for the HTML page: its figures, and the links to its evidence.

A *finding* is one fault that the diagnosis found, and its *card* is the box that shows it. Its
*place* is its index among the page's findings.
"""

from dataclasses import dataclass
from urllib.parse import urlencode

from nccl_base.units import format_bytes, format_ns, format_ranks, named_ranks
from nccl_prof.analysis.gpu_use import describe_metrics
from nccl_prof.diagnosis.findings import Finding, cost_of
from nccl_prof.exports.page.step_charts import REFERENCE_OF_KIND, is_from_summaries

_MAX_LISTED = 12
# A label lists at most this many ranks or ranges of ranks. A longer list does not fit on a chart.
_MAX_PARTS_IN_LABEL = 2


@dataclass(frozen=True)
class Link:
    text: str
    href: str


@dataclass(frozen=True)
class Card:
    """Holds what the page shows of one finding."""

    finding: Finding
    label: str  # A few words that stand for it on a chart.
    cost: str
    links: list[Link]
    figures: dict[str, str]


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


def _label(finding: Finding) -> str:
    """Return a few words that stand for a finding on a chart, such as "slow rank 3"."""
    ranks = f"{len(finding.ranks):,} ranks"
    if format_ranks(finding.ranks, _MAX_PARTS_IN_LABEL) == format_ranks(finding.ranks):
        ranks = named_ranks(finding.ranks) if finding.ranks else ""
    labels = {
        "straggler": f"slow {ranks}" if ranks.startswith("rank") else f"{ranks} are slow",
        "slow_stage": f"slow stage {finding.cause}",
        "imbalance": "pauses" if finding.cause == "pauses" else "uneven work",
        "slowdown": "the whole job is slower",
        "slow_channel": f"slow channel {finding.cause}",
        "slow_link": f"slow link of {ranks}",
        "hang": "the job stops",
    }
    return labels.get(finding.kind, finding.kind.replace("_", " "))


def _link(text: str, section: str, **view: object) -> Link:
    """Return a link to a section. page.js reads what to show from the address's fragment."""
    return Link(text, f"#{urlencode({'at': section, **view})}")


def _evidence_links(finding: Finding, place: int, sections: set[str]) -> list[Link]:
    """Return links to the charts that show a finding, among the `sections` that the page has."""
    if is_from_summaries(finding):
        return []
    if finding.kind == "hang":
        calls = [_link("Show the last calls", "last-calls")] if "last-calls" in sections else []
        return [_link("Show where the job stopped", "ending"), *calls]
    if finding.kind == "data_quality":
        return [_link("Show data quality", "quality")]
    if finding.kind in ("slow_channel", "slow_link"):
        comms = finding.evidence.get("comms", [])
        only = {"comm": comms[0]} if len(comms) == 1 else {}
        return [_link("Show latency by channel", "channels", finding=place, **only)]
    if finding.kind == "slowdown" and finding.cause == "network":
        return [_link("Show step time", "step-time")] if "step-time" in sections else []
    if finding.kind not in REFERENCE_OF_KIND:
        return []
    if "own-time" not in sections:
        return [_link("Show lateness by rank", "lateness", finding=place)]
    reference = REFERENCE_OF_KIND[finding.kind].value
    return [_link("Show own time by rank", "own-time", finding=place, reference=reference)]


def card_of(finding: Finding, place: int, sections: set[str], example: int | None) -> Card:
    """Make the card for a finding. `place` is its index among the page's findings.

    `sections` has the names of the page's optional sections. `example` is the index of the timeline
    excerpt that shows the finding, if there is one.
    """
    links = _evidence_links(finding, place, sections)
    if example is not None:
        links.append(_link("Show an example on the timeline", "timeline", excerpt=example))
    facts = {"ranks": finding.ranks, "victims": finding.victims} | finding.evidence
    figures = {
        key.removesuffix("_ns").replace("_", " "): _format_evidence(key, value)
        for key, value in facts.items()
        if value not in (None, [], {})
    }
    return Card(finding, _label(finding), cost_of(finding), links, figures)
