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
from msgspec import to_builtins

from kvcache.archive.format import ARRAYS, MANIFEST, RESULTS, prompts_digest, sha256
from kvcache.archive.schema import Asked, Manifest, Prompts, PromptsFacts, Results
from kvcache.errors import InputError
from kvcache.files import write_whole
from kvcache.traces.trace import Trace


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


def list_prompts(seed: int, name: str, trace: Trace) -> tuple[Prompts, PromptsFacts]:
    """For the results, and what the manifest says of them."""
    asked = [Asked(each.scope, np.asarray(each.tokens).tolist()) for each in trace.requests]
    facts = PromptsFacts(
        seed, name, trace.format, list(trace.notes), len(asked), prompts_digest(asked)
    )
    return Prompts(seed, name, asked), facts


def write_archive(
    folder: Path, manifest: Manifest, results: Results, arrays: dict[str, Any]
) -> None:
    """The manifest gains the hashes of the other files."""
    write_whole(folder / RESULTS, json.dumps(to_builtins(results), separators=(",", ":")).encode())
    packed = io.BytesIO()
    np.savez(packed, **arrays)
    write_whole(folder / ARRAYS, packed.getvalue())
    manifest.files = {name: sha256(folder / name) for name in (RESULTS, ARRAYS)}
    write_whole(folder / MANIFEST, json.dumps(to_builtins(manifest), indent=1).encode())
