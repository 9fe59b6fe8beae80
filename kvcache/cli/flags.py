"""The flags that several commands have, and their converters."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Mapping
from inspect import signature
from pathlib import Path
from typing import Any, TypeVar

from kvcache.errors import InputError
from kvcache.units import parse_seconds, parse_size

Value = TypeVar("Value")

POLICIES_HELP = "names, or file.py:Class for your own, each with any :setting=value"


def at_least(minimum: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.strip().isdecimal() or not minimum <= int(text) < 2**40:
            raise ArgumentTypeError(f"expected a whole number of at least {minimum}, not {text!r}")
        return int(text)

    return convert


def _parsed_by(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    def convert(text: str) -> Value:
        try:
            return parse(text)
        except InputError as error:
            raise ArgumentTypeError(str(error)) from None

    return convert


def _parse_rate(text: str) -> int:
    if not (bytes_per_s := parse_size(text.lower().removesuffix("/s"))):
        raise InputError("a link's speed must be above 0")
    return bytes_per_s


size_bytes, rate_bytes, seconds = (
    _parsed_by(parse_size),
    _parsed_by(_parse_rate),
    _parsed_by(parse_seconds),
)


def list_of(convert: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def split(text: str) -> list[Any]:
        parts = [part.strip() for part in text.split(",")]
        if not all(parts):
            raise ArgumentTypeError(f"the list {text!r} has an empty item")
        try:
            return list(dict.fromkeys(map(convert, parts)))
        except ValueError:
            raise ArgumentTypeError(f"expected numbers, not {text!r}") from None

    return split


def flags_for(command: Callable[..., object], arguments: Namespace) -> dict[str, Any]:
    """A command's function takes its flags under their own names."""
    names = signature(command).parameters
    return {name: value for name, value in vars(arguments).items() if name in names}


_COUNT = {"type": at_least(1), "metavar": "N"}
_SHARED: dict[str, Mapping[str, object]] = {
    "logs": {
        "nargs": "+",
        "metavar": "LOG",
        "help": "files or folders, - for standard input, sample, or a generated workload's name",
    },
    "--json": {"action": "store_true", "help": "print JSON"},
    "--out": {"type": Path, "metavar": "DIR", "help": "a new folder for a report and its figures"},
    "--seed": {"type": at_least(0), "default": 7, "help": "for a generated workload (default: 7)"},
    "--bytes-per-token": {
        "type": size_bytes,
        "metavar": "N",
        "help": "the size of one token's KV, in place of --model's",
    },
    "--stride": _COUNT | {"help": "tokens in a page, for a log of tokens or text (default: 16)"},
    "--gpu": {"metavar": "NAME", "help": "such as h100, a40 or rtx4090, or FILE.toml:NAME"},
    "--profile": {"metavar": "FILE", "help": "the costs of a step, as calibrate writes them"},
    "--kv-tokens": _COUNT
    | {"help": "tokens in the KV pool (default: what fits beside the weights)"},
    "--rate": {
        "type": float,
        "metavar": "R",
        "help": "send so many requests a second at random, in place of the log's times",
    },
    "--reply-tokens": _COUNT | {"help": "the length of a reply for which the log gives none"},
}


def add_shared(add: Callable[..., object], *names: str) -> None:
    """`add` is the `add_argument` of a parser or of one of its groups."""
    for name in names:
        add(name, **_SHARED[name])


def add_report_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_shared(add, "--out")
    add(
        "--by",
        type=list_of(str),
        action="extend",
        default=[],
        metavar="FIELD",
        help="hit rates for each value of a field, such as a tenant",
    )
    add_shared(add, "--seed")


def add_sweep_flags(parser: ArgumentParser) -> None:
    add_report_flags(parser)
    add = parser.add_argument
    add(
        "--jobs",
        type=at_least(1),
        metavar="N",
        help="processes for a long sweep (default: all cores)",
    )
    add("--dask", metavar="ADDRESS", help="run the sweep on a Dask cluster, with kvcache[dask]")


def add_model_flags(parser: ArgumentParser, positional: bool = False) -> None:
    add = parser.add_argument
    add(
        "model" if positional else "--model",
        metavar="MODEL",
        help="a Hugging Face name, a folder or a config.json",
    )
    add(
        "--tp",
        type=at_least(1),
        default=1,
        metavar="N",
        help="GPUs that share the model; sizes are their sum (default: 1)",
    )
    add(
        "--kv-dtype",
        metavar="D",
        help=(
            "the type of the KV, such as fp8 or bf16 (default: 16 bits, unless the "
            "checkpoint says 8)"
        ),
    )


def add_server_flags(parser: ArgumentParser, timeout_s: int) -> None:
    parser.epilog = "A key comes from KVCACHE_API_KEY, or else from OPENAI_API_KEY."
    add = parser.add_argument
    add("url", metavar="URL", help="such as http://127.0.0.1:8000")
    add(
        "--model",
        metavar="M",
        help="its name on the server (default: the first that the server lists)",
    )
    add(
        "--timeout",
        type=seconds,
        dest="timeout_s",
        default=timeout_s,
        metavar="TIME",
        help=f"the longest wait for a whole reply (default: {timeout_s}s)",
    )
    add_shared(add, "--json")
