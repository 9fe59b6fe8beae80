"""`kvcache replay`."""

import csv
import sys
from argparse import ArgumentParser, Namespace
from itertools import groupby
from pathlib import Path

from kvcache.cli.flags import (
    POLICIES_HELP,
    add_model_flags,
    add_shared,
    add_sweep_flags,
    flags_for,
    list_of,
)
from kvcache.cli.reading import add_reading_flags, reading_of
from kvcache.cli.terminal import print_json, print_table, progress, say
from kvcache.commands.replay import GOAL_SHARE, replay_log
from kvcache.errors import InputError
from kvcache.files import write_whole
from kvcache.replay.results import Group, HitRate, ReplayResult
from kvcache.traces.groups import group_name
from kvcache.units import format_size, printable, spreadsheet_safe

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_GROUPS_SHOWN, _BUDGETS_A_GROUP = 20, 4


def add_flags(parser: ArgumentParser) -> None:
    parser.description = "Serve a log from one shared cache, one request at a time, and count hits."
    add = parser.add_argument
    add_shared(add, "logs")
    add_model_flags(parser)
    add_shared(add, "--bytes-per-token")
    add(
        "--budgets",
        type=list_of(str),
        help="sizes, as in 64GiB or 8192tokens (default: those at which the hit rate rises)",
    )
    add(
        "--policies",
        type=list_of(str),
        help=f"{POLICIES_HELP} (default: the paged ones, and optimal)",
    )
    add("--prompts-only", action="store_true", help="do not cache replies")
    add_shared(add, "--stride")
    add("--warmup", type=float, default=0.0, help="the share of requests not counted (default: 0)")
    add_sweep_flags(parser)
    add("--plot", type=Path, metavar="FILE", help="also draw the curves: .png, .svg or .pdf")
    add = parser.add_mutually_exclusive_group().add_argument
    add_shared(add, "--json")
    add("--csv", action="store_true", help="print CSV")
    add_reading_flags(parser)


def main(arguments: Namespace) -> int:
    if plot := arguments.plot:
        if plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise InputError(f"--plot {plot} must end in one of {', '.join(_PLOT_SUFFIXES)}")
        if not plot.parent.is_dir():
            raise InputError(f"--plot {plot}: there is no folder {plot.parent}")
    flags = flags_for(replay_log, arguments)
    result = replay_log(**flags, reading=reading_of(arguments), progress=progress)
    try:
        (print_json if arguments.json else _print_csv if arguments.csv else _print_summary)(result)
    finally:  # a reader such as `head` may have stopped listening
        if plot:
            _draw(result, plot)
    if arguments.out and not (arguments.json or arguments.csv):
        say("", f"See {arguments.out / 'report.html'}")
    return 0


def _curves(rows: list[HitRate]) -> dict[str, list[HitRate]]:
    return {policy: list(own) for policy, own in groupby(rows, lambda row: row.policy)}


def _print_csv(result: ReplayResult) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    headings = ["policy", "budget_bytes", "hit_tokens", "total_tokens", "hit_rate", "ceiling"]
    writer.writerow([*headings, "field", "value"] if result.groups else headings)
    parts: list[ReplayResult | Group] = [result, *result.groups]
    for part in parts:
        names = [part.field, part.value or ""] if isinstance(part, Group) else ["", ""]
        for row in part.results:
            figures = [
                row.budget_bytes,
                row.hit_tokens,
                row.total_tokens,
                row.hit_rate,
                part.ceiling,
            ]
            labels = map(spreadsheet_safe, names if result.groups else [])
            writer.writerow([spreadsheet_safe(row.policy), *figures, *labels])
    for note in [*_skipped(result), *result.notes]:
        print(printable(note), file=sys.stderr)


def _skipped(result: ReplayResult) -> list[str]:
    reasons = "; ".join(
        f"{reason}: {count:,}" for reason, count in result.skipped_by_reason.items()
    )
    return [f"Skipped      {result.skipped:,} ({reasons})"] if result.skipped else []


