"""Converters for the flags that several commands have."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any

from kvcache.errors import InputError
from kvcache.units import parse_size

POLICIES_HELP = "names, or file.py:Class for your own"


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
