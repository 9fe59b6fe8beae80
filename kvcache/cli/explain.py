"""`kvcache explain`."""

from argparse import ArgumentParser, Namespace
from dataclasses import astuple
from itertools import groupby

from kvcache.cli.flags import (
    add_model_flags,
    add_report_flags,
    add_shared,
    flags_for,
)
from kvcache.cli.reading import add_reading_flags, reading_of
from kvcache.cli.terminal import print_json, print_table, progress, say
from kvcache.commands.explain import explain_log
from kvcache.explain.results import Explanation, Finding
from kvcache.report import explanation as words
from kvcache.traces.groups import group_name

_FINDINGS_SHOWN, _GROUPS_SHOWN = 5, 20


def add_flags(parser: ArgumentParser) -> None:
    parser.description = "Find why a log's requests miss the cache, and measure each fix."
    add = parser.add_argument
    add_shared(add, "logs")
    add_model_flags(parser)
    add_shared(add, "--bytes-per-token")
    add(
        "--budgets",
        dest="budget",
        metavar="SIZE",
        help="one size, as in 64GiB or 8192tokens (default: no limit)",
    )
    add_shared(add, "--stride")
    add(
        "--no-text",
        action="store_true",
        help="leave out all prompt text, so that the result can be shared",
    )
    add_shared(add, "--json")
    add_report_flags(parser)
    add = parser.add_argument_group(
        "to predict TTFT on one replica: --gpu or --profile"
    ).add_argument
    add_shared(add, "--gpu", "--profile", "--kv-tokens", "--rate", "--reply-tokens")
    add_reading_flags(parser)


def main(arguments: Namespace) -> int:
    flags = flags_for(explain_log, arguments)
    result = explain_log(**flags, reading=reading_of(arguments), progress=progress)
    if arguments.json:
        print_json(result)
        return 0
    say(*words.headline(result))
    for rank, finding in enumerate(result.findings[:_FINDINGS_SHOWN], 1):
        _print_finding(result, rank, finding)
    if more := result.findings[_FINDINGS_SHOWN:]:
        say("", f"--json and --out show {len(more)} more.")
    _print_accounts(result)
    skipped = [f"{result.skipped:,} records were skipped."] if result.skipped else []
    say(
        "",
        f"This is for {result.requests:,} requests of {result.trace} ({result.format}).",
        *skipped,
        *result.notes,
    )
    if arguments.out:
        say("", f"See {arguments.out / 'report.html'}")
    return 0


def _print_finding(result: Explanation, rank: int, finding: Finding) -> None:
    say("", f"{rank}. {finding.cause}", f"   Where: {words.place(finding)}")
    for example in finding.examples[:1]:
        say(*(f"      {example.shared}»{side}" for side in (example.earlier, example.later)))
    say(f"   Fix:   {finding.fix}", *([f"          {finding.caution}"] if finding.caution else []))
    say(f"   Gain:  {words.gain(result, finding)}")


def _print_accounts(result: Explanation) -> None:
    say("")
    rows = [
        [label, f"{count:,}", f"{count / result.total_tokens:.1%}"]
        for label, count in zip(words.CAUSES.values(), astuple(result.tokens), strict=True)
    ]
    print_table(["Where every prompt token goes", "tokens", "share"], rows, text_columns={0})
    if result.reuse_gaps:
        say(words.gaps(result.reuse_gaps))
    for field, groups in groupby(result.groups, lambda group: group.field):
        rows = [
            [
                group_name(group.value),
                f"{group.requests:,}",
                *(f"{each:.1%}" for each in words.shares(group.tokens)),
            ]
            for group in list(groups)[:_GROUPS_SHOWN]
        ]
        say("")
        print_table([field, "requests", *words.SHORT_CAUSES], rows, text_columns={0})
