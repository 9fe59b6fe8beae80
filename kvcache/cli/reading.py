"""The flags that say how to read a log."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from kvcache.cli.flags import at_least
from kvcache.traces.options import Reading


def _role_and_path(text: str) -> tuple[str, str]:
    role, _, path = text.partition("=")
    if not (role.strip() and path.strip()):
        raise ArgumentTypeError(f"expected ROLE=PATH, as in prompt=request.text, not {text!r}")
    return role.strip(), path.strip()


def add_reading_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reading a log").add_argument
    add(
        "--tokenizer",
        metavar="M",
        help="a Hugging Face name or a folder (default: the tokenizer of --model)",
    )
    add(
        "--chat-template",
        type=Path,
        metavar="FILE",
        help="a Jinja file (default: the tokenizer's own)",
    )
    add(
        "--field",
        type=_role_and_path,
        action="append",
        default=[],
        metavar="ROLE=PATH",
        help="where a record keeps its messages, prompt, arrival, session, reply and so on",
    )
    add(
        "--records",
        choices=["requests", "conversations"],
        help="what a record with several turns is",
    )
    add(
        "--sessions",
        type=at_least(1),
        metavar="N",
        help="conversations open at once, if the log has no clock",
    )
    add("--files", choices=["one-log", "separate"], help="whether several files share prefixes")
    add("--skip-bad", action="store_true", help="leave damaged records out, and count them")
    add(
        "--block-size",
        type=at_least(1),
        metavar="N",
        help="tokens in a block, if the log does not say",
    )
    add(
        "--requests",
        type=at_least(1),
        metavar="N",
        help="the first N; for a workload, how many to make",
    )


def reading_of(arguments: Namespace) -> Reading:
    return Reading(
        tokenizer=arguments.tokenizer,
        chat_template=arguments.chat_template,
        fields=dict(arguments.field),
        records=arguments.records,
        sessions=arguments.sessions,
        files=arguments.files,
        skip_bad=arguments.skip_bad,
        block_size=arguments.block_size,
        requests=arguments.requests,
        seed=getattr(arguments, "seed", Reading.seed),
        by=getattr(arguments, "by", ()),
    )
