"""The report as HTML, with no script and nothing to fetch."""

import re
from collections.abc import Iterable, Iterator
from html import escape

from memguard_callbacks.causes.breakdown import Breakdown
from memguard_callbacks.escaping import printable
from memguard_callbacks.report.jobs import Job
from memguard_callbacks.report.summary import Peak, RunSummary
from memguard_callbacks.report.timeline import Timeline
from memguard_callbacks.report.wording import position
from memguard_callbacks.sizes import format_size

# Text takes the host page's colour, and the accents read on light and on dark, so that the report
# follows a notebook's theme as well as the system's.
_STYLE = """
.memguard{font:14px/1.5 system-ui,sans-serif;max-width:920px;overflow-wrap:anywhere;
 --blue:#3d86d9;--red:#e0524d;--amber:#c47d0e;--green:#2f9a5c;--violet:#9a6fe0;--rule:#8884}
.memguard h1{font-size:22px;margin:0 0 8px}
.memguard h2{font-size:16px;margin:24px 0 6px}
.memguard h3{font-size:14px;margin:0 0 4px}
.memguard p,.memguard ul{margin:4px 0}
.memguard code{font-size:13px}
.memguard small{font-size:12px;font-weight:400;opacity:.75}
.memguard section{border:1px solid var(--rule);border-radius:8px;padding:10px 14px;margin:10px 0}
.memguard .status{border:1px solid;border-radius:9px;padding:0 8px;color:var(--red)}
.memguard .finished{color:var(--green)}
.memguard .running{color:var(--blue)}
.memguard .interrupted,.memguard .stopped{color:var(--amber)}
.memguard table{border-collapse:collapse;margin:6px 0}
.memguard td{padding:1px 16px 1px 0;text-align:left;vertical-align:baseline}
.memguard td:first-child{white-space:nowrap}
.memguard .bar{width:min(160px,18vw);height:8px;border-radius:4px;background:var(--rule)}
.memguard .bar div{height:8px;min-width:2px;border-radius:4px;background:var(--blue)}
.memguard .bar .near{background:var(--red)}
.memguard figure{margin:6px 0;overflow-x:auto}
.memguard svg{width:100%;min-width:640px;height:auto;font-size:12px}
.memguard text{fill:currentColor}
.memguard .name{font-weight:600}
.memguard .end{text-anchor:end}
.memguard .middle{text-anchor:middle}
.memguard .faint{opacity:.65;font-size:11px}
.memguard .grid{stroke:var(--rule)}
.memguard polygon{fill:var(--blue);opacity:.16}
.memguard polyline{fill:none;stroke:var(--blue);stroke-width:2;stroke-linejoin:round}
.memguard polygon.workers,.memguard text.workers{fill:var(--violet)}
.memguard polyline.workers{stroke:var(--violet)}
.memguard polyline.taken{stroke:#888;stroke-width:1.5;stroke-dasharray:1 3}
.memguard line.limit{stroke:var(--red);stroke-width:1.5;stroke-dasharray:6 4}
.memguard text.limit{fill:var(--red)}
.memguard .fold{stroke:currentColor;opacity:.6}
.memguard .key{display:inline-block;width:10px;height:10px;border-radius:2px;margin-right:6px}
.memguard .parts td:nth-child(2){text-align:right;white-space:nowrap}
.memguard .event line{stroke:var(--amber);stroke-dasharray:2 3}
.memguard .event circle{fill:var(--amber)}
"""
_COLOURS = {
    "activations": "#3d86d9",
    "weights": "#2f9a5c",
    "gradients": "#8cc152",
    "optimizer": "#1fa8a8",
    "outputs": "#c47d0e",
    "variables": "#e8b33c",
    "growth": "#e0524d",
    "workers": "#9a6fe0",
    "fragments": "#d77fb4",
    "other_processes": "#6b6f9e",
    "rest": "#999",
}
_BAR_WIDTH = 880


def page(body: str) -> str:
    """Wrap a fragment into a file of its own."""
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        '<meta name="color-scheme" content="light dark"><title>MemGuard report</title>'
        "<style>body{max-width:920px;margin:24px auto;padding:0 16px}</style>"
        f"</head><body>{body}</body></html>"
    )


