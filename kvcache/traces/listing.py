"""The files behind the paths that a user names."""

import re
from collections.abc import Sequence
from pathlib import Path

from kvcache.errors import InputError

# A rotated log ends in a number, as in requests.jsonl.3.
_LOG_NAME = re.compile(r"(?i).*\.(json|jsonl|ndjson|gz|parquet|har)(\.\d+)?")
_SHOWN_NAMES = 5


def _natural_order(path: Path | str) -> list[str | int]:
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def list_files(paths: Sequence[str], notes: list[str]) -> list[str]:
    if not paths:
        raise InputError("name at least one log")
    # A shell expands part-*.jsonl with part-10 before part-2.
    numbered = len({re.sub(r"\d+", "", path) for path in paths}) == 1
    if numbered and list(paths) == sorted(paths):
        paths = sorted(paths, key=_natural_order)
    names = []
    for path in paths:
        names += _in_folder(Path(path), notes) if path != "-" and Path(path).is_dir() else [path]
    if len({Path(name).resolve() for name in names}) < len(names):
        raise InputError(f"a file is named twice in {', '.join(paths)}")
    return names


def _in_folder(folder: Path, notes: list[str]) -> list[str]:
    taken, left = [], []
    for path in sorted(filter(Path.is_file, folder.rglob("*")), key=_natural_order):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if _LOG_NAME.fullmatch(path.name) and not hidden:
            taken.append(str(path))
        else:
            left.append(path.name)
    if not taken:
        raise InputError(
            f"{folder} holds no file that ends in .json, .jsonl, .ndjson, .gz, .parquet or .har"
        )
    if left:
        more = f" and {len(left) - _SHOWN_NAMES} more" if len(left) > _SHOWN_NAMES else ""
        notes.append(
            "These files were left out, as hidden or not named like a log: "
            f"{', '.join(left[:_SHOWN_NAMES])}{more}."
        )
    return taken
