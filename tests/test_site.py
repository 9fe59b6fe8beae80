"""The site that `asv publish` makes from the committed results."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from asv_runner.discovery import disc_benchmarks

from asvtools.findings import description
from tests.support import ROOT

NPM_PACKAGES = (
    "jquery@3.3.1 bootstrap@3.1.1 flot@0.8.3 flot-orderbars@1.0.0 blueimp-md5@2.19.0 "
    "stupid-table-plugin@1.1.3"
)


def asv(clone, *arguments):
    command = [sys.executable, "-m", "asv", *arguments]
    return subprocess.run(command, cwd=clone, check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    if not (ROOT / ".git").exists() or (ROOT / ".git/shallow").exists():
        pytest.skip("needs the git history")
    clone = tmp_path_factory.mktemp("site") / "clone"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    asv(clone, "publish")
    return clone


@pytest.fixture(scope="module")
def site(clone, tmp_path_factory):
    """Its address. The libraries that it loads from the web come from npm instead."""
    if not shutil.which("npm"):
        pytest.skip("needs npm")
    folder = shutil.copytree(clone / ".asv/html", tmp_path_factory.mktemp("served") / "html")
    install = f"npm install --silent --ignore-scripts --prefix . {NPM_PACKAGES}"
    subprocess.run(install.split(), cwd=folder, check=True)

    def local(match):
        name = match[2].rpartition("/")[2].replace("-3.3.1", "")
        found = next(
            path
            for each in (name, name.replace(".min", ""))
            for path in sorted(folder.glob(f"node_modules/**/{each}"), key=lambda p: len(p.parts))
        )
        return f'{match[1]}="{found.relative_to(folder).as_posix()}"'

    index = (folder / "index.html").read_text()
    index = re.sub(r'(src|href)="(https://[^"]+)" integrity="[^"]+"', local, index)
    (folder / "index.html").write_text(index)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    ) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_index_leads_to_the_findings_and_on_to_a_graph_across_commits(page, site):
    page.goto(f"{site}/index.html")
    page.wait_for_selector("#summarygrid-display .benchmark-container")
    for _ in range(8):  # thumbnails load as they come into view
        page.mouse.wheel(0, 600)
        page.wait_for_timeout(200)
    page.click("text=Findings")
    assert "configurations, slower in" in page.inner_text(".lead")
    assert page.locator("#environments thead th").count() >= 3
    assert all(page.evaluate("[...document.images].map(image => image.naturalWidth > 0)"))
    page.click("tbody a:text-is('longest')")
    page.wait_for_selector("#main-graph canvas")
    page.wait_for_load_state("networkidle")
    curves = page.evaluate("$('#main-graph').data('plot').getData().map(c => [c.label, c.data])")
    assert max(sum(value is not None for _, value in points) for _, points in curves) >= 5
    page.goto(f"{site}/index.html#first_token.SmolLm2Cpu.track_first_token")
    page.wait_for_timeout(1000)
    page.goto(f"{site}/index.html#/regressions")
    page.wait_for_selector("#regressions-display")
    page.wait_for_load_state("networkidle")


def test_the_history_is_small_and_spans_commits_and_environments(clone):
    index = json.loads((clone / ".asv/html/index.json").read_text())
    assert len(index["revision_to_hash"]) >= 5
    assert {"2.2.6", ""} <= set(index["params"]["numpy"])
    assert len(index["params"]["python"]) >= 2
    assert sum(path.stat().st_size for path in (clone / "results").rglob("*.json")) < 5_000_000


def test_the_readmes_compare_line_works_beside_another_machine(clone):
    mine = shutil.copytree(clone / "results/epyc-2core", clone / "results/mine")
    for path in mine.iterdir():
        path.write_text(path.read_text().replace("epyc-2core", "mine"))
    line = re.search(r"^asv (compare .*?)( +#.*)?$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert "grid.Grid.track_hits" in asv(clone, *shlex.split(line[1]))


def test_every_benchmark_has_a_name_a_unit_and_a_description():
    benchmarks = list(disc_benchmarks(str(ROOT / "benchmarks")))
    assert len({each.pretty_name for each in benchmarks} - {None}) == len(benchmarks) > 30
    for each in benchmarks:
        assert each.unit != "unit"
        assert description({"code": each.code})
        assert len(each.version) < 8, "without a set version, a changed comment drops the history"
