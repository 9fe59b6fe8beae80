"""The findings page: what the stored results say, in one place."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import quote, urlencode

from asvtools.results import Run
from kvcache.report import html, plots
from kvcache.report.summary import Summary, headline
from kvcache.stats import judge

_GRID = "grid.Grid"
_AXES = ("trace", "budget", "policy")
_MEASURES = (
    "track_max_error",
    "track_resident_bytes",
    "track_hits",
    "track_projected_rows",
    "time_trace",
)


def study_lines(run: Run, study: str) -> list[Summary]:
    """The four measures for `grid.Grid`, or for a class made from it."""
    columns = {name: run.grouped(f"{study}.{name}", *_AXES) for name in _MEASURES}
    ratios = run.grouped(f"{study}.track_time_vs_none", *_AXES)
    failures: dict[tuple[Any, ...], bool] = defaultdict(bool)
    for name, values in run.values.items():
        if name.startswith(f"{study}."):
            for params, value in values:
                failures[tuple(params[axis] for axis in _AXES)] |= value is None
    traces = list(dict.fromkeys(trace for trace, _, _ in failures))
    lines = []
    for key in sorted(failures, key=lambda key: (traces.index(key[0]), key[1])):
        trace, budget_bytes, policy = key
        error, held_bytes, hits, rows, time_s = (
            (max if name == "track_max_error" else median)(column[key]) if key in column else None
            for name, column in columns.items()
        )
        baseline = columns["track_projected_rows"].get((trace, budget_bytes, "none"))
        timed = key in ratios and policy != "none" and not failures[key]
        lines.append(
            Summary(
                trace,
                budget_bytes,
                policy,
                fault="failed" if failures[key] else None,
                error=error,
                held_bytes=held_bytes,
                hits=hits,
                rows_saved_share=1 - rows / median(baseline) if rows and baseline else None,
                time_ns=time_s and time_s * 1e9,
                verdict=judge(ratios[key]) if timed else None,
            )
        )
    return lines


def graph_link(benchmark: str, x_axis: str = "", **params: object) -> str:
    query = {f"p-{name}": repr(value) for name, value in params.items()}
    query |= {"x-axis": x_axis} if x_axis else {}
    return f"index.html#{benchmark}?{urlencode(query, quote_via=quote)}".rstrip("?")


def _newest(runs: list[Run], benchmark: str) -> Run | None:
    """The last commit that has this benchmark, in its fullest run, with a NumPy pin if it can."""
    having = [run for run in runs if run.values.get(benchmark)]
    return max(
        (run for run in having if run.commit == having[-1].commit),
        key=lambda run: (len(run.values[benchmark]), bool(run.params.get("numpy"))),
        default=None,
    )


def _curves(run: Run, benchmark: str, x_axis: str, *names: str) -> dict[tuple[Any, ...], Any]:
    curves = defaultdict(list)
    for (x, *key), values in run.grouped(benchmark, x_axis, *names).items():
        curves[tuple(key)].append((x, median(values)))
    return curves


def _grid(runs: list[Run]) -> dict[str, Any] | None:
    run = _newest(runs, f"{_GRID}.track_time_vs_none")
    if not run:
        return None
    lines = study_lines(run, _GRID)
    return {
        "run": run,
        "lines": lines,
        "headline": headline(lines),
        "plot": plots.work_against_time(lines),
    }


def _workloads(runs: list[Run]) -> dict[str, Any] | None:
    run = _newest(runs, "workloads.Workloads.track_time_vs_none")
    return {"run": run, "lines": study_lines(run, "workloads.Workloads")} if run else None


def break_even(runs: list[Run]) -> dict[str, Any] | None:
    name = "break_even.BreakEven.track_hit_vs_none"
    run = _newest(runs, name)
    if not run:
        return None
    curves = _curves(run, name, "prefix", "width")
    labelled = {f"hit, width {width}": points for (width,), points in curves.items()}
    # Misses cost the most at the narrowest width, so that one stands for them all.
    misses = _curves(run, name.replace("hit", "miss"), "prefix", "width")
    labelled |= {f"miss, width {key[0]}": misses[key] for key in sorted(misses)[:1]}
    return {
        "run": run,
        "link": graph_link(name, "prefix"),
        "plot": plots.break_even_curves(
            labelled, "One request with a 32-token suffix: paged-lru on the NumPy decoder"
        ),
        "wins": run.grouped("break_even.ShortestWin.track_shortest_prefix", "policy", "width"),
    }


def _first_token(runs: list[Run], benchmarks: Any) -> list[dict[str, Any]]:
    sections = []
    for name in benchmarks:
        if re.fullmatch(r"first_token\..*vs_none", name) and (run := _newest(runs, name)):
            curves = {key[0]: each for key, each in _curves(run, name, "prefix", "method").items()}
            curves.pop("none", None)
            plot = plots.break_even_curves(curves, benchmarks[name]["pretty_name"])
            sections.append({"run": run, "link": graph_link(name, "prefix"), "plot": plot})
    return sections


def _hit_rates(runs: list[Run]) -> list[dict[str, Any]]:
    sections = []
    for study, axis, unit_bytes in (
        ("Files", "budget_gib", 2**30),
        ("Generated", "budget_mib", 2**20),
    ):
        name = f"hit_rates.{study}.track_hit_rate"
        if run := _newest(runs, name):
            by_trace: dict[str, dict[str, Any]] = defaultdict(dict)
            for (trace, policy), points in _curves(run, name, axis, "trace", "policy").items():
                by_trace[trace][policy] = [(x * unit_bytes, rate) for x, rate in points]
            figures = [plots.hit_rate_curves(each, None, trace) for trace, each in by_trace.items()]
            sections.append({"run": run, "link": graph_link(name, axis), "plots": figures})
    return sections


def _environments(runs: list[Run]) -> dict[str, Any]:
    """The newest grid of each machine and environment: `none`'s time, and each policy's ratios."""
    name = f"{_GRID}.track_time_vs_none"
    newest = {(run.machine, run.environment): run for run in runs if run.values.get(name)}
    columns: list[dict[str, Any]] = [
        {
            "run": run,
            "none_s": run.grouped(f"{_GRID}.time_trace", "policy").get(("none",)),
            "ratios": {key[0]: each for key, each in run.grouped(name, "policy").items()},
        }
        for _, run in sorted(newest.items())
    ]
    policies = dict.fromkeys(policy for column in columns for policy in column["ratios"])
    return {"columns": columns, "policies": [policy for policy in policies if policy != "none"]}


def description(benchmark: dict[str, Any]) -> str:
    found = re.search(r'"""(.*?)"""', benchmark["code"], re.DOTALL)
    return found[1] if found else ""


def findings_page(runs: list[Run], benchmarks: Any) -> bytes:
    return html.fill(
        Path(__file__).with_name("findings.html"),
        grid=_grid(runs),
        workloads=_workloads(runs),
        break_even=break_even(runs),
        first_token=_first_token(runs, benchmarks),
        hit_rates=_hit_rates(runs),
        environments=_environments(runs),
        benchmarks=benchmarks,
        description=description,
        graph_link=graph_link,
        median=median,
    )
