"""`kvcache audit`."""

from argparse import ArgumentParser, Namespace

from kvcache.cli.terminal import say
from kvcache.commands.audit import audit_run


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--source", help="a checkout of the commit that made the run")


def main(arguments: Namespace) -> int:
    result = audit_run(arguments.folder, arguments.source)
    for line in result.passed:
        say(f"ok: {line}")
    if result.fault:
        say(f"FAILED: {result.fault}")
        return 1
    say("", "The audit passed. It did not prove:", *(f"- {claim}" for claim in result.not_proved))
    return 0
