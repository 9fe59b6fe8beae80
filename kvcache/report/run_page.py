"""A run's report: one self-contained page."""

from kvcache.archive.read import Archive
from kvcache.report import html, plots, timeline
from kvcache.report.run_rows import Row, prompts_of
from kvcache.report.summary import headline
from kvcache.units import format_size


def run_page(archive: Archive, rows: list[Row]) -> bytes:
    return html.fill(
        html.TEMPLATES / "run.html",
        manifest=archive.manifest,
        headline=headline(rows),
        work_plot=plots.work_against_time(rows),
        sections=[_section(archive, name, rows) for name in archive.manifest.protocol.traces],
        marks=timeline.MARKS.values(),
        shown_requests=timeline.SHOWN_REQUESTS,
    )


def _section(archive: Archive, name: str, rows: list[Row]) -> dict[str, object]:
    protocol, results = archive.manifest.protocol, archive.results
    rows = [row for row in rows if row.trace == name]
    shown = (protocol.seeds[0], name)
    prompts = prompts_of(archive, *shown)
    first_round = {
        (trace.budget, trace.policy): trace
        for trace in results.traces
        if (trace.round, trace.seed, trace.trace) == (0, *shown)
    }
    cached = [first_round[row.budget_bytes, row.policy] for row in rows if row.policy != "none"]
    phases_ns = {
        f"{row.policy}, {format_size(row.budget_bytes)}": row.phases_ns
        for row in rows
        if not row.fault
    }
    return {
        "name": name,
        "rows": rows,
        "scopes": list(dict.fromkeys(request.scope for request in prompts)),
        "notes": next(each.notes for each in archive.manifest.prompts if each.trace == name),
        "phase_plot": phases_ns and plots.phase_bars(phases_ns),
        "timelines": [timeline.timeline(each, prompts) for each in cached],
    }
