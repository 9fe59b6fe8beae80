"""Write a run under another name, and give it its own only when it is whole."""

import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kvcache.archive.format import ARRAYS, FORMAT_VERSION, MANIFEST, RESULTS, sha256
from kvcache.errors import InputError
from kvcache.files import write_whole


def require_new(folder: Path) -> None:
    if os.path.lexists(folder):
        raise InputError(f"{folder} already exists: a run needs a new folder")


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


def write_archive(
    folder: Path, manifest: dict[str, Any], results: dict[str, Any], arrays: dict[str, Any]
) -> None:
    write_whole(folder / RESULTS, json.dumps(results, separators=(",", ":")).encode())
    packed = io.BytesIO()
    np.savez(packed, **arrays)
    write_whole(folder / ARRAYS, packed.getvalue())
    hashes = {name: sha256(folder / name) for name in (RESULTS, ARRAYS)}
    manifest = {"format_version": FORMAT_VERSION, **manifest, "files": hashes}
    write_whole(folder / MANIFEST, json.dumps(manifest, indent=1).encode())
