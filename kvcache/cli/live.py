"""`kvcache live`."""

from argparse import ArgumentParser, Namespace

from kvcache.cli.flags import add_server_flags, add_shared, at_least, flags_for
from kvcache.cli.reading import add_reading_flags, reading_of
from kvcache.cli.terminal import announce, print_json, print_table, progress, say
from kvcache.commands.live import MOST_UNASKED_REQUESTS, MOST_UNASKED_TOKENS, measure_server
from kvcache.report import live_words


def add_flags(parser: ArgumentParser) -> None:
    parser.description = (
        "Send a log to an OpenAI-compatible server, as logged and with its cache defeated."
    )
    add_server_flags(parser, timeout_s=600)
    add = parser.add_argument
    add_shared(add, "logs")
    add(
        "--speed",
        type=float,
        metavar="X",
        help="how many times as fast as the log's clock (default: 1)",
    )
    add(
        "--concurrency",
        type=at_least(1),
        metavar="N",
        help="clients that each wait for a reply (default: 1, if the log has no times)",
    )
    add_shared(add, "--rate")
    add(
        "--reply-tokens",
        type=at_least(1),
        metavar="N",
        help="the length of a reply that has none (default: 16)",
    )
    add("--max-reply-tokens", type=at_least(1), metavar="N", help="cut every reply to this length")
    add(
        "--rounds",
        type=at_least(1),
        default=3,
        metavar="N",
        help="rounds, of one pass with the cache and one without (default: 3)",
    )
    add("--profile", metavar="FILE", help="put simulate's prediction beside the measurement")
    add("--kv-tokens", type=at_least(1), metavar="N", help="the KV pool, if the profile lacks it")
    add(
        "--yes",
        action="store_true",
        help=f"allow over {MOST_UNASKED_REQUESTS:,} requests or {MOST_UNASKED_TOKENS:,} tokens",
    )
    add_shared(add, "--seed", "--out")
    add_reading_flags(parser)


def main(arguments: Namespace) -> int:
    flags = flags_for(measure_server, arguments)
    run = measure_server(
        **flags, reading=reading_of(arguments), announce=announce, progress=progress
    )
    if arguments.json:
        print_json(run)
    else:
        print_table(live_words.HEADINGS, live_words.rows(run), text_columns={0})
        say("", *run.notes, *live_words.checks(run), "", *live_words.headline(run))
        if arguments.out:
            say("", f"See {arguments.out / 'report.html'}")
    return 130 if run.partial else 0 if run.verdict else 1
