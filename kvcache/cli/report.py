"""`kvcache report`, which is also how `kvcache run` ends."""

from argparse import ArgumentParser, Namespace
from itertools import groupby
from pathlib import Path

from kvcache.archive.format import REPORT
from kvcache.cli.terminal import print_table, say
from kvcache.report.run_page import write_report
from kvcache.report.summary import Row, headline
from kvcache.units import format_size, format_time

_HEADINGS = ("budget", "policy", "error", "held", "hits", "rows saved", "time", "× none", "verdict")


def _cells(row: Row) -> list[str]:
    return [
        format_size(row.budget_bytes),
        row.policy,
        f"{row.error:.0e}" if row.error else "0",
        format_size(row.held_bytes),
        f"{round(row.hits, 1):g}/{row.requests}",
        f"{row.rows_saved_share:.0%}",
        "" if row.wrong else format_time(row.times_ns[0]),
        f"{row.verdict.ratio:.2f}" if row.verdict else "",
        row.word,
    ]


def report(folder: Path) -> int:
    rows = write_report(folder)
    for trace, group in groupby(rows, lambda row: row.trace):
        say("", trace)
        print_table(_HEADINGS, map(_cells, group), text_columns={1, 8})
    say("", headline([row.word for row in rows if row.policy != "none"]), f"See {folder / REPORT}")
    return int(any(row.wrong for row in rows))


def add_flags(report: ArgumentParser) -> None:
    report.add_argument("folder", type=Path, metavar="DIR")


def main(arguments: Namespace) -> int:
    return report(arguments.folder)
