"""Converters for the flags that several commands have."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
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


def add_report_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="a new folder for a report and its figures")
    add(
        "--by",
        type=list_of(str),
        action="extend",
        default=[],
        metavar="FIELD",
        help="hit rates for each value of a field, such as a tenant",
    )
    add("--seed", type=at_least(0), default=7, help="for a workload (7)")


def add_sweep_flags(parser: ArgumentParser) -> None:
    add_report_flags(parser)
    add = parser.add_argument
    add("--jobs", type=at_least(1), metavar="N", help="processes for a long sweep (all cores)")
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
        help="GPUs that share the model; sizes are their sum (1)",
    )
    add(
        "--kv-dtype",
        metavar="D",
        help="such as fp8 or bf16 (16 bits, unless the checkpoint says 8)",
    )


def add_server_flags(parser: ArgumentParser, timeout_s: int) -> None:
    parser.epilog = "A key comes from KVCACHE_API_KEY, or else from OPENAI_API_KEY."
    add = parser.add_argument
    add("url", metavar="URL", help="such as http://127.0.0.1:8000")
    add("--model", metavar="M", help="its name on the server (the first that the server lists)")
    add(
        "--timeout",
        type=seconds,
        dest="timeout_s",
        default=timeout_s,
        metavar="TIME",
        help=f"for each whole reply ({timeout_s}s)",
    )
    add("--json", action="store_true", help="print JSON")
