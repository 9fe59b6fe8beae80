"""Adds the findings page to `asv publish`. Every asv command loads this, so it imports little."""

from itertools import product
from pathlib import Path
from typing import Any

from asv.graph import Graph
from asv.publishing import OutputPublisher

_FIRST_LINK = '<li id="nav-li-" '


class Findings(OutputPublisher):  # type: ignore[misc]  # asv has no type annotations
    name = "findings"
    button_label = "Findings"
    description = "Does the cache make requests wait less?"
    order = 10

    @classmethod
    def publish(cls, conf: Any, repo: Any, benchmarks: Any, graphs: Any, revisions: Any) -> None:
        from asvtools.findings import break_even, findings_page
        from asvtools.results import load_runs
        from kvcache.report.plots import render

        site = Path(conf.html_dir)
        # Commits of one second have the same date, so asv's revision numbers give the order.
        runs = [run for run in load_runs(conf) if run.commit in revisions]
        runs.sort(key=lambda run: (revisions[run.commit], run.machine, run.environment))
        (site / "findings.html").write_bytes(findings_page(runs, benchmarks))
        if section := break_even(runs):  # the README's plot is a copy of this
            (site / "break-even.png").write_bytes(render(section["plot"], "png"))
        _fill_missing_graphs(site, benchmarks, graphs)
        index = (site / "index.html").read_text("utf-8")
        link = '<li><a href="findings.html"><b>Findings</b></a></li>\n'
        (site / "index.html").write_text(index.replace(_FIRST_LINK, link + _FIRST_LINK), "utf-8")


def _fill_missing_graphs(site: Path, benchmarks: Any, graphs: Any) -> None:
    """asv's pages fetch a graph for every environment, also one that never ran the benchmark."""
    environments = {str(graph.params): graph.params for _, graph in graphs}
    for name, params in product(benchmarks, environments.values()):
        path = site / f"{Graph(name, params).path}.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("[]")
