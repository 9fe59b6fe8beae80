"""A run's report: one self-contained page."""

from pathlib import Path
from typing import Any

from kvcache.archive import format as archive
from kvcache.files import write_whole
from kvcache.report import html, plots, timeline
from kvcache.report.summary import Row, headline, summarise
from kvcache.units import format_size


def write_report(folder: Path) -> list[Row]:
    with archive.well_formed():
        manifest = archive.read_manifest(folder)
        results = archive.read_json(folder, archive.RESULTS)
        protocol = manifest["protocol"]
        rows = summarise(protocol, results)
        points = {
            policy: [
                (row.rows_saved_share, row.verdict)
                for row in rows
                if row.policy == policy and row.verdict
            ]
            for policy in protocol["policies"]
            if policy != "none"
        }
        page = html.fill(
            html.TEMPLATES / "run.html",
            manifest=manifest,
            headline=headline([row.word for row in rows if row.policy != "none"]),
            work_plot=plots.work_against_time(points),
            sections=[_section(name, rows, manifest, results) for name in protocol["traces"]],
            shown_requests=timeline.SHOWN_REQUESTS,
        )
    write_whole(folder / archive.REPORT, page)
    return rows


def _section(
    name: str, rows: list[Row], manifest: dict[str, Any], results: dict[str, Any]
) -> dict[str, Any]:
    protocol = manifest["protocol"]
    rows = [row for row in rows if row.trace == name]
    shown = (protocol["seeds"][0], name)
    [prompts] = [each for each in results["prompts"] if (each["seed"], each["trace"]) == shown]
    first_round = {
        (trace["budget"], trace["policy"]): trace
        for trace in results["traces"]
        if (trace["round"], trace["seed"], trace["trace"]) == (0, *shown)
    }
    cached = [first_round[row.budget_bytes, row.policy] for row in rows if row.policy != "none"]
    policies = len(protocol["policies"]) - 1
    phases_ns = {
        f"{row.policy}, {format_size(row.budget_bytes)}": row.phases_ns
        for row in rows
        if not row.wrong
    }
    return {
        "name": name,
        "rows": rows,
        "scopes": list(dict.fromkeys(request["scope"] for request in prompts["requests"])),
        "notes": next(each["notes"] for each in manifest["prompts"] if each["trace"] == name),
        "phase_plot": phases_ns and plots.phase_bars(phases_ns),
        "timelines": cached
        and timeline.timelines(cached, prompts["requests"], 3 if policies == 3 else 2),
    }