def fragment(
    *,
    advice: list[str],
    processes: list[list[RunSummary]],
    jobs: list[Job],
    shown: list[Job],
    notes: list[str],
) -> str:
    """Return HTML with timelines for each process, and a section for each job that is `shown`."""
    parts = ["<h1>MemGuard report</h1>"]
    if advice:
        parts += ["<h2>What to change</h2><ul>", *(_tag("li", line) for line in advice), "</ul>"]
    fullest = {job.fullest for job in jobs}
    sections = {job.fullest: job for job in shown}
    for runs in processes:
        if fullest.isdisjoint(runs):  # Another rank speaks for each of its jobs.
            continue
        start = runs[0].history.start
        parts.append(_tag("h2", f"Process {start['pid']} on {start['host']}"))
        parts += _timelines(runs)
        parts += [_section(sections[run]) for run in runs if run in sections]
    parts += [_tag("p", note) for note in notes]
    return f'<div class="memguard"><style>{_STYLE}</style>{"".join(parts)}</div>'


def _timelines(runs: list[RunSummary]) -> Iterator[str]:
    """Draw host and device memory, and whatever else grew or filled."""
    peaks = [peak for run in runs for peak in run.peaks]
    gauges = [peak.gauge for peak in peaks if peak.gauge.kind in ("host", "device")]
    gauges += [p.gauge for p in peaks if p.share >= 0.5 and p.gauge.kind != "gpu"]
    gauges += [growth.gauge for run in runs for growth in run.growths]
    for gauge in dict.fromkeys(gauges):
        yield f"<figure>{Timeline(runs, gauge).svg()}</figure>"


def _section(job: Job) -> str:
    run, breakdown = job.fullest, job.worst.breakdown
    task, events = run.history.start["task"], job.events
    figures: list[tuple[str, ...]] = [
        (_text(peak.gauge.label), _bar(peak), _text(f"peak {peak}")) for peak in run.peaks
    ]
    figures += [(_text(label), _text(value)) for label, value in job.counts]
    happenings = [
        (
            _tag("b", event["kind"]),
            _text(event["message"])
            + (" " + _tag("small", position(event, task)) if event.get("step") else ""),
        )
        for event in events
    ]
    more = job.event_count - len(events)
    return (
        f'<section><h3>{_text(job.title)} <span class="status {escape(printable(job.status))}">'
        f"{_text(job.status)}</span> {_tag('small', run.started)}</h3>"
        f"{_tag('p', ' '.join(job.story))}{_table(figures)}"
        f"{_breakdown(breakdown) if breakdown else ''}{_table(happenings)}"
        f"{_tag('p', f'{more:,} more events were not kept.') if more else ''}</section>"
    )


def _breakdown(breakdown: Breakdown) -> str:
    """Draw the parts of a step's memory end to end against the limit, with their key."""
    total, limit = breakdown.total or 1, breakdown.limit or 0
    is_near = 0 < limit <= 5 * total  # Under a distant limit the parts would be slivers.
    scale, left, shapes, key = (_BAR_WIDTH - 2) / max(total, limit * is_near), 0.0, [], []
    for part in breakdown.large_parts:
        colour, width = _COLOURS[part.kind], part.size * scale
        shapes.append(
            f'<rect x="{left:.1f}" y="20" width="{max(width - 1, 1):.1f}" height="26" rx="2"'
            f' fill="{colour}"><title>{part.label}: {part.amount}</title></rect>'
        )
        swatch = f'<span class="key" style="background:{colour}"></span>'
        key.append((swatch + part.label, part.amount, _text(part.detail)))
        left += width
    if is_near:
        x, anchor = limit * scale, "end " * (limit * scale > 120)
        shapes.append(f'<line class="limit" x1="{x:.1f}" y1="16" x2="{x:.1f}" y2="52"/>')
        shapes.append(
            f'<text class="{anchor}limit" x="{x:.1f}" y="12">limit {format_size(limit)}</text>'
        )
    return (
        f"<p>{_tag('b', breakdown.title)}</p><figure>"
        f'<svg viewBox="0 0 {_BAR_WIDTH} 54" role="img" aria-label="The parts of a step\'s memory">'
        f'{"".join(shapes)}</svg></figure><div class="parts">{_table(key)}</div>'
        f"{_tag('small', breakdown.footnote)}"
    )


def _bar(peak: Peak) -> str:
    style = "near" if peak.share >= 0.9 else ""
    return (
        f'<div class="bar"><div class="{style}" style="width:{min(peak.share, 1):.0%}"></div></div>'
    )


def _table(rows: Iterable[tuple[str, ...]]) -> str:
    body = "".join("<tr><td>" + "</td><td>".join(row) + "</td></tr>" for row in rows)
    return f"<table>{body}</table>" if body else ""


def _tag(name: str, text: str) -> str:
    return f"<{name}>{_text(text)}</{name}>"


def _text(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(printable(text)))
