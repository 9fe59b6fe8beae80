import base64
import random
from xml.etree import ElementTree

from kvcache.archive.read import open_archive
from kvcache.report.run_rows import summarise
from tests.support import prompt, write_lines


def test_the_page_shows_the_four_measures_and_loads_nothing(page, default_run):
    loaded = []
    page.on("request", lambda request: loaded.append(request.url))
    page.goto((default_run / "report.html").as_uri())
    assert [url for url in loaded if not url.startswith("data:")] == [page.url]
    assert page.locator("tbody tr").count() == 27
    thrashing = page.locator("table").nth(1).locator("tbody tr").nth(2).inner_text().split()
    assert " ".join(thrashing[:12]) == "longest 0 8,192 8,448 does not fit 4,224 0 11 0 (0%)"
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 7


def test_a_users_text_stays_text(cli, page, tmp_path):
    scopes = ["<script>alert(1)</script>", "$\\frac$\x1b"]
    rows = [{"scope": scope, "tokens": prompt(0, 9)} for scope in scopes * 2]
    path = write_lines(tmp_path / "[red]<img src=x>\x1b.jsonl", rows)
    table = cli("run", "--out", tmp_path / "run", "--traces", path, "--seeds", 7)
    assert "[red]<img src=x>\\x1b" in table
    assert "\x1b" not in table
    page.goto((tmp_path / "run/report.html").as_uri())
    assert page.locator("script").count() == 0
    assert scopes[0] in page.inner_text("body")
    plot = page.locator("img").nth(1).get_attribute("src").partition(",")[2]
    assert "$\\frac$" in "".join(ElementTree.fromstring(base64.b64decode(plot)).itertext())


def test_the_verdict_pairs_by_seed_and_round_and_ignores_work(default_run):
    archive = open_archive(default_run)
    random.Random(1).shuffle(archive.results.traces)
    for trace in archive.results.traces:
        drift = trace.seed * 10**trace.round
        for record in trace.requests:
            record.time_ns = drift * {"none": 100, "all": 120, "longest": 100}[trace.policy]
    words = {(row.policy, row.word) for row in summarise(archive)}
    assert words == {("none", "baseline"), ("all", "slower"), ("longest", "no clear difference")}
