"""`kvcache audit`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from kvcache.archive.format import PACKAGE, DamagedArchiveError
from kvcache.audit.audit import NOT_PROVED, audit
from kvcache.cli.terminal import say
from kvcache.errors import InputError


def add_flags(audit: ArgumentParser) -> None:
    audit.add_argument("folder", type=Path, metavar="DIR")
    audit.add_argument("--source", type=Path, help="a checkout of the commit that made the run")


def main(arguments: Namespace) -> int:
    if arguments.source and not (arguments.source / "kvcache").is_dir():
        raise InputError(f"--source {arguments.source} holds no kvcache folder")
    try:
        for passed in audit(arguments.folder, arguments.source or PACKAGE.parent):
            say(f"ok: {passed}")
    except DamagedArchiveError as error:
        say(f"FAILED: {error}")
        return 1
    say("", "The audit passed. It did not prove:", *(f"- {claim}" for claim in NOT_PROVED))
    return 0
