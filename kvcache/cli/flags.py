"""Converters for the flags that several commands have."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from inspect import signature
from typing import Any

from kvcache.errors import InputError
from kvcache.units import parse_size

POLICIES_HELP = "names, or file.py:Class for your own, each with any :setting=value"


def at_least(minimum: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.strip().isdecimal() or not minimum <= int(text) < 2**40:
            raise ArgumentTypeError(f"expected a whole number of at least {minimum}, not {text!r}")
        return int(text)

    return convert


def size_bytes(text: str) -> int:
    try:
        return parse_size(text)
    except InputError as error:
        raise ArgumentTypeError(str(error)) from None


def list_of(convert: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def split(text: str) -> list[Any]:
        parts = [part.strip() for part in text.split(",")]
        if not all(parts):
            raise ArgumentTypeError(f"the list {text!r} has an empty item")
        return list(dict.fromkeys(map(convert, parts)))

    return split


def flags_for(command: Callable[..., object], arguments: Namespace) -> dict[str, Any]:
    """A command's function takes its flags under their own names."""
    names = signature(command).parameters
    return {name: value for name, value in vars(arguments).items() if name in names}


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
