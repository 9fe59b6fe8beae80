"""Write a file or a folder whole, or not at all."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvcache.errors import InputError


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