def _print_summary(result: ReplayResult) -> None:
    warmup, checkpoint = result.warmup_requests, format_size(result.checkpoint_bytes)
    say(
        f"Trace        {result.trace} ({result.format})",
        f"Requests     {result.requests:,}"
        + (f", the first {warmup:,} not counted" if warmup else ""),
        *_skipped(result),
        f"Page         {result.block_size:,} tokens",
        f"Scopes       {result.scopes:,}",
        f"KV a token   {result.bytes_per_token:,} bytes: {result.bytes_per_token_from}",
        *([f"Checkpoint   {checkpoint}"] if result.checkpoint_bytes else []),
        f"Working set  {format_size(result.working_set_bytes)}",
        "",
        *result.notes,
        "",
        "Token hit rate of one shared cache, serving one request at a time.",
        "This is work saved, and not time saved.",
    )
    curves = _curves(result.results)
    rows = [
        [row[0].budget, *(f"{each.hit_rate:.2%}" for each in row), f"{result.ceiling:.2%}"]
        for row in zip(*curves.values(), strict=True)
    ]
    print_table(["budget", *curves, "ceiling"], rows, text_columns=set())
    if (repeated := result.ceiling_if_replies_repeat) is not None:
        say(
            "",
            "Block ids do not show whether later turns repeat replies. If they do, the ceiling is "
            f"about {100 * (repeated - result.ceiling):.1f} points higher, at {repeated:.2%}.",
        )
    if logged := result.logged:
        say(
            "",
            f"The server logged {logged.hit_rate:.2%} of tokens as cached, over the "
            f"{logged.requests:,} requests that have a count. "
            f"Our ceiling for them is {logged.ceiling:.2%}.",
        )
    for field, groups in groupby(result.groups, lambda group: group.field):
        _print_groups(field, list(groups))
    _print_goal(result)


def _print_groups(field: str, groups: list[Group]) -> None:
    policy, curve = next(iter(_curves(groups[0].results).items()))
    # The first policy's rows come first, so these positions hold for every group.
    shown = sorted(
        {
            round(step * (len(curve) - 1) / (_BUDGETS_A_GROUP - 1))
            for step in range(_BUDGETS_A_GROUP)
        }
    )
    say("", f"By {field}, with {policy}. All groups share the one cache. --json has every figure.")
    print_table(
        [field, "requests", "tokens", *(curve[at].budget for at in shown), "ceiling"],
        (
            [
                group_name(group.value),
                f"{group.requests:,}",
                f"{group.total_tokens:,}",
                *(f"{group.results[at].hit_rate:.2%}" for at in shown),
                f"{group.ceiling:.2%}",
            ]
            for group in groups[:_GROUPS_SHOWN]
        ),
        text_columns={0},
    )
    if len(groups) > _GROUPS_SHOWN:
        say(f"{len(groups) - _GROUPS_SHOWN:,} smaller groups are not shown.")


def _print_goal(result: ReplayResult) -> None:
    goal = f"90% of the ceiling ({GOAL_SHARE * result.ceiling:.2%})"
    if not result.ceiling:
        say("", "No request reuses a page, so no budget helps.")
    elif result.sessions_spread:
        say(
            "",
            f"The budget in which paged-lru reaches {goal} depends on how many conversations are "
            "open at once, which the log does not say. Give yours with --sessions.",
        )
        rows = [[f"{each.sessions:,}", each.budget or "never"] for each in result.sessions_spread]
        print_table(["open at once", "budget"], rows, text_columns=set())
    else:
        say("", f"The smallest budget that reaches {goal}, to within 6%:")
        for policy, budget in result.budget_for_90_percent_of_ceiling.items():
            say(f"  {policy}: {budget or 'no budget does'}")


def _draw(result: ReplayResult, path: Path) -> None:
    from kvcache.report import plots

    figure = plots.hit_rate_curves(result.curves, result.ceiling, result.trace)
    write_whole(path, plots.render(figure, path.suffix[1:].lower()))
