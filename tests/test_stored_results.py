"""The results in the repository, and those that version 0.1 stored."""

import json
import math
import re
import shlex
import shutil
from itertools import product

import pytest
from asv.graph import Graph
from asv_runner.discovery import disc_benchmarks

from asvtools.site.others import description
from tests.support import RELEASED, ROOT, Checkout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    checkout = Checkout(tmp_path_factory.mktemp("stored"), with_history=True)
    checkout.module("asv", "publish")
    return checkout


def published(checkout, name):
    return json.loads((checkout.root / ".asv/html" / name).read_bytes())


def test_every_released_value_is_in_a_graph(checkout):
    index, checked = published(checkout, "index.json"), 0
    revisions = {commit: int(number) for number, commit in index["revision_to_hash"].items()}
    for path in checkout.run("git", "ls-tree", "-r", "--name-only", RELEASED, "results").split():
        file = json.loads(checkout.run("git", "show", f"{RELEASED}:{path}"))
        place = {name: file.get("params", {}).get(name) for name in index["params"]}
        graphs = {}
        for name, (values, axes, *_) in file.get("results", {}).items():
            for combination, value in zip(product(*axes), values, strict=True):
                if math.isnan(value):
                    continue
                moved = name.startswith("grid.") and re.match("'(paged|adaptive)", combination[0])
                now = name.replace("Grid", "Paged") if moved else name
                if now not in graphs:
                    graph = Graph.get_file_path(place | {"branch": "HEAD"}, now)
                    drawn = dict(published(checkout, f"{graph}.json"))[
                        revisions[file["commit_hash"]]
                    ]
                    combinations = product(*index["benchmarks"][now]["params"])
                    graphs[now] = dict(zip(combinations, drawn if axes else [drawn], strict=True))
                assert graphs[now][combination] == value
                checked += 1
    assert checked > 30_000


def test_the_history_is_small_and_spans_commits_environments_and_studies(checkout):
    index = published(checkout, "index.json")
    assert len(index["revision_to_hash"]) >= 7
    assert {"2.2.6", ""} <= set(index["params"]["numpy"])
    assert len(index["params"]["python"]) >= 2
    studies = {name.partition(".")[0] for name in index["benchmarks"]}
    assert {"reading", "explaining", "simulated", "scorecard", "live"} <= studies
    assert sum(path.stat().st_size for path in (ROOT / "results").rglob("*.json")) < 5_000_000


def test_commits_that_touched_no_timed_code_have_no_regressions(checkout):
    commits = published(checkout, "index.json")["revision_to_hash"]
    for *_, jumps in published(checkout, "regressions.json")["regressions"]:
        assert not any(commits[str(after)].startswith("39729b7") for _, after, *_ in jumps)


def test_the_readmes_compare_line_is_short_and_works_beside_another_machine(checkout):
    mine = shutil.copytree(checkout.root / "results/epyc-2core", checkout.root / "results/mine")
    for path in mine.iterdir():
        path.write_text(path.read_text().replace("epyc-2core", "mine"))
    readme = (ROOT / "README.md").read_text("utf-8")
    line = re.search(r"^asv (compare .*?)( +#.*)?$", readme, re.MULTILINE)
    printed = checkout.module("asv", *shlex.split(line[1]))
    assert re.search(r"^\| [-+] ", printed, re.MULTILINE)
    assert len(printed.splitlines()) <= 48


def test_every_benchmark_has_a_name_a_unit_and_a_description():
    benchmarks = list(disc_benchmarks(str(ROOT / "benchmarks")))
    assert len({each.pretty_name for each in benchmarks} - {None}) == len(benchmarks) > 30
    for each in benchmarks:
        assert each.unit != "unit"
        assert description({"code": each.code})
        assert len(each.version) < 8, "without a set version, a changed comment drops the history"
