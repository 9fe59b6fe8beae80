"""What `--out` writes: a page, the same figures as JSON, and a row for each request."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path

from kvcache.explain.results import Explanation
from kvcache.files import staged, to_json, write_whole
from kvcache.replay.results import ReplayResult
from kvcache.report import explanation, html, plots, sentences
from kvcache.serving.compare import compare
from kvcache.serving.results import Simulation
from kvcache.serving.scenario import Scenario
from kvcache.serving.served import Column, Served
from kvcache.traces.groups import value_of
from kvcache.traces.trace import Trace
from kvcache.units import spreadsheet_safe

PAGE, SUMMARY, REQUESTS = "report.html", "summary.json", "requests.csv"
_COLUMNS = ("arrival_s", "cached_tokens", "ttft_s", "total_s", "queue_s", "preemptions", "replica")


def write_simulation(
    out: Path, simulation: Simulation, trace: Trace, by: Sequence[str], served: Sequence[Served]
) -> None:
    comparison, names = compare(simulation.results), sentences.labels(simulation)
    curves = {
        names[each.scenario]: [(point.load, point.ttft_s) for point in each.load_curve or ()]
        for each in comparison.highlights
    }
    page = html.fill(
        html.TEMPLATES / "simulate.html",
        simulation=simulation,
        comparison=comparison,
        names=names,
        words=sentences,
        plot=plots.ttft_against_load(curves, simulation.target, comparison.today),
    )
    with staged(out) as folder:
        write_whole(folder / PAGE, page)
        write_whole(folder / SUMMARY, to_json(simulation).encode())
        _write_requests(
            folder / REQUESTS,
            [each.scenario for each in simulation.results],
            served,
            trace,
            ["scope", *by],
        )


def _write_requests(
    path: Path,
    scenarios: Sequence[Scenario],
    served: Sequence[Served],
    trace: Trace,
    fields: list[str],
) -> None:
    fields = list(dict.fromkeys(fields))
    groups = [
        [spreadsheet_safe(value_of(each, field) or "") for each in trace.requests]
        for field in fields
    ]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(
            [*Scenario.__dataclass_fields__, "request", *_COLUMNS, *map(spreadsheet_safe, fields)]
        )
        for scenario, record in zip(scenarios, served, strict=True):
            axes = [
                spreadsheet_safe(each) if isinstance(each, str) else each
                for each in vars(scenario).values()
            ]
            columns = [
                cells(getattr(record, name), whole=not name.endswith("_s")) for name in _COLUMNS
            ]
            writer.writerows(
                (*axes, *row)
                for row in zip(range(len(trace.requests)), *columns, *groups, strict=True)
            )


def cells(values: Column, whole: bool) -> list[float | None]:
    return [
        None if math.isnan(each) else int(each) if whole else each
        for each in values.round(6).tolist()
    ]


def write_replay(out: Path, result: ReplayResult) -> None:
    plot = plots.hit_rate_curves(result.curves, result.ceiling, "", compact=True)
    _write(out, html.fill(html.TEMPLATES / "replay.html", result=result, plot=plot), result)


def write_explanation(out: Path, result: Explanation) -> None:
    _write(
        out, html.fill(html.TEMPLATES / "explain.html", result=result, words=explanation), result
    )


def _write(out: Path, page: bytes, result: object) -> None:
    with staged(out) as folder:
        write_whole(folder / PAGE, page)
        write_whole(folder / SUMMARY, to_json(result).encode())
