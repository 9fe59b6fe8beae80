"""The step that `asv publish` gains. Every asv command loads this, so it imports little."""

import json
from dataclasses import replace
from itertools import product
from pathlib import Path

from asv.config import Config
from asv.graph import Graph, GraphSet
from asv.publishing import OutputPublisher
from asv.repo import Repo

from asvtools.cells import Benchmark

_FIRST_LINK = '<li id="nav-li-" '


class Findings(OutputPublisher):  # type: ignore[misc]  # asv has no type annotations
    name = "findings"
    button_label = "Findings"
    description = "Does the cache make requests wait less?"
    order = 0  # before asv's own pages, which then lack the benchmarks that this one takes out

    @classmethod
    def publish(
        cls,
        conf: Config,
        repo: Repo,
        benchmarks: dict[str, Benchmark],
        graphs: GraphSet,
        revisions: dict[str, int],
    ) -> None:
        from asvtools.site import findings, lengths
        from kvcache.report.plots import render

        site, evidence = Path(conf.html_dir), findings.stored_evidence(conf)
        # A commit of another branch has no points in the graphs.
        drawn = revisions.keys() & set().union(*map(repo.get_branch_commits, conf.branches))
        evidence = replace(
            evidence,
            runs=[run for run in evidence.runs if run.commit in drawn],
            environment_settings=sorted(graphs.get_params().keys() - {"branch"}),
        )
        (site / "findings.html").write_bytes(findings.findings_page(evidence))
        if (run := evidence.fullest(lengths.HIT)) and run.matching(lengths.HIT):
            plot = lengths.break_even_plot(run, compact=False)  # the README has a copy
            (site / "break-even.png").write_bytes(render(plot, "png"))
        views = {name: link for name in benchmarks if (link := evidence.usual_link(name))}
        for name in [each for each in benchmarks if not _has_points(graphs, each)]:
            del benchmarks[name]
        _fill_missing_graphs(site, benchmarks, graphs)
        _extend_index(site, views)


def _has_points(graphs: GraphSet, name: str) -> bool:
    return any(graph.get_data() for graph in graphs.get_graph_group(name))


def _fill_missing_graphs(site: Path, benchmarks: dict[str, Benchmark], graphs: GraphSet) -> None:
    """asv's pages fetch a graph for every environment, also one that never ran the benchmark."""
    environments = {str(graph.params): graph.params for _, graph in graphs}
    for name, params in product(benchmarks, environments.values()):
        path = site / f"{Graph(name, params).path}.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("[]")


def _extend_index(site: Path, views: dict[str, str]) -> None:
    hashes = {name: link.removeprefix("index.html") for name, link in views.items()}
    script = Path(__file__).with_name("views.js").read_text("utf-8")
    (site / "views.js").write_text(f"const usualViews = {json.dumps(hashes)};\n{script}", "utf-8")
    link = '<li><a href="findings.html"><b>Findings</b></a></li>\n'
    index = (site / "index.html").read_text("utf-8").replace(_FIRST_LINK, link + _FIRST_LINK)
    index = index.replace("</head>", '<script src="views.js"></script>\n</head>')
    (site / "index.html").write_text(index, "utf-8")
