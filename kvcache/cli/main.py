"""Run a subcommand, and turn its outcome into an exit code."""

import io
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib import import_module

from kvcache import __version__
from kvcache.errors import InputError, WorkerDiedError
from kvcache.units import printable

# Each has a module of its name, with `add_flags` and `main`.
_COMMANDS = {
    "explain": "why a log's requests miss the cache, and what each fix would gain",
    "size": "the KV that a model keeps for each token",
    "replay": "hit rate against budget, for a request log",
    "simulate": "predict how long a log's requests wait, with the cache and without",
    "live": "measure a real server, with its cache and without",
    "calibrate": "learn a real server's costs, for simulate",
    "run": "time policies against recomputation, with evidence",
    "audit": "check a run independently",
    "report": "write a run's report.html",
}


def _parse(argv: Sequence[str]) -> Namespace:
    parser = ArgumentParser(
        prog="kvcache",
        description="Does a prefix KV cache make LLM requests wait less?",
        epilog="Lists are comma-separated. Sizes are bytes, or take a unit, as in 16KiB.",
    )
    parser.add_argument("--version", action="version", version=f"kvcache {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        flags = commands.add_parser(name, help=summary)
        if name in argv[:1]:  # importing the others would only slow the start
            import_module(f"kvcache.cli.{name}").add_flags(flags)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """0 for success, 1 for a failed check, 2 for bad input."""
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # on Windows, a pipe's default can't hold all text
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
    except (InputError, OSError, WorkerDiedError) as error:
        print(f"kvcache {arguments.command}: {printable(str(error))}", file=sys.stderr)
        return 2
    except MemoryError as error:
        error.__traceback__ = None  # its frames hold what filled the memory
        advice = "Try fewer --requests, or a smaller budget"
        print(f"kvcache {arguments.command}: out of memory. {advice}.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"kvcache {arguments.command}: interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
    return status
