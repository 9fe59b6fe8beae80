"""`kvcache report`, which is also how `kvcache run` ends."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from itertools import groupby

from kvcache.cli.terminal import print_table, say
from kvcache.commands.report import RunReport, report_run
from kvcache.report.summary import Summary, headline
from kvcache.units import format_size, format_time

_HEADINGS = (
    "budget",
    "policy",
    "error",
    "held",
    "hits",
    "rows saved",
    "time",
    "none",
    "ratio",
    "verdict",
)


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR")


def main(arguments: Namespace) -> int:
    return print_report(report_run(arguments.folder))


def print_report(report: RunReport) -> int:
    _print_summaries(report.rows)
    say(f"See {report.page}")
    return int(any(row.fault for row in report.rows))


def _print_summaries(summaries: Sequence[Summary]) -> None:
    for trace, group in groupby(summaries, lambda each: each.trace):
        say("", trace)
        print_table(_HEADINGS, map(_cells, group), text_columns={1, 9})
    say("", headline(summaries))


def _cells(row: Summary) -> list[str]:
    def cell(value: float | None, form: Callable[[float], str]) -> str:
        return "" if value is None else form(value)

    return [
        format_size(row.budget_bytes),
        row.policy,
        cell(row.error, lambda error: f"{error:.0e}" if error else "0"),
        cell(row.held_bytes, format_size),
        cell(row.hits, lambda hits: f"{round(hits, 1):g}"),
        cell(row.rows_saved_share, "{:.0%}".format),
        cell(row.times.time_ns if row.times else None, format_time),
        cell(row.times.baseline_ns if row.times and row.verdict else None, format_time),
        cell(row.verdict.ratio if row.verdict else None, "{:.2f}".format),
        row.word,
    ]
