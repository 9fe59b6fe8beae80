"""Read a small file of settings, such as a model's config, a profile or a GPU's data sheet."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from kvcache.errors import InputError, first_line

Parsed = TypeVar("Parsed")


def read_settings(
    path: Path, what: str, parse: Callable[[Path], Parsed], most_mib: int = 1
) -> Parsed:
    try:
        if path.stat().st_size > most_mib * 1024**2:
            raise ValueError(f"it is larger than the limit of {most_mib} MiB")
        return parse(path)
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"can't read {what} {path}: {reason}") from None


def read_json_object(path: Path, what: str, most_mib: int = 1) -> dict[str, object]:
    def parse(file: Path) -> object:
        try:
            return json.loads(file.read_bytes())  # not msgspec: real configs hold `Infinity`
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON ({error})") from None

    fields = read_settings(path, what, parse, most_mib)
    if not isinstance(fields, dict):
        raise InputError(f"{what} {path} is not a JSON object")
    return fields
