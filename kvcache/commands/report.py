"""`kvcache report`: summarise a run, and write its page."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from kvcache.archive.format import REPORT
from kvcache.archive.read import open_archive
from kvcache.archive.schema import Manifest
from kvcache.files import write_whole
from kvcache.report.run_page import run_page
from kvcache.report.run_rows import Row, summarise
from kvcache.report.summary import headline


@dataclass(frozen=True)
class RunReport:
    page: Path
    manifest: Manifest
    headline: str
    rows: list[Row]  # one for each trace, budget and policy
    timed_traces: int
    timed_requests: int


def report_run(folder: str | PathLike[str]) -> RunReport:
    archive = open_archive(Path(folder))
    rows, traces = summarise(archive), archive.results.traces
    write_whole(page := archive.folder / REPORT, run_page(archive, rows))
    requests = sum(len(trace.requests) for trace in traces)
    return RunReport(page, archive.manifest, headline(rows), rows, len(traces), requests)
