"""Run a subcommand, and turn its outcome into an exit code."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from kvcache.cli.arguments import build_parser
from kvcache.errors import InputError
from kvcache.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    """0 for success, 1 for a failed check, 2 for bad input."""
    arguments = build_parser().parse_args(argv)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Unwind on a polite kill too, so that partial files are removed.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status: int = import_module(f"kvcache.cli.{arguments.command}").main(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        print(f"kvcache {arguments.command}: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"kvcache {arguments.command}: interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
    return status
