"""Read a small file of settings, and write a file or a folder whole, or not at all."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


def to_json(result: object) -> str:
    """`result` is made of dataclasses."""
    return json.dumps(result, indent=1, default=vars, allow_nan=False)


def require_new(folder: Path) -> None:
    if os.path.lexists(folder):
        raise InputError(f"{folder} already exists: the results need a new folder")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder that becomes `folder` if the block finishes, and is removed if not."""
    require_new(folder)
    scratch = folder.with_name(f".{folder.name}.{os.getpid()}.partial")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if os.path.lexists(folder):
            # Another program took the name meanwhile. Keep what was measured.
            spare = scratch.rename(folder.with_name(f"{folder.name}.{os.getpid()}"))
            raise InputError(f"{folder} appeared during the run, so the results are in {spare}")
        scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def write_whole(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
